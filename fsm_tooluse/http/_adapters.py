"""Views of requests adapters that never retry and that use deadline-aware connections.

An adapter may belong to the user and be in use elsewhere, so it is never modified. A view shares
the adapter's attributes, but has its own connection pools and retry setting.
"""

import copy
from functools import cache
from typing import TYPE_CHECKING, Any
from weakref import WeakKeyDictionary

from requests.adapters import BaseAdapter, HTTPAdapter
from requests.utils import select_proxy
from urllib3 import PoolManager, Retry

from fsm_tooluse._forks import register_fork_reset
from fsm_tooluse.http._connections import add_deadline_support
from fsm_tooluse.http._origins import split_origin

MAX_POOLS = 100
MAX_CONNECTIONS_PER_POOL = 256

# A mixin has no base class at run time, because it is combined with the adapter's own class.
if TYPE_CHECKING:
    _AdapterBase = HTTPAdapter
else:
    _AdapterBase = object


def create_pooled_adapter() -> HTTPAdapter:
    """Create an adapter that keeps one connection for each thread of the attempt thread pool."""
    return HTTPAdapter(pool_connections=MAX_POOLS, pool_maxsize=MAX_CONNECTIONS_PER_POOL)


def create_view(original: object, mixin: type) -> Any:
    """Create an object that shares the `__dict__` of `original` and adds the methods of `mixin`."""
    view: object = object.__new__(_create_subclass(mixin, type(original)))  # type: ignore[arg-type]
    view.__dict__ = original.__dict__
    return view


@cache
def _create_subclass(mixin: type, base: type) -> type:
    return type(base.__name__, (mixin, base), {})


class _AdapterView(_AdapterBase):
    # A slot shadows the shared attribute of the same name.
    __slots__ = ("max_retries", "original_poolmanager", "poolmanager", "pools", "proxy_manager")

    original_poolmanager: PoolManager
    pools: dict[tuple[Any, ...], Any]

    def get_connection_with_tls_context(self, *args: Any, **kwargs: Any) -> Any:
        pool: Any = super().get_connection_with_tls_context(*args, **kwargs)
        pool.ConnectionCls = add_deadline_support(pool.ConnectionCls)
        return pool


class _FastAdapterView(_AdapterView):
    """Skips the redundant per-request work of an unsubclassed HTTPAdapter.

    It overrides only documented hooks. `benchmarks/http.py` measures its effect on a small GET.
    """

    __slots__ = ()

    def get_connection_with_tls_context(
        self, request: Any, verify: Any, proxies: Any = None, cert: Any = None
    ) -> Any:
        proxy = select_proxy(request.url, proxies) if proxies else None
        key = split_origin(request.url)[0], verify, repr(cert), proxy
        if (pool := self.pools.get(key)) is None:
            pool = super().get_connection_with_tls_context(request, verify, proxies, cert)
            # For an http URL, requests would not verify an HTTPS proxy, which reads the request.
            url = proxy if proxy and proxy.startswith("https:") else request.url
            super().cert_verify(pool, url, verify, cert)
            if len(self.pools) >= MAX_POOLS:
                self.pools.clear()
            self.pools[key] = pool
        return pool

    def cert_verify(self, *_: Any) -> None:
        """Do nothing: `get_connection_with_tls_context` configures verification once per pool."""

    def request_url(self, request: Any, proxies: Any) -> str:
        return super().request_url(request, proxies) if proxies else split_origin(request.url)[1]


def _create_adapter_view(adapter: HTTPAdapter) -> _AdapterView:
    mixin = _FastAdapterView if type(adapter) is HTTPAdapter else _AdapterView
    view: _AdapterView = create_view(adapter, mixin)
    view.pools = {}
    view.max_retries = Retry(0, read=False)
    view.proxy_manager = {}
    view.original_poolmanager = adapter.poolmanager
    view.poolmanager = copy.copy(adapter.poolmanager)
    view.poolmanager.pools = type(adapter.poolmanager.pools)(MAX_POOLS)
    return view


class _AdapterViewCache:
    """Holds one view per adapter, until the adapter is garbage-collected or the process forks."""

    def __init__(self) -> None:
        self.reset()
        register_fork_reset(self)

    def reset(self) -> None:
        self._views: WeakKeyDictionary[BaseAdapter, _AdapterView] = WeakKeyDictionary()

    def get_view(self, adapter: BaseAdapter) -> BaseAdapter:
        """Return the view of `adapter`, or `adapter` itself if it has no pools, as with a mock."""
        if not isinstance(adapter, HTTPAdapter) or not hasattr(adapter, "poolmanager"):
            return adapter
        if isinstance(adapter, _AdapterView):
            return adapter
        view = self._views.get(adapter)
        if view is None or view.original_poolmanager is not adapter.poolmanager:
            view = _create_adapter_view(adapter)
            self._views[adapter] = view
        return view

    def close_view(self, adapter: BaseAdapter) -> None:
        if view := self._views.pop(adapter, None):
            view.pools.clear()
            HTTPAdapter.close(view)


ADAPTER_VIEWS = _AdapterViewCache()
