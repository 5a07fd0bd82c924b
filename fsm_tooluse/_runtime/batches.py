"""Runs many calls with bounded concurrency."""

from collections.abc import Awaitable, Callable, Sequence
from concurrent.futures import Future, wait
from typing import Any
lazy import asyncio

from fsm_tooluse._policy.retry import require_at_least
from fsm_tooluse._runtime.engine import Engine
from fsm_tooluse._runtime.thread_driver import ThreadDriver
from fsm_tooluse._runtime.thread_pool import THREAD_POOL

# After Ctrl-C: how long calls in the middle of an attempt get to record their end.
INTERRUPT_GRACE_SECONDS = 1.0


def map_in_threads[Item, Result](
    engine: Engine,
    function: Callable[[Item, ThreadDriver], Result],
    items: Sequence[Item],
    concurrency: int,
) -> list[Result]:
    """Return `function(item, driver)` for each item. After an interrupt, no attempt begins."""
    require_at_least("concurrency", concurrency, 1)
    results: list[Any] = [None] * len(items)
    indexes = iter(range(len(items)))
    cancellation: Future[None] = Future()
    driver = engine.create_thread_driver(cancellation)

    def run_worker() -> None:
        for index in indexes:
            if cancellation.done():
                return
            results[index] = function(items[index], driver)

    workers: list[Future[None]] = []
    try:
        for _ in range(min(concurrency, len(items))):
            workers.append(THREAD_POOL.submit(run_worker))
        for worker in wait(workers, return_when="FIRST_EXCEPTION").done:
            worker.result()
    finally:
        cancellation.set_result(None)
        wait(workers, INTERRUPT_GRACE_SECONDS)
    return results


def run_ordered_by_key[Item](
    engine: Engine,
    function: Callable[[Item, ThreadDriver], None],
    items: Sequence[Item],
    get_key: Callable[[Item], str | None],
    concurrency: int,
) -> None:
    """`map_in_threads`, but items that share a key other than None run one at a time, in order."""
    groups: dict[str | int, list[Item]] = {}
    for index, item in enumerate(items):
        groups.setdefault(get_key(item) or index, []).append(item)

    def run_group(group: list[Item], driver: ThreadDriver) -> None:
        for item in group:
            if not (driver.cancellation and driver.cancellation.done()):
                function(item, driver)

    map_in_threads(engine, run_group, list(groups.values()), concurrency)


async def map_in_tasks[Item, Result](
    function: Callable[[Item], Awaitable[Result]], items: Sequence[Item], concurrency: int
) -> list[Result]:
    """Return `await function(item)` for each item."""
    require_at_least("concurrency", concurrency, 1)
    results: list[Any] = [None] * len(items)
    indexes = iter(range(len(items)))

    async def run_worker() -> None:
        for index in indexes:
            results[index] = await function(items[index])

    try:
        async with asyncio.TaskGroup() as workers:
            for _ in range(min(concurrency, len(items))):
                workers.create_task(run_worker())
    except ExceptionGroup as group:
        raise group.exceptions[0] from None
    return results
