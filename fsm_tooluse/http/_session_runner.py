"""Runs a client's requests as calls: what `ResilientSession` and the httpx transports share."""

from collections.abc import Awaitable, Callable, Iterable
from functools import lru_cache
from typing import Any, NoReturn, Self, TypedDict

import msgspec

from fsm_tooluse._core.context import ToolContext
from fsm_tooluse._core.errors import NetworkError, ToolError, create_rejection_error
from fsm_tooluse._core.response import Response
from fsm_tooluse._policy.breaker import Breaker
from fsm_tooluse._policy.endpoints import compute_endpoint_key
from fsm_tooluse._policy.redrive import Redrive
from fsm_tooluse._policy.retry import Retry
from fsm_tooluse._redaction import Masker
from fsm_tooluse._runtime.lifecycle import Lifecycle
from fsm_tooluse._runtime.runtime import Runtime, get_engine
from fsm_tooluse._serialization.snapshot import Snapshot, take_snapshot
from fsm_tooluse._tools.parameters import UNVALIDATED_PARAMETERS
from fsm_tooluse._tools.tool import Tool
from fsm_tooluse._tools.validation_errors import format_suggestion
from fsm_tooluse.http import _recorded_request as recording
from fsm_tooluse.http._connections import HttpAttempt
from fsm_tooluse.http._origins import split_origin
from fsm_tooluse.http._recorded_request import RecordedRequest
from fsm_tooluse.http._session_identity import SessionGroup, SessionIdentity
from fsm_tooluse.http._write_targets import create_client_target


class SessionOptions(TypedDict, total=False):
    """The tool options that apply to a session or a transport."""

    retry: Retry | None
    breaker: Breaker | None
    timeout: float | None
    rate_limit: str | None
    max_concurrency: int | None
    upstream: str | Callable[[ToolContext], str] | None
    secrets: Iterable[str]
    reconcile: Callable[[ToolContext], Any] | None
    reconcile_delay: float
    redrive: Redrive | None


class PendingRequest(msgspec.Struct, kw_only=True):
    """A client's request in progress, and the outcome of its latest attempt.

    Attributes:
        request, reply, exception: Objects of the client library.
    """

    call: ToolContext
    request: Any
    reply: Any = None
    exception: Exception | None = None

    def record_exception(self, exception: Exception, attempt: HttpAttempt) -> ToolError:
        """Keep `exception` for the caller, and return its classification for the lifecycle."""
        self.exception = exception
        origin, _ = split_origin(self.call.arguments["url"])
        return attempt.classify_exception(exception, origin, self.call.masker)


class SessionRunner:
    """Owns the unlisted tool under which one session's or transport's requests are recorded.

    Args:
        invoke, invoke_async: Run one attempt, and enforce `call.time_limit`.
    """

    def __init__(
        self,
        runtime: Runtime,
        name: str,
        options: SessionOptions,
        identity: SessionIdentity,
        invoke: Callable[[ToolContext], Any],
        invoke_async: Callable[[ToolContext], Awaitable[Response]] | None = None,
    ) -> None:
        valid_options = SessionOptions.__annotations__
        if option := min(options.keys() - valid_options.keys(), default=None):
            suggestion = format_suggestion(option, valid_options)
            raise TypeError(f"a session or transport has no option {option!r}{suggestion}")
        self.engine = get_engine(runtime)
        options.setdefault("upstream", _get_upstream_name)
        self.tool = Tool(
            invoke,
            UNVALIDATED_PARAMETERS,
            invoke_async=invoke_async,
            enforces_timeout=True,
            remote=True,
            decode=lambda _: None,
            success_statuses=range(100, 400),
            get_effect=recording.get_effect,
            get_endpoint_key=_get_endpoint_key,
            get_write_target=create_client_target,
            name=name,
            effect="write",
            **options,
        )
        previous = self.engine.resolved_tools.get(name)
        group = previous and previous.tool.instances
        self._identity = identity
        self._group = group if isinstance(group, SessionGroup) else SessionGroup()
        self._group.add_member(identity)
        self.tool.instances = self._group
        self.engine.add(self.tool, listed=False)

    def create_call(self, recorded: RecordedRequest) -> Lifecycle:
        lifecycle = self.engine.create_call(self.tool, recorded.arguments)
        lifecycle.call.instance_digest = self._group.identify_sender(
            self._identity, recorded.secrets
        )
        # The header is for the upstream. A session must return its response, not a stored one.
        if idempotency_key := recording.get_idempotency_key(recorded.arguments):
            lifecycle.call.idempotency_key = idempotency_key
        if recorded.secrets:
            lifecycle.call.base_masker = _extend_masker(
                lifecycle.call.base_masker, *recorded.secrets
            )
        if "needs" in recorded.arguments and not lifecycle.call.scope:
            _cache_plain_snapshot(lifecycle.call, recorded.arguments)
        return lifecycle

    def find_replay_owner(self, call: ToolContext) -> Any:
        """Return the `owner` of the identity whose credentials the replay `call` must use."""
        # A forged saved call could send the credentials to any host.
        if call.replay_of is None:
            message = f"{call.tool_name} is a session, and cannot be called as a tool"
            raise create_rejection_error("unknown_tool", message)
        return self._group.require_instance(call)

    def link_resend(self, lifecycle: Lifecycle, failed_lifecycle: Lifecycle) -> None:
        """Record an unstarted call as a replay of a failed one, so that neither runs once more."""
        if failed_lifecycle.tool is not self.tool:
            return
        call = lifecycle.call
        call.replay_of = failed_lifecycle.call.replay_of or failed_lifecycle.call.id
        lease = failed_lifecycle.execution_lease
        if lease is None or call.effect == "read":
            return
        # During a store outage there is no record to share, and requiring one would fail the call.
        if not self.engine.store.durable or lease.get_reference().is_recorded:
            call.execution_id = lease.record_id

    def __deepcopy__(self, _memo: object) -> Self:
        return self

    def __reduce__(self) -> NoReturn:
        raise TypeError("a session or transport cannot be pickled: create one in each process")


def unwrap_reply(
    lifecycle: Lifecycle, pending: PendingRequest, not_sent_class: type[NetworkError]
) -> Any:
    """Return the last response, or raise the last exception, or `not_sent_class` if neither."""
    error = lifecycle.call.error
    # An enclosing tool call must not retry a failure that this call has already retried, so
    # the exception, or the response that `raise_for_status` would raise for, is marked.
    if pending.exception:
        if lifecycle.parent and error:
            error.__cause__ = None
            pending.exception.__cause__ = error
        raise pending.exception
    if pending.reply is not None:
        if lifecycle.parent and error:
            lifecycle.parent.nested_calls.mark_failure(pending.reply)
        return pending.reply
    assert error
    not_sent_error: Any = not_sent_class(
        error.message, code=error.code, retry_after=error.retry_after, maybe_executed=False
    )
    not_sent_error.request = pending.request
    raise not_sent_error from error


@lru_cache(maxsize=64)
def _extend_masker(masker: Masker, *credentials: str) -> Masker:
    """Consecutive requests usually have the same credentials."""
    return masker.with_values(credentials)


def _cache_plain_snapshot(call: ToolContext, arguments: dict[str, Any]) -> None:
    """Avoid the masker's slow path if only the credential names in `needs` would trigger it."""
    fields = dict(arguments)
    names = fields.pop("needs")
    snapshot = take_snapshot(fields, call.base_masker)
    if snapshot.encoded and not call.base_masker.values.find_spans(" ".join(names)):
        call.redacted_snapshot = Snapshot(arguments, msgspec.json.encode(arguments))


def _get_endpoint_key(call: ToolContext) -> str:
    return compute_endpoint_key(call.arguments["method"], call.arguments["url"])


def _get_upstream_name(call: ToolContext) -> str:
    return f"{call.tool_name} {split_origin(call.arguments['url'])[0]}"
