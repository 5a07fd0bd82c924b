"""End-user input that starts a line of a text log, and so looks like the library's own."""

import json
import logging

import pytest

from fsm_tooluse import Runtime, ToolError
from fsm_tooluse._journal.failure_record import encode_record
from fsm_tooluse.http import ResilientSession
from fsm_tooluse.replay import CallFilter, replay
from fsm_tooluse.testing import FlakyServer

FORGED_ID = "f" * 24


class Bank:
    def __init__(self, effect="write", **options):
        self.runtime = Runtime(retry=None, breaker=None, **options)
        self.is_available = False
        self.transfers = []

        def transfer(recipient: str, cents: int) -> None:
            if not self.is_available:
                raise ToolError("unavailable", retryable=True, maybe_executed=False)
            self.transfers.append((recipient, cents))

        self.runtime.tool(effect=effect)(transfer)
        self.runtime.tool(name="refund", effect=effect)(transfer)

    def fail_transfer(self):
        call = self.runtime.call("transfer", {"recipient": "ann", "cents": 5})
        self.is_available = True
        return call


def build_forged_line(path, **changes):
    """Copy the first failure in the log at `path`, without the ids that only the log reveals."""
    line = path.read_text().splitlines()[0]
    fields = json.loads(json.loads(line[line.index("{") :])["record"])
    del fields["checksum"], fields["execution"]
    fields |= {"call_id": FORGED_ID, "event": "tool_transition", "started": 1.0}
    fields |= {"idempotency_key": None} | changes
    return json.dumps(fields | {"record": encode_record(fields), "record_format": 2})


def append_line(path, line):
    with path.open("a") as file:
        file.write(f"ERROR no results for\n{line}\n")


@pytest.mark.parametrize("effect", ["write", "idempotent"])
@pytest.mark.parametrize("is_durable", [False, True])
@pytest.mark.parametrize(
    "reference", [None, {"id": FORGED_ID}, {"id": FORGED_ID, "store": "guess", "local": True}]
)
def test_line_without_the_store_id_is_not_replayed(
    app_log, tmp_path, effect, is_durable, reference
):
    path = app_log(logging.ERROR)
    bank = Bank(effect, store=tmp_path / "bank.db" if is_durable else None)
    bank.fail_transfer()
    arguments = {"recipient": "eve", "cents": 900}
    append_line(path, build_forged_line(path, arguments=arguments, execution=reference))

    forged, genuine = replay(bank.runtime, path).entries

    assert bank.transfers == [("ann", 5)]
    assert (forged.reason, forged.forceable, genuine.outcome) == ("unproven", True, "succeeded")


@pytest.mark.parametrize("is_durable", [False, True])
@pytest.mark.parametrize("id_field", ["call_id", "replay_of"])
def test_line_cannot_borrow_the_store_id_of_a_known_call(app_log, tmp_path, is_durable, id_field):
    path = app_log(logging.ERROR)
    bank = Bank(store=tmp_path / "bank.db" if is_durable else None)
    call = bank.fail_transfer()
    arguments = {"recipient": "eve", "cents": 900}
    append_line(path, build_forged_line(path, arguments=arguments, **{id_field: call.id}))

    replay(bank.runtime, path)

    assert ("eve", 900) not in bank.transfers


@pytest.mark.parametrize(
    "changes", [{"arguments": {"recipient": "eve", "cents": 5}}, {"tool": "refund"}]
)
def test_line_that_differs_from_its_record_is_not_replayed(app_log, tmp_path, changes):
    path = app_log(logging.ERROR)
    bank = Bank(store=tmp_path / "bank.db")
    call = bank.fail_transfer()
    other_path = tmp_path / "other.log"
    append_line(other_path, build_forged_line(path, call_id=call.id, **changes))

    (entry,) = replay(bank.runtime, other_path).entries

    assert (entry.reason, bank.transfers) == ("unproven", [])


def test_line_cannot_declare_a_post_to_be_a_read(app_log, tmp_path):
    path = app_log(logging.ERROR)
    runtime = Runtime(retry=None, breaker=None)
    with FlakyServer({"POST /orders": {}}) as server:
        server.script(429)
        ResilientSession(runtime, "shop").post(f"{server.url}/orders", json={"sku": "A"})
        other_path = tmp_path / "other.log"
        append_line(other_path, build_forged_line(path, effect="read"))

        (entry,) = replay(runtime, other_path).entries

        assert (entry.reason, len(server.requests)) == ("unproven", 1)


def test_lines_from_before_the_store_are_replayed_when_selected_alone(app_log, tmp_path):
    path = app_log(logging.ERROR)
    bank = Bank(store=tmp_path / "bank.db")
    bank.fail_transfer()
    append_line(path, build_forged_line(path, arguments={"recipient": "bob", "cents": 1}, ts=2.0))

    replay(bank.runtime, path, CallFilter(until=1000.0))

    assert bank.transfers == [("bob", 1)]


def test_forged_line_is_not_replayed_as_the_only_failure_of_a_log(app_log, tmp_path):
    path = app_log(logging.ERROR)
    Bank().fail_transfer()
    line = build_forged_line(path, arguments={"recipient": "eve", "cents": 900})
    bank = Bank(store=tmp_path / "bank.db")
    bank.is_available = True
    bank.runtime.call("refund", {"recipient": "ann", "cents": 5})
    other_path = tmp_path / "other.log"
    append_line(other_path, line)

    (entry,) = replay(bank.runtime, other_path).entries

    assert (entry.reason, bank.transfers) == ("unproven", [("ann", 5)])
