"""Derive the fields of a request body, and encode it.

- PATCH: a list of operations is sent as `application/json-patch+json`. An object is sent as
  `application/json`, or else as the first other JSON type, such as a merge patch.
- Form: an object is one JSON field, and a list repeats its field, unless `encoding` sets `style`,
  `explode` or `allowReserved`.
- Multipart: parts follow the document's order, and retries send identical bytes. An untyped
  property accepts a file. From 3.1, its text is a file too, unless the property has a `title`, as
  FastAPI's text fields do.
- JSON Lines, NDJSON and `json-seq`: one record for each item of an array schema or `itemSchema`.
"""

from collections.abc import Callable
from dataclasses import dataclass, field
from typing import Any

from fsm_tooluse._tools.schema_view import Schema, SchemaView
from fsm_tooluse.catalog._openapi.api_spec import (
    FORM,
    MULTIPART,
    ApiRequestBody,
    is_json,
    is_json_sequence,
    normalize_media_type,
)
from fsm_tooluse.catalog._openapi.files import (
    FILE_SCHEMA,
    OCTET_STREAM,
    decode_file_content,
    is_file_schema,
)
from fsm_tooluse.catalog._openapi.multipart import MultipartEncoder
from fsm_tooluse.catalog._openapi.references import UnsupportedOperationError
from fsm_tooluse.catalog._openapi.schema_converter import SchemaConverter
from fsm_tooluse.catalog._openapi.styles import serialize_form
from fsm_tooluse.http._encoding import encode_json_body

_FILE_MEDIA_RANGES = ("image/*", "audio/*", "video/*")
_JSON_PATCH_SCHEMA: Schema = {
    "type": "array",
    "description": "A JSON Patch (RFC 6902).",
    "items": {
        "type": "object",
        "properties": {
            "op": {"enum": ["add", "remove", "replace", "move", "copy", "test"]},
            "path": {"type": "string"},
            "from": {"type": "string"},
            "value": {},
        },
        "required": ["op", "path"],
    },
}


@dataclass
class BodyFields:
    """The properties of a body whose schema is a plain object."""

    schemas: dict[str, Any] = field(default_factory=dict)
    required: list[str] = field(default_factory=list)
    additional_properties: Any = False


class BodyEncoder:
    """Encodes one operation's body. The constructor raises UnsupportedOperationError.

    Attributes:
        fields: The body's properties, if each can be a separate argument.
        schema: Otherwise, the schema of the single argument for the entire body.
        encode: Returns the content type and the bytes for a value.
    """

    def __init__(self, body: ApiRequestBody, converter: SchemaConverter) -> None:
        self.body = body
        self.schema = converter.convert(body.schema)
        view = converter.create_view(self.schema)
        is_file = (
            is_file_schema(view) or normalize_media_type(body.media_type) in _FILE_MEDIA_RANGES
        )
        self.media_type = _resolve_media_range(body.media_type, is_file)
        base_type = normalize_media_type(self.media_type)

        self.fields = None
        self.encode: Callable[[Any], tuple[str, bytes]]
        is_opaque = is_file or ("string" in view.types and not view.names)
        is_scalar = is_opaque or view.types.isdisjoint(("object", "array"))
        if is_json(base_type) and not is_file:
            self.encode = self._encode_json
            self.fields = _collect_fields(self.schema, converter)
            if body.json_patch and not self.fields:
                self._accept_json_patch(converter.convert(body.json_patch.schema), converter)
        elif is_json_sequence(base_type) and view.types == {"array"}:
            self.encode = self._encode_json_sequence
        elif base_type in (FORM, MULTIPART) and "object" in view.types and not is_file:
            self.encode = self._encode_form
            self.fields = _collect_fields(self.schema, converter)
            self.schema = {"type": "object", "allOf": [self.schema]}
            if base_type == MULTIPART:
                encoder = MultipartEncoder(body, self.schema, converter)
                self.encode = encoder.encode
                self._accept_files(encoder, view)
        elif base_type.startswith("text/") and is_scalar and not is_file:
            self.encode = self._encode_raw
            self.schema = {"type": "string"} | self.schema if is_opaque else self.schema
        elif is_opaque and not base_type.startswith("multipart/"):
            self.encode = self._encode_raw
            self.schema = FILE_SCHEMA
        else:
            raise UnsupportedOperationError(f"request bodies of type {base_type} are not supported")

    def _accept_json_patch(self, patch_schema: Schema, converter: SchemaConverter) -> None:
        # Kubernetes and others declare one object schema for every patch format.
        if converter.create_view(patch_schema).types - {"null"} != {"array"}:
            patch_schema = _JSON_PATCH_SCHEMA
        if patch_schema != self.schema:
            self.schema = {"anyOf": [self.schema, patch_schema]}

    def _accept_files(self, encoder: MultipartEncoder, view: SchemaView) -> None:
        """Replace the schema of each file property with that of a file argument."""
        if fields := self.fields:
            for name, schema in fields.schemas.items():
                fields.schemas[name] = encoder.convert_property_schema(name, schema)
            if isinstance(extra := fields.additional_properties, dict):
                fields.additional_properties = encoder.convert_property_schema("", extra)
        elif any(map(encoder.is_declared_file, ["", *view.names])):
            # The body's own schema would reject a file object, so its branches are merged.
            variants: dict[str, list[Schema]] = {}
            for node in view.nodes:
                for name, schema in node.get("properties", {}).items():
                    variants.setdefault(name, []).append(schema)
            self.schema = {
                "type": "object",
                "properties": {
                    name: encoder.convert_property_schema(name, {"anyOf": schemas})
                    for name, schemas in variants.items()
                },
                "additionalProperties": encoder.convert_property_schema("", {}),
                "required": sorted(view.required),
            }

    def _encode_json(self, value: Any) -> tuple[str, bytes]:
        media_type = self.media_type
        if self.body.json_patch and _is_json_patch(value):
            media_type = self.body.json_patch.media_type
        return media_type, encode_json_body(value)

    def _encode_json_sequence(self, items: list[Any]) -> tuple[str, bytes]:
        prefix = b"\x1e" if normalize_media_type(self.media_type).endswith("-seq") else b""
        return self.media_type, b"".join(prefix + encode_json_body(item) + b"\n" for item in items)

    def _encode_raw(self, value: Any) -> tuple[str, bytes]:
        media_type = self.media_type
        if isinstance(value, dict) and "*" in self.body.media_type:
            media_type = value.get("content_type", media_type)
        elif media_type.startswith("text/") and isinstance(value, str):
            media_type = f"{normalize_media_type(media_type)}; charset=utf-8"
        return media_type, decode_file_content(value)

    def _encode_form(self, value: dict[str, Any]) -> tuple[str, bytes]:
        return FORM, "&".join(serialize_form(self.body.encodings, value)).encode()


def _resolve_media_range(media_type: str, is_file: bool) -> str:
    """Return a concrete media type for a range such as `*/*`."""
    if "*" not in normalize_media_type(media_type):
        return media_type
    if normalize_media_type(media_type) == "text/*":
        return "text/plain"
    return OCTET_STREAM if is_file else "application/json"


def _is_json_patch(value: Any) -> bool:
    return isinstance(value, list) and all(isinstance(v, dict) and "op" in v for v in value)


def _collect_fields(schema: Schema, converter: SchemaConverter) -> BodyFields | None:
    """Collect an object's properties through `$ref` and `allOf`. Return None for other bodies."""
    fields = BodyFields()
    seen = set()
    pending = [schema]
    is_closed = False
    for node in pending:
        if id(node) in seen:
            continue
        seen.add(id(node))
        branches = [branch for branch in node.get("anyOf", ()) if branch.get("type") != "null"]
        pending += [converter.get_definition(node["$ref"])] if "$ref" in node else []
        pending += node.get("allOf", []) + (branches if len(branches) == 1 else [])
        for name, child in node.get("properties", {}).items():
            previous = fields.schemas.get(name, child)
            fields.schemas[name] = child if previous == child else {"allOf": [previous, child]}
        fields.required += node.get("required", ())
        additional = True if "patternProperties" in node else node.get("additionalProperties")
        is_closed |= additional is False
        if not fields.additional_properties:
            fields.additional_properties = True if additional == {} else additional or False
    view = converter.create_view(schema)
    # A flat argument list cannot represent `anyOf` branches that have their own properties.
    names = {name for node in view.nodes for name in node.get("properties", ())}
    if "object" not in view.types or names - fields.schemas.keys() or not (names or is_closed):
        return None
    for name in fields.required:
        fields.schemas.setdefault(name, {})
    return fields
