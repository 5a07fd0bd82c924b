"""What a worker does with a message. The test acts as the broker, on a fake clock."""

import asyncio
import json
import threading
from datetime import UTC, date, datetime

import pytest
from celery import Celery
from celery.exceptions import Reject
from hypothesis import HealthCheck, given, settings
from hypothesis import strategies as st

from fsm_tooluse import (
    LastGood,
    NetworkError,
    ProtocolError,
    Retry,
    Runtime,
    ToolError,
    ToolState,
    current_call,
    function_tool,
)
from fsm_tooluse._executions.record import EXECUTIONS
from fsm_tooluse._policy.store import StoreUnavailableError
from fsm_tooluse._runtime.runtime import get_engine
from fsm_tooluse._stores import open_store
from fsm_tooluse.celery import CeleryWorkers
from fsm_tooluse.celery import _retrying_store as retrying_store
from fsm_tooluse.celery._jobs import JOBS
from fsm_tooluse.http import http_tool
from fsm_tooluse.testing import FakeClock, FlakyServer, Reply
from tests.stores.concurrency import wait_until
from tests.support import create_scripted_tool, format_triggers, read_events

RESET = ConnectionResetError("reset by peer")
LEASE = 0.5


class Killed(BaseException):
    """Stands for kill -9: nothing in a worker catches it."""


class InterceptingStore:
    """Forwards each update after calling `on_update(reducer_name)`, which may raise."""

    durable = True

    def __init__(self, inner):
        self.inner = inner
        self.items = inner.items
        self.scan = inner.scan
        self.get_identity = inner.get_identity
        self.on_update = lambda reducer_name: None

    def update(self, table, key, reducer, event, linked_row=None):
        self.on_update(reducer.__name__)
        return self.inner.update(table, key, reducer, event, linked_row)


class Deployment:
    """A submitter and a worker, with the messages between them."""

    def __init__(self, journal, **options):
        self.clock, self.journal = FakeClock(), journal
        self.store = InterceptingStore(open_store(None, self.clock))
        self.runtime = Runtime(journal, store=self.store, clock=self.clock, **options)
        self.app = Celery(broker="memory://", set_as_current=False)
        self.workers = CeleryWorkers(self.runtime, self.app, lease=LEASE)
        self.task = self.app.tasks["fsm_tooluse.call"]
        self.task.apply_async = self._publish
        self.messages, self.countdowns = [], []

    def _publish(self, kwargs, countdown):
        self.countdowns.append(countdown or 0)
        self.messages.append((self.clock.now() + (countdown or 0), json.dumps(kwargs)))

    def add(self, function, name="tool", effect="read", **options):
        self.runtime.add(function_tool(function, name=name, effect=effect, **options))
        return function

    def deliver(self):
        """Deliver the message that is due first. If the worker is killed, it stays in the queue."""
        self.messages.sort()
        due, body = message = self.messages[0]
        self.clock.advance(max(due - self.clock.now(), 0))
        try:
            self.task.run(**json.loads(body))
        except Killed:
            return
        self.messages.remove(message)

    def drain(self):
        for _ in range(1_000):
            if not self.messages:
                return
            self.deliver()
        pytest.fail("the queue never empties")

    def call(self, *arguments, **options):
        handle = self.workers.submit(*arguments, **options)
        self.drain()
        return handle.result(0)


@pytest.fixture
def deployment(journal):
    return Deployment(journal)


def fail_with(error):
    def on_update(*_, **__):
        raise error

    return on_update


def test_result_comes_back_with_its_types(deployment):
    def next_year(day: date) -> tuple[date, bytes]:
        return day.replace(year=day.year + 1), b"\xff"

    deployment.add(next_year)
    handle = deployment.workers.submit("tool", '{"day": "2030-01-02",}', scope={"tenant": "acme"})
    assert handle.poll() is None
    with pytest.raises(TimeoutError, match=handle.id):
        handle.result(0.01)
    deployment.drain()
    call = asyncio.run(deployment.workers.handle(handle.id).aresult())
    assert (call.id, call.result) == (handle.id, (date(2031, 1, 2), b"\xff"))
    assert (call.scope, format_triggers(call)) == (
        {"tenant": "acme"},
        "start attempt respond succeed",
    )


def test_wait_is_countdown_and_journal_is_that_of_direct_call(deployment):
    deployment.add(
        create_scripted_tool(RESET, ProtocolError("HTTP 429", status=429, retry_after=7), 1)
    )
    call = deployment.call("tool")
    assert (
        format_triggers(call) == "start" + " attempt wait:backoff" * 2 + " attempt respond succeed"
    )
    assert deployment.countdowns == [0, *(move.delay for move in call.history if move.delay)]
    assert deployment.clock.sleeps == []
    assert [event["seq"] for event in read_events(deployment.journal)] == list(range(8))


def test_long_wait_is_split_within_visibility_timeout(deployment):
    deployment.app.conf.broker_transport_options = {"visibility_timeout": 60}
    slow_down = ProtocolError("HTTP 429", status=429, retry_after=7200)
    deployment.add(create_scripted_tool(slow_down, 1), retry=Retry(deadline=None))
    call = deployment.call("tool")
    assert max(deployment.countdowns) == 30
    assert call.history[-1].ts - call.history[0].ts >= 7200
    assert (call.result, call.attempts) == (1, 2)


@pytest.mark.parametrize(
    ("name", "arguments", "code"),
    [("tool", {"x": "many"}, "invalid_arguments"), ("toll", {}, "unknown_tool")],
)
def test_bad_call_ends_in_failure(deployment, name, arguments, code):
    deployment.add(create_scripted_tool(1))
    assert deployment.call(name, arguments).error.code == code


def test_worker_that_lacks_tool_of_waiting_call_fails_it(deployment):
    deployment.add(create_scripted_tool(RESET))
    handle = deployment.workers.submit("tool")
    deployment.deliver()
    get_engine(deployment.runtime).tools.clear()
    deployment.drain()
    assert handle.result(0).error.code == "unknown_tool"


def test_what_cannot_be_saved_is_refused_and_not_run_again(deployment):
    tool = deployment.add(create_scripted_tool(object()), effect="write")
    with pytest.raises(TypeError, match=r"cannot save arguments\.x"):
        deployment.workers.submit("tool", {"x": object()})
    call = deployment.call("tool")
    assert (call.error.code, call.unsafe_to_repeat, tool.runs) == ("invalid_result", True, 1)


def test_write_whose_worker_died_is_in_doubt_and_is_not_repeated(deployment):
    tool = deployment.add(create_scripted_tool(Killed(), 1), effect="write")
    call = deployment.call("tool")
    assert (call.error.code, call.stop_reason, tool.runs) == ("in_doubt", "unsafe_to_repeat", 1)
    assert [event["trigger"] for event in read_events(deployment.journal)] == [
        "start",
        "attempt",
        "fail",
    ]


def test_idempotent_call_continues_with_its_key_after_worker_death(deployment):
    keys = []

    def put():
        keys.append(current_call().idempotency_key)
        if len(keys) == 1:
            deployment.clock.advance(3600)
            raise Killed

    deployment.add(put, effect="idempotent")
    call = deployment.call("tool")
    assert (call.state, keys) == (ToolState.SUCCESS, [call.id, call.id])


@pytest.mark.integration
@settings(suppress_health_check=[HealthCheck.function_scoped_fixture])
@given(
    st.sets(st.integers(0, 25), max_size=4),
    st.lists(st.sampled_from(["refused", "killed", "ok"]), min_size=1, max_size=4),
    st.integers(1, 3),
)
def test_no_kills_or_duplicate_messages_repeat_write(kills, outcomes, copies):
    deployment, effects, updates = Deployment(None), [], iter(range(10**6))
    pending = iter(outcomes)

    def charge():
        outcome = next(pending, "ok")
        if outcome == "refused":
            raise NetworkError("refused", maybe_executed=False)
        effects.append(outcome)
        if outcome == "killed":
            raise Killed

    def kill_at_random(reducer_name):
        if reducer_name != "renew_lease" and next(updates) in kills:
            raise Killed

    deployment.add(charge, effect="write", fallback="spare")
    deployment.add(charge, "spare", effect="write")
    handle = deployment.workers.submit("tool")
    deployment.messages *= copies
    deployment.store.on_update = kill_at_random
    deployment.drain()
    deployment.store.on_update = lambda reducer_name: None
    call = handle.result(0)
    assert len(effects) <= 1
    assert effects == ["ok"] if call.error is None else call.error.code == "in_doubt"


def test_redelivery_does_not_overlap_live_worker_or_overwrite_outcome(deployment):
    renewals = []

    def slow_charge():
        slow_charge.runs += 1
        for _ in range(3):
            # Even past the lease, as after an outage of the store, a renewal is awaited.
            deployment.clock.advance(2 * LEASE)
            deployment.task.run(call_id=handle.id, v=1)
            renewals.clear()
            wait_until(lambda: renewals.count("renew_lease") > 1)
        return "receipt"

    slow_charge.runs = 0
    deployment.add(slow_charge, effect="write")
    deployment.store.on_update = renewals.append
    handle = deployment.workers.submit("tool")
    deployment.drain()
    assert (handle.result(0).result, slow_charge.runs) == ("receipt", 1)


def test_success_of_worker_presumed_dead_replaces_in_doubt(deployment):
    def frozen_charge():
        for _ in range(2):
            deployment.clock.advance(2 * LEASE)
            deployment.task.run(call_id=handle.id, v=1)
        return handle.result(0).error.code

    def reject_renewals(reducer_name):
        if reducer_name == "renew_lease":
            raise StoreUnavailableError

    deployment.add(frozen_charge, effect="write")
    deployment.store.on_update = reject_renewals
    handle = deployment.workers.submit("tool")
    deployment.drain()
    assert handle.result(0).result == "in_doubt"


def test_attempt_that_timed_out_is_waited_for_where_it_still_runs(deployment):
    release, running = threading.Event(), []

    def put():
        running.append(1)
        overlaps = len(running) > 1
        release.wait()
        running.pop()
        return overlaps

    deployment.add(put, effect="idempotent", timeout=0.2, retry=Retry(deadline=None))
    threading.Timer(0.4, release.set).start()
    assert deployment.call("tool").result is False


def test_nothing_runs_until_store_has_taken_claim(deployment, monkeypatch):
    def reject_saves(reducer_name):
        if reducer_name == "save_progress":
            raise StoreUnavailableError

    monkeypatch.setattr(retrying_store, "_OUTAGE_TIMEOUT_SECONDS", 0.01)
    monkeypatch.setattr(retrying_store, "_RETRY_INTERVAL_SECONDS", 0.01)
    tool = deployment.add(create_scripted_tool(1), effect="write")
    handle = deployment.workers.submit("tool")
    for deployment.store.on_update in fail_with(StoreUnavailableError()), reject_saves:
        deployment.deliver()
        assert (tool.runs, handle.poll(), read_events(deployment.journal)) == (0, None, [])
    deployment.store.on_update = lambda reducer_name: None
    deployment.drain()
    assert (handle.result(0).result, tool.runs) == (1, 1)


def test_outcome_is_saved_after_store_recovers(deployment):
    def charge():
        refusals = iter([StoreUnavailableError])

        def refuse_once(reducer_name):
            if reducer_name == "save_progress" and (error := next(refusals, None)):
                raise error

        deployment.store.on_update = refuse_once
        return "receipt"

    deployment.add(charge, effect="write")
    assert deployment.call("tool").result == "receipt"


def test_call_that_store_has_lost_is_not_run(deployment, caplog):
    tool = deployment.add(create_scripted_tool(1), effect="write")
    handle = deployment.workers.submit("tool")
    deployment.store.inner.reset()
    deployment.drain()
    with pytest.raises(ToolError, match="has no call"):
        handle.result(0)
    assert (tool.runs, "unknown_call" in caplog.text) == (0, True)


def test_recover_resends_lost_messages(deployment):
    deployment.add(create_scripted_tool(1))
    deployment.call("tool")
    handle = deployment.workers.submit("tool")
    deployment.messages.clear()
    assert deployment.workers.recover() == 1
    deployment.drain()
    assert handle.result(0).result == 1


def test_submission_that_fails_leaves_nothing_to_run(deployment):
    deployment.add(create_scripted_tool(1), effect="write")
    deployment.task.apply_async = fail_with(OSError())
    for code in "broker_unavailable", "store_unavailable":
        with pytest.raises(ToolError) as refused:
            deployment.workers.submit("tool")
        assert (refused.value.code, refused.value.maybe_executed) == (code, False)
        assert deployment.workers.recover() == 0
        deployment.store.on_update = fail_with(StoreUnavailableError())


def test_message_is_requeued_if_next_cannot_be_sent(deployment):
    deployment.add(create_scripted_tool(RESET))
    deployment.workers.submit("tool")
    deployment.task.apply_async = fail_with(OSError())
    with pytest.raises(Reject) as rejected:
        deployment.deliver()
    assert rejected.value.requeue


def test_time_in_queue_counts_only_against_callers_own_deadline(deployment):
    deployment.add(create_scripted_tool(RESET, 1))
    default, own = deployment.workers.submit("tool"), deployment.workers.submit("tool", deadline=30)
    while deployment.messages:
        deployment.clock.advance(600)
        deployment.deliver()
    assert default.result(0).result == 1
    assert (own.result(0).stop_reason, own.result(0).attempts) == ("deadline", 0)


def test_missed_rate_limit_reservations_do_not_burst(deployment):
    starts = []
    deployment.add(lambda: starts.append(deployment.clock.now()), rate_limit="1/s")
    for _ in range(5):
        deployment.workers.submit("tool")
    for _ in range(5):
        deployment.deliver()
    deployment.clock.advance(30)
    deployment.drain()
    assert [start - starts[1] for start in starts[1:]] == [0, 1, 2, 3]


def test_suspended_call_does_not_block_slot_queue(deployment):
    deployment.add(create_scripted_tool(1), max_concurrency=1)
    holder = deployment.runtime.start("tool")
    while holder.state is not ToolState.CALLING:
        deployment.runtime.advance(holder)
    handle = deployment.workers.submit("tool")
    for _ in range(3):
        deployment.deliver()
    while not holder.done:
        deployment.runtime.advance(holder)
    assert format_triggers(deployment.runtime.call("tool")) == "start attempt respond succeed"
    deployment.drain()
    assert format_triggers(handle.result(0)) == "start wait:slot attempt respond succeed"


def test_fallbacks_continue_across_deliveries(deployment):
    twice = {"retry": Retry(attempts=2)}
    first = deployment.add(create_scripted_tool(RESET), fallback=["second", "third"], **twice)
    second = deployment.add(create_scripted_tool(RESET), "second", **twice)
    third = deployment.add(create_scripted_tool(RESET, 3), "third", **twice)
    handle = deployment.workers.submit("tool", {"x": 5})
    deployment.drain()
    call = handle.result(0)
    assert (call.result, call.fallback_for, call.arguments) == (3, handle.id, {"x": 5})
    assert (first.runs, second.runs, third.runs, len(deployment.countdowns)) == (2, 2, 2, 4)
    moves = [(event["call_id"], event["seq"]) for event in read_events(deployment.journal)]
    assert len(moves) == len(set(moves)) == 16


def test_worker_falls_back_to_last_good_result(deployment):
    deployment.add(create_scripted_tool(1, RESET), fallback=LastGood(max_age=600))
    deployment.call("tool")
    call = deployment.call("tool")
    assert (call.result, call.tool_name) == (1, "tool:last_good")


@pytest.mark.parametrize(("approve", "runs"), [(True, 2), (False, 0), ("yes", 0)])
def test_held_call_is_resumed_on_worker_once(deployment, driver, approve, runs):
    tool = deployment.add(create_scripted_tool(RESET, 1), effect="idempotent", approval=True)
    handle = driver.submit(deployment.workers, "tool")
    deployment.drain()
    assert handle.result(0).awaiting_approval
    assert [call.id for call in deployment.runtime.pending()] == [handle.id]
    deployment.clock.advance(5 * 86400)
    driver.resume(deployment.workers, handle.id, approve, "ops")
    with pytest.raises(ToolError, match="resumed already"):
        deployment.workers.resume(handle.id, True)
    deployment.drain()
    call = handle.result(0)
    assert (tool.runs, call.decided_by, call.result) == (runs, "ops", 1 if runs else None)


def test_handle_follows_fallback_that_was_held(deployment):
    deployment.add(create_scripted_tool(RESET), retry=None, fallback="spare")
    deployment.add(create_scripted_tool(2), "spare", approval=True)
    handle = deployment.workers.submit("tool")
    deployment.drain()
    deployment.workers.resume(handle.result(0).id, approve=True)
    deployment.drain()
    assert handle.result(0).result == 2


def test_call_stays_held_if_its_resumption_cannot_be_sent(deployment):
    deployment.add(create_scripted_tool(1), approval=True)
    held = deployment.call("tool")
    deployment.task.apply_async = fail_with(OSError())
    with pytest.raises(ToolError, match="broker"):
        deployment.workers.resume(held.id, approve=True)
    assert [call.id for call in deployment.runtime.pending()] == [held.id]


def test_worker_that_dies_while_holding_call_does_not_hold_it_twice(deployment):
    tool = deployment.add(create_scripted_tool(1), effect="write", approval=True)

    def die_once_held(reducer_name):
        if reducer_name == "save_progress" and deployment.runtime.pending():
            deployment.store.on_update = lambda reducer_name: None
            raise Killed

    handle = deployment.workers.submit("tool")
    deployment.store.on_update = die_once_held
    deployment.deliver()
    deployment.runtime.resume(handle.id, approve=True)
    deployment.drain()
    assert (deployment.runtime.pending(), tool.runs) == ([], 1)


def test_approver_in_worker_is_asked_once(journal):
    asked = []
    deployment = Deployment(journal, approver=lambda call: not asked.append(call.id))
    deployment.add(create_scripted_tool(RESET, 1), approval=True)
    assert [deployment.call("tool").id] == asked


def test_tool_that_has_submitted_write_is_not_retried(deployment):
    def outer():
        deployment.workers.submit("charge")
        raise RESET

    deployment.add(outer)
    deployment.add(create_scripted_tool(1), "charge", effect="write")
    assert deployment.runtime.call("tool").stop_reason == "unsafe_to_repeat"
    assert len(deployment.messages) == 1


def test_tools_credentials_stay_out_of_store(deployment):
    def echo(request):
        return Reply(503, {"seen": request.headers["X-API-Key"]})

    with FlakyServer({"/": echo}) as server:
        deployment.runtime.add(
            http_tool("get", "GET", server.url, headers={"X-API-Key": "k-8f3a91c2e7"})
        )
        assert deployment.call("get").attempts == 5
    stored = repr([deployment.store.items(JOBS), deployment.store.items(EXECUTIONS)])
    assert "seen" in stored
    assert "8f3a91c2e7" not in stored


def test_finished_job_expires_after_a_day(deployment):
    deployment.add(create_scripted_tool(datetime.now(UTC)))
    handle = deployment.workers.handle(deployment.call("tool").id)
    deployment.clock.advance(86401)
    with pytest.raises(ToolError, match="has expired"):
        handle.poll()


def test_eager_app_runs_calls_synchronously(tmp_path, clock):
    runtime, app = Runtime(store=tmp_path / "state.db", clock=clock), Celery(set_as_current=False)
    app.conf.update(task_always_eager=True, broker_url="memory://")
    runtime.add(function_tool(create_scripted_tool(RESET, 1), effect="read"))
    assert CeleryWorkers(runtime, app).submit("tool").poll().result == 1


def test_private_store_or_name_in_use_is_refused(deployment):
    with pytest.raises(ValueError, match="a store that they share"):
        CeleryWorkers(Runtime(), deployment.app)
    with pytest.raises(ValueError, match="already has a task"):
        CeleryWorkers(deployment.runtime, deployment.app)


def test_idempotent_call_is_not_repeated_once_write_has_run_nested_it(deployment):
    charge = deployment.add(create_scripted_tool(1), "charge", effect="write")

    def sync():
        deployment.runtime.call("charge")
        raise Killed

    deployment.add(sync, effect="idempotent")
    assert (deployment.call("tool").stop_reason, charge.runs) == ("unsafe_to_repeat", 1)


def test_key_that_workers_result_echoes_stays_masked_in_tool_that_fetches_it(deployment):
    deployment.add(lambda api_key="zq9zq9": f"you are {api_key}")
    handle = deployment.workers.submit("tool")
    deployment.drain()
    deployment.add(lambda: handle.result().result, "outer")
    assert deployment.runtime.call("outer").result == "you are zq9zq9"
    assert "zq9" not in deployment.journal.read_text()


def test_attempt_that_was_abandoned_submits_no_write(deployment):
    go_on, refusals = threading.Event(), []

    def research():
        go_on.wait(20)
        with pytest.raises(ToolError) as refused:
            deployment.workers.submit("tool")
        refusals.append(refused.value.code)

    deployment.add(lambda: None, effect="write")
    deployment.add(research, "outer", timeout=0.01, retry=None)
    assert deployment.runtime.call("outer").error.code == "timeout"
    deployment.clock.advance(1)
    go_on.set()
    wait_until(lambda: refusals)
    assert (refusals, deployment.messages) == (["timeout"], [])


def test_secret_that_tool_submits_under_another_name_stays_masked(deployment):
    deployment.add(lambda text: 1 / 0)
    deployment.add(
        lambda password: deployment.workers.submit("tool", {"text": password}).id, "outer"
    )
    assert deployment.call("outer", {"password": "zq9zq9"}).state is ToolState.SUCCESS
    assert "ZeroDivisionError" in deployment.journal.read_text()
    assert "zq9" not in deployment.journal.read_text()
