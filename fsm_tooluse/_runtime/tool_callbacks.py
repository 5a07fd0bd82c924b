"""Applies the functions in a tool's options to one call, and translates what they raise."""

from collections.abc import Callable
from typing import Any
lazy from uuid import UUID

from fsm_tooluse._core.classification import classify
from fsm_tooluse._core.context import ToolContext
from fsm_tooluse._core.errors import ProtocolError, ToolError, create_rejection_error
from fsm_tooluse._core.response import Response
from fsm_tooluse._executions.idempotency import assign_key, has_caller_key
from fsm_tooluse._redaction import Masker
from fsm_tooluse._runtime.argument_inspection import contains_nan
from fsm_tooluse._serialization.snapshot import to_safe_text


def evaluate_approval_rule(rule: bool | Callable[[ToolContext], object], call: ToolContext) -> bool:
    """Return whether `call` needs approval. It does if `rule` raises."""
    try:
        # `amount > 100` is false for NaN, so a rule cannot be trusted with one.
        return not callable(rule) or contains_nan(call.arguments) or bool(rule(call))
    except Exception:
        return True


def select_upstream(upstream: str | Callable[[ToolContext], object], call: ToolContext) -> str:
    if isinstance(upstream, str):
        return upstream
    try:
        return to_safe_text(str(upstream(call)), call.masker, 200)
    except ToolError:
        raise
    except Exception as exception:
        message = f"the tool's upstream function raised {classify(exception).message}"
        raise create_rejection_error("tool_raised", message) from exception


def derive_idempotency_key(
    get_key: Callable[[ToolContext], object], call: ToolContext, tool_masker: Masker
) -> None:
    """Apply the tool's key function, unless the caller passed a key or this is a replay."""
    if call.replay_of and call.idempotency_key:
        return
    if has_caller_key(call):
        return
    key = get_key(call)
    if key is None:
        return
    if isinstance(key, bool) or not isinstance(key, str | int | UUID) or not str(key).isprintable():
        raise TypeError(
            "the idempotency_key function must return a printable str, an int or a UUID"
        )
    if key == "":
        raise ValueError("the idempotency_key function returned an empty string")
    assign_key(call, str(key), tool_masker)


def decode_response(decode: Callable[[Response], Any], response: Response) -> Any:
    try:
        return decode(response)
    except (ValueError, LookupError, RecursionError) as cause:
        message = f"the body of the {response.status} response could not be decoded"
        detail = response.body[:16384].decode(errors="replace")
        error = ProtocolError(message, code="bad_body", status=response.status, detail=detail)
        raise error from cause
