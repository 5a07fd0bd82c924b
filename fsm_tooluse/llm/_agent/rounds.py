"""Executes the calls of one turn. Each call gets exactly one result, even on interruption.

Adjacent reads run concurrently. Any other call runs alone, in request order, so a call that is
held for approval blocks the calls after it, and a denied one cancels the writes after it.
"""

import os
from collections.abc import Mapping
from functools import partial
from typing import Any

import msgspec
from msgspec.structs import replace

from fsm_tooluse._core.context import AGENT_RUN_PREFIX, ToolContext
from fsm_tooluse._core.current_call import get_running_call
from fsm_tooluse._core.errors import ToolError, create_rejection_error
from fsm_tooluse._core.states import ToolState
from fsm_tooluse._runtime.batches import map_in_tasks, map_in_threads
from fsm_tooluse._runtime.engine import Engine
from fsm_tooluse._runtime.io_steps import IoStep, IoSteps
from fsm_tooluse._runtime.lifecycle import Lifecycle
from fsm_tooluse._runtime.nesting import report_held_call
from fsm_tooluse._runtime.repeat_guard import (
    RepeatGuard,
    approve_continuation,
    fingerprint_call,
    needs_guard,
    was_approval_requested,
)
from fsm_tooluse.llm._agent import feedback
from fsm_tooluse.llm._agent.conversations import link_call
from fsm_tooluse.llm._agent.failure_tracker import FailureTracker
from fsm_tooluse.llm._agent.held_calls import load_held_calls, load_outcome
from fsm_tooluse.llm._agent.images import attach_images, extract_images
from fsm_tooluse.llm._agent.protocols import build_text_results
from fsm_tooluse.llm._agent.toolset import Toolset
from fsm_tooluse.llm._agent.tracked_request import (
    TrackedRequest,
    get_pending_calls,
    iter_held_requests,
)
from fsm_tooluse.llm._providers.format import MessageFormat
from fsm_tooluse.llm._providers.turns import Message

# One decision for all held calls, or one per call id. A call that `Runtime.resume` has already
# finished may be passed instead of its decision.
type Decisions = bool | Mapping[str, bool | ToolContext]

_WAITING_ADVICE = "It has not run. Do not make it again; tell the user that it is waiting."
_NESTED_ADVICE = "Do not make this call again. Tell the user what was done, and what was not."


class CallRound(msgspec.Struct):
    """Executes `requests` and stores each result in its request.

    Attributes:
        round_id: Identifies the turn to the guard, if it may be executed again after a crash.
        write_error: If set, every new call that may write fails with it.
    """

    toolset: Toolset
    requests: list[TrackedRequest]
    parent_id: str
    scope: Mapping[str, Any] | None
    max_result_chars: int
    failure_tracker: FailureTracker
    guard: RepeatGuard
    concurrency: int
    round_id: str | None = None
    write_error: ToolError | None = None
    _counted_fingerprints: set[str] = set()
    _has_denial: bool = False

    def execute(self) -> IoSteps[None]:
        """Give every request a result, which is a placeholder if it waits for approval."""
        self._has_denial = False
        try:
            for batch in self._group_batches():
                started: list[tuple[TrackedRequest, Lifecycle]] = []
                for index, request in batch:
                    if request.call and not request.settled:
                        yield from self._continue_request(index, request)
                    elif not request.settled:
                        started += yield from self._start_request(index, request)
                yield from self._run_calls(started)
                if not all(request.settled for _, request in batch):
                    yield from self._hold_remaining_calls()
                    return
                self._has_denial |= any(_is_denied(request) for _, request in batch)
        except BaseException:
            self.record_interruption()
            raise

    def apply_decisions(self, decisions: Decisions, by: str | None, reason: str | None) -> None:
        """Apply each decision to its held call. For an unknown id, raise before applying any."""
        held_requests = list(iter_held_requests(self.requests))
        held_ids = [request.call.id for request in held_requests]
        if not isinstance(decisions, Mapping):
            decisions = {call.id: decisions for call in get_pending_calls(self.requests)}
        for call_id, decision in decisions.items():
            if call_id not in held_ids:
                listing = ", ".join(held_ids) or "none"
                raise ValueError(f"call {call_id!r} is not held; the held calls are: {listing}")
            if isinstance(decision, ToolContext) and call_id not in (
                decision.id,
                decision.fallback_for,
            ):
                raise ValueError(f"approve[{call_id!r}] is a different call, {decision.id!r}")
        for call_id, request in zip(held_ids, held_requests, strict=True):
            if isinstance(finished := decisions.get(call_id), ToolContext):
                request.call = finished
            elif call_id in decisions:
                request.decision = decisions[call_id] is True, by
                request.decision_reason = reason

    def _group_batches(self) -> list[list[tuple[int, TrackedRequest]]]:
        """Group the requests, each with its index, into batches that may run concurrently."""
        batches: list[list[tuple[int, TrackedRequest]]] = []
        for index, request in enumerate(self.requests):
            if batches and self.toolset.are_reads(batches[-1][-1][1], request):
                batches[-1].append((index, request))
            else:
                batches.append([(index, request)])
        return batches

    def _create_lifecycle(self, request: TrackedRequest) -> Lifecycle:
        lifecycle = self.toolset.create_lifecycle(request, self.scope)
        # Inside a tool, the enclosing call stays the parent: replaying it would repeat these.
        lifecycle.call.parent_id = lifecycle.call.parent_id or self.parent_id
        self.failure_tracker.check_repeat(lifecycle)
        return lifecycle

    def _needs_approval(self, request: TrackedRequest) -> bool:
        # `validate` performs no I/O, so discarding the lifecycle has no side effect.
        lifecycle = self._create_lifecycle(request)
        lifecycle.validate()
        return lifecycle.needs_approval

    def _start_request(
        self, index: int, request: TrackedRequest, replay_of: str | None = None
    ) -> IoSteps[list[tuple[TrackedRequest, Lifecycle]]]:
        """Create the call. Return it in a list, which is empty if it repeats a held call."""
        lifecycle = self._create_lifecycle(request)
        call = lifecycle.call
        call.replay_of = replay_of
        if call.effect != "read" and not call.error:
            if self.write_error:
                call.error = self.write_error
            elif self._has_denial and not replay_of and not self._needs_approval(request):
                message = "not run, because an earlier call of this turn was denied"
                call.error = create_rejection_error("denied", message)
        if needs_guard(lifecycle):
            request.guarded_call_id = call.id
            request_id = self.round_id and f"{self.round_id}/{index}"
            if held_call := (yield partial(self._bind_call, lifecycle, request_id)):
                request.call = held_call
                return []
        return [(request, lifecycle)]

    def _bind_call(self, lifecycle: Lifecycle, request_id: str | None) -> ToolContext | None:
        link_call(self.toolset.engine.store, lifecycle.call.id, self.guard.conversation_id)
        return self.guard.bind_call(lifecycle, request_id)

    def _run_calls(self, started: list[tuple[TrackedRequest, Lifecycle]]) -> IoSteps[None]:
        if not started:
            return
        try:
            lifecycles = [lifecycle for _, lifecycle in started]
            calls = yield create_run_step(self.toolset.engine, lifecycles, self.concurrency)
        except BaseException:
            for request, lifecycle in started:
                self._record_outcome(request, lifecycle.call, lifecycle.call)
            raise
        for (request, lifecycle), call in zip(started, calls, strict=True):
            request.call = call
            if not (call.done and lifecycle.nested_calls.held_ids):
                self._record_outcome(request, lifecycle.call, call)
        for request, lifecycle in started:
            if request.call.done and not request.settled:
                held_ids = list(lifecycle.nested_calls.held_ids)
                held_calls = yield partial(load_held_calls, self.toolset.engine, held_ids)
                request.nested = [TrackedRequest("", c.tool_name, None, call=c) for c in held_calls]
                if not held_calls:
                    self._record_outcome(request, lifecycle.call, request.call)
            yield from self._record_delivery(request)

    def _record_delivery(self, request: TrackedRequest) -> IoSteps[None]:
        if request.guarded_call_id and request.settled and not request.is_error:
            yield partial(self.guard.record_delivery, request.call)

    def _continue_request(self, index: int, request: TrackedRequest) -> IoSteps[None]:
        """Continue a request that was held, itself or by the calls nested in it."""
        if not request.nested:
            yield from self._continue_held_call(request)
        if not request.nested:
            return
        for nested in request.nested:
            if not nested.settled:
                yield from self._continue_held_call(nested)
        if not all(nested.settled for nested in request.nested):
            return
        call = request.call
        root_id = call.replay_of or call.id
        tool = self.toolset.tools.get(call.tool_name)
        if not (tool and tool.resumes and (yield partial(tool.resumes, root_id))):
            self._record_nested_outcomes(request)
            yield from self._record_delivery(request)
            return
        started = yield from self._start_request(index, request, root_id)
        request.nested = []
        for _, lifecycle in started if was_approval_requested(call) else ():
            approve_continuation(lifecycle, call.decided_by)
        yield from self._run_calls(started)

    def _continue_held_call(self, request: TrackedRequest) -> IoSteps[None]:
        """Run the call if it is decided, or else collect an outcome from another process."""
        held_call = request.call
        if request.decision and not held_call.done:
            engine = self.toolset.engine
            decision = held_call.id, *request.decision, request.decision_reason
            try:
                lifecycle = yield IoStep(
                    partial(engine.claim_held_call, *decision),
                    partial(engine.aclaim_held_call, *decision),
                )
            except ToolError as error:
                if error.code != "not_pending":
                    raise
                request.decision = None
            else:
                request.decision = None
                yield from self._run_calls([(request, lifecycle)])
                return
        call = held_call
        if not call.done:
            call = yield partial(load_outcome, self.toolset.engine, held_call)
        self._record_outcome(request, held_call, call)
        yield from self._record_delivery(request)

    def _record_outcome(
        self, request: TrackedRequest, original: ToolContext, call: ToolContext
    ) -> None:
        """Record the outcome of `original`. `call` is the same call, or its fallback."""
        request.call = call
        tracker = self.failure_tracker
        if call.state is ToolState.SUCCESS:
            result, request.images = extract_images(call.result)
            credentials = self.toolset.get_masker(call)
            textual_call = call if result is call.result else replace(call, result=result)
            feedback.set_result(request, textual_call, credentials, self.max_result_chars)
            if tracker.failure_counts or tracker.idempotency_keys:
                tracker.record_success(self._compute_fingerprint(call), call)
        elif call.done:
            fingerprint = self._compute_fingerprint(original)
            tracker.record_failure(fingerprint, call, is_guarded=bool(request.guarded_call_id))
            if fingerprint not in self._counted_fingerprints:
                self._counted_fingerprints.add(fingerprint)
                tracker.count_failure(fingerprint)
            repeated = tracker.failure_counts.get(fingerprint, 0) > 1
            feedback.set_failure(request, call, repeated=repeated, **_quote_call_id(request))
        request.settled = call.done

    def _record_nested_outcomes(self, request: TrackedRequest) -> None:
        """Report a function that cannot continue: calling it again could repeat its writes."""
        outcomes = [{"tool": r.name, "result": _embed_content(r)} for r in request.nested]
        self._record_outcome(request, request.call, request.call)
        if request.is_error:
            message = "the tool stopped at held_calls; the rest of its work did not run"
            details = {"held_calls": outcomes, **_quote_call_id(request)}
            feedback.set_error(request, "unfinished", message, _NESTED_ADVICE, **details)
        else:
            content = {"result_before_approval": _embed_content(request), "held_calls": outcomes}
            request.content = msgspec.json.encode(content).decode()
            request.is_json = True

    def _hold_remaining_calls(self) -> IoSteps[None]:
        """Also hold the later calls that need approval, so they can be reviewed together."""
        # An enclosing run executes the approved calls itself, so it must get them one at a time.
        holds_together = self.toolset.engine.approver is None and not get_running_call()
        for index, request in enumerate(self.requests):
            if holds_together and request.call is None and self._needs_approval(request):
                yield from self._run_calls((yield from self._start_request(index, request)))
            if not request.settled:
                _set_waiting(request)
        for call in get_pending_calls(self.requests):
            report_held_call(call)

    def record_interruption(self) -> None:
        """Give a result to every request that has none."""
        message = "the program was interrupted"
        for request in self.requests:
            call = request.call
            details = _quote_call_id(request)
            if call and call.fallbacks and call.done:
                # Its fallback may have been running.
                feedback.set_error(request, "cancelled", message, feedback.IN_DOUBT, **details)
            elif any(iter_held_requests([request])):
                _set_waiting(request)
            elif not request.settled:
                attempted = call is not None and call.attempts > 0
                request.call = call if attempted else None
                request.settled = True
                advice = feedback.IN_DOUBT if attempted else "It did not run."
                feedback.set_error(request, "cancelled", message, advice, **details)

    def _compute_fingerprint(self, call: ToolContext) -> str:
        tool = self.toolset.engine.tools.get(call.tool_name)
        return fingerprint_call(call, tool.parameters.generated if tool else ())


def generate_agent_run_id() -> str:
    return AGENT_RUN_PREFIX + os.urandom(12).hex()


def build_result_messages(requests: list[TrackedRequest], format: MessageFormat) -> list[Message]:
    if not requests:
        return []
    build_messages = format.build_result_messages if requests[0].id else build_text_results
    messages = build_messages([*requests])
    if not any(request.images for request in requests):
        return messages
    images = [(request.id, request.images) for request in requests]
    return attach_images(messages, images, format.name)


def _is_denied(request: TrackedRequest) -> bool:
    error = request.call and request.call.error
    return bool(error and error.code == "denied") or any(map(_is_denied, request.nested))


def _quote_call_id(request: TrackedRequest) -> dict[str, str]:
    """Return the detail through which a later run finds the conversation of this result."""
    return {"call_id": request.guarded_call_id} if request.guarded_call_id else {}


def _set_waiting(request: TrackedRequest) -> None:
    subject = "this call" if request.call else "an earlier call of this turn"
    message = f"{'a step of ' * bool(request.nested)}{subject} is waiting for a person's approval"
    details = _quote_call_id(request)
    feedback.set_error(request, "awaiting_approval", message, _WAITING_ADVICE, **details)


def _embed_content(request: TrackedRequest) -> Any:
    return msgspec.Raw(request.content.encode()) if request.is_json else request.content


def create_run_step(engine: Engine, lifecycles: list[Lifecycle], concurrency: int = 1) -> IoStep:
    """Return the step that runs `lifecycles`. Its result is the list of their final calls."""

    def run_calls() -> list[ToolContext]:
        if len(lifecycles) == 1 or concurrency == 1:
            return list(map(engine.run, lifecycles))
        return map_in_threads(engine, engine.run, lifecycles, concurrency)

    async def arun_calls() -> list[ToolContext]:
        if len(lifecycles) == 1:
            return [await engine.arun(lifecycles[0])]
        return await map_in_tasks(engine.arun, lifecycles, concurrency)

    return IoStep(run_calls, arun_calls)
