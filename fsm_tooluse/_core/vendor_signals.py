"""The table of vendors' error codes and messages that change what an HTTP status means."""

import re
from collections.abc import Container
from typing import Literal, NamedTuple

from fsm_tooluse._core.response import Headers

# throttled: a short-term rate limit. quota_exhausted: a quota or spend limit that a retry cannot
# satisfy. long_window: the same, unless a header says when to retry. key_in_use: a request with the
# same idempotency key is in progress. key_reused: one was made with other parameters.
# transient: a retry can succeed, although the status is normally final.
type Signal = Literal[
    "throttled", "quota_exhausted", "long_window", "key_in_use", "key_reused", "transient"
]

_CLIENT_ERRORS = range(400, 500)
_LIMIT_STATUSES = (400, 402, 403, 429)
_SHORT_PERIOD = r"per.?(\d{1,3}.?)?(sec|min)|\bQP[SM]\b"


class _SignalRule(NamedTuple):
    """Matches one of `statuses` with one of the error `codes`, or with `pattern` in the body."""

    signal: Signal
    statuses: Container[int]
    codes: str = ""
    pattern: str = ""


# The first match applies.
_RULES = (
    # Stripe, PayPal, DynamoDB.
    _SignalRule(
        "key_in_use",
        _CLIENT_ERRORS,
        "idempotency_key_in_use PREVIOUS_REQUEST_IN_PROGRESS TransactionInProgressException",
    ),
    # The IETF Idempotency-Key draft, Adyen and others, which have no common code.
    _SignalRule(
        "key_in_use",
        (409, 423, 425),
        pattern=r"(?s)\A(?=.*(idempoten|request))"
        r".*(in.?progress|in.?flight|outstanding|being.processed|still.processing)"
        r"|idempoten.{0,60}(in.use|concurrent|locked)|concurrent.{0,60}idempoten",
    ),
    # Stripe, Square, PayPal, AWS.
    _SignalRule(
        "key_reused",
        _CLIENT_ERRORS,
        "idempotency_error IDEMPOTENCY_KEY_REUSED DUPLICATE_REQUEST_ID IdempotentParameterMismatch"
        " IdempotentParameterMismatchException",
        r"idempoten.{0,80}(mismatch|reused|already|different)",
    ),
    # OpenAI, Anthropic, Google (a per-day quota also has a short RetryInfo), Salesforce.
    _SignalRule(
        "quota_exhausted",
        _LIMIT_STATUSES,
        "dailyLimitExceeded credit_balance_exhausted organization_usage_limit_exceeded",
        r"insufficient_quota|billing_hard_limit|billing_not_active|spend_limit_(exceeded|reached)"
        r"|reached your specified.{0,20} API usage limits|credit balance is too low"
        r"|quota_?id\W{1,8}\w{0,100}PerDay|TotalRequests Limit exceeded",
    ),
    _SignalRule("throttled", (429,), pattern=_SHORT_PERIOD),
    # Google's Search Console also reports a per-second quota as `quotaExceeded`.
    _SignalRule("throttled", (403,), pattern=rf"(?s)\A(?=.*quota.?exceeded).*({_SHORT_PERIOD})"),
    # Google, HubSpot, Amazon Bedrock, OpenRouter.
    _SignalRule(
        "long_window",
        (403, 429),
        pattern=r"(daily|monthly).{0,30}(limit|quota).{0,30}(exceeded|reached|exhausted)"
        r"|(exceeded|reached|exhausted).{0,30}(daily|monthly).{0,30}(limit|quota)"
        r"|(exceeded|reached|exhausted|too many).{0,200}per.?(day|month)",
    ),
    # AWS.
    _SignalRule(
        "throttled",
        (400, 403, 429, 503, 509),
        "Throttling ThrottlingException ThrottledException RequestThrottled SlowDown"
        " RequestThrottledException TooManyRequestsException EC2ThrottledException"
        " ProvisionedThroughputExceededException RequestLimitExceeded BandwidthLimitExceeded"
        " LimitExceededException PriorRequestNotComplete",
    ),
    # Azure Storage.
    _SignalRule("throttled", (503,), "ServerBusy"),
    # Google, Salesforce's concurrency limit, Slack, GraphQL servers, Stripe before status 429.
    _SignalRule(
        "throttled",
        (400, 403, 429),
        "rateLimitExceeded userRateLimitExceeded sharingRateLimitExceeded RATE_LIMIT_EXCEEDED"
        " REQUEST_LIMIT_EXCEEDED ratelimited rate_limited THROTTLED rate_limit",
    ),
    # Meta's Graph API: the platform limits, and the business use case limits from 80000 to 80014.
    _SignalRule(
        "throttled",
        (400, 403),
        pattern=r'(?s)\A(?=.*OAuthException).*"code":\s*(4|17|32|613|800[01]\d)\b',
    ),
    # GitHub's primary and secondary limits.
    _SignalRule(
        "throttled", (403,), pattern=r"rate limit exceeded|secondary rate limit|abuse detection"
    ),
    # Google and Amazon's Selling Partner API also call a short-term limit a quota.
    _SignalRule(
        "throttled", (429,), "RESOURCE_EXHAUSTED QuotaExceeded", r"check quota|retry|try again"
    ),
    _SignalRule("throttled", (429,), pattern=r"rate.?limit"),
    _SignalRule("long_window", (403,), "quotaExceeded"),
    _SignalRule(
        "long_window",
        (429,),
        pattern=r"quota.{0,40}(exceeded|exhausted)|(exceeded|exhausted).{0,40}quota",
    ),
    # 420 is Twitter's former status for throttling.
    _SignalRule("throttled", (420, 429), pattern=r"\A"),
    # AWS's read timeout, and Google's and DynamoDB's aborted transactions.
    _SignalRule(
        "transient",
        (400, 409),
        "RequestTimeout RequestTimeoutException ABORTED TransactionConflictException",
    ),
)

_CODE_HEADERS = ("x-amzn-errortype", "x-amzn-query-error", "x-ms-error-code")
# A pattern is used, not a parser, because the body may be truncated JSON or XML.
_CODE_FIELD = re.compile(
    r'(?:"(?:code|error_?code|error|type|__type|reason|status|name|issue)"\s*+:\s*+"|<Code>)'
    r'(?:[\w.]*+#)?(\w+)["<]',
    re.IGNORECASE,
)


def find_signal(status: int, headers: Headers, body: str) -> Signal | None:
    """Return what the error code or message of a response adds to its `status`, or None."""
    rules = [rule for rule in _RULES if status in rule.statuses]
    if not rules:
        return None
    codes = set(_CODE_FIELD.findall(body))
    for name in _CODE_HEADERS:
        # For example "com.amazon.coral#ThrottlingException:http://..." or "Throttling;Sender".
        codes.add(re.split("[:;]", headers.get(name, ""))[0].rpartition("#")[2])
    for rule in rules:
        if not codes.isdisjoint(rule.codes.split()):
            return rule.signal
        if rule.pattern and re.search(rule.pattern, body, re.IGNORECASE):
            return rule.signal
    return None
