"""Runs one pass over a flow: validates the input, loads or saves the manifest, runs a driver."""

import os
from collections.abc import Collection, Mapping
from dataclasses import dataclass, field
from typing import Any

from msgspec.structs import replace

from fsm_tooluse._core.current_call import running_call
from fsm_tooluse._policy.retry import require_at_least
from fsm_tooluse._policy.store import require_store
from fsm_tooluse._redaction import DEFAULT_MASKER
from fsm_tooluse._runtime.engine import Engine
from fsm_tooluse._tools.result_paths import MISSING
from fsm_tooluse._tools.tool import to_tuple
from fsm_tooluse._tools.validation_errors import InvalidValueError, format_suggestion
from fsm_tooluse.flows._bound_flow import BoundFlow
from fsm_tooluse.flows._calls import StepExecutor
from fsm_tooluse.flows._checkpoints import Checkpointer
from fsm_tooluse.flows._drivers import run_with_asyncio, run_with_threads
from fsm_tooluse.flows._errors import FlowError
from fsm_tooluse.flows._finished_runs import erase_secrets, load_finished_run
from fsm_tooluse.flows._results import FlowRun
from fsm_tooluse.flows._run_store import (
    RESUMABLE_DAYS,
    RunManifest,
    RunProvenance,
    generate_run_id,
    save_manifest,
    save_status,
    try_serialize,
    update_provenance,
)
from fsm_tooluse.flows._scheduler import Scheduler, StepCallback
from fsm_tooluse.flows._values import copy_containers, to_container
lazy from fsm_tooluse._runtime.asyncio_driver import run_in_thread

DEFAULT_CONCURRENCY = 64


@dataclass
class FlowRunner:
    """Call `create_run` or `restore_run`, which may block on the store, then `run` or `arun`."""

    engine: Engine
    flow: BoundFlow
    concurrency: int = DEFAULT_CONCURRENCY
    on_step: StepCallback | None = None
    reuse_reads: bool = True
    repeat_rejected: bool = True
    _manifest: RunManifest = field(init=False)
    _checkpointer: Checkpointer | None = field(init=False, default=None)
    _store_id: str | None = field(init=False, default=None)
    _finished_run: FlowRun | None = field(init=False, default=None)

    def __post_init__(self) -> None:
        require_at_least("concurrency", self.concurrency, 1)

    def create_run(
        self,
        user_input: Any,
        scope: Mapping[str, Any] | None = None,
        run_id: str | None = None,
        idempotency_key: str | None = None,
    ) -> None:
        if scope is None and (parent_call := running_call.get()):
            scope = parent_call.scope
        seed = os.urandom(12).hex()
        self._manifest = RunManifest(
            id=run_id or generate_run_id(),
            started_at=self.engine.clock.now(),
            flow_source=self.flow.definition.source,
            user_input=self._validate_input({} if user_input is None else user_input),
            scope=None if scope is None else dict(scope),
            call_id_seed=seed,
            idempotency_key_seed=idempotency_key or seed,
            is_legacy=self.flow.definition.is_legacy,
        )
        if self.engine.store.durable:
            if not save_manifest(self.engine.store, self._manifest, self.flow.definition.name):
                raise FlowError(f"run {run_id!r} already exists; resume it instead")
            with require_store():
                self._store_id = self._get_store_id()
            self._checkpointer = Checkpointer(
                self.engine, self._manifest, reuse_reads=self.reuse_reads
            )

    def restore_run(
        self,
        manifest: RunManifest,
        run: FlowRun | None = None,
        done: Mapping[str, Any] | None = None,
        again: Collection[str] = (),
    ) -> None:
        """Continue the run of `manifest`. `run` has its results, if the caller passed them."""
        definition = self.flow.definition
        if not _is_same_source(manifest.flow_source, definition.source):
            message = f"run {manifest.id} was started with a different flow"
            raise FlowError(f"{message}; load that flow with Flow.of_run")
        if self.engine.clock.now() - manifest.started_at > RESUMABLE_DAYS * 86400:
            raise FlowError(f"run {manifest.id} started more than {RESUMABLE_DAYS} days ago")
        again = to_tuple(again)
        self._validate_overrides(list(done or ()), again)
        self._manifest = manifest
        with require_store():
            has_all_outputs = run is not None and run.ok and not manifest.is_erased
            if self.reuse_reads and not has_all_outputs:
                self._finished_run = load_finished_run(self.engine.store, manifest)
                if self._finished_run:
                    return
            self._store_id = self._get_store_id()
            if run:
                self._store_id = self._store_id or run._store_id
            provenance = update_provenance(self.engine.store, manifest, self._get_provenance(run))
            self._checkpointer = Checkpointer(
                self.engine,
                manifest,
                provenance,
                done,
                again,
                reuse_reads=self.reuse_reads,
                repeat_rejected=self.repeat_rejected,
            )
            if run:
                steps = definition.steps
                write_steps = {step.name for step in steps if self.flow.is_write[step.index]}
                # Store the records first, so that a process that finds the manifest finds them.
                self._checkpointer.import_run(run, write_steps)
        save_manifest(self.engine.store, manifest, definition.name)

    def replace_input(self, user_input: Any, scope: dict[str, Any]) -> None:
        user_input = self._validate_input(user_input)
        self._manifest = replace(
            self._manifest, user_input=user_input, scope=scope, is_erased=False
        )

    def run(self) -> FlowRun:
        if self._finished_run:
            return self._finished_run
        scheduler = Scheduler(self.flow, self._manifest.user_input, self.on_step)
        executor = StepExecutor(self.engine, self._manifest, self._checkpointer)
        run_with_threads(scheduler, executor, self.concurrency)
        return self._finish_run(scheduler)

    async def arun(self) -> FlowRun:
        if self._finished_run:
            return self._finished_run
        scheduler = Scheduler(self.flow, self._manifest.user_input, self.on_step)
        executor = StepExecutor(self.engine, self._manifest, self._checkpointer)
        await run_with_asyncio(scheduler, executor, self.concurrency)
        if self._checkpointer:
            return await run_in_thread(self._finish_run, scheduler)
        return self._finish_run(scheduler)

    def _finish_run(self, scheduler: Scheduler) -> FlowRun:
        run = scheduler.build_result(self._manifest.id)
        run._manifest = self._manifest
        run._store_id = self._store_id
        if self._checkpointer:
            save_status(self.engine.store, run.id, run.status)
        if run.ok and self.engine.store.durable:
            erase_secrets(self.engine, run, may_repeat_reads=not self.reuse_reads)
        return run

    def _get_store_id(self) -> str | None:
        return self.engine.store.get_identity().id if self.engine.store.durable else None

    def _get_provenance(self, run: FlowRun | None) -> RunProvenance:
        if run is None:
            return RunProvenance()
        if run._store_id:
            is_same_store = self.engine.store.durable and run._store_id == self._store_id
            return RunProvenance(is_incomplete=not is_same_store)
        is_moved = self.engine.store.durable and self.engine.executions.state_directory.store_id
        return RunProvenance(is_mirrored=bool(is_moved))

    def _validate_input(self, user_input: Any) -> Any:
        try:
            if self.flow.parameters is None:
                return copy_containers(user_input)
            if type(arguments := to_container(user_input)) is not dict:
                raise FlowError("the flow declares parameters, so its input must be an object")
            return self.flow.parameters.validate(copy_containers(arguments))
        except RecursionError:
            raise FlowError("the flow's input is nested too deeply, or is circular") from None
        except InvalidValueError as error:
            problems = error.describe("the input", None)
        # Raised outside the handler, so that `__context__` does not expose unmasked values.
        raise FlowError(f"invalid input for the flow - {DEFAULT_MASKER.mask_text(problems)}")

    def _validate_overrides(self, done: Collection[str], again: Collection[str]) -> None:
        steps = {step.name: step for step in self.flow.definition.steps if step.kind == "call"}
        for name in [*done, *again]:
            step_name, separator, index = str(name).partition("#")
            if step_name not in steps:
                hint = format_suggestion(step_name, steps)
                raise FlowError(f"no step that calls a tool is named {step_name!r}{hint}")
            if steps[step_name].for_each is MISSING and separator:
                raise FlowError(f"{step_name} has no for_each, so there is no item {name}")
            if steps[step_name].for_each is not MISSING and not index.isdecimal():
                raise FlowError(f"{step_name} has for_each; specify an item, as in {step_name}#0")
            if name in done and name in again:
                raise FlowError(f"{name} cannot be in both `done` and `again`")


def _is_same_source(stored: Any, current: Any) -> bool:
    if stored is current or stored == current:
        return True
    # NaN is not equal to itself, but its serialized form is.
    serialized = try_serialize(stored)
    return serialized is not None and serialized == try_serialize(current)
