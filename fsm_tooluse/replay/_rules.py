"""The reasons to skip a call: its execution record's, and the log's where no record covers it.

An application may log only its errors, so the absence of a success proves nothing. Wherever
something else may have done the call's work, the log must show that it did not.
"""

from collections.abc import Iterator

from fsm_tooluse._core.timeline import format_duration
from fsm_tooluse._executions.record import NESTED_REPLAY_REASON, ExecutionRecord
from fsm_tooluse._log_reader.call_status import get_recorded_safety
from fsm_tooluse._log_reader.recorded_call import RecordedCall
from fsm_tooluse._runtime.replay_outcomes import Skip
from fsm_tooluse.replay._claims import ReplayClaim
from fsm_tooluse.replay._history import History, Lineage

_INVALID_CODES = (
    "invalid_arguments",
    "truncated_arguments",
    "unknown_tool",
    "idempotency_conflict",
    "awaiting_approval",
)
# How long a call with no final event may still be running, beyond its last timeout or wait.
_GRACE_SECONDS = 300.0
_DEFAULT_TIMEOUT_SECONDS = 3600.0

IN_DOUBT = Skip("unsafe", "its last run may have taken effect", forceable=True)
REJECTED = Skip("rejected", "the upstream refused it for good; name it with --call to try again")
_SKIPS_BY_STATUS = {
    "succeeded": Skip("done", "an earlier replay succeeded"),
    "running": Skip("running", "another process is running it"),
    "held": Skip("held", "an earlier replay was held for approval", forceable=True),
    "discarded": Skip("discarded", "an operator discarded it"),
    "missing": Skip("unproven", "its execution record has disappeared", forceable=True),
    "in_doubt": IN_DOUBT,
    "rejected": REJECTED,
}


def get_status_skip(status: str, record: ExecutionRecord | None) -> Skip | None:
    """Return the reason not to replay a call whose record has `status`."""
    if record and status == "rejected" and (record.error or {}).get("code") == "denied":
        return Skip("denied", "it was denied")
    if record and status == "in_doubt" and record.reason == NESTED_REPLAY_REASON:
        return Skip("unsafe", NESTED_REPLAY_REASON, forceable=True)
    if record and status == "succeeded" and record.is_resolved:
        return Skip("done", "it was resolved as executed")
    return _SKIPS_BY_STATUS.get(status)


def iter_outcome_skips(
    history: History, lineage: Lineage, claim: ReplayClaim, now: float
) -> Iterator[Skip]:
    """Yield the evidence that the work is done, denied, or being done elsewhere."""
    for call in lineage:
        if call.state == "SUCCESS":
            yield _SKIPS_BY_STATUS["succeeded"] if call.replay_of else Skip("done", "it succeeded")
        for fallback in history.get_fallbacks(call):
            if fallback.state == "SUCCESS" and not fallback.is_cached_result:
                yield Skip("done", f"its fallback {fallback.tool} answered")
    if (execution := claim.execution) and not execution.is_key_expired:
        # The log may show how a held call ended, although its process could not store that.
        latest_call = history.calls.get(execution.record.latest_call_id)
        has_ended = execution.status == "held" and latest_call and latest_call.state == "FAILURE"
        if not has_ended and (skip := get_status_skip(execution.status, execution.record)):
            yield skip
    for call in _iter_uncovered_calls(history, lineage, claim):
        subject = _describe_call(call)
        if _get_error_code(call) == "denied":
            yield Skip("denied", f"{subject} was denied")
        elif call.state == "HELD":
            yield Skip("held", f"{subject} is held for approval", forceable=True)
        elif not _has_ended(call):
            timeout = (
                _DEFAULT_TIMEOUT_SECONDS if call.timeout_seconds is None else call.timeout_seconds
            )
            if now - call.ended < timeout + _GRACE_SECONDS:
                detail = f"{subject} has no final event in the log, and may still be running"
                yield Skip("running", detail, forceable=True)


def iter_input_skips(call: RecordedCall) -> Iterator[Skip]:
    """Yield the reasons why `call` cannot be the template for a new call."""
    if call.fallback_for:
        yield Skip(
            "fallback", f"it was a fallback for {call.fallback_for}, which is the one to replay"
        )
    if _get_error_code(call) in _INVALID_CODES:
        yield Skip("invalid", f"it was refused as {_get_error_code(call)}")
    if call.arguments is None:
        yield Skip("incomplete", "the log does not hold its arguments")


def iter_safety_skips(
    history: History, lineage: Lineage, claim: ReplayClaim, effect: str | None
) -> Iterator[Skip]:
    """Yield the evidence that a new call with `effect` could repeat a side effect."""
    record = claim.execution.record if claim.execution else None
    if record and record.key_sent_at is not None and effect == "write":
        yield Skip("unsafe", "it may have run, and its tool is now a write", forceable=True)
    for call in _iter_uncovered_calls(history, lineage, claim):
        subject = _describe_call(call)
        may_have_run = call.maybe_executed or call.state == "HELD"
        safety = get_recorded_safety(call, maybe_executed=may_have_run)
        # It was safe to repeat with the effect that it had then, but that effect has changed.
        has_changed = not call.fallback_for and effect not in ("read", call.effect)
        if call.is_cached_result:
            continue
        if call.unsafe_to_repeat and call.effect != "write":
            yield Skip("unsafe", f"a write may have run inside {subject}", forceable=True)
        elif safety == "in_doubt" or (may_have_run and has_changed):
            yield Skip("unsafe", f"{subject} is a write that may have run", forceable=True)
        elif call.is_refused_duplicate and may_have_run:
            yield Skip("unsafe", f"{subject} repeated a call that may have run", forceable=True)
        elif not _has_ended(call) and any(map(_may_have_written, history.iter_nested_calls(call))):
            yield Skip("unsafe", f"a write may have run inside {subject}", forceable=True)
        elif safety == "rejected" and record is None and not call.fallback_for:
            yield REJECTED
    for call in lineage:
        if not (record and record.is_resolved) and _has_late_write(history, call):
            detail = f"a write may have run inside {_describe_call(call)} after it had failed"
            yield Skip("unsafe", detail, forceable=True)
        if call.fallbacks and not _is_covered(call, claim):
            yield from _iter_missing_fallback_skips(call, history.get_fallbacks(call))


def get_key_expiry(lineage: Lineage, claim: ReplayClaim, key_ttl: float) -> float | None:
    """Return the Unix time at which the upstream may forget the key, if it may have received it."""
    first_call = lineage[0]
    record = claim.execution.record if claim.execution else None
    times = [record.key_sent_at] if record and record.key_sent_at else []
    if not claim.covers_first_call:
        times += [call.started for call in lineage if call.maybe_executed]
        if first_call.replay_of and not (record and record.key_sent_at):
            # The call that first used the key is not in the log, so only a record can date it.
            times.append(first_call.started if record else 0.0)
        elif not first_call.replay_of and first_call.idempotency_key not in (None, first_call.id):
            times.append(first_call.started)  # The program may have used its key in another call.
    return min(times) + key_ttl if times else None


def create_key_expired_skip(key_ttl: float) -> Skip:
    detail = f"it may have run, and its key may be older than {format_duration(key_ttl)}"
    return Skip("key_expired", detail, forceable=True)


def iter_superseded_skips(
    history: History, call: RecordedCall, *, in_agent: bool
) -> Iterator[Skip]:
    """Yield the evidence that the program or the model has repeated `call` itself."""
    siblings = history.get_siblings(call)
    if call.replay_of or len(siblings.calls) < 2:
        return
    if not call.gaps and (duplicate := siblings.get_last_duplicate(call)) is not call:
        yield Skip("superseded", f"{duplicate.id} is the same call, under the same parent", True)
    # A model that retries seldom generates the same arguments twice.
    later = siblings.calls[-1] if in_agent or call.gaps else siblings.last_without_arguments
    if call.effect != "read" and later and later is not call and later.started >= call.ended:
        yield Skip("superseded", f"{later.id} came after it, and may have done its work", True)


def _iter_uncovered_calls(
    history: History, lineage: Lineage, claim: ReplayClaim
) -> Iterator[RecordedCall]:
    """Yield the calls and fallbacks of `lineage` whose outcome only the log can tell."""
    for call in lineage:
        if not _is_covered(call, claim):
            yield call
            yield from history.get_fallbacks(call)


def _is_covered(call: RecordedCall, claim: ReplayClaim) -> bool:
    """Whether `call` ran under the claim's record, which therefore holds its outcome."""
    if claim.execution is None:
        return False
    if claim.covers_first_call:
        return call.started <= claim.execution.updated_at or call.execution is not None
    record = claim.execution.record
    is_earlier = call.effect != "write" and call.started <= record.updated_at
    is_claimed = call.id == record.latest_call_id or (is_earlier and not _has_ended(call))
    return call.replay_of is not None and is_claimed


def _iter_missing_fallback_skips(
    call: RecordedCall, fallbacks: list[RecordedCall]
) -> Iterator[Skip]:
    # No fallback is tried after a cached result or a cancellation.
    if any(other.is_cached_result or other.stop_reason == "cancelled" for other in fallbacks):
        return
    logged_tools = {call.tool, *(other.tool for other in fallbacks)}
    for name in (name for other in (call, *fallbacks) for name in other.fallbacks):
        if name not in logged_tools:
            detail = f"its fallback {name} may have answered; the log does not show that it failed"
            yield Skip("unproven", detail, forceable=True)


def _has_ended(call: RecordedCall) -> bool:
    return call.state in ("SUCCESS", "FAILURE", "HELD")


def _has_late_write(history: History, call: RecordedCall) -> bool:
    """Whether a task that outlived `call` wrote, which its last event and record cannot show."""
    return any(
        nested.ended > call.ended
        and nested.replay_of is None
        and _may_have_written(nested)
        and (nested.effect != "idempotent" or nested.idempotency_key in (None, nested.id))
        for nested in history.iter_nested_calls(call)
    )


def _may_have_written(call: RecordedCall) -> bool:
    return call.effect != "read" and call.maybe_executed


def _get_error_code(call: RecordedCall) -> str | None:
    return call.error["code"] if call.error and call.state == "FAILURE" else None


def _describe_call(call: RecordedCall) -> str:
    if call.fallback_for:
        return f"its fallback {call.tool}"
    return f"its replay {call.id}" if call.replay_of else "it"
