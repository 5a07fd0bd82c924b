"""Decides which calls will be replayed, before any of them runs."""

import re
from collections.abc import Iterator, Mapping
from typing import Any

import msgspec

from fsm_tooluse._core.context import AGENT_RUN_PREFIX
from fsm_tooluse._core.errors import ToolError
from fsm_tooluse._log_reader.recorded_call import RecordedCall
from fsm_tooluse._runtime.engine import Engine
from fsm_tooluse._runtime.lifecycle import Lifecycle
from fsm_tooluse._runtime.replay_outcomes import Replayed, Skip
from fsm_tooluse._runtime.write_order import find_superseded_skip, get_write_target
from fsm_tooluse.replay import _rules as rules
from fsm_tooluse.replay._argument_overrides import ArgumentOverrides, RestoredInput
from fsm_tooluse.replay._claims import ClaimLocator, ReplayClaim
from fsm_tooluse.replay._history import History, Lineage, get_root_id, get_template
from fsm_tooluse.replay._shared_keys import SharedKeys

_CALL_ID = re.compile("[0-9a-f]{24}")
_MAX_NESTING_DEPTH = 100


class ReplayTask(msgspec.Struct):
    """A call to run again.

    Attributes:
        ancestors: The enclosing calls, whose own replay would repeat this call, with their claims.
        key_ttl: The seconds for which the upstream remembers its idempotency key.
        key_expiry: The Unix time by which it must have ended.
        instance_digest: The recorded one, unless the call is forced to run on another instance.
        target_key: Tasks that write the same target share it, and must run in order.
    """

    entry: Replayed
    input: RestoredInput
    claim: ReplayClaim
    ancestors: tuple[tuple[RecordedCall, ReplayClaim], ...] = ()
    key_ttl: float = 0.0
    key_expiry: float | None = None
    instance_digest: str | None = None
    target_key: str | None = None

    def create_call(self, engine: Engine, deadline: float | None = None) -> Lifecycle:
        """Create the new call, with no execution lease."""
        recorded = self.entry.recorded
        tool = engine.get_recorded_tool(recorded.tool)
        lifecycle = engine.create_call(tool, self.input.arguments, deadline, None, self.input.scope)
        lifecycle.set_execution_lease(None)
        call = lifecycle.call
        call.replay_of = get_root_id(recorded)
        call.requested_at = recorded.started
        call.execution_id = self.claim.own_record_id
        call.idempotency_key = recorded.idempotency_key
        if call.effect == "idempotent" and recorded.idempotency_key is None:
            call.idempotency_key = (
                call.replay_of
            )  # The tool has gained a key, which must be stable.
        call.parent_id = recorded.parent_id
        call.step = recorded.step
        call.instance_digest = self.instance_digest
        call.waits_for_breaker = True
        if self.input.secrets:
            call.redact_from_logs(*self.input.secrets)
        return lifecycle


class Planner:
    """Evaluates each selected call, parents first, because they decide for their children.

    Args:
        key_ttl: Overrides each tool's `idempotency_key_ttl`.
        can_hold: Whether a call that is held for approval would still be there to approve.
    """

    def __init__(
        self,
        engine: Engine,
        locator: ClaimLocator,
        history: History,
        *,
        force: bool,
        values: Mapping[str, Any] | None,
        key_ttl: float | None,
        can_hold: bool,
    ) -> None:
        self._engine = engine
        self._locator = locator
        self._history = history
        self._force = force
        self._key_ttl = key_ttl
        self._can_approve = can_hold or engine.approver is not None
        self._lineages = history.select_lineages(require_unique_ids=force)
        self._overrides = ArgumentOverrides(values, map(get_template, self._lineages.values()))
        held_calls = engine.approvals.list_held_calls()
        self._held_ids = {id for call in held_calls for id in (call.id, call.replay_of) if id}
        self._now = engine.clock.now()
        self._shared_keys = SharedKeys(history, self._locate_claim, self._now)
        self._entries: dict[str, Replayed] = {}
        self._tasks: dict[str, ReplayTask] = {}

    def create_plan(self) -> tuple[list[Replayed], list[ReplayTask]]:
        """Return an entry for each selected call and a task for each to run, oldest first."""
        entries = [self._get_entry(root_id) for root_id in self._lineages]
        tasks = [self._tasks[root_id] for root_id in self._lineages if root_id in self._tasks]
        if (limit := self._history.call_filter.limit) is not None:
            for task in tasks[limit:]:
                task.entry.skip(Skip("limit", f"only the oldest {limit:,} are run this time"))
            del tasks[limit:]
        return entries, tasks

    def _get_entry(self, root_id: str) -> Replayed:
        if root_id in self._entries:
            return self._entries[root_id]
        lineage = self._lineages[root_id]
        entry = self._entries[root_id] = Replayed(get_template(lineage))
        task = ReplayTask(
            entry, self._overrides.restore(entry.recorded), self._locate_claim(lineage)
        )
        entry.store = self._locator.describe_stores(task.claim)
        doubt = None
        for skip in self._iter_skips(task, lineage):
            if skip == rules.REJECTED and self._history.call_filter.calls:
                continue
            if not skip.forceable:
                entry.skip(skip)
                return entry
            doubt = doubt or skip
        if doubt and not self._force:
            entry.skip(doubt)
        else:
            self._tasks[root_id] = task
        return entry

    def _locate_claim(self, lineage: Lineage) -> ReplayClaim:
        """Use the stricter of the recorded effect and the tool's current one."""
        effects = {call.effect for call in lineage}
        resolved = self._engine.resolved_tools.get(lineage[0].tool)
        if resolved and resolved.tool.get_effect:
            effects.add(resolved.tool.get_effect(get_template(lineage).arguments))
        elif resolved:
            effects.add(resolved.tool.effect)
        effect = next((name for name in ("write", "idempotent") if name in effects), "read")
        return self._locator.locate_claim(lineage, effect)

    def _iter_skips(self, task: ReplayTask, lineage: Lineage) -> Iterator[Skip]:
        """Yield every reason not to run, the most informative first, and complete `task`."""
        history = self._history
        recorded = task.entry.recorded
        claim = task.claim
        call_ids = {call.id for call in lineage}
        if claim.execution:
            call_ids.add(claim.execution.record.latest_call_id)
        if not self._held_ids.isdisjoint(call_ids):
            yield Skip("held", "it is waiting in the store for approval")
        if defect := recorded.defect:
            # An operator can vouch for a line's origin, unless a key is there to prove it.
            is_forceable = defect.reason == "unproven" and not self._engine.recorder.cipher
            if not any(call.state == "SUCCESS" for call in lineage):
                yield Skip(defect.reason, defect.cause, is_forceable)
        resumes_flow = self._resumes_flow(lineage)
        for skip in rules.iter_outcome_skips(history, lineage, claim, self._now):
            if not (resumes_flow and skip == rules.IN_DOUBT):
                yield skip
        yield from rules.iter_input_skips(recorded)
        ancestors = tuple(
            (ancestor, self._locate_claim(history.lineages[get_root_id(ancestor)]))
            for ancestor in self._iter_ancestors(recorded)
        )
        for ancestor, ancestor_claim in ancestors:
            yield from self._iter_ancestor_skips(recorded, ancestor, ancestor_claim)
        if recorded.tool not in self._engine.resolved_tools:
            yield Skip(
                "unknown_tool", self._engine.create_unknown_tool_error(recorded.tool).message
            )
        if task.input.missing:
            yield Skip("incomplete", f"in the record, {', '.join(task.input.missing)}")

        # Validation does no I/O, so a call that goes no further leaves no record.
        try:
            lifecycle = task.create_call(self._engine)
        except ValueError as error:
            yield Skip("invalid", str(error))
            return
        if recorded.instance_digest and (instances := lifecycle.tool.instances):
            lifecycle.call.instance_digest = recorded.instance_digest
            try:
                instances.require_instance(lifecycle.call)
                task.instance_digest = recorded.instance_digest
            except ToolError as error:
                yield Skip(error.code, error.message, forceable=True)
        lifecycle.validate()
        effect = lifecycle.call.effect
        if lifecycle.call.error:
            yield Skip("invalid", f"today's tool refuses it: {lifecycle.call.error.message}")
        if not resumes_flow:
            yield from rules.iter_safety_skips(history, lineage, claim, effect)
        yield from self._shared_keys.iter_skips(lineage, claim, lifecycle.tool.idempotency_key_ttl)
        if effect == "idempotent":
            tool_key_ttl = lifecycle.tool.idempotency_key_ttl
            task.key_ttl = tool_key_ttl if self._key_ttl is None else self._key_ttl
            expiry = rules.get_key_expiry(lineage, claim, task.key_ttl)
            if expiry is not None and expiry <= self._now:
                yield rules.create_key_expired_skip(task.key_ttl)
            else:
                task.key_expiry = expiry
        if recorded.parent_id:
            enclosing_calls = [ancestor for ancestor, _ in ancestors]
            yield from self._iter_nested_call_skips(recorded, enclosing_calls, effect)
            task.ancestors = ancestors if effect != "read" else ()
        if claim.doubt:
            yield claim.doubt
        if repeated := history.repeated_writes.find_skip(
            recorded, lifecycle.tool.idempotency_key_ttl
        ):
            yield repeated
        if target := get_write_target(lifecycle.tool, lifecycle.call):
            task.target_key = target.key
            if superseded := find_superseded_skip(self._engine.executions, lifecycle):
                yield superseded
        if lifecycle.needs_approval:
            task.entry.detail = "it needs approval"
            if not self._can_approve:
                detail = "it needs approval: run at a terminal, or give the runtime a store"
                yield Skip("needs_approval", detail)

    def _resumes_flow(self, lineage: Lineage) -> bool:
        """Whether a replay would resume a saved flow, whose steps have their own records."""
        tool = self._engine.tools.get(lineage[0].tool)
        if tool is None or tool.resumes is None or any(call.fallbacks for call in lineage):
            return False
        return tool.resumes(get_root_id(lineage[0]))

    def _iter_ancestors(self, call: RecordedCall) -> Iterator[RecordedCall]:
        for _ in range(_MAX_NESTING_DEPTH):
            # A call nested in a fallback is also nested in the call that the fallback replaced.
            parent = self._history.calls.get(call.fallback_for or call.parent_id or "")
            if parent is None:
                return
            yield (call := parent)

    def _iter_ancestor_skips(
        self, call: RecordedCall, ancestor: RecordedCall, claim: ReplayClaim
    ) -> Iterator[Skip]:
        root_id = get_root_id(ancestor)
        subject = f"it was made inside {ancestor.tool} {ancestor.id}"
        lineage = self._history.lineages[root_id]
        for skip in rules.iter_outcome_skips(self._history, lineage, claim, self._now):
            # An ancestor that cannot be replayed is the reason to replay this call separately.
            if skip.reason not in ("unsafe", "rejected"):
                yield Skip("parent", f"{subject}: {skip.detail}", skip.forceable)
        if root_id in self._lineages:
            entry = self._get_entry(root_id)
            if entry.outcome == "planned" or entry.reason in ("incomplete", "needs_approval"):
                yield Skip("parent", f"{subject}, which is the one to replay")
        record = claim.execution.record if claim.execution else None
        if record and record.is_repeated and call.effect != "read":
            yield Skip("unproven", f"{subject}, whose own replay may have made it again", True)

    def _iter_nested_call_skips(
        self, call: RecordedCall, ancestors: list[RecordedCall], effect: str | None
    ) -> Iterator[Skip]:
        outermost = ancestors[-1] if ancestors else call
        in_flow_run = outermost.step and not _CALL_ID.fullmatch(outermost.parent_id or "")
        # A resumed run acquires the same records. A tool, however, may start a new run.
        if in_flow_run and outermost is call:
            return
        run_id = None if in_flow_run else outermost.parent_id
        if run_id and not run_id.startswith(AGENT_RUN_PREFIX):
            detail = f"it was made inside {run_id}, which may have succeeded"
            yield Skip("parent", detail, forceable=True)
        yield from rules.iter_superseded_skips(self._history, call, in_agent=not ancestors)
        if run_id and ancestors:
            yield from rules.iter_superseded_skips(self._history, outermost, in_agent=True)
        # A parent call shows a nested write as `unsafe_to_repeat`. An agent run shows nothing.
        may_be_done = run_id or any(ancestor.unsafe_to_repeat for ancestor in ancestors)
        if effect != "read" and may_be_done and not call.has_start:
            detail = "its caller may have made it again, and this log does not show successes"
            yield Skip("unproven", detail, forceable=True)
