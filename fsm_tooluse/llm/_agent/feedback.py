"""Formats a call's outcome for a model: its result, or its error with advice.

An object is converted by `model_dump`, `tolist`, `to_dict`, its dataclass fields or a custom
`__str__`. Any other becomes `<ClassName>`, because its repr could contain secrets.
"""

import math
import re
from dataclasses import is_dataclass
from typing import Any

import msgspec

from fsm_tooluse._core.context import ToolContext
from fsm_tooluse._redaction import DEFAULT_MASKER, Masker
from fsm_tooluse._serialization.snapshot import take_snapshot
from fsm_tooluse.llm._agent.truncation import truncate_text
from fsm_tooluse.llm._providers.turns import ToolCallRequest, replace_surrogates

MAX_RESULT_CHARS = 20_000

IN_DOUBT = (
    "It may already have taken effect. Do not repeat it: check first whether it did, "
    "or tell the user."
)
_REPEATED_ADVICE = "This same call has failed before. Do something else, or tell the user."
CORRECTABLE_CODES = ("invalid_arguments", "truncated_arguments", "unknown_tool")

_ADVICE = {
    "invalid_arguments": "It did not run. Correct the call and make it again.",
    "truncated_arguments": (
        "It did not run: your output was cut off. Make the call again with shorter arguments, "
        "or split the work into smaller calls."
    ),
    "unknown_tool": "It did not run. Use the exact name of one of your tools.",
    "denied": "It did not run. Do not try to get around this; tell the user.",
}
_EXCERPT_CHARS = 120
_TRACEBACK = re.compile(r"Traceback \(most recent call last\):(?:\r?\n[ \t][^\n]*)*\s*")

# The methods that convert pydantic, NumPy, pandas and SDK objects to plain data.
_CONVERTERS = ("model_dump", "tolist", "to_dict")


def _to_plain_data(value: Any) -> Any:
    """Convert a value that JSON cannot represent. Never uses `repr`, which may expose secrets."""
    value_type = type(value)
    for converter in _CONVERTERS:
        if hasattr(value_type, converter):
            return getattr(value, converter)()
    snapshot = take_snapshot(value).value
    has_text = any("__str__" in vars(base) for base in value_type.__mro__[:-1])
    return str(value) if has_text and snapshot == f"<{value_type.__name__}>" else snapshot


_encode = msgspec.json.Encoder(enc_hook=_to_plain_data).encode


def set_result(
    request: ToolCallRequest, call: ToolContext, credentials: Masker, limit: int
) -> None:
    """Set `request.content` to the call's result, masking only the tool's credentials."""
    text, request.is_json = _format_result(call.result)
    if call.scope or call.base_masker is not DEFAULT_MASKER or credentials is not DEFAULT_MASKER:
        text = credentials.with_values(call.masker.credentials).mask_values(text)
    request.content = replace_surrogates(text)
    if len(text) > limit:
        request.content, request.is_json = truncate_text(request.content, limit)
    request.is_error = False


def set_failure(
    request: ToolCallRequest, call: ToolContext, *, repeated: bool, **details: str
) -> None:
    """Set `request.content` to the call's error, which is already masked and truncated."""
    assert call.error
    advice = _build_advice(call)
    if isinstance(call.raw_arguments, str):
        # The conversation holds `{}` for unparsable arguments, so quote the original text.
        raw = str(call.get_redacted_arguments().value)
        if len(raw) > 2 * _EXCERPT_CHARS:
            raw = f"{raw[:_EXCERPT_CHARS]} … {raw[-_EXCERPT_CHARS:]}"
        details = {"you_wrote": raw, **details}
    if repeated and advice != IN_DOUBT:
        advice = f"{advice} {_REPEATED_ADVICE}"
    set_error(request, call.error.code, _TRACEBACK.sub("", str(call.error)), advice, **details)


def set_error(
    request: ToolCallRequest, code: str, message: str, advice: str, **details: Any
) -> None:
    """Set `request.content` to an error object."""
    fields = {"error": code, "message": message, **details, "advice": advice}
    request.content = _encode(fields).decode()
    request.is_json = request.is_error = True


def _build_advice(call: ToolContext) -> str:
    error = call.error
    assert error
    is_unsafe = call.unsafe_to_repeat or error.code == "unsafe_to_repeat"
    if is_unsafe or (call.maybe_executed and call.effect != "read"):
        return IN_DOUBT
    if error.code in _ADVICE:
        return _ADVICE[error.code]
    no_effect = "" if call.effect == "read" else "It had no effect. "
    if not error.retryable:
        return f"{no_effect}The same call would fail again: change it, or tell the user."
    attempts_note = f", but {call.attempts} attempts failed" if call.attempts > 1 else ""
    delay_note = f"for {math.ceil(error.retry_after)} s" if error.retry_after else "at once"
    return f"{no_effect}This may be temporary{attempts_note}. Do not try again {delay_note}."


def _format_result(result: object) -> tuple[str, bool]:
    """Return the text of `result`, and whether that text is JSON."""
    try:
        is_data = type(result) in (str, dict, list, tuple, int, bool) or is_dataclass(result)
        return _encode_data(result if is_data else _to_plain_data(result))
    except Exception:  # A circular reference, or a converter that raised.
        return _encode_data(take_snapshot(result).value)


def _encode_data(data: object) -> tuple[str, bool]:
    return (data, False) if isinstance(data, str) else (_encode(data).decode(), True)
