"""A model accessed through its official SDK client. Each request runs as one tool call."""

import inspect
import json
from abc import ABC, abstractmethod
from collections.abc import Callable, Iterator
from contextlib import contextmanager
from typing import Any, ClassVar, Protocol

import msgspec

from fsm_tooluse._core.classification import classify_reported_error
from fsm_tooluse._core.context import ToolContext
from fsm_tooluse._core.errors import NetworkError, ProtocolError
from fsm_tooluse._tools.parameters import UNVALIDATED_PARAMETERS
from fsm_tooluse._tools.schema_view import Schema
from fsm_tooluse._tools.tool import Tool, ToolOptions
from fsm_tooluse.llm._providers.format import MessageFormat, to_json_value
from fsm_tooluse.llm._providers.hosted_tools import has_hosted_write_tool
from fsm_tooluse.llm._providers.turns import Body, Message, Turn, replace_surrogates
from fsm_tooluse.llm._schemas.strict import Provider

_POLICY_OPTIONS = ("retry", "breaker", "rate_limit", "max_concurrency", "effect")
# Both the run and an option can set members of these: `output_config` has `effort` and `format`.
_MERGED_FIELDS = ("text", "output_config", "container")
_PROMPT_FIELDS = ("messages", "input", "system", "instructions")
_RESERVED_OPTIONS = (*_PROMPT_FIELDS, "stream", "previous_response_id", "conversation")


class RequestPrefix(msgspec.Struct, frozen=True):
    """The request fields other than messages. Fixed per run, as signed reasoning depends on them.

    Attributes:
        tools: Tool specs in the provider's format.
        reply_schema: The schema for structured output.
        strict: Whether `reply_schema` is in the subset that the provider enforces.
        continuation: Fields that the run's responses set, such as a container id. Updated in place.
    """

    system: str = msgspec.field(default="", name="system")
    tools: list[dict[str, Any]] = msgspec.field(default_factory=list, name="tools")
    reply_schema: Schema | None = msgspec.field(default=None, name="reply_schema")
    strict: bool = msgspec.field(default=False, name="strict")
    continuation: Body = msgspec.field(default_factory=dict, name="continuation")


class ModelEndpoint(msgspec.Struct, frozen=True):
    """The destination of a model's requests.

    Attributes:
        send_request: Takes the arguments of the SDK's `create` method, and returns what it would.
        credentials: Values to redact wherever they occur.
        host: Separates the breakers of servers that use the same model name.
    """

    send_request: Callable[..., Any]
    is_async: bool = False
    credentials: tuple[str, ...] = ()
    host: str = ""


class TextListener(Protocol):
    def restart(self) -> None: ...

    def add_text(self, text: str) -> None: ...


class StreamAssembler(Protocol):
    """Assembles stream events into the equivalent non-streamed response."""

    def add_event(self, event: dict[str, Any]) -> str:
        """Add one event and return its text delta."""

    def build_response(self) -> dict[str, Any] | None:
        """Return the response, or None if the stream ended early."""


class Model(ABC):
    """The base class of the models that `Agent` accepts.

    Assistant turns are sent back unchanged, including reasoning, signatures and unknown fields,
    unless the provider would reject them. A 409 is retried. `tools=[...]` adds provider-run tools.
    A request is a write if one of those can write: an MCP server without
    `allowed_tools={"read_only": True}`, code execution, a hosted shell, a stored `prompt`, or an
    unknown tool type.

    Args:
        client: A sync or async SDK client. A copy with retries disabled is used.
        name: The provider's model name.
        strict: Whether to request strict mode for eligible schemas. Some models reject it.
        options: `retry`, `breaker`, `rate_limit`, `max_concurrency` and `effect`, as for a tool.
            All others are passed to the SDK with each request; None omits a default field.
    """

    format: ClassVar[MessageFormat]
    # The JSON Schema subset that its structured output accepts.
    dialect: ClassVar[Provider] = "openai"
    assembler: ClassVar[Callable[[], StreamAssembler]]

    def __init__(self, client: Any, name: str, *, strict: bool = True, **options: Any) -> None:
        if option := min(options.keys() & _RESERVED_OPTIONS, default=None):
            raise TypeError(f"{type(self).__name__} takes no {option}= option: Agent manages it")
        self.name = name
        self.strict = strict
        self.spec_format: Any = self.format.name
        self._policy: Any = {key: options.pop(key) for key in _POLICY_OPTIONS if key in options}
        self._options = options
        self._endpoint = self.create_endpoint(client)
        if host := self._endpoint.host:
            self._policy["upstream"] = f"model:{name}@{host}"

    def create_endpoint(self, client: Any) -> ModelEndpoint:
        """Create the endpoint for `client`. Override it to send requests without an SDK."""
        try:
            resource = self._get_resource(client.with_options(max_retries=0))
        except AttributeError:
            raise TypeError(
                f"{type(self).__name__} needs a matching SDK client, not {type(client).__name__}"
            ) from None
        keys = (getattr(client, name, None) for name in ("api_key", "auth_token"))
        return ModelEndpoint(
            resource.create,
            inspect.iscoroutinefunction(client.close),
            tuple(key for key in keys if isinstance(key, str)),
            client.base_url.netloc.decode(),
        )

    @abstractmethod
    def _get_resource(self, client: Any) -> Any:
        """Return the SDK resource that has the `create` method."""

    @abstractmethod
    def _build_body(self, prefix: RequestPrefix, messages: list[Message], stream: bool) -> Body:
        """Build the arguments of `create`, except the model, the tools and the user's options."""

    @property
    def max_tokens(self) -> int | None:
        """The output token limit, if an option sets one."""
        limit_options = "max_tokens", "max_completion_tokens", "max_output_tokens"
        return next(filter(None, map(self._options.get, limit_options)), None)

    @property
    def requires_streaming(self) -> bool:
        """Whether requests are streamed even without a listener."""
        return False

    def create_tool(
        self,
        prefix: RequestPrefix,
        messages: list[Message],
        listener: TextListener | None,
        parse_turn: Callable[[dict[str, Any]], Turn],
    ) -> Tool:
        """Create a tool that sends one request and passes the response to `parse_turn`.

        Neither its arguments nor its result contain the conversation, so it is never journaled.
        """
        endpoint = self._endpoint
        is_streamed = listener is not None or self.requires_streaming
        request = self._build_request(prefix, messages, is_streamed)

        def handle_response(response: Any) -> dict[str, Any]:
            # Gateways report provider errors with HTTP 200.
            if isinstance(response, dict) and response.get("error"):
                raise classify_reported_error(response["error"])
            try:
                turn = parse_turn(response)
            except ValueError as error:
                raise ProtocolError(str(error), code="bad_body") from None
            turn.request_correction(is_native=bool(prefix.tools))
            prefix.continuation.update(turn.continuation or {})
            tokens = {"input_tokens": turn.input_tokens, "output_tokens": turn.output_tokens}
            return {"ending": turn.finish_reason, "calls": len(turn.requests), **tokens}

        def send(_: ToolContext) -> dict[str, Any]:
            with _translate_json_errors():
                response = endpoint.send_request(**request)
                if not is_streamed:
                    return handle_response(to_json_value(response))
                with response as events:
                    if _has_json_body(events):
                        return handle_response(json.loads(events.response.read()))
                    stream = _StreamReader(type(self).assembler(), listener)
                    for event in events:
                        stream.add_event(event)
                return handle_response(stream.build_response())

        async def asend(_: ToolContext) -> dict[str, Any]:
            with _translate_json_errors():
                response = await endpoint.send_request(**request)
                if not is_streamed:
                    return handle_response(to_json_value(response))
                async with response as events:
                    if _has_json_body(events):
                        return handle_response(json.loads(await events.response.aread()))
                    stream = _StreamReader(type(self).assembler(), listener)
                    async for event in events:
                        stream.add_event(event)
                return handle_response(stream.build_response())

        options: ToolOptions = {
            "name": f"model:{self.name}",
            "effect": "write" if has_hosted_write_tool(request) else "read",
            "single_request": True,
        }
        options.update(self._policy)
        return Tool(
            asend if endpoint.is_async else send,
            UNVALIDATED_PARAMETERS,
            is_async=endpoint.is_async,
            credentials=endpoint.credentials,
            remote=True,
            **options,
        )

    def _build_request(self, prefix: RequestPrefix, messages: list[Message], stream: bool) -> Body:
        body = self._build_body(prefix, replace_surrogates(messages), stream)
        request = {"model": self.name, **body}
        for key, value in self._options.items():
            should_merge = key in _MERGED_FIELDS and key in request and isinstance(value, dict)
            request[key] = {**request[key], **value} if should_merge else value
        # The `tools` option lists server-side tools, such as web search.
        request["tools"] = [*prefix.tools, *(self._options.get("tools") or ())] or None
        request["stream"] = stream or None
        return {key: value for key, value in request.items() if value is not None}

    def __repr__(self) -> str:
        return f"<{type(self).__name__} {self.name!r}>"


class _StreamReader:
    """Consumes the event stream of one attempt."""

    def __init__(self, assembler: StreamAssembler, listener: TextListener | None) -> None:
        self._assembler = assembler
        self._listener = listener
        if listener:
            listener.restart()

    def add_event(self, event: Any) -> None:
        text = self._assembler.add_event(to_json_value(event))
        if text and self._listener:
            self._listener.add_text(text)

    def build_response(self) -> dict[str, Any]:
        if (response := self._assembler.build_response()) is None:
            raise NetworkError("the model's stream ended prematurely", code="short_body")
        return response


def _has_json_body(events: Any) -> bool:
    """Whether the server ignored `stream`, as some gateways do, and sent a whole response."""
    response = getattr(events, "response", None)
    return response is not None and "application/json" in response.headers.get("content-type", "")


@contextmanager
def _translate_json_errors() -> Iterator[None]:
    """Translate the JSONDecodeError that the SDKs propagate for a malformed body."""
    try:
        yield
    except json.JSONDecodeError as error:
        raise ProtocolError("the model's response is not JSON", code="bad_body") from error
