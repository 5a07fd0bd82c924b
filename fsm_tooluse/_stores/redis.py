"""A store in Redis, shared by the processes of many machines.

Reducers run in Python. An update that changes nothing is one read. An update with one of the
table's `event_types` is one append to the value's event log. Any other update is a read and a
compare-and-swap, which is retried if another writer changed the value in between.
"""

import itertools
import math
import time
from collections.abc import Collection, Iterator
from contextlib import contextmanager, suppress
from random import SystemRandom
from typing import Any, NamedTuple

from fsm_tooluse._forks import register_fork_reset
from fsm_tooluse._policy.store import (
    LinkedRow,
    Reducer,
    StoreIdentity,
    StoreUnavailableError,
    Table,
    get_value,
    swap_value,
)
from fsm_tooluse._stores.event_log import FoldedLog, encode_event, fold_log
from fsm_tooluse._stores.identity import IDENTITY, IDENTITY_KEY
from fsm_tooluse._stores.paging import PageRow, ScanCursor, scan_pages
from fsm_tooluse._stores.redis_connection import (
    AppendWrite,
    RedisConnection,
    RedisError,
    RedisSettings,
    ScriptReply,
    SwapWrite,
    WriteOptions,
)
from fsm_tooluse._stores.redis_identity import (
    apply_observation,
    create_identity,
    load_marker,
    observe_server,
)
from fsm_tooluse._stores.redis_index import encode_member, read_index_page
from fsm_tooluse._stores.value_codec import encode_value

# Redis keeps all data in memory, so only an index entry can make a value permanent.
_MAX_LIFETIME_SECONDS = 400 * 86400
_MAX_CACHED_VALUE_COUNT = 10_000
# An append compacts only the events that its writer has read. So a longer log is also compacted
# by reads, and a much longer one by an additional round trip.
_COMPACT_ON_READ_LENGTH = 4
_FORCED_COMPACTION_LENGTH = 32
_MGET_BATCH_SIZE = 200
_MAX_CONFLICT_BACKOFF_SECONDS = 0.05
_UPDATE_TIMEOUT_SECONDS = 10.0


class _CachedValue(NamedTuple):
    """A key's log, with the time of that reply on the server's clock and the monotonic clock."""

    log: FoldedLog
    server_time: float
    received_at: float

    def estimate_server_time(self) -> float:
        return self.server_time + time.monotonic() - self.received_at


class RedisStore:
    durable = True

    def __init__(self, url: str) -> None:
        """Do not connect yet: a program must be able to start while Redis is unavailable."""
        self._settings = RedisSettings(url)
        self._cache: dict[tuple[str, str], _CachedValue] = {}
        self.reset()
        register_fork_reset(self)

    def reset(self) -> None:
        self._idle_connections: list[RedisConnection] = []

    def __repr__(self) -> str:
        return f"<RedisStore {self._settings.address}>"

    def update[S, E, R](
        self,
        table: Table[S],
        key: str,
        reducer: Reducer[S, E, R],
        event: E,
        linked_row: LinkedRow | None = None,
    ) -> R:
        if linked_row:
            self.update(linked_row.table, linked_row.key, swap_value, linked_row.value)
        # A cached value can show that a write is likely, but never that none is needed.
        if cached := self._cache.get((table.name, key)):
            new_value, result = reducer(cached.log.value, event, cached.estimate_server_time())
            if new_value is cached.log.value:
                cached = None
        start_time = time.monotonic()
        for conflict_count in itertools.count():
            if cached is None:
                cached = self._read_value(table, key)
                new_value, result = reducer(cached.log.value, event, cached.server_time)
                if new_value is cached.log.value:
                    break
            if event_line := encode_event(table, reducer, event):
                if (reply := self._append_event(table, key, cached, event_line)).is_written:
                    return self._apply_appended_event(table, key, reply, reducer, event)
            else:
                new_data = b"" if new_value is None else encode_value(new_value)
                swap = SwapWrite(cached.log.data, new_data)
                if self._write_value(table, key, cached, swap, new_value).is_written:
                    break
            cached = None
            if (elapsed := time.monotonic() - start_time) > _UPDATE_TIMEOUT_SECONDS:
                raise self._create_error(f"writing {key} timed out after {elapsed:.0f} s")
            if conflict_count:
                time.sleep(SystemRandom().uniform(0, min(elapsed, _MAX_CONFLICT_BACKOFF_SECONDS)))
        return result

    def items[S](self, table: Table[S]) -> list[tuple[str, S]]:
        index_key = self._get_index_key(table)
        rows: list[tuple[str, bytes | None]] = []
        with self._acquire_connection() as connection:
            members = connection.execute_command("ZRANGE", index_key, 0, -1)
            for keys in itertools.batched(
                map(bytes.decode, members), _MGET_BATCH_SIZE, strict=False
            ):
                values = connection.execute_command("MGET", *(f"{index_key}:{key}" for key in keys))
                rows += zip(keys, values, strict=True)
        return [(key, fold_log(table, key, data, None).value) for key, data in rows if data]

    def scan[S](
        self, table: Table[S], labels: Collection[str], since: float = -math.inf
    ) -> Iterator[tuple[str, S]]:
        for key, value in scan_pages(table, labels, since, self._read_page):
            # The label may have changed between reading the index and reading the value.
            if table.get_index_entry and table.get_index_entry(value).label in labels:
                yield key, value

    def get_identity(self) -> StoreIdentity:
        # The server is observed after the read, so a restart before the read is always detected.
        record = self.update(IDENTITY, IDENTITY_KEY, get_value, None)
        with self._acquire_connection() as connection:
            observation = observe_server(connection, record)
        if record is None or not observation.is_unchanged():
            # A new id's marker precedes its record. A lost marker follows the record of the loss.
            new_record = create_identity(observation.server)
            if record is None:
                self._load_marker(new_record.id)
            record = self.update(
                IDENTITY, IDENTITY_KEY, apply_observation, (observation, new_record)
            )
            self._load_marker(record.id)
        return StoreIdentity(record.id, record.data_lost_at)

    def _load_marker(self, store_id: str) -> None:
        with self._acquire_connection() as connection:
            load_marker(connection, store_id)

    def _read_page(self, table: Table[Any], labels: list[str], cursor: ScanCursor) -> list[PageRow]:
        index_key = self._get_index_key(table)
        with self._acquire_connection() as connection:
            positions = read_index_page(connection, index_key, labels, cursor)
            keys = [f"{index_key}:{position.key}" for position in positions]
            values = connection.execute_command("MGET", *keys) if keys else []
        return [(*position, data) for position, data in zip(positions, values, strict=True)]

    def _read_value(self, table: Table[Any], key: str) -> _CachedValue:
        cached = self._cache.get((table.name, key))
        if cached and cached.log.data.count(b"\n") > _COMPACT_ON_READ_LENGTH:
            reply = self._append_event(table, key, cached, b"")
        else:
            with self._acquire_connection() as connection:
                reply = connection.read_value(self._get_index_key(table), key)
        return self._cache_reply(table, key, reply)

    def _apply_appended_event[S, E, R](
        self, table: Table[S], key: str, reply: ScriptReply, reducer: Reducer[S, E, R], event: E
    ) -> R:
        """Return the result of this process's event, which is the last line of `reply`."""
        earlier_data, _, event_line = reply.data.rpartition(b"\n")
        cached = self._cache_reply(table, key, reply._replace(data=earlier_data))
        new_value, result = reducer(cached.log.value, event, reply.server_time)
        value = table.default if new_value is None else new_value
        cached = cached._replace(log=FoldedLog(reply.data, value, event_line))
        self._cache[table.name, key] = cached
        if earlier_data.count(b"\n") >= _FORCED_COMPACTION_LENGTH:
            # The event is stored, so its result must be returned even if compaction fails.
            with suppress(StoreUnavailableError):
                self._append_event(table, key, cached, b"")
        return result

    def _append_event(
        self, table: Table[Any], key: str, cached: _CachedValue, event_line: bytes
    ) -> ScriptReply:
        """Compact the events in `cached`, and append `event_line` unless it is empty."""
        _, value, last_line = cached.log
        snapshot = encode_value(value) if last_line else b""
        write = AppendWrite(last_line, snapshot, event_line)
        return self._write_value(table, key, cached, write, value)

    def _write_value(
        self,
        table: Table[Any],
        key: str,
        cached: _CachedValue,
        write: SwapWrite | AppendWrite,
        value: Any,
    ) -> ScriptReply:
        if table.get_index_entry is None:
            options = WriteOptions(table.lifetime or _MAX_LIFETIME_SECONDS, None)
        elif value is None:
            options = WriteOptions(None, b"")
        else:
            label, timestamp, lifetime = table.get_index_entry(value)
            options = WriteOptions(lifetime, encode_member(label, timestamp, key))
        now = cached.estimate_server_time()
        with self._acquire_connection() as connection:
            return connection.write_value(self._get_index_key(table), key, options, now, write)

    def _cache_reply(self, table: Table[Any], key: str, reply: ScriptReply) -> _CachedValue:
        received_at = time.monotonic()
        previous = self._cache.get((table.name, key))
        log = fold_log(table, key, reply.data, previous.log if previous else None)
        cached = _CachedValue(log, reply.server_time, received_at)
        # Keys of other tables are rarely written twice, and their values contain secrets.
        if table.event_types:
            if previous is None and len(self._cache) >= _MAX_CACHED_VALUE_COUNT:
                self._cache.clear()
            self._cache[table.name, key] = cached
        return cached

    def _get_index_key(self, table: Table[Any]) -> str:
        """Return the key of the sorted set that lists the table's keys. It is also their prefix."""
        return f"{self._settings.prefix}:{table.name}"

    @contextmanager
    def _acquire_connection(self) -> Iterator[RedisConnection]:
        try:
            connection = self._idle_connections.pop()
        except IndexError:
            connection = RedisConnection(self._settings)
        try:
            yield connection
        except (RedisError, OSError) as error:
            # The idle connections may be broken too, and each would cost a timeout to detect it.
            self._idle_connections.clear()
            raise self._create_error(str(error)) from None
        # After any exception the connection is dropped, because it may have an unread reply.
        self._idle_connections.append(connection)

    def _create_error(self, cause: str) -> StoreUnavailableError:
        return StoreUnavailableError(f"cannot use the store {self._settings.address}: {cause}")
