"""Transports for httpx and httpx2 that run each request as a call."""

import time
from collections.abc import Callable
from contextvars import ContextVar
from datetime import timedelta
from functools import cache
from typing import Any, Self, Unpack

from fsm_tooluse._core.context import ToolContext
from fsm_tooluse._core.errors import NetworkError, ToolError
from fsm_tooluse._core.response import Response
from fsm_tooluse._runtime.lifecycle import Lifecycle
from fsm_tooluse._runtime.runtime import Runtime
from fsm_tooluse.http import _httpx_recording as recording
from fsm_tooluse.http import _httpx_resends as resends
from fsm_tooluse.http._httpx_attempt import HttpxAttempt, convert_reply
from fsm_tooluse.http._httpx_pools import HttpxPools
from fsm_tooluse.http._httpx_recording import SendArguments, find_library
from fsm_tooluse.http._httpx_replay import HttpxReplay
from fsm_tooluse.http._origins import split_origin
from fsm_tooluse.http._recorded_request import Stream, Upload
from fsm_tooluse.http._session_identity import SessionIdentity
from fsm_tooluse.http._session_runner import (
    PendingRequest,
    SessionOptions,
    SessionRunner,
    unwrap_reply,
)

# httpx has no public way to rewind an upload, so one of a known length is held in memory.
_MAX_BUFFERED_UPLOAD_BYTES = 64 * 1024 * 1024

# Neither library is imported. To a type checker, this base makes a transport valid for both.
_AnyTransport: Any = object


class _TransportRequest(PendingRequest, kw_only=True):
    send: SendArguments


_current_request: ContextVar[_TransportRequest | None] = ContextVar(
    "fsm_tooluse.transport", default=None
)


class _BaseResilientTransport(_AnyTransport):  # type: ignore[misc]
    _is_async: bool

    def __init__(
        self,
        runtime: Runtime,
        name: str,
        *,
        create_transport: Callable[[], Any] | None = None,
        **options: Unpack[SessionOptions],
    ) -> None:
        if create_transport is not None and not callable(create_transport):
            raise TypeError(
                "create_transport must be a function that returns an httpx transport, "
                f"not a {type(create_transport).__name__}"
            )
        self._client: Any = None
        self._pools = HttpxPools(create_transport, is_async=self._is_async)
        invoke_async = self._run_attempt if self._is_async else None
        kind = "async httpx" if self._is_async else "httpx"
        identity = SessionIdentity(self, kind, lambda: recording.read_credentials(self._client))
        self._runner = SessionRunner(
            runtime, name, options, identity, self._run_attempt, invoke_async
        )

    def bind_client(self, client: Any) -> None:
        """Replay with the headers, parameters, cookies and auth of `client`.

        The default is the first client that sends a request, so call this if a process replays
        before it sends anything, as the command line does.
        """
        library = find_library(client)
        if not library or not isinstance(client, library.Client | library.AsyncClient):
            raise TypeError(f"client must be an httpx client, not a {type(client).__name__}")
        self._client = client

    def _run_attempt(self, call: ToolContext) -> Any:
        raise NotImplementedError

    def _create_call(self, request: Any, body: Any) -> tuple[Lifecycle, _TransportRequest]:
        send = recording.find_send_arguments()
        if self._client is None:
            self._client = send.client
        failed_lifecycle = resends.pop_failure(request, send)
        masker = self._runner.tool.masker
        recorded = recording.record_request(request, body, send, self._client, masker)
        lifecycle = self._runner.create_call(recorded)
        if failed_lifecycle:
            self._runner.link_resend(lifecycle, failed_lifecycle)
        return lifecycle, _TransportRequest(call=lifecycle.call, request=request, send=send)

    def _create_replay(self, call: ToolContext) -> HttpxReplay:
        owner: Self = self._runner.find_replay_owner(call)
        pools = owner._pools.create_empty_copy()
        return HttpxReplay(call, owner._client, pools, owner._runner.tool.masker)

    def __deepcopy__(self, _memo: object) -> Self:
        return self


class ResilientTransport(_BaseResilientTransport):
    """A transport for `httpx.Client` or `httpx2.Client`, with the behavior of `ResilientSession`.

    Args:
        name: The tool name in the journal. A replay takes its credentials from a transport with
            this name, so use one name per account.
        create_transport: Returns the transport that sends the requests, such as
            `httpx.HTTPTransport(verify=context)`. It is called again for each replayed request.
        options: Tool options. `timeout` limits the total duration of each attempt.
    """

    _is_async = False

    def handle_request(self, request: Any) -> Any:
        start_time = time.perf_counter()
        _check_url(request)
        placeholder = _get_body_placeholder(request)
        if not isinstance(placeholder, Stream):
            request.read()
        lifecycle, pending = self._create_call(request, placeholder or request.content or None)
        try:
            with _current_request.set(pending):
                self._runner.engine.run(lifecycle)
        except BaseException:
            if pending.reply is not None:
                pending.reply.close()
            raise
        return _finish_request(lifecycle, pending, start_time)

    def close(self) -> None:
        for transport in self._pools.pop_transports():
            transport.close()

    def __enter__(self) -> Self:
        return self

    def __exit__(self, *_: object) -> None:
        self.close()

    def _run_attempt(self, call: ToolContext) -> Response:
        pending = _current_request.get()
        if pending is None or pending.call is not call:
            return self._create_replay(call).send_request()
        if pending.reply is not None:
            pending.reply.close()
        attempt = _begin_attempt(pending, self._pools)
        try:
            pending.reply, body = attempt.run_until_deadline(
                lambda: attempt.send_request(pending.request, stream=pending.send.stream)
            )
        except Exception as exception:
            error = pending.record_exception(exception, attempt.state)
            raise error from error.__cause__
        return convert_reply(pending.reply, body, pending.request)


class AsyncResilientTransport(_BaseResilientTransport):
    """`ResilientTransport` for `httpx.AsyncClient` or `httpx2.AsyncClient`, under asyncio."""

    _is_async = True

    async def handle_async_request(self, request: Any) -> Any:
        start_time = time.perf_counter()
        _check_url(request)
        placeholder = _get_body_placeholder(request)
        if not isinstance(placeholder, Stream):
            await request.aread()
        lifecycle, pending = self._create_call(request, placeholder or request.content or None)
        try:
            with _current_request.set(pending):
                await self._runner.engine.arun(lifecycle)
        except BaseException:
            if pending.reply is not None:
                await pending.reply.aclose()
            raise
        return _finish_request(lifecycle, pending, start_time)

    async def aclose(self) -> None:
        for transport in self._pools.pop_transports():
            await transport.aclose()

    async def __aenter__(self) -> Self:
        return self

    async def __aexit__(self, *_: object) -> None:
        await self.aclose()

    async def _run_attempt(self, call: ToolContext) -> Response:
        pending = _current_request.get()
        if pending is None or pending.call is not call:
            return await self._create_replay(call).asend_request()
        if pending.reply is not None:
            await pending.reply.aclose()
        attempt = _begin_attempt(pending, self._pools)
        try:
            pending.reply, body = await attempt.arun_until_deadline(
                attempt.asend_request(pending.request, stream=pending.send.stream)
            )
        except Exception as exception:
            error = pending.record_exception(exception, attempt.state)
            raise error from error.__cause__
        return convert_reply(pending.reply, body, pending.request)


def _check_url(request: Any) -> None:
    """Raise what httpx raises for a URL that has no origin to record."""
    try:
        split_origin(str(request.url))
    except ValueError as error:
        library = find_library(request)
        raise library.UnsupportedProtocol(str(error), request=request) from None


def _get_body_placeholder(request: Any) -> Upload | Stream | None:
    """Return None if the body is recorded, Upload if it is only retried, or else Stream."""
    if isinstance(request.stream, find_library(request).ByteStream):
        return None
    length: str = request.headers.get("content-length", "")
    if not length.isdecimal() or int(length) > _MAX_BUFFERED_UPLOAD_BYTES:
        return Stream()
    return None if request.headers.get("content-type", "").startswith("multipart/") else Upload()


def _begin_attempt(pending: _TransportRequest, pools: HttpxPools) -> HttpxAttempt:
    pending.reply = None
    pending.exception = None
    library = find_library(pending.request)
    return HttpxAttempt(pending.call, library, pools, pending.send.client)


def _finish_request(lifecycle: Lifecycle, pending: _TransportRequest, start_time: float) -> Any:
    if lifecycle.call.error:
        resends.record_failure(pending, pending.send, lifecycle)
    not_sent_class = _create_not_sent_class(find_library(pending.request))
    reply = unwrap_reply(lifecycle, pending, not_sent_class)
    if reply.is_closed:
        # httpx sets this only when it closes the response itself.
        reply.elapsed = timedelta(seconds=time.perf_counter() - start_time)
    recording.mark_redirect(pending.request, reply)
    return reply


@cache
def _create_not_sent_class(library: Any) -> type[NetworkError]:
    class TransportNotSentError(NetworkError, library.ConnectError):  # type: ignore[misc]
        """The runtime rejected the call before any attempt, for example for an open breaker."""

        def __reduce__(self) -> tuple[Any, ...]:
            return ToolError.from_dict, (self.to_dict(),)  # A local class cannot be pickled.

    return TransportNotSentError
