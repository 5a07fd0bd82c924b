"""The driver for asyncio: a wait holds no thread, and nothing that blocks runs on the loop."""

import asyncio
import inspect
import os
import sys
from collections.abc import Awaitable, Callable
from concurrent.futures import Future
from contextlib import AbstractAsyncContextManager
from types import CoroutineType
from typing import Any
from weakref import WeakKeyDictionary

from fsm_tooluse._core.context import ToolContext
from fsm_tooluse._core.current_call import running_call
from fsm_tooluse._core.errors import create_timeout_error
from fsm_tooluse._runtime.commands import (
    ACQUIRE,
    ADMIT,
    AWAIT_DECISION,
    INVOKE,
    REQUEST_APPROVAL,
    SETTLE,
    STOP,
    VALIDATE,
    Sleep,
)
from fsm_tooluse._runtime.driver_services import DriverServices
from fsm_tooluse._runtime.lifecycle import Lifecycle
from fsm_tooluse._runtime.nesting import running_deadline
from fsm_tooluse._runtime.thread_pool import THREAD_POOL
from fsm_tooluse._runtime.thread_shares import ThreadShares

_MAX_STORE_THREAD_COUNT = 16


class _LoopLimits:
    """One event loop's limits on threads and sockets."""

    def __init__(self) -> None:
        self.tool_threads = ThreadShares()
        self.store_threads = asyncio.Semaphore(_MAX_STORE_THREAD_COUNT)
        self.sockets = asyncio.Semaphore(_compute_socket_limit())


_loop_limits: WeakKeyDictionary[Any, _LoopLimits] = WeakKeyDictionary()


class AsyncioDriver:
    def __init__(self, services: DriverServices) -> None:
        self._services = services

    async def drive(self, lifecycle: Lifecycle, *, single_step: bool = False) -> None:
        """Run the call until it stops, or for one transition. Cancelling the task cancels it."""
        services = self._services
        admission = services.admission
        store_blocks = services.store.durable
        initial_count = lifecycle.transition_count
        is_invoking = False
        try:
            if lifecycle.command is VALIDATE:  # Only ever a call's first command.
                lifecycle.validate()
            while not single_step or lifecycle.transition_count == initial_count:
                command = lifecycle.command
                if command is ADMIT:
                    if store_blocks:
                        await run_in_thread(admission.admit, lifecycle)
                    else:
                        admission.admit(lifecycle)
                elif command is SETTLE:
                    if not store_blocks:
                        admission.settle(lifecycle)
                    elif not self._try_settle_locally(lifecycle):
                        await run_in_thread(admission.settle, lifecycle, is_required=True)
                elif command is INVOKE:
                    if services.may_block_before_attempt(lifecycle):
                        is_prepared = await run_in_thread(services.prepare_attempt, lifecycle)
                    else:
                        is_prepared = services.prepare_attempt(lifecycle)
                    if is_prepared:
                        is_invoking = True
                        await self._run_attempt(lifecycle)
                        is_invoking = False
                elif command is STOP:
                    break
                elif type(command) is Sleep:
                    await run_for_lease(lifecycle, services.prepare_sleep, lifecycle)
                    await services.clock.asleep(command.seconds, command.wakeup)
                    lifecycle.handle_wakeup()
                elif command is ACQUIRE:
                    await run_for_lease(lifecycle, self._acquire_and_admit, lifecycle)
                elif command is REQUEST_APPROVAL:
                    await self._request_approval(lifecycle)
                elif command is AWAIT_DECISION:
                    await self._await_decision(lifecycle)
                elif lookup := services.reconciler.begin_inline_lookup(lifecycle):  # RECONCILE
                    await self.drive(lookup)
                    services.reconciler.finish_inline_lookup(lifecycle, lookup)
        except BaseException as exception:
            # A call that has just been stored as held stays held.
            if lifecycle.command is not STOP:
                is_before_invocation = lifecycle.command is INVOKE and not is_invoking
                lifecycle.handle_cancellation(exception, is_before_invocation=is_before_invocation)
            if store_blocks:
                THREAD_POOL.submit(admission.release, lifecycle)
            else:
                admission.release(lifecycle)
            raise
        finally:
            services.flush_transitions(lifecycle)

    def _acquire_and_admit(self, lifecycle: Lifecycle) -> None:
        """Execute both commands in one thread: a switch of threads costs as much as a read."""
        services = self._services
        services.executions.acquire(lifecycle)
        if services.store.durable and lifecycle.command is ADMIT:
            services.admission.admit(lifecycle)

    def _try_settle_locally(self, lifecycle: Lifecycle) -> bool:
        """Settle a success that needs no store update, and so no thread. Return whether it did."""
        lease = lifecycle.lease
        get_controller = self._services.admission.get_controller
        if not (lease and get_controller(lease.upstream).try_settle_locally(lifecycle, lease)):
            return False
        lifecycle.take_lease()
        lifecycle.handle_settlement()
        return True

    async def _run_attempt(self, lifecycle: Lifecycle) -> None:
        call = lifecycle.call
        tool = lifecycle.tool
        deadline = lifecycle.attempt_deadline
        call_token = running_call.set(call)
        deadline_token = deadline and running_deadline.set(deadline)
        timeout = None
        try:
            if tool.invoke_async:
                value = await self._run_socket_tool(lifecycle, tool.invoke_async)
            elif tool.is_async:
                value = tool.invoke(call)
            else:
                value = await self._run_sync_tool(lifecycle)
            if tool.is_async or type(value) is CoroutineType:
                if call.time_limit is None:
                    value = await value
                else:
                    async with asyncio.timeout(call.time_limit) as timeout:
                        value = await value
        except Exception as exception:
            if timeout and timeout.expired():
                lifecycle.abort_attempt(create_timeout_error(call.time_limit or 0))
            else:
                lifecycle.handle_exception(exception)
        else:
            if lifecycle.command is INVOKE:
                lifecycle.handle_result(value)
        finally:
            running_call.reset(call_token)
            if deadline_token:
                running_deadline.reset(deadline_token)

    async def _run_socket_tool(
        self, lifecycle: Lifecycle, invoke: Callable[[ToolContext], Awaitable[Any]]
    ) -> Any:
        """Return the tool's result, or None after reporting to the lifecycle why there is none."""
        if lifecycle.parent and lifecycle.parent.tool.invoke_async:
            # A call made by an auth function must not wait for the slot that its parent holds.
            return await invoke(lifecycle.call)
        sockets = _get_loop_limits().sockets
        must_wait = sockets.locked()
        async with sockets:
            # Time spent waiting for a socket counts towards the deadline, not the timeout.
            if must_wait and not lifecycle.enforce_deadline():
                return None
            return await invoke(lifecycle.call)

    async def _run_sync_tool(self, lifecycle: Lifecycle) -> Any:
        """Return the tool's result, or None after reporting to the lifecycle why there is none."""
        call = lifecycle.call
        threads = self._services.attempt_threads
        async with _acquire_tool_thread():
            # Time spent waiting for a thread counts towards the deadline, not the timeout.
            attempt = lifecycle.enforce_deadline() and threads.start_attempt(lifecycle)
            if not attempt:
                return None
            try:
                timeout = None if lifecycle.tool.enforces_timeout else call.time_limit
                await _wait_until_done(attempt, timeout)
            finally:
                if timed_out := not attempt.done():
                    threads.abandon_attempt(lifecycle, attempt)
        if timed_out:
            return lifecycle.abort_attempt(create_timeout_error(call.time_limit or 0))
        if isinstance(exception := attempt.exception(), StopIteration):
            return lifecycle.handle_exception(exception)  # It cannot pass through a coroutine.
        return attempt.result()

    async def _request_approval(self, lifecycle: Lifecycle) -> None:
        lifecycle.request_approval()
        self._services.record_transitions(lifecycle)
        if self._services.approver is None:
            await run_in_thread(self._services.hold_call, lifecycle)

    async def _await_decision(self, lifecycle: Lifecycle) -> None:
        approver = self._services.approver
        assert approver
        decision: object
        try:
            if inspect.iscoroutinefunction(approver):
                decision = approver(lifecycle.call)
            else:  # It may block until a person answers.
                decision = await asyncio.wrap_future(THREAD_POOL.submit(approver, lifecycle.call))
            if inspect.isawaitable(decision):
                decision = await decision
        except Exception as exception:
            decision = exception
        lifecycle.handle_decision(decision)


async def run_for_lease(
    lifecycle: Lifecycle, function: Callable[..., None], *args: Any, is_required: bool = False
) -> None:
    """Call `function`, in a thread if the call's execution lease can block."""
    if lifecycle.execution_lease and lifecycle.execution_lease.is_blocking:
        await run_in_thread(function, *args, is_required=is_required)
    else:
        function(*args)


async def run_in_thread[Result](
    function: Callable[..., Result], *args: Any, is_required: bool = False
) -> Result:
    """Run a short blocking function in a thread. Cancellation is deferred until it returns.

    Args:
        is_required: Run it even if the task is cancelled while it waits for a thread.
    """
    store_threads = _get_loop_limits().store_threads
    cancellation = None
    while True:
        try:
            await store_threads.acquire()
            break
        except asyncio.CancelledError as error:
            if not is_required:
                raise
            cancellation = error
    try:
        future = THREAD_POOL.submit(function, *args)
        while not future.done():
            try:
                await _wait_until_done(future)
            except asyncio.CancelledError as error:
                cancellation = error
    finally:
        store_threads.release()
    if cancellation:
        raise cancellation
    return future.result()


async def run_in_tool_thread[Result](function: Callable[..., Result], *args: Any) -> Result:
    """Run the blocking part of an async attempt in a thread. Cancellation abandons the thread."""
    async with _acquire_tool_thread():
        future = THREAD_POOL.submit(function, *args)
        await _wait_until_done(future)
        return future.result()


async def _wait_until_done(future: Future[Any], timeout: float | None = None) -> None:
    loop = asyncio.get_running_loop()
    waiter = loop.create_future()

    def wake_waiter() -> None:
        if not waiter.done():
            waiter.set_result(None)

    future.add_done_callback(lambda _: loop.is_closed() or loop.call_soon_threadsafe(wake_waiter))
    timer = None if timeout is None else loop.call_later(timeout, wake_waiter)
    try:
        await waiter
    finally:
        if timer:
            timer.cancel()


def _acquire_tool_thread() -> AbstractAsyncContextManager[None]:
    call = running_call.get()
    return _get_loop_limits().tool_threads.acquire_thread((call and call.upstream) or "")


def _get_loop_limits() -> _LoopLimits:
    loop = asyncio.get_running_loop()
    if loop not in _loop_limits:
        # A semaphore that has had waiters references its loop, which keeps the weak key alive.
        for closed_loop in [other for other in list(_loop_limits) if other.is_closed()]:
            _loop_limits.pop(closed_loop, None)
        _loop_limits[loop] = _LoopLimits()
    return _loop_limits[loop]


def _compute_socket_limit() -> int:
    """Leave half of the process's file descriptors for idle connections and the application."""
    max_open_files = os.sysconf("SC_OPEN_MAX") if hasattr(os, "sysconf") else -1
    return max_open_files // 2 if max_open_files > 0 else sys.maxsize
