"""Guards the writes of tasks and threads that outlive the attempt which started them.

Such a write is late. If its operation has failed, it puts that operation in doubt. If the operation
is being repeated, or has been, both runs claim each nested write, and only the first one makes it.
Other late writes are permitted, because a thread may be a long-lived worker.
"""

from collections.abc import Iterator
from contextlib import suppress
from typing import Any, NamedTuple

import msgspec
from msgspec import field

from fsm_tooluse._core.context import ToolContext
from fsm_tooluse._core.current_call import running_call, thread_starter
from fsm_tooluse._core.errors import ToolError
from fsm_tooluse._core.states import ToolState
from fsm_tooluse._executions.idempotency import (
    compute_digest,
    find_secret_arguments,
    protect_digest,
)
from fsm_tooluse._executions.lease import ExecutionLease
from fsm_tooluse._executions.log import ExecutionLog
from fsm_tooluse._executions.operations import ExecutionLogs
from fsm_tooluse._policy.store import StoreUnavailableError, Table, require_store
from fsm_tooluse._runtime.nesting import get_attempt_number

# Bounds the chain of a tool that starts its own next call before it returns.
_MAX_ENCLOSING_ATTEMPTS = 100


class _WriteClaim(msgspec.Struct, frozen=True):
    """The attempt that makes one nested write of an operation. `late_at` is 0 unless it is late."""

    call_id: str = field(name="call_id")
    attempt: int = field(name="attempt")
    late_at: float = field(name="late_at")


_WRITE_CLAIMS: Table[_WriteClaim | None] = Table(
    "nested_writes.v1", _WriteClaim, None, lifetime=7 * 86400, capacity=100_000, synced=False
)


class EnclosingAttempt(NamedTuple):
    """The attempt `number` of `call`, inside which another call was made."""

    call: ToolContext
    number: int

    @property
    def is_superseded(self) -> bool:
        return self.call.state is ToolState.FAILURE or self.number < self.call.attempts

    @property
    def is_contested(self) -> bool:
        """Whether another run of the operation may make the same nested writes."""
        call = self.call
        if self.is_superseded or call.attempts > 1 or call.replay_of:
            return True
        source = call.lifecycle or call.late_write_guard
        return bool(source and source.execution_lease and source.execution_lease.previous_record)


class LateWriteGuard(msgspec.Struct):
    """What a call's tasks and threads need of its lifecycle once it has ended.

    Attributes:
        is_marked: Whether a late write has put its operation in doubt.
    """

    execution_lease: ExecutionLease | None = None
    enclosing_attempts: tuple[EnclosingAttempt, ...] = ()
    is_marked: bool = False

    def __reduce__(self) -> tuple[Any, ...]:
        # A lease cannot be pickled, and no task belongs to a copy of the call.
        return type(None), ()


def find_enclosing_attempts() -> tuple[EnclosingAttempt, ...]:
    """Return the attempt that started this task or thread, and those around it, innermost first."""
    call = running_call.get()
    starter = thread_starter.get()
    if starter and call in (None, starter.call):
        attempt = EnclosingAttempt(starter.call, starter.attempt_number)
    elif call:
        attempt = EnclosingAttempt(call, get_attempt_number(call))
    else:
        return ()
    source = attempt.call.lifecycle or attempt.call.late_write_guard
    return attempt, *(source.enclosing_attempts[:_MAX_ENCLOSING_ATTEMPTS] if source else ())


def claim_nested_write(
    logs: ExecutionLogs, attempt: EnclosingAttempt, write: ToolContext, arguments: Any
) -> None:
    """Raise ToolError if `write`, which a contested `attempt` makes, must not run."""
    call = attempt.call
    if call.state is ToolState.FAILURE:
        with require_store():
            _mark_in_doubt(logs, call)
    if write.execution_id or write.step:
        return  # Its own record is shared by every run of the operation.
    late_at = write.history[-1].ts if write.history else call.history[-1].ts
    claim = _WriteClaim(call.id, attempt.number, late_at if attempt.is_superseded else 0.0)
    secrets = find_secret_arguments(write, write.base_masker)
    for log, operation_id in _iter_operation_ids(logs, call):
        key = compute_digest([operation_id, write.tool_name, arguments, write.scope])
        key = protect_digest(key, secrets)
        # Calls continue while a store is unavailable.
        with suppress(StoreUnavailableError):
            if not log.store.update(_WRITE_CLAIMS, key, _claim_write, (claim, call.history[0].ts)):
                message = (
                    f"not executed again, because another run of {call.tool_name} made the same "
                    "call, and a task or thread outlived the earlier run"
                )
                raise ToolError(message, code="unsafe_to_repeat")


def _mark_in_doubt(logs: ExecutionLogs, call: ToolContext) -> None:
    guard = call.late_write_guard = call.late_write_guard or LateWriteGuard()
    lease = call.lifecycle.execution_lease if call.lifecycle else guard.execution_lease
    if lease and not lease.mark_late_write():
        raise StoreUnavailableError(f"call {call.id} could not be marked as writing")
    if guard.is_marked:
        return
    for log, record_id in _iter_operation_ids(logs, call):
        try:
            # A replay may have acquired the record since, or need one to learn of this write.
            if lease is None and log.store.durable and not call.parent_id:
                log.insert_placeholder(record_id, call.tool_name, "failed")
            log.resolve(record_id, ["failed"], status="in_doubt", has_nested_write=True)
        except StoreUnavailableError:
            if log is logs.log:
                raise
    guard.is_marked = True


def _iter_operation_ids(
    logs: ExecutionLogs, call: ToolContext
) -> Iterator[tuple[ExecutionLog, str]]:
    """Yield each log and id under which another run of `call` may be claimed."""
    root_id = call.replay_of or call.id
    yield logs.log, call.execution_id or root_id
    is_replayable = call.state is ToolState.FAILURE and not logs.log.store.durable
    directory = logs.state_directory
    if (is_replayable or (call.replay_of and directory.exists())) and directory.store_id:
        yield directory.log, root_id


def _claim_write(
    previous: _WriteClaim | None, event: tuple[_WriteClaim, float], _now: float
) -> tuple[_WriteClaim | None, bool]:
    claim, call_started_at = event
    if previous is None or (previous.call_id, previous.attempt) == (claim.call_id, claim.attempt):
        return claim, True
    # A late write from before this call put the operation in doubt, which someone has resolved.
    is_taken = bool(claim.late_at) or previous.late_at > call_started_at
    return (previous, False) if is_taken else (claim, True)
