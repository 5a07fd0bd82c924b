"""A durable write makes only the store updates that it needs, and loses nothing by that."""

import datetime
import enum
import hashlib
import random

import pytest

from fsm_tooluse import Breaker, NetworkError, Runtime, ToolContext
from fsm_tooluse._executions.idempotency import compute_record_id
from fsm_tooluse._executions.payloads import load_call, save_call
from fsm_tooluse._stores import open_store
from fsm_tooluse.testing import FakeClock


class Color(enum.StrEnum):
    RED = "red"


@pytest.mark.integration
@pytest.mark.parametrize("store_target", ["sqlite", "redis", "postgres"], indirect=True)
@pytest.mark.parametrize("key", [None, "order-7"])
def test_write_costs_three_updates_and_one_sync(driver, bank, store_target, key, monkeypatch):
    monkeypatch.setattr("fsm_tooluse._executions.log._STORE_ID_MAX_AGE_SECONDS", 600)
    clock = FakeClock()
    store = open_store(store_target, clock)
    runtime = bank.create_runtime(store, clock)
    runtime.call("charge", {"order": "1"})
    tables = []
    update = store.update
    monkeypatch.setattr(
        store, "update", lambda table, *args: tables.append(table) or update(table, *args)
    )
    call = driver.call(runtime, "charge", {"order": "7"}, idempotency_key=key)
    # Redis stores a linked row through a nested update.
    names = [table.name.partition(".")[0] for table in tables if "ids" not in table.name]
    assert names == ["executions", "upstreams", "executions"]
    assert [table.durable and table.synced for table in tables].count(True) == 1
    assert tables[0].synced
    assert runtime.get_execution(call.id).status == "succeeded"


def test_slow_success_resets_failures_that_another_process_reported(tmp_path):
    clock = FakeClock()
    options = {"clock": clock, "retry": None, "breaker": Breaker(failures=3)}
    failing = Runtime(store=tmp_path / "state.db", **options)
    succeeding = Runtime(store=tmp_path / "state.db", **options)

    @failing.tool(effect="read", upstream="shop")
    def fail():
        raise NetworkError("connection reset")

    @succeeding.tool(effect="read", upstream="shop")
    def succeed():
        failing.call("fail")
        failing.call("fail")
        clock.advance(1)

    succeed()
    assert [failing.call("fail").attempts for _ in range(4)] == [1, 1, 1, 0]


@pytest.mark.parametrize("seed", range(20))
def test_saved_call_keeps_types_of_raw_and_validated_arguments(seed):
    generator = random.Random(seed)
    groups = [
        [1, 1.0, True],
        ["red", Color.RED],
        [[1], [1.0], (1,)],
        [{"a": 1, "b": 2}, {"b": 2, "a": 1}],
        [None, False, [], "", "é\ud800", {"$type": "int"}, 2**5000, float("inf")],
        [datetime.date(2020, 1, 1), "2020-01-01"],
    ]
    for group in groups:
        raw_arguments, arguments = ({"value": generator.choice(group)} for _ in range(2))
        call = ToolContext("id", "tool", arguments, raw_arguments, {}, deadline=0)
        loaded = load_call(save_call(call))
        assert repr([loaded.raw_arguments, loaded.arguments]) == repr([raw_arguments, arguments])
        assert loaded.to_json() == call.to_json()


@pytest.mark.parametrize("key", ["order-7", 'é "dict" $type'])
def test_record_id_without_scope_is_the_digest_of_tool_and_hashed_key(key):
    call = ToolContext("id", "tool", {}, {}, {}, idempotency_key=key)
    key_digest = hashlib.sha256(key.encode()).hexdigest()[:32]
    identity = f'["tool",{{}},"sha-{key_digest}"]'
    assert compute_record_id(call) == "key-" + hashlib.sha256(identity.encode()).hexdigest()[:32]


def test_call_shares_only_a_breaker_read_that_began_after_it(tmp_path, monkeypatch):
    clock = FakeClock()
    store = open_store(tmp_path / "state.db", clock)
    runtime = Runtime(store=store, clock=clock, retry=None)

    def select_upstream(call):
        if call.arguments["has_neighbor"]:
            clock.advance(0.001)
            runtime.call("get", {"has_neighbor": False})
        return "shop"

    @runtime.tool(effect="read", upstream=select_upstream)
    def get(has_neighbor: bool):
        return 1

    get(False)
    tables = []
    update = store.update
    monkeypatch.setattr(
        store, "update", lambda table, *args: tables.append(table) or update(table, *args)
    )
    assert (get(True), len(tables)) == (1, 1)
    Runtime(store=tmp_path / "state.db", clock=clock).open_breaker("shop", 60)
    assert runtime.call("get", {"has_neighbor": False}).error.code == "circuit_open"
