"""The meaning of "in doubt" in logs, and the filters by argument, run and bound context."""

import json
import logging

import pytest
import structlog
from typer.testing import CliRunner

from fsm_tooluse import NetworkError, ProtocolError, Runtime, ToolContext, function_tool
from fsm_tooluse._cli.app import app
from fsm_tooluse._log_reader.reader import LogReader
from fsm_tooluse.flows import Flow
from fsm_tooluse.llm import Agent
from fsm_tooluse.replay import CallFilter, read_calls, replay
from fsm_tooluse.testing import ScriptedModel
from tests.support import create_scripted_tool


def create_runtime(journal, *outcomes, effect="write", **options):
    runtime = Runtime(journal, retry=None, breaker=None, **options)
    runtime.add(function_tool(create_scripted_tool(*outcomes), name="pay", effect=effect))
    return runtime


def select_ids(log, **conditions):
    return [call.id for call in read_calls(log, CallFilter(**conditions)).calls]


def run_command(*arguments):
    return CliRunner().invoke(app, list(map(str, arguments)), catch_exceptions=False)


def list_calls(*arguments):
    return list(map(json.loads, run_command("calls", "--json", *arguments).stdout.splitlines()))


@pytest.mark.parametrize(
    ("effect", "error", "expected"),
    [
        ("write", ConnectionResetError(), True),
        ("write", NetworkError("refused", maybe_executed=False), False),
        ("write", ProtocolError("HTTP 402", status=402, maybe_executed=False), False),
        ("idempotent", ConnectionResetError(), False),
        ("read", ConnectionResetError(), False),
    ],
)
def test_failure_is_in_doubt_if_repeat_is_unsafe(journal, effect, error, expected):
    call = create_runtime(journal, error, effect=effect).call("pay")
    assert select_ids(journal, states="IN_DOUBT") == [call.id] * expected
    assert select_ids(journal, states="FAILURE") == [call.id]
    assert ("in doubt" in run_command("trace", journal, "--call", call.id).stdout) is expected


@pytest.mark.parametrize(("effect", "state"), [("write", "IN_DOUBT"), ("read", "UNFINISHED")])
def test_call_without_final_event_is_in_doubt_only_if_write(journal, effect, state):
    call = create_runtime(journal, 1, effect=effect).call("pay")
    journal.write_text("".join(journal.read_text().splitlines(keepends=True)[:2]))
    assert [each["state"] for each in list_calls(journal)] == [state]
    assert select_ids(journal, states="IN_DOUBT") == [call.id] * (effect == "write")
    assert select_ids(journal, states="UNFINISHED") == [call.id]


@pytest.mark.parametrize("order", [list, reversed])
def test_successful_replay_answers_call_in_any_line_order(journal, tmp_path, order):
    lost = ConnectionResetError()
    runtime = create_runtime(journal, lost, lost, 1, store=tmp_path / "store.db")
    unresolved = runtime.call("pay", {"x": 1})
    answered = runtime.call("pay", {"x": 2})
    replay(runtime, journal, filter=CallFilter(calls=answered.id), force=True)
    journal.write_text("".join(order(journal.read_text().splitlines(keepends=True))))
    assert select_ids(journal, states="IN_DOUBT", limit=1) == [unresolved.id]
    _, failure, success = list_calls(journal)
    assert failure["answered_by"] == success["call_id"]
    result = run_command("calls", journal, "--state", "failure")
    assert "FAILURE (replayed)" in result.stdout
    assert result.stderr == "2 calls: 1 in doubt, 1 answered by a replay\n"


def test_store_excludes_resolved_calls(journal, tmp_path):
    store = tmp_path / "store.db"
    runtime = create_runtime(journal, ConnectionResetError(), store=store)
    ids = [runtime.call("pay", idempotency_key=key).id for key in ("a", None, "c")]
    runtime.resolve_execution(ids[0], executed=True)
    runtime.resolve_execution(ids[1], executed=False)
    statuses = [call["status"] for call in list_calls(journal, "--store", store)]
    assert statuses == ["succeeded", "failed", "in_doubt"]
    (selected,) = list_calls(journal, "--store", store, "--state", "in_doubt")
    assert selected["call_id"] == ids[2]

    other_store = tmp_path / "other.db"
    with pytest.raises(ValueError, match="no such file"):
        list_calls(journal, "--store", other_store)
    create_runtime(None, 1, store=other_store).call("pay", idempotency_key="a")
    assert len(list_calls(journal, "--store", other_store, "--state", "in_doubt")) == 3


def test_argument_filter_compares_whole_and_nested_values(journal):
    runtime = Runtime(journal)
    runtime.add(function_tool(lambda order: 1, name="find", effect="read"))
    ids = [runtime.call("find", {"order": order}).id for order in (7, "7", 70, {"id": 7})]
    assert select_ids(journal, arguments={"order": "7"}) == ids[:2]
    assert select_ids(journal, arguments={"order": 7}) == ids[:1]
    assert select_ids(journal, arguments={"order.id": "7"}) == ids[3:]


def test_run_filter_includes_nested_calls(journal):
    runtime = create_runtime(journal, 1)
    runtime.add(function_tool(lambda: runtime.call("pay").result, name="outer", effect="write"))
    flow = Flow({"steps": [{"tool": "outer"}]})
    runs = [flow.run(runtime) for _ in range(2)]
    assert [call["tool"] for call in list_calls(journal, "--run", runs[0].id)] == ["outer", "pay"]
    assert len(select_ids(journal, runs=runs[0].id, tools="pay", limit=1)) == 1


def test_run_filter_accepts_callers_agent_run_id(journal, tmp_path):
    runtime = Runtime(journal, store=tmp_path / "store.db")
    for run_id in "conversation-7", "conversation-70":
        Agent(runtime, ScriptedModel("hello")).run("hi", run_id=run_id)
    assert select_ids(journal, runs="conversation-7") == select_ids(journal)[:1]


def test_bound_context_is_recorded_masked_and_filterable(driver, journal, tmp_path, caplog):
    caplog.set_level(logging.INFO, "fsm_tooluse")
    runtime = create_runtime(journal, 1, ConnectionResetError())
    context = {"body": "x" * 100_000, "request_id": "r1", "password": "hunter2-hunter2"}
    with structlog.contextvars.bound_contextvars(**context):
        calls = [driver.call(runtime, "pay"), *driver.call_many(runtime, [("pay", {})])]
    runtime.call("pay")
    application_log = tmp_path / "app.log"
    application_log.write_text("\n".join(caplog.messages))
    for log in journal, application_log:
        assert select_ids(log, context={"request_id": "r1"}) == [call.id for call in calls]
        assert "hunter2" not in log.read_text()
        assert log.stat().st_size < 50_000
    assert len(list_calls(journal, "--context", "request_id=r1")) == 2
    assert "bound_context" not in journal.read_text().splitlines()[-1]


@pytest.mark.parametrize("limit", [None, 5])
def test_compressed_reader_yields_same_calls(journal, limit):
    runtime = create_runtime(journal, *[1, ConnectionResetError()] * 550, effect="read")
    for number in range(1100):
        runtime.call("pay", {"x": number})
    reader = LogReader(CallFilter(limit=limit), compress=True)
    reader.read_sources([journal, journal])
    assert list(reader.iter_calls()) == read_calls(journal).calls[-(limit or 1100) :]


def test_bound_context_stays_with_stored_call(driver, journal, tmp_path):
    runtime = create_runtime(journal, ConnectionResetError(), store=tmp_path / "store.db")
    with structlog.contextvars.bound_contextvars(request_id="r1", note="hunter2-hunter2"):
        call = driver.call(runtime, "pay")
        saved = runtime.start("pay", {"x": {"password": "hunter2-hunter2"}}).to_json()
    runtime.call("pay")
    call_filter = CallFilter(context={"request_id": "r1"})
    executions = runtime.list_executions(status="in_doubt", filter=call_filter)
    assert [execution.call_id for execution in executions] == [call.id]

    restored = ToolContext.from_json(saved)
    with structlog.contextvars.bound_contextvars(request_id="worker"):
        while not restored.done:
            runtime.advance(restored)
    (recorded,) = read_calls(journal, CallFilter(calls=restored.id)).calls
    assert recorded.context == {"request_id": "r1", "note": "***"}


@pytest.mark.parametrize(("effect", "state"), [("read", "UNFINISHED"), ("write", "IN_DOUBT")])
def test_warning_log_shows_the_effect_of_a_recovered_call(tmp_path, caplog, clock, effect, state):
    runtime = Runtime(clock=clock)
    outcomes = NetworkError("refused", maybe_executed=False), 1
    runtime.add(function_tool(create_scripted_tool(*outcomes), name="pay", effect=effect))
    with caplog.at_level(logging.WARNING, "fsm_tooluse"):
        assert runtime.call("pay").result == 1
    log = tmp_path / "app.log"
    log.write_text("".join(f"{message}\n" for message in caplog.messages))
    assert [call.state for call in read_calls(log).calls] == [state]


def test_refused_duplicate_is_not_a_second_call_in_doubt(journal):
    runtime = create_runtime(journal, ConnectionResetError())
    lost = runtime.call("pay", idempotency_key="order-1")
    duplicate = runtime.call("pay", idempotency_key="order-1")
    assert duplicate.error.code == "unsafe_to_repeat"
    assert select_ids(journal, states="IN_DOUBT") == [lost.id]
