"""Build the HTTP request for a call of an operation, and decode its response."""

import re
from collections.abc import Iterable, Iterator, Mapping
from contextlib import suppress
from dataclasses import dataclass
from functools import cached_property
from typing import Any
from urllib.parse import urlsplit

from fsm_tooluse._core.context import ToolContext
from fsm_tooluse._core.errors import create_rejection_error
from fsm_tooluse._core.response import Response
from fsm_tooluse._tools.result_paths import MISSING
from fsm_tooluse.catalog._openapi.api_spec import (
    PLACEHOLDER,
    ApiOperation,
    get_typed,
    is_json,
    normalize_media_type,
)
from fsm_tooluse.catalog._openapi.argument_mapping import OperationParameters
from fsm_tooluse.http._encoding import decode_json_body
from fsm_tooluse.http._endpoint import OutgoingRequest
from fsm_tooluse.http._origins import may_share_credentials, split_http_origin

_TEXT_MEDIA_TYPE = re.compile(r"^text/|(xml|yaml|javascript|ndjson|jsonl|urlencoded)$")


@dataclass
class OperationCodec:
    operation: ApiOperation
    parameters: OperationParameters
    base_url: str | None  # Overrides the document's servers.
    server_variables: Mapping[str, Any]
    static_cookies: list[str]  # `name=value` pairs sent with every request.
    has_credentials: bool = False

    def build_request(self, call: ToolContext) -> OutgoingRequest:
        mapping = self.parameters.get_mapping()
        origin, path_prefix, static_query = self._server
        headers = self._accept_header | mapping.build_headers(call.arguments)
        query = static_query + mapping.build_query(call.arguments)
        if cookies := self.static_cookies + mapping.build_cookies(call.arguments):
            headers["Cookie"] = "; ".join(cookies)
        body = None
        if mapping.body_encoder and (value := mapping.build_body(call.arguments)) is not MISSING:
            headers["Content-Type"], body = mapping.body_encoder.encode(value)
        url = origin + path_prefix + mapping.build_path(call.arguments)
        return OutgoingRequest(url, "&".join(query), headers, body)

    def decode_response(self, response: Response) -> Any:
        """Return JSON, text or bytes by Content-Type, because documented types are often wrong."""
        media_type = normalize_media_type(response.headers.get("content-type", ""))
        documented = self.operation.response_types
        expects_json = any(map(is_json, documented))
        must_have_body = self.operation.method == "GET" and response.status == 200
        if not response.body and not (must_have_body and is_json(media_type)):
            return None
        # HTML from a JSON-only operation is a proxy's error page, unless it parses as JSON.
        is_json_only = expects_json and all(map(is_json, documented))
        if is_json(media_type) or (media_type == "text/html" and is_json_only):
            return decode_json_body(response)
        is_generic = media_type in ("", "text/plain")
        if is_generic and media_type not in map(normalize_media_type, documented):
            with suppress(ValueError, LookupError):
                return (
                    decode_json_body(response) if expects_json or not documented else response.text
                )
        return response.text if is_generic or _TEXT_MEDIA_TYPE.search(media_type) else response.body

    @cached_property
    def _accept_header(self) -> dict[str, str]:
        types = [t for t in self.operation.response_types if is_json(t) and "*" not in t]
        # The wildcard avoids a 406 if the documented type is wrong.
        return {"Accept": f"{types[0]}, */*;q=0.1"} if types and types[0].isascii() else {}

    @cached_property
    def _server(self) -> tuple[str, str, list[str]]:
        """The origin, the path prefix and the constant query pairs."""
        operation = self.operation
        servers = [] if self.base_url else operation.get_servers()
        urls = [self.base_url] if self.base_url else list(map(self._expand_server_url, servers))
        for origin, target in _split_absolute_urls(urls):
            if self.has_credentials and not self.base_url:
                self._require_api_origin(origin)
            path, _, query = target.partition("?")
            return origin, path.rstrip("/"), [q for q in (query, *operation.static_query) if q]
        url_list = f" ({', '.join(urls)})" if urls else ""
        raise create_rejection_error(
            "missing_base_url",
            f"{operation.spec.document.name} has no absolute server URL{url_list}: "
            "set base_url, in openapi_tools(...) or in the openapi entry of a catalog",
        )

    def _require_api_origin(self, origin: str) -> None:
        """Stop one operation, deep in a document, from sending the credentials to another party."""
        spec = self.operation.spec
        urls = map(self._expand_server_url, spec.main_servers)
        api_origins = [api_origin for api_origin, _ in _split_absolute_urls(urls)]
        if not any(_is_same_site(api_origin, origin) for api_origin in api_origins):
            raise create_rejection_error(
                "missing_base_url",
                f"{spec.document.name} sends this operation to {origin}, which is not the API's "
                "server: to send the credentials there, set the operation's base_url in overrides",
            )

    def _expand_server_url(self, server: dict[str, Any]) -> str:
        def substitute(placeholder: re.Match[str]) -> str:
            variable = get_typed(get_typed(server, "variables", dict), placeholder[1], dict)
            value = self.server_variables.get(placeholder[1], variable.get("default"))
            return placeholder[0] if value is None else str(value)

        return PLACEHOLDER.sub(substitute, server["url"].strip())


def _split_absolute_urls(urls: Iterable[str]) -> Iterator[tuple[str, str]]:
    for url in urls:
        if "{" not in url:
            with suppress(ValueError):
                yield split_http_origin(f"https:{url}" if url.startswith("//") else url)


def _is_same_site(api_origin: str, origin: str) -> bool:
    """Accept `api_origin`, and HTTPS on its domain: uploads.example.com for api.example.com."""
    domain = re.sub(r"^(?:api|www)\.(?=.+\.)", "", urlsplit(api_origin).hostname or "")
    is_subdomain = origin.startswith("https:") and origin.endswith((f".{domain}", f"//{domain}"))
    return is_subdomain or may_share_credentials(api_origin, origin)
