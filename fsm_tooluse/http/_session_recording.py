"""Records a request of the requests library, and restores it for replay."""

from contextlib import suppress
from typing import Any

from requests import PreparedRequest, Request, Session

from fsm_tooluse._redaction import Masker
from fsm_tooluse.http import _credentials as credentials
from fsm_tooluse.http import _recorded_request as recording
from fsm_tooluse.http._origins import parse_query
from fsm_tooluse.http._recorded_request import AuthChanges, RecordedRequest
from fsm_tooluse.http._session_identity import SessionCredentials


def record_request(
    request: PreparedRequest,
    options: dict[str, Any],
    session: Session,
    auth_changes: AuthChanges,
    masker: Masker,
) -> RecordedRequest:
    body: Any = request.body
    if body is not None and not isinstance(body, str | bytes | bytearray | memoryview):
        body = recording.Stream() if get_body_position(body) is None else recording.Upload()
    parts = recording.RequestParts(
        request.method or "",
        request.url or "",
        request.headers,
        body,
        options.get("timeout"),
        options.get("allow_redirects") is not False,
    )
    defaults = recording.SessionDefaults(session.headers, _list_params(session), bool(session.auth))
    return RecordedRequest(parts, defaults, auth_changes, masker)


def read_credentials(session: Session) -> SessionCredentials:
    return SessionCredentials(
        session.headers.items(), _list_params(session), session.auth, session.cookies, session.cert
    )


def detect_auth_changes(
    request: Request, prepared: PreparedRequest, session: Session, masker: Masker
) -> AuthChanges:
    header_names = {name.lower() for name in request.headers}
    auth = session.auth if request.auth is None else request.auth
    changes = AuthChanges(
        has_own_auth=request.auth is not None,
        has_own_cookies=bool(request.cookies) or "cookie" in header_names,
        secrets=list(credentials.find_auth_secrets(auth, masker)),
    )
    if callable(auth):
        header_names.update(map(str.lower, session.headers), ["content-type", "cookie"])
        changes.header_names = set(map(str.lower, prepared.headers)) - header_names
        unsigned_query = _prepare_query(request.url, request.params)
        changes.query = set(parse_query(prepared.url)) - set(unsigned_query)
    return changes


def get_body_position(body: Any) -> int | None:
    """Return the offset to which a retry must rewind `body`, or None if it is not seekable."""
    with suppress(AttributeError, OSError, ValueError):
        if hasattr(body, "seek") and (not hasattr(body, "seekable") or body.seekable()):
            return int(body.tell())
    return None


def restore_request(
    arguments: dict[str, Any], session: Session
) -> tuple[PreparedRequest, dict[str, Any]]:
    """Return the recorded request, with the credentials of `session`, and its `send` options."""
    timeout = arguments.get("timeout")
    request = session.prepare_request(
        Request(
            arguments["method"],
            arguments["url"],
            arguments.get("headers"),
            data=recording.restore_body(arguments),
            # None removes each session parameter that the recorded URL already has.
            params=dict.fromkeys(dict(parse_query(arguments["url"]))) | arguments.get("params", {}),
        )
    )
    recording.require_credentials(arguments, request.headers, request.url or "")
    return request, {
        **session.merge_environment_settings(request.url or "", {}, False, None, None),
        "timeout": tuple(timeout) if isinstance(timeout, list) else timeout,
        "allow_redirects": arguments.get("allow_redirects", True),
    }


def _list_params(session: Session) -> list[tuple[str, str]]:
    return _prepare_query("http://localhost/", session.params) if session.params else []


def _prepare_query(url: Any, params: Any) -> list[tuple[str, str]]:
    """Return the query parameters that requests would send for `url` and `params`."""
    request = PreparedRequest()
    request.prepare_url(url, params)
    return parse_query(request.url)
