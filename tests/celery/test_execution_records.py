"""How a job and its execution record behave across deliveries, outages and lost data."""

import itertools
import uuid

import pytest
from pydantic import Field

from fsm_tooluse import NetworkError, current_call
from fsm_tooluse._executions.record import EXECUTIONS
from fsm_tooluse._policy.store import StoreUnavailableError
from fsm_tooluse.celery import _retrying_store as retrying_store
from fsm_tooluse.celery._jobs import JOBS
from fsm_tooluse.flows import Flow
from tests.celery.test_deliveries import Deployment
from tests.support import create_scripted_tool

REFUSED = NetworkError("connection refused", maybe_executed=False)


@pytest.fixture
def deployment(journal):
    return Deployment(journal)


def list_statuses(deployment):
    return [execution.status for execution in deployment.runtime.list_executions()]


def report_data_loss(deployment):
    deployment.clock.advance(1)
    identity = deployment.store.get_identity()._replace(data_lost_at=deployment.clock.now())
    deployment.store.get_identity = lambda: identity


@pytest.mark.parametrize("effect", ["read", "idempotent", "write"])
def test_fallback_continues_after_its_backoff(deployment, effect):
    backup = deployment.add(create_scripted_tool(REFUSED, REFUSED, 1), "backup", "write")
    primary = deployment.add(
        create_scripted_tool(REFUSED), effect=effect, retry=None, fallback="backup"
    )
    assert deployment.call("tool").result == 1
    assert (primary.runs, backup.runs, list_statuses(deployment)) == (1, 3, ["succeeded"])


@pytest.mark.parametrize("key", [None, "k"])
@pytest.mark.parametrize("first_failure", range(24))
def test_brief_outage_at_any_update_does_not_end_a_job(deployment, monkeypatch, first_failure, key):
    monkeypatch.setattr(retrying_store, "_RETRY_INTERVAL_SECONDS", 0)
    tool = deployment.add(create_scripted_tool(REFUSED, 1), effect="write")
    handle = deployment.workers.submit("tool", idempotency_key=key)
    indexes = itertools.count()

    def fail_twice(_reducer_name):
        if next(indexes) in (first_failure, first_failure + 1):
            raise StoreUnavailableError

    deployment.store.on_update = fail_twice
    deployment.drain()
    deployment.store.on_update = lambda reducer_name: None
    assert (handle.result(0).result, tool.runs, list_statuses(deployment)) == (1, 2, ["succeeded"])


@pytest.mark.parametrize("arguments", [{"order": "7"}, '{"order": "7"}'])
def test_waiting_duplicate_with_generated_default_gets_the_result(deployment, arguments):
    upstream = create_scripted_tool(REFUSED, 1)

    def charge(order: str, reference: str = Field(default_factory=lambda: uuid.uuid4().hex)):
        return upstream()

    deployment.add(charge, effect="write", idempotency_key=lambda call: call.arguments["order"])
    handles = [deployment.workers.submit("tool", arguments) for _ in range(2)]
    deployment.drain()
    assert ([handle.result(0).result for handle in handles], upstream.runs) == ([1, 1], 2)


@pytest.mark.parametrize("key", ["k", "pay-typed-zq9"])
def test_queued_duplicate_does_not_run_after_its_key_has_expired(deployment, key):
    passwords = []
    deployment.add(lambda password: passwords.append(password), effect="write")
    arguments = {"password": "typed-zq9"}
    deployment.runtime.call("tool", arguments, idempotency_key=key).unwrap()
    deployment.workers.submit("tool", arguments, idempotency_key=key)
    deployment.clock.advance(deployment.runtime.tools["tool"].idempotency_key_ttl + 1)
    deployment.drain()
    assert len(passwords) == 1


def test_job_queued_before_data_loss_is_in_doubt_and_blocks_its_key(deployment):
    tool = deployment.add(create_scripted_tool(1), effect="write", idempotency_key=lambda call: "k")
    handle = deployment.workers.submit("tool")
    report_data_loss(deployment)
    deployment.drain()
    assert (handle.result(0).error.code, list_statuses(deployment)) == ("in_doubt", ["in_doubt"])
    assert (deployment.call("tool").error.code, tool.runs) == ("unsafe_to_repeat", 0)


def test_read_queued_before_data_loss_runs_unless_its_fallback_writes(deployment):
    backup = deployment.add(create_scripted_tool(1), "backup", "write")
    deployment.add(create_scripted_tool(REFUSED), retry=None, fallback="backup")
    deployment.add(create_scripted_tool(2), "plain")
    handles = [deployment.workers.submit(name) for name in ("tool", "plain")]
    report_data_loss(deployment)
    deployment.drain()
    assert (handles[0].result(0).error.code, backup.runs) == ("in_doubt", 0)
    assert handles[1].result(0).result == 2


@pytest.mark.parametrize("key", [None, "k"])
def test_record_keeps_the_result_of_a_finished_job_only_for_its_key(deployment, key):
    deployment.add(create_scripted_tool("receipt"), effect="write")
    handle = deployment.workers.submit("tool", idempotency_key=key)
    deployment.drain()
    [execution] = deployment.runtime.list_executions()
    assert (handle.result(0).result, execution.status) == ("receipt", "succeeded")
    assert (execution.record.saved_result is not None) == (key is not None)


@pytest.mark.parametrize("failure_count", [0, 1])
def test_read_queued_before_data_loss_makes_no_nested_write(deployment, failure_count):
    write = deployment.add(create_scripted_tool(1), "write", "write")

    def read():
        if current_call().attempts <= failure_count:
            raise REFUSED
        return deployment.runtime.call("write").unwrap()

    deployment.add(read)
    handle = deployment.workers.submit("tool")
    report_data_loss(deployment)
    deployment.drain()
    assert (handle.result(0).error.code, write.runs) == ("in_doubt", 0)
    assert deployment.runtime.get_execution(handle.id).status == "in_doubt"


@pytest.mark.parametrize("is_submitted_first", [False, True])
@pytest.mark.parametrize("has_key_function", [False, True])
def test_duplicate_that_outwaits_its_key_gets_the_result(
    deployment, is_submitted_first, has_key_function
):
    tool = deployment.add(
        create_scripted_tool(1, 2),
        effect="write",
        idempotency_key=(lambda call: "k") if has_key_function else None,
        idempotency_key_ttl=60,
    )
    options = {} if has_key_function else {"idempotency_key": "k"}
    if not is_submitted_first:
        deployment.runtime.call("tool", **options)
    handle = deployment.workers.submit("tool", **options)
    assert deployment.runtime.call("tool", **options).result == 1
    deployment.clock.advance(3600)
    deployment.drain()
    assert (handle.result(0).result, tool.runs) == (1, 1)
    assert deployment.call("tool", **options).result == 2


def test_only_job_of_a_key_runs_however_late(deployment):
    deployment.add(create_scripted_tool(1), effect="write", idempotency_key_ttl=60)
    handle = deployment.workers.submit("tool", idempotency_key="k")
    assert list_statuses(deployment) == []
    deployment.clock.advance(3600)
    deployment.drain()
    assert handle.result(0).result == 1
    deployment.clock.advance(61)
    assert list_statuses(deployment) == []


def test_fallback_keeps_its_own_key_across_deliveries(deployment):
    backup = deployment.add(
        create_scripted_tool(REFUSED, 1, 2), "backup", "write", idempotency_key=lambda call: "k"
    )
    deployment.add(create_scripted_tool(REFUSED), effect="write", retry=None, fallback="backup")
    handles = [deployment.workers.submit("tool") for _ in range(2)]
    deployment.drain()
    assert ([handle.result(0).result for handle in handles], backup.runs) == ([1, 1], 2)


def test_retry_that_outwaits_its_key_gets_the_result_of_a_duplicate(deployment):
    tool = deployment.add(create_scripted_tool(REFUSED, 1, 2), effect="write")
    handle = deployment.workers.submit("tool", idempotency_key="k")
    deployment.deliver()
    deployment.clock.advance(2 * 3600)
    assert deployment.runtime.call("tool", idempotency_key="k").result == 1
    deployment.clock.advance(25 * 3600)
    deployment.drain()
    assert (handle.result(0).result, tool.runs) == (1, 2)


def dump_store(deployment):
    return repr([deployment.store.items(table) for table in (JOBS, EXECUTIONS)])


def test_approved_job_leaves_no_secret_after_keep_results(deployment):
    deployment.add(lambda password: {"token": "issued-zq9"}, effect="write", approval=True)
    handle = deployment.workers.submit("tool", {"password": "typed-zq9"})
    deployment.drain()
    assert handle.result(0).arguments == {"password": "typed-zq9"}
    deployment.workers.resume(handle.id, True)
    deployment.drain()
    assert handle.result(0).result == {"token": "issued-zq9"}
    deployment.clock.advance(86401)
    assert "zq9" not in dump_store(deployment)


def test_job_that_is_decided_without_a_worker_keeps_no_secret_argument(deployment):
    deployment.add(lambda password: len(password), effect="write", approval=True)
    handle = deployment.workers.submit("tool", {"password": "typed-zq9"})
    deployment.drain()
    deployment.runtime.resume(handle.id, True)
    assert handle.result(0).result == 9
    assert "zq9" not in dump_store(deployment)


def test_flow_gets_the_result_of_a_step_that_a_worker_approved_and_retried(deployment):
    deployment.add(create_scripted_tool(REFUSED, "refunded"), effect="write", approval=True)
    flow = Flow([{"tool": "tool"}])
    run = flow.run(deployment.runtime)
    deployment.workers.resume(run.pending[0].id, True)
    deployment.drain()
    assert flow.resume(deployment.runtime, run.id).output == "refunded"
