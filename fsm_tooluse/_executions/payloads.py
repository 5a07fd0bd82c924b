"""Serializes the arguments and results that execution records hold."""

from typing import Any

from msgspec.structs import replace

from fsm_tooluse._core.bound_context import capture_bound_context
from fsm_tooluse._core.context import ToolContext
from fsm_tooluse._core.saved_call import encode_compact_call
from fsm_tooluse._redaction import DEFAULT_MASKER, Masker
from fsm_tooluse._serialization import lossless
from fsm_tooluse._serialization.snapshot import find_secrets, take_snapshot
from fsm_tooluse._serialization.structure import JSON_TYPES


def save_call(call: ToolContext) -> str | None:
    """Serialize `call` without its result or response. Return None if an argument prevents it."""
    try:
        call = replace(call, result=None, response=None)
        call.bound_context = call.bound_context or capture_bound_context(call.base_masker)
        return encode_compact_call(call, call.base_masker)
    except TypeError:
        return None


def has_secrets(call: ToolContext) -> bool:
    """Whether the arguments have a secret, or the scope may."""
    return bool(call.get_redacted_arguments().masked or (call.scope and call.masker.values))


def mask_call(call: ToolContext) -> ToolContext:
    """Return a copy of `call` with its inputs masked, or `call` itself if they have no secret."""
    raw_arguments = call.get_redacted_arguments()
    arguments = take_snapshot(call.arguments, call.masker)
    scope = take_snapshot(call.scope, call.masker)
    if not (raw_arguments.masked or arguments.masked or scope.masked):
        return call
    return replace(
        call,
        raw_arguments=raw_arguments.value,
        arguments=arguments.value if arguments.masked else call.arguments,
        scope=scope.value if scope.masked else call.scope,
        bound_context=call.get_redacted_context(),
    )


def build_masking_changes(call: ToolContext) -> dict[str, Any]:
    """Return the changes that erase the secrets of `call` from its record."""
    masked_call = mask_call(call)
    return {} if masked_call is call else {"saved_call": save_call(masked_call), "is_masked": True}


def load_call(saved_call: str) -> ToolContext:
    return ToolContext.from_json(saved_call)


def save_result(result: Any, masker: Masker) -> str | None:
    """Serialize `result` with the secrets that it contains. Return None if that is impossible."""
    saved = {"value": result}
    if (secrets := find_secrets(result, masker)).values.segments:
        saved |= {"secrets": sorted(secrets.values), "credentials": sorted(secrets.credentials)}
    try:
        return lossless.dumps(saved)
    except TypeError:
        return None


def has_restorable_type(result: Any, saved_result: str | None) -> bool:
    """Whether `saved_result` loads as the class of `result`. A local class loads as a dict."""
    if saved_result is None:
        return False
    if type(result) in JSON_TYPES:
        return True
    try:
        return type(lossless.loads(saved_result)["value"]) is type(result)
    except TypeError, ValueError:
        return False


def load_result(saved_result: str) -> tuple[Any, Masker]:
    """Return the result, and a masker that knows its secrets."""
    saved = lossless.loads(saved_result)
    masker = DEFAULT_MASKER.with_values(saved.get("credentials", ()), saved.get("secrets", ()))
    return saved["value"], masker
