"""Records a request of httpx or httpx2, and restores it for replay. Neither is imported here."""

import sys
from functools import cache, lru_cache
from types import FrameType
from typing import Any
from urllib.parse import urlencode

import msgspec

from fsm_tooluse._core.introspection import get_package
from fsm_tooluse._core.response import Headers
from fsm_tooluse._redaction import Masker
from fsm_tooluse.http import _credentials as credentials
from fsm_tooluse.http import _recorded_request as recording
from fsm_tooluse.http._origins import may_share_credentials, parse_query, split_origin
from fsm_tooluse.http._recorded_request import AuthChanges, RecordedRequest, SessionDefaults
from fsm_tooluse.http._session_identity import SessionCredentials

_SEND_METHODS = ("Client.send", "AsyncClient.send")
_MAX_FRAME_DEPTH = 40
_DEFAULT_TIMEOUT = (5.0, 5.0)
# httpx copies a request's extensions to the request that follows its redirect.
_REDIRECT_EXTENSION = "fsm_tooluse.redirected_from"


class SendArguments(msgspec.Struct):
    """The arguments of the `Client.send` call that a request belongs to.

    The defaults fit a request that was passed to the transport directly.

    Attributes:
        request: The first request, before any redirect or auth flow.
    """

    client: Any = None
    request: Any = None
    auth: Any = None
    stream: bool = True
    follow_redirects: bool = False


def find_send_arguments() -> SendArguments:
    """Read the parameters of the public method `Client.send` from the call stack.

    httpx passes none of them to a transport. They determine whether the body may be read within
    the attempt, and whether the credentials are the client's or the request's own.
    """
    frame: FrameType | None = sys._getframe(1)
    for _ in range(_MAX_FRAME_DEPTH):
        if frame is None:
            break
        if (
            frame.f_code.co_qualname in _SEND_METHODS
            and get_package(frame.f_globals.get("__name__")) == "httpx"
        ):
            get = frame.f_locals.get
            follows = get("follow_redirects") is True
            return SendArguments(
                get("self"), get("request"), get("auth"), get("stream", True), follows
            )
        frame = frame.f_back
    return SendArguments()


def find_library(instance: object) -> Any:
    """Return the module, httpx or httpx2, that defines a class of `instance`, or None."""
    instance_class: type = type(instance)
    return _find_class_library(instance_class)


@lru_cache(maxsize=64)
def _find_class_library(instance_class: type) -> Any:
    packages = (base.__module__.partition(".")[0] for base in instance_class.__mro__)
    return next((sys.modules[name] for name in packages if get_package(name) == "httpx"), None)


def convert_headers(headers: Any, omitted: frozenset[tuple[bytes, bytes]] = frozenset()) -> Headers:
    """Decode httpx `headers` as Latin-1, which is lossless, and join repeated ones with commas."""
    converted = Headers()
    values = converted.by_lowercase_name
    for field in headers.raw:
        if field not in omitted:
            name = field[0].decode("latin-1").lower()
            value = field[1].decode("latin-1")
            values[name] = f"{values[name]}, {value}" if name in values else value
    return converted


def mark_redirect(request: Any, reply: Any) -> None:
    """If `reply` is a redirect, pass the first origin on to the request that will follow it."""
    if reply.status_code > 300 and reply.has_redirect_location:
        request.extensions.setdefault(_REDIRECT_EXTENSION, split_origin(str(request.url))[0])


def strip_redirected_credentials(request: Any, send: SendArguments, masker: Masker) -> bool:
    """Return whether `request` follows a redirect to another origin, and if so, strip it."""
    first_origin = request.extensions.get(_REDIRECT_EXTENSION)
    if not first_origin or may_share_credentials(first_origin, split_origin(str(request.url))[0]):
        return False
    headers = convert_headers(request.headers)
    headers.by_lowercase_name.pop("authorization", None)  # httpx has removed the first origin's.
    is_opaque = send.client is None or is_custom_auth(send.auth)
    client_headers = headers if is_opaque else send.client.headers
    for name in recording.find_credential_headers(headers, client_headers, AuthChanges(), masker):
        del request.headers[name]
    return True


def record_request(
    request: Any, body: Any, send: SendArguments, client: Any, masker: Masker
) -> RecordedRequest:
    """Record `request`, which `send.client` sent and which a replay would send as `client`."""
    library = find_library(request)
    is_cross_origin = strip_redirected_credentials(request, send, masker)
    default_headers = _get_default_headers(library)
    url = str(request.url)
    headers = convert_headers(request.headers, default_headers | {(b"Host", request.url.netloc)})
    defaults = SessionDefaults(may_be_absent=True)
    if client is not None:
        defaults.headers = convert_headers(client.headers, default_headers)
        defaults.params = client.params.multi_items()
        defaults.has_auth = client.auth is not None

    is_own_request = request is send.request or _REDIRECT_EXTENSION in request.extensions
    has_client_auth = defaults.has_auth and send.auth is client.auth and is_own_request
    changes = AuthChanges(has_own_auth=is_cross_origin or not has_client_auth)
    # This prevents a replay, which would add whatever credentials the client has by then.
    defaults.has_auth |= is_cross_origin
    if client is None or send.client is not client or is_custom_auth(send.auth):
        # The source of each value is unknown, so one that may be a key is treated as a key.
        changes.secrets += credentials.find_query_secrets(parse_query(url), masker)
        for name, value in headers.by_lowercase_name.items():
            if secrets := list(credentials.find_header_secrets([(name, value)], masker)):
                changes.secrets += secrets
                if name not in defaults.headers:
                    changes.header_names.add(name)
    if (cookie := headers.by_lowercase_name.get("cookie")) and client is not None:
        changes.has_own_cookies = not _is_client_cookie(cookie, client, url)
    if authorization := headers.by_lowercase_name.get("authorization"):
        login = credentials.parse_basic_login(authorization)
        changes.secrets += credentials.find_auth_secrets(login, masker)

    timeouts = request.extensions.get("timeout", {})
    timeout = timeouts.get("connect"), timeouts.get("read")
    parts = recording.RequestParts(
        request.method,
        url,
        headers,
        body,
        timeout if timeouts and timeout != _DEFAULT_TIMEOUT else None,
        send.follow_redirects,
    )
    return RecordedRequest(parts, defaults, changes, masker)


def read_credentials(client: Any) -> SessionCredentials:
    if client is None:
        return SessionCredentials()
    headers = convert_headers(client.headers).by_lowercase_name.items()
    return SessionCredentials(headers, client.params.multi_items(), client.auth, client.cookies.jar)


def restore_request(arguments: dict[str, Any], client: Any, library: Any) -> Any:
    """Return the recorded request, with the headers, parameters and cookies of `client`."""
    url: str = arguments["url"]
    overrides = dict.fromkeys(dict(parse_query(url))) | arguments.get("params", {})
    params = [pair for pair in client.params.multi_items() if pair[0] not in overrides]
    params += [pair for pair in overrides.items() if pair[1] is not None]
    if params:
        url += ("&" if "?" in url else "?") + urlencode(params)
    recorded_headers = arguments.get("headers", {})
    replaced_names = set(map(str.lower, recorded_headers))
    headers = [
        field for field in client.headers.raw if field[0].decode().lower() not in replaced_names
    ]
    headers += [
        (name.encode(), value.encode("latin-1"))
        for name, value in recorded_headers.items()
        if value is not None
    ]
    timeout = arguments.get("timeout", _DEFAULT_TIMEOUT)
    connect_timeout, read_timeout = timeout if isinstance(timeout, list | tuple) else [timeout] * 2
    return library.Request(
        arguments["method"],
        url,
        headers=headers,
        cookies=client.cookies,
        content=recording.restore_body(arguments),
        extensions={"timeout": library.Timeout(read_timeout, connect=connect_timeout).as_dict()},
    )


@cache
def _get_default_headers(library: Any) -> frozenset[tuple[bytes, bytes]]:
    return frozenset(library.Client(transport=library.BaseTransport()).headers.raw)


def is_custom_auth(auth: Any) -> bool:
    """Whether `auth` may set any header or query parameter."""
    library = find_library(auth)
    return library is not None and type(auth) not in (
        library.Auth,
        library.BasicAuth,
        library.DigestAuth,
        library.NetRCAuth,
    )


def _is_client_cookie(cookie: str, client: Any, url: str) -> bool:
    # Building a request is slow, and a client usually sends every cookie that it has.
    if set(cookie.split("; ")) == {f"{each.name}={each.value}" for each in client.cookies.jar}:
        return True
    return bool(cookie == client.build_request("GET", url).headers.get("cookie"))
