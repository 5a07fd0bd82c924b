"""The asyncio backend. aiohttp only transfers bytes: it does not redirect, resend or decompress."""

import asyncio
import io
from typing import Any

import aiohttp
from yarl import URL

from fsm_tooluse._core.errors import NetworkError
from fsm_tooluse._core.response import Response
from fsm_tooluse.http._aiohttp_sessions import SESSIONS
from fsm_tooluse.http._credentials import build_basic_auth_header
from fsm_tooluse.http._exchange import Exchange, Hop
from fsm_tooluse.http._origins import parse_userinfo, split_origin
from fsm_tooluse.http._routes import Route, create_tls_context

# aiohttp warns about a larger body unless it is a stream.
_MAX_UNSTREAMED_BYTES = 1024 * 1024


def supports_hop(hop: Hop, route: Route) -> bool:
    """aiohttp has no SOCKS support, and would encode a Latin-1 header value as UTF-8."""
    is_http_proxy = route.proxy is None or route.proxy.startswith(("http://", "https://"))
    return is_http_proxy and all(map(str.isascii, hop.headers.values()))


async def send_hop(exchange: Exchange, route: Route) -> Response | None:
    """Send `exchange.hop`. Return None if the response is a redirect."""
    hop = exchange.hop
    attempt = exchange.attempt
    effect = exchange.call.effect or "write"
    # A read is repeated without proof that it was never sent, so it skips the cost of tracing.
    if effect != "read":
        attempt.connect_started = True
        # If the loop was blocked, it has not yet seen that the server closed a pooled connection.
        await asyncio.sleep(0)
    session = SESSIONS.get_session(effect)
    options = _build_request_options(exchange, route)
    url = URL(hop.origin + hop.encoded_target, encoded=True)
    try:
        async with asyncio.timeout(attempt.get_remaining_seconds()):
            reply = await session.request(
                hop.method, url, allow_redirects=False, trace_request_ctx=attempt, **options
            )
            try:
                pairs = [(k.decode("latin-1"), v.decode("latin-1")) for k, v in reply.raw_headers]
                if not exchange.handle_headers(reply.status, pairs):
                    return None
                await _read_body(exchange, reply)
            finally:
                # aiohttp has already released the connection if the whole body arrived.
                reply.close()
    except aiohttp.ClientResponseError as error:
        # An unparsable response or a rejected tunnel. `error` holds the URL and the headers, where
        # they cannot be masked, and a status that the upstream never sent.
        is_tunnel = isinstance(error, aiohttp.ClientHttpProxyError)
        reason = f"the proxy returned HTTP {error.status}" if is_tunnel else "invalid HTTP response"
        failure = NetworkError(f"{hop.origin}: {reason}", maybe_executed=not is_tunnel)
    else:
        return exchange.create_response()
    raise failure


async def _read_body(exchange: Exchange, reply: aiohttp.ClientResponse) -> None:
    protocol = reply.connection and reply.connection.protocol
    while chunk := await reply.content.readany():
        exchange.handle_chunk(chunk)
    # If only the end of the connection delimits the body, aiohttp accepts a reset as that end.
    if protocol is not None and isinstance(error := protocol.exception(), OSError):
        is_delimited = "content-length" in reply.headers or "transfer-encoding" in reply.headers
        if not is_delimited:
            raise aiohttp.ClientPayloadError("the response body is truncated") from error


def _build_request_options(exchange: Exchange, route: Route) -> dict[str, Any]:
    hop = exchange.hop
    headers = exchange.build_request_headers()
    options: dict[str, Any] = {"headers": headers}
    if body := hop.body:
        options["data"] = io.BytesIO(body) if len(body) > _MAX_UNSTREAMED_BYTES else body
    if hop.method != "GET" and not hop.has_header("content-type"):
        options["skip_auto_headers"] = ("Content-Type",)
    is_https = route.origin.startswith("https:")
    if route.proxy:
        options["proxy"] = split_origin(route.proxy)[0]
        if login := parse_userinfo(route.proxy):
            proxy_headers = options.setdefault("proxy_headers", {}) if is_https else headers
            proxy_headers["Proxy-Authorization"] = build_basic_auth_header(*login)["Authorization"]
    if is_https or options.get("proxy", "").startswith("https:"):
        options["ssl"] = create_tls_context(route.verify)
    return options
