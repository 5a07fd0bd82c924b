"""The public `Flow` class."""

import copy
import os
from collections.abc import Collection, Mapping, Sequence
from contextlib import suppress
from itertools import batched
from typing import Any, Self, Unpack
from weakref import WeakKeyDictionary

from fsm_tooluse._runtime.engine import Engine
from fsm_tooluse._runtime.runtime import Runtime, Scope, get_engine
from fsm_tooluse._tools.tool import Tool, ToolOptions
from fsm_tooluse._tools.validation_errors import format_path
from fsm_tooluse.flows._as_tool import create_flow_tool
from fsm_tooluse.flows._bound_flow import BoundFlow
from fsm_tooluse.flows._checks import check_calls, check_parameter_schema
from fsm_tooluse.flows._definition import FlowDefinition, Step
from fsm_tooluse.flows._dependencies import find_cycles
from fsm_tooluse.flows._errors import MAX_PROBLEMS, Diagnostic, FlowError, FlowProblem
from fsm_tooluse.flows._reference_checks import check_existence_filters, check_references
from fsm_tooluse.flows._results import FlowRun
from fsm_tooluse.flows._run_store import SavedRun, get_manifest, list_runs
from fsm_tooluse.flows._runner import DEFAULT_CONCURRENCY, FlowRunner
from fsm_tooluse.flows._scheduler import StepCallback
from fsm_tooluse.flows._values import copy_containers
lazy from fsm_tooluse._runtime.asyncio_driver import run_in_thread
lazy from fsm_tooluse._tools.documents import read_document


class Flow:
    """A graph of tool calls, declared as data. Safe to share among threads and runtimes.

    The constructor does not validate: `check` and `run` do, and report all problems together.

    A step's `input` may be one reference to an object. `if` may be `{"condition": "..."}`, in which
    `!`, `&&` and `||` work too. `after` takes ids or indexes, and ignores steps in an untaken
    branch. A step inside a branch is referenced by id. A filter and a `default` may contain
    references; inside a filter, an invalid comparison does not match. A read omits a whole list if
    one of its items is missing, and a template is missing if one of its values is.

    A condition may have 50 levels and 100,000 characters, and a reference 2,000 characters.

    Args:
        definition: A list of steps, or a mapping with the key `steps`.
    """

    def __init__(self, definition: Sequence[Mapping[str, Any]] | Mapping[str, Any]) -> None:
        # The parser's nesting limits reject a circular definition.
        with suppress(RecursionError):
            definition = copy_containers(definition)
        self._definition = FlowDefinition(definition)
        self._document: Any = None
        self._bound_flows: WeakKeyDictionary[Engine, BoundFlow] = WeakKeyDictionary()

    @classmethod
    def load(cls, path: str | os.PathLike[str]) -> Self:
        """Load a JSON or YAML file. Raise OSError if unreadable, and FlowError if unparsable."""
        try:
            document = read_document(path)
        except ValueError as error:
            raise FlowError(str(error)) from None
        flow = cls(document.value)
        flow._document = document
        return flow

    @classmethod
    def of_run(cls, runtime: Runtime, run_id: str) -> Self:
        """Return the flow that a saved run was started with."""
        manifest = get_manifest(get_engine(runtime).store, run_id)
        return cls(manifest.flow_source)._select_dialect(manifest.is_legacy)

    @property
    def name(self) -> str | None:
        return self._definition.name

    def check(self, runtime: Runtime | None = None) -> None:
        """Raise a FlowError that lists every problem. Without `runtime`, tools are not checked.

        References are checked against each tool's `returns`, `fields` or return annotation. The
        annotation is ignored for a function that another decorator wraps, and for a tool with a
        fallback tool. The first 50 problems are listed.
        """
        definition = self._definition
        diagnostics = [*definition.diagnostics, *check_parameter_schema(definition)]
        diagnostics += find_cycles(definition.steps)
        if runtime:
            diagnostics += check_calls(definition, get_engine(runtime))
            diagnostics += check_references(definition, get_engine(runtime).tools)
            diagnostics += check_existence_filters(definition, get_engine(runtime).tools)
        if diagnostics:
            raise self._create_error(diagnostics)

    def run(
        self,
        runtime: Runtime,
        user_input: Any = None,
        *,
        scope: Scope = None,
        run_id: str | None = None,
        concurrency: int = DEFAULT_CONCURRENCY,
        on_step: StepCallback | None = None,
    ) -> FlowRun:
        """Run the flow. A step's failure is returned in the `FlowRun`, not raised.

        Each call's `parent_id` is the run's id, and its `step` is the step's name. `concurrency=1`
        keeps every call in the caller's thread. A read whose fallback writes is ordered as a write.
        A failed step's dependents are skipped, and independent reads finish.

        Args:
            scope: Passed to every call.
            run_id: Defaults to a random id. A durable store rejects a duplicate.
            concurrency: The maximum number of calls in flight.
            on_step: Called when each call starts, and when each step finishes.

        Raises:
            FlowError: The flow or `user_input` is invalid. No tool has been called.
        """
        runner = FlowRunner(get_engine(runtime), self._bind_tools(runtime), concurrency, on_step)
        runner.create_run(user_input, scope, _validate_run_id(run_id))
        return runner.run()

    async def arun(
        self,
        runtime: Runtime,
        user_input: Any = None,
        *,
        scope: Scope = None,
        run_id: str | None = None,
        concurrency: int = DEFAULT_CONCURRENCY,
        on_step: StepCallback | None = None,
    ) -> FlowRun:
        """The asyncio version of `run`."""
        runner = FlowRunner(get_engine(runtime), self._bind_tools(runtime), concurrency, on_step)
        if get_engine(runtime).store.durable:
            await run_in_thread(runner.create_run, user_input, scope, _validate_run_id(run_id))
        else:
            runner.create_run(user_input, scope, _validate_run_id(run_id))
        return await runner.arun()

    def resume(
        self,
        runtime: Runtime,
        run: FlowRun | str,
        *,
        done: Mapping[str, Any] | None = None,
        again: Collection[str] = (),
        concurrency: int = DEFAULT_CONCURRENCY,
        on_step: StepCallback | None = None,
    ) -> FlowRun:
        """Resume a run that failed, was held or was killed, without repeating a write.

        A read that needed approval or made a nested write keeps its output. If its arguments have
        changed, it needs approval again, or is in doubt after a nested write.

        A write needs `done` or `again` if its record was purged or its key has expired, unless its
        output was saved. So does every write that is not known to have succeeded, if the store has
        lost data or `run` comes from another store. `Runtime.resolve_execution` also resolves a
        step in doubt. For a flow that is nested as a step, only `done` resolves a read in doubt.

        Args:
            run: The `FlowRun`, or its id if the runtime's store is durable.
            done: The outputs of steps to treat as succeeded, by step name.
            again: The names of steps that may run again, although in doubt or denied.

        Raises:
            FlowError: The run is unknown or expired, or was started with a different flow.
        """
        return self._restore_runner(runtime, run, done, again, concurrency, on_step).run()

    async def aresume(
        self,
        runtime: Runtime,
        run: FlowRun | str,
        *,
        done: Mapping[str, Any] | None = None,
        again: Collection[str] = (),
        concurrency: int = DEFAULT_CONCURRENCY,
        on_step: StepCallback | None = None,
    ) -> FlowRun:
        """The asyncio version of `resume`."""
        runner = await run_in_thread(
            self._restore_runner, runtime, run, done, again, concurrency, on_step
        )
        return await runner.arun()

    def as_tool(self, runtime: Runtime, **options: Unpack[ToolOptions]) -> Tool:
        """Return a tool, for `runtime.add`, that runs this flow with the tools of `runtime`.

        Its arguments are the flow's input, and its effect is the strongest among the steps.

        Its schema is the flow's `parameters`, or is inferred from `$.user_input`. With a durable
        store, the call's id is the run's id, and a replay does not repeat a rejected write. As a
        step of another flow, a flow of reads resumes with the new input, and repeats the reads that
        needed no approval.
        """
        return create_flow_tool(get_engine(runtime), self._bind_tools(runtime), options)

    def _restore_runner(
        self,
        runtime: Runtime,
        run: FlowRun | str,
        done: Mapping[str, Any] | None,
        again: Collection[str],
        concurrency: int,
        on_step: StepCallback | None,
    ) -> FlowRunner:
        engine = get_engine(runtime)
        manifest = get_manifest(engine.store, run)
        bound_flow = self._select_dialect(manifest.is_legacy)._bind_tools(runtime)
        runner = FlowRunner(engine, bound_flow, concurrency, on_step)
        runner.restore_run(manifest, run if isinstance(run, FlowRun) else None, done, again)
        return runner

    def _select_dialect(self, is_legacy: bool) -> Self:
        """Return this flow as a run reads it: see `FlowDefinition.is_legacy`."""
        if is_legacy == self._definition.is_legacy:
            return self
        flow = copy.copy(self)
        flow._definition = FlowDefinition(self._definition.source, is_legacy=is_legacy)
        flow._bound_flows = WeakKeyDictionary()
        return flow

    def _bind_tools(self, runtime: Runtime) -> BoundFlow:
        engine = get_engine(runtime)
        bound_flow = self._bound_flows.get(engine)
        # Tools are never removed, and a new one may be a fallback that changes a step's effect.
        if bound_flow is None or bound_flow.tool_count != len(engine.tools):
            self.check(runtime)
            bound_flow = BoundFlow(self._definition, engine.tools)
            self._bound_flows[engine] = bound_flow
        return bound_flow

    def _create_error(self, diagnostics: list[Diagnostic]) -> FlowError:
        diagnostics = sorted(dict.fromkeys(diagnostics), key=_get_step_position)
        document = self._document
        # Paths start with "steps", a key that is absent from a file that is a bare list.
        offset = 0 if isinstance(self._definition.source, Mapping) else 1
        problems = [
            FlowProblem(format_path(path), message, document and document.get_line(path[offset:]))
            for path, message in diagnostics[:MAX_PROBLEMS]
        ]
        summary = f"{len(diagnostics)} problem{'s' * (len(diagnostics) > 1)}"
        if len(diagnostics) > MAX_PROBLEMS:
            summary = f"more than {MAX_PROBLEMS} problems"
        return FlowError(f"{document.name if document else 'the flow'} has {summary}:", problems)

    def __repr__(self) -> str:
        step_count = len(self._definition.top_level_steps)
        return f"<Flow {f'{self.name!r}, ' if self.name else ''}{step_count} steps>"


def get_steps(flow: Flow) -> Sequence[Step]:
    """Return the parsed steps, which are not part of the public API."""
    return flow._definition.steps


def saved_runs(runtime: Runtime) -> list[SavedRun]:
    """Return the runs in the runtime's store, oldest first."""
    return list_runs(get_engine(runtime).store)


def _get_step_position(diagnostic: Diagnostic) -> list[int]:
    """Return a sort key for definition order. Diagnostics of one step have equal keys."""
    position: list[int] = []
    for segment in batched(diagnostic.path, 2, strict=False):
        match segment:
            case ("steps" | "then" | "else" as key, int(index)):
                position += [key == "else", index]
            case _:
                break
    return position


def _validate_run_id(run_id: str | None) -> str | None:
    if run_id is None or (isinstance(run_id, str) and run_id.isprintable() and run_id):
        return run_id
    raise ValueError("run_id must be a non-empty string of printable characters")
