"""Create tools from Python callables."""

import inspect
from collections.abc import Callable
from typing import Any, Unpack

from fsm_tooluse._redaction import Masker
from fsm_tooluse._serialization.snapshot import take_snapshot
from fsm_tooluse._tools.parameters import Parameters, create_parameters
from fsm_tooluse._tools.schema_view import Schema
from fsm_tooluse._tools.tool import Tool, ToolOptions, to_tuple

# Importing pydantic eagerly would double the import time of this package.
lazy from fsm_tooluse._tools.signature import FunctionSignature


class FunctionTool(Tool):
    signature: FunctionSignature


def function_tool(
    function: Callable[..., Any],
    *,
    parameters: Schema | type | None = None,
    **options: Unpack[ToolOptions],
) -> FunctionTool:
    """Create a tool from a sync or async callable. The `effect` option is required.

    The schema is derived from the signature and docstring, unless `parameters` is specified.

    Keywords bound by `functools.partial` are not in the schema, nor is a secret's default. A remote
    `$ref` is never fetched. A parameter whose type is imported only for type checking is not
    validated. Numbers never become strings or dates, and booleans never become numbers.

    Raises:
        TypeError: `parameters` contradicts the signature.
    """
    return create_function_tool(FunctionSignature(function), parameters, options)


def create_function_tool(
    signature: FunctionSignature, declared: Schema | type | None, options: ToolOptions
) -> FunctionTool:
    source = signature.source
    if inspect.isgeneratorfunction(source) or inspect.isasyncgenfunction(source):
        raise TypeError(
            f"{signature.name}() is a generator, so its body would execute after the call ends. "
            "Return a list, or one page per call."
        )
    options = {"name": signature.name, "description": signature.description, **options}
    secret_names = [*to_tuple(options.get("secrets") or ()), *signature.secret_names]
    masker = Masker(secret_names)
    parameters: Parameters
    if declared is None:
        parameters = signature.to_parameters(masker)
    else:
        parameters = create_parameters(declared, masker)
        signature.check_schema(parameters.schema, getattr(parameters, "field_names", {}))
    options["secrets"] = [*secret_names, *getattr(parameters, "secret_aliases", ())]
    tool = FunctionTool(
        signature.create_invoker(checks_required=declared is not None),
        parameters,
        is_async=inspect.iscoroutinefunction(source),
        credentials=take_snapshot(signature.preset_values, masker).secrets,
        **options,
    )
    tool.signature = signature
    return tool
