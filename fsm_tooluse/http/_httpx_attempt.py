"""One attempt of an httpx request: its deadline, the proof that it was not sent, and its body."""

import math
import time
from collections.abc import Callable, Coroutine
from concurrent.futures import Future, wait
from contextlib import suppress
from typing import Any
lazy import asyncio

from fsm_tooluse._core.context import ToolContext
from fsm_tooluse._core.response import Response
from fsm_tooluse._runtime.thread_pool import THREAD_POOL
from fsm_tooluse.http._connections import HttpAttempt
from fsm_tooluse.http._httpx_pools import HttpxPools
from fsm_tooluse.http._httpx_recording import convert_headers, find_library

_MAX_STREAMED_ERROR_BYTES = 1024 * 1024
# The pool's own timeout expires before the deadline, because its exception proves non-execution.
_POOL_TIMEOUT_FRACTION = 0.9


class HttpxAttempt:
    """Sends requests through httpx transports, and records in `state` whether one was sent."""

    def __init__(self, call: ToolContext, library: Any, pools: HttpxPools, client: Any) -> None:
        self.state = HttpAttempt.from_call(call)
        self._pools = pools
        self._trust_env = client is None or client.trust_env
        self._library = library
        self._user_trace: Any = None
        self._timeouts: dict[str, float | None] = {}

    def send_request(self, request: Any, *, stream: bool) -> tuple[Any, bytes]:
        """Return the response, and its decoded body if this attempt reads it."""
        transport = self._get_transport(request)
        reply = transport.handle_request(self._instrument_request(request, self._trace))
        self.state.request_sent = True
        try:
            if not stream:
                return reply, reply.read()
            if not _is_short_error(reply):
                self._restore_read_timeout(request)
                return reply, b""
            raw_body = b"".join(reply.stream)
            reply.stream.close()
        except BaseException:
            reply.close()
            raise
        return reply, self._restore_stream(reply, raw_body)

    async def asend_request(self, request: Any, *, stream: bool) -> tuple[Any, bytes]:
        transport = self._get_transport(request)
        reply = await transport.handle_async_request(
            self._instrument_request(request, self._atrace)
        )
        self.state.request_sent = True
        try:
            if not stream:
                return reply, await reply.aread()
            if not _is_short_error(reply):
                self._restore_read_timeout(request)
                return reply, b""
            raw_body = b"".join([chunk async for chunk in reply.stream])
            await reply.stream.aclose()
        except BaseException:
            await reply.aclose()
            raise
        return reply, self._restore_stream(reply, raw_body)

    def run_until_deadline(self, send: Callable[[], tuple[Any, bytes]]) -> tuple[Any, bytes]:
        """Return `send()`, or raise the library's timeout at the deadline."""
        if self.state.deadline == math.inf:
            return send()
        # httpx restarts its timeout for each read, so only abandoning a thread bounds the total.
        future = THREAD_POOL.submit(send)
        try:
            while not future.done():
                if (remaining := self.state.deadline - time.monotonic()) <= 0:
                    raise self._create_timeout_error()
                wait([future], remaining)
        except BaseException:
            self.state.deadline = -math.inf  # After an interrupt too, the thread must not send.
            future.add_done_callback(_close_abandoned_reply)
            raise
        return future.result()

    async def arun_until_deadline(
        self, sending: Coroutine[Any, Any, tuple[Any, bytes]]
    ) -> tuple[Any, bytes]:
        if self.state.deadline == math.inf:
            return await sending
        timeout = asyncio.timeout(self.state.deadline - time.monotonic())
        try:
            async with timeout:
                return await sending
        except TimeoutError:
            if not timeout.expired():
                raise
        raise self._create_timeout_error()

    def _get_transport(self, request: Any) -> Any:
        return self._pools.get_transport(
            self._library, str(request.url), is_write=self.state.is_write, trust_env=self._trust_env
        )

    def _create_timeout_error(self) -> Exception:
        is_connecting = self.state.connect_started and not self.state.request_sent
        error_class = self._library.ConnectTimeout if is_connecting else self._library.ReadTimeout
        error: Exception = error_class("timed out")
        return error

    def _instrument_request(self, request: Any, trace: Callable[..., Any]) -> Any:
        """Return a copy with this attempt's extensions, which a redirect must not inherit."""
        if request.method in ("GET", "HEAD") and self.state.deadline == math.inf:
            return request  # A read is repeated without proof, and tracing costs CPU time.
        extensions = {**request.extensions, "trace": trace}
        self._user_trace = request.extensions.get("trace")
        if self.state.deadline < math.inf:
            remaining = max(self.state.deadline - time.monotonic(), 0.001)
            limits = dict.fromkeys(["connect", "write", "read"], remaining)
            limits["pool"] = remaining * _POOL_TIMEOUT_FRACTION
            timeouts = extensions.get("timeout", {})
            self._timeouts = {
                phase: min(limit, math.inf if timeouts.get(phase) is None else timeouts[phase])
                for phase, limit in limits.items()
            }
            extensions["timeout"] = self._timeouts
        # `copy.copy` would drop the stream.
        instrumented: Any = object.__new__(type(request))
        vars(instrumented).update(vars(request), extensions=extensions)
        return instrumented

    def _restore_read_timeout(self, request: Any) -> None:
        """The caller reads a streamed body after the attempt, under the client's own timeout."""
        self._timeouts["read"] = request.extensions.get("timeout", {}).get("read")

    def _trace(self, event: str, info: dict[str, Any]) -> Any:
        """Handle an event of the `trace` extension. A CONNECT request only opens a proxy tunnel."""
        if event.endswith(".send_request_headers.started") and info["request"].method != b"CONNECT":
            # The flag is set before the deadline is checked. So if it is still unset after the
            # deadline, an abandoned thread can no longer send.
            self.state.request_sent = True
            if time.monotonic() >= self.state.deadline:
                raise self._create_timeout_error()
        elif event.endswith((".connect_tcp.started", ".connect_unix_socket.started")):
            self.state.connect_started = True
        return self._user_trace and self._user_trace(event, info)

    async def _atrace(self, event: str, info: dict[str, Any]) -> None:
        if awaitable := self._trace(event, info):
            await awaitable

    def _restore_stream(self, reply: Any, raw_body: bytes) -> bytes:
        """Leave `reply` unread for the caller, and return its decoded body."""
        library = find_library(reply)
        reply.stream = library.ByteStream(raw_body)
        with suppress(library.DecodingError):
            return bytes(library.Response(200, headers=reply.headers, content=raw_body).content)
        return b""


def convert_reply(reply: Any, body: bytes, request: Any) -> Response:
    headers = convert_headers(reply.headers)
    return Response(reply.status_code, headers, body, str(request.url), bool(reply.history))


def _is_short_error(reply: Any) -> bool:
    """Whether a streamed `reply` is an error whose body can be read in order to classify it."""
    if reply.status_code < 400:
        return False
    length: str = reply.headers.get("content-length", "")
    if length.isdecimal():
        return int(length) <= _MAX_STREAMED_ERROR_BYTES
    media_type: str = reply.headers.get("content-type", "").partition(";")[0]
    return media_type.strip().endswith(("/json", "+json"))


def _close_abandoned_reply(future: Future[tuple[Any, bytes]]) -> None:
    if not future.exception():
        future.result()[0].close()
