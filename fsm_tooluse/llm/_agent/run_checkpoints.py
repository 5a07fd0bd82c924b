"""Stores a run's progress under a lease, so that one process at a time continues it.

A turn is stored before its calls run. After a crash the turn is executed again, and the execution
log answers for each call that had started. A process that has lost the lease cannot store its
next turn, and so runs none of that turn's calls.
"""

import dataclasses
import time
from contextlib import suppress

import msgspec
from msgspec import field
from msgspec.structs import replace

from fsm_tooluse._core.errors import create_rejection_error
from fsm_tooluse._executions.heartbeat import HEARTBEAT
from fsm_tooluse._executions.lease_owner import LeaseOwner, create_lease_owner
from fsm_tooluse._executions.reducers import LEASE_SECONDS
from fsm_tooluse._policy.store import (
    IndexEntry,
    Store,
    StoreUnavailableError,
    Table,
    get_value,
    swap_value,
)
from fsm_tooluse.llm._agent.run import RESUMABLE_STOP_REASONS, Run
from fsm_tooluse.llm._agent.run_secrets import mask_run

_RETENTION_SECONDS = 90 * 86400.0
_UNNAMED_RETENTION_SECONDS = 7 * 86400.0
_STOPPED_RUN_RETENTION_SECONDS = 86400.0


class RunCheckpoint(msgspec.Struct, frozen=True, omit_defaults=True):
    """The stored state of one run.

    Attributes:
        ticket: The ticket of the copies that may resume it.
        input_digest: For a caller's `run_id`: the digest of the first messages.
        saved_run: The run, if it is serializable and must last as long as the checkpoint.
        stop_reason: None while it runs, and after a crash or an interruption.
    """

    ticket: str = field(name="ticket")
    conversation_id: str = field(name="conversation")
    input_digest: str | None = field(name="input_digest", default=None)
    saved_run: str | None = field(name="run", default=None)
    stop_reason: str | None = field(name="stop_reason", default=None)
    owner: LeaseOwner | None = field(name="owner", default=None)
    updated_at: float = field(name="updated_at", default=0.0)

    @property
    def has_ended(self) -> bool:
        return self.stop_reason not in (None, *RESUMABLE_STOP_REASONS)

    def is_leased(self, now: float) -> bool:
        is_alive = self.owner.is_alive() if self.owner else False
        return now < self.updated_at + LEASE_SECONDS if is_alive is None else is_alive


type _Checkpoint = RunCheckpoint | None


def _get_index_entry(checkpoint: _Checkpoint) -> IndexEntry:
    assert checkpoint
    is_resumable_stop = checkpoint.stop_reason in RESUMABLE_STOP_REASONS
    is_disposable = checkpoint.input_digest is None and not is_resumable_stop
    lifetime = _UNNAMED_RETENTION_SECONDS if is_disposable else _RETENTION_SECONDS
    return IndexEntry(checkpoint.stop_reason or "running", checkpoint.updated_at, lifetime)


_CHECKPOINTS: Table[_Checkpoint] = Table(
    "agent_runs.v1", RunCheckpoint, None, capacity=100_000, get_index_entry=_get_index_entry
)
# A running run's new checkpoint holds all that its previous one did.
_RUNNING_CHECKPOINTS = dataclasses.replace(_CHECKPOINTS, is_erasure_urgent=False)
# The ticket and JSON of a stopped run that expires before its checkpoint, which has no messages.
_STOPPED_RUNS: Table[tuple[str, str] | None] = Table(
    "agent_stopped_runs.v1",
    tuple[str, str],
    None,
    lifetime=_STOPPED_RUN_RETENTION_SECONDS,
    capacity=1_000,
)
# Release 0.1.0 stored only a single-use ticket for each resumable run.
TICKETS: Table[bool] = Table("run_tickets.v1", bool, False, lifetime=90 * 86400, capacity=100_000)


def load_checkpoint(store: Store, run_id: str) -> _Checkpoint:
    return store.update(_CHECKPOINTS, run_id, get_value, None)


def load_saved_run(store: Store, run_id: str, checkpoint: RunCheckpoint) -> str | None:
    """Return the JSON of the run at `checkpoint`, or None if it was not stored or has expired."""
    if checkpoint.saved_run:
        return checkpoint.saved_run
    stopped_run = store.update(_STOPPED_RUNS, run_id, get_value, None)
    return stopped_run[1] if stopped_run and stopped_run[0] == checkpoint.ticket else None


class RunLease:
    """One process's hold on a run's checkpoint. Its methods raise StoreUnavailableError.

    Attributes:
        is_used: Whether a checkpoint may have been stored under this lease.
    """

    def __init__(self, store: Store, run_id: str, input_digest: str | None = None) -> None:
        self.is_used = False
        self._store = store
        self._run_id = run_id
        self._input_digest = input_digest
        self._owner = create_lease_owner()
        self._renewed_at = 0.0

    def acquire(self, run: Run, expected: _Checkpoint) -> None:
        """Replace the checkpoint `expected`. Raise ToolError if it has changed or is leased."""
        if not self._store_run(run, expected):
            message = f"run {self._run_id} has been resumed already, and is running"
            raise create_rejection_error("not_pending", message)

    def save(self, run: Run) -> None:
        """Store `run`, and end the lease if it has stopped. Raise ToolError if it is lost."""
        if not self._store_run(run, None):
            message = f"another process has taken over run {self._run_id}"
            raise create_rejection_error("claim_lost", message)

    def release(self) -> None:
        """End the lease and keep the last checkpoint, as a crash would."""
        HEARTBEAT.remove(self._owner.token)
        with suppress(StoreUnavailableError):
            self._set_owner(None)

    def renew(self) -> None:
        if time.monotonic() - self._renewed_at > LEASE_SECONDS / 4:
            self._set_owner(self._owner)
            self._renewed_at = time.monotonic()

    def _store_run(self, run: Run, expected: _Checkpoint) -> bool:
        state = run._state
        new = RunCheckpoint(
            state.ticket,
            state.conversation_id,
            self._input_digest,
            stop_reason=run.stop_reason,
            owner=None if run.stop_reason else self._owner,
        )
        is_named = self._input_digest is not None
        with suppress(TypeError):  # A copy of the run can still resume it.
            if run.stop_reason in (None, "held") or (is_named and not new.has_ended):
                new = replace(new, saved_run=run.to_json())
            elif not new.has_ended:
                self._save_stopped_run((state.ticket, run.to_json()))
            elif is_named and self._store.durable:
                # A caller that crashed before it received the run can still get it by id.
                self._save_stopped_run((state.ticket, mask_run(run).to_json()))

        def store_run(stored: _Checkpoint, _event: None, now: float) -> tuple[_Checkpoint, bool]:
            if stored is None:
                is_allowed = expected is None
            else:
                is_free = stored == expected and not stored.is_leased(now)
                is_allowed = is_free or stored.owner == self._owner
            return (replace(new, updated_at=now), True) if is_allowed else (stored, False)

        self.is_used = True
        self._renewed_at = time.monotonic()
        if new.owner:
            HEARTBEAT.add(self._owner.token, self)
        else:
            HEARTBEAT.remove(self._owner.token)
        table = _CHECKPOINTS if run.stop_reason else _RUNNING_CHECKPOINTS
        return self._store.update(table, self._run_id, store_run, None)

    def _save_stopped_run(self, stopped_run: tuple[str, str]) -> None:
        # The heartbeat must end even if this write fails, so that the lease can expire.
        HEARTBEAT.remove(self._owner.token)
        self._store.update(_STOPPED_RUNS, self._run_id, swap_value, stopped_run)

    def _set_owner(self, owner: LeaseOwner | None) -> None:
        def set_owner(stored: _Checkpoint, _event: None, now: float) -> tuple[_Checkpoint, None]:
            if stored is None or stored.owner != self._owner:
                return stored, None
            return replace(stored, owner=owner, updated_at=now), None

        self._store.update(_RUNNING_CHECKPOINTS, self._run_id, set_owner, None)
