"""A loopback HTTP server with fault injection."""

import json
import math
import random
import re
import ssl
import threading
import time
from collections import deque
from collections.abc import Callable, Mapping
from dataclasses import dataclass, field
from typing import Any, Self
from urllib.parse import quote, unquote

from fsm_tooluse.testing._server_messages import Fault, Reply, Request
from fsm_tooluse.testing._server_transport import HOST, ConnectionListener

__all__ = ["Fault", "FlakyServer", "Reply", "Request"]

type AnyFault = Fault | str | int | Reply

_PRE_HANDLER_FAULTS = (Fault.RESET, Fault.CLOSE, Fault.HANG)
_SAFE_PATH_CHARACTERS = "%/:@!$&'()*+,;=[]"


class FlakyServer:
    """An HTTP/1.1 keep-alive server for tests, with scripted or seeded faults.

        routes = {
            "GET /cities/{city}": lambda request: {"city": request.params["city"], "temp": 21},
            "POST /charges": Reply(201, {"id": 1}),
            "/ping": {"ok": True},  # any method
        }
        with FlakyServer(routes) as server:
            server.script("reset", 503, Reply(429, headers={"Retry-After": "1"}))
            ...  # Request server.url + "/cities/Paris": three faults, then the route's response.
            assert [request.executed for request in server.requests] == [False] * 3 + [True]

    A route maps to a JSON value, a `Reply`, a `Fault`, or a handler that takes the `Request` and
    returns one of those. Without routes, every request receives `{"ok": true}`. A handler's
    exception produces a 500 and is re-raised when the `with` block exits.

    A fault is a `Fault` or its string value, or a status code or `Reply` that bypasses the route.
    `down`, `limit_rate`, `script` and `fail_randomly` apply in that order of precedence. All
    methods are thread-safe and may be called while the server runs.

    The server keeps every request in memory, and uses this process's CPU time. For a measurement,
    run it in another process.

    Args:
        routes: Responses by "METHOD /path" or "/path". `{name}` matches one segment, `*` anything.
        latency: Seconds added to each route execution. Faults that bypass the route skip it.
        idempotency_header: A request that repeats a key in this header receives the first
            successful reply, and its route does not execute. None disables deduplication.
        port: Defaults to a free port, which is reused after `stop` and `start`.
        tls: A server-side context that enables HTTPS.

    Attributes:
        requests: Every request received, in arrival order.
    """

    def __init__(
        self,
        routes: Mapping[str, Any] | None = None,
        *,
        latency: float = 0,
        idempotency_header: str | None = "Idempotency-Key",
        port: int = 0,
        tls: ssl.SSLContext | None = None,
    ) -> None:
        self.latency = latency
        self.idempotency_header = idempotency_header
        self.port = port
        self.requests: list[Request] = []
        self._tls = tls
        self._listener: ConnectionListener | None = None
        self._lock = threading.Lock()
        self._routes: list[tuple[_RoutePattern, Any]] = []
        self._errors: list[BaseException] = []
        self._idempotency_entries: dict[tuple[str, str, str], _IdempotencyEntry] = {}
        self._outage: tuple[Fault | Reply, float] = (Fault.OK, -math.inf)
        self._rate_limiter = _FixedWindowLimiter(math.inf, 1)
        self._script: deque[Fault | Reply] = deque()
        self._draw_fault: Callable[[], Fault | Reply] = lambda: Fault.OK
        for route, response in (routes or {}).items():
            self.add(route, response)

    @property
    def url(self) -> str:
        """The base URL, such as `http://127.0.0.1:40123`, with no trailing slash."""
        if not self.port:
            raise RuntimeError("the server has no port until it starts: use `with FlakyServer()`")
        return f"{'https' if self._tls else 'http'}://{HOST}:{self.port}"

    def add(self, route: str, answer: Any) -> None:
        """Add a route, which takes precedence over earlier routes."""
        self._routes = [(_RoutePattern(route), answer), *self._routes]

    def route[Handler: Callable[[Request], Any]](self, route: str) -> Callable[[Handler], Handler]:
        """The decorator form of `add`."""

        def register(handler: Handler) -> Handler:
            self.add(route, handler)
            return handler

        return register

    def script(self, *faults: AnyFault) -> None:
        """Queue one fault for each of the next requests, regardless of route."""
        self._script.extend([_parse_fault(fault) for fault in faults])

    def fail_randomly(self, share: float, *faults: AnyFault, seed: int = 0) -> None:
        """Inject one of `faults` (default: 503 or a reset) with probability `share`."""
        if not 0 <= share <= 1:
            raise ValueError(f"share must be from 0 to 1, not {share!r}")
        choices = [_parse_fault(fault) for fault in faults or (503, "reset")]
        rng = random.Random(seed)
        self._draw_fault = lambda: rng.choice(choices) if rng.random() < share else Fault.OK

    def down(self, fault: AnyFault = 503, *, seconds: float = math.inf) -> None:
        """Start an outage: inject `fault` into every request until `up` or for `seconds`."""
        self._outage = _parse_fault(fault), time.monotonic() + seconds

    def up(self) -> None:
        self.down(seconds=-math.inf)

    def limit_rate(self, requests: float, per: float = 1) -> None:
        """Allow `requests` in each window of `per` seconds, then reply 429 with Retry-After."""
        self._rate_limiter = _FixedWindowLimiter(requests, per)

    def drop_connections(self) -> None:
        """Close every open connection, as a server's idle timeout would."""
        if self._listener:
            self._listener.drop_connections()

    def start(self) -> Self:
        """Start listening. Entering the `with` block calls this."""
        if self._listener is None:
            self._listener = ConnectionListener(self._handle_request, self.port, self._tls)
        self.port = self._listener.port
        return self

    def stop(self) -> None:
        """Close all connections, and refuse new ones until `start`."""
        if listener := self._listener:
            self._listener = None
            listener.close()

    def __enter__(self) -> Self:
        return self.start()

    def __exit__(self, *_: object) -> None:
        self.stop()
        if errors := self._errors:
            self._errors = []
            raise errors[0]

    def _handle_request(self, request: Request) -> tuple[Fault, Reply]:
        with self._lock:
            self.requests.append(request)
            fault = self._select_fault(request.ts)
            request.fault = None if fault is Fault.OK else fault
        if isinstance(fault, Reply):
            return Fault.OK, fault.encode_body()
        if fault in _PRE_HANDLER_FAULTS:
            return fault, Reply()
        response = self._execute_idempotently(request)
        if isinstance(response, Fault):
            request.fault = response
            return response, Reply(200, {"ok": True}).encode_body()
        return fault, response

    def _select_fault(self, now: float) -> Fault | Reply:
        fault, end_time = self._outage
        if now < end_time:
            return fault
        if rejection := self._rate_limiter.check_request(now):
            return rejection
        return self._script.popleft() if self._script else self._draw_fault()

    def _execute_idempotently(self, request: Request) -> Fault | Reply:
        key = request.headers.get(self.idempotency_header or "")
        if not key:
            return self._execute_route(request)
        entry = self._idempotency_entries.setdefault(
            (request.method, request.path, key), _IdempotencyEntry()
        )
        with entry.lock:
            response = entry.reply or self._execute_route(request)
            if isinstance(response, Reply) and response.status < 400:
                entry.reply = response
            return response

    def _execute_route(self, request: Request) -> Fault | Reply:
        for route, response in self._routes or [(_RoutePattern("*"), {"ok": True})]:
            if (params := route.match_request(request)) is not None:
                request.params = params
                request.executed = True
                time.sleep(self.latency)
                try:
                    return _to_response(response(request) if callable(response) else response)
                except BaseException as error:  # pytest.fail raises a BaseException.
                    self._errors.append(error)
                    return Reply(500, {"error": repr(error)}).encode_body()
        return Reply(404, {"error": f"no route for {request.method} {request.path}"}).encode_body()


@dataclass
class _IdempotencyEntry:
    lock: threading.Lock = field(default_factory=threading.Lock)
    reply: Reply | None = None


@dataclass
class _FixedWindowLimiter:
    max_requests: float
    window_seconds: float
    window_end: float = -math.inf
    request_count: int = 0

    def check_request(self, now: float) -> Reply | None:
        if now >= self.window_end:
            self.window_end = now + self.window_seconds
            self.request_count = 0
        self.request_count += 1
        if self.request_count <= self.max_requests:
            return None
        retry_after = math.ceil(self.window_end - now)
        return Reply(429, {"error": "too many requests"}, {"Retry-After": str(retry_after)})


class _RoutePattern:
    def __init__(self, route: str) -> None:
        method, _, path = route.rpartition(" ")
        if not path.startswith(("/", "*")) or "?" in path:
            raise ValueError(f'route {route!r} must be "/path" or "METHOD /path", with no query')
        parts = re.split(r"\{([^{}/]+)\}", path)
        self._method = method.upper()
        self._names = parts[1::2]
        literals = (
            re.escape(quote(literal, _SAFE_PATH_CHARACTERS)).replace(r"\*", ".*")
            for literal in parts[::2]
        )
        self._path = re.compile("([^/]+)".join(literals))

    def match_request(self, request: Request) -> dict[str, str] | None:
        """Return the value of each `{name}`, or None if `request` does not match."""
        match = self._path.fullmatch(request.path)
        if not match or self._method not in ("", request.method):
            return None
        return dict(zip(self._names, map(unquote, match.groups()), strict=True))


def _to_response(response: Any) -> Fault | Reply:
    if isinstance(response, Fault):
        return response
    if isinstance(response, str):
        response = Reply(200, json.dumps(response), {"Content-Type": "application/json"})
    return (response if isinstance(response, Reply) else Reply(200, response)).encode_body()


def _parse_fault(fault: AnyFault) -> Fault | Reply:
    if isinstance(fault, int):
        return Reply(fault, {"error": f"scripted {fault}"})
    if isinstance(fault, Reply):
        fault.encode_body()  # Raise for an unserializable body here, in the test's thread.
        return fault
    try:
        return Fault(fault)
    except ValueError:
        names = ", ".join(Fault)
        raise ValueError(f"{fault!r} is not a status, a Reply or one of {names}") from None
