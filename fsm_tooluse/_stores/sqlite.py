"""A store in one SQLite file, shared by the processes of one machine."""

import atexit
import itertools
import math
import os
import sqlite3
import threading
from collections.abc import Callable, Collection, Iterator
from pathlib import Path
from typing import Any
from weakref import WeakSet

from fsm_tooluse._policy.clock import Clock
from fsm_tooluse._policy.store import (
    LinkedRow,
    Reducer,
    StoreIdentity,
    StoreUnavailableError,
    Table,
)
from fsm_tooluse._stores.identity import load_identity
from fsm_tooluse._stores.paging import PAGE_SIZE, PageRow, ScanCursor, scan_pages
from fsm_tooluse._stores.sqlite_file import is_busy, open_database
from fsm_tooluse._stores.sqlite_wal import WalTruncator
from fsm_tooluse._stores.value_codec import EncodedRow, decode_value, encode_row

# The lock timeout in seconds, by `Table.durable`. Breakers and limits can fall back to local state.
_LOCK_TIMEOUTS = {True: 10.0, False: 2.0}
# A reducer runs again if its `now` is older than this when the write lock is acquired.
_MAX_REDUCER_LAG_SECONDS = 0.001
# Each write adds at most two rows, so sweeps remove expired rows faster than they accumulate.
_WRITES_PER_SWEEP = 128
_SWEEP_STATEMENT = f"""
    DELETE FROM fsm_tooluse WHERE (kind, key) IN (
        SELECT kind, key FROM fsm_tooluse WHERE expires <= ? LIMIT {4 * _WRITES_PER_SWEEP}
    )
"""
_UPSERT_STATEMENT = """
    INSERT INTO fsm_tooluse VALUES (?, ?, ?, ?, ?, ?)
    ON CONFLICT (kind, key) DO UPDATE SET (value, expires, label, timestamp) = (
        excluded.value, excluded.expires, excluded.label, excluded.timestamp
    )
"""
_ROW_QUERY = "SELECT value, expires, label FROM fsm_tooluse WHERE kind = ? AND key = ?"
_UNEXPIRED_ROWS = "FROM fsm_tooluse WHERE kind = ? AND (expires IS NULL OR expires > ?)"
_LABEL_QUERY = f"""
    SELECT timestamp, key, value {_UNEXPIRED_ROWS} AND label = ? AND (timestamp, key) > (?, ?)
"""


class SQLiteStore:
    durable = True

    def __init__(self, path: str | os.PathLike[str], clock: Clock) -> None:
        """Raise ValueError now, not during the first call, if `path` cannot be a store."""
        self.path = Path(path).expanduser().resolve()
        self._path_text = str(self.path)
        self._clock = clock
        self._lock = threading.Lock()
        self._connection: sqlite3.Connection | None = None
        self._connection_timeout: float | None = None
        self._is_connection_synced: bool | None = None
        self._inode = 0
        self._write_counter = itertools.count()
        self._wal_truncator = WalTruncator()
        with _fork_lock:
            _stores.add(self)
        try:
            self._use_connection(False, lambda _: None)
        except StoreUnavailableError as error:
            if not is_busy(error.__cause__):
                raise ValueError(str(error)) from None

    def __repr__(self) -> str:
        return f"<SQLiteStore {self.path}>"

    def update[S, E, R](
        self,
        table: Table[S],
        key: str,
        reducer: Reducer[S, E, R],
        event: E,
        linked_row: LinkedRow | None = None,
    ) -> R:
        return self._use_connection(
            table.durable,
            lambda connection: self._apply_reducer(
                connection, table, key, reducer, event, linked_row
            ),
        )

    def items[S](self, table: Table[S]) -> list[tuple[str, S]]:
        rows = self._query(f"SELECT key, value {_UNEXPIRED_ROWS}", [table.name, self._clock.now()])
        return [(key, decode_value(table, key, data)) for key, data in rows]

    def scan[S](
        self, table: Table[S], labels: Collection[str], since: float = -math.inf
    ) -> Iterator[tuple[str, S]]:
        return scan_pages(table, labels, since, self._read_page)

    def get_identity(self) -> StoreIdentity:
        return load_identity(self)

    def _read_page(self, table: Table[Any], labels: list[str], cursor: ScanCursor) -> list[PageRow]:
        # SQLite merges the ordered index ranges of a compound query, and stops at the limit.
        query = "UNION ALL".join([_LABEL_QUERY] * len(labels))
        query += f"ORDER BY timestamp, key LIMIT {PAGE_SIZE}"
        now = self._clock.now()
        parameters = [item for label in labels for item in (table.name, now, label, *cursor)]
        return self._query(query, parameters)

    def _query(self, query: str, parameters: list[Any]) -> list[Any]:
        return self._use_connection(
            True, lambda connection: connection.execute(query, parameters).fetchall()
        )

    def _apply_reducer[S, E, R](
        self,
        connection: sqlite3.Connection,
        table: Table[S],
        key: str,
        reducer: Reducer[S, E, R],
        event: E,
        linked_row: LinkedRow | None,
    ) -> R:
        # Most updates change nothing, and need no write lock.
        old_row = connection.execute(_ROW_QUERY, (table.name, key)).fetchone()
        now = self._clock.now()
        old_value = _decode_row(table, key, old_row, now)
        new_value, result = reducer(old_value, event, now)
        if new_value is old_value:
            return result
        self._configure_write(connection, table)
        with connection:
            connection.execute("BEGIN IMMEDIATE")
            locked_row = connection.execute(_ROW_QUERY, (table.name, key)).fetchone()
            locked_at = self._clock.now()
            if locked_row != old_row or locked_at - now > _MAX_REDUCER_LAG_SECONDS:
                old_row = locked_row
                now = locked_at
                old_value = _decode_row(table, key, old_row, now)
                new_value, result = reducer(old_value, event, now)
                if new_value is old_value:
                    return result
            if linked_row:
                encoded = encode_row(linked_row.table, linked_row.value, now)
                self._write_row(connection, linked_row.table, linked_row.key, encoded)
            row = None if new_value is None else encode_row(table, new_value, now)
            self._write_row(connection, table, key, row)
            swept_count = self._sweep_if_due(connection, now)
        if old_row and table.durable:
            # A value that keeps its label and has no expiry belongs to a running call.
            is_renewal = row and row.label and (row.expires_at, row.label) == (None, old_row[2])
            is_urgent = table.is_erasure_urgent and not is_renewal
            self._wal_truncator.request_truncation(connection, is_urgent=is_urgent)
        elif swept_count:
            self._wal_truncator.request_truncation(connection, is_urgent=False)
        self._wal_truncator.start_timer_if_pending(self._handle_wal_timer)
        return result

    def _configure_write(self, connection: sqlite3.Connection, table: Table[Any]) -> None:
        """Only a write waits for a lock or a sync, so a read accepts any settings."""
        if (timeout := _LOCK_TIMEOUTS[table.durable]) != self._connection_timeout:
            connection.execute(f"PRAGMA busy_timeout = {timeout * 1000:.0f}")
            self._connection_timeout = timeout
        if (is_synced := table.durable and table.synced) != self._is_connection_synced:
            connection.execute(f"PRAGMA synchronous = {'FULL' if is_synced else 'NORMAL'}")
            self._is_connection_synced = is_synced

    def _write_row(
        self, connection: sqlite3.Connection, table: Table[Any], key: str, row: EncodedRow | None
    ) -> None:
        if row is None:
            statement = "DELETE FROM fsm_tooluse WHERE kind = ? AND key = ?"
            connection.execute(statement, (table.name, key))
        else:
            connection.execute(_UPSERT_STATEMENT, (table.name, key, *row))

    def _sweep_if_due(self, connection: sqlite3.Connection, now: float) -> int:
        """Delete a batch of expired rows once in `_WRITES_PER_SWEEP` calls, and return its size."""
        if next(self._write_counter) % _WRITES_PER_SWEEP:
            return 0
        return connection.execute(_SWEEP_STATEMENT, (now,)).rowcount

    def _handle_wal_timer(self) -> None:
        with self._lock:
            self._wal_truncator.handle_timer()
            # It does not reconnect, which could create a deleted file again.
            if self._connection:
                self._truncate_wal_if_pending()
                self._wal_truncator.start_timer_if_pending(self._handle_wal_timer)

    def _truncate_wal_if_pending(self) -> None:
        if self._connection:
            self._wal_truncator.truncate_if_pending(self._connection)

    def _use_connection[R](self, durable: bool, operation: Callable[[sqlite3.Connection], R]) -> R:
        """Call `operation` under the lock. Raise StoreUnavailableError."""
        if not self._lock.acquire(timeout=_LOCK_TIMEOUTS[durable]):
            raise StoreUnavailableError(f"cannot use the store {self.path}: it is locked")
        try:
            return operation(self._prepare_connection(durable))
        except (sqlite3.Error, OSError) as error:
            raise StoreUnavailableError(f"cannot use the store {self.path}: {error}") from error
        finally:
            self._lock.release()

    def _prepare_connection(self, durable: bool) -> sqlite3.Connection:
        """Reconnect if the file was deleted or replaced, so that all processes use the same one."""
        try:
            inode = os.stat(self._path_text).st_ino
        except FileNotFoundError:
            inode = None
        if self._connection is None or inode != self._inode:
            self._close_connection()
            self._connection = open_database(self.path, _LOCK_TIMEOUTS[durable])
            self._inode = inode or os.stat(self.path).st_ino
        return self._connection

    def _close_connection(self) -> None:
        if connection := self._connection:
            self._connection = None
            self._connection_timeout = None
            self._is_connection_synced = None
            connection.close()


def _decode_row[S](table: Table[S], key: str, row: tuple[Any, ...] | None, now: float) -> S:
    """Return the value in a row of `_ROW_QUERY`, or the default if it is absent or expired."""
    if row is None or (row[1] is not None and row[1] <= now):
        return table.default
    return decode_value(table, key, row[0])


# SQLite tracks file locks per process. A child that inherited a connection would assume that it
# held them, even on a new connection, and lose its writes after its parent exited. So every
# connection is closed before a fork.
_stores: WeakSet[SQLiteStore] = WeakSet()
_fork_lock = threading.Lock()
_locked_stores: list[SQLiteStore] = []


def _lock_stores() -> None:
    _fork_lock.acquire()
    for store in list(_stores):
        store._lock.acquire()
        _locked_stores.append(store)
        store._truncate_wal_if_pending()
        store._close_connection()


def _unlock_stores(*, in_child: bool) -> None:
    while _locked_stores:
        store = _locked_stores.pop()
        if in_child:
            store._lock = threading.Lock()
            store._wal_truncator = WalTruncator()
        else:
            store._lock.release()
    _fork_lock.release()


@atexit.register
def _truncate_pending_wals() -> None:
    for store in list(_stores):
        if store._lock.acquire(timeout=_LOCK_TIMEOUTS[False]):
            store._truncate_wal_if_pending()
            store._lock.release()


if hasattr(os, "register_at_fork"):
    os.register_at_fork(
        before=_lock_stores,
        after_in_parent=lambda: _unlock_stores(in_child=False),
        after_in_child=lambda: _unlock_stores(in_child=True),
    )
