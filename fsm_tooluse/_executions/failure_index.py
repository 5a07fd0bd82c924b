"""Indexes failed records by tool and redrive count, so that a pass reads only those that are due.

An entry is written with each update that makes a record `failed`. It depends on no policy, so a
changed `Redrive` applies to earlier failures too. It is only a hint: the record decides.
"""

from collections.abc import Iterator

import msgspec
from msgspec import field

from fsm_tooluse._executions.idempotency import compute_digest
from fsm_tooluse._executions.record import RETENTION_SECONDS, ExecutionRecord
from fsm_tooluse._policy.redrive import Redrive
from fsm_tooluse._policy.store import IndexEntry, LinkedRow, Store, Table

# Higher counts share a label. With the default policy, they also share a delay.
_MAX_FAILURE_COUNT = 8


class FailureEntry(msgspec.Struct, frozen=True):
    """`failed_at` is no later than the record's `updated_at`. `call_id` tells entries apart."""

    label: str = field(name="label")
    created_at: float = field(name="created_at")
    failed_at: float = field(name="failed_at")
    call_id: str = field(name="call_id")


def _get_index_entry(entry: FailureEntry | None) -> IndexEntry:
    assert entry
    return IndexEntry(entry.label, entry.failed_at, RETENTION_SECONDS)


FAILURES: Table[FailureEntry | None] = Table(
    "execution_failures.v1",
    FailureEntry,
    None,
    capacity=100_000,
    synced=False,
    is_erasure_urgent=False,
    get_index_entry=_get_index_entry,
)


def create_failure_row(record_id: str, record: ExecutionRecord, now: float) -> LinkedRow:
    label = _get_label(record.tool, min(max(record.failed_redrive_count, 0), _MAX_FAILURE_COUNT))
    entry = FailureEntry(label, record.created_at, now, record.latest_call_id)
    return LinkedRow(FAILURES, record_id, entry)


def iter_due_entries(
    store: Store, tool: str, policy: Redrive, now: float
) -> Iterator[tuple[str, FailureEntry]]:
    """Yield the record id and entry of each failure of `tool` that may be due."""
    oldest_time = now - policy.max_age
    for failure_count in range(_MAX_FAILURE_COUNT + 1):
        delay = policy.compute_delay(failure_count)
        for key, entry in store.scan(FAILURES, [_get_label(tool, failure_count)], oldest_time):
            if entry is None or entry.failed_at + delay > now:
                break
            if entry.created_at >= oldest_time:
                yield key, entry


def remove_entry(store: Store, record_id: str, entry: FailureEntry) -> None:
    """Delete `entry`, unless a later failure has replaced it."""
    store.update(FAILURES, record_id, _delete_if_equal, entry)


def _delete_if_equal(
    stored: FailureEntry | None, entry: FailureEntry, _now: float
) -> tuple[FailureEntry | None, None]:
    return None if stored == entry else stored, None


def _get_label(tool: str, failure_count: int) -> str:
    # A label is never encrypted, and must have a bounded length.
    return f"{compute_digest(tool)[:12]}/{failure_count}"
