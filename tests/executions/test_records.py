import asyncio
import os
import subprocess
import sys

import pytest

from fsm_tooluse import NetworkError, ProtocolError, Runtime, ToolContext, ToolError
from fsm_tooluse._journal import writer
from fsm_tooluse._policy.store import StoreUnavailableError
from fsm_tooluse._runtime.runtime import get_engine
from fsm_tooluse.replay import CallFilter, read_calls, replay

ORDER = {"order": "7"}
REFUSED = NetworkError("connection refused", maybe_executed=False)
DECLINED = ProtocolError("HTTP 402", status=402, maybe_executed=False)


@pytest.fixture
def store(tmp_path):
    return tmp_path / "state.db"


def get_skip_reasons(report):
    return [entry.reason for entry in report.entries]


def test_every_write_is_listed_with_its_status(driver, bank, store):
    runtime = bank.create_runtime(store)
    runtime.tool(effect="read", name="get_status")(lambda: 1)
    runtime.call("get_status")
    bank.faults = [None, REFUSED, DECLINED, ConnectionResetError()]
    calls = [driver.call(runtime, "charge", {"order": str(index)}) for index in range(4)]
    executions = list(runtime.list_executions())
    assert [execution.call_id for execution in executions] == [call.id for call in calls]
    assert [each.status for each in executions] == ["succeeded", "failed", "rejected", "in_doubt"]
    assert (executions[0].arguments, executions[0].result) == (None, None)
    (in_doubt,) = runtime.list_executions(status="in_doubt", tool="charge")
    assert (in_doubt.arguments, in_doubt.error.layer) == ({"order": "3", "cents": 100}, "network")


def test_record_is_running_during_the_attempt(store):
    runtime = Runtime(store=store)

    @runtime.tool(effect="write")
    def get_own_status(call: ToolContext):
        return Runtime(store=store).get_execution(call.id).status

    assert get_own_status() == "running"


def test_resolution_as_executed_supplies_the_result(bank, store_target):
    runtime = bank.create_runtime(store_target)
    bank.faults = [ConnectionResetError()]
    call = runtime.call("charge", ORDER, idempotency_key="k")
    execution = runtime.resolve_execution(call.id, executed=True, result={"id": "x"}, by="ops")
    assert (execution.status, execution.resolved_by) == ("succeeded", "ops")
    assert runtime.call("charge", ORDER, idempotency_key="k").result == {"id": "x"}
    with pytest.raises(ToolError, match="is succeeded, not in_doubt"):
        runtime.resolve_execution(call.id, executed=False)
    with pytest.raises(ToolError, match="no execution"):
        runtime.get_execution("unknown")


def test_resolution_as_not_executed_allows_one_replay(bank, store, journal):
    runtime = bank.create_runtime(store, journal=journal)
    bank.faults = [ConnectionResetError()]
    call = runtime.call("charge", ORDER)
    assert get_skip_reasons(replay(runtime, journal)) == ["unsafe"]
    runtime.resolve_execution(call.id, executed=False)
    assert replay(runtime, journal).counts == {"succeeded": 1}
    assert get_skip_reasons(replay(runtime, journal)) == ["done"]


@pytest.mark.parametrize("is_durable", [False, True])
def test_declined_write_is_replayed_only_by_name(bank, store, journal, is_durable):
    runtime = bank.create_runtime(store if is_durable else None, journal=journal)
    bank.faults = [DECLINED]
    call = runtime.call("charge", ORDER)
    assert get_skip_reasons(replay(runtime, journal)) == ["rejected"]
    assert replay(runtime, journal, CallFilter(calls=call.id)).counts == {"succeeded": 1}


def test_replay_needs_the_store_that_the_log_names(bank, store, journal, tmp_path):
    bank.faults = [REFUSED]
    bank.create_runtime(store, journal=journal).call("charge", ORDER)
    for other_store in None, tmp_path / "other.db":
        assert get_skip_reasons(replay(bank.create_runtime(other_store), journal)) == ["unproven"]
    assert bank.charges == []


def test_replays_with_and_without_a_store_share_one_claim(bank, store, journal, monkeypatch):
    bank.faults = [REFUSED]
    bank.create_runtime(journal=journal).call("charge", ORDER)
    replay(bank.create_runtime(store), journal)
    assert get_skip_reasons(replay(bank.create_runtime(), journal)) == ["done"]
    monkeypatch.setenv("XDG_STATE_HOME", str(store.with_name("other_machine")))
    assert get_skip_reasons(replay(bank.create_runtime(), journal)) == ["unproven"]
    assert get_skip_reasons(replay(bank.create_runtime(store), journal)) == ["done"]
    assert bank.charges == ["7"]


def test_expired_record_does_not_allow_a_second_replay(bank, store, journal, clock):
    bank.faults = [REFUSED]
    bank.create_runtime(store, clock, journal).call("charge", ORDER)
    runtime = bank.create_runtime(store, clock)
    replay(runtime, journal)
    clock.advance(40 * 86400)
    assert (get_skip_reasons(replay(runtime, journal)), bank.charges) == (["unproven"], ["7"])


def test_idempotent_failure_is_in_doubt_once_its_key_expires(bank, store, clock):
    runtime = bank.create_runtime(store, clock, effect="idempotent")
    bank.faults = [ConnectionResetError()]
    call = runtime.call("charge", ORDER)
    assert runtime.get_execution(call.id).status == "failed"
    clock.advance(40 * 86400)
    assert [each.call_id for each in runtime.list_executions(status="in_doubt")] == [call.id]


def test_saved_call_restored_twice_executes_once(bank, store):
    runtime = bank.create_runtime(store)
    saved = runtime.advance(runtime.start("charge", ORDER)).to_json()
    for _ in range(2):
        call = ToolContext.from_json(saved)
        while not call.done:
            runtime.advance(call)
    assert (call.stop_reason, bank.charges) == ("unsafe_to_repeat", ["7"])


def test_only_keyed_write_fails_while_the_store_is_unavailable(driver, bank, store, monkeypatch):
    def fail_update(*_):
        raise StoreUnavailableError("disk full")

    runtime = bank.create_runtime(store)
    monkeypatch.setattr(get_engine(runtime).store, "update", fail_update)
    assert driver.call(runtime, "charge", ORDER).state == "SUCCESS"
    keyed = driver.call(runtime, "charge", {"order": "8"}, idempotency_key="k")
    assert (keyed.error.code, bank.charges) == ("store_unavailable", ["7"])


def test_journal_is_synced_before_a_write_only(driver, journal, monkeypatch):
    events = []
    monkeypatch.setattr(writer, "_sync_data", lambda _: events.append("sync"))
    runtime = Runtime(journal)
    for effect in "read", "write":
        runtime.tool(effect=effect, name=effect)(lambda: events.append("run"))
        driver.call(runtime, effect)
    assert events == ["run", "sync", "run"]


@pytest.mark.parametrize("yield_count", range(6))
def test_cancelled_aresume_loses_no_call(bank, store, journal, yield_count):
    runtime = bank.create_runtime(store, journal=journal, approval=True)

    async def cancel_resume():
        held = await runtime.acall("charge", ORDER)
        task = asyncio.create_task(runtime.aresume(held.id, approve=True))
        for _ in range(yield_count):
            await asyncio.sleep(0.001)
        task.cancel()
        await asyncio.gather(task, return_exceptions=True)
        return runtime.get_execution(held.id).status

    status = asyncio.run(cancel_resume())
    (recorded,) = read_calls(journal).calls
    expected_states = {"held": "HELD", "succeeded": "SUCCESS"}
    assert status != "running"
    assert (recorded.state == "HELD") == (status == "held")
    assert recorded.state == expected_states.get(status, recorded.state)


PROGRAM = """
import os, sys
from fsm_tooluse import Runtime
runtime = Runtime(sys.argv[1], store=sys.argv[2] or None)

@runtime.tool(effect="write", approval=sys.argv[3] == "hold")
def charge(order: str):
    os._exit(9)

runtime.call("charge", {"order": "7"})
"""


@pytest.mark.integration
@pytest.mark.skipif(os.name != "posix", reason="a dead owner is detected by its pid")
def test_killed_write_is_in_doubt(store, journal):
    subprocess.run([sys.executable, "-c", PROGRAM, journal, store, "crash"])
    (execution,) = Runtime(store=store).list_executions(status="in_doubt")
    assert execution.arguments == ORDER


@pytest.mark.integration
def test_call_held_in_memory_is_cancelled_at_exit_and_can_be_replayed(bank, journal):
    subprocess.run([sys.executable, "-c", PROGRAM, journal, "", "hold"], check=True)
    assert [call.stop_reason for call in read_calls(journal).calls] == ["cancelled"]
    assert replay(bank.create_runtime(), journal).counts == {"succeeded": 1}


@pytest.mark.integration
def test_call_held_in_memory_can_be_replayed_after_sigterm(bank, journal):
    program = PROGRAM + "import signal; signal.raise_signal(signal.SIGTERM)"
    subprocess.run([sys.executable, "-c", program, journal, "", "hold"])
    (held_call,) = read_calls(journal).calls
    assert held_call.state == "HELD"
    call_filter = CallFilter(calls=held_call.id)
    for _ in range(2):
        replay(bank.create_runtime(), journal, filter=call_filter, force=True)
    assert bank.charges == ["7"]


def test_keyed_write_runs_as_soon_as_the_store_has_recovered(bank, store, monkeypatch):
    runtime = bank.create_runtime(store)
    failover = get_engine(runtime).admission.failover
    monkeypatch.setattr(type(failover), "try_reconnect", lambda _: False)
    failover.begin_failover("the database was locked")
    call = runtime.call("charge", ORDER, idempotency_key="k")
    assert runtime.get_execution(call.id).status == "succeeded"


def test_resolution_has_sync_and_async_forms(driver, bank, store):
    runtime = bank.create_runtime(store)
    bank.faults = [ConnectionResetError()]
    call = runtime.call("charge", ORDER)
    execution = driver.resolve_execution(runtime, call.id, executed=True, result=1, by="ops")
    assert (execution.status, execution.result, execution.resolved_by) == ("succeeded", 1, "ops")


def test_breaker_operations_have_sync_and_async_forms(driver, bank, store):
    runtime = bank.create_runtime(store)
    driver.open_breaker(runtime, "charge")
    assert [breaker.state for breaker in driver.list_breakers(runtime)] == ["OPEN"]
    assert runtime.call("charge", ORDER).error.code == "circuit_open"
    driver.reset_breaker(runtime, "charge")
    assert runtime.call("charge", ORDER).state == "SUCCESS"
