"""The form of the `reconcile` option that names a read tool."""

from collections.abc import Mapping
from dataclasses import dataclass
from typing import Any

from fsm_tooluse._tools.result_paths import MISSING, get_path_value
from fsm_tooluse._tools.validation_errors import format_suggestion


@dataclass(frozen=True)
class Lookup:
    """A read tool that finds what a write created.

    Without `result`, an object that has an empty list and no `id` may be an empty page, and leaves
    the write in doubt.

    Attributes:
        arguments: For each of its parameters, a path in the write's arguments. By default it
            receives the write's arguments whose names it declares.
        result: The path of the match, or of the list of matches, in its result.
    """

    tool: str
    arguments: Mapping[str, str] | None = None
    result: str | None = None

    def validate_tool(self, tools: Mapping[str, Any]) -> None:
        """Raise ValueError unless `tools` has a suitable tool under this lookup's name."""
        name = self.tool
        if name not in tools:
            raise ValueError(
                f"reconcile names the unknown tool {name!r}{format_suggestion(name, tools)}"
            )
        if tools[name].effect != "read" or tools[name].approval:
            raise ValueError(f"reconcile names {name!r}, which must be a read with no approval")

    def select_arguments(
        self, write_arguments: Mapping[str, Any], parameter_names: Mapping[str, Any]
    ) -> dict[str, Any]:
        """Raise ValueError unless the arguments can identify the write."""
        paths = self.arguments or {
            name: name for name in parameter_names if name in write_arguments
        }
        if not paths:
            raise ValueError(f"{self.tool} declares none of the write's arguments")
        values = {name: get_path_value(write_arguments, path) for name, path in paths.items()}
        for name, value in values.items():
            if value is MISSING or value is None:
                # An omitted filter would match the record of another write.
                raise ValueError(f"the write has no argument {paths[name]!r} for {self.tool}")
        return values

    def select_match(self, result: Any) -> Any:
        """Return the first match, or None. Raise ValueError if `result` is ambiguous."""
        if self.result:
            if (result := get_path_value(result, self.result)) is MISSING:
                raise ValueError(f"the result of {self.tool} has no {self.result!r}")
        elif isinstance(result, Mapping) and "id" not in result and [] in result.values():
            raise ValueError(
                f"the result of {self.tool} may be an empty page; "
                "set reconcile.result to the path of its list"
            )
        return next(iter(result), None) if isinstance(result, list) else result
