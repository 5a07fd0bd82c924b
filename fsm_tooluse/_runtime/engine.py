"""The typed interface through which the other packages create and run calls."""

import os
from collections.abc import Iterator, Mapping
from concurrent.futures import Future
from contextlib import contextmanager, suppress
from pathlib import Path
from typing import Any, Protocol
lazy import asyncio

from fsm_tooluse._core.classification import Classifier
from fsm_tooluse._core.context import ToolContext
from fsm_tooluse._core.current_call import running_call
from fsm_tooluse._core.errors import ToolError, create_rejection_error
from fsm_tooluse._core.states import ToolState
from fsm_tooluse._executions.idempotency import compute_record_id
from fsm_tooluse._executions.log import ExecutionLog
from fsm_tooluse._forks import PROCESS_RANDOM
from fsm_tooluse._journal.writer import Journal
from fsm_tooluse._policy.breaker import Breaker
from fsm_tooluse._policy.clock import Clock
from fsm_tooluse._policy.retry import Retry, require_at_least
from fsm_tooluse._policy.store import Store
from fsm_tooluse._redaction import DEFAULT_MASKER
from fsm_tooluse._runtime.driver_services import Approver, DriverServices
from fsm_tooluse._runtime.encrypted_store import open_encrypted_store
from fsm_tooluse._runtime.fallbacks import FallbackChain, ends_fallback_chain
from fsm_tooluse._runtime.late_writes import find_enclosing_attempts
from fsm_tooluse._runtime.lifecycle import Lifecycle
from fsm_tooluse._runtime.nesting import propagate_secrets_to_parent, running_deadline
from fsm_tooluse._runtime.reconciliation import Reconciler
from fsm_tooluse._runtime.resolved_tool import ResolvedTool, resolve_tool
from fsm_tooluse._runtime.thread_context import get_parent_call
from fsm_tooluse._runtime.thread_driver import CallHooks, ThreadDriver
from fsm_tooluse._serialization.snapshot import to_safe_text
from fsm_tooluse._stores.memory import MemoryStore
from fsm_tooluse._tools.parameters import UNVALIDATED_PARAMETERS
from fsm_tooluse._tools.tool import Tool
from fsm_tooluse._tools.validation_errors import format_suggestion
lazy from fsm_tooluse._runtime.asyncio_driver import AsyncioDriver, run_for_lease, run_in_thread
lazy from fsm_tooluse._runtime.write_order import apply_write_updates, plan_write_updates

# How long the record of a call that is advanced step by step stays reserved for its next step.
_STEP_RESERVATION_SECONDS = 300.0

# Gives a call of an unknown tool a lifecycle in which to be rejected.
_UNKNOWN_TOOL = resolve_tool(
    Tool(lambda _: None, UNVALIDATED_PARAMETERS, name="unknown", effect="read"), None, None
)
_get_random_bits = PROCESS_RANDOM.getrandbits


class Driver(Protocol):
    def drive(self, lifecycle: Lifecycle, /) -> None: ...


class Engine:
    """The implementation of a `Runtime`.

    Attributes:
        tools: The tools that callers and models can name.
        resolved_tools: Those and the unlisted tools, each with its effective policy.
        method_tools: The tools of decorated methods, whether or not they have an instance yet.
    """

    def __init__(
        self,
        services: DriverServices,
        retry: Retry | None,
        breaker: Breaker | None,
        classifiers: tuple[Classifier, ...],
    ) -> None:
        self.tools: dict[str, Tool] = {}
        self.resolved_tools: dict[str, ResolvedTool] = {}
        self._default_policies = retry, breaker, classifiers
        self.method_tools: dict[str, Tool] = {}
        self._set_services(services)

    def _set_services(self, services: DriverServices) -> None:
        self.clock = services.clock
        self.recorder = services.recorder
        self.admission = services.admission
        self.executions = services.executions
        self.approvals = services.approvals
        self.approvals.exit_handler = self._cancel_held_calls
        self.reconciler = Reconciler(self.create_call, self.tools)
        services.reconciler = self.reconciler
        self._services = services
        self._thread_driver = ThreadDriver(services)
        self._fallback_chain = FallbackChain(services.clock, self.create_call)
        self._cached_asyncio_driver: AsyncioDriver | None = None

    @property
    def store(self) -> Store:
        return self._services.store

    @property
    def approver(self) -> Approver | None:
        return self._services.approver

    @approver.setter
    def approver(self, approver: Approver | None) -> None:
        self._services.approver = approver

    @property
    def _asyncio_driver(self) -> AsyncioDriver:
        # Created on first use, because it imports asyncio. `cached_property` would materialize
        # `__dict__`, which slows every attribute access.
        if self._cached_asyncio_driver is None:
            self._cached_asyncio_driver = AsyncioDriver(self._services)
        return self._cached_asyncio_driver

    def reconfigure(self, *, journal: Path | None, store: str | None) -> None:
        """Replace the journal or the store. For a CLI command that has just loaded the runtime."""
        if journal:
            self.recorder.journal = Journal(journal)
        if store:
            self._services.store = open_encrypted_store(store, self.clock, self.recorder.cipher)
            self.admission.set_store(self.store)
            self.executions.log = ExecutionLog(self.store)

    @contextmanager
    def isolate(self, clock: Clock) -> Iterator[None]:
        """Use an empty memory store meanwhile. The configured store is never read or written."""
        saved = self._services
        self._replace_services(
            DriverServices(MemoryStore(clock), clock, saved.recorder, saved.approver)
        )
        try:
            yield
        finally:
            self._replace_services(saved)

    def _replace_services(self, services: DriverServices) -> None:
        self._set_services(services)
        for name, resolved in list(self.resolved_tools.items()):
            self.add(resolved.tool, listed=name in self.tools)

    def create_thread_driver(
        self, cancellation: Future[None] | None = None, hooks: CallHooks | None = None
    ) -> ThreadDriver:
        return ThreadDriver(self._services, cancellation, hooks)

    def add(self, tool: Tool, *, listed: bool = True) -> None:
        """Register a tool. An unlisted one can be replayed, but is never offered to a model."""
        if not isinstance(tool, Tool):
            raise TypeError(f"add() takes tools, not {tool!r}; make one with function_tool(...)")
        existing = self.resolved_tools.get(tool.name)
        is_taken = existing and existing.tool is not tool and (listed or tool.name in self.tools)
        if is_taken or self.method_tools.get(tool.name, tool) is not tool:
            raise ValueError(f"a tool named {tool.name!r} is already registered")
        if listed:
            self.tools[tool.name] = tool
        self.resolved_tools[tool.name] = resolve_tool(tool, *self._default_policies)
        if not callable(tool.upstream):
            self.admission.get_controller(tool.upstream or tool.name, tool, permanent=True)

    def resolve_all_tools(self) -> dict[str, ResolvedTool]:
        """Return `resolved_tools`, and also the methods that have no instance yet."""
        methods = self.method_tools.items()
        unbound = {name: resolve_tool(tool, *self._default_policies) for name, tool in methods}
        return unbound | self.resolved_tools

    def create_call(
        self,
        tool: str | Tool,
        arguments: Any,
        deadline: float | None = None,
        idempotency_key: str | None = None,
        scope: Mapping[str, Any] | None = None,
        virtual_clock: Clock | None = None,
        *,
        shares_arguments: bool = False,
    ) -> Lifecycle:
        """Create a call in IDLE and return its lifecycle. A `Tool` need not be registered.

        Args:
            idempotency_key: Deduplicates the call. To only send a key upstream, assign
                `call.idempotency_key` afterwards instead.
            virtual_clock: For a simulated call, which is never nested in the running one.
            shares_arguments: Whether the tool receives the caller's own containers.
        """
        if isinstance(tool, str):
            resolved = self.resolved_tools[tool] if tool in self.tools else _UNKNOWN_TOOL
        elif isinstance(tool, Tool):
            resolved = self.resolved_tools.get(tool.name, _UNKNOWN_TOOL)
            if resolved.tool is not tool:
                resolved = resolve_tool(tool, *self._default_policies)
        else:
            raise TypeError(f"a tool is called by its name, not by a {type(tool).__name__}")
        definition = resolved.tool
        effect = definition.get_effect(arguments) if definition.get_effect else definition.effect
        is_read = effect == "read"
        # The id of a call that is not a read guards a side effect, so it is worth a system call:
        # not even a cloned machine can repeat it.
        entropy = _get_random_bits(96).to_bytes(12) if is_read else os.urandom(12)
        call = ToolContext(
            entropy.hex(),
            definition.name,
            arguments,
            arguments,
            {} if scope is None else _copy_scope(scope),
            effect,
            definition.masker,
            shares_arguments,
        )
        if deadline is not None:
            require_at_least("deadline", deadline, 0)
            call.deadline = deadline
        if idempotency_key is not None or not is_read:
            _set_idempotency_key(call, idempotency_key)
        if resolved is _UNKNOWN_TOOL:
            call.tool_name = to_safe_text(str(tool), DEFAULT_MASKER, 200)
            call.effect = None
            call.error = self.create_unknown_tool_error(call.tool_name)
        if virtual_clock:
            return Lifecycle(call, resolved, virtual_clock)
        if is_read and running_call.get() is None:
            lifecycle = Lifecycle(call, resolved, self.clock)
        else:
            lifecycle = self._create_linked_lifecycle(call, resolved, inherits_scope=scope is None)
        if not is_read or definition.fallback or definition.redrive:
            if idempotency_key and not is_read:
                call.execution_id = compute_record_id(call)
            self.executions.attach_default_lease(lifecycle, is_new=True)
        return lifecycle

    def _create_linked_lifecycle(
        self, call: ToolContext, resolved: ResolvedTool, *, inherits_scope: bool
    ) -> Lifecycle:
        """Link `call` to the call that started this task or thread, if there is one."""
        attempts = find_enclosing_attempts()
        parent = running_call.get() and get_parent_call()
        if parent is None:
            lifecycle = Lifecycle(call, resolved, self.clock)
        else:
            call.parent_id = parent.id
            if inherits_scope:
                call.scope = dict(parent.scope)
            if (parent_masker := parent.masker).values:
                call.register_secrets(parent_masker.credentials, parent_masker.values)
            parent_lifecycle = parent.lifecycle
            if parent_lifecycle is None:
                # A task that outlives its call belongs to the calls around that one.
                calls = [attempt.call for attempt in attempts]
                parent_lifecycle = next((each.lifecycle for each in calls if each.lifecycle), None)
                unsettled_ids = (each.id for each in calls if each.state is not ToolState.SUCCESS)
                call.parent_id = next(unsettled_ids, parent.id)
            lifecycle = Lifecycle(
                call, resolved, self.clock, parent_lifecycle, running_deadline.get()
            )
        lifecycle.enclosing_attempts = attempts
        return lifecycle

    def get_recorded_tool(self, name: str) -> str | Tool:
        """Return the `tool` argument that replays a call, which may be of an unlisted tool."""
        is_unlisted = name in self.resolved_tools and name not in self.tools
        return self.resolved_tools[name].tool if is_unlisted else name

    def restore_lifecycle(self, call: ToolContext) -> Lifecycle:
        """Return the lifecycle of a call that was created here, or a new one for a saved call."""
        lifecycle: Lifecycle | None = call.lifecycle
        if lifecycle is None:
            resolved = self.resolved_tools.get(call.tool_name)
            is_rejected = call.error is not None and call.state is ToolState.IDLE
            if resolved is None and not call.done and not is_rejected:
                raise self.create_unknown_tool_error(call.tool_name)
            lifecycle = Lifecycle(call, resolved or _UNKNOWN_TOOL, self.clock)
            if not call.done:
                self.executions.attach_default_lease(lifecycle, is_new=False)
            lifecycle.restore_state(call)
        return lifecycle

    def resume(
        self, call_id: str, approve: object, decided_by: str | None, reason: str | None = None
    ) -> ToolContext:
        lifecycle = self.claim_held_call(call_id, approve, decided_by, reason)
        final_call = self.run(lifecycle)
        propagate_secrets_to_parent(final_call.masker, final_call.result)
        return final_call

    async def aresume(
        self, call_id: str, approve: object, decided_by: str | None, reason: str | None = None
    ) -> ToolContext:
        lifecycle = await self.aclaim_held_call(call_id, approve, decided_by, reason)
        final_call = await self.arun(lifecycle)
        propagate_secrets_to_parent(final_call.masker, final_call.result)
        return final_call

    def claim_held_call(
        self, call_id: str, approve: object, decided_by: str | None, reason: str | None = None
    ) -> Lifecycle:
        """Acquire a held call and apply the decision. The caller must then run it."""
        lifecycle = self.restore_lifecycle(self.approvals.get_held_call(call_id))
        if approve is True and lifecycle.tool.instances:
            lifecycle.tool.instances.require_instance(lifecycle.call)
        if lifecycle.call.awaiting_approval:
            lifecycle.handle_decision(approve, decided_by, reason)
        self.approvals.claim_call(lifecycle, decided_by, reason)
        return lifecycle

    async def aclaim_held_call(
        self, call_id: str, approve: object, decided_by: str | None, reason: str | None = None
    ) -> Lifecycle:
        claimed: list[Lifecycle] = []
        try:
            await run_in_thread(
                lambda: claimed.append(self.claim_held_call(call_id, approve, decided_by, reason))
            )
        except asyncio.CancelledError:
            # The claim was made after all, so the call goes back to being held.
            if claimed and (lease := claimed[0].execution_lease):
                await run_in_thread(lease.release, is_required=True)
            raise
        return claimed[0]

    def run(self, lifecycle: Lifecycle, driver: Driver | None = None) -> ToolContext:
        """Run a call and its fallbacks with `driver`. Return the call that answered."""
        driver = driver or self._thread_driver
        current = lifecycle
        try:
            driver.drive(lifecycle)
            if lifecycle.tool.fallback:
                for current in self._fallback_chain.iter_fallbacks(lifecycle, set()):
                    try:
                        driver.drive(current)
                    finally:
                        _complete_key_lease(current)
                    if ends_fallback_chain(current.call):
                        return current.call
                current = lifecycle
            return lifecycle.call
        finally:
            if lifecycle.execution_lease:
                _complete_leases(lifecycle, current.call)
            if lifecycle.tool.get_write_target and lifecycle.call.effect != "read":
                apply_write_updates(self.executions, plan_write_updates(self.executions, lifecycle))

    async def arun(self, lifecycle: Lifecycle) -> ToolContext:
        current = lifecycle
        try:
            await self._asyncio_driver.drive(lifecycle)
            if lifecycle.tool.fallback:
                for current in self._fallback_chain.iter_fallbacks(lifecycle, set()):
                    try:
                        await self._asyncio_driver.drive(current)
                    finally:
                        await run_for_lease(current, _complete_key_lease, current, is_required=True)
                    if ends_fallback_chain(current.call):
                        return current.call
                current = lifecycle
            return lifecycle.call
        finally:
            if lifecycle.execution_lease:
                await run_for_lease(
                    lifecycle, _complete_leases, lifecycle, current.call, is_required=True
                )
            has_target = lifecycle.tool.get_write_target and lifecycle.call.effect != "read"
            if has_target and (updates := plan_write_updates(self.executions, lifecycle)):
                await run_in_thread(apply_write_updates, self.executions, updates, is_required=True)

    async def arun_isolated(self, lifecycle: Lifecycle) -> ToolContext:
        """`arun`, but a `CancelledError` that the tool itself raised ends only this call."""
        try:
            return await self.arun(lifecycle)
        except asyncio.CancelledError:
            task = asyncio.current_task()
            if task is None or task.cancelling() or not lifecycle.call.done:
                raise
            return lifecycle.call

    def advance(self, lifecycle: Lifecycle) -> None:
        try:
            self._thread_driver.drive(lifecycle, single_step=True)
        finally:
            _end_step(lifecycle)

    async def aadvance(self, lifecycle: Lifecycle) -> None:
        try:
            await self._asyncio_driver.drive(lifecycle, single_step=True)
        finally:
            await run_for_lease(lifecycle, _end_step, lifecycle, is_required=True)

    def create_unknown_tool_error(self, name: str) -> ToolError:
        hint = format_suggestion(name, self.tools)
        if name in self.method_tools:
            hint = " (it is a method: pass its instance to runtime.bind_instance)"
        elif not hint and 0 < len(self.tools) <= 20:
            hint = f" (the tools are {', '.join(self.tools)})"
        return create_rejection_error("unknown_tool", f"there is no tool named {name!r}{hint}")

    def _cancel_held_calls(self) -> None:
        """Record the held calls that end with the process as cancelled, for a later replay."""
        for call in [] if self.store.durable else self.approvals.list_held_calls():
            with suppress(ToolError):
                lifecycle = self.restore_lifecycle(call)
                lifecycle.handle_cancellation(SystemExit())
                self.approvals.claim_call(lifecycle)
                self.run(lifecycle)


def _copy_scope(scope: object) -> dict[str, Any]:
    if not isinstance(scope, Mapping):
        raise TypeError('scope must be a mapping, such as {"tenant": "acme"}')
    return dict(scope)


def _set_idempotency_key(call: ToolContext, key: object) -> None:
    if key is not None and not (isinstance(key, str) and key.isprintable()):
        raise ValueError("idempotency_key must be a string of printable characters")
    call.idempotency_key = (key or call.id) if call.effect == "idempotent" else key


def _complete_leases(lifecycle: Lifecycle, final_call: ToolContext) -> None:
    assert lifecycle.execution_lease
    lifecycle.execution_lease.complete(final_call)
    if lifecycle.key_lease:  # It is a fallback that was held.
        _complete_key_lease(lifecycle)


def _complete_key_lease(fallback: Lifecycle) -> None:
    if fallback.key_lease:
        fallback.key_lease.complete(fallback.call)


def _end_step(lifecycle: Lifecycle) -> None:
    """Between steps, a saved copy of the call may take over its record."""
    if lease := lifecycle.execution_lease:
        if lifecycle.call.done:
            lease.complete(lifecycle.call)
        else:
            lease.suspend(lifecycle.call, _STEP_RESERVATION_SECONDS)
