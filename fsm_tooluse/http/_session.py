"""A `requests.Session` that runs each request as a call."""

import copy
import os
from contextvars import ContextVar
from typing import Any, Unpack
from weakref import WeakKeyDictionary

import requests
from requests import PreparedRequest, Request, Session
from requests.adapters import BaseAdapter
from requests.exceptions import UnrewindableBodyError
from requests.utils import get_netrc_auth

from fsm_tooluse._core.context import ToolContext
from fsm_tooluse._core.errors import NetworkError
from fsm_tooluse._core.response import Headers, Response
from fsm_tooluse._runtime.runtime import Runtime
from fsm_tooluse.http import _session_recording as recording
from fsm_tooluse.http._adapters import ADAPTER_VIEWS, create_pooled_adapter
from fsm_tooluse.http._connections import HttpAttempt, current_attempt
from fsm_tooluse.http._endpoint import DEFAULT_TIMEOUT_SECONDS
from fsm_tooluse.http._recorded_request import AuthChanges, find_credential_headers
from fsm_tooluse.http._requests_backend import skip_auth
from fsm_tooluse.http._session_identity import SessionIdentity
from fsm_tooluse.http._session_runner import (
    PendingRequest,
    SessionOptions,
    SessionRunner,
    unwrap_reply,
)

_MAX_CACHED_SETTINGS = 100


class NotSentError(NetworkError, requests.ConnectionError):
    """The runtime rejected the call before any attempt, for example because a breaker is open."""


class _SessionRequest(PendingRequest, kw_only=True):
    session: ResilientSession
    options: dict[str, Any]
    auth_changes: AuthChanges
    body_position: int | None = None
    redirect_request: PreparedRequest | None = None
    was_redirected: bool = False


_current_request: ContextVar[_SessionRequest | None] = ContextVar(
    "fsm_tooluse.session", default=None
)


class ResilientSession(Session):
    """A Session with safe retries, a circuit breaker per origin, and replayable failures.

    Like any Session, it returns the last response regardless of its status, and raises requests'
    exceptions. The method sets a request's effect; an `Idempotency-Key` header makes it idempotent.

    Args:
        name: The tool name in the journal. A replay takes its credentials from a session with this
            name, so use one name per account.
        options: Tool options. `timeout` limits the total duration of each attempt. Without it, a
            request that sets no timeout has connect and read timeouts of 30 s.
    """

    __attrs__ = [*Session.__attrs__, "_runner"]  # noqa: RUF012
    _creates_calls = True

    def __init__(self, runtime: Runtime, name: str, **options: Unpack[SessionOptions]) -> None:
        super().__init__()
        self.mount("http://", create_pooled_adapter())
        self.mount("https://", create_pooled_adapter())
        self._runner = _RequestsRunner(runtime, name, self, options)

    def prepare_request(self, request: Request) -> PreparedRequest:
        unprepared = request
        if request.auth is None and self.auth is None and self._has_no_login(request.url):
            unprepared = copy.copy(request)
            unprepared.auth = skip_auth  # Otherwise requests searches for .netrc files each time.
        prepared = super().prepare_request(unprepared)
        if request.auth or self.auth or request.cookies or "cookie" in prepared.headers:
            self._runner.auth_changes[prepared] = recording.detect_auth_changes(
                request, prepared, self, self._runner.tool.masker
            )
        return prepared

    def send(self, request: PreparedRequest, **kwargs: Any) -> requests.Response:
        pending = _current_request.get()
        has_absolute_url = isinstance(request, PreparedRequest) and "://" in str(request.url)
        if pending and request is pending.redirect_request:
            pending.was_redirected = True
        elif self._creates_calls and has_absolute_url:
            return self._runner.run_request(self, request, kwargs)
        return super().send(request, **kwargs)

    def get_adapter(self, url: str) -> BaseAdapter:
        adapter = super().get_adapter(url)
        return ADAPTER_VIEWS.get_view(adapter) if _current_request.get() else adapter

    def rebuild_auth(self, prepared_request: PreparedRequest, response: requests.Response) -> None:
        """Strip all credentials on a cross-origin redirect. requests strips only Authorization."""
        if pending := _current_request.get():
            pending.redirect_request = prepared_request
            if self.should_strip_auth(response.request.url or "", prepared_request.url or ""):
                headers = prepared_request.headers
                masker = self._runner.tool.masker
                for name in find_credential_headers(
                    headers, self.headers, pending.auth_changes, masker
                ):
                    del headers[name]
        super().rebuild_auth(prepared_request, response)

    def merge_environment_settings(
        self, url: str, proxies: Any, stream: Any, verify: Any, cert: Any
    ) -> dict[str, Any]:
        """Cache the result, because scanning os.environ is a third of a request's CPU time."""
        cache = self._get_environment_cache()
        origin = url.split("/", 3)[:3]
        session_settings = self.trust_env, self.proxies, self.stream, self.verify, self.cert
        key = repr((origin, proxies, stream, verify, cert, session_settings))
        if (settings := cache.get(key)) is None:
            settings = super().merge_environment_settings(url, proxies, stream, verify, cert)
            cache[key] = settings
        return {**settings, "proxies": dict(settings["proxies"] or {})}

    def close(self) -> None:
        for adapter in self.adapters.values():
            ADAPTER_VIEWS.close_view(adapter)
        super().close()

    def _get_environment_cache(self) -> dict[str, Any]:
        """Return a cache that is cleared whenever an environment variable has changed."""
        runner = self._runner
        # Comparing the undecoded variables is much faster than reading any of them.
        environment: Any = getattr(os.environ, "_data", os.environ)
        is_full = len(runner.environment_cache) >= _MAX_CACHED_SETTINGS
        if is_full or environment != runner.cached_environment:
            runner.cached_environment = dict(environment)
            runner.environment_cache = {}
        return runner.environment_cache

    def _has_no_login(self, url: object) -> bool:
        """Whether neither `url` nor .netrc has a login. The answer is cached for each origin."""
        if not isinstance(url, str) or "@" in url:
            return False
        cache = self._get_environment_cache()
        origin = "/".join(url.split("/", 3)[:3])
        if origin not in cache:
            cache[origin] = get_netrc_auth(url) is None
        return bool(cache[origin])

    def _send_once(self, request: PreparedRequest, options: dict[str, Any]) -> requests.Response:
        return super().send(request, **options)


class _RequestsRunner(SessionRunner):
    """Runs a session's requests as calls, and sends the requests of replayed calls."""

    def __init__(
        self, runtime: Runtime, name: str, session: ResilientSession, options: SessionOptions
    ) -> None:
        self.auth_changes: WeakKeyDictionary[PreparedRequest, AuthChanges] = WeakKeyDictionary()
        self.environment_cache: dict[str, Any] = {}
        self.cached_environment: dict[Any, Any] = {}
        self._socket_timeout = None if "timeout" in options else DEFAULT_TIMEOUT_SECONDS
        identity = SessionIdentity(session, "requests", lambda: recording.read_credentials(session))
        super().__init__(runtime, name, options, identity, self._run_attempt)

    def run_request(
        self, session: ResilientSession, request: PreparedRequest, options: dict[str, Any]
    ) -> requests.Response:
        auth_changes = self.auth_changes.get(request) or AuthChanges()
        recorded = recording.record_request(
            request, options, session, auth_changes, self.tool.masker
        )
        lifecycle = self.create_call(recorded)
        pending = _SessionRequest(
            call=lifecycle.call,
            request=request,
            session=session,
            options=options,
            auth_changes=auth_changes,
        )
        if request.body is not None:
            pending.body_position = recording.get_body_position(request.body)
        with _current_request.set(pending):
            self.engine.run(lifecycle)
        reply: requests.Response = unwrap_reply(lifecycle, pending, NotSentError)
        return reply

    def _run_attempt(self, call: ToolContext) -> Response:
        pending = _current_request.get()
        if pending is None or pending.call is not call:
            pending = self._restore_request(call)
        if pending.reply is not None:
            pending.reply.close()
        pending.reply = None
        pending.exception = None
        pending.was_redirected = False
        attempt = HttpAttempt.from_call(call)
        with _current_request.set(pending), current_attempt.set(attempt):
            try:
                return self._send_request(pending)
            except Exception as exception:
                attempt.request_sent |= pending.was_redirected
                error = pending.record_exception(exception, attempt)
                raise error from error.__cause__

    def _send_request(self, pending: _SessionRequest) -> Response:
        options = pending.options
        if options.get("timeout") is None:
            options["timeout"] = self._socket_timeout
        if pending.call.attempts > 1 and pending.body_position is not None:
            _rewind_body(pending.request.body, pending.body_position)
        try:
            reply = pending.session._send_once(pending.request, options)
        except requests.HTTPError as error:
            # If a response hook called `raise_for_status`, the lifecycle still needs the response.
            if error.response is None or error.response.request is not pending.request:
                raise
            reply = error.response
            pending.exception = error
        pending.reply = reply
        body = b"" if options.get("stream", pending.session.stream) else reply.content or b""
        headers = Headers(reply.headers.lower_items())
        return Response(reply.status_code, headers, body, reply.url or "", pending.was_redirected)

    def _restore_request(self, call: ToolContext) -> _SessionRequest:
        session: ResilientSession = self.find_replay_owner(call)
        request, options = recording.restore_request(call.arguments, session)
        auth_changes = session._runner.auth_changes.get(request) or AuthChanges()
        recorded = recording.record_request(
            request, options, session, auth_changes, session._runner.tool.masker
        )
        call.conceal(*recorded.secrets)
        return _SessionRequest(
            call=call,
            request=request,
            session=session,
            options=options,
            auth_changes=auth_changes,
        )


def _rewind_body(body: Any, position: int) -> None:
    try:
        body.seek(position)
    except OSError as error:
        raise UnrewindableBodyError(f"cannot seek the request body to {position}") from error
