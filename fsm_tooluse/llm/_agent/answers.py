"""Executes the tool calls in one model response, for applications with their own loop."""

import threading
from collections.abc import Iterable, Mapping
from typing import Any, TypedDict, Unpack

from fsm_tooluse._core.context import ToolContext
from fsm_tooluse._core.errors import ToolError
from fsm_tooluse._runtime.io_steps import IoSteps, arun_io_steps, run_io_steps
from fsm_tooluse._runtime.repeat_guard import RepeatGuard
from fsm_tooluse._runtime.runtime import Runtime, get_engine
from fsm_tooluse.llm._agent.failure_tracker import FailureTracker
from fsm_tooluse.llm._agent.feedback import MAX_RESULT_CHARS
from fsm_tooluse.llm._agent.rounds import (
    CallRound,
    Decisions,
    build_result_messages,
    generate_agent_run_id,
)
from fsm_tooluse.llm._agent.toolset import Toolset
from fsm_tooluse.llm._agent.tracked_request import get_pending_calls, track_requests
from fsm_tooluse.llm._providers import FORMATS
from fsm_tooluse.llm._providers.format import MessageFormat
from fsm_tooluse.llm._providers.turns import Message, ToolCallRequest, Turn


class Answers:
    """The tool calls in one model response, and their results."""

    def __init__(self, format: MessageFormat, turn: Turn, call_round: CallRound) -> None:
        self._format = format
        self._turn = turn
        self._round = call_round
        self._resume_lock = threading.Lock()

    @property
    def messages(self) -> list[Message]:
        """The messages to append: the assistant's turn, then one result per call."""
        return self._turn.messages + build_result_messages(self._round.requests, self._format)

    @property
    def calls(self) -> list[ToolContext]:
        """The executed or held calls, in request order. Empty for a final answer."""
        return [request.call for request in self._round.requests if request.call]

    @property
    def pending(self) -> list[ToolContext]:
        """The calls that await approval. They have placeholder results until `resume`."""
        return get_pending_calls(self._round.requests)

    @property
    def text(self) -> str:
        """The model's text, without its calls."""
        return self._turn.text

    def resume(self, approve: Decisions, by: str | None = None) -> Answers:
        """Apply approval decisions, execute the waiting calls and update `messages`.

        Args:
            approve: One decision for all of `pending`, or a mapping from call id to decision.

        Raises:
            ToolError: No call is pending, for example after an earlier `resume`.
        """
        return run_io_steps(self._resume_calls(approve, by))

    async def aresume(self, approve: Decisions, by: str | None = None) -> Answers:
        """The asynchronous version of `resume`."""
        return await arun_io_steps(self._resume_calls(approve, by))

    def _execute(self) -> IoSteps[Answers]:
        try:
            yield from self._round.execute()
        except BaseException as interruption:
            vars(interruption)["answers"] = self
            raise
        return self

    def _resume_calls(self, approve: Decisions, by: str | None) -> IoSteps[Answers]:
        if not self._resume_lock.acquire(blocking=False):
            raise ToolError("these calls are already being resumed", code="not_pending")
        try:
            if all(request.settled for request in self._round.requests):
                raise ToolError("none of these calls is awaiting approval", code="not_pending")
            self._round.apply_decisions(approve, by, None)
            yield from self._round.execute()
        finally:
            self._resume_lock.release()
        return self

    def __repr__(self) -> str:
        return f"<Answers to {len(self._round.requests)} calls, {len(self.pending)} pending>"


class AnswerOptions(TypedDict, total=False):
    after: Answers | None
    tools: Iterable[str] | None
    scope: Mapping[str, Any] | None
    max_tokens: int | None
    max_result_chars: int
    concurrency: int


def answer_calls(
    runtime: Runtime, response: Any, format: str, **options: Unpack[AnswerOptions]
) -> Answers:
    """Execute the calls in a model's response. Failed calls do not raise.

    The result's `messages` are the assistant's turn and the results. An interruption such as Ctrl-C
    propagates, with the results so far as its `answers` attribute.

    Args:
        response: The SDK's response object, or its dict.
        format: "openai", "openai-responses" or "anthropic".
        after: The previous turn's answers. The calls then share its `parent_id`, and a write that
            may have taken effect is not executed again.
        tools: The names of the tools that the model may call (default: all).
        scope: Passed to every call.
        max_tokens: The request's token limit. A response that reached it is treated as truncated.
        max_result_chars: Longer results are truncated, with a notice.
        concurrency: The maximum number of concurrent reads.

    Raises:
        ValueError: `response` does not match `format`.
    """
    answers = _create_answers(runtime, response, format, **options)
    return run_io_steps(answers._execute())


async def aanswer_calls(
    runtime: Runtime, response: Any, format: str, **options: Unpack[AnswerOptions]
) -> Answers:
    """The asynchronous version of `answer_calls`."""
    answers = _create_answers(runtime, response, format, **options)
    return await arun_io_steps(answers._execute())


def _create_answers(
    runtime: Runtime,
    response: Any,
    format_name: str,
    after: Answers | None = None,
    tools: Iterable[str] | None = None,
    scope: Mapping[str, Any] | None = None,
    max_tokens: int | None = None,
    max_result_chars: int = MAX_RESULT_CHARS,
    concurrency: int = 8,
) -> Answers:
    if (format := FORMATS.get(format_name)) is None:
        raise ValueError(f"format must be one of {', '.join(FORMATS)}, not {format_name!r}")
    if max_result_chars < 1 or concurrency < 1:
        raise ValueError("max_result_chars and concurrency must each be at least 1")
    toolset = Toolset(get_engine(runtime), tools)
    turn = format.parse_response(response, toolset.names, max_tokens)
    turn.request_correction(is_native=True)
    if turn.correction:
        # The caller's loop ends at a turn without calls, so the feedback is a rejected call.
        rejection = "invalid_arguments", turn.correction
        turn.requests.append(ToolCallRequest("", "", None, rejection=rejection))
    parent_id = after._round.parent_id if after else generate_agent_run_id()
    tracker = after._round.failure_tracker if after else FailureTracker()
    requests = track_requests(turn.requests)
    guard = RepeatGuard(toolset.engine, parent_id)
    call_round = CallRound(
        toolset, requests, parent_id, scope, max_result_chars, tracker, guard, concurrency
    )
    return Answers(format, turn, call_round)
