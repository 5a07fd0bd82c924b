"""One operation's hold on its execution record, from acquisition to completion."""

import threading
import time
from collections.abc import Collection
from concurrent.futures import Future
from contextlib import suppress
from typing import Any

import msgspec
from msgspec.structs import replace

from fsm_tooluse._core.context import ExecutionReference, ToolContext
from fsm_tooluse._core.errors import ToolError
from fsm_tooluse._executions.doubt import RECONCILER_NAME
from fsm_tooluse._executions.heartbeat import HEARTBEAT
from fsm_tooluse._executions.lease_owner import create_lease_owner
from fsm_tooluse._executions.log import ExecutionLog
from fsm_tooluse._executions.payloads import (
    build_masking_changes,
    has_restorable_type,
    has_secrets,
    save_call,
    save_result,
)
from fsm_tooluse._executions.record import ExecutionRecord
from fsm_tooluse._executions.reducers import (
    LEASE_SECONDS,
    ClaimConflict,
    ObservedStatus,
    OwnerUpdate,
)
from fsm_tooluse._executions.safety import (
    get_retry_safety,
    is_attempt_repeatable,
    is_redrivable_read,
)
from fsm_tooluse._executions.state_directory import StateDirectory
from fsm_tooluse._policy.store import StoreUnavailableError


class LeaseOptions(msgspec.Struct, frozen=True, kw_only=True):
    """The terms on which a call acquires its record.

    Attributes:
        runnable: The statuses from which the call may run.
        expected_call_id: If set, the record's latest call must be this one.
        is_new: Whether the record's id was just generated. Such a call cannot be a duplicate, so
            it runs without a record while the store is unavailable.
        is_lazy: For a read: acquire the record only if a nested call or a fallback writes.
        attempts_at_once: Whether an attempt normally follows the acquisition with no other I/O, so
            that one synced write can do for both.
        keeps_result: Whether a later caller needs the result.
        records_failure: For a lazy read: acquire the record if it fails, so it can be redriven.
        record_fields: Additional fields to store on acquisition.
        is_permanent: Whether the record never expires.
        mirror_id: A record to acquire in the state directory as well. It holds no arguments.
        mirrors_result: Whether that record, which is permanent, may hold the result.
        key_record_id: For a fallback's own key: the record to acquire beside its operation's.
    """

    runnable: Collection[ObservedStatus] = ("missing", "failed", "rejected")
    expected_call_id: str | None = None
    is_new: bool = False
    is_lazy: bool = False
    attempts_at_once: bool = True
    keeps_result: bool = False
    records_failure: bool = False
    record_fields: dict[str, Any] | None = None
    is_permanent: bool = False
    mirror_id: str | None = None
    mirrors_result: bool = False
    key_record_id: str | None = None


def create_data_loss_error() -> ToolError:
    message = "the store restarted and may have lost writes, so this call may have executed"
    return ToolError(message, code="in_doubt")


class ExecutionLease:
    """Shared by a call and its fallbacks. Thread-safe, because nested calls mark their writes.

    Attributes:
        call: The operation's own call, as opposed to a fallback.
        is_held: Whether this process owns the record now.
        lacks_recovery: Whether the tool is known to have neither `redrive` nor `reconcile`.
        has_lookup: Whether the tool has `reconcile`, which makes `has_nested_write` essential.
        may_have_run: Whether the store may have lost a run of this read, and its nested writes.
    """

    def __init__(
        self,
        log: ExecutionLog,
        state_directory: StateDirectory,
        call: ToolContext,
        options: LeaseOptions,
        key_ttl: float,
    ) -> None:
        self.call = call
        self.options = options
        self.is_held = False
        self.lacks_recovery = False
        self.has_lookup = False
        self.may_have_run = False
        self._log = log
        self._state_directory = state_directory
        self._key_ttl = key_ttl
        self._owner = create_lease_owner()
        self._lock = threading.RLock()
        # The records that this lease owns or owned, each with its previous value.
        self._claims: list[tuple[ExecutionLog, str, ExecutionRecord | None]] = []
        self._write_started = False
        self._has_nested_write = False
        self._has_late_write = False
        self._is_nested_flag_stored = False
        self._is_suspended = False
        self._is_completed = False
        self._has_outcome = False
        self._unsaved_outcome: OwnerUpdate | None = None
        self._renewed_at = 0.0
        self._abandoned_attempts: tuple[Future[Any], ...] = ()
        self._outlives_call = False

    @property
    def record_id(self) -> str:
        return self.options.key_record_id or self.call.execution_id or self.call.id

    @property
    def previous_record(self) -> ExecutionRecord | None:
        return self._claims[0][2] if self._claims else None

    @property
    def is_blocking(self) -> bool:
        """Whether its methods may wait for a disk or a server."""
        is_keyed_rerun = self.call.execution_id is not None and len(self._claims) != 1
        return self._log.store.durable or is_keyed_rerun or self.options.mirror_id is not None

    @property
    def _is_new(self) -> bool:
        return self.options.is_new and self.call.execution_id is None

    def acquire(
        self, *, write_started: bool, argument_digests: tuple[str, ...] = ()
    ) -> ClaimConflict | None:
        """Acquire the record, or return why not. Raise StoreUnavailableError.

        Args:
            write_started: Saves a second synced write when an attempt is about to follow.
        """
        with self._lock:
            if self.is_held:
                return None
            call = self.call
            options = self.options
            record = ExecutionRecord(
                status="running",
                call_id=call.replay_of or call.id,
                latest_call_id=call.id,
                tool=call.tool_name,
                created_at=0.0,
                updated_at=0.0,
                saved_call=save_call(call),
                owner=self._owner,
                attempts=call.attempts,
                write_started=write_started,
                argument_digests=argument_digests,
                key_ttl=self._key_ttl,
                key_sent_at=0.0 if call.effect == "idempotent" else None,
                keeps_result=options.keeps_result or bool(argument_digests),
                is_permanent=options.is_permanent,
                mirror_id=options.mirror_id,
                is_repeated=call.replay_of is not None,
                lacks_recovery=self.lacks_recovery,
            )
            if options.record_fields:
                record = replace(record, **options.record_fields)
            if conflict := self._acquire_records(record):
                return conflict
            self.is_held = True
            self._write_started = write_started
            self._renewed_at = time.monotonic()
            HEARTBEAT.add(self._owner.token, self)
            return None

    def continue_without_record(self) -> bool:
        """After a store failure: return whether the call may run, as it cannot be a duplicate."""
        self._write_started = self._is_new
        return self._is_new

    def needs_update_before_attempt(self, call: ToolContext) -> bool:
        return self._is_suspended or not (self._write_started or is_attempt_repeatable(call))

    def prepare_attempt(self, call: ToolContext) -> bool:
        """Store what must precede an attempt of `call`. Return False if it must not run."""
        if not is_attempt_repeatable(call):
            return self._mark_write_started() and (call is self.call or self._store_nested_flag())
        with self._lock:
            return not self._is_suspended or self._update({"is_suspended": False})

    def mark_nested_write(self) -> bool:
        """Record that a nested call is about to write. Return False if it must not.

        Raises:
            ToolError: The write may have executed in a run that the store has lost.
        """
        with self._lock:
            self._has_nested_write = True
            is_marked = self._mark_write_started() and self._store_nested_flag()
            if self.may_have_run:
                self._has_late_write = True
                raise create_data_loss_error()
            return is_marked

    def mark_late_write(self) -> bool:
        """Record that a task or thread of a failed call will write. Return False if it must not.

        A record that has a new owner permits the write, since a thread may be a long-lived worker.
        """
        with self._lock:
            if self.may_have_run:
                raise create_data_loss_error()
            if self._has_late_write:
                return True
            try:
                if self._unsaved_outcome:
                    self._store_outcome(self._unsaved_outcome)
                if self._has_outcome:
                    for log, record_id, _ in self._claims:
                        log.mark_late_write(record_id, self._owner)
                elif not (self._is_completed or self.mark_nested_write()):
                    return False
            except StoreUnavailableError:
                return False
            self._has_late_write = True
            return True

    def erase_unkeyed_result(self) -> None:
        """Erase the stored result, unless an idempotency key needs it."""
        if self._has_outcome:
            with suppress(StoreUnavailableError):
                self._log.erase_unkeyed_result(self.record_id)

    def add_abandoned_attempt(self, attempt: Future[Any]) -> None:
        """If the operation ends in doubt, keep renewing the lease until `attempt` is done."""
        # No lock: it may be held across store I/O, and this runs on an event loop.
        self._abandoned_attempts += (attempt,)

    def mark_waiting(self, call: ToolContext) -> None:
        """Record that nothing is in flight, so that a crash during the wait leaves no doubt."""
        with self._lock:
            if self.is_held and self._write_started and not self._is_in_doubt(call):
                # After a failed update the stored value is unknown, so it is marked again later.
                self._write_started = False
                self._update({"write_started": False})

    def suspend(self, call: ToolContext, seconds: float) -> None:
        """Stop renewing, and reserve the record for `seconds` for a saved copy of the call."""
        with self._lock:
            if self.is_held:
                self._write_started = False
                changes: dict[str, Any] = {
                    "is_suspended": True,
                    "write_started": self._is_in_doubt(call),
                    "attempts": self.call.attempts,
                }
                if not self.call.maybe_executed:
                    previous = self._claims[0][2]
                    changes["key_sent_at"] = previous.key_sent_at if previous else None
                self._update(changes, seconds + LEASE_SECONDS)
                self._is_suspended = True
                HEARTBEAT.remove(self._owner.token)

    def hold(self, call: ToolContext) -> None:
        """Store `call` as held. Raise StoreUnavailableError, TypeError or ToolError."""
        saved_call = call.to_json()
        with self._lock:
            if self.acquire(write_started=False):
                raise ToolError("another call has acquired its execution record")
            self._log.add_call_id(call.id, self.record_id)
            changes = self._describe_outcome(call) | {"saved_call": saved_call}
            if call.parent_id:
                changes["keeps_result"] = True  # Its flow or agent run collects the result.
            if not self._store_outcome(OwnerUpdate(self._owner, changes), synced=True):
                raise ToolError("another call has acquired its execution record")

    def complete(self, final_call: ToolContext) -> None:
        """Store the outcome. While the store is unavailable, the heartbeat keeps trying.

        Args:
            final_call: `call`, or the fallback that answered or was interrupted.
        """
        with self._lock:
            if self._is_completed or (self._is_suspended and not final_call.done):
                return
            self._is_completed = True
            if self.options.records_failure and is_redrivable_read(self.call, final_call):
                with suppress(StoreUnavailableError):
                    self.acquire(write_started=False)
            if not self._claims:
                return
            HEARTBEAT.remove(self._owner.token)
            if not final_call.done:
                # Its driver has given up. Let the lease expire now, as it would after a crash.
                self._update({}, 0.0)
                return
            if final_call.is_cached_result:
                final_call = self.call
            update = OwnerUpdate(self._owner, self._describe_outcome(final_call))
            if self.is_held:
                with suppress(StoreUnavailableError):
                    if final_call is not self.call and final_call.key_record_id is None:
                        self._log.add_call_id(final_call.id, self.record_id)
                    self._store_outcome(update)
                    return
            self.is_held = False
            self._unsaved_outcome = update
            HEARTBEAT.add(self._owner.token, self, retain=True)

    def release(self) -> None:
        """Restore the previous record, for a call that has made no attempt and never will."""
        with self._lock, suppress(StoreUnavailableError):
            self.is_held = False
            HEARTBEAT.remove(self._owner.token)
            while self._claims:
                log, record_id, previous = self._claims.pop()
                log.roll_back(record_id, self._owner, previous)

    def renew(self) -> None:
        with self._lock:
            if self._unsaved_outcome:
                self._store_outcome(self._unsaved_outcome)
            elif self._outlives_call:
                self._renew_abandoned_attempts()
            elif self.is_held and time.monotonic() - self._renewed_at > LEASE_SECONDS / 4:
                self._update({})

    def get_reference(self) -> ExecutionReference:
        """Return the durable record that arbitrates a replay."""
        log, record_id, previous = self._claims[-1] if self._claims else (self._log, "", None)
        if not log.store.durable:
            # The state directory is shared by unrelated programs, so no key identifies a record.
            record_id = previous.call_id if previous else self.call.replay_of or self.call.id
            return ExecutionReference(record_id, self._state_directory.store_id, True, False)
        is_recorded = self.is_held or self._has_outcome
        is_local = log is not self._log
        return ExecutionReference(record_id or self.record_id, log.store_id, is_local, is_recorded)

    def _acquire_records(self, record: ExecutionRecord) -> ClaimConflict | None:
        options = self.options
        # If the reply is lost the record may exist, and its outcome is then stored later.
        self._claims = [(self._log, self.record_id, None)] if self._is_new else []
        conflict, previous = self._log.acquire(
            self.record_id,
            record,
            options.runnable,
            expected_call_id=options.expected_call_id,
            is_new=self._is_new,
        )
        self._claims = [] if conflict else [(self._log, self.record_id, previous)]
        mirror_id = options.mirror_id or (previous.mirror_id if previous else None)
        if conflict or mirror_id is None:
            return conflict
        try:
            log = self._state_directory.log
            mirror = replace(
                record, saved_call=None, argument_digests=(), is_permanent=True, mirror_id=None
            )
            conflict, previous = log.acquire(mirror_id, mirror, ("missing", *options.runnable))
        except StoreUnavailableError:
            self.release()
            raise
        if conflict:
            self.release()
        else:
            self._claims.append((log, mirror_id, previous))
        return conflict

    def _mark_write_started(self) -> bool:
        with self._lock:
            try:
                if self._is_completed and self._has_outcome:
                    return all(log.mark_late_write(id, self._owner) for log, id, _ in self._claims)
                if self._write_started:
                    return True
                if not self.is_held:
                    return self._acquire_for_write()
                self._write_started = all(
                    log.mark_write_started(id, self._owner) for log, id, _ in self._claims
                )
            except StoreUnavailableError:
                return False
            self._resume_heartbeat()
            return self._write_started

    def _store_nested_flag(self) -> bool:
        """Record that the tool's `reconcile` cannot vouch for every write of this operation."""
        with self._lock:
            if self.is_held and not self._is_nested_flag_stored:
                self._is_nested_flag_stored = self._update({"has_nested_write": True})
            return self._is_nested_flag_stored or not (self.is_held and self.has_lookup)

    def _acquire_for_write(self) -> bool:
        try:
            if self.acquire(write_started=True):
                return False
        except StoreUnavailableError:
            return self.continue_without_record()
        if not self._is_completed:
            return True
        self._store_outcome(OwnerUpdate(self._owner, self._describe_outcome(self.call)))
        return self._mark_write_started()

    def _update(self, changes: dict[str, Any], lease_seconds: float = LEASE_SECONDS) -> bool:
        update = OwnerUpdate(self._owner, changes, lease_seconds)
        try:
            is_owner = all(log.renew(record_id, update) for log, record_id, _ in self._claims)
        except StoreUnavailableError:
            return False
        if is_owner and changes.get("is_suspended") is False:
            self._resume_heartbeat()
        self._renewed_at = time.monotonic()
        return is_owner

    def _has_running_attempt(self) -> bool:
        return not all(attempt.done() for attempt in self._abandoned_attempts)

    def _renew_abandoned_attempts(self) -> None:
        is_running = self._has_running_attempt()
        if is_running and time.monotonic() - self._renewed_at <= LEASE_SECONDS / 4:
            return
        update = OwnerUpdate(self._owner, {}, LEASE_SECONDS if is_running else 0.0)
        for log, record_id, _ in self._claims:
            log.renew_abandoned_attempt(record_id, update)
        self._renewed_at = time.monotonic()
        if not is_running:
            self._outlives_call = False
            HEARTBEAT.remove(self._owner.token)

    def _resume_heartbeat(self) -> None:
        if self._is_suspended:
            self._is_suspended = False
            HEARTBEAT.add(self._owner.token, self)

    def _is_in_doubt(self, call: ToolContext) -> bool:
        return self._has_nested_write or get_retry_safety(call) == "in_doubt"

    def _describe_outcome(self, final_call: ToolContext) -> dict[str, Any]:
        status = get_retry_safety(final_call)
        if self._has_late_write and status in ("failed", "rejected"):
            status = "in_doubt"
        changes: dict[str, Any] = {
            "status": status,
            "latest_call_id": final_call.id,
            "is_suspended": False,
            "attempts": final_call.attempts,
            "has_nested_write": self._has_nested_write or self._is_nested_flag_stored,
            "write_started": status == "in_doubt" or final_call.unsafe_to_repeat,
            "error": final_call.error.to_dict() if final_call.error else None,
        }
        previous = self._claims[0][2]
        if status == "succeeded":
            changes["saved_call"] = None
            if is_reconciled := final_call.reconciled_error is not None:
                changes.update(keeps_result=True, resolved_by=RECONCILER_NAME, reason=None)
            if (
                self.options.keeps_result
                or self.record_id != self.call.id
                or previous
                or is_reconciled
            ):
                changes["saved_result"] = save_result(final_call.result, final_call.masker)
                if not (
                    self._log.store.durable
                    or has_restorable_type(final_call.result, changes["saved_result"])
                ):
                    changes["local_result"] = final_call.result
        elif not self.call.maybe_executed:
            changes["key_sent_at"] = previous.key_sent_at if previous else None
        has_failed = status not in ("succeeded", "held")
        if status == "rejected" or (status == "failed" and self.lacks_recovery):
            # A replay takes its arguments from the log, and a same-key call brings its own.
            changes |= build_masking_changes(self.call)
        reference = None if self.options.key_record_id else self.call.execution_reference
        if reference and reference.is_local and reference.store_id and has_failed:
            # A log line now lets another process replay it, under a claim in the state directory.
            changes["mirror_id"] = reference.record_id
        return changes

    def _store_outcome(self, update: OwnerUpdate, *, synced: bool = False) -> bool:
        is_owner = True
        outlives_call = update.changes["status"] == "in_doubt" and self._has_running_attempt()
        update = OwnerUpdate(update.owner, update.changes, LEASE_SECONDS if outlives_call else 0.0)
        for log, record_id, _ in self._claims:
            if log is not self._log:
                excluded = {"saved_call": None, "local_result": None, "mirror_id": None}
                if not self.options.mirrors_result:
                    excluded["saved_result"] = None
                update = update._replace(changes=update.changes | excluded)
            is_owner &= log.complete(
                record_id, update, synced=synced, has_secrets=has_secrets(self.call)
            )
        self.is_held = False
        self._is_completed = True
        self._has_outcome = True
        self._unsaved_outcome = None
        self._outlives_call = outlives_call
        if outlives_call:
            HEARTBEAT.add(self._owner.token, self, retain=True)
        else:
            HEARTBEAT.remove(self._owner.token)
        return is_owner
