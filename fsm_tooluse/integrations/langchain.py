"""A runtime's tools as LangChain tools, for `create_agent`, `ToolNode` and any LangGraph node."""

import os
import threading
from collections.abc import Iterable, Iterator, Mapping
from functools import lru_cache
from itertools import count
from typing import Any

from fsm_tooluse._executions.idempotency import compute_digest
from fsm_tooluse._extras import require_extra
from fsm_tooluse._runtime.io_steps import IoSteps, arun_io_steps, run_io_steps
from fsm_tooluse._runtime.runtime import Runtime
from fsm_tooluse.integrations._adapter import (
    ConversationOption,
    Decision,
    FrameworkAdapter,
    FrameworkRequest,
    OfferedTool,
    ScopeOption,
    ToolAnswer,
    format_skipped_request,
)
from fsm_tooluse.integrations._call_sequence import CallProgress, CallSequence, EarlierCall
from fsm_tooluse.integrations._pauses import FrameworkPause, TurnPauses
from fsm_tooluse.llm._agent.feedback import MAX_RESULT_CHARS

with require_extra("langchain"):
    from langchain_core.messages import AIMessage, ToolMessage
    from langchain_core.runnables import RunnableConfig, ensure_config
    from langchain_core.tools import BaseTool, StructuredTool, ToolException
    from langgraph.errors import GraphInterrupt
    from langgraph.prebuilt import ToolRuntime
    from langgraph.runtime import get_runtime
    from langgraph.types import interrupt

__all__ = ["create_tools"]

type _Adapter = FrameworkAdapter[RunnableConfig]
type _Content = str | list[dict[str, str]]

# LangChain passes arguments as keywords through methods that have these parameters.
_RESERVED_ARGUMENTS = ("config", "run_manager", "self", "injected_tool_runtime")
# The number of turns and node executions whose progress this process remembers.
_MAX_TRACKED_TURNS = 4096
# Each provider's integration reports the length limit in its own terms.
_FINISH_REASON_KEYS = "finish_reason", "stop_reason", "stopReason", "done_reason"
_LENGTH_REASONS = "length", "max_tokens", "max_output_tokens"
_NOT_INJECTED: Any = None
_registry_lock = threading.Lock()


class _RuntimeTool(StructuredTool):
    is_ordered: bool


def create_tools(
    runtime: Runtime,
    *,
    tools: Iterable[str] | None = None,
    scope: ScopeOption[RunnableConfig] = None,
    conversation_id: ConversationOption[RunnableConfig] = None,
    max_result_chars: int = MAX_RESULT_CHARS,
) -> list[BaseTool]:
    """Create the tools for `create_agent`, `ToolNode` or `bind_tools`.

    A turn asks for one decision at a time, and an unrecognized resume value denies. Outside a
    graph, the model is told that a held call is waiting. Request order is read from the state's
    `messages`. A call waits at most 5 s for an earlier one to start, because middleware may have
    answered that one.

    Args:
        tools: The names of the tools to offer (default: all that are registered now).
        scope: Passed to every call. A mapping, or a function of the `RunnableConfig`.
        conversation_id: A string, or a function of the `RunnableConfig`. The default is the
            `thread_id`.
        max_result_chars: Longer results are truncated, with a notice.

    Raises:
        ValueError: A tool has an argument whose name LangChain reserves, such as `config`.
    """
    adapter = FrameworkAdapter(
        runtime, tools, scope, conversation_id, max_result_chars, _RESERVED_ARGUMENTS
    )
    return [_create_tool(adapter, tool) for tool in adapter.tools.values()]


def _create_tool(adapter: _Adapter, tool: OfferedTool) -> BaseTool:
    # `ToolNode` finds the parameter to inject by its annotation, which must be the bare class.
    def run_tool(
        injected_tool_runtime: ToolRuntime = _NOT_INJECTED,
        **arguments: Any,
    ) -> _Content:
        steps = _answer_call(adapter, tool, arguments, injected_tool_runtime)
        return _unwrap_answer(run_io_steps(steps))

    async def arun_tool(
        injected_tool_runtime: ToolRuntime = _NOT_INJECTED,
        **arguments: Any,
    ) -> _Content:
        steps = _answer_call(adapter, tool, arguments, injected_tool_runtime)
        return _unwrap_answer(await arun_io_steps(steps))

    return _RuntimeTool(
        name=tool.name,
        description=tool.description,
        args_schema=tool.schema,
        func=run_tool,
        coroutine=arun_tool,
        handle_tool_error=True,
        is_ordered=tool.is_ordered,
    )


def _unwrap_answer(answer: ToolAnswer) -> _Content:
    if answer.is_error:
        raise ToolException(answer.content)
    image_blocks = [
        {"type": "image", "base64": image.base64_data, "mime_type": image.media_type}
        for image in answer.images
    ]
    text_block = {"type": "text", "text": answer.content}
    return [text_block, *image_blocks] if image_blocks else answer.content


def _answer_call(
    adapter: _Adapter, tool: OfferedTool, arguments: dict[str, Any], injected: object
) -> IoSteps[ToolAnswer]:
    config = ensure_config()
    configurable = config.get("configurable", {})
    thread_id = configurable.get("thread_id")
    # The namespace ends in the task's id, which is the same when a node is executed again.
    task_id = configurable.get("checkpoint_ns", "")
    tool_runtime = injected if isinstance(injected, ToolRuntime) else None
    turn_key, earlier_calls = _find_turn(tool_runtime) if tool_runtime else (None, [])
    turn_id = compute_digest([thread_id, turn_key or task_id or os.urandom(12).hex()])
    tool_call_id = tool_runtime.tool_call_id if tool_runtime else None
    tool_call_id = tool_call_id or _generate_tool_call_id(tool, arguments, configurable)
    conversation_id = adapter.get_conversation_id(config, thread_id)
    if conversation_id is None:
        messages = _get_messages(tool_runtime) if tool_runtime else []
        results = (message.content for message in messages if isinstance(message, ToolMessage))
        conversation_id = yield from adapter.find_anonymous_conversation(tool, results, turn_id)
    request = FrameworkRequest(
        tool=tool,
        arguments=arguments,
        scope=adapter.get_scope(config),
        conversation_id=conversation_id,
        turn_id=turn_id,
        tool_call_id=tool_call_id,
        request_id=f"{turn_id}:{tool_call_id}",
        task_id=task_id,
        is_truncated=tool_runtime is not None and _is_truncated(tool_runtime),
    )
    if not task_id:  # Outside a graph nothing can pause.
        return adapter.format_outcome((yield from adapter.run_call(request)))
    if turn_key is None:
        turn = yield from adapter.load_pauses(turn_id)
        return (yield from _run_with_interrupts(adapter, request, turn.find_pause(tool_call_id)))
    return (yield from _run_in_order(adapter, request, earlier_calls))


def _run_in_order(
    adapter: _Adapter, request: FrameworkRequest, earlier_calls: list[EarlierCall]
) -> IoSteps[ToolAnswer]:
    sequence, progress = _join_sequence(request)
    pause_error = None
    try:
        pause = None
        if request.tool.is_ordered:
            turn = yield from adapter.load_pauses(request.turn_id)
            if pause := turn.find_pause(request.tool_call_id):
                earlier_calls = _select_repeated_calls(earlier_calls, turn, request.task_id)
        else:
            earlier_calls = [call for call in earlier_calls if call.is_ordered]
        if paused := (yield from sequence.wait_for_calls(earlier_calls)):
            # An interrupt without a value leaves a task unfinished, and asks for no decision.
            is_same_task = paused.task_id == request.task_id
            raise (is_same_task and paused.finished.result()) or GraphInterrupt()
        if request.tool.is_ordered and earlier_calls:
            turn = yield from adapter.load_pauses(request.turn_id)
            earlier_ids = {call.tool_call_id for call in earlier_calls}
            blocker = turn.find_blocker(request.tool_call_id)
            if blocker and blocker.tool_call_id in earlier_ids:
                return format_skipped_request(blocker)
        return (yield from _run_with_interrupts(adapter, request, pause))
    except GraphInterrupt as error:
        pause_error = error
        raise
    finally:
        progress.finished.set_result(pause_error)


def _run_with_interrupts(
    adapter: _Adapter, request: FrameworkRequest, pause: FrameworkPause | None
) -> IoSteps[ToolAnswer]:
    """Run the call, and interrupt the graph while it is held.

    LangGraph matches a task's resume values to its interrupts by index. A request therefore
    repeats all its earlier interrupts, even after it has finished, or the next request would
    receive its approval.
    """
    outcome = yield from adapter.run_call(request, pause)
    pause_count = pause.pause_count if pause else 0
    if pause_count:
        approval_request = adapter.format_outcome(outcome).approval_request
        try:
            resume_values = [interrupt(approval_request) for _ in range(pause_count)]
        except GraphInterrupt:
            if outcome.held_call:
                if outcome.held_step:  # The next value answers the step that is shown now.
                    yield from adapter.record_pause(request, outcome, pause_count)
                raise
        if outcome.is_decided_by(pause):
            decision = _parse_decision(resume_values[-1])
            outcome = yield from adapter.decide_call(request, outcome, decision)
    if not outcome.held_call and (pause_count or outcome.stops_turn):
        yield from adapter.record_pause(request, outcome, pause_count)
    while outcome.held_call:
        pause_count += 1
        yield from adapter.record_pause(request, outcome, pause_count)
        # A value that exists before the question was asked is not its answer, and is discarded.
        interrupt(adapter.format_outcome(outcome).approval_request)
    return adapter.format_outcome(outcome)


def _parse_decision(resume_value: object) -> Decision:
    """Only True and {"approve": True} approve."""
    if isinstance(resume_value, Mapping):
        is_approved = resume_value.get("approve") is True
        return Decision(is_approved, resume_value.get("by"), resume_value.get("reason"))
    return Decision(resume_value is True)


def _select_repeated_calls(
    earlier_calls: list[EarlierCall], turn: TurnPauses, task_id: str
) -> list[EarlierCall]:
    """The calls before a paused one have finished, but those in its task repeat interrupts."""
    repeated_ids = {pause.tool_call_id for pause in turn.pauses if pause.task_id == task_id}
    return [call for call in earlier_calls if call.tool_call_id in repeated_ids]


def _get_messages(tool_runtime: ToolRuntime[Any, Any]) -> Any:
    state = tool_runtime.state
    if isinstance(state, Mapping):
        return state.get("messages", [])
    return state if isinstance(state, list) else getattr(state, "messages", [])


def _is_truncated(tool_runtime: ToolRuntime[Any, Any]) -> bool:
    """LangChain completes the JSON of a streamed call that was cut off, so the call looks valid."""
    for message in reversed(_get_messages(tool_runtime)):
        if isinstance(message, AIMessage):
            metadata = message.response_metadata
            reasons = [metadata.get(name) for name in _FINISH_REASON_KEYS]
            reasons.append((metadata.get("incomplete_details") or {}).get("reason"))
            is_last = [call["id"] for call in message.tool_calls[-1:]] == [
                tool_runtime.tool_call_id
            ]
            is_cut_off = any(str(reason).lower() in _LENGTH_REASONS for reason in reasons)
            # An unreadable call is the one that was cut off.
            return is_last and is_cut_off and not message.invalid_tool_calls
    return False


def _find_turn(tool_runtime: ToolRuntime[Any, Any]) -> tuple[object, list[EarlierCall]]:
    """Return a key of the message that made the call, and its earlier unanswered calls."""
    answered_ids = set()
    for message in reversed(_get_messages(tool_runtime)):
        if isinstance(message, ToolMessage):
            answered_ids.add(message.tool_call_id)
        elif isinstance(message, AIMessage):
            call_ids = [call["id"] for call in message.tool_calls]
            if tool_runtime.tool_call_id not in call_ids:
                break
            tools = {each.name: each for each in tool_runtime.tools}
            earlier_calls = [
                EarlierCall(call["id"], tool.is_ordered)
                for call in message.tool_calls[: call_ids.index(tool_runtime.tool_call_id)]
                if call["id"] and call["id"] not in answered_ids
                if isinstance(tool := tools.get(call["name"]), _RuntimeTool)
            ]
            info = tool_runtime.execution_info
            # `update_state` changes the checkpoint id of a paused turn, but not its message id.
            if message.id and info and info.thread_id:
                return message.id, earlier_calls
            return info and info.checkpoint_id, earlier_calls
    return None, []


def _join_sequence(request: FrameworkRequest) -> tuple[CallSequence, CallProgress]:
    with _registry_lock:
        sequences = _get_sequences(request.turn_id)
        progress = sequences[-1].calls.setdefault(request.tool_call_id, CallProgress())
        if progress.arrived.done():  # The turn is being executed again.
            sequences[-1] = CallSequence()
            progress = sequences[-1].calls.setdefault(request.tool_call_id, CallProgress())
        progress.task_id = request.task_id
        progress.arrived.set_result(None)
        return sequences[-1], progress


@lru_cache(maxsize=_MAX_TRACKED_TURNS)
def _get_sequences(_turn_id: str) -> list[CallSequence]:
    return [CallSequence()]


def _generate_tool_call_id(
    tool: OfferedTool, arguments: dict[str, Any], configurable: Mapping[str, Any]
) -> str:
    """Number a node's identical calls, starting again with each execution of the node."""
    digest = compute_digest([tool.name, arguments])
    # LangGraph creates a scratchpad for each execution of a task, and keeps it across retries.
    scratchpad = configurable.get("__pregel_scratchpad")
    if scratchpad is None:
        return digest
    info = get_runtime().execution_info
    attempt = info.node_attempt if info else 1
    with _registry_lock:
        return f"{digest}:{next(_get_counter(scratchpad.call_counter, attempt, digest))}"


@lru_cache(maxsize=_MAX_TRACKED_TURNS)
def _get_counter(_execution: object, _attempt: int, _digest: str) -> Iterator[int]:
    return count()
