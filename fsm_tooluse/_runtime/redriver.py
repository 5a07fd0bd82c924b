"""Settles executions that are in doubt, and runs the failed ones that are due.

All progress is in the execution records, so any number of redrivers may run, and any may be killed.
"""

import math
import random
import threading
from collections.abc import Callable, Iterable, Iterator
from concurrent.futures import Future
from typing import NamedTuple

from fsm_tooluse._core.context import ToolContext
from fsm_tooluse._core.errors import ToolError
from fsm_tooluse._core.timeline import format_duration
from fsm_tooluse._executions import doubt, failure_index, operations
from fsm_tooluse._executions.execution import Execution, create_execution
from fsm_tooluse._executions.failure_index import FailureEntry
from fsm_tooluse._executions.lease import LeaseOptions
from fsm_tooluse._executions.record import (
    EXECUTIONS,
    NESTED_REPLAY_REASON,
    ExecutionRecord,
)
from fsm_tooluse._executions.safety import is_attempt_repeatable
from fsm_tooluse._log_reader.call_filter import MATCH_ALL, CallFilter
from fsm_tooluse._policy.limits import parse_rate_limit
from fsm_tooluse._policy.redrive import Redrive
from fsm_tooluse._policy.retry import require_at_least
from fsm_tooluse._policy.store import get_value
from fsm_tooluse._runtime.batches import run_ordered_by_key
from fsm_tooluse._runtime.engine import Engine
from fsm_tooluse._runtime.execution_filter import convert_to_recorded_call, filter_executions
from fsm_tooluse._runtime.lifecycle import Lifecycle
from fsm_tooluse._runtime.reconciliation import parse_lookup
from fsm_tooluse._runtime.redrive_throttle import RedriveThrottle
from fsm_tooluse._runtime.replay_outcomes import Replayed, ReplayReport, Skip
from fsm_tooluse._runtime.resolved_tool import ResolvedTool
from fsm_tooluse._runtime.thread_driver import ThreadDriver
from fsm_tooluse._runtime.write_order import find_superseded_skip, get_write_target
from fsm_tooluse._serialization.snapshot import take_snapshot
from fsm_tooluse._tools.parameters import restore_arguments

# Takes a finished entry, and the counts of finished and selected entries in its phase.
type ProgressCallback = Callable[[Replayed, int, int], object]
type CallRunner = Callable[[Lifecycle, ThreadDriver], ToolContext]

_LOOKUP_BACKOFF = Redrive(base=10, max_delay=600)
_TAKEN = Skip("running", "another process has taken it")


class _Task(NamedTuple):
    entry: Replayed
    execution: Execution
    resolved: ResolvedTool


class Redriver:
    """Makes passes over the execution log. Between them it remembers only which lookups failed.

    Args:
        rate: The maximum rate of lookups and calls to one upstream, across all redrivers.
        run_call: Replaces `Engine.run`.

    Attributes:
        cancellation: Completing it lets no further call begin.
    """

    def __init__(
        self,
        engine: Engine,
        rate: str,
        concurrency: int,
        call_filter: CallFilter = MATCH_ALL,
        run_call: CallRunner | None = None,
    ) -> None:
        require_at_least("concurrency", concurrency, 1)
        self.cancellation: Future[None] = Future()
        self._engine = engine
        self._interval = parse_rate_limit(rate)
        self._concurrency = concurrency
        self._call_filter = call_filter
        self._run_call = run_call or engine.run
        # By record id: how many lookups left it in doubt, and when the next is due.
        self._lookup_schedule: dict[str, tuple[int, float]] = {}

    def run_pass(
        self, *, dry_run: bool = False, on_progress: ProgressCallback | None = None
    ) -> ReplayReport:
        """Reconcile, and then redrive. Raise StoreUnavailableError."""
        lookups = self._select_lookups()
        if dry_run:
            for task in lookups:
                task.entry.detail = "its lookup, because it is in doubt"
        else:
            # In a fixed order, a few lookups that always fail would stop every pass.
            shuffled = random.SystemRandom().sample(lookups, len(lookups))
            self._run_phase(shuffled, self._reconcile_execution, on_progress)
        redrives = self._select_tasks(iter_due_executions(self._engine, prune=not dry_run))
        if not dry_run:
            self._run_phase(redrives, self._redrive_execution, on_progress)
        entries = {task.execution.record_id: task.entry for task in (*lookups, *redrives)}
        return ReplayReport(sorted(entries.values(), key=lambda entry: entry.recorded.started), 0)

    def _select_lookups(self) -> list[_Task]:
        if not any(each.tool.reconcile for each in self._engine.resolved_tools.copy().values()):
            return []
        now = self._engine.clock.monotonic()
        previous_schedule = self._lookup_schedule
        self._lookup_schedule = {}

        def is_due(execution: Execution) -> bool:
            if schedule := previous_schedule.get(execution.record_id):
                self._lookup_schedule[execution.record_id] = schedule
            resolved = self._engine.resolved_tools.get(execution.tool)
            has_lookup = resolved is not None and resolved.tool.reconcile is not None
            return has_lookup and (schedule is None or schedule[1] <= now)

        executions = self._engine.executions.log.iter_executions(["in_doubt"])
        return self._select_tasks(filter(is_due, executions))

    def _select_tasks(self, due_executions: Iterable[Execution]) -> list[_Task]:
        tools = self._engine.resolved_tools
        return [
            _Task(Replayed(convert_to_recorded_call(execution)), execution, tools[execution.tool])
            for execution in filter_executions(due_executions, self._call_filter)
        ]

    def _run_phase(
        self,
        tasks: list[_Task],
        run: Callable[[_Task, ToolContext, RedriveThrottle, ThreadDriver], Skip | None],
        on_progress: ProgressCallback | None,
    ) -> None:
        engine = self._engine
        throttles: dict[str, RedriveThrottle] = {}
        progress_lock = threading.Lock()
        finished_count = 0

        def run_task(task: _Task, driver: ThreadDriver) -> None:
            nonlocal finished_count
            skip: Skip | None
            if task.execution.record.is_masked:
                skip = Skip("incomplete", "its secret arguments were erased when it ended")
            elif saved_call := task.execution.get_readable_call():
                upstream = saved_call.upstream or task.execution.tool
                throttle = throttles.setdefault(
                    upstream, RedriveThrottle(engine, upstream, self._interval, self.cancellation)
                )
                skip = run(task, saved_call, throttle, driver)
            else:
                skip = Skip("incomplete", "its arguments could not be stored or cannot be loaded")
            if skip:
                task.entry.skip(skip)
            if on_progress:
                with progress_lock:
                    finished_count += 1
                    on_progress(task.entry, finished_count, len(tasks))

        try:
            run_ordered_by_key(engine, run_task, tasks, _get_target_key, self._concurrency)
        except KeyboardInterrupt:
            self.cancellation.cancel()
            raise

    def _reconcile_execution(
        self, task: _Task, call: ToolContext, throttle: RedriveThrottle, driver: ThreadDriver
    ) -> Skip | None:
        entry, execution, resolved = task
        tool = resolved.tool
        log = self._engine.executions.log
        self._postpone_lookup(execution)
        with throttle.admit(tool.name, _get_endpoint(resolved, call)) as skip:
            if skip:
                return skip
            data_lost_at = log.get_data_loss_time()
            observation = log.store.update(
                EXECUTIONS, execution.record_id, doubt.begin_lookup, data_lost_at
            )
            if observation is None or observation[0].saved_call != execution.record.saved_call:
                return _TAKEN
            try:
                restore_arguments(call, tool.parameters)
                lookup = self._engine.reconciler.create_lookup(tool, call, None)
            except (ToolError, ValueError) as error:
                return Skip("invalid", str(error))
            outcome = parse_lookup(tool, call, self._run_call(lookup, driver))
            throttle.record_outcome(tool.name, has_failed=outcome.kind == "unknown")
        if outcome.kind == "not_found":
            return self._handle_absence(task, *observation, data_lost_at)
        cause = outcome.cause
        if outcome.kind == "found":
            try:
                operations.mark_executed(
                    self._engine.executions, execution, outcome.result, doubt.RECONCILER_NAME, None
                )
            except ToolError as error:
                return _TAKEN if error.code == "not_in_doubt" else Skip(error.code, error.message)
            except TypeError as error:
                cause = str(error)
        entry.outcome = "failed" if cause else "succeeded"
        entry.reason = "reconcile_failed" if cause else "reconciled"
        entry.detail = cause or "the upstream had executed it"
        return None

    def _postpone_lookup(self, execution: Execution, seconds: float | None = None) -> None:
        lookup_count = self._lookup_schedule.get(execution.record_id, (0, 0.0))[0] + 1
        delay = _LOOKUP_BACKOFF.compute_delay(lookup_count) if seconds is None else seconds
        due_at = self._engine.clock.monotonic() + delay
        self._lookup_schedule[execution.record_id] = lookup_count, due_at

    def _handle_absence(
        self, task: _Task, record: ExecutionRecord, attempt_age: float, data_lost_at: float | None
    ) -> Skip:
        execution = task.execution
        tool = task.resolved.tool
        is_only_write = not record.has_nested_write or (tool.single_request and not tool.fallback)
        if not is_only_write or record.reason == NESTED_REPLAY_REASON:
            return Skip(
                "unsafe", "it was not found, but a nested call or a fallback may have written"
            )
        if (remaining := tool.reconcile_delay - attempt_age) > 0:
            self._postpone_lookup(execution, remaining)
            detail = f"it was not found, but may be in flight for {format_duration(remaining)} more"
            return Skip("in_flight", detail)
        executions = self._engine.executions
        if not executions.log.mark_not_executed(execution.record_id, record, data_lost_at):
            return _TAKEN
        del self._lookup_schedule[execution.record_id]
        changes = {"status": "failed", "is_resolved": True, "resolved_by": doubt.RECONCILER_NAME}
        operations.update_mirror(executions, execution, ["in_doubt"], changes)
        return Skip("not_executed", "the upstream has no trace of it, so it may run again")

    def _redrive_execution(
        self, task: _Task, saved_call: ToolContext, throttle: RedriveThrottle, driver: ThreadDriver
    ) -> Skip | None:
        entry, execution, resolved = task
        endpoint = _get_endpoint(resolved, saved_call)
        current = self._engine.executions.log.get_execution(execution.record_id)
        if current is None or current.record.get_version() != execution.record.get_version():
            return _TAKEN  # Checked first, so that it uses none of the shared rate.
        with throttle.admit(execution.tool, endpoint) as skip:
            if skip:
                return skip
            lifecycle = self._create_call(task, saved_call)
            if skip := self._acquire_record(execution.record, saved_call, lifecycle):
                return skip
            entry.set_outcome(lifecycle.call, self._run_call(lifecycle, driver))
            error = entry.call and entry.call.error
            is_refusal = (
                error and 400 <= (error.status or 0) < 500 and error.status not in (401, 429)
            )
            throttle.record_outcome(execution.tool, has_failed=bool(error and not is_refusal))
            if endpoint is not None and lifecycle.call.stop_reason == "circuit_open":
                throttle.stop_endpoint(endpoint)
        return None

    def _create_call(self, task: _Task, saved_call: ToolContext) -> Lifecycle:
        engine = self._engine
        record = task.execution.record
        deadline = None
        if record.key_sent_at is not None:
            # No attempt may begin after the upstream has forgotten the key.
            key_seconds = max(record.key_sent_at + record.key_ttl - engine.clock.now(), 0)
            if key_seconds < (task.resolved.retry.deadline or math.inf):
                deadline = key_seconds
        lifecycle = engine.create_call(
            task.resolved.tool, saved_call.raw_arguments, deadline, None, saved_call.scope
        )
        call = lifecycle.call
        call.replay_of = record.call_id
        call.requested_at = record.created_at
        call.execution_id = task.execution.record_id
        call.idempotency_key = saved_call.idempotency_key
        call.instance_digest = saved_call.instance_digest
        if call.effect == "idempotent" and saved_call.idempotency_key is None:
            call.idempotency_key = record.call_id  # The tool has gained a key.
        # As in a replay, a flow's tool then repeats no step that the upstream refused.
        call.waits_for_breaker = task.resolved.tool.resumes is not None
        call.base_masker = call.base_masker.merge(saved_call.masker)
        return lifecycle

    def _acquire_record(
        self, record: ExecutionRecord, saved_call: ToolContext, lifecycle: Lifecycle
    ) -> Skip | None:
        call = lifecycle.call
        if saved_call.effect not in ("write", call.effect):
            return Skip("unsafe", f"its tool's effect has changed from {saved_call.effect}")
        try:
            if lifecycle.tool.instances:
                lifecycle.tool.instances.require_instance(call)
        except ToolError as error:
            return Skip(error.code, error.message)
        options = LeaseOptions(
            runnable=["failed"],
            is_lazy=True,
            record_fields={"redrive_count": record.redrive_count + 1},
        )
        lease = self._engine.executions.attach_lease(lifecycle, options)
        lifecycle.validate()
        if call.error:
            return Skip("invalid", f"today's tool refuses it: {call.error.message}")
        if not _has_saved_arguments(call, saved_call):
            return Skip("invalid", "today's tool would run it with other arguments")
        if skip := find_superseded_skip(self._engine.executions, lifecycle):
            return skip
        if lease.acquire(
            write_started=not (is_attempt_repeatable(call) or lifecycle.needs_approval)
        ):
            return _TAKEN
        if not lease.previous_record or lease.previous_record.get_version() != record.get_version():
            lease.release()
            return _TAKEN
        return None


def iter_due_executions(engine: Engine, *, prune: bool = False) -> Iterator[Execution]:
    """Yield the failed executions that a redrive would run now, oldest first.

    Args:
        prune: Whether to delete the index entries of executions that no redrive will run.
    """
    tools = engine.resolved_tools.copy()
    policies = {name: each.tool.redrive for name, each in tools.items() if each.tool.redrive}
    if not policies:
        return
    log = engine.executions.log
    data_lost_at = log.get_data_loss_time()
    now = log.get_time()
    # By record id: its creation time, and its entry. A killed call has failed without one.
    candidates: dict[str, tuple[float, FailureEntry | None]] = {
        record_id: (record.created_at, None)
        for record_id, record in log.store.scan(EXECUTIONS, ["running"])
        if record and record.tool in policies and record.get_status(now, data_lost_at) == "failed"
    }
    for tool, policy in policies.items():
        entries = failure_index.iter_due_entries(log.store, tool, policy, now)
        candidates |= {record_id: (entry.created_at, entry) for record_id, entry in entries}
    for record_id in sorted(candidates, key=lambda each: (candidates[each][0], each)):
        record = log.store.update(EXECUTIONS, record_id, get_value, None)
        execution = record and create_execution(record_id, record, now, data_lost_at)
        if execution and execution.status == "failed" and not _has_parent(execution):
            if _is_due(execution.record, policies.get(execution.tool), now):
                yield execution
        elif prune and (entry := candidates[record_id][1]) and _is_obsolete(entry, record):
            failure_index.remove_entry(log.store, record_id, entry)


def _is_obsolete(entry: FailureEntry, record: ExecutionRecord | None) -> bool:
    """A running record may be rolled back. On Redis, an entry precedes its record's update."""
    if record is None or record.status in ("succeeded", "discarded"):
        return True
    return record.status != "running" and record.updated_at > entry.failed_at


def _is_due(record: ExecutionRecord, policy: Redrive | None, now: float) -> bool:
    if policy is None or now > record.created_at + policy.max_age:
        return False
    error = record.error or {}
    # An open breaker's delay is outdated: its current state decides.
    retry_after = 0.0 if error.get("code") == "circuit_open" else error.get("retry_after", 0.0)
    delay = max(policy.compute_delay(record.failed_redrive_count), retry_after)
    return record.updated_at + delay <= now


def _has_parent(execution: Execution) -> bool:
    """Whether a tool, a flow or a model made the call, and so may make it again."""
    call = execution.get_readable_call()
    return call is not None and bool(call.parent_id or call.step or call.fallback_for)


def _has_saved_arguments(call: ToolContext, saved_call: ToolContext) -> bool:
    """Whether each saved argument has validated to the same value. The tool may have new ones."""
    arguments = {name: call.arguments.get(name) for name in saved_call.arguments}
    return bool(
        arguments == saved_call.arguments
        or take_snapshot(arguments).value == take_snapshot(saved_call.arguments).value
    )


def _get_target_key(task: _Task) -> str | None:
    tool = task.resolved.tool
    call = task.execution.get_readable_call() if tool.get_write_target else None
    target = get_write_target(tool, call) if call else None
    return target.key if target else None


def _get_endpoint(resolved: ResolvedTool, call: ToolContext) -> str | None:
    get_key = resolved.tool.get_endpoint_key
    if resolved.breaker is None:
        return None
    return get_key(call) if get_key else ""
