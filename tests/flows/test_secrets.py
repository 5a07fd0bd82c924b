"""A secret stays masked when a reference passes it on under a non-secret key."""

import pytest

from fsm_tooluse import function_tool
from fsm_tooluse.flows import Flow, FlowError
from fsm_tooluse.testing import FakeClock
from tests.flows.harness import CONNECTION_REFUSED, ToolHarness, make_if, make_step

TOKEN = "t0ps3cret"
PIN = "pin-4711"
LOGIN = make_step("login", "login")


def make_login_harness(journal, **options):
    harness = ToolHarness(journal=journal, **options)
    harness.runtime.add(
        function_tool(lambda: {"token": TOKEN}, name="login", effect="read"),
        function_tool(lambda: {"pin": PIN}, name="card", effect="read", secrets="pin"),
        function_tool(lambda value: f"<{value}>", name="wrap", effect="read"),
    )
    return harness


FLOWS = {
    "renamed": [LOGIN, make_step("write", value="$.steps.login.output.token")],
    "from the input": [make_step("write", value="$.user_input.password")],
    "by a wildcard": [LOGIN, make_step("write", value="$.steps.login.output.*")],
    "through two more steps": [
        LOGIN,
        make_step("wrap", "wrapped", "$.steps.login.output.token"),
        make_step("read", "passed", "$.steps.wrapped.output"),
        make_step("write", value="$.steps.passed.output"),
    ],
    "as an item": [
        LOGIN,
        make_step("write", value="$.item", for_each=["$.steps.login.output.token"]),
    ],
    "inside an item": [
        LOGIN,
        make_step("write", value="$.item.token", for_each=["$.steps[0].output"]),
    ],
    "named by one tool only": [make_step("card"), make_step("write", value="$.steps[0].output")],
    "out of a branch": [
        make_if("true", [make_step("card")]),
        make_step("write", value="$.steps[0].output.pin"),
    ],
    "in the output": {"steps": [LOGIN], "output": {"shown": "$.steps.login.output.token"}},
}


@pytest.mark.parametrize("case", FLOWS)
@pytest.mark.parametrize("as_tool", [False, True], ids=["run", "as a tool"])
def test_secret_reaches_its_step_but_not_the_journal_or_report(journal, case, as_tool):
    runtime = make_login_harness(journal).runtime
    flow = Flow(FLOWS[case])
    user_input = {"password": TOKEN} if case == "from the input" else {}
    if as_tool:
        runtime.add(flow.as_tool(runtime, name="flow"))
        output = runtime.call("flow", user_input).unwrap()
        report = None
    else:
        run = flow.run(runtime, user_input)
        output = run.unwrap()
        report = run.to_dict()
    (secret,) = (item for item in (TOKEN, PIN) if item in str(output))
    assert secret not in f"{journal.read_text()} {report}"


def test_resume_masks_the_secrets_of_restored_steps(journal, tmp_path):
    first, second = (make_login_harness(journal, store=tmp_path / "store.db") for _ in range(2))
    flow = Flow(FLOWS["through two more steps"])
    first.errors["steps[3]"] = CONNECTION_REFUSED
    run = flow.resume(second.runtime, flow.run(first.runtime).id)
    assert (run.output, second.executed) == (f"<{TOKEN}>", ["steps[3]"])
    assert TOKEN not in f"{journal.read_text()} {run.to_dict()}"


def read_store(directory):
    return b"".join(path.read_bytes() for path in directory.glob("store.db*"))


@pytest.mark.parametrize("case", FLOWS)
@pytest.mark.parametrize("as_tool", [False, True], ids=["run", "as a tool"])
def test_successful_run_leaves_no_secret_in_the_store(journal, tmp_path, case, as_tool):
    runtime = make_login_harness(journal, store=tmp_path / "store.db").runtime
    definition = FLOWS[case]
    steps = definition["steps"] if isinstance(definition, dict) else definition
    flow = Flow({"steps": steps, "output": "shipped"})
    user_input = {"password": TOKEN} if case == "from the input" else {}
    if as_tool:
        runtime.add(flow.as_tool(runtime, name="flow"))
        runtime.call("flow", user_input).unwrap()
    else:
        flow.run(runtime, user_input).unwrap()
    assert TOKEN.encode() not in read_store(tmp_path)
    assert PIN.encode() not in read_store(tmp_path)


@pytest.mark.parametrize("source", ["id", "failed run", "successful run", "restored run"])
def test_resume_of_erased_run_returns_its_outcome_and_runs_nothing(journal, tmp_path, source):
    first, second = (make_login_harness(journal, store=tmp_path / "store.db") for _ in range(2))
    condition = "$.user_input.password == $.steps.login.output.token"
    branches = [make_step("write", "taken", "public")], [make_step("write", "untaken", 1)]
    last_step = make_step("write", "last", "$.user_input.password")
    flow = Flow([LOGIN, make_if(condition, *branches), last_step])
    first.errors["taken"] = CONNECTION_REFUSED
    failed_run = flow.run(first.runtime, {"password": TOKEN})
    assert TOKEN.encode() in read_store(tmp_path)
    first.errors.clear()
    successful_run = flow.resume(first.runtime, failed_run.id)
    targets = {
        "id": failed_run.id,
        "failed run": failed_run,
        "successful run": successful_run,
        "restored run": flow.resume(first.runtime, failed_run.id),
    }
    run = flow.resume(second.runtime, targets[source])
    assert (run.ok, run.output, second.executed) == (True, TOKEN, [])
    assert (run.steps["taken"].output, run.steps["untaken"].status) == ("public", "skipped")
    assert TOKEN not in str(run.to_dict())


def test_secret_output_of_a_run_is_kept_for_one_day(journal, tmp_path):
    clock = FakeClock()
    runtime = make_login_harness(journal, store=tmp_path / "store.db", clock=clock).runtime
    flow = Flow([LOGIN])
    run_id = flow.run(runtime).id
    assert flow.resume(runtime, run_id).output == {"token": TOKEN}
    clock.advance(86401)
    with pytest.raises(FlowError, match=r"has succeeded.*erased"):
        flow.resume(runtime, run_id)
