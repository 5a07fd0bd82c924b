"""Calls that wait in the execution log for an approval decision."""

import atexit
import logging
from collections.abc import Callable

from fsm_tooluse._core.context import ToolContext
from fsm_tooluse._core.errors import ToolError, create_rejection_error
from fsm_tooluse._executions.lease import ExecutionLease, LeaseOptions
from fsm_tooluse._executions.operations import mask_attribution
from fsm_tooluse._executions.safety import is_attempt_repeatable
from fsm_tooluse._journal.application_log import log_notice
from fsm_tooluse._policy.store import StoreUnavailableError, require_store
from fsm_tooluse._runtime.execution_coordinator import ExecutionCoordinator
from fsm_tooluse._runtime.lifecycle import Lifecycle
from fsm_tooluse._tools.tool import IDEMPOTENCY_KEY_TTL_SECONDS, Tool


class Approvals:
    """Holds calls, and lets exactly one caller continue each.

    Attributes:
        exit_handler: Called at exit if a call has been held in a store that is not durable.
    """

    def __init__(self, executions: ExecutionCoordinator) -> None:
        self.exit_handler: Callable[[], None] | None = None
        self._executions = executions

    def hold_call(self, lifecycle: Lifecycle) -> None:
        """Store the call until it is resumed. Raise ToolError if it cannot be stored."""
        executions = self._executions
        lease = lifecycle.execution_lease or executions.attach_lease(
            lifecycle, LeaseOptions(is_new=True, is_lazy=True)
        )
        try:
            lease.hold(lifecycle.call)
        except (StoreUnavailableError, TypeError, ToolError) as error:
            message = f"the call needs approval, but cannot be held: {error}"
            raise create_rejection_error("denied", message) from None
        if self.exit_handler and not executions.log.store.durable:
            atexit.register(self.exit_handler)
            self.exit_handler = None

    def list_held_calls(self) -> list[ToolContext]:
        """Return every held call, oldest first."""
        calls = []
        with require_store():
            for execution in self._executions.log.iter_executions(["held"]):
                try:
                    calls += [execution.call] if execution.call else []
                except ValueError:  # An enum has lost a member, say. The others are still listed.
                    log_notice(logging.ERROR, "held_call_unreadable", call_id=execution.call_id)
        return sorted(calls, key=lambda call: call.history[0].ts)

    def get_held_call(self, call_id: str) -> ToolContext:
        """Return the held call `call_id`, or raise ToolError with the code `not_pending`."""
        with require_store():
            execution = self._executions.log.find_execution(call_id)
        is_held = execution and execution.status == "held"
        if not (execution and is_held and execution.call and execution.call.id == call_id):
            raise _create_not_pending_error(call_id, execution.status if execution else "missing")
        return execution.call

    def acquire_record(
        self,
        call: ToolContext,
        *,
        write_started: bool,
        tool: Tool | None = None,
        decided_by: str | None = None,
        reason: str | None = None,
    ) -> ExecutionLease:
        """Acquire a held call's record, for this caller alone, or raise ToolError."""
        decided_by, reason = mask_attribution(decided_by, reason, call.masker)
        fields = {"resolved_by": decided_by, "reason": reason}
        options = LeaseOptions(
            runnable=["held"], expected_call_id=call.id, is_lazy=True, record_fields=fields
        )
        executions = self._executions
        key_ttl = tool.idempotency_key_ttl if tool else IDEMPOTENCY_KEY_TTL_SECONDS
        lease = ExecutionLease(executions.log, executions.state_directory, call, options, key_ttl)
        if tool:
            lease.has_lookup = tool.reconcile is not None
            lease.lacks_recovery = not (lease.has_lookup or tool.redrive)
        with require_store():
            if conflict := lease.acquire(write_started=write_started):
                raise _create_not_pending_error(call.id, conflict.reason)
        return lease

    def claim_call(
        self, lifecycle: Lifecycle, decided_by: str | None = None, reason: str | None = None
    ) -> None:
        """Acquire the record of a held call on which a decision has been made."""
        call = lifecycle.call
        write_started = call.error is None and not is_attempt_repeatable(call)
        lease = self.acquire_record(
            call,
            write_started=write_started,
            tool=lifecycle.tool,
            decided_by=decided_by,
            reason=reason,
        )
        lifecycle.set_execution_lease(lease)


def _create_not_pending_error(call_id: str, status: str) -> ToolError:
    cause = "it may have been resumed already"
    if status == "in_doubt":
        cause = "it may have executed, so its execution is in_doubt"
    return ToolError(f"no call {call_id!r} is awaiting approval; {cause}", code="not_pending")
