"""Connects lifecycles to the execution log. Executes the `Acquire` command."""

from collections.abc import Callable

from fsm_tooluse._core.context import ExecutionReference, ToolContext
from fsm_tooluse._core.errors import ToolError, create_rejection_error
from fsm_tooluse._executions.idempotency import compute_argument_digests, has_caller_key
from fsm_tooluse._executions.lease import ExecutionLease, LeaseOptions
from fsm_tooluse._executions.log import ExecutionLog
from fsm_tooluse._executions.payloads import load_result
from fsm_tooluse._executions.reducers import ClaimConflict
from fsm_tooluse._executions.safety import is_attempt_repeatable
from fsm_tooluse._executions.state_directory import StateDirectory
from fsm_tooluse._policy.clock import Clock
from fsm_tooluse._policy.store import Store, StoreUnavailableError
from fsm_tooluse._runtime.encrypted_store import open_encrypted_store
from fsm_tooluse._runtime.lifecycle import Lifecycle
from fsm_tooluse._serialization.encryption import Cipher

_NEW_CALL = LeaseOptions(is_new=True)
_NEW_READ = LeaseOptions(is_new=True, is_lazy=True)
_REDRIVEN_READ = LeaseOptions(is_new=True, is_lazy=True, records_failure=True)
_SAVED_CALL = LeaseOptions()


class ExecutionCoordinator:
    """Gives a lease to each call that needs a record.

    Args:
        is_store_available: Lets calls skip a store that is known to be down, instead of waiting.
        report_outage: Takes the cause of a store failure.
    """

    def __init__(
        self,
        store: Store,
        clock: Clock,
        is_store_available: Callable[[], bool],
        report_outage: Callable[[str], None],
        cipher: Cipher | None,
    ) -> None:
        self.log = ExecutionLog(store)
        self.state_directory = StateDirectory(
            lambda path: open_encrypted_store(path, clock, cipher)
        )
        self._is_store_available = is_store_available
        self._report_outage = report_outage

    def attach_lease(
        self, lifecycle: Lifecycle, options: LeaseOptions, log: ExecutionLog | None = None
    ) -> ExecutionLease:
        """Make the call run under the record `call.execution_id or call.id`, on these terms."""
        lease = self.create_lease(lifecycle, options, log)
        lifecycle.set_execution_lease(lease)
        return lease

    def create_lease(
        self, lifecycle: Lifecycle, options: LeaseOptions, log: ExecutionLog | None = None
    ) -> ExecutionLease:
        tool = lifecycle.tool
        lease = ExecutionLease(
            log or self.log, self.state_directory, lifecycle.call, options, tool.idempotency_key_ttl
        )
        lease.has_lookup = tool.reconcile is not None
        lease.lacks_recovery = not (lease.has_lookup or tool.redrive)
        return lease

    def attach_default_lease(self, lifecycle: Lifecycle, *, is_new: bool) -> None:
        call = lifecycle.call
        is_durable = self.log.store.durable
        tool = lifecycle.tool
        if call.effect not in ("read", None):
            has_recovery = tool.redrive or tool.reconcile
            if is_durable or call.execution_id or tool.idempotency_key or has_recovery:
                self.attach_lease(lifecycle, _NEW_CALL if is_new else _SAVED_CALL)
        elif tool.redrive:
            self.attach_lease(lifecycle, _REDRIVEN_READ)
        elif is_durable and tool.fallback:
            self.attach_lease(lifecycle, _NEW_READ)

    def acquire(self, lifecycle: Lifecycle) -> None:
        call = lifecycle.call
        if not lifecycle.must_acquire:
            self._acquire_fallback_key(lifecycle)
            return
        lease = lifecycle.execution_lease
        assert lease
        digests: tuple[str, ...] = ()
        if has_caller_key(call):
            digests = compute_argument_digests(
                lease.record_id, lifecycle.caller_arguments, call, lifecycle.tool
            )
        write_started = lease.options.attempts_at_once and not (
            is_attempt_repeatable(call) or lifecycle.needs_approval
        )
        try:
            # A call that cannot run without its record tries a store that has just failed, too.
            if not self._is_store_available() and lease.continue_without_record():
                lifecycle.handle_acquisition()
                return
            conflict = lease.acquire(write_started=write_started, argument_digests=digests)
        except StoreUnavailableError as error:
            if self.log.store.durable:
                self._report_outage(str(error))
            if lease.continue_without_record():
                lifecycle.handle_acquisition()
            else:
                lifecycle.reject_duplicate(create_deduplication_error(error))
        else:
            if conflict:
                handle_conflict(lifecycle, conflict)
            else:
                lifecycle.handle_acquisition()

    def _acquire_fallback_key(self, lifecycle: Lifecycle) -> None:
        call = lifecycle.call
        lease = self.create_lease(lifecycle, LeaseOptions(key_record_id=call.key_record_id))
        digests = compute_argument_digests(
            lease.record_id, lifecycle.caller_arguments, call, lifecycle.tool
        )
        try:
            conflict = lease.acquire(write_started=True, argument_digests=digests)
        except StoreUnavailableError as error:
            lifecycle.reject_duplicate(create_deduplication_error(error))
            return
        if conflict:
            handle_conflict(lifecycle, conflict)
        else:
            lifecycle.handle_key_acquisition(lease)

    def get_reference(self, lifecycle: Lifecycle) -> ExecutionReference:
        """Return the record under which a replay of the call must be claimed."""
        if lifecycle.execution_lease:
            return lifecycle.execution_lease.get_reference()
        call = lifecycle.call
        return ExecutionReference(call.replay_of or call.id, self.state_directory.store_id, True)


def create_deduplication_error(cause: StoreUnavailableError) -> ToolError:
    message = f"the call was not made, because it could not be deduplicated: {cause}"
    return create_rejection_error("store_unavailable", message)


def handle_conflict(lifecycle: Lifecycle, conflict: ClaimConflict) -> None:
    record = conflict.record
    if conflict.reason == "running":
        lifecycle.wait_for_owner()
    elif record and conflict.reason == "succeeded" and record.saved_result:
        result, masker = load_result(record.saved_result)
        if record.local_result is not None:
            result = record.local_result
        lifecycle.handle_stored_result(record.call_id, result, masker)
    elif record and conflict.reason == "succeeded" and record.local_result is not None:
        lifecycle.handle_stored_result(record.call_id, record.local_result, None)
    else:
        lifecycle.reject_duplicate(_create_conflict_error(lifecycle.call, conflict))


def _create_conflict_error(call: ToolContext, conflict: ClaimConflict) -> ToolError:
    record = conflict.record
    if record is None:
        message = f"the store has no execution record for call {call.id}, which may have executed"
        return ToolError(message, code="unsafe_to_repeat")
    earlier = f"call {record.call_id} of {record.tool}"
    if conflict.reason == "other_arguments":
        message = f"{earlier} used this idempotency key with different arguments"
        if call.instance is not None or call.instance_digest:
            message += ", or on another instance; give each account a scope, or bind it by name"
        return create_rejection_error("idempotency_conflict", message)
    if conflict.reason == "held":
        message = f"{earlier} is held for approval: runtime.resume({record.latest_call_id!r}, ...)"
        return create_rejection_error("awaiting_approval", message)
    if conflict.reason == "in_doubt":
        state = "may have executed; settle it with runtime.resolve_execution"
    elif conflict.reason == "succeeded":
        state = "has succeeded, and its result was not stored"
    else:
        state = f"is {conflict.reason}"
    return ToolError(f"not executed again, because {earlier} {state}", code="unsafe_to_repeat")
