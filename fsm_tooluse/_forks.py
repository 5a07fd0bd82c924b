"""Reset state after fork: a child inherits locks, sockets and queues, but no threads."""

import os
import random
import threading
from typing import Protocol
from weakref import WeakSet


class Resettable(Protocol):
    def reset(self) -> None:
        """Replace inherited state with new state for this process."""


_registered: WeakSet[Resettable] = WeakSet()


def register_fork_reset(owner: Resettable) -> None:
    """Call `owner.reset()` in every forked child. `owner` is referenced weakly."""
    _registered.add(owner)


class ProcessLock:
    """A module-level lock that is replaced after fork, so a child never inherits it locked."""

    def __init__(self) -> None:
        self.reset()
        register_fork_reset(self)

    def reset(self) -> None:
        self.lock = threading.RLock()


class _ProcessRandom(random.Random):
    reset = random.Random.seed


# Unaffected by `random.seed`, and reseeded in every forked child.
PROCESS_RANDOM = _ProcessRandom()
register_fork_reset(PROCESS_RANDOM)


def _reset_after_fork() -> None:
    for owner in list(_registered):
        owner.reset()


if hasattr(os, "register_at_fork"):
    os.register_at_fork(after_in_child=_reset_after_fork)
