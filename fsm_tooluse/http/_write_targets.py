"""Names what a request overwrites, so that its replay cannot undo or repeat a newer request."""

import hashlib
import re
from collections.abc import Mapping
from contextlib import suppress
from typing import Any

import msgspec

from fsm_tooluse._core.context import ToolContext
from fsm_tooluse._tools.tool import WriteTarget
from fsm_tooluse.http._pages import compute_scope_key

RESOURCE_METHODS = ("PUT", "PATCH", "DELETE")
# The SDKs that Stainless generates, such as OpenAI's and Anthropic's, number their attempts.
RETRY_COUNT_HEADER = "x-stainless-retry-count"

# With a different value of one of these, the same URL is another resource, or another part of it.
_SELECTING_HEADER = re.compile(
    r"^content-range$|(?:\b|_)(?:tenant|account|org|organization|project|workspace|user)(?:.?id)?$"
)
_URL_SEPARATOR = re.compile("[/?&=]")
_PER_REQUEST_HEADER = re.compile(r"trace|^baggage$|request.?id$|date$|timestamp$|attempt|retry")


class _IdentifiedBody(msgspec.Struct):
    id: Any = None


def create_resource_target(
    call: ToolContext, method: str, url: str, headers: Mapping[str, Any], body: object
) -> WriteTarget:
    """Return the target of one of `RESOURCE_METHODS`. It omits credentials, which rotate."""
    selectors = sorted(
        (name.lower(), str(value))
        for name, value in headers.items()
        if _SELECTING_HEADER.search(name.lower())
    )
    # Some APIs take `PUT /pets` with the id in the body, or a list of ids in a DELETE's body.
    member: object = None
    if method == "DELETE":
        member = _compute_key(repr(body)) if body else None
    elif isinstance(body, str | bytes):
        with suppress(ValueError, RecursionError):
            member = msgspec.json.decode(body, type=_IdentifiedBody).id
    if member is not None and str(member) in _URL_SEPARATOR.split(url):
        member = None
    key = _compute_key([url, compute_scope_key(call), selectors, member])
    # A PATCH supersedes no other PATCH, which may have changed other fields.
    return WriteTarget(None, modified_key=key) if method == "PATCH" else WriteTarget(key, True)


def create_client_target(call: ToolContext) -> WriteTarget | None:
    """Return the target of a session's request."""
    arguments = call.arguments
    method = arguments["method"]
    headers = arguments.get("headers", {})
    target = None
    if method in RESOURCE_METHODS:
        target = create_resource_target(
            call, method, arguments["url"], headers, arguments.get("body")
        )
        if target.key:
            return target
    return WriteTarget(
        _compute_resend_key(call, headers), False, target.modified_key if target else None
    )


def _compute_resend_key(call: ToolContext, headers: dict[str, Any]) -> str | None:
    """Return what a POST or a PATCH shares with its resends, each of which is a call of its own."""
    if RETRY_COUNT_HEADER in headers:
        return call.replay_of or call.id  # A marked resend is linked to its first call.
    snapshot = call.get_redacted_arguments()
    # The upstream deduplicates a keyed request. Masked requests that look identical may differ.
    if call.effect != "write" or snapshot.masked or snapshot.lost:
        return None
    stable_headers = {k: v for k, v in headers.items() if not _PER_REQUEST_HEADER.search(k.lower())}
    request = [*map(call.arguments.get, ("method", "url", "body")), stable_headers]
    return _compute_key([call.tool_name, compute_scope_key(call), request])


def _compute_key(value: object) -> str:
    return hashlib.sha256(msgspec.json.encode(value, order="deterministic")).hexdigest()[:32]
