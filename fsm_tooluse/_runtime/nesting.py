"""What a call must know about the calls that its tool makes, before it is retried."""

import math
import os
from contextlib import suppress
from contextvars import ContextVar
from typing import Any, Literal, Self

import msgspec

from fsm_tooluse._core.classification import is_standalone, iter_classified_exceptions
from fsm_tooluse._core.context import ToolContext
from fsm_tooluse._core.current_call import get_running_call, running_call
from fsm_tooluse._core.errors import ToolError
from fsm_tooluse._redaction import Masker
from fsm_tooluse._serialization.snapshot import find_named_credentials, find_secrets
from fsm_tooluse._serialization.structure import SCALAR_TYPES

# A tool may make any number of calls, and one tracked write forbids a retry as surely as many.
_MAX_TRACKED_CALLS = 2000
# Each request may carry a new signature. Beyond this count, only echoed credentials are kept.
_MAX_CREDENTIALS = 64
# A result is searched for credentials as far as the journal would record it.
_MAX_SEARCHED_RESULT_BYTES = 64 * 1024
_FAILURE_ATTRIBUTE = "_fsm_tooluse_failure"


class NestedCallTracker(msgspec.Struct):
    """The calls nested in one call.

    Attributes:
        write_ids: The nested calls, at any depth, whose side effect a retry would repeat.
        held_ids: The nested calls, at any depth, that were held for approval, in order.
        failure_markers: Identify the errors and responses of this attempt's failed nested calls.
        credential_count: How many credentials nested calls have propagated.
    """

    write_ids: set[str] = set()
    held_ids: dict[str, None] = {}
    failure_markers: tuple[tuple[str, int], ...] = ()
    credential_count: int = 0

    def track_effect(self, nested_call: ToolContext) -> None:
        """Record whether `nested_call` may have executed, or may yet be approved."""
        if nested_call.awaiting_approval and len(self.held_ids) < _MAX_TRACKED_CALLS:
            self.held_ids[nested_call.id] = None
        if is_repeatable(nested_call):
            return
        if not (nested_call.maybe_executed or nested_call.awaiting_approval):
            self.write_ids.discard(nested_call.id)
        elif len(self.write_ids) < _MAX_TRACKED_CALLS:
            self.write_ids.add(nested_call.id)

    def propagate_secrets(self, parent: ToolContext, nested_masker: Masker, output: Any) -> None:
        """Register with `parent` a nested call's credentials, and its secrets found in `output`."""
        if not nested_masker.values:
            return
        credentials = parent.masker.credentials.find_missing(nested_masker.credentials)
        other_secrets = parent.masker.values.find_missing(nested_masker.values) - credentials
        if credentials and self.credential_count < _MAX_CREDENTIALS:
            self.credential_count += len(credentials)
            parent.register_secrets(credentials, ())
            credentials = frozenset()
        if credentials or other_secrets:
            found = find_secrets(output, Masker((), credentials, other_secrets))
            parent.register_secrets(found.credentials, found.values)

    def propagate_outputs(self, parent: ToolContext, nested_call: ToolContext) -> None:
        """Register with `parent` the secrets in the result and the response of `nested_call`."""
        masker = nested_call.masker
        result = nested_call.result
        body = nested_call.response.body if nested_call.response else None
        self.propagate_secrets(parent, masker, [result, body])
        # A session's request has no result: its caller parses the body.
        is_searchable = result is None and body and len(body) <= _MAX_SEARCHED_RESULT_BYTES
        if body and is_searchable and masker.may_contain_secret(body.decode(errors="replace")):
            with suppress(ValueError, RecursionError):
                result = msgspec.json.decode(body)
        _register_result_credentials(parent, masker, result)

    def mark_failure(self, *failures: object) -> None:
        """Mark errors or responses. They are not retained, since tracebacks hold frame locals."""
        present = [failure for failure in failures if failure is not None]
        for failure in present:
            vars(failure).setdefault(_FAILURE_ATTRIBUTE, os.urandom(8).hex())
        recent_markers = self.failure_markers[-_MAX_TRACKED_CALLS:]
        self.failure_markers = (*recent_markers, *map(_get_failure_marker, present))

    def clear_failures(self) -> None:
        self.failure_markers = ()

    def is_marked_failure(self, failure: object) -> bool:
        """Whether `failure` is the error or the response of a failed nested call."""
        return _get_failure_marker(failure) in self.failure_markers

    def is_nested_failure(self, exception: BaseException, tool_name: str) -> bool:
        """Whether `exception` comes from a nested call, and not from `tool_name` itself."""
        if is_standalone(exception):
            return False  # A marker and a tool name are instance attributes.
        for cause in iter_classified_exceptions(exception):
            candidates = (cause, vars(cause).get("response")) if self.failure_markers else ()
            if any(map(self.is_marked_failure, candidates)):
                return True
            # A call in a thread with no inherited context is known only by its error's tool name.
            if isinstance(cause, ToolError) and cause.tool_name not in (None, tool_name):
                return True
        return False


def _register_result_credentials(parent: ToolContext, nested_masker: Masker, result: Any) -> None:
    """Mask by value a result's `access_token`, which `parent` may pass on under any name."""
    if type(result) not in SCALAR_TYPES and (
        found := find_named_credentials(result, nested_masker.names, _MAX_SEARCHED_RESULT_BYTES)
    ):
        parent.register_secrets((), found)


def _get_failure_marker(failure: object) -> tuple[str, int]:
    # An id alone may be reused, and an attribute alone may have been copied.
    return getattr(failure, "__dict__", {}).get(_FAILURE_ATTRIBUTE, ""), id(failure)


class AttemptDeadline(msgspec.Struct):
    """The time by which the calls nested in an attempt must begin.

    It stops applying once it is met. If it is missed, it applies for ever to the writes of that
    attempt's threads and tasks, which would otherwise run beside the next attempt.

    Attributes:
        retry: For a retry, which has a deadline even without a limit: its call's id and its number.
    """

    expires_at: float
    parent: AttemptDeadline | None
    state: Literal["running", "met", "missed"] = "running"
    retry: tuple[str, int] | None = None

    @classmethod
    def nest(cls, parent: AttemptDeadline | None, expires_at: float) -> Self:
        # Without pruning, a tool that schedules its own next call would build an endless chain.
        while parent and parent.state == "met":
            parent = parent.parent
        return cls(expires_at, parent)

    def get_expiry(self, nested_call: ToolContext) -> float:
        """Return the time by which `nested_call` must begin, under the whole chain."""
        expiry = math.inf
        deadline: AttemptDeadline | None = self
        while deadline:
            forbids_write = deadline.state == "missed" and not is_repeatable(nested_call)
            if deadline.state == "running" or forbids_write:
                expiry = min(expiry, deadline.expires_at)
            deadline = deadline.parent
        return expiry


running_deadline: ContextVar[AttemptDeadline | None] = ContextVar(
    "fsm_tooluse.deadline", default=None
)


def get_attempt_number(call: ToolContext) -> int:
    """Return the number of the attempt of `call` that started this task or thread."""
    deadline = running_deadline.get()
    return deadline.retry[1] if deadline and deadline.retry and deadline.retry[0] == call.id else 1


def propagate_secrets_to_parent(masker: Masker, result: Any) -> None:
    """Register with the running call the secrets in a result that no nested call produced."""
    if (parent := running_call.get()) and parent.lifecycle:
        parent.lifecycle.nested_calls.propagate_secrets(parent, masker, result)
        _register_result_credentials(parent, masker, result)


def report_held_call(held_call: ToolContext) -> None:
    """Notify the running call and its ancestors of a call that their earlier call held."""
    if (parent := get_running_call()) and parent.lifecycle:
        for ancestor in parent.lifecycle, *parent.lifecycle.iter_ancestors():
            ancestor.nested_calls.track_effect(held_call)


def is_repeatable(nested_call: ToolContext) -> bool:
    """Whether it is harmless for a retry of the parent to make `nested_call` again."""
    if nested_call.effect == "idempotent":
        return bool(get_caller_key(nested_call))
    return nested_call.effect == "read"


def get_caller_key(call: ToolContext) -> str | None:
    """Return the idempotency key, unless it was generated for this call or the one it replays."""
    key = call.idempotency_key
    return None if key is None or key.startswith((call.id, call.replay_of or call.id)) else key
