"""Access to the `ToolContext` from inside a running tool."""

from collections.abc import Callable
from contextvars import ContextVar
from typing import NamedTuple

from fsm_tooluse._core.context import ToolContext


class ThreadStarter(NamedTuple):
    """The attempt that started a thread. `find_owner` returns the call that it belongs to now."""

    call: ToolContext
    attempt_number: int
    find_owner: Callable[[], ToolContext | None]


running_call: ContextVar[ToolContext | None] = ContextVar("fsm_tooluse.call", default=None)
# A thread may outlive its call, and another thread cannot reset its variables.
thread_starter: ContextVar[ThreadStarter | None] = ContextVar(
    "fsm_tooluse.thread_starter", default=None
)


def get_running_call() -> ToolContext | None:
    """Return the call to which this thread or task belongs, if any."""
    call = running_call.get()
    starter = thread_starter.get()
    return starter.find_owner() if starter and starter.call is call else call


def current_call() -> ToolContext:
    """Return the call of the tool that is running in this thread or task.

    Raises:
        LookupError: No tool is running in this thread or task.
    """
    call = get_running_call()
    if call is None:
        raise LookupError("current_call() works only inside a tool that a Runtime is running")
    return call
