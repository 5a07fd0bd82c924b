"""Keeps the cookies that a user's session receives for one scope out of every other scope."""

from collections import OrderedDict
from collections.abc import Iterator
from contextlib import contextmanager, suppress
from http.cookiejar import Cookie, CookieJar
from weakref import WeakKeyDictionary, WeakSet

from requests import Session
from requests.cookies import RequestsCookieJar

from fsm_tooluse._core.context import ToolContext
from fsm_tooluse._forks import ProcessLock
from fsm_tooluse.http._pages import compute_scope_key

_MAX_SCOPE_COUNT = 10_000

type _CookieKey = tuple[str, str, str]


class _ScopedCookies:
    """The cookies of one session, by scope.

    Every scope inherits the cookies that the application put in the session's own jar. A call with
    no scope stores its cookies there too, but no scope inherits those.
    """

    def __init__(self) -> None:
        self.unscoped_cookies: WeakSet[Cookie] = WeakSet()
        # What the responses of each scope changed. None stands for a deleted cookie.
        self.changes_by_scope: OrderedDict[str, dict[_CookieKey, Cookie | None]] = OrderedDict()


_COOKIES_BY_SESSION: WeakKeyDictionary[Session, _ScopedCookies] = WeakKeyDictionary()
_COOKIE_UPDATE = ProcessLock()


@contextmanager
def open_cookie_jar(session: Session, call: ToolContext) -> Iterator[CookieJar]:
    """Yield a jar for one request of `call`, and then keep its changes for the call's scope."""
    scope_key = compute_scope_key(call)
    with _COOKIE_UPDATE.lock:
        state = _COOKIES_BY_SESSION.setdefault(session, _ScopedCookies())
        before = _index_cookies(session.cookies)
        if scope_key:
            inherited = {k: v for k, v in before.items() if v not in state.unscoped_cookies}
            merged = inherited | state.changes_by_scope.get(scope_key, {})
            before = {key: cookie for key, cookie in merged.items() if cookie}
    jar = RequestsCookieJar(session.cookies._policy)
    for cookie in before.values():
        jar.set_cookie(cookie)
    try:
        yield jar
    finally:
        after = _index_cookies(jar)
        changes = {k: after.get(k) for k in before | after if after.get(k) is not before.get(k)}
        with _COOKIE_UPDATE.lock:
            if not scope_key:
                _update_session(session, state, before, changes)
            elif changes or scope_key in state.changes_by_scope:
                state.changes_by_scope.setdefault(scope_key, {}).update(changes)
                state.changes_by_scope.move_to_end(scope_key)
                if len(state.changes_by_scope) > _MAX_SCOPE_COUNT:
                    state.changes_by_scope.popitem(last=False)


def _update_session(
    session: Session,
    state: _ScopedCookies,
    before: dict[_CookieKey, Cookie],
    changes: dict[_CookieKey, Cookie | None],
) -> None:
    for key, cookie in changes.items():
        if cookie is None:
            with suppress(KeyError):
                session.cookies.clear(*key)
            continue
        # If the server renews one of the application's cookies, every scope needs the new value.
        if key not in before or before[key] in state.unscoped_cookies:
            state.unscoped_cookies.add(cookie)
        session.cookies.set_cookie(cookie)


def _index_cookies(jar: CookieJar) -> dict[_CookieKey, Cookie]:
    return {(cookie.domain, cookie.path, cookie.name): cookie for cookie in jar}
