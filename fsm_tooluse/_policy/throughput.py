"""Measures the throughput that an upstream accepts between throttled attempts.

At a throttled attempt, a rate limiter has no capacity left. So the attempts that it accepts between
two throttled ones measure its limit, whether it is a token bucket or a window.
"""

import math

from msgspec import Struct, field
from msgspec.structs import replace

# A sample's weight decays by a factor of e once both this count and this duration have passed.
_DECAY_ACCEPTED_COUNT = 30
_DECAY_SECONDS = 1.5


class ThroughputSample(Struct, frozen=True, omit_defaults=True):
    """Exponentially weighted totals.

    Attributes:
        busy_seconds: `seconds` without the time during which no call was waiting to be sent.
        run_count: The number of runs of accepted attempts. It does not decay.
    """

    accepted_count: float = field(name="accepted", default=0.0)
    throttled_count: float = field(name="throttled", default=0.0)
    seconds: float = field(name="seconds", default=0.0)
    busy_seconds: float = field(name="busy_seconds", default=0.0)
    run_count: int = field(name="runs", default=0)


def extend_sample(
    sample: ThroughputSample, accepted_count: int, seconds: float, busy_seconds: float
) -> ThroughputSample:
    """Add `accepted_count` attempts and the throttled attempt that followed them."""
    weight = math.exp(-min(accepted_count / _DECAY_ACCEPTED_COUNT, seconds / _DECAY_SECONDS))
    return ThroughputSample(
        sample.accepted_count * weight + accepted_count,
        sample.throttled_count * weight + 1,
        sample.seconds * weight + seconds,
        sample.busy_seconds * weight + busy_seconds,
        sample.run_count + (accepted_count > 0),
    )


def correct_sample(sample: ThroughputSample, *, empties_run: bool) -> ThroughputSample:
    """Recount as throttled an attempt that was assumed accepted, because its response was late."""
    throttled_count = sample.throttled_count + 1
    if sample.accepted_count < 1.5:
        return ThroughputSample(throttled_count=throttled_count)
    return replace(
        sample,
        accepted_count=sample.accepted_count - 1,
        throttled_count=throttled_count,
        run_count=max(sample.run_count - empties_run, 0),
    )
