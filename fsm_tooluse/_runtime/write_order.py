"""Remembers the newest write to a target, so that an older one is not replayed over it.

A log may hold only errors, so this is kept in the store that arbitrates replays: the durable store,
or else the state directory. In the state directory, only a target with a failed call has a row.
It also has a marker file, so that a successful write to any other target needs no query.
"""

from contextlib import suppress
from typing import NamedTuple

import msgspec
from msgspec import field

from fsm_tooluse._core.context import ToolContext
from fsm_tooluse._core.states import ToolState
from fsm_tooluse._policy.store import Store, StoreUnavailableError, Table, get_value
from fsm_tooluse._runtime.execution_coordinator import ExecutionCoordinator
from fsm_tooluse._runtime.lifecycle import Lifecycle
from fsm_tooluse._runtime.replay_outcomes import Skip
from fsm_tooluse._tools.tool import Tool, WriteTarget


class _Write(msgspec.Struct, frozen=True):
    """The first call of an operation, and its start time. Empty if no call supersedes others."""

    call_id: str = field(name="call_id", default="")
    requested_at: float = field(name="requested_at", default=0.0)
    has_succeeded: bool = field(name="has_succeeded", default=False)


class WriteUpdate(NamedTuple):
    key: str
    write: _Write
    creates_row: bool


_NEWEST_WRITES: Table[_Write | None] = Table(
    "newest_writes.v1", _Write, None, lifetime=90 * 86400, synced=False
)


def get_write_target(tool: Tool, call: ToolContext) -> WriteTarget | None:
    """Return the target of the validated `call`, or None if it is a read or has none."""
    if tool.get_write_target and call.effect != "read":
        # A request that cannot be built is never sent, and its attempt reports why.
        with suppress(Exception):
            return tool.get_write_target(call)
    return None


def plan_write_updates(executions: ExecutionCoordinator, lifecycle: Lifecycle) -> list[WriteUpdate]:
    """Return what to record of a call that has ended. It uses no store, so it does not block."""
    call = lifecycle.call
    has_run = call.done and call.upstream and not call.duplicate_of
    if not (has_run and (target := get_write_target(lifecycle.tool, call))):
        return []
    is_durable = executions.log.store.durable
    has_failed = call.error is not None
    may_be_replayed = has_failed and not call.unsafe_to_repeat
    updates = []
    if target.key:
        # Repeatable calls that failed are all replayed, in order.
        write = _Write() if may_be_replayed and target.is_repeatable else _describe_write(call)
        # In a durable store, a call that crashed can be redriven, and has recorded no failure.
        creates_row = has_failed or (target.is_repeatable and is_durable)
        updates.append(WriteUpdate(target.key, write, creates_row))
    if target.modified_key and not may_be_replayed:
        updates.append(WriteUpdate(target.modified_key, _describe_write(call), False))
    has_marker = executions.state_directory.has_marker
    return [each for each in updates if is_durable or each.creates_row or has_marker(each.key)]


def apply_write_updates(executions: ExecutionCoordinator, updates: list[WriteUpdate]) -> None:
    with suppress(StoreUnavailableError):
        for update in updates:
            if store := _find_store(executions, creates_store=update.creates_row):
                if update.creates_row and not executions.log.store.durable:
                    executions.state_directory.create_marker(update.key)
                store.update(_NEWEST_WRITES, update.key, _keep_newest, update)


def find_superseded_skip(executions: ExecutionCoordinator, lifecycle: Lifecycle) -> Skip | None:
    """Return why the validated replay or redrive `lifecycle` must not run, if it is outdated."""
    target = get_write_target(lifecycle.tool, lifecycle.call)
    if not (target and target.key and (store := _find_store(executions, creates_store=False))):
        return None
    own = _describe_write(lifecycle.call)
    newest = store.update(_NEWEST_WRITES, target.key, get_value, None)
    if newest is None or newest.requested_at < own.requested_at:
        return None
    if newest.call_id == own.call_id:
        return Skip("done", "it was sent again, and succeeded") if newest.has_succeeded else None
    relation = "wrote to the same resource" if target.is_repeatable else "is the same request"
    return Skip("superseded", f"the later call {newest.call_id} {relation}", forceable=True)


def _describe_write(call: ToolContext) -> _Write:
    requested_at = call.requested_at or call.history[0].ts
    return _Write(call.replay_of or call.id, requested_at, call.state is ToolState.SUCCESS)


def _find_store(executions: ExecutionCoordinator, *, creates_store: bool) -> Store | None:
    if executions.log.store.durable:
        return executions.log.store
    state_directory = executions.state_directory
    return state_directory.log.store if creates_store or state_directory.exists() else None


def _keep_newest(
    newest: _Write | None, update: WriteUpdate, _now: float
) -> tuple[_Write | None, None]:
    _, write, creates_row = update
    if newest is None:
        return write if creates_row else None, None
    return write if write.requested_at >= newest.requested_at and write != newest else newest, None
