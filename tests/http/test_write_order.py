"""A replay or a redrive neither undoes a newer write nor repeats a request that was resent."""

import asyncio
import logging
from contextlib import nullcontext, suppress

import httpx
import openai
import pytest

from fsm_tooluse import Redrive, Runtime
from fsm_tooluse._stores.sqlite import SQLiteStore
from fsm_tooluse.catalog import catalog_tools
from fsm_tooluse.http import ResilientSession, ResilientTransport, http_tool
from fsm_tooluse.replay import CallFilter, replay
from fsm_tooluse.testing import Reply

PARAMETERS = {"properties": {"name": {}, "state": {}, "id": {}}}


@pytest.fixture(params=["memory", "sqlite"])
def create_runtime(request, tmp_path, server):
    """Each runtime stands for another process."""

    def create(journal=None, **options):
        store = {"store": tmp_path / "store.db"} if request.param == "sqlite" else {}
        runtime = Runtime(journal, retry=None, breaker=None, **store)
        url = server.url + "/orders/{name}"
        runtime.add(
            http_tool("save", "PUT", url, parameters=PARAMETERS, **options),
            http_tool("edit", "PATCH", url, parameters=PARAMETERS, **options),
            http_tool("remove", "DELETE", url, **options),
        )
        return runtime

    return create


@pytest.fixture
def error_log(tmp_path):
    handler = logging.FileHandler(tmp_path / "errors.log")
    handler.setLevel(logging.ERROR)
    logging.getLogger().addHandler(handler)
    yield tmp_path / "errors.log"
    logging.getLogger().removeHandler(handler)
    handler.close()


def list_outcomes(report):
    return [entry.reason or entry.outcome for entry in report.entries]


@pytest.mark.parametrize("newer_tool", ["save", "edit", "remove"])
def test_old_put_does_not_overwrite_newer_write(create_runtime, server, error_log, newer_tool):
    server.script(503, 503)
    old = create_runtime().call("save", {"name": "a", "state": "open"})
    create_runtime().call("save", {"name": "b", "state": "open"})
    asyncio.run(create_runtime().acall(newer_tool, {"name": "a"})).unwrap()
    assert list_outcomes(replay(create_runtime(), error_log)) == ["superseded", "succeeded"]
    assert [request.path for request in server.requests[3:]] == ["/orders/b"]
    assert replay(create_runtime(), error_log, CallFilter(calls=(old.id,)), force=True).ok
    assert server.requests[-1].path == "/orders/a"


def test_earlier_success_other_scope_and_other_id_supersede_nothing(
    create_runtime, server, journal
):
    runtime = create_runtime(journal)
    runtime.call("save", {"name": "a", "id": 1}).unwrap()
    server.script(503)
    runtime.call("save", {"name": "a", "id": 1})
    runtime.call("save", {"name": "a", "id": 1}, scope={"tenant": "acme"}).unwrap()
    runtime.call("save", {"name": "a", "id": 2}).unwrap()
    assert list_outcomes(replay(runtime, journal)) == ["succeeded"]


@pytest.mark.parametrize("method", ["replay", "redrive"])
def test_failed_puts_run_in_order(create_runtime, server, journal, method):
    runtime = create_runtime(journal, redrive=Redrive(base=1e-6, max_delay=1e-6))
    server.script(*[503] * 6)
    for state in range(6):
        runtime.call("save", {"name": "a", "state": state})
    report = replay(runtime, journal) if method == "replay" else runtime.redrive_executions()
    assert report.counts == {"succeeded": 6}
    assert [request.json["state"] for request in server.requests[6:]] == list(range(6))


def test_patch_does_not_supersede_another_patch(create_runtime, server, journal):
    runtime = create_runtime(journal)
    server.script(429)
    for state in 1, 2:
        runtime.call("edit", {"name": "a", "state": state})
    assert list_outcomes(replay(runtime, journal)) == ["succeeded"]


def test_stored_result_supersedes_nothing(create_runtime, server, journal):
    runtime = create_runtime(journal)
    server.script(Reply(200, {}), 503)
    for key in "first", "second", "first":
        runtime.call("save", {"name": "a", "state": key}, idempotency_key=key)
    assert list_outcomes(replay(runtime, journal)) == ["succeeded"]


def test_replay_of_newer_put_supersedes_older_one(create_runtime, server, journal):
    runtime = create_runtime(journal)
    server.script(503, 503)
    _, newer = (runtime.call("save", {"name": "a", "state": state}) for state in (1, 2))
    assert replay(runtime, journal, CallFilter(calls=(newer.id,))).counts == {"succeeded": 1}
    assert list_outcomes(replay(runtime, journal)) == ["superseded", "done"]


def test_redrive_does_not_overwrite_newer_put(create_runtime, server):
    runtime = create_runtime(redrive=Redrive(base=1e-6, max_delay=1e-6))
    server.script(503)
    runtime.call("save", {"name": "a", "state": "open"})
    runtime.call("save", {"name": "a", "state": "paid"}).unwrap()
    assert list_outcomes(runtime.redrive_executions()) == ["superseded"]
    assert len(server.requests) == 2


def test_catalog_put_is_compared_by_expanded_url(runtime, server, journal, tmp_path, monkeypatch):
    catalog = tmp_path / "tools.yaml"
    entries = (f"- {{name: {n}, method: PUT, retry: false, url: '${{{n}}}/x'}}" for n in "AB")
    catalog.write_text("\n".join(["tools:", *entries]))
    for name in "AB":
        monkeypatch.setenv(name, f"{server.url}/v{ord(name)}")
    runtime.add(*catalog_tools(catalog))
    server.script(503, 503)
    for name in "ABB":
        runtime.call(name)
    assert list_outcomes(replay(runtime, journal)) == ["succeeded", "superseded"]


@pytest.mark.parametrize(
    ("method", "faults", "expected"),
    [
        ("PUT", [429], ["superseded"]),
        ("POST", [429], ["superseded"]),
        ("PATCH", [429], ["superseded"]),
        ("POST", [429, "lost_reply"], ["superseded", "unsafe"]),
        ("POST", [429, 429], ["superseded", "succeeded"]),
    ],
)
def test_request_resent_by_caller_executes_once(
    create_runtime, server, error_log, method, faults, expected
):
    runtime = create_runtime()
    server.script(*faults)
    with ResilientSession(runtime, "api") as session:
        for index in range(2):
            with suppress(OSError):
                session.request(method, server.url, json=[1], headers={"X-Request-Id": str(index)})
        assert list_outcomes(replay(runtime, error_log)) == expected
    assert sum(request.executed for request in server.requests) == 1


def test_different_post_supersedes_nothing(create_runtime, server, journal):
    runtime = create_runtime(journal)
    server.script(429)
    with ResilientSession(runtime, "api") as session:
        for item in 1, 2:
            session.post(server.url, json={"item": item})
        assert list_outcomes(replay(runtime, journal)) == ["succeeded"]


@pytest.mark.integration
@pytest.mark.parametrize(
    ("fault", "exception", "request_count"),
    [
        (Reply(429, headers={"Retry-After-Ms": "1"}), None, 2),
        ("lost_reply", openai.APIConnectionError, 1),
        (Reply(500), openai.InternalServerError, 1),
    ],
)
def test_sdk_retry_executes_post_once(
    create_runtime, server, error_log, monkeypatch, fault, exception, request_count
):
    monkeypatch.setattr(openai.OpenAI, "_sleep_for_retry", lambda *_, **__: None)
    runtime = create_runtime()
    server.script(fault)
    transport = ResilientTransport(runtime, "api")
    with httpx.Client(transport=transport, headers={"Authorization": "Bearer made-up"}) as client:
        sdk = openai.OpenAI(base_url=server.url, api_key="made-up", http_client=client)
        with pytest.raises(exception) if exception else nullcontext():
            sdk.batches.cancel("batch")
        assert replay(runtime, error_log).counts == {"skipped": 1}
        assert len(server.requests) == request_count
        sdk.batches.cancel("batch")  # A new operation is sent.


def test_successful_write_queries_state_directory_only_after_a_failure(server, monkeypatch):
    runtime = Runtime(retry=None, breaker=None)
    runtime.add(http_tool("save", "PUT", server.url + "/orders/7"))
    table_names = []
    original_update = SQLiteStore.update

    def record_update(store, table, *args):
        table_names.append(table.name)
        return original_update(store, table, *args)

    monkeypatch.setattr(SQLiteStore, "update", record_update)
    update_counts = []
    server.script(Reply(200, {}), 503)
    for _ in range(3):
        asyncio.run(runtime.acall("save"))
        update_counts.append(table_names.count("newest_writes.v1"))
    assert update_counts == [0, 1, 2]
