"""Selects the session or transport that replays a request, when several share a name.

A call's `instance_digest` is `SESSION_ID:CREDENTIALS_DIGEST:IS_SHARED`. The id finds the session in
its own process, even after its key was rotated. The digest finds an equivalent one elsewhere.
"""

import inspect
import os
import re
from collections.abc import Callable, Iterator
from functools import partial
from http.cookiejar import CookieJar
from typing import Any
from weakref import WeakValueDictionary

import msgspec

from fsm_tooluse._core.context import ToolContext
from fsm_tooluse._core.errors import create_rejection_error
from fsm_tooluse._redaction import DEFAULT_MASKER
from fsm_tooluse._serialization.snapshot import compute_fingerprint
from fsm_tooluse.http import _credentials as credentials
lazy from fsm_tooluse._tools.instance_digest import get_instance_digest

# The digest is logged, so it must not help to guess a password. A longer one is an API key.
_MAX_PASSWORD_LENGTH = 19
_PASSWORD_NAME = re.compile(r"pass|pwd|(?<![a-z])pin(?![a-z])", re.IGNORECASE)
_DIGEST_LENGTH = 12
_MAX_COMPARED_MEMBERS = 4


class SessionCredentials(msgspec.Struct):
    """The settings of a session or an httpx client that may identify an account."""

    headers: credentials.NameValuePairs = ()
    params: credentials.NameValuePairs = ()
    auth: Any = None
    cookies: CookieJar | tuple[()] = ()
    cert: Any = None


class SessionIdentity:
    """One session or transport.

    Args:
        owner: The object that replays with these credentials.
        kind: An owner can replay only through the tool of another owner of the same kind.
    """

    def __init__(
        self, owner: object, kind: str, read_credentials: Callable[[], SessionCredentials]
    ) -> None:
        self.id = os.urandom(6).hex()
        self.owner = owner
        self.kind = kind
        self.cached_digest: tuple[list[str] | None, str] = None, ""
        self._read_credentials = read_credentials

    def compute_digest(self) -> str:
        """Return a digest of the current credentials, or "" if there are none."""
        settings = self._read_credentials()
        values = {*self._iter_secrets(settings), *self._iter_auth_values(settings.auth)}
        if settings.cert:
            values.add(str(settings.cert))
        # Cookies change often, so they count only if nothing else identifies the account.
        values = values or {cookie.value or "" for cookie in settings.cookies}
        return compute_fingerprint(sorted(values))[:_DIGEST_LENGTH] if values else ""

    def _iter_secrets(self, settings: SessionCredentials) -> Iterator[str]:
        for pairs, find_secrets in (
            (settings.headers, credentials.find_header_secrets),
            (settings.params, credentials.find_query_secrets),
        ):
            for name, value in pairs:
                if login := credentials.parse_basic_login(credentials.to_text(value)):
                    yield from self._iter_auth_values(login)
                elif value and not _PASSWORD_NAME.search(name):
                    yield from find_secrets([(name, value)], DEFAULT_MASKER)

    def _iter_auth_values(self, auth: Any) -> Iterator[str]:
        # httpx keeps a login as its header, and wraps a function.
        login = credentials.parse_basic_login(str(getattr(auth, "_auth_header", "")))
        auth = login or getattr(auth, "_func", auth)
        if hasattr(auth, "username") and hasattr(auth, "password"):
            auth = auth.username, auth.password
        if isinstance(auth, tuple) and len(auth) == 2:
            user, password = map(credentials.to_text, auth)
            yield f"{user}:{password if len(password) > _MAX_PASSWORD_LENGTH else ''}"
        elif inspect.isfunction(auth) and not (auth.__closure__ or auth.__defaults__):
            yield f"{auth.__qualname__}:{auth.__code__.co_firstlineno}"
        elif inspect.isroutine(auth) or isinstance(auth, partial):
            yield self.id  # Nothing shows whether two closures use the same account.
        elif auth:
            yield get_instance_digest(auth)


class SessionGroup:
    """The sessions and transports that share a name. It is the `instances` of their tools."""

    instance_digest: str | None = None
    _newest: SessionIdentity

    def __init__(self) -> None:
        self._members: WeakValueDictionary[str, SessionIdentity] = WeakValueDictionary()
        # The id and the latest digest of the first member that sent credentials.
        self._first_sender = "", ""
        self._is_shared = False

    def add_member(self, member: SessionIdentity) -> None:
        self._members[member.id] = member
        # Its tool replaces the previous one, and runs every replay.
        self._newest = member

    def identify_sender(self, sender: SessionIdentity, request_secrets: list[str]) -> str:
        """Return the `instance_digest` of a request that `sender` is about to send."""
        previous_secrets, digest = sender.cached_digest
        if request_secrets != previous_secrets:
            digest = sender.compute_digest()
            sender.cached_digest = request_secrets, digest
            if digest and not self._is_shared:
                self._is_shared = self._has_other_credentials(sender, digest)
        return f"{sender.id}:{digest}:{self._is_shared:d}"

    def _has_other_credentials(self, sender: SessionIdentity, digest: str) -> bool:
        if self._first_sender[0] in ("", sender.id):
            self._first_sender = sender.id, digest
        # These may not have sent anything yet.
        members = list(self._members.values())[-_MAX_COMPARED_MEMBERS:]
        digests = {member.compute_digest() for member in members if member is not sender}
        return bool({self._first_sender[1], *digests} - {"", digest})

    def require_instance(self, call: ToolContext) -> object:
        """Return the owner that replays `call`, or raise ToolError if its account is uncertain."""
        if not call.instance_digest:  # The replay is forced, or the log is from version 0.1.0.
            return self._newest.owner
        sender_id, _, remainder = call.instance_digest.partition(":")
        digest, _, was_shared = remainder.partition(":")
        digests = {member: member.compute_digest() for member in list(self._members.values())}
        candidates = [member for member in reversed(digests) if member.kind == self._newest.kind]
        if sender := self._members.get(sender_id):
            if sender in candidates:
                return sender.owner
            digest = digests.get(sender, digest)
        if match := next((member for member in candidates if digests[member] == digest), None):
            return match.owner
        # If the name has only one set of credentials, another key is a rotation of the same one.
        known_digests = {self._first_sender[1], *digests.values()} - {""}
        if len(known_digests) <= 1 and not self._is_shared and was_shared != "1":
            return candidates[0].owner
        raise create_rejection_error(
            "unknown_instance",
            f"sessions named {call.tool_name!r} have different credentials, and none has those of "
            "this request; create one that has them, and give each account its own name",
        )

    def assign_instance(self, call: ToolContext, instance: object) -> None:
        """Do nothing: a session's tool cannot be called by name."""

    def inherit_instance(self, fallback: ToolContext) -> None:
        """Do nothing: a session's tool cannot be a fallback."""
