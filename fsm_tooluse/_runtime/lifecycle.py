"""The lifecycle of one call: every decision to attempt, retry, wait or stop. It does no I/O.

A driver reads `command`, executes it, and reports the outcome through the method
that the command's docstring names. Each method makes at most one transition, which lets
`Runtime.advance` step through a call. Only this class assigns its attributes, except
`is_unobserved`.
"""

import math
from collections.abc import Iterator
from concurrent.futures import Future
from contextlib import suppress
from typing import Any

from transitions import Event

from fsm_tooluse._core.classification import classify
from fsm_tooluse._core.client_responses import convert_error_response, is_client_response
from fsm_tooluse._core.context import ToolContext
from fsm_tooluse._core.errors import NetworkError, ProtocolError, ToolError, create_rejection_error
from fsm_tooluse._core.http_status import classify_status
from fsm_tooluse._core.response import Response
from fsm_tooluse._core.states import StopReason, ToolState, WaitReason
from fsm_tooluse._core.transition import Transition
from fsm_tooluse._core.transition_table import LIFECYCLE
from fsm_tooluse._executions.idempotency import protect_caller_key
from fsm_tooluse._executions.lease import ExecutionLease
from fsm_tooluse._policy.breaker import AttemptOutcome
from fsm_tooluse._policy.clock import Clock
from fsm_tooluse._policy.retry_budget import RetryBudget
from fsm_tooluse._policy.upstream import Admission
from fsm_tooluse._redaction import Masker
from fsm_tooluse._runtime import commands
from fsm_tooluse._runtime.admission_lease import AdmissionLease
from fsm_tooluse._runtime.argument_inspection import (
    compute_cache_key,
    contains_stream,
)
from fsm_tooluse._runtime.commands import Acquire, Admit, Command, RequestApproval, Sleep
from fsm_tooluse._runtime.late_writes import EnclosingAttempt
from fsm_tooluse._runtime.nesting import AttemptDeadline, NestedCallTracker, get_caller_key
from fsm_tooluse._runtime.resolved_tool import ResolvedTool
from fsm_tooluse._runtime.tool_callbacks import (
    decode_response,
    derive_idempotency_key,
    evaluate_approval_rule,
    select_upstream,
)
from fsm_tooluse._serialization.snapshot import find_result_secrets, to_safe_text
from fsm_tooluse._serialization.structure import JSON_TYPES, SCALAR_TYPES
from fsm_tooluse._tools.parameters import (
    parse_arguments,
    restore_arguments,
    validate_call_arguments,
)

# Beyond this many transitions, the middle of a history is dropped. The journal keeps all of them.
_MAX_HISTORY_LENGTH = 5000
# A long wait is split, so that the call notices a lifted pause or a reset breaker.
_MAX_SLEEP_SECONDS = {"circuit": 1.0, "pause": 30.0, "slot": 5.0}
_MAX_JITTER_SECONDS = 2.0
# A duplicate polls its record at a tenth of the time waited so far, within these bounds.
_MIN_POLL_SECONDS = 0.005
_MAX_POLL_SECONDS = 0.5
_CODES_WITHOUT_FALLBACK = ("invalid_arguments", "truncated_arguments", "denied")

_START = LIFECYCLE.events["start"]
_ASK = LIFECYCLE.events["ask"]
_ATTEMPT = LIFECYCLE.events["attempt"]
_RESPOND = LIFECYCLE.events["respond"]
_SUCCEED = LIFECYCLE.events["succeed"]
_WAIT = LIFECYCLE.events["wait"]
_FAIL = LIFECYCLE.events["fail"]


class Lifecycle:
    """Advances one call, and holds the state that it needs only while it runs in this process.

    Attributes:
        command: What the driver must do next.
        parent: The lifecycle of the call whose tool made this call.
        parent_deadline: The deadline of the enclosing attempts.
        enclosing_attempts: The attempts that it was made in, even those that have ended.
        attempt_deadline: The deadline of this call's current attempt.
        outcome: What the last attempt showed about the upstream's health.
        returned_value: What the tool returned, before the result contract was applied.
        exception: What the tool raised in its last attempt.
        abandoned_attempt: An attempt that timed out, and whose thread may still be running.
        lease: The admission of the current attempt, until it is settled.
        wait_reason: Why the call is waiting, between attempts.
        cache_key: The `LastGood` key, computed before the tool could mutate its arguments.
        execution_lease: The hold on the execution record, if the call needs one.
        must_acquire: Whether `execution_lease` is yet to be acquired.
        key_lease: A fallback's hold on the record `call.key_record_id`, once it is acquired.
        caller_arguments: The arguments before validation added generated defaults.
        is_unobserved: Set by the recorder once it has found no sink for routine transitions.
        unix_offset: Converts monotonic time to the Unix time of this call. It is fixed, so a step
            of the wall clock changes no deadline or duration.
    """

    # CPython stores more than 29 attributes without slots in a much slower dict.
    __slots__ = (
        "_clock",
        "_is_duplicate",
        "_maybe_executed_earlier",
        "_reconciled_attempt",
        "_recorded_count",
        "_resolved_tool",
        "_stop_reason",
        "abandoned_attempt",
        "attempt_deadline",
        "breaker",
        "cache_key",
        "call",
        "caller_arguments",
        "command",
        "enclosing_attempts",
        "exception",
        "execution_lease",
        "is_unobserved",
        "key_lease",
        "lease",
        "must_acquire",
        "needs_approval",
        "nested_calls",
        "outcome",
        "parent",
        "parent_deadline",
        "retry",
        "returned_value",
        "tool",
        "transition_count",
        "unix_offset",
        "wait_reason",
    )

    def __init__(
        self,
        call: ToolContext,
        resolved_tool: ResolvedTool,
        clock: Clock,
        parent: Lifecycle | None = None,
        parent_deadline: AttemptDeadline | None = None,
    ) -> None:
        self.call = call
        self.tool = resolved_tool.tool
        self.retry = resolved_tool.retry
        self.breaker = resolved_tool.breaker
        self._resolved_tool = resolved_tool
        self.parent = parent
        self.parent_deadline = parent_deadline
        self.enclosing_attempts: tuple[EnclosingAttempt, ...] = ()
        self.attempt_deadline: AttemptDeadline | None = None
        self.nested_calls = NestedCallTracker()
        self.outcome: AttemptOutcome = "unknown"
        self.returned_value: Any = None
        self.exception: BaseException | None = None
        self.abandoned_attempt: Future[Any] | None = None
        self.lease: AdmissionLease | None = None
        self.wait_reason: WaitReason | None = None
        self.cache_key: str | None = None
        self.execution_lease: ExecutionLease | None = None
        self.key_lease: ExecutionLease | None = None
        self.caller_arguments = call.raw_arguments
        self.needs_approval = False
        self.transition_count = 0
        self._is_duplicate = False
        self.must_acquire = False
        self._recorded_count = 0
        self.is_unobserved = False
        self._clock = clock
        self.unix_offset: float = parent.unix_offset if parent else clock.get_unix_offset()
        self.command: Command = commands.VALIDATE
        self._stop_reason: StopReason | None = None
        self._maybe_executed_earlier = False
        self._reconciled_attempt = 0
        call.lifecycle = self

    def get_time(self) -> float:
        """Return this call's Unix time. The steps of a successful call inline this, for speed."""
        return self._clock.monotonic() + self.unix_offset

    def get_time_left(self, now: float) -> float:
        expires_at = self.call.expires_at
        return math.inf if expires_at is None else expires_at - now

    def validate(self) -> None:
        """Leave IDLE and validate the arguments. If `call.error` is preset, reject the call."""
        call = self.call
        now = self._clock.monotonic() + self.unix_offset
        deadline = self.retry.deadline if call.deadline is None else call.deadline
        call.expires_at = None if deadline is None else now + deadline
        if self.parent_deadline:
            self._inherit_parent_deadline()
        self._apply_transition(_START, now)
        if call.error:
            with suppress(ToolError):
                parse_arguments(call)  # Parsed arguments can be redacted field by field.
            self.reject(call.error)
        else:
            self._validate_arguments()

    def restore_state(self, call: ToolContext) -> None:
        """Continue from `call`, which was saved by this process or another."""
        self.call = call
        self.transition_count = call.history[-1].seq + 1 if call.history else 0
        self._recorded_count = self.transition_count
        self._maybe_executed_earlier = call.maybe_executed
        if call.state is not ToolState.IDLE and self.tool.caches_last_good:
            self.cache_key = compute_cache_key(call)
        if call.done:
            self.command = commands.STOP
            return
        call.lifecycle = self
        call.redacted_snapshot = None
        call.base_masker = call.base_masker.merge(self.tool.masker)
        if call.state is ToolState.IDLE:
            return
        try:
            restore_arguments(call, self.tool.parameters)
        except ToolError as error:
            self.reject(error)
            return
        if call.awaiting_approval:
            self.command = commands.STOP
        elif call.state is ToolState.VALIDATING:
            self._validate_arguments()
        elif call.state is ToolState.RETRYING:
            wait = call.history[-1]
            delay = wait.delay or 0
            self.wait_reason = wait.reason
            self.command = Sleep(min(max(wait.ts + delay - self.get_time(), 0), delay))
        else:
            message = "the outcome of the attempt was never recorded"
            self.handle_exception(NetworkError(message, code="in_doubt"))

    def set_execution_lease(self, lease: ExecutionLease | None) -> None:
        self.execution_lease = lease
        self.must_acquire = bool(lease and lease.call is self.call and not lease.options.is_lazy)
        if type(self.command) in (Acquire, RequestApproval, Admit):
            self._proceed()

    def handle_acquisition(self) -> None:
        self.must_acquire = False
        self._is_duplicate = False
        self._proceed()

    def handle_key_acquisition(self, lease: ExecutionLease) -> None:
        self.key_lease = lease
        self.handle_acquisition()

    def wait_for_owner(self) -> None:
        """Poll again, because another call is running this operation."""
        self._is_duplicate = True
        now = self.get_time()
        time_left = self.get_time_left(now)
        if time_left <= 0:
            message = "the deadline passed while another call was running this operation"
            self.reject_duplicate(NetworkError(message, code="timeout"), "deadline")
        else:
            interval = max((now - self.call.history[-1].ts) / 10, _MIN_POLL_SECONDS)
            self.command = Sleep(min(interval, _MAX_POLL_SECONDS, time_left))

    def handle_stored_result(self, call_id: str, result: Any, masker: Masker | None) -> None:
        """Succeed, without an attempt, with the result of the earlier call `call_id`."""
        call = self.call
        now = self.get_time()
        call.duplicate_of = call_id
        call.result = result
        call.error = None
        call.maybe_executed = True
        call.unsafe_to_repeat = False
        self.outcome = "unknown"
        if masker:
            call.register_secrets(masker.credentials, masker.values)
        if call.state is not ToolState.CALLING:
            self._apply_transition(_ATTEMPT, now)
        self._apply_transition(_RESPOND, now)
        self.command = commands.SETTLE

    def reject_duplicate(self, error: ToolError, stop_reason: StopReason = "not_retryable") -> None:
        """End a call that did not acquire its record. No fallback may answer for it."""
        self.reject(error)
        self._stop("unsafe_to_repeat" if error.code == "unsafe_to_repeat" else stop_reason)

    def request_approval(self) -> None:
        self.call.awaiting_approval = True
        self.needs_approval = False
        self.command = commands.AWAIT_DECISION
        self._apply_transition(_ASK, self.get_time())

    def handle_hold(self) -> None:
        self.command = commands.STOP
        self._update_ancestors()

    def handle_decision(
        self, decision: object, decided_by: str | None = None, reason: str | None = None
    ) -> None:
        """Apply an approval decision. Only True approves. A denial's error quotes `reason`."""
        call = self.call
        call.awaiting_approval = False
        call.decided_by = decided_by and to_safe_text(str(decided_by), None, 200)
        if call.expires_at is not None:
            call.expires_at += self.get_time() - call.history[-1].ts
        self._inherit_parent_deadline()
        if decision is True:
            self._proceed()
            return
        message = f"this call of {call.tool_name} was not approved"
        if isinstance(decision, Exception):
            message += f" (the approver raised {type(decision).__name__})"
        elif reason:
            message += f": {reason}"
        self.reject(create_rejection_error("denied", message))

    def reject(self, error: ToolError) -> None:
        """End the call between attempts, with `error`."""
        self.exception = None
        self.call.awaiting_approval = False
        self._set_error(error)
        self._stop("not_retryable")

    def handle_admission(
        self,
        admission: Admission,
        now: float,
        lease: AdmissionLease | None = None,
        wakeup: Future[Any] | None = None,
        *,
        may_wait: bool = False,
    ) -> None:
        """Begin an attempt, or wait for the reason in `admission` until `wakeup` is done.

        With `may_wait`, the call waits for an open breaker or a pause until its deadline.
        """
        call = self.call
        self.lease = lease
        if call.error is not None and self._has_become_unsafe(call.error, now):
            self._stop("unsafe_to_repeat")
        elif call.expires_at is not None and now >= call.expires_at:
            self._stop_waiting("deadline", self.wait_reason, None)
        elif admission.wait:
            self._wait_for_admission(admission.wait, admission.delay, wakeup, now, may_wait)
        else:
            self._begin_attempt(now)

    def is_overdue(self, now: float) -> bool:
        """Return whether the call has used a third of its deadline at Unix time `now`."""
        return 2 * (now - self.call.history[0].ts) > self.get_time_left(now)

    def enforce_deadline(self) -> bool:
        """Abort an attempt whose start was delayed past the deadline. Return False if so."""
        now = self.get_time()
        if self.get_time_left(now) <= 0:
            self.abort_attempt(_create_admission_error(None, None, None))
            return False
        if self.call.deadline is not None:
            self._limit_attempt_to_deadline(now)
        return True

    def handle_result(self, value: Any) -> None:
        """Parse what the tool returned, and apply the result contract."""
        call = self.call
        tool = self.tool
        self.command = commands.SETTLE
        self.outcome = "answered"
        if self.attempt_deadline:
            self.attempt_deadline.state = "met"
        if tool.decode:
            call.response = value
            if value.status not in tool.success_statuses:
                self._fail_attempt(self._classify_response(value), None)
                return
        elif (
            type(value) not in JSON_TYPES
            and is_client_response(value)
            and self._fail_on_returned_response(value)
        ):
            return
        self.returned_value = value
        self._apply_transition(_RESPOND, self._clock.monotonic() + self.unix_offset)
        try:
            if tool.decode:
                value = decode_response(tool.decode, value)
            if self._resolved_tool.returns_secret:
                call.redact_from_logs(*find_result_secrets(value, call.masker))
            call.result = tool.contract.apply(value) if tool.contract else value
            if call.error is not None:
                call.error = None
        except ToolError as error:
            self._fail_attempt(error, error)

    def handle_exception(self, exception: BaseException) -> None:
        """Classify what the tool raised."""
        self.exception = exception
        self.outcome = "unknown"
        if self.attempt_deadline:
            self.attempt_deadline.state = "met"
        error = classify(exception, self._resolved_tool.classifiers)
        if error is not exception and not self.tool.single_request:
            # A refused connection proves nothing about what the function did before it.
            error.maybe_executed = True
        self._fail_attempt(error, exception)

    def abort_attempt(self, error: ToolError) -> None:
        """End the attempt with an error from the driver, such as a timeout."""
        self.exception = None
        self.outcome = "unknown"
        if self.attempt_deadline:
            self.attempt_deadline.state = "missed"
        self._fail_attempt(error, error)
        if not error.maybe_executed:
            self.outcome = "unknown"

    def handle_abandoned_attempt(self, attempt: Future[Any]) -> None:
        self.abandoned_attempt = attempt

    def take_lease(self) -> AdmissionLease | None:
        """Return the lease of the current attempt, at most once."""
        lease = self.lease
        self.lease = None
        return lease

    def handle_settlement(
        self, breaker_rejects: bool = False, budget: RetryBudget | None = None
    ) -> None:
        """Succeed, fail, or wait for another attempt."""
        call = self.call
        now = self._clock.monotonic() + self.unix_offset
        if parent := self.parent:
            parent.nested_calls.propagate_outputs(parent.call, call)
        if call.error is None:
            self.command = commands.STOP
            if self.nested_calls.write_ids:
                call.unsafe_to_repeat = True
            self._apply_transition(_SUCCEED, now)
            return
        if self.tool.reconcile and self._needs_reconciliation():
            self._reconciled_attempt = call.attempts
            self.command = commands.RECONCILE
            return
        decision = self._stop_reason or self._decide_retry(call.error, breaker_rejects, budget, now)
        if isinstance(decision, str):
            self._fail(decision, now)
        else:
            self._begin_wait("backoff", decision, now, call.error)
            self.command = Sleep(decision)

    def handle_reconciled_result(self, result: Any) -> None:
        """Succeed with `result`, because the tool's lookup found the write."""
        call = self.call
        assert call.error
        call.reconciled_error = call.error.to_dict()
        call.error = None
        call.result = result
        call.unsafe_to_repeat = False
        self.exception = None
        self.returned_value = result
        if self._resolved_tool.returns_secret:
            call.redact_from_logs(*find_result_secrets(result, call.masker))
        if call.state is ToolState.CALLING:
            self._apply_transition(_RESPOND, self.get_time())
        self.command = commands.SETTLE

    def handle_unconfirmed_write(self, *, is_absent: bool) -> None:
        """Continue after a lookup that failed or, with `is_absent`, found no trace of the write."""
        call = self.call
        error = call.error
        self.command = commands.SETTLE
        # The attempt has only just ended, so its request may be in flight unless there is no delay.
        is_proof = is_absent and not (self.tool.reconcile_delay or self.would_overlap_write())
        if is_proof and error and error.retryable and not self.nested_calls.write_ids:
            self._maybe_executed_earlier = False
            call.maybe_executed = False
            call.unsafe_to_repeat = False
            error.maybe_executed = False
            self._update_ancestors()

    def handle_wakeup(self, *, missed_reservation: bool = False) -> None:
        """Request admission again. With `missed_reservation`, its start time is forfeited."""
        self._proceed()
        if missed_reservation:
            self.wait_reason = None

    def handle_cancellation(
        self, exception: BaseException, *, is_before_invocation: bool = False
    ) -> None:
        """End the call at once, after Ctrl-C or the cancellation of its task.

        Args:
            is_before_invocation: Whether an attempt has begun, but its tool was not yet invoked.
        """
        call = self.call
        if call.done:
            return
        if call.state is ToolState.IDLE:
            self._apply_transition(_START, self.get_time())
        message = f"the call was interrupted by {type(exception).__name__}"
        error = create_rejection_error("cancelled", message)
        in_attempt = call.state in (ToolState.CALLING, ToolState.PARSING)
        may_have_run = in_attempt and call.maybe_executed and not is_before_invocation
        # The call that a duplicate was waiting for may execute the operation.
        error.maybe_executed = may_have_run or self._is_duplicate
        self.reject(error)
        self._fail("cancelled", self.get_time())

    def require_time_for_handoff(self) -> None:
        """Raise ToolError if the enclosing attempt has ended, before another process is asked."""
        deadline = self.parent_deadline
        if deadline and deadline.get_expiry(self.call) <= self.get_time():
            raise _create_admission_error(None, None, None)

    def handle_handoff(self) -> None:
        """Another process will run this call, so its ancestors must assume that it executed."""
        self.call.maybe_executed = True
        self._update_ancestors()

    def take_unrecorded_count(self) -> int:
        """Return the number of transitions since this method was last called."""
        count = self.transition_count - self._recorded_count
        self._recorded_count = self.transition_count
        return count

    def iter_ancestors(self) -> Iterator[Lifecycle]:
        """Yield the lifecycles of the enclosing calls, innermost first."""
        ancestor = self.parent
        while ancestor:
            yield ancestor
            ancestor = ancestor.parent

    def would_overlap_write(self) -> bool:
        """Whether a new attempt would run beside an abandoned one that is not a read."""
        attempt = self.abandoned_attempt
        return attempt is not None and self.call.effect != "read" and not attempt.done()

    def may_fall_back(self) -> bool:
        """Whether the call has failed in a way that lets a fallback answer in its place."""
        call = self.call
        return (
            call.error is not None
            and call.error.code not in _CODES_WITHOUT_FALLBACK
            and call.stop_reason not in (None, "cancelled", "unsafe_to_repeat")
            and not (call.unsafe_to_repeat or self.must_acquire)
            and (call.effect == "read" or not call.maybe_executed)
            and not (call.attempts and contains_stream(call.raw_arguments))
        )

    def are_arguments_replayable(self, recorded_arguments: Any) -> bool:
        """Whether `recorded_arguments` validate to the values that this call ran with."""
        try:
            return bool(self.tool.parameters.validate(recorded_arguments) == self.call.arguments)
        except Exception:
            return False

    def _validate_arguments(self) -> None:
        call = self.call
        tool = self.tool
        try:
            try:
                validate_call_arguments(call, tool.parameters)
            finally:
                if call.idempotency_key:
                    protect_caller_key(call, tool.masker)
            call.upstream = select_upstream(tool.upstream, call) if tool.upstream else tool.name
            if tool.idempotency_key and call.effect != "read":
                derive_idempotency_key(tool.idempotency_key, call, tool.masker)
        except ToolError as error:
            self.reject(error.copy(maybe_executed=False))
            return
        except Exception as exception:
            self.reject(classify(exception).copy(code="invalid_arguments", maybe_executed=False))
            return
        if call.effect != "read" and not SCALAR_TYPES.issuperset(
            map(type, call.raw_arguments.values())
        ):
            call.get_redacted_arguments()  # Take the snapshot before the tool can mutate them.
        if tool.caches_last_good:
            self.cache_key = compute_cache_key(call)
        if tool.approval:
            self.needs_approval = evaluate_approval_rule(tool.approval, call)
        self._proceed()

    def _proceed(self) -> None:
        if self.must_acquire:
            self.command = commands.ACQUIRE
        elif self.needs_approval:
            self.command = commands.REQUEST_APPROVAL
        elif self.call.key_record_id is None or self.key_lease:
            self.command = commands.ADMIT
        else:
            self.command = commands.ACQUIRE

    def _begin_attempt(self, now: float) -> None:
        call = self.call
        call.maybe_executed = True
        if self.tool.timeout is not None or call.deadline is not None:
            self._set_time_limit(now)
        call.attempts += 1
        if call.attempts > 1:
            call.response = None
            self.exception = None
            self.abandoned_attempt = None
            self.nested_calls.clear_failures()
            if self.attempt_deadline is None or call.time_limit is None:
                self.attempt_deadline = AttemptDeadline.nest(self.parent_deadline, math.inf)
            self.attempt_deadline.retry = call.id, call.attempts
        self.command = commands.INVOKE
        self.wait_reason = None
        if self.parent:
            self._update_ancestors()
        self._apply_transition(_ATTEMPT, now)

    def _set_time_limit(self, now: float) -> None:
        call = self.call
        call.time_limit = self.tool.timeout
        if call.deadline is not None:
            self._limit_attempt_to_deadline(now)
        if call.time_limit is not None:
            self.attempt_deadline = AttemptDeadline.nest(
                self.parent_deadline, now + call.time_limit
            )

    def _inherit_parent_deadline(self) -> None:
        expiry = self.parent_deadline.get_expiry(self.call) if self.parent_deadline else math.inf
        if expiry < math.inf:
            self.call.expires_at = min(self.call.expires_at or math.inf, expiry)

    def _limit_attempt_to_deadline(self, now: float) -> None:
        time_limit = min(self.call.time_limit or math.inf, self.get_time_left(now))
        self.call.time_limit = time_limit if time_limit < math.inf else None

    def _classify_response(self, response: Response) -> ToolError:
        call = self.call
        has_key = call.effect == "idempotent" and bool(self.tool.keyed or get_caller_key(call))
        is_key_resent = has_key and self._maybe_executed_earlier
        return classify_status(response, self.get_time(), is_key_resent=is_key_resent)

    def _fail_on_returned_response(self, client_response: Any) -> bool:
        """Fail the attempt if the function returned a retryable status. Return whether it did."""
        response = convert_error_response(client_response)
        if response is None or not (error := self._classify_response(response)).retryable:
            return False
        # A decorated function returns `raw`, which must not bypass the result contract.
        response.raw = None if self.tool.contract else client_response
        self.call.response = response
        error.maybe_executed |= not self.tool.single_request
        if self.nested_calls.is_marked_failure(client_response):
            self.outcome = "unknown"
            self._set_error(error.copy(retryable=False))
        else:
            self._fail_attempt(error, None)
        return True

    def _fail_attempt(self, error: ToolError, exception: BaseException | None) -> None:
        self.command = commands.SETTLE
        if exception is not None and self.nested_calls.is_nested_failure(
            exception, self.call.tool_name
        ):
            # It shows nothing about this tool's upstream, or about what the tool did before it.
            error = error.copy(retryable=False)
            error.maybe_executed |= not self.tool.single_request
        elif error.counts_against_breaker:
            self.outcome = "failed"
        elif isinstance(error, ProtocolError):
            self.outcome = "answered"
        self._set_error(error)

    def _set_error(self, error: ToolError) -> None:
        call = self.call
        has_nested_write = bool(self.nested_calls.write_ids)
        self._maybe_executed_earlier |= error.maybe_executed or has_nested_write
        call.maybe_executed = self._maybe_executed_earlier
        call.unsafe_to_repeat |= has_nested_write or (
            call.effect == "write" and call.maybe_executed
        )
        if parent := self.parent:
            texts = [error.message, error.detail]
            parent.nested_calls.propagate_secrets(parent.call, call.masker, texts)
        call.error = error = call.redact_error(error)
        error.maybe_executed = call.maybe_executed
        hint = error.retry_after
        if hint is not None and not (isinstance(hint, int | float) and 0 <= hint < math.inf):
            error.retry_after = None
        if self.parent:
            self._update_ancestors()

    def _update_ancestors(self) -> None:
        """Record in each ancestor whether repeating it would repeat this call's side effect."""
        for ancestor in self.iter_ancestors():
            ancestor.nested_calls.track_effect(self.call)

    def _needs_reconciliation(self) -> bool:
        call = self.call
        in_attempt = call.state in (ToolState.CALLING, ToolState.PARSING)
        is_new_doubt = call.unsafe_to_repeat and call.attempts > self._reconciled_attempt
        return in_attempt and is_new_doubt and self._stop_reason is None

    def _decide_retry(
        self, error: ToolError, breaker_rejects: bool, budget: RetryBudget | None, now: float
    ) -> StopReason | float:
        """Return the reason to stop, or the seconds to wait before the next attempt."""
        call = self.call
        retry = self.retry
        rule_result = self._evaluate_retry_rule(error)
        if rule_result is False:
            return "not_retryable"
        if call.unsafe_to_repeat or contains_stream(call.arguments):
            return "unsafe_to_repeat"
        if call.attempts >= retry.attempts:
            return "attempts"
        if breaker_rejects and not self._waits_for_breaker():
            return "circuit_open"

        jitter_fraction = self._clock.random()
        time_left = self.get_time_left(now)
        delay = (
            retry.compute_backoff(call.attempts, jitter_fraction)
            if rule_result is True
            else rule_result
        )
        hint = error.retry_after
        if hint is not None and hint >= delay:
            slack = max(time_left - hint, 0)
            delay = hint + min(hint * jitter_fraction / 10, _MAX_JITTER_SECONDS, slack / 2)
        if delay >= time_left:
            return "deadline"
        # The budget protects an upstream that is failing, not one that is throttling.
        is_paced = hint is not None or error.status == 401 or error.is_throttled or breaker_rejects
        if (
            budget
            and retry.budget is not None
            and not is_paced
            and not budget.withdraw_token(retry)
        ):
            return "budget"
        return delay

    def _evaluate_retry_rule(self, error: ToolError) -> bool | float:
        if error.status == 401 and self.tool.renews_credentials:
            earlier_errors = (transition.error for transition in self.call.history)
            if not any(earlier and earlier.status == 401 for earlier in earlier_errors):
                return 0.0
        try:
            return self.retry.evaluate_rule(error)
        except Exception as exception:
            error.add_note(f"Retry(when=) was ignored: it raised {type(exception).__name__}")
            return error.retryable

    def _wait_for_admission(
        self,
        reason: WaitReason,
        delay: float,
        wakeup: Future[Any] | None,
        now: float,
        may_wait: bool,
    ) -> None:
        time_left = self.get_time_left(now)
        if reason == "circuit" and not (may_wait or self._waits_for_breaker()):
            self._stop_waiting("circuit_open", reason, delay)
        elif delay >= time_left and not (reason == "slot" or wakeup or may_wait):
            self._stop_waiting("deadline", reason, delay)
        else:
            # With jitter, another call could start a new pause before an overdue call wakes.
            has_jitter = reason == "circuit" or (reason == "pause" and not self.is_overdue(now))
            if has_jitter and delay < time_left:
                # Calls that woke together would collide again. Those with more attempts go first,
                # but the best probe of a breaker is a call that has not failed.
                jitter = min(delay / 4, _MAX_JITTER_SECONDS, (time_left - delay) / 2)
                attempts = self.call.attempts or (self.retry.attempts if reason == "circuit" else 0)
                delay += jitter * (1 + self._clock.random()) / (2 + 2 * attempts)
            self._begin_wait(reason, delay, now)
            # A call that may be rejected at its next request polls as it does for a breaker.
            max_seconds = _MAX_SLEEP_SECONDS.get("circuit" if may_wait else reason, math.inf)
            seconds = min(delay, max_seconds, time_left)
            self.command = Sleep(seconds, wakeup)

    def _stop_waiting(
        self, stop_reason: StopReason, wait_reason: WaitReason | None, delay: float | None
    ) -> None:
        """End a call that was not admitted. An earlier attempt's error is kept as the cause."""
        call = self.call
        retry_after = delay if delay is not None and delay < math.inf else None
        if call.error:
            call.error = call.error.copy(retry_after=retry_after or call.error.retry_after)
        else:
            self._set_error(_create_admission_error(call.upstream, wait_reason, retry_after))
        self._stop(stop_reason)

    def _begin_wait(
        self, reason: WaitReason, delay: float, now: float, error: ToolError | None = None
    ) -> None:
        # Polling again for the same reason continues the same wait.
        if reason != self.wait_reason:
            self._apply_transition(_WAIT, now, reason, delay if delay < math.inf else None, error)
        self.wait_reason = reason
        self.outcome = "unknown"
        if len(self.call.history) > _MAX_HISTORY_LENGTH:
            del self.call.history[_MAX_HISTORY_LENGTH // 4 : _MAX_HISTORY_LENGTH // 2]

    def _stop(self, stop_reason: StopReason) -> None:
        self._stop_reason = stop_reason
        self.command = commands.SETTLE

    def _fail(self, stop_reason: StopReason, now: float) -> None:
        call = self.call
        call.stop_reason = stop_reason
        self.command = commands.STOP
        if self.tool.fallback and self.may_fall_back():
            call.fallbacks = tuple(name for name in self.tool.fallback if isinstance(name, str))
        if self.parent:
            client_response = call.response and call.response.raw
            self.parent.nested_calls.mark_failure(call.error, self.exception, client_response)
            if self.parent.tool.single_request and call.effect != "read":
                # The parent sees only the last response, which says nothing of earlier attempts.
                self.parent._maybe_executed_earlier |= call.maybe_executed
        self._apply_transition(_FAIL, now, None, None, call.error)

    def _has_become_unsafe(self, error: ToolError, now: float) -> bool:
        """Record and return whether a retry has become unsafe while the call waited."""
        if self.nested_calls.write_ids:
            self._set_error(error)  # A thread of the previous attempt has written since.
        elif self.call.maybe_executed and self._has_key_expired(now):
            self.call.unsafe_to_repeat = True
        else:
            return False
        return True

    def _has_key_expired(self, now: float) -> bool:
        if self.call.effect != "idempotent":
            return False
        attempt_times = (step.ts for step in self.call.history if step.trigger == "attempt")
        return now - next(attempt_times, now) > self.tool.idempotency_key_ttl

    def _waits_for_breaker(self) -> bool:
        breaker = self.breaker
        return self.call.waits_for_breaker or (breaker is not None and breaker.when_open == "wait")

    def _apply_transition(
        self,
        event: Event,
        now: float,
        reason: WaitReason | None = None,
        delay: float | None = None,
        error: ToolError | None = None,
    ) -> None:
        call = self.call
        source = call.state
        event.trigger(call)
        dest = call.state
        seq = self.transition_count
        call.history.append(
            Transition(seq, source, dest, event.name, now, call.attempts, reason, delay, error)
        )
        self.transition_count = seq + 1


def _create_admission_error(
    upstream: str | None, wait_reason: WaitReason | None, retry_after: float | None
) -> ToolError:
    error: ToolError
    if wait_reason == "circuit":
        error = NetworkError(f"the breaker for {upstream} is open", code="circuit_open")
    elif wait_reason in ("pause", "rate_limit"):
        message = f"the rate limit of {upstream} allows no attempt before the deadline"
        error = ProtocolError(message, code="rate_limited")
    else:
        event = f"a slot of {upstream} became free" if wait_reason else "an attempt could begin"
        error = NetworkError(f"the deadline passed before {event}", code="timeout")
    error.retry_after = retry_after
    error.maybe_executed = False
    return error
