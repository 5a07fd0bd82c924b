"""The circuit breaker, which opens for an unavailable upstream but not for a flaky one.

It trips on consecutive failures. By default they must come from several distinct calls, because one
call's retries may fail for its arguments alone. Two conditions raise the threshold:

- Earlier attempts are still in flight. Failures return faster than successes, so those attempts
  will probably succeed.
- The failure rate was already high. Ten consecutive failures have a probability of one in a
  million at a rate of 25%, but are routine at 80%.

A successful attempt on a healthy upstream changes no state, so it causes no write to the store.
"""

import math
from dataclasses import dataclass
from typing import Literal

from msgspec import Struct, field
from msgspec.structs import replace

from fsm_tooluse._core.states import BreakerState
from fsm_tooluse._core.transition_table import BREAKER
from fsm_tooluse._policy.endpoints import WHOLE_UPSTREAM, EndpointPrefixes, add_endpoint
from fsm_tooluse._policy.retry import require_at_least

# "answered" includes error responses such as 404, which prove that the upstream is available.
type AttemptOutcome = Literal["answered", "failed", "unknown"]
type BreakerTransitions = tuple[BreakerTransition, ...]
type CircuitUpdate = tuple[Circuit, BreakerTransitions]

DEFAULT_FAILURE_COUNT = 10
DEFAULT_FAILED_CALL_COUNT = 5
# A refused connection has seen no arguments, so fewer calls prove an outage.
_REFUSED_CALL_COUNT = 2

_BASELINE_FAILURE_RATE = 0.25
_MAX_FAILURE_RATE = 0.8
# At the maximum failure rate, this many attempts fail for each one that is still in flight.
_FAILURES_PER_SUCCESS = round(_MAX_FAILURE_RATE / (1 - _MAX_FAILURE_RATE))
_NEGLIGIBLE_FAILURE_RATE = 0.01
_FAILURE_RATE_DECAY = 0.98
# After failures have lasted this long, attempts in flight no longer raise the threshold.
_IN_FLIGHT_TIMEOUT_SECONDS = 60.0
_PROBE_POLL_SECONDS = 0.2
# With no probe for this long after a cooldown, the upstream's state is unknown.
_STALE_SECONDS = 5.0
# With no probe for this long, a failed probe belongs to a new outage.
_OUTAGE_EXPIRY_SECONDS = 300.0


# The field names are public keywords, and also the stored names in an AdmissionRequest.
@dataclass(frozen=True, kw_only=True)
class Breaker:
    """Circuit breaker settings.

    Attributes:
        failures: The minimum number of consecutive failed attempts that opens the breaker.
            None means 10, from at least 5 distinct calls.
        cooldown: Seconds until the first probe. Each failed probe multiplies it by 1.5.
        max_cooldown: The maximum cooldown, in seconds.
        when_open: Whether calls "fail" immediately, or "wait" within their deadline. With "auto"
            they wait during `grace_period`, and fail after it.
        grace_period: Seconds from the opening of the breaker.
    """

    failures: int | None = None
    cooldown: float = 1.0
    max_cooldown: float = 2.5
    when_open: Literal["auto", "fail", "wait"] = "auto"
    grace_period: float = 15.0

    def __post_init__(self) -> None:
        if self.failures is not None:
            require_at_least("Breaker(failures=)", self.failures, 1)
        require_at_least("Breaker(grace_period=)", self.grace_period, 0)
        require_at_least("Breaker(cooldown=)", self.cooldown, 0)
        require_at_least("Breaker(max_cooldown=)", self.max_cooldown, 0)
        if self.cooldown == math.inf:
            raise ValueError("Breaker(cooldown=) must be finite; open_breaker() has no time limit")
        if self.when_open not in ("auto", "fail", "wait"):
            raise ValueError(
                f'Breaker(when_open=) is "auto", "fail" or "wait", not {self.when_open!r}'
            )


class Circuit(Struct, omit_defaults=True):
    """One breaker's stored state.

    `period` counts transitions: the outcome of an attempt from an earlier period is ignored.
    `until` is the end of the cooldown when OPEN, and of the probe's lease when HALF_OPEN. It is
    None for a breaker that stays open until it is reset. `opened_at` is the start of the outage,
    and None if an operator opened the breaker. `endpoints` match the endpoints that have failed.
    `probed_at` is the start of the current probe, and `failure_seconds` is the longest that it is
    expected to take if it fails, or 0 if that is unknown.
    """

    state: BreakerState = field(name="state", default=BreakerState.CLOSED)
    period: int = field(name="period", default=0)
    failure_count: int = field(name="failures", default=0)
    failing_since: float = field(name="failing_since", default=0.0)
    failure_rate: float = field(name="failure_rate", default=0.0)
    cooldown: float = field(name="cooldown", default=0.0)
    until: float | None = field(name="until", default=0.0)
    probe: str | None = field(name="probe", default=None)
    opened_at: float | None = field(name="opened_at", default=None)
    failed_call_ids: tuple[str, ...] = field(name="failed_calls", default=())
    endpoints: EndpointPrefixes = field(name="endpoints", default=())
    probed_at: float = field(name="probed_at", default=0.0)
    failure_seconds: float = field(name="failure_seconds", default=0.0)

    def has_failures(self) -> bool:
        return self.failure_count > 0 or self.failure_rate > 0

    def applies_to(self, endpoint: str) -> bool:
        """Return whether the circuit is not closed for the endpoint with this key."""
        return self.state is not BreakerState.CLOSED and (
            not endpoint or endpoint.startswith(self.endpoints or WHOLE_UPSTREAM)
        )


class BreakerTransition(Struct, frozen=True):
    trigger: str = field(name="trigger")
    source: BreakerState = field(name="source")
    dest: BreakerState = field(name="dest")
    cooldown: float | None = field(name="cooldown")


def get_blocked_seconds(circuit: Circuit, now: float) -> float | None:
    """Return the seconds until the next admission request, or None if an attempt may start."""
    if circuit.until is None:
        return math.inf
    if circuit.state is BreakerState.CLOSED or now >= circuit.until:
        return None
    return circuit.until - now if circuit.state is BreakerState.OPEN else _PROBE_POLL_SECONDS


def get_outage_seconds(circuit: Circuit, now: float) -> float:
    """Return the age of the outage, for comparison with the grace period.

    Failures return faster than successes. So a probe that outlasts the expected time of a failure
    will probably succeed, and calls wait for it. A probe of an upstream whose state is unknown
    starts a grace period of its own.
    """
    if circuit.opened_at is None:
        return 0.0
    if circuit.probe and now >= circuit.probed_at + circuit.failure_seconds:
        return 0.0 if circuit.failure_seconds else now - circuit.probed_at
    return now - circuit.opened_at


def acquire_probe(circuit: Circuit, token: str, lease_seconds: float, now: float) -> CircuitUpdate:
    """Lease the single probe to attempt `token`. The circuit must not be closed or blocked."""
    idle_seconds = now - (circuit.until or now)
    if idle_seconds > _STALE_SECONDS:
        circuit = replace(circuit, failure_seconds=0.0)
    elif circuit.probe:
        circuit = replace(circuit, failure_seconds=lease_seconds)  # The last probe never ended.
    if idle_seconds > _OUTAGE_EXPIRY_SECONDS and circuit.opened_at is not None:
        circuit = replace(circuit, opened_at=now)
    circuit = replace(circuit, probe=token, probed_at=now, until=now + lease_seconds)
    return _apply_triggers(circuit, "probe")


def record_probe_outcome(
    circuit: Circuit, breaker: Breaker, outcome: AttemptOutcome, now: float
) -> CircuitUpdate:
    if outcome == "answered":
        return close_circuit(circuit)
    if outcome == "unknown":
        return replace(circuit, probe=None, until=now), ()
    cooldown = max(min(circuit.cooldown * 1.5, breaker.max_cooldown), breaker.cooldown)
    return open_circuit(circuit, cooldown, now)


def record_failure(
    circuit: Circuit, breaker: Breaker, call_id: str, older_count: int, is_refused: bool, now: float
) -> CircuitUpdate:
    """Update a closed circuit. `older_count` earlier attempts are still in flight."""
    since = circuit.failing_since if circuit.failure_count else now
    call_ids = circuit.failed_call_ids
    if len(call_ids) < DEFAULT_FAILED_CALL_COUNT and call_id not in call_ids:
        call_ids = (*call_ids, call_id)
    failure_count = circuit.failure_count + 1
    circuit = replace(
        circuit, failure_count=failure_count, failing_since=since, failed_call_ids=call_ids
    )
    required_call_count = _REFUSED_CALL_COUNT if is_refused else DEFAULT_FAILED_CALL_COUNT
    if breaker.failures is None and len(call_ids) < required_call_count:
        return circuit, ()
    threshold = _compute_failure_threshold(breaker, circuit.failure_rate)
    if now - since < _IN_FLIGHT_TIMEOUT_SECONDS:
        threshold += _FAILURES_PER_SUCCESS * older_count
    return begin_outage(circuit, breaker, now) if failure_count >= threshold else (circuit, ())


def begin_outage(circuit: Circuit, breaker: Breaker, now: float) -> CircuitUpdate:
    return open_circuit(replace(circuit, opened_at=now), breaker.cooldown, now)


def record_failure_duration(circuit: Circuit, seconds: float) -> Circuit:
    """Record a failed attempt's duration. An outage may mix immediate errors with timeouts."""
    failure_seconds = max(2 * seconds + _PROBE_POLL_SECONDS, circuit.failure_seconds)
    return replace(circuit, failure_seconds=failure_seconds)


def record_response(circuit: Circuit) -> Circuit:
    """Update a closed circuit after an attempt that the upstream answered."""
    if not circuit.has_failures():
        return circuit
    # Add the consecutive failures, and then this success, to the exponential moving average.
    rate = 1 - (1 - circuit.failure_rate) * _FAILURE_RATE_DECAY**circuit.failure_count
    rate *= _FAILURE_RATE_DECAY
    rate = rate if rate > _NEGLIGIBLE_FAILURE_RATE else 0.0
    return Circuit(circuit.state, circuit.period, failure_rate=rate)


def record_failed_endpoint(circuit: Circuit, endpoint: str) -> Circuit:
    if circuit.state is not BreakerState.CLOSED and not circuit.endpoints:
        return circuit  # It already applies to the whole upstream.
    endpoints = add_endpoint(circuit.endpoints, endpoint)
    return circuit if endpoints is circuit.endpoints else replace(circuit, endpoints=endpoints)


def open_circuit(circuit: Circuit, cooldown: float | None, now: float) -> CircuitUpdate:
    """Open the circuit for `cooldown` seconds, or until it is reset if `cooldown` is None."""
    circuit = Circuit(
        circuit.state,
        circuit.period,
        cooldown=cooldown or 0.0,
        until=None if cooldown is None else now + cooldown,
        opened_at=circuit.opened_at,
        endpoints=circuit.endpoints,
        failure_seconds=circuit.failure_seconds,
    )
    return _apply_triggers(circuit, "trip", cooldown=cooldown)


def close_circuit(circuit: Circuit) -> CircuitUpdate:
    """Clear the failure history. The transition table closes an open circuit via HALF_OPEN."""
    return _apply_triggers(Circuit(circuit.state, circuit.period), "probe", "close")


def _compute_failure_threshold(breaker: Breaker, failure_rate: float) -> int:
    """Return the count that is as improbable as `breaker.failures` is at the baseline rate."""
    rate = min(max(failure_rate, _BASELINE_FAILURE_RATE), _MAX_FAILURE_RATE)
    return round(
        (breaker.failures or DEFAULT_FAILURE_COUNT) * math.log(_BASELINE_FAILURE_RATE, rate)
    )


def _apply_triggers(
    circuit: Circuit, *triggers: str, cooldown: float | None = None
) -> CircuitUpdate:
    """Apply, in order, each trigger that is valid in the circuit's state."""
    transitions = []
    for trigger in triggers:
        source = circuit.state
        if trigger in BREAKER.get_triggers(source):
            circuit = replace(circuit, period=circuit.period + 1)
            BREAKER.events[trigger].trigger(circuit)
            transitions.append(BreakerTransition(trigger, source, circuit.state, cooldown))
    return circuit, tuple(transitions)
