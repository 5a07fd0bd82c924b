"""Retry-After hints under concurrent load, in virtual time."""

import asyncio
import logging
import math
from collections import Counter

import pytest

from fsm_tooluse import Breaker, ProtocolError
from tests.policy.simulation import Simulation

pytestmark = pytest.mark.integration


@pytest.fixture(autouse=True)
def discard_log_records(caplog):
    caplog.set_level(logging.CRITICAL, "fsm_tooluse")


def simulate_window(request_limit, window_seconds, response_seconds=0.01, **options):
    """Return a simulation whose upstream asks to wait until its next fixed window."""
    simulation = Simulation(**options)
    counts = Counter()

    async def respond(_item):
        window_index, elapsed = divmod(simulation.loop.time(), window_seconds)
        counts[window_index] += 1
        is_throttled = counts[window_index] > request_limit
        await asyncio.sleep(response_seconds * (1 + simulation.random.random()))
        if is_throttled:
            raise ProtocolError(status=429, retry_after=math.ceil(window_seconds - elapsed))

    simulation.respond = respond
    return simulation


@pytest.mark.parametrize("upstream", [None, "api"])
@pytest.mark.parametrize("window_seconds", [60, 80])
def test_hint_beyond_deadline_does_not_consume_batch(upstream, window_seconds):
    simulation = simulate_window(100, window_seconds, upstream=upstream)
    simulation.run_batch(400, 5)
    assert len(simulation.get_failed_items()) < 70


@pytest.mark.parametrize(
    ("window_seconds", "options"), [(3600, {}), (80, {"breaker": Breaker(when_open="fail")})]
)
def test_batch_fails_fast_after_long_hint_or_on_request(window_seconds, options):
    simulation = simulate_window(20, window_seconds, upstream="api", **options)
    simulation.run_batch(100, 5)
    assert simulation.loop.time() < 1


def test_independent_calls_fail_fast_during_pause_beyond_deadline():
    simulation = simulate_window(20, 150, upstream="api")
    simulation.run_arrivals(10, 60)
    assert max(sample.duration for sample in simulation.samples if sample.start_time > 25) < 0.01


def test_new_calls_do_not_starve_paused_calls():
    simulation = simulate_window(12, 20, upstream="api")
    simulation.run_batch(240, 18)
    assert len(simulation.get_failed_items()) < 0.04 * 240


def test_short_hints_cost_few_requests():
    simulation = simulate_window(15, 1, upstream="api")
    simulation.run_batch(1200, 24)
    assert not simulation.get_failed_items()
    assert simulation.get_requests_per_call() < 1.05
    assert simulation.loop.time() < 80 / 0.8


def test_series_of_short_pauses_does_not_expire_calls():
    simulation = Simulation(upstream="api")

    async def fail_at_random(_item):
        await asyncio.sleep(0.01)
        if simulation.random.random() < 0.12:
            raise ProtocolError(status=503, retry_after=2)

    simulation.respond = fail_at_random
    simulation.run_arrivals(15, 70)
    assert len(simulation.get_failed_items()) <= 1


@pytest.mark.parametrize("status", [429, 503])
def test_overdue_calls_send_no_request_during_pause(status):
    simulation = Simulation(upstream="api")
    pause_starts = []

    async def fail_at_random(_item):
        await asyncio.sleep(0.01)
        if simulation.random.random() < 0.12:
            pause_starts.append(simulation.loop.time())
            raise ProtocolError(status=status, retry_after=2)

    simulation.respond = fail_at_random
    simulation.run_arrivals(15, 50)
    assert max(sample.duration for sample in simulation.samples) > 20
    for start in pause_starts:
        assert not any(start + 0.001 < time < start + 2 for time in simulation.request_times)


def test_reordered_throttling_responses_do_not_prolong_trial():
    simulation = simulate_window(20, 5, upstream="api", response_seconds=0.1)
    simulation.run_batch(600, 120)
    assert not simulation.get_failed_items()
    assert simulation.get_requests_per_call() < 1.55
