"""A call reconstructed from log events."""

import sys
from typing import Any, Literal

import msgspec

from fsm_tooluse._core.context import ExecutionReference
from fsm_tooluse._journal.encrypted_event import DecryptedEvent
from fsm_tooluse._journal.events import Defect, ToolEvent
from fsm_tooluse._serialization.snapshot import ValuePath

type RecordedOutcome = Literal["SUCCESS", "FAILURE", "HELD", "IN_DOUBT", "UNFINISHED"]
# Which events a call retains: all, all without responses and results, or none.
type DetailLevel = Literal["payloads", "events", "summary"]

_OUTCOMES: dict[str, RecordedOutcome] = {"succeed": "SUCCESS", "fail": "FAILURE", "ask": "HELD"}
_REPLAY_INPUT_FIELDS = ("arguments", "scope")

_encode_json = msgspec.json.Encoder().encode
_decode_events = msgspec.json.Decoder(list[ToolEvent]).decode


class RecordedCall(msgspec.Struct, gc=False):
    """The aggregate of one call's events. A log may contain only some of them.

    Attributes:
        state: The outcome. HELD awaits approval. With no final event in the log, it is IN_DOUBT
            if `in_doubt`, and otherwise UNFINISHED.
        in_doubt: Whether it may have executed, and nobody has resolved it. A FAILURE can be.
        answered_by: The id of a replay that succeeded.
        execution_status: The current status of its execution record, if a store was read.
        run_id: The id of the outermost flow run, agent run or call that it was made in.
        context: The values that were bound with `structlog.contextvars`, masked.
        last_state: The machine's state after the last event.
        started, ended: The Unix times of the call's start and of its last event.
        error: The last error, in `ToolError.to_dict` format. None on SUCCESS.
        arguments: The masked arguments. None if the log does not contain them.
        gaps: Where the recorded arguments and scope differ from the live ones: "masked", "cut"
            or "lost", with a path such as `("arguments", "password")`.
        timeout_seconds: The attempt timeout or the wait delay of the last event.
        has_start: Whether the log contains the first event. A WARNING or ERROR log does not.
        instance_digest: For a method: identifies its instance, unless that was the bound one.
        defect: Why the call's events cannot be trusted for a replay, if they cannot.
        unmasked_input: From an encrypted log, the live arguments and scope, secrets included.
    """

    id: str
    tool: str
    started: float
    ended: float = 0.0
    state: RecordedOutcome = "UNFINISHED"
    last_state: str = "IDLE"
    attempts: int = 0
    error: dict[str, Any] | None = None
    stop_reason: str | None = None
    unsafe_to_repeat: bool = False
    fallbacks: tuple[str, ...] = ()
    arguments: Any = None
    scope: dict[str, Any] | None = None
    gaps: tuple[tuple[str, ValuePath], ...] = ()
    effect: str | None = None
    upstream: str | None = None
    idempotency_key: str | None = None
    parent_id: str | None = None
    step: str | None = None
    replay_of: str | None = None
    fallback_for: str | None = None
    timeout_seconds: float | None = None
    has_start: bool = False
    execution: ExecutionReference | None = None
    is_cached_result: bool = False
    defect: Defect | None = None
    unmasked_input: str | None = None
    context: dict[str, Any] | None = None
    in_doubt: bool = False
    answered_by: str | None = None
    execution_status: str | None = None
    run_id: str | None = None
    instance_digest: str | None = None

    _has_intact_failure: bool = False
    _last_seq: int = -1
    # Encoded as JSON, events use a third of the memory.
    _encoded_events: bytes = b""

    @property
    def events(self) -> list[ToolEvent]:
        """The deduplicated events in `seq` order, decoded on each access."""
        return _decode_events(self._encoded_events) if self._encoded_events else []

    @property
    def duration(self) -> float:
        return max(self.ended - self.started, 0.0)

    @property
    def is_resolved(self) -> bool:
        """Whether it did not succeed, but a replay, a redrive or an operator completed its work."""
        return not self.in_doubt and bool(self.answered_by or self.execution_status == "succeeded")

    @property
    def is_refused_duplicate(self) -> bool:
        """Whether it made no attempt, and only reports the status of another call with its key."""
        return self.stop_reason == "unsafe_to_repeat" and not self.attempts

    @property
    def maybe_executed(self) -> bool:
        """Whether the tool may have taken effect, according to the log."""
        if self.state == "FAILURE" and self.error and not self.defect:
            return bool(self.error.get("maybe_executed", True))
        return self.state != "HELD"

    def merge_events(self, events: list[ToolEvent], detail: DetailLevel) -> None:
        """Merge `events`, which may be out of order or duplicated."""
        events = self._resolve_defects(events)
        last_seq = self._last_seq
        in_order = last_seq < 0
        for event in events:
            if event.seq > last_seq:
                last_seq = event.seq
                latest = event
                if event.error:
                    self.error = event.error
            else:
                in_order = False
                is_last = event.seq == last_seq and (
                    event.trigger == "fail" or not self._has_intact_failure
                )
                if is_last and event.error and "detail" in event.error:
                    self.error = event.error
            if event.trigger in ("start", "fail"):
                self._merge_call_fields(event)
            elif event.effect:
                self.effect = self.effect or sys.intern(event.effect)
                event.effect = None  # It then equals the journal's copy of this wait.
        if last_seq > self._last_seq:
            self._apply_latest_event(latest)
        if self.state == "SUCCESS":
            self.error = None
        if detail != "summary":
            self._store_events(
                events if in_order else _deduplicate_events([*self.events, *events]), detail
            )

    def _resolve_defects(self, events: list[ToolEvent]) -> list[ToolEvent]:
        """Return the `events` to merge. An intact failure event supersedes every defective one."""
        defect = self.defect
        for event in events:
            if event.defect:
                if defect is None or defect.reason == "unproven":
                    defect = event.defect
            elif event.trigger == "fail":
                self._has_intact_failure = True
        if defect is None or not self._has_intact_failure:
            self.defect = defect
            return events
        if self.defect:
            events = [*self.events, *events]
            initial = RecordedCall(self.id, self.tool, self.started, _has_intact_failure=True)
            for name in self.__struct_fields__:
                setattr(self, name, getattr(initial, name))
        return [event for event in events if not event.defect]

    def _merge_call_fields(self, event: ToolEvent) -> None:
        self.has_start |= event.trigger == "start"
        if event.trigger == "fail":
            self.tool = sys.intern(event.tool)  # Only this event's fields have a checksum.
        self.started = min(self.started, event.ts if event.started is None else event.started)
        # A duplicate failure event may be truncated, so it never clears these fields.
        self.stop_reason = self.stop_reason or event.stop_reason
        self.fallbacks = self.fallbacks or event.fallbacks
        self.unsafe_to_repeat |= event.unsafe_to_repeat
        # A store's id vouches only for its own event, so other arguments must not inherit it.
        if self.execution is None or (
            event.arguments is not msgspec.UNSET
            and (
                event.trigger == "fail"
                or (event.arguments, event.scope) != (self.arguments, self.scope)
            )
        ):
            self.execution = event.execution
        self.context = self.context or event.context
        # An application log omits arguments that a journal read alongside it has supplied.
        if self.arguments is not None and event.arguments is msgspec.UNSET:
            return
        if event.arguments is not msgspec.UNSET:
            self.arguments = {} if event.arguments is None else event.arguments
        if isinstance(event, DecryptedEvent):
            self.unmasked_input = self.unmasked_input or event.unmasked_input
        self.effect = event.effect and sys.intern(event.effect)
        self.scope = event.scope
        self.upstream = event.upstream
        self.idempotency_key = event.idempotency_key
        self.parent_id = event.parent_id
        self.replay_of = event.replay_of
        self.fallback_for = event.fallback_for
        self.step = event.step
        self.instance_digest = event.instance_digest
        if event.fallback_for:
            # Release 0.1.0 has no `cached` field, and marks a cached result only by its tool name.
            is_released_name = event.cached is None and event.tool.endswith(":last_good")
            self.is_cached_result = event.cached or is_released_name
        self.gaps = ()
        if event.masked or event.cut or event.lost:
            paths_by_kind = {"masked": event.masked, "cut": event.cut, "lost": event.lost}
            self.gaps = tuple(
                (kind, path)
                for kind, paths in paths_by_kind.items()
                for path in paths
                if path and path[0] in _REPLAY_INPUT_FIELDS
            )

    def _apply_latest_event(self, event: ToolEvent) -> None:
        self._last_seq = event.seq
        self.last_state = event.dest
        self.ended = event.ts
        self.state = _OUTCOMES.get(event.trigger, "UNFINISHED")
        self.attempts = event.attempt
        self.timeout_seconds = event.time_limit or event.delay

    def _store_events(self, events: list[ToolEvent], detail: DetailLevel) -> None:
        if detail == "events":
            for event in events:
                event.response = None
                event.returned = event.result = msgspec.UNSET
        self._encoded_events = _encode_json(events)

    def __repr__(self) -> str:
        return f"<RecordedCall {self.tool!r} {self.id}: {self.state}>"


def _deduplicate_events(events: list[ToolEvent]) -> list[ToolEvent]:
    """Sort `events` by `seq`, keeping the largest of any duplicates, which is the journal's."""
    by_seq = {event.seq: event for event in sorted(events, key=lambda e: len(_encode_json(e)))}
    return [by_seq[seq] for seq in sorted(by_seq)]
