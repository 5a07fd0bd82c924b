"""Detects an outage of a slow upstream from the order in which attempts started.

The breaker counts failures in the order in which attempts end. If a success takes many seconds,
attempts that started before an outage keep resetting that count, while new calls use up their
attempts.
"""

from dataclasses import dataclass

_MIN_FAILURE_COUNT = 40
_MIN_CALL_COUNT = 5
# Responses overtake each other, so a few attempts of a run may not have failed yet.
_MIN_FAILED_FRACTION = 0.97


@dataclass(slots=True)
class FailureRun:
    """The failures in one process since the attempt with sequence number `first_number`.

    It has no lock: a lost update changes a count by one.
    """

    first_number: int = 0
    failure_count: int = 0
    call_count: int = 0

    def record_failure(self, sequence_number: int, *, is_first_attempt: bool) -> None:
        attempt_count = sequence_number - self.first_number
        if not self.failure_count or self.failure_count < attempt_count * _MIN_FAILED_FRACTION - 2:
            self.first_number = sequence_number
            self.failure_count = 0
            self.call_count = 0
        self.failure_count += 1
        self.call_count += is_first_attempt

    def record_response(self, sequence_number: int) -> None:
        if sequence_number > self.first_number:
            self.failure_count = 0

    def is_outage(self) -> bool:
        return self.failure_count >= _MIN_FAILURE_COUNT and self.call_count >= _MIN_CALL_COUNT
