"""Carries the running call into the threads that its tool uses, so that their writes are seen.

`Thread.start` and the submit methods of thread pools are wrapped, as tracing libraries wrap them.
Only this library's context variables are carried, and outside a tool all behave as before.

A pool's work is nested for that task only. A `Thread` or `Timer` is nested until the call and
its timed-out attempts have ended. Its write after the call has failed puts that call in doubt.
"""

import functools
import sys
import threading
from collections.abc import Callable
from concurrent.futures import Future, ThreadPoolExecutor
from contextvars import Context, copy_context
from typing import Any

from fsm_tooluse._core.context import ToolContext
from fsm_tooluse._core.current_call import (
    ThreadStarter,
    get_running_call,
    running_call,
    thread_starter,
)
from fsm_tooluse._runtime.lifecycle import Lifecycle
from fsm_tooluse._runtime.nesting import AttemptDeadline, get_attempt_number, running_deadline

# `apply` calls `apply_async`.
_POOL_METHODS = (
    "apply_async",
    "map",
    "map_async",
    "starmap",
    "starmap_async",
    "imap",
    "imap_unordered",
)


@functools.cache
def install_thread_hooks() -> None:
    """Wrap the standard library's methods, once per process."""
    submit: Callable[..., Future[Any]] = ThreadPoolExecutor.submit
    start = threading.Thread.start

    @functools.wraps(submit)
    def submit_in_call(
        executor: Any, function: Callable[..., Any], /, *args: Any, **kwargs: Any
    ) -> Future[Any]:
        if running_call.get() is None:
            return submit(executor, function, *args, **kwargs)
        call = get_running_call()
        # An `InterpreterPoolExecutor` pickles its tasks, and a call cannot leave its interpreter.
        if call and executor.BROKEN is ThreadPoolExecutor.BROKEN:
            function = functools.partial(_run_in_call, call, running_deadline.get(), function)
        # The task belongs to the call, but a worker thread that `submit` starts does not.
        return _run_in_call(None, None, submit, executor, function, *args, **kwargs)

    @functools.wraps(start)
    def start_in_call(thread: Any) -> None:
        _install_multiprocessing_hooks()  # A pool starts its threads before it takes a task.
        # An explicit `Thread(context=)` is the caller's decision.
        if running_call.get() is not None and getattr(thread, "_context", True) is None:
            context = copy_context() if sys.flags.thread_inherit_context else Context()
            context.run(_attach_thread, get_running_call(), running_deadline.get())
            thread._context = context
        start(thread)

    ThreadPoolExecutor.submit = submit_in_call  # type: ignore[method-assign]
    threading.Thread.start = start_in_call  # type: ignore[method-assign, assignment]
    _install_multiprocessing_hooks()


def _install_multiprocessing_hooks() -> None:
    """Wrap `multiprocessing.pool.ThreadPool`, if the application has imported that slow module."""
    pool_class = getattr(sys.modules.get("multiprocessing.pool"), "ThreadPool", None)
    if pool_class and _POOL_METHODS[-1] not in vars(pool_class):
        for name in _POOL_METHODS:
            setattr(pool_class, name, _wrap_pool_method(getattr(pool_class, name)))


def _wrap_pool_method(submit: Callable[..., Any]) -> Callable[..., Any]:
    @functools.wraps(submit)
    def submit_in_call(pool: Any, func: Callable[..., Any], *args: Any, **kwargs: Any) -> Any:
        if call := get_running_call():
            func = functools.partial(_run_in_call, call, running_deadline.get(), func)
        return submit(pool, func, *args, **kwargs)

    return submit_in_call


def get_parent_call() -> ToolContext | None:
    """Return the call in which a new call is nested, and detach a thread that has outlived it."""
    call = get_running_call()
    if call is None:
        _attach_thread(None, None)
    return call


def _run_in_call[Result](
    call: ToolContext | None,
    deadline: AttemptDeadline | None,
    function: Callable[..., Result],
    /,
    *args: Any,
    **kwargs: Any,
) -> Result:
    with running_call.set(call), running_deadline.set(deadline):
        return function(*args, **kwargs)


def _attach_thread(call: ToolContext | None, deadline: AttemptDeadline | None) -> None:
    running_call.set(call)
    running_deadline.set(deadline)
    if call and call.lifecycle:
        find_owner = functools.partial(_find_active_call, call.lifecycle)
        thread_starter.set(ThreadStarter(call, get_attempt_number(call), find_owner))
    elif not (deadline and deadline.state == "missed"):
        # The call has ended. Only a thread started after a timeout stays in it, unable to write.
        if call:
            thread_starter.set(ThreadStarter(call, get_attempt_number(call), lambda: None))
        running_call.set(None)
        running_deadline.set(None)


def _find_active_call(starter: Lifecycle) -> ToolContext | None:
    """Return the innermost of `starter` and its ancestors whose tool may still be running."""
    for lifecycle in starter, *starter.iter_ancestors():
        attempt = lifecycle.abandoned_attempt
        if not lifecycle.call.done or (attempt and not attempt.done()):
            return lifecycle.call
    return None
