"""Pagination by `Link: rel="next"`, by cursor or by offset, with one call per page.

A page's URL is stored in the call's scope, which a model cannot set and a replay restores. A cursor
or an offset is an ordinary argument.
"""

import copy
from collections.abc import AsyncIterator, Iterator, Mapping
from dataclasses import dataclass
from typing import Any

from fsm_tooluse._core.context import ToolContext
from fsm_tooluse._core.errors import create_rejection_error
from fsm_tooluse._core.states import ToolState
from fsm_tooluse._redaction import MASK
from fsm_tooluse._runtime.lifecycle import Lifecycle
from fsm_tooluse._runtime.runtime import Arguments, Runtime, Scope, get_engine
from fsm_tooluse._serialization.snapshot import compute_fingerprint
from fsm_tooluse._tools.result_paths import MISSING, get_path_value
from fsm_tooluse._tools.tool import Tool
from fsm_tooluse.http._encoding import decode_json_body

# Journals store this scope key and its value, {"tool": ..., "url": ...}.
_SCOPE_KEY = "next_page"


@dataclass(frozen=True)
class Cursor:
    """Pagination by a value that each response body supplies for the next request.

    Attributes:
        argument: The tool's parameter that takes the cursor.
        path: The next cursor's path in the body. A missing, null or empty value ends the pages.
        has_more: The path of a boolean that says whether another page exists, if the API has one.
    """

    argument: str
    path: str
    has_more: str | None = None

    def compute_next_value(self, body: Any, current_value: Any) -> Any:
        """Return None after the last page. Raise ValueError if `body` does not match the paths."""
        if self.has_more and not _get_typed_value(body, self.has_more, bool):
            return None
        cursor = get_path_value(body, self.path)
        if cursor is not MISSING and cursor is not None and cursor != "":
            return cursor
        if self.has_more:
            raise ValueError(f"{self.has_more!r} is true, but there is no cursor at {self.path!r}")
        return None


@dataclass(frozen=True)
class Offset:
    """Pagination by the number of items received so far. An empty page ends the pages.

    Attributes:
        argument: The tool's parameter that takes the offset.
        items: The path of the list in the body. By default, the body is the list.
        total: The path of the total item count, which saves the request for the empty page.
    """

    argument: str
    items: str = ""
    total: str | None = None

    def compute_next_value(self, body: Any, current_value: Any) -> int | None:
        """Return None after the last page. Raise ValueError if `body` does not match the paths."""
        # A short page is not proof of the end, because a server may limit the page size.
        item_count = len(_get_typed_value(body, self.items, list))
        offset = int(current_value or 0) + item_count
        if not item_count or (self.total and offset >= _get_typed_value(body, self.total, int)):
            return None
        return offset


def pages(
    runtime: Runtime,
    name: str,
    arguments: Arguments = None,
    *,
    scope: Scope = None,
    by: Cursor | Offset | None = None,
) -> Iterator[ToolContext]:
    """Lazily call the tool `name` once per page, and yield each call.

    Iteration stops after the first call that does not succeed. Fallbacks are not used.

    Args:
        by: How to request the next page. By default, the `Link` header is followed.
    """
    for lifecycle in _create_page_calls(runtime, name, arguments, scope, by):
        yield get_engine(runtime).run(lifecycle)


async def apages(
    runtime: Runtime,
    name: str,
    arguments: Arguments = None,
    *,
    scope: Scope = None,
    by: Cursor | Offset | None = None,
) -> AsyncIterator[ToolContext]:
    """The async version of `pages`."""
    for lifecycle in _create_page_calls(runtime, name, arguments, scope, by):
        yield await get_engine(runtime).arun(lifecycle)


def get_page_url(call: ToolContext) -> str | None:
    """Return the page URL of `call`. A nested call to another tool inherits the scope only."""
    page = call.scope.get(_SCOPE_KEY)
    return page["url"] if isinstance(page, Mapping) and page.get("tool") == call.tool_name else None


def compute_scope_key(call: ToolContext) -> str:
    """Return a digest of the scope that the caller passed, or "" if it passed none."""
    scope = {name: value for name, value in call.scope.items() if name != _SCOPE_KEY}
    return compute_fingerprint(scope) if scope else ""


def _create_page_calls(
    runtime: Runtime, name: str, arguments: Arguments, scope: Scope, by: Cursor | Offset | None
) -> Iterator[Lifecycle]:
    """Yield an unstarted call per page. The consumer must run each before it requests the next."""
    engine = get_engine(runtime)
    tool: str | Tool = name
    if name in engine.tools:
        tool = copy.copy(engine.tools[name])
        if tool.effect != "read":
            raise ValueError(f"{name} is not a read, so it must not be repeated for each page")
        tool.fallback = ()  # A fallback tool would return its own first page.
    visited_pages: set[str] = set()
    next_page: Any
    previous_items = None
    problem = None
    while True:
        lifecycle = engine.create_call(tool, arguments, scope=scope)
        call = lifecycle.call
        if problem:
            call.error = create_rejection_error("bad_link", problem)
        yield lifecycle
        if call.state is not ToolState.SUCCESS:
            return
        if by is None:
            if not call.response or not (next_page := call.response.links.get("next")):
                return
            url = _strip_credentials(next_page, call)
            scope = {**call.scope, _SCOPE_KEY: {"tool": name, "url": url}}
        else:
            try:
                # `call.result` may have lost the cursor to the tool's `fields` or `returns`.
                body = decode_json_body(call.response) if call.response else call.result
                # A default is only in `arguments`, and an aliased field only in `raw_arguments`.
                current_value = (call.raw_arguments | call.arguments).get(by.argument)
                next_page = by.compute_next_value(body, current_value)
            except (ValueError, LookupError) as error:
                problem = f"cannot find the next page: {error}"
                continue
            if next_page is None:
                return
            arguments = {**call.raw_arguments, by.argument: next_page}
            if isinstance(by, Offset):
                items = get_path_value(body, by.items)
                if items == previous_items:
                    problem = f"two pages are identical, so the API ignores {by.argument!r}"
                previous_items = items
        if repr(next_page) in visited_pages:
            problem = "the next page was already fetched"
        visited_pages.add(repr(next_page))


def _get_typed_value[Value](body: Any, path: str, expected_type: type[Value]) -> Value:
    value = get_path_value(body, path)
    if not isinstance(value, expected_type):
        location = f"the value at {path!r}" if path else "the body"
        found = "missing" if value is MISSING else type(value).__name__
        raise ValueError(f"{location} is {found}, expected {expected_type.__name__}")
    return value


def _strip_credentials(url: str, call: ToolContext) -> str:
    """Remove credentials that the server echoed in the query of `url`. The tool adds them again."""
    base_url, _, query = url.partition("?")
    fields = [field for field in query.split("&") if MASK not in call.masker.mask_values(field)]
    return f"{base_url}?{'&'.join(fields)}".removesuffix("?")
