"""Builds tool specs in each provider's format."""

from collections import Counter
from collections.abc import Iterable, Mapping
from typing import Any, Literal, get_args

from fsm_tooluse._runtime.runtime import Runtime
from fsm_tooluse._tools.schema_view import Schema
from fsm_tooluse._tools.tool import Tool
from fsm_tooluse.llm._schemas.gemini import build_gemini_schema
from fsm_tooluse.llm._schemas.names import ToolNameResolver, to_portable_argument, to_portable_name
from fsm_tooluse.llm._schemas.portable import build_portable_schema, get_cached_schema
from fsm_tooluse.llm._schemas.strict import (
    ANTHROPIC_LIMITS,
    Provider,
    build_strict_schema,
    compute_cost,
    is_within_limits,
)

SpecFormat = Literal["openai", "openai-responses", "anthropic", "gemini"]
type ToolCollection = Runtime | Mapping[str, Tool] | Iterable[Tool]
type ToolSpec = dict[str, Any]

# The maximum per request. Compatible servers may have other limits.
MAX_TOOLS = {"openai": 128, "gemini": 512}


def list_tools(tools: ToolCollection) -> list[Tool]:
    tools = tools.tools if isinstance(tools, Runtime) else tools
    return list(tools.values() if isinstance(tools, Mapping) else tools)


def tool_specs(
    tools: ToolCollection, format: SpecFormat = "openai", *, strict: bool = True
) -> list[ToolSpec]:
    """Build the `tools` field of a provider request, preserving the order of `tools`.

    References and `allOf` are inlined, except recursive definitions and those that would take a
    schema past 1,000 subschemas. A rule across arguments, such as a `oneOf`, moves into the
    description. A name that providers reject gets a digest; for Anthropic, so does such an
    argument.

    A tool with a free mapping, an untyped value, a tuple, `not` or `if` is never strict. Also:
    - OpenAI: an optional argument becomes required and nullable, and null means omitted. So a tool
      is not strict if an optional, nullable argument has a default other than null: a model that
      must send every field would clear the unchanged ones. Nor is one with alternatives at the
      root, or with over 10 levels, 5,000 properties or 1,000 enum values.
    - Anthropic: a recursive schema is not strict. A request may have 20 strict tools, with 24
      optional properties, 16 unions and 64 properties in total; later tools are not strict. The 64
      is a margin for an unpublished size limit.

    Args:
        tools: A runtime, or a collection of tools.
        format: "gemini" targets Gemini's OpenAI-compatible endpoint.
        strict: Whether to request strict mode for each eligible tool.

    Raises:
        ValueError: Two tools have the same name.
    """
    if format not in (formats := get_args(SpecFormat)):
        raise ValueError(f"format must be one of {', '.join(formats)}, not {format!r}")
    tool_list = list_tools(tools)
    for name, count in Counter(tool.name for tool in tool_list).items():
        if count > 1:
            raise ValueError(f"{count} tools are named {name!r}")
    ToolNameResolver(tool_list)  # Raises if two tools have the same portable name.
    if format == "anthropic":
        return _build_anthropic_specs(tool_list, strict)
    if format == "gemini":
        return [{"type": "function", "function": _build_gemini_spec(tool)} for tool in tool_list]
    functions = [_build_openai_spec(tool, strict) for tool in tool_list]
    if format == "openai":
        return [{"type": "function", "function": function} for function in functions]
    # The Responses API defaults to strict mode.
    return [{"type": "function", "strict": False, **function} for function in functions]


def _build_openai_spec(tool: Tool, strict: bool) -> ToolSpec:
    if strict and (schema := _get_strict_schema(tool, "openai")):
        return {**_build_header(tool), "parameters": schema, "strict": True}
    return {**_build_header(tool), "parameters": build_portable_schema(tool)}


def _build_gemini_spec(tool: Tool) -> ToolSpec:
    schema = get_cached_schema(tool, "gemini", lambda: build_gemini_schema(tool))
    return {**_build_header(tool), "parameters": schema} if schema else _build_header(tool)


def _build_anthropic_specs(tools: list[Tool], strict: bool) -> list[ToolSpec]:
    """Anthropic's strict mode limits apply per request, so earlier tools take priority."""
    specs = []
    used: Counter[str] = Counter()
    for tool in tools:
        has_capacity = strict and used["tools"] < ANTHROPIC_LIMITS["tools"]
        schema = _get_strict_schema(tool, "anthropic") if has_capacity else None
        if schema and is_within_limits(total := used + compute_cost(schema), ANTHROPIC_LIMITS):
            used = total
            spec = {"input_schema": _rename_arguments(schema), "strict": True}
        else:
            spec = {"input_schema": _rename_arguments(build_portable_schema(tool))}
        specs.append(_build_header(tool) | spec)
    return specs


def _rename_arguments(schema: Schema) -> Schema:
    schema["properties"] = {to_portable_argument(k): v for k, v in schema["properties"].items()}
    if "required" in schema:
        schema["required"] = list(map(to_portable_argument, schema["required"]))
    return schema


def _get_strict_schema(tool: Tool, provider: Provider) -> Schema | None:
    return get_cached_schema(tool, provider, lambda: build_strict_schema(tool.schema, provider))


def _build_header(tool: Tool) -> ToolSpec:
    description = {"description": tool.description} if tool.description else {}
    return {"name": to_portable_name(tool.name), **description}
