"""What every framework adapter shares: specs, guarded calls, approval and the model's answer.

A run with no conversation id continues an earlier conversation only if its messages contain a
write's error result, whose `call_id` links the two. Any other run may be another user's, so its
calls are executed and held separately, with new idempotency keys. The exception is a write in
doubt, or a flow that has stopped at a held step: it makes the identical call of every such run fail
with `unsafe_to_repeat`.

If a held call is decided through the runtime, approving it in the framework gives the model the
outcome of that first decision.
"""

import json
from collections.abc import Callable, Collection, Iterable, Mapping, Sequence
from contextlib import suppress
from functools import partial
from typing import Any, NamedTuple

import msgspec
from msgspec.structs import replace

from fsm_tooluse._core.context import ToolContext
from fsm_tooluse._core.errors import ToolError
from fsm_tooluse._core.states import ToolState
from fsm_tooluse._policy.store import StoreUnavailableError, get_value, require_store
from fsm_tooluse._runtime.io_steps import IoStep, IoSteps
from fsm_tooluse._runtime.lifecycle import Lifecycle
from fsm_tooluse._runtime.repeat_guard import RepeatGuard, approve_continuation, needs_guard
from fsm_tooluse._runtime.runtime import Runtime, get_engine
from fsm_tooluse._tools.tool import Tool
from fsm_tooluse.integrations._outcome import CallOutcome
from fsm_tooluse.integrations._pauses import PAUSES, FrameworkPause, TurnPauses, store_pause
from fsm_tooluse.llm._agent import feedback
from fsm_tooluse.llm._agent.conversations import (
    find_conversation_id,
    find_quoted_call_ids,
    link_call,
)
from fsm_tooluse.llm._agent.held_calls import load_held_calls
from fsm_tooluse.llm._agent.images import ResultImage, extract_images
from fsm_tooluse.llm._agent.toolset import Toolset
from fsm_tooluse.llm._providers.turns import TRUNCATED_REJECTION, ToolCallRequest
from fsm_tooluse.llm._schemas.names import to_portable_argument, to_portable_name
from fsm_tooluse.llm._schemas.portable import build_portable_schema

type ScopeOption[Context] = Mapping[str, Any] | Callable[[Context], Mapping[str, Any] | None] | None
type ConversationOption[Context] = str | Callable[[Context], str | None] | None

# Marks the id of a conversation that neither the application nor the framework identifies.
_ANONYMOUS_PREFIX = "anonymous:"


class OfferedTool(NamedTuple):
    """A tool as the model sees it.

    Attributes:
        is_ordered: Whether a call may write or be held, so that it must run alone, in order.
    """

    name: str
    description: str
    schema: dict[str, Any]
    is_ordered: bool
    definition: Tool


class FrameworkRequest(msgspec.Struct, frozen=True, kw_only=True):
    """One tool call that a framework delivers.

    Attributes:
        turn_id: Identifies the model response that made the request, also after a pause.
        request_id: Equal only for deliveries of the same request, which share one outcome.
        is_truncated: Whether it ends a reply that reached its length limit.
    """

    tool: OfferedTool
    arguments: Any
    scope: Mapping[str, Any] | None
    conversation_id: str
    turn_id: str
    tool_call_id: str
    request_id: str
    task_id: str = ""
    is_truncated: bool = False

    @property
    def is_anonymous(self) -> bool:
        return self.conversation_id.startswith(_ANONYMOUS_PREFIX)


class ToolAnswer(NamedTuple):
    """The text for the model. If `approval_request` is set, the framework should pause instead."""

    content: str
    is_error: bool
    approval_request: dict[str, Any] | None = None
    images: Sequence[ResultImage] = ()


class Decision(NamedTuple):
    is_approved: bool
    decided_by: str | None = None
    reason: str | None = None


class FrameworkAdapter[Context]:
    """Runs a framework's tool calls through the repeat guard. `Context` is the framework's own."""

    def __init__(
        self,
        runtime: Runtime,
        tool_names: Iterable[str] | None,
        scope: ScopeOption[Context],
        conversation_id: ConversationOption[Context],
        max_result_chars: int,
        reserved_arguments: Collection[str] = (),
    ) -> None:
        if not (scope is None or callable(scope) or isinstance(scope, Mapping)):
            raise TypeError(f"scope must be a mapping or a function, not {type(scope).__name__}")
        if max_result_chars < 1:
            raise ValueError(f"max_result_chars must be at least 1, not {max_result_chars}")
        self._engine = get_engine(runtime)
        self._toolset = Toolset(self._engine, tool_names)
        self._scope = scope
        self._conversation_id = conversation_id
        self._max_result_chars = max_result_chars
        offered = [_offer_tool(tool, reserved_arguments) for tool in self._toolset.tools.values()]
        self.tools = {tool.name: tool for tool in offered}

    @property
    def can_hold_calls(self) -> bool:
        """Whether any of the runtime's tools may be held for approval."""
        tools = self._engine.tools.values()
        return self._engine.approver is None and any(tool.approval for tool in tools)

    def get_scope(self, context: Context) -> Mapping[str, Any] | None:
        return self._scope(context) if callable(self._scope) else self._scope

    def get_conversation_id(self, context: Context, framework_id: object = None) -> str | None:
        option = self._conversation_id
        candidates = option(context) if callable(option) else option, framework_id
        return next((str(each) for each in candidates if each is not None), None)

    def find_anonymous_conversation(
        self, tool: OfferedTool, tool_results: Iterable[Any], run_id: str
    ) -> IoSteps[str]:
        """Return the conversation whose call an earlier result quotes, or else the run's own."""
        linked_id = None
        if tool.is_ordered:
            call_ids = find_quoted_call_ids([{"content": result} for result in tool_results])

            def find_linked_id() -> str | None:
                with suppress(StoreUnavailableError):  # The repeat guard then refuses the write.
                    return find_conversation_id(self._engine.store, call_ids)
                return None

            linked_id = (yield from self._access_store(find_linked_id)) if call_ids else None
        return linked_id or _ANONYMOUS_PREFIX + run_id

    def load_pauses(self, turn_id: str) -> IoSteps[TurnPauses]:
        def load() -> TurnPauses | None:
            try:
                return self._engine.store.update(PAUSES, turn_id, get_value, None)
            except StoreUnavailableError:
                return None  # The repeat guard then refuses every write.

        return (yield from self._access_store(load)) or TurnPauses()

    def answer_request(
        self,
        request: FrameworkRequest,
        *,
        is_approved: bool = False,
        can_pause: bool = True,
        can_pause_at_step: bool = True,
    ) -> IoSteps[ToolAnswer]:
        """Answer for a framework that takes a turn's decisions together and delivers approvals."""
        if not request.tool.is_ordered:
            return self.format_outcome((yield from self.run_call(request)))
        turn = yield from self.load_pauses(request.turn_id)
        pause = turn.find_pause(request.tool_call_id)
        blocker = turn.find_blocker(request.tool_call_id)
        if pause and is_approved:
            conversation_id = pause.conversation_id or request.conversation_id
            request = replace(request, request_id=pause.request_id, conversation_id=conversation_id)
        # An approval given before the blocker paused again does not cover its new pause.
        is_outdated = bool(blocker and pause and blocker.pause_count > pause.pause_count)
        if (
            blocker
            and blocker.status != "stopped"
            and can_pause
            and (is_outdated or not is_approved)
        ):
            return (yield from self._queue_request(request, blocker))
        if blocker:
            if pause:
                reason = f"the earlier call of {blocker.tool_name} was not approved"
                yield from self.deny_pause(request.turn_id, pause, reason)
            return format_skipped_request(blocker)
        outcome = yield from self.run_call(request, pause)
        if is_approved and pause and pause.held_call_id not in (None, outcome.held_call_id):
            # The approver edited the arguments, unless the held call was decided elsewhere.
            yield from self.deny_pause(request.turn_id, pause, "its arguments were replaced")
        if is_approved and outcome.is_decided_by(pause):
            outcome = yield from self.decide_call(request, outcome, Decision(True))
        if not can_pause_at_step:
            outcome = outcome._replace(held_step=None)
        if pause or outcome.stops_turn:
            pause_count = pause.pause_count if pause else 0
            yield from self.record_pause(request, outcome, pause_count + bool(outcome.held_call))
        return self.format_outcome(outcome)

    def decide_step(
        self, request: FrameworkRequest, held_call_id: str | None, rejection: str | None
    ) -> IoSteps[ToolAnswer]:
        """Continue `request` after a decision about its held call, or deny it with `rejection`."""
        pause = (yield from self.load_pauses(request.turn_id)).find_pause(request.tool_call_id)
        if pause is None or pause.held_call_id != held_call_id:
            message = "this call was continued from another copy of the paused run"
            return _format_error("not_pending", message, "Do not make it again; tell the user.")
        if rejection is None:
            return (yield from self.answer_request(request, is_approved=True, can_pause=False))
        yield from self.deny_pause(request.turn_id, pause, rejection)
        advice = "Its earlier steps have run. Do not get around this; tell the user."
        return _format_error("denied", f"a step was not approved: {rejection}", advice)

    def hold_request(self, request: FrameworkRequest) -> IoSteps[bool]:
        """Return whether the framework must pause for `request`. The tool does not run."""
        turn = yield from self.load_pauses(request.turn_id)
        if blocker := turn.find_blocker(request.tool_call_id):
            # A request that continues from a step is not ordered with the others of its turn.
            if blocker.status == "stopped" or blocker.is_nested:
                return False  # `answer_request` skips it.
            yield from self._queue_request(request, blocker)
            return True
        if outcome := (yield from self._hold_call(request)):
            yield from self.record_pause(request, outcome)
        return outcome is not None

    def run_call(
        self, request: FrameworkRequest, pause: FrameworkPause | None = None
    ) -> IoSteps[CallOutcome]:
        """Run the call, or continue its flow or sub-agent if `pause` is for one of its steps."""
        return self._run_guarded_call(request, is_continuation=bool(pause and pause.is_nested))

    def decide_call(
        self, request: FrameworkRequest, outcome: CallOutcome, decision: Decision
    ) -> IoSteps[CallOutcome]:
        """Apply `decision`. If another process decided first, return the outcome of that."""
        assert outcome.held_call_id
        call = yield from self._resume_call(outcome.held_call_id, decision)
        if outcome.held_step or call is None:
            is_continuation = outcome.held_step is not None
            return (yield from self._run_guarded_call(request, is_continuation=is_continuation))
        if (
            request.tool.definition.resumes
            and call.error
            and call.error.code == "awaiting_approval"
        ):
            # The approved call has stopped at a step, which only its continuation reports.
            return (yield from self._run_guarded_call(request, is_continuation=True))
        yield from self._access_store(partial(self._create_guard(request).record_delivery, call))
        return CallOutcome(call, outcome.guarded_call_id)

    def deny_pause(self, turn_id: str, pause: FrameworkPause, reason: str | None) -> IoSteps[None]:
        """Deny the held call of `pause`, so that nobody can approve it later."""
        if pause.status == "paused":
            if pause.held_call_id:
                yield from self._resume_call(pause.held_call_id, Decision(False, reason=reason))
            yield self._update_pauses(turn_id, store_pause, replace(pause, status="denied"))

    def record_pause(
        self, request: FrameworkRequest, outcome: CallOutcome | None, pause_count: int = 1
    ) -> IoSteps[None]:
        """Store the state of a request that stops its turn, or did. A queued one has no outcome."""
        pause = FrameworkPause(
            tool_call_id=request.tool_call_id,
            tool_name=request.tool.name,
            request_id=request.request_id,
            conversation_id=request.conversation_id,
            task_id=request.task_id,
            pause_count=pause_count,
        )
        if outcome:
            pause = replace(
                pause,
                held_call_id=outcome.held_call_id or outcome.call.id,
                is_nested=outcome.held_step is not None or outcome.is_continuation,
            )
            if outcome.held_call is None:
                pause = replace(pause, status="stopped" if outcome.stops_turn else "finished")
        yield self._update_pauses(request.turn_id, store_pause, pause)

    def format_outcome(self, outcome: CallOutcome) -> ToolAnswer:
        call = outcome.call
        details = {"call_id": outcome.guarded_call_id} if outcome.guarded_call_id else {}
        if held_call := outcome.held_call:
            return _format_pause(held_call.tool_name, held_call, **details)
        output = ToolCallRequest("", call.tool_name, None)
        images: list[ResultImage] = []
        if call.state is ToolState.SUCCESS:
            result, images = extract_images(call.result)
            masker = self._toolset.get_masker(call)
            feedback.set_result(
                output, replace(call, result=result), masker, self._max_result_chars
            )
        else:
            feedback.set_failure(output, call, repeated=False, **details)
        return ToolAnswer(output.content, output.is_error, images=images)

    def _run_guarded_call(
        self, request: FrameworkRequest, *, is_continuation: bool
    ) -> IoSteps[CallOutcome]:
        engine = self._engine
        guard = self._create_guard(request)
        lifecycle = self._create_lifecycle(request)
        guarded_call_id = lifecycle.call.id if needs_guard(lifecycle) else ""

        def bind_call() -> ToolContext | None:
            if request.is_anonymous:
                link_call(engine.store, guarded_call_id, request.conversation_id)
            return guard.bind_call(lifecycle, request.request_id)

        if guarded_call_id and (held_call := (yield from self._access_store(bind_call))):
            return CallOutcome(held_call, guarded_call_id)
        if is_continuation and lifecycle.call.replay_of:
            approve_continuation(lifecycle, None)
        call = yield IoStep(partial(engine.run, lifecycle), partial(engine.arun, lifecycle))
        if guarded_call_id:
            yield from self._access_store(partial(guard.record_delivery, call))
        held_steps = []
        if call.done and (held_ids := list(lifecycle.nested_calls.held_ids)):
            held_steps = yield from self._access_store(partial(load_held_calls, engine, held_ids))
        can_continue = held_steps and lifecycle.tool.resumes and call.error
        held_step = held_steps[0] if can_continue else None
        return CallOutcome(call, guarded_call_id, held_step, bool(held_steps), is_continuation)

    def _create_guard(self, request: FrameworkRequest) -> RepeatGuard:
        return RepeatGuard(self._engine, request.conversation_id, is_anonymous=request.is_anonymous)

    def _access_store[Result](self, function: Callable[[], Result]) -> IoSteps[Result]:
        if not self._engine.store.durable:
            return function()
        result: Result = yield function
        return result

    def _create_lifecycle(self, request: FrameworkRequest) -> Lifecycle:
        name = request.tool.definition.name
        tool_call = ToolCallRequest(request.tool_call_id, name, request.arguments)
        if request.is_truncated:
            tool_call.rejection = TRUNCATED_REJECTION
        return self._toolset.create_lifecycle(tool_call, request.scope)

    def _queue_request(
        self, request: FrameworkRequest, blocker: FrameworkPause
    ) -> IoSteps[ToolAnswer]:
        outcome = yield from self._hold_call(request)
        yield from self.record_pause(request, outcome, blocker.pause_count)
        held_call = outcome.held_call if outcome else None
        return _format_pause(request.tool.definition.name, held_call, blocker.tool_call_id)

    def _hold_call(self, request: FrameworkRequest) -> IoSteps[CallOutcome | None]:
        """Return the held outcome, or None if `request` needs no approval or has an outcome."""
        if self._engine.approver or not request.tool.definition.approval:
            return None
        # `validate` performs no I/O, so discarding the lifecycle has no side effect.
        lifecycle = self._create_lifecycle(request)
        lifecycle.validate()
        if not lifecycle.needs_approval:
            return None
        outcome = yield from self.run_call(request)
        return outcome if outcome.held_call else None

    def _resume_call(self, call_id: str, decision: Decision) -> IoSteps[ToolContext | None]:
        """Return None if the call is no longer held."""

        def resume() -> ToolContext | None:
            try:
                return self._engine.resume(call_id, *decision)
            except ToolError as error:
                return _ignore_not_pending(error)

        async def aresume() -> ToolContext | None:
            try:
                return await self._engine.aresume(call_id, *decision)
            except ToolError as error:
                return _ignore_not_pending(error)

        call: ToolContext | None = yield IoStep(resume, aresume)
        return call

    def _update_pauses(
        self, turn_id: str, reducer: Callable[..., Any], event: object
    ) -> Callable[[], None]:
        def update() -> None:
            with require_store():
                self._engine.store.update(PAUSES, turn_id, reducer, event)

        return update


def format_skipped_request(blocker: FrameworkPause) -> ToolAnswer:
    message = f"the earlier call of {blocker.tool_name} in this turn was not approved"
    return _format_error("skipped", message, "It did not run. Make it again only if still needed.")


def _format_pause(
    tool_name: str, held_call: ToolContext | None, queued_behind: str | None = None, **details: str
) -> ToolAnswer:
    approval_request = {
        "tool": tool_name,
        "call_id": held_call.id if held_call else None,
        "arguments": json.loads(held_call.shown_for_approval()) if held_call else None,
        "queued_behind": queued_behind,
    }
    answer = _format_error(
        "awaiting_approval",
        "this call is waiting for a person's approval",
        "It has not run. Do not make it again; tell the user that it is waiting.",
        **details,
    )
    return answer._replace(approval_request=approval_request)


def _format_error(code: str, message: str, advice: str, **details: str) -> ToolAnswer:
    output = ToolCallRequest("", "", None)
    feedback.set_error(output, code, message, advice, **details)
    return ToolAnswer(output.content, is_error=True)


def _ignore_not_pending(error: ToolError) -> ToolContext | None:
    if error.code != "not_pending":
        raise error
    return None


def _offer_tool(tool: Tool, reserved_arguments: Collection[str]) -> OfferedTool:
    schema = build_portable_schema(tool)
    for name in schema["properties"]:
        if name in reserved_arguments:
            raise ValueError(
                f"the framework reserves the argument name {name!r}, so tool {tool.name!r} would "
                "never receive it: rename the argument, or exclude the tool with tools=[...]"
            )
    schema["properties"] = {to_portable_argument(k): v for k, v in schema["properties"].items()}
    if "required" in schema:
        schema["required"] = list(map(to_portable_argument, schema["required"]))
    has_fallback_tool = any(isinstance(option, str) for option in tool.fallback)
    is_ordered = bool(
        tool.effect != "read" or tool.get_effect or tool.approval or has_fallback_tool
    )
    return OfferedTool(
        to_portable_name(tool.name), tool.description or "", schema, is_ordered, tool
    )
