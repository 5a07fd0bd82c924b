"""The aiohttp sessions that HTTP tools share. Each belongs to an event loop, and closes with it."""

import asyncio
import atexit
from collections.abc import AsyncGenerator, Awaitable
from contextlib import suppress
from types import SimpleNamespace
from typing import Any

import aiohttp

from fsm_tooluse._core.current_call import running_call
from fsm_tooluse._core.states import Effect
from fsm_tooluse._forks import register_fork_reset
from fsm_tooluse.http import _connections as connections

_MAX_IDLE_SECONDS = 15.0
_MAX_HEADER_BYTES = 64 * 1024  # The limit of http.client.
_EXIT_TIMEOUT_SECONDS = 1.0

# Each effect has its own session, because idle limits and tracing cannot be set for one request.
type _SessionKey = tuple[asyncio.AbstractEventLoop, Effect]


class _RequestFailedError(Exception):
    """Wraps a connection error in a type that aiohttp does not respond to by resending."""


class _SessionCache:
    """Holds each session in a suspended async generator.

    A loop has no shutdown callback, but `asyncio.run` closes its async generators before it exits.
    """

    def __init__(self) -> None:
        self._entries: dict[_SessionKey, tuple[aiohttp.ClientSession, AsyncGenerator[None]]] = {}
        self._inherited_entries: list[object] = []
        register_fork_reset(self)
        atexit.register(self._close_all)

    def reset(self) -> None:
        # Finalizing these would unregister the parent's sockets from the selector that it shares.
        self._inherited_entries.append(self._entries)
        self._entries = {}

    def get_session(self, effect: Effect) -> aiohttp.ClientSession:
        """Return the session of the running loop."""
        key = asyncio.get_running_loop(), effect
        if entry := self._entries.get(key):
            return entry[0]
        self._release_closed_loops()
        session = _create_session(effect)
        closer = self._close_at_shutdown(key, session)
        self._entries[key] = session, closer
        _run_without_loop(anext(closer))
        return session

    async def _close_at_shutdown(
        self, key: _SessionKey, session: aiohttp.ClientSession
    ) -> AsyncGenerator[None]:
        try:
            yield
        finally:
            self._entries.pop(key, None)
            await session.close()

    def _release_closed_loops(self) -> None:
        """Close the sessions of loops that were closed without `shutdown_asyncgens`."""
        for key in list(self._entries):
            if key[0].is_closed() and (entry := self._entries.pop(key, None)):
                _run_without_loop(entry[1].aclose())

    def _close_all(self) -> None:
        self._release_closed_loops()
        for (loop, _), (_, closer) in list(self._entries.items()):
            if loop.is_running():
                closing = asyncio.run_coroutine_threadsafe(closer.aclose(), loop)
                with suppress(TimeoutError):
                    closing.result(_EXIT_TIMEOUT_SECONDS)
            elif not asyncio.all_tasks(loop):  # The application's tasks must not be resumed.
                loop.run_until_complete(closer.aclose())


def _run_without_loop(awaitable: Awaitable[Any]) -> None:
    """Run `awaitable` until it finishes or first suspends."""
    next(awaitable.__await__(), None)


def _create_session(effect: Effect) -> aiohttp.ClientSession:
    tracing = aiohttp.TraceConfig()
    tracing.on_request_headers_sent.append(_mark_request_sent)
    is_write = effect == "write"
    connector = aiohttp.TCPConnector(
        limit=0,  # The driver limits the number of concurrent attempts.
        keepalive_timeout=connections.MAX_IDLE_SECONDS_FOR_WRITE if is_write else _MAX_IDLE_SECONDS,
        resolver=aiohttp.ThreadedResolver(),  # The system resolver, even if aiodns is installed.
    )
    return aiohttp.ClientSession(
        connector=connector,
        cookie_jar=aiohttp.DummyCookieJar(),
        timeout=aiohttp.ClientTimeout(),
        auto_decompress=False,
        trace_configs=[] if effect == "read" else [tracing],
        middlewares=[_prevent_resend],
        max_line_size=_MAX_HEADER_BYTES,
        max_field_size=_MAX_HEADER_BYTES,
    )


async def _mark_request_sent(_session: object, context: SimpleNamespace, _params: object) -> None:
    """Runs before the first byte is written, so a request without this mark was never sent."""
    context.trace_request_ctx.request_sent = True


async def _prevent_resend(
    request: aiohttp.ClientRequest, handler: aiohttp.ClientHandlerType
) -> aiohttp.ClientResponse:
    """After these errors, aiohttp would silently resend a GET, a PUT or a DELETE."""
    try:
        return await handler(request)
    except (aiohttp.ClientOSError, aiohttp.ServerDisconnectedError) as error:
        if isinstance(error, OSError) and error.strerror and (call := running_call.get()):
            error.strerror = call.masker.mask_text(error.strerror)  # It may quote the URL.
        raise _RequestFailedError from error


SESSIONS = _SessionCache()
