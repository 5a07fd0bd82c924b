"""The `Parameters` protocol, and parsing and validation of a call's arguments."""

import gc
import operator
from collections import Counter, OrderedDict, defaultdict, deque
from collections.abc import Mapping
from contextlib import suppress
from typing import Any, Protocol

from fsm_tooluse._core.context import ToolContext
from fsm_tooluse._core.errors import create_rejection_error
from fsm_tooluse._redaction import DEFAULT_MASKER, Masker
from fsm_tooluse._redaction.secret_types import is_secret_schema
from fsm_tooluse._serialization.snapshot import take_snapshot
from fsm_tooluse._serialization.structure import JSON_TYPES
from fsm_tooluse._tools.argument_text import read_arguments
from fsm_tooluse._tools.schema_view import Schema, SchemaView
from fsm_tooluse._tools.validation_errors import InvalidValueError, get_json_type
lazy from fsm_tooluse._tools.json_schema import SchemaParameters
lazy from fsm_tooluse._tools.pydantic_parameters import TypedParameters

# The containers that pydantic rebuilds even if every item is valid.
_COPIED_TYPES = frozenset(
    {list, dict, set, frozenset, tuple, deque, defaultdict, OrderedDict, Counter}
)
_BUILTIN_TYPES = JSON_TYPES | {tuple, set, frozenset, bytes}


class Parameters(Protocol):
    @property
    def schema(self) -> Schema:
        """The JSON Schema of the arguments."""

    @property
    def generated(self) -> tuple[str, ...]:
        """Names of the arguments whose default is generated for each call."""

    def validate(self, raw_arguments: dict[str, Any]) -> dict[str, Any]:
        """Return the coerced arguments with defaults applied, or raise InvalidValueError."""


def create_parameters(declared: Schema | type, masker: Masker = DEFAULT_MASKER) -> Parameters:
    if isinstance(declared, dict):
        return SchemaParameters(declared)
    return TypedParameters(declared, masker=masker)


def parse_arguments(call: ToolContext) -> None:
    """Convert `call.raw_arguments` to a dict. Raise ToolError if it is not an object."""
    raw_arguments = call.raw_arguments
    if isinstance(raw_arguments, str | bytes):
        raw_arguments, repairs = read_arguments(raw_arguments)
        call.repairs += repairs
    if not isinstance(raw_arguments, Mapping | None):
        message = f"the arguments must be an object, got {get_json_type(raw_arguments)}"
        raise create_rejection_error("invalid_arguments", message)
    call.raw_arguments = call.arguments = dict(raw_arguments or {})


def validate_call_arguments(call: ToolContext, parameters: Parameters) -> None:
    """Validate `call.raw_arguments` into `call.arguments`. Raise ToolError if invalid."""
    if type(call.raw_arguments) is not dict:
        parse_arguments(call)
    has_only_scalars = getattr(parameters, "has_only_scalars", False)
    try:
        if call.shares_arguments and not has_only_scalars:
            call.arguments = _validate_shared_arguments(call.raw_arguments, parameters)
        else:
            call.arguments = parameters.validate(call.raw_arguments)
    except InvalidValueError as error:
        problems = error.describe("the input", call.masker)
    else:
        if has_only_scalars:
            return
        if getattr(parameters, "has_secret_types", False):
            call.redact_from_logs(*take_snapshot(call.arguments).secrets)
        if typed := getattr(parameters, "recorded_parameters", None):
            call.original_arguments = typed.add_generated(call.raw_arguments, call.arguments)
            call.raw_arguments = typed.record_arguments(call.original_arguments, call.arguments)
        return
    raise create_rejection_error("invalid_arguments", f"invalid arguments: {problems}")


def _validate_shared_arguments(
    raw_arguments: dict[str, Any], parameters: Parameters
) -> dict[str, Any]:
    """Validate `raw_arguments`, keeping the caller's own container wherever none is converted."""
    # An exact argument has no constraints, so an empty container is validated in its place.
    placeholders = {
        name: type(raw_arguments[name])()
        for name, check in getattr(parameters, "exact_checks", {}).items()
        if name in raw_arguments and check([raw_arguments[name]])
    }
    arguments = parameters.validate(raw_arguments | placeholders if placeholders else raw_arguments)
    for name, value in arguments.items():
        if type(value) in _COPIED_TYPES:
            original = raw_arguments.get(name)
            if (
                name in placeholders
                or _is_builtin_copy(value, original)
                or _is_copy(value, original)
            ):
                arguments[name] = original
    return arguments


def _is_builtin_copy(value: Any, original: Any) -> bool:
    """The fast path, which compares one nesting level at a time. `==` alone equates 1 and 1.0."""
    copies = [value]
    originals = [original]
    try:
        if value != original:
            return False
    except Exception:
        return False
    # Validation returns the same object for each leaf that it did not convert.
    while not all(map(operator.is_, copies, originals, strict=True)):
        types = list(map(type, copies))
        if types != list(map(type, originals)) or not _BUILTIN_TYPES.issuperset(types):
            return False
        copies = gc.get_referents(*copies)
        originals = gc.get_referents(*originals)
        if len(copies) != len(originals):
            return False
    return True


def _is_copy(value: Any, original: Any) -> bool:
    if value is original:
        return True
    if type(value) not in _COPIED_TYPES:
        # An int is a valid float.
        is_same_type = type(original) is type(value) or (type(original), type(value)) == (
            int,
            float,
        )
        return is_same_type and isinstance(value, str | bytes | int | float) and value == original
    if not isinstance(original, type(value)) or len(original) != len(value):
        return False
    if isinstance(value, set | frozenset):
        return set(map(id, value)) == set(map(id, original))
    if isinstance(value, dict):
        members = all(key in original and _is_copy(value[key], original[key]) for key in value)
        return members and set(map(type, value)) == set(map(type, original))
    return all(map(operator.is_, value, original, strict=True)) or all(
        map(_is_copy, value, original, strict=True)
    )


def restore_arguments(call: ToolContext, parameters: Parameters) -> None:
    """Revalidate a saved call's arguments. Raise ToolError unless they equal the saved values."""
    saved = take_snapshot(call.arguments).value
    # The raw arguments reproduce the original conversion; the validated arguments include
    # generated defaults.
    for candidate in call.raw_arguments, call.arguments:
        with suppress(InvalidValueError):
            arguments = parameters.validate(candidate)
            if arguments == call.arguments or take_snapshot(arguments).value == saved:
                call.arguments = arguments
                return
    raise create_rejection_error(
        "invalid_arguments",
        f"{call.tool_name} has changed since this call was saved: its arguments would differ",
    )


def find_secret_names(schema: Schema) -> set[str]:
    """Return the properties at any depth with `"format": "password"`, as `SecretStr` sets."""
    if "'password'" not in repr(schema):
        return set()
    names = set()
    visited = set()
    pending: list[tuple[str, SchemaView]] = [("", SchemaView(schema, schema))]
    for name, view in pending:
        if name and any(map(is_secret_schema, view.nodes)):
            names.add(name)
        if view.nodes and (identity := (name, *map(id, view.nodes))) not in visited:
            visited.add(identity)
            pending += [(member, view.get_property(member)) for member in view.names]
            pending += [(name, view.item(0)), (name, view.get_property(""))]
    return names


class _UnvalidatedParameters:
    schema: Schema = {"type": "object", "additionalProperties": True}  # noqa: RUF012
    generated: tuple[str, ...] = ()

    def validate(self, raw_arguments: dict[str, Any]) -> dict[str, Any]:
        return raw_arguments


# For internal tools, whose arguments are constructed by this library.
UNVALIDATED_PARAMETERS: Parameters = _UnvalidatedParameters()
