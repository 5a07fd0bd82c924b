"""Restores request order among the calls of one turn, which LangGraph starts concurrently."""

import asyncio
import time
from collections.abc import Sequence
from concurrent.futures import Future, wait
from functools import partial
from typing import NamedTuple

from fsm_tooluse._runtime.io_steps import IoStep, IoSteps

# A call that middleware answers never arrives, and nothing reports that.
ARRIVAL_TIMEOUT_SECONDS = 5.0


class EarlierCall(NamedTuple):
    tool_call_id: str
    is_ordered: bool


class CallProgress:
    """One call's progress. `finished` resolves to the exception with which it paused, if any."""

    def __init__(self) -> None:
        self.task_id = ""
        self.arrived: Future[None] = Future()
        self.finished: Future[Exception | None] = Future()


class CallSequence:
    """The calls of one execution of a turn. A resumed turn gets a new sequence."""

    def __init__(self) -> None:
        self.calls: dict[str, CallProgress] = {}

    def wait_for_calls(self, earlier_calls: Sequence[EarlierCall]) -> IoSteps[CallProgress | None]:
        """Wait until `earlier_calls` have finished. Return one that paused, if any did."""
        deadline = time.monotonic() + ARRIVAL_TIMEOUT_SECONDS
        for tool_call_id, is_ordered in reversed(earlier_calls):
            progress = self.calls.setdefault(tool_call_id, CallProgress())
            yield _create_wait_step(progress.arrived, max(0.0, deadline - time.monotonic()))
            if progress.arrived.done():
                yield _create_wait_step(progress.finished, None)
                if progress.finished.result():
                    return progress
                if is_ordered:
                    break  # That call has waited for all the calls before it.
        return None


def _create_wait_step[Result](future: Future[Result], timeout_seconds: float | None) -> IoStep:
    return IoStep(
        partial(wait, [future], timeout_seconds),
        lambda: asyncio.wait([asyncio.wrap_future(future)], timeout=timeout_seconds),
    )
