"""Throttling, quotas and proof of non-execution, as vendors' responses signal them."""

import json
import random

import pytest

from fsm_tooluse import Runtime, ToolError
from fsm_tooluse._core.http_status import classify_status
from fsm_tooluse._core.response import Headers, Response
from fsm_tooluse.http import http_tool
from fsm_tooluse.testing import Reply

NOW = 1_800_000_000  # 2027-01-15T08:00:00Z


def classify_response(status, body="", headers=(), **options):
    text = body if isinstance(body, str) else json.dumps(body)
    response = Response(status, Headers(dict(headers).items()), text.encode())
    return classify_status(response, NOW, **options)


def build_google_error(message="", reason=None, details=()):
    error = {"message": message, "details": list(details)}
    extra = {"errors": [{"reason": reason}]} if reason else {"status": "RESOURCE_EXHAUSTED"}
    return {"error": error | extra}


def build_quota_failure(quota_id):
    details = [{"violations": [{"quotaId": quota_id}]}, {"retryDelay": "20s"}]
    return build_google_error("You exceeded your current quota.", details=details)


THROTTLING_RESPONSES = {
    "bare": (429,),
    "aws_header": (400, "", {"x-amzn-ErrorType": "ThrottlingException:http://example.test/"}),
    "aws_json": (400, {"__type": "com.amazonaws.db#ProvisionedThroughputExceededException"}),
    "aws_xml": (400, "<Error><Code>Throttling</Code></Error>"),
    "s3": (503, "<Error><Code>SlowDown</Code></Error>"),
    "azure_storage": (503, "", {"x-ms-error-code": "ServerBusy"}),
    "google_generic": (429, build_google_error("Resource has been exhausted (e.g. check quota).")),
    "google_no_window": (429, build_google_error("Quota exceeded for this project.")),
    "google_per_minute": (429, build_quota_failure("RequestsPerMinutePerProject")),
    "google_403": (403, build_google_error(reason="userRateLimitExceeded")),
    "github_primary": (403, "", {"X-RateLimit-Remaining": "0"}),
    "github_secondary": (403, {"message": "You have exceeded a secondary rate limit."}),
    "ietf_403": (403, "", {"RateLimit": '"api";r=0;t=5'}),
    "salesforce": (403, [{"errorCode": "REQUEST_LIMIT_EXCEEDED", "message": "ConcurrentRequests"}]),
    "meta": (400, {"error": {"type": "OAuthException", "code": 17}}),
    "meta_marketing": (400, {"error": {"type": "OAuthException", "code": 80004}}),
    "google_qps": (403, build_google_error("Analytics QPS quota exceeded", reason="quotaExceeded")),
    "multiple_seconds": (429, "Quota exceeded for the limit 'Queries per 100 seconds'"),
    "selling_partner": (429, {"code": "QuotaExceeded", "message": "You exceeded your quota"}),
    "rolling_day": (429, "Rate limit reached on requests per day", {"Retry-After": "9"}),
    "two_windows": (429, "Exceeded 10 requests per second or 1000 per day"),
}
QUOTA_RESPONSES = {
    "openai_credit": (429, {"error": {"type": "insufficient_quota"}}),
    "openai_spend": (429, {"error": {"code": "project_spend_limit_exceeded"}}),
    "anthropic_tier": (
        429,
        {"type": "rate_limit_error", "details": {"error_code": "enforced_spend_limit_reached"}},
    ),
    "anthropic_own": (400, "You have reached your specified workspace API usage limits."),
    "google_per_day": (429, build_quota_failure("RequestsPerDayPerProject-FreeTier")),
    "google_message": (429, build_google_error("Quota exceeded for limit 'Queries per day'")),
    "google_daily": (403, build_google_error(reason="dailyLimitExceeded")),
    "youtube": (403, build_google_error(reason="quotaExceeded")),
    "salesforce": (
        403,
        [{"errorCode": "REQUEST_LIMIT_EXCEEDED", "message": "TotalRequests Limit exceeded."}],
    ),
    "hubspot": (429, {"message": "You have reached your daily limit.", "errorType": "RATE_LIMIT"}),
    "generic": (429, "Quota exceeded"),
}


@pytest.mark.parametrize("vendor", THROTTLING_RESPONSES)
def test_throttling_is_retryable_and_not_executed(vendor):
    error = classify_response(*THROTTLING_RESPONSES[vendor])
    for candidate in error, ToolError.from_dict(error.to_dict()):
        assert candidate.is_throttled
        assert candidate.retryable
        assert not candidate.maybe_executed
        assert not candidate.counts_against_breaker


@pytest.mark.parametrize("vendor", QUOTA_RESPONSES)
def test_exhausted_quota_is_final(vendor):
    error = classify_response(*QUOTA_RESPONSES[vendor])
    assert error.code == "quota_exhausted"
    assert (error.retryable, error.is_throttled, error.maybe_executed) == (False, False, False)


@pytest.mark.parametrize(
    "response",
    [
        (403, {"message": "Forbidden"}, {"X-RateLimit-Remaining": "9", "X-RateLimit-Reset": "5"}),
        (400, {"message": "'ThrottlingException' is not a valid name"}),
        (400, {"error": {"type": "OAuthException", "code": 190}}),
        (500, {"__type": "ThrottlingException"}),
        (503, "the database's rate limit exceeded", {"Retry-After": "1"}),
    ],
)
def test_other_errors_are_not_throttling(response):
    error = classify_response(*response)
    assert (error.code, error.is_throttled) == ("http_status", False)
    assert error.maybe_executed == error.retryable == (error.status >= 500)


@pytest.mark.parametrize(
    ("body", "headers", "expected"),
    [
        ("", {"RateLimit": '"api";r=0;t=20'}, 20),
        ("", {"RateLimit": '"day";r=900;t=5000, "burst";r=0;t=20'}, 20),
        ("", {"RateLimit": "limit=100, remaining=0, reset=20"}, 20),
        ("", {"RateLimit": '"api";r=0;t=50', "Retry-After": "20"}, 20),
        ("", {"X-Rate-Limit-Reset": str(NOW + 20)}, 20),
        ("", {"X-RateLimit-Reset": "2027-01-15T08:00:20Z"}, 20),
        ("", {"X-RateLimit-Reset-After": "1.5", "X-RateLimit-Remaining": "0"}, 1.5),
        ("", {"x-ms-retry-after-ms": "250"}, 0.25),
        ("", {"anthropic-ratelimit-tokens-reset": "2027-01-15T08:00:20Z"}, 20),
        (
            "",
            {
                "x-ratelimit-remaining-requests": "59",
                "x-ratelimit-reset-requests": "2h",
                "x-ratelimit-remaining-tokens": "0",
                "x-ratelimit-reset-tokens": "1m30.5s",
            },
            90.5,
        ),
        ("", {"X-RateLimit-Remaining": "4000", "X-RateLimit-Reset": str(NOW + 3000)}, None),
        ("", {"RateLimit": "t=..;r=", "X-RateLimit-Reset": "soon"}, None),
        (build_google_error(details=[{"retryDelay": "20.5s"}]), {}, 20.5),
        ("[retry_delay {\n  seconds: 20\n}\n]", {}, 20),
        ({"retry_after": 0.75, "global": False}, {}, 0.75),
    ],
)
def test_requested_delay_is_parsed(body, headers, expected):
    assert classify_response(429, body, headers).retry_after == expected


def test_malformed_hints_give_a_bounded_delay_or_none():
    generator = random.Random(0)
    parts = ["9" * 400, "-1", "1e999", "nan", "s", "ms", "t=", "r=0;", ",", ".", "0001-01-01", " "]
    for _ in range(300):
        text = "".join(generator.choices(parts, k=generator.randrange(4)))
        name = generator.choice(["RateLimit", "Retry-After", "X-RateLimit-Reset", "Date"])
        delay = classify_response(429, f'"retryDelay": "{text}', {name: text}).retry_after
        assert delay is None or 0 <= delay <= 365 * 86400


@pytest.mark.parametrize("status", [400, 401, 402, 403, 404, 405, 413, 415, 422, 429])
def test_refusal_status_proves_non_execution(status):
    assert not classify_response(status).maybe_executed


@pytest.mark.parametrize("status", [302, 406, 408, 409, 423, 424, 444, 460, 499, 500, 503])
def test_other_status_proves_nothing(status):
    assert classify_response(status).maybe_executed


@pytest.mark.parametrize(
    "response",
    [
        (409, {"error": {"type": "idempotency_error", "code": "idempotency_key_in_use"}}),
        (409, {"title": "A request is outstanding for this Idempotency-Key"}),
        (409, {"errorCode": "704", "message": "request already processed or in progress"}),
        (400, {"__type": "com.amazonaws.db#TransactionInProgressException"}),
    ],
)
def test_key_in_use_is_retryable_and_maybe_executed(response):
    error = classify_response(*response)
    assert error.code == "idempotency_key_in_use"
    assert error.retryable
    assert error.maybe_executed


def test_unexplained_conflict_is_retryable_only_for_resent_key():
    assert not classify_response(409, "the email is already in use").retryable
    assert classify_response(409, is_key_resent=True).retryable


def test_key_reused_with_other_parameters_is_final_and_maybe_executed():
    error = classify_response(400, {"error": {"type": "idempotency_error"}})
    assert (error.retryable, error.maybe_executed) == (False, True)


@pytest.mark.parametrize("status", [408, 409, 499])
def test_write_is_sent_once_after_ambiguous_status(server, clock, status):
    runtime = Runtime(clock=clock)
    runtime.add(http_tool("create_order", "POST", server.url))
    server.script(status)
    assert runtime.call("create_order").unsafe_to_repeat
    assert len(server.requests) == 1


def test_key_in_use_allows_no_fallback(server, clock):
    runtime = Runtime(clock=clock)
    runtime.add(
        http_tool("charge", "POST", server.url, idempotency_header="Key", fallback="charge_backup"),
        http_tool("charge_backup", "POST", server.url + "/backup"),
    )
    server.script(*[Reply(409, {"error": {"code": "idempotency_key_in_use"}})] * 20)
    call = runtime.call("charge")
    assert (call.tool_name, call.error.code) == ("charge", "idempotency_key_in_use")
    assert call.attempts > 1
    assert {request.path for request in server.requests} == {"/"}
