"""Parse argument text from a model: as strict JSON first, then with syntax repairs."""

import json
import re
from contextlib import suppress
from typing import Any

import msgspec

from fsm_tooluse._core.errors import ToolError, create_rejection_error
from fsm_tooluse._serialization.snapshot import MAX_DEPTH
from fsm_tooluse._tools.repair import UNEXPECTED_END, RepairError, RepairParser

MAX_ARGUMENT_TEXT_LENGTH = 16 * 1024 * 1024
_OPENING_FENCE = re.compile(r"(?:`{3,}+|~{3,}+)[\w+-]*+|`")

_decode_json = msgspec.json.Decoder().decode
_BRACES_TO_BRACKETS = bytes.maketrans(b"{}", b"[]")
_NON_STRUCTURAL_BYTES = bytes(set(range(256)) - set(b'"[]{}'))
_ESCAPED_OBJECT = re.compile(r'\s*+\{(?:\s|\\n)*+\\"')
_SUFFIX_REPAIRS = {
    "extra_closers": re.compile(r"[}\]][\s}\]]*+"),
    "code_fence": re.compile(r"`++|~{3,}+"),
    "control_tokens": re.compile(r"(?:<[|｜][^<>]{1,40}>|</tool_call>|\[/TOOL_CALL\]|\s)++"),
}


def read_arguments(text: str | bytes) -> tuple[Any, list[str]]:
    """Parse `text` and return the value and the names of the repairs applied.

    Blank text and `null` mean no arguments. These are invalid: a name with two different values,
    two objects in a row, NaN, infinity, a set, an unquoted value, an unescaped quote and half a
    surrogate pair.

    Raises:
        ToolError: `invalid_arguments`, or `truncated_arguments` if `text` may be truncated.
    """
    if not isinstance(text, str):
        text = _decode_utf8(text)
    value, repairs = _parse_text(text)
    if type(value) is str and value.lstrip().startswith(("{", "｛", "```")):
        value, inner_repairs = _parse_text(value)
        repairs = list(dict.fromkeys([*repairs, "double_encoding", *inner_repairs]))
    return value, repairs


def parse_strict_json(text: str) -> Any:
    """Parse standard JSON. Raise ValueError for bad syntax, NaN, infinity or a duplicate key.

    Raises:
        ToolError: `text` is longer than MAX_ARGUMENT_TEXT_LENGTH.
    """
    if len(text) > MAX_DEPTH:
        _check_limits(text)
    value = _decode_json(text)
    # msgspec keeps only the last value of a duplicate key, so re-encoding yields fewer colons.
    # Escaped colons are counted too, because they would offset the difference.
    colon_count = text.count(":")
    if type(value) is dict and colon_count == len(value):
        return value
    if "\\" in text:
        colon_count += text.count("\\u003a") + text.count("\\u003A")
    if colon_count != msgspec.json.encode(value).count(b":"):
        json.loads(text, object_pairs_hook=_reject_duplicate_keys)
    return value


def describe_parse_error(error: RepairError, subject: str, start: int = 0) -> str:
    """Format `error` for a model. `subject` names the text, which begins at offset `start`."""
    if error.truncated:
        return (
            f"{subject} appears to be truncated ({error}), so nothing was executed. "
            "Resend the complete text, or split it into smaller parts if it is long."
        )
    return f"{subject} is not valid JSON: at character {error.position - start + 1}, {error}"


def _decode_utf8(data: bytes) -> str:
    try:
        return data.decode("utf-8-sig")
    except UnicodeDecodeError as error:
        truncated = error.reason == "unexpected end of data"
        code = "truncated_arguments" if truncated else "invalid_arguments"
        message = f"the arguments are not valid UTF-8 at byte {error.start + 1}"
        raise create_rejection_error(code, message) from None


def _check_limits(text: str) -> None:
    if len(text) > MAX_ARGUMENT_TEXT_LENGTH:
        message = f"the arguments exceed the size limit of {MAX_ARGUMENT_TEXT_LENGTH >> 20} MiB"
        raise create_rejection_error("invalid_arguments", message)
    if text.count("{") + text.count("[") > MAX_DEPTH and _exceeds_max_depth(text):
        raise ValueError(f"nesting exceeds {MAX_DEPTH} levels")


def _exceeds_max_depth(text: str) -> bool:
    """Exact for valid JSON only. Uses bulk bytes operations, which cost less than decoding."""
    unescaped = text.encode().replace(b"\\\\", b"").replace(b'\\"', b"")
    delimiters = unescaped.translate(_BRACES_TO_BRACKETS, _NON_STRUCTURAL_BYTES).replace(b'""', b"")
    brackets = b"".join(delimiters.split(b'"')[::2])
    for removed_levels in range(MAX_DEPTH):
        if brackets.count(b"[") + removed_levels <= MAX_DEPTH:
            return False
        if b"[" * (MAX_DEPTH + 1 - removed_levels) in brackets:
            return True
        brackets = brackets.replace(b"[]", b"")
    return bool(brackets)


def _reject_duplicate_keys(members: list[tuple[str, Any]]) -> None:
    if len(dict(members)) < len(members):
        raise ValueError("duplicate key")


def _parse_text(text: str) -> tuple[Any, list[str]]:
    try:
        return parse_strict_json(text), []
    except ValueError as error:
        if not text or text.isspace():
            return {}, []
        # A truncated prefix of valid JSON has nothing to repair, so skip the slower parser.
        if "truncated" in str(error) and "}" not in text[-12:]:
            raise _create_parse_error(RepairError(UNEXPECTED_END, 0, truncated=True)) from None
    if fence := _OPENING_FENCE.match(text):
        with suppress(ValueError):
            body = text[fence.end() :].rstrip().removesuffix("```")
            return parse_strict_json(body), ["code_fence"]
    if _ESCAPED_OBJECT.match(text):
        with suppress(ValueError):
            return _decode_json(f'"{text.strip()}"'), []
    try:
        return _parse_with_repairs(text)
    except RepairError as error:
        raise _create_parse_error(error) from None


def _parse_with_repairs(text: str) -> tuple[Any, list[str]]:
    parser = RepairParser(text)
    parser.peek()
    if fence := _OPENING_FENCE.match(text, parser.position):
        parser.position = fence.end()
        parser.repairs["code_fence"] = None
    value = parser.value()
    for repair, pattern in _SUFFIX_REPAIRS.items():
        if parser.peek() and (suffix := pattern.match(text, parser.position)):
            parser.position = suffix.end()
            parser.repairs[repair] = None
    if parser.peek():
        reason = "unexpected text after the value"
        if text[parser.position :].lstrip(", \r\n").startswith("{"):
            reason = "a second object follows; make a separate call for each"
        raise RepairError(reason, parser.position)
    return value, list(parser.repairs)


def _create_parse_error(error: RepairError) -> ToolError:
    code = "truncated_arguments" if error.truncated else "invalid_arguments"
    return create_rejection_error(code, describe_parse_error(error, "the text of the arguments"))
