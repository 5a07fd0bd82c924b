"""Converts a client's request to call arguments without its credentials, for any library."""

import json
import re
from collections.abc import Iterable, Iterator, Mapping, Sequence
from contextlib import suppress
from functools import lru_cache
from typing import Any
from urllib.parse import parse_qsl, unquote_plus

import msgspec
from requests.utils import default_headers

from fsm_tooluse._core.errors import create_rejection_error
from fsm_tooluse._core.states import Effect
from fsm_tooluse._redaction import Masker
from fsm_tooluse._serialization.snapshot import take_snapshot
from fsm_tooluse.http import _credentials as credentials
from fsm_tooluse.http._credentials import to_text
from fsm_tooluse.http._endpoint import infer_effect
from fsm_tooluse.http._origins import parse_query, split_origin
from fsm_tooluse.http._path_secrets import find_path_secrets

_IDEMPOTENCY_HEADER = "Idempotency-Key"
_MAX_RECORDED_BODY_BYTES = 1024 * 1024
_FRAMING_HEADERS = ("content-length", "transfer-encoding")
_DEFAULT_HEADERS = set(default_headers().items())
# Multipart fields and XML elements, whose name and value the masker would not associate.
_FIELD_PATTERNS = (
    re.compile(r'; name="([^"]*)"(?:\r\n\r\n([^\r]*))?'),
    re.compile(r"<([\w:.-]++)[^<>]*+>([^<]++)"),
)


class RequestParts(msgspec.Struct):
    """A request as it will be sent.

    Attributes:
        headers: A case-insensitive mapping.
        timeout: Seconds, or a `(connect, read)` tuple. Any other value is not recorded.
    """

    method: str
    url: str
    headers: Mapping[str, Any]
    body: str | bytes | bytearray | memoryview | Upload | Stream | None
    timeout: object = None
    allow_redirects: bool = True


class SessionDefaults(msgspec.Struct):
    """What a session or an httpx client adds to each request, and so supplies on replay.

    Attributes:
        may_be_absent: Whether a replay may run without this client. If so, `needs` names every
            omitted header and parameter, and not only the credentials.
    """

    headers: Mapping[str, Any] = {}
    params: Sequence[tuple[str, str]] = ()
    has_auth: bool = False
    may_be_absent: bool = False


class AuthChanges(msgspec.Struct):
    """What auth and cookies added to a request. The defaults fit a request prepared elsewhere.

    Attributes:
        header_names: The lowercase names of the headers that auth added.
        query: The query parameters that auth added.
        has_own_auth, has_own_cookies: Whether these came from the request, not from the session.
    """

    header_names: set[str] = set()
    query: set[tuple[str, str]] = set()
    has_own_auth: bool = True
    has_own_cookies: bool = True
    secrets: list[str] = []


class Upload:
    """Placeholder for an unrecorded body. It is journaled as `<Upload>`, and prevents replay."""


class Stream(Iterator[bytes]):
    """Placeholder for a non-seekable body, journaled as `<Stream>`. Iterators prevent retries."""

    def __next__(self) -> bytes:
        raise StopIteration


class _OverriddenCredential:
    """Placeholder for a session credential that the request replaced or removed.

    It is masked like a `SecretStr`, which prevents replay. A replay would run as another user, or
    send the session's credentials to a host that must not receive them.
    """

    def get_secret_value(self) -> None:
        return None


def get_effect(arguments: Any) -> Effect:
    with suppress(AttributeError, KeyError, TypeError):
        return infer_effect(arguments["method"], get_idempotency_key(arguments) is not None)
    return "write"


def get_idempotency_key(arguments: dict[str, Any]) -> str | None:
    """Return None for a blank key, because servers ignore it."""
    return arguments.get("headers", {}).get(_IDEMPOTENCY_HEADER, "").strip() or None


class RecordedRequest:
    """The call `arguments` for one request, and the `secrets` to mask in that call.

    The argument names are a stored format: `method`, `url`, and optionally `headers`, `params`,
    `body`, `encoding`, `allow_redirects`, `timeout` and `needs` (the omitted credentials' names).
    """

    def __init__(
        self,
        request: RequestParts,
        session: SessionDefaults,
        auth_changes: AuthChanges,
        masker: Masker,
    ) -> None:
        self._session = session
        self._auth_changes = auth_changes
        self._masker = masker
        self._omitted_names: list[str] = []
        # Digest auth is a credential, although the first request has no header for it.
        self._has_credentials = session.has_auth and not auth_changes.has_own_auth
        self.secrets = list(auth_changes.secrets)
        origin, target = split_origin(request.url)
        path, _, query = target.partition("?")
        url = origin + path + self._record_query(query) if query else origin + target
        self.arguments: dict[str, Any] = {"method": request.method, "url": url}
        if headers := self._record_headers(request):
            self.arguments["headers"] = headers
        if session.params and (removed_params := self._find_removed_params(request)):
            self.arguments["params"] = removed_params
        if request.body is not None:
            self.arguments |= self._record_body(request.body)
        if not request.allow_redirects:
            self.arguments["allow_redirects"] = False
        if (timeout := request.timeout) and isinstance(timeout, int | float | tuple):
            self.arguments["timeout"] = list(timeout) if isinstance(timeout, tuple) else timeout
        if self._omitted_names:
            self.arguments["needs"] = self._omitted_names
        self.secrets += find_path_secrets(origin, path, has_credentials=self._has_credentials)

    def _record_query(self, query: str) -> str:
        session_pairs = {*self._session.params, *self._auth_changes.query}
        if not (session_pairs or self._masker.may_contain_secret(f"?{query}")):
            return f"?{query}"
        fields = []
        for field in query.split("&"):
            raw_name, _, raw_value = field.partition("=")
            pair = (unquote_plus(raw_name), unquote_plus(raw_value)) if raw_value else (field, "")
            name, value = pair
            if pair in session_pairs:
                self.secrets += credentials.find_query_secrets([pair], self._masker)
                if credentials.is_credential(name, value, self._masker):
                    self._omit_credential(name, [])
                elif credentials.is_setting(name) and pair not in self._auth_changes.query:
                    fields.append(field)
                elif self._session.may_be_absent:
                    self._omitted_names.append(name)
            elif self._masker.mask_text(f"?{field}") == f"?{field}":
                fields.append(field)
            elif name in dict(session_pairs):
                # This secret overrides the session's. It is recorded masked, which prevents replay.
                self.secrets.append(value)
                fields.append(field)
            else:
                self._omit_credential(name, [value])
        return f"?{'&'.join(fields)}" if fields else ""

    def _find_removed_params(self, request: RequestParts) -> dict[str, _OverriddenCredential]:
        sent_params = dict(parse_query(request.url))
        return {
            name: _OverriddenCredential()
            for name, value in self._session.params
            if name not in sent_params
            and any(credentials.find_query_secrets([(name, value)], self._masker))
        }

    def _record_headers(self, request: RequestParts) -> dict[str, Any]:
        headers: dict[str, Any] = {}
        pairs = list(request.headers.items())
        for name, value in pairs:
            if (name, value) in _DEFAULT_HEADERS or name.lower() in _FRAMING_HEADERS:
                continue
            if name.lower() == _IDEMPOTENCY_HEADER.lower():
                headers[_IDEMPOTENCY_HEADER] = to_text(value)
            elif (recorded_value := self._record_header(name, value)) is not None:
                headers[name] = recorded_value
        sent_names = {name.lower() for name, _ in pairs}
        for name, value in self._session.headers.items():
            if value and name.lower() not in sent_names and self._find_secrets(name, value):
                headers[name] = _OverriddenCredential()
        if self._session.has_auth and self._auth_changes.has_own_auth:
            headers["Authorization"] = _OverriddenCredential()
        return headers

    def _record_header(self, name: str, value: str | bytes) -> str | _OverriddenCredential | None:
        """Return the value to record, or None if the session supplies the header on replay."""
        session_value = self._session.headers.get(name)
        if name.lower() == "cookie":
            self.secrets += self._find_secrets(name, value)
            return _OverriddenCredential() if self._auth_changes.has_own_cookies else None
        is_auth_header = name.lower() in ("authorization", *self._auth_changes.header_names)
        if is_auth_header or credentials.is_credential(name, to_text(value), self._masker):
            self._has_credentials = True
            self.secrets += self._find_secrets(name, value)
            # Digest auth adds its header only after a challenge, so a replay starts without it.
            if not (self._session.has_auth and to_text(value).startswith("Digest ")):
                self._omitted_names.append(name)
            is_from_session = value == session_value or (is_auth_header and self._session.has_auth)
            return _OverriddenCredential() if session_value and not is_from_session else None
        if value == session_value and not credentials.is_setting(name):
            self.secrets += self._find_secrets(name, value)
            if self._session.may_be_absent:
                self._omitted_names.append(name)
            return None
        return to_text(value)

    def _find_secrets(self, name: str, value: str | bytes) -> tuple[str, ...]:
        return _find_header_secrets(name, to_text(value), self._masker)

    def _record_body(self, body: Any) -> dict[str, Any]:
        if isinstance(body, Upload | Stream):
            return {"body": body}
        if len(body) > _MAX_RECORDED_BODY_BYTES:
            return {"body": Upload()}
        body = body.encode(errors="replace") if isinstance(body, str) else bytes(body)
        try:
            arguments = {"body": body.decode()}
        except UnicodeDecodeError:
            arguments = {"body": body.decode("latin-1"), "encoding": "latin-1"}
        text = arguments["body"]
        if self._masker.may_contain_secret(text):
            fields = (field for pattern in _FIELD_PATTERNS for field in pattern.findall(text))
            if secrets := [value for name, value in fields if self._masker.is_secret_name(name)]:
                self.secrets += secrets
                return {"body": Upload()}
            self.secrets += take_snapshot(_parse_body(text), self._masker).secrets
        return arguments

    def _omit_credential(self, name: str, secrets: list[str]) -> None:
        self._has_credentials = True
        self._omitted_names.append(name)
        self.secrets += secrets


def restore_body(arguments: dict[str, Any]) -> bytes | None:
    body: str | None = arguments.get("body")
    return body.encode(arguments.get("encoding", "utf-8")) if body else None


def require_credentials(
    arguments: dict[str, Any], header_names: Iterable[str], url: str, hint: str = ""
) -> None:
    """Raise ToolError if a restored request lacks a credential that the recorded one had."""
    present_names = {name.lower() for name in [*header_names, *dict(parse_query(url))]}
    for name in arguments.get("needs", ()):
        if name.lower() not in present_names:
            message = f"the request had {name}, which this session does not supply{hint}"
            raise create_rejection_error("missing_credentials", message)


def find_credential_headers(
    headers: Mapping[str, Any],
    session_headers: Mapping[str, Any],
    auth_changes: AuthChanges,
    masker: Masker,
) -> list[str]:
    """Return the names in `headers` that a redirect must not forward to another origin."""
    return [
        name
        for name, value in headers.items()
        # The client has already rebuilt these two headers for the new origin.
        if name.lower() not in ("cookie", "proxy-authorization")
        and (
            name.lower() in auth_changes.header_names
            or credentials.is_credential(name, to_text(value), masker)
            or (
                name in session_headers
                and any(credentials.find_header_secrets([(name, value)], masker))
            )
        )
    ]


@lru_cache(maxsize=256)
def _find_header_secrets(name: str, value: str, masker: Masker) -> tuple[str, ...]:
    return tuple(credentials.find_header_secrets([(name, value)], masker))


def _parse_body(body: str) -> Any:
    try:
        return json.loads(body)
    except ValueError, RecursionError:
        return dict(parse_qsl(body))
