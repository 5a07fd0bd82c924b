import asyncio

import pytest

from fsm_tooluse import ProtocolError, Runtime, ToolState, function_tool
from tests.support import create_scripted_tool, format_triggers

IMMEDIATE_PATH = "start attempt respond succeed"
PACED_PATH = "start wait:pause attempt respond succeed"


def create_runtime(clock, *outcomes, store=None):
    runtime = Runtime(clock=clock, store=store, retry=None)
    runtime.add(function_tool(create_scripted_tool(*outcomes, "ok"), name="t", effect="read"))
    return runtime


def create_throttled_runtime(clock, store=None, **error_fields):
    runtime = create_runtime(clock, ProtocolError(status=429, **error_fields), store=store)
    runtime.call("t")
    return runtime


def test_rate_is_shared_through_store(driver, clock, tmp_path):
    create_throttled_runtime(clock, tmp_path / "state.db")
    other_runtime = create_runtime(clock, store=tmp_path / "state.db")
    assert format_triggers(driver.call(other_runtime, "t")) == PACED_PATH


def test_rate_applies_only_to_throttled_scope(clock):
    runtime = create_throttled_runtime(clock)
    assert format_triggers(runtime.call("t", scope={"tenant": "other"})) == IMMEDIATE_PATH


@pytest.mark.parametrize("error_fields", [{"retry_after": 1}, {"retryable": False}])
def test_hint_or_exhausted_quota_starts_no_rate(clock, error_fields):
    assert (
        format_triggers(create_throttled_runtime(clock, **error_fields).call("t")) == IMMEDIATE_PATH
    )


def test_rate_expires(clock):
    runtime = create_throttled_runtime(clock)
    clock.advance(121)
    assert {format_triggers(runtime.call("t")) for _ in range(5)} == {IMMEDIATE_PATH}


def test_reset_breaker_removes_rate(clock):
    runtime = create_throttled_runtime(clock)
    runtime.reset_breaker("t")
    assert format_triggers(runtime.call("t")) == IMMEDIATE_PATH


def test_wait_beyond_deadline_uses_no_attempt(clock):
    call = create_throttled_runtime(clock).call("t", deadline=0.01)
    assert (call.attempts, call.stop_reason, call.error.code) == (0, "deadline", "rate_limited")


def test_attempt_from_replaced_rate_is_ignored(clock):
    runtime = create_runtime(clock, *[ProtocolError(status=429)] * 3)
    runtime.call("t")
    paced_call = runtime.start("t")
    while paced_call.state is not ToolState.CALLING:
        runtime.advance(paced_call)
    runtime.reset_breaker("t")
    runtime.call("t")
    while not paced_call.done:
        runtime.advance(paced_call)

    start_time = clock.now()
    for _ in range(60):
        runtime.call("t")
    assert clock.now() - start_time < 3


def test_call_on_abandoned_event_loop_does_not_block_queue(clock):
    runtime = create_throttled_runtime(clock)
    waiting_call = runtime.acall("t")
    clock.asleep = lambda *_: asyncio.Event().wait()
    loop = asyncio.new_event_loop()
    task = loop.create_task(waiting_call)
    loop.run_until_complete(asyncio.wait([task], timeout=0))
    clock.advance(6)
    try:
        assert not task.done()
        assert runtime.call("t").state is ToolState.SUCCESS
    finally:
        task.cancel()
        loop.run_until_complete(asyncio.wait([task]))
        loop.close()
