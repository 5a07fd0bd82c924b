"""Shared pauses: one response's Retry-After delays every call with the same scope."""

from msgspec import Struct

# A server may end a long pause early, or have sent it by mistake.
_PROBE_INTERVAL_SECONDS = 60.0
_MAX_SCOPE_COUNT = 1000

type Pauses = dict[str, Pause]


# Stored as an array, so the field order is the format.
class Pause(Struct, frozen=True, array_like=True):
    until: float
    probe_at: float


def extend_pause(pauses: Pauses, scope: str, seconds: float, now: float) -> Pauses:
    """Pause `scope` for at least `seconds` from `now`, and schedule its next probe."""
    others = list(remove_pause(remove_expired_pauses(pauses, now), scope).items())
    until = max(now + seconds, pauses[scope].until if scope in pauses else now)
    return dict(others[-_MAX_SCOPE_COUNT:]) | {scope: Pause(until, now + _PROBE_INTERVAL_SECONDS)}


def remove_expired_pauses(pauses: Pauses, now: float) -> Pauses:
    return {scope: pause for scope, pause in pauses.items() if pause.until > now}


def remove_pause(pauses: Pauses, scope: str) -> Pauses:
    return {key: pause for key, pause in pauses.items() if key != scope}
