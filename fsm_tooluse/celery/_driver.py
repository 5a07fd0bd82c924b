"""Runs one delivery of a job: saves the call before each attempt, and suspends it at a wait.

Every transition is saved before it is recorded. So a killed worker leaves nothing in its journal
that the next worker, continuing from the store, would contradict.
"""

from contextlib import suppress

from msgspec.structs import replace

from fsm_tooluse._core.context import ToolContext
from fsm_tooluse._core.errors import ToolError
from fsm_tooluse._core.states import ToolState
from fsm_tooluse._executions.idempotency import KEY_PREFIX
from fsm_tooluse._executions.lease import ExecutionLease, LeaseOptions, create_data_loss_error
from fsm_tooluse._executions.payloads import mask_call
from fsm_tooluse._policy.store import StoreUnavailableError
from fsm_tooluse._runtime.commands import ACQUIRE, Sleep
from fsm_tooluse._runtime.dispatch import dispatch_commands
from fsm_tooluse._runtime.engine import Engine
from fsm_tooluse._runtime.execution_coordinator import handle_conflict
from fsm_tooluse._runtime.lifecycle import Lifecycle
from fsm_tooluse.celery._job_lease import JobLease, JobLostError

# Nothing wakes a suspended call at the head of a queue, so it polls within these bounds.
_MIN_POLL_SECONDS = 0.05
_MAX_POLL_SECONDS = 2.0
# A call that is delivered this many seconds after its reserved start time has missed it.
_RESERVATION_TOLERANCE_SECONDS = 1.0
# How long an execution record stays reserved for a job that is due, but waits for a worker.
QUEUE_GRACE_SECONDS = 3600.0


class JobDelivery:
    """The `CallHooks` of one delivery of one job."""

    def __init__(self, engine: Engine, lease: JobLease) -> None:
        self._engine = engine
        self._lease = lease
        self._driver = engine.create_thread_driver(hooks=self)
        self._saved_calls = dict(lease.job.calls)
        self._lifecycles: list[Lifecycle] = []
        self._countdown: float | None = None
        data_lost_at = lease.retrying_store.get_identity().data_lost_at
        is_stale = data_lost_at is not None and lease.job.saved_at < data_lost_at
        self._may_have_run = is_stale or lease.job.may_have_run

    def run(self) -> float | None:
        """Run the job as far as it goes now. Return the seconds to wait, or None at its end."""
        submitted = ToolContext.from_json(next(iter(self._saved_calls.values())))
        first = self._engine.create_call(submitted.tool_name, submitted.raw_arguments)
        try:
            final_call = self._engine.run(first, self)
            self._save(self._countdown, final_call if self._countdown is None else None)
            # The job now holds the result, and expires after `keep_results`.
            is_needed = self._lease.job.has_external_caller
            if final_call.state is ToolState.SUCCESS and first.execution_lease and not is_needed:
                first.execution_lease.erase_unkeyed_result()
            is_acquired = first.call.attempts and not first.call.duplicate_of
            if self._countdown is None and first.call.execution_id and not is_acquired:
                with suppress(StoreUnavailableError):  # The record then expires with the job.
                    log = self._engine.executions.log
                    log.remove_queued_call(first.call.execution_id, first.call.id)
        finally:
            # What an attempt did belongs in the journal even if the store did not accept it.
            for lifecycle in self._lifecycles:
                self._driver.flush_transitions(lifecycle)
        return self._countdown

    def before_attempt(self, lifecycle: Lifecycle) -> bool:
        self._save_intent(lifecycle)
        return lifecycle.enforce_deadline()

    def before_hold(self, lifecycle: Lifecycle) -> None:
        self._save_intent(lifecycle)

    def before_sleep(self, lifecycle: Lifecycle, command: Sleep) -> bool:
        if lifecycle.would_overlap_write():
            # Only this process can tell when its abandoned attempt has ended.
            self._save()
            return True
        self._countdown = command.seconds
        if command.wakeup:
            self._countdown = self._get_poll_interval(lifecycle)
        elif lifecycle.wait_reason == "pause":
            # Otherwise every waiting job would be delivered for each start time of a learned rate.
            self._countdown = max(command.seconds, self._get_poll_interval(lifecycle))
        for lease in filter(None, (lifecycle.execution_lease, lifecycle.key_lease)):
            lease.suspend(lifecycle.call, self._countdown + QUEUE_GRACE_SECONDS)
            keep_key_record(self._engine, lease)
        return False

    def after_change(self, lifecycle: Lifecycle) -> None:
        """Reject a call whose arguments or result cannot be serialized."""
        call = lifecycle.call
        try:
            call.to_json()
        except TypeError as error:
            call.arguments = call.raw_arguments = call.get_redacted_arguments().value
            call.result = None
            has_run = call.attempts > 0
            code = "invalid_result" if has_run else "invalid_arguments"
            lifecycle.reject(ToolError(str(error), code=code, maybe_executed=has_run))

    def drive(self, lifecycle: Lifecycle) -> None:
        """Run a new call, or continue the one that an earlier delivery saved for its tool.

        The engine walks the same fallbacks in each delivery, and those that failed stay failed.
        """
        if saved := self._saved_calls.get(lifecycle.call.tool_name):
            self._restore_state(lifecycle, ToolContext.from_json(saved))
        self._lifecycles.append(lifecycle)
        try:
            dispatch_commands(lifecycle, self._driver)
        finally:
            self._driver.release(lifecycle)

    def _restore_state(self, lifecycle: Lifecycle, call: ToolContext) -> None:
        unknown_tool_error = lifecycle.call.error
        lifecycle.restore_state(call)
        if not self._lifecycles:
            self._attach_execution_lease(lifecycle)
        if call.done:
            return
        missed_reservation = False
        if unknown_tool_error and call.state is ToolState.IDLE:
            call.error = unknown_tool_error
        elif unknown_tool_error:
            lifecycle.reject(unknown_tool_error)
        elif self._may_have_run and self._may_write(lifecycle):
            self._reject_forgotten_call(lifecycle)
        elif call.awaiting_approval:
            self._restore_held_call(lifecycle)
        else:
            queue_seconds = max(-self._lease.due_in, 0)
            _adjust_deadline(call, queue_seconds)
            # Missed start times would coincide. But a call that is always late must run.
            missed_reservation = (
                lifecycle.wait_reason == "rate_limit"
                and queue_seconds > _RESERVATION_TOLERANCE_SECONDS
                and call.history[-2].reason != "rate_limit"
            )
        if isinstance(lifecycle.command, Sleep):
            lifecycle.handle_wakeup(missed_reservation=missed_reservation)

    def _attach_execution_lease(self, lifecycle: Lifecycle) -> None:
        call = lifecycle.call
        executions = self._engine.executions
        has_record = (
            call.state is not ToolState.IDLE
            and executions.log.get_execution(call.execution_id or call.id) is not None
        )
        is_lazy = call.effect == "read" and not has_record
        options = LeaseOptions(
            # A call that has ended requests no record, but its fallback continues under one.
            is_lazy=is_lazy or call.done,
            attempts_at_once=False,
            keeps_result=True,
            records_failure=is_lazy and lifecycle.tool.redrive is not None,
        )
        log = executions.log.copy_with_store(self._lease.retrying_store)
        lease = executions.attach_lease(lifecycle, options, log)
        lease.may_have_run = self._may_have_run
        if has_record and call.history[-1].trigger != "start":
            # Whatever this delivery does, it must complete the record. A conflict is handled when
            # the lifecycle asks for the record itself.
            conflict = lease.acquire(write_started=False)
            if conflict and conflict.reason == "succeeded" and call.state is ToolState.CALLING:
                handle_conflict(lifecycle, conflict)  # The worker died after storing its result.

    def _may_write(self, lifecycle: Lifecycle) -> bool:
        """Whether the call, or any fallback of its job, is not a read."""
        first = self._lifecycles[0] if self._lifecycles else lifecycle
        tools = [first.tool]
        for tool in tools:
            for name in tool.fallback:
                fallback = self._engine.tools.get(name) if isinstance(name, str) else None
                if fallback and fallback not in tools:
                    tools.append(fallback)
        has_writing_fallback = any(tool.effect != "read" for tool in tools[1:])
        return lifecycle.call.effect != "read" or has_writing_fallback

    def _reject_forgotten_call(self, lifecycle: Lifecycle) -> None:
        call = lifecycle.call
        if call.state is ToolState.IDLE:
            # It needs a record, which lists it as in doubt and blocks its idempotency key.
            self._driver.validate(lifecycle)
            if lifecycle.command is ACQUIRE:
                self._driver.acquire(lifecycle)
        if call.duplicate_of is None:
            call.unsafe_to_repeat |= call.effect == "read"  # Its fallback must not run either.
            lifecycle.reject(create_data_loss_error())

    def _restore_held_call(self, lifecycle: Lifecycle) -> None:
        if decision := self._lease.job.decision:
            lifecycle.handle_decision(*decision, self._lease.job.decision_reason)
            return
        try:
            self._engine.approvals.get_held_call(lifecycle.call.id)
        except ToolError as error:
            if error.code != "not_pending":
                raise StoreUnavailableError(error.message) from None
            # Either it was never stored as held, or it has been resumed since and may have run.
            message = "a worker stopped while it was holding this call for approval"
            lifecycle.reject(ToolError(message, code="in_doubt"))

    def _get_poll_interval(self, lifecycle: Lifecycle) -> float:
        clock = self._engine.clock
        waited = clock.now() - lifecycle.call.history[-1].ts
        interval = min(max(waited / 2, _MIN_POLL_SECONDS), _MAX_POLL_SECONDS)
        return interval * (1 + clock.random()) / 2

    def _save_intent(self, lifecycle: Lifecycle) -> None:
        """Save the transitions that precede an action. If that fails, they are never recorded."""
        try:
            self._save()
        except JobLostError:
            lifecycle.take_unrecorded_count()
            raise
        for earlier in self._lifecycles[:-1]:
            self._driver.flush_transitions(earlier)

    def _save(self, countdown: float | None = None, final_call: ToolContext | None = None) -> None:
        # No worker runs a finished job again, and a held call continues from its execution record.
        for lifecycle in self._lifecycles:
            call = mask_call(lifecycle.call) if final_call else lifecycle.call
            if call.state is ToolState.VALIDATING and isinstance(lifecycle.command, Sleep):
                # A waiting duplicate is validated again. Its generated defaults would otherwise
                # count as the caller's, and conflict with those of the key's owner.
                call = replace(call, raw_arguments=lifecycle.caller_arguments)
            self._saved_calls[call.tool_name] = call.to_json()
        self._lease.save_progress(self._saved_calls, countdown, final_call, self._may_have_run)


def keep_key_record(engine: Engine, lease: ExecutionLease) -> None:
    """Keep a key's record for a suspended call, since a duplicate may finish its operation."""
    if lease.is_held and lease.record_id.startswith(KEY_PREFIX):
        with suppress(StoreUnavailableError):
            engine.executions.log.add_queued_call(lease.record_id, lease.call.id)


def _adjust_deadline(call: ToolContext, queue_seconds: float) -> None:
    """Time spent waiting for a worker counts only against a deadline that the caller set."""
    if call.deadline is None and call.expires_at is not None:
        call.expires_at += queue_seconds
    elif call.deadline is not None and call.state is ToolState.IDLE:
        call.deadline = max(call.deadline - queue_seconds, 0)
