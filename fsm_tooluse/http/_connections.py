"""urllib3 connections that enforce an attempt's deadline and record whether a request was sent.

A socket timeout restarts with each read, so a server that sends one byte at a time can block the
caller indefinitely. These connections limit every read and write to the attempt's remaining time.
"""

import io
import math
import socket
import time
from concurrent.futures import Future
from contextvars import ContextVar
from functools import cache
from http import client
from http.client import HTTPResponse
from typing import TYPE_CHECKING, Any, Self

import msgspec
from urllib3.connection import HTTPConnection
from urllib3.exceptions import ConnectTimeoutError

from fsm_tooluse._core.classification import classify, iter_causes
from fsm_tooluse._core.context import ToolContext
from fsm_tooluse._core.errors import ToolError
from fsm_tooluse._redaction import Masker, redact_exception
from fsm_tooluse._runtime.thread_pool import THREAD_POOL

# Applies to each IP address of a host, so that an unreachable one leaves time for the next.
_CONNECT_TIMEOUT_SECONDS = 10.0
# A server may close an idle connection just as a request is sent, which would leave a write in
# doubt. Keep-alive timeouts below 2 s are rare.
MAX_IDLE_SECONDS_FOR_WRITE = 1.5
# A NAT or a firewall may drop an idle connection silently, and a request on it then times out.
_MAX_IDLE_SECONDS = 60.0
_SEND_CHUNK_BYTES = 256 * 1024

# A mixin has no base class at run time, because it is combined with the pool's connection class.
if TYPE_CHECKING:
    _ConnectionBase = HTTPConnection
else:
    _ConnectionBase = object


class HttpAttempt(msgspec.Struct):
    """The state that one attempt shares with its connections.

    Attributes:
        deadline: A `time.monotonic()` value, or infinity.
        connect_started: Whether the attempt reached a connection that records `request_sent`.
        request_sent: Whether any byte of a request may have been sent.
    """

    deadline: float
    is_write: bool
    connect_started: bool = False
    request_sent: bool = False

    @classmethod
    def from_call(cls, call: ToolContext) -> Self:
        deadline = math.inf if call.time_limit is None else time.monotonic() + call.time_limit
        return cls(deadline, call.effect == "write")

    def get_remaining_seconds(self) -> float | None:
        """Return None if there is no deadline. Raise TimeoutError if the deadline has passed."""
        remaining = self.deadline - time.monotonic()
        if remaining <= 0:
            raise TimeoutError("timed out")
        return remaining if remaining < math.inf else None

    def classify_exception(self, exception: Exception, origin: str, masker: Masker) -> ToolError:
        """Classify `exception`, and set `maybe_executed` from what the connections recorded."""
        redact_exception(exception, masker, has_secrets=False)
        error = classify(exception)
        # An adapter that bypasses urllib3 sets neither flag, so only its exception is evidence.
        maybe_executed = self.request_sent or (error.maybe_executed and not self.connect_started)
        error = error.copy(maybe_executed=maybe_executed)
        if error.layer == "network" and not isinstance(exception, ToolError):
            # The wrapping exceptions report "Max retries exceeded" and quote the full URL.
            *_, root_cause = iter_causes(exception)
            return error.copy(message=f"{origin}: {classify(root_cause).message}")
        return error


current_attempt: ContextVar[HttpAttempt | None] = ContextVar("fsm_tooluse.http", default=None)


@cache
def add_deadline_support(connection_class: type) -> type:
    """Return a subclass of the urllib3 `connection_class` that uses `current_attempt`."""
    is_urllib3 = issubclass(connection_class, HTTPConnection)
    if not is_urllib3 or issubclass(connection_class, _DeadlineConnection):
        return connection_class
    return type(connection_class.__name__, (_DeadlineConnection, connection_class), {})


def _apply_deadline(sock: socket.socket, timeout: float | None) -> None:
    """Set the socket's timeout to the smaller of `timeout` and the attempt's remaining time."""
    attempt = current_attempt.get()
    remaining = attempt.get_remaining_seconds() if attempt else None
    timeout = min(timeout, remaining) if timeout and remaining else timeout or remaining
    if getattr(sock, "timeout", -1) != timeout:  # Setting it is a system call.
        sock.settimeout(timeout)


class _DeadlineReader(io.RawIOBase):
    def __init__(self, sock: socket.socket) -> None:
        self._sock = sock
        # pyOpenSSL's socket wrapper has `settimeout` but no `gettimeout`.
        self._timeout = getattr(sock, "socket", sock).gettimeout()
        self._file = sock.makefile("rb", 0)

    def makefile(self, _mode: str) -> io.BufferedReader:
        """The only socket method that `http.client.HTTPResponse` calls."""
        return io.BufferedReader(self)

    def readable(self) -> bool:
        return True

    def readinto(self, buffer: Any) -> int | None:
        _apply_deadline(self._sock, self._timeout)
        return self._file.readinto(buffer)

    def fileno(self) -> int:
        return self._file.fileno()

    def close(self) -> None:
        self._file.close()
        super().close()


class _DeadlineResponse(HTTPResponse):
    def __init__(self, sock: socket.socket, *args: Any, **kwargs: Any) -> None:
        super().__init__(_DeadlineReader(sock), *args, **kwargs)  # type: ignore[arg-type]

    def _read_status(self) -> tuple[str, int, str]:
        # http.client skips only status 100, and has no public hook. It would return 103 Early Hints
        # as the final response, and the next request on the connection would read the real one.
        version, status, reason = super()._read_status()  # type: ignore[misc]
        return version, 100 if 102 <= status < 200 else status, reason


def _close_abandoned_socket(future: Future[socket.socket]) -> None:
    if not future.exception():
        future.result().close()


class _DeadlineConnection(_ConnectionBase):
    response_class = _DeadlineResponse
    timeout: Any
    _last_used_at = 0.0

    @property
    def is_connected(self) -> bool:
        attempt = current_attempt.get()
        limit = MAX_IDLE_SECONDS_FOR_WRITE if attempt and attempt.is_write else _MAX_IDLE_SECONDS
        return time.monotonic() - self._last_used_at <= limit and super().is_connected

    def _new_conn(self) -> socket.socket:
        # This is urllib3's only hook between the TCP connection and the TLS handshake.
        attempt = current_attempt.get()
        if attempt:
            attempt.connect_started = True
        if not attempt or (remaining := attempt.get_remaining_seconds()) is None:
            return super()._new_conn()
        original_timeout = self.timeout
        self.timeout = min(original_timeout or remaining, _CONNECT_TIMEOUT_SECONDS)
        # A DNS lookup cannot be interrupted, so it runs in a thread that can be abandoned.
        future = THREAD_POOL.submit(super()._new_conn)
        try:
            sock = future.result(remaining)
            _apply_deadline(sock, original_timeout)
        except BaseException as exception:
            future.add_done_callback(_close_abandoned_socket)
            if isinstance(exception, TimeoutError):
                raise ConnectTimeoutError(self, "connection timed out") from exception
            raise
        self.timeout = original_timeout
        return sock

    def request(self, *args: Any, **kwargs: Any) -> None:
        if self.sock is None:
            self.connect()
        if attempt := current_attempt.get():
            attempt.request_sent = True
        super().request(*args, **kwargs)

    def send(self, data: Any) -> None:
        # With TLS, `sendall` restarts its timeout for each record.
        view = memoryview(data).cast("B")
        for offset in range(0, len(view), _SEND_CHUNK_BYTES):
            _apply_deadline(self.sock, self.timeout)
            super().send(view[offset : offset + _SEND_CHUNK_BYTES])

    def getresponse(self) -> Any:
        response = super().getresponse()
        self._last_used_at = time.monotonic()
        return response

    def get_unwrapped_response(self) -> HTTPResponse:
        """Like `getresponse`, but return the response of http.client instead of urllib3's."""
        response = client.HTTPConnection.getresponse(self)
        self._last_used_at = time.monotonic()
        return response
