"""Selects the store in which a recorded call must be claimed before it is replayed."""

import math
from collections.abc import Iterator
from contextlib import suppress
from functools import cached_property

import msgspec

from fsm_tooluse._core.context import ExecutionReference
from fsm_tooluse._executions.execution import Execution
from fsm_tooluse._executions.idempotency import KEY_PREFIX
from fsm_tooluse._executions.log import ExecutionLog
from fsm_tooluse._log_reader.recorded_call import RecordedCall
from fsm_tooluse._policy.store import (
    IndexEntry,
    StoreUnavailableError,
    Table,
    get_value,
    swap_value,
)
from fsm_tooluse._runtime.engine import Engine
from fsm_tooluse._runtime.replay_outcomes import Skip
from fsm_tooluse._serialization.snapshot import take_snapshot
from fsm_tooluse.replay._history import History, Lineage, get_root_id, get_template

_MAX_UNRECORDED_KEY_AGE_SECONDS = 86400.0
_NAME_A_STORE = "name a durable store that every replay shares (--store)"

# In the state directory: the durable store that holds each claim which no log line locates.
_CLAIM_STORES: Table[str] = Table(
    "claim_stores.v1", str, "", get_index_entry=lambda _: IndexEntry("", 0.0, None)
)


class ReplayClaim(msgspec.Struct):
    """The execution record under which one lineage would be replayed.

    Attributes:
        uses_state_directory: Whether it is claimed there, as well as in the runtime's store.
        own_record_id: The id of the record in the runtime's store.
        execution: The record at planning time, if there is one.
        covers_first_call: Whether the record, and not the log, tells how the first call ended.
        doubt: Why this claim cannot prove that the call has not been replayed elsewhere.
    """

    record_id: str
    uses_state_directory: bool
    own_record_id: str = ""
    execution: Execution | None = None
    covers_first_call: bool = False
    doubt: Skip | None = None


class ClaimLocator:
    """A store's id is random and appears only in logs, so end-user input cannot name it."""

    def __init__(self, engine: Engine, history: History) -> None:
        self._history = history
        self._is_authenticated = engine.recorder.cipher is not None
        self._log = engine.executions.log
        self._state_directory = engine.executions.state_directory
        self._is_durable = engine.store.durable
        self._data_lost_at = self._log.get_data_loss_time()
        self._now = engine.clock.now()

    def locate_claim(self, lineage: Lineage, effect: str | None) -> ReplayClaim:
        """Return the claim for `lineage`, whose tool now has `effect`."""
        first_call = lineage[0]
        reference = next((call.execution for call in lineage if call.execution), None)
        record_id = reference.record_id if reference else get_root_id(first_call)
        store_id = reference.store_id if reference else None
        names_local_store = store_id is not None and store_id == self._local_store_id
        names_own_store = store_id is not None and store_id == self._log.store_id
        claim = ReplayClaim(record_id, names_local_store or not self._is_durable)

        # Release 0.1.0 kept its claims in the state directory if the runtime had no durable store.
        local_execution = self._local_log and self._local_log.get_execution(record_id)
        claim.uses_state_directory |= local_execution is not None
        claim.execution = self._log.get_execution(record_id)
        if not (claim.execution or self._is_durable):
            # In memory, a keyed call's record is filed under its key, which the line does not name.
            keyed = self._log.get_execution(self._log.get_record_id(record_id))
            claim.execution = keyed if keyed and keyed.call_id == record_id else None
        claim.own_record_id = claim.execution.record_id if claim.execution else record_id
        if local_execution and (claim.execution is None or local_execution.status != "failed"):
            claim.execution = local_execution
        if claim.execution:
            is_recorded = bool(reference and reference.is_recorded and not first_call.replay_of)
            claim.covers_first_call = (
                is_recorded and names_own_store
            ) or claim.execution.record.is_resolved

        if effect == "read":
            return claim
        if reference and store_id and not reference.is_local and not names_own_store:
            detail = f"its record is in store {store_id}, which is not this runtime's (--store)"
        elif effect == "write" and not (self._is_durable or names_local_store):
            cause = "another state directory" if store_id else "no store"
            detail = f"its log line names {cause}; {_NAME_A_STORE}"
        else:
            detail = self._explain_lost_record(claim, reference, first_call.ended)
            detail = detail or self._explain_other_claim(claim)
            detail = detail or self._explain_unknown_origin(get_template(lineage), claim)
        claim.doubt = Skip("unproven", detail, forceable=True) if detail else None
        return claim

    def record_claim_store(self, claim: ReplayClaim) -> None:
        """Remember where `claim` is, since a flushed store looks like one that was never used."""
        if claim.execution is None and not claim.uses_state_directory:
            with suppress(StoreUnavailableError):  # The file system may be read-only.
                store = self._state_directory.log.store
                store.update(_CLAIM_STORES, claim.record_id, swap_value, self._log.store_id)

    def iter_logs(self, claim: ReplayClaim) -> Iterator[ExecutionLog]:
        if self._is_durable:
            yield self._log
        if claim.uses_state_directory:
            yield self._state_directory.log

    def describe_stores(self, claim: ReplayClaim) -> str:
        """Name the stores that will hold `claim`, without creating any."""
        names = [repr(self._log.store)] if self._is_durable else []
        if claim.uses_state_directory:
            names.append(str(self._state_directory.path))
        return " and ".join(names)

    @cached_property
    def _local_log(self) -> ExecutionLog | None:
        return self._state_directory.log if self._state_directory.exists() else None

    @cached_property
    def _local_store_id(self) -> str | None:
        return self._local_log.store.get_identity().id if self._local_log else None

    @cached_property
    def _is_store_id_expected(self) -> bool:
        """Whether the application uses this store, so that each of its own lines names it."""
        history = self._history
        own_id = self._log.store_id if self._is_durable else self._local_store_id
        if own_id and own_id in history.find_store_ids():
            return True
        if history.call_filter.until < math.inf or not history.log.has_application_log:
            return False
        # A forged line may be the log's only failure. A store for replays begins with a claim.
        oldest = next(self._log.iter_executions(), None) if self._is_durable else None
        return oldest is not None and not oldest.record.is_permanent

    def _explain_other_claim(self, claim: ReplayClaim) -> str:
        if claim.execution or self._local_log is None:
            return ""
        store_id = self._local_log.store.update(_CLAIM_STORES, claim.record_id, get_value, None)
        if store_id in ("", self._log.store_id):
            return ""
        return f"an earlier replay claimed it in store {store_id}, which was flushed or replaced"

    def _explain_unknown_origin(self, call: RecordedCall, claim: ReplayClaim) -> str:
        """Return why the line of `call` may be end-user input, or "" if nothing suggests that."""
        own_id = self._log.store_id if self._is_durable else self._local_store_id
        store_id = call.execution.store_id if call.execution else None
        if self._is_authenticated or (store_id and store_id in (own_id, self._local_store_id)):
            return ""
        if claim.execution and not _matches_record(call, claim.execution):
            return "its log line differs from its execution record, so it may be end-user input"
        if claim.execution is None and self._is_store_id_expected:
            return (
                "its log line lacks the id of the application's store, so it may be end-user "
                "input; select lines from before this store was used with --until"
            )
        return ""

    def _explain_lost_record(
        self, claim: ReplayClaim, reference: ExecutionReference | None, failed_at: float
    ) -> str:
        execution = claim.execution
        is_keyed = claim.record_id.startswith(KEY_PREFIX)
        data_lost_at = self._data_lost_at or 0.0
        if execution and not (
            execution.status == "rejected" and execution.updated_at < data_lost_at
        ):
            is_reused = is_keyed and execution.created_at > failed_at + execution.record.key_ttl / 2
            return "its idempotency key has since been used for a new call" if is_reused else ""
        if execution is None and reference and reference.is_recorded and not reference.is_local:
            return "its execution record has expired or was lost, so it may have been replayed"
        if execution or failed_at < data_lost_at:
            return "the store has lost data since this call, so it may have been replayed"
        if is_keyed and self._now - failed_at > _MAX_UNRECORDED_KEY_AGE_SECONDS:
            return "a later call with its idempotency key may have succeeded and expired"
        return ""


def _matches_record(call: RecordedCall, execution: Execution) -> bool:
    """Whether the record has the tool of `call`, and each value that the log holds whole."""
    saved_call = execution.get_readable_call()
    if saved_call is None or not isinstance(call.arguments, dict):
        return call.tool == execution.tool
    saved = take_snapshot({"arguments": saved_call.raw_arguments, "scope": saved_call.scope}).value
    gap_paths = {path[:2] for _, path in call.gaps}
    return call.tool == execution.tool and all(
        (part, name) in gap_paths or saved[part].get(name) == value
        for part, values in (("arguments", call.arguments), ("scope", call.scope or {}))
        for name, value in values.items()
    )
