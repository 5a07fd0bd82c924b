"""The httpx transports that carry the requests of a resilient transport."""

from collections.abc import Callable
from functools import lru_cache
from typing import Any

from requests import Session

from fsm_tooluse._forks import register_fork_reset
from fsm_tooluse.http._connections import MAX_IDLE_SECONDS_FOR_WRITE
from fsm_tooluse.http._origins import split_origin
from fsm_tooluse.http._routes import load_route

_MAX_CACHED_ROUTES = 256
# The defaults of httpx.
_MAX_CONNECTIONS = 100
_MAX_IDLE_CONNECTIONS = 20
_MAX_IDLE_SECONDS = 5.0


class HttpxPools:
    """Creates transports on first use.

    Args:
        create_transport: The user's function, or None for transports with the defaults of httpx.
    """

    def __init__(self, create_transport: Callable[[], Any] | None, *, is_async: bool) -> None:
        self._create_transport = create_transport
        self._is_async = is_async
        self._ssl_contexts: dict[object, Any] = {}
        # A client that is given a transport ignores the environment's proxies.
        self._get_proxy = lru_cache(_MAX_CACHED_ROUTES)(_load_proxy)
        self.reset()
        register_fork_reset(self)

    def reset(self) -> None:
        self._transports: dict[object, Any] = {}

    def create_empty_copy(self) -> HttpxPools:
        """Return pools with the same settings and no connections, for another event loop."""
        pools = HttpxPools(self._create_transport, is_async=self._is_async)
        pools._ssl_contexts = self._ssl_contexts
        return pools

    def get_user_transport(self) -> Any:
        """Return the result of `create_transport`, or None if there is no such function."""
        if self._create_transport and None not in self._transports:
            self._transports.setdefault(None, self._create_transport())
        return self._transports.get(None)

    def get_transport(self, library: Any, url: str, *, is_write: bool, trust_env: bool) -> Any:
        if self._create_transport:
            return self.get_user_transport()
        proxy = self._get_proxy(split_origin(url)[0]) if trust_env else None
        key = library, proxy, is_write, trust_env
        if transport := self._transports.get(key):
            return transport
        if (library, trust_env) not in self._ssl_contexts:
            self._ssl_contexts[library, trust_env] = library.create_ssl_context(trust_env=trust_env)
        limits = library.Limits(
            max_connections=_MAX_CONNECTIONS,
            max_keepalive_connections=_MAX_IDLE_CONNECTIONS,
            keepalive_expiry=MAX_IDLE_SECONDS_FOR_WRITE if is_write else _MAX_IDLE_SECONDS,
        )
        transport_class = library.AsyncHTTPTransport if self._is_async else library.HTTPTransport
        context = self._ssl_contexts[library, trust_env]
        transport = transport_class(verify=context, proxy=proxy, limits=limits)
        return self._transports.setdefault(key, transport)

    def pop_transports(self) -> list[Any]:
        """Return the transports for the caller to close. A later request creates new ones."""
        transports = list(self._transports.values())
        self.reset()
        return transports


def _load_proxy(origin: str) -> str | None:
    with Session() as session:
        return load_route(session, origin).proxy
