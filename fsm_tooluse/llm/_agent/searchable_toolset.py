"""A toolset for large catalogs: the best matches, plus tools to search for and call the rest.

The tool list stays fixed within a conversation, because signed reasoning and prompt caches depend
on it. `call_tool` applies the named tool's validation, effect and approval.
"""

from collections.abc import Iterable
from typing import Any

from fsm_tooluse._core.context import ToolContext
from fsm_tooluse._runtime.engine import Engine
from fsm_tooluse._tools.parameters import create_parameters
from fsm_tooluse._tools.tool import Tool
from fsm_tooluse._tools.validation_errors import InvalidValueError
from fsm_tooluse.llm._agent.toolset import Toolset
from fsm_tooluse.llm._providers.turns import ToolCallRequest
from fsm_tooluse.llm._schemas.names import ToolNameResolver
from fsm_tooluse.llm._schemas.portable import build_portable_schema
from fsm_tooluse.llm._search.index import ToolIndex

_MAX_INITIAL_TOOLS = 10
_MAX_SEARCH_RESULTS = 5

_SEARCH_SCHEMA = {
    "type": "object",
    "properties": {
        "query": {"type": "string", "description": "What the tool should do, in a few words."}
    },
    "required": ["query"],
}
_CALL_SCHEMA = {
    "type": "object",
    "properties": {
        "name": {"type": "string", "description": "The tool's name, as the search gave it."},
        # A string is the only encoding of an arbitrary object that every strict mode accepts.
        "arguments": {"type": "string", "description": "Its arguments, as a JSON object."},
    },
    "required": ["name", "arguments"],
}


class SearchableToolset(Toolset):
    def __init__(
        self, engine: Engine, tool_names: Iterable[str] | None, max_tools: int, embed: Any
    ) -> None:
        super().__init__(engine, tool_names)
        self._index = ToolIndex(list(self.tools.values()), embed=embed)
        self._initial_count = min(_MAX_INITIAL_TOOLS, max_tools - 2)
        search, call = map(self._find_unused_name, ("search_tools", "call_tool"))
        self._search_tool = Tool(
            self._find_tools,
            create_parameters(_SEARCH_SCHEMA),
            name=search,
            description=(
                f"Search all {len(self.tools)} tools. Use when none of those that you were given "
                f"fits. Call what you find with {call}."
            ),
            effect="read",
        )
        # Never executed: `resolve_request` rewrites a valid call to its target tool.
        self._call_tool = Tool(
            lambda _: None,
            create_parameters(_CALL_SCHEMA),
            name=call,
            description=f"Call a tool that {search} has found.",
            effect="read",
        )
        self.tools = {**self.tools, search: self._search_tool, call: self._call_tool}
        self.names = ToolNameResolver([*engine.tools, search, call])

    def select_tools(self, task: str) -> list[Tool]:
        matches = self._index.search(task, k=self._initial_count) if self._initial_count else []
        return [*matches, self._search_tool, self._call_tool]

    def resolve_request(self, request: ToolCallRequest) -> None:
        while request.name == self._call_tool.name:
            arguments = request.parse_arguments()
            # Models often pass an object instead of JSON text.
            placeholder = {"arguments": ""} if isinstance(arguments.get("arguments"), dict) else {}
            try:
                validated = self._call_tool.parameters.validate({**arguments, **placeholder})
            except InvalidValueError:
                return  # Validation in the lifecycle reports the same error.
            request.name, repairs = self.names.normalize_name(validated["name"])
            request.arguments = arguments["arguments"]
            request.repairs += repairs

    def _get_target(self, request: ToolCallRequest) -> str | Tool:
        is_builtin = request.name in (self._search_tool.name, self._call_tool.name)
        return self.tools[request.name] if is_builtin else super()._get_target(request)

    def _find_tools(self, call: ToolContext) -> list[dict[str, Any]]:
        found = self._index.search(call.arguments["query"], k=_MAX_SEARCH_RESULTS)
        return [describe_tool(tool) for tool in found]

    def _find_unused_name(self, name: str) -> str:
        while self.names.find_name(name) is not None:
            name += "_"
        return name


def describe_tool(tool: Tool) -> dict[str, Any]:
    """Return a tool's definition for use in text, where its name need not be portable."""
    return {
        "name": tool.name,
        "description": tool.description,
        "parameters": build_portable_schema(tool),
    }
