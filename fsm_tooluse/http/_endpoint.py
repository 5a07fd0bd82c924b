"""Runs the attempts of an HTTP tool: adds its headers, query and credentials, and sends.

`http_tool` and the OpenAPI importer each supply a function that builds the request for a call.
"""

import time
from collections.abc import Callable, Iterator, Mapping
from functools import lru_cache
from typing import Any, Literal, Unpack
lazy import asyncio

import msgspec
from requests import Session
from requests.utils import get_netrc_auth

from fsm_tooluse._core.classification import classify
from fsm_tooluse._core.context import ToolContext
from fsm_tooluse._core.errors import ToolError, create_rejection_error, create_timeout_error
from fsm_tooluse._core.response import Response
from fsm_tooluse._core.states import Effect
from fsm_tooluse._policy.retry import require_at_least
from fsm_tooluse._redaction import Masker, redact_exception
from fsm_tooluse._serialization.snapshot import take_snapshot
from fsm_tooluse._tools.parameters import Parameters
from fsm_tooluse._tools.tool import Tool, ToolOptions, WriteTarget, to_tuple
from fsm_tooluse._tools.validation_errors import InvalidValueError
from fsm_tooluse.http import _credentials as credentials
from fsm_tooluse.http._auth import Auth, Credentials, create_provider, format_headers, parse_auth
from fsm_tooluse.http._connections import HttpAttempt
from fsm_tooluse.http._encoding import (
    check_header,
    decode_json_body,
    encode_form,
    flatten_form,
)
from fsm_tooluse.http._exchange import Hop
from fsm_tooluse.http._origins import (
    may_share_credentials,
    parse_query,
    parse_userinfo,
    split_http_origin,
)
from fsm_tooluse.http._pages import get_page_url
from fsm_tooluse.http._transport import HttpTransport, import_async_backend
from fsm_tooluse.http._write_targets import RESOURCE_METHODS, create_resource_target

DEFAULT_TIMEOUT_SECONDS = 30.0
MAX_BODY_BYTES = 64 * 1024 * 1024

type ResponseFormat = Literal["json", "text", "bytes"]


class OutgoingRequest(msgspec.Struct):
    """The request for one call, without the tool's credentials.

    Attributes:
        url: Absolute and percent-encoded. It may include a query.
        query: Additional query parameters, percent-encoded: `a=1&b=2`.
        headers: Includes the body's Content-Type. The tool's own headers override these.
    """

    url: str
    query: str = ""
    headers: dict[str, str] = {}
    body: bytes | None = None


def infer_effect(method: str, has_idempotency_key: bool) -> Effect:
    if method in ("GET", "HEAD", "OPTIONS", "QUERY"):
        return "read"
    return "idempotent" if method in ("PUT", "DELETE") or has_idempotency_key else "write"


def create_endpoint_tool(
    method: str,
    build_request: Callable[[ToolContext], OutgoingRequest],
    parameters: Parameters,
    *,
    base_url: str = "",
    headers: Mapping[str, Any] | None = None,
    query: Mapping[str, Any] | None = None,
    auth: Auth = None,
    session: Session | None = None,
    expect: ResponseFormat | Callable[[Response], Any] = "json",
    idempotency_header: str | None = None,
    max_body: int = MAX_BODY_BYTES,
    **options: Unpack[ToolOptions],
) -> Tool:
    """Create a tool that sends `build_request(call)`. See `http_tool` for the other arguments.

    Args:
        build_request: Runs in each attempt, and must keep arguments out of the host. If it raises
            ValueError or InvalidValueError, the call fails with `invalid_arguments`.
        base_url: Used only to find credentials: userinfo, or a key in the path or query.
        expect: A format name, or a function that decodes a 2xx response.
        options: Must include `name`.
    """
    method = method.upper()
    if not (method.isascii() and method.replace("-", "").isalpha()):
        raise ValueError(f"{method!r} is not an HTTP method")
    require_at_least("max_body", max_body, 0)
    options["secrets"] = to_tuple(options.get("secrets") or ())
    options.setdefault("effect", infer_effect(method, idempotency_header is not None))
    options.setdefault("timeout", DEFAULT_TIMEOUT_SECONDS)

    auth = auth or parse_userinfo(base_url)
    config = _RequestConfig(headers or {}, query or {}, auth, Masker(options["secrets"]))
    if idempotency_header is not None:
        check_header(idempotency_header, "")
        if idempotency_header.lower() in map(str.lower, config.headers):
            raise ValueError(
                f"{idempotency_header} cannot be in headers too: all calls would share one key"
            )
    # A session reads .netrc itself.
    uses_netrc = not (session or auth or config.has_credentials)
    endpoint = _Endpoint(
        method,
        build_request,
        config,
        HttpTransport(session, max_body, [idempotency_header] if idempotency_header else []),
        idempotency_header,
        get_netrc_login=lru_cache(maxsize=100)(get_netrc_auth) if uses_netrc else None,
    )
    # A session or an AuthBase blocks, so the driver runs the whole attempt in a thread.
    is_blocking = (session or config.auth) and not (config.provider and config.provider.is_async)
    return Tool(
        endpoint.run_attempt,
        parameters,
        invoke_async=None if is_blocking else endpoint.arun_attempt,
        enforces_timeout=True,
        remote=True,
        keyed=idempotency_header is not None and infer_effect(method, False) == "write",
        decode=expect if callable(expect) else _create_decoder(expect, method),
        credentials={
            *config.secrets,
            *credentials.find_url_secrets(base_url, config.masker),
            *credentials.find_session_secrets(session, config.masker),
        },
        get_write_target=endpoint.get_write_target if method in RESOURCE_METHODS else None,
        renews_credentials=config.provider is not None,
        **options,
    )


class _RequestConfig:
    """The headers, query parameters and credentials that a tool adds to every request."""

    def __init__(
        self, headers: Mapping[str, Any], query: Mapping[str, Any], auth: Auth, masker: Masker
    ) -> None:
        self.masker = masker
        self.provider = create_provider(auth)
        static_auth = None if self.provider else auth
        auth_headers, self.auth = parse_auth(static_auth)
        self.headers = format_headers(headers) | auth_headers
        self.query = dict(query)
        self.encoded_query = encode_form(query)
        self.query_names = {name for name, _ in flatten_form(query)}
        self.has_credentials = any(map(masker.is_secret_name, [*self.headers, *query]))
        self.secrets = {
            *_find_secrets(static_auth, self.headers, masker),
            *credentials.find_query_secrets(flatten_form(query), masker),
            *take_snapshot([headers, query]).secrets,
        }


class _Endpoint(msgspec.Struct):
    method: str
    build_request: Callable[[ToolContext], OutgoingRequest]
    config: _RequestConfig
    transport: HttpTransport
    idempotency_header: str | None
    get_netrc_login: Callable[[str], tuple[str, str] | None] | None

    def run_attempt(self, call: ToolContext) -> Response:
        attempt = HttpAttempt.from_call(call)
        hop = self._build_first_hop(call)
        provider = self.config.provider
        try:
            auth = provider.get_credentials(call, attempt) if provider else self._read_netrc(hop)
            self._add_credentials(hop, auth, call)
        except Exception as exception:
            raise _create_auth_error(exception, call, attempt) from exception
        try:
            response = self.transport.fetch_response(hop, call, attempt)
        except Exception as exception:
            error = _create_exchange_error(exception, hop, call, attempt)
            raise error from error.__cause__
        if provider and response.status == 401:
            provider.invalidate_credentials(auth)
        return response

    async def arun_attempt(self, call: ToolContext) -> Response:
        import_async_backend()
        attempt = HttpAttempt.from_call(call)
        hop = self._build_first_hop(call)
        provider = self.config.provider
        try:
            if provider:
                async with asyncio.timeout(call.time_limit):
                    auth = await provider.aget_credentials(call)
            else:
                auth = self._read_netrc(hop)
            self._add_credentials(hop, auth, call)
        except Exception as exception:
            raise _create_auth_error(exception, call, attempt) from exception
        try:
            response = await self.transport.afetch_response(hop, call, attempt)
        except Exception as exception:
            error = _create_exchange_error(exception, hop, call, attempt)
            raise error from error.__cause__
        if provider and response.status == 401:
            provider.invalidate_credentials(auth)
        return response

    def get_write_target(self, call: ToolContext) -> WriteTarget:
        request = self.build_request(call)
        url = f"{request.url}?{request.query}" if request.query else request.url
        headers = request.headers | self.config.headers
        return create_resource_target(call, self.method, url, headers, request.body)

    def _build_first_hop(self, call: ToolContext) -> Hop:
        config = self.config
        try:
            request = self.build_request(call)
            origin, target = split_http_origin(request.url)
            headers = dict(request.headers)
            if self.idempotency_header:
                headers[self.idempotency_header] = call.idempotency_key or call.id
            for name, value in headers.items():
                check_header(name, value)
            if request.query and config.query_names:
                argument_names = dict(parse_query(f"?{request.query}"))
                if conflicts := config.query_names.intersection(argument_names):
                    raise ValueError(f"{min(conflicts)} is set by the tool itself")
            queries = [request.query, config.encoded_query]
            if page_url := get_page_url(call):
                origin, target, queries = self._resolve_page_url(origin, page_url)
        except InvalidValueError as error:
            raise _create_argument_error(call, error.describe("the input", call.masker)) from None
        except (ValueError, RecursionError) as error:
            raise _create_argument_error(call, str(error)) from None
        if query := "&".join(filter(None, queries)):
            target += ("&" if "?" in target else "?") + query
        return Hop(self.method, origin, target, headers | config.headers, request.body, config.auth)

    def _resolve_page_url(self, tool_origin: str, page_url: str) -> tuple[str, str, list[str]]:
        origin, target = split_http_origin(page_url)
        if not may_share_credentials(tool_origin, origin):
            message = f"the next page's origin {origin} differs from the tool's, {tool_origin}"
            raise create_rejection_error("bad_link", message)
        present = dict(parse_query(target))
        missing = {name: value for name, value in self.config.query.items() if name not in present}
        return origin, target, [encode_form(missing)]

    def _read_netrc(self, hop: Hop) -> Credentials:
        if self.get_netrc_login and not hop.has_header("authorization"):
            return self.get_netrc_login(hop.origin)
        return None

    def _add_credentials(self, hop: Hop, auth: Credentials, call: ToolContext) -> None:
        if auth is not None:
            headers, hop.auth = parse_auth(auth)
            hop.headers |= headers
            call.conceal(*_find_secrets(auth, headers, self.config.masker))


def _create_auth_error(exception: Exception, call: ToolContext, attempt: HttpAttempt) -> ToolError:
    redact_exception(exception, call.masker, has_secrets=False)
    return _describe_timeout(classify(exception).copy(maybe_executed=False), call, attempt)


def _create_exchange_error(
    exception: Exception, hop: Hop, call: ToolContext, attempt: HttpAttempt
) -> ToolError:
    error = attempt.classify_exception(exception, hop.origin, call.masker)
    return _describe_timeout(error, call, attempt)


def _describe_timeout(error: ToolError, call: ToolContext, attempt: HttpAttempt) -> ToolError:
    """Name the attempt's time limit in the message of `error`, if that limit caused it."""
    if error.code == "timeout" and call.time_limit and attempt.deadline < time.monotonic() + 1:
        return error.copy(message=create_timeout_error(call.time_limit).message)
    return error


def _create_argument_error(call: ToolContext, reason: str) -> ToolError:
    message = f"invalid arguments for {call.tool_name} - {reason}"
    return create_rejection_error("invalid_arguments", message)


def _find_secrets(auth: Any, headers: dict[str, str], masker: Masker) -> Iterator[str]:
    yield from credentials.find_auth_secrets(auth, masker)
    yield from credentials.find_header_secrets(headers.items(), masker)


def _create_decoder(expect: str, method: str) -> Callable[[Response], Any]:
    def decode_json(response: Response) -> Any:
        # Many APIs return an empty body for a write. Only a GET with status 200 requires a body.
        if not response.body.strip() and (method != "GET" or response.status != 200):
            return None
        return decode_json_body(response)

    match expect:
        case "json":
            return decode_json
        case "text":
            return lambda response: response.text
        case "bytes":
            return lambda response: response.body
    raise ValueError(f'expect must be "json", "text" or "bytes", not {expect!r}')
