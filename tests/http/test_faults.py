"""How an HTTP tool handles each kind of server failure."""

import gzip
import socket
import struct
import threading
import time
import tracemalloc
import zlib
from compression import zstd
from email.utils import formatdate

import pytest

from fsm_tooluse import Runtime, ToolState
from fsm_tooluse._core.errors import create_timeout_error
from fsm_tooluse.http import check_graphql, check_ok, http_tool
from fsm_tooluse.testing import Reply
from tests.support import format_triggers

OPEN_SCHEMA = {"type": "object", "additionalProperties": True}


def test_read_recovers_from_reset_and_503(runtime, server, add_tool):
    add_tool(fields={"fine": ["okay", "ok"]})
    server.script("reset", 503)
    call = runtime.call("api")
    assert format_triggers(call) == (
        "start attempt wait:backoff attempt wait:backoff attempt respond succeed"
    )
    assert (call.result, call.response.status) == ({"fine": True}, 200)


@pytest.mark.parametrize(
    ("fault", "code", "attempts"),
    [
        ("reset", "connection_reset", 3),
        ("close", "connection_reset", 3),
        ("short_body", "short_body", 3),
        ("bad_body", "bad_body", 3),
        (Reply(200), "bad_body", 3),
        (Reply(200, b"not gzip", {"Content-Encoding": "gzip"}), "bad_body", 3),
        (
            Reply(200, b"2\r\n{}\r\n", {"Transfer-Encoding": "chunked", "Connection": "close"}),
            "short_body",
            3,
        ),
        (408, "http_status", 3),
        (429, "http_status", 3),
        (403, "http_status", 1),
        (501, "http_status", 1),
        (Reply(403, headers={"X-RateLimit-Remaining": "0"}), "http_status", 3),
        (Reply(429, {"error": {"code": "insufficient_quota"}}), "quota_exhausted", 1),
        (Reply(503, headers={"X-Should-Retry": "false"}), "http_status", 1),
        (Reply(409, headers={"Stripe-Should-Retry": "true"}), "http_status", 3),
    ],
)
def test_fault_determines_error_code_and_attempt_count(
    runtime, server, add_tool, fault, code, attempts
):
    add_tool()
    server.down(fault)
    call = runtime.call("api")
    assert (call.error.code, call.attempts, len(server.requests)) == (code, attempts, attempts)


@pytest.mark.parametrize("fault", ["lost_reply", "short_body", "bad_body", "reset", 500, 503])
def test_possibly_executed_write_is_not_retried(runtime, server, add_tool, fault):
    add_tool("POST")
    server.script(fault)
    call = runtime.call("api")
    assert (call.stop_reason, call.error.maybe_executed) == ("unsafe_to_repeat", True)
    assert len(server.requests) == 1


def test_throttled_write_is_retried(runtime, server, add_tool):
    add_tool("POST")
    server.script(429)
    assert runtime.call("api").attempts == 2


def test_write_is_retried_after_connection_refused(runtime, server, add_tool):
    add_tool("POST")
    server.stop()
    call = runtime.call("api")
    assert (call.error.code, call.attempts, call.maybe_executed) == ("connection_refused", 3, False)
    assert "retries" not in call.error.message


def test_write_is_retried_after_interrupted_tls_handshake(runtime, add_tool):
    with socket.create_server(("127.0.0.1", 0)) as listener:

        def close_connections():
            for _ in range(3):
                listener.accept()[0].close()

        threading.Thread(target=close_connections, daemon=True).start()
        add_tool("POST", f"https://127.0.0.1:{listener.getsockname()[1]}/")
        call = runtime.call("api")
    assert (call.attempts, call.maybe_executed) == (3, False)


def test_idempotency_key_allows_retry_after_lost_reply(runtime, server, add_tool):
    add_tool("POST", idempotency_header="Idempotency-Key")
    server.script("lost_reply", "lost_reply")
    call = runtime.call("api")
    assert call.state is ToolState.SUCCESS
    assert [request.executed for request in server.requests] == [True, False, False]
    assert {r.headers["idempotency-key"] for r in server.requests} == {call.idempotency_key}


@pytest.mark.parametrize("fault", ["hang", "stall_body", "drip_headers", "drip_body"])
@pytest.mark.integration
def test_timeout_covers_entire_attempt(runtime, server, add_tool, fault):
    # Sent one byte at a time, this body would take longer than the pytest timeout.
    server.add("/", {"text": "x" * 10_000})
    add_tool(timeout=0.15, retry=None)
    server.script(fault)
    call = runtime.call("api")
    assert (call.error.code, call.error.message) == ("timeout", create_timeout_error(0.15).message)


@pytest.mark.integration
def test_timeout_covers_slow_tls_response(runtime, tls_server, add_tool, ca_bundle, monkeypatch):
    monkeypatch.setenv("REQUESTS_CA_BUNDLE", ca_bundle)
    add_tool(url=tls_server.url, timeout=0.3, retry=None)
    tls_server.script("drip_headers")
    assert runtime.call("api").error.code == "timeout"


@pytest.mark.integration
def test_timeout_covers_blocked_upload(runtime, add_tool):
    with socket.create_server(("127.0.0.1", 0)) as listener:
        url = f"http://127.0.0.1:{listener.getsockname()[1]}/"
        add_tool("POST", url, parameters=OPEN_SCHEMA, timeout=0.5, retry=None)
        assert runtime.call("api", {"text": "x" * 15_000_000}).error.code == "timeout"


@pytest.mark.integration
def test_timeout_covers_dns_lookup(runtime, server, add_tool, monkeypatch):
    released = threading.Event()
    monkeypatch.setattr(socket, "getaddrinfo", lambda *_, **__: released.wait() and [])
    add_tool("POST", f"http://localhost:{server.port}/", timeout=0.05)
    call = runtime.call("api")
    released.set()
    assert (call.error.code, call.attempts, call.maybe_executed) == ("timeout", 3, False)


@pytest.mark.integration
def test_deadline_interrupts_attempt(runtime, server, add_tool):
    add_tool(timeout=None)
    server.down("hang")
    call = runtime.call("api", deadline=0.3)
    assert (call.error.code, call.stop_reason) == ("timeout", "deadline")


@pytest.mark.parametrize("compressed", [False, True])
@pytest.mark.integration
def test_oversized_body_is_rejected_with_bounded_memory(runtime, server, add_tool, compressed):
    body = b"0" * 2_000_000
    headers = {}
    if compressed:
        body = gzip.compress(body * 25, 1)
        headers = {"Content-Encoding": "gzip"}
    server.add("/", Reply(200, body, headers))
    add_tool(max_body=1_000_000)
    tracemalloc.start()
    call = runtime.call("api")
    _, peak = tracemalloc.get_traced_memory()
    tracemalloc.stop()
    assert (call.error.code, call.attempts) == ("body_too_large", 1)
    assert peak < 20_000_000


def test_body_of_exactly_max_body_is_accepted(runtime, server, add_tool):
    server.add("/", Reply(200, gzip.compress(b"12345"), {"Content-Encoding": "gzip"}))
    add_tool(max_body=5)
    assert runtime.call("api").result == 12345


@pytest.mark.parametrize(
    ("headers", "seconds"),
    [
        (lambda now: {"Retry-After": "7"}, 7),
        (lambda now: {"Retry-After": "2.5"}, 2.5),
        (lambda now: {"Retry-After": "9", "Retry-After-Ms": "1500"}, 1.5),
        (lambda now: {"Retry-After": formatdate(20, usegmt=True), "Date": formatdate(0)}, 20),
        (lambda now: {"Retry-After": "Thu Jan  1 00:00:20 1970", "Date": formatdate(0)}, 20),
        (lambda now: {"Retry-After": formatdate(now + 3600, usegmt=True)}, 3600),
        (lambda now: {"X-RateLimit-Reset": "12"}, 12),
        (lambda now: {"RateLimit-Reset": "12"}, 12),
        (lambda now: {"X-RateLimit-Reset": str(int(now + 3600))}, 3600),
        (lambda now: {"X-RateLimit-Reset": str(int((now + 3600) * 1000))}, 3600),
        (lambda now: {"Retry-After": "1e300"}, 365 * 86400),
        *[
            (lambda now, invalid=invalid: {"Retry-After": invalid}, None)
            for invalid in ("soon", "", "nan", "inf", "-5", "9" * 400, "Mon, 99 Foo 99999 99:99:99")
        ],
    ],
)
def test_retry_hint_is_parsed_in_any_format_and_timezone(
    runtime, server, add_tool, monkeypatch, headers, seconds
):
    add_tool(retry=None)
    server.script(Reply(429, headers=headers(time.time())))
    with monkeypatch.context() as patch:
        patch.setenv("TZ", "JST-9")
        time.tzset()
        hint = runtime.call("api").error.retry_after
    time.tzset()
    assert hint == (seconds and pytest.approx(seconds, rel=0.01))


def test_retry_after_delays_next_attempt(driver, server, clock):
    runtime = Runtime(clock=clock)
    runtime.add(http_tool("api", "GET", server.url))
    server.script(Reply(429, headers={"Retry-After": "7"}))
    call = driver.call(runtime, "api")
    assert call.state is ToolState.SUCCESS
    assert 7 <= call.history[-1].ts - call.history[0].ts < 10


def build_graphql_errors(*codes, **fields):
    return {"errors": [{"message": "no", "extensions": {"code": code}} for code in codes], **fields}


@pytest.mark.parametrize(
    ("method", "check", "body", "code", "attempts"),
    [
        ("GET", check_ok, {"ok": True}, None, 1),
        ("GET", check_ok, [], None, 1),
        ("GET", check_ok, {"ok": False, "error": "channel_not_found"}, "upstream_error", 1),
        ("GET", check_ok, {"ok": False, "error": "internal_error"}, "upstream_error", 3),
        ("POST", check_ok, {"ok": False, "error": "internal_error"}, "upstream_error", 1),
        ("POST", check_ok, {"ok": False, "error": "ratelimited"}, "rate_limited", 3),
        ("GET", check_graphql, {"data": {}, "errors": []}, None, 1),
        ("GET", check_graphql, {"errors": "broken"}, "upstream_error", 1),
        ("GET", check_graphql, build_graphql_errors("THROTTLED", "NOT_FOUND"), "upstream_error", 1),
        ("POST", check_graphql, build_graphql_errors("THROTTLED"), "rate_limited", 3),
        (
            "POST",
            check_graphql,
            build_graphql_errors("THROTTLED", data={"first": 1}),
            "rate_limited",
            1,
        ),
    ],
)
def test_check_detects_failure_in_200_response(
    runtime, server, add_tool, method, check, body, code, attempts
):
    server.add("/", body)
    add_tool(method, check=check)
    call = runtime.call("api")
    assert (call.error and call.error.code, call.attempts) == (code, attempts)


def test_truncated_gzip_body_is_an_error(runtime, server, add_tool):
    add_tool(expect="bytes")
    server.down(Reply(200, gzip.compress(b"a line\n" * 1000)[:-20], {"Content-Encoding": "gzip"}))
    call = runtime.call("api")
    assert (call.error.code, call.attempts) == ("short_body", 3)


@pytest.mark.parametrize("size", [0, 1, 2**20 - 1, 2**20, 2**20 + 1, 2**21])
@pytest.mark.parametrize("padding", [b"", b"\0\0"])
def test_complete_gzip_body_is_read_at_any_size(runtime, server, add_tool, size, padding):
    add_tool(expect="bytes")
    server.down(Reply(200, gzip.compress(b"a" * size) + padding, {"Content-Encoding": "gzip"}))
    assert runtime.call("api").unwrap() == b"a" * size


def test_103_early_hints_response_is_skipped(runtime, server, add_tool):
    add_tool()
    server.script(Reply(103, b"HTTP/1.1 200 OK\r\nContent-Length: 1\r\n\r\n7"))
    assert [runtime.call("api").result for _ in range(2)] == [7, {"ok": True}]


@pytest.mark.parametrize(
    ("encoding", "compress"),
    [
        ("deflate", zlib.compress),
        ("zstd", zstd.compress),
        ("GZIP", gzip.compress),
        ("deflate, gzip", lambda data: gzip.compress(zlib.compress(data))),
        ("identity", bytes),
    ],
)
def test_max_body_applies_after_any_content_encoding(runtime, server, add_tool, encoding, compress):
    add_tool(expect="bytes", max_body=1000)
    headers = {"Content-Encoding": encoding}
    server.script(*(Reply(200, compress(b"a" * size), headers) for size in (1000, 1001)))
    assert runtime.call("api").unwrap() == b"a" * 1000
    assert runtime.call("api").error.code == "body_too_large"


@pytest.mark.parametrize("method", ["GET", "PUT", "DELETE"])
@pytest.mark.parametrize("fault", ["lost_reply", "reset"])
def test_write_is_not_resent_on_a_reused_connection(runtime, server, add_tool, method, fault):
    add_tool(method, effect="write")
    runtime.call("api").unwrap()
    server.script(fault)
    call = runtime.call("api")
    assert (call.stop_reason, len(server.requests)) == ("unsafe_to_repeat", 2)


@pytest.mark.parametrize(
    "reply",
    [
        b"nonsense\r\n\r\n",
        b"HTTP/1.1 abc OK\r\n\r\n",
        b"HTTP/1.1 200 OK\r\nContent-Length: 1\r\nContent-Length: 2\r\n\r\n12",
        b"HTTP/1.1 200 OK\r\nA: " + b"a" * 70_000 + b"\r\n\r\n",
    ],
    ids=["no status line", "bad status", "two lengths", "long header"],
)
def test_invalid_response_is_a_network_error(runtime, add_tool, reply):
    def send_reply():
        with listener.accept()[0] as connection:
            connection.recv(65536)
            connection.sendall(reply)

    with socket.create_server(("127.0.0.1", 0)) as listener:
        threading.Thread(target=send_reply, daemon=True).start()
        add_tool("POST", f"http://127.0.0.1:{listener.getsockname()[1]}/")
        error = runtime.call("api").error
    assert (error.code, error.status, error.maybe_executed) == ("connection_failed", None, True)


@pytest.mark.parametrize(("is_reset", "code"), [(False, None), (True, "short_body")])
def test_body_without_length_must_end_in_a_clean_close(runtime, add_tool, is_reset, code):
    def send_reply():
        with listener.accept()[0] as connection:
            connection.recv(65536)
            connection.sendall(b"HTTP/1.1 200 OK\r\nConnection: close\r\n\r\nfirst line")
            connection.setsockopt(
                socket.SOL_SOCKET, socket.SO_LINGER, struct.pack("ii", is_reset, 0)
            )

    with socket.create_server(("127.0.0.1", 0)) as listener:
        threading.Thread(target=send_reply, daemon=True).start()
        add_tool(url=f"http://127.0.0.1:{listener.getsockname()[1]}/", expect="text", retry=None)
        call = runtime.call("api")
    assert (call.error and call.error.code, call.result) == (code, None if code else "first line")
