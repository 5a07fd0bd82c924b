"""A store in PostgreSQL, shared by the processes of many machines.

Reducers run in Python, and no lock is held between statements. Each write gives its row a random
version, and is conditional on the version that the reducer saw. An update first predicts the row:
it is this process's last write, or absent. If the reducer changes that, the write is sent without
a read, and a wrong prediction returns the actual row. So most updates take one round trip.
"""

import itertools
import math
import os
import time
from collections.abc import Collection, Iterator, Sequence
from contextlib import suppress
from random import SystemRandom
from typing import Any, NamedTuple

import msgspec

from fsm_tooluse._policy.store import LinkedRow, Reducer, StoreIdentity, Table, get_value
from fsm_tooluse._stores.identity import IDENTITY, IDENTITY_KEY, IdentityRecord, generate_store_id
from fsm_tooluse._stores.paging import PageRow, ScanCursor, scan_pages
from fsm_tooluse._stores.postgres_pool import PostgresError, PostgresPool, Row
from fsm_tooluse._stores.postgres_settings import PostgresSettings
from fsm_tooluse._stores.postgres_statements import (
    READ_TIMELINE,
    SWEEP_BATCH_SIZE,
    Statements,
    WriteOperation,
)
from fsm_tooluse._stores.value_codec import EncodedRow, decode_value, encode_row

# Each write adds at most two rows, so sweeps remove expired rows faster than they accumulate.
_WRITES_PER_SWEEP = SWEEP_BATCH_SIZE // 4
_MAX_CACHE_BYTES = 16_000_000
_CACHE_ENTRY_OVERHEAD_BYTES = 400
# For how long the server's time is extrapolated from a reply.
_MAX_CLOCK_SAMPLE_AGE_SECONDS = 1.0
_MAX_CONFLICT_BACKOFF_SECONDS = 0.05
_UPDATE_TIMEOUT_SECONDS = 10.0
# The SQLSTATE classes for an unsupported feature, a missing privilege and an unmet prerequisite.
_UNSUPPORTED_SQLSTATE_CLASSES = ("0A", "42", "55")


class _RowSnapshot(NamedTuple):
    """A key's row at the server time `now`. `data` and `version` are None if it is absent."""

    now: float
    data: bytes | None
    version: bytes | None


class PostgresStore:
    durable = True

    def __init__(self, url: str) -> None:
        """Do not connect yet: a program must be able to start while PostgreSQL is unavailable."""
        self._settings = PostgresSettings(url)
        self._statements = Statements(self._settings.prefix)
        self._pool = PostgresPool(self._settings, self._statements)
        # The (data, version) that this process last wrote, for keys that it may write again.
        self._cache: dict[tuple[str, str], tuple[bytes, bytes]] = {}
        # The bytes added since the cache was last cleared, which bound its size.
        self._cache_bytes = 0
        # The server's time in the latest reply, and the monotonic time at which that arrived.
        self._clock_sample: tuple[float, float] | None = None
        self._write_counter = itertools.count()
        self._is_timeline_readable = True

    def __repr__(self) -> str:
        return f"<PostgresStore {self._settings.address}>"

    def update[S, E, R](
        self,
        table: Table[S],
        key: str,
        reducer: Reducer[S, E, R],
        event: E,
        linked_row: LinkedRow | None = None,
    ) -> R:
        start_time = time.monotonic()
        snapshot = self._predict_row(table, key)
        is_predicted = snapshot is not None
        for conflict_count in itertools.count():
            snapshot = snapshot or self._read_row(table, key)
            data = snapshot.data
            try:
                old_value = table.default if data is None else decode_value(table, key, data)
                new_value, result = reducer(old_value, event, snapshot.now)
                is_deleting_absent_key = new_value is None and data is None
                is_changed = new_value is not old_value and not is_deleting_absent_key
            except Exception:
                if not is_predicted:
                    raise
                is_changed = False
            if is_changed:
                row = None if new_value is None else encode_row(table, new_value, snapshot.now)
                is_written, snapshot = self._write_row(table, key, snapshot, row, linked_row)
                if is_written:
                    break
            elif is_predicted:
                # A prediction can show that a write is likely, but never that none is needed.
                snapshot = None
            else:
                break
            is_predicted = False
            if conflict_count > 1:
                self._back_off(key, time.monotonic() - start_time)
                snapshot = None
        return result

    def items[S](self, table: Table[S]) -> list[tuple[str, S]]:
        rows = self._query(self._statements.read_all, [table.name])
        return [(key.decode(), decode_value(table, key.decode(), data)) for key, data in rows]

    def scan[S](
        self, table: Table[S], labels: Collection[str], since: float = -math.inf
    ) -> Iterator[tuple[str, S]]:
        return scan_pages(table, labels, since, self._read_page)

    def get_identity(self) -> StoreIdentity:
        # The timeline is read after the record, so a failover before that read is always detected.
        record = self.update(IDENTITY, IDENTITY_KEY, get_value, None)
        timeline = self._read_timeline()
        if record is None or timeline not in (None, record.timeline):
            record = self.update(IDENTITY, IDENTITY_KEY, _record_timeline, timeline)
        return StoreIdentity(record.id, record.data_lost_at)

    def _read_timeline(self) -> str | None:
        """Return None if the server is a standby, or does not reveal its timeline."""
        timeline: str | None = None
        try:
            if self._is_timeline_readable:
                timeline = self._query(READ_TIMELINE)[0][0]
        except PostgresError as error:
            if not (error.sqlstate or "").startswith(_UNSUPPORTED_SQLSTATE_CLASSES):
                raise
            self._is_timeline_readable = False
        return timeline

    def _read_page(self, table: Table[Any], labels: list[str], cursor: ScanCursor) -> list[PageRow]:
        parameters = (
            table.name,
            msgspec.json.encode(labels).decode(),
            cursor.timestamp,
            cursor.key.encode(),
        )
        rows = self._query(self._statements.read_page, parameters)
        return [(timestamp, key.decode(), data) for timestamp, key, data in rows]

    def _predict_row(self, table: Table[Any], key: str) -> _RowSnapshot | None:
        if self._clock_sample is None:
            return None
        server_time, received_at = self._clock_sample
        if (age := time.monotonic() - received_at) > _MAX_CLOCK_SAMPLE_AGE_SECONDS:
            return None
        return _RowSnapshot(server_time + age, *self._cache.get((table.name, key), (None, None)))

    def _read_row(self, table: Table[Any], key: str) -> _RowSnapshot:
        rows = self._query(self._statements.read, (table.name, key.encode()))
        return self._observe_reply(table, key, rows[0])

    def _write_row(
        self,
        table: Table[Any],
        key: str,
        expected: _RowSnapshot,
        row: EncodedRow | None,
        linked_row: LinkedRow | None,
    ) -> tuple[bool, _RowSnapshot | None]:
        """Store `row`, or delete the key, if its version is still that of `expected`.

        Returns:
            Whether it wrote, and otherwise the current row if the reply includes that.
        """
        version = os.urandom(12)
        deadline = expected.now + self._settings.timeout
        parameters: list[object] = [
            table.name,
            key.encode(),
            deadline,
            table.durable and table.synced,
        ]
        if row:
            parameters += version, *row
        if expected.version:
            parameters.append(expected.version)
        operation: WriteOperation = "update" if expected.version else "insert"
        statement = self._statements.writes[operation if row else "delete"]
        if row and linked_row:
            statement = self._statements.linked_writes[operation]
            encoded = encode_row(linked_row.table, linked_row.value, expected.now)
            parameters += linked_row.table.name, linked_row.key.encode(), *encoded
        try:
            reply = self._pool.execute(statement, parameters)[0]
        except PostgresError as error:
            # A write is never resent, because it may have been applied and since overwritten.
            if error.is_timeout or error.sqlstate or self._read_row(table, key).version != version:
                raise
            return True, None
        snapshot = self._observe_reply(table, key, reply)
        if not reply[3]:
            # The reply predates a concurrent write if the statement had to wait for that.
            return False, None if snapshot.version == expected.version else snapshot
        if row:
            self._cache_row(table, key, row, version)
        if next(self._write_counter) % _WRITES_PER_SWEEP == 0:
            with suppress(PostgresError):
                self._pool.execute(self._statements.sweep)
        return True, None

    def _observe_reply(self, table: Table[Any], key: str, reply: Row) -> _RowSnapshot:
        snapshot = _RowSnapshot(*reply[:3])
        self._clock_sample = snapshot.now, time.monotonic()
        cached = self._cache.get((table.name, key))
        if cached and cached[1] != snapshot.version:
            self._cache.pop((table.name, key), None)
        return snapshot

    def _cache_row(self, table: Table[Any], key: str, row: EncodedRow, version: bytes) -> None:
        # Other rows are rarely written again, and may contain secrets.
        is_unsettled = row.label is not None and row.expires_at is None
        if is_unsettled or not table.durable:
            self._cache[table.name, key] = row.data, version
            self._cache_bytes += len(row.data) + _CACHE_ENTRY_OVERHEAD_BYTES
            if self._cache_bytes > _MAX_CACHE_BYTES:
                self._cache_bytes = 0
                self._cache.clear()

    def _query(self, statement: str, parameters: Sequence[object] = ()) -> list[Row]:
        """Run a read, and repeat it once if its connection was broken."""
        try:
            return self._pool.execute(statement, parameters)
        except PostgresError as error:
            if error.is_timeout or error.sqlstate:
                raise
        return self._pool.execute(statement, parameters)

    def _back_off(self, key: str, elapsed_seconds: float) -> None:
        if elapsed_seconds > _UPDATE_TIMEOUT_SECONDS:
            cause = f"writing {key} timed out after {elapsed_seconds:.0f} s"
            raise self._pool.create_error(cause, is_timeout=True)
        time.sleep(SystemRandom().uniform(0, min(elapsed_seconds, _MAX_CONFLICT_BACKOFF_SECONDS)))


def _record_timeline(
    record: IdentityRecord | None, timeline: str | None, now: float
) -> tuple[IdentityRecord, IdentityRecord]:
    if record is None:
        record = IdentityRecord(generate_store_id(), timeline=timeline)
    elif timeline not in (None, record.timeline):
        data_lost_at = now if record.timeline else record.data_lost_at
        record = msgspec.structs.replace(record, timeline=timeline, data_lost_at=data_lost_at)
    return record, record
