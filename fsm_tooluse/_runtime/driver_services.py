"""The collaborators of a live driver, and the steps that the sync and asyncio drivers share."""

from collections.abc import Callable

from fsm_tooluse._core.context import ToolContext
from fsm_tooluse._core.errors import ToolError, create_rejection_error
from fsm_tooluse._executions.lease import ExecutionLease
from fsm_tooluse._journal.recorder import Recorder
from fsm_tooluse._policy.clock import Clock
from fsm_tooluse._policy.store import Store
from fsm_tooluse._runtime.admission_registry import AdmissionRegistry
from fsm_tooluse._runtime.approvals import Approvals
from fsm_tooluse._runtime.attempt_threads import AttemptThreads
from fsm_tooluse._runtime.commands import INVOKE, STOP
from fsm_tooluse._runtime.execution_coordinator import ExecutionCoordinator
from fsm_tooluse._runtime.late_writes import EnclosingAttempt, LateWriteGuard, claim_nested_write
from fsm_tooluse._runtime.lifecycle import Lifecycle
from fsm_tooluse._runtime.nesting import is_repeatable
from fsm_tooluse._runtime.reconciliation import Reconciler
from fsm_tooluse._runtime.transition_recording import TransitionRecorder

type Approver = Callable[[ToolContext], object]


class DriverServices:
    reconciler: Reconciler  # Set by the engine, which creates its calls.

    def __init__(
        self, store: Store, clock: Clock, recorder: Recorder, approver: Approver | None
    ) -> None:
        self.store = store
        self.clock = clock
        self.recorder = recorder
        self.approver = approver
        self.admission = AdmissionRegistry(store, clock, recorder)
        self.attempt_threads = AttemptThreads()
        self.executions = ExecutionCoordinator(
            store,
            clock,
            self.admission.failover.is_available,
            self.admission.failover.begin_failover,
            recorder.cipher,
        )
        self.approvals = Approvals(self.executions)
        self.record_transitions = TransitionRecorder(recorder, self.executions).record_transitions

    def hold_call(self, lifecycle: Lifecycle) -> None:
        try:
            notify_ancestors_of_write(lifecycle, self.executions)
            self.approvals.hold_call(lifecycle)
        except ToolError as error:
            lifecycle.reject(error)
        else:
            lifecycle.handle_hold()

    def prepare_attempt(self, lifecycle: Lifecycle) -> bool:
        """Put the intent to attempt on disk. Abort a call that is not a read if that fails."""
        call = lifecycle.call
        lease = lifecycle.execution_lease
        try:
            if lease and not lease.prepare_attempt(call):
                message = "the execution record could not be updated, so the call was not made"
                raise create_rejection_error("claim_lost", message)
            is_journaled = self.record_transitions(lifecycle)
            if call.effect != "read" and not (is_journaled and self._sync_journal(lifecycle)):
                raise _create_journal_error()
            if lifecycle.enclosing_attempts:
                notify_ancestors_of_write(lifecycle, self.executions)
        except ToolError as error:
            lifecycle.abort_attempt(error)
            return False
        return True

    def may_block_before_attempt(self, lifecycle: Lifecycle) -> bool:
        """Whether `prepare_attempt` may wait for a disk or a server."""
        lease = lifecycle.execution_lease
        return (
            bool(lease and lease.is_blocking and lease.needs_update_before_attempt(lifecycle.call))
            or self._needs_journal_sync(lifecycle)
            or bool(
                lifecycle.enclosing_attempts
                and (_get_ancestor_leases(lifecycle) or _get_contested_attempts(lifecycle))
            )
        )

    def prepare_sleep(self, lifecycle: Lifecycle) -> None:
        self.record_transitions(lifecycle)
        if lifecycle.execution_lease:
            lifecycle.execution_lease.mark_waiting(lifecycle.call)

    def flush_transitions(self, lifecycle: Lifecycle) -> None:
        """Record the last transitions before a driver returns."""
        call = lifecycle.call
        if call.error is not None or not lifecycle.is_unobserved:
            is_journaled = self.record_transitions(lifecycle)
            if not is_journaled and lifecycle.command is INVOKE and call.effect != "read":
                lifecycle.abort_attempt(_create_journal_error())
        if lifecycle.command is STOP:
            lease = lifecycle.execution_lease
            if lifecycle.enclosing_attempts or (lease and (call.error or lease.previous_record)):
                _install_late_write_guard(lifecycle)
            # Break the reference cycle, so that the call is freed without the garbage collector.
            call.lifecycle = None

    def _needs_journal_sync(self, lifecycle: Lifecycle) -> bool:
        if self.recorder.journal is None or lifecycle.call.effect == "read":
            return False
        lease = lifecycle.execution_lease
        return not (self.store.durable and lease and lease.is_held)

    def _sync_journal(self, lifecycle: Lifecycle) -> bool:
        try:
            if self.recorder.journal and self._needs_journal_sync(lifecycle):
                self.recorder.journal.sync()
        except OSError:
            return False
        return True


def _create_journal_error() -> ToolError:
    message = "the journal cannot be written, so the call was not made"
    return create_rejection_error("journal_unwritable", message)


def _get_ancestor_leases(lifecycle: Lifecycle) -> list[ExecutionLease]:
    """Return the leases that must be marked before this call has a side effect."""
    if is_repeatable(lifecycle.call):
        return []
    ancestors = lifecycle.iter_ancestors()
    return [
        lease for each in ancestors for lease in (each.execution_lease, each.key_lease) if lease
    ]


def _install_late_write_guard(lifecycle: Lifecycle) -> None:
    # Keeping the calls that have ended would retain every run of a tool that schedules itself.
    attempts = tuple([each for each in lifecycle.enclosing_attempts if each.call.lifecycle])
    lifecycle.call.late_write_guard = LateWriteGuard(lifecycle.execution_lease, attempts)


def _get_contested_attempts(lifecycle: Lifecycle) -> list[EnclosingAttempt]:
    if is_repeatable(lifecycle.call):
        return []
    return [attempt for attempt in lifecycle.enclosing_attempts if attempt.is_contested]


def notify_ancestors_of_write(lifecycle: Lifecycle, executions: ExecutionCoordinator) -> None:
    """Persist a write-started marker for each ancestor. Raise ToolError to stop the call."""
    if not all(lease.mark_nested_write() for lease in _get_ancestor_leases(lifecycle)):
        message = "the enclosing call could not be marked as writing, so this call was not made"
        raise create_rejection_error("store_unavailable", message)
    for attempt in _get_contested_attempts(lifecycle):
        claim_nested_write(executions, attempt, lifecycle.call, lifecycle.caller_arguments)
