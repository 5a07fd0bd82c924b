"""The updates of an execution record, as pure functions of (record, event, now)."""

from collections.abc import Collection
from typing import Any, Literal, NamedTuple

import msgspec
from msgspec.structs import replace

from fsm_tooluse._executions.lease_owner import LeaseOwner
from fsm_tooluse._executions.record import ExecutionRecord, ExecutionStatus

LEASE_SECONDS = 30.0

type Record = ExecutionRecord | None
# A status, or "missing" if there is no record.
type ObservedStatus = ExecutionStatus | Literal["missing"]


class ClaimConflict(NamedTuple):
    """Why a record could not be acquired, and the record as it then was."""

    reason: ObservedStatus | Literal["other_arguments"]
    record: ExecutionRecord | None


class AcquireRequest(msgspec.Struct, frozen=True):
    """A request to own a record.

    Attributes:
        record: The record to store, with no times. Its `key_sent_at` is only a flag.
        runnable: The statuses from which this caller may run the operation.
        expected_call_id: If set, a record that is not `failed` must have this latest call.
    """

    record: ExecutionRecord
    runnable: Collection[ObservedStatus]
    expected_call_id: str | None
    data_lost_at: float | None


class OwnerUpdate(NamedTuple):
    """Field changes, which apply only while `owner` is the record's last owner."""

    owner: LeaseOwner
    changes: dict[str, Any]
    lease_seconds: float = LEASE_SECONDS


def acquire(
    record: Record, request: AcquireRequest, now: float
) -> tuple[Record, tuple[ClaimConflict | None, Record]]:
    """Take the lease if the status permits it. The result is any conflict, and the old record."""
    new = request.record
    previous = None if record is None or record.is_reservation else record
    status: ObservedStatus = (
        previous.get_status(now, request.data_lost_at) if previous else "missing"
    )
    was_queued = False
    if record and record.queued_call_ids:
        was_queued = new.latest_call_id in record.queued_call_ids
        other_ids = tuple(each for each in record.queued_call_ids if each != new.latest_call_id)
        new = replace(new, queued_call_ids=other_ids)
    if previous and new.argument_digests:
        if not was_queued and _has_key_expired(previous, status, now):
            previous = None
            status = "missing"
        elif previous.argument_digests and not {*new.argument_digests} & {
            *previous.argument_digests
        }:
            return record, (ClaimConflict("other_arguments", record), record)
    is_continuation = (
        previous is not None
        and status == "running"
        and previous.is_suspended
        and (previous.latest_call_id, previous.attempts) == (new.latest_call_id, new.attempts)
    )
    is_expected = (
        previous is None
        or status == "failed"
        or request.expected_call_id in (None, previous.latest_call_id)
    )
    if not (is_continuation or (status in request.runnable and is_expected)):
        return record, (ClaimConflict(status, record), record)

    new = replace(
        new,
        created_at=now,
        updated_at=now,
        lease_expires_at=now + LEASE_SECONDS,
        key_sent_at=None if new.key_sent_at is None else now,
    )
    if previous:
        new = replace(
            new,
            call_id=previous.call_id,
            created_at=previous.created_at,
            key_sent_at=(status != "in_doubt" and previous.key_sent_at) or new.key_sent_at,
            write_started=new.write_started or (is_continuation and previous.write_started),
            argument_digests=previous.argument_digests or new.argument_digests,
            is_repeated=previous.is_repeated or new.latest_call_id != previous.latest_call_id,
            keeps_result=previous.keeps_result or new.keeps_result,
            is_permanent=previous.is_permanent or new.is_permanent,
            mirror_id=previous.mirror_id or new.mirror_id,
            has_nested_write=is_continuation and previous.has_nested_write,
        )
        if previous.resolved_by and not new.resolved_by and not previous.is_purged:
            new = replace(new, resolved_by=previous.resolved_by, reason=previous.reason)
    return new, (None, previous)


def _has_key_expired(record: ExecutionRecord, status: ObservedStatus, now: float) -> bool:
    is_settled = status not in ("running", "held", "in_doubt")
    return is_settled and now - record.updated_at > record.key_ttl


def add_queued_call(record: Record, call_id: str, now: float) -> tuple[Record, None]:
    """Keep the record of a key for `call_id`, which may leave its queue after the key's TTL."""
    if record and call_id in record.queued_call_ids:
        return record, None
    if record and not record.is_reservation:
        if not _has_key_expired(record, record.get_status(now, None), now):
            return replace(record, queued_call_ids=(*record.queued_call_ids, call_id)), None
        if record.queued_call_ids:
            return record, None  # It is kept for earlier calls, but `call_id` is a new operation.
        record = None
    record = record or ExecutionRecord(
        status="rejected",
        call_id="",
        latest_call_id="",
        tool="",
        created_at=now,
        updated_at=now,
        is_purged=True,
    )
    return replace(record, queued_call_ids=(*record.queued_call_ids, call_id)), None


def remove_queued_call(record: Record, call_id: str, _now: float) -> tuple[Record, None]:
    if record is None or call_id not in record.queued_call_ids:
        return record, None
    other_ids = tuple(each for each in record.queued_call_ids if each != call_id)
    if record.is_reservation and not other_ids:
        return None, None
    return replace(record, queued_call_ids=other_ids), None


def insert(
    record: Record, new_record: ExecutionRecord, _now: float
) -> tuple[Record, ExecutionRecord]:
    """Store `new_record` unless there is one. The result is the record that stands."""
    if record and record.is_reservation:
        record = replace(new_record, queued_call_ids=record.queued_call_ids)
    return record or new_record, record or new_record


def import_record(record: Record, earlier: ExecutionRecord, now: float) -> tuple[Record, None]:
    """Store `earlier` unless there is a record, whose key then counts as sent at that time."""
    if record and record.status == "failed" and earlier.key_sent_at and not record.is_resolved:
        key_sent_at = min(earlier.key_sent_at, record.key_sent_at or earlier.key_sent_at)
        return replace(record, key_sent_at=key_sent_at), None
    return insert(record, earlier, now)[0], None


def update_as_owner(record: Record, update: OwnerUpdate, now: float) -> tuple[Record, bool]:
    """Renew the lease and apply the changes. The result is False if the lease was lost."""
    if record is None or record.owner != update.owner or record.status != "running":
        return record, False
    expires_at = now + update.lease_seconds
    return replace(record, updated_at=now, lease_expires_at=expires_at, **update.changes), True


def complete(record: Record, update: OwnerUpdate, now: float) -> tuple[Record, bool]:
    """Store the outcome. The result is False if another has acquired or resolved the record."""
    if record is None:
        return None, False
    changes = update.changes
    if record.owner == update.owner:
        if record.status != "running":
            return record, True  # An earlier update was applied, although its reply was lost.
    elif changes["status"] != "succeeded" or record.status == "succeeded":
        return record, False
    # A success is a fact, so it is stored even by an owner that was presumed dead.
    if not changes.get("keeps_result", record.keeps_result):
        changes = {**changes, "saved_result": None, "local_result": None}
    expires_at = now + update.lease_seconds if update.lease_seconds else 0.0
    return replace(record, updated_at=now, lease_expires_at=expires_at, **changes), True


def mark_late_write(record: Record, owner: LeaseOwner, now: float) -> tuple[Record, bool]:
    """Record that a thread which outlived its completed call is about to write."""
    if record is None or record.owner != owner:
        return record, False
    status = "in_doubt" if record.status in ("failed", "rejected") else record.status
    record = replace(record, status=status, write_started=True, has_nested_write=True)
    return replace(record, updated_at=now), True


def erase_unkeyed_result(record: Record, _event: None, _now: float) -> tuple[Record, None]:
    if record is None or record.status != "succeeded" or record.argument_digests:
        return record, None
    return replace(record, saved_result=None, local_result=None), None


def roll_back(record: Record, event: tuple[LeaseOwner, Record], _now: float) -> tuple[Record, None]:
    """Restore the previous record, for an owner that has made no attempt."""
    owner, previous = event
    return previous if record and record.owner == owner else record, None


class Resolution(NamedTuple):
    """An operator's change, which applies only to a record in one of the `from_statuses`."""

    from_statuses: Collection[ExecutionStatus]
    changes: dict[str, Any]
    data_lost_at: float | None


def resolve(
    record: Record, resolution: Resolution, now: float
) -> tuple[Record, ClaimConflict | None]:
    if record is None:
        return None, ClaimConflict("missing", None)
    status = record.get_status(now, resolution.data_lost_at)
    if status not in resolution.from_statuses:
        return record, ClaimConflict(status, record)
    # Clearing the owner stops a process that was presumed dead from making another attempt.
    record = replace(record, owner=None, is_suspended=False, write_started=False, key_sent_at=None)
    return replace(record, updated_at=now, **resolution.changes), None
