"""The state of one tool call: its inputs, its outcome and its transition history."""

import json
from collections.abc import Collection, Iterable
from typing import Any

import msgspec

from fsm_tooluse._core.bound_context import capture_bound_context
from fsm_tooluse._core.errors import ToolError, create_rejection_error
from fsm_tooluse._core.response import Response
from fsm_tooluse._core.states import Effect, StopReason, ToolState
from fsm_tooluse._core.transition import Transition
from fsm_tooluse._forks import ProcessLock
from fsm_tooluse._redaction import DEFAULT_MASKER, Masker, redact_exception
from fsm_tooluse._serialization.snapshot import Snapshot, take_snapshot, to_safe_text
from fsm_tooluse._serialization.structure import have_identical_members
lazy from fsm_tooluse._core.saved_call import decode_call, encode_call
lazy from fsm_tooluse._core.timeline import build_live_timeline
lazy from fsm_tooluse._serialization.approval_preview import build_approval_preview

# The prefix of the `parent_id` of a model's calls, whose parent is a run and not a call.
AGENT_RUN_PREFIX = "run-"

_MAX_MESSAGE_BYTES = 2000
_MAX_DETAIL_BYTES = 500

_MASKER_UPDATE = ProcessLock()


class ExecutionReference(msgspec.Struct, frozen=True, omit_defaults=True):
    """Names, in a log event, the execution record that arbitrates a replay of the call.

    Attributes:
        store_id: None if the store could not be reached.
        is_local: Whether the store is the user's state directory.
        is_recorded: Whether the record existed, in which case its absence proves nothing.
    """

    record_id: str = msgspec.field(name="id")
    store_id: str | None = msgspec.field(name="store", default=None)
    is_local: bool = msgspec.field(name="local", default=False)
    is_recorded: bool = msgspec.field(name="recorded", default=False)


class ToolContext(msgspec.Struct, eq=False, weakref=True):
    """One call of a tool. `Runtime` creates and updates it; other code only reads it.

    Attributes:
        arguments: The validated arguments, or `raw_arguments` until validation has passed.
        raw_arguments: The arguments as the caller passed them, parsed if they were text, and
            rewritten so that they replay to the same values.
        scope: Caller-supplied metadata, such as the tenant.
        deadline: The caller's limit for the whole call in seconds, if it set one.
        step: The flow step that made the call, such as `steps[3].then[0]`.
        result: The tool's unredacted result, on SUCCESS.
        response: The last HTTP response, of any status.
        error: The last attempt's error, or the error that prevented any attempt.
        stop_reason: On FAILURE, why the call was not retried.
        maybe_executed: Whether any attempt may have taken effect. Once settled as true, it stays.
        unsafe_to_repeat: Whether running the call again could repeat a side effect.
        repairs: The syntax repairs that were applied to the argument text.
        expires_at: The Unix time after which no wait or attempt begins.
        time_limit: The timeout of the current attempt, in seconds.
        fallbacks: On FAILURE, the names of the fallback tools that are eligible to run.
        waits_for_breaker: Whether to wait for an open breaker, overriding the tool's policy.
        execution_id: The id of the call's execution record, if that is not the call's own id.
        duplicate_of: The earlier call with the same idempotency key whose result this call got.
        reconciled_error: If `reconcile` found the result, the attempt's error, as a dict.
        is_cached_result: Whether this is a `LastGood` fallback, which does not do the work.
        bound_context: The caller's structlog context, from when the call was first logged or saved.
        instance_digest: For a method: identifies its instance, unless that is the bound one.
        key_record_id: For a fallback: the record of the key that its tool's key function returned.
    """

    # A field is saved only if `saved_call.py` gives it a stored name.
    id: str
    tool_name: str
    arguments: Any
    raw_arguments: Any
    scope: dict[str, Any]
    effect: Effect | None = None
    base_masker: Masker = DEFAULT_MASKER
    # Whether the tool receives the caller's own containers, as a decorated function does.
    shares_arguments: bool = False
    deadline: float | None = None
    idempotency_key: str | None = None
    parent_id: str | None = None
    replay_of: str | None = None
    fallback_for: str | None = None
    step: str | None = None
    upstream: str | None = None
    state: ToolState = ToolState.IDLE
    attempts: int = 0
    result: Any = None
    response: Response | None = None
    error: ToolError | None = None
    stop_reason: StopReason | None = None
    maybe_executed: bool = False
    unsafe_to_repeat: bool = False
    history: list[Transition] = []
    repairs: list[str] = []
    awaiting_approval: bool = False
    decided_by: str | None = None
    expires_at: float | None = None
    time_limit: float | None = None
    fallbacks: tuple[str, ...] = ()
    waits_for_breaker: bool = False
    execution_id: str | None = None
    duplicate_of: str | None = None
    is_cached_result: bool = False
    bound_context: dict[str, Any] | None = None
    reconciled_error: dict[str, Any] | None = None
    instance_digest: str | None = None
    key_record_id: str | None = None

    # Process-local fields.
    redacted_snapshot: Snapshot | None = None
    lifecycle: Any = None
    # `raw_arguments` before they were rewritten for replay, or None if they were not.
    original_arguments: dict[str, Any] | None = None
    # Once it has ended: the `LateWriteGuard` for the tasks and threads that outlive the call.
    late_write_guard: Any = None
    # The `self` of a call of a decorated method.
    instance: Any = None
    execution_reference: ExecutionReference | None = None
    # For a replay or a redrive: the Unix time at which the first call started.
    requested_at: float | None = None

    @property
    def done(self) -> bool:
        """Whether the call has ended, in SUCCESS or FAILURE."""
        return self.state is ToolState.SUCCESS or self.state is ToolState.FAILURE

    def unwrap(self) -> Any:
        """Return the result. Raise a `ToolError` if the call failed or has not ended."""
        if self.state is ToolState.SUCCESS:
            return self.result
        if self.state is ToolState.FAILURE and self.error:
            raise self.error
        if self.awaiting_approval:
            error = create_rejection_error(
                "awaiting_approval",
                f"{self.tool_name} is held for approval: runtime.resume({self.id!r}, approve=True)",
            )
            raise error.copy(tool_name=self.tool_name, call_id=self.id)
        raise ToolError(
            f"call {self.id} is still in {self.state}",
            code="unfinished",
            maybe_executed=self.maybe_executed,
        )

    def conceal(self, *secrets: str) -> None:
        """Mask `secrets`, such as a freshly fetched token, in all later logs and model output."""
        self.register_secrets(secrets, ())

    def redact_from_logs(self, *secrets: str) -> None:
        """Mask `secrets` in all later logs, but not in what a model receives."""
        self.register_secrets((), secrets)

    def register_secrets(self, credentials: Collection[str], log_secrets: Iterable[str]) -> None:
        """Add secrets to the masker atomically: nested calls do so from several threads."""
        with _MASKER_UPDATE.lock:
            self.base_masker = self.base_masker.with_values(credentials, log_secrets)

    def shown_for_approval(self) -> str:
        """Return the validated arguments as untruncated JSON, masking only known secrets."""
        return json.dumps(build_approval_preview(self.arguments, self.masker), ensure_ascii=False)

    def get_redacted_arguments(self) -> Snapshot:
        """Return `raw_arguments`, masked. The copy is cached so that the tool cannot mutate it."""
        if self.redacted_snapshot is None:
            if self.scope:
                self.conceal(*take_snapshot(self.scope, self.base_masker).secrets)
            snapshot = take_snapshot(self.raw_arguments, self.base_masker)
            if snapshot.masked:
                # Only the validated arguments expose secrets in an object passed as JSON text.
                validated = snapshot
                if not have_identical_members(self.arguments, self.raw_arguments):
                    validated = take_snapshot(self.arguments, self.base_masker)
                self.redact_from_logs(*snapshot.secrets, *validated.secrets)
                snapshot = take_snapshot(self.raw_arguments, self.base_masker)
            # Reading `value` would decode the snapshot of a dict.
            if type(self.raw_arguments) is not dict and type(snapshot.value) is str:
                text = self.base_masker.mask_unparsed_text(snapshot.value)
                if text != snapshot.value:
                    snapshot = Snapshot(text, masked=((),))
            self.redacted_snapshot = snapshot
        return self.redacted_snapshot

    def get_redacted_context(self) -> dict[str, Any] | None:
        """Return `bound_context`, with the secrets of this call's arguments masked too."""
        return self.bound_context and dict(take_snapshot(self.bound_context, self.masker).value)

    @property
    def masker(self) -> Masker:
        """The masker for the tool's credentials and the secrets in this call's arguments."""
        if self.redacted_snapshot is None:
            self.get_redacted_arguments()
        return self.base_masker

    def redact_error(self, error: ToolError) -> ToolError:
        """Return a copy of `error` with its message and detail masked and truncated.

        The exceptions chained to `error` are masked in place, because tracebacks print them.
        """
        has_masked_arguments = bool(self.get_redacted_arguments().masked)
        masker = self.base_masker
        has_secrets = has_masked_arguments or bool(masker.values.segments)
        cause = error.__cause__
        if error.__traceback__ or cause is None:
            redact_exception(error, masker, has_secrets)
        else:
            # It only classifies `cause`. It was never raised, so only the copy can be printed.
            error.__cause__ = redact_exception(cause, masker, has_secrets)
        return error.copy(
            tool_name=self.tool_name,
            call_id=self.id,
            message=to_safe_text(str(error.message), masker, _MAX_MESSAGE_BYTES),
            detail=error.detail and to_safe_text(str(error.detail), masker, _MAX_DETAIL_BYTES),
        )

    def to_json(self) -> str:
        """Serialize the call. The text is lossless, so it contains the arguments' secrets.

        Raises:
            TypeError: An argument or the result is not serializable.
        """
        self.bound_context = self.bound_context or capture_bound_context(self.base_masker)
        return encode_call(self, self.base_masker)

    @classmethod
    def from_json(cls, text: str | bytes) -> ToolContext:
        """Deserialize the output of `to_json`. Raise ValueError for any other `text`."""
        return decode_call(text, cls)

    def __repr__(self) -> str:
        approval = ", awaiting approval" if self.awaiting_approval else ""
        error = f", {self.error!r}" if self.error else ""
        return (
            f"<ToolContext {self.tool_name!r} {self.id}: {self.state}{approval}, "
            f"attempts={self.attempts}{error}>"
        )

    def _repr_html_(self) -> str:
        return build_live_timeline(self).to_html()

    # Pretty printers would otherwise list every field of the Struct, including secrets.
    __rich_repr__ = None  # type: ignore[assignment]
