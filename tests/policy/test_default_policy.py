"""The default policy under concurrent load, in virtual time."""

import asyncio
import logging
import statistics
from collections import Counter, deque

import pytest

from fsm_tooluse import BreakerState, ProtocolError
from tests.policy.simulation import Simulation

pytestmark = pytest.mark.integration


@pytest.fixture(autouse=True)
def discard_log_records(caplog):
    caplog.set_level(logging.CRITICAL, "fsm_tooluse")


def simulate_outage(seconds):
    return Simulation(lambda _, now: 503 if 1 < now < 1 + seconds else 200)


def create_rate_limiter(request_limit, window_seconds=1):
    counts = Counter()

    def get_status(_item, now):
        counts[now // window_seconds] += 1
        return 429 if counts[now // window_seconds] > request_limit else 200

    return get_status


def create_sliding_window(request_limit, window_seconds=1):
    accepted_times = deque()

    def get_status(_item, now):
        while accepted_times and accepted_times[0] <= now - window_seconds:
            accepted_times.popleft()
        if len(accepted_times) >= request_limit:
            return 429
        accepted_times.append(now)
        return 200

    return get_status


def create_token_bucket(request_limit):
    empty_at = -1

    def get_status(_item, now):
        nonlocal empty_at
        next_empty_at = max(empty_at, now - 1) + 1 / request_limit
        if next_empty_at > now:
            return 429
        empty_at = next_empty_at
        return 200

    return get_status


def test_brownout_is_retried_without_opening_breaker():
    simulation = Simulation(lambda *_: 503 if simulation.random.random() < 0.55 else 200)
    simulation.run_arrivals(20, 40)
    assert len(simulation.get_failed_items()) < 0.08 * len(simulation.samples)
    assert simulation.get_requests_per_call() < 2.3


@pytest.mark.parametrize("seconds", [0.5, 4, 12])
def test_short_outage_loses_no_call_and_adds_few_requests(seconds):
    simulation = simulate_outage(seconds)
    simulation.run_arrivals(25, seconds + 5)
    assert not simulation.get_failed_items()
    assert len(simulation.request_times) - len(simulation.samples) < 25


@pytest.mark.parametrize("calls_per_second", [3, 20])
def test_long_outage_fails_independent_calls_immediately(calls_per_second):
    simulation = simulate_outage(59)
    simulation.run_arrivals(calls_per_second, 70)
    assert max(sample.duration for sample in simulation.samples) < 20
    late_samples = [sample for sample in simulation.samples if 20 < sample.start_time < 57]
    assert max(sample.duration for sample in late_samples) < 0.01
    assert all(sample.succeeded for sample in simulation.samples if sample.start_time > 63)


@pytest.mark.parametrize(("worker_count", "seconds"), [(1, 50), (6, 70), (40, 40)])
def test_long_outage_does_not_consume_batch(worker_count, seconds):
    simulation = simulate_outage(seconds)
    simulation.run_batch(1200, worker_count)
    assert 0 < len(simulation.get_failed_items()) <= 16


@pytest.mark.parametrize(("worker_count", "bad_count"), [(1, 3), (1, 7), (4, 9), (16, 25)])
def test_adjacent_bad_items_do_not_fail_other_items(worker_count, bad_count):
    bad_items = set(range(30, 30 + bad_count))
    simulation = Simulation(lambda item, _: 500 if item in bad_items else 200)
    simulation.run_batch(300, worker_count)
    assert len(simulation.get_failed_items() - bad_items) <= (bad_count > 4)


@pytest.mark.parametrize(
    "create_limiter", [create_rate_limiter, create_sliding_window, create_token_bucket]
)
@pytest.mark.parametrize(("request_limit", "worker_count"), [(6, 9), (15, 40), (40, 12)])
def test_undeclared_rate_limit_is_learned(create_limiter, request_limit, worker_count):
    simulation = Simulation(create_limiter(request_limit))
    simulation.run_batch(request_limit * 60, worker_count)
    assert not simulation.get_failed_items()
    assert simulation.get_requests_per_call() < 1.1
    assert simulation.loop.time() < 60 / 0.9


@pytest.mark.parametrize("create_limiter", [create_rate_limiter, create_sliding_window])
def test_slow_rate_limit_is_not_forgotten_while_in_use(create_limiter):
    simulation = Simulation(create_limiter(12, 20))
    simulation.run_batch(600, 10)
    assert not simulation.get_failed_items()
    assert simulation.get_requests_per_call() < 1.15
    assert simulation.loop.time() < 1000 / 0.9


def test_rate_recovers_after_every_request_was_throttled():
    simulation = Simulation(lambda _, now: 429 if 3 < now < 21 else 200)
    simulation.run_arrivals(20, 60)
    assert not simulation.get_failed_items()
    assert max(sample.duration for sample in simulation.samples if sample.start_time > 45) < 0.1


@pytest.mark.parametrize("seed", range(3))
@pytest.mark.parametrize("probability", [0.08, 0.45])
def test_random_throttling_costs_only_its_retries(probability, seed):
    simulation = Simulation(
        lambda *_: 429 if simulation.random.random() < probability else 200, seed=seed
    )
    simulation.run_arrivals(20, 60)
    assert len(simulation.get_failed_items()) <= 1 + 1.6 * probability**5 * len(simulation.samples)
    assert statistics.median(sample.duration for sample in simulation.samples) < 0.3


def test_learned_rate_and_concurrency_limit_apply_together():
    simulation = Simulation(create_rate_limiter(20), max_concurrency=2)
    simulation.run_batch(600, 30)
    assert not simulation.get_failed_items()
    assert simulation.loop.time() < 30 / 0.9


def test_throttling_that_is_independent_of_rate_does_not_stall_calls():
    simulation = Simulation(lambda *_: 429 if simulation.random.random() < 0.2 else 200)
    simulation.run_batch(1500, 8)
    assert len(simulation.get_failed_items()) <= 2
    assert simulation.loop.time() < 60


@pytest.mark.parametrize(("probability", "response_seconds"), [(0.25, 0), (0.1, 2)])
def test_random_throttling_does_not_expire_independent_calls(probability, response_seconds):
    simulation = Simulation()

    async def throttle_at_random(_item):
        if simulation.random.random() < probability:
            raise ProtocolError("HTTP 429", status=429)
        await asyncio.sleep(response_seconds)

    simulation.respond = throttle_at_random
    simulation.run_arrivals(25, 70)
    assert len(simulation.get_failed_items()) <= 0.004 * len(simulation.samples)
    late_durations = [sample.duration for sample in simulation.samples if sample.start_time > 50]
    assert statistics.median(late_durations) < response_seconds + 0.1


def test_rate_limit_is_learned_after_random_throttling_was_tolerated():
    get_limited_status = create_rate_limiter(10)

    def get_status(item, now):
        if item < 500:
            return 429 if simulation.random.random() < 0.2 else 200
        return get_limited_status(item, now)

    simulation = Simulation(get_status)
    simulation.run_batch(1500, 16)
    assert len(simulation.get_failed_items()) <= 3
    start_time = simulation.loop.time() - 40
    assert sum(time > start_time for time in simulation.request_times) < 1.15 * 10 * 40


@pytest.mark.parametrize("response_seconds", [6, 22])
def test_outage_of_slow_upstream_loses_few_calls(response_seconds):
    simulation = Simulation()

    async def respond_slowly(_item):
        if 25 < simulation.loop.time() < 34:
            raise ProtocolError("HTTP 503", status=503)
        await asyncio.sleep(response_seconds)

    simulation.respond = respond_slowly
    simulation.run_arrivals(8, 70)
    assert len(simulation.get_failed_items()) <= 8


@pytest.mark.parametrize("seed", range(3))
def test_flaky_upstream_with_slow_responses_is_not_an_outage(seed):
    simulation = Simulation(seed=seed)

    async def fail_at_random(_item):
        is_failure = simulation.random.random() < 0.45
        await asyncio.sleep((0.01 if is_failure else 6) * (1 + simulation.random.random() / 2))
        if is_failure:
            raise ProtocolError("HTTP 503", status=503)

    simulation.respond = fail_at_random
    simulation.run_batch(250, 50)
    assert max(sample.duration for sample in simulation.samples) < 13


def test_long_outage_with_some_slow_failures_fails_calls_immediately():
    simulation = Simulation()

    async def fail_after_random_delay(_item):
        await asyncio.sleep(8 if simulation.random.random() < 0.3 else 0.01)
        raise ProtocolError("HTTP 503", status=503)

    simulation.respond = fail_after_random_delay
    simulation.run_arrivals(5, 120)
    late_samples = [sample for sample in simulation.samples if sample.start_time > 45]
    assert sum(sample.duration > 0.1 for sample in late_samples) < 0.05 * len(late_samples)


def test_sustained_excess_over_rate_limit_causes_few_trials():
    simulation = Simulation(create_rate_limiter(10))
    simulation.run_arrivals(14, 100)
    assert simulation.get_requests_per_call() < 1.13


def test_overloaded_queue_recovers_after_stall():
    simulation = Simulation(timeout=0.5)
    free_at = 0

    async def serve_in_order(_item):
        nonlocal free_at
        start_time = max(free_at, simulation.loop.time())
        free_at = (6 if 2 < start_time < 6 else start_time) + 1 / 40
        await asyncio.sleep(free_at - simulation.loop.time())

    simulation.respond = serve_in_order
    simulation.run_arrivals(30, 30)
    assert not simulation.get_failed_items()
    assert simulation.get_requests_per_call() < 1.15
    assert simulation.runtime.breaker_state("t") is BreakerState.CLOSED


def test_concurrency_doubles_per_round_trip_after_recovery():
    simulation = simulate_outage(3)
    simulation.run_batch(2000, 60)
    probe_time = min(time for time in simulation.request_times if time > 4)
    request_count = sum(probe_time <= time < probe_time + 0.15 for time in simulation.request_times)
    assert request_count <= 1 + 2 + 4 + 8
    assert simulation.loop.time() < probe_time + 2.5


def test_slow_start_leaves_no_slot_that_delays_next_recovery():
    simulation = Simulation(lambda _, now: 503 if 1 < now < 2 or 16 < now < 17 else 200)
    simulation.run_arrivals(150, 19)
    assert max(sample.duration for sample in simulation.samples) < 4
