"""The stored event format: one event per transition, with explicit field names."""

from collections.abc import Callable
from contextlib import suppress
from typing import Any, Literal

import msgspec
from msgspec import UNSET, field

from fsm_tooluse._core.bound_context import capture_bound_context
from fsm_tooluse._core.context import ExecutionReference, ToolContext
from fsm_tooluse._core.response import Response
from fsm_tooluse._core.states import ToolState
from fsm_tooluse._core.transition import Transition
from fsm_tooluse._policy.breaker import BreakerTransition
from fsm_tooluse._redaction import MASK, Masker
from fsm_tooluse._serialization.snapshot import (
    Snapshot,
    ValuePath,
    take_result_snapshot,
    take_snapshot,
)

VERSION = 1
MAX_PAYLOAD_BYTES = 64 * 1024
_MAX_PATH_COUNT = 100

# Plain strings encode faster than enum members.
_STATE_NAMES = {state: state.value for state in ToolState}

# Whether validating this JSON form of a call's arguments reproduces the original values.
type RoundTripCheck = Callable[[Any], bool]


class Defect(msgspec.Struct, frozen=True):
    """Why an event that was read from a log must not be replayed.

    Attributes:
        reason: "incomplete" if it is not intact, or "unproven" if its author is uncertain.
    """

    reason: Literal["incomplete", "unproven"] = field(name="reason")
    cause: str = field(name="cause")


class ToolEvent(msgspec.Struct, omit_defaults=True, gc=False):
    """One transition of one call. The fields after `attempt` appear only where they apply."""

    event: str = field(name="event")
    v: int = field(name="v")
    ts: float = field(name="ts")
    call_id: str = field(name="call_id")
    seq: int = field(name="seq")
    tool: str = field(name="tool")
    source: str = field(name="source")
    dest: str = field(name="dest")
    trigger: str = field(name="trigger")
    attempt: int = field(name="attempt")
    # On a wait or a failure.
    reason: str | None = field(name="reason", default=None)
    delay: float | None = field(name="delay", default=None)
    error: dict[str, Any] | None = field(name="error", default=None)
    stop_reason: str | None = field(name="stop_reason", default=None)
    unsafe_to_repeat: bool = field(name="unsafe_to_repeat", default=False)
    fallbacks: tuple[str, ...] = field(name="fallbacks", default=())
    # On the first event, and again on a failure, so that it can be replayed from that line alone.
    arguments: Any = field(name="arguments", default=UNSET)
    effect: str | None = field(name="effect", default=None)
    upstream: str | None = field(name="upstream", default=None)
    scope: dict[str, Any] | None = field(name="scope", default=None)
    context: dict[str, Any] | None = field(name="bound_context", default=None)
    idempotency_key: str | None = field(name="idempotency_key", default=None)
    parent_id: str | None = field(name="parent_id", default=None)
    replay_of: str | None = field(name="replay_of", default=None)
    fallback_for: str | None = field(name="fallback_for", default=None)
    step: str | None = field(name="step", default=None)
    repairs: tuple[str, ...] = field(name="repairs", default=())
    started: float | None = field(name="started", default=None)
    execution: ExecutionReference | None = field(name="execution", default=None)
    instance_digest: str | None = field(name="instance_digest", default=None)
    # On every fallback call since release 0.2.0: whether it is a `LastGood` result.
    cached: bool | None = field(name="cached", default=None)
    # On an attempt.
    time_limit: float | None = field(name="time_limit", default=None)
    decided_by: str | None = field(name="decided_by", default=None)
    # On the transition out of CALLING: the raw output, unless `result` will contain it.
    response: dict[str, Any] | None = field(name="response", default=None)
    returned: Any = field(name="returned", default=UNSET)
    # On success.
    duplicate_of: str | None = field(name="duplicate_of", default=None)
    reconciled: str | None = field(name="reconciled", default=None)
    result: Any = field(name="result", default=UNSET)
    # Paths at which this event differs from the live values. Each starts with a stored field name.
    masked: tuple[ValuePath, ...] = field(name="masked", default=())
    cut: tuple[ValuePath, ...] = field(name="cut", default=())
    lost: tuple[ValuePath, ...] = field(name="lost", default=())
    # With an encryption key: the whole event, of which the other fields are then a summary.
    encrypted: str | None = field(name="encrypted", default=None)
    # Set only by the log reader, and kept when `trace --json` writes the event again.
    defect: Defect | None = field(name="defect", default=None)

    def attach_snapshot(self, stored_name: str, snapshot: Snapshot) -> Any:
        """Record the masked, cut and lost paths of `snapshot`, and return the value to store."""
        if snapshot.masked or snapshot.cut or snapshot.lost:
            self.masked += _prefix_paths(stored_name, snapshot.masked)
            self.cut += _prefix_paths(stored_name, snapshot.cut)
            self.lost += _prefix_paths(stored_name, snapshot.lost)
        return snapshot.get_encodable()


class BreakerEvent(msgspec.Struct, omit_defaults=True, gc=False):
    """One transition of one upstream's breaker."""

    event: str = field(name="event")
    v: int = field(name="v")
    ts: float = field(name="ts")
    upstream: str = field(name="upstream")
    source: str = field(name="source")
    dest: str = field(name="dest")
    trigger: str = field(name="trigger")
    cooldown: float | None = field(name="cooldown", default=None)


def event_to_dict(event: ToolEvent | BreakerEvent) -> dict[str, Any]:
    """Return a deep copy of `event`, exactly as a journal reader would decode it."""
    fields: dict[str, Any] = msgspec.json.decode(msgspec.json.encode(event))
    return fields


def build_breaker_event(upstream: str, transition: BreakerTransition, now: float) -> BreakerEvent:
    return BreakerEvent(
        event="breaker_transition",
        v=VERSION,
        ts=now,
        upstream=upstream,
        source=transition.source.value,
        dest=transition.dest.value,
        trigger=transition.trigger,
        cooldown=transition.cooldown,
    )


def build_tool_events(
    call: ToolContext,
    transitions: list[Transition],
    round_trips: RoundTripCheck,
    include_payloads: bool,
    returned: Any,
) -> list[ToolEvent]:
    """Build the events for the latest `transitions` of `call`.

    Args:
        include_payloads: Whether to include the response and the result.
        returned: The function's return value before its result contract was applied, or UNSET.
    """
    events = []
    for transition in transitions:
        trigger = transition.trigger
        event = ToolEvent(
            "tool_transition",
            VERSION,
            transition.ts,
            call.id,
            transition.seq,
            call.tool_name,
            _STATE_NAMES[transition.source],
            _STATE_NAMES[transition.dest],
            trigger,
            transition.attempt,
        )
        events.append(event)
        if trigger == "start":
            _add_call_fields(event, call, round_trips)
        elif trigger == "attempt":
            event.time_limit = call.time_limit
            event.decided_by = call.decided_by
        elif trigger == "succeed":
            event.duplicate_of = call.duplicate_of
            if call.reconciled_error:
                event.reconciled = call.reconciled_error["code"]
            if include_payloads:
                snapshot = take_result_snapshot(call.result, call.masker, MAX_PAYLOAD_BYTES)
                event.result = event.attach_snapshot("result", snapshot)
        elif trigger != "respond":
            _add_wait_or_failure_fields(event, call, transition, round_trips)
        if transition.source is ToolState.CALLING and include_payloads:
            if call.response:
                snapshot = _snapshot_response(call.response, call.masker)
                event.response = event.attach_snapshot("response", snapshot)
            elif returned is not UNSET and trigger == "respond":
                snapshot = take_result_snapshot(returned, call.masker, MAX_PAYLOAD_BYTES)
                event.returned = event.attach_snapshot("returned", snapshot)
    return events


def _add_wait_or_failure_fields(
    event: ToolEvent, call: ToolContext, transition: Transition, round_trips: RoundTripCheck
) -> None:
    event.reason = transition.reason
    event.delay = transition.delay
    event.error = transition.error.to_dict() if transition.error else None
    if transition.trigger == "fail":
        _add_call_fields(event, call, round_trips)
        event.started = call.history[0].ts
        event.decided_by = call.decided_by
        event.stop_reason = call.stop_reason
        event.fallbacks = call.fallbacks
        event.unsafe_to_repeat = call.unsafe_to_repeat


def _add_call_fields(event: ToolEvent, call: ToolContext, round_trips: RoundTripCheck) -> None:
    snapshot = call.get_redacted_arguments()
    if snapshot.lost and not snapshot.masked and not snapshot.cut and round_trips(snapshot.value):
        snapshot.lost = ()
    event.arguments = event.attach_snapshot("arguments", snapshot)
    event.effect = call.effect
    event.idempotency_key = call.idempotency_key
    event.parent_id = call.parent_id
    event.replay_of = call.replay_of
    event.execution = call.execution_reference
    if call.fallback_for:
        event.fallback_for = call.fallback_for
        event.cached = call.is_cached_result
    event.step = call.step
    event.instance_digest = call.instance_digest
    if call.upstream != call.tool_name:
        event.upstream = call.upstream
    if call.scope:
        event.scope = event.attach_snapshot("scope", take_snapshot(call.scope, call.masker))
    if call.repairs:
        event.repairs = tuple(call.repairs)
    if context := call.bound_context or capture_bound_context(call.base_masker):
        call.bound_context = context
        event.context = call.get_redacted_context()


def _snapshot_response(response: Response, masker: Masker) -> Snapshot:
    """Snapshot `response` for the journal. A body that is not UTF-8 is stored as Latin-1."""
    encoding = "utf-8"
    try:
        body = response.body.decode()
    except UnicodeDecodeError:
        encoding = "latin-1"
        body = response.body[: 2 * MAX_PAYLOAD_BYTES].decode(encoding)
    # A header such as Set-Cookie is masked apart, which keeps the others on the fast path.
    headers = response.headers.by_lowercase_name.copy()
    if secret_names := set(filter(masker.is_secret_name, headers)):
        headers = {name: value for name, value in headers.items() if name not in secret_names}
    fields = {
        "status": response.status,
        "url": response.url,
        "redirected": response.redirected,
        "headers": headers,
        "encoding": encoding,
    }
    snapshot = _snapshot_response_head(fields, masker)
    if secret_names and "headers" in snapshot.value:
        for name in sorted(map(masker.mask_values, secret_names)):
            snapshot.value["headers"][name] = MASK
            snapshot.masked += (("headers", name),)
    body_snapshot = _snapshot_body(body, masker)
    return Snapshot(
        snapshot.value | {"body": body_snapshot.value},
        masked=snapshot.masked + ((("body",),) if body_snapshot.masked else ()),
        cut=snapshot.cut + ((("body",),) if body_snapshot.cut else ()),
        lost=snapshot.lost + ((("body",),) if body_snapshot.lost else ()),
    )


def _snapshot_response_head(fields: dict[str, Any], masker: Masker) -> Snapshot:
    """`take_snapshot`, without checking and copying `fields`, which is a new dict of strings."""
    with suppress(TypeError, ValueError):
        encoded = msgspec.json.encode(fields)
        if len(encoded) <= MAX_PAYLOAD_BYTES and not masker.may_contain_secret(encoded):
            return Snapshot(fields)
    return take_snapshot(fields, masker, MAX_PAYLOAD_BYTES)


def _snapshot_body(body: str, masker: Masker) -> Snapshot:
    if len(body) <= MAX_PAYLOAD_BYTES:
        if not masker.may_contain_secret(body):
            return Snapshot(body)
        # Masking the parsed structure keeps the body valid JSON, which offline replay needs.
        try:
            snapshot = take_result_snapshot(msgspec.json.decode(body), masker)
        except ValueError, RecursionError:
            pass
        else:
            if snapshot.masked:
                body = msgspec.json.encode(snapshot.get_encodable()).decode()
            return Snapshot(body, masked=snapshot.masked, cut=snapshot.cut, lost=snapshot.lost)
    return take_snapshot(body, masker, MAX_PAYLOAD_BYTES)


def _prefix_paths(stored_name: str, paths: tuple[ValuePath, ...]) -> tuple[ValuePath, ...]:
    """Prefix `paths` with `stored_name`. If there are too many, parents replace the deepest."""
    prefixed = dict.fromkeys((stored_name, *path) for path in paths)
    while len(prefixed) > _MAX_PATH_COUNT:
        depth = max(map(len, prefixed)) - 1
        prefixed = dict.fromkeys(path[:depth] for path in prefixed)
    return tuple(prefixed)
