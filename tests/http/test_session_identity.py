"""Sessions and transports that share a name replay with the credentials of the original sender."""

import asyncio
import gc

import httpx
import pytest

from fsm_tooluse import Redrive, Runtime
from fsm_tooluse.http import AsyncResilientTransport, ResilientSession, ResilientTransport
from fsm_tooluse.replay import CallFilter, replay

KINDS = ["requests", "httpx", "async httpx"]
KEYS = {name: f"{name}-7c41d09b2e6f5a83d1c4" for name in ("alice", "bob", "rotated")}


def create_runtime(journal=None, **options):
    return Runtime(journal, retry=None, breaker=None, **options)


def create_client(runtime, kind, account, location="header", **options):
    if kind == "requests":
        client = ResilientSession(runtime, "api", **options)
    else:
        is_async = kind == "async httpx"
        transport_class = AsyncResilientTransport if is_async else ResilientTransport
        transport = transport_class(runtime, "api", **options)
        client = (httpx.AsyncClient if is_async else httpx.Client)(transport=transport)
        transport.bind_client(client)
    key = KEYS.get(account)

    def add_key(request):
        request.headers["X-API-Key"] = key
        return request

    match key and location:
        case "header":
            client.headers["X-API-Key"] = key
        case "query":
            client.params = {"api_key": key}
        case "login":
            client.auth = account, "short-password"
        case "password":
            client.auth = "api", key
        case "cookie":
            client.cookies.set("sid", key)
        case "function":
            client.auth = add_key
    return client


def send_failing_put(client, server, path):
    async def send_async():
        await client.put(server.url + path)
        await client._transport.aclose()

    server.script(503)
    if isinstance(client, httpx.AsyncClient):
        asyncio.run(send_async())
    else:
        client.put(server.url + path)


def list_credentials(requests):
    names = "X-API-Key", "Authorization", "Cookie"
    return sorted((each.target, *map(each.headers.get, names)) for each in requests)


@pytest.mark.parametrize("kind", KINDS)
@pytest.mark.parametrize("is_same_process", [True, False])
@pytest.mark.parametrize("location", ["header", "query", "login", "password", "cookie"])
def test_each_request_keeps_its_account(server, journal, kind, is_same_process, location):
    runtime = create_runtime(journal)
    clients = [create_client(runtime, kind, name, location) for name in (None, "alice", "bob")]
    for index, client in enumerate(clients):
        send_failing_put(client, server, f"/{index}")
    if not is_same_process:
        runtime = create_runtime()
        clients = [create_client(runtime, kind, name, location) for name in ("bob", None, "alice")]
    assert replay(runtime, journal).counts == {"succeeded": 3}
    assert list_credentials(server.requests[3:]) == list_credentials(server.requests[:3])


@pytest.mark.parametrize("kind", KINDS)
def test_auth_functions_are_distinguished_in_their_process(server, journal, kind):
    runtime = create_runtime(journal)
    clients = [create_client(runtime, kind, name, "function") for name in ("alice", "bob")]
    send_failing_put(clients[0], server, "/a")
    assert replay(runtime, journal).counts == {"succeeded": 1}
    assert server.requests[-1].headers["X-API-Key"] == KEYS["alice"]


@pytest.mark.parametrize("kind", KINDS)
def test_request_of_discarded_session_is_replayed_only_by_force(server, journal, kind):
    runtime = create_runtime(journal)
    send_failing_put(create_client(runtime, kind, "alice"), server, "/a")
    create_client(runtime, kind, "bob")
    gc.collect()
    (entry,) = replay(runtime, journal).entries
    assert (entry.reason, len(server.requests)) == ("unknown_instance", 1)
    assert replay(runtime, journal, CallFilter(calls=(entry.recorded.id,)), force=True).ok
    assert server.requests[-1].headers["X-API-Key"] == KEYS["bob"]


@pytest.mark.parametrize("kind", KINDS)
@pytest.mark.parametrize(
    ("accounts", "expected"),
    [(["alice", "alice"], {"succeeded": 2}), (["alice", "bob"], {"skipped": 2})],
)
def test_new_key_is_a_rotation_unless_the_name_had_several(
    server, journal, kind, accounts, expected
):
    runtime = create_runtime(journal)
    clients = [create_client(runtime, kind, name) for name in accounts]
    for index in 1, 0:
        send_failing_put(clients[index], server, f"/{index}")
    runtime = create_runtime()
    create_client(runtime, kind, "rotated")
    assert replay(runtime, journal).counts == expected
    assert all(each.headers["X-API-Key"] == KEYS["rotated"] for each in server.requests[2:])


def test_key_rotated_on_the_older_session_is_used(server, journal):
    runtime = create_runtime(journal)
    older, _newer = (create_client(runtime, "requests", name) for name in ("alice", "bob"))
    send_failing_put(older, server, "/a")
    older.headers["X-API-Key"] = KEYS["rotated"]
    assert replay(runtime, journal).counts == {"succeeded": 1}
    assert server.requests[-1].headers["X-API-Key"] == KEYS["rotated"]


@pytest.mark.parametrize(("account", "expected"), [("alice", "succeeded"), ("bob", "skipped")])
def test_other_kind_of_client_needs_the_same_key(server, journal, account, expected):
    runtime = create_runtime(journal)
    older = create_client(runtime, "requests", "alice")
    create_client(runtime, "async httpx", account)
    send_failing_put(older, server, "/a")
    assert replay(runtime, journal).counts == {expected: 1}


def test_redrive_keeps_the_account(server, tmp_path):
    runtime = create_runtime(store=tmp_path / "store.db")
    redrive = Redrive(base=1e-6, max_delay=1e-6)
    clients = [create_client(runtime, "requests", name, redrive=redrive) for name in KEYS]
    send_failing_put(clients[0], server, "/a")
    assert runtime.redrive_executions().counts == {"succeeded": 1}
    assert server.requests[-1].headers["X-API-Key"] == KEYS["alice"]
