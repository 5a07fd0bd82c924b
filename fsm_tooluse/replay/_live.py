"""Live replay: the failed calls of a log, run again, each at most once."""

import math
from collections.abc import Callable, Iterable, Mapping
from operator import attrgetter
from typing import Any

from fsm_tooluse._core.context import ToolContext
from fsm_tooluse._core.states import BreakerState, ToolState
from fsm_tooluse._core.timeline import format_duration
from fsm_tooluse._executions.lease import LeaseOptions
from fsm_tooluse._executions.record import NESTED_REPLAY_REASON, ExecutionStatus
from fsm_tooluse._executions.safety import is_attempt_repeatable
from fsm_tooluse._log_reader.call_filter import MATCH_ALL, CallFilter
from fsm_tooluse._log_reader.sources import LogSource
from fsm_tooluse._policy.retry import require_at_least
from fsm_tooluse._policy.store import get_value
from fsm_tooluse._policy.upstream import UPSTREAMS
from fsm_tooluse._runtime.batches import run_ordered_by_key
from fsm_tooluse._runtime.lifecycle import Lifecycle
from fsm_tooluse._runtime.replay_outcomes import Replayed, ReplayReport, Skip
from fsm_tooluse._runtime.runtime import Runtime, get_engine
from fsm_tooluse._runtime.thread_driver import ThreadDriver
from fsm_tooluse._runtime.write_order import find_superseded_skip
from fsm_tooluse.replay import _rules as rules
from fsm_tooluse.replay._claims import ClaimLocator
from fsm_tooluse.replay._history import History
from fsm_tooluse.replay._planner import Planner, ReplayTask

MAX_WAIT_SECONDS = 300.0


def replay(
    runtime: Runtime,
    logs: LogSource | Iterable[LogSource],
    filter: CallFilter = MATCH_ALL,
    *,
    dry_run: bool = False,
    force: bool = False,
    values: Mapping[str, Any] | None = None,
    concurrency: int = 8,
    key_life: float | None = None,
    max_wait: float = MAX_WAIT_SECONDS,
) -> ReplayReport:
    """Run the failed calls of some logs again, except those for which that is unsafe.

    Each is claimed durably before it runs, so no later or concurrent replay repeats it.

    A call that may have executed is repeated only if both its recorded and its current effect allow
    it. A call with no final event counts as running until 5 minutes past its timeout or wait, or
    for an hour if it had none. After a nested call that is not a read is replayed alone, its outer
    calls are unsafe. A `LastGood` answer does not count as done. Requests to a model are never
    replayed.

    Args:
        logs: Journals or applications' logs: files, compressed or not, or directories.
        filter: Which calls to consider. Its `limit` counts the calls that run, oldest first.
        dry_run: Plan, and run nothing.
        force: Run the calls that `filter` names by id, even if they may have run already.
        values: For arguments that the record masks, cuts or approximates, by name.
        concurrency: How many calls may be under way at once.
        key_life: Seconds for which upstreams remember an idempotency key. By default, each
            tool's `idempotency_key_ttl`.
        max_wait: Seconds to wait for an open breaker. Its upstream's calls then fail untried.

    Raises:
        OSError, ValueError: The logs cannot be read, or the options do not fit them.
        StoreUnavailableError: Claims cannot be kept. No call runs without one.
    """
    history = History(logs, filter, None, get_engine(runtime).recorder.cipher)
    plan = Replay(runtime, history, force=force, values=values, key_ttl=key_life)
    if not dry_run:
        plan.run(concurrency, max_wait)
    return plan.report


class Replay:
    """Plans a replay, and runs its tasks."""

    def __init__(
        self,
        runtime: Runtime,
        history: History,
        *,
        force: bool,
        values: Mapping[str, Any] | None,
        key_ttl: float | None,
        can_hold: bool = True,
    ) -> None:
        if force and not history.call_filter.calls:
            raise ValueError("force applies only to calls that are named by id (--call ID)")
        if key_ttl is not None:
            require_at_least("key_life", key_ttl, 0)
        self._force = force
        self._engine = engine = get_engine(runtime)
        self._locator = ClaimLocator(engine, history)
        # When the breaker of each upstream was first found not to be closed.
        self._outage_starts: dict[str, float] = {}
        planner = Planner(
            engine,
            self._locator,
            history,
            force=force,
            values=values,
            key_ttl=key_ttl,
            can_hold=can_hold,
        )
        entries, self.tasks = planner.create_plan()
        self.report = ReplayReport(entries, history.log.unreadable)

    def run(
        self,
        concurrency: int,
        max_wait: float,
        on_entry: Callable[[Replayed], object] | None = None,
    ) -> None:
        """Run the tasks. `on_entry` is called with each finished entry, from any thread."""
        require_at_least("max_wait", max_wait, 0)

        def run_task(task: ReplayTask, driver: ThreadDriver) -> None:
            self._run_task(task, driver, max_wait)
            if on_entry:
                on_entry(task.entry)

        get_key = attrgetter("target_key")
        run_ordered_by_key(self._engine, run_task, self.tasks, get_key, concurrency)

    def _run_task(self, task: ReplayTask, driver: ThreadDriver, max_wait: float) -> None:
        engine = self._engine
        entry = task.entry
        now = engine.clock.now()
        upstream = entry.recorded.upstream or entry.recorded.tool
        if now >= self._outage_starts.get(upstream, math.inf) + max_wait:
            entry.outcome = "failed"
            entry.reason = "circuit_open"
            entry.detail = (
                f"not tried: {upstream} did not recover within {format_duration(max_wait)}"
            )
            return
        deadline = engine.resolved_tools[entry.recorded.tool].retry.deadline
        deadline = deadline and max(deadline, max_wait)
        if task.key_expiry is not None:
            # A long list of tasks, or a long wait, must not delay a call beyond its key's expiry.
            if task.key_expiry <= now:
                entry.skip(rules.create_key_expired_skip(task.key_ttl))
                return
            deadline = min(deadline or task.key_ttl, task.key_expiry - now)

        lifecycle = task.create_call(engine, deadline)
        if lifecycle.call.effect != "read":
            self._locator.record_claim_store(task.claim)
        if skip := self._mark_ancestors(task) or self._acquire_record(task, lifecycle):
            entry.skip(skip)
            return
        entry.set_outcome(lifecycle.call, engine.run(lifecycle, driver))
        self._track_outage(upstream, lifecycle.call, now)

    def _mark_ancestors(self, task: ReplayTask) -> Skip | None:
        """Rule out a replay of each enclosing call, which would repeat this one."""
        for ancestor, claim in task.ancestors:
            planned_status = claim.execution.status if claim.execution else "failed"
            from_statuses: set[ExecutionStatus] = {"failed", "rejected", "in_doubt", planned_status}
            for log in self._locator.iter_logs(claim):
                log.insert_placeholder(claim.record_id, ancestor.tool, "failed")
                reason = NESTED_REPLAY_REASON
                if log.resolve(claim.record_id, from_statuses, status="in_doubt", reason=reason):
                    return Skip("parent", f"another replay has taken {ancestor.id}, which made it")
        return None

    def _acquire_record(self, task: ReplayTask, lifecycle: Lifecycle) -> Skip | None:
        claim = task.claim
        call = lifecycle.call
        # The planner has accepted the status that it saw, but not a later change to another.
        execution = claim.execution
        options = LeaseOptions(
            runnable={"missing", "failed", execution.status if execution else "failed"},
            expected_call_id=execution.record.latest_call_id if execution else None,
            is_lazy=True,
            keeps_result=bool(call.step or call.idempotency_key not in (None, call.replay_of)),
            is_permanent=execution is None,
            mirror_id=claim.record_id if claim.uses_state_directory else None,
            mirrors_result=True,
        )
        lease = self._engine.executions.attach_lease(lifecycle, options)
        lifecycle.validate()
        # The application may have written since the plan was made.
        if not self._force and (skip := find_superseded_skip(self._engine.executions, lifecycle)):
            return skip
        write_started = not (is_attempt_repeatable(call) or lifecycle.needs_approval)
        conflict = lease.acquire(write_started=write_started)
        return conflict and rules.get_status_skip(*conflict)

    def _track_outage(self, upstream: str, call: ToolContext, started_at: float) -> None:
        state = self._engine.store.update(UPSTREAMS, call.upstream or upstream, get_value, None)
        if call.state is ToolState.SUCCESS or state.circuit.state is BreakerState.CLOSED:
            self._outage_starts.pop(upstream, None)
        elif call.stop_reason == "deadline":
            self._outage_starts[upstream] = -math.inf  # It has already waited for `max_wait`.
        else:
            self._outage_starts.setdefault(upstream, started_at)
