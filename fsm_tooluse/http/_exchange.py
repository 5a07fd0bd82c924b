"""The rules of an HTTP exchange, without I/O: request headers, redirects, cookies and body limits.

A backend sends `exchange.hop`, passes the status and headers to `handle_headers`, and, unless that
starts another hop, passes the body to `handle_chunk` and returns `create_response()`.
"""

import io
import re
import urllib.request
import urllib.response
from collections.abc import Collection, Sequence
from email.message import Message
from http.cookiejar import CookieJar
from typing import Any
from urllib.parse import quote, urljoin

import msgspec
import urllib3
from requests.auth import AuthBase
from requests.utils import default_headers, requote_uri

from fsm_tooluse._core.context import ToolContext
from fsm_tooluse._core.errors import NetworkError, ProtocolError
from fsm_tooluse._core.response import Headers, Response
from fsm_tooluse.http._connections import HttpAttempt
from fsm_tooluse.http._origins import may_share_credentials, split_http_origin

READ_CHUNK_BYTES = 1024 * 1024

_MAX_REDIRECTS = 20
_UNSAFE_IN_TARGET = re.compile(r"[^\w!$%&'()*+,/:;=?@~.-]+|%(?![\da-fA-F]{2})", re.ASCII)
_REDIRECT_STATUSES = frozenset({301, 302, 303, 307, 308})
_CROSS_ORIGIN_HEADERS = ("accept", "accept-language", "content-type", "range", "user-agent")
# Compression enlarges incompressible data by less than 1%, plus a header.
_COMPRESSION_HEADER_BYTES = 64 * 1024
_DEFAULT_HEADERS = {name.lower(): (name, str(value)) for name, value in default_headers().items()}
del _DEFAULT_HEADERS["connection"]  # Keep-alive is the default in HTTP/1.1.

type HeaderPairs = Sequence[tuple[str, str]]


class Hop(msgspec.Struct):
    """One request in a redirect chain.

    Attributes:
        target: The path and the query.
        is_trusted: False once the chain has left the origin that the credentials belong to.
        has_secret_body: Whether the request fails rather than follow a redirect to another origin.
    """

    method: str
    origin: str
    target: str
    headers: dict[str, str]
    body: bytes | None
    auth: AuthBase | None
    is_trusted: bool = True
    has_secret_body: bool = False

    @property
    def url(self) -> str:
        return self.origin + self.target

    @property
    def encoded_target(self) -> str:
        """`target`, with the characters that are invalid in a request line percent-encoded."""
        return _UNSAFE_IN_TARGET.sub(lambda match: quote(match[0]), self.target)

    def has_header(self, lowercase_name: str) -> bool:
        return lowercase_name in map(str.lower, self.headers)


class Exchange(msgspec.Struct):
    """The redirect chain and the final response of one attempt.

    Attributes:
        hop: The request to send next, or the one whose response is being read.
        public_headers: Additional lowercase names that a redirect may forward to another origin.
    """

    hop: Hop
    call: ToolContext
    attempt: HttpAttempt
    max_body: int
    public_headers: Collection[str]
    _redirect_count: int = 0
    _cookies: CookieJar | None = None
    _status: int = 0
    _headers: Headers = Headers()
    _content_encoding: str | None = None
    _chunks: list[bytes] = []
    _remaining_bytes: int = 0

    def build_request_headers(self) -> dict[str, str]:
        """Return the headers of `hop`, with the defaults, Content-Length and redirect cookies."""
        hop = self.hop
        fields = _DEFAULT_HEADERS.copy()
        for field in hop.headers.items():
            fields[field[0].lower()] = field
        if hop.body is not None or hop.method not in ("GET", "HEAD"):
            fields["content-length"] = "Content-Length", str(len(hop.body or b""))
        if self._cookies and hop.is_trusted:
            request = urllib.request.Request(hop.url)
            self._cookies.add_cookie_header(request)
            if cookie := request.get_header("Cookie"):
                _, own_cookie = fields.get("cookie", ("", ""))
                fields["cookie"] = "Cookie", "; ".join(filter(None, [own_cookie, cookie]))
        return dict(fields.values())

    def handle_headers(self, status: int, pairs: HeaderPairs, *, is_decoded: bool = False) -> bool:
        """Return True for the final response. For a redirect, advance `hop` and return False.

        The body of a redirect must be left unread, because it could be unbounded.

        Args:
            pairs: The response headers, decoded as Latin-1. A name may repeat.
            is_decoded: Whether the backend decompresses the body itself.
        """
        self.attempt.request_sent = True
        headers = _merge_headers(pairs)
        if status in _REDIRECT_STATUSES and "location" in headers.by_lowercase_name:
            self._store_cookies(pairs)
            self.hop = self._build_redirect_hop(status, headers["location"])
            self._redirect_count += 1
            if self._redirect_count > _MAX_REDIRECTS:
                message = f"more than {_MAX_REDIRECTS} redirects"
                raise ProtocolError(message, code="too_many_redirects", retryable=False)
            return False
        self._status = status
        self._headers = headers
        self._remaining_bytes = self.max_body
        if not is_decoded and (encoding := headers.by_lowercase_name.get("content-encoding")):
            self._content_encoding = encoding
            self._remaining_bytes += self.max_body // 100 + _COMPRESSION_HEADER_BYTES
        return True

    def handle_chunk(self, chunk: bytes) -> None:
        self._chunks.append(chunk)
        self._remaining_bytes -= len(chunk)
        if self._remaining_bytes < 0:
            raise ProtocolError(
                f"the response body exceeds max_body ({self.max_body} bytes)",
                code="body_too_large",
                status=self._status,
                retryable=False,
            )

    def create_response(self) -> Response:
        if self._content_encoding and self._chunks:
            self._decompress_chunks(self._content_encoding)
        body = b"".join(self._chunks)
        return Response(self._status, self._headers, body, self.hop.url, self._redirect_count > 0)

    def _decompress_chunks(self, encoding: str) -> None:
        compressed = io.BytesIO(b"".join(self._chunks))
        reader = urllib3.HTTPResponse(
            compressed, {"content-encoding": encoding}, preload_content=False
        )
        self._chunks = []
        self._remaining_bytes = self.max_body
        for chunk in reader.stream(READ_CHUNK_BYTES, decode_content=True):
            self.handle_chunk(chunk)
        check_gzip_complete(reader)

    def _store_cookies(self, pairs: HeaderPairs) -> None:
        message = Message()
        for name, value in pairs:
            if name.lower() == "set-cookie":
                message[name] = value
        if len(message):
            url = self.hop.url
            response: Any = urllib.response.addinfourl(io.BytesIO(), message, url)
            self._cookies = self._cookies or CookieJar()
            with response:
                self._cookies.extract_cookies(response, urllib.request.Request(url))

    def _build_redirect_hop(self, status: int, location: str) -> Hop:
        hop = self.hop
        try:
            location = requote_uri(location.encode("latin-1").decode())
            origin, target = split_http_origin(urljoin(hop.url, location))
        except ValueError as error:
            message = f"the Location header of the HTTP {status} response is not an HTTP(S) URL"
            raise ProtocolError(message, code="bad_redirect", retryable=False) from error
        next_hop = msgspec.structs.replace(hop, origin=origin, target=target)
        header_names = set(map(str.lower, hop.headers))
        # Dropped credentials are not restored if a later redirect returns to their origin.
        if not may_share_credentials(hop.origin, origin):
            if hop.has_secret_body:
                message = f"credentials for {hop.origin} cannot follow a redirect to {origin}"
                raise ProtocolError(message, code="bad_redirect", retryable=False)
            header_names &= {*_CROSS_ORIGIN_HEADERS, *self.public_headers}
            next_hop.auth = None
            next_hop.is_trusted = False
        # Frameworks such as Rails send 302 after executing a write, so following it must not write.
        is_completed = status == 303 or (status == 302 and self.attempt.is_write)
        if (is_completed and hop.method != "HEAD") or (status < 303 and hop.method == "POST"):
            header_names.discard("content-type")
            next_hop.method = "GET"
            next_hop.body = None
        next_hop.headers = {k: v for k, v in hop.headers.items() if k.lower() in header_names}
        return next_hop


def check_gzip_complete(reader: object) -> None:
    """Raise NetworkError if the urllib3 response `reader` ended inside a gzip stream.

    urllib3 decodes a truncated gzip stream without an error, and has no public way to check.
    """
    decoder = getattr(reader, "_decoder", None)
    is_first_member = getattr(decoder, "_state", None) == 0  # Later members may be padding.
    if is_first_member and not getattr(getattr(decoder, "_obj", None), "eof", True):
        raise NetworkError("the compressed response body is truncated", code="short_body")


def _merge_headers(pairs: HeaderPairs) -> Headers:
    """Join the values of a repeated header with commas."""
    headers = Headers(pairs)
    if len(headers.by_lowercase_name) == len(pairs):
        return headers
    values_by_name: dict[str, list[str]] = {}
    for name, value in pairs:
        values_by_name.setdefault(name.lower(), []).append(value)
    if len(set(values_by_name.get("content-length", ()))) > 1:
        raise NetworkError("the response has conflicting Content-Length headers")
    return Headers((name, ", ".join(values)) for name, values in values_by_name.items())
