"""Runs the calls of MCP clients under the repeat guard."""

import asyncio
from collections.abc import Callable
from typing import Any
from weakref import WeakValueDictionary

from mcp.server import ServerRequestContext
from mcp.server.auth.middleware.auth_context import get_access_token
from mcp.server.auth.provider import principal_components
from starlette.requests import Request

from fsm_tooluse._core.context import ToolContext
from fsm_tooluse._executions.idempotency import compute_digest
from fsm_tooluse._runtime.asyncio_driver import run_in_thread
from fsm_tooluse._runtime.engine import Engine
from fsm_tooluse._runtime.lifecycle import Lifecycle
from fsm_tooluse._runtime.repeat_guard import RepeatGuard, fingerprint_request, needs_guard

_ANONYMOUS_PREFIX = "mcp-anonymous:"
# A client's credentials, and what an authenticating proxy says about it.
_CLIENT_HEADERS = (
    *("authorization", "x-api-key", "remote-user", "x-forwarded-user", "x-forwarded-email"),
    "x-auth-request-user",
)


def compute_client_id(
    context: ServerRequestContext[Any], scope: dict[str, Any], *, is_scope_per_client: bool
) -> str:
    """Identify the request's client by its principal and `scope`, or else by what it presents.

    The connection is no part of it, because a client reconnects after the failure that it repeats.
    """
    token = get_access_token()
    if token or (scope and is_scope_per_client):
        return "mcp:" + compute_digest([token and list(principal_components(token)), scope])
    parameters = context.session.client_params
    traits: list[object] = [scope, parameters and parameters.client_info.name]
    if isinstance(request := context.request, Request):
        credentials = list(map(request.headers.get, _CLIENT_HEADERS))
        traits += credentials if any(credentials) else [_get_client_address(request)]
    return _ANONYMOUS_PREFIX + compute_digest(traits)


def _get_client_address(request: Request) -> str | None:
    """Ignore the proxies, since a client's next request may pass through others."""
    forwarded_address = request.headers.get("x-forwarded-for", "").partition(",")[0].strip()
    return forwarded_address or (request.client.host if request.client else None)


class GuardedRunner:
    """Treats all requests of one client as one conversation."""

    def __init__(self, engine: Engine) -> None:
        self._engine = engine
        self._locks: WeakValueDictionary[tuple[str, str | None], asyncio.Lock] = (
            WeakValueDictionary()
        )

    async def run_call(self, lifecycle: Lifecycle, client_id: str) -> ToolContext:
        """Run a call. Return the call that answered, which may be an earlier one that is held."""
        # A client that sends an idempotency key states itself which calls are repeats.
        if lifecycle.call.execution_id or not needs_guard(lifecycle):
            return await self._run_isolated(lifecycle)
        # Equal requests that overlap are separate operations, perhaps of separate users. The
        # guard would give both one outcome, so they run in sequence.
        lock_key = client_id, fingerprint_request(lifecycle)
        async with self._locks.setdefault(lock_key, asyncio.Lock()):
            is_anonymous = client_id.startswith(_ANONYMOUS_PREFIX)
            guard = RepeatGuard(self._engine, client_id, is_anonymous=is_anonymous)
            held_call = await self._access_store(guard.bind_call, lifecycle)
            call = held_call or await self._run_isolated(lifecycle)
            await self.record_delivery(call, client_id)
            return call

    async def record_delivery(self, call: ToolContext, client_id: str) -> None:
        await self._access_store(RepeatGuard(self._engine, client_id).record_delivery, call)

    async def _access_store[A, R](self, function: Callable[[A], R], argument: A) -> R:
        if self._engine.store.durable:
            return await run_in_thread(function, argument)
        return function(argument)

    async def _run_isolated(self, lifecycle: Lifecycle) -> ToolContext:
        try:
            return await self._engine.arun_isolated(lifecycle)
        except SystemExit:  # Raised by the tool. It fails this call but must not stop the server.
            return lifecycle.call
