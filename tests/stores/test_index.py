"""The contract of indexed tables: scan order, labels, lifetimes and eviction."""

import dataclasses
import itertools

import pytest
from hypothesis import HealthCheck, given, settings
from hypothesis import strategies as st

from fsm_tooluse._policy.clock import Clock
from fsm_tooluse._policy.store import IndexEntry, Table, get_value, swap_value
from fsm_tooluse._stores import open_store
from tests.stores.concurrency import wait_until

# Each value is its own index entry. The table's lifetime must have no effect.
ENTRIES = Table(
    "entries.v1",
    IndexEntry,
    None,
    lifetime=0.001,
    synced=False,
    get_index_entry=lambda entry: entry,
)
LABELS = st.sampled_from(["a", "a:b", "ab", ""])
KEYS = st.sampled_from(["a", "B", "", "a:b", "é", "東京", "a\0"])
TIMESTAMPS = st.sampled_from([-2.5, -1.0, 0.0, 1.0, 1.8e9 + 1e-6, 1.8e9])

_example_ids = itertools.count()


@pytest.fixture
def store(store_target):
    return open_store(store_target, Clock())


def scan_keys(store, *labels, table=ENTRIES):
    return [key for key, _ in store.scan(table, labels)]


@pytest.mark.integration
@settings(max_examples=30, suppress_health_check=[HealthCheck.function_scoped_fixture])
@given(
    st.lists(st.tuples(KEYS, st.none() | st.builds(IndexEntry, LABELS, TIMESTAMPS, st.none()))),
    st.lists(LABELS),
)
def test_scan_matches_sorted_dict(store, writes, labels):
    table = dataclasses.replace(ENTRIES, name=f"model{next(_example_ids)}.v1")
    for key, entry in writes:
        store.update(table, key, swap_value, entry)
    expected = [item for item in dict(writes).items() if item[1] and item[1].label in labels]
    expected.sort(key=lambda item: (item[1].timestamp, item[0]))
    assert list(store.scan(table, labels)) == expected


@pytest.mark.integration
def test_scan_yields_each_key_once_while_values_are_relabelled(store):
    keys = [f"{number:03}" for number in range(350)]
    for number, key in enumerate(keys):
        store.update(ENTRIES, key, swap_value, IndexEntry("ab"[number % 2], number // 150, None))
    scanned_keys = []
    for key, entry in store.scan(ENTRIES, ["a", "b"]):
        if not scanned_keys:
            store.update(ENTRIES, keys[-1], swap_value, None)
            store.update(ENTRIES, keys[-2], swap_value, IndexEntry("c", 2, None))
        scanned_keys.append(key)
        store.update(ENTRIES, key, swap_value, entry._replace(label="b"))
    assert scanned_keys == keys[:-2]
    assert scan_keys(store, "a") == []


def test_entry_lifetime_replaces_table_lifetime(store):
    lifetimes = {"made_permanent": [0.05, None], "huge": [1e300], "long": [600]}
    for key, history in (lifetimes | {"zero": [0], "made_short": [None, 0.06]}).items():
        for lifetime in history:
            store.update(ENTRIES, key, swap_value, IndexEntry("a", 0, lifetime))
    wait_until(lambda: store.update(ENTRIES, "made_short", get_value, None) is None)
    assert scan_keys(store, "a") == sorted(lifetimes) == sorted(dict(store.items(ENTRIES)))


def test_synced_and_unsynced_tables_share_data(store):
    tables = [Table("texts.v1", int, 0, synced=number % 2 == 0) for number in range(4)]
    previous = [store.update(table, "key", swap_value, n) for n, table in enumerate(tables, 1)]
    assert previous == [0, 1, 2, 3]


def test_memory_store_evicts_only_values_with_finite_lifetime(clock):
    store = open_store(None, clock)
    table = dataclasses.replace(ENTRIES, capacity=2)
    for key, lifetime in zip("abcdefb", [None, 60, None, 60, None, 60, 60], strict=True):
        store.update(table, key, swap_value, IndexEntry("a", 0, lifetime))
    assert scan_keys(store, "a") == list("abcef")


def test_scan_starts_at_since(store):
    for index in range(4):
        store.update(ENTRIES, f"key-{index}", swap_value, IndexEntry("a", float(index), None))
    assert [key for key, _ in store.scan(ENTRIES, ["a"], 2.0)] == ["key-2", "key-3"]
