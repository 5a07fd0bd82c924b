"""Time, sleep and randomness, in one object that tests can replace."""

import time
from concurrent.futures import Future, wait
from typing import Any
lazy import asyncio

from fsm_tooluse._forks import PROCESS_RANDOM


class Clock:
    """The system clock. Tests use `fsm_tooluse.testing.FakeClock`.

    Attributes:
        now: Returns Unix time, for timestamps and for times that other processes read.
        monotonic: Returns a time that no step of the wall clock affects, for durations.
    """

    def __init__(self) -> None:
        self.now = time.time
        self.monotonic = time.monotonic
        self.random = PROCESS_RANDOM.random

    def get_unix_offset(self) -> float:
        """Return the seconds that convert `monotonic()` to Unix time, until the next clock step."""
        return self.now() - self.monotonic()

    def sleep(self, seconds: float, wake: Future[Any] | None = None) -> None:
        """Block for `seconds`, or until `wake` is done."""
        if wake is not None:
            wait([wake], seconds)
        elif seconds:
            time.sleep(seconds)

    async def asleep(self, seconds: float, wake: Future[Any] | None = None) -> None:
        if wake is None:
            await asyncio.sleep(seconds)
            return
        future = asyncio.wrap_future(wake)
        # Retrieve the exception, or asyncio logs "Future exception was never retrieved".
        future.add_done_callback(lambda done: done.cancelled() or done.exception())
        await asyncio.wait([future], timeout=seconds)
