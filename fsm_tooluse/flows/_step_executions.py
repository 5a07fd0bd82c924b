"""Runs each step under one execution record, which replays and approvals of the step share.

The record's id is the step's root id, unless the tool's `idempotency_key` function gives the call
a key. A run that has used a memory store also has a mirror of each record in the state directory,
where replays of its log lines are claimed.
"""

import os
from typing import Any, Literal

from msgspec import Struct

from fsm_tooluse._core.context import ToolContext
from fsm_tooluse._executions.execution import Execution
from fsm_tooluse._executions.idempotency import KEY_PREFIX, compute_argument_digests
from fsm_tooluse._executions.lease import LeaseOptions
from fsm_tooluse._executions.log import ExecutionLog
from fsm_tooluse._executions.record import ExecutionRecord, ExecutionStatus
from fsm_tooluse._executions.reducers import ClaimConflict, ObservedStatus
from fsm_tooluse._executions.safety import get_retry_safety, is_attempt_repeatable
from fsm_tooluse._runtime.engine import Engine
from fsm_tooluse._runtime.lifecycle import Lifecycle
from fsm_tooluse.flows._results import StepResult
from fsm_tooluse.flows._run_store import RunManifest, RunProvenance
from fsm_tooluse.flows._step_records import StepRecord

type StepStatus = (
    ObservedStatus | Literal["denied", "expired_key", "lost_record", "other_arguments"]
)

# Where a step's records disagree, the first of these statuses counts.
_STATUS_PRECEDENCE = ("succeeded", "running", "discarded", "held", "in_doubt", "rejected", "failed")
_UNFINISHED_STATUSES: tuple[ExecutionStatus, ...] = ("failed", "rejected", "in_doubt", "discarded")


class StepHistory(Struct):
    """What the execution logs say about one step's earlier calls.

    Attributes:
        record_id, mirror_id: The records to acquire.
        executions: The records found, in order of precedence.
        status: The status of the first of them, or why it cannot be trusted.
        is_new: Whether it is a write in its run's first pass, which needs no lookup of its record.
    """

    root_id: str
    record_id: str
    mirror_id: str | None
    executions: list[Execution] = []
    argument_digests: tuple[str, ...] = ()
    status: StepStatus = "missing"
    is_new: bool = False


class StepExecutions:
    """The execution records of one run. Every method may raise StoreUnavailableError."""

    def __init__(self, engine: Engine, manifest: RunManifest, provenance: RunProvenance) -> None:
        self._engine = engine
        self._manifest = manifest
        self._provenance = provenance
        self._log = engine.executions.log
        self._state_directory = engine.executions.state_directory

    def create_history(
        self, name: str, lifecycle: Lifecycle, key_id: str | None = None
    ) -> StepHistory:
        """Return an empty history. `key_id` is the record of the step's earlier call, if any."""
        call = lifecycle.call
        root_id = self._manifest.derive_root_id(name)
        is_mirrored = self._provenance.is_mirrored or not self._log.store.durable
        history = StepHistory(root_id, call.execution_id or root_id, None)
        history.mirror_id = root_id if is_mirrored else None
        if call.execution_id:
            history.argument_digests = compute_argument_digests(
                key_id or call.execution_id, lifecycle.caller_arguments, call, lifecycle.tool
            )
        return history

    def load_history(self, name: str, lifecycle: Lifecycle, record: StepRecord) -> StepHistory:
        key_id = record.execution[0] if record.execution else None
        history = self.create_history(name, lifecycle, key_id)
        self._load_executions(history, key_id or history.record_id, record)
        history.status = self._get_status(history, record)
        return history

    def attach_lease(
        self, lifecycle: Lifecycle, history: StepHistory, *, is_repeat: bool, is_lazy: bool = True
    ) -> None:
        """Let the call acquire its record from the statuses in `history`, but not a later one."""
        call = lifecycle.call
        if is_repeat:
            call.id = os.urandom(12).hex()
            call.replay_of = history.root_id
        call.execution_id = None if history.record_id == call.id else history.record_id
        runnable: set[ObservedStatus] = {execution.status for execution in history.executions}
        runnable.discard("running")
        if history.status != "lost_record":
            runnable |= {"missing", "failed"}
        own = next((e for e in history.executions if e.record_id == history.record_id), None)
        if history.argument_digests and not history.executions:
            runnable.add("rejected")  # As for any new call with the same key.
        options = LeaseOptions(
            runnable=runnable,
            expected_call_id=own.record.latest_call_id if own else None,
            is_new=history.is_new,
            is_lazy=is_lazy,
            keeps_result=True,
            mirror_id=history.mirror_id,
        )
        self._engine.executions.attach_lease(lifecycle, options)

    def acquire_record(self, lifecycle: Lifecycle, history: StepHistory) -> ClaimConflict | None:
        assert lifecycle.execution_lease
        write_started = not (is_attempt_repeatable(lifecycle.call) or lifecycle.needs_approval)
        is_keyed = history.record_id != history.root_id
        return lifecycle.execution_lease.acquire(
            write_started=write_started,
            argument_digests=history.argument_digests if is_keyed else (),
        )

    def get_first_call_id(self, history: StepHistory) -> str:
        """Return the first call of the step's record. With a key, it may be another caller's."""
        is_keyed = history.record_id != history.root_id
        execution = self._log.get_execution(history.record_id) if is_keyed else None
        return execution.call_id if execution else history.root_id

    def resolve_as_executed(
        self, history: StepHistory, tool: str, saved_result: str | None
    ) -> ClaimConflict | None:
        """Mark the step's records as succeeded, so that no replay runs it."""
        changes: dict[str, Any] = {
            "status": "succeeded",
            "saved_call": None,
            "error": None,
            "is_resolved": True,
            "reason": "declared done",
        }
        targets: list[tuple[ExecutionLog, str, str | None]] = []
        if history.mirror_id:
            targets.append((self._state_directory.log, history.mirror_id, None))
        targets.append((self._log, history.record_id, saved_result))
        for log, record_id, result in targets:
            log.insert_placeholder(record_id, tool, "failed")
            statuses = _UNFINISHED_STATUSES
            if history.status == "in_doubt":
                statuses += ("held",)  # Its held call is in another process's memory.
            conflict = log.resolve(record_id, statuses, saved_result=result, **changes)
            if conflict and conflict.reason != "succeeded":
                return conflict
        return None

    def import_result(self, result: StepResult) -> None:
        """Create the record of an unsuccessful step that ran without one, in a memory store."""
        call = result.call
        error = result.error
        root_id = self._manifest.derive_root_id(result.name)
        status: ExecutionStatus = "in_doubt"
        key_sent_at = None
        if call and not call.awaiting_approval:
            status = get_retry_safety(call)
            if call.effect == "idempotent" and call.maybe_executed:
                key_sent_at = call.history[0].ts
        elif error and not error.maybe_executed:
            status = "rejected" if error.code == "denied" else "failed"
        history = StepHistory(root_id, root_id, root_id)
        key_id = call and call.execution_id
        self._load_executions(history, key_id or root_id, _get_held_record(call))
        if history.executions and (key_id or key_sent_at is None):
            return
        now = self._engine.clock.now()
        record = ExecutionRecord(
            status=status,
            call_id=root_id,
            latest_call_id=call.id if call else root_id,
            tool=result.tool or "",
            created_at=call.history[0].ts if call else now,
            updated_at=now,
            error=error.to_dict() if error else None,
            key_ttl=self._engine.tools[result.tool or ""].idempotency_key_ttl,
            key_sent_at=key_sent_at,
            mirror_id=root_id if self._state_directory.store_id else None,
        )
        self._log.import_record(root_id, record)

    def _load_executions(self, history: StepHistory, key_id: str, record: StepRecord) -> None:
        """Find the step's records, and select those that its next call acquires."""
        root_id = history.root_id
        root = self._log.get_execution(root_id)
        keyed = self._log.get_execution(key_id) if key_id != root_id else None
        if keyed and record.execution is None and self._is_key_reusable(keyed):
            keyed = None
        history.record_id = root_id if root and record.execution is None else key_id
        found = [root, keyed]
        if record.held_call_id and not any(_has_call(e, record.held_call_id) for e in found):
            # The held fallback of a call that had no record has a record of its own.
            found.append(self._log.find_execution(record.held_call_id))
        mirror_id = (keyed and keyed.record.mirror_id) or root_id
        if self._state_directory.exists():
            found.append(self._state_directory.log.get_execution(mirror_id))
            history.mirror_id = mirror_id if found[-1] or history.mirror_id else None
        history.executions = sorted(
            filter(None, found), key=lambda execution: _STATUS_PRECEDENCE.index(execution.status)
        )

    def _is_key_reusable(self, execution: Execution) -> bool:
        is_settled = execution.status not in ("running", "held", "in_doubt")
        age = self._engine.clock.now() - execution.created_at
        return is_settled and age > execution.record.key_ttl

    def _get_status(self, history: StepHistory, record: StepRecord) -> StepStatus:
        executions = history.executions
        identities = [(execution.record_id, execution.call_id) for execution in executions]
        is_decided = bool(executions) and executions[0].status in ("succeeded", "running")
        if record.execution and record.execution not in identities and not is_decided:
            return "lost_record"
        data_lost_at = self._log.get_data_loss_time() or 0.0
        if not executions:
            if record.status in ("held", "unsafe"):
                return "in_doubt"
            may_be_lost = self._provenance.is_incomplete or self._manifest.started_at < data_lost_at
            return "lost_record" if may_be_lost else "missing"
        digests = set(history.argument_digests)
        for execution in executions:
            stored_digests = execution.record.argument_digests
            is_keyed = execution.record_id.startswith(KEY_PREFIX)
            if is_keyed and digests and stored_digests and digests.isdisjoint(stored_digests):
                return "other_arguments"
        execution = executions[0]
        if execution.is_key_expired:
            return "expired_key"
        if execution.status == "held" and execution.record.saved_call is None:
            return "in_doubt"
        if execution.status != "rejected":
            return execution.status
        if execution.updated_at < data_lost_at:
            return "lost_record"
        if execution.error and execution.error.code == "denied":
            return "denied"
        key_sent_at = execution.record.key_sent_at
        if key_sent_at and self._engine.clock.now() - key_sent_at > execution.record.key_ttl:
            return "expired_key"
        return "rejected"


def _has_call(execution: Execution | None, call_id: str) -> bool:
    return execution is not None and call_id in (execution.call_id, execution.record.latest_call_id)


def _get_held_record(call: ToolContext | None) -> StepRecord:
    return StepRecord(held_call_id=call.id if call and call.awaiting_approval else None)
