"""The public entry point of the agent loop."""

import inspect
import os
from collections.abc import AsyncIterator, Callable, Iterable, Mapping, Sequence
from functools import partial
from typing import Any, Literal, Unpack

from fsm_tooluse._core.current_call import get_running_call
from fsm_tooluse._executions.idempotency import compute_digest
from fsm_tooluse._policy.retry import require_at_least
from fsm_tooluse._policy.store import require_store
from fsm_tooluse._runtime.io_steps import IoSteps, arun_io_steps, run_io_steps
from fsm_tooluse._runtime.runtime import Runtime, get_engine
from fsm_tooluse._tools.tool import Tool, ToolOptions, to_tuple
from fsm_tooluse.llm._agent.agent_tool import create_agent_tool
from fsm_tooluse.llm._agent.conversations import find_conversation_id, find_quoted_call_ids
from fsm_tooluse.llm._agent.feedback import MAX_RESULT_CHARS
from fsm_tooluse.llm._agent.history import complete_history, get_first_user_text
from fsm_tooluse.llm._agent.loop import AgentLoop
from fsm_tooluse.llm._agent.output import OutputParser
from fsm_tooluse.llm._agent.protocols import PROTOCOLS
from fsm_tooluse.llm._agent.rounds import Decisions, generate_agent_run_id
from fsm_tooluse.llm._agent.run import AgentState, Run
from fsm_tooluse.llm._agent.run_checkpoints import RunCheckpoint, RunLease
from fsm_tooluse.llm._agent.run_events import AgentEvent, EventCallback, TextEvent, stream_events
from fsm_tooluse.llm._agent.run_recovery import load_previous_turn, load_run
from fsm_tooluse.llm._agent.searchable_toolset import SearchableToolset
from fsm_tooluse.llm._agent.toolset import Toolset
from fsm_tooluse.llm._providers.model import Model, RequestPrefix

type Prompt = str | list[dict[str, Any]] | None
type TextCallback = Callable[[str], object] | None


class Agent:
    """Runs a model with a runtime's tools until it returns a final answer. Thread-safe.

    With `output_type`, its schema is added to the system prompt, and an invalid answer is returned
    to the model with its errors. `concurrency=1` keeps every call in the caller's thread.

    Under "schema", an answer is `{"tool": null, "arguments": {"answer": "..."}}` and is not
    streamed; for a server with no structured output, give the model `response_format=None`. Under
    "prompt", streamed text after a possible call opener, such as `{`, is buffered until the reply
    ends.

    Args:
        protocol: "native" uses the provider's tool calling. "schema" requests one JSON object per
            turn, as structured output if supported. "prompt" requests calls between markers.
        system: The system prompt.
        output_type: A type that pydantic can validate. The answer must be JSON of that type, and
            `Run.output` is its validated value.
        tools: The names of the tools that the model may call (default: all).
        max_rounds: The maximum number of model responses per run.
        max_tools: Above this tool count, the model receives only the best matches for the first
            user message, plus tools to search for and call the others.
        embed: An embedding function for that search; see `ToolIndex`.
        max_result_chars: Longer results are truncated, with a notice.
        concurrency: The maximum number of concurrent reads.
    """

    def __init__(
        self,
        runtime: Runtime,
        model: Model,
        *,
        protocol: Literal["native", "schema", "prompt"] = "native",
        system: str = "",
        output_type: Any = None,
        tools: Iterable[str] | None = None,
        max_rounds: int = 10,
        max_tools: int = 30,
        embed: Callable[[list[str]], Sequence[Sequence[float]]] | None = None,
        max_result_chars: int = MAX_RESULT_CHARS,
        concurrency: int = 8,
    ) -> None:
        if protocol not in PROTOCOLS:
            raise ValueError(f"protocol must be one of {', '.join(PROTOCOLS)}, not {protocol!r}")
        if not isinstance(model, Model):
            raise TypeError(
                "model must be an OpenAIChat(client, name), an OpenAIResponses or an "
                f"AnthropicMessages, not a {type(model).__name__}"
            )
        require_at_least("max_rounds", max_rounds, 1)
        require_at_least("max_tools", max_tools, 2)
        require_at_least("max_result_chars", max_result_chars, 1)
        require_at_least("concurrency", concurrency, 1)
        self._engine = get_engine(runtime)
        self._model = model
        self._protocol = PROTOCOLS[protocol]
        # Saved runs store this string and `resume` compares it, so its wording is fixed.
        self._protocol_id = f"the {protocol} protocol over {model.format.name}"
        self._system = system or ""
        self._output_parser = None if output_type in (None, str) else OutputParser(output_type)
        if self._output_parser:
            self._system = f"{self._system}\n\n{self._output_parser.instructions}".lstrip()
        self._tool_names = None if tools is None else to_tuple(tools)
        self._max_rounds = max_rounds
        self._max_tools = max_tools
        self._embed = embed
        self._max_result_chars = max_result_chars
        self._concurrency = concurrency
        self._toolset: Toolset | None = None

    def run(
        self,
        prompt: Prompt = None,
        *,
        messages: Iterable[Any] = (),
        scope: Mapping[str, Any] | None = None,
        run_id: str | None = None,
        on_text: TextCallback = None,
    ) -> Run:
        """Run until the model answers or a stop condition is met. Failed calls do not raise.

        An interruption such as Ctrl-C propagates, with the partial run as its `run` attribute.

        Each call's `parent_id` is the run's id with the prefix "run-", or the id of the enclosing
        tool call. In `messages`, a call with no result gets an error result, and a result with no
        call raises ValueError.

        `on_text` must be sync. It runs in another thread if a sync client is used under `arun`, or
        an async one under `run`. A retried stream does not repeat delivered text; if its wording
        differs, that sentence restarts on a new line.

        Args:
            prompt: The user's message: text, or the provider's content parts.
            messages: The preceding conversation, such as an earlier run's `messages`.
            scope: Passed to every call.
            run_id: The id for `resume`. A later turn of the conversation may reuse it.
            on_text: Called with each streamed chunk of the model's text.

        Raises:
            ValueError: The run with this `run_id` has not stopped, or had the same messages.
        """
        steps = self._start_run(prompt, messages, scope, run_id, on_text)
        return run_io_steps(steps)

    async def arun(
        self,
        prompt: Prompt = None,
        *,
        messages: Iterable[Any] = (),
        scope: Mapping[str, Any] | None = None,
        run_id: str | None = None,
        on_text: TextCallback = None,
    ) -> Run:
        """The asynchronous version of `run`."""
        steps = self._start_run(prompt, messages, scope, run_id, on_text)
        return await arun_io_steps(steps)

    def resume(
        self,
        run: Run | str,
        approve: Decisions | None = None,
        by: str | None = None,
        *,
        reason: str | None = None,
        on_text: TextCallback = None,
    ) -> Run:
        """Continue a run that crashed, or stopped as held, model_failed, max_rounds or cancelled.

        A decision that was made elsewhere, such as by `Runtime.resume`, is applied too. A run at
        max_rounds gets that many rounds again. A crash on another machine is detected after 30 s. A
        copy of a run that stopped as model_failed or max_rounds can be resumed for 90 days. The
        memory store keeps no ended run, and a cancelled one only if it has a `run_id` or was
        resumed.

        Args:
            run: A `Run`, which is not mutated, or its id. For a `run_id` whose run has ended
                within the last day, that run is returned.
            approve: One decision for all of `run.pending`, or a mapping from call id to decision.
                Only `True` approves. Omitted calls stay held.
            by, reason: Who decided, and why. The model is told the reason for a denial.

        Raises:
            ToolError: The run is unknown or running, or this copy of it is outdated. Nothing runs.
        """
        steps = self._resume_run(run, approve, by, reason, on_text)
        return run_io_steps(steps)

    async def aresume(
        self,
        run: Run | str,
        approve: Decisions | None = None,
        by: str | None = None,
        *,
        reason: str | None = None,
        on_text: TextCallback = None,
    ) -> Run:
        """The asynchronous version of `resume`."""
        steps = self._resume_run(run, approve, by, reason, on_text)
        return await arun_io_steps(steps)

    def astream_events(
        self,
        prompt: Prompt = None,
        *,
        messages: Iterable[Any] = (),
        scope: Mapping[str, Any] | None = None,
        run_id: str | None = None,
    ) -> AsyncIterator[AgentEvent]:
        """`arun`, as events whose last one has the run. Closing the iterator cancels the run."""

        async def start_run(on_event: EventCallback) -> Run:
            def on_text(text: str) -> None:
                on_event(TextEvent(text))

            steps = self._start_run(prompt, messages, scope, run_id, on_text, on_event)
            return await arun_io_steps(steps)

        return stream_events(self._engine.recorder, start_run)

    def as_tool(self, **options: Unpack[ToolOptions]) -> Tool:
        """Return a tool, for `runtime.add`, that runs this agent on its `task` argument.

        A call that this agent holds also holds the calling run, and both continue on `resume`.
        """
        return create_agent_tool(self._engine, self.run, self.resume, options)

    def _start_run(
        self,
        prompt: Prompt,
        history: Iterable[Any],
        scope: Any,
        run_id: str | None,
        on_text: TextCallback,
        on_event: EventCallback | None = None,
    ) -> IoSteps[Run]:
        if run_id is not None and not (isinstance(run_id, str) and run_id.isprintable() and run_id):
            raise ValueError(f"run_id must be a non-empty printable string, not {run_id!r}")
        messages = complete_history(history, self._model.format)
        linked_call_ids = find_quoted_call_ids(messages)
        if isinstance(prompt, list) and any("role" in part for part in prompt):
            raise TypeError("the prompt is one message's content; pass a conversation as messages=")
        if prompt:
            messages.append({"role": "user", "content": prompt})
        if not messages:
            raise ValueError("a run needs a prompt or earlier messages")
        if parent_call := get_running_call():
            # A sub-agent shares the conversation of the run that called it.
            linked_call_ids.append(parent_call.id)
            scope = parent_call.scope if scope is None else scope
        toolset = yield self._get_toolset
        prefix = yield partial(self._build_prefix, toolset, get_first_user_text(messages))

        store = self._engine.store
        ticket = os.urandom(12).hex()
        state = AgentState(self._protocol_id, prefix, ticket=ticket, conversation_id=ticket)
        run = Run(run_id or generate_agent_run_id(), messages, dict(scope or {}), state)
        input_digest = None
        previous = None
        if run_id:
            run.to_json()  # Raises TypeError for a scope that `resume(run_id)` could not restore.
            input_digest = compute_digest(messages)
            previous = yield partial(load_previous_turn, store, run_id, input_digest)
        if previous:
            state.conversation_id = previous.conversation_id
        elif linked_call_ids:
            with require_store():
                linked_id = yield partial(find_conversation_id, store, linked_call_ids)
            state.conversation_id = linked_id or ticket
        loop = self._create_loop(run, input_digest, toolset, on_text)
        loop.on_event = on_event
        acquire_lease = partial(loop.lease.acquire, run, previous) if run_id else None
        return (yield from loop.execute(acquire_lease))

    def _resume_run(
        self,
        target: Run | str,
        approve: Decisions | None,
        by: str | None,
        reason: str | None,
        on_text: TextCallback,
    ) -> IoSteps[Run]:
        if not isinstance(target, Run | str) or (isinstance(target, str) and target[:1] == "{"):
            raise TypeError(
                "resume() takes a Run or a run_id; read a saved run with Run.from_json(text)"
            )
        if isinstance(target, Run):
            self._require_protocol(target)
            if approve is not None and not isinstance(approve, Mapping):
                # It decides the calls that the caller has seen, though the run may have gone on.
                approve = {call.id: approve for call in target.pending}
        loaded: tuple[Run, RunCheckpoint | None] = yield partial(
            load_run, self._engine.store, target
        )
        run, checkpoint = loaded
        self._require_protocol(run)
        if checkpoint and checkpoint.has_ended:
            if run.stop_reason == "answered":
                parser = self._output_parser
                run.output = parser.parse_answer(run.text) if parser else run.text
            return run
        input_digest = checkpoint.input_digest if checkpoint else None
        loop = self._create_loop(run, input_digest, (yield self._get_toolset), on_text)
        return (yield from loop.resume(checkpoint, {} if approve is None else approve, by, reason))

    def _require_protocol(self, run: Run) -> None:
        if (protocol_id := run._state.protocol_id) != self._protocol_id:
            raise ValueError(f"the run uses {protocol_id}, and this agent {self._protocol_id}")

    def _create_loop(
        self, run: Run, input_digest: str | None, toolset: Toolset, on_text: TextCallback
    ) -> AgentLoop:
        if inspect.iscoroutinefunction(on_text):
            raise TypeError("on_text must be a plain function, such as a queue's put_nowait")
        return AgentLoop(
            run,
            RunLease(self._engine.store, run.id, input_digest),
            toolset,
            self._model,
            self._protocol,
            self._max_rounds,
            self._max_result_chars,
            self._concurrency,
            self._output_parser,
            on_text,
        )

    def _build_prefix(self, toolset: Toolset, task: str) -> RequestPrefix:
        return self._protocol.build_prefix(self._system, toolset.select_tools(task), self._model)

    def _get_toolset(self) -> Toolset:
        if self._toolset is None or self._toolset.is_outdated:
            names = self._tool_names
            if len(self._engine.tools if names is None else names) > self._max_tools:
                self._toolset = SearchableToolset(self._engine, names, self._max_tools, self._embed)
            else:
                self._toolset = Toolset(self._engine, names)
        return self._toolset
