"""The calls that wait for one upstream's concurrency slots or learned rate, in FIFO order."""

import threading
from collections import OrderedDict
from concurrent.futures import Future
from typing import NamedTuple

from fsm_tooluse._runtime.lifecycle import Lifecycle

# A waiting call asks again at least every 30 s. If not, its event loop was stopped and abandoned.
_MAX_SILENCE_SECONDS = 35.0

type _Queue = OrderedDict[Lifecycle, _Entry]
# (the parent's slot, the scope whose learned rate the calls wait for)
type QueueKey = tuple[str | None, str | None]


class _Entry(NamedTuple):
    wakeup: Future[None]
    asked_at: float


class WaitQueue:
    """Only the head of a queue asks the store for admission.

    The calls nested in a slot's holder have their own queue, keyed by that slot, because they must
    not queue behind calls that wait for that slot. So does each throttled scope, which must not
    delay other scopes.
    """

    def __init__(self) -> None:
        self._queues: dict[QueueKey, _Queue] = {}
        self._queue_keys: dict[Lifecycle, QueueKey] = {}
        self._lock = threading.RLock()

    def has_queue(self, key: QueueKey) -> bool:
        return key in self._queues

    def get_length(self, key: QueueKey) -> int:
        return len(self._queues.get(key, ()))

    def enqueue(self, lifecycle: Lifecycle, key: QueueKey, now: float, *, is_urgent: bool) -> None:
        """Add `lifecycle`, at the front if `is_urgent`, or keep its position.

        It gets a new wakeup future. `now` is a monotonic time.
        """
        with self._lock:
            if self._queue_keys.get(lifecycle, key) != key:
                self.remove(lifecycle)
            is_new = lifecycle not in self._queue_keys
            self._queue_keys[lifecycle] = key
            queue = self._queues.setdefault(key, OrderedDict())
            queue[lifecycle] = _Entry(Future(), now)
            if is_new and is_urgent:
                queue.move_to_end(lifecycle, last=False)
            while queue[head := next(iter(queue))].asked_at < now - _MAX_SILENCE_SECONDS:
                del queue[head], self._queue_keys[head]
                if next(iter(queue)) is not lifecycle:
                    _wake_head(queue)

    def get_wakeup(self, lifecycle: Lifecycle) -> Future[None] | None:
        with self._lock:
            entry = self._get_queue(lifecycle).get(lifecycle)
            return entry.wakeup if entry else None

    def is_head(self, lifecycle: Lifecycle) -> bool:
        with self._lock:
            return next(iter(self._get_queue(lifecycle)), None) is lifecycle

    def remove(self, lifecycle: Lifecycle) -> None:
        with self._lock:
            if lifecycle not in self._queue_keys:
                return
            was_head = self.is_head(lifecycle)
            key = self._queue_keys.pop(lifecycle)
            queue = self._queues[key]
            del queue[lifecycle]
            if not queue:
                del self._queues[key]
            elif was_head:
                _wake_head(queue)

    def wake_heads(self) -> None:
        with self._lock:
            for queue in list(self._queues.values()):
                _wake_head(queue)

    def _get_queue(self, lifecycle: Lifecycle) -> _Queue:
        is_queued = lifecycle in self._queue_keys
        return self._queues[self._queue_keys[lifecycle]] if is_queued else OrderedDict()


def _wake_head(queue: _Queue) -> None:
    entry = next(iter(queue.values()), None)
    if entry and not entry.wakeup.done():
        entry.wakeup.set_result(None)
