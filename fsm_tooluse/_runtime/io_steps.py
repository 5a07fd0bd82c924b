"""Runs one generator of I/O steps either on the calling thread or on asyncio.

The generator performs no I/O itself. Each `yield` returns its step's result or raises its error.
"""

from collections.abc import Awaitable, Callable, Generator
from typing import Any, NamedTuple

lazy from fsm_tooluse._runtime.asyncio_driver import run_in_thread


class IoStep(NamedTuple):
    """The blocking and the asynchronous form of one operation."""

    run: Callable[[], Any]
    arun: Callable[[], Awaitable[Any]]


# A plain function is a short blocking step, which runs in a thread under asyncio.
type IoSteps[Result] = Generator[IoStep | Callable[[], Any], Any, Result]


def run_io_steps[Result](steps: IoSteps[Result]) -> Result:
    resume: Callable[[Any], Any] = steps.send
    outcome: Any = None
    while True:
        try:
            step = resume(outcome)
        except StopIteration as stop:
            return stop.value  # type: ignore[no-any-return]
        try:
            outcome = step() if callable(step) else step.run()
            resume = steps.send
        except BaseException as exception:
            outcome = exception
            resume = steps.throw


async def arun_io_steps[Result](steps: IoSteps[Result]) -> Result:
    resume: Callable[[Any], Any] = steps.send
    outcome: Any = None
    while True:
        try:
            step = resume(outcome)
        except StopIteration as stop:
            return stop.value  # type: ignore[no-any-return]
        try:
            outcome = await (run_in_thread(step) if callable(step) else step.arun())
            resume = steps.send
        except BaseException as exception:
            outcome = exception
            resume = steps.throw
