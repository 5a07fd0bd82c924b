"""Replaced, deleted and expired values must not remain in the SQLite store's files."""

import random
import sqlite3
import subprocess
import sys
from contextlib import closing
from threading import current_thread

import pytest

from fsm_tooluse._policy.store import IndexEntry, Table, swap_value
from fsm_tooluse._stores import open_store
from tests.stores.concurrency import wait_until
from tests.support import ROOT

TEXTS = Table("texts.v1", str, "")
LABELLED_TEXTS = Table("labelled.v1", str, "", get_index_entry=lambda _: IndexEntry("a", 0, None))


@pytest.fixture
def path(tmp_path):
    return tmp_path / "state.db"


def has_secret(path):
    return any(b"hunter2" in file.read_bytes() for file in path.parent.glob("state.db*"))


@pytest.mark.parametrize("new_value", [None, "public"])
@pytest.mark.parametrize("repeat_count", [1, 5000])
def test_old_value_is_erased_before_update_returns(path, clock, new_value, repeat_count):
    store = open_store(path, clock)
    store.update(TEXTS, "key", swap_value, "hunter2" * repeat_count)
    assert has_secret(path)
    store.update(TEXTS, "key", swap_value, new_value)
    assert not has_secret(path)


@pytest.mark.integration
def test_erasure_that_is_not_urgent_runs_in_background(path, clock):
    store = open_store(path, clock)
    threads = []
    store._connection.set_trace_callback(
        lambda statement: "wal_checkpoint" in statement and threads.append(current_thread())
    )
    for value in "hunter2", "public":
        store.update(Table("texts.v1", str, "", is_erasure_urgent=False), "key", swap_value, value)
    wait_until(lambda: not has_secret(path))
    assert threads
    assert current_thread() not in threads


@pytest.mark.integration
def test_burst_of_writes_shares_truncations_and_is_erased(path, clock):
    store = open_store(path, clock)
    statements = []
    store._connection.set_trace_callback(statements.append)
    table = Table("texts.v1", str, "", synced=False)
    generator = random.Random(1)
    keys = [generator.randbytes(8).hex() for _ in range(500)]
    for key in keys:
        store.update(table, key, swap_value, "hunter2" * generator.randint(1, 200))
    for key in keys:
        store.update(table, key, swap_value, generator.choice([None, "public"]))
    wait_until(lambda: not has_secret(path), timeout_seconds=10)
    assert sum("wal_checkpoint" in statement for statement in statements) < 100


@pytest.mark.integration
def test_old_value_is_erased_after_reader_finishes(path, clock):
    store = open_store(path, clock)
    store.update(TEXTS, "key", swap_value, "hunter2")
    with closing(sqlite3.connect(path, isolation_level=None)) as reader:
        reader.execute("BEGIN")
        reader.execute("SELECT * FROM fsm_tooluse").fetchall()
        store.update(TEXTS, "key", swap_value, None)
        assert has_secret(path)
        reader.execute("COMMIT")
        wait_until(lambda: not has_secret(path))


@pytest.mark.integration
def test_expired_value_is_swept_and_erased(path, clock):
    store = open_store(path, clock)
    store.update(Table("texts.v1", str, "", lifetime=1), "key", swap_value, "hunter2")
    clock.advance(2)
    open_store(path, clock).update(TEXTS, "other", swap_value, "public")
    wait_until(lambda: not has_secret(path))


@pytest.mark.integration
def test_pending_truncation_runs_at_exit(path, clock):
    program = f"""
from fsm_tooluse._policy.clock import Clock
from {__name__} import LABELLED_TEXTS, open_store, swap_value
store = open_store({str(path)!r}, Clock())
for value in "hunter2", "public":
    store.update(LABELLED_TEXTS, "key", swap_value, value)
"""
    # SQLite itself deletes the log only when the last connection closes.
    store = open_store(path, clock)
    subprocess.run([sys.executable, "-c", program], check=True, cwd=ROOT)
    assert not has_secret(path)
    assert store.items(LABELLED_TEXTS) == [("key", "public")]
