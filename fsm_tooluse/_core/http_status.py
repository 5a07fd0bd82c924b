"""Classifies an HTTP error response by its status, headers and body."""

import time
from http import HTTPStatus

from fsm_tooluse._core.errors import ProtocolError
from fsm_tooluse._core.response import Response
from fsm_tooluse._core.retry_hints import has_exhausted_limit, parse_body_delay, parse_header_delay
from fsm_tooluse._core.vendor_signals import Signal, find_signal

_REASON_PHRASES = {status.value: status.phrase for status in HTTPStatus}
_MAX_DETAIL_BYTES = 16384

# The statuses with which a server refuses a request before executing it. Gateways send 408 and 499
# while the backend is still running, 409 and 423 can report an earlier attempt of the same request,
# and some frameworks send 406 after the handler has run.
_REFUSAL_STATUSES = frozenset(
    {400, 401, 402, 403, 404, 405, 407, 410, 411, 412, 413, 414, 415, 421, 422, 428, 429, 431, 451}
)


def classify_status(
    response: Response, now: float | None = None, *, is_key_resent: bool = False
) -> ProtocolError:
    """Classify a non-2xx `response`.

    A 429 that reports a quota with no period, no hint and no vendor's throttling code is
    `quota_exhausted`. A 409 for an idempotency key in use is retried with the same key.

    Args:
        now: The Unix time at which it arrived.
        is_key_resent: Whether an earlier attempt with the same idempotency key may be running.
    """
    status = response.status
    headers = response.headers
    detail = response.body[:_MAX_DETAIL_BYTES].decode(errors="replace").strip()
    signal = find_signal(status, headers, detail) or _infer_signal(response, is_key_resent)
    is_limited = signal in ("throttled", "long_window", "quota_exhausted")
    now = time.time() if now is None else now
    retry_after = parse_header_delay(headers, now, is_throttled=is_limited)
    if signal == "long_window":
        signal = "quota_exhausted" if retry_after is None else "throttled"
    if retry_after is None and (signal == "throttled" or status == 503):
        retry_after = parse_body_delay(detail)

    error = ProtocolError(
        f"HTTP {status} {_REASON_PHRASES.get(status, '')}".rstrip(),
        status=status,
        retry_after=retry_after,
        maybe_executed=not (is_limited if signal else status in _REFUSAL_STATUSES),
        detail=detail or None,
    )
    error.maybe_executed |= response.redirected
    if signal:
        error.retryable = signal in ("throttled", "key_in_use", "transient")
    if signal == "quota_exhausted":
        error.code = "quota_exhausted"
    elif signal == "key_in_use":
        error.code = "idempotency_key_in_use"
    elif signal == "throttled" and status not in (403, 429):
        error.code = "rate_limited"  # `ToolError.is_throttled` cannot infer it from this status.
    should_retry = headers.get("x-should-retry") or headers.get("stripe-should-retry") or ""
    error.retryable = {"true": True, "false": False}.get(
        should_retry.strip().lower(), error.retryable
    )
    return error


def _infer_signal(response: Response, is_key_resent: bool) -> Signal | None:
    """Return the signal of a response whose body has no known error code or message."""
    headers = response.headers
    if response.status == 403 and ("retry-after" in headers or has_exhausted_limit(headers)):
        return "throttled"
    if response.status == 409 and is_key_resent:
        return "key_in_use"
    return None
