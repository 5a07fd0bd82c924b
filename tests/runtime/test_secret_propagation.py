"""Secrets stay masked across nested calls, flows, approvals and agents."""

import json

import pytest

from fsm_tooluse import LastGood, Runtime, current_call, function_tool
from fsm_tooluse.flows import Flow
from fsm_tooluse.http import ResilientSession, http_tool
from tests import checkout
from tests.checkout import SECRET, create_flow, get_model_tool_result
from tests.support import create_scripted_tool

runtime = checkout.runtime
server = checkout.server


def test_referenced_secret_stays_masked_through_approval_fallback_and_resume(runtime, journal):
    def reject_value(value: str):
        raise ValueError(f"cannot use {value}")

    runtime.add(
        Flow({"steps": [{"tool": "login"}], "output": {"v": "$.steps[0].output.token"}}).as_tool(
            runtime, name="inner"
        ),
        function_tool(reject_value, name="use", effect="read", approval=True, fallback="backup"),
        function_tool(reject_value, name="backup", effect="read"),
    )
    step_input = {"value": "$.steps[0].output.v"}
    flow = Flow([{"tool": "inner"}, {"tool": "use", "input": step_input}])
    run = flow.run(runtime)
    runtime.resume(run.pending[0].id, approve=True)
    assert [flow.resume(runtime, run.id).status for _ in range(2)] == ["failure", "held"]

    assert "cannot use ***" in journal.read_text()
    assert SECRET not in journal.read_text()
    assert SECRET in get_model_tool_result(runtime, "inner")


@pytest.mark.parametrize("outer", ["function", "flow"])
def test_inner_api_key_does_not_reach_model_through_outer_tool(server, runtime, journal, outer):
    server.add("GET /me", {"you": SECRET})
    runtime.add(http_tool("me", "GET", server.url + "/me", headers={"X-API-Key": SECRET}))
    runtime.add(create_flow("me").as_tool(runtime, name="flow"))
    runtime.tool(name="function", effect="read")(lambda: runtime.call("me").unwrap())

    assert get_model_tool_result(runtime, outer) == '{"you":"***"}'
    assert SECRET not in journal.read_text()


def test_secrets_propagate_to_inner_calls_and_fallbacks(caplog):
    runtime = Runtime(retry=None)
    run_sql = runtime.tool(name="run_sql", effect="read")(lambda text: 1 / 0)
    runtime.tool(name="backup", effect="read")(lambda phrase, pin: 1 / 0)

    @runtime.tool(effect="read", secrets=["phrase", "pin"], fallback="backup")
    def sign_in(phrase: str, pin: int):
        run_sql(f"identified by '{phrase}'")

    runtime.call("sign_in", {"phrase": SECRET, "pin": 4711471147})
    assert caplog.text.count('"dest":"FAILURE"') == 3
    assert SECRET not in caplog.text
    assert "4711471147" not in caplog.text


def test_inner_api_key_stays_masked_among_many_secrets_and_in_cached_result(
    server, runtime, journal
):
    server.add("GET /me", {"you": SECRET})
    runtime.add(http_tool("me", "GET", server.url + "/me", headers={"X-API-Key": SECRET}))
    sign = runtime.tool(name="sign", effect="read")(
        lambda: current_call().conceal(current_call().id)
    )
    keep = runtime.tool(name="keep", effect="read")(lambda document: document)

    @runtime.tool(effect="read", fallback=LastGood(60))
    def outer():
        for _ in range(70):
            sign()
        return keep(runtime.call("me").unwrap())

    live = get_model_tool_result(runtime, "outer")
    server.down()
    assert live == get_model_tool_result(runtime, "outer") == '{"you":"***"}'
    assert SECRET not in journal.read_text()


def test_outer_secret_names_do_not_mask_inner_approval_preview(runtime):
    runtime.tool(name="run", effect="write", approval=True)(lambda code: None)
    start = runtime.tool(name="start", effect="write", secrets=["code"])(
        lambda code: runtime.call("run", {"code": "drop table users"})
    )
    assert start("4711").shown_for_approval() == '{"code": "drop table users"}'


def test_api_key_in_saved_step_does_not_reach_model_after_resume(server, runtime, journal):
    server.add("GET /me", {"you": SECRET})
    runtime.add(http_tool("me", "GET", server.url + "/me", headers={"X-API-Key": SECRET}))
    server.add("POST /charge", {})
    flow = Flow({"steps": [{"tool": "me"}, {"tool": "charge"}], "output": "$.steps[0].output"})
    server.script("ok", 429)
    run = flow.run(runtime)
    runtime.tool(name="resume_flow", effect="write")(lambda: flow.resume(runtime, run.id).unwrap())
    assert get_model_tool_result(runtime, "resume_flow") == '{"you":"***"}'
    assert SECRET not in journal.read_text()


def test_credential_stays_masked_while_call_is_held(runtime, journal):
    runtime.tool(name="shell", effect="write", approval=True)(lambda command: command)

    @runtime.tool(effect="write")
    def deploy(api_key: str = SECRET):
        runtime.call("shell", {"command": f"deploy {api_key}"})

    deploy()
    (held,) = runtime.pending()
    assert held.shown_for_approval() == '{"command": "deploy ***"}'
    runtime.tool(name="approve", effect="write")(lambda: runtime.resume(held.id, True).result)
    assert get_model_tool_result(runtime, "approve") == "deploy ***"
    assert SECRET not in journal.read_text()


def test_referenced_secret_stays_masked_in_wrapper_and_cache(runtime, journal):
    sign_in = create_scripted_tool({"token": SECRET}, ConnectionResetError())
    runtime.tool(name="sign_in", effect="read")(lambda: sign_in())
    flow = Flow({"steps": [{"tool": "sign_in"}], "output": {"id": "$.steps[0].output.token"}})
    runtime.add(flow.as_tool(runtime, name="session", fallback=LastGood(60)))
    wrapper = runtime.tool(name="wrapper", effect="read")(lambda: runtime.call("session").result)
    assert wrapper() == wrapper() == {"id": SECRET}
    assert SECRET not in journal.read_text()


def test_numeric_secret_is_tracked_by_value(runtime, journal):
    inner = runtime.tool(name="inner", effect="read")(lambda code: {"used": code})
    outer = runtime.tool(name="outer", effect="read", secrets=["pin"])(lambda pin: inner(pin))
    assert outer(4711471147) == {"used": 4711471147}
    flow = Flow([{"tool": "inner", "input": {"code": "$.user_input.password"}}])
    assert flow.run(runtime, {"password": 4711471147}).ok
    assert "4711471147" not in journal.read_text()


def test_amount_equal_to_sibling_of_secret_is_not_masked(runtime, journal):
    runtime.tool(name="pay", effect="write", approval=True)(lambda amount: None)
    scope = {"auth": {"access_token": SECRET, "expires_in": 3600}, "password": 4711}
    for amount in 3600, 4711:
        call = runtime.call("pay", {"amount": amount}, scope=scope)
        assert call.shown_for_approval() == f'{{"amount": {amount}}}'
    assert '"amount":3600' in journal.read_text()
    assert '"amount":4711' not in journal.read_text()


def test_inner_secret_stays_masked_in_error_and_sibling_calls(runtime, journal):
    @runtime.tool(effect="read")
    def sign_in(password: str):
        raise ValueError(f"refused {password}")

    link = runtime.tool(name="link", effect="read")(lambda password: f"db://{password}")
    use = runtime.tool(name="use", effect="read")(lambda address: None)
    runtime.tool(name="fails", effect="read")(lambda: sign_in(SECRET))
    runtime.tool(name="forwards", effect="read")(lambda: use(link(SECRET)))
    assert "refused ***" in get_model_tool_result(runtime, "fails")
    assert runtime.call("forwards").error is None
    assert SECRET not in journal.read_text()


def test_every_tenant_token_is_masked(runtime, journal):
    @runtime.tool(effect="read")
    def vault(tenant: int):
        current_call().conceal(token := f"{SECRET}-{tenant}")
        return lambda: token

    @runtime.tool(effect="read")
    def sync_tenant(tenant: int):
        raise ValueError(f"refused {vault(tenant)()}")

    @runtime.tool(effect="read")
    def sync_all():
        return {runtime.call("sync_tenant", {"tenant": n}).error.message for n in range(100)}

    assert sync_all() == {"ValueError: refused ***"}


@pytest.mark.parametrize("source", ["function", "http", "session"])
def test_token_in_nested_result_stays_masked_under_an_ordinary_name(
    server, runtime, journal, source
):
    grant = {"access_token": SECRET, "token_type": "Bearer"}
    server.add("GET /grant", grant)
    runtime.add(http_tool("http", "GET", server.url + "/grant"))
    session = ResilientSession(runtime, "api")
    get_grant = {
        "function": runtime.tool(name="function", effect="read")(lambda: grant),
        "http": lambda: runtime.call("http").unwrap(),
        "session": lambda: session.get(server.url + "/grant").json(),
    }[source]
    use = runtime.tool(name="use", effect="read")(lambda value: value)
    runtime.tool(name="outer", effect="read")(lambda: use(get_grant()["access_token"]))

    assert SECRET in get_model_tool_result(runtime, "outer")
    assert SECRET not in journal.read_text()


def test_ordinary_values_in_nested_result_are_not_masked_in_later_calls(runtime, journal):
    result = {
        "credentials": {"region": "eu-central-1", "password": SECRET},
        "token": "USDC",
        "next_page_token": "page-000002",
        "account_number": "31926819",
    }
    values = ["eu-central-1", "USDC", "page-000002", "31926819"]
    look_up = runtime.tool(name="look_up", effect="read")(lambda: result)
    use = runtime.tool(name="use", effect="read")(lambda values: None)
    runtime.tool(name="outer", effect="read")(lambda: look_up() and use([*values, SECRET]))()
    assert json.dumps([*values, "***"], separators=(",", ":")) in journal.read_text()


@pytest.mark.parametrize("is_inherited", [True, False])
def test_approval_preview_masks_copy_of_secret_and_shows_account(runtime, is_inherited):
    runtime.tool(name="pay", effect="write", approval=True)(lambda note, to, password=None: None)

    @runtime.tool(effect="write")
    def start(password: str, account_number: str):
        runtime.call("pay", {"note": f"use {password}", "to": account_number})

    if is_inherited:
        start(SECRET, "31926819")
    else:
        runtime.call("pay", {"note": f"use {SECRET}", "to": "31926819", "password": SECRET})
    (held,) = runtime.pending()
    preview = json.loads(held.shown_for_approval())
    assert (preview["note"], preview["to"]) == ("use ***", "31926819")


@pytest.mark.parametrize("text", ["rm -r build", "x;./deploy", "25000000.00"])
def test_password_does_not_hide_command_or_amount_from_approver(runtime, text):
    runtime.tool(name="run", effect="write", approval=True)(lambda text, password: None)
    call = runtime.call("run", {"text": text, "password": text})
    assert json.loads(call.shown_for_approval()) == {"text": text, "password": "***"}
