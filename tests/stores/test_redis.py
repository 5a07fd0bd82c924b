"""The Redis store: round trips, keys, and behaviour during server failures."""

import asyncio
import threading
import time

import pytest

from fsm_tooluse import Breaker, NetworkError, Retry, Runtime, ToolError, function_tool
from fsm_tooluse._policy.clock import Clock
from fsm_tooluse._policy.store import EventType, StoreUnavailableError, Table, get_value, swap_value
from fsm_tooluse._stores import open_store
from fsm_tooluse.testing import FakeClock
from tests.stores.concurrency import Gauge, run_concurrently, wait_until
from tests.stores.redis_server import FaultyProxy, RedisServer
from tests.support import create_scripted_tool

pytestmark = pytest.mark.integration

LONG_TIMEOUT = "?socket_timeout=10"
COUNTS = Table("counts.v1", int, 0)


def increment(count: int, amount: int, _now: float):
    return count + amount, count


LOGGED_COUNTS = Table(
    "logged.v1", int, 0, capacity=100, event_types=(EventType("increment", increment, int),)
)


def create_runtime(url, function=None, clock=None, **options):
    runtime = Runtime(store=url, clock=clock)
    runtime.add(
        function_tool(function or create_scripted_tool(1), name="tool", effect="read", **options)
    )
    return runtime


@pytest.fixture
def get_store_events(caplog):
    """A function that returns the store availability events logged so far."""
    caplog.set_level("INFO", "fsm_tooluse")
    names = "store_unavailable", "store_rejoined"
    return lambda: [name for line in caplog.messages for name in names if name in line]


@pytest.mark.parametrize(
    ("limits", "duration", "expected_count"),
    [
        ({}, 0, 1),
        ({}, 1, 2),
        ({"max_concurrency": 4}, 0, 2),
        ({"rate_limit": "1000000/s"}, 0, 2),
    ],
)
def test_round_trips_of_healthy_call(isolated_redis, driver, limits, duration, expected_count):
    clock = FakeClock()
    url = isolated_redis.url + LONG_TIMEOUT
    runtime = create_runtime(url, lambda: clock.advance(duration), clock, **limits)
    runtime.call("tool")
    initial_count = isolated_redis.get_script_count()
    for _ in range(20):
        driver.call(runtime, "tool").unwrap()
    assert isolated_redis.get_script_count() - initial_count == 20 * expected_count
    assert bool(isolated_redis.client.keys()) == bool(limits)


@pytest.mark.parametrize("retry", [Retry(), Retry(deadline=None)])
def test_limit_contention_adds_no_round_trips(isolated_redis, retry):
    limits = {"max_concurrency": 9, "rate_limit": "10000000/s", "retry": retry}
    runtimes = [create_runtime(isolated_redis.url + LONG_TIMEOUT, **limits) for _ in range(4)]
    for runtime in runtimes:
        runtime.call("tool")
    initial_count = isolated_redis.get_script_count()
    run_concurrently(4, lambda index: [runtimes[index].call("tool").unwrap() for _ in range(50)])
    assert isolated_redis.get_script_count() - initial_count <= 2.05 * 200


def test_event_log_stays_short_with_many_idle_writers(isolated_redis):
    stores = [open_store(isolated_redis.url + LONG_TIMEOUT, Clock()) for _ in range(100)]
    for count, store in enumerate(stores * 2):
        assert store.update(LOGGED_COUNTS, "key", increment, 1) == count
        assert isolated_redis.client.get("fsm_tooluse:logged.v1:key").count(b"\n") <= 33


def test_rate_limited_callers_compact_event_log_within_two_round_trips(isolated_redis):
    runtimes = [
        create_runtime(isolated_redis.url + LONG_TIMEOUT, rate_limit="10000000/s")
        for _ in range(50)
    ]
    for runtime in runtimes:
        runtime.call("tool")
    initial_count = isolated_redis.get_script_count()
    for runtime in runtimes * 2:
        runtime.call("tool").unwrap()
        assert isolated_redis.client.get("fsm_tooluse:upstreams.v2:tool").count(b"\n") <= 4
    assert isolated_redis.get_script_count() - initial_count == 200


def test_every_key_has_prefix_and_upstream_keys_have_ttl(isolated_redis):
    runtime = create_runtime(f"{isolated_redis.url}{LONG_TIMEOUT}&prefix=shop", approval=True)
    runtime.open_breaker("tool")
    assert {isolated_redis.client.ttl(key) > 0 for key in isolated_redis.client.scan_iter()} == {
        True
    }
    runtime.reset_breaker("tool")
    runtime.call("tool")
    assert {key.partition(b":")[0] for key in isolated_redis.client.scan_iter()} == {b"shop"}
    assert create_runtime(f"{isolated_redis.url}{LONG_TIMEOUT}&prefix=other").pending() == []


def test_workers_with_clock_skew_agree_on_cooldown(isolated_redis):
    behind, ahead = (
        create_runtime(
            isolated_redis.url + LONG_TIMEOUT, clock=FakeClock(time.time() + hours * 3600)
        )
        for hours in (-5, 5)
    )
    behind.open_breaker("tool", 100)
    assert 50 < ahead.call("tool").error.retry_after <= 100.1


@pytest.mark.parametrize(
    ("table", "fault"), [(COUNTS, "reset"), (COUNTS, "timeout"), (LOGGED_COUNTS, "reset")]
)
def test_write_with_lost_reply_is_applied_once_and_returns_its_result(shared_redis, table, fault):
    with FaultyProxy(shared_redis) as proxy:
        store = open_store(f"{proxy.url}?prefix={fault}&socket_timeout=1", Clock())
        proxy.reply_fault = fault
        assert store.update(table, "key", increment, 1) == 0
        assert proxy.reply_fault is None
        assert store.update(table, "key", get_value, None) == 1


def test_write_received_after_client_timeout_is_discarded(isolated_redis):
    store = open_store(f"{isolated_redis.url}?socket_timeout=0.3", Clock())
    store.update(COUNTS, "held", swap_value, 1)

    def suspend_server_and_delete(count, _event, _now):
        isolated_redis.suspend()
        return None, count

    with pytest.raises(StoreUnavailableError):
        store.update(COUNTS, "held", suspend_server_and_delete, None)
    isolated_redis.resume()
    isolated_redis.client.ping()
    assert store.update(COUNTS, "held", get_value, None) == 1


def test_blackholed_connections_cost_one_timeout_in_total(shared_redis):
    with FaultyProxy(shared_redis) as proxy:
        store = open_store(f"{proxy.url}?socket_timeout=1", Clock())
        shared_redis.client.client_pause(300)  # So that each thread opens a connection.
        run_concurrently(4, lambda _: store.update(COUNTS, "key", get_value, None), threads=True)
        proxy.blackhole_connections()
        with pytest.raises(StoreUnavailableError):
            store.update(COUNTS, "key", get_value, None)
        assert store.update(COUNTS, "key", get_value, None) == 0


def test_restart_between_calls_is_transparent(isolated_redis, get_store_events):
    runtime = create_runtime(isolated_redis.url + LONG_TIMEOUT, max_concurrency=1)
    runtime.call("tool")
    isolated_redis.kill()
    isolated_redis.start()
    assert runtime.call("tool").result == 1
    assert get_store_events() == []


def test_restart_under_load_loses_no_call_and_is_logged_once(isolated_redis, get_store_events):
    calls = Gauge()
    stop = threading.Event()

    def run_tool():
        with calls:
            time.sleep(0.002)  # Simulated latency, so that calls overlap.

    def generate_load_or_restart(index):
        if index:
            while not stop.is_set():
                runtime.call("tool").unwrap()
            return
        try:
            wait_until(lambda: calls.entry_count > 20)
            isolated_redis.kill()
            count_at_outage = calls.entry_count
            wait_until(lambda: calls.entry_count > count_at_outage + 50)
            isolated_redis.start()
            wait_until(lambda: isolated_redis.client.exists("fsm_tooluse:upstreams.v2:tool"))
        finally:
            stop.set()

    runtime = create_runtime(isolated_redis.url + LONG_TIMEOUT, run_tool, max_concurrency=3)
    run_concurrently(5, generate_load_or_restart, threads=True)
    assert get_store_events() == ["store_unavailable", "store_rejoined"]


def test_redis_outage_falls_back_to_local_breaker(isolated_redis):
    isolated_redis.kill()
    failing_tool = create_scripted_tool(NetworkError("refused"))
    runtime = create_runtime(
        isolated_redis.url, failing_tool, retry=None, breaker=Breaker(cooldown=600)
    )
    assert [runtime.call("tool").error.code for _ in range(30)][-1] == "circuit_open"
    assert failing_tool.runs == 10


def test_open_breaker_keeps_remaining_cooldown_during_outage(isolated_redis):
    clock = FakeClock(time.time() + 3600)
    runtime = create_runtime(isolated_redis.url + LONG_TIMEOUT, clock=clock)
    create_runtime(isolated_redis.url + LONG_TIMEOUT).open_breaker("tool", 100)
    runtime.call("tool")
    isolated_redis.kill()
    assert runtime.call("tool").error.code == "circuit_open"
    clock.advance(101)
    assert runtime.call("tool").result == 1


def test_slot_acquired_before_outage_still_counts(isolated_redis):
    started = threading.Event()
    done = threading.Event()

    def run_tool():
        started.set()
        done.wait()

    runtime = create_runtime(isolated_redis.url + LONG_TIMEOUT, run_tool, max_concurrency=1)
    threading.Thread(target=runtime.call, args=["tool"], daemon=True).start()
    started.wait()
    isolated_redis.kill()
    assert runtime.call("tool", deadline=0.1).attempts == 0
    done.set()
    assert runtime.call("tool").attempts == 1


def test_approvals_fail_closed_and_held_call_survives_outage(redis_installed):
    with RedisServer("--appendonly", "yes", "--appendfsync", "always") as server:
        tool = create_scripted_tool(1)
        runtime = create_runtime(server.url + LONG_TIMEOUT, tool, approval=True)
        held = runtime.call("tool")
        server.kill()
        assert runtime.call("tool").error.code == "denied"
        with pytest.raises(ToolError) as raised:
            runtime.resume(held.id, approve=True)
        assert (raised.value.code, tool.runs) == ("store_unavailable", 0)
        server.start()
        assert runtime.resume(held.id, approve=True).result == 1


def test_stalled_server_blocks_neither_event_loop_nor_later_calls(isolated_redis):
    async def tool():
        return 1

    async def main():
        first = asyncio.create_task(runtime.acall("tool"))
        tick_count = 0
        while not first.done():
            await asyncio.sleep(0.001)
            tick_count += 1
        later = [await runtime.acall("tool") for _ in range(1000)]
        return tick_count, {call.result for call in [first.result(), *later]}

    runtime = create_runtime(isolated_redis.url, tool)
    isolated_redis.suspend()
    # If every call waited for the socket timeout, the test would exceed its own timeout.
    tick_count, results = asyncio.run(main())
    assert tick_count > 5
    assert results == {1}


def test_full_server_is_not_rejoined_until_it_accepts_writes(isolated_redis, get_store_events):
    runtime = create_runtime(isolated_redis.url + LONG_TIMEOUT, max_concurrency=1)
    isolated_redis.client.config_set("maxmemory", 1)

    def count_rejected_writes():
        runtime.call("tool").unwrap()
        return isolated_redis.client.info("errorstats").get("errorstat_OOM", {}).get("count", 0)

    # The first call's write, and two attempts to rejoin.
    wait_until(lambda: count_rejected_writes() >= 3)
    assert get_store_events() == ["store_unavailable"]
    isolated_redis.client.config_set("maxmemory", 0)
    wait_until(lambda: "store_rejoined" in get_store_events())


def test_password_is_used_and_never_revealed(redis_installed, caplog):
    with RedisServer(password="hunter2") as server:
        assert create_runtime(server.url + LONG_TIMEOUT).pending() == []
        wrong_url = server.url.replace("hunter2", "hunter3") + LONG_TIMEOUT
        assert create_runtime(wrong_url).call("tool").result == 1
        with pytest.raises(ToolError, match=f"127.0.0.1:{server.port}") as raised:
            create_runtime(wrong_url).pending()
    assert "store_unavailable" in caplog.text
    assert "hunter" not in f"{caplog.text} {raised.value} {open_store(wrong_url, Clock())!r}"


def test_unix_socket_url_is_supported(redis_installed, tmp_path_factory):
    path = tmp_path_factory.mktemp("s") / "redis"
    with RedisServer("--unixsocket", str(path)) as server:
        create_runtime(f"unix://{path}{LONG_TIMEOUT}").open_breaker("tool")
        assert create_runtime(server.url + LONG_TIMEOUT).call("tool").error.code == "circuit_open"


@pytest.mark.parametrize(
    ("line", "expected_message"),
    [
        (b"1 future_event wA==", "unknown event 'future_event'"),
        (b"1 admit wA==", "invalid event"),
        (b"1 open_by_hand", "invalid event"),
    ],
)
def test_unreadable_event_is_error_and_stays_stored(isolated_redis, caplog, line, expected_message):
    key = "fsm_tooluse:upstreams.v2:tool"
    isolated_redis.client.set(key, b"\n" + line)
    runtime = create_runtime(isolated_redis.url + LONG_TIMEOUT, max_concurrency=1)
    with pytest.raises(ToolError, match=f"tool in upstreams.v2 has an {expected_message}"):
        runtime.breaker_state("tool")
    assert runtime.call("tool").result == 1
    assert expected_message in caplog.text
    assert isolated_redis.client.get(key) == b"\n" + line
