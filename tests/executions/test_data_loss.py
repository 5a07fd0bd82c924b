"""Redis restarts from a snapshot that predates the execution of an operation."""

import shutil

import pytest

from fsm_tooluse import NetworkError, ProtocolError, ToolError
from fsm_tooluse.replay import CallFilter, replay

pytestmark = pytest.mark.integration

ORDER = {"order": "7"}


@pytest.fixture
def store(isolated_redis):
    return f"{isolated_redis.url}?socket_timeout=10"


def restart_server(server):
    server.kill()
    server.start()


@pytest.mark.parametrize(
    ("fault", "expected_reason"),
    [
        (NetworkError("connection refused", maybe_executed=False), "unsafe"),
        (ProtocolError("HTTP 402", status=402, maybe_executed=False), "unproven"),
    ],
)
def test_replay_is_not_repeated(bank, isolated_redis, store, journal, fault, expected_reason):
    runtime = bank.create_runtime(store, journal=journal)
    bank.faults = [fault]
    call_filter = CallFilter(calls=[runtime.call("charge", ORDER).id])
    log = shutil.copy(journal, journal.with_name("copy.jsonl"))
    isolated_redis.client.save()
    replay(runtime, log, call_filter)
    restart_server(isolated_redis)
    (entry,) = replay(runtime, log, call_filter).entries
    assert (entry.reason, bank.charges) == (expected_reason, ["7"])


def test_approval_is_not_repeated(bank, isolated_redis, store):
    runtime = bank.create_runtime(store, approval=True)
    held = runtime.call("charge", ORDER)
    isolated_redis.client.save()
    runtime.resume(held.id, approve=True)
    restart_server(isolated_redis)
    with pytest.raises(ToolError, match="in_doubt"):
        runtime.resume(held.id, approve=True)
    assert bank.charges == ["7"]


def test_line_of_another_machine_is_not_replayed_again_after_a_flush(
    bank, isolated_redis, store, journal, tmp_path, monkeypatch
):
    bank.faults = [NetworkError("connection refused", maybe_executed=False)]
    bank.create_runtime(journal=journal).call("charge", ORDER)
    monkeypatch.setenv("XDG_STATE_HOME", str(tmp_path / "operator"))
    assert replay(bank.create_runtime(store), journal).counts == {"succeeded": 1}
    isolated_redis.client.flushall()
    (entry,) = replay(bank.create_runtime(store), journal).entries
    assert (entry.reason, bank.charges) == ("unproven", ["7"])
