"""The store interface: apply a reducer to one value, atomically."""

import math
from collections.abc import Callable, Collection, Iterator
from contextlib import contextmanager
from dataclasses import dataclass
from typing import Any, NamedTuple, Protocol

from fsm_tooluse._core.errors import create_rejection_error

# Maps (state, event, now) to (new_state, result). It must not mutate `state`, and may run more
# than once. Returning `state` itself writes nothing; returning None deletes the key.
type Reducer[S, E, R] = Callable[[S, E, float], tuple[S | None, R]]


class EventType(NamedTuple):
    """An event that Redis appends to a value's event log, for every process to apply."""

    stored_name: str
    reducer: Reducer[Any, Any, Any]
    payload_type: Any


class IndexEntry(NamedTuple):
    """A value's position in `Store.scan`, and its retention.

    Attributes:
        lifetime: Seconds from this write until the value expires; None for no expiry or eviction.
    """

    label: str
    timestamp: float
    lifetime: float | None


class StoreIdentity(NamedTuple):
    """Distinguishes a store from any other, and from itself before it lost data.

    Attributes:
        id: Random. It changes when all of the data is gone.
        data_lost_at: The store's time when it was last found to have restarted or failed over in a
            way that can lose acknowledged writes.
    """

    id: str
    data_lost_at: float | None


@dataclass(frozen=True, eq=False)
class Table[S]:
    """The schema and retention settings of one type of stored value.

    Attributes:
        name: Ends in the format version, as in `upstreams.v1`.
        value_type: A type that msgspec can encode and decode.
        default: The state that a reducer receives for a missing key.
        lifetime: Seconds from a value's last write until it expires; None for no expiry.
        capacity: The memory store's maximum key count. It evicts the least recently written.
            A value whose index entry has no lifetime is neither counted nor evicted.
        durable: Whether a corrupt value is an error. Pass False only for state that can be learned
            again: its writes are not synced, and a corrupt value reads as `default`.
        event_types: A change to their payloads or behaviour requires a new table `name`.
        synced: Whether a write is flushed to disk before `update` returns. Tables that differ only
            in this flag share their data.
        is_erasure_urgent: Whether SQLite erases a replaced value from disk before `update`
            returns, or in the background. Tables that differ only in this flag share their data.
        get_index_entry: Indexes each value for `Store.scan`. The entry's lifetime replaces
            `lifetime`. It cannot be combined with `event_types`.
        get_tombstone: Returns the small value that reducers see instead of one that the memory
            store has evicted, until that would have expired. None leaves nothing.
    """

    name: str
    value_type: Any
    default: S
    lifetime: float | None = None
    capacity: int | None = None
    durable: bool = True
    event_types: tuple[EventType, ...] = ()
    synced: bool = True
    is_erasure_urgent: bool = True
    get_index_entry: Callable[[S], IndexEntry] | None = None
    get_tombstone: Callable[[S], S | None] | None = None


class LinkedRow(NamedTuple):
    """A value that is stored unconditionally, in the transaction of another key's update."""

    table: Table[Any]
    key: str
    value: Any


class StoreUnavailableError(Exception):
    """The store failed or holds unreadable data. The update may or may not have been applied."""


@contextmanager
def require_store() -> Iterator[None]:
    """Convert StoreUnavailableError to a ToolError with the code `store_unavailable`."""
    try:
        yield
    except StoreUnavailableError as error:
        raise create_rejection_error("store_unavailable", str(error)) from None


class Store(Protocol):
    @property
    def durable(self) -> bool:
        """Whether the data outlives this process. A durable store is shared, and may block."""

    def update[S, E, R](
        self,
        table: Table[S],
        key: str,
        reducer: Reducer[S, E, R],
        event: E,
        linked_row: LinkedRow | None = None,
    ) -> R:
        """Apply `reducer` atomically to the value at `key`, with the store's time as `now`.

        If the reducer stores a value, `linked_row` is stored too, and no later than that value.
        """

    def items[S](self, table: Table[S]) -> list[tuple[str, S]]:
        """Return the unexpired (key, value) pairs of `table`, in arbitrary order."""

    def scan[S](
        self, table: Table[S], labels: Collection[str], since: float = -math.inf
    ) -> Iterator[tuple[str, S]]:
        """Yield the unexpired pairs whose label is in `labels`, ordered by (timestamp, key).

        Timestamps before `since` are skipped. It reads lazily and holds no lock between items, so
        the caller may update the store.
        """

    def get_identity(self) -> StoreIdentity:
        """Read the store's current identity, and create it on first use."""


def get_value[S](state: S, _event: None, _now: float) -> tuple[S, S]:
    return state, state


def swap_value[S](state: S, new_state: S | None, _now: float) -> tuple[S | None, S]:
    """Store `new_state`, or delete the key if it is None. The result is the previous value."""
    return new_state, state
