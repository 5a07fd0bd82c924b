"""Each client's scope, and the guard against its repeated writes."""

import asyncio

import httpx2
import pytest
from mcp import Client, MCPError, types
from mcp.client.streamable_http import streamable_http_client

from fsm_tooluse import Runtime, current_call
from fsm_tooluse.mcp import mcp_server
from tests.mcp.test_serving import create_elicitation_callback, parse_error, run_client

CHARGE = ("charge", {"cents": 5})
REFUND = ("refund", {"cents": 5})


def create_runtime(effects, store=None):
    runtime = Runtime(store=store)

    @runtime.tool(effect="write")
    def charge(cents: int):
        effects.append(current_call().scope.get("tenant"))
        raise ConnectionResetError

    @runtime.tool(effect="write", approval=True)
    def refund(cents: int):
        effects.append("refund")
        return "refunded"

    @runtime.tool(effect="write")
    async def increment():
        await asyncio.sleep(0)
        effects.append("increment")
        return len(effects)

    return runtime


def get_tenant_scope(context):
    if "tenant" not in (context.meta or {}):
        raise MCPError(types.INVALID_REQUEST, "unknown tenant")
    return {"tenant": context.meta["tenant"]}


def test_write_in_doubt_is_not_repeated():
    effects = []
    server = mcp_server(create_runtime(effects))
    *_, repeat, _ = run_client(server, CHARGE, ("charge", {"cents": "5"}), ("charge", {"cents": 6}))
    assert (parse_error(repeat)["error"], len(effects)) == ("unsafe_to_repeat", 2)


def test_guard_outlasts_server_until_doubt_is_resolved(tmp_path):
    effects = []
    for _ in range(2):
        runtime = create_runtime(effects, tmp_path / "state.db")
        run_client(mcp_server(runtime), CHARGE)
    assert len(effects) == 1
    [execution] = runtime.list_executions(status="in_doubt")
    runtime.resolve_execution(execution.call_id, executed=False, by="ops")
    run_client(mcp_server(runtime), CHARGE)
    assert len(effects) == 2


def test_held_call_is_held_once_and_its_result_is_delivered(tmp_path):
    effects = []
    runtime = create_runtime(effects, tmp_path / "state.db")
    run_client(mcp_server(runtime), REFUND, REFUND)
    [held_call] = runtime.pending()
    runtime.resume(held_call.id, approve=True)
    _, delivered, deliberate = run_client(mcp_server(runtime), REFUND, REFUND)
    assert (delivered.content[0].text, effects) == ("refunded", ["refund"])
    assert parse_error(deliberate)["error"] == "awaiting_approval"


def test_overlapping_equal_writes_all_run():
    async def run_session():
        async with Client(mcp_server(create_runtime([]))) as client:
            return await asyncio.gather(*(client.call_tool("increment") for _ in range(3)))

    assert sorted(result.content[0].text for result in asyncio.run(run_session())) == list("123")


@pytest.mark.parametrize("is_async", [False, True])
def test_scope_function_separates_clients(is_async):
    effects = []

    async def aget_tenant_scope(context):
        return get_tenant_scope(context)

    async def run_session():
        scope = aget_tenant_scope if is_async else get_tenant_scope
        async with Client(mcp_server(create_runtime(effects), scope=scope)) as client:
            for tenant in "acme", "globex", "acme":
                await client.call_tool(*CHARGE, meta={"tenant": tenant})
            with pytest.raises(MCPError, match="unknown tenant"):
                await client.call_tool(*CHARGE)

    asyncio.run(run_session())
    assert effects == ["acme", "globex"]


def test_client_cannot_approve_call_of_another_scope():
    effects = []
    approval = {"approval": types.ElicitResult(action="accept", content={"approve": True})}

    async def run_session():
        server = mcp_server(create_runtime(effects), ask_client=True, scope=get_tenant_scope)
        async with Client(server, elicitation_callback=create_elicitation_callback()) as client:
            request = await client.session.call_tool(
                *REFUND, meta={"tenant": "acme"}, allow_input_required=True
            )
            reply = {"input_responses": approval, "request_state": request.request_state}
            with pytest.raises(MCPError, match="no call is awaiting"):
                await client.call_tool(*REFUND, meta={"tenant": "globex"}, **reply)
            assert effects == []
            await client.call_tool(*REFUND, meta={"tenant": "acme"}, **reply)

    asyncio.run(run_session())
    assert effects == ["refund"]


def call_over_http(server, *requests):
    """Make each (authorization or headers, call) request with a new client and peer address."""

    async def run_clients():
        app = server.streamable_http_app()
        results = []
        async with app.router.lifespan_context(app):
            for index, (sender, call) in enumerate(requests, 1):
                transport = httpx2.ASGITransport(app, client=(f"127.0.0.{index}", 123))
                headers = sender if isinstance(sender, dict) else {"authorization": sender}
                async with httpx2.AsyncClient(transport=transport, headers=headers) as http_client:
                    url = "http://127.0.0.1:8000/mcp"
                    streams = streamable_http_client(url, http_client=http_client)
                    async with Client(streams) as client:
                        results.append(await client.call_tool(*call))
        return results

    return asyncio.run(run_clients())


def test_clients_without_scope_do_not_share_a_held_call(tmp_path):
    runtime = create_runtime([], tmp_path / "state.db")
    call_over_http(mcp_server(runtime), ("ann", REFUND), ("bob", REFUND), ("ann", REFUND))
    assert len(runtime.pending()) == 2


def test_client_is_recognized_through_any_proxy(tmp_path):
    runtime = create_runtime([], tmp_path / "state.db")
    routes = "192.0.2.1, 127.0.0.8", "192.0.2.1, 127.0.0.9", "192.0.2.2, 127.0.0.8"
    call_over_http(mcp_server(runtime), *(({"x-forwarded-for": each}, REFUND) for each in routes))
    assert len(runtime.pending()) == 2


def test_write_in_doubt_blocks_a_client_whose_credentials_have_changed():
    effects = []
    server = mcp_server(create_runtime(effects))
    _, repeat = call_over_http(server, ("old", CHARGE), ("new", CHARGE))
    assert (parse_error(repeat)["error"], len(effects)) == ("unsafe_to_repeat", 1)
