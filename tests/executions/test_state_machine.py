"""Interleaves every way to run a write, with faults and crashes, against each store."""

import itertools
import os
import threading
from collections import Counter
from contextlib import suppress

import pytest
from hypothesis import HealthCheck, settings
from hypothesis import strategies as st
from hypothesis.stateful import (
    RuleBasedStateMachine,
    invariant,
    precondition,
    rule,
    run_state_machine_as_test,
)

from fsm_tooluse import NetworkError, Retry, Runtime, ToolError
from fsm_tooluse._policy.store import StoreUnavailableError
from fsm_tooluse._runtime.runtime import get_engine
from fsm_tooluse._stores import open_store
from fsm_tooluse.flows import Flow, FlowError
from fsm_tooluse.replay import replay
from fsm_tooluse.testing import FakeClock

pytestmark = pytest.mark.integration

FLOW = Flow(
    [
        {"tool": "charge", "input": {"order": "$.user_input.first"}},
        {"tool": "refund", "input": {"order": "$.user_input.second"}},
    ]
)
# What the upstream does in successive attempts, and the store update at which the process dies.
FAULTS = st.tuples(
    st.lists(
        st.sampled_from(["refused", "refused", "lost_reply", "lost_request", "crash"]), max_size=3
    ),
    st.none() | st.integers(0, 12),
)
NO_FAULTS = ([], None)


class Crash(BaseException):
    """Stands for kill -9: after it, the process reaches neither the store nor the journal."""


class Process:
    """One runtime, which is also the store that it uses, so that it can die at any update."""

    def __init__(self, system, faults):
        self.system = system
        self.upstream_faults = list(faults[0])
        self.crash_countdown = faults[1] if system.store.durable else None
        self.is_dead = False
        self.durable = system.store.durable
        self.items = system.store.items
        self.scan = system.store.scan
        self.get_identity = system.store.get_identity
        retry = Retry(attempts=2)
        self.runtime = Runtime(
            system.journal, store=self, clock=FakeClock(), retry=retry, breaker=None
        )
        self.runtime.tool(name="charge", effect="write")(self.execute)
        self.runtime.tool(name="refund", effect="write", approval=True)(self.execute)

    def execute(self, order: str):
        fault = self.upstream_faults.pop(0) if self.upstream_faults else None
        if fault == "refused":
            raise NetworkError("connection refused", maybe_executed=False)
        if fault != "lost_request":
            self.system.execution_counts[order] += 1
        if fault == "crash" and self.durable:
            self.crash()
        if fault:
            raise ConnectionResetError
        return order

    def update(self, table, key, reducer, event, linked_row=None):
        if threading.current_thread().name == "fsm_tooluse-heartbeat":
            raise StoreUnavailableError("only the `expire_leases` rule advances a lease's age")
        if self.crash_countdown is not None:
            self.crash_countdown -= 1
        if self.is_dead or (self.crash_countdown or 0) < 0:
            self.crash()
        if table.event_types:
            return self.system.store.update(table, key, reducer, event)
        elapsed = self.system.elapsed_seconds
        return self.system.store.update(
            table,
            key,
            lambda state, event, now: reducer(state, event, now + elapsed),
            event,
            linked_row,
        )

    def crash(self):
        self.is_dead = True
        get_engine(self.runtime).recorder.journal = None
        raise Crash


class WriteMachine(RuleBasedStateMachine):
    def __init__(self, store, journal):
        super().__init__()
        self.store = store
        self.journal = journal
        self.prefix = os.urandom(4).hex()
        self.order_numbers = itertools.count()
        self.elapsed_seconds = 0
        self.execution_counts = Counter()
        self.keyed_calls = set()
        self.run_ids = []
        # The orders of calls that returned to their caller, which therefore must never be lost.
        self.accepted_orders = set()

    def list_executions(self, status=None):
        """Return this machine's unsettled executions. Earlier machines have used the store too."""
        executions = Process(self, NO_FAULTS).runtime.list_executions(status=status)
        return [each for each in executions if self.prefix in str(each.arguments)]

    def run_process(self, faults, operation):
        with suppress(Crash):
            return operation(Process(self, faults).runtime)

    def create_order(self):
        return f"{self.prefix}-{next(self.order_numbers)}"

    @rule(tool=st.sampled_from(["charge", "refund"]), faults=FAULTS)
    def call(self, tool, faults):
        order = self.create_order()
        if self.run_process(faults, lambda runtime: runtime.call(tool, {"order": order})):
            self.accepted_orders.add(order)

    @rule(tool=st.sampled_from(["charge", "refund"]), key=st.integers(0, 1), faults=FAULTS)
    def call_with_key(self, tool, key, faults):
        order = f"{self.prefix}-{tool}-key-{key}"
        self.keyed_calls.add((tool, key))
        self.accepted_orders.add(order)
        self.run_process(
            faults,
            lambda runtime: runtime.call(tool, {"order": order}, idempotency_key=order, deadline=1),
        )

    @rule(faults=FAULTS)
    def approve(self, faults):
        def approve_all(runtime):
            for call in runtime.pending():
                runtime.resume(call.id, approve=True)

        self.run_process(faults, approve_all)

    @precondition(lambda self: self.journal.exists() and self.journal.stat().st_size)
    @rule(faults=FAULTS)
    def replay_journal(self, faults):
        self.run_process(faults, lambda runtime: replay(runtime, self.journal, concurrency=1))

    @precondition(lambda self: self.store.durable)
    @rule(faults=FAULTS)
    def start_flow(self, faults):
        run_id = self.create_order()
        orders = {"first": self.create_order(), "second": self.create_order()}
        self.run_ids.append(run_id)
        self.run_process(faults, lambda runtime: FLOW.run(runtime, orders, run_id=run_id))

    @precondition(lambda self: self.run_ids)
    @rule(faults=FAULTS)
    def resume_flows(self, faults):
        for run_id in self.run_ids:
            # A process that died before it saved its run leaves none to resume.
            with suppress(FlowError, ToolError, ValueError):
                self.run_process(faults, lambda runtime, id=run_id: FLOW.resume(runtime, id))

    @rule()
    def expire_leases(self):
        self.elapsed_seconds += 60

    @rule()
    def resolve_doubts(self):
        runtime = Process(self, NO_FAULTS).runtime
        for execution in self.list_executions("in_doubt"):
            has_executed = self.execution_counts[execution.arguments["order"]] > 0
            runtime.resolve_execution(execution.call_id, executed=has_executed)

    @invariant()
    def check_no_write_executed_twice(self):
        assert set(self.execution_counts.values()) <= {0, 1}, self.execution_counts

    def teardown(self):
        """An operator who settles what is listed gets every accepted write executed."""
        self.expire_leases()
        for _ in range(2):
            self.resolve_doubts()
            self.approve(NO_FAULTS)
            for tool, key in list(self.keyed_calls):
                self.call_with_key(tool, key, NO_FAULTS)
            if self.journal.exists() and self.journal.stat().st_size:
                self.replay_journal(NO_FAULTS)
            self.resume_flows(NO_FAULTS)
        self.approve(NO_FAULTS)
        self.check_no_write_executed_twice()
        assert {each.status for each in self.list_executions()} <= {"failed"}
        # A replay that crashed can leave its log unfinished, but the record still lists the call.
        listed = {each.arguments["order"] for each in self.list_executions("failed")}
        missing = {order for order in self.accepted_orders if not self.execution_counts[order]}
        if not self.store.durable:
            missing = {order for order in missing if "key" in order}
        assert missing <= listed


def test_no_write_executes_twice_or_disappears(store_target, tmp_path):
    store = open_store(store_target, FakeClock())
    journal_numbers = itertools.count()

    def create_machine():
        return WriteMachine(store, tmp_path / f"calls-{next(journal_numbers)}.jsonl")

    is_quick = settings().max_examples <= 100
    run_state_machine_as_test(
        create_machine,
        settings=settings(
            max_examples=20 if is_quick else 1000,
            stateful_step_count=12,
            suppress_health_check=list(HealthCheck),
        ),
    )
