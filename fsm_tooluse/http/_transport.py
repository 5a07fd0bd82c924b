"""Selects a backend for each request of an HTTP tool, and runs the exchange to its end."""

import time
from collections.abc import Iterable
from functools import lru_cache, partial

from requests import Session

from fsm_tooluse._core.context import ToolContext
from fsm_tooluse._core.errors import NetworkError
from fsm_tooluse._core.response import Response
from fsm_tooluse.http import _requests_backend as requests_backend
from fsm_tooluse.http import _urllib3_backend as urllib3_backend
from fsm_tooluse.http._adapters import create_pooled_adapter
from fsm_tooluse.http._connections import HttpAttempt, current_attempt
from fsm_tooluse.http._exchange import Exchange, Hop
from fsm_tooluse.http._routes import load_route
from fsm_tooluse.http._scoped_cookies import open_cookie_jar
lazy import fsm_tooluse.http._aiohttp_backend as aiohttp_backend
lazy from fsm_tooluse._runtime.asyncio_driver import run_in_tool_thread

_MAX_CACHED_ROUTES = 32

# Tools without a `session` share this one's connection pools. Its cookie jar is never used.
_SHARED_SESSION = Session()
_SHARED_SESSION.mount("http://", create_pooled_adapter())
_SHARED_SESSION.mount("https://", create_pooled_adapter())


def import_async_backend() -> object:
    """Resolve the lazy import of aiohttp, which is too slow to count towards a timeout."""
    return aiohttp_backend.send_hop


class HttpTransport:
    """Sends the requests of one tool.

    Args:
        session: The user's session, or None to use the shared connection pools.
        public_headers: Additional headers that a redirect may forward to another origin.
    """

    def __init__(
        self, session: Session | None, max_body: int, public_headers: Iterable[str] = ()
    ) -> None:
        self._has_user_session = session is not None
        self._session = session or _SHARED_SESSION
        self._max_body = max_body
        self._public_headers = [name.lower() for name in public_headers]
        self._get_route = lru_cache(_MAX_CACHED_ROUTES)(partial(load_route, self._session))

    def fetch_response(self, hop: Hop, call: ToolContext, attempt: HttpAttempt) -> Response:
        """Send `hop`, follow redirects, and return the final response regardless of its status."""
        exchange = Exchange(hop, call, attempt, self._max_body, self._public_headers)
        response = None
        while response is None:
            response = self._send_hop(exchange)
        return response

    async def afetch_response(self, hop: Hop, call: ToolContext, attempt: HttpAttempt) -> Response:
        """The async version of `fetch_response`."""
        exchange = Exchange(hop, call, attempt, self._max_body, self._public_headers)
        response = None
        while response is None:
            hop = exchange.hop
            route = self._get_route(hop.origin)
            if self._requires_requests(hop) or not aiohttp_backend.supports_hop(hop, route):
                # The thread enforces the deadline. If this task stopped waiting for it first,
                # `attempt.request_sent` could still change.
                response = await run_in_tool_thread(self._send_hop, exchange)
            else:
                response = await aiohttp_backend.send_hop(exchange, route)
        return response

    def _requires_requests(self, hop: Hop) -> bool:
        return self._has_user_session or bool(hop.auth) or requests_backend.is_requests_mocked()

    def _send_hop(self, exchange: Exchange) -> Response | None:
        hop = exchange.hop
        if exchange.attempt.deadline <= time.monotonic():
            # The time was spent on credentials, on an earlier hop or on waiting for a thread.
            raise NetworkError("timed out", code="timeout", maybe_executed=False)
        with current_attempt.set(exchange.attempt):
            if self._has_user_session and hop.is_trusted:
                with open_cookie_jar(self._session, exchange.call) as cookies:
                    session = requests_backend.create_session_view(self._session, cookies)
                    return requests_backend.send_with_session(exchange, session)
            route = self._get_route(hop.origin)
            if route.proxy or self._requires_requests(hop):
                return requests_backend.send_with_adapter(exchange, self._session, route)
            return urllib3_backend.send_hop(exchange, route)
