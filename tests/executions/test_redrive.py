import asyncio
import itertools
from concurrent.futures import ThreadPoolExecutor

import pytest

from fsm_tooluse import Breaker, NetworkError, Redrive, Runtime, ToolError, current_call
from fsm_tooluse._runtime.runtime import get_engine
from fsm_tooluse._stores import open_store
from fsm_tooluse.replay import CallFilter, replay


class Webhooks:
    def __init__(self, store, clock, journal=None, **options):
        self.is_down = True
        self.attempt_times = []
        self.deliveries = []
        self.keys = set()
        self.runtime = Runtime(journal, store=store, clock=clock, retry=None, breaker=None)
        defaults = {"effect": "write", "redrive": Redrive(max_age=1000)}

        @self.runtime.tool(**defaults | options)
        def send(number: int):
            self.attempt_times.append(clock.now())
            self.keys.add(current_call().idempotency_key)
            if self.is_down:
                raise NetworkError("refused", maybe_executed=False)
            self.deliveries.append(number)

    def fail_calls(self, count):
        calls = [self.runtime.call("send", {"number": number}) for number in range(count)]
        self.attempt_times.clear()
        return calls


@pytest.fixture
def path(tmp_path):
    return tmp_path / "store.db"


@pytest.mark.parametrize("effect", ["read", "idempotent", "write"])
@pytest.mark.parametrize("is_durable", [False, True])
def test_failed_call_runs_once(driver, effect, is_durable, path, clock, journal):
    webhooks = Webhooks(path if is_durable else None, clock, journal, effect=effect)
    (call,) = webhooks.fail_calls(1)
    webhooks.is_down = False
    assert driver.redrive_executions(webhooks.runtime, dry_run=True).counts == {"planned": 1}
    assert driver.redrive_executions(webhooks.runtime).counts == {"succeeded": 1}
    assert not driver.redrive_executions(webhooks.runtime).entries
    assert replay(webhooks.runtime, journal).counts["succeeded"] == 0
    assert webhooks.runtime.get_execution(call.id).status == "succeeded"
    assert (webhooks.deliveries, len(webhooks.keys)) == ([0], 1)


def test_only_a_failed_read_with_redrive_has_a_record(path, clock):
    plain = Webhooks(path, clock, effect="read", redrive=None)
    plain.fail_calls(1)
    healthy = Webhooks(path, clock, effect="read")
    healthy.is_down = False
    healthy.runtime.call("send", {"number": 1})
    healthy.runtime.call("send", {"number": "invalid"})
    assert not list(plain.runtime.list_executions())


def test_tool_without_redrive_is_left_alone(path, clock):
    webhooks = Webhooks(path, clock, redrive=None)
    webhooks.fail_calls(1)
    assert not webhooks.runtime.redrive_executions().entries


def test_intervals_double_until_max_age(clock):
    webhooks = Webhooks(None, clock)
    (call,) = webhooks.fail_calls(1)
    for _ in range(100):
        webhooks.runtime.redrive_executions()
        clock.advance(30)
    intervals = [later - earlier for earlier, later in itertools.pairwise(webhooks.attempt_times)]
    assert intervals == [30, 60, 120, 240, 480]
    assert webhooks.runtime.get_execution(call.id).status == "failed"


def test_concurrent_redrivers_share_the_work_and_the_rate(path, clock):
    webhooks = Webhooks(path, clock)
    webhooks.fail_calls(20)
    webhooks.is_down = False
    started_at = clock.now()
    with ThreadPoolExecutor(3) as pool:
        list(pool.map(lambda _: webhooks.runtime.redrive_executions(rate="2/s"), range(3)))
    assert sorted(webhooks.deliveries) == list(range(20))
    assert clock.now() - started_at >= 9.4


def test_pass_stops_when_failures_persist(clock):
    webhooks = Webhooks(None, clock)
    webhooks.fail_calls(50)
    report = webhooks.runtime.redrive_executions(concurrency=1)
    assert report.counts == {"failed": 10, "skipped": 40}
    webhooks.is_down = False
    assert webhooks.runtime.redrive_executions().counts == {"succeeded": 40}


def test_open_breaker_is_respected(path, clock):
    webhooks = Webhooks(path, clock, breaker=Breaker())
    webhooks.fail_calls(3)
    webhooks.is_down = False
    webhooks.runtime.open_breaker("send")
    assert {entry.reason for entry in webhooks.runtime.redrive_executions().entries} == {
        "circuit_open"
    }
    assert webhooks.attempt_times == []
    webhooks.runtime.open_breaker("send", 2)
    assert webhooks.runtime.redrive_executions().counts == {"succeeded": 3}


def test_nested_call_is_left_to_its_parent(path, clock):
    webhooks = Webhooks(path, clock)

    @webhooks.runtime.tool(effect="write")
    def notify():
        webhooks.runtime.call("send", {"number": 1})

    notify()
    assert [each.tool for each in webhooks.runtime.list_executions(status="failed")] == ["send"]
    assert not webhooks.runtime.redrive_executions().entries


def test_changed_effect_is_not_redriven(path, clock):
    Webhooks(path, clock, effect="idempotent").fail_calls(1)
    (entry,) = Webhooks(path, clock).runtime.redrive_executions().entries
    assert entry.reason == "unsafe"


def test_approval_is_asked_again(path, clock):
    webhooks = Webhooks(path, clock, approval=True)
    webhooks.runtime.resume(webhooks.fail_calls(1)[0].id, True)
    assert webhooks.runtime.redrive_executions().counts == {"held": 1}


def test_async_tool_runs_on_the_callers_loop(clock):
    runtime = Runtime(clock=clock, retry=None)
    loops = []

    @runtime.tool(effect="idempotent", redrive=Redrive())
    async def send():
        loops.append(asyncio.get_running_loop())
        raise ConnectionError

    async def run():
        await runtime.acall("send")
        await runtime.aredrive_executions()
        return [execution.status async for execution in runtime.alist_executions()]

    assert asyncio.run(run()) == ["failed"]
    assert loops == [loops[0]] * 2


def test_discarded_and_purged_executions_never_run(driver, path, clock, journal):
    webhooks = Webhooks(path, clock, journal)
    runtime = webhooks.runtime
    calls = webhooks.fail_calls(3)
    webhooks.is_down = False
    discarded = driver.discard_execution(runtime, calls[0].id, by="ops", reason="obsolete")
    assert (discarded.status, discarded.resolved_by) == ("discarded", "ops")
    runtime.redrive_executions(filter=CallFilter(calls=calls[1].id))
    clock.advance(10)
    assert driver.purge_executions(runtime, older_than=60) == 0
    assert driver.purge_executions(runtime, older_than=5, dry_run=True) == 2
    assert driver.purge_executions(runtime, older_than=5) == 2
    assert [each.call_id for each in runtime.list_executions()] == [calls[2].id]
    with pytest.raises(ToolError, match="no execution"):
        runtime.get_execution(calls[0].id)
    replay(runtime, journal)
    assert webhooks.deliveries == [1, 2]


def test_purge_keeps_a_result_while_its_key_is_valid(path, clock):
    webhooks = Webhooks(path, clock)
    webhooks.is_down = False
    for _ in range(2):
        webhooks.runtime.call("send", {"number": 1}, idempotency_key="k").unwrap()
        assert webhooks.runtime.purge_executions(older_than=0) == 0
    assert webhooks.deliveries == [1]


def count_record_reads(runtime, monkeypatch):
    """Return how many execution records one pass reads."""
    store = get_engine(runtime).store
    keys = set()
    update = store.update
    scan = store.scan

    def count_update(table, key, *args):
        keys.update([key] if table.name == "executions.v1" and key else [])
        return update(table, key, *args)

    def count_scan(table, *args):
        for key, value in scan(table, *args):
            keys.update([key] if table.name == "executions.v1" else [])
            yield key, value

    with monkeypatch.context() as patch:
        patch.setattr(store, "update", count_update)
        patch.setattr(store, "scan", count_scan)
        runtime.redrive_executions()
    return len(keys)


def test_pass_reads_only_the_records_that_are_due(path, clock, monkeypatch):
    webhooks = Webhooks(path, clock)
    runtime = webhooks.runtime
    webhooks.fail_calls(3)
    clock.advance(1001)
    webhooks.fail_calls(2)
    Webhooks(path, clock, name="other", redrive=None).runtime.call("other", {"number": 0})
    assert count_record_reads(runtime, monkeypatch) == 2
    assert count_record_reads(runtime, monkeypatch) == 0
    clock.advance(30)
    webhooks.is_down = False
    runtime.redrive_executions()
    runtime.redrive_executions()
    assert sorted(webhooks.deliveries) == [0, 1]
    assert count_record_reads(runtime, monkeypatch) == 0


@pytest.mark.integration
@pytest.mark.parametrize("store_target", ["sqlite", "redis", "postgres"], indirect=True)
def test_changed_policy_applies_to_earlier_failures(store_target, clock):
    store = open_store(store_target, clock)
    Webhooks(store, clock, redrive=None).fail_calls(1)
    Webhooks(store, clock, redrive=Redrive(base=3000)).runtime.redrive_executions()
    webhooks = Webhooks(store, clock, redrive=Redrive(base=0))
    webhooks.is_down = False
    webhooks.runtime.redrive_executions()
    assert webhooks.deliveries == [0]
