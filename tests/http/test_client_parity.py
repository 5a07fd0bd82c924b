"""A session or a transport gives the same outcome as the plain client."""

import asyncio
import functools
import gzip
import http.client
import socket

import httpcore
import httpx
import httpx2
import pytest
import requests

from fsm_tooluse import Runtime
from fsm_tooluse.http import AsyncResilientTransport, ResilientSession, ResilientTransport
from fsm_tooluse.testing import Reply

CLIENT_KINDS = ["requests", "httpx", "httpx2", "async httpx", "async httpx2"]
TEXT = {"Content-Type": "text/plain; charset=utf-8"}


def send_request(kind, is_resilient, method, url, **options):
    """Return what the caller observes: parts of the response, or the exception's class."""
    runtime = Runtime(retry=None, breaker=None)
    library = httpx2 if kind.endswith("2") else httpx

    async def send_async():
        transport = AsyncResilientTransport(runtime, "api") if is_resilient else None
        async with library.AsyncClient(transport=transport) as client:
            return await client.request(method, url, **options)

    try:
        if kind.startswith("async"):
            reply = asyncio.run(send_async())
        else:
            if kind == "requests":
                client = ResilientSession(runtime, "api") if is_resilient else requests.Session()
            else:
                transport = ResilientTransport(runtime, "api") if is_resilient else None
                client = library.Client(transport=transport)
            with client:
                reply = client.request(method, url, **options)
    except Exception as exception:
        return type(exception)
    headers = [(name, value) for name, value in reply.headers.items() if name.lower() != "date"]
    return reply.status_code, headers, reply.text, dict(reply.cookies)


@pytest.mark.parametrize("kind", CLIENT_KINDS)
@pytest.mark.parametrize(
    "fault",
    [
        Reply(201, "grüße", TEXT | {"Set-Cookie": "a=1; Path=/"}),
        Reply(200, gzip.compress(b"abc"), TEXT | {"Content-Encoding": "gzip"}),
        Reply(200, b"abc", {"Content-Encoding": "gzip"}),
        Reply(204),
        "reset",
        "lost_reply",
        "short_body",
        pytest.param("hang", marks=pytest.mark.integration),
    ],
    ids=["cookie", "gzip", "bad gzip", "empty", "reset", "lost", "short", "hang"],
)
def test_outcome_equals_that_of_plain_client(server, kind, fault):
    server.script(fault, fault)
    options = {
        "json": {"a": "é"},
        "params": {"q": "a b/ü"},
        "timeout": 0.2 if fault == "hang" else 9,
    }
    ours, plain = (
        send_request(kind, flag, "POST", server.url, **options) for flag in (True, False)
    )
    assert ours == plain
    first, second = ((r.target, dict(r.headers), r.body) for r in server.requests)
    assert first == second


@pytest.mark.parametrize("kind", CLIENT_KINDS)
def test_connection_failures_raise_same_exceptions(tls_server, kind):
    with socket.socket() as unused:
        unused.bind(("127.0.0.1", 0))
        for url in f"http://127.0.0.1:{unused.getsockname()[1]}", tls_server.url:
            assert send_request(kind, True, "GET", url) is send_request(kind, False, "GET", url)


@pytest.mark.parametrize("kind", CLIENT_KINDS)
def test_ca_bundle_is_read_from_environment(tls_server, ca_bundle, monkeypatch, kind):
    monkeypatch.setenv("REQUESTS_CA_BUNDLE" if kind == "requests" else "SSL_CERT_FILE", ca_bundle)
    assert send_request(kind, True, "GET", tls_server.url)[0] == 200
    other_host = tls_server.url.replace("127.0.0.1", "localhost")
    expected = send_request(kind, False, "GET", other_host)
    assert send_request(kind, True, "GET", other_host) is expected


@pytest.mark.parametrize(
    ("kind", "owner", "name"),
    [
        ("requests", http.client.HTTPConnection, "putrequest"),
        ("requests", requests.adapters.HTTPAdapter, "send"),
        ("httpx", httpx.HTTPTransport, "handle_request"),
        ("httpx", httpcore.ConnectionPool, "handle_request"),
        ("async httpx", httpx.AsyncHTTPTransport, "handle_async_request"),
    ],
)
def test_tracer_is_not_bypassed(server, monkeypatch, kind, owner, name):
    original = getattr(owner, name)
    traced_calls = []

    @functools.wraps(original)
    def trace_call(*args, **kwargs):
        traced_calls.append(name)
        return original(*args, **kwargs)

    monkeypatch.setattr(owner, name, trace_call)
    assert send_request(kind, True, "GET", server.url)[0] == 200
    assert traced_calls == [name]


@pytest.mark.parametrize(
    "settings",
    [
        {},
        {"params": {"a": "1", "b": "2"}, "auth": ("me", "password")},
        {"cookies": requests.cookies.cookiejar_from_dict({"node": "b"})},
        {"headers": {"X-A": "1", "X-Removed": None}, "trust_env": False},
    ],
)
@pytest.mark.parametrize(
    "options",
    [
        {},
        {"params": {"a": None, "q": "é"}, "headers": {"x-a": "2", "accept": None}},
        {"params": [("a", 1), ("a", 2)], "json": [], "auth": ("you", "password")},
        {"params": "raw=1", "data": {"a": "b c"}, "hooks": {"response": print}},
        {"url": "http://login:password@bücher.example/a b#part"},
        {"url": "http://netrc.example"},
    ],
)
def test_prepared_request_equals_that_of_plain_session(runtime, tmp_path, settings, options):
    (tmp_path / "netrc").write_text("machine netrc.example login me password stored")
    prepared_requests = []
    for session in ResilientSession(runtime, "api"), requests.Session():
        vars(session).update(settings)
        request = requests.Request("post", **{"url": "http://shop.example/a?c=3"} | options)
        prepared = session.prepare_request(request)
        prepared_requests.append(vars(prepared) | {"headers": list(prepared.headers.items())})
    assert prepared_requests[0] == prepared_requests[1]
