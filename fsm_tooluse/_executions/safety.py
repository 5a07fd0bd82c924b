"""Derives from a call's outcome whether its operation may run again."""

from typing import Literal

from fsm_tooluse._core.context import ToolContext
from fsm_tooluse._core.states import ToolState

type RetrySafety = Literal["succeeded", "held", "failed", "rejected", "in_doubt"]

# The runtime ended the attempt itself, so the upstream has refused nothing.
_RUNTIME_CODES = frozenset(
    {"cancelled", "claim_lost", "journal_unwritable", "store_unavailable", "idempotency_conflict"}
)
# The caller's configuration is at fault, and a replay succeeds once it is corrected.
_CONFIGURATION_CODES = frozenset(
    {"missing_credential", "bad_credential", "bad_certificate", "unknown_instance"}
)


def get_retry_safety(call: ToolContext) -> RetrySafety:
    """Return the execution status that `call` implies if it makes no further attempt.

    "failed" is the only status in which a repeat is both safe and useful.
    """
    if call.state is ToolState.SUCCESS:
        return "succeeded"
    if call.awaiting_approval:
        return "held"
    if call.unsafe_to_repeat or (call.maybe_executed and not is_attempt_repeatable(call)):
        return "in_doubt"
    return "rejected" if _is_rejected(call) else "failed"


def is_attempt_repeatable(call: ToolContext) -> bool:
    """Whether the operation may run again after an attempt of `call` whose outcome is unknown."""
    # A repeat of the operation carries the original call's key, never a fallback's.
    is_idempotent = call.effect == "idempotent" and call.fallback_for is None
    return is_idempotent or call.effect in ("read", None)


def is_redrivable_read(call: ToolContext, final_call: ToolContext) -> bool:
    """Whether a valid top-level read has failed, other than by the upstream's refusal."""
    error = call.error
    if error is None or not call.done or call.parent_id or call.upstream is None:
        return False
    is_answered = final_call.state is not ToolState.FAILURE and not final_call.is_cached_result
    is_refused = not error.retryable and 400 <= (error.status or 0) < 500 and error.status != 401
    return not (is_answered or is_refused)


def _is_rejected(call: ToolContext) -> bool:
    error = call.error
    if error is None or error.retryable or error.code in _RUNTIME_CODES | _CONFIGURATION_CODES:
        return False
    if error.code == "denied":
        return True
    # A 401 is about the caller's credentials, and a replay succeeds once they are corrected.
    if call.effect == "read" or not call.attempts or error.status == 401:
        return False
    if call.effect == "idempotent":
        # A repeat is harmless, unless it could succeed where a payment or a business rule refused.
        return error.status == 402 or (error.status is None and not call.maybe_executed)
    return not call.maybe_executed or 400 <= (error.status or 0) < 500
