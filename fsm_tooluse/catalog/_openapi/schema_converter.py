"""Convert OpenAPI request schemas to JSON Schema 2020-12.

Only known, well-formed keywords are kept, so every result compiles. An invalid schema becomes more
permissive, never stricter, because the server validates the request too.

So `format` is ignored, `oneOf` is read as `anyOf`, and `additionalProperties: false` is dropped
from a combined schema, as is a `not` or `if` that cannot be fully checked.
"""

import json
import re
import threading
from contextlib import suppress
from functools import lru_cache
from pathlib import Path
from typing import Any

import jsonschema_rs

from fsm_tooluse._tools.schema_view import Schema, SchemaView
from fsm_tooluse._tools.validation_errors import get_json_type
from fsm_tooluse.catalog._openapi.api_spec import ApiSpec, get_typed
from fsm_tooluse.catalog._openapi.references import UnsupportedOperationError
from fsm_tooluse.catalog._options import ensure_list

JSON_TYPES = ("string", "integer", "number", "boolean", "array", "object", "null")
_TYPE_ALIASES = {
    **{name: name for name in JSON_TYPES},
    **dict.fromkeys(("int", "int32", "int64", "long"), "integer"),
    **dict.fromkeys(("float", "double", "decimal"), "number"),
    **dict.fromkeys(("file", "date", "datetime", "date-time", "uuid"), "string"),
    "bool": "boolean",
}
_STRING_KEYWORDS = {"title", "description", "format", "contentMediaType", "contentEncoding"}
_FLAG_KEYWORDS = {"readOnly", "deprecated", "uniqueItems"}
_SIZE_KEYWORDS = {b + size for b in ("min", "max") for size in ("Length", "Items", "Properties")}
_BOUND_KEYWORDS = {"minimum", "maximum", "exclusiveMinimum", "exclusiveMaximum"}
_SCHEMA_KEYWORDS = {"items", "additionalProperties", "propertyNames", "not", "if", "then", "else"}
_SCHEMA_MAP_KEYWORDS = {"properties", "patternProperties"}
_SCHEMA_LIST_KEYWORDS = {"allOf", "anyOf", "oneOf", "prefixItems"}
_COMPOSITION_KEYWORDS = ("$ref", "allOf", "anyOf", "oneOf")
# Before 3.1, the siblings of `$ref` must be ignored. These are safe to keep.
_ALLOWED_REF_SIBLINGS = {"$ref", "description", "default", "readOnly", "nullable", "x-nullable"}
_DEFS_PREFIX = "#/$defs/"

# A `$ref`, and whether this variant of its target allows additional properties.
type _DefinitionSource = tuple[str, bool]


class SchemaConverter:
    """Converts one document's schemas. Each definition is converted once, and shared by tools."""

    def __init__(self, spec: ApiSpec) -> None:
        self.spec = spec
        self._allows_ref_siblings = spec.is_at_least("3.1")
        self._has_read_only = spec.references.contains_text("readOnly")
        self._lock = threading.Lock()
        self._names: dict[tuple[Path, str, bool], str] = {}
        self._sources: dict[str, _DefinitionSource] = {}
        self._definitions: dict[str, Schema] = {}
        self._dependencies: dict[str, list[str]] = {}  # By definition name.

    def convert(self, node: Any) -> Schema:
        """Convert `node`. `create_view` and `bundle_definitions` resolve the result's `$ref`s."""
        with self._lock:
            schema = self._convert_node(node)
            self._collect_definitions(schema)
        return schema

    def bundle_definitions(self, schema: Schema) -> Schema:
        """Return a converted `schema` with its reachable definitions under `$defs`."""
        with self._lock:
            definitions = self._collect_definitions(schema)
        return schema | {"$defs": definitions} if definitions else schema

    def create_view(self, schema: Schema) -> SchemaView:
        return SchemaView({"$defs": self._definitions}, schema)

    def get_definition(self, reference: str) -> Schema:
        return self._definitions[reference.removeprefix(_DEFS_PREFIX)]

    def _collect_definitions(self, schema: Schema) -> dict[str, Schema]:
        """Convert and return the reachable definitions. Raise UnsupportedOperationError."""
        definitions: dict[str, Schema] = {}
        pending = _find_references(schema)
        for name in pending:
            if name not in definitions:
                if name not in self._definitions:
                    reference, is_open = self._sources[name]
                    target = self.spec.references.resolve_reference(reference)
                    self._definitions[name] = self._convert_node(target, is_composed=is_open)
                    self._dependencies[name] = _find_references(self._definitions[name])
                definitions[name] = self._definitions[name]
                pending += self._dependencies[name]
        return definitions

    def _convert_node(
        self, node: Any, read_only: frozenset[str] = frozenset(), is_composed: bool = False
    ) -> Schema:
        """Convert `node`, but not the definitions that it references.

        Args:
            read_only: The properties that an enclosing `allOf` marks as `readOnly`.
            is_composed: Whether other schemas add properties to the same object.
        """
        if not isinstance(node, dict):
            return {"not": {}} if node is False else {}
        if "properties" in node and get_typed(node["properties"], "$ref", str):
            node = node | {"properties": self.spec.dereference(node["properties"])}
        if "$ref" in node and not self._allows_ref_siblings:
            node = {key: node[key] for key in node if key in _ALLOWED_REF_SIBLINGS}
        if self._has_read_only and ("required" in node or "allOf" in node):
            read_only |= self._find_read_only_names(node)
        extends_base = "properties" in node and not node.keys().isdisjoint(_COMPOSITION_KEYWORDS)
        is_composed = is_composed or extends_base or len(get_typed(node, "allOf", list)) > 1
        schema = _convert_simple_keywords(node)
        schema |= self._convert_subschemas(node, read_only, is_composed)
        if reference := get_typed(node, "$ref", str):
            is_open = is_composed and self._is_closed(node)
            schema["$ref"] = _DEFS_PREFIX + self._get_definition_name(reference, is_open)
        if is_composed and schema.get("additionalProperties") is False:
            del schema["additionalProperties"]  # It would reject the other schemas' properties.
        if "discriminator" in node and "anyOf" not in schema:
            schema["additionalProperties"] = True  # Subtypes define further properties.
        if required := [name for name in _find_required_names(node) if name not in read_only]:
            schema["required"] = required
        nullable = node.get("nullable") is True or node.get("x-nullable") is True
        return _make_nullable(schema) if nullable else schema

    def _convert_subschemas(
        self, node: Schema, read_only: frozenset[str], is_composed: bool
    ) -> Schema:
        schema: Schema = {}
        for key, value in node.items():
            if key in _SCHEMA_MAP_KEYWORDS and isinstance(value, dict):
                names = value if key == "properties" else filter(_is_valid_pattern, value)
                schema[key] = {name: self._convert_node(value[name]) for name in names}
            elif key in _SCHEMA_KEYWORDS and isinstance(value, dict):
                schema[key] = self._convert_node(value)
            elif key in ("additionalProperties", "items") and isinstance(value, bool):
                schema[key] = value
            elif isinstance(value, list) and value:
                if key == "prefixItems" or (key == "items" and len(value) > 1):
                    schema["prefixItems"] = [self._convert_node(item) for item in value]
                elif key == "items":
                    schema["items"] = self._convert_node(value[0])
                elif key in _SCHEMA_LIST_KEYWORDS:
                    schema[key] = [self._convert_node(v, read_only, is_composed) for v in value]
        if choices := schema.pop("oneOf", None):
            # Documents often use `oneOf` for overlapping branches, which would reject valid values.
            if "anyOf" in schema:
                schema["allOf"] = [*schema.get("allOf", ()), {"anyOf": choices}]
            else:
                schema["anyOf"] = choices
        for key in "not", "if":
            # Inside these, a dropped or ignored keyword would make the schema stricter.
            if key in schema and (schema[key] != node[key] or "'format'" in repr(node[key])):
                del schema[key]
        if not all(map(_is_valid_pattern, get_typed(node, "patternProperties", dict))):
            schema.pop("additionalProperties", None)
        return schema

    def _find_read_only_names(self, node: Schema) -> set[str]:
        return {
            name
            for subschema in self._collect_subschemas(node)
            for name, child in get_typed(subschema, "properties", dict).items()
            if self._is_read_only(child)
        }

    def _is_read_only(self, node: Any) -> bool:
        flags = (n["readOnly"] for n in self._collect_subschemas(node) if "readOnly" in n)
        return next(flags, None) is True

    def _is_closed(self, node: Schema) -> bool:
        return any(n.get("additionalProperties") is False for n in self._collect_subschemas(node))

    def _collect_subschemas(self, root: Any) -> list[Schema]:
        """Return the unconverted schemas that may apply to the same value as `root`."""
        nodes: dict[int, Schema] = {}
        pending = [root]
        for node in pending:
            if isinstance(node, dict) and id(node) not in nodes:
                nodes[id(node)] = node
                if reference := get_typed(node, "$ref", str):
                    # The error is raised if the definition is converted.
                    with suppress(UnsupportedOperationError):
                        pending.append(self.spec.references.resolve_reference(reference))
                for keyword in "allOf", "anyOf", "oneOf":
                    pending += get_typed(node, keyword, list)
                pending += [node.get("then"), node.get("else")]
        return list(nodes.values())

    def _get_definition_name(self, reference: str, is_open: bool) -> str:
        """Return a unique definition name that needs no escaping in a `$ref`."""
        path, fragment = self.spec.references.get_target_id(reference)
        if (key := (path, fragment, is_open)) not in self._names:
            stem = fragment.rpartition("/")[2] or path.stem
            name = re.sub(r"[^\w.-]+", "_", stem, flags=re.ASCII) + ("_part" if is_open else "")
            while name in self._sources:
                name += f"_{len(self._names)}"
            self._names[key] = name
            self._sources[name] = reference, is_open
        return self._names[key]


def get_annotation(view: SchemaView, keyword: str) -> Any:
    """Return the nearest value of an annotation such as `description`, or None."""
    return next((node[keyword] for node in view.nodes if keyword in node), None)


def _find_references(schema: Schema) -> list[str]:
    """Return the names of the definitions that a converted `schema` references directly."""
    names = []
    pending = [schema]
    for node in pending:
        for key, value in node.items():
            if key == "$ref":
                names.append(value.removeprefix(_DEFS_PREFIX))
            elif key in _SCHEMA_MAP_KEYWORDS:
                pending += value.values()
            elif key in _SCHEMA_LIST_KEYWORDS:
                pending += value
            elif key in _SCHEMA_KEYWORDS and isinstance(value, dict):
                pending.append(value)
    return list(dict.fromkeys(names))


def _find_required_names(node: Schema) -> list[str]:
    """Return the required properties, including those with draft 3's `required: true`."""
    listed = [name for name in get_typed(node, "required", list) if isinstance(name, str)]
    properties = get_typed(node, "properties", dict).items()
    marked = [name for name, child in properties if get_typed(child, "required", bool)]
    return list(dict.fromkeys(listed + marked))


def _convert_simple_keywords(node: Schema) -> Schema:
    """Convert the keywords of `node` whose values are not schemas."""
    schema: Schema = {}
    for key, value in node.items():
        if key == "type":
            names = [str(name).lower() for name in ensure_list(value)]
            types = list(dict.fromkeys(map(_TYPE_ALIASES.get, names)))
            if types and None not in types and value is not None:
                schema[key] = types[0] if len(types) == 1 else types
        elif (
            key in ("default", "const")
            or (key in _STRING_KEYWORDS and isinstance(value, str) and value)
            or (key in _FLAG_KEYWORDS and value is True)
            or (key in _SIZE_KEYWORDS and type(value) is int and 0 <= value < 2**53)
            or (key in _BOUND_KEYWORDS and type(value) in (int, float) and abs(value) < 1e308)
            or (key == "multipleOf" and type(value) is int and value > 0)
        ):
            schema[key] = value
        elif key == "example" and isinstance(value, str | int | float) and len(str(value)) <= 100:
            schema["examples"] = [value]
    pattern = _normalize_pattern(get_typed(node, "pattern", str))
    if pattern and _is_valid_pattern(pattern):
        schema["pattern"] = pattern
    for bound, exclusive in ("minimum", "exclusiveMinimum"), ("maximum", "exclusiveMaximum"):
        if node.get(exclusive) is True and bound in schema:
            schema[exclusive] = schema.pop(bound)
    if node.get("type") == "file":
        schema["format"] = "binary"
    if node.get("format") == "int-or-string" or node.get("x-kubernetes-int-or-string") is True:
        null_types = ["null"] if "null" in ensure_list(schema.get("type")) else []
        schema["type"] = ["integer", "string", *null_types]
    if choices := _convert_enum(get_typed(node, "enum", list), schema.get("type")):
        schema["enum"] = choices
    for key in schema.keys() & {"default", "const", "enum"}:
        if isinstance(schema[key], dict | list):
            # In data, `$ref` is an ordinary key. Encoders reject the resolver's `str` subclass.
            schema[key] = json.loads(json.dumps(schema[key]))
    return schema


def _normalize_pattern(pattern: str) -> str:
    """Convert a JavaScript literal such as `/^[a-z]+$/i` to a plain pattern."""
    if literal := re.fullmatch(r"/(\^.*|.*\$)/([a-z]*)", pattern):
        return f"(?i){literal[1]}" if "i" in literal[2] else literal[1]
    return pattern


def _convert_enum(values: list[Any], schema_type: Any) -> list[Any]:
    """Coerce an `enum` to the declared type. Drop it if none of its values has that type."""
    if schema_type == "string":
        return [v if v is None or isinstance(v, str) else json.dumps(v) for v in values]
    if not isinstance(schema_type, str):
        return values
    compatible = ("integer", "number") if schema_type in ("integer", "number") else (schema_type,)
    return values if any(get_json_type(value) in compatible for value in values) else []


def _make_nullable(schema: Schema) -> Schema:
    if not schema.keys().isdisjoint(("$ref", "allOf", "anyOf", "const", "not")):
        annotations: Schema = {k: schema.pop(k) for k in ("description", "readOnly") if k in schema}
        return {"anyOf": [schema, {"type": "null"}], **annotations}
    if types := ensure_list(schema.get("type", [])):
        schema["type"] = types if "null" in types else [*types, "null"]
    if None not in schema.get("enum", [None]):
        schema["enum"] = [*schema["enum"], None]
    return schema


@lru_cache(maxsize=1024)
def _is_valid_pattern(pattern: str) -> bool:
    try:
        jsonschema_rs.validator_for({"pattern": pattern})
    except ValueError:
        return False
    return True
