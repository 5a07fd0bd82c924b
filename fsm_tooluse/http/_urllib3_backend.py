"""The default blocking backend: urllib3's connections, read as `http.client` responses.

The exchange does the work of urllib3's pool and response layers, which would add a quarter to the
CPU time of a small call. A request through a proxy uses the requests backend instead.
"""

import atexit
import errno
import threading
from http.client import HTTPException, HTTPResponse, IncompleteRead
from typing import Any
from urllib.parse import urlsplit

from requests.exceptions import ChunkedEncodingError
from urllib3.connection import HTTPConnection, HTTPSConnection
from urllib3.exceptions import ProtocolError

from fsm_tooluse._core.response import Response
from fsm_tooluse._forks import register_fork_reset
from fsm_tooluse.http._adapters import MAX_CONNECTIONS_PER_POOL, MAX_POOLS
from fsm_tooluse.http._connections import add_deadline_support
from fsm_tooluse.http._exchange import READ_CHUNK_BYTES, Exchange
from fsm_tooluse.http._routes import Route, create_tls_context

# A server may respond and close before it has read the whole request. macOS reports EPROTOTYPE.
_EARLY_CLOSE_ERRNOS = (errno.EPIPE, errno.ECONNRESET, errno.EPROTOTYPE)


class _IdleConnections:
    """A stack of reusable connections for each of the most recently used routes."""

    def __init__(self) -> None:
        self.reset()
        register_fork_reset(self)
        atexit.register(self._close_all)

    def reset(self) -> None:
        self._lock = threading.Lock()
        self._stacks: dict[Route, list[Any]] = {}

    def acquire_connection(self, route: Route) -> Any:
        """Return a connection for the exclusive use of the caller. It may be closed."""
        with self._lock:
            stack = self._stacks.get(route)
            connection = stack.pop() if stack else None
        if connection is None:
            return _create_connection(route)
        if not connection.is_connected:
            connection.close()
        return connection

    def release_connection(self, route: Route, connection: Any) -> None:
        with self._lock:
            stack = self._stacks.pop(route, [])
            self._stacks[route] = stack
            stack.append(connection)
            if len(stack) > MAX_CONNECTIONS_PER_POOL:
                stack.pop(0).close()
            if len(self._stacks) > MAX_POOLS:
                self._close_oldest_route()

    def _close_oldest_route(self) -> None:
        for connection in self._stacks.pop(next(iter(self._stacks))):
            connection.close()

    def _close_all(self) -> None:
        with self._lock:
            while self._stacks:
                self._close_oldest_route()


_IDLE_CONNECTIONS = _IdleConnections()


def send_hop(exchange: Exchange, route: Route) -> Response | None:
    """Send `exchange.hop`. Return None if the response is a redirect."""
    exchange.attempt.connect_started = True
    connection = _IDLE_CONNECTIONS.acquire_connection(route)
    is_reusable = False
    try:
        with _send_request(exchange, connection) as reply:
            pairs = [(name, _unfold_value(value)) for name, value in reply.headers.items()]
            if not exchange.handle_headers(reply.status, pairs):
                return None
            _read_body(exchange, reply)
            is_reusable = not reply.will_close
    finally:
        if is_reusable:
            _IDLE_CONNECTIONS.release_connection(route, connection)
        else:
            connection.close()
    return exchange.create_response()


def _create_connection(route: Route) -> Any:
    parts = urlsplit(route.origin)
    if parts.scheme == "http":
        return add_deadline_support(HTTPConnection)(parts.hostname, parts.port or 80)
    context = create_tls_context(route.verify)
    connection_class = add_deadline_support(HTTPSConnection)
    return connection_class(parts.hostname, parts.port or 443, ssl_context=context)


def _send_request(exchange: Exchange, connection: Any) -> HTTPResponse:
    hop = exchange.hop
    connection.timeout = exchange.attempt.get_remaining_seconds()
    if connection.is_closed:
        connection.connect()
    headers = exchange.build_request_headers()
    try:
        connection.request(hop.method, hop.encoded_target, hop.body, headers)
    except OSError as error:
        if error.errno not in _EARLY_CLOSE_ERRNOS:
            raise
    try:
        reply: HTTPResponse = connection.get_unwrapped_response()
    except HTTPException as error:
        raise ProtocolError("invalid HTTP response") from error
    return reply


def _unfold_value(value: str) -> str:
    """Join the lines of a header value that uses obsolete line folding."""
    return " ".join(line.strip(" \t\r") for line in value.split("\n")) if "\n" in value else value


def _read_body(exchange: Exchange, reply: HTTPResponse) -> None:
    try:
        while chunk := reply.read(READ_CHUNK_BYTES):
            exchange.handle_chunk(chunk)
        if reply.length:
            raise IncompleteRead(b"", reply.length)
    except (HTTPException, OSError) as error:
        # As in requests, any failure after the headers, except a timeout, is a truncated body.
        raise ChunkedEncodingError("the response body is truncated") from error
