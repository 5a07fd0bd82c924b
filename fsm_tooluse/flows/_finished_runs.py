"""Erases the secrets of a run that has succeeded, and keeps a summary for a later resume.

Without its input and outputs a run could take other branches, so it is never scheduled again.
Every stored field has an explicit name.
"""

from contextlib import suppress

from msgspec import Struct, field
from msgspec.structs import replace

from fsm_tooluse._policy.store import Store, StoreUnavailableError, Table, get_value, swap_value
from fsm_tooluse._redaction import DEFAULT_MASKER, Masker
from fsm_tooluse._runtime.engine import Engine
from fsm_tooluse._serialization import lossless
from fsm_tooluse._serialization.snapshot import take_snapshot
from fsm_tooluse.flows._errors import FlowError
from fsm_tooluse.flows._results import FlowRun, StepResult, StepResults
from fsm_tooluse.flows._run_store import TTL_SECONDS, RunManifest, erase_input, try_serialize
from fsm_tooluse.flows._step_records import StepRecord, StepRecordStore

_SECRET_OUTPUT_HOURS = 24


class _StepSummary(Struct, frozen=True, omit_defaults=True):
    """`output` is serialized. It is None if it has a secret, or is not serializable."""

    name: str = field(name="name")
    is_skipped: bool = field(name="skipped", default=False)
    output: str | None = field(name="output", default=None)
    tool: str | None = field(name="tool", default=None)
    branch: str | None = field(name="branch", default=None)
    steps: tuple[_StepSummary, ...] = field(name="steps", default=())


class _RunSummary(Struct, frozen=True):
    """`untaken_steps` are those in branches that were not taken. `output` is as for a step."""

    steps: tuple[_StepSummary, ...] = field(name="steps")
    untaken_steps: tuple[str, ...] = field(name="untaken")
    output: str | None = field(name="output")


_SUMMARIES: Table[_RunSummary | None] = Table("run_summaries.v1", _RunSummary, None, TTL_SECONDS)
# A caller that crashed before it received the run's output can still resume the run to get it.
_SECRET_OUTPUTS = Table("run_outputs.v1", StepRecord, StepRecord(), _SECRET_OUTPUT_HOURS * 3600)


def erase_secrets(engine: Engine, run: FlowRun, *, may_repeat_reads: bool) -> None:
    """Erase from the store the input of the successful `run`, and each output with a secret.

    Args:
        may_repeat_reads: Whether an enclosing flow may resume it with new input. The outputs of
            the reads that such a resume cannot repeat are then kept.
    """
    manifest: RunManifest = run._manifest
    results = list(run.walk())
    names = {name for result in results if result.masker for name in result.masker.names}
    masker = run._masker.merge(Masker(names)) if names else run._masker
    secret_names = {result.name for result in results if _has_secret(result.output, masker)}
    calls = (result.call for result in results if result.call)
    if not (
        secret_names
        or _has_secret([manifest.user_input, manifest.scope], masker)
        or any(call.get_redacted_arguments().masked for call in calls)
    ):
        return
    store = engine.store
    output_secrets = take_snapshot(run.output, masker)
    has_secret_output = bool(output_secrets.masked)
    output = StepRecord.from_output(run.output, masker.with_values((), output_secrets.secrets))
    taken_names = {result.name for result in results}
    summary = _RunSummary(
        tuple(_summarize_step(result, secret_names) for result in run.steps),
        tuple(name for name in run.steps._by_name if name not in taken_names),
        None if has_secret_output else output.output,
    )
    records = StepRecordStore(store, manifest)
    # The run has succeeded, so a store failure must not raise. Its records then expire as usual.
    with suppress(StoreUnavailableError):
        if has_secret_output:
            store.update(_SECRET_OUTPUTS, manifest.call_id_seed, swap_value, output)
        store.update(_SUMMARIES, manifest.call_id_seed, swap_value, summary)
        erase_input(store, manifest)
        for result in results:
            if result.tool and not result.steps and result.name in secret_names:
                records.erase_output(result.name, only_if_repeatable=may_repeat_reads)
                engine.executions.log.erase_unkeyed_result(manifest.derive_root_id(result.name))


def load_finished_run(store: Store, manifest: RunManifest) -> FlowRun | None:
    """Return the run if its secrets were erased. Raise FlowError if its output is not stored."""
    summary = store.update(_SUMMARIES, manifest.call_id_seed, get_value, None)
    if summary is None:
        if manifest.is_erased:
            raise FlowError(f"run {manifest.id} has succeeded, and its input was erased")
        return None
    record = StepRecord(output=summary.output)
    if record.output is None:
        record = store.update(_SECRET_OUTPUTS, manifest.call_id_seed, get_value, None)
    if record.output is None:
        raise FlowError(
            f"run {manifest.id} has succeeded, but its output is not serializable, or had a "
            f"secret and was erased after {_SECRET_OUTPUT_HOURS} hours"
        )
    top_level = [_restore_step(step) for step in summary.steps]
    all_results = [each for result in top_level for each in result.walk()]
    all_results += (StepResult(name, "skipped") for name in summary.untaken_steps)
    return FlowRun(
        manifest.id,
        "success",
        StepResults(top_level, all_results),
        lossless.loads(record.output),
        _manifest=replace(manifest, user_input=None, scope=None, is_erased=True),
        _masker=DEFAULT_MASKER.with_values(record.credentials, record.secrets),
    )


def _has_secret(value: object, masker: Masker) -> bool:
    return bool(take_snapshot(value, masker).masked)


def _summarize_step(result: StepResult, secret_names: set[str]) -> _StepSummary:
    is_kept = not (result._is_output_lost or result.name in secret_names)
    return _StepSummary(
        result.name,
        result.status == "skipped",
        try_serialize(result.output) if is_kept else None,
        result.tool,
        result.branch,
        tuple(_summarize_step(child, secret_names) for child in result.steps),
    )


def _restore_step(summary: _StepSummary) -> StepResult:
    steps = [_restore_step(child) for child in summary.steps]
    result = StepResult(
        summary.name, "success", tool=summary.tool, branch=summary.branch, steps=steps
    )
    if summary.is_skipped:
        return replace(result, status="skipped")
    with suppress(Exception):  # Decoding fails if, for example, an enum member was removed.
        if summary.output is not None:
            return replace(result, output=lossless.loads(summary.output), reason="done earlier")
    return replace(result, reason="done earlier; output not kept", _is_output_lost=True)
