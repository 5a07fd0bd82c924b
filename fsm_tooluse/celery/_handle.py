"""The handle through which a submitter waits for a call."""

import asyncio
import math
import time
from collections.abc import Iterator

from fsm_tooluse._core.context import ToolContext
from fsm_tooluse._core.errors import ToolError
from fsm_tooluse._core.states import ToolState
from fsm_tooluse._executions.log import ExecutionLog
from fsm_tooluse._executions.payloads import load_result
from fsm_tooluse._policy.store import StoreUnavailableError, get_value
from fsm_tooluse._runtime.asyncio_driver import run_in_thread
from fsm_tooluse._runtime.nesting import propagate_secrets_to_parent
from fsm_tooluse.celery._jobs import JOBS

# The polling interval is a tenth of the time waited so far, within these bounds.
_MIN_POLL_SECONDS = 0.003
_MAX_POLL_SECONDS = 0.5


class Handle:
    """A submitted call.

    Attributes:
        id: The call's id. `CeleryWorkers.handle(id)` gives its handle in any other process.
    """

    def __init__(self, log: ExecutionLog, call_id: str) -> None:
        self.id = call_id
        self._log = log

    def __repr__(self) -> str:
        return f"<Handle {self.id}>"

    def poll(self) -> ToolContext | None:
        """The call if it has ended or is held for approval. None while that is not yet known.

        Raises:
            ToolError: The store does not know the call, or no longer does.
        """
        try:
            call = self._load_final_call(self.id)
        except StoreUnavailableError:
            return None
        if call:
            propagate_secrets_to_parent(call.masker, call.result)
        return call

    def result(self, timeout: float | None = None) -> ToolContext:
        """Wait for what `Runtime.call` would have returned. A tool's failure never raises here.

        Raises:
            TimeoutError: `timeout` seconds have passed. The call continues.
            ToolError: As for `poll`.
        """
        intervals = self._iter_poll_intervals(timeout)
        while (call := self.poll()) is None:
            time.sleep(next(intervals))
        return call

    async def aresult(self, timeout: float | None = None) -> ToolContext:
        """`result`, for asyncio."""
        intervals = self._iter_poll_intervals(timeout)
        while (call := await run_in_thread(self.poll)) is None:
            await asyncio.sleep(next(intervals))
        return call

    def _load_final_call(self, job_id: str, held: ToolContext | None = None) -> ToolContext | None:
        job = self._log.store.update(JOBS, job_id, get_value, None)
        if not job.calls and held is None:
            raise ToolError(
                f"the store has no call {job_id!r}; if there was one, it has expired or was lost",
                code="unknown_call",
            )
        if job.final_tool is None:
            return self._load_decided_call(held) if held and not job.calls else None
        call = ToolContext.from_json(job.calls[job.final_tool])
        if not call.awaiting_approval:
            return call
        # A fallback that was held continues as a separate job once it is resumed.
        if call.id != job_id:
            return self._load_final_call(call.id, call)
        return self._load_decided_call(call)

    def _load_decided_call(self, call: ToolContext) -> ToolContext | None:
        """Apply to the held `call` the outcome of a decision that no worker carried out."""
        execution = self._log.get_execution(call.execution_id or call.id)
        if execution is None or execution.status == "held":
            return (execution and execution.get_readable_call()) or call
        if execution.status == "running":
            return None
        record = execution.record
        call.awaiting_approval = False
        call.decided_by = execution.resolved_by
        call.attempts = record.attempts
        call.unsafe_to_repeat = execution.status == "in_doubt"
        if execution.status == "succeeded":
            call.state = ToolState.SUCCESS
            call.maybe_executed = True
            if record.saved_result is None:
                message = f"call {self.id} has succeeded, but the store does not have its result"
                raise ToolError(message, code="unknown_call")
            call.result, masker = load_result(record.saved_result)
            call.register_secrets(masker.credentials, masker.values)
            return call
        message = f"the call was decided in another process, and is now {execution.status}"
        call.state = ToolState.FAILURE
        call.error = execution.error or ToolError(message, code="in_doubt")
        call.maybe_executed = call.error.maybe_executed
        call.stop_reason = "unsafe_to_repeat" if call.unsafe_to_repeat else "not_retryable"
        return call

    def _iter_poll_intervals(self, timeout: float | None) -> Iterator[float]:
        started_at = time.monotonic()
        deadline = math.inf if timeout is None else started_at + timeout
        while (now := time.monotonic()) < deadline:
            yield min(
                max((now - started_at) / 10, _MIN_POLL_SECONDS), _MAX_POLL_SECONDS, deadline - now
            )
        raise TimeoutError(f"call {self.id} has not ended within {timeout:g} s, and may yet run")
