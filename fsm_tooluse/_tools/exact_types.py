"""Recognizes containers that already have exactly their annotated types.

Pydantic would rebuild such a container, and a decorated function must get the caller's own. These
checks copy nothing and never reject: a value that fails one goes to pydantic.
"""

from collections.abc import Callable
from contextlib import suppress
from functools import partial
from typing import Any

from fsm_tooluse._serialization.structure import get_container_members

# Whether each of the values is valid for one node of a core schema, and needs no conversion.
type ExactCheck = Callable[[list[Any]], bool]

_SCALAR_TYPE_BY_NODE = {"str": str, "int": int, "float": float, "bool": bool, "none": type(None)}
# Any other key of a node or of its configuration may be a constraint or a conversion.
_STRUCTURAL_KEYS = frozenset(
    {"type", "metadata", "ref", "cls", "config", "title", "extra_behavior", "extra_fields_behavior"}
    | {"schema", "items_schema", "keys_schema", "values_schema", "choices", "expected"}
    | {"fields", "required", "computed_fields"}
)
_ANY_NODE = {"type": "any"}
_MAX_EXACT_INTEGER = 2**53


class _UnsupportedNodeError(Exception):
    """Only pydantic can validate this node."""


def compile_parameter_checks(core_schema: Any) -> dict[str, ExactCheck]:
    """Return a check for each list or dict parameter of `core_schema` that has no constraints."""
    checks: dict[str, ExactCheck] = {}
    if core_schema["type"] != "typed-dict" or not _is_structural(core_schema.get("config", {})):
        return checks
    # Through an alias, one parameter may read the argument of another.
    if not all(map(_is_structural, core_schema["fields"].values())):
        return checks
    for name, field in core_schema["fields"].items():
        node = field["schema"]
        while node["type"] in ("default", "nullable"):
            node = node["schema"]
        if node["type"] in ("list", "dict"):
            with suppress(_UnsupportedNodeError):
                checks[name] = _compile_check(node)
    return checks


def _is_structural(node: dict[str, Any]) -> bool:
    return _STRUCTURAL_KEYS.issuperset([*node, *node.get("config", ())])


def _compile_check(node: dict[str, Any]) -> ExactCheck:
    match node["type"] if _is_structural(node) else None:
        case "any":
            return _accept_all
        case "float":
            return _are_floats
        case "nullable":
            check = _compile_check(node["schema"])
            return lambda values: check([value for value in values if value is not None])
        case "literal" if _have_types({str}, node["expected"]):
            expected = frozenset(node["expected"])
            return lambda values: _have_types({str}, values) and expected.issuperset(values)
        case "list":
            return partial(
                _are_containers, list, _compile_check(node.get("items_schema", _ANY_NODE))
            )
        case "dict" if node.get("keys_schema", _ANY_NODE) in (_ANY_NODE, {"type": "str"}):
            return partial(
                _are_containers, dict, _compile_check(node.get("values_schema", _ANY_NODE))
            )
        case "typed-dict" if all(map(_is_structural, node["fields"].values())):
            fields = [
                (name, field.get("required", True), _compile_check(field["schema"]))
                for name, field in node["fields"].items()
            ]
            return partial(_are_records, fields)
        case "union":
            return partial(_have_types, set(map(_get_scalar_type, node["choices"])))
    return partial(_have_types, {_get_scalar_type(node)})


def _get_scalar_type(node: Any) -> type:
    if type(node) is dict and node["type"] in _SCALAR_TYPE_BY_NODE and _is_structural(node):
        return _SCALAR_TYPE_BY_NODE[node["type"]]
    raise _UnsupportedNodeError


def _accept_all(values: list[Any]) -> bool:
    return True


def _have_types(types: set[type], values: list[Any]) -> bool:
    return types.issuperset(map(type, values))


def _are_floats(values: list[Any]) -> bool:
    """An int is a valid float, if a float can hold it."""
    types = set(map(type, values))
    return types <= {float} or (
        types <= {float, int} and max(map(abs, values)) <= _MAX_EXACT_INTEGER
    )


def _are_containers(container_type: type, check_members: ExactCheck, values: list[Any]) -> bool:
    if not _have_types({container_type}, values):
        return False
    members = get_container_members(values, sum(map(len, values)))
    return members is not None and check_members(members)


def _are_records(fields: list[tuple[str, bool, ExactCheck]], values: list[Any]) -> bool:
    if not _have_types({dict}, values):
        return False
    undeclared_count = sum(map(len, values))
    for name, is_required, check in fields:
        column = [value[name] for value in values if name in value]
        if (is_required and len(column) < len(values)) or not check(column):
            return False
        undeclared_count -= len(column)
    return undeclared_count == 0
