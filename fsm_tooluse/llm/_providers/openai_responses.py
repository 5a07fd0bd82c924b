"""OpenAI's Responses API, where a turn is a list of items."""

from typing import Any

from fsm_tooluse._core.classification import classify_reported_error
from fsm_tooluse.llm._providers.format import MessageFormat, append_request, serialize_arguments
from fsm_tooluse.llm._providers.hosted_tools import HOSTED_APPROVAL_TOOL_NAME
from fsm_tooluse.llm._providers.model import Model, RequestPrefix
from fsm_tooluse.llm._providers.turns import Body, FinishReason, Message, ToolCallRequest, Turn
from fsm_tooluse.llm._schemas.names import ToolNameResolver

_CALL_TYPES = ("function_call", "custom_tool_call")
_RESULT_TYPES = ("function_call_output", "custom_tool_call_output")
_APPROVAL_REQUEST = "mcp_approval_request"
_APPROVAL_RESPONSE = "mcp_approval_response"
_FINAL_EVENT_TYPES = ("response.completed", "response.incomplete", "response.failed")


class ResponsesFormat(MessageFormat):
    name = "openai-responses"

    def _parse_turn(self, response: dict[str, Any], names: ToolNameResolver) -> Turn:
        items = [{**item} for item in response["output"]]
        requests: list[ToolCallRequest] = []
        texts: list[str] = []
        commentary: list[str] = []
        finish_reason = _get_finish_reason(response)
        for item in items:
            item_type = item.get("type")
            if item_type in _CALL_TYPES:
                _parse_call(item, requests, names)
                if item.get("status") == "incomplete" and finish_reason == "complete":
                    finish_reason = "length"
            elif item_type == _APPROVAL_REQUEST:
                requests.append(_parse_approval_request(item))
            elif item_type == "message":
                parts = commentary if item.get("phase") == "commentary" else texts
                for part in item.get("content") or ():
                    parts.append(part.get("text") or part.get("refusal") or "")
                    finish_reason = "refusal" if part.get("refusal") else finish_reason
        if commentary and not texts and not requests and finish_reason == "complete":
            finish_reason = "unfinished"
        # The API rejects a trailing reasoning item, which a truncated response may have.
        while items and items[-1].get("type") == "reasoning":
            items.pop()
        usage = response.get("usage") or {}
        tokens = usage.get("input_tokens") or 0, usage.get("output_tokens") or 0
        return Turn(items, requests, "".join(texts or commentary), *tokens, finish_reason)

    def build_result_messages(self, requests: list[ToolCallRequest]) -> list[Message]:
        return list(map(_build_result_item, requests))

    def get_call_ids(self, message: Message) -> list[str]:
        return [message.get("call_id", "")] if message.get("type") in _CALL_TYPES else []

    def get_result_ids(self, message: Message) -> list[str]:
        return [message.get("call_id", "")] if message.get("type") in _RESULT_TYPES else []

    def requires_results(self, message: Message) -> bool:
        return message.get("role") == "user"


def _get_finish_reason(response: dict[str, Any]) -> FinishReason:
    status = response.get("status")
    if status == "incomplete":
        reason = (response.get("incomplete_details") or {}).get("reason")
        return "refusal" if reason == "content_filter" else "length"
    return "complete" if status in ("completed", None) else "discarded"


def _parse_call(item: Body, requests: list[ToolCallRequest], names: ToolNameResolver) -> None:
    freeform = item["type"] == "custom_tool_call"
    arguments = item.get("input" if freeform else "arguments")
    fields = item.get("call_id"), item.get("name"), arguments
    request, name = append_request(requests, *fields, names)
    item["call_id"] = request.id
    request.freeform = freeform
    if not freeform:
        item.update(name=name, arguments=serialize_arguments(request))


def _parse_approval_request(item: Body) -> ToolCallRequest:
    """Convert the request to a call whose success is the approval. No local tool may match it."""
    arguments = {
        "server_label": item["server_label"],
        "name": item["name"],
        "arguments": item.get("arguments") or "{}",
    }
    return ToolCallRequest(item["id"], HOSTED_APPROVAL_TOOL_NAME, arguments, is_hosted=True)


def _build_result_item(request: ToolCallRequest) -> Message:
    if not request.is_hosted:
        item_type = _RESULT_TYPES[request.freeform]
        return {"type": item_type, "call_id": request.id, "output": request.content}
    item = {"type": _APPROVAL_RESPONSE, "approval_request_id": request.id}
    if request.is_error:
        return {**item, "approve": False, "reason": request.content}
    return {**item, "approve": True}


class ResponsesAssembler:
    def __init__(self) -> None:
        self._items: list[dict[str, Any]] = []
        self._response: dict[str, Any] | None = None
        self._is_commentary = False

    def add_event(self, event: dict[str, Any]) -> str:
        event_type = event.get("type")
        if event_type == "error":
            raise classify_reported_error({key: event.get(key) for key in ("code", "message")})
        if event_type == "response.output_item.added":
            self._is_commentary = event["item"].get("phase") == "commentary"
        elif event_type == "response.output_item.done":
            self._items.append(event["item"])
        elif event_type in _FINAL_EVENT_TYPES:
            self._response = event["response"]
        is_answer = event_type == "response.output_text.delta" and not self._is_commentary
        return event["delta"] if is_answer else ""

    def build_response(self) -> dict[str, Any] | None:
        response = self._response
        return response and {**response, "output": response.get("output") or self._items}


class OpenAIResponses(Model):
    """A model served by OpenAI's Responses API, through a sync or async `openai` client.

    A message whose `phase` is "commentary" stays in the conversation, but is not part of the
    answer. An `mcp_approval_request` is held as a call named `model:approve_hosted_call`, whose
    decision is sent to the provider.
    """

    format = ResponsesFormat()
    assembler = ResponsesAssembler

    def _get_resource(self, client: Any) -> Any:
        return client.responses

    def _build_body(self, prefix: RequestPrefix, messages: list[Message], stream: bool) -> Body:
        body: dict[str, Any] = {"input": messages, "instructions": prefix.system or None}
        if prefix.reply_schema:
            schema = {"name": "reply", "schema": prefix.reply_schema, "strict": prefix.strict}
            body["text"] = {"format": {"type": "json_schema", **schema}}
        if self._options.get("store") is False:
            # The server then stores no reasoning, so the conversation must include it.
            body["include"] = ["reasoning.encrypted_content"]
        return body
