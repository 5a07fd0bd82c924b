"""The agent loop: query the model, execute its calls, repeat. It yields its I/O steps."""

import os
from collections.abc import Callable, Mapping
from copy import deepcopy
from dataclasses import dataclass
from functools import partial
from typing import Any

from fsm_tooluse._core.context import AGENT_RUN_PREFIX, ToolContext
from fsm_tooluse._core.errors import ToolError, create_rejection_error
from fsm_tooluse._executions.idempotency import compute_digest
from fsm_tooluse._policy.store import StoreUnavailableError, require_store, swap_value
from fsm_tooluse._runtime.io_steps import IoSteps
from fsm_tooluse._runtime.repeat_guard import RepeatGuard
from fsm_tooluse.llm._agent.hosted_approval import register_approval_tool
from fsm_tooluse.llm._agent.output import OutputParser
from fsm_tooluse.llm._agent.protocols import INVALID_CALL_FEEDBACK, ToolProtocol
from fsm_tooluse.llm._agent.rounds import (
    CallRound,
    Decisions,
    build_result_messages,
    create_run_step,
)
from fsm_tooluse.llm._agent.run import RESUMABLE_STOP_REASONS, Run, RunStopReason
from fsm_tooluse.llm._agent.run_checkpoints import TICKETS, RunCheckpoint, RunLease
from fsm_tooluse.llm._agent.run_events import EventCallback, ToolCallEvent, ToolResultEvent
from fsm_tooluse.llm._agent.run_secrets import erase_secret_results
from fsm_tooluse.llm._agent.text_stream import TextStreamer
from fsm_tooluse.llm._agent.toolset import Toolset
from fsm_tooluse.llm._agent.tracked_request import iter_held_requests, track_requests
from fsm_tooluse.llm._providers.hosted_tools import HOSTED_APPROVAL_TOOL_NAME
from fsm_tooluse.llm._providers.model import Model
from fsm_tooluse.llm._providers.turns import Turn, Usage


@dataclass
class AgentLoop:
    """Advances one run until it stops."""

    run: Run
    lease: RunLease
    toolset: Toolset
    model: Model
    protocol: ToolProtocol
    max_rounds: int
    max_result_chars: int
    concurrency: int
    output_parser: OutputParser | None
    on_text: Callable[[str], object] | None
    on_event: EventCallback | None = None

    def execute(self, acquire_lease: Callable[[], None] | None = None) -> IoSteps[Run]:
        run = self.run
        run.stop_reason = None
        try:
            if acquire_lease:
                with require_store():
                    yield acquire_lease
            while run.stop_reason is None:
                run.stop_reason = yield from self._run_step()
        except GeneratorExit:
            raise
        except BaseException as interruption:
            run.stop_reason = "cancelled"
            vars(interruption)["run"] = run
            if self.lease.is_used:
                yield self.lease.release
            raise
        if self.lease.is_used or run.stop_reason in RESUMABLE_STOP_REASONS:
            yield from self._save_stopped_run()
        return run

    def resume(
        self,
        checkpoint: RunCheckpoint | None,
        decisions: Decisions,
        by: str | None,
        reason: str | None,
    ) -> IoSteps[Run]:
        run = self.run
        state = run._state
        engine = self.toolset.engine
        held_ids = set()
        for request in iter_held_requests(state.requests):
            held_ids.add(request.call.id)
            if request.call.tool_name == HOSTED_APPROVAL_TOOL_NAME:
                register_approval_tool(engine)
            if request.call.tool_name not in engine.resolved_tools:
                raise engine.create_unknown_tool_error(request.call.tool_name)
        if isinstance(decisions, Mapping) and checkpoint and checkpoint.stop_reason is None:
            # The interrupted resume may have applied these already.
            decisions = {key: value for key, value in decisions.items() if key in held_ids}
        is_legacy = not state.conversation_id
        state.conversation_id = state.conversation_id or run.id
        earlier_calls = self._get_earlier_calls()
        self._create_round().apply_decisions(decisions, by, reason)
        run.calls = earlier_calls + [request.call for request in state.requests if request.call]
        if run.stop_reason == "max_rounds":
            state.uncounted_rounds = run.rounds

        def acquire_lease() -> None:
            self.lease.acquire(run, checkpoint)
            if is_legacy:
                engine.store.update(TICKETS, state.ticket, swap_value, None)

        return (yield from self.execute(acquire_lease))

    @property
    def _parent_id(self) -> str:
        """`replay` recognizes a model's calls by the prefix, which a `run_id` may lack."""
        return AGENT_RUN_PREFIX + self.run.id.removeprefix(AGENT_RUN_PREFIX)

    def _save_stopped_run(self) -> IoSteps[None]:
        run = self.run
        previous_ticket = run._state.ticket
        run._state.ticket = os.urandom(12).hex()
        try:
            yield partial(self.lease.save, run)
            engine = self.toolset.engine
            if engine.store.durable and run.stop_reason not in RESUMABLE_STOP_REASONS:
                yield partial(erase_secret_results, engine.executions.log, run)
        except StoreUnavailableError:
            # The last checkpoint resumes once its lease has expired.
            run._state.ticket = previous_ticket
        except BaseException as interruption:
            vars(interruption)["run"] = run
            if not isinstance(interruption, GeneratorExit):
                yield self.lease.release
            raise

    def _run_step(self) -> IoSteps[RunStopReason | None]:
        """Perform the next step. Return the stop reason, or None to continue."""
        run = self.run
        state = run._state
        if state.requests:
            return (yield from self._execute_calls())
        if state.failure_tracker.limit_reached:
            return "repeated_failure"
        if run.rounds - state.uncounted_rounds >= self.max_rounds:
            return "max_rounds"
        turn = yield from self._query_model()
        if turn is None:
            return "model_failed"

        run.rounds += 1
        run.usage += Usage(turn.input_tokens, turn.output_tokens)
        run.text = turn.text
        run.messages += turn.messages
        state.requests = track_requests(turn.requests)
        state.results_index = len(run.messages)
        if turn.requests:
            stop_reason = yield from self._start_calls()
            return "refusal" if turn.finish_reason == "refusal" else stop_reason
        if turn.finish_reason == "refusal":
            return "refusal"
        if turn.correction:
            self._add_correction(turn.correction)
        elif turn.finish_reason == "discarded":
            return "refusal"
        elif turn.finish_reason == "length":
            return "length"
        elif turn.finish_reason != "unfinished":
            return self._accept_answer()
        return None

    def _accept_answer(self) -> RunStopReason | None:
        run = self.run
        try:
            run.output = (
                self.output_parser.parse_answer(run.text) if self.output_parser else run.text
            )
        except ValueError as error:
            self._add_correction(str(error))
            return None
        return "answered"

    def _add_correction(self, correction: str) -> None:
        self.run.messages.append({"role": "user", "content": correction})
        self.run._state.failure_tracker.count_failure("correction")

    def _query_model(self) -> IoSteps[Turn | None]:
        run = self.run
        names = self.toolset.names
        turns: list[Turn] = []

        def parse_turn(response: dict[str, Any]) -> Turn:
            turn = self.model.format.parse_response(response, names, self.model.max_tokens)
            if not turn.requests:
                self.protocol.parse_text(turn, names)
                # The parser detects a truncated text call itself, so "length" needs no rejection.
                if turn.finish_reason != "length":
                    turn.reject_incomplete_calls(None)
            for request in turn.requests:
                self.toolset.resolve_request(request)
            turns.append(turn)
            return turn

        hides_calls = self.protocol.calls_in_text
        streamer = self.on_text and TextStreamer(self.on_text, hides_calls=hides_calls)
        listener = streamer if self.protocol.supports_streaming else None
        tool = self.model.create_tool(run._state.prefix, run.messages, listener, parse_turn)
        summary = {"round": run.rounds + 1, "messages": len(run.messages)}
        lifecycle = self.toolset.engine.create_call(tool, summary, None, None, run.scope)
        lifecycle.call.parent_id = lifecycle.call.parent_id or self._parent_id
        if tool.effect != "read":
            yield partial(self._create_request_guard().bind_call, lifecycle)
        [call] = yield create_run_step(self.toolset.engine, [lifecycle])

        error = call.error
        if not error and not turns:
            message = f"the provider has executed this request, but run {run.id} lost its response"
            error = ToolError(message, code="unsafe_to_repeat")
        run.error = error
        if streamer and streamer.callback_error:
            raise streamer.callback_error
        if error:
            # Groq validates calls against their schema and returns HTTP 400 for an invalid one.
            if "tool_use_failed" in (error.detail or ""):
                correction = f"{INVALID_CALL_FEEDBACK}\n{error.detail}"
                return Turn([], [], "", 0, 0, "complete", correction)
            return None
        if streamer and not turns[-1].correction:
            streamer.finish(turns[-1].text)
        return turns[-1]

    def _create_request_guard(self) -> RepeatGuard:
        """Create the guard that keeps `resume` from resending a request whose tools can write."""
        run = self.run
        # The last round's results are excluded, because a resumed run words them anew.
        history = run.messages[: run._state.results_index or None]
        return RepeatGuard(self.toolset.engine, compute_digest([run.id, history]))

    def _start_calls(self) -> IoSteps[RunStopReason | None]:
        """Store the turn, then execute its calls."""
        write_error = None
        try:
            if self.lease.is_used or self.toolset.engine.store.durable:
                yield partial(self.lease.save, self.run)
        except StoreUnavailableError as error:
            # After a crash the model would be asked again, and could repeat a write of this turn.
            message = f"the call was not made, because the run could not be stored: {error}"
            write_error = create_rejection_error("store_unavailable", message)
        except BaseException:
            self._create_round().record_interruption()
            self._append_results([*self.run.calls])
            raise
        if self.on_event:
            for request in self.run._state.requests:
                self.on_event(ToolCallEvent(request.id, request.name, deepcopy(request.arguments)))
        return (yield from self._execute_calls(write_error))

    def _execute_calls(self, write_error: ToolError | None = None) -> IoSteps[RunStopReason | None]:
        state = self.run._state
        earlier_calls = self._get_earlier_calls()
        try:
            yield from self._create_round(write_error).execute()
        finally:
            self._append_results(earlier_calls)
        for request in state.requests:
            if self.on_event and request.call:
                self.on_event(ToolResultEvent(request.id, request.call, request.content))
        if not all(request.settled for request in state.requests):
            return "held"
        state.requests = []
        return None

    def _append_results(self, earlier_calls: list[ToolContext]) -> None:
        run = self.run
        requests = run._state.requests
        run.calls = earlier_calls + [request.call for request in requests if request.call]
        results = build_result_messages(requests, self.model.format)
        run.messages[run._state.results_index :] = results

    def _create_round(self, write_error: ToolError | None = None) -> CallRound:
        run = self.run
        state = run._state
        return CallRound(
            self.toolset,
            state.requests,
            self._parent_id,
            run.scope,
            self.max_result_chars,
            state.failure_tracker,
            RepeatGuard(self.toolset.engine, state.conversation_id),
            self.concurrency,
            # The ticket is unique, and changes only when a checkpoint stores every outcome so far.
            f"{state.ticket}/{run.rounds}",
            write_error,
        )

    def _get_earlier_calls(self) -> list[ToolContext]:
        round_call_count = sum(request.call is not None for request in self.run._state.requests)
        return self.run.calls[: len(self.run.calls) - round_call_count]
