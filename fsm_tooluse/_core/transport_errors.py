"""Recognizes the exceptions of connections, timeouts and decoding, by class name."""

import errno
from collections.abc import Iterable
from functools import lru_cache
from typing import NamedTuple

from fsm_tooluse._core.errors import NetworkError, ProtocolError, ToolError
from fsm_tooluse._core.introspection import format_class_names, get_class_names

_UNREACHABLE_ERRNOS = {errno.ENETDOWN, errno.ENETUNREACH, errno.EHOSTDOWN, errno.EHOSTUNREACH}
# These derive from a connection error, but a retry would use the same credentials.
_CREDENTIAL_ERRORS = {"redis.AuthenticationError", "redis.AuthorizationError"}


class TransportRule(NamedTuple):
    error_class: type[ToolError]
    code: str
    class_names: str
    maybe_executed: bool = True
    retryable: bool = True

    def create_error(self, message: str) -> ToolError:
        return self.error_class(
            message, code=self.code, retryable=self.retryable, maybe_executed=self.maybe_executed
        )


# Most specific first: a wrapper reports a generic connection error, and its cause says which.
_RULES = (
    TransportRule(
        NetworkError,
        "bad_certificate",
        "ssl.SSLCertVerificationError urllib3.CertificateError"
        " aiohttp.ClientConnectorCertificateError aiohttp.ServerFingerprintMismatch",
        maybe_executed=False,
        retryable=False,
    ),
    TransportRule(
        NetworkError,
        "dns",
        "socket.gaierror urllib3.NameResolutionError aiohttp.ClientConnectorDNSError",
        maybe_executed=False,
    ),
    TransportRule(
        NetworkError, "connection_refused", "builtins.ConnectionRefusedError", maybe_executed=False
    ),
    TransportRule(
        NetworkError,
        "connection_failed",
        "urllib3.NewConnectionError httpx.ConnectError aiohttp.ClientConnectorError"
        " botocore.EndpointConnectionError pymongo.ServerSelectionTimeoutError"
        " httplib2.ServerNotFoundError redis.MaxConnectionsError",
        maybe_executed=False,
    ),
    TransportRule(
        NetworkError,
        "timeout",
        "requests.ConnectTimeout urllib3.ConnectTimeoutError httpx.ConnectTimeout"
        " httpx.PoolTimeout aiohttp.ConnectionTimeoutError"
        " botocore.ConnectTimeoutError psycopg.ConnectionTimeout psycopg_pool.PoolTimeout"
        " sqlalchemy.TimeoutError pymongo.WaitQueueTimeoutError",
        maybe_executed=False,
    ),
    TransportRule(
        NetworkError,
        "timeout",
        "builtins.TimeoutError requests.Timeout urllib3.TimeoutError httpx.TimeoutException"
        " openai.APITimeoutError anthropic.APITimeoutError"
        " botocore.ReadTimeoutError azure.ServiceResponseTimeoutError redis.TimeoutError"
        " pymongo.NetworkTimeout elastic_transport.ConnectionTimeout",
    ),
    TransportRule(
        ProtocolError,
        "bad_body",
        "requests.ContentDecodingError requests.JSONDecodeError urllib3.DecodeError"
        " httpx.DecodingError aiohttp.ContentTypeError aiohttp.ContentEncodingError"
        " openai.APIResponseValidationError anthropic.APIResponseValidationError",
    ),
    TransportRule(
        ProtocolError,
        "too_many_redirects",
        "requests.TooManyRedirects httpx.TooManyRedirects aiohttp.TooManyRedirects",
        retryable=False,
    ),
    TransportRule(
        NetworkError,
        "short_body",
        "http.IncompleteRead asyncio.IncompleteReadError requests.ChunkedEncodingError"
        " aiohttp.ClientPayloadError botocore.IncompleteReadError azure.IncompleteReadError",
    ),
    TransportRule(
        NetworkError,
        "connection_reset",
        "builtins.ConnectionResetError builtins.ConnectionAbortedError builtins.BrokenPipeError"
        " ssl.SSLEOFError aiohttp.ServerDisconnectedError httpx.RemoteProtocolError"
        " botocore.ConnectionClosedError smtplib.SMTPServerDisconnected",
    ),
    TransportRule(
        NetworkError,
        "connection_failed",
        "builtins.ConnectionError ssl.SSLError http.BadStatusLine requests.ConnectionError"
        " urllib3.ProtocolError urllib3.SSLError urllib3.ProxyError httpx.NetworkError"
        " httpx.ProxyError aiohttp.ClientConnectionError aiohttp.HttpProcessingError"
        " openai.APIConnectionError anthropic.APIConnectionError"
        " stripe.APIConnectionError botocore.ConnectionError botocore.ResponseStreamingError"
        " azure.ServiceResponseError redis.ConnectionError redis.ClusterDownError"
        " azure.ServiceRequestError pymongo.ConnectionFailure elastic_transport.ConnectionError",
    ),
)
_RULE_INDEXES = {
    name: index for index, rule in enumerate(_RULES) for name in rule.class_names.split()
}
_NO_RULE_INDEX = len(_RULES)
# For a class that covers several failures: (class, message substring, equivalent specific class).
_MESSAGE_RULES = (
    ("httpx.RemoteProtocolError", "complete message body", "http.IncompleteRead"),
    ("urllib3.ResponseError", "too many redirects", "requests.TooManyRedirects"),
)


def find_transport_rule(exceptions: Iterable[BaseException]) -> TransportRule | None:
    """Return the most specific rule that matches any of `exceptions`."""
    index = min([_NO_RULE_INDEX, *map(_find_rule_index, exceptions)])
    return None if index == _NO_RULE_INDEX else _RULES[index]


def may_match_transport_rule(classes: tuple[type, ...]) -> bool:
    """Whether a rule can match an exception with these base `classes`."""
    names = format_class_names(classes) & {*_RULE_INDEXES, *(rule[0] for rule in _MESSAGE_RULES)}
    return bool(names) or OSError in classes


def _find_rule_index(exception: BaseException) -> int:
    names = get_class_names(exception)
    for name, substring, equivalent_class in _MESSAGE_RULES:
        if name in names and substring in str(exception):
            names |= {equivalent_class}
    if isinstance(exception, OSError) and exception.errno in _UNREACHABLE_ERRNOS:
        names |= {"builtins.ConnectionError"}
    return _find_class_rule_index(names)


@lru_cache(maxsize=256)
def _find_class_rule_index(class_names: frozenset[str]) -> int:
    if not class_names.isdisjoint(_CREDENTIAL_ERRORS):
        return _NO_RULE_INDEX
    return min(_RULE_INDEXES.get(name, _NO_RULE_INDEX) for name in class_names)
