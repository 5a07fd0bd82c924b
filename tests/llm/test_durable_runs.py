"""Runs across crashes, cancellation, turns, processes and nested approvals."""

import asyncio
import json
import os
import signal
import sqlite3
import subprocess
import sys
import threading
from collections import Counter
from contextlib import closing

import pytest

from fsm_tooluse import Runtime, ToolError
from fsm_tooluse._policy.store import StoreUnavailableError
from fsm_tooluse._runtime.runtime import get_engine
from fsm_tooluse.flows import Flow
from fsm_tooluse.llm import Agent, Run
from fsm_tooluse.testing import ScriptedModel
from tests.llm.wire import CHAT

PAY = ("pay", {"amount": 200})
CHARGE = ("charge", {"amount": 5})
MAIL = ("mail", {})

# Each crash point is a forked process that is killed before or after a store update or a write.
CRASHING_APP = """
import itertools, json, os, signal
from pathlib import Path
from fsm_tooluse import Runtime, ToolError
from fsm_tooluse._runtime.runtime import get_engine
from fsm_tooluse.llm import Agent
from fsm_tooluse.testing import ScriptedModel

def run_app(crash_index):
    runtime = Runtime(store="state.db")
    points = itertools.count()
    def pass_crash_point():
        if next(points) == crash_index:
            os.kill(os.getpid(), signal.SIGKILL)

    store_type = type(get_engine(runtime).store)
    update = store_type.update
    def update_and_crash(store, table, key, reducer, *args):
        changes = []
        def reduce(state, event, now):
            new_state, result = reducer(state, event, now)
            changes.append(new_state is not state)
            return new_state, result
        result = update(store, table, key, reduce if table.durable else reducer, *args)
        if any(changes):
            pass_crash_point()
        return result
    store_type.update = update_and_crash

    def write(name: str):
        with open("effects", "a") as effects:
            print(name, file=effects)
        pass_crash_point()
    runtime.tool(effect="write", name="mail")(write)
    runtime.tool(effect="write", name="refund", approval=True)(write)

    script = [
        [("mail", {"name": "a"}), ("refund", {"name": "b"}), ("mail", {"name": "c"})],
        ("mail", {"name": "d"}),
        "Done.",
    ]
    def reply(messages):
        return script[sum(message["role"] == "assistant" for message in messages)]
    agent = Agent(runtime, ScriptedModel(*[reply] * 3))
    try:
        run = agent.resume("r1")
    except ToolError as error:
        assert error.code == "unknown_run"
        run = agent.run("Go.", run_id="r1")
    if run.stop_reason == "held":
        run = agent.resume("r1", True)
    in_doubt = [each.arguments["name"] for each in runtime.list_executions(status="in_doubt")]
    effects = Path("effects").read_text().split()
    print(json.dumps([run.text, effects, in_doubt, len(runtime.pending())]), flush=True)

def fork_app(crash_index):
    if not (pid := os.fork()):
        run_app(crash_index)
        os._exit(0)
    return os.waitstatus_to_exitcode(os.waitpid(pid, 0)[1])

warm_runtime = Runtime()
warm_runtime.tool(effect="read", name="t")(lambda x=1: x)
Agent(warm_runtime, ScriptedModel("Loads the lazy imports once.")).run("Go.").to_json()
root = Path.cwd()
for crash_index in itertools.count():
    (root / str(crash_index)).mkdir()
    os.chdir(root / str(crash_index))
    if (code := fork_app(crash_index)) == 0:
        break
    assert code == -signal.SIGKILL and fork_app(-1) == 0
"""


@pytest.fixture
def durable_shop(shop, tmp_path, clock):
    runtime = Runtime(store=tmp_path / "state.db", clock=clock)
    runtime.add(*shop.tools.values())
    return runtime


@pytest.fixture(params=["shop", "durable_shop"])
def runtime(request):
    return request.getfixturevalue(request.param)


def get_results(run):
    return [content for _, content in CHAT.results(run.messages)]


@pytest.mark.integration
@pytest.mark.skipif(not hasattr(os, "fork") or not hasattr(signal, "SIGKILL"), reason="needs fork")
def test_run_killed_at_every_point_resumes_without_repeating_a_write(tmp_path):
    process = subprocess.run(
        [sys.executable, "-c", CRASHING_APP], cwd=tmp_path, capture_output=True, text=True
    )
    assert process.returncode == 0, process.stderr
    outcomes = list(map(json.loads, process.stdout.splitlines()))
    assert len(outcomes) > 30
    for text, effects, in_doubt, pending_count in outcomes:
        assert (text, pending_count, max(Counter(effects).values())) == ("Done.", 0, 1)
        assert (effects, {*effects, *in_doubt}) == (sorted(effects), set("abcd"))


class TestRunId:
    def test_held_run_resumes_by_id(self, runtime, driver, executed):
        agent = Agent(runtime, ScriptedModel(PAY, "Done."))
        assert driver.run(agent, "Go.", run_id="r1").id == "r1"
        assert driver.resume(agent, "r1").stop_reason == "held"
        assert (driver.resume(agent, "r1", True).text, executed) == ("Done.", [("pay", 200)])

    def test_ended_run_is_returned(self, durable_shop):
        Agent(durable_shop, ScriptedModel("[1]")).run("Go.", run_id="r1")
        assert Agent(durable_shop, ScriptedModel(), output_type=list[int]).resume("r1").output == [
            1
        ]

    def test_same_input_is_refused_and_next_turn_shares_the_guard(self, runtime, executed):
        agent = Agent(runtime, ScriptedModel(CHARGE, "Unsure.", CHARGE, "Unsure."))
        agent.run("Go.", run_id="r1")
        with pytest.raises(ValueError, match="resume"):
            agent.run("Go.", run_id="r1")
        assert agent.run("Again.", run_id="r1").calls[0].error.code == "unsafe_to_repeat"
        assert executed == [("charge", 5)]

    def test_unknown_id_raises(self, runtime):
        with pytest.raises(ToolError, match="no run 'r1'"):
            Agent(runtime, ScriptedModel()).resume("r1")

    def test_running_run_cannot_be_resumed(self, runtime):
        def reply(_):
            with pytest.raises(ToolError, match="is running"):
                Agent(runtime, ScriptedModel()).resume("r1")
            return "Done."

        assert Agent(runtime, ScriptedModel(reply)).run("Go.", run_id="r1").text == "Done."


class TestRetention:
    @pytest.mark.parametrize("run_id", [None, "r1"])
    def test_ended_run_leaves_no_secret_in_the_store(self, durable_shop, tmp_path, run_id):
        @durable_shop.tool(effect="write")
        def log_in(user: str, password: str, cvv: str) -> dict:
            return {"user": user, "access_token": "issued-zq9"}

        request = "log_in", {"user": "ann", "password": "typed-zq9", "cvv": "q9z"}
        agent = Agent(durable_shop, ScriptedModel(request, "Done."))
        run = agent.run("Log ann in with typed-zq9.", run_id=run_id)
        assert run.calls[0].result["access_token"] == "issued-zq9"
        assert "typed-zq9" in run.messages[0]["content"]
        stored = b"".join(path.read_bytes() for path in tmp_path.glob("state.db*"))
        assert (b"-zq9" in stored, b"q9z" in stored) == (False, False)
        if run_id:
            restored = agent.resume(run_id)
            assert (restored.output, restored.calls[0].result["user"]) == ("Done.", "ann")
            assert len(restored.messages) == len(run.messages)

    def test_ended_run_without_run_id_keeps_no_messages(self, durable_shop, tmp_path):
        agent = Agent(durable_shop, ScriptedModel(MAIL, "Done."))
        run = agent.run("A private prompt.")
        with closing(sqlite3.connect(tmp_path / "state.db")) as connection:
            dump = "".join(connection.iterdump()).lower()
        assert run.id in dump
        assert "private" not in dump
        assert b"private".hex() not in dump
        with pytest.raises(ToolError, match="has ended"):
            agent.resume(run.id)

    def test_guard_outlasts_the_messages_of_an_ended_run(self, durable_shop, clock, executed):
        agent = Agent(durable_shop, ScriptedModel(CHARGE, "Unsure.", CHARGE, "Unsure."))
        agent.run("Go.", run_id="r1")
        clock.advance(2 * 86400)
        with pytest.raises(ToolError, match="has ended"):
            agent.resume("r1")
        assert agent.run("Again.", run_id="r1").calls[0].error.code == "unsafe_to_repeat"
        assert executed == [("charge", 5)]

    def test_copy_resumes_after_the_stored_messages_expire(self, durable_shop, clock):
        agent = Agent(durable_shop, ScriptedModel(MAIL, MAIL, "Done."), max_rounds=1)
        run = agent.resume(agent.run("Go.").id)
        clock.advance(30 * 86400)
        with pytest.raises(ToolError, match="has expired"):
            agent.resume(run.id)
        assert agent.resume(run).text == "Done."


def test_run_at_max_rounds_gets_as_many_rounds_again(runtime):
    agent = Agent(runtime, ScriptedModel(*[MAIL] * 4, "Done."), max_rounds=2)
    run = agent.resume(agent.run("Go."))
    assert (run.stop_reason, run.rounds) == ("max_rounds", 4)
    assert agent.resume(Run.from_json(run.to_json())).text == "Done."


def test_cancellation_during_claim_loses_neither_call_nor_run(runtime, executed, monkeypatch):
    agent = Agent(runtime, ScriptedModel(PAY, "Done."))
    held = agent.run("Go.")
    approvals = get_engine(runtime).approvals
    claim_call = approvals.claim_call

    async def cancel_resume():
        task = asyncio.create_task(agent.aresume(held, True))
        loop = asyncio.get_running_loop()
        cancelled = threading.Event()

        def claim_and_cancel(*args):
            claim_call(*args)
            loop.call_soon_threadsafe(lambda: (task.cancel(), cancelled.set()))
            cancelled.wait(30)

        monkeypatch.setattr(approvals, "claim_call", claim_and_cancel)
        with pytest.raises(asyncio.CancelledError):
            await task
        monkeypatch.setattr(approvals, "claim_call", claim_call)

    asyncio.run(cancel_resume())
    assert (executed, len(runtime.pending())) == ([], 1)
    assert (agent.resume(held, True).text, executed) == ("Done.", [("pay", 200)])


def test_interrupted_resume_does_not_approve_a_later_call(runtime, executed):
    later = ("pay", {"amount": 900})
    agent = Agent(runtime, ScriptedModel(PAY, KeyboardInterrupt(), later))
    held = agent.run("Go.")
    with pytest.raises(KeyboardInterrupt):
        agent.resume(held, True)
    assert agent.resume(held, True).pending[0].arguments == {"amount": 900}
    assert executed == [("pay", 200)]


def test_write_is_refused_if_its_turn_cannot_be_stored(durable_shop, executed, monkeypatch):
    store = get_engine(durable_shop).store
    update = type(store).update

    def fail_checkpoints(self, table, *args):
        if table.name == "agent_runs.v1":
            raise StoreUnavailableError("the disk is full")
        return update(self, table, *args)

    monkeypatch.setattr(type(store), "update", fail_checkpoints)
    run = Agent(durable_shop, ScriptedModel([("find", {}), MAIL], "Done.")).run("Go.")
    assert (executed, run.calls[1].error.code) == ([("find", "")], "store_unavailable")


class TestTurns:
    @pytest.mark.parametrize("protocol", ["native", "schema"])
    def test_guard_lasts_until_the_doubt_is_resolved(self, runtime, executed, protocol):
        call = CHARGE if protocol == "native" else '{"tool": "charge", "arguments": {"amount": 5}}'
        agent = Agent(runtime, ScriptedModel(*[call, "Unsure."] * 4), protocol=protocol)
        first = agent.run("Go.")
        agent.run("Go.")  # Another conversation with the same text.
        second = agent.run("Again.", messages=json.loads(json.dumps(first.messages)))
        assert (second.calls[0].error.code, len(executed)) == ("unsafe_to_repeat", 2)
        runtime.resolve_execution(first.calls[0].id, executed=True, result="ch_1")
        assert agent.run("Now?", messages=second.messages).calls[0].result == "ch_1"

    def test_held_call_is_shared_by_both_turns(self, runtime, executed):
        agent = Agent(runtime, ScriptedModel(PAY, PAY, "Done.", "Done."))
        first = agent.run("Go.")
        second = agent.run("Any news?", messages=first.messages)
        assert [call.id for call in runtime.pending()] == [second.pending[0].id]
        assert [agent.resume(run, True).calls[0].result for run in (second, first)] == ["paid"] * 2
        assert executed == [("pay", 200)]


class TestDecisions:
    @pytest.mark.parametrize("is_external", [True, False])
    def test_denial_reaches_model_and_cancels_later_writes(self, runtime, executed, is_external):
        agent = Agent(runtime, ScriptedModel([PAY, MAIL, ("find", {})], "Done."))
        held = agent.run("Go.")
        if is_external:
            runtime.resume(held.pending[0].id, approve=False, reason="over budget")
        run = agent.resume(held) if is_external else agent.resume(held, False, reason="over budget")
        assert "over budget" in get_results(run)[0]
        assert (run.text, executed) == ("Done.", [("find", "")])

    def test_approval_from_another_runtime_reaches_run(self, durable_shop, executed, tmp_path):
        agent = Agent(durable_shop, ScriptedModel([PAY, MAIL], "Done."))
        held = agent.run("Go.", run_id="r1")
        back_office = Runtime(store=tmp_path / "state.db")
        back_office.add(durable_shop.tools["pay"])
        back_office.resume(held.pending[0].id, approve=True)
        assert get_results(agent.resume("r1")) == ["paid", "sent"]
        assert executed == [("pay", 200), ("mail", "")]


class TestNestedCalls:
    STEPS = (
        {"tool": "mail", "input": {"to": "a"}},
        {"tool": "pay", "input": {"amount": 200}},
        {"tool": "pay", "input": {"amount": 300}},
        {"tool": "mail", "input": {"to": "b"}},
    )
    EXECUTED = (("mail", "a"), ("pay", 200), ("pay", 300), ("mail", "b"))

    @pytest.fixture(params=["flow", "agent", "agent_in_memory"])
    def parent(self, request):
        """Return a runtime with the tool `delegate`, and a call of that tool."""
        runtime = request.getfixturevalue("shop" if "memory" in request.param else "durable_shop")
        if request.param == "flow":
            runtime.add(Flow(list(self.STEPS)).as_tool(runtime, name="delegate"))
            return runtime, ("delegate", {})
        calls = [(step["tool"], step["input"]) for step in self.STEPS]
        runtime.add(Agent(runtime, ScriptedModel(calls, "sent")).as_tool(name="delegate"))
        return runtime, ("delegate", {"task": "Pay."})

    def test_held_call_holds_run_and_parent_continues(self, parent, driver, executed):
        runtime, call = parent
        agent = Agent(runtime, ScriptedModel(call, "Done."))
        run = driver.run(agent, "Go.")
        for amount in 200, 300:
            assert [call.arguments for call in run.pending] == [{"amount": amount}]
            run = driver.resume(agent, Run.from_json(run.to_json()), True)
        assert (run.text, get_results(run), tuple(executed)) == ("Done.", ["sent"], self.EXECUTED)
        assert list(runtime.list_executions(status="in_doubt")) == []

    def test_denial_stops_the_later_writes(self, parent, executed):
        runtime, call = parent
        agent = Agent(runtime, ScriptedModel(call, "Done."))
        run = agent.run("Go.")
        while run.pending:
            run = agent.resume(run, False)
        assert (run.text, executed) == ("Done.", [("mail", "a")])

    def test_repeat_in_next_turn_is_held_by_the_same_call(self, parent, executed):
        runtime, call = parent
        agent = Agent(runtime, ScriptedModel(call, call))
        first = agent.run("Go.")
        second = agent.run("Any news?", messages=first.messages)
        assert [call.id for call in second.pending] == [call.id for call in runtime.pending()]
        assert (len(second.pending), executed) == (1, [("mail", "a")])

    @pytest.mark.parametrize("unwraps", [True, False])
    def test_function_is_not_called_again(self, runtime, executed, unwraps):
        @runtime.tool(effect="write")
        def delegate():
            executed.append("delegate")
            run = Agent(runtime, ScriptedModel(PAY)).run("Pay.")
            return run.unwrap() if unwraps else run.text

        agent = Agent(runtime, ScriptedModel(("delegate", {}), "Done."))
        run = agent.resume(agent.run("Go."), True)
        assert executed == ["delegate", ("pay", 200)]
        assert json.loads(get_results(run)[0])["held_calls"] == [{"tool": "pay", "result": "paid"}]
