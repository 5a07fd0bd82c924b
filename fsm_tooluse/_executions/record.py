"""The stored record of one operation, and its status at a given time."""

import dataclasses
import math
from functools import lru_cache
from typing import Any, Literal

import msgspec
from msgspec import field

from fsm_tooluse._executions.lease_owner import LeaseOwner
from fsm_tooluse._policy.store import IndexEntry, Table

ExecutionStatus = Literal[
    "running", "held", "succeeded", "failed", "rejected", "in_doubt", "discarded"
]

# How long a record that needs no attention is kept. A flow run can be resumed for 30 days.
RETENTION_SECONDS = 31 * 86400.0
# The reason stored on a record that is in doubt because of a replay of a nested call.
NESTED_REPLAY_REASON = "a call that it made was replayed on its own"
# The index label of a failed record that becomes `in_doubt` when its idempotency key expires.
FAILED_WITH_KEY = "failed:key"


class ExecutionRecord(msgspec.Struct, frozen=True, omit_defaults=True, kw_only=True):
    """One operation. Times are the store's.

    Attributes:
        status: The status when it was last written. `get_status` gives the current one.
        call_id: The operation's first call.
        latest_call_id: The call that acquired it last, or the fallback that answered for that.
        saved_call: The call with its arguments as they ran, until the operation is settled.
        saved_result: The result, if a key, a flow or an agent needs it.
        local_result: In the memory store only: a result that `saved_result` cannot restore.
        owner: The last holder of the lease. Its token stays valid until another acquires it.
        lease_expires_at: In a record stored as `in_doubt`: when an abandoned attempt ends at the
            latest, or 0 if there was none.
        attempts: While suspended: the attempt count of the saved call that may continue.
        write_started: Whether a side effect may have happened that must not be repeated.
        argument_digests: For a caller's key: digests of the raw and the validated arguments.
        key_ttl: The seconds for which the idempotency key is valid.
        key_sent_at: When the upstream may first have received the idempotency key.
        is_permanent: Whether it never expires, because a log line that names no record could
            otherwise be replayed a second time.
        is_repeated: Whether a later call than the first has acquired it.
        is_resolved: Whether an operator set its status.
        mirror_id: A record in the user's state directory that is acquired together with this one.
        redrive_count: How many redrives have acquired it since a new call or an operator did.
        has_nested_write: Whether a nested call or a fallback may have written in its last run.
        is_masked: Whether the secrets in `saved_call` were erased, so that it must never run.
        lacks_recovery: Whether its tool has neither redrive nor reconcile.
        is_purged: Whether its payloads were erased, leaving only what prevents a repeat.
        queued_call_ids: The calls with its key that wait in a queue. It does not expire for them.
    """

    status: ExecutionStatus = field(name="status")
    call_id: str = field(name="call_id")
    latest_call_id: str = field(name="latest_call_id")
    tool: str = field(name="tool")
    created_at: float = field(name="created_at")
    updated_at: float = field(name="updated_at")
    saved_call: str | None = field(name="call", default=None)
    saved_result: str | None = field(name="result", default=None)
    local_result: Any = field(name="local_result", default=None)
    error: dict[str, Any] | None = field(name="error", default=None)
    owner: LeaseOwner | None = field(name="owner", default=None)
    lease_expires_at: float = field(name="lease_expires_at", default=0.0)
    is_suspended: bool = field(name="suspended", default=False)
    attempts: int = field(name="attempts", default=0)
    write_started: bool = field(name="write_started", default=False)
    argument_digests: tuple[str, ...] = field(name="argument_digests", default=())
    key_ttl: float = field(name="key_ttl", default=86400.0)
    key_sent_at: float | None = field(name="key_sent_at", default=None)
    keeps_result: bool = field(name="keeps_result", default=False)
    is_permanent: bool = field(name="permanent", default=False)
    mirror_id: str | None = field(name="mirror_id", default=None)
    is_repeated: bool = field(name="repeated", default=False)
    is_resolved: bool = field(name="resolved", default=False)
    resolved_by: str | None = field(name="resolved_by", default=None)
    reason: str | None = field(name="reason", default=None)
    redrive_count: int = field(name="redrives", default=0)
    has_nested_write: bool = field(name="nested_write", default=False)
    is_masked: bool = field(name="masked", default=False)
    lacks_recovery: bool = field(name="no_recovery", default=False)
    is_purged: bool = field(name="purged", default=False)
    queued_call_ids: tuple[str, ...] = field(name="queued", default=())

    @property
    def is_reservation(self) -> bool:
        """Whether it only holds `queued_call_ids`, because no call has acquired it yet."""
        return not self.call_id

    @property
    def failed_redrive_count(self) -> int:
        """The last redrive is not counted if it was interrupted, so a restart continues it."""
        return self.redrive_count - ((self.error or {}).get("code") in (None, "cancelled"))

    def get_version(self) -> tuple[str, str, float]:
        """Return a value that changes whenever the operation runs or is resolved."""
        return self.status, self.latest_call_id, self.updated_at

    def get_status(self, now: float, data_lost_at: float | None) -> ExecutionStatus:
        """Return the current status.

        Args:
            data_lost_at: When the store last restarted in a way that can lose recent writes.
        """
        status = self.status
        if status not in ("running", "held", "failed"):
            return status
        if status == "running" and not self.is_suspended and self._has_valid_lease(now):
            return "running"
        is_reserved = self.is_suspended and now < self.lease_expires_at
        if status == "running" and self.write_started and not is_reserved:
            return "in_doubt"
        # A later update, such as the one that ran it, may be among those that the store lost.
        if data_lost_at is not None and self.updated_at < data_lost_at:
            return "in_doubt"
        if self.key_sent_at is not None and now - self.key_sent_at > self.key_ttl:
            return "in_doubt"
        if status == "running":
            return "running" if is_reserved else "failed"
        return status

    def _has_valid_lease(self, now: float) -> bool:
        is_alive = self.owner.is_alive() if self.owner else None
        return now < self.lease_expires_at if is_alive is None else is_alive


def _get_index_entry(record: ExecutionRecord | None) -> IndexEntry:
    assert record
    if record.status == "failed" and record.key_sent_at is not None:
        return IndexEntry(FAILED_WITH_KEY, record.created_at, None)
    lifetime: float | None = max(RETENTION_SECONDS, record.key_ttl)
    if record.is_permanent or record.status in ("running", "held", "in_doubt"):
        lifetime = None
    elif record.status == "succeeded" and record.argument_digests and not record.queued_call_ids:
        lifetime = record.key_ttl  # The result is not kept for longer than its key needs it.
    return IndexEntry("purged" if record.is_purged else record.status, record.created_at, lifetime)


def _get_tombstone(record: ExecutionRecord | None) -> ExecutionRecord | None:
    """A key that has succeeded must not run again within its TTL, even without its result."""
    if record and record.status == "succeeded" and record.argument_digests:
        return _create_tombstone(record.tool)
    return None


@lru_cache(maxsize=1024)
def _create_tombstone(tool: str) -> ExecutionRecord:
    """All keys of `tool` share it, so it has no times. It expires with the row that it replaces."""
    return ExecutionRecord(
        status="succeeded",
        call_id="(evicted)",
        latest_call_id="(evicted)",
        tool=tool,
        created_at=0.0,
        updated_at=0.0,
        key_ttl=math.inf,
        is_purged=True,
    )


EXECUTIONS: Table[ExecutionRecord | None] = Table(
    "executions.v1",
    ExecutionRecord,
    None,
    capacity=100_000,
    get_index_entry=_get_index_entry,
    get_tombstone=_get_tombstone,
)
# For a write whose loss in a power cut leaves the record `in_doubt` or `failed`, which is safe.
UNSYNCED_EXECUTIONS = dataclasses.replace(EXECUTIONS, synced=False)
# For such a write, if the value that it replaces holds no secret.
SECRETLESS_EXECUTIONS = dataclasses.replace(UNSYNCED_EXECUTIONS, is_erasure_urgent=False)

# Maps a call's id to its record's id, where they differ. The record's synced write covers it.
EXECUTION_IDS: Table[str] = Table(
    "execution_ids.v1", str, "", lifetime=RETENTION_SECONDS, capacity=100_000, synced=False
)
