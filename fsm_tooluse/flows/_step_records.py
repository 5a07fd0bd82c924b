"""The checkpoints of a run's steps. Every stored field has an explicit name."""

import dataclasses
from typing import Any, Literal

from msgspec import Struct, field
from msgspec.structs import replace

from fsm_tooluse._core.context import ToolContext
from fsm_tooluse._core.states import ToolState
from fsm_tooluse._policy.store import Store, Table, get_value
from fsm_tooluse._redaction import DEFAULT_MASKER, Masker
from fsm_tooluse._serialization.snapshot import find_secrets
from fsm_tooluse.flows._run_store import TTL_SECONDS, RunManifest, try_serialize

type RecordStatus = Literal["unknown", "success", "failure", "held", "unsafe"]


class StepRecord(Struct, frozen=True, omit_defaults=True):
    """The checkpoint of one step.

    Attributes:
        status: "unsafe" means that the step failed, and a write may have executed.
        output: The serialized output. None if there is none, or it is not serializable.
        secrets: The values in the output that its call masked in logs.
        credentials: The subset of `secrets` that is also hidden from models.
        fingerprint: That of a read's arguments, if they may differ on resume.
        execution: Until the step succeeds, the id and the first call of the execution record that
            it ran under. It reveals that the record has since expired or been replaced.
    """

    status: RecordStatus = field(default="unknown", name="status")
    output: str | None = field(default=None, name="output")
    held_call_id: str | None = field(default=None, name="call_id")
    secrets: tuple[str, ...] = field(default=(), name="secrets")
    credentials: tuple[str, ...] = field(default=(), name="credentials")
    fingerprint: str = field(default="", name="asked")
    has_written: bool = field(default=False, name="wrote")
    was_approved: bool = field(default=False, name="approved")
    execution: tuple[str, str] | None = field(default=None, name="execution")

    @classmethod
    def from_call(cls, call: ToolContext, fingerprint: str) -> StepRecord:
        if call.awaiting_approval:
            return cls("held", held_call_id=call.id, fingerprint=fingerprint)
        if call.state is not ToolState.SUCCESS:
            return cls("unsafe" if call.unsafe_to_repeat else "failure", fingerprint=fingerprint)
        return replace(
            cls.from_output(call.result, call.masker),
            fingerprint=fingerprint,
            has_written=call.unsafe_to_repeat,
            was_approved=any(transition.trigger == "ask" for transition in call.history),
        )

    @classmethod
    def from_output(cls, output: Any, masker: Masker | None) -> StepRecord:
        detected = find_secrets(output, masker or DEFAULT_MASKER)
        secrets = tuple(sorted(detected.values))
        credentials = tuple(sorted(detected.credentials))
        return cls("success", try_serialize(output), secrets=secrets, credentials=credentials)


_STEP_RECORDS = Table(
    "run_steps.v1", StepRecord, StepRecord(), TTL_SECONDS, capacity=200_000, is_erasure_urgent=False
)
_UNSYNCED_STEP_RECORDS = dataclasses.replace(_STEP_RECORDS, synced=False)
_ERASED_STEP_RECORDS = dataclasses.replace(_UNSYNCED_STEP_RECORDS, is_erasure_urgent=True)


class StepRecordStore:
    """The step records of one run. Every method may raise StoreUnavailableError."""

    def __init__(self, store: Store, manifest: RunManifest) -> None:
        self._store = store
        self._prefix = f"{manifest.call_id_seed}/"

    def get(self, name: str) -> StepRecord:
        return self._store.update(_STEP_RECORDS, self._prefix + name, get_value, None)

    def put(self, name: str, record: StepRecord, replacing: StepRecord | None = None) -> StepRecord:
        """Store `record` unless a success other than `replacing` exists. Return the stored record.

        The first success wins, so concurrent resumes use the same outputs and branches.
        """
        return self._store.update(_STEP_RECORDS, self._prefix + name, _put, (record, replacing))

    def put_execution(self, name: str, record_id: str, first_call_id: str) -> None:
        """Point the step at its execution record, which is already synced."""
        record = StepRecord(execution=(record_id, first_call_id))
        self._store.update(_UNSYNCED_STEP_RECORDS, self._prefix + name, _put, (record, None))

    def put_if_unknown(self, name: str, record: StepRecord) -> None:
        def put_record(old: StepRecord, _: None, _now: float) -> tuple[StepRecord, None]:
            return record if old == StepRecord() else old, None

        self._store.update(_STEP_RECORDS, self._prefix + name, put_record, None)

    def erase_output(self, name: str, *, only_if_repeatable: bool) -> None:
        def erase(old: StepRecord, _: None, _now: float) -> tuple[StepRecord, None]:
            is_needed = only_if_repeatable and (old.has_written or old.was_approved)
            if old.output is None or is_needed:
                return old, None
            return replace(old, output=None, secrets=(), credentials=()), None

        self._store.update(_ERASED_STEP_RECORDS, self._prefix + name, erase, None)

    def put_item_write(self, item_name: str, fingerprint: str) -> None:
        """Record a loop item's nested write by its arguments: its index may differ on resume."""
        if fingerprint and "#" in item_name:
            self.put(_get_item_key(item_name, fingerprint), StepRecord("unsafe"))

    def has_item_write(self, item_name: str, fingerprint: str) -> bool:
        return self.get(_get_item_key(item_name, fingerprint)).status == "unsafe"


def _put(
    old: StepRecord, event: tuple[StepRecord, StepRecord | None], _now: float
) -> tuple[StepRecord, StepRecord]:
    record, replacing = event
    if old.status == "success" and old != replacing:
        return old, old
    if record.status != "success" and record.execution is None:
        record = replace(record, execution=old.execution)
    return record, record


def _get_item_key(item_name: str, fingerprint: str) -> str:
    return f"{item_name.partition('#')[0]}#={fingerprint}"
