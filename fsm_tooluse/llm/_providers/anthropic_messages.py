"""Anthropic's Messages API, where a turn is one message of content blocks."""

from collections import defaultdict
from typing import Any

import msgspec

from fsm_tooluse.llm._providers.format import MessageFormat, append_request, serialize_arguments
from fsm_tooluse.llm._providers.model import Model, RequestPrefix
from fsm_tooluse.llm._providers.turns import Body, FinishReason, Message, ToolCallRequest, Turn
from fsm_tooluse.llm._schemas.names import ToolNameResolver

# The API requires max_tokens. Every current model allows this value without streaming.
_DEFAULT_MAX_TOKENS = 8192

_FINISH_REASONS: dict[str | None, FinishReason] = {
    "max_tokens": "length",
    "model_context_window_exceeded": "length",
    "refusal": "refusal",
    "schema_enforcement_failed": "discarded",
    "pause_turn": "unfinished",
}
_INPUT_TOKEN_KEYS = ("input_tokens", "cache_creation_input_tokens", "cache_read_input_tokens")


class AnthropicFormat(MessageFormat):
    name = "anthropic"

    def _parse_turn(self, response: dict[str, Any], names: ToolNameResolver) -> Turn:
        blocks = []
        texts = []
        requests: list[ToolCallRequest] = []
        for block in response["content"]:
            block_type = block["type"]
            if block_type == "tool_use":
                fields = block.get("id"), block.get("name"), block.get("input")
                request, name = append_request(requests, *fields, names)
                # Decode a separate copy, because the tool may mutate its arguments.
                input_copy = msgspec.json.decode(serialize_arguments(request))
                block = {**block, "id": request.id, "name": name, "input": input_copy}
            elif block_type == "text":
                texts.append(block["text"])
                if not block["text"].strip():
                    continue  # The API returns blank text blocks but rejects them in requests.
            elif isinstance(block.get("input"), str):
                # The streamed input of a server-side tool.
                request = ToolCallRequest("", "", block["input"])
                block = {**block, "input": request.parse_arguments()}
            blocks.append(block)
        stop_reason = response.get("stop_reason")
        if stop_reason == "pause_turn" and blocks and blocks[-1]["type"] == "text":
            # The API rejects a request whose last message ends in whitespace.
            blocks[-1] = {**blocks[-1], "text": blocks[-1]["text"].rstrip()}
        usage = response.get("usage") or {}
        container_id = (response.get("container") or {}).get("id")
        return Turn(
            [{"role": "assistant", "content": blocks}] if blocks else [],
            requests,
            "".join(texts),
            sum(filter(None, map(usage.get, _INPUT_TOKEN_KEYS))),
            usage.get("output_tokens") or 0,
            _FINISH_REASONS.get(stop_reason, "complete"),
            has_malformed_call=stop_reason == "tool_use" and not requests,
            continuation={"container": container_id} if container_id else None,
        )

    def build_result_messages(self, requests: list[ToolCallRequest]) -> list[Message]:
        blocks = [
            {
                "type": "tool_result",
                "tool_use_id": request.id,
                "content": request.content,
                "is_error": request.is_error,
            }
            for request in requests
        ]
        return [{"role": "user", "content": blocks}]

    def get_call_ids(self, message: Message) -> list[str]:
        return [block.get("id", "") for block in _get_blocks(message, "tool_use")]

    def get_result_ids(self, message: Message) -> list[str]:
        return [block.get("tool_use_id", "") for block in _get_blocks(message, "tool_result")]

    def append_results(self, messages: list[Message], requests: list[ToolCallRequest]) -> None:
        # All results of a turn must be at the start of the next message.
        [result_message] = self.build_result_messages(requests)
        if results := _get_blocks(messages[-1], "tool_result"):
            others = [block for block in messages.pop()["content"] if block not in results]
            result_message["content"] = [*results, *result_message["content"], *others]
        messages.append(result_message)


def _get_blocks(message: Message, block_type: str) -> list[dict[str, Any]]:
    content = message.get("content")
    return [b for b in content if b.get("type") == block_type] if isinstance(content, list) else []


class AnthropicAssembler:
    """Replaces the SDK's stream helper, which auto-completes truncated arguments."""

    def __init__(self) -> None:
        self._message: dict[str, Any] = {"usage": {}}
        self._blocks: dict[int, dict[str, Any]] = {}
        self._fragments: dict[tuple[int, str], list[str]] = defaultdict(list)

    def add_event(self, event: dict[str, Any]) -> str:
        event_type = event["type"]
        delta = event.get("delta") or {}
        if event_type == "message_start":
            self._message["usage"] = event["message"].get("usage") or {}
            self._message["container"] = event["message"].get("container")
        elif event_type == "content_block_start":
            self._blocks[event["index"]] = event["content_block"]
        elif event_type == "content_block_delta":
            block = self._blocks[event["index"]]
            if delta.pop("type") == "citations_delta":
                block["citations"] = [*(block.get("citations") or ()), delta["citation"]]
            for field, fragment in delta.items():
                if fragment and isinstance(fragment, str):
                    self._fragments[event["index"], field].append(fragment)
            return delta.get("text") or ""
        elif event_type == "message_delta":
            counts = {key: n for key, n in (event.get("usage") or {}).items() if n is not None}
            fields = {key: value for key, value in delta.items() if value is not None}
            self._message.update(fields, usage={**self._message["usage"], **counts})
        return ""

    def build_response(self) -> dict[str, Any] | None:
        if not self._message.get("stop_reason"):
            return None
        for (index, field), fragments in self._fragments.items():
            block = self._blocks[index]
            if field == "partial_json":
                block["input"] = "".join(fragments)
            else:
                block[field] = (block.get(field) or "") + "".join(fragments)
        return {**self._message, "content": list(self._blocks.values())}


class AnthropicMessages(Model):
    """A model served by Anthropic's Messages API, through a sync or async `anthropic` client.

    `max_tokens` defaults to 8192, and a request with more is streamed. A `pause_turn` continues the
    run, and a response's `container` is sent with the run's later requests.
    """

    format = AnthropicFormat()
    dialect = "anthropic"
    assembler = AnthropicAssembler

    @property
    def requires_streaming(self) -> bool:
        # Without streaming, the SDK refuses a request that could take more than ten minutes.
        return (self.max_tokens or 0) > _DEFAULT_MAX_TOKENS

    def _get_resource(self, client: Any) -> Any:
        return client.messages

    def _build_body(self, prefix: RequestPrefix, messages: list[Message], stream: bool) -> Body:
        body: Body = {"messages": messages, "system": prefix.system or None}
        body["max_tokens"] = _DEFAULT_MAX_TOKENS
        if prefix.reply_schema and prefix.strict:
            schema = {"type": "json_schema", "schema": prefix.reply_schema}
            body["output_config"] = {"format": schema}
        if container_id := prefix.continuation.get("container"):
            # A `container` option that is an object lists skills, and is merged with the id.
            has_skills = isinstance(self._options.get("container"), dict)
            body["container"] = {"id": container_id} if has_skills else container_id
        return body
