import asyncio
import os
import signal
import subprocess
import sys
import threading
from concurrent.futures import ThreadPoolExecutor
from datetime import date

import pytest
from pydantic import SecretStr

from fsm_tooluse import function_tool
from fsm_tooluse._policy.store import StoreUnavailableError
from fsm_tooluse._runtime.runtime import get_engine
from fsm_tooluse.flows import Flow, FlowError, saved_runs
from fsm_tooluse.replay import replay
from tests.flows.harness import (
    CONNECTION_REFUSED,
    CONNECTION_RESET,
    ToolHarness,
    get_statuses,
    make_if,
    make_step,
)
from tests.support import ROOT

TIMEOUT_SECONDS = 20
DAY_SECONDS = 86400


@pytest.fixture(params=["memory", "durable"])
def harness(request, clock, journal, tmp_path):
    store = tmp_path / "store.db" if request.param == "durable" else None
    return ToolHarness(journal=journal, clock=clock, store=store)


@pytest.fixture
def make_durable_harness(clock, journal, tmp_path):
    """Return a factory of harnesses that share only files, as separate processes do."""
    return lambda: ToolHarness(journal=journal, clock=clock, store=tmp_path / "store.db")


def make_chain(middle_tool="write"):
    return Flow(
        [
            make_step("write", "a", 1),
            make_step(middle_tool, "b", ["$.steps.a.output"]),
            make_step("write", "c", ["$.steps.b.output"]),
        ]
    )


def run_with_error(harness, flow, name, error):
    harness.errors[name] = error
    run = flow.run(harness.runtime)
    harness.errors.clear()
    return run


@pytest.mark.parametrize("middle_tool", ["read", "put", "write"])
def test_resume_runs_each_unfinished_step_once(driver, harness, middle_tool):
    flow = make_chain(middle_tool)
    failed = run_with_error(harness, flow, "b", CONNECTION_REFUSED)
    for _ in range(2):
        run = driver.resume(flow, harness.runtime, failed)
        assert (run.id, run.output, harness.executed) == (failed.id, [[1]], ["a", "b", "c"])


def test_resume_by_id_restores_unmasked_untruncated_values(driver, make_durable_harness):
    user_input = {
        "token": "t0ps3cret",
        "pin": SecretStr("p"),
        "day": date.min,
        "big": "x" * 100_000,
    }
    flow = Flow(
        [make_step("read", "a", "$.user_input"), make_step("write", "b", "$.steps.a.output")]
    )
    first = make_durable_harness()
    second = make_durable_harness()
    first.errors["b"] = CONNECTION_REFUSED
    flow.run(first.runtime, user_input, run_id="order-7", scope={"tenant": "acme"})
    assert [(run.id, run.status) for run in saved_runs(second.runtime)] == [("order-7", "failure")]

    run = driver.resume(Flow.of_run(second.runtime, "order-7"), second.runtime, "order-7")
    assert (run.output, second.executed, run.steps[1].call.scope) == (
        user_input,
        ["b"],
        {"tenant": "acme"},
    )
    assert saved_runs(first.runtime)[0].status == "success"
    with pytest.raises(FlowError, match="already exists"):
        flow.run(first.runtime, user_input, run_id="order-7")


def test_crash_after_the_first_store_update_is_resumable(make_durable_harness, monkeypatch):
    flow = make_chain()
    first = make_durable_harness()
    second = make_durable_harness()
    store = get_engine(first.runtime).store
    update = store.update

    def update_and_exit(*arguments):
        update(*arguments)
        raise SystemExit

    monkeypatch.setattr(store, "update", update_and_exit)
    with pytest.raises(SystemExit):
        flow.run(first.runtime, run_id="order-7")
    assert flow.resume(second.runtime, "order-7").ok
    assert [(run.id, run.status) for run in saved_runs(second.runtime)] == [("order-7", "success")]


def test_in_doubt_write_is_never_repeated(driver, harness):
    flow = make_chain()
    run = run_with_error(harness, flow, "b", CONNECTION_RESET)
    for _ in range(2):
        run = driver.resume(flow, harness.runtime, run)
        assert (get_statuses(run), run.error.code) == ("success failure skipped", "in_doubt")
    assert harness.executed == ["a", "b"]


@pytest.mark.parametrize(
    ("overrides", "executed", "output"),
    [({"done": {"b": 9}}, "abc", [9]), ({"again": ["b"]}, "abbc", [[1]])],
)
def test_done_or_again_resolves_an_in_doubt_step_once(driver, harness, overrides, executed, output):
    flow = make_chain()
    failed = run_with_error(harness, flow, "b", CONNECTION_RESET)
    for _ in range(2):
        assert driver.resume(flow, harness.runtime, failed, **overrides).output == output
    assert "".join(harness.executed) == executed


def test_resume_in_another_store_preserves_step_states(clock, make_durable_harness):
    flow = make_chain()
    first = ToolHarness(clock=clock)
    second = make_durable_harness()
    run = flow.resume(first.runtime, run_with_error(first, flow, "b", CONNECTION_RESET))
    flow.resume(second.runtime, run)
    assert get_statuses(flow.resume(second.runtime, run.id)) == "success failure skipped"
    assert second.executed == []


@pytest.mark.parametrize(
    ("elapsed_seconds", "ok"), [(DAY_SECONDS / 2, True), (DAY_SECONDS * 2, False)]
)
def test_idempotent_step_reuses_its_key_until_the_key_expires(harness, clock, elapsed_seconds, ok):
    flow = make_chain("put")
    failed = run_with_error(harness, flow, "b", CONNECTION_RESET)
    clock.advance(elapsed_seconds)
    assert flow.resume(harness.runtime, failed).ok is ok
    assert list(filter(None, harness.idempotency_keys)) == [
        failed.steps["b"].call.idempotency_key
    ] * (1 + ok)


def test_loop_resumes_from_the_failed_item(driver, harness):
    flow = Flow([make_step("write", "pay", "$.item", for_each=[5, 6, 7])])
    run = driver.resume(
        flow, harness.runtime, run_with_error(harness, flow, "pay#1", CONNECTION_REFUSED)
    )
    assert (run.output, harness.executed) == ([5, 6, 7], ["pay#0", "pay#1", "pay#2"])


def test_provisional_read_is_repeated_after_the_write(harness):
    flow = Flow(
        [make_step("read", "before"), make_step("write", "pay"), make_step("read", "balance")]
    )
    assert flow.resume(harness.runtime, run_with_error(harness, flow, "pay", CONNECTION_REFUSED)).ok
    assert harness.executed == ["before", "balance", "pay", "balance"]


@pytest.mark.parametrize("effect", ["read", "write"])
def test_held_step_passes_its_output_on_after_approval(driver, harness, effect):
    harness.add_tool("gated", effect=effect, approval=True)
    flow = make_chain("gated")
    held = driver.run(flow, harness.runtime)
    assert get_statuses(driver.resume(flow, harness.runtime, held)) == "success held skipped"
    (call,) = harness.runtime.pending()
    driver.resume(harness.runtime, call.id, approve=True)
    for _ in range(2):
        assert driver.resume(flow, harness.runtime, held).output == [[1]]
    assert harness.executed == ["a", "b", "c"]


def test_step_first_held_during_a_resume_is_resumable(harness):
    flow = make_chain("approved")
    held = flow.resume(harness.runtime, run_with_error(harness, flow, "a", CONNECTION_REFUSED))
    harness.runtime.resume(held.pending[0].id, approve=True)
    assert (flow.resume(harness.runtime, held).output, harness.executed) == ([[1]], ["a", "b", "c"])


def test_denied_step_stays_denied_without_again(harness):
    flow = make_chain("approved")
    run = flow.run(harness.runtime)
    harness.runtime.resume(run.pending[0].id, approve=False)
    for _ in range(2):
        run = flow.resume(harness.runtime, run)
        assert (run.error.code, harness.runtime.pending()) == ("denied", [])
    run = flow.resume(harness.runtime, run, again=["b"])
    harness.runtime.resume(run.pending[0].id, approve=True)
    assert (flow.resume(harness.runtime, run).output, harness.executed) == ([[1]], ["a", "b", "c"])


def test_approved_in_doubt_write_is_not_held_again(harness):
    flow = make_chain("approved")
    held = flow.run(harness.runtime)
    harness.errors["b"] = CONNECTION_RESET
    harness.runtime.resume(held.pending[0].id, approve=True)
    codes = [flow.resume(harness.runtime, held).error.code for _ in range(2)]
    assert (codes, harness.runtime.pending()) == (["connection_failed", "in_doubt"], [])


def test_unserializable_output_must_be_supplied_with_done(make_durable_harness):
    flow = Flow([make_step("create_object", "a"), make_step("write", "b", "$.steps.a.output")])
    first = make_durable_harness()
    second = make_durable_harness()
    for item in first, second:
        item.runtime.add(function_tool(lambda: object(), name="create_object", effect="write"))
    failed = run_with_error(first, flow, "b", CONNECTION_REFUSED)
    run = flow.resume(second.runtime, failed.id)
    assert (get_statuses(run), second.executed) == ("success failure", [])
    assert "a succeeded earlier, but its output was not saved" in run.error.message
    assert flow.resume(second.runtime, failed.id, done={"a": 5}).output == 5


def test_flow_run_object_retains_an_unserializable_output(harness):
    unserializable = object()
    harness.runtime.add(function_tool(lambda: unserializable, name="create_object", effect="write"))
    flow = Flow([make_step("create_object", "a"), make_step("write", "b", "$.steps.a.output")])
    assert (
        flow.resume(harness.runtime, run_with_error(harness, flow, "b", CONNECTION_REFUSED)).output
        is unserializable
    )


def test_resume_skips_a_replayed_step(harness, journal):
    flow = make_chain()
    failed = run_with_error(harness, flow, "b", CONNECTION_REFUSED)
    replay(harness.runtime, [journal])
    assert harness.executed == ["a", "b"]
    assert (flow.resume(harness.runtime, failed).output, harness.executed) == (
        [[1]],
        ["a", "b", "c"],
    )


@pytest.mark.parametrize("overrides", [{}, {"done": {"b": 1}}])
def test_replay_of_an_old_log_skips_a_resumed_step(harness, journal, overrides):
    flow = make_chain()
    failed = run_with_error(harness, flow, "b", CONNECTION_REFUSED)
    (old := journal.with_name("old.jsonl")).write_bytes(journal.read_bytes())
    assert flow.resume(harness.runtime, failed, **overrides).ok
    harness.executed.clear()
    replay(harness.runtime, [old])
    assert harness.executed == []


def test_replay_skips_a_write_with_an_unresolved_reference(harness, journal):
    Flow([make_step("write", value="$.user_input.missing")]).run(harness.runtime)
    replay(harness.runtime, [journal])
    assert harness.executed == []


def test_concurrent_resumes_take_one_branch_and_write_once(harness):
    barrier = threading.Barrier(4, timeout=TIMEOUT_SECONDS)
    counter = iter(range(4))

    def read_counter():
        barrier.wait()
        return next(counter) % 2

    harness.runtime.add(function_tool(read_counter, effect="read"))
    choice = make_if("$.steps[1].output == 0", [make_step("write", "x")], [make_step("write", "y")])
    flow = Flow([make_step("read", "gate"), make_step("read_counter", after="gate"), choice])
    failed = run_with_error(harness, flow, "gate", CONNECTION_REFUSED)
    with ThreadPoolExecutor(4) as pool:
        runs = list(pool.map(lambda _: flow.resume(harness.runtime, failed), range(4)))
    assert any(run.ok for run in runs)
    assert [name for name in harness.executed if name != "gate"] in (["x"], ["y"])


def test_again_does_not_override_a_running_write(make_durable_harness):
    first = make_durable_harness()
    second = make_durable_harness()
    messages = []
    flow = Flow([make_step("resume_concurrently", "pay")])

    def resume_concurrently():
        messages.append(flow.resume(second.runtime, "r", again=["pay"]).error.message)

    first.runtime.add(function_tool(resume_concurrently, effect="write"))
    second.add_tool("resume_concurrently", effect="write")
    assert flow.run(first.runtime, run_id="r").ok
    assert (second.executed, "is running" in messages[0]) == ([], True)


def test_cancelled_write_is_in_doubt(make_durable_harness):
    harness = make_durable_harness()

    @harness.runtime.tool(effect="write")
    async def cancel_self():
        harness.executed.append("cancel_self")
        asyncio.current_task().cancel()
        await asyncio.sleep(0)  # Delivers the cancellation.

    flow = Flow([make_step("cancel_self")])
    with pytest.raises(asyncio.CancelledError):
        asyncio.run(flow.arun(harness.runtime, run_id="r"))
    assert "may have run already" in flow.resume(harness.runtime, "r").error.message
    assert harness.executed == ["cancel_self"]


def test_store_failure_blocks_later_writes(make_durable_harness, monkeypatch):
    harness = make_durable_harness()
    store = get_engine(harness.runtime).store
    update = store.update
    patches = []

    def fail_once(table, key, *args):
        if not key.endswith("/a"):
            return update(table, key, *args)
        monkeypatch.setattr(store, "update", update)
        raise StoreUnavailableError("the disk is full")

    @harness.runtime.tool(effect="read")
    def fill_disk():
        if not patches:
            patches.append(monkeypatch.setattr(store, "update", fail_once))

    flow = Flow([make_step("fill_disk", "a"), make_step("write", "b")])
    run = flow.run(harness.runtime)
    assert (get_statuses(run), run.error.code, harness.executed) == (
        "success failure",
        "store_unavailable",
        [],
    )
    assert flow.resume(harness.runtime, run).ok


@pytest.mark.parametrize(
    ("overrides", "expected_message"),
    [
        ({"flow": make_chain("read")}, "started with a different flow"),
        ({"run": "nope"}, "cannot find run 'nope'"),
        ({"again": ["bb"]}, "did you mean b"),
        ({"again": ["b"], "done": {"b": 1}}, "cannot be in both"),
        ({"wait": 31 * DAY_SECONDS}, "more than 30 days ago"),
    ],
)
def test_invalid_resume_is_rejected(harness, clock, overrides, expected_message):
    options = {
        "flow": make_chain(),
        "run": run_with_error(harness, make_chain(), "b", CONNECTION_REFUSED),
    } | overrides
    clock.advance(options.pop("wait", 0))
    with pytest.raises(FlowError, match=expected_message):
        options.pop("flow").resume(harness.runtime, **options)
    assert harness.executed == ["a"]


SIGKILL_SCRIPT = """
import os, signal, sys
from fsm_tooluse import function_tool
from tests.flows.harness import ToolHarness
from tests.flows.test_resume import make_chain

harness = ToolHarness(store=sys.argv[1])
kill_self = lambda value: os.kill(os.getpid(), signal.SIGKILL)
harness.runtime.add(function_tool(kill_self, name="fatal", effect=sys.argv[2]))
make_chain("fatal").run(harness.runtime, run_id="r")
"""


@pytest.mark.integration
@pytest.mark.skipif(os.name != "posix", reason="needs SIGKILL")
@pytest.mark.parametrize(
    ("effect", "executed"), [("read", "bc"), ("idempotent", "bc"), ("write", "")]
)
def test_killed_run_is_resumed_by_another_process(tmp_path, effect, executed):
    store = tmp_path / "store.db"
    process = subprocess.run([sys.executable, "-c", SIGKILL_SCRIPT, store, effect], cwd=ROOT)
    assert process.returncode == -signal.SIGKILL
    harness = ToolHarness(store=store)
    harness.add_tool("fatal", effect=effect)
    (saved,) = saved_runs(harness.runtime)
    run = Flow.of_run(harness.runtime, saved.id).resume(harness.runtime, saved.id)
    assert (saved.status, "".join(harness.executed), run.ok) == (
        "running",
        executed,
        bool(executed),
    )


def test_resumed_report_masks_the_secrets_of_restored_steps(make_durable_harness):
    harness = make_durable_harness()
    harness.runtime.add(
        function_tool(lambda: {"pin": "4711"}, name="pin", effect="read", secrets="pin")
    )
    flow = Flow([make_step("pin"), make_step("write", "b")])
    run = flow.resume(harness.runtime, run_with_error(harness, flow, "b", CONNECTION_REFUSED).id)
    assert run.to_dict()["steps"][0]["output"] == {"pin": "***"}
