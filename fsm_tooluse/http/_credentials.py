"""Detects the credentials in a request, and masks them in urllib3's log records."""

import base64
import logging
import re
from collections.abc import Iterable, Iterator, Mapping
from contextlib import suppress
from functools import lru_cache
from typing import Any
from urllib.parse import parse_qsl, urlsplit

from requests import PreparedRequest, Session
from requests.auth import AuthBase
from requests.utils import to_key_val_list
from urllib3.util import make_headers

from fsm_tooluse._core.current_call import running_call
from fsm_tooluse._redaction import Masker
from fsm_tooluse._redaction.secret_names import is_secret_query_name
from fsm_tooluse._redaction.secret_shapes import find_webhook_keys
from fsm_tooluse._redaction.secret_types import unwrap_secret
from fsm_tooluse.http._origins import parse_query

_SECRET_NAME_SUFFIX = re.compile(r"[_-](key|sig|signature|auth)$", re.I)
_LOOKUP_NAME = re.compile(r"idempoten|(?:partition|shard|routing|ordering|sort|cache)[_-]key", re.I)
# Unlike an id such as 1042 or SHOP1, it has a letter directly after a digit.
_SHORT_KEY = re.compile(r"(?=.*\d[A-Za-z])[A-Za-z\d]{4,}")
_SETTING_NAME = re.compile(
    r"^(accept|content-|if-|user-agent|host|origin|referer|cache-control|connection|prefer|range"
    r"|transfer-encoding|trace|baggage|x-forwarded|x-requested)|idempoten"
    r"|(\b|_)(cursor|page|version|tenant|account|org|organization|date|id|beta)$",
    re.I,
)
# At least 16 characters, in which a letter follows a digit at least twice.
_TOKEN = re.compile(r"(?=(?:\D*\d+[A-Za-z]){2})[\w.~+/=:-]{16,}")
_MIN_SECRET_LENGTH = 8
# A value that is configured for all requests may be a key under any name, so these match more.
_SUSPECT_HEADER_VALUE = re.compile(
    r".{8,}|(?=.*\d)(?=.*[A-Za-z]{2})\S{6,}|(?=.*[A-Za-z]\d+[A-Za-z])[A-Za-z\d]{4,}"
)
_SUSPECT_QUERY_VALUE = re.compile(
    r"(?!(?:\d*[a-z]+_)+\d*[a-z]+$)(?=.*[A-Z\d])(?=.*[A-Za-z]{2})[\w.~+=-]{16,}"
)

type NameValuePairs = Iterable[tuple[str, Any]]


@lru_cache(maxsize=512)
def is_credential(name: str, value: str, masker: Masker) -> bool:
    """Return whether a header or query parameter is a credential, judged by name and format."""
    if masker.is_secret_name(name) or is_secret_query_name(name):
        return value.lower() not in ("true", "false")
    if _SECRET_NAME_SUFFIX.search(name) and not _LOOKUP_NAME.search(name):
        return len(value) >= _MIN_SECRET_LENGTH or bool(_SHORT_KEY.fullmatch(value))
    return not is_setting(name) and bool(_TOKEN.fullmatch(value[:200]))


@lru_cache(maxsize=512)
def is_setting(name: str) -> bool:
    """Return whether `name` is a non-secret header or parameter, such as a version or a tenant."""
    return bool(_SETTING_NAME.search(name))


def _may_be_secret(name: str, value: str, pattern: re.Pattern[str], masker: Masker) -> bool:
    if is_credential(name, value, masker):
        return True
    return not is_setting(name) and bool(pattern.fullmatch(value))


def find_header_secrets(headers: NameValuePairs, masker: Masker) -> Iterator[str]:
    """Yield the values to mask in `headers`, which are configured for all requests."""
    for name, raw_value in headers:
        value = to_text(raw_value)
        if name.lower() == "cookie":
            cookies = (cookie.partition("=")[2] for cookie in value.split(";"))
            yield from (cookie for cookie in cookies if len(cookie) >= _MIN_SECRET_LENGTH)
        elif _may_be_secret(name, value, _SUSPECT_HEADER_VALUE, masker):
            # Mask both "Bearer abc" and "abc".
            yield from (value, value.rpartition(" ")[2])


def find_query_secrets(query: NameValuePairs, masker: Masker) -> Iterator[str]:
    for name, raw_value in query:
        value = to_text(raw_value)
        if _may_be_secret(name, value, _SUSPECT_QUERY_VALUE, masker):
            yield value


def find_url_secrets(url: str, masker: Masker) -> Iterator[str]:
    """Yield the secrets in the query and path of `url`, which is configured for all requests."""
    parts = urlsplit(url)
    yield from find_query_secrets(parse_qsl(parts.query), masker)
    yield from filter(_TOKEN.fullmatch, parts.path.split("/"))
    yield from find_webhook_keys(parts.path)


def find_auth_secrets(auth: Any, masker: Masker) -> Iterator[str]:
    """Yield the secrets in `auth`: a `(user, password)` tuple, a header mapping or an AuthBase."""
    if isinstance(auth, tuple) and len(auth) == 2:
        user, password = map(to_text, auth)
        # Some APIs take the key as the user name, with an empty or one-character password.
        yield password if len(password) > 1 else user
        yield from filter(_TOKEN.fullmatch, [user])
    elif isinstance(auth, Mapping):
        yield from (to_text(auth[name]) for name in auth if auth[name] and not is_setting(name))
    elif isinstance(auth, AuthBase):
        attributes = ((name, value) for name, value in vars(auth).items() if isinstance(value, str))
        yield from find_query_secrets(attributes, masker)


def find_session_secrets(session: Session | None, masker: Masker) -> Iterator[str]:
    if session:
        headers = ((name, value) for name, value in session.headers.items() if value)
        yield from find_header_secrets(headers, masker)
        yield from find_query_secrets(to_key_val_list(session.params or {}), masker)
        yield from find_auth_secrets(session.auth, masker)


def find_added_secrets(
    request: PreparedRequest, url: str, headers: Mapping[str, str], masker: Masker
) -> Iterator[str]:
    """Yield the secrets that auth or a session added to the original `url` and `headers`."""
    added = ((name, value) for name, value in request.headers.items() if headers.get(name) != value)
    yield from find_header_secrets(added, masker)
    if request.url != url:
        yield from find_query_secrets(set(parse_query(request.url)) - set(parse_query(url)), masker)


def build_basic_auth_header(user: Any, password: Any) -> dict[str, str]:
    login = f"{to_text(user)}:{to_text(password)}"
    return {"Authorization": make_headers(basic_auth=login)["authorization"]}


def parse_basic_login(authorization: str) -> tuple[str, str] | None:
    if authorization.startswith("Basic "):
        with suppress(ValueError):
            user, _, password = base64.b64decode(authorization[6:]).decode().partition(":")
            return user, password
    return None


def to_text(value: Any) -> str:
    """Convert a credential to `str`. Bytes are decoded as Latin-1; a `SecretStr` is unwrapped."""
    value = unwrap_secret(value)
    return value.decode("latin-1") if isinstance(value, bytes) else str(value)


def _mask_log_record(record: logging.LogRecord) -> bool:
    if call := running_call.get():
        record.msg = call.masker.mask_text(record.getMessage())
        record.args = None
    return True


# urllib3 logs each URL. The filter changes only records that are logged during an attempt.
for _logger_name in "urllib3.connectionpool", "urllib3.connection":
    logging.getLogger(_logger_name).addFilter(_mask_log_record)
