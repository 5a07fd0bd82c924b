"""The backend for what only requests can do: a user's session, an AuthBase, SOCKS or a mock."""

from collections.abc import Iterator
from contextlib import suppress
from http.cookiejar import CookieJar
from typing import Any, cast

import requests
import urllib3
from requests import PreparedRequest, Session
from requests.adapters import BaseAdapter, HTTPAdapter
from requests.cookies import RequestsCookieJar
from requests.hooks import dispatch_hook
from requests.structures import CaseInsensitiveDict

from fsm_tooluse._core.response import Response
from fsm_tooluse.http._adapters import ADAPTER_VIEWS, create_view
from fsm_tooluse.http._credentials import find_added_secrets
from fsm_tooluse.http._exchange import READ_CHUNK_BYTES, Exchange, Hop, check_gzip_complete
from fsm_tooluse.http._routes import Route


def is_requests_mocked() -> bool:
    """Return whether a library such as `responses` has replaced a part of requests or urllib3."""
    pool_class = urllib3.HTTPConnectionPool
    return (
        getattr(HTTPAdapter.send, "__module__", None) != "requests.adapters"
        or getattr(pool_class.urlopen, "__module__", None) != "urllib3.connectionpool"
        or getattr(pool_class.ConnectionCls, "__module__", None) != "urllib3.connection"
    )


def create_session_view(session: Session, cookies: CookieJar) -> Session:
    view: Any = create_view(session, _SingleHopSession)
    view.cookies = cookies
    return cast(Session, view)


def send_with_adapter(exchange: Exchange, session: Session, route: Route) -> Response | None:
    """Send `exchange.hop` without the credentials of `session`. Return None for a redirect."""
    hop = exchange.hop
    call = exchange.call
    request = PreparedRequest()
    request.method = hop.method
    request.url = hop.url
    request.headers = CaseInsensitiveDict(exchange.build_request_headers())
    request.body = hop.body
    if hop.auth:
        request.prepare_cookies(RequestsCookieJar())
        request.prepare_auth(hop.auth)
        call.conceal(*find_added_secrets(request, hop.url, hop.headers, call.masker))
    settings: dict[str, Any] = {
        "stream": True,
        "timeout": exchange.attempt.get_remaining_seconds(),
        "verify": route.verify,
        "proxies": route.proxies,
        "cert": None,  # A client certificate is a credential.
    }
    reply = ADAPTER_VIEWS.get_view(session.get_adapter(hop.url)).send(request, **settings)
    if hop.auth:
        reply = dispatch_hook("response", request.hooks, reply, **settings)
    return _read_reply(exchange, session, reply)


def send_with_session(exchange: Exchange, session: Session) -> Response | None:
    """Send `exchange.hop` with all the settings of `session`. Return None for a redirect."""
    hop = exchange.hop
    call = exchange.call
    outcome: requests.Response | requests.RequestException | None = None
    # With auth=None, requests lets .netrc or `session.auth` replace the Authorization header.
    has_authorization = hop.has_header("authorization") or (
        "authorization" in session.headers and not session.auth
    )
    try:
        outcome = session.request(
            hop.method,
            hop.url,
            data=hop.body,
            headers=hop.headers,
            auth=hop.auth or (skip_auth if has_authorization else None),
            timeout=exchange.attempt.get_remaining_seconds(),
            allow_redirects=False,
            stream=True,
            # Environment variables override these session settings unless they are passed.
            proxies=dict(session.proxies),
            verify=session.verify,
        )
    except requests.RequestException as error:
        # If a response hook called `raise_for_status`, the lifecycle still needs the response.
        if not (isinstance(error, requests.HTTPError) and _is_reply_to(error.response, hop)):
            outcome = error
            raise
        outcome = error.response
    finally:
        if outcome is not None and isinstance(request := outcome.request, PreparedRequest):
            call.conceal(*find_added_secrets(request, hop.url, hop.headers, call.masker))
    assert isinstance(outcome, requests.Response)
    return _read_reply(exchange, session, outcome)


def _read_reply(exchange: Exchange, session: Session, reply: requests.Response) -> Response | None:
    with reply:
        pairs = (
            _get_redirect_headers(session, reply) if reply.is_redirect else [*reply.headers.items()]
        )
        if not exchange.handle_headers(reply.status_code, pairs, is_decoded=True):
            return None
        for chunk in reply.iter_content(READ_CHUNK_BYTES):
            exchange.handle_chunk(chunk)
    response = exchange.create_response()
    if response.body:
        check_gzip_complete(reply.raw)
    response.url = reply.url
    return response


def _get_redirect_headers(session: Session, reply: requests.Response) -> list[tuple[str, str]]:
    location = reply.headers["location"]
    with suppress(UnicodeError):  # The exchange rejects a location that is not UTF-8.
        location = (session.get_redirect_target(reply) or "").encode().decode("latin-1")
    # `reply.headers` joins cookies with commas, which also occur in their dates.
    is_urllib3 = isinstance(reply.raw, urllib3.HTTPResponse)
    cookies = reply.raw.headers.getlist("set-cookie") if is_urllib3 else []
    return [("location", location), *(("set-cookie", cookie) for cookie in cookies)]


class _SingleHopSession:
    """A Session mixin that uses adapter views and does not read the body of a redirect."""

    # A slot shadows the shared attribute of the same name.
    __slots__ = ("cookies",)
    # Read by ResilientSession, whose retries would otherwise multiply the tool's.
    _creates_calls = False

    def get_adapter(self, url: str) -> BaseAdapter:
        return ADAPTER_VIEWS.get_view(super().get_adapter(url))  # type: ignore[misc]

    def resolve_redirects(self, *args: Any, **kwargs: Any) -> Iterator[Any]:
        if not kwargs.get("yield_requests"):
            yield from super().resolve_redirects(*args, **kwargs)  # type: ignore[misc]


def skip_auth(request: PreparedRequest) -> PreparedRequest:
    """An `auth` that adds nothing. With None, requests would look for a login itself."""
    return request


def _is_reply_to(reply: requests.Response | None, hop: Hop) -> bool:
    """Distinguish the reply to `hop` from that to another request, such as a token refresh."""
    if reply is None or reply.request is None or reply.request.method != hop.method:
        return False
    return reply.url.partition("?")[0] == hop.url.partition("?")[0]
