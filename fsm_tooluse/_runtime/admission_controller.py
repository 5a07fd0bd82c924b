"""Admission to one upstream: access to its shared state, and the state that stays local."""

import heapq
import itertools
import math
import threading
from concurrent.futures import Future

from fsm_tooluse._core.errors import ToolError
from fsm_tooluse._core.states import WaitReason
from fsm_tooluse._policy import upstream
from fsm_tooluse._policy.breaker import BreakerTransition
from fsm_tooluse._policy.failure_run import FailureRun
from fsm_tooluse._policy.rejection_pacer import RejectionPacer
from fsm_tooluse._policy.retry_budget import RetryBudget
from fsm_tooluse._policy.store import Reducer, Store
from fsm_tooluse._policy.upstream import (
    UPSTREAMS,
    Admission,
    AdmissionRequest,
    AttemptReport,
    UpstreamState,
)
from fsm_tooluse._runtime.admission_lease import AdmissionLease
from fsm_tooluse._runtime.commands import Sleep
from fsm_tooluse._runtime.lifecycle import Lifecycle
from fsm_tooluse._runtime.store_failover import StoreFailover
from fsm_tooluse._runtime.thread_pool import THREAD_POOL
from fsm_tooluse._runtime.wait_queue import WaitQueue
from fsm_tooluse._serialization.snapshot import compute_fingerprint
from fsm_tooluse._tools.tool import Tool

# For a tool with no timeout: the seconds for which an unanswered probe excludes other attempts.
_PROBE_LEASE_SECONDS = 30.0
# How often the head of the queue polls for a slot whose release would not wake it.
_SHARED_POLL_SECONDS = 0.02
_LOCAL_POLL_SECONDS = 0.4
# Exceeds the error of converting a Unix time back to the monotonic clock.
_ROUNDING_SECONDS = 1e-6
# A loop is slowed down to outlast a hint of up to this length. After a longer one it fails fast.
_MAX_OUTLASTED_HINT_SECONDS = 180.0
# Throttling within this time of the end of a pause shows that too many calls were released.
_PAUSE_RELEASE_SECONDS = 3.0
# Attempts that start and fail within this time do so in any order, so they count as simultaneous.
_BURST_SECONDS = 0.25


class AdmissionController:
    """Admits attempts to one upstream, under the strictest limits of the tools that share it."""

    def __init__(self, name: str, failover: StoreFailover) -> None:
        self.name = name
        self._interval: float | None = None
        self._max_concurrency: int | None = None
        self._failover = failover
        self.reset()

    def reset(self) -> None:
        self.budget = RetryBudget()
        self._cached_admission: Admission | None = None
        self._is_healthy = False
        self._started_count = itertools.count()
        self._ended_count = itertools.count()
        self._wait_queue = WaitQueue()
        # A heap of the monotonic start times that cancelled calls had reserved.
        self._unused_reservations: list[float] = []
        self._pacer: RejectionPacer | None = None
        self._pause_pacer: RejectionPacer | None = None
        # The monotonic time at which the last pause that held a call ends.
        self._pause_end = -math.inf
        self._failure_run = FailureRun()
        self._max_failed_number = 0
        self._lock = threading.RLock()
        # Attempts are counted in one-second samples, as the first estimate of a learned rate.
        self._sample_end = -math.inf
        self._sample_start_number = 0
        self._previous_sample_count = 0

    def apply_limits(self, tool: Tool) -> None:
        self._cached_admission = None
        self._is_healthy = False
        if tool.interval:
            self._interval = max(tool.interval, self._interval or 0)
        if limit := tool.max_concurrency:
            self._max_concurrency = min(limit, self._max_concurrency or limit)

    def admit(self, lifecycle: Lifecycle, now: float) -> tuple[Admission, AdmissionLease | None]:
        """Request an attempt at monotonic time `now`. A lease is returned if it may begin."""
        admission = self._cached_admission
        request = store = None
        if admission is None:
            if self._unused_reservations and (
                wait := self._take_unused_reservation(lifecycle, now)
            ):
                return wait, None
            request = self._build_request(lifecycle, _get_attempt_token(lifecycle), now)
            store, admission = self._request_admission(lifecycle, request, now)
            if admission.wait:
                return admission, None
            self.remove_waiting_call(lifecycle)
        elif lifecycle.wait_reason:
            self._wait_queue.remove(lifecycle)  # The temporary limit that it queued for has ended.
        if not lifecycle.call.attempts and (share := lifecycle.retry.budget):
            self.budget.deposit_tokens(share, now)
        sequence_number = next(self._started_count)
        if now >= self._sample_end:
            sample_count = sequence_number - self._sample_start_number
            self._previous_sample_count = sample_count if now < self._sample_end + 1 else 0
            self._sample_start_number = sequence_number
            self._sample_end = now + 1
        return admission, AdmissionLease(self.name, sequence_number, admission, request, store)

    def should_wait_for_breaker(self, lifecycle: Lifecycle, wait: Admission, now: float) -> bool:
        """Apply `when_open="auto"` to a call that the breaker blocks at monotonic time `now`."""
        breaker = lifecycle.breaker
        if not (breaker and _paces_rejections(lifecycle)) or wait.opened_at is None:
            return False
        call = lifecycle.call
        time_left = lifecycle.get_time_left(now + lifecycle.unix_offset)
        # With a longer cooldown, no probe could close the breaker within the grace period.
        is_in_grace_period = max(wait.outage_seconds, breaker.cooldown) < breaker.grace_period
        with self._lock:
            if self._pacer is None or self._pacer.opened_at != wait.opened_at:
                self._pacer = RejectionPacer(wait.opened_at, now, is_idle=not is_in_grace_period)
            is_arrival = not call.attempts and lifecycle.wait_reason != "circuit"
            self._pacer.record_waiting_call(call.id, is_arrival, now)
            if (is_in_grace_period and wait.delay < time_left) or not self._pacer.take_token(now):
                return True
            self._pacer.remove_waiting_call(call.id)
            return False

    def should_wait_for_pause(self, lifecycle: Lifecycle, wait: Admission, now: float) -> bool:
        """Return whether a call waits for a pause that outlasts its deadline, to slow its loop."""
        time_left = lifecycle.get_time_left(now + lifecycle.unix_offset)
        if not (time_left <= wait.delay <= _MAX_OUTLASTED_HINT_SECONDS):
            return False
        if not _paces_rejections(lifecycle):
            return False
        call = lifecycle.call
        with self._lock:
            pacer = self._pause_pacer = self._pause_pacer or RejectionPacer(now, now, is_idle=True)
            is_arrival = not call.attempts and lifecycle.wait_reason != "pause"
            pacer.record_waiting_call(call.id, is_arrival, now)
            if not pacer.take_token(now):
                return True
            pacer.remove_waiting_call(call.id)
            return False

    def remove_waiting_call(self, lifecycle: Lifecycle) -> None:
        if self._pacer:
            self._pacer.remove_waiting_call(lifecycle.call.id)
        if self._pause_pacer:
            self._pause_pacer.remove_waiting_call(lifecycle.call.id)

    def get_wakeup(self, lifecycle: Lifecycle) -> Future[None] | None:
        """Return the future that is done when a call that is queued should ask again."""
        return self._wait_queue.get_wakeup(lifecycle)

    def settle(
        self, lifecycle: Lifecycle, lease: AdmissionLease
    ) -> tuple[Admission | None, tuple[BreakerTransition, ...]]:
        """Report an attempt. Return the breaker's wait for a retry, and its transitions."""
        if lease.store and self.try_settle_locally(lifecycle, lease):
            return None, ()
        ended_count = next(self._ended_count)
        error = lifecycle.call.error
        outcome = lifecycle.outcome
        slot = lease.admission.slot
        if self._is_healthy and not (slot or (error and (outcome == "failed" or error.retryable))):
            return None, ()
        if outcome == "answered":
            self._failure_run.record_response(lease.sequence_number)
            if not (error or lease.request) and self._cached_admission and lifecycle.breaker:
                self._update(upstream.record_success, lease.admission.period)
                return None, ()
        pause = None
        if error and error.retryable and lifecycle.tool.shares_retry_after and outcome != "unknown":
            pause = error.retry_after
        abandoned = lifecycle.abandoned_attempt
        if abandoned and abandoned.done():
            abandoned = None
        report = AttemptReport(
            lease.request or self._build_request(lifecycle, lifecycle.call.id, 0),
            lease.admission,
            outcome,
            max(lease.sequence_number - ended_count, 0),
            pause,
            None if abandoned else slot,
        )
        if error and outcome != "unknown":
            self._describe_error(report, lifecycle, lease, error, ended_count)
        _, result = self._update(upstream.record_attempt, report, lease.store)
        if slot and abandoned:
            # The callback runs in a pool thread that already counts as idle, so it must not block.
            abandoned.add_done_callback(
                lambda _: THREAD_POOL.submit(self._release_slot, slot, lease.store)
            )
        elif slot:
            self._handle_released_slot(slot)
        return result

    def try_settle_locally(self, lifecycle: Lifecycle, lease: AdmissionLease) -> bool:
        """Settle a success that would change nothing in a durable store. Return whether it did."""
        failover = self._failover
        # Under a rate limit, the report's read lets Redis compact the events of admissions.
        has_limit = lease.admission.slot or self._interval
        if lifecycle.call.error or has_limit or lease.store is not failover.store:
            return False
        if failover.get_healthy_state(self.name) is None:
            return False
        next(self._ended_count)
        return True

    def apply_override[Event, Result](
        self, reducer: Reducer[UpstreamState, Event, Result], event: Event
    ) -> Result:
        """Apply an operator's read or change. There is no failover: a store outage raises."""
        if self._failover.store.durable:
            return self._failover.update_shared(self.name, reducer, event)
        return self._update(reducer, event)[1]

    def cancel_wait(self, lifecycle: Lifecycle) -> None:
        """Release the call's reserved start time, or its position in a queue."""
        if lifecycle.wait_reason == "rate_limit" and lifecycle.call.stop_reason == "cancelled":
            wait = lifecycle.call.history[-2]
            with self._lock:
                heapq.heappush(
                    self._unused_reservations, wait.ts + (wait.delay or 0) - lifecycle.unix_offset
                )
        # A call that is only suspended, as under Celery, still waits for the breaker.
        if type(lifecycle.command) is not Sleep:
            self.remove_waiting_call(lifecycle)
        if self._wait_queue.is_head(lifecycle):
            self._update(upstream.release_slot, _get_attempt_token(lifecycle))
        self._wait_queue.remove(lifecycle)

    def _describe_error(
        self,
        report: AttemptReport,
        lifecycle: Lifecycle,
        lease: AdmissionLease,
        error: ToolError,
        ended_count: int,
    ) -> None:
        """Add to `report` what the attempt's `error` shows about the upstream."""
        call = lifecycle.call
        report.is_timeout = error.code == "timeout" or error.status in (408, 504)
        report.is_refused = error.code == "connection_refused"
        if report.pause:
            report.is_endpoint_pause = not error.is_throttled
        if report.outcome == "failed":
            for transition in reversed(call.history):
                if transition.trigger == "attempt":
                    report.seconds = lifecycle.get_time() - transition.ts
                    break
            if lease.sequence_number >= self._max_failed_number:
                self._max_failed_number = lease.sequence_number
            elif report.seconds < _BURST_SECONDS:
                report.older_count = max(self._max_failed_number - ended_count, 0)
            run = self._failure_run
            run.record_failure(lease.sequence_number, is_first_attempt=call.attempts == 1)
            # Opening delays every call by a slow probe, so it waits until calls are being lost.
            report.is_outage = (
                call.attempts >= lifecycle.retry.attempts
                and run.is_outage()
                and _paces_rejections(lifecycle)
                and not (lifecycle.breaker and lifecycle.breaker.failures)
            )
        elif error.is_throttled and not self._is_hint_sufficient(lifecycle, lease, error):
            report.is_throttled = True
            sample_count = lease.sequence_number + 1 - self._sample_start_number
            report.recent_count = max(sample_count, self._previous_sample_count)
            rate_key = report.request.parent_slot, report.request.scope
            report.queued_count = self._wait_queue.get_length(rate_key)

    def _is_hint_sufficient(
        self, lifecycle: Lifecycle, lease: AdmissionLease, error: ToolError
    ) -> bool:
        """Return whether the hint of `error` will end the throttling without a learned rate."""
        hint = error.retry_after
        # If throttling follows a wait, the end of each wait releases more calls than are accepted.
        if not hint or lifecycle.call.attempts > 1 or lease.admission.paced_start:
            return False
        unix_time = lifecycle.get_time()
        if 0 <= unix_time - lifecycle.unix_offset - self._pause_end < _PAUSE_RELEASE_SECONDS:
            return False
        if lifecycle.tool.shares_retry_after or not _paces_rejections(lifecycle):
            return True
        # If this call fails at once and no pause holds the next one, a loop consumes its input.
        return not lifecycle.get_time_left(unix_time) <= hint <= _MAX_OUTLASTED_HINT_SECONDS

    def _take_unused_reservation(self, lifecycle: Lifecycle, now: float) -> Admission | None:
        with self._lock:
            while self._unused_reservations and lifecycle.wait_reason != "rate_limit":
                if (delay := heapq.heappop(self._unused_reservations) - now) > 0:
                    return Admission(wait="rate_limit", delay=delay)
        return None

    def _update[Event, Result](
        self,
        reducer: Reducer[UpstreamState, Event, Result],
        event: Event,
        store: Store | None = None,
    ) -> tuple[Store, Result]:
        failover = self._failover
        if failover.is_durable or self._interval or self._max_concurrency:
            return failover.update(self.name, reducer, event, store)
        store = failover.store
        return store, store.update(UPSTREAMS, self.name, self._reduce_and_cache, (reducer, event))

    def _reduce_and_cache[Event, Result](
        self,
        state: UpstreamState,
        update: tuple[Reducer[UpstreamState, Event, Result], Event],
        _now: float,
    ) -> tuple[UpstreamState | None, Result]:
        """Only this controller changes an in-memory upstream, so it can cache the decision."""
        reducer, event = update
        new_state, result = reducer(state, event, self._failover.get_local_time())
        state = new_state or UPSTREAMS.default
        if state.admits_all():
            self._cached_admission = Admission(state.circuit.period)
            self._is_healthy = not state.circuit.has_failures()
        else:
            self._cached_admission = None
            self._is_healthy = False
        return new_state, result

    def _build_request(self, lifecycle: Lifecycle, token: str, now: float) -> AdmissionRequest:
        call = lifecycle.call
        request = AdmissionRequest(
            token,
            lifecycle.breaker,
            compute_fingerprint(call.scope) if call.scope else "",
            (lifecycle.tool.timeout or _PROBE_LEASE_SECONDS) + 1,
            self._interval,
            self._max_concurrency,
            self._failover.slot_lease_seconds,
        )
        if get_endpoint_key := lifecycle.tool.get_endpoint_key:
            request.endpoint = get_endpoint_key(call)
        if lifecycle.parent:
            self._inherit_parent_lease(lifecycle, request)
        if self._interval:
            request.has_reservation = lifecycle.wait_reason == "rate_limit"
            request.time_left = lifecycle.get_time_left(now + lifecycle.unix_offset)
        return request

    def _request_admission(
        self, lifecycle: Lifecycle, request: AdmissionRequest, now: float
    ) -> tuple[Store, Admission]:
        """Ask the store, unless earlier calls are queued for a slot or for the learned rate."""
        queue = self._wait_queue
        slot_key = request.parent_slot, None
        rate_key = request.parent_slot, request.scope
        key = rate_key if queue.has_queue(rate_key) else slot_key
        is_queued = request.max_concurrency is not None or queue.has_queue(key)
        if is_queued:
            # Enqueue before the store is asked, so that no release is missed.
            is_urgent = key is rate_key and _has_waited_outside_queue(lifecycle, now)
            queue.enqueue(lifecycle, key, now, is_urgent=is_urgent)
            if not queue.is_head(lifecycle):
                reason: WaitReason = "pause" if key is rate_key else "slot"
                return self._failover.store, Admission(wait=reason, delay=math.inf)
        history = lifecycle.call.history
        if len(history) == 1 and not (is_queued or request.interval):
            # A concurrent call's read that began after this call did is as current as its own.
            started_at = history[0].ts - lifecycle.unix_offset + _ROUNDING_SECONDS
            if state := self._failover.get_healthy_state(self.name, started_at):
                return self._failover.store, Admission(state.circuit.period)
        store, admission = self._update(upstream.admit_attempt, request)
        if admission.wait == "pause" and not admission.is_paced:
            self._pause_end = now + admission.delay
        if admission.is_paced and admission.delay < lifecycle.get_time_left(
            now + lifecycle.unix_offset
        ):
            is_urgent = _has_waited_outside_queue(lifecycle, now)
            queue.enqueue(lifecycle, rate_key, now, is_urgent=is_urgent)
        elif admission.wait == "slot":
            if not is_queued:
                queue.enqueue(lifecycle, slot_key, now, is_urgent=False)
            # If it joined the queue only now, a release may have been missed.
            must_poll = store.durable or request.parent_slot is not None or not is_queued
            delay = _SHARED_POLL_SECONDS if must_poll else _LOCAL_POLL_SECONDS
            return store, Admission(wait="slot", delay=delay)
        elif is_queued or lifecycle.wait_reason:
            queue.remove(lifecycle)
        if admission.slot:
            self._failover.start_renewing(self.name, admission.slot, store)
        return store, admission

    def _inherit_parent_lease(self, lifecycle: Lifecycle, request: AdmissionRequest) -> None:
        leases = (ancestor.lease for ancestor in lifecycle.iter_ancestors())
        lease = next((lease for lease in leases if lease and lease.upstream == self.name), None)
        if lease and lease.request:
            request.parent_token = lease.request.parent_token or lease.request.token
            request.parent_slot = lease.admission.slot

    def _release_slot(self, slot: str, store: Store | None) -> None:
        self._update(upstream.release_slot, slot, store)
        self._handle_released_slot(slot)

    def _handle_released_slot(self, slot: str) -> None:
        self._failover.stop_renewing(self.name, slot)
        self._wait_queue.wake_heads()


def _paces_rejections(lifecycle: Lifecycle) -> bool:
    breaker = lifecycle.breaker
    is_automatic = breaker is not None and breaker.when_open == "auto"
    return is_automatic and not lifecycle.call.waits_for_breaker and lifecycle.retry.attempts > 1


def _has_waited_outside_queue(lifecycle: Lifecycle, now: float) -> bool:
    """Return whether the call goes before newer calls that wait for a learned rate."""
    if lifecycle.wait_reason == "pause":
        return True
    # After a short backoff it would be sent first again, and use all its attempts in one window.
    error = lifecycle.call.error
    unix_time = now + lifecycle.unix_offset
    return error is not None and (bool(error.retry_after) or lifecycle.is_overdue(unix_time))


def _get_attempt_token(lifecycle: Lifecycle) -> str:
    call = lifecycle.call
    return f"{call.id}.{call.attempts}" if call.attempts else call.id
