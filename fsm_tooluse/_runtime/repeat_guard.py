"""Keeps a model from repeating a write within one conversation.

The guard only selects the execution record that a call runs under, and the execution log decides.
A repeat (the same tool, scope and validated arguments) shares the earlier call's record until the
conversation has received that call's success:

    in_doubt          fails with `unsafe_to_repeat`
    running           waits for the owner, and gets its outcome
    held              returns the held call, so nothing is held twice
    failed, rejected  runs, with the same idempotency key if the upstream may have received it
    succeeded         gets the stored result (resolved, approved or replayed elsewhere)

A flow or a sub-agent resumes its saved run instead, whose calls have their own records.

After that, a repeat is deliberate and gets a new record.

An anonymous conversation may continue any other anonymous one, or belong to another user. It never
shares their records, which would merge two users' writes, but their writes in doubt block it.
"""

import json
from contextlib import suppress

import msgspec
from msgspec import field

from fsm_tooluse._core.context import ToolContext
from fsm_tooluse._core.errors import ToolError, create_rejection_error
from fsm_tooluse._core.states import ToolState
from fsm_tooluse._executions.execution import Execution
from fsm_tooluse._executions.idempotency import (
    KEY_PREFIX,
    compute_digest,
    find_secret_arguments,
    protect_digest,
)
from fsm_tooluse._executions.lease import LeaseOptions
from fsm_tooluse._executions.record import RETENTION_SECONDS
from fsm_tooluse._executions.reducers import LEASE_SECONDS
from fsm_tooluse._policy.store import StoreUnavailableError, Table, get_value, swap_value
from fsm_tooluse._runtime.engine import Engine
from fsm_tooluse._runtime.execution_coordinator import create_deduplication_error
from fsm_tooluse._runtime.lifecycle import Lifecycle
from fsm_tooluse._serialization.snapshot import compute_fingerprint, take_snapshot
from fsm_tooluse._tools.parameters import validate_call_arguments


class _RecordPointer(msgspec.Struct, frozen=True):
    """Locates an execution. `call_id` finds it if the tool's key function chose another record."""

    record_id: str = field(name="record_id")
    call_id: str = field(name="call_id")
    stored_at: float = field(name="stored_at", default=0.0)


# Unsynced, because the record's synced write follows before any attempt.
_POINTERS: Table[_RecordPointer | None] = Table(
    "conversation_calls.v1",
    _RecordPointer,
    None,
    lifetime=366 * 86400,
    capacity=200_000,
    synced=False,
)
# The records whose success a conversation has received.
_DELIVERED: Table[bool] = Table(
    "conversation_results.v1",
    bool,
    False,
    lifetime=RETENTION_SECONDS,
    capacity=200_000,
    synced=False,
)
# The unfinished writes of all anonymous conversations, by scope and fingerprint.
_ANONYMOUS_WRITES: Table[tuple[_RecordPointer, ...]] = Table(
    "anonymous_writes.v1",
    tuple[_RecordPointer, ...],
    (),
    lifetime=366 * 86400,
    capacity=200_000,
    synced=False,
)


class RepeatGuard:
    """Guards the calls of one conversation. Its state is in the store, so instances are cheap.

    Each method that takes a `lifecycle` needs one fresh from `Engine.create_call`.

    A `request_id` names one request of the model, and must be unique within the conversation. A
    request that is delivered again, after a crash or an approval, gets its recorded outcome.
    """

    def __init__(self, engine: Engine, conversation_id: str, *, is_anonymous: bool = False) -> None:
        self.conversation_id = conversation_id
        self._engine = engine
        self._is_anonymous = is_anonymous

    def bind_call(self, lifecycle: Lifecycle, request_id: str | None = None) -> ToolContext | None:
        """Select the call's record. Return the held call that it repeats, or None to run it."""
        call = lifecycle.call
        validated_call = _validate_copy(lifecycle) if needs_guard(lifecycle) else None
        if validated_call is None:
            return None
        fingerprint = protect_digest(
            fingerprint_call(validated_call, lifecycle.tool.parameters.generated),
            find_secret_arguments(validated_call, lifecycle.tool.masker),
        )
        try:
            return self._bind_record(lifecycle, fingerprint, request_id)
        except StoreUnavailableError as error:
            if call.effect != "read":
                call.error = create_deduplication_error(error)
            return None

    def record_delivery(self, call: ToolContext) -> None:
        """Record that the conversation has received the outcome of `call`."""
        has_record = call.effect != "read" or call.execution_id or was_approval_requested(call)
        if call.state is ToolState.SUCCESS and has_record:
            key = self._get_delivery_key(call.execution_id or call.id)
            # Without the marker, one repeat gets the stored result instead of running.
            with suppress(StoreUnavailableError):
                self._engine.store.update(_DELIVERED, key, swap_value, True)

    def _bind_record(
        self, lifecycle: Lifecycle, fingerprint: str, request_id: str | None
    ) -> ToolContext | None:
        call = lifecycle.call
        store = self._engine.store
        call_key = compute_digest([self.conversation_id, call.scope, fingerprint])
        request_key = None if request_id is None else compute_digest([call_key, request_id])
        pointer = None
        earlier = None
        if request_key:
            pointer, age = store.update(_POINTERS, request_key, _get_pointer_and_age, None)
            earlier = self._find_execution(pointer)
            if earlier and earlier.status == "rejected":
                call.execution_id = earlier.record_id  # A replay must be claimed there.
                call.error = get_recorded_error(earlier)
                return None
            if pointer and not earlier and age > lifecycle.tool.idempotency_key_ttl:
                message = f"not executed again, because the record of {pointer.call_id} has expired"
                call.error = create_rejection_error("unsafe_to_repeat", message)
                return None
        if pointer and earlier:
            pointer = _RecordPointer(earlier.record_id, call.id)
        else:
            pointer, earlier = self._select_record(lifecycle, call_key)
        can_write = call.effect != "read" and (earlier is None or earlier.status != "succeeded")
        if self._is_anonymous and can_write:
            write_key = compute_digest([call.scope, fingerprint])
            in_doubt = self._register_anonymous_write(write_key, pointer)
            if in_doubt and not (earlier and earlier.status in ("held", "in_doubt")):
                message = (
                    f"not executed, because the identical call {in_doubt.call_id} may have "
                    "executed, and without a conversation_id this call may be its repeat"
                )
                call.error = create_rejection_error("unsafe_to_repeat", message)
                return None
        if request_key:
            store.update(_POINTERS, request_key, _store_pointer, pointer)
        if earlier and earlier.status == "held" and earlier.call:
            return earlier.call

        is_shared = pointer.record_id != call.id
        if is_shared:
            call.execution_id = pointer.record_id
            _reuse_idempotency_key(lifecycle, earlier)
        is_lazy = call.effect == "read" and not is_shared
        options = LeaseOptions(is_new=is_lazy, is_lazy=is_lazy, keeps_result=True)
        if is_shared and (resumes := lifecycle.tool.resumes) and call.effect != "read":
            root_id = earlier.call_id if earlier else pointer.record_id
            call.replay_of = call.replay_of or root_id
            if call.replay_of == root_id and resumes(root_id):
                options = msgspec.structs.replace(options, runnable=("failed", "in_doubt"))
        self._engine.executions.attach_lease(lifecycle, options)
        return None

    def _select_record(
        self, lifecycle: Lifecycle, call_key: str
    ) -> tuple[_RecordPointer, Execution | None]:
        """Atomically point `call_key` at the record for `call`. Also return that execution."""
        call = lifecycle.call
        store = self._engine.store
        while True:
            previous, age = store.update(_POINTERS, call_key, _get_pointer_and_age, None)
            earlier = self._find_execution(previous)
            if earlier:
                is_finished = earlier.status == "succeeded" and self._is_delivered(earlier)
                is_finished |= earlier.status == "rejected" and bool(lifecycle.tool.resumes)
                record_id = call.id if is_finished else earlier.record_id
            elif previous and age < LEASE_SECONDS and call.effect != "read":
                record_id = previous.record_id  # A concurrent call is about to acquire it.
            else:
                record_id = call.id
            pointer = _RecordPointer(record_id, call.id)
            if store.update(_POINTERS, call_key, _replace_pointer, (previous, pointer)):
                return pointer, None if record_id == call.id else earlier

    def _register_anonymous_write(self, key: str, pointer: _RecordPointer) -> Execution | None:
        """Add `pointer` to the unfinished writes at `key`, unless one is in doubt: return that."""
        store = self._engine.store
        finished: set[_RecordPointer] = set()
        missing: set[_RecordPointer] = set()
        for other in store.update(_ANONYMOUS_WRITES, key, get_value, None):
            execution = self._find_execution(other)
            if execution is None:
                missing.add(other)
            elif execution.status == "in_doubt":
                return execution
            elif execution.status not in ("running", "held"):
                finished.add(other)

        def add_pointer(
            pointers: tuple[_RecordPointer, ...], _event: None, now: float
        ) -> tuple[tuple[_RecordPointer, ...], None]:
            # A record that is missing may be about to be acquired.
            expired = {other for other in missing if now - other.stored_at > LEASE_SECONDS}
            kept = [
                other
                for other in pointers
                if other not in finished and other not in expired
                if other.record_id != pointer.record_id
            ]
            return (*kept, msgspec.structs.replace(pointer, stored_at=now)), None

        store.update(_ANONYMOUS_WRITES, key, add_pointer, None)
        return None

    def _find_execution(self, pointer: _RecordPointer | None) -> Execution | None:
        log = self._engine.executions.log
        if pointer is None:
            return None
        return log.get_execution(pointer.record_id) or log.find_execution(pointer.call_id)

    def _is_delivered(self, execution: Execution) -> bool:
        key = self._get_delivery_key(execution.record_id)
        return self._engine.store.update(_DELIVERED, key, get_value, None)

    def _get_delivery_key(self, record_id: str) -> str:
        return compute_digest([self.conversation_id, record_id])


def needs_guard(lifecycle: Lifecycle) -> bool:
    """Whether the call may write or be held. `bind_call` does no I/O for any other call."""
    call = lifecycle.call
    tool = lifecycle.tool
    has_fallback_tool = any(isinstance(option, str) for option in tool.fallback)
    return not call.error and (call.effect != "read" or bool(tool.approval) or has_fallback_tool)


def was_approval_requested(call: ToolContext) -> bool:
    return any(transition.trigger == "ask" for transition in call.history)


def approve_continuation(lifecycle: Lifecycle, decided_by: str | None) -> None:
    """Approve a call that resumes a saved run, which the approval of its first call covers."""
    lifecycle.validate()
    if lifecycle.needs_approval:
        lifecycle.request_approval()
        lifecycle.handle_decision(True, decided_by)


def get_recorded_error(execution: Execution) -> ToolError:
    """Return the error of an execution that did not take effect, with any operator's reason."""
    error = execution.error or ToolError(f"the call is {execution.status}", code=execution.status)
    message = error.message
    is_decided = execution.record.is_resolved or error.code == "denied"
    if is_decided and execution.reason and execution.reason not in message:
        message = f"{message}: {execution.reason}"
    return error.copy(message=message, maybe_executed=False)


def fingerprint_request(lifecycle: Lifecycle) -> str | None:
    """Return the fingerprint of a call that has not started, or None if it is invalid."""
    validated_call = _validate_copy(lifecycle)
    generated = lifecycle.tool.parameters.generated
    return fingerprint_call(validated_call, generated) if validated_call else None


def _validate_copy(lifecycle: Lifecycle) -> ToolContext | None:
    validated_call = msgspec.structs.replace(lifecycle.call, repairs=[])
    try:
        validate_call_arguments(validated_call, lifecycle.tool.parameters)
    except Exception:
        return None  # Validation in the lifecycle will reject the call.
    return validated_call


def fingerprint_call(call: ToolContext, generated: tuple[str, ...]) -> str:
    """Hash the tool name and arguments, excluding the `generated` defaults."""
    arguments = call.arguments
    if call.error and call.error.code == "truncated_arguments":
        arguments = None  # The truncation point differs on each try.
    elif generated and isinstance(arguments, dict):
        arguments = {name: value for name, value in arguments.items() if name not in generated}
    snapshot = take_snapshot(arguments)
    values = json.loads(json.dumps(snapshot.value), parse_float=_parse_number)
    return compute_fingerprint([call.tool_name, values, snapshot.secrets])


def _parse_number(text: str) -> int | float:
    """Normalize 5.0 to 5: the schema type "number" does not coerce either to the other."""
    number = float(text)
    return int(number) if number.is_integer() else number


def _reuse_idempotency_key(lifecycle: Lifecycle, earlier: Execution | None) -> None:
    call = lifecycle.call
    if earlier is None:
        if call.effect == "idempotent":
            call.idempotency_key = call.execution_id  # The first call's id is its default key.
    elif earlier.call and (earlier.record.key_sent_at or earlier.record_id.startswith(KEY_PREFIX)):
        call.idempotency_key = earlier.call.idempotency_key
        if lifecycle.tool.parameters.generated:
            # An upstream refuses a known key with other values.
            call.raw_arguments = earlier.call.raw_arguments


type _Pointer = _RecordPointer | None


def _get_pointer_and_age(
    pointer: _Pointer, _event: None, now: float
) -> tuple[_Pointer, tuple[_Pointer, float]]:
    return pointer, (pointer, now - pointer.stored_at if pointer else 0.0)


def _store_pointer(_old: _Pointer, pointer: _RecordPointer, now: float) -> tuple[_Pointer, bool]:
    return msgspec.structs.replace(pointer, stored_at=now), True


def _replace_pointer(
    current: _Pointer, event: tuple[_Pointer, _RecordPointer], now: float
) -> tuple[_Pointer, bool]:
    """Compare and swap. The event is the expected pointer and the new one."""
    expected, pointer = event
    return _store_pointer(current, pointer, now) if current == expected else (current, False)
