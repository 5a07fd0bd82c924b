"""Create one tool for each operation of an OpenAPI document."""

import fnmatch
import os
import re
from collections.abc import Iterable, Mapping
from functools import cached_property
from typing import Any, Unpack

from requests import Session

from fsm_tooluse._redaction import DEFAULT_MASKER
from fsm_tooluse._tools.documents import Document, read_document
from fsm_tooluse._tools.tool import Tool, ToolOptions, to_tuple
from fsm_tooluse._tools.validation_errors import format_suggestion
from fsm_tooluse.catalog._openapi.api_spec import (
    MULTIPART,
    PLACEHOLDER,
    ApiOperation,
    ApiSpec,
    normalize_media_type,
)
from fsm_tooluse.catalog._openapi.argument_mapping import (
    OperationParameters,
    make_unique_name,
    sanitize_name,
)
from fsm_tooluse.catalog._openapi.operation_codec import OperationCodec
from fsm_tooluse.catalog._openapi.references import UnsupportedOperationError
from fsm_tooluse.catalog._openapi.schema_converter import SchemaConverter
from fsm_tooluse.catalog._openapi.security import encode_credentials, select_credentials
from fsm_tooluse.catalog._options import CatalogEntry, merge_entries
from fsm_tooluse.http._auth import Auth
from fsm_tooluse.http._credentials import find_header_secrets, to_text
from fsm_tooluse.http._endpoint import MAX_BODY_BYTES, create_endpoint_tool
from fsm_tooluse.http._origins import split_http_origin

type NameFilter = str | Iterable[str] | None


def openapi_tools(
    path: str | os.PathLike[str],
    *,
    base_url: str | None = None,
    server_variables: Mapping[str, Any] | None = None,
    credentials: Mapping[str, Any] | None = None,
    tags: NameFilter = None,
    names: NameFilter = None,
    exclude: NameFilter = None,
    prefix: str = "",
    overrides: Mapping[str, Mapping[str, Any]] | None = None,
    headers: Mapping[str, Any] | None = None,
    query: Mapping[str, Any] | None = None,
    auth: Auth = None,
    session: Session | None = None,
    idempotency_header: str | None = None,
    max_body: int = MAX_BODY_BYTES,
    **options: Unpack[ToolOptions],
) -> list[Tool]:
    """Create a tool for each operation in an OpenAPI 3 or Swagger 2.0 file, JSON or YAML.

    A repeated tool name gets the suffix `_2`, and an unknown method is a write. A parameter that
    `headers`, `query` or `credentials` supplies is not an argument, nor is a header such as
    `Accept` or `Authorization`. A `readOnly` property is never required. A name that ends in `[]`
    takes a list, and `int-or-string` values are sent unchanged. A path value stays inside one
    segment, unless the document says otherwise with `{+name}`, `{name=shelves/*}`, `allowReserved`,
    `x-multi-segment` or `x-ms-skip-url-encoding`; `.` and `..` are always refused.

    An `apiKey` credential includes any required prefix. If the document defines security schemes
    but never applies them, every operation gets the credentials. A request without its credentials
    is still sent. HTML where the document declares only JSON fails with `bad_body`.

    Args:
        base_url: Replaces the document's server URL, including its path.
        server_variables: Values for the `{names}` in the document's server URL.
        credentials: A key, a token or `(user, password)` for each security scheme name. Each is
            sent only with the operations that require it.
        tags: Include the operations that have one of these tags.
        names: Include the operations with these names, in which `*` matches anything.
        exclude: Exclude the operations with these names.
        prefix: Prepended to each tool name, to avoid collisions between APIs.
        overrides: Options for some operations, by name or pattern.
        idempotency_header: For the operations that declare this header; if none does, for all.

    The other options are those of `http_tool`, and apply to every tool.

    Raises:
        ValueError: The file is not an OpenAPI document, or an option has an unknown name in it.
    """
    factory = OperationToolFactory(read_document(path, unique_keys=False))
    selected = factory.select_operations(tags=tags, names=names, exclude=exclude)
    shared_options: CatalogEntry = {
        "base_url": base_url,
        "server_variables": server_variables,
        "credentials": credentials,
        "headers": headers,
        "query": query,
        "auth": auth,
        "session": session,
        "idempotency_header": idempotency_header,
        "max_body": max_body,
        **options,
    }
    entries = dict.fromkeys(selected, shared_options)
    for pattern, override in (overrides or {}).items():
        factory.apply_override(entries, pattern, override)
    return [factory.create_tool(name, prefix, **entry) for name, entry in entries.items()]


class OperationToolFactory:
    """Indexes a document's operations by tool name, and creates their tools."""

    def __init__(self, document: Document) -> None:
        self._spec = ApiSpec(document)
        self.operations = _index_by_tool_name(self._spec.operations)
        self._converter = SchemaConverter(self._spec)
        self._operations_by_header: dict[str, set[str]] = {}

    def select_operations(
        self, *, tags: NameFilter = None, names: NameFilter = None, exclude: NameFilter = None
    ) -> list[str]:
        """Return the names of the operations that pass every filter, in document order."""
        selected = set(self.operations) if names is None else self._match_names(names)
        selected -= self._match_names(exclude or ())
        if tags is not None:
            known_tags = {tag for operation in self.operations.values() for tag in operation.tags}
            requested_tags = set(to_tuple(tags))
            if unknown_tags := requested_tags - known_tags:
                raise self._create_lookup_error("tag", min(unknown_tags), known_tags)
            selected = {n for n in selected if requested_tags.intersection(self.operations[n].tags)}
        return [name for name in self.operations if name in selected]

    def apply_override(
        self, entries: dict[str, CatalogEntry], pattern: str, options: Mapping[str, Any]
    ) -> None:
        """Merge `options` into the entry of each operation that matches `pattern`."""
        for name in entries.keys() & self._match_names(pattern):
            entries[name] = merge_entries(entries[name], dict(options))

    def create_tool(
        self,
        operation_name: str,
        prefix: str,
        *,
        base_url: str | None = None,
        server_variables: Mapping[str, Any] | None = None,
        credentials: Mapping[str, Any] | None = None,
        headers: Mapping[str, Any] | None = None,
        query: Mapping[str, Any] | None = None,
        idempotency_header: str | None = None,
        **options: Any,
    ) -> Tool:
        operation = self.operations[operation_name]
        self._validate_server_options(base_url, server_variables or {})
        encoded = encode_credentials(self._spec, select_credentials(operation, credentials or {}))
        headers = {**encoded.headers, **(headers or {})}
        query = {**encoded.query, **(query or {})}
        # A Cookie header is merged with the cookie parameters, so that it does not replace them.
        user_cookies = [to_text(headers.pop(n)) for n in list(headers) if n.lower() == "cookie"]
        cookies = user_cookies + [f"{name}={value}" for name, value in encoded.cookies.items()]
        if idempotency_header and not self._accepts_header(operation_name, idempotency_header):
            idempotency_header = None
        preset_keys = {
            *(("header", name.lower()) for name in [*headers, idempotency_header or ""]),
            *(("query", name) for name in query),
            *(("cookie", p.partition("=")[0].strip()) for text in cookies for p in text.split(";")),
        }
        type_header = next((name for name in headers if name.lower() == "content-type"), "")
        media_type = normalize_media_type(str(headers.get(type_header, "")))
        if media_type == MULTIPART:
            del headers[type_header]  # The encoder's header includes the boundary.
        parameters = OperationParameters(operation, self._converter, preset_keys, media_type)
        codec = OperationCodec(operation, parameters, base_url, server_variables or {}, cookies)
        defaults = {"name": prefix + operation_name, "description": operation.description}
        tool = create_endpoint_tool(
            operation.method,
            codec.build_request,
            parameters,
            base_url=base_url or "",
            headers=headers,
            query=query,
            idempotency_header=idempotency_header,
            **{**defaults, "expect": codec.decode_response, **options},
        )
        tool.conceal(*encoded.secrets)
        tool.conceal(*find_header_secrets((("cookie", c) for c in user_cookies), DEFAULT_MASKER))
        # Reading `tool.masker` would build the schema, which is deferred until first use.
        codec.has_credentials = bool(
            any(tool.credentials) or options.get("auth") or options.get("session")
        )
        return tool

    def _create_lookup_error(self, noun: str, name: str, known: Iterable[str]) -> ValueError:
        hint = format_suggestion(name, known)
        return ValueError(f"{self._spec.document.name} has no {noun} {name!r}{hint}")

    def _match_names(self, patterns: Iterable[str]) -> set[str]:
        matches = set()
        for pattern in to_tuple(patterns):
            # A pattern may use the original operationId, such as `repos/get`.
            glob = _convert_to_tool_name(pattern)
            names = [glob] if glob in self.operations else fnmatch.filter(self.operations, glob)
            if not names:
                raise self._create_lookup_error("operation", pattern, self.operations)
            matches.update(names)
        return matches

    def _validate_server_options(self, base_url: str | None, variables: Mapping[str, Any]) -> None:
        if base_url is not None:
            try:
                split_http_origin(base_url)
            except ValueError as error:
                raise ValueError(f"base_url: {error}") from None
            if "{" in base_url:
                raise ValueError("base_url cannot contain {placeholders}; substitute their values")
        for name in variables:
            if name not in self._server_variables:
                raise self._create_lookup_error("server variable", name, self._server_variables)

    @cached_property
    def _server_variables(self) -> set[str]:
        urls = {s["url"] for operation in self.operations.values() for s in operation.get_servers()}
        return {name for url in urls for name in PLACEHOLDER.findall(url)}

    def _accepts_header(self, operation_name: str, header: str) -> bool:
        """Return True if the operation declares `header`, or if no operation does."""
        if header not in self._operations_by_header:
            names = {n for n in self.operations if _declares_header(self.operations[n], header)}
            self._operations_by_header[header] = names
        names = self._operations_by_header[header]
        return not names or operation_name in names


def _index_by_tool_name(operations: list[ApiOperation]) -> dict[str, ApiOperation]:
    """Name each operation by its `operationId`, or else by its method and path."""
    operation_ids = [str(operation.node.get("operationId") or "") for operation in operations]
    names = [_convert_to_tool_name(text.replace("*", "")) for text in operation_ids]
    index: dict[str, ApiOperation] = {}
    used_names = set(names)
    for operation, name in zip(operations, names, strict=True):
        if not name or name in index:
            path = re.sub(r"[_.-]+", "_", sanitize_name(PLACEHOLDER.sub(r"by_\1", operation.path)))
            stem = name or f"{operation.method.lower()}_{path or 'root'}"
            used_names.add(name := make_unique_name(stem, used_names))
        index[name] = operation
    return index


def _convert_to_tool_name(operation_id: str) -> str:
    name = re.sub(r"[^\w.*-]+", "_", operation_id)
    return name if name == operation_id else name.strip("_")


def _declares_header(operation: ApiOperation, header: str) -> bool:
    try:
        return any(p.key == ("header", header.lower()) for p in operation.get_parameters())
    except UnsupportedOperationError:
        return False
