"""A provider-independent representation of a model's turn."""

from typing import Any, Literal

import msgspec
from msgspec import field

from fsm_tooluse._core.errors import ToolError
from fsm_tooluse._tools.argument_text import read_arguments

type Message = dict[str, Any]
type Body = dict[str, Any]  # The JSON object of a request, a response or a part of either.

# "discarded": the provider invalidated the turn's calls. "unfinished": it expects another request.
type FinishReason = Literal["complete", "length", "refusal", "discarded", "unfinished"]

_UNUSABLE_CALL = "Your last reply held a tool call that could not be used, so nothing ran. "
_NATIVE_ADVICE = "Call tools through the tool interface, with valid arguments, not in your text."
_TEXT_ADVICE = "Write the call in the format that the instructions specify."

TRUNCATED_REJECTION = (
    "truncated_arguments",
    "the reply reached its length limit, so this call may be cut off",
)
_PROVIDER_REJECTIONS: dict[FinishReason, tuple[str, str]] = {
    "refusal": ("denied", "the provider stopped the reply that made this call"),
    "discarded": ("denied", "the provider found that the reply broke its schema"),
}


def replace_surrogates(value: Any) -> Any:
    """Copy `value`, replacing lone surrogates (from a file name or a truncated emoji) with "?".

    The SDKs cannot encode them, so one would fail every later request of the conversation.
    """
    if isinstance(value, str):
        return value if value.isascii() else value.encode(errors="replace").decode()
    if isinstance(value, dict):
        return {key: replace_surrogates(item) for key, item in value.items()}
    return list(map(replace_surrogates, value)) if isinstance(value, list) else value


class Usage(msgspec.Struct, frozen=True, gc=False):
    """Token counts reported by the provider. `input_tokens` includes cached tokens."""

    input_tokens: int = field(default=0, name="input_tokens")
    output_tokens: int = field(default=0, name="output_tokens")

    def __add__(self, other: Usage) -> Usage:
        return Usage(
            self.input_tokens + other.input_tokens, self.output_tokens + other.output_tokens
        )


class ToolCallRequest(msgspec.Struct):
    """One call that a model requested, and its result. Stored in saved runs.

    Attributes:
        id: The provider's call id, or "" for a call parsed from text.
        arguments: A dict, or the model's raw text.
        rejection: The error code and message, if the call must be rejected without running.
        freeform: Whether it is a "custom" call, whose input is arbitrary text.
        is_hosted: Whether the provider runs the call itself, and only requests approval for it.
        call: The call's `ToolContext`, once created. A saved run stores its id.
        decision: (approved, approver), kept until the preceding calls have finished.
        content: The result text for the model.
        settled: Whether `content` is final rather than a placeholder.
    """

    id: str = field(name="id")
    name: str = field(name="name")
    arguments: Any = field(name="arguments")
    repairs: list[str] = field(default_factory=list, name="repairs")
    rejection: tuple[str, str] | None = field(default=None, name="refusal")
    freeform: bool = field(default=False, name="freeform")
    call: Any = field(default=None, name="call")
    decision: tuple[bool, str | None] | None = field(default=None, name="decision")
    content: str = field(default="", name="content")
    is_json: bool = field(default=True, name="is_json")
    is_error: bool = field(default=True, name="is_error")
    settled: bool = field(default=False, name="settled")
    is_hosted: bool = field(default=False, name="is_hosted")

    def parse_arguments(self) -> dict[str, Any]:
        """Return the arguments as a dict, or {} if invalid. Parsed text replaces `arguments`."""
        if isinstance(self.arguments, str):
            try:
                value, repairs = read_arguments(self.arguments)
            except ToolError:
                return {}  # Validation in the lifecycle reports the same error.
            if type(value) is dict:
                self.arguments = value
                self.repairs += repairs
        return self.arguments if type(self.arguments) is dict else {}


class Turn(msgspec.Struct):
    """One model response.

    Attributes:
        messages: The response in the form that the next request must include.
        correction: Feedback for a model whose attempt to call a tool produced no call.
        has_malformed_call: Whether the server dropped a call that it could not parse.
        text_without_calls: The prose, if the server left a call in the text.
        continuation: The fields that later requests of the run must include.
    """

    messages: list[Message]
    requests: list[ToolCallRequest]
    text: str
    input_tokens: int
    output_tokens: int
    finish_reason: FinishReason
    correction: str | None = None
    has_malformed_call: bool = False
    text_without_calls: str | None = None
    continuation: Body | None = None

    def request_correction(self, *, is_native: bool) -> None:
        """Set `correction` if an attempt to call a tool produced no call."""
        if self.requests or self.finish_reason == "refusal":
            return
        # A call that the server failed to parse may be a quotation, so it is never executed.
        if is_native and self.text_without_calls is not None:
            self.text = self.text_without_calls
        elif not self.has_malformed_call:
            return
        self.correction = _UNUSABLE_CALL + (_NATIVE_ADVICE if is_native else _TEXT_ADVICE)

    def reject_incomplete_calls(self, max_tokens: int | None) -> None:
        """Reject calls that may be incomplete. Servers repair truncated JSON, so it may parse."""
        if max_tokens and self.output_tokens >= max_tokens and self.finish_reason == "complete":
            self.finish_reason = "length"
        if self.finish_reason == "length" and self.requests:
            self.requests[-1].rejection = TRUNCATED_REJECTION
        elif self.finish_reason in _PROVIDER_REJECTIONS:
            for request in self.requests:
                request.rejection = _PROVIDER_REJECTIONS[self.finish_reason]
