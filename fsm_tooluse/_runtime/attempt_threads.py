"""Runs attempts of sync tools in pool threads, and bounds those that time out and keep running."""

import threading
from collections import Counter
from concurrent.futures import Future
from typing import Any

from fsm_tooluse._core.errors import NetworkError
from fsm_tooluse._forks import register_fork_reset
from fsm_tooluse._runtime.lifecycle import Lifecycle
from fsm_tooluse._runtime.thread_pool import THREAD_POOL

MAX_ABANDONED_ATTEMPTS = 64


class AttemptThreads:
    def __init__(self) -> None:
        self.reset()
        register_fork_reset(self)

    def reset(self) -> None:
        self._lock = threading.Lock()
        self._abandoned_counts: Counter[str] = Counter()

    def start_attempt(self, lifecycle: Lifecycle) -> Future[Any] | None:
        """Start the attempt, or abort it and return None if its tool has too many stuck threads."""
        if self._abandoned_counts.get(lifecycle.call.tool_name, 0) < MAX_ABANDONED_ATTEMPTS:
            return THREAD_POOL.submit(lifecycle.tool.invoke, lifecycle.call)
        message = (
            f"{MAX_ABANDONED_ATTEMPTS} earlier attempts of this tool timed out "
            "and are still running"
        )
        lifecycle.abort_attempt(NetworkError(message, code="stuck", maybe_executed=False))
        return None

    def abandon_attempt(self, lifecycle: Lifecycle, attempt: Future[Any]) -> None:
        """Stop waiting for an attempt that cannot be cancelled. It keeps its slot until it ends."""
        lifecycle.handle_abandoned_attempt(attempt)
        for enclosing in (lifecycle, *lifecycle.iter_ancestors()):
            for lease in filter(None, (enclosing.execution_lease, enclosing.key_lease)):
                lease.add_abandoned_attempt(attempt)
        tool_name = lifecycle.call.tool_name
        self._add_to_count(tool_name, 1)
        attempt.add_done_callback(lambda _: self._add_to_count(tool_name, -1))

    def _add_to_count(self, tool_name: str, increment: int) -> None:
        with self._lock:
            self._abandoned_counts[tool_name] += increment
