"""A uniform view of Swagger 2.0 and OpenAPI 3 documents.

Published documents are often invalid, so the type of every value is checked. An error that affects
a request disables one operation, not the whole document.
"""

import re
import warnings
from collections.abc import Iterator
from contextlib import suppress
from dataclasses import dataclass, field, replace
from functools import cached_property
from typing import Any

from requests.utils import requote_uri

from fsm_tooluse._tools.documents import Document
from fsm_tooluse.catalog._openapi.references import ReferenceResolver, UnsupportedOperationError

type SpecNode = dict[str, Any]

PLACEHOLDER = re.compile(r"\{([^{}]+)\}")
FORM = "application/x-www-form-urlencoded"
MULTIPART = "multipart/form-data"
JSON_PATCH = "application/json-patch+json"

_METHODS = ("get", "put", "post", "delete", "options", "head", "patch", "trace", "query")
_METHOD_NAME = re.compile(r"[A-Za-z][A-Za-z-]*")
_DEFAULT_STYLES = {
    "path": "simple",
    "query": "form",
    "querystring": "",
    "header": "simple",
    "cookie": "form",
}
_COLLECTION_STYLES = {"ssv": "spaceDelimited", "tsv": "tabDelimited", "pipes": "pipeDelimited"}
# The tool sets these headers, so they are never arguments.
_RESERVED_HEADERS = {
    *("accept", "authorization", "connection", "host"),
    *("content-length", "content-type", "transfer-encoding"),
}
# Placeholder syntaxes that generators emit: `{id}`, `{+name}`, `{name=shelves/*}`, `{id:[0-9]{3}}`.
_ROUTE_PLACEHOLDER = re.compile(r"\{(?![?&])(\+?[^{}/=:]+)(?:[=:]((?:[^{}]|\{[^{}]*\})*))?\}")
_ALLOW_RESERVED_KEYS = ("allowReserved", "x-ms-skip-url-encoding", "x-multi-segment")
_STYLE_KEYS = {"style", "explode", "allowReserved"}


@dataclass(frozen=True)
class ApiParameter:
    """A parameter, or a form field. Without a `style`, a value is serialized as `media_type`.

    Attributes:
        encodings: For a `querystring` parameter, the Encoding Object of each property.
        part_headers: For a multipart field, the headers that have a constant value.
    """

    name: str
    location: str
    schema: Any = None
    required: bool = False
    description: str = ""
    style: str = "form"
    explode: bool = True
    allows_reserved: bool = False
    media_type: str = ""
    encodings: dict[str, ApiParameter] = field(default_factory=dict)
    part_headers: dict[str, str] = field(default_factory=dict)

    @property
    def key(self) -> tuple[str, str]:
        return self.location, self.name.lower() if self.location == "header" else self.name


@dataclass(frozen=True)
class ApiRequestBody:
    media_type: str
    schema: Any
    required: bool
    description: str = ""
    encodings: dict[str, ApiParameter] = field(default_factory=dict)
    json_patch: ApiRequestBody | None = None  # The same body as a JSON Patch, if that is offered.


def get_typed(node: Any, key: str, expected_type: type) -> Any:
    """Return `node[key]`, or an empty `expected_type` if it is absent or has another type."""
    value = node.get(key) if isinstance(node, dict) else None
    return value if isinstance(value, expected_type) else expected_type()


def normalize_media_type(media_type: str) -> str:
    return media_type.partition(";")[0].strip().lower()


def is_json(media_type: str) -> bool:
    return normalize_media_type(media_type).endswith(("/json", "+json"))


def is_json_sequence(media_type: str) -> bool:
    return normalize_media_type(media_type).endswith(("/jsonl", "ndjson", "json-seq"))


def is_openapi(value: Any) -> bool:
    """Distinguish an OpenAPI document from a catalog, whose `openapi` key is a list."""
    return isinstance(value, dict) and any(
        isinstance(value.get(key), str | int | float) and not {"info", "paths"}.isdisjoint(value)
        for key in ("openapi", "swagger")
    )


class ApiSpec:
    def __init__(self, document: Document) -> None:
        if not is_openapi(document.value):
            reason = 'it needs "openapi" or "swagger", and "paths"'
            raise ValueError(f"{document.name} is not an OpenAPI document: {reason}")
        self.document = document
        self.root: SpecNode = document.value
        self.version = str(self.root.get("openapi", self.root.get("swagger")))
        if not self.version.startswith(("2", "3")):
            raise ValueError(f"{document.name} has version {self.version}; expected 2.0 or 3.x")
        self.is_swagger = self.version.startswith("2")
        self.references = ReferenceResolver(document)
        try:
            self._paths = self.get_resolved(self.root, "paths", dict)
        except UnsupportedOperationError as error:
            raise ValueError(str(error)) from None

    def is_at_least(self, version: str) -> bool:
        return self.version >= version

    @cached_property
    def security_schemes(self) -> SpecNode:
        try:
            components = self.get_resolved(self.root, "components", dict)
            schemes: SpecNode = self.get_resolved(components, "securitySchemes", dict)
            return schemes or self.get_resolved(self.root, "securityDefinitions", dict)
        except UnsupportedOperationError as error:
            warnings.warn(f"the security schemes are ignored: {error}", stacklevel=2)
            return {}

    @cached_property
    def has_operation_security(self) -> bool:
        return any(get_typed(operation.node, "security", list) for operation in self.operations)

    @cached_property
    def main_servers(self) -> list[SpecNode]:
        """The document's own servers, or else those of the first operation that has any."""
        root_operation = ApiOperation(self, "GET", "/", {}, {})
        candidates = (operation.get_servers() for operation in [root_operation, *self.operations])
        return next(filter(None, candidates), [])

    def dereference(self, node: Any) -> SpecNode:
        """Return the object that `node` is or references, or an empty one."""
        target = self.references.follow_references(node)
        return target if isinstance(target, dict) else {}

    def get_resolved(self, node: SpecNode, key: str, expected_type: type) -> Any:
        """Like `get_typed`, for a value that may be a `$ref`."""
        value = self.references.follow_references(node.get(key))
        return value if isinstance(value, expected_type) else expected_type()

    @cached_property
    def operations(self) -> list[ApiOperation]:
        operations: list[ApiOperation] = []
        for path, path_item in self._paths.items():
            try:
                if not path.startswith("x-"):
                    operations += self._iterate_operations(path, self.dereference(path_item))
            except UnsupportedOperationError as error:
                warnings.warn(f"{path} has no tools: {error}", stacklevel=2)
        return operations

    def _iterate_operations(self, path: str, path_item: SpecNode) -> Iterator[ApiOperation]:
        nodes = [(method, node) for method, node in path_item.items() if method.lower() in _METHODS]
        nodes += self.get_resolved(path_item, "additionalOperations", dict).items()
        for method, node in nodes:
            if not _METHOD_NAME.fullmatch(method):
                reason = "a method name can contain only letters and hyphens"
                message = f"{self.document.name}: {method!r} of {path} has no tool: {reason}"
                warnings.warn(message, stacklevel=2)
            elif isinstance(node, dict):
                # An unresolved operation is still listed. Its accessors raise the error again.
                with suppress(UnsupportedOperationError):
                    node = self.dereference(node)
                yield ApiOperation(self, method.upper(), path, path_item, node)


@dataclass(frozen=True)
class ApiOperation:
    """One HTTP method of one path. Its accessors may raise UnsupportedOperationError."""

    spec: ApiSpec
    method: str
    path: str
    path_item: SpecNode
    node: SpecNode

    @property
    def path_template(self) -> str:
        """The path without its query, with each parameter as `{name}`."""
        path = "/" + re.split(r"\{?\?", self._route)[0].removeprefix("/")
        names = {name for location, name in self._get_parameter_nodes() if location == "path"}
        # `:name` is a placeholder only if the parameter is declared.
        return re.sub(r"(?<=/):(\w+)", lambda m: f"{{{m[1]}}}" if m[1] in names else m[0], path)

    @property
    def static_query(self) -> list[str]:
        """The constant `name=value` pairs of a query that is embedded in the path."""
        pairs = self._route.partition("?")[2].split("&")
        return [requote_uri(pair) for pair in pairs if pair and not {"{", "}"} & set(pair)]

    @property
    def _route(self) -> str:
        route = _ROUTE_PLACEHOLDER.sub(lambda match: f"{{{match[1].strip('+* ')}}}", self.path)
        return route.partition("#")[0]  # Some documents add a fragment to list a path twice.

    @property
    def tags(self) -> list[str]:
        tags = get_typed(self.node, "tags", list) or [get_typed(self.node, "tags", str)]
        return [str(tag) for tag in tags if tag]

    @property
    def description(self) -> str:
        for node in self.node, self.path_item:
            texts = [get_typed(node, key, str).strip() for key in ("summary", "description")]
            if any(texts):
                break
        summary, details = texts
        text = details if details.startswith(summary) else f"{summary}\n\n{details}".rstrip()
        text = text or f"{self.method} {self.path}"
        return f"Deprecated. {text}" if self.node.get("deprecated") is True else text

    def get_parameters(self) -> list[ApiParameter]:
        """Return the path, query, querystring, header and cookie parameters, in that order."""
        nodes = self._get_parameter_nodes()
        placeholders = _ROUTE_PLACEHOLDER.finditer(self.path)
        multi_segment = {m[1].strip("+* ") for m in placeholders if _is_multi_segment(m)}
        parameters = []
        for name in dict.fromkeys(PLACEHOLDER.findall(self.path_template)):
            parameter = self._parse_parameter(nodes.get(("path", name), {}), name, "path")
            allows_reserved = parameter.allows_reserved or name in multi_segment
            parameters.append(replace(parameter, allows_reserved=allows_reserved))
        for name, placeholder in re.findall(r"[?&]([^=&{}]+)=\{([^{}]+)\}", self._route):
            if node := nodes.get(("path", placeholder)):
                nodes.setdefault(("query", name), node | {"name": name, "required": True})
        for (location, name), node in nodes.items():
            if location in ("query", "querystring", "header", "cookie"):
                if location != "header" or name not in _RESERVED_HEADERS:
                    parameters.append(
                        self._parse_parameter(node, str(node.get("name") or location), location)
                    )
            elif location not in ("path", "body", "formdata"):
                reason = f"{name} has unknown location {location!r}"
                if node.get("required"):
                    raise UnsupportedOperationError(reason)
                operation = f"{self.spec.document.name}: {self.method} {self.path}"
                warnings.warn(f"{operation} ignores a parameter: {reason}", stacklevel=2)
        return sorted(parameters, key=lambda p: list(_DEFAULT_STYLES).index(p.location))

    def get_request_body(self, preferred_type: str = "") -> ApiRequestBody | None:
        """Return the body in `preferred_type`, or else in the type that preserves values best."""
        node = self.spec.dereference(self.spec.dereference(self.node).get("requestBody"))
        if content := self.spec.get_resolved(node, "content", dict):
            return self._select_body(node, content, preferred_type)
        return self._get_swagger_body(preferred_type)

    @cached_property
    def response_types(self) -> list[str]:
        """The media types of the successful responses."""
        if self.spec.is_swagger:
            return self._get_swagger_media_types("produces")
        try:
            responses = self.spec.get_resolved(self.node, "responses", dict)
            successes = [node for status, node in responses.items() if status.startswith("2")]
            nodes = map(self.spec.dereference, successes or [responses.get("default")])
            return list(dict.fromkeys(t for n in nodes for t in get_typed(n, "content", dict)))
        except UnsupportedOperationError:
            return []  # The request does not depend on them.

    def get_servers(self) -> list[SpecNode]:
        """Return the applicable servers as OpenAPI 3 Server Objects."""
        root = self.spec.root
        if host := get_typed(root, "host", str):
            schemes = get_typed(self.node, "schemes", list) or get_typed(root, "schemes", list)
            scheme = "http" if "http" in schemes and "https" not in schemes else "https"
            origin = (host if "://" in host else f"{scheme}://{host}").rstrip("/")
            return [{"url": f"{origin}/{get_typed(root, 'basePath', str).lstrip('/')}"}]
        try:
            owners = (self.node, self.path_item, root)
            levels = (self.spec.get_resolved(owner, "servers", list) for owner in owners)
            servers = map(self.spec.dereference, next(filter(None, levels), []))
            return [server for server in servers if get_typed(server, "url", str)]
        except UnsupportedOperationError as error:
            warnings.warn(f"the servers are ignored: {error}", stacklevel=2)
            return []

    def _get_parameter_nodes(self) -> dict[tuple[str, str], SpecNode]:
        """Index parameters by (location, name). The operation's override the path item's."""
        nodes = {}
        for owner in self.path_item, self.spec.dereference(self.node):
            declared = self.spec.get_resolved(owner, "parameters", list)
            for node in map(self.spec.dereference, declared):
                location = get_typed(node, "in", str).strip().lower()
                if (name := str(node.get("name") or "")) or location in ("body", "querystring"):
                    nodes[location, name.lower() if location == "header" else name] = node
        return nodes

    def _parse_parameter(self, node: SpecNode, name: str, location: str) -> ApiParameter:
        content = self.spec.get_resolved(node, "content", dict)
        media_type, media = next(iter(content.items()), ("", node))
        media = self.spec.dereference(media)
        # Swagger 2.0 puts schema keywords directly in the parameter object.
        inline_schema = {key: node[key] for key in node if key not in ("required", "description")}
        schema = get_typed(media, "schema", dict) or inline_schema
        if location == "path" and not node:
            schema = {"type": ["string", "integer"]}
        if self.spec.is_swagger or "collectionFormat" in node:
            collection_format = get_typed(node, "collectionFormat", str)
            style = _COLLECTION_STYLES.get(collection_format)
            is_repeated = collection_format == "multi" or (
                not collection_format and name.endswith("[]")
            )
            node = node | {"style": style, "explode": is_repeated}
        return replace(
            _create_parameter(node, name, location, media_type=media_type),
            schema=schema,
            required=location == "path" or _is_true(node.get("required")),
            description=get_typed(node, "description", str),
            encodings=self._parse_encodings(media_type, media),
        )

    def _select_body(
        self, node: SpecNode, content: SpecNode, preferred_type: str
    ) -> ApiRequestBody:
        """Parse the best entry of `content`, which maps media types to Media Type Objects."""
        offered = {normalize_media_type(media_type): media_type for media_type in reversed(content)}
        if media_type := offered.get(normalize_media_type(preferred_type)):
            content = {media_type: content[media_type]}
        media_type = min(content, key=_rank_media_type)
        body = self._parse_body(node, media_type, content[media_type])
        if self.method == "PATCH" and (patch_type := offered.get(JSON_PATCH)) in content:
            return replace(body, json_patch=self._parse_body(node, patch_type, content[patch_type]))
        return body

    def _parse_body(self, node: SpecNode, media_type: str, media: Any) -> ApiRequestBody:
        media = self.spec.dereference(media)
        schema = media.get("schema")
        if schema is None and "itemSchema" in media and is_json_sequence(media_type):
            schema = {"type": "array", "items": media["itemSchema"]}
        required = _is_true(node.get("required"))
        description = get_typed(node, "description", str)
        encodings = self._parse_encodings(media_type, media)
        return ApiRequestBody(media_type, schema, required, description, encodings)

    def _parse_encodings(self, media_type: str, media: SpecNode) -> dict[str, ApiParameter]:
        is_multipart = normalize_media_type(media_type) == MULTIPART
        nodes = self.spec.get_resolved(media, "encoding", dict).items()
        return {
            name: self._parse_encoding(self.spec.dereference(node), name, is_multipart)
            for name, node in nodes
        }

    def _parse_encoding(self, node: SpecNode, name: str, is_multipart: bool) -> ApiParameter:
        content_type = get_typed(node, "contentType", str)
        encoding = _create_parameter(node, name, "query", media_type="")
        has_style = not _STYLE_KEYS.isdisjoint(node)
        if not self.spec.is_at_least("3.1"):
            # 3.0 defines no style for multipart, and no precedence over `contentType`. Documents
            # still use `deepObject` and `explode: false` there.
            is_default = encoding.style == "form" and encoding.explode
            has_style &= not is_json(content_type) and not (is_multipart and is_default)
        if not has_style:
            # Since 3.2, `contentType` describes each item of an array, not the whole array.
            explode = self.spec.is_at_least("3.2") or not is_json(content_type)
            encoding = replace(encoding, style="", explode=explode, media_type=content_type)
        return replace(encoding, part_headers=self._parse_part_headers(node))

    def _parse_part_headers(self, encoding: SpecNode) -> dict[str, str]:
        headers = {}
        for name, node in self.spec.get_resolved(encoding, "headers", dict).items():
            schema = self.spec.get_resolved(self.spec.dereference(node), "schema", dict)
            values = [schema["const"]] if "const" in schema else get_typed(schema, "enum", list)
            is_constant = len(values) == 1 and type(values[0]) in (str, int)
            if is_constant and name.lower() not in ("content-type", "content-disposition"):
                headers[name] = str(values[0])
        return headers

    def _get_swagger_body(self, preferred_type: str) -> ApiRequestBody | None:
        nodes = self._get_parameter_nodes()
        consumes = self._get_swagger_media_types("consumes")
        for (location, _), node in reversed(nodes.items()):
            if location == "body":
                content = {
                    t: {"schema": node.get("schema")} for t in consumes or ["application/json"]
                }
                return self._select_body(node, content, preferred_type)
        fields = {
            name: self._parse_parameter(node, name, "query")
            for (location, name), node in nodes.items()
            if location == "formdata"
        }
        if not fields:
            return None
        required_names = [name for name, parameter in fields.items() if parameter.required]
        properties = {name: p.schema | {"description": p.description} for name, p in fields.items()}
        form_types = set(map(normalize_media_type, consumes)) & {FORM, MULTIPART}
        has_file = any(parameter.schema.get("type") == "file" for parameter in fields.values())
        media_type = MULTIPART if has_file or form_types == {MULTIPART} else FORM
        schema = {"type": "object", "properties": properties, "required": required_names}
        return ApiRequestBody(media_type, schema, bool(required_names), encodings=fields)

    def _get_swagger_media_types(self, key: str) -> list[str]:
        media_types = get_typed(self.node, key, list) or get_typed(self.spec.root, key, list)
        return [media_type for media_type in media_types if isinstance(media_type, str)]


def _create_parameter(node: SpecNode, name: str, location: str, *, media_type: str) -> ApiParameter:
    """Create a parameter with the serialization options of a Parameter or Encoding Object."""
    style = get_typed(node, "style", str) or _DEFAULT_STYLES[location]
    return ApiParameter(
        name,
        location,
        style=style,
        explode=_is_true(node.get("explode", style in ("form", "cookie"))),
        allows_reserved=any(_is_true(node.get(key)) for key in _ALLOW_RESERVED_KEYS),
        media_type=media_type,
    )


def _is_multi_segment(placeholder: re.Match[str]) -> bool:
    name, pattern = placeholder.groups("")
    return name != name.strip("+*") or pattern in ("path", "**", ".*", ".+") or "/*" in pattern


def _is_true(value: Any) -> bool:
    return value in (True, "true")


def _rank_media_type(media_type: str) -> list[bool]:
    """Return a sort key: JSON first, then form, multipart, a wildcard and plain text."""
    name = normalize_media_type(media_type)
    # A JSON Patch is a list of operations, so an object needs any other JSON type.
    is_plain_json = is_json(name) and name != JSON_PATCH and "*" not in name
    json_matches = (name == "application/json", is_plain_json, is_json(name))
    matches = (name == FORM, name == MULTIPART, "*" in name, name.startswith("text/plain"))
    return [not match for match in (*json_matches, *matches)]
