"""The stored formats of runs.

Until a run succeeds, values are stored unmasked and untruncated, as held calls are. A journal's
copies are neither, so they are never read back. Every stored field has an explicit name: changing
one requires a new version in the table's name.
"""

import hashlib
import os
from contextlib import suppress
from typing import Any, Literal

from msgspec import Struct, field
from msgspec.structs import fields, replace

from fsm_tooluse._policy.store import Store, StoreUnavailableError, Table, get_value, require_store
from fsm_tooluse._serialization import lossless
from fsm_tooluse.flows._errors import FlowError
from fsm_tooluse.flows._results import FlowRun

RESUMABLE_DAYS = 30
# Exceeds RESUMABLE_DAYS, so that no record of a resumable run expires.
TTL_SECONDS = (RESUMABLE_DAYS + 1) * 86400

type RunStatus = Literal["running", "success", "failure", "held"]


class RunManifest(Struct, frozen=True, eq=False):
    """The inputs of a run, from which any process derives the same call ids and keys.

    `is_erased` means that the run has succeeded, and `user_input` and `scope` are no longer stored.
    """

    id: str = field(name="id")
    started_at: float = field(name="at")
    flow_source: Any = field(name="flow")
    user_input: Any = field(name="user_input")
    scope: dict[str, Any] | None = field(name="scope")
    call_id_seed: str = field(name="seed")
    idempotency_key_seed: str = field(name="key_seed")
    is_legacy: bool = field(name="legacy")
    is_erased: bool = field(name="erased", default=False)

    def derive_root_id(self, step_name: str) -> str:
        """Return the id of the step's first call, which is also the id of its execution record."""
        return _derive_id(self.call_id_seed, step_name)

    def derive_idempotency_key(self, step_name: str) -> str:
        return _derive_id(self.idempotency_key_seed, step_name)


class SavedRun(Struct, frozen=True):
    """The summary of a stored run.

    Attributes:
        name: The flow's name, if any.
        started: A Unix timestamp.
        status: The latest outcome. It remains "running" if the process was killed.
    """

    id: str = field(name="id")
    name: str | None = field(name="name")
    started: float = field(name="started")
    status: RunStatus = field(default="running", name="status")


class RunProvenance(Struct, frozen=True):
    """What is known about a run that was resumed from a `FlowRun` of another store.

    Attributes:
        is_mirrored: It ran with a memory store, so its steps are claimed in the state directory.
        is_incomplete: It ran with another durable store, or this one before it was emptied, so a
            step without a record may have run.
    """

    is_mirrored: bool = field(default=False, name="mirrored")
    is_incomplete: bool = field(default=False, name="incomplete")


_RUNS: Table[SavedRun | None] = Table("runs.v1", SavedRun, None, TTL_SECONDS, capacity=10_000)
_MANIFESTS = Table("run_starts.v1", str, "", TTL_SECONDS)
_PROVENANCE = Table(
    "run_provenance.v1", RunProvenance, RunProvenance(), TTL_SECONDS, capacity=10_000
)
_MANIFEST_FIELDS = fields(RunManifest)
# Reserves the id of a run whose manifest is not serializable.
_UNSERIALIZABLE = "null"


def generate_run_id() -> str:
    """The prefix distinguishes a run from a call when either is a `parent_id` in a log."""
    return f"flow-{os.urandom(12).hex()}"


def try_serialize(value: Any) -> str | None:
    try:
        return lossless.dumps(value)
    except Exception:
        return None


def save_manifest(store: Store, manifest: RunManifest, flow_name: str | None) -> bool:
    """Store a run unless its id exists. Return False if a durable store already has the id."""
    text = _serialize_manifest(manifest) if store.durable else _UNSERIALIZABLE
    summary = SavedRun(manifest.id, flow_name, manifest.started_at)
    with require_store():
        # One update reserves the id and stores the manifest, so a crash cannot separate the two.
        exists = store.durable and store.update(_MANIFESTS, manifest.id, _insert_if_absent, text)
        store.update(_RUNS, manifest.id, _insert_if_absent, summary)
    return not exists


def erase_input(store: Store, manifest: RunManifest) -> None:
    erased = replace(manifest, user_input=None, scope=None, is_erased=True)

    def replace_manifest(text: str, _: None, _now: float) -> tuple[str, None]:
        # A run that was resumed from another store may have the id of a different run here.
        return _serialize_manifest(erased) if manifest.call_id_seed in text else text, None

    store.update(_MANIFESTS, manifest.id, replace_manifest, None)


def _serialize_manifest(manifest: RunManifest) -> str:
    stored = {spec.encode_name: getattr(manifest, spec.name) for spec in _MANIFEST_FIELDS}
    if not manifest.is_erased:
        del stored["erased"]
    return try_serialize(stored) or _UNSERIALIZABLE


def has_manifest(store: Store, run_id: str) -> bool:
    with require_store():
        return store.durable and bool(store.update(_MANIFESTS, run_id, get_value, None))


def get_manifest(store: Store, run: FlowRun | str) -> RunManifest:
    if not isinstance(run, FlowRun | str):
        raise TypeError(f"run must be a FlowRun or a run id, not {type(run).__name__}")
    return _load_manifest(store, run) if isinstance(run, str) else run._manifest


def _load_manifest(store: Store, run_id: str) -> RunManifest:
    with require_store():
        text = store.update(_MANIFESTS, run_id, get_value, None)
    if text and text != _UNSERIALIZABLE:
        # Release 0.1.0 stored neither field.
        stored = {"legacy": True, "erased": False} | lossless.loads(text)
        return RunManifest(*(stored[spec.encode_name] for spec in _MANIFEST_FIELDS))
    if not store.durable:
        reason = "the runtime has an in-memory store; pass the FlowRun, or use a durable store"
    elif text:
        reason = "its input or its flow is not serializable; pass the FlowRun instead of its id"
    else:
        reason = f"the store has no such run (runs expire after {RESUMABLE_DAYS} days)"
    raise FlowError(f"cannot find run {run_id!r}: {reason}")


def save_status(store: Store, run_id: str, status: RunStatus) -> None:
    def set_status(run: SavedRun | None, _: None, _now: float) -> tuple[SavedRun | None, None]:
        # "success" is final: a concurrent resume that failed must not overwrite it.
        if run is None or run.status in (status, "success"):
            return run, None
        return replace(run, status=status), None

    # Only `list_runs` reads the status, so losing this update is harmless.
    with suppress(StoreUnavailableError):
        store.update(_RUNS, run_id, set_status, None)


def list_runs(store: Store) -> list[SavedRun]:
    with require_store():
        return sorted((run for _, run in store.items(_RUNS) if run), key=lambda run: run.started)


def update_provenance(store: Store, manifest: RunManifest, new: RunProvenance) -> RunProvenance:
    """Add the flags of `new` to those stored, and return them all."""

    def merge(old: RunProvenance, _: None, _now: float) -> tuple[RunProvenance, RunProvenance]:
        merged = RunProvenance(
            old.is_mirrored or new.is_mirrored, old.is_incomplete or new.is_incomplete
        )
        return old if merged == old else merged, merged

    return store.update(_PROVENANCE, manifest.call_id_seed, merge, None)


def _insert_if_absent[T](old: T, new: T, _now: float) -> tuple[T, T]:
    return old or new, old


def _derive_id(seed: str, step_name: str) -> str:
    data = f"{seed}/{step_name}".encode(errors="surrogatepass")
    return hashlib.blake2b(data, digest_size=12).hexdigest()
