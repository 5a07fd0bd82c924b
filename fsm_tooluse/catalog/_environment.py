"""Expand `${NAME}` in a catalog entry at call time, so that listing tools needs no credentials.

A value is trimmed, and inside a URL it is percent-encoded unless it starts the URL. Values of four
or more characters are masked in logs, except a URL's host and a path such as `/api/v1`. A call's
arguments are never expanded.
"""

import os
import re
from collections.abc import Callable, Iterator
from typing import Any
from urllib.parse import quote

from fsm_tooluse._core.context import ToolContext
from fsm_tooluse._core.errors import create_rejection_error
from fsm_tooluse._serialization.snapshot import ValuePath
from fsm_tooluse._tools.tool import Tool, WriteTarget
from fsm_tooluse.catalog._options import CatalogEntry

_URL_KEYS = ("url", "base_url")
_EXPANDED_KEYS = (*_URL_KEYS, "headers", "query", "auth", "credentials", "server_variables")
_VARIABLE = re.compile(r"\$\$\{|\$\{(?P<name>[A-Za-z_]\w*)(?::-(?P<default>[^{}]*))?\}", re.ASCII)
_MALFORMED_VARIABLE = re.compile(r"\$\{|(?<!\S)\$[A-Z][A-Z0-9_]{2,}(?!\S)")
_HTTP_URL = re.compile(r"https?://[^/@?]+(?P<target>[/?].*)?")


def find_malformed_variables(entry: CatalogEntry) -> Iterator[ValuePath]:
    """Yield the path of each string that resembles a variable but would be sent literally."""
    for path, text in _find_templates(entry):
        if _MALFORMED_VARIABLE.search(_VARIABLE.sub("", text)):
            yield path


def create_expanding_tool(entry: CatalogEntry, factory: Callable[[CatalogEntry], Tool]) -> Tool:
    """Create the tool for `entry`. Its variables are expanded again for each attempt."""
    # Placeholder values give the same schema and policy, and expose option errors at load time.
    tool = factory(_expand_entry(entry, None))
    invoker = _ExpandingInvoker(entry, factory)
    if environment := invoker.read_environment():
        tool.invoke = invoker.invoke
        tool.invoke_async = tool.invoke_async and invoker.invoke_async
        tool.get_write_target = tool.get_write_target and invoker.get_write_target
        tool.conceal(*_find_secrets(environment))
    return tool


class _ExpandingInvoker:
    """Creates the expanded tool on first use, and again whenever a variable changes."""

    def __init__(self, entry: CatalogEntry, factory: Callable[[CatalogEntry], Tool]) -> None:
        self._entry = entry
        self._factory = factory
        matches = [m for _, text in _find_templates(entry) for m in _VARIABLE.finditer(text)]
        self._names = list(dict.fromkeys(match["name"] for match in matches if match["name"]))
        self._required_names = {match["name"] for match in matches if match["default"] is None}
        self._cached: tuple[dict[str, str], Tool] | None = None

    def read_environment(self) -> dict[str, str]:
        # A value that was read from a file often has a trailing newline.
        return {name: os.environ.get(name, "").strip() for name in self._names}

    def invoke(self, call: ToolContext) -> Any:
        return self._get_tool(call).invoke(call)

    async def invoke_async(self, call: ToolContext) -> Any:
        invoke = self._get_tool(call).invoke_async
        assert invoke
        return await invoke(call)

    def get_write_target(self, call: ToolContext) -> WriteTarget | None:
        get_target = self._get_tool(call).get_write_target
        assert get_target
        return get_target(call)

    def _get_tool(self, call: ToolContext) -> Tool:
        environment = self.read_environment()
        cached = self._cached
        if cached is None or cached[0] != environment:
            cached = self._cached = (environment, self._create_tool(call, environment))
        call.conceal(*cached[1].masker.values)
        return cached[1]

    def _create_tool(self, call: ToolContext, environment: dict[str, str]) -> Tool:
        call.conceal(*_find_secrets(environment))
        if unset := [n for n in self._names if n in self._required_names and not environment[n]]:
            noun = "variables" if len(unset) > 1 else "variable"
            message = f"{call.tool_name} needs the environment {noun} {', '.join(unset)} to be set"
            raise create_rejection_error("missing_credential", message)
        try:
            tool = self._factory(_expand_entry(self._entry, environment))
        except ValueError as error:
            message = f"the value of {' or '.join(self._names)} is invalid: {error}"
            raise create_rejection_error("bad_credential", message) from None
        tool.conceal(*_find_secrets(environment))
        return tool


def _find_secrets(environment: dict[str, str]) -> Iterator[str]:
    """Yield the values to mask. A plain base URL stays visible, so that errors can name it."""
    for value in environment.values():
        url = _HTTP_URL.fullmatch(value)
        target = url and (url["target"] or "").rstrip("/")
        if not url:
            yield value
        elif target and not re.fullmatch(r"(/(api|rest|v[\d.]+))+", target):
            yield target  # A webhook's path is a credential, and errors quote it without the host.


def _find_templates(entry: CatalogEntry) -> Iterator[tuple[ValuePath, str]]:
    pending: list[tuple[ValuePath, Any]] = [((k,), entry[k]) for k in _EXPANDED_KEYS if k in entry]
    for path, value in pending:
        if isinstance(value, dict | list):
            children = value.items() if isinstance(value, dict) else enumerate(value)
            pending += [((*path, key), child) for key, child in children]
        elif isinstance(value, str) and "$" in value:
            yield path, value


def _expand_entry(entry: CatalogEntry, environment: dict[str, str] | None) -> CatalogEntry:
    """Substitute values from `environment`, or placeholders if it is None."""

    def substitute(variable: re.Match[str], key: str) -> str:
        if not variable["name"]:
            return "${"
        if environment is None:
            return _get_placeholder(variable, key)
        value = environment[variable["name"]] or variable["default"]
        return _escape_url_value(value, variable) if key in _URL_KEYS else value

    def expand(value: Any, key: str) -> Any:
        if isinstance(value, dict):
            return {
                name: expand(child, "url" if (key, name) == ("auth", "token_url") else key)
                for name, child in value.items()
            }
        if isinstance(value, list):
            return [expand(child, key) for child in value]
        return _VARIABLE.sub(lambda m: substitute(m, key), value) if type(value) is str else value

    return entry | {key: expand(entry[key], key) for key in _EXPANDED_KEYS if key in entry}


def _get_placeholder(variable: re.Match[str], key: str) -> str:
    """Return a value that is syntactically valid at the variable's position."""
    if key not in _URL_KEYS:
        return "1:1"  # Valid as user:password, and too short to be masked.
    if variable.start():
        return "1"
    return "https" if variable.string.startswith("://", variable.end()) else "https://unset.invalid"


def _escape_url_value(value: str, variable: re.Match[str]) -> str:
    """Percent-encode `value` for its URL component, unless it is the start of the URL."""
    before = _VARIABLE.sub("", variable.string[: variable.start()])
    after = _VARIABLE.sub("", variable.string[variable.end() :])
    if not variable.start():
        return value.rstrip("/") if after.startswith("/") else value
    is_userinfo = before.count("/") == 2 and "@" in after.partition("/")[0]
    return quote(value, safe="" if "?" in before or is_userinfo else "/:[]")
