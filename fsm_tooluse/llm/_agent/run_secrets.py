"""Removes from the store the secrets of a run that has ended, which no resume will send again."""

from contextlib import suppress
from typing import Any

from msgspec.structs import replace

from fsm_tooluse._core.context import ToolContext
from fsm_tooluse._executions.log import ExecutionLog
from fsm_tooluse._executions.payloads import mask_call
from fsm_tooluse._policy.store import StoreUnavailableError
from fsm_tooluse._redaction import DEFAULT_MASKER, Masker
from fsm_tooluse._serialization.snapshot import take_snapshot
from fsm_tooluse.llm._agent.failure_tracker import FailureTracker
from fsm_tooluse.llm._agent.run import Run


def mask_run(run: Run) -> Run:
    """Return a copy of `run` with its secrets masked. `text` is the run's result, and is kept."""
    masker = DEFAULT_MASKER
    for call in run.calls:
        result_secrets = take_snapshot(call.result, call.masker).secrets
        masker = masker.merge(call.masker).with_values((), result_secrets)
    requests = run._state.requests if run.pending else []
    return replace(
        run,
        messages=[_mask_value(message, masker) for message in run.messages],
        scope=_mask_value(run.scope, masker),
        calls=[each if each.awaiting_approval else _mask_call(each, masker) for each in run.calls],
        _state=replace(run._state, requests=requests, failure_tracker=FailureTracker()),
    )


def erase_secret_results(log: ExecutionLog, run: Run) -> None:
    """Erase the secret results that the run's execution records kept in case of a crash."""
    with suppress(StoreUnavailableError):
        for call in run.calls:
            if take_snapshot(call.result, call.masker).masked:
                log.erase_unkeyed_result(call.execution_id or call.id)


def _mask_call(call: ToolContext, masker: Masker) -> ToolContext:
    call = mask_call(replace(call, base_masker=masker, redacted_snapshot=None))
    result = _mask_value(call.result, masker)
    return call if result is call.result else replace(call, result=result, response=None)


def _mask_value(value: Any, masker: Masker) -> Any:
    snapshot = take_snapshot(value, masker)
    return snapshot.value if snapshot.masked else value
