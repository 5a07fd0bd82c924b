"""The memory store evicts old records, but remembers their keys until those expire."""

import pytest

from fsm_tooluse import NetworkError
from fsm_tooluse._executions import record

ORDER = {"order": "7"}


@pytest.fixture(autouse=True)
def reduce_capacity(monkeypatch):
    for table in record.EXECUTIONS, record.UNSYNCED_EXECUTIONS, record.SECRETLESS_EXECUTIONS:
        monkeypatch.setitem(vars(table), "capacity", 2)


def make_other_calls(runtime):
    for index in range(3):
        runtime.call("charge", {"order": "other"}, idempotency_key=f"other-{index}").unwrap()


def test_evicted_key_does_not_run_again_until_it_expires(bank, clock):
    runtime = bank.create_runtime(clock=clock)
    runtime.call("charge", ORDER, idempotency_key="k")
    make_other_calls(runtime)
    assert len(list(runtime.list_executions())) == 2

    clock.advance(86000)
    duplicate = runtime.call("charge", ORDER, idempotency_key="k")
    assert (duplicate.error.code, bank.charges.count("7")) == ("unsafe_to_repeat", 1)

    clock.advance(500)
    first, second = (runtime.call("charge", ORDER, idempotency_key="k") for _ in range(2))
    assert (second.duplicate_of, bank.charges.count("7")) == (first.id, 2)


def test_evicted_key_that_failed_can_run(bank):
    runtime = bank.create_runtime()
    bank.faults = [NetworkError("connection refused", maybe_executed=False)]
    runtime.call("charge", ORDER, idempotency_key="k")
    make_other_calls(runtime)
    assert runtime.call("charge", ORDER, idempotency_key="k").state == "SUCCESS"
