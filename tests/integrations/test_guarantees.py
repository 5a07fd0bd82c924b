"""The guarantees that every adapter gives, against the real frameworks."""

import json
import subprocess
import sys

import pytest

from fsm_tooluse.flows import Flow
from fsm_tooluse.llm import Agent
from fsm_tooluse.testing import ScriptedModel
from tests.integrations.frameworks import FRAMEWORKS, LangChainConversation
from tests.integrations.shop import create_shop
from tests.support import ROOT

pytestmark = pytest.mark.integration

CHARGE = ("charge_card", {"cents": 500})
REFUND = ("refund_order", {"order": 7})
OTHER_REFUND = ("refund_order", {"order": 8})


def create_email(body, latency=0):
    return "send_email", {"body": body, "latency": latency}


@pytest.fixture(params=FRAMEWORKS)
def framework(request):
    return request.param


@pytest.fixture
def shop(tmp_path):
    return create_shop(tmp_path / "shop.db")


@pytest.fixture
def runtime(shop):
    return shop[0]


@pytest.fixture
def effects(shop):
    return shop[1]


@pytest.fixture
def conversation(framework, runtime, chat, tmp_path):
    return FRAMEWORKS[framework](runtime, chat.url, tmp_path)


def test_charge_in_doubt_never_runs_twice(framework, chat, tmp_path):
    runtime, effects = create_shop()
    conversation = FRAMEWORKS[framework](runtime, chat.url, tmp_path)
    chat.turns = [[CHARGE, CHARGE], [CHARGE], None, [CHARGE]]
    conversation.send()
    conversation.send("Try again.")
    assert effects == ["charge"]
    assert ["unsafe_to_repeat" in text for text in chat.get_results()] == [False, True, True, True]

    [execution] = runtime.list_executions(status="in_doubt")
    runtime.resolve_execution(execution.call_id, executed=True, result="ch_1")
    chat.turns = [[CHARGE]]
    conversation.send("And now?")
    assert (effects, chat.get_results()[-1]) == (["charge"], "ch_1")


def test_doubt_does_not_block_another_conversation(framework, runtime, effects, chat, tmp_path):
    for name in "ab":
        options = {"conversation_id": name} if framework == "openai_agents" else {}
        chat.turns = [[CHARGE]]
        FRAMEWORKS[framework](runtime, chat.url, tmp_path / name, **options).send()
    assert effects == ["charge", "charge"]


def test_successful_write_can_be_repeated_with_a_reused_call_id(conversation, effects, chat):
    chat.reuses_call_ids = True
    for _ in range(2):
        chat.turns = [[create_email("hello")]]
        conversation.send()
    assert effects == ["hello", "hello"]


def test_calls_run_in_request_order(conversation, effects, chat):
    emails = [create_email("a", 0.1), create_email("b", 0.05)]
    chat.turns = [[*emails, ("get_state", {}), create_email("c"), ("refund_order", {"order": 0})]]
    assert conversation.send() == []
    assert effects == ["a", "b", "c", "refund 0"]
    assert json.loads(chat.get_results()[2])["effects"] == ["a", "b"]


def test_approval_pauses_the_later_writes_too(conversation, runtime, effects, chat):
    chat.turns = [[create_email("before"), REFUND, create_email("after")]]
    assert conversation.send()[0] == "refund_order"
    assert (effects, len(runtime.pending())) == (["before"], 1)
    assert conversation.resume(True) == []
    assert (effects, runtime.pending()) == (["before", "refund 7", "after"], [])
    assert sorted(chat.get_results()) == ["sent", "sent", '{"refunded":7}']


def test_denial_settles_the_held_call(conversation, runtime, effects, chat):
    chat.turns = [[REFUND]]
    conversation.send()
    [held_call] = runtime.pending()
    assert conversation.resume(False) == []
    assert (effects, runtime.get_execution(held_call.id).status) == ([], "rejected")


def test_write_behind_a_denied_write_is_skipped(conversation, runtime, effects, chat):
    chat.turns = [[REFUND, create_email("refunded")]]
    conversation.send()
    decisions = [False] if isinstance(conversation, LangChainConversation) else [False, True]
    assert conversation.resume(*decisions) == []
    assert (effects, runtime.pending()) == ([], [])
    assert "skipped" in chat.get_results()[-1]


def test_approval_applies_to_one_call_only(conversation, runtime, effects, chat):
    chat.turns = [[REFUND, OTHER_REFUND]]
    conversation.send()
    if isinstance(conversation, LangChainConversation):
        assert conversation.resume(True) == ["refund_order"]
        assert conversation.resume(False) == []
    else:
        assert conversation.resume(True, False) == []
    assert (effects, runtime.pending()) == (["refund 7"], [])


@pytest.mark.parametrize(("approve", "expected"), [(True, '"refunded"'), (False, "too late")])
def test_decision_made_elsewhere_reaches_the_model(conversation, chat, tmp_path, approve, expected):
    chat.turns = [[REFUND]]
    conversation.send()
    back_office, effects = create_shop(tmp_path / "shop.db")
    back_office.resume(back_office.pending()[0].id, approve, reason="too late")
    assert conversation.resume(True) == []
    assert expected in chat.get_results()[0]
    assert (len(effects), len(list(back_office.list_executions()))) == (int(approve), 1)


@pytest.mark.parametrize("framework", ["pydantic_ai", "openai_agents", "create_agent", "tool_node"])
def test_another_process_resumes_the_run(framework, conversation, runtime, effects, chat, tmp_path):
    chat.turns = [[create_email("before"), REFUND, create_email("after")]]
    conversation.send()
    command = [sys.executable, "-m", "tests.integrations.shop", framework, chat.url, tmp_path]
    process = subprocess.run(command, capture_output=True, text=True, cwd=ROOT, timeout=120)
    assert process.returncode == 0, process.stderr
    assert (effects, json.loads(process.stdout)) == (["before"], ["refund 7", "after"])
    assert runtime.pending() == []


def test_runtime_approver_decides_without_a_pause(framework, chat, tmp_path):
    runtime, effects = create_shop(approver=lambda call: call.arguments["order"] == 7)
    chat.turns = [[REFUND, OTHER_REFUND]]
    assert FRAMEWORKS[framework](runtime, chat.url, tmp_path).send() == []
    assert effects == ["refund 7"]


@pytest.mark.parametrize("scope", [{"tenant": "acme"}, lambda context: {"tenant": "acme"}])
def test_scope_is_passed(framework, runtime, chat, tmp_path, scope):
    chat.turns = [[("get_state", {})]]
    FRAMEWORKS[framework](runtime, chat.url, tmp_path, scope=scope).send()
    assert json.loads(chat.get_results()[0])["scope"] == {"tenant": "acme"}


def test_failures_are_marked_as_errors(framework, conversation, chat):
    chat.turns = [[CHARGE, ("send_email", {"text": "x"}), create_email("x")]]
    conversation.send()
    results = chat.get_results()
    assert "may already have taken effect" in results[0]
    assert "invalid_arguments" in results[1]
    if framework == "pydantic_ai":
        parts = conversation.result.all_messages()[-2].parts
        assert [part.outcome for part in parts] == ["failed", "failed", "success"]
    elif framework == "openai_agents":
        assert json.loads(results[1])["error"] == "invalid_arguments"
    else:
        messages = conversation.result["messages"][2:-1]
        assert [message.status for message in messages] == ["error", "error", "success"]


def add_flow(runtime, *calls, **options):
    flow = Flow([{"tool": name, "input": values} for name, values in calls])
    runtime.add(flow.as_tool(runtime, name="handle_complaint", **options))
    return "handle_complaint", {}


@pytest.mark.parametrize("framework", ["openai_agents"])
class TestHeldStepInsideAnAgentTool:
    @pytest.mark.parametrize("needs_approval", [False, True])
    def test_each_step_pauses(self, conversation, runtime, effects, chat, needs_approval):
        steps = create_email("a"), REFUND, OTHER_REFUND
        chat.turns = [[add_flow(runtime, *steps, approval=needs_approval), create_email("after")]]
        names = conversation.send()
        if needs_approval:
            names = conversation.resume(True)
        assert (names, effects) == (["approve_step"], ["a"])
        assert (conversation.resume(True), effects) == (["approve_step"], ["a", "refund 7"])
        assert conversation.resume(True) == []
        assert (effects, runtime.pending()) == (["a", "refund 7", "refund 8"], [])
        assert sorted("skipped" in text for text in chat.get_results()) == [False, True]
        assert any("refunded" in text for text in chat.get_results())

    def test_rejection_denies_the_step(self, conversation, runtime, effects, chat):
        chat.turns = [[add_flow(runtime, REFUND, create_email("b"))]]
        conversation.send()
        assert conversation.resume(False) == []
        assert (effects, runtime.pending()) == ([], [])
        assert json.loads(chat.get_results()[0])["error"] == "denied"

    def test_older_state_approves_no_later_step(self, conversation, runtime, effects, chat):
        chat.turns = [[add_flow(runtime, REFUND, OTHER_REFUND)]]
        conversation.send()
        older_state = conversation.path.read_text()
        conversation.resume(True)
        conversation.path.write_text(older_state)
        conversation.resume(True)
        assert (effects, len(runtime.pending())) == (["refund 7"], 1)

    def test_sub_agent_continues(self, conversation, runtime, effects, chat):
        sub_agent = Agent(runtime, ScriptedModel(REFUND, "Refunded."), tools=["refund_order"])
        runtime.add(sub_agent.as_tool(name="delegate"))
        chat.turns = [[("delegate", {"task": "Refund."})]]
        assert conversation.send()
        assert conversation.resume(True) == []
        assert (effects, chat.get_results()) == (["refund 7"], ["Refunded."])


@pytest.mark.parametrize("framework", ["pydantic_ai", "create_agent_async", "tool_node"])
class TestHeldStep:
    @pytest.mark.parametrize("needs_approval", [False, True])
    def test_each_step_pauses(self, conversation, runtime, effects, chat, needs_approval):
        steps = create_email("a"), REFUND, OTHER_REFUND
        chat.turns = [[add_flow(runtime, *steps, approval=needs_approval), create_email("after")]]
        assert conversation.send()
        if needs_approval:
            assert conversation.resume(True)
        assert (effects, len(runtime.pending())) == (["a"], 1)
        assert conversation.resume(True)
        assert effects == ["a", "refund 7"]
        assert conversation.resume(True) == []
        assert (effects, runtime.pending()) == (["a", "refund 7", "refund 8", "after"], [])

    def test_sub_agent_continues(self, conversation, runtime, effects, chat):
        sub_agent = Agent(runtime, ScriptedModel(REFUND, "Refunded."), tools=["refund_order"])
        runtime.add(sub_agent.as_tool(name="delegate"))
        chat.turns = [[("delegate", {"task": "Refund."}), create_email("after")]]
        assert conversation.send()
        assert effects == []
        assert conversation.resume(True) == []
        assert effects == ["refund 7", "after"]
        assert "Refunded." in chat.get_results()

    def test_denial_skips_later_writes(self, conversation, runtime, effects, chat):
        chat.turns = [[add_flow(runtime, REFUND, create_email("b")), create_email("after")]]
        conversation.send()
        decisions = [False] if isinstance(conversation, LangChainConversation) else [False, True]
        assert conversation.resume(*decisions) == []
        assert (effects, runtime.pending()) == ([], [])

    def test_approval_does_not_reach_an_unseen_step(self, conversation, runtime, effects, chat):
        chat.turns = [[add_flow(runtime, REFUND, OTHER_REFUND)]]
        conversation.send()
        runtime.resume(runtime.pending()[0].id, approve=True)
        assert conversation.resume(True)
        assert effects == ["refund 7"]
        assert conversation.resume(True) == []
        assert effects == ["refund 7", "refund 8"]


@pytest.mark.parametrize("framework", ["pydantic_ai", "create_agent_async", "tool_node"])
def test_last_call_of_a_truncated_reply_does_not_run(conversation, effects, chat):
    chat.finish_reason = "length"
    chat.turns = [[create_email("whole"), create_email("cut o")]]
    conversation.send()
    assert effects == ["whole"]
    assert "truncated_arguments" in chat.get_results()[1]


@pytest.mark.parametrize("framework", ["openai_agents"])
@pytest.mark.parametrize(("order", "user"), [(8, "a"), (7, "b"), (7, "a")])
def test_runs_with_equal_call_ids_pause_separately(
    framework, runtime, effects, chat, tmp_path, order, user
):
    chat.reuses_call_ids = True
    first = FRAMEWORKS[framework](runtime, chat.url, tmp_path / "1", scope={"user": "a"})
    second = FRAMEWORKS[framework](runtime, chat.url, tmp_path / "2", scope={"user": user})
    chat.turns = [[REFUND], [("refund_order", {"order": order})]]
    assert first.send() == second.send() == ["refund_order"]
    assert first.resume(True) == second.resume(True) == []
    assert (effects, runtime.pending()) == (["refund 7", f"refund {order}"], [])
    assert "refunded" in chat.get_results()[0]


def test_denial_by_the_approver_skips_later_writes(framework, chat, tmp_path):
    runtime, effects = create_shop(approver=lambda call: False)
    chat.turns = [[REFUND, create_email("refunded")]]
    assert FRAMEWORKS[framework](runtime, chat.url, tmp_path).send() == []
    assert effects == []


def test_identical_held_calls_of_two_users_both_execute(
    framework, runtime, effects, chat, tmp_path
):
    conversations = [FRAMEWORKS[framework](runtime, chat.url, tmp_path / name) for name in "ab"]
    for conversation in conversations:
        chat.turns = [[REFUND]]
        conversation.send()
    for conversation in conversations:
        conversation.resume(True)
    assert (effects, runtime.pending()) == (["refund 7"] * 2, [])


@pytest.mark.parametrize("framework", ["pydantic_ai", "create_agent"])
def test_image_reaches_the_model(conversation, runtime, chat):
    runtime.tool(name="get_chart", effect="read")(lambda: {"chart": b"\x89PNG\r\n\x1a\n"})
    chat.turns = [[("get_chart", {})]]
    conversation.send()
    messages = json.dumps(chat.get_messages())
    assert "[image 1]" in messages
    assert '{"url": "data:image/png;base64,iVBORw0KGgo="' in messages
