import pytest

from fsm_tooluse import Breaker, BreakerState, NetworkError, Retry, Runtime, ToolError
from fsm_tooluse._policy.endpoints import add_endpoint, compute_endpoint_key
from fsm_tooluse.http import ResilientSession
from fsm_tooluse.testing import FlakyServer, Reply
from tests.support import format_triggers


def create_runtime(clock, outage_seconds, store=None, **options):
    """Return a runtime whose tool `t` fails for `outage_seconds` from now."""
    recovery_time = clock.now() + outage_seconds
    runtime = Runtime(clock=clock, store=store)

    @runtime.tool(name="t", effect="read", **options)
    def get_item():
        if clock.now() < recovery_time:
            raise NetworkError("reset")

    @runtime.tool(name="trip", effect="read", upstream="t", retry=None, breaker=Breaker(failures=1))
    def trip_breaker():
        raise NetworkError("reset")

    return runtime


def test_retries_of_four_calls_do_not_open_default_breaker(clock):
    runtime = create_runtime(clock, 3600)
    assert [runtime.call("t").attempts for _ in range(4)] == [5] * 4
    assert runtime.breaker_state("t") is BreakerState.CLOSED
    runtime.call("t")
    assert runtime.breaker_state("t") is BreakerState.OPEN


def test_explicit_failure_count_includes_retries_of_one_call(clock):
    runtime = create_runtime(clock, 3600, breaker=Breaker(failures=3, when_open="fail"))
    call = runtime.call("t")
    assert (call.attempts, call.stop_reason) == (3, "circuit_open")


@pytest.mark.parametrize("store_name", [None, "state.db"])
def test_call_waits_during_grace_period(driver, clock, tmp_path, store_name):
    runtime = create_runtime(clock, 0.5, store_name and tmp_path / store_name)
    runtime.call("trip")
    assert (
        format_triggers(driver.call(runtime, "t")) == "start wait:circuit attempt respond succeed"
    )


def test_calls_fail_immediately_after_grace_period(driver, clock):
    runtime = create_runtime(clock, 3600, breaker=Breaker(grace_period=4))
    runtime.call("trip")
    clock.advance(4)
    calls = [driver.call(runtime, "t") for _ in range(4)]
    assert [call.attempts for call in calls] == [1, 0, 0, 0]
    assert {call.stop_reason for call in calls} == {"circuit_open"}
    assert clock.sleeps == []


@pytest.mark.parametrize("idle_seconds", [20, 3600])
def test_calls_wait_for_first_probe_after_idle_period(clock, idle_seconds):
    runtime = create_runtime(clock, 1)
    runtime.call("trip")
    clock.advance(idle_seconds)
    probe = runtime.advance(runtime.advance(runtime.start("t")))
    waiting_call = runtime.advance(runtime.advance(runtime.start("t")))

    for call in probe, waiting_call:
        while not call.done:
            runtime.advance(call)
    assert format_triggers(waiting_call) == "start wait:circuit attempt respond succeed"


def test_failure_long_after_outage_is_retried(clock):
    runtime = create_runtime(clock, 3600.5)
    runtime.call("trip")
    clock.advance(3600)
    assert runtime.call("t").error is None


def test_short_deadline_does_not_accelerate_loop(clock):
    runtime = create_runtime(clock, 3600)
    runtime.call("trip")
    start_time = clock.now()
    for _ in range(50):
        runtime.call("t", deadline=0.2)
    assert clock.now() - start_time > 45 * 0.2


def test_single_attempt_call_never_waits(clock):
    runtime = create_runtime(clock, 3600, retry=Retry(attempts=1))
    runtime.call("trip")
    assert {runtime.call("t").stop_reason for _ in range(30)} == {"circuit_open"}
    assert clock.sleeps == []


@pytest.mark.parametrize("seconds", [None, 2])
def test_no_call_waits_for_manually_opened_breaker(clock, seconds):
    runtime = create_runtime(clock, 0)
    runtime.call("trip")
    runtime.open_breaker("t", seconds)
    assert {runtime.call("t").stop_reason for _ in range(30)} == {"circuit_open"}
    assert clock.sleeps == []


def test_invalid_grace_period_is_rejected():
    with pytest.raises(ValueError, match=r"Breaker\(grace_period=\)"):
        Breaker(grace_period=-1)


@pytest.mark.parametrize("path", ["/v1/reports/{}", "/v1/reports/name-{:c}", "/v1/users/{}/report"])
def test_dead_endpoint_does_not_block_others_on_origin(clock, path):
    runtime = Runtime(clock=clock, retry=None)
    with FlakyServer() as server, ResilientSession(runtime, "api") as session:
        server.add("*", lambda request: Reply(503 if "report" in request.path else 200))
        for number in range(97, 107):
            session.get(server.url + path.format(number))

        assert session.get(f"{server.url}/v1/users/97").status_code == 200
        with pytest.raises(NetworkError, match="breaker"):
            session.get(server.url + path.format(120))

        server.down()
        assert session.get(f"{server.url}/v1/users/1").status_code == 503
        with pytest.raises(NetworkError, match="breaker"):
            session.get(f"{server.url}/v1/users/2")


@pytest.mark.parametrize(("status", "expected_code"), [(503, None), (429, "rate_limited")])
def test_hint_pauses_other_endpoints_only_if_throttled(clock, status, expected_code):
    runtime = Runtime(clock=clock)
    with FlakyServer() as server, ResilientSession(runtime, "api") as session:
        server.add("/reports", Reply(status, headers={"Retry-After": "600"}))
        server.add("/users", Reply(200))

        def get_error_code(path):
            try:
                session.get(server.url + path)
            except ToolError as error:
                return error.code
            return None

        assert session.get(f"{server.url}/reports").status_code == status
        assert get_error_code("/reports") == "rate_limited"
        assert get_error_code("/users") == expected_code


def test_many_failing_endpoints_widen_to_whole_origin():
    prefixes = ()
    for name in "abcde":
        prefixes = add_endpoint(prefixes, compute_endpoint_key("GET", f"https://host/{name}?q=1"))
    assert prefixes == ("",)
