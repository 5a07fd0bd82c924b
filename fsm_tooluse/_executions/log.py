"""The execution records of one store."""

import copy
import math
import time
from collections.abc import Collection, Iterator
from typing import Any, get_args

from msgspec.structs import replace

from fsm_tooluse._executions import doubt, reducers
from fsm_tooluse._executions.execution import Execution, create_execution
from fsm_tooluse._executions.failure_index import create_failure_row
from fsm_tooluse._executions.idempotency import KEY_PREFIX
from fsm_tooluse._executions.lease_owner import LeaseOwner
from fsm_tooluse._executions.migration import migrate_claim, migrate_held_calls
from fsm_tooluse._executions.record import (
    EXECUTION_IDS,
    EXECUTIONS,
    FAILED_WITH_KEY,
    SECRETLESS_EXECUTIONS,
    UNSYNCED_EXECUTIONS,
    ExecutionRecord,
    ExecutionStatus,
)
from fsm_tooluse._executions.reducers import (
    AcquireRequest,
    ClaimConflict,
    ObservedStatus,
    OwnerUpdate,
    Resolution,
)
from fsm_tooluse._policy.store import LinkedRow, Store, get_value, swap_value

# How long the store's id is cached for log lines. Decisions always read it afresh.
_STORE_ID_MAX_AGE_SECONDS = 1.0

# The index labels under which a record that currently has each status can be stored.
_LABELS: dict[ExecutionStatus, tuple[str, ...]] = {
    "in_doubt": ("in_doubt", "running", FAILED_WITH_KEY),
    "failed": ("failed", "running", FAILED_WITH_KEY),
}


class ExecutionLog:
    """Every method may raise StoreUnavailableError. An update may then have been applied or not."""

    def __init__(self, store: Store) -> None:
        self.store = store
        self.store_id: str | None = None
        self._store_id_expires_at = 0.0
        self._is_migrated = not store.durable

    def copy_with_store(self, store: Store) -> ExecutionLog:
        """Return this log as accessed through `store`, which must wrap its own store."""
        self._migrate()
        log = copy.copy(self)
        log.store = store
        return log

    def acquire(
        self,
        record_id: str,
        record: ExecutionRecord,
        runnable: Collection[ObservedStatus],
        *,
        expected_call_id: str | None = None,
        is_new: bool = False,
    ) -> tuple[ClaimConflict | None, ExecutionRecord | None]:
        """Store `record` if the current status is in `runnable`.

        Args:
            is_new: Whether `record_id` was just generated, so that no record can exist.

        Returns:
            The conflict if it was not acquired, and the previous record.
        """
        if time.monotonic() > self._store_id_expires_at:
            self.get_data_loss_time()
        if "missing" in runnable and (is_new or record_id.startswith(KEY_PREFIX)):
            # Most calls are the first of their operation, and need no read before this write.
            request = AcquireRequest(record, ["missing"], None, math.inf)
            call_id = record.latest_call_id
            link = None if call_id == record_id else LinkedRow(EXECUTION_IDS, call_id, record_id)
            conflict, previous = self.store.update(
                EXECUTIONS, record_id, reducers.acquire, request, link
            )
            if conflict is None:
                return None, previous
        self.add_call_id(record.latest_call_id, record_id)
        self._load_record(record_id)
        request = AcquireRequest(record, runnable, expected_call_id, self.get_data_loss_time())
        return self.store.update(EXECUTIONS, record_id, reducers.acquire, request)

    def add_queued_call(self, record_id: str, call_id: str) -> None:
        """Deduplicate `call_id` by the time of its submission, however late it runs."""
        self.store.update(UNSYNCED_EXECUTIONS, record_id, reducers.add_queued_call, call_id)

    def remove_queued_call(self, record_id: str, call_id: str) -> None:
        self.store.update(UNSYNCED_EXECUTIONS, record_id, reducers.remove_queued_call, call_id)

    def mark_write_started(self, record_id: str, owner: LeaseOwner) -> bool:
        """Return False if the lease was lost, and then no attempt may be made."""
        update = OwnerUpdate(owner, {"write_started": True, "is_suspended": False})
        return self.store.update(EXECUTIONS, record_id, reducers.update_as_owner, update)

    def mark_late_write(self, record_id: str, owner: LeaseOwner) -> bool:
        return self.store.update(EXECUTIONS, record_id, reducers.mark_late_write, owner)

    def renew(self, record_id: str, update: OwnerUpdate) -> bool:
        return self.store.update(UNSYNCED_EXECUTIONS, record_id, reducers.update_as_owner, update)

    def renew_abandoned_attempt(self, record_id: str, update: OwnerUpdate) -> None:
        self.store.update(EXECUTIONS, record_id, doubt.renew_abandoned_attempt, update)

    def complete(
        self, record_id: str, update: OwnerUpdate, *, synced: bool, has_secrets: bool
    ) -> bool:
        unsynced_table = UNSYNCED_EXECUTIONS if has_secrets else SECRETLESS_EXECUTIONS
        table = EXECUTIONS if synced else unsynced_table
        failure_row = self._create_failure_row(record_id, update.changes)
        return self.store.update(table, record_id, reducers.complete, update, failure_row)

    def erase_unkeyed_result(self, record_id: str) -> None:
        self.store.update(UNSYNCED_EXECUTIONS, record_id, reducers.erase_unkeyed_result, None)

    def roll_back(
        self, record_id: str, owner: LeaseOwner, previous: ExecutionRecord | None
    ) -> None:
        self.store.update(EXECUTIONS, record_id, reducers.roll_back, (owner, previous))

    def resolve(
        self, record_id: str, from_statuses: Collection[ExecutionStatus], **changes: Any
    ) -> ClaimConflict | None:
        """Apply an operator's `changes` if the record's status is in `from_statuses`."""
        resolution = Resolution(from_statuses, changes, self.get_data_loss_time())
        failure_row = self._create_failure_row(record_id, changes)
        return self.store.update(EXECUTIONS, record_id, reducers.resolve, resolution, failure_row)

    def mark_not_executed(
        self, record_id: str, observed: ExecutionRecord, data_lost_at: float | None
    ) -> bool:
        """Make the record `failed`. Return False if it has changed since it was `observed`."""
        failure_row = self._create_failure_row(record_id, {"status": "failed"})
        event = observed, data_lost_at
        return self.store.update(EXECUTIONS, record_id, doubt.mark_not_executed, event, failure_row)

    def insert_placeholder(self, record_id: str, tool: str, status: ExecutionStatus) -> None:
        """Create a permanent record for a call that has none, unless one has appeared."""
        record, now = self._load_record(record_id)
        if record is None:
            record = ExecutionRecord(
                status=status,
                call_id=record_id,
                latest_call_id=record_id,
                tool=tool,
                created_at=now,
                updated_at=now,
                is_permanent=True,
            )
            self.store.update(EXECUTIONS, record_id, reducers.insert, record)

    def import_record(self, record_id: str, record: ExecutionRecord) -> None:
        """Store the outcome of a call that ran without a record, unless a later call has one."""
        self.store.update(EXECUTIONS, record_id, reducers.import_record, record)

    def add_call_id(self, call_id: str, record_id: str) -> None:
        """Let `find_execution` reach the record through `call_id`."""
        if call_id != record_id:
            self.store.update(EXECUTION_IDS, call_id, swap_value, record_id)

    def get_record_id(self, call_id: str) -> str:
        return self.store.update(EXECUTION_IDS, call_id, get_value, None) or call_id

    def get_data_loss_time(self) -> float | None:
        """Read the store's identity, and return when it last may have lost writes."""
        identity = self.store.get_identity()
        self.store_id = identity.id
        self._store_id_expires_at = time.monotonic() + _STORE_ID_MAX_AGE_SECONDS
        return identity.data_lost_at

    def get_execution(self, record_id: str) -> Execution | None:
        record, now = self._load_record(record_id)
        if record is None:
            return None
        return create_execution(record_id, record, now, self.get_data_loss_time())

    def find_execution(self, call_id: str) -> Execution | None:
        """Return the execution that the call `call_id` belongs to."""
        self._migrate()
        if execution := self.get_execution(self.get_record_id(call_id)):
            return execution
        # An unsettled record outlives the ids that point to it.
        labels = ("held", "in_doubt", "running", FAILED_WITH_KEY)
        for record_id, record in self.store.scan(EXECUTIONS, labels):
            if record and call_id in (record.call_id, record.latest_call_id):
                return self.get_execution(record_id)
        return None

    def iter_executions(self, statuses: Collection[ExecutionStatus] = ()) -> Iterator[Execution]:
        """Yield the executions that have one of `statuses`, or all of them, oldest first."""
        self._migrate()
        statuses = statuses or get_args(ExecutionStatus)
        data_lost_at = self.get_data_loss_time()
        now = self.get_time()
        labels = {label for status in statuses for label in _LABELS.get(status, (status,))}
        if data_lost_at is not None and "in_doubt" in statuses:
            labels |= {"held", "failed"}
        for record_id, record in self.store.scan(EXECUTIONS, labels):
            if record and record.get_status(now, data_lost_at) in statuses:
                yield create_execution(record_id, record, now, data_lost_at)

    def get_time(self) -> float:
        """Return the store's time."""
        return self.store.update(EXECUTIONS, "", _get_record_and_time, None)[1]

    def _create_failure_row(self, record_id: str, changes: dict[str, Any]) -> LinkedRow | None:
        if changes.get("status") != "failed":
            return None
        record, now = self.store.update(EXECUTIONS, record_id, _get_record_and_time, None)
        return create_failure_row(record_id, replace(record, **changes), now) if record else None

    def _load_record(self, record_id: str) -> tuple[ExecutionRecord | None, float]:
        self._migrate()
        record, now = self.store.update(EXECUTIONS, record_id, _get_record_and_time, None)
        if record is None and self.store.durable and not record_id.startswith(KEY_PREFIX):
            record = migrate_claim(self.store, record_id)
        return None if record and record.is_reservation else record, now

    def _migrate(self) -> None:
        if not self._is_migrated:
            migrate_held_calls(self.store)
            self._is_migrated = True


def _get_record_and_time(
    record: ExecutionRecord | None, _event: None, now: float
) -> tuple[ExecutionRecord | None, tuple[ExecutionRecord | None, float]]:
    return record, (record, now)
