"""Recognizes a request with which an auth flow or an SDK's retry loop repeats a failed call.

Both run above the transport, so each of their requests is a call. Unless the calls are linked, a
replay would repeat the failed one after its resend has succeeded, and an SDK would resend a write
that may have executed.
"""

from contextvars import ContextVar
from typing import Any, NamedTuple

from fsm_tooluse._runtime.lifecycle import Lifecycle
from fsm_tooluse.http._httpx_recording import SendArguments, find_library, is_custom_auth
from fsm_tooluse.http._session_runner import PendingRequest
from fsm_tooluse.http._write_targets import RETRY_COUNT_HEADER

_FAILURES_EXTENSION = "fsm_tooluse.auth_flow_failures"

type _RequestKey = tuple[str, str]


class _SdkFailure(NamedTuple):
    key: _RequestKey
    lifecycle: Lifecycle
    exception: Exception | None


# An SDK's retry loop stays in one thread or task.
_last_sdk_failure: ContextVar[_SdkFailure | None] = ContextVar(
    "fsm_tooluse.sdk_failure", default=None
)


def record_failure(pending: PendingRequest, send: SendArguments, lifecycle: Lifecycle) -> None:
    """Keep a failed call, if an auth flow or an SDK may send its request again."""
    request = pending.request
    is_unsafe = lifecycle.call.unsafe_to_repeat
    may_resend = is_custom_auth(send.auth) or isinstance(
        send.auth, find_library(request).DigestAuth
    )
    if may_resend and not is_unsafe:
        failures = send.request.extensions.setdefault(_FAILURES_EXTENSION, {})
        failures[_get_request_key(request)] = lifecycle
    if RETRY_COUNT_HEADER in request.headers:
        _last_sdk_failure.set(_SdkFailure(_get_request_key(request), lifecycle, pending.exception))
        if is_unsafe and pending.reply is not None:
            pending.reply.headers["x-should-retry"] = "false"


def pop_failure(request: Any, send: SendArguments) -> Lifecycle | None:
    """Return the failed call that `request` repeats, if any.

    If an SDK repeats a write that may have executed, raise that write's exception again.
    """
    failures = send.request and send.request.extensions.get(_FAILURES_EXTENSION)
    lifecycle = failures.pop(_get_request_key(request), None) if failures else None
    sdk_failure = _last_sdk_failure.get()
    if sdk_failure and sdk_failure.key == _get_request_key(request):
        is_resend = request.headers.get(RETRY_COUNT_HEADER, "0") != "0"
        failed_call = sdk_failure.lifecycle.call
        if is_resend and failed_call.error and failed_call.unsafe_to_repeat:
            raise sdk_failure.exception or failed_call.error
        _last_sdk_failure.set(None)
        if is_resend:
            return sdk_failure.lifecycle
    return lifecycle


def _get_request_key(request: Any) -> _RequestKey:
    # An auth flow may replace a credential in the query or the body.
    return request.method, str(request.url).partition("?")[0]
