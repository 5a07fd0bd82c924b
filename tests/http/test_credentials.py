"""Credentials are sent only to their origin, and are masked in all output."""

import asyncio
import base64
import logging
import traceback

import pytest
import requests
from pydantic import SecretStr
from requests.auth import AuthBase, HTTPBasicAuth

from fsm_tooluse import ToolState
from fsm_tooluse.http import http_tool
from fsm_tooluse.testing import Reply

SECRET = "opensesame/+é"


class HeaderAuth(AuthBase):
    def __call__(self, request):
        request.headers["X-Custom"] = SECRET
        return request


async def get_async_credentials(call):
    await asyncio.sleep(0)
    return {"X-Door": SECRET}


def create_session(**attributes):
    session = requests.Session()
    vars(session).update(attributes)
    return session


def encode_basic_auth(login):
    return "Basic " + base64.b64encode(login.encode("latin-1")).decode()


def create_redirect(status, location, **headers):
    return Reply(status, headers={"Location": location, **headers})


CREDENTIAL_OPTIONS = {
    "known header": {"headers": {"X-API-Key": SECRET}},
    "any header": {"headers": {"X-Door": SECRET}},
    "cookie": {"headers": {"Cookie": f"id={SECRET}"}},
    "query": {"query": {"appid": SECRET}},
    "long query": {"query": {"door": "opensesame-PLEASE-1"}},
    "named query": {"query": {"door": SECRET}, "secrets": ["door"]},
    "secret type": {"query": {"door": SecretStr(SECRET)}},
    "token": {"auth": SECRET},
    "tuple": {"auth": ("me", SECRET)},
    "key as user": {"auth": (SECRET, "")},
    "basic": {"auth": HTTPBasicAuth("me", SECRET)},
    "custom": {"auth": HeaderAuth()},
    "function": {"auth": lambda call: {"X-Door": SECRET}},
    "async function": {"auth": get_async_credentials},
    "function that returns an AuthBase": {"auth": lambda call: HeaderAuth()},
    "async function and session": {"auth": get_async_credentials, "session": create_session()},
    "session header": {"session": create_session(headers={"X-Door": SECRET})},
    "session query": {"session": create_session(params={"api_key": SECRET})},
    "session auth": {"session": create_session(auth=HeaderAuth())},
}
with_each_credential_type = pytest.mark.parametrize(
    "options", CREDENTIAL_OPTIONS.values(), ids=CREDENTIAL_OPTIONS
)


def contains_secret(text):
    logins = (encode_basic_auth(login)[6:-2] for login in (f"me:{SECRET}", f"{SECRET}:"))
    return "opensesame" in text or any(login in text for login in logins)


def format_request(request):
    return f"{request.target} {list(request.headers.values())}"


@with_each_credential_type
def test_credentials_follow_only_same_origin_redirects(
    runtime, server, other_server, add_tool, options
):
    add_tool(**options)
    server.script(create_redirect(302, "/second"), create_redirect(307, other_server.url))
    other_server.script(create_redirect(302, server.url + "/third"))
    runtime.call("api").unwrap()
    first, second, third = server.requests
    assert contains_secret(format_request(first))
    assert contains_secret(format_request(second)) or "query" in options
    assert not contains_secret(format_request(other_server.requests[0]) + format_request(third))


@with_each_credential_type
@pytest.mark.parametrize("failure", ["echo", "refused"])
def test_credentials_are_masked_in_all_output(
    runtime, server, add_tool, journal, caplog, options, failure
):
    caplog.set_level(logging.DEBUG)
    server.add("/", lambda request: Reply(500, f"I was sent {format_request(request)}"))
    add_tool(**options)
    if failure == "refused":
        server.stop()
    call = runtime.call("api")
    assert call.attempts == 3
    outputs = [journal.read_text(), caplog.text, call.to_json(), repr([call, call.response])]
    outputs += traceback.format_exception(call.error)
    assert [text for text in outputs if contains_secret(text)] == []


@pytest.mark.parametrize("url", ["http://{}/hooks/T0/{}", "http://me:{1}@{0}/", "http://{}/?k={}"])
def test_key_in_url_is_masked(runtime, server, add_tool, journal, url):
    key = "9fX2kq7LmA4zR8tW1cVb"
    add_tool(url=url.format(f"127.0.0.1:{server.port}", key))
    runtime.call("api").unwrap()
    assert key in format_request(server.requests[0]) or encode_basic_auth(
        f"me:{key}"
    ) in format_request(server.requests[0])
    assert key not in journal.read_text()


def test_short_auth_value_is_masked_under_any_name(runtime, server, add_tool, journal):
    server.add("/", lambda request: request.headers["x-door"])
    add_tool(auth=lambda call: {"X-Door": "knock"})
    assert runtime.call("api").unwrap() == "knock"
    assert "knock" not in journal.read_text()


def test_non_secret_settings_are_not_masked(runtime, server, add_tool, journal):
    headers = {"Accept": "application/json", "X-Tenant": "acme-corp"}
    add_tool(headers=headers, query={"hourly": "temperature_2m_max", "sort_key": "name"})
    server.add("/", ["application/json", "acme-corp", "temperature_2m_max", "name"])
    runtime.call("api").unwrap()
    assert "***" not in journal.read_text()


@pytest.mark.parametrize("session", [None, requests.Session()], ids=["", "session"])
@pytest.mark.parametrize(
    ("options", "sent"),
    [
        ({}, encode_basic_auth("stored:password")),
        ({"headers": {"authorization": "Bearer mine"}}, "Bearer mine"),
        ({"auth": ("me", "mine")}, encode_basic_auth("me:mine")),
        ({"auth": lambda call: "mine"}, "Bearer mine"),
    ],
)
def test_netrc_is_used_only_without_explicit_credentials(
    runtime, server, add_tool, tmp_path, session, options, sent
):
    (tmp_path / "netrc").write_text("machine 127.0.0.1 login stored password password\n")
    add_tool(session=session, **options)
    server.script(create_redirect(302, "/again"))
    runtime.call("api").unwrap()
    assert [request.headers["authorization"] for request in server.requests] == [sent, sent]


def test_auth_function_runs_per_attempt_and_receives_401(runtime, server, add_tool):
    def get_token(call):
        return f"{call.scope['tenant']}-{call.error and call.error.status}"

    add_tool("POST", auth=get_token)
    server.script(429, 401)
    assert runtime.call("api", scope={"tenant": "acme"}).state is ToolState.SUCCESS
    sent = [request.headers["authorization"] for request in server.requests]
    assert sent == ["Bearer acme-None", "Bearer acme-429", "Bearer acme-401"]


@pytest.mark.parametrize(("auth", "attempts"), [(lambda call: "token", 2), ("token", 1)])
def test_401_is_retried_once_only_with_auth_function(runtime, server, add_tool, auth, attempts):
    add_tool(auth=auth)
    server.down(401)
    assert runtime.call("api").attempts == attempts


def test_auth_function_failure_sends_no_request(runtime, server, add_tool):
    def get_token(call):
        raise ConnectionResetError

    add_tool("POST", auth=get_token)
    call = runtime.call("api")
    assert (call.attempts, call.maybe_executed, server.requests) == (3, False, [])


@pytest.mark.integration
def test_timeout_covers_async_auth_function(runtime, server, add_tool):
    async def get_token(call):
        await asyncio.Event().wait()

    add_tool("POST", auth=get_token, timeout=0.02)
    call = runtime.call("api")
    assert (call.error.code, call.attempts, call.maybe_executed) == ("timeout", 3, False)
    assert server.requests == []


def test_cookies_persist_only_within_redirect_chain(runtime, server, add_tool):
    add_tool()
    server.script(create_redirect(302, "/inside", **{"Set-Cookie": "who=acme"}))
    for tenant in "acme", "globex":
        runtime.call("api", scope={"tenant": tenant}).unwrap()
    assert [r.headers.get("cookie") for r in server.requests] == [None, "who=acme", None]


def test_session_cookies_stay_in_their_scope(runtime, server, add_tool):
    session = requests.Session()
    session.cookies["node"] = "b"
    add_tool(session=session)
    runtime.add(http_tool("other", "GET", server.url, session=session))
    scopes = [{"tenant": "acme"}, None, {"tenant": "globex"}]
    server.script(*(Reply(200, {}, {"Set-Cookie": f"who={who}"}) for who in ("acme", "admin")))
    for name in "api", "other":
        for scope in scopes:
            runtime.call(name, scope=scope).unwrap()
    cookies = [set(request.headers["cookie"].split("; ")) for request in server.requests]
    assert cookies == [{"node=b"}] * 3 + [
        {"node=b", "who=acme"},
        {"node=b", "who=admin"},
        {"node=b"},
    ]
    assert session.cookies.get_dict() == {"node": "b", "who": "admin"}


def test_scope_deletes_only_its_own_copy_of_a_cookie(runtime, server, add_tool):
    session = requests.Session()
    server.script(*(Reply(200, {}, {"Set-Cookie": f"login=1; Max-Age={age}"}) for age in (60, 0)))
    session.get(server.url)
    add_tool(session=session)
    for tenant in "acme", "acme", "globex":
        runtime.call("api", scope={"tenant": tenant}).unwrap()
    assert [r.headers.get("cookie") for r in server.requests[1:]] == ["login=1", None, "login=1"]
