"""Parses the delay that an error response requests, from its headers or its body."""

import math
import re
from collections.abc import Iterator
from contextlib import suppress
from datetime import UTC, datetime
lazy from email.utils import parsedate_to_datetime

from fsm_tooluse._core.response import Headers

_MAX_DELAY_SECONDS = 365 * 86400.0
# A reset value above this (September 2001) is a Unix time, not a duration.
_MIN_UNIX_TIME = 1e9
_MAX_CLOCK_SKEW_SECONDS = 2

_MILLISECOND_HEADERS = ("retry-after-ms", "x-ms-retry-after-ms", "grpc-retry-pushback-ms")
# Matches X-RateLimit-Reset and X-Rate-Limit-Reset, and variants such as Discord's "-reset-after",
# OpenAI's "-reset-tokens" and Anthropic's "-tokens-reset".
_RESET_HEADER = re.compile(r"rate-?limit.*-(reset|retry-after)")
_RESET_SUFFIX = re.compile(r"reset(-after)?|retry-after")
_RATE_LIMIT_PARAMETER = re.compile(r"\b(r|t|remaining|reset)=([\d.]+)")
_SECONDS_BY_UNIT = {"ms": 0.001, "s": 1, "m": 60, "h": 3600}
_DURATION_PART = re.compile(r"(\d{1,12}(?:\.\d+)?)(ms|s|m|h)")
_DURATION = re.compile(f"(?:{_DURATION_PART.pattern})+")
# Google's RetryInfo as JSON or as protobuf text, and the `retry_after` of Discord and Telegram.
_BODY_DELAY = re.compile(
    r"""(?:retry_?delay|retry_after)["']?\s*+:?\s*+(?:\{\s*+["']?seconds["']?\s*+:\s*+)?["']?"""
    r"(\d+(?:\.\d+)?)",
    re.IGNORECASE,
)


def parse_header_delay(headers: Headers, now: float, *, is_throttled: bool) -> float | None:
    """Return the seconds that `headers` ask to wait from the Unix time `now`, or None.

    Rate limit headers accompany every response, so they apply only if `is_throttled`.

    The first hint that parses is used: a header in milliseconds, then `Retry-After` as seconds or a
    date, then the latest reset among the limits that have nothing remaining.
    """
    # Absolute times are relative to the server's clock, which may be skewed. `Date` is truncated
    # to a second, so the local clock is more precise when the two agree.
    server_time = _parse_date(headers.get("date"))
    if server_time is not None and abs(now - server_time) > _MAX_CLOCK_SKEW_SECONDS:
        now = server_time

    for name in _MILLISECOND_HEADERS:
        if (milliseconds := _parse_number(headers.get(name))) is not None:
            return _clamp_delay(milliseconds / 1000)
    if (seconds := _parse_number(headers.get("retry-after"))) is not None:
        return _clamp_delay(seconds)
    if (date := _parse_date(headers.get("retry-after"))) is not None:
        return _clamp_delay(date - now)
    if not is_throttled:
        return None
    # The reset time of a limit that has requests remaining says nothing about this refusal.
    resets = (reset for remaining, reset in _iter_limits(headers) if not remaining)
    delays = [delay for reset in resets if (delay := _parse_reset(reset, now)) is not None]
    return _clamp_delay(max(delays)) if delays else None


def parse_body_delay(body: str) -> float | None:
    """Return the seconds that the body of a throttling response asks to wait, or None."""
    match = _BODY_DELAY.search(body)
    return _clamp_delay(float(match[1])) if match else None


def has_exhausted_limit(headers: Headers) -> bool:
    """Whether `headers` report a rate limit with no requests remaining."""
    names = ("x-ratelimit-remaining", "x-rate-limit-remaining", "ratelimit-remaining")
    return any(_parse_number(headers.get(name)) == 0 for name in names) or any(
        remaining == 0 for remaining, _ in _iter_limits(headers)
    )


def _iter_limits(headers: Headers) -> Iterator[tuple[float | None, str]]:
    """Yield the remaining count and the unparsed reset time of each rate limit in `headers`."""
    for name, reset in headers.items():
        if _RESET_HEADER.search(name):
            yield _parse_number(headers.get(_RESET_SUFFIX.sub("remaining", name))), reset
    # The IETF field is a list of `"name";r=0;t=20`. Earlier drafts have `remaining=0, reset=20`.
    field = headers.get("ratelimit", "")
    for item in [field] if "reset=" in field else field.split(","):
        parameters = dict(_RATE_LIMIT_PARAMETER.findall(item))
        remaining = parameters.get("r") or parameters.get("remaining")
        yield _parse_number(remaining), parameters.get("t") or parameters.get("reset", "")


def _parse_reset(text: str, now: float) -> float | None:
    """Parse seconds, a Unix time in seconds or milliseconds, a duration ("6m0s") or a date."""
    if (number := _parse_number(text)) is not None:
        if number > _MIN_UNIX_TIME * 1000:
            number /= 1000
        return number - now if number > _MIN_UNIX_TIME else number
    if _DURATION.fullmatch(text.strip()):
        parts = _DURATION_PART.findall(text)
        return sum(float(count) * _SECONDS_BY_UNIT[unit] for count, unit in parts)
    date = _parse_date(text)
    return None if date is None else date - now


def _clamp_delay(seconds: float) -> float:
    return min(max(seconds, 0.0), _MAX_DELAY_SECONDS)


def _parse_number(text: str | None) -> float | None:
    try:
        number = float(text or "")
    except ValueError:
        return None
    return number if math.isfinite(number) and number >= 0 else None


def _parse_date(text: str | None) -> float | None:
    """Parse an HTTP date or an RFC 3339 timestamp to a Unix time."""
    if not text:
        return None
    for parse in parsedate_to_datetime, datetime.fromisoformat:
        with suppress(ValueError, OverflowError):
            date = parse(text)
            return (date if date.tzinfo else date.replace(tzinfo=UTC)).timestamp()
    return None
