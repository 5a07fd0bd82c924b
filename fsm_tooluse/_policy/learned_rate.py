"""The send rate that is learned from throttling responses whose hint is absent or too short.

A rate is in one of three modes:

- Pacing. Each throttled attempt lowers the rate to just below the measured throughput, and accepted
  attempts raise it again. During a run of throttled attempts, the interval backs off.
- Trial. Pacing assumes a rate limit. If throttling is independent of the rate, pacing lowers it
  without end. So when lowering it has not helped, or calls accumulate, a few attempts are sent
  much faster. A rate limit accepts no more than before, and pacing resumes.
- Tolerance. The trial raised the throughput, so the rate grows without a bound. Pacing resumes if
  clearly more attempts are throttled than in the trial.

Attempts are numbered as they start. Those between two throttled attempts count as accepted, because
their responses can take much longer than a throttling response.
"""

from msgspec import Struct, field
from msgspec.structs import replace

from fsm_tooluse._policy.throughput import ThroughputSample, correct_sample, extend_sample

_LIFETIME_SECONDS = 120.0
# A rate that is in use does not expire before this many consecutive attempts were accepted.
_EXPIRY_RUN_LENGTH = 200
_MAX_SCOPE_COUNT = 1000
_MIN_INITIAL_RATE = 10
_MIN_INTERVAL_SECONDS = 1e-6
_MAX_INTERVAL_SECONDS = 10.0

_INTERVAL_MARGIN = 1.03
# A sample with fewer accepted attempts counts as this large, which limits the first decrease.
_MIN_SAMPLE_SIZE = 4
# Time beyond this multiple of the scheduled intervals was idle.
_MAX_BUSY_RATIO = 1.25
# The backoff is this fraction of the time for which every attempt has been throttled.
_BACKOFF_FRACTION = 0.5
_MAX_BACKOFF_SECONDS = 5.0
# The backoff that applies before the attempt's response is known.
_MAX_UNCONFIRMED_BACKOFF_SECONDS = 0.5
# A throttling response is assumed to arrive within this time.
_THROTTLING_LATENCY_SECONDS = 1.0

_LONG_RUN_LENGTH = 30
# The rate grows slowly for this multiple of the last pause.
_PAUSE_COST = 8
_GROWTH_PER_SECOND = 0.03
_GROWTH_PER_ATTEMPT = 0.002
_MAX_GROWTH_PER_ATTEMPT = 0.1

_ANOMALY_SLOWDOWN = 1.1
_INITIAL_TRIAL_THRESHOLD = 4
_MAX_TRIAL_THRESHOLD = 16
# The queue growth that starts a trial, per unit of the trial threshold: 20% to 80%.
_TRIAL_QUEUE_GROWTH = 0.05
_TRIAL_SPEEDUP = 10
_TRIAL_RUN_COUNT = 4
# A trial fails at this many throttled attempts, plus two for each accepted attempt.
_TRIAL_THROTTLED_COUNT = 6
# The multiple of the paced rate that a trial must get accepted, at first and after a tolerance.
_INITIAL_REQUIRED_GAIN = 1.5
_REPEATED_REQUIRED_GAIN = 2.0
# The tolerated fraction is the trial's throttled fraction, plus this part of the remainder.
_TOLERANCE_HEADROOM = 0.3
_TOLERANCE_DECAY_COUNT = 100
_MAX_TOLERANCE_TOKENS = 8.0
_MAX_SPEEDUP = 1e6

type LearnedRates = dict[str, LearnedRate]


class Tolerance(Struct, frozen=True, array_like=True):
    """A token bucket: each attempt adds `fraction` tokens, and a throttled one removes a token."""

    fraction: float
    tokens: float


class LearnedRate(Struct, frozen=True, omit_defaults=True):
    """The stored state of one scope's rate.

    Attributes:
        interval: The learned seconds between attempts.
        throttled_at, throttled_index: The start time and index of the latest throttled attempt.
        blocked_seconds: The duration of the current run of throttled attempts.
        pause_seconds: The pause that the latest throttled attempt caused.
        accepted_count, previous_accepted_count: The lengths of the last two accepted runs.
        sample: It is empty during the first run of throttled attempts, whose window began at an
            unknown time.
        throttled_interval: The interval at which the latest run of throttled attempts began.
        anomaly_score: Counts the runs that began below the measured throughput, or at a clearly
            lower rate than the previous run. A trial starts when it reaches `trial_threshold`.
        queued_count: The number of calls that were waiting when the last trial started.
        trial, tolerance: Each is set in its mode only.
        speedup: Divides `interval` in those two modes.
    """

    interval: float = field(name="interval")
    throttled_at: float = field(name="throttled_at")
    next_start_time: float = field(name="next_start")
    started_count: int = field(name="started", default=0)
    throttled_index: int = field(name="throttled_index", default=-1)
    blocked_seconds: float = field(name="blocked_seconds", default=0.0)
    pause_seconds: float = field(name="pause_seconds", default=0.0)
    accepted_count: int = field(name="accepted", default=0)
    previous_accepted_count: int = field(name="previous_accepted", default=0)
    sample: ThroughputSample = field(name="sample", default=ThroughputSample())
    throttled_interval: float = field(name="throttled_interval", default=_MAX_INTERVAL_SECONDS)
    anomaly_score: float = field(name="anomaly_score", default=0.0)
    trial_threshold: int = field(name="trial_threshold", default=_INITIAL_TRIAL_THRESHOLD)
    queued_count: int = field(name="queued", default=0)
    required_gain: float = field(name="required_gain", default=_INITIAL_REQUIRED_GAIN)
    trial: ThroughputSample | None = field(name="trial", default=None)
    tolerance: Tolerance | None = field(name="tolerance", default=None)
    speedup: float = field(name="speedup", default=1.0)

    def is_expired(self, now: float) -> bool:
        is_long_run = self.accepted_count > _EXPIRY_RUN_LENGTH
        since = self.throttled_at if is_long_run else self.next_start_time
        return now >= since + _LIFETIME_SECONDS


class PacedStart(Struct, frozen=True, array_like=True):
    """When an attempt started under a learned rate, the interval at that time, and its index."""

    started_at: float
    interval: float
    index: int


def create_rate(recent_count: int, now: float) -> LearnedRate:
    """Start from `recent_count`, the number of attempts in about the last second."""
    interval = 1 / max(recent_count, _MIN_INITIAL_RATE)
    rate = LearnedRate(interval, now, now + interval)
    # The workers of a loop have all just sent an attempt, so they alone start no trial.
    return replace(rate, previous_accepted_count=recent_count, queued_count=recent_count)


def consume_start_time(rate: LearnedRate, now: float) -> tuple[LearnedRate, PacedStart]:
    if rate.trial or rate.tolerance:
        interval = rate.interval / rate.speedup
    elif _has_throttling_ended(rate, now):
        interval = rate.interval
    else:
        interval = max(rate.interval, min(_get_backoff(rate), _MAX_UNCONFIRMED_BACKOFF_SECONDS))
    # A start that is slightly late does not delay the next one, so timer latency costs no rate.
    next_start_time = max(rate.next_start_time, now - interval / 2) + interval
    start = PacedStart(now, rate.interval, rate.started_count)
    return replace(rate, next_start_time=next_start_time, started_count=start.index + 1), start


def decrease_rate(
    rate: LearnedRate, start: PacedStart | None, queued_count: int, pause_seconds: float = 0.0
) -> LearnedRate:
    """Record a throttled attempt, while `queued_count` calls wait for the rate in this process."""
    if start is None or start.index >= rate.started_count:
        return rate  # It began before this rate existed.
    run_length = start.index - rate.throttled_index - 1
    if run_length < 0:
        return _record_late_response(rate, start)

    previous_sample = rate.sample
    rate = replace(_record_run(rate, start, run_length), pause_seconds=pause_seconds)
    if rate.tolerance:
        return _spend_tolerance_token(rate, rate.tolerance, run_length, queued_count)
    if rate.trial:
        return _evaluate_trial(rate, rate.trial)

    interval = max(rate.interval, _estimate_interval(rate.sample))
    if not run_length:
        next_start_time = max(rate.next_start_time, start.started_at + _get_backoff(rate))
        return replace(rate, interval=interval, next_start_time=next_start_time)

    interval = min(max(interval, start.interval * _INTERVAL_MARGIN), _MAX_INTERVAL_SECONDS)
    is_anomaly = previous_sample.accepted_count >= _MIN_SAMPLE_SIZE and (
        start.interval * _INTERVAL_MARGIN >= _estimate_interval(previous_sample)
        or start.interval >= rate.throttled_interval * _ANOMALY_SLOWDOWN
    )
    score = rate.anomaly_score + 1 if is_anomaly else max(rate.anomaly_score - 0.5, 0)
    rate = replace(rate, interval=interval, anomaly_score=score, throttled_interval=start.interval)
    required_growth = 1 + _TRIAL_QUEUE_GROWTH * rate.trial_threshold
    has_queue_grown = queued_count > rate.queued_count * required_growth + 2
    if score < rate.trial_threshold and not has_queue_grown:
        return rate
    return replace(
        rate,
        next_start_time=start.started_at,
        queued_count=queued_count,
        trial=ThroughputSample(),
        speedup=max(_TRIAL_SPEEDUP, interval * _MIN_INITIAL_RATE),
    )


def increase_rate(rate: LearnedRate, start: PacedStart | None) -> LearnedRate:
    """Record an accepted attempt."""
    if rate.tolerance:
        speedup = min(rate.speedup * (1 + _MAX_GROWTH_PER_ATTEMPT), _MAX_SPEEDUP)
        return replace(rate, speedup=speedup, accepted_count=rate.accepted_count + 1)
    if start is None or start.index < rate.throttled_index:
        return rate
    interval = max(rate.interval / (1 + _compute_growth(rate, start)), _MIN_INTERVAL_SECONDS)
    return replace(
        rate, interval=interval, accepted_count=rate.accepted_count + 1, blocked_seconds=0.0
    )


def store_rate(rates: LearnedRates, scope: str, rate: LearnedRate) -> LearnedRates:
    """Return `rates` with `rate` for `scope`. The oldest scope is dropped if there are too many."""
    rates = rates | {scope: rate}
    if len(rates) > _MAX_SCOPE_COUNT:
        del rates[next(iter(rates))]
    return rates


def remove_expired_rates(rates: LearnedRates, now: float) -> LearnedRates:
    """Return `rates` itself if none has expired."""
    current = {scope: rate for scope, rate in rates.items() if not rate.is_expired(now)}
    return current if len(current) < len(rates) else rates


def _has_throttling_ended(rate: LearnedRate, now: float) -> bool:
    """Return whether later attempts seem accepted, although they may not have ended yet."""
    later_count = rate.started_count - rate.throttled_index - 1
    return later_count >= 2 and now - rate.throttled_at > _THROTTLING_LATENCY_SECONDS


def _get_backoff(rate: LearnedRate) -> float:
    backoff = min(rate.interval + rate.blocked_seconds * _BACKOFF_FRACTION, _MAX_BACKOFF_SECONDS)
    return max(backoff, rate.interval)


def _estimate_interval(sample: ThroughputSample) -> float:
    interval = sample.busy_seconds / max(sample.accepted_count, _MIN_SAMPLE_SIZE) * _INTERVAL_MARGIN
    return min(max(interval, _MIN_INTERVAL_SECONDS), _MAX_INTERVAL_SECONDS)


def _compute_growth(rate: LearnedRate, start: PacedStart) -> float:
    """Return the rate's relative growth. It accelerates once this run outlasts the previous one."""
    is_unmeasured = rate.throttled_index < 0 and rate.accepted_count > _MIN_INITIAL_RATE
    if is_unmeasured or start.started_at - rate.throttled_at > _LIFETIME_SECONDS:
        return _MAX_GROWTH_PER_ATTEMPT
    if rate.trial:
        return 0.0
    # A throttled attempt that pauses every call is expensive, so the limit is probed less often.
    min_run_length = max(rate.pause_seconds * _PAUSE_COST / rate.interval, _LONG_RUN_LENGTH)
    run_ratio = rate.accepted_count / max(rate.previous_accepted_count, min_run_length)
    growth = min(_GROWTH_PER_SECOND * rate.interval, _GROWTH_PER_ATTEMPT) * max(run_ratio, 1) ** 3
    return min(growth * _LONG_RUN_LENGTH / min_run_length, _MAX_GROWTH_PER_ATTEMPT)


def _record_run(rate: LearnedRate, start: PacedStart, run_length: int) -> LearnedRate:
    """Measure the `run_length` accepted attempts that preceded the throttled attempt `start`."""
    seconds = max(start.started_at - rate.throttled_at, 0)
    scheduled_seconds = run_length * start.interval + _get_backoff(rate)
    busy_seconds = min(seconds, scheduled_seconds * _MAX_BUSY_RATIO)
    sample = rate.sample
    if run_length or sample.accepted_count:
        sample = extend_sample(sample, run_length, seconds, busy_seconds)
    rate = replace(
        rate,
        throttled_at=start.started_at,
        throttled_index=start.index,
        sample=sample,
        trial=rate.trial and extend_sample(rate.trial, run_length, seconds, busy_seconds),
    )
    if not run_length:
        return replace(rate, blocked_seconds=rate.blocked_seconds + busy_seconds)
    # A short run may consist of late throttling responses, so it only reduces the backoff.
    blocked_seconds = rate.blocked_seconds * 0.5**run_length
    return replace(
        rate, blocked_seconds=blocked_seconds, accepted_count=0, previous_accepted_count=run_length
    )


def _record_late_response(rate: LearnedRate, start: PacedStart) -> LearnedRate:
    """Record a throttled attempt that `_record_run` has counted as accepted."""
    blocked_seconds = min(rate.blocked_seconds * 2 + start.interval, _THROTTLING_LATENCY_SECONDS)
    tolerance = rate.tolerance
    # Several late responses can belong to one run. If each removed a run, a trial would never end.
    empties_run = rate.previous_accepted_count == 1
    return replace(
        rate,
        previous_accepted_count=max(rate.previous_accepted_count - 1, 0),
        blocked_seconds=max(blocked_seconds, rate.blocked_seconds),
        sample=correct_sample(rate.sample, empties_run=empties_run),
        trial=rate.trial and correct_sample(rate.trial, empties_run=empties_run),
        tolerance=tolerance and replace(tolerance, tokens=tolerance.tokens - 1),
    )


def _evaluate_trial(rate: LearnedRate, trial: ThroughputSample) -> LearnedRate:
    # One long accepted run proves nothing: a new window of a rate limit begins with one.
    is_complete = trial.run_count >= _TRIAL_RUN_COUNT
    accepted_count = trial.accepted_count
    throttled_count = trial.throttled_count
    if is_complete and (accepted_count - 1) * rate.interval > rate.required_gain * trial.seconds:
        tolerance = Tolerance(_compute_tolerated_fraction(trial), _MAX_TOLERANCE_TOKENS)
        return replace(rate, sample=trial, trial=None, tolerance=tolerance)
    if not is_complete and throttled_count < _TRIAL_THROTTLED_COUNT + 2 * accepted_count:
        return rate
    # If most attempts were accepted, the trial failed only because too few calls were waiting.
    if throttled_count > accepted_count:
        rate = _raise_trial_threshold(rate)
    sample = min(rate.sample, trial, key=_estimate_interval) if is_complete else rate.sample
    return _resume_pacing(rate, sample)


def _raise_trial_threshold(rate: LearnedRate) -> LearnedRate:
    return replace(rate, trial_threshold=min(rate.trial_threshold * 2, _MAX_TRIAL_THRESHOLD))


def _compute_tolerated_fraction(sample: ThroughputSample) -> float:
    fraction = sample.throttled_count / (sample.throttled_count + sample.accepted_count)
    return fraction + (1 - fraction) * _TOLERANCE_HEADROOM


def _spend_tolerance_token(
    rate: LearnedRate, tolerance: Tolerance, run_length: int, queued_count: int
) -> LearnedRate:
    tokens = min(tolerance.tokens + (run_length + 1) * tolerance.fraction, _MAX_TOLERANCE_TOKENS)
    if tokens >= 1:
        # The trial's small sample may have overestimated the fraction.
        excess = max(tolerance.fraction - _compute_tolerated_fraction(rate.sample), 0)
        fraction = tolerance.fraction - excess * min(run_length / _TOLERANCE_DECAY_COUNT, 1)
        return replace(rate, tolerance=Tolerance(fraction, tokens - 1))
    sample = rate.sample
    rate = replace(rate, sample=ThroughputSample())
    if sample.seconds < _THROTTLING_LATENCY_SECONDS:
        # The trial succeeded only because its throttling responses had not arrived yet.
        return _resume_pacing(_raise_trial_threshold(rate), rate.sample)
    rate = _resume_pacing(rate, sample)
    # The trial's backlog is gone, so a new one of about a second's calls starts the next trial.
    queued_count = min(rate.queued_count, max(queued_count, round(1 / rate.interval)))
    return replace(rate, queued_count=queued_count, required_gain=_REPEATED_REQUIRED_GAIN)


def _resume_pacing(rate: LearnedRate, sample: ThroughputSample) -> LearnedRate:
    return replace(
        rate,
        interval=_estimate_interval(sample) if sample.accepted_count else rate.interval,
        blocked_seconds=0.0,
        anomaly_score=0.0,
        trial=None,
        tolerance=None,
        speedup=1.0,
    )
