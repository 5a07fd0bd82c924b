"""A fallback whose tool has a key function runs under the record of that key too."""

import pytest

from fsm_tooluse import NetworkError, Runtime

REFUSED = NetworkError("connection refused", maybe_executed=False)
ORDER = {"order": "7"}


def create_runtime(bank, store, **options):
    runtime = Runtime(store=store, retry=None, breaker=None)
    runtime.tool(effect="write", idempotency_key=lambda call: call.arguments["order"], **options)(
        bank.charge
    )

    @runtime.tool(effect="write", fallback="charge")
    def pay(order: str):
        raise REFUSED

    return runtime


@pytest.fixture(params=[False, True], ids=["memory", "sqlite"])
def store(request, tmp_path):
    return tmp_path / "state.db" if request.param else None


@pytest.mark.parametrize("names", [("pay", "pay"), ("pay", "charge"), ("charge", "pay")])
def test_second_call_gets_the_first_result(bank, store, driver, names):
    runtime = create_runtime(bank, store)
    results = [driver.call(runtime, name, ORDER).result for name in names]
    assert (results, bank.charges) == ([{"id": "ch_1"}] * 2, ["7"])


def test_key_in_doubt_blocks_until_it_is_resolved(bank, store):
    runtime = create_runtime(bank, store)
    bank.faults = [ConnectionResetError()]
    fallback = runtime.call("pay", ORDER)
    assert runtime.call("pay", ORDER).error.code == "unsafe_to_repeat"
    runtime.resolve_execution(fallback.id, executed=True, result="found")
    assert (runtime.call("pay", ORDER).result, bank.charges) == ("found", ["7"])


def test_key_of_a_failed_fallback_can_run_again(bank, store):
    runtime = create_runtime(bank, store)
    bank.faults = [REFUSED]
    assert runtime.call("pay", ORDER).error
    assert runtime.call("pay", ORDER).result == {"id": "ch_1"}


def test_two_approved_fallbacks_execute_once(bank, store):
    runtime = create_runtime(bank, store, approval=True)
    held_calls = [runtime.call("pay", ORDER) for _ in range(2)]
    results = [runtime.resume(call.id, approve=True).result for call in held_calls]
    assert (results, bank.charges) == ([{"id": "ch_1"}] * 2, ["7"])
