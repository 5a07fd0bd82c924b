"""The store as the owner of a job uses it. A brief outage must not end the job."""

import math
import time
from collections.abc import Callable, Collection, Iterator

from fsm_tooluse._policy.store import (
    LinkedRow,
    Reducer,
    Store,
    StoreIdentity,
    StoreUnavailableError,
    Table,
)

_OUTAGE_TIMEOUT_SECONDS = 120.0
_RETRY_INTERVAL_SECONDS = 0.25


class RetryingStore:
    """Repeats an update until the outage ends or times out. Its reducer must tolerate that."""

    durable = True

    def __init__(self, store: Store) -> None:
        self._store = store
        # Shared by all updates, so that a job is not saved as failed because of the same outage.
        self._outage_started_at: float | None = None

    def update[S, E, R](
        self,
        table: Table[S],
        key: str,
        reducer: Reducer[S, E, R],
        event: E,
        linked_row: LinkedRow | None = None,
    ) -> R:
        return self._retry_operation(
            lambda: self._store.update(table, key, reducer, event, linked_row)
        )

    def items[S](self, table: Table[S]) -> list[tuple[str, S]]:
        return self._store.items(table)

    def scan[S](
        self, table: Table[S], labels: Collection[str], since: float = -math.inf
    ) -> Iterator[tuple[str, S]]:
        return self._store.scan(table, labels, since)

    def get_identity(self) -> StoreIdentity:
        return self._retry_operation(self._store.get_identity)

    def _retry_operation[Result](self, operation: Callable[[], Result]) -> Result:
        while True:
            try:
                result = operation()
            except StoreUnavailableError:
                started_at = self._outage_started_at or time.monotonic()
                self._outage_started_at = started_at
                if time.monotonic() - started_at >= _OUTAGE_TIMEOUT_SECONDS:
                    raise
                time.sleep(_RETRY_INTERVAL_SECONDS)
            else:
                self._outage_started_at = None
                return result
