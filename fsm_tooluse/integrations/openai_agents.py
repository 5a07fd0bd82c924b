"""A runtime's tools as function tools of the OpenAI Agents SDK."""

import asyncio
import os
import weakref
from collections.abc import Awaitable, Iterable
from contextvars import ContextVar
from dataclasses import dataclass, field
from typing import Any

from fsm_tooluse._executions.idempotency import compute_digest
from fsm_tooluse._extras import require_extra
from fsm_tooluse._runtime.io_steps import IoSteps, arun_io_steps
from fsm_tooluse._runtime.runtime import Runtime
from fsm_tooluse.integrations._adapter import (
    ConversationOption,
    FrameworkAdapter,
    FrameworkRequest,
    OfferedTool,
    ScopeOption,
    ToolAnswer,
)
from fsm_tooluse.llm._agent.feedback import MAX_RESULT_CHARS
from fsm_tooluse.llm._providers.turns import ToolCallRequest

with require_extra("openai-agents"):
    import agents
    from agents.tool_context import ToolContext as SdkToolContext

    from fsm_tooluse.integrations._openai_step_approval import StepApprovalAgent, StepDecision

__all__ = ["create_tools"]

type _RunContext = agents.RunContextWrapper[Any]
type _Output = str | list[agents.ToolOutputText | agents.ToolOutputImage]

_RUN_ID_KEY = "fsm_tooluse:run"


@dataclass
class _RunState:
    """The state of one `Runner.run` in this process.

    Attributes:
        tasks: The SDK's unfinished task for each call, in request order, and its `is_ordered`.
    """

    id: str = field(default_factory=lambda: os.urandom(12).hex())
    tasks: dict[asyncio.Task[Any], bool] = field(default_factory=dict)


# By the identity of the run's `Usage`, which every context object of a run shares.
_run_states: dict[int, _RunState] = {}
# The current task and its ancestors, none of which can end while the current task waits.
_enclosing_tasks: ContextVar[tuple[asyncio.Task[Any], ...]] = ContextVar("tasks", default=())


def create_tools(
    runtime: Runtime,
    *,
    tools: Iterable[str] | None = None,
    scope: ScopeOption[_RunContext] = None,
    conversation_id: ConversationOption[_RunContext] = None,
    max_result_chars: int = MAX_RESULT_CHARS,
) -> list[agents.Tool]:
    """Create the tools for `agents.Agent(tools=...)`.

    Decide the `interruptions` in order. If any tool needs approval, the SDK also pauses for a write
    whose arguments are not valid JSON. A failure is a JSON object with an `error` key, and sets the
    error of the trace span.

    Args:
        tools: The names of the tools to offer (default: all that are registered now).
        scope: Passed to every call. A mapping, or a function of the `RunContextWrapper`.
        conversation_id: A string, or a function of the `RunContextWrapper`. The SDK shows a tool
            no such id, so by default a run is linked to earlier ones only through its input.
        max_result_chars: Longer results are truncated, with a notice.
    """
    adapter = FrameworkAdapter(runtime, tools, scope, conversation_id, max_result_chars)
    can_pause = adapter.can_hold_calls
    return [_create_tool(adapter, tool, can_pause) for tool in adapter.tools.values()]


def _create_tool(
    adapter: FrameworkAdapter[_RunContext], tool: OfferedTool, can_pause: bool
) -> agents.FunctionTool:
    async def create_request(
        context: _RunContext, arguments: Any, call_id: str
    ) -> FrameworkRequest:
        turn_id = _compute_turn_id(context) if tool.is_ordered else ""
        run_id = _get_run_state(context).id
        conversation_id = adapter.get_conversation_id(context)
        if conversation_id is None:
            results = (item.get("output") for item in context.turn_input)
            lookup = adapter.find_anonymous_conversation(tool, results, run_id)
            conversation_id = await arun_io_steps(lookup)
        return FrameworkRequest(
            tool=tool,
            arguments=arguments,
            scope=adapter.get_scope(context),
            conversation_id=conversation_id,
            turn_id=turn_id,
            tool_call_id=call_id,
            request_id=f"{run_id}:{turn_id}:{call_id}",
        )

    async def check_approval(context: _RunContext, arguments: dict[str, Any], call_id: str) -> bool:
        await _wait_for_earlier_calls(context, tool)
        request = await create_request(context, arguments, call_id)
        return await arun_io_steps(adapter.hold_request(request))

    async def enforce_order(
        data: agents.ToolInputGuardrailData,
    ) -> agents.ToolGuardrailFunctionOutput:
        await _wait_for_earlier_calls(data.context, tool)
        return agents.ToolGuardrailFunctionOutput.allow()

    async def invoke_tool(context: SdkToolContext[Any], arguments: str) -> _Output:
        tool_call = ToolCallRequest(context.tool_call_id, tool.name, arguments)
        tool_call.parse_arguments()
        is_repaired = bool(tool_call.repairs)  # The runtime repairs the text again, and logs it.
        request = await create_request(
            context, arguments if is_repaired else tool_call.arguments, context.tool_call_id
        )
        is_approved = context.is_tool_approved(context.tool_name, context.tool_call_id) is True

        def advance_tool(decision: StepDecision | None) -> Awaitable[ToolAnswer]:
            if decision:
                return arun_io_steps(adapter.decide_step(request, *decision))
            return arun_io_steps(
                adapter.answer_request(
                    request, is_approved=is_approved, can_pause=False, can_pause_at_step=bool(agent)
                )
            )

        answer = await (agent.run_tool(context, advance_tool) if agent else advance_tool(None))
        if answer is None:
            return ""
        if answer.is_error and (span := agents.get_current_span()):
            span.set_error({"message": "Error running tool", "data": {"tool_name": tool.name}})
        images = [
            agents.ToolOutputImage(image_url=f"data:{image.media_type};base64,{image.base64_data}")
            for image in answer.images
        ]
        return [agents.ToolOutputText(text=answer.content), *images] if images else answer.content

    async def apply_rejections(context: _RunContext, _agent: object) -> bool:
        """The SDK delivers no rejected call, but evaluates `is_enabled` when a run resumes."""
        call_ids = _get_call_ids(context)
        if any(context.is_tool_approved(tool.name, call_id) is False for call_id in call_ids):
            await arun_io_steps(_deny_rejected_calls(adapter, tool, context))
        return True

    can_pause = can_pause and tool.is_ordered
    agent = None
    if can_pause and tool.definition.resumes:
        agent = StepApprovalAgent(tool.name, tool.description)
        sdk_tool = agent.tool
    else:
        sdk_tool = agents.FunctionTool(
            tool.name, tool.description, {}, invoke_tool, strict_json_schema=False
        )
    sdk_tool.params_json_schema = tool.schema
    sdk_tool.strict_json_schema = False
    sdk_tool.on_invoke_tool = invoke_tool
    sdk_tool.is_enabled = apply_rejections if can_pause else True
    sdk_tool.needs_approval = check_approval if can_pause else False
    sdk_tool.tool_input_guardrails = [agents.ToolInputGuardrail(enforce_order)]
    return sdk_tool


def _deny_rejected_calls(
    adapter: FrameworkAdapter[_RunContext], tool: OfferedTool, context: _RunContext
) -> IoSteps[None]:
    turn_id = _compute_turn_id(context)
    for pause in (yield from adapter.load_pauses(turn_id)).pauses:
        is_rejected = context.is_tool_approved(tool.name, pause.tool_call_id) is False
        if is_rejected and pause.tool_name == tool.name:
            reason = context.get_rejection_message(tool.name, pause.tool_call_id)
            yield from adapter.deny_pause(turn_id, pause, reason)


async def _wait_for_earlier_calls(context: _RunContext, tool: OfferedTool) -> None:
    """The SDK starts one task per call, in request order. Only adjacent reads may overlap."""
    task = asyncio.current_task()
    tasks = _get_run_state(context).tasks
    if task is None or task in tasks:
        return
    ancestors = _enclosing_tasks.get()
    _enclosing_tasks.set((*ancestors, task))
    earlier_tasks = [
        earlier_task
        for earlier_task, is_ordered in tasks.items()
        if (is_ordered or tool.is_ordered) and earlier_task not in ancestors
    ]
    tasks[task] = tool.is_ordered
    task.add_done_callback(tasks.pop)
    if earlier_tasks:
        await asyncio.wait(earlier_tasks)


def _get_run_state(context: _RunContext) -> _RunState:
    key = id(context.usage)
    if key not in _run_states:
        _run_states[key] = _RunState()
        weakref.finalize(context.usage, _run_states.pop, key)
    return _run_states[key]


def _get_call_ids(context: _RunContext) -> list[str]:
    """Return the run's tool call ids so far. No public attribute of the context lists them."""
    return sorted(context._tool_invocations)


def _compute_turn_id(context: _RunContext) -> str:
    """Identify the last response, by values that a serialized `RunState` preserves.

    Some servers give every run the same call ids, so those alone would merge two users' turns.
    """
    calls = {call_id: call.fingerprint for call_id, call in context._tool_invocations.items()}
    return compute_digest([_get_saved_run_id(context), sorted(calls.items())])


def _get_saved_run_id(context: _RunContext) -> str:
    """Return a random id that lasts across pauses. It is saved as an approval of no real tool."""
    if _RUN_ID_KEY not in context._approvals:
        record = context._restore_approval_record({"approved": [os.urandom(12).hex()]})
        context._approvals[_RUN_ID_KEY] = record
    return context._approvals[_RUN_ID_KEY].approved[0]
