"""One upstream's shared state, and the reducers that admit attempts and record their outcomes.

One reducer evaluates the breaker, the pause and the limits together. So an attempt costs two
updates of one key, and a waiting call holds no slot and no probe.
"""

import math
from collections.abc import Callable

from msgspec import Struct, field
from msgspec.structs import replace

from fsm_tooluse._core.states import BreakerState, WaitReason
from fsm_tooluse._policy import breaker, learned_rate, limits, pause, slow_start
from fsm_tooluse._policy.breaker import AttemptOutcome, Breaker, BreakerTransitions, Circuit
from fsm_tooluse._policy.learned_rate import LearnedRates, PacedStart
from fsm_tooluse._policy.slow_start import SlowStart
from fsm_tooluse._policy.store import EventType, Table

# A store's time that moves back by more than this is a step of its clock.
_CLOCK_STEP_SECONDS = 1.0

type _UpstreamReducer[Event, Result] = Callable[
    [UpstreamState, Event, float], tuple[UpstreamState, Result]
]


class UpstreamState(Struct, frozen=True, omit_defaults=True):
    """All times in it are the store's time plus `clock_offset`."""

    circuit: Circuit = field(name="circuit", default_factory=Circuit)
    pauses: pause.Pauses = field(name="pauses", default_factory=dict)
    next_start_time: float = field(name="next_start", default=0.0)
    slots: limits.Leases = field(name="slots", default_factory=dict)
    queue: limits.Leases = field(name="queue", default_factory=dict)
    ramp: SlowStart | None = field(name="slow_start", default=None)
    rates: LearnedRates = field(name="rates", default_factory=dict)
    updated_at: float | None = field(name="updated_at", default=None)
    clock_offset: float = field(name="clock_offset", default=0.0)

    def admits_all(self) -> bool:
        """Return whether every attempt without a rate or concurrency limit would be admitted."""
        is_closed = self.circuit.state is BreakerState.CLOSED
        return is_closed and not (self.pauses or self.ramp or self.rates)

    def is_healthy(self) -> bool:
        """Return whether, in addition, a successful attempt would leave the state unchanged."""
        return self.admits_all() and not self.circuit.has_failures()


class AdmissionRequest(Struct):
    """A request to start one attempt.

    Attributes:
        token: Identifies the attempt's leases. The text before a "." is the call id.
        scope: The key of the pause and the learned rate that apply.
        probe_lease, slot_lease: Lease durations, in seconds.
        interval: The rate limit, as seconds between attempts.
        time_left: Seconds until the deadline. No start time is reserved after it.
        has_reservation: Whether the call has already waited for its reserved start time.
        parent_token, parent_slot: Those of the enclosing attempt on the same upstream.
        endpoint: The key of the endpoint, or "" if the upstream is not divided into endpoints.
    """

    token: str = field(name="token")
    breaker: Breaker | None = field(name="breaker")
    scope: str = field(name="scope")
    probe_lease: float = field(name="probe_lease")
    interval: float | None = field(name="interval", default=None)
    max_concurrency: int | None = field(name="max_concurrency", default=None)
    slot_lease: float = field(name="slot_lease", default=0.0)
    time_left: float = field(name="time_left", default=0.0)
    has_reservation: bool = field(name="has_turn", default=False)
    parent_token: str | None = field(name="outer_token", default=None)
    parent_slot: str | None = field(name="outer_slot", default=None)
    endpoint: str = field(name="endpoint", default="")


class Admission(Struct, frozen=True):
    """The attempt may start if `wait` is None. Otherwise it must wait `delay` seconds.

    Attributes:
        slot_count: The slots in use, including this attempt's.
        is_paced: Whether a learned rate applies, so that calls wait in a queue.
        opened_at, outage_seconds: The start and the age of the outage that causes the wait.
            `opened_at` is None if an operator opened the breaker.
    """

    period: int = field(name="period", default=0)
    slot: str | None = field(name="slot", default=None)
    is_pause_probe: bool = field(name="tests_pause", default=False)
    transitions: BreakerTransitions = field(name="moves", default=())
    wait: WaitReason | None = field(name="wait", default=None)
    delay: float = field(name="delay", default=0.0)
    slot_count: int = field(name="slot_count", default=0)
    paced_start: PacedStart | None = field(name="paced_start", default=None)
    is_paced: bool = field(name="paced", default=False)
    opened_at: float | None = field(name="opened_at", default=None)
    outage_seconds: float = field(name="outage_seconds", default=0.0)


class AttemptReport(Struct):
    """The outcome of an admitted attempt.

    Attributes:
        older_count: The number of earlier attempts that are still in flight.
        pause: The server's Retry-After, in seconds.
        slot: The slot to release.
        is_throttled: Whether the attempt was throttled, and a pause alone will not prevent that.
        recent_count: The attempts that this process started in about the last second.
        queued_count: The calls that wait in this process for the learned rate.
        seconds: The duration of a failed attempt.
        is_outage: Whether this process has seen an outage that the failure count cannot show.
        is_endpoint_pause: Whether `pause` applies to the request's endpoint only.
    """

    request: AdmissionRequest = field(name="request")
    admission: Admission = field(name="admission")
    outcome: AttemptOutcome = field(name="outcome")
    older_count: int = field(name="older")
    pause: float | None = field(name="pause")
    slot: str | None = field(name="slot")
    is_timeout: bool = field(name="timed_out", default=False)
    is_throttled: bool = field(name="throttled", default=False)
    recent_count: int = field(name="recent_count", default=0)
    is_refused: bool = field(name="refused", default=False)
    queued_count: int = field(name="queued_count", default=0)
    seconds: float = field(name="seconds", default=0.0)
    is_outage: bool = field(name="outage", default=False)
    is_endpoint_pause: bool = field(name="endpoint_pause", default=False)


def _compensate_clock_steps[Event, Result](
    reducer: _UpstreamReducer[Event, Result],
) -> _UpstreamReducer[Event, Result]:
    """Keep a backward step of a shared store's clock from extending every wait."""

    def reduce(state: UpstreamState, event: Event, now: float) -> tuple[UpstreamState, Result]:
        now += state.clock_offset
        if state.updated_at is not None and (step := state.updated_at - now) > _CLOCK_STEP_SECONDS:
            state = replace(state, clock_offset=state.clock_offset + step)
            now += step
        new_state, result = reducer(state, event, now)
        return state if new_state is state else replace(new_state, updated_at=now), result

    return reduce


@_compensate_clock_steps
def admit_attempt(
    state: UpstreamState, request: AdmissionRequest, now: float
) -> tuple[UpstreamState, Admission]:
    """Decide whether an attempt may start, and acquire its leases if so."""
    circuit = state.circuit
    # An attempt nested in the probe is part of it. Rejecting it would fail every probe.
    needs_probe = circuit.applies_to(request.endpoint) and (
        request.breaker is not None
        and (circuit.probe is None or circuit.probe != request.parent_token)
    )
    if needs_probe and (breaker_wait := _get_breaker_wait(circuit, request, now)):
        return state, breaker_wait

    rate = state.rates.get(request.scope)
    if rate and rate.is_expired(now):
        rate = None
    pause_key = _find_pause_key(state.pauses, request) if state.pauses else ""
    scope_pause = state.pauses.get(pause_key)
    is_paused = scope_pause is not None and now < scope_pause.until
    if scope_pause and is_paused and now < scope_pause.probe_at:
        delay = scope_pause.until - now
        # One endpoint's pause must not hold the queue of its whole scope.
        is_paced = rate is not None and pause_key == request.scope
        return state, Admission(wait="pause", delay=delay, is_paced=is_paced)
    if rate and now < rate.next_start_time:
        return state, Admission(wait="pause", delay=rate.next_start_time - now, is_paced=True)

    slot = None
    if limit := _get_concurrency_limit(state, request, now):
        slots = limits.remove_expired_leases(state.slots, now)
        queue = limits.remove_expired_leases(state.queue, now)
        slot = limits.find_free_slot(slots, queue, limit, request.token, request.parent_slot)
        if slot is None:
            new_queue = limits.join_queue(queue, request.token, now)
            return replace(state, queue=new_queue) if new_queue else state, Admission(wait="slot")
        state = replace(state, slots=slots, queue=limits.remove_lease(queue, request.token))

    if request.interval and not request.has_reservation:
        delay = max(state.next_start_time - now, 0.0)
        if not delay or delay < request.time_left:
            state = replace(state, next_start_time=now + delay + request.interval)
        if delay:
            return state, Admission(wait="rate_limit", delay=delay)

    transitions: BreakerTransitions = ()
    paced_start = None
    if slot:
        state = replace(state, slots={**state.slots, slot: now + request.slot_lease})
    if is_paused:
        state = replace(state, pauses=pause.extend_pause(state.pauses, pause_key, 0, now))
    if rate:
        rate, paced_start = learned_rate.consume_start_time(rate, now)
        state = replace(state, rates=learned_rate.store_rate(state.rates, request.scope, rate))
    if needs_probe:
        circuit, transitions = breaker.acquire_probe(
            circuit, request.token, request.probe_lease, now
        )
        state = replace(state, circuit=circuit)
    return state, Admission(
        circuit.period,
        slot,
        is_paused,
        transitions,
        slot_count=len(state.slots),
        paced_start=paced_start,
    )


@_compensate_clock_steps
def record_attempt(
    state: UpstreamState, report: AttemptReport, now: float
) -> tuple[UpstreamState, tuple[Admission | None, BreakerTransitions]]:
    """Record an outcome. The result is (the breaker's wait for a retry, its transitions)."""
    circuit, transitions = _update_circuit(state.circuit, report, now)
    if transitions and circuit.state is BreakerState.CLOSED:
        ramp: SlowStart | None = slow_start.begin_slow_start(state.ramp, now)
    else:
        if report.outcome == "failed" and circuit.state is not BreakerState.CLOSED:
            circuit = breaker.record_failure_duration(circuit, report.seconds)
        ramp = state.ramp and _update_ramp(state.ramp, report, now)
    pauses = _update_pauses(state.pauses, report, now)
    rates = _update_rates(state.rates, report, now) if state.rates or report.is_throttled else None
    if circuit is not state.circuit or pauses is not state.pauses or ramp is not state.ramp:
        state = replace(state, circuit=circuit, pauses=pauses, ramp=ramp)
    if rates is not None and rates is not state.rates:
        state = replace(state, rates=rates)
    if report.slot:
        state = replace(state, slots=limits.remove_lease(state.slots, report.slot))
    return state, (_get_breaker_wait(circuit, report.request, now), transitions)


def record_success(state: UpstreamState, period: int, _now: float) -> tuple[UpstreamState, None]:
    """Record a success that was admitted in `period`, when the state admitted all attempts.

    It is cheaper than `record_attempt`. It has no event type, so it is for the memory store only.
    """
    if state.circuit.period != period:
        return state, None
    return replace(state, circuit=breaker.record_response(state.circuit)), None


def _get_breaker_wait(circuit: Circuit, request: AdmissionRequest, now: float) -> Admission | None:
    if request.breaker is None or not circuit.applies_to(request.endpoint):
        return None
    if (delay := breaker.get_blocked_seconds(circuit, now)) is None:
        return None
    age = breaker.get_outage_seconds(circuit, now)
    return Admission(wait="circuit", delay=delay, opened_at=circuit.opened_at, outage_seconds=age)


def _get_concurrency_limit(
    state: UpstreamState, request: AdmissionRequest, now: float
) -> int | None:
    if state.ramp is None or request.breaker is None or now >= state.ramp.expires_at:
        return request.max_concurrency
    window = int(state.ramp.window)
    return min(window, request.max_concurrency or window)


def _update_circuit(circuit: Circuit, report: AttemptReport, now: float) -> breaker.CircuitUpdate:
    request = report.request
    if request.breaker is None or report.admission.period != circuit.period:
        return circuit, ()
    if circuit.probe == request.token:
        return breaker.record_probe_outcome(circuit, request.breaker, report.outcome, now)
    is_closed = circuit.state is BreakerState.CLOSED
    if report.outcome == "failed":
        circuit = breaker.record_failed_endpoint(circuit, request.endpoint)
        if is_closed and report.is_outage:
            return breaker.begin_outage(circuit, request.breaker, now)
        if is_closed:
            call_id = request.token.partition(".")[0]
            older_count = report.older_count
            return breaker.record_failure(
                circuit, request.breaker, call_id, older_count, report.is_refused, now
            )
    elif report.outcome == "answered" and is_closed:
        return breaker.record_response(circuit), ()
    return circuit, ()


def _update_ramp(ramp: SlowStart, report: AttemptReport, now: float) -> SlowStart | None:
    if now >= ramp.expires_at:
        return None
    admission = report.admission
    if admission.slot and report.is_timeout:
        return slow_start.shrink_window(ramp, admission.slot_count, now)
    if admission.slot and report.outcome == "answered":
        return slow_start.grow_window(ramp, admission.slot_count, now)
    return ramp


def _update_rates(rates: LearnedRates, report: AttemptReport, now: float) -> LearnedRates:
    rates = learned_rate.remove_expired_rates(rates, now)
    scope = report.request.scope
    start = report.admission.paced_start
    rate = rates.get(scope)
    if report.is_throttled and rate:
        new_rate = learned_rate.decrease_rate(rate, start, report.queued_count, report.pause or 0.0)
    elif report.is_throttled:
        new_rate = learned_rate.create_rate(report.recent_count, now)
    elif rate and report.outcome == "answered" and not report.pause:
        new_rate = learned_rate.increase_rate(rate, start)
    else:
        return rates
    return rates if new_rate is rate else learned_rate.store_rate(rates, scope, new_rate)


def _find_pause_key(pauses: pause.Pauses, request: AdmissionRequest) -> str:
    """Return the key of the scope's pause or of the endpoint's, whichever ends later."""
    keys = request.scope, request.scope + request.endpoint
    return max(keys, key=lambda key: pauses[key].until if key in pauses else -math.inf)


def _update_pauses(pauses: pause.Pauses, report: AttemptReport, now: float) -> pause.Pauses:
    request = report.request
    if report.pause:
        key = request.scope + request.endpoint if report.is_endpoint_pause else request.scope
        return pause.extend_pause(pauses, key, report.pause, now)
    if report.admission.is_pause_probe and report.outcome == "answered":
        return pause.remove_pause(pauses, _find_pause_key(pauses, request))
    # Every call decodes all pauses, so remove the expired ones as soon as the oldest expires.
    if pauses and next(iter(pauses.values())).until <= now:
        return pause.remove_expired_pauses(pauses, now)
    return pauses


def release_slot(state: UpstreamState, token: str, _now: float) -> tuple[UpstreamState, None]:
    """Release the slot or the queue entry of `token`."""
    slots = limits.remove_lease(state.slots, token)
    return replace(state, slots=slots, queue=limits.remove_lease(state.queue, token)), None


@_compensate_clock_steps
def renew_slots(
    state: UpstreamState, renewal: tuple[list[str], float], now: float
) -> tuple[UpstreamState, None]:
    """Renew the leases of the slots that are still held."""
    slot_names, lease_seconds = renewal
    renewed = {name: now + lease_seconds for name in slot_names if name in state.slots}
    return replace(state, slots=state.slots | renewed), None


@_compensate_clock_steps
def open_breaker(
    state: UpstreamState, cooldown: float | None, now: float
) -> tuple[UpstreamState, BreakerTransitions]:
    """Apply an operator's command. The breaker then covers every endpoint, and no call waits."""
    circuit = replace(state.circuit, opened_at=None, endpoints=())
    circuit, transitions = breaker.open_circuit(circuit, cooldown, now)
    return replace(state, circuit=circuit), transitions


@_compensate_clock_steps
def reset_breaker(
    state: UpstreamState, _event: None, _now: float
) -> tuple[UpstreamState, BreakerTransitions]:
    circuit, transitions = breaker.close_circuit(state.circuit)
    return replace(state, circuit=circuit, pauses={}, ramp=None, rates={}), transitions


@_compensate_clock_steps
def import_v1_state(
    state: UpstreamState, v1_state: UpstreamState, _now: float
) -> tuple[UpstreamState, None]:
    """Copy a value of `UPSTREAMS_V1`, unless this version has already written the upstream."""
    if state.updated_at is not None:
        return state, None
    return UpstreamState(v1_state.circuit, v1_state.pauses, v1_state.next_start_time), None


def _create_table(name: str) -> Table[UpstreamState]:
    return Table(
        name,
        UpstreamState,
        UpstreamState(),
        lifetime=30 * 86400,
        capacity=10_000,
        durable=False,
        event_types=(
            EventType("admit", admit_attempt, AdmissionRequest),
            EventType("settle", record_attempt, AttemptReport),
            EventType("release", release_slot, str),
            EventType("renew", renew_slots, tuple[list[str], float]),
            EventType("open_by_hand", open_breaker, float | None),
            EventType("reset_by_hand", reset_breaker, None),
        ),
    )


UPSTREAMS = _create_table("upstreams.v2")
# Only read. Version 2 added fields with defaults, so its reducers also fold version 1's events.
UPSTREAMS_V1 = _create_table("upstreams.v1")
