"""Each runtime simulates a process with a memory store. All of them write one journal."""

import pytest

from fsm_tooluse import NetworkError, ProtocolError, Runtime
from fsm_tooluse.replay import replay
from fsm_tooluse.testing import FakeClock

REFUSED = NetworkError("connection refused", maybe_executed=False)
DECLINED = ProtocolError("HTTP 402", status=402, maybe_executed=False)
RESET = ConnectionResetError("reset by peer")


class Processes:
    def __init__(self, journal):
        self.clock = FakeClock()
        self.charges = []
        self._journal = journal

    def create_runtime(self, fault=None, journal=None):
        runtime = Runtime(journal, clock=self.clock, retry=None)

        @runtime.tool(effect="write", idempotency_key=lambda call: call.arguments["order"])
        def charge(order: str):
            if fault in (None, RESET):
                self.charges.append(order)
            if fault:
                raise fault

        return runtime

    def call(self, fault, order="7", scope=None):
        self.clock.advance(1)
        self.create_runtime(fault, self._journal).call("charge", {"order": order}, scope=scope)

    def replay(self):
        report = replay(self.create_runtime(), self._journal)
        return [entry.reason or entry.outcome for entry in report.entries]


@pytest.fixture
def processes(journal):
    return Processes(journal)


@pytest.mark.parametrize(
    ("faults", "expected"),
    [
        ([REFUSED, REFUSED], ["superseded", "succeeded"]),
        ([REFUSED, None], ["superseded"]),
        ([None, REFUSED], ["superseded"]),
        ([RESET, REFUSED], ["unsafe", "superseded"]),
        ([REFUSED, DECLINED], ["succeeded", "rejected"]),
    ],
)
def test_writes_with_one_key_execute_once(processes, faults, expected):
    for fault in faults:
        processes.call(fault)
    assert processes.replay() == expected
    processes.replay()
    assert processes.charges == ["7"]


def test_failure_after_a_replay_of_its_key_is_skipped(processes):
    processes.call(REFUSED)
    processes.replay()
    processes.call(REFUSED)
    assert processes.replay() == ["done", "superseded"]


def test_other_key_other_scope_and_expired_key_are_replayed(processes):
    processes.call(None)
    processes.call(REFUSED, order="8")
    processes.call(REFUSED, scope={"tenant": "acme"})
    processes.clock.advance(86400)
    processes.call(REFUSED)
    assert processes.replay() == ["succeeded"] * 3


@pytest.mark.parametrize("has_written", [False, True])
def test_idempotent_calls_with_one_key_make_a_nested_write_once(journal, has_written):
    emails = []

    def create_runtime(fault):
        runtime = Runtime(journal, retry=None)
        send_email = runtime.tool(name="send_email", effect="write")(lambda: emails.append("sent"))

        @runtime.tool(effect="idempotent", idempotency_key=lambda call: "order-7")
        def update_order():
            if has_written or not fault:
                send_email()
            if fault:
                raise fault

        return runtime

    application = create_runtime(REFUSED)
    application.call("update_order")
    (application if has_written else create_runtime(REFUSED)).call("update_order")
    replay(create_runtime(None), journal)
    assert emails == ["sent"]


def test_call_is_superseded_by_a_success_with_the_key_of_its_fallback(processes, journal):
    def create_runtime(fault):
        runtime = processes.create_runtime(fault, journal)

        @runtime.tool(effect="write", fallback="charge")
        def pay(order: str):
            raise REFUSED

        return runtime

    create_runtime(REFUSED).call("pay", {"order": "7"})
    processes.call(None)
    reasons = [entry.reason for entry in replay(create_runtime(None), journal).entries]
    assert (sorted(reasons), processes.charges) == (["fallback", "superseded"], ["7"])
