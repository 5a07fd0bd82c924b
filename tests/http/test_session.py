"""Retries, breakers, recording and replay in ResilientSession."""

import copy
import io
import logging

import pytest
import requests
import urllib3
from requests.adapters import HTTPAdapter
from requests.auth import AuthBase

from fsm_tooluse import Breaker, Runtime, ToolError
from fsm_tooluse.http import ResilientSession, http_tool
from fsm_tooluse.replay import replay
from fsm_tooluse.testing import Reply
from tests.support import read_events


@pytest.fixture
def session(runtime):
    with ResilientSession(runtime, "api") as session:
        yield session


def read_final_states(journal):
    return [e["dest"] for e in read_events(journal) if e["dest"] in ("SUCCESS", "FAILURE")]


class HeaderAuth(AuthBase):
    def __init__(self, value):
        self._values = [value]  # In a list, so that only the signed request reveals it.

    def __call__(self, request):
        request.headers["X-Custom"] = self._values[0]
        return request


def test_get_is_retried(session, server, journal):
    server.script("reset", "short_body")
    assert session.get(server.url).json() == {"ok": True}
    assert read_final_states(journal) == ["SUCCESS"]


@pytest.mark.parametrize(
    ("status", "request_count", "final_state"),
    [(503, 3, "FAILURE"), (404, 1, "FAILURE"), (304, 1, "SUCCESS")],
)
def test_last_response_is_returned(session, server, journal, status, request_count, final_state):
    server.down(status)
    assert session.get(server.url).status_code == status
    assert (len(server.requests), read_final_states(journal)) == (request_count, [final_state])


@pytest.mark.parametrize(
    ("fault", "exception"),
    [
        ("reset", requests.ConnectionError),
        ("hang", requests.ReadTimeout),
        ("short_body", requests.exceptions.ChunkedEncodingError),
        (Reply(302, headers={"Location": "/"}), requests.TooManyRedirects),
    ],
)
def test_requests_exceptions_are_raised(session, server, fault, exception):
    server.down(fault)
    with pytest.raises(exception):
        session.get(server.url, timeout=0.05 if fault == "hang" else None)


def test_post_is_retried_only_with_idempotency_key(session, server):
    server.script("lost_reply", "lost_reply")
    with pytest.raises(requests.ConnectionError):
        session.post(server.url)
    assert session.post(server.url, headers={"idempotency-key": "k1"}).ok
    assert [request.executed for request in server.requests] == [True, True, False]


def test_empty_idempotency_key_is_ignored(session, server):
    server.script("lost_reply")
    with pytest.raises(requests.ConnectionError):
        session.post(server.url, headers={"Idempotency-Key": ""})
    assert len(server.requests) == 1


def test_post_is_not_retried_after_redirect(session, server, other_server):
    server.script(Reply(303, headers={"Location": other_server.url}))
    other_server.down(429)
    assert session.post(server.url).status_code == 429
    assert len(server.requests) == 1


def test_open_breaker_raises_connection_error_per_origin(server, other_server, clock):
    runtime = Runtime(retry=None, breaker=Breaker(), clock=clock)
    session = ResilientSession(runtime, "api")
    server.down()
    with pytest.raises(requests.ConnectionError) as caught:
        [session.get(server.url) for _ in range(30)]
    assert isinstance(caught.value, ToolError)
    assert caught.value.code == "circuit_open"
    assert runtime.breaker_state(f"api {server.url}") == "OPEN"
    assert session.get(other_server.url).ok


def test_file_body_is_rewound_to_initial_position(session, server):
    file = io.BytesIO(b"skip:content")
    file.seek(5)
    server.script(503)
    assert session.put(server.url, data=file).ok
    assert [request.body for request in server.requests] == [b"content"] * 2


@pytest.mark.parametrize(
    ("body", "expected"), [(io.BytesIO(b"a"), "<Upload>"), (iter([b"a"]), "<Stream>")]
)
def test_unrecorded_body_has_a_stable_placeholder(session, server, journal, body, expected):
    server.script(400)
    session.put(server.url, data=body)
    assert read_events(journal)[-1]["arguments"]["body"] == expected


def test_non_seekable_body_is_sent_once(session, server):
    server.script(503)
    assert session.put(server.url, data=iter([b"a", b"b"])).status_code == 503
    assert [request.body for request in server.requests] == [b"ab"]


def test_streamed_response_is_retried_only_until_headers(session, server):
    server.script(503, "stall_body")
    with session.get(server.url, stream=True) as response:
        assert response.raw.read(4) == b'{"ok'


@pytest.mark.integration
def test_timeout_option_covers_entire_attempt(runtime, server):
    server.script("drip_headers")
    with pytest.raises(requests.Timeout):
        ResilientSession(runtime, "api", timeout=0.15, retry=None).get(server.url)


def test_mounted_adapter_retries_are_disabled(session, server):
    adapter = HTTPAdapter(max_retries=urllib3.Retry(4, status_forcelist=[503]))
    session.mount("http://", adapter)
    server.down()
    assert (session.get(server.url).status_code, len(server.requests)) == (503, 3)
    assert session.get_adapter(server.url) is adapter


def test_raise_for_status_hook_exception_propagates(session, server):
    session.hooks["response"] = [lambda response, **_: response.raise_for_status()]
    server.script(429, 400)
    with pytest.raises(requests.HTTPError, match="400"):
        session.post(server.url)


def test_request_in_hook_is_a_separate_call(session, server, journal):
    def refresh_token(response, **_):
        session.get(server.url + "/token")

    server.script("ok", 503)
    assert session.get(server.url, hooks={"response": refresh_token}).ok
    assert read_final_states(journal) == ["SUCCESS", "SUCCESS"]


def test_enclosing_tool_does_not_retry_exhausted_request(runtime, session, server):
    @runtime.tool(effect="read")
    def fetch():
        return session.get(server.url)

    server.down("reset")
    assert (runtime.call("fetch").attempts, len(server.requests)) == (1, 3)


def test_session_creates_no_calls_inside_http_tool(runtime, session, server, journal):
    runtime.add(http_tool("fetch", "GET", server.url, session=session))
    server.down()
    assert runtime.call("fetch").error.status == 503
    assert (len(server.requests), read_final_states(journal)) == (3, ["FAILURE"])


def test_cross_origin_redirect_strips_credentials(session, server, other_server):
    session.headers["X-Door"] = "opensesame"
    session.auth = HeaderAuth("opensesame")
    server.script(Reply(302, headers={"Location": other_server.url}))
    session.get(server.url, headers={"X-API-Key": "opensesame", "Range": "bytes=0-1"})
    [request] = other_server.requests
    assert "opensesame" not in request.headers.values()
    assert request.headers["range"] == "bytes=0-1"


def test_environment_change_invalidates_cached_settings(session, server, other_server, monkeypatch):
    session.get(server.url)
    monkeypatch.setenv("http_proxy", other_server.url)
    session.get(server.url)
    assert len(server.requests) == len(other_server.requests) == 1


def test_deep_copy_can_send_requests(session, server):
    server.script(503)
    assert copy.deepcopy(session).get(server.url).ok


def test_session_cannot_be_called_as_tool(runtime, session, server):
    call = runtime.call("api", {"method": "GET", "url": server.url})
    assert (call.error.code, dict(runtime.tools), server.requests) == ("unknown_tool", {}, [])


def test_call_by_name_is_not_replayed(runtime, session, server, journal):
    server.script(Reply(429, headers={"Retry-After": "3600"}))
    session.post(server.url)  # The pause would fail the next call before any attempt.
    call = runtime.call("api", {"method": "GET", "url": server.url + "/by-name"})
    assert call.error.code == "unknown_tool"
    runtime.reset_breaker(f"api {server.url}")
    replay(runtime, journal)
    assert [request.path for request in server.requests] == ["/", "/"]


@pytest.mark.parametrize(
    "options",
    [
        {"headers": {"Authorization": "Bearer opensesame"}},
        {"auth": HeaderAuth("opensesame")},
        {"params": {"key": "opensesame"}},
        {"cookies": {"id": "opensesame"}},
        {"json": {"user": {"password": "opensesame"}}},
        {"data": {"client_secret": "opensesame"}},
        {"data": '<wsse:Password Type="text">opensesame</wsse:Password>'},
        {"data": {"password": "opensesame"}, "files": {"photo": b"\xff"}},
    ],
    ids=lambda options: "+".join(options),
)
def test_request_secrets_are_not_recorded(session, server, journal, caplog, options):
    caplog.set_level(logging.DEBUG)
    server.down(Reply(500, "I do not know opensesame"))
    session.put(server.url, **options)
    assert read_final_states(journal) == ["FAILURE"]
    assert "opensesame" not in journal.read_text() + caplog.text


@pytest.mark.parametrize("path", ["/bot12:{}/send", "/services/T01/B02/{}", "/api/webhooks/12/{}"])
def test_webhook_key_is_not_recorded(session, server, journal, path):
    server.down(400)
    session.post(server.url + path.format("opensesameopensesame"))
    assert read_final_states(journal) == ["FAILURE"]
    assert "opensesame" not in journal.read_text()


def set_credential(session, location, secret):
    match location:
        case "header":
            session.headers["X-API-Key"] = secret
        case "query":
            session.params = {"api_key": secret}
        case "cookie":
            session.cookies["id"] = secret
        case "auth":
            session.auth = HeaderAuth(secret)


@pytest.mark.parametrize("location", ["header", "query", "cookie", "auth"])
@pytest.mark.parametrize("body", [b'{"a": 1}', b"\xff\x00"])
def test_replay_uses_credentials_of_named_session(session, server, journal, location, body):
    set_credential(session, location, "old-secret")
    server.down()
    session.post(server.url + "/a?b=1", body, headers={"Idempotency-Key": "k1", "X-Mode": "fast"})
    server.up()

    replay_runtime = Runtime(journal)
    set_credential(ResilientSession(replay_runtime, "api"), location, "new-secret")
    assert replay(replay_runtime, journal).counts == {"succeeded": 1}
    first, *_, replayed = server.requests
    assert (replayed.method, replayed.body) == ("POST", body)
    assert str((replayed.target, dict(replayed.headers))) == str(
        (first.target, {name: first.headers[name] for name in replayed.headers})
    ).replace("old-secret", "new-secret")
    assert replayed.headers.keys() == first.headers.keys()
    assert "-secret" not in journal.read_text()


@pytest.mark.parametrize(
    ("method", "options"),
    [
        ("POST", {}),
        ("PUT", {"data": io.BytesIO(b"a file")}),
        ("PUT", {"json": {"password": "opensesame"}}),
        ("GET", {"headers": {"X-API-Key": "someone-elses"}}),
        ("GET", {"params": {"api_key": "someone-elses"}}),
        ("GET", {"headers": {"X-API-Key": None}}),
        ("GET", {"params": {"api_key": None}}),
        ("GET", {"auth": ("someone", "else")}),
        ("GET", {"cookies": {"id": "someone-elses"}}),
    ],
)
def test_unreproducible_request_is_not_replayed(runtime, session, server, journal, method, options):
    set_credential(session, "header", "the-sessions")
    set_credential(session, "query", "the-sessions")
    server.down()
    session.request(method, server.url, **options)
    server.requests.clear()
    [entry] = replay(runtime, journal).entries
    assert entry.outcome == "skipped" or entry.reason == "missing_credentials"
    assert server.requests == []


@pytest.mark.parametrize("location", ["header", "query", "auth"])
def test_replay_does_not_add_stripped_credentials(
    runtime, session, server, other_server, journal, location
):
    set_credential(session, location, "the-sessions")
    server.script(Reply(302, headers={"Location": other_server.url}))
    other_server.script(400)
    session.send(session.get(server.url, allow_redirects=False).next)
    assert replay(runtime, journal).counts == {"skipped": 1}
    assert len(other_server.requests) == 1


def test_replay_uses_recorded_session_settings(runtime, session, server, journal):
    session.headers["X-Account"] = "first"
    session.params = {"tenant": "first"}
    server.script(400)
    session.put(server.url)
    session.headers["X-Account"] = "second"
    session.params = {"tenant": "second"}
    assert replay(runtime, journal).counts == {"succeeded": 1}
    replayed = server.requests[-1]
    assert (replayed.headers["x-account"], replayed.query) == ("first", {"tenant": "first"})


def test_query_method_is_a_read(runtime, session, server):
    runtime.add(http_tool("search", "QUERY", server.url))
    server.script("lost_reply", "ok", "lost_reply")
    assert runtime.call("search").effect == "read"
    assert session.request("QUERY", server.url, json={"a": 1}).ok
    assert len(server.requests) == 4


def test_breaker_state_accepts_session_upstream_beside_tools(runtime, server):
    runtime.tool(name="other", effect="read")(lambda: None)
    ResilientSession(runtime, "api").get(server.url)
    assert runtime.breaker_state(f"api {server.url}").value == "CLOSED"


@pytest.mark.parametrize(
    ("template", "key", "is_authenticated"),
    [
        ("/hooks/catch/1234567/{}/", "b7x2kq", False),
        ("/api/webhook/{}", "5f0c7a1e-9b3d-4c62-8e47-1a2b3c4d5e6f", False),
        ("/{}/fail", "5f0c7a1e-9b3d-4c62-8e47-1a2b3c4d5e6f", False),
        ("/{}/sendMessage", "bot77:short5ecret", False),
        ("/forecast/{}/48.8,2.3", "3f9a1c77d2e04b58a6c1d9e2f7b30c45", False),
        ("/alerts/{}", "Zk3vQ8mT-w1LpX9aHc_7RbN2yUe", False),
        ("/hooks/{}", "Zk3vQ8mTw1LpX9aHc7RbN2yUe", True),
    ],
)
def test_path_key_of_unknown_format_is_masked(
    session, server, journal, caplog, template, key, is_authenticated
):
    if is_authenticated:
        session.headers["Authorization"] = "Bearer made-up-token"
    server.script(Reply(400, {"error": f"no route for {key}"}))
    session.post(server.url + template.format(key))
    assert key in server.requests[0].path
    assert key not in journal.read_text() + caplog.text


@pytest.mark.parametrize(
    ("path", "is_authenticated"),
    [
        ("/order/5f0c7a1e-9b3d-4c62-8e47-1a2b3c4d5e6f", False),
        ("/commits/3f9a1c77d2e04b58a6c1d9e2f7b30c45", False),
        ("/v1/charges/ch_3MmlLrLkdIwHu7ix0snN0B15", False),
        ("/shop/phone-15pro-256gb-black/2024-05-01T10:00:00Z", False),
        ("/static/app.3f9a1c77d2e04b58.js", False),
        ("/rpc/getUserProfileSettingsV2", False),
        ("/hooks/customer-17", False),
        ("/bottles/red2020a", False),
        ("/repos/acme/shop/hooks/1234567", False),
        ("/order/507f1f77bcf86cd799439011", False),
        ("/users/Zk3vQ8mTw1LpX9aHc7RbN2yUe", False),
        ("/products/_doc/W0tpsmIBdwcYyG50zbta", False),
        ("/ingest/v1beta1/events_v2/2024-05-01T10:00:00Z", False),
        ("/v1/webhook_endpoints/we_1Mr5jULkdIwHu7ix1ibLTM0x", True),
        ("/sheet/Zk3vQ8mTw1LpX9aHc7RbN2yUe", True),
    ],
)
def test_resource_id_in_path_stays_replayable(
    runtime, session, server, journal, path, is_authenticated
):
    if is_authenticated:
        session.headers["Authorization"] = "Bearer made-up-token"
    server.script(400)
    session.put(server.url + path)
    assert replay(runtime, journal).counts == {"succeeded": 1}


def test_secret_response_header_is_masked(session, server, journal):
    server.script(Reply(200, {}, {"Set-Cookie": "login=made-up-cookie", "X-Region": "eu"}))
    session.get(server.url)
    (event,) = (event for event in read_events(journal) if "response" in event)
    headers = event["response"]["headers"]
    assert (headers["set-cookie"], headers["x-region"]) == ("***", "eu")
    assert event["masked"] == [["response", "headers", "set-cookie"]]


def test_random_id_is_not_masked_under_digest_auth(runtime, server, journal):
    path = "/sheet/5f2b8c1e9a7d4e3f8a6b1c2d"
    with ResilientSession(runtime, "api") as session:
        session.auth = requests.auth.HTTPDigestAuth("me", "made-up-password")
        server.script(400)
        session.put(server.url + path)
        assert replay(runtime, journal).counts == {"succeeded": 1}
    assert server.requests[-1].path == path


@pytest.mark.parametrize("name", ["X-Acme-Key", "X-Acme-Auth"])
def test_short_key_in_request_header_is_not_logged(session, server, journal, name):
    server.script(Reply(400, {"error": "zq9k is unknown"}))
    session.put(server.url, headers={name: "zq9k"})
    assert "zq9k" not in journal.read_text()


def test_short_key_in_session_header_of_any_name_is_not_logged(session, server, journal):
    session.headers["X-Acme"] = "zq9k"
    server.script(Reply(400, {"error": "zq9k is unknown"}))
    session.put(server.url)
    assert "zq9k" not in journal.read_text()


@pytest.mark.parametrize(
    ("name", "value"),
    [("X-Partition-Key", "customer-123"), ("X-Store-Key", "1042"), ("X-Project-Key", "SHOP1")],
)
def test_lookup_key_header_is_replayed(runtime, session, server, journal, name, value):
    server.script(400)
    session.put(server.url, headers={name: value})
    assert replay(runtime, journal).counts == {"succeeded": 1}
    assert server.requests[-1].headers[name] == value
