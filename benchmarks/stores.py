"""The cost of a shared store, and the consistency of limits across processes."""

import itertools
import shutil
import statistics
import tempfile
import threading
import time
from pathlib import Path

import pybreaker
import pydantic
import redis
import tenacity

from benchmarks.measure import format_duration, format_verdict, measure_time_per_call, print_table
from fsm_tooluse import Breaker, Runtime, function_tool
from fsm_tooluse.http import http_tool
from fsm_tooluse.testing import FlakyServer
from tests.stores.concurrency import Gauge, run_concurrently
from tests.stores.redis_server import RedisServer

LIMITS = {
    "no limits": {},
    "rate_limit": {"rate_limit": "1000000/s"},
    "max_concurrency": {"max_concurrency": 64},
}
CALL_COUNT = 2400
BASELINE_LABEL = "the usual stack, its breaker in Redis"

_tool_names = (f"tool{number}" for number in itertools.count())


def create_caller(store, function=lambda: None, **options):
    """Return a function that calls a new tool, which has a separate upstream."""
    runtime = Runtime(store=store)
    name = next(_tool_names)
    runtime.add(function_tool(function, name=name, effect="read", **options))
    return lambda: runtime.call(name)


def get_server_cpu(server):
    cpu_usage = server.client.info("cpu")
    return cpu_usage["used_cpu_sys"] + cpu_usage["used_cpu_user"]


def call_at_rate(call, per_second, seconds):
    start_time = time.monotonic()
    for number in range(per_second * seconds):
        time.sleep(max(start_time + number / per_second - time.monotonic(), 0))
        call()


def run_outage(store):
    with FlakyServer() as upstream:
        upstream.down(503)
        # By default, calls would wait for the breaker, and the loops would not keep their rate.
        runtime = Runtime(store=store, breaker=Breaker(when_open="fail"))
        name = next(_tool_names)
        probes = Gauge()
        tool = http_tool(name, "GET", upstream.url)
        send = tool.invoke

        def invoke_and_count_probes(call):
            if runtime.breaker_state(name) != "HALF_OPEN":
                return send(call)
            with probes:
                time.sleep(0.1)  # Lets every other process compete for the probe.
                return send(call)

        tool.invoke = invoke_and_count_probes
        runtime.add(tool)
        run_concurrently(6, lambda _: call_at_rate(lambda: runtime.call(name), 20, 3))
        request_count = len(upstream.requests)
    return (
        f"{request_count} requests; probes at once: {probes.peak}",
        format_verdict(request_count <= 30 and probes.peak == 1),
    )


def run_shared_rate_limit(store):
    def get_timestamp():
        return time.monotonic()

    call = create_caller(store, get_timestamp, rate_limit="50/s")
    start_times = sorted(
        itertools.chain(*run_concurrently(4, lambda _: [call().unwrap() for _ in range(50)]))
    )
    rate = (len(start_times) - 1) / (start_times[-1] - start_times[0])
    return f"{rate:.1f}/s", format_verdict(abs(rate - 50) <= 2.5)


def run_restart_under_load(server):
    call = create_caller(server.url, lambda: time.sleep(0.002), max_concurrency=8)

    def generate_load(_):
        deadline = time.monotonic() + 4
        outcomes = []
        while time.monotonic() < deadline:
            outcomes.append(call().error is None)
        return outcomes

    threading.Timer(1, server.kill).start()
    threading.Timer(2, server.start).start()
    outcomes = list(itertools.chain(*run_concurrently(4, generate_load)))
    return f"{outcomes.count(False)} of {len(outcomes):,} lost", format_verdict(all(outcomes))


def create_redis_baseline(url):
    """pydantic.validate_call + tenacity + pybreaker, with the breaker's state in Redis."""
    storage = pybreaker.CircuitRedisStorage(pybreaker.STATE_CLOSED, redis.Redis.from_url(url))
    with_breaker = pybreaker.CircuitBreaker(state_storage=storage)(
        pydantic.validate_call(lambda: None)
    )
    return tenacity.retry(stop=tenacity.stop_after_attempt(5), reraise=True)(with_breaker)


def benchmark_call_cost(server, path):
    stores = {"memory": None, "SQLite": path, "Redis": server.url}
    candidates = {
        f"{store_name}, {limit}": create_caller(store, **options)
        for store_name, store in stores.items()
        for limit, options in LIMITS.items()
    }
    candidates[BASELINE_LABEL] = create_redis_baseline(server.url)
    cpu = measure_time_per_call(candidates, number=200, rounds=5)
    wall = measure_time_per_call(candidates, number=200, rounds=3, clock=time.perf_counter)
    ratio = cpu["Redis, no limits"] / cpu[BASELINE_LABEL]
    verdicts = {"Redis, no limits": f"{ratio:.2f}: {format_verdict(ratio <= 0.5)}"}
    rows = [
        (n, format_duration(cpu[n]), format_duration(wall[n]), verdicts.get(n, ""))
        for n in candidates
    ]
    header = ["Store", "CPU", "Time", "CPU against the usual stack (<= 0.5)"]
    print_table("A healthy call, in one process", header, rows)


def measure_contention(server, process_count, upstream_count, options):
    """Return the round trips, client CPU seconds and Redis CPU seconds per call."""
    callers = [
        create_caller(server.url + "?socket_timeout=10", **options) for _ in range(upstream_count)
    ]

    def make_calls(index):
        start_time = time.process_time()
        for _ in range(CALL_COUNT // process_count):
            callers[index % upstream_count]()
        return time.process_time() - start_time

    for call in callers:
        call()
    round_trips = server.get_script_count()
    cpu_usage = get_server_cpu(server)
    cpu = sum(run_concurrently(process_count, make_calls))
    totals = server.get_script_count() - round_trips, cpu, get_server_cpu(server) - cpu_usage
    return [total / CALL_COUNT for total in totals]


def benchmark_capacity(server):
    contention_rows = []
    capacity_rows = []
    for limit, options in LIMITS.items():
        # Eight processes with an upstream each show the cost of CPU contention alone.
        rounds = [
            [measure_contention(server, 8, count, options) for count in (8, 1)] for _ in range(3)
        ]
        (_, separate_cpu, _), (round_trips, shared_cpu, redis_cpu) = (
            map(statistics.median, zip(*samples, strict=True))
            for samples in zip(*rounds, strict=True)
        )
        ratio = shared_cpu / separate_cpu
        contention_rows.append(
            (
                limit,
                f"{round_trips:.2f}: {format_verdict(round(round_trips, 2) <= 2)}",
                format_duration(separate_cpu),
                format_duration(shared_cpu),
                f"{ratio:.2f}: {format_verdict(ratio <= 1.2)}",
            )
        )
        capacity_rows.append((limit, format_duration(redis_cpu), f"{0.5 / redis_cpu:,.0f}"))
    header = ["Round trips (<= 2)", "CPU, 8 upstreams", "CPU, 1 upstream", "Ratio (<= 1.2)"]
    print_table("A healthy call, among 8 processes on Redis", ["Tool", *header], contention_rows)
    header = ["Tool", "Redis's CPU for a call", "Calls a second on half a core"]
    print_table("Capacity of one Redis server", header, capacity_rows)


def main():
    if not shutil.which("redis-server"):
        print("stores: skipped; it requires redis-server")
        return
    with RedisServer() as server, tempfile.TemporaryDirectory() as directory:
        path = Path(directory, "state.db")
        rows = []
        for store_name, store in ("Redis", server.url), ("SQLite", path):
            outage_label = "6 processes call a dead upstream 20 times a second for 3 s"
            rows.append(
                (outage_label, store_name, "30 requests at most; 1 probe", *run_outage(store))
            )
            rate = '4 processes under rate_limit="50/s"'
            rows.append((rate, store_name, "47.5 to 52.5/s", *run_shared_rate_limit(store)))
        restart_label = "Redis is gone for 1 s under 4 busy processes"
        rows.append((restart_label, "Redis", "no call lost", *run_restart_under_load(server)))
        print_table("Processes that share a store", ["", "Store", "Target", "Measured", ""], rows)
        benchmark_call_cost(server, path)
        benchmark_capacity(server)


if __name__ == "__main__":
    main()
