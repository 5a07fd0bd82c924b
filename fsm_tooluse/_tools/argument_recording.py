"""Rewrites raw arguments so that their JSON form validates to the values that ran.

The caller's input is not enough: a `default_factory` yields another value on replay, and the JSON
form of a model instance loses its aliases and which of its fields were unset.

In the recorded form, the key "$defaulted" lists a model's unset fields.
"""

import operator
from collections import deque
from collections.abc import Iterator, Mapping
from contextlib import suppress
from types import MappingProxyType
from typing import Any, NamedTuple

from fsm_tooluse._core.errors import ToolError
from fsm_tooluse._serialization.snapshot import take_snapshot
from fsm_tooluse._serialization.structure import SCALAR_TYPES
from fsm_tooluse._tools.argument_text import parse_strict_json
from fsm_tooluse._tools.schema_view import SchemaView

# A stored name. In a recorded model, it lists the fields that have a value but were never set.
DEFAULTED_KEY = "$defaulted"

_EMPTY_FACTORIES = (list, dict, set, frozenset, tuple, str)
_FIELD_CONTAINERS = ("typed-dict", "model-fields", "dataclass-args")
_SCALAR_NODE_TYPES = frozenset(
    {"typed-dict-field", "default", "nullable", "str", "int", "float", "bool", "none", "literal"}
)
_NON_SCHEMA_KEYS = ("default", "metadata", "serialization", "config")
_NO_DEFAULT = object()


class FieldSpec(NamedTuple):
    """One field of a model, a dataclass or a TypedDict.

    Attributes:
        key: The field's name in the input: its validation alias, if it has one.
        default: The constant default, or `_NO_DEFAULT`.
        is_generated: Whether a factory may yield a different default for each call.
    """

    name: str
    key: str
    default: Any
    is_generated: bool


class ArgumentRecorder:
    """Records the arguments of one pydantic core schema.

    Attributes:
        parameters: The top-level fields.
        aliased_fields: The fields at any depth whose key is not their name.
        is_needed: Whether any input can differ from its recorded form.
        has_only_scalars: Whether each parameter is a string, a number, a bool or a literal.
        reads_other_fields: Whether a validator or a default factory may read another field.
        may_transform: Whether validating an instance's fields may yield a different instance.
    """

    def __init__(self, core_schema: Any) -> None:
        nodes = list(_iter_nodes(core_schema))
        definitions = {node["ref"]: node for node in nodes if "ref" in node}
        self.parameters = _read_fields(core_schema, definitions)
        self._fields_by_class = {
            node["cls"]: _read_fields(node, definitions) if not node.get("root_model") else []
            for node in nodes
            if node["type"] in ("model", "dataclass")
        }
        containers = [node for node in nodes if node["type"] in _FIELD_CONTAINERS]
        fields = [field for node in containers for field in _read_fields(node, definitions)]
        self.aliased_fields = [field for field in fields if field.key != field.name]
        self._has_generated = any(field.is_generated for field in fields)
        self.is_needed = self._has_generated or bool(self._fields_by_class)
        self.reads_other_fields = any(map(_reads_other_fields, nodes))
        self.may_transform = any(map(_may_transform, nodes))
        self.has_only_scalars = not self.is_needed and all(
            node["type"] in _SCALAR_NODE_TYPES for node in nodes if node is not core_schema
        )

    def add_generated(self, raw: dict[str, Any], arguments: dict[str, Any]) -> dict[str, Any]:
        """Return `raw` with the top-level generated defaults of `arguments`."""
        generated = {
            field.key: arguments[field.name]
            for field in self.parameters
            if field.is_generated and _is_omitted(raw, field, arguments[field.name])
        }
        return raw | generated if generated else raw

    def add_nested_generated(
        self, raw: dict[str, Any], arguments: dict[str, Any]
    ) -> dict[str, Any]:
        """Return `raw` with the generated defaults inside its values, or itself if it has none."""
        if not self._has_generated:
            return raw
        pairs = {field.key: arguments.get(field.name) for field in self.parameters}
        merged: dict[str, Any] = self._merge_members(raw, arguments | pairs)
        return merged

    def replace_with_validated(
        self, raw: dict[str, Any], arguments: dict[str, Any]
    ) -> dict[str, Any]:
        """Return the validated value of each argument in `raw`."""
        names = {field.key: field.name for field in self.parameters}
        return {key: arguments.get(names.get(key, key), value) for key, value in raw.items()}

    def convert_instances(self, value: Any) -> Any:
        """Replace each model and dataclass instance in `value` with the input that rebuilds it.

        The replacement is a mapping but not a dict, so a snapshot lists it as approximated, and it
        is replayed only if it validates to an equal instance.
        """
        value_type = type(value)
        if value_type in SCALAR_TYPES:
            return value
        if value_type in self._fields_by_class:
            return self._convert_instance(value)
        if isinstance(value, dict):
            members = {key: self.convert_instances(item) for key, item in value.items()}
            return value if _are_identical(members.values(), value.values()) else members
        if isinstance(value, list | tuple | set | frozenset | deque):
            if SCALAR_TYPES.issuperset(map(type, value)):
                return value
            items = [self.convert_instances(item) for item in value]
            return value if _are_identical(items, value) else items
        return value

    def restore_unset_fields(self, raw: Any, value: Any) -> None:
        """Mark as unset the fields of the models in `value` that `raw` lists as defaulted."""
        if _is_root_model(value):
            self.restore_unset_fields(raw, value.root)
        elif isinstance(raw, list) and isinstance(value, list | tuple | deque):
            for raw_item, item in zip(raw, value, strict=False):
                self.restore_unset_fields(raw_item, item)
        elif isinstance(raw, Mapping) and isinstance(value, dict):
            for key, item in _pair_members(raw, value).items():
                self.restore_unset_fields(raw.get(key), item)
        elif isinstance(raw, Mapping):
            defaulted = raw.get(DEFAULTED_KEY)
            for field in self._fields_by_class.get(type(value), ()):
                if isinstance(defaulted, list) and field.key in defaulted:
                    getattr(value, "model_fields_set", set()).discard(field.name)
                self.restore_unset_fields(raw.get(field.key), getattr(value, field.name, None))

    def _convert_instance(self, instance: Any) -> Any:
        if _is_root_model(instance):
            root = self.convert_instances(instance.root)
            return instance if root is instance.root else root
        fields_set = getattr(instance, "model_fields_set", None)
        members = dict(getattr(instance, "model_extra", None) or {})
        defaulted = []
        for field in self._fields_by_class[type(instance)]:
            value = getattr(instance, field.name, _NO_DEFAULT)
            if value is _NO_DEFAULT:
                continue
            if fields_set is not None and field.name not in fields_set:
                if _is_constant_default(field, value):
                    continue
                defaulted.append(field.key)
            members[field.key] = self.convert_instances(value)
        return MappingProxyType(members | {DEFAULTED_KEY: defaulted} if defaulted else members)

    def _merge_value(self, raw: Any, value: Any) -> Any:
        """Return `raw` with the generated defaults of `value`, which was validated from it."""
        if raw is value or type(value) in SCALAR_TYPES:
            return raw
        if _is_root_model(value):
            return self._merge_value(raw, value.root)
        if isinstance(raw, str) and raw.lstrip().startswith(("{", "[")):
            with suppress(ToolError, ValueError):
                decoded = parse_strict_json(raw.strip())
                merged = self._merge_value(decoded, value)
                return raw if merged is decoded else merged
        if isinstance(raw, Mapping) and type(value) in self._fields_by_class:
            return self._merge_fields(raw, value)
        if isinstance(raw, Mapping) and isinstance(value, dict):
            paired = _pair_members(raw, value)
            # The keys that `raw` lacks are the defaults of a TypedDict.
            defaults = {key: self._to_json(paired[key]) for key in paired if key not in raw}
            merged = self._merge_members(raw, paired)
            return {**merged, **defaults} if defaults else merged
        if isinstance(raw, list | tuple) and isinstance(
            value, list | tuple | deque | set | frozenset
        ):
            items = list(map(self._merge_value, raw, value, strict=False))
            return raw if _are_identical(items, raw) else items
        return raw

    def _merge_members(self, raw: Any, values: dict[Any, Any]) -> Any:
        members = {key: self._merge_value(item, values.get(key)) for key, item in raw.items()}
        return raw if _are_identical(members.values(), raw.values()) else members

    def _merge_fields(self, raw: Mapping[str, Any], instance: Any) -> Any:
        fields = self._fields_by_class[type(instance)]
        values = {field.key: getattr(instance, field.name, None) for field in fields}
        merged = self._merge_members(raw, values)
        generated = [
            field
            for field in fields
            if field.is_generated and _is_omitted(raw, field, values[field.key])
        ]
        if not generated:
            return merged
        merged = {**merged, **{field.key: self._to_json(values[field.key]) for field in generated}}
        fields_set = getattr(instance, "model_fields_set", None)
        if fields_set is not None:
            unset = [field.key for field in fields if field.name not in fields_set]
            merged[DEFAULTED_KEY] = [key for key in unset if merged.get(key) is not None]
        return merged

    def _to_json(self, value: Any) -> Any:
        converted = self.convert_instances(value)
        snapshot = take_snapshot(converted)
        return converted if snapshot.masked or snapshot.cut else snapshot.value


def are_equivalent(first: Any, second: Any) -> bool:
    """Whether two values are equal, or differ only in what is not data, such as a private lock."""
    return (
        bool(first == second)
        or take_snapshot(first).compute_digest() == take_snapshot(second).compute_digest()
    )


def remove_defaulted_keys(raw: Any, view: SchemaView) -> Any:
    """Return `raw` without `DEFAULTED_KEY` in any object that declares properties, or itself."""
    if isinstance(raw, list) and view.nodes:
        items = [remove_defaulted_keys(item, view.item(index)) for index, item in enumerate(raw)]
        return raw if _are_identical(items, raw) else items
    if type(raw) not in (dict, MappingProxyType) or not view.nodes:
        return raw
    members = {
        key: item
        if type(item) in SCALAR_TYPES
        else remove_defaulted_keys(item, view.get_property(key))
        for key, item in raw.items()
        if key != DEFAULTED_KEY or not view.names
    }
    is_unchanged = len(members) == len(raw) and _are_identical(members.values(), raw.values())
    return raw if is_unchanged and type(raw) is dict else members


def _are_identical(first_items: Any, second_items: Any) -> bool:
    return all(map(operator.is_, first_items, second_items, strict=False))


def _pair_members(raw: Mapping[Any, Any], validated: dict[Any, Any]) -> dict[Any, Any]:
    """Key `validated` as `raw` is keyed: validation converts keys, but keeps their order."""
    if len(raw) == len(validated) and raw.keys() != validated.keys():
        return dict(zip(raw, validated.values(), strict=True))
    return validated


def _is_root_model(value: Any) -> bool:
    return getattr(type(value), "__pydantic_root_model__", False)


def _is_omitted(raw: Mapping[str, Any], field: FieldSpec, value: Any) -> bool:
    # Null for a field that cannot be null means omitted.
    return field.key not in raw or (raw[field.key] is None and value is not None)


def _is_constant_default(field: FieldSpec, value: Any) -> bool:
    try:
        return value is field.default or bool(value == field.default)
    except Exception:
        return False  # For example, the truth value of an array comparison.


def _reads_other_fields(node: dict[str, Any]) -> bool:
    function = node.get("function")
    takes_info = isinstance(function, dict) and function["type"] == "with-info"
    return takes_info or bool(node.get("default_factory_takes_data"))


def _may_transform(node: dict[str, Any]) -> bool:
    is_custom = node.get("post_init") or node.get("custom_init") or node.get("init") is False
    return bool(is_custom) or node["type"].startswith(("function", "any", "union", "json"))


def _iter_nodes(core_schema: Any) -> Iterator[dict[str, Any]]:
    pending = [core_schema]
    seen_ids = set()
    for node in pending:
        if id(node) in seen_ids:
            continue
        seen_ids.add(id(node))
        if isinstance(node, list | tuple):
            pending += node
        elif isinstance(node, dict) and isinstance(node.get("type"), str):
            yield node
            pending += [child for key, child in node.items() if key not in _NON_SCHEMA_KEYS]
        elif isinstance(node, dict):
            pending += node.values()


def _read_fields(node: Any, definitions: dict[str, Any]) -> list[FieldSpec]:
    """Return the fields of `node`, looking through references and validator functions."""
    uses_aliases = True
    while node and node["type"] not in _FIELD_CONTAINERS:
        uses_aliases = node.get("config", {}).get("validate_by_alias", uses_aliases)
        node = definitions.get(node["schema_ref"]) if "schema_ref" in node else node.get("schema")
    fields = node["fields"] if node else {}
    if isinstance(fields, list):
        fields = {field["name"]: field for field in fields if not field.get("init_only")}
    return [_read_field(name, field, uses_aliases) for name, field in fields.items()]


def _read_field(name: str, field: dict[str, Any], uses_aliases: bool) -> FieldSpec:
    alias = field.get("validation_alias") if uses_aliases else None
    if isinstance(alias, list):
        # As in the JSON Schema, the key is the first choice that is a plain name.
        alias = next((path[0] for path in alias if isinstance(path, list) and len(path) == 1), None)
    factory = field["schema"].get("default_factory")
    if factory in _EMPTY_FACTORIES:
        return FieldSpec(name, alias or name, factory(), False)
    default = field["schema"].get("default", _NO_DEFAULT)
    return FieldSpec(name, alias or name, default, factory is not None)
