"""Wraps the tools of an MCP server as `Tool` objects."""

from collections.abc import Iterable, Mapping
from typing import Any, Self, Unpack

from mcp import Client, MCPError, types

from fsm_tooluse._core.context import ToolContext
from fsm_tooluse._core.states import Effect
from fsm_tooluse._redaction import Masker
from fsm_tooluse._tools.json_schema import SchemaParameters
from fsm_tooluse._tools.result_contract import ResultContract
from fsm_tooluse._tools.tool import Tool, ToolOptions, to_tuple
from fsm_tooluse._tools.validation_errors import format_suggestion
from fsm_tooluse.mcp._attempt import classify_sdk_exception, run_attempt
from fsm_tooluse.mcp._connection import CONNECT_TIMEOUT_SECONDS, McpConnection
from fsm_tooluse.mcp._results import extract_value
from fsm_tooluse.mcp._targets import McpTarget, ServerAddress, resolve_target

_DEFAULT_TIMEOUT_SECONDS = 60.0
_MAX_PAGES = 10_000


class ServerTools(list[Tool]):
    """The tools of one server. `close()` or process exit disconnects; a later call reconnects."""

    def __init__(self, tools: Iterable[Tool], connection: McpConnection) -> None:
        super().__init__(tools)
        self.close = connection.close

    def __enter__(self) -> Self:
        return self

    def __exit__(self, *_: object) -> None:
        self.close()


def mcp_tools(
    target: McpTarget,
    *,
    trust_annotations: bool = False,
    effects: Mapping[str, Effect] | None = None,
    only: Iterable[str] | None = None,
    prefix: str = "",
    headers: Mapping[str, Any] | None = None,
    env: Mapping[str, Any] | None = None,
    **options: Unpack[ToolOptions],
) -> ServerTools:
    """Connect to an MCP server, and wrap each of its tools. The default effect is "write".

    No shell reads the command, and `StdioServerParameters` is accepted too. The process stops at
    exit, or when the returned list is closed or its `with` block ends.

    A `{"result": ...}` that only repeats the text is unwrapped. A result with images or resources
    is a list of blocks as dicts, ending in `{"type": "structured", "structuredContent": ...}` if it
    has both. Of the JSON-RPC errors, only an internal error is retryable.

    Args:
        target: The URL of a streamable HTTP server, or the command that starts a stdio one.
        trust_annotations: Whether to take each tool's effect from the server's hints.
        effects: Effects by server-side tool name. Overrides annotations and `effect`.
        only: The server-side names of the tools to include.
        prefix: Prepended to each tool name, to avoid collisions between servers.
        headers: For a URL: sent with every request.
        env: For a command: environment variables in addition to inherited ones such as PATH.
        options: Apply to every tool. By default, all share one upstream and a 60 s timeout.

    Raises:
        ToolError: The server could not be reached, or did not list its tools.
    """
    if "name" in options:
        raise TypeError("mcp_tools() does not accept name=; use prefix=")
    address = resolve_target(target, headers or {}, env or {})
    connection = McpConnection(address.create_transport)
    effects = effects or {}
    try:
        definitions = _list_tools(connection, address)
        selected_names = to_tuple(definitions if only is None else only)
        for name in (*selected_names, *effects):
            if name not in definitions:
                suggestion = format_suggestion(name, definitions)
                raise ValueError(f"the server has no tool {name!r}{suggestion}")
        tools = []
        for definition in map(definitions.__getitem__, selected_names):
            tool_options: ToolOptions = {
                "name": prefix + definition.name,
                "description": definition.description or definition.title or "",
                "effect": _infer_effect(definition) if trust_annotations else "write",
                "timeout": _DEFAULT_TIMEOUT_SECONDS,
                "upstream": f"mcp:{address.name}",
                **options,
            }
            tool_options["effect"] = effects.get(definition.name, tool_options["effect"])
            tools.append(_wrap_tool(definition, connection, address, tool_options))
    except BaseException:
        connection.close()
        raise
    return ServerTools(tools, connection)


def _wrap_tool(
    definition: types.Tool, connection: McpConnection, address: ServerAddress, options: ToolOptions
) -> Tool:
    result_contract = ResultContract(None, None, definition.output_schema)

    async def invoke_tool(call: ToolContext) -> Any:
        result = await run_attempt(connection, definition.name, call)
        if not result.is_error:
            result_contract.apply(result.structured_content)
        return extract_value(result)

    # The server applies defaults itself, and may distinguish omitted arguments from explicit ones.
    parameters = SchemaParameters(definition.input_schema, fills_defaults=False)
    return Tool(invoke_tool, parameters, is_async=True, credentials=address.credentials, **options)


def _infer_effect(definition: types.Tool) -> Effect:
    hints = definition.annotations or types.ToolAnnotations()
    return "read" if hints.read_only_hint else "idempotent" if hints.idempotent_hint else "write"


def _list_tools(connection: McpConnection, address: ServerAddress) -> dict[str, types.Tool]:
    session = connection.get_session()
    try:
        session.client.result()
        return session.submit_request(_fetch_all_pages).result(CONNECT_TIMEOUT_SECONDS)
    except Exception as cause:
        error = classify_sdk_exception(cause, session.handshake_responses)
        message = f"cannot list the tools of the MCP server {address.name}: {error.message}"
        # The cause could quote a credential.
        masked = Masker(credentials=address.credentials).mask_text(message)
        raise error.copy(message=masked, maybe_executed=False) from None


async def _fetch_all_pages(client: Client) -> dict[str, types.Tool]:
    tools: dict[str, types.Tool] = {}
    visited_cursors: set[str | None] = set()
    cursor = None
    while cursor not in visited_cursors and len(visited_cursors) < _MAX_PAGES:
        visited_cursors.add(cursor)
        # An empty cursor is valid, but some servers mark the last page with it. Those reject it
        # in a request, or start again from the first page.
        try:
            page = await client.list_tools(cursor=cursor)
        except MCPError as error:
            if cursor == "" and error.code == types.INVALID_PARAMS:
                return tools
            raise
        has_restarted = cursor == "" and page.next_cursor in visited_cursors
        tools.update({tool.name: tool for tool in page.tools})
        cursor = page.next_cursor
        if cursor is None or has_restarted:
            return tools
    raise ValueError("pagination does not terminate")
