"""Derives what a call's own events do not state: whether it is in doubt now, and its run."""

from fsm_tooluse._core.context import ToolContext
from fsm_tooluse._core.errors import ToolError
from fsm_tooluse._core.states import ToolState
from fsm_tooluse._executions.safety import RetrySafety, get_retry_safety
from fsm_tooluse._log_reader.recorded_call import RecordedCall
from fsm_tooluse._policy.store import require_store
lazy from fsm_tooluse._executions.log import ExecutionLog

_MAX_NESTING_DEPTH = 100


def get_recorded_safety(recorded: RecordedCall, *, maybe_executed: bool) -> RetrySafety:
    """Return the execution status that the events of an unsuccessful call imply."""
    call = ToolContext(recorded.id, recorded.tool, None, None, {}, state=ToolState.FAILURE)
    # An unknown effect, as in a truncated log line, is treated as a write.
    call.effect = "read" if recorded.effect == "read" else "write"
    if recorded.effect == "idempotent":
        call.effect = "idempotent"
    call.fallback_for = recorded.fallback_for
    call.attempts = recorded.attempts
    call.maybe_executed = maybe_executed
    call.unsafe_to_repeat = recorded.unsafe_to_repeat
    call.error = ToolError.from_dict(recorded.error) if recorded.error else None
    return get_retry_safety(call)


class StatusResolver:
    """Completes calls with the evidence of other calls, and of a store's execution records.

    Args:
        tracks_runs: Whether to remember the parent of every call, and not only of selected ones.
    """

    def __init__(self, executions: ExecutionLog | None, *, tracks_runs: bool) -> None:
        self._executions = executions
        self._tracks_runs = tracks_runs
        self._parent_ids: dict[str, str] = {}
        self._successful_replay_ids: dict[str, str] = {}

    def add_call(self, call: RecordedCall, *, is_selected: bool) -> None:
        if call.replay_of and call.state == "SUCCESS":
            self._successful_replay_ids[call.replay_of] = call.id
        if call.parent_id and (is_selected or self._tracks_runs):
            self._parent_ids[call.id] = call.parent_id

    def resolve_call(self, call: RecordedCall) -> None:
        """Set the derived fields of `call`, after every call has been added."""
        call.run_id = call.parent_id
        for _ in range(_MAX_NESTING_DEPTH):
            if call.run_id not in self._parent_ids:
                break
            call.run_id = self._parent_ids[call.run_id]
        if call.state == "SUCCESS":
            return
        call.answered_by = self._successful_replay_ids.get(call.replay_of or call.id)
        if call.state != "HELD" and not (call.answered_by or call.is_refused_duplicate):
            # A defect forbids a replay, but is no evidence that the call executed.
            error = call.error if call.state == "FAILURE" else None
            maybe_executed = bool((error or {}).get("maybe_executed", True))
            call.in_doubt = get_recorded_safety(call, maybe_executed=maybe_executed) == "in_doubt"
        if self._executions:
            with require_store():
                _apply_execution_record(call, self._executions)
        if call.in_doubt and call.state == "UNFINISHED":
            call.state = "IN_DOUBT"


def _apply_execution_record(call: RecordedCall, executions: ExecutionLog) -> None:
    reference = call.execution
    record_id = reference.record_id if reference else call.replay_of or call.id
    execution = executions.get_execution(record_id)
    if executions.store_id is None:
        executions.get_data_loss_time()  # This also reads the store's id.
    store_id = reference.store_id if reference and not reference.is_local else None
    if store_id not in (None, executions.store_id):
        return  # An idempotency key has the same record id in every store.
    # After its key has expired, a record id may belong to a later operation.
    if execution and (
        execution.call_id == (call.replay_of or call.id)
        or execution.created_at <= call.ended + execution.record.key_ttl / 2
    ):
        call.execution_status = execution.status
        is_owner = call.id in (execution.call_id, execution.record.latest_call_id)
        call.in_doubt = execution.status == "in_doubt" and (call.in_doubt or is_owner)
    elif reference and reference.is_recorded and store_id and not executions.get_data_loss_time():
        # A record that is in doubt never expires, so this one was settled first.
        call.execution_status = "expired"
        call.in_doubt = False
