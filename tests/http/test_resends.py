"""Replay of the requests that an auth flow, an SDK or a redirect has sent again."""

import asyncio
from contextlib import suppress

import httpx
import openai
import pytest
import requests
from requests.auth import HTTPDigestAuth

from fsm_tooluse import Redrive, Retry, Runtime
from fsm_tooluse.http import AsyncResilientTransport, ResilientSession, ResilientTransport
from fsm_tooluse.replay import replay
from fsm_tooluse.testing import Reply

CHALLENGE = Reply(401, headers={"WWW-Authenticate": 'Digest realm="r", nonce="n", qop="auth"'})


class RefreshingAuth(httpx.Auth):
    def auth_flow(self, request):
        request.headers["Authorization"] = "Bearer expired-token"
        if (yield request).status_code == 401:
            request.headers["Authorization"] = "Bearer renewed-token"
            yield request


@pytest.fixture(params=["memory", "sqlite"])
def runtime(request, journal, tmp_path):
    options = {"store": tmp_path / "store.db"} if request.param == "sqlite" else {}
    return Runtime(journal, retry=Retry(attempts=1), breaker=None, **options)


@pytest.fixture(params=["digest", "custom"])
def auth(request):
    return httpx.DigestAuth("me", "password") if request.param == "digest" else RefreshingAuth()


@pytest.mark.parametrize(
    ("method", "headers"), [("PUT", {}), ("POST", {}), ("POST", {"Idempotency-Key": "order-7"})]
)
def test_answered_challenge_is_not_replayed(runtime, server, journal, auth, method, headers):
    server.script(CHALLENGE)
    with httpx.Client(transport=ResilientTransport(runtime, "api"), auth=auth) as client:
        assert client.request(method, server.url, content=b"x", headers=headers).is_success
    assert replay(runtime, journal).counts == {"skipped": 1}
    assert len(server.requests) == 2


def test_async_flow_leaves_one_execution_record(runtime, server, auth):
    async def send():
        transport = AsyncResilientTransport(runtime, "api", redrive=Redrive())
        async with httpx.AsyncClient(transport=transport, auth=auth) as client:
            return await client.post(server.url)

    server.script(CHALLENGE)
    assert asyncio.run(send()).is_success
    assert [execution.status for execution in runtime.list_executions()] == ["succeeded"]


@pytest.mark.parametrize(("fault", "replay_count"), [(CHALLENGE, 1), (429, 1), (503, 0)])
def test_failed_flow_is_replayed_at_most_once(runtime, server, journal, auth, fault, replay_count):
    server.script(CHALLENGE, fault)
    with httpx.Client(transport=ResilientTransport(runtime, "api"), auth=auth) as client:
        assert client.post(server.url, content=b"x").is_error
    replay(runtime, journal)
    replay(runtime, journal)
    assert len(server.requests) == 2 + replay_count


@pytest.mark.parametrize("library", [httpx, requests])
def test_digest_request_is_replayed_without_cached_challenge(runtime, server, journal, library):
    if library is httpx:
        client = httpx.Client(transport=ResilientTransport(runtime, "api"))
        auth_class = httpx.DigestAuth
    else:
        client = ResilientSession(runtime, "api")
        auth_class = HTTPDigestAuth
    with client:
        client.auth = auth_class("me", "password")
        server.script(CHALLENGE)
        client.get(server.url)
        server.script(429)
        client.post(server.url)
        client.auth = auth_class("me", "password")
        server.script(CHALLENGE)
        assert replay(runtime, journal).counts["succeeded"] == 1
    assert [request.method for request in server.requests[2:]] == ["POST"] * 3
    assert "cnonce" not in journal.read_text()


@pytest.mark.integration
@pytest.mark.parametrize(("failure_count", "replay_count"), [(2, 0), (3, 1), (5, 1), (6, 2)])
def test_sdk_retries_are_one_operation(runtime, server, journal, failure_count, replay_count):
    server.script(*[Reply(429, headers={"Retry-After-Ms": "1"})] * failure_count)
    transport = ResilientTransport(runtime, "api")
    with httpx.Client(transport=transport, headers={"Authorization": "Bearer made-up"}) as client:
        sdk = openai.OpenAI(base_url=server.url, api_key="made-up", http_client=client)
        for index in range(2):
            with suppress(openai.RateLimitError):
                sdk.batches.cancel(f"batch-{index}")
    assert replay(runtime, journal).counts["succeeded"] == replay_count
    assert sum(request.executed for request in server.requests) == 2


def test_cross_origin_redirect_is_not_replayed(runtime, server, other_server, journal):
    server.script(Reply(307, headers={"Location": other_server.url}))
    other_server.script(429)
    with httpx.Client(
        transport=ResilientTransport(runtime, "api"), follow_redirects=True
    ) as client:
        client.post(server.url, headers={"Authorization": "Bearer made-up-token"})
        client.headers["Authorization"] = "Bearer made-up-token"
        assert replay(runtime, journal).counts == {"skipped": 1}
    assert [request.headers.get("Authorization") for request in other_server.requests] == [None]
