"""Asks a tool's `reconcile` whether a write executed.

The question is an ordinary read call, so it has a timeout, is logged, and runs on either driver.

A found result must pass the tool's result contract. With a `reconcile_delay` of 0, None lets the
call itself retry. The delay of a timed-out sync function starts when its thread ends. After a
crash, it starts at the lease's expiry or the first pass, whichever is earlier. With
`single_request`, None also covers the tool's one nested call. The caller of a session or a
transport still gets the client's exception.
"""

import copy
import inspect
import logging
from collections.abc import Callable, Mapping
from typing import Any, Literal, NamedTuple

from fsm_tooluse._core.context import ToolContext
from fsm_tooluse._core.errors import ToolError
from fsm_tooluse._journal.application_log import log_notice
from fsm_tooluse._runtime.lifecycle import Lifecycle
from fsm_tooluse._serialization.snapshot import to_safe_text
from fsm_tooluse._tools.lookup import Lookup
from fsm_tooluse._tools.parameters import UNVALIDATED_PARAMETERS
from fsm_tooluse._tools.tool import Tool

# A caller is waiting for its write's outcome, and a redrive can ask again later.
_INLINE_DEADLINE_SECONDS = 5.0


class LookupOutcome(NamedTuple):
    """`result` is set if the write was found, and `cause` if the lookup proved nothing."""

    kind: Literal["found", "not_found", "unknown"]
    result: Any = None
    cause: str | None = None


class Reconciler:
    def __init__(self, create_call: Callable[..., Lifecycle], tools: Mapping[str, Tool]) -> None:
        self._create_call = create_call
        self._tools = tools

    def create_lookup(self, tool: Tool, call: ToolContext, deadline: float | None) -> Lifecycle:
        """Create the read that asks about `call`. Raise ValueError or ToolError if it cannot."""
        reconcile = tool.reconcile
        assert reconcile
        if isinstance(reconcile, Lookup):
            read_tool = self._get_read_tool(reconcile)
            parameters = read_tool.schema.get("properties", {})
            arguments = reconcile.select_arguments(call.arguments, parameters)
        else:
            arguments = {}
            read_tool = Tool(
                lambda _: reconcile(call),
                UNVALIDATED_PARAMETERS,
                is_async=inspect.iscoroutinefunction(reconcile),
                name=f"{tool.name}:reconcile",
                effect="read",
                timeout=tool.timeout,
                retry=None,
                breaker=None,
            )
        lookup = self._create_call(read_tool, arguments, deadline, None, call.scope)
        if tool.instances and read_tool.instances:
            # Another instance could ask another account, which has no trace of the write.
            lookup.call.instance = call.instance
            if call.instance is None:
                lookup.call.instance = tool.instances.require_instance(call)
            read_tool.instances.inherit_instance(lookup.call)
        lookup.call.parent_id = call.id
        lookup.call.base_masker = lookup.call.base_masker.merge(call.masker).merge(tool.masker)
        return lookup

    def begin_inline_lookup(self, lifecycle: Lifecycle) -> Lifecycle | None:
        """Begin the `Reconcile` command. If there is a lookup, drive it and then finish it."""
        deadline = _INLINE_DEADLINE_SECONDS
        if lifecycle.call.deadline is not None:
            deadline = min(deadline, max(lifecycle.get_time_left(lifecycle.get_time()), 0))
        try:
            return self.create_lookup(lifecycle.tool, lifecycle.call, deadline)
        except (ToolError, ValueError) as error:
            _report_outcome(lifecycle, LookupOutcome("unknown", cause=str(error)))
            return None

    def finish_inline_lookup(self, lifecycle: Lifecycle, lookup: Lifecycle) -> None:
        _report_outcome(lifecycle, parse_lookup(lifecycle.tool, lifecycle.call, lookup.call))

    def _get_read_tool(self, lookup: Lookup) -> Tool:
        lookup.validate_tool(self._tools)
        # A fallback or a cached result would not show the upstream's current state.
        read_tool = copy.copy(self._tools[lookup.tool])
        read_tool.fallback = ()
        read_tool.redrive = None
        return read_tool


def parse_lookup(tool: Tool, call: ToolContext, lookup_call: ToolContext) -> LookupOutcome:
    """Interpret the finished `lookup_call` about `call`, and apply the tool's result contract."""
    reconcile = tool.reconcile
    call.register_secrets(lookup_call.masker.credentials, lookup_call.masker.values)
    if error := lookup_call.error:
        if isinstance(reconcile, Lookup) and error.status == 404:
            return LookupOutcome("not_found")
        return LookupOutcome("unknown", cause=error.message)
    result = lookup_call.result
    try:
        if isinstance(reconcile, Lookup):
            result = reconcile.select_match(result)
        if result is None:
            return LookupOutcome("not_found")
        if result is False or (isinstance(result, list | tuple) and not result):
            raise ValueError(f"reconcile returned {result!r}; return None if there is no match")
        return LookupOutcome("found", tool.contract.apply(result) if tool.contract else result)
    except (ToolError, ValueError) as cause:
        message = cause.message if isinstance(cause, ToolError) else str(cause)
        return LookupOutcome("unknown", cause=to_safe_text(message, call.masker, 500))


def _report_outcome(lifecycle: Lifecycle, outcome: LookupOutcome) -> None:
    if outcome.kind == "found":
        lifecycle.handle_reconciled_result(outcome.result)
        return
    if outcome.cause:
        call_id = lifecycle.call.id
        log_notice(logging.WARNING, "reconcile_failed", call_id=call_id, cause=outcome.cause)
    lifecycle.handle_unconfirmed_write(is_absent=outcome.kind == "not_found")
