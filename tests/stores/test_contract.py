"""The contract that every store implements."""

import itertools
import time

import pytest
from hypothesis import HealthCheck, given, settings
from hypothesis import strategies as st

from fsm_tooluse import Runtime
from fsm_tooluse._policy.clock import Clock
from fsm_tooluse._policy.store import EventType, LinkedRow, Table, get_value, swap_value
from fsm_tooluse._stores import open_store
from tests.stores.concurrency import run_concurrently, wait_until

TEXTS = Table("texts.v1", str, "")
COUNTS = Table("counts.v1", int, 0)

NUMBERS = st.integers(-3, 3) | st.just(2**70)

_example_ids = itertools.count()


def increment(count: int, amount: int, _now: float):
    return count + amount, count


LOGGED_COUNTS = Table(
    "logged.v1",
    int,
    0,
    lifetime=60,
    capacity=100,
    event_types=(EventType("increment", increment, int),),
)
REDUCERS = [increment, increment, increment, get_value, swap_value]


@pytest.fixture
def store(store_target):
    return open_store(store_target, Clock())


@pytest.mark.integration
@settings(max_examples=30, suppress_health_check=[HealthCheck.function_scoped_fixture])
@given(
    st.lists(
        st.tuples(
            st.sampled_from(["a", "A", "", "a:b", "*", "東京 ", "a\0"]), st.none() | st.text()
        )
    ),
    st.sampled_from([None, 100]),
)
def test_table_behaves_like_dict(store, writes, capacity):
    table = Table(f"model{next(_example_ids)}.v1", str | None, None, capacity=capacity)
    model = {}
    for key, value in writes:
        assert store.update(table, key, swap_value, value) == model.pop(key, None)
        if value is not None:
            model[key] = value
    assert dict(store.items(table)) == model


def test_tables_have_separate_keys_and_reads_create_none(store):
    store.update(TEXTS, "key", swap_value, "text")
    assert store.update(COUNTS, "key", get_value, None) == 0
    assert store.items(COUNTS) == []


@pytest.mark.integration
@pytest.mark.parametrize("table", [COUNTS, LOGGED_COUNTS], ids=["swap", "event_log"])
def test_concurrent_updates_are_each_applied_once(store, run_workers, table):
    def increment_repeatedly(_):
        return [store.update(table, "key", increment, 1) for _ in range(15)]

    previous_counts = run_workers(
        4, lambda _: list(itertools.chain(*run_concurrently(3, increment_repeatedly, threads=True)))
    )
    assert sorted(itertools.chain(*previous_counts)) == list(range(180))
    assert store.update(table, "key", get_value, None) == 180


@pytest.mark.integration
@settings(max_examples=30, suppress_health_check=[HealthCheck.function_scoped_fixture])
@given(st.lists(st.tuples(st.integers(0, 7), st.sampled_from(REDUCERS), NUMBERS), max_size=80))
def test_interleaved_store_instances_agree_on_every_value(store_target, store, steps):
    key = str(next(_example_ids))
    count = 0
    stores = [store, *(open_store(store_target or store, Clock()) for _ in range(7))]
    for store_index, reducer, number in steps:
        assert stores[store_index].update(LOGGED_COUNTS, key, reducer, number) == count
        count = reducer(count, number, 0)[0]
    assert dict(store.items(LOGGED_COUNTS)).get(key, 0) == count


def test_value_expires_after_lifetime(store):
    short_lived = Table("t.v1", str, "", lifetime=0.05)
    long_lived = Table("t.v1", str, "", lifetime=600)
    store.update(long_lived, "long_lived", swap_value, "x")
    store.update(short_lived, "short_lived", swap_value, "x")
    wait_until(lambda: store.update(short_lived, "short_lived", get_value, None) == "")
    assert store.items(short_lived) == [("long_lived", "x")]


def test_reducer_receives_current_time(store):
    before = time.time()
    now = store.update(COUNTS, "key", lambda count, _, now: (count + 1, now), None)
    assert before - 0.01 <= now <= time.time() + 0.01


def test_reducer_exception_changes_nothing_and_store_stays_usable(store):
    store.update(COUNTS, "key", increment, 1)
    with pytest.raises(TypeError):
        store.update(COUNTS, "key", increment, "one")
    assert store.update(COUNTS, "key", increment, 1) == 1


def test_large_values_and_many_keys_round_trip(store):
    large = 'é"\\' * 500_000
    store.update(TEXTS, "large", swap_value, large)
    assert store.update(TEXTS, "large", swap_value, None) == large
    table = Table("many.v1", int, 0, capacity=1000)
    for number in range(1, 451):
        store.update(table, str(number), swap_value, number)
    assert sorted(number for _, number in store.items(table)) == list(range(1, 451))


def test_memory_store_evicts_least_recently_written_keys(clock):
    store = open_store(None, clock)
    table = Table("few.v1", int, 0, capacity=2)
    for key in "abac":
        store.update(table, key, increment, 1)
    assert dict(store.items(table)) == {"a": 2, "c": 1}


@pytest.mark.integration
def test_forked_child_starts_with_empty_memory_store(clock):
    store = open_store(None, clock)
    store.update(TEXTS, "held", swap_value, "call")
    assert run_concurrently(1, lambda _: store.items(TEXTS)) == [[]]


@pytest.mark.parametrize(
    "invalid_target",
    [
        "",
        ":memory:",
        "mysql://me:hunter2@127.0.0.1/db",
        "host=127.0.0.1 password=hunter2",
        "redis:/:hunter2@127.0.0.1",
        "redis://:hunter2/x@127.0.0.1:1",
        "redis://:1/hunter2@127.0.0.1:1",
        "redis://:1#hunter2@127.0.0.1:1",
        "redis://:1?hunter2@127.0.0.1:1",
        "redis://:hunter2@127.0.0.1:1/first",
        "redis://:hunter2@127.0.0.1:1?prefx=a",
        "redis://:hunter2@127.0.0.1:1?socket_timeout=soon",
        "redis://:hunter2@127.0.0.1:1?socket_timeout=0",
        "redis://:hunter2@127.0.0.1:1?socket_timeout=inf",
        "redis://:hunter2@127.0.0.1:1?socket_connect_timeout=-1",
    ],
)
def test_invalid_target_is_rejected_without_revealing_password(
    invalid_target, tmp_path, monkeypatch
):
    monkeypatch.chdir(tmp_path)
    with pytest.raises(ValueError, match="redis://") as raised:
        Runtime(store=invalid_target)
    assert "hunter2" not in str(raised.value)
    assert raised.value.__cause__ is None
    assert not list(tmp_path.iterdir())


def test_non_store_object_is_rejected():
    with pytest.raises(TypeError, match="redis:// URL, not an object of type dict"):
        Runtime(store={"host": "127.0.0.1"})


@pytest.mark.parametrize("old_value", [None, "old"])
def test_linked_row_is_stored_with_the_write(store_target, old_value):
    store = open_store(store_target, Clock())
    values = Table("values.v1", str, "")
    links = Table("links.v1", str, "", lifetime=60)
    store.update(values, "key", swap_value, old_value)
    store.update(links, "existing", swap_value, "stale")
    for name in "new", "existing":
        store.update(values, "key", swap_value, f"value {name}", LinkedRow(links, name, "key"))
    assert store.items(values) == [("key", "value existing")]
    assert sorted(store.items(links)) == [("existing", "key"), ("new", "key")]
