"""The default store, for one process."""

import math
import threading
from collections import OrderedDict, defaultdict
from collections.abc import Collection, Iterator
from typing import Any

from fsm_tooluse._forks import register_fork_reset
from fsm_tooluse._policy.clock import Clock
from fsm_tooluse._policy.store import (
    IndexEntry,
    LinkedRow,
    Reducer,
    StoreIdentity,
    Table,
    swap_value,
)
from fsm_tooluse._stores.identity import generate_store_id

# (value, expires_at, index entry)
type _Row = tuple[Any, float, IndexEntry | None]


class _MemoryTable:
    def __init__(self) -> None:
        self.rows: dict[str, _Row] = {}
        self.timestamps_by_label: dict[str, dict[str, float]] = defaultdict(dict)
        # The expiry time of each key that may be evicted. The least recently written is first.
        self._evictable: OrderedDict[str, float] = OrderedDict()
        # The value and expiry time that stand for each evicted row. The oldest is first.
        self.tombstones: OrderedDict[str, tuple[Any, float]] = OrderedDict()

    def delete_row(self, key: str) -> None:
        if row := self.rows.pop(key, None):
            self._evictable.pop(key, None)
            if entry := row[2]:
                del self.timestamps_by_label[entry.label][key]
        elif self.tombstones:
            self.tombstones.pop(key, None)

    def write_row[S](self, table: Table[S], key: str, value: S, now: float) -> None:
        entry = None
        lifetime = table.lifetime
        if table.get_index_entry:
            entry = table.get_index_entry(value)
            lifetime = entry.lifetime
            self.delete_row(key)
            self.timestamps_by_label[entry.label][key] = entry.timestamp
        expires_at = math.inf if lifetime is None else now + lifetime
        self.rows[key] = value, expires_at, entry
        evictable = self._evictable
        if entry is None or lifetime is not None:
            evictable[key] = expires_at
            evictable.move_to_end(key)
        capacity = table.capacity or math.inf
        while evictable and (len(evictable) > capacity or next(iter(evictable.values())) <= now):
            self._evict_row(table, next(iter(evictable)), now)

    def _evict_row(self, table: Table[Any], key: str, now: float) -> None:
        value, expires_at, _ = self.rows[key]
        self.delete_row(key)
        tombstones = self.tombstones
        if expires_at > now and table.get_tombstone and (tombstone := table.get_tombstone(value)):
            tombstones[key] = tombstone, expires_at
        while tombstones and next(iter(tombstones.values()))[1] <= now:
            tombstones.popitem(last=False)


class MemoryStore:
    durable = False

    def __init__(self, clock: Clock) -> None:
        self._clock = clock
        self.reset()
        # A forked child that inherited held calls could run one a second time.
        register_fork_reset(self)

    def reset(self) -> None:
        self._lock = threading.Lock()
        self._tables: dict[str, _MemoryTable] = defaultdict(_MemoryTable)
        self._identity = StoreIdentity(generate_store_id(), None)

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
        with self._lock:
            now = self._clock.now()
            memory_table = self._tables[table.name]
            row = memory_table.rows.get(key) or memory_table.tombstones.get(key)
            old_value = row[0] if row and row[1] > now else table.default
            new_value, result = reducer(old_value, event, now)
            if new_value is not old_value:
                if new_value is None:
                    memory_table.delete_row(key)
                else:
                    memory_table.write_row(table, key, new_value, now)
            return result

    def items[S](self, table: Table[S]) -> list[tuple[str, S]]:
        with self._lock:
            now = self._clock.now()
            rows = self._tables[table.name].rows.items()
            return [(key, value) for key, (value, expires_at, _) in rows if expires_at > now]

    def scan[S](
        self, table: Table[S], labels: Collection[str], since: float = -math.inf
    ) -> Iterator[tuple[str, S]]:
        with self._lock:
            memory_table = self._tables[table.name]
            indexes = [memory_table.timestamps_by_label[label].copy() for label in set(labels)]
        positions = (
            (time, key) for index in indexes for key, time in index.items() if time >= since
        )
        for _, key in sorted(positions):
            with self._lock:
                value, expires_at, entry = memory_table.rows.get(key, (None, 0.0, None))
            if entry and entry.label in labels and expires_at > self._clock.now():
                yield key, value

    def get_identity(self) -> StoreIdentity:
        return self._identity
