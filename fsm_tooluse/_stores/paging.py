"""Keyset pagination for `Store.scan`."""

from collections.abc import Callable, Collection, Iterator
from typing import NamedTuple

from fsm_tooluse._policy.store import Table
from fsm_tooluse._stores.value_codec import decode_value

PAGE_SIZE = 100


class ScanCursor(NamedTuple):
    timestamp: float
    key: str


# (timestamp, key, data). `data` is None if the value is gone, which still advances the cursor.
type PageRow = tuple[float, str, bytes | None]
# Returns the first PAGE_SIZE rows after the cursor. It must read all labels from one snapshot, or
# a value whose label changes could be skipped.
type PageReader[S] = Callable[[Table[S], list[str], ScanCursor], list[PageRow]]


def scan_pages[S](
    table: Table[S], labels: Collection[str], since: float, read_page: PageReader[S]
) -> Iterator[tuple[str, S]]:
    cursor = ScanCursor(since, "")
    while labels:
        rows = read_page(table, sorted(set(labels)), cursor)
        for _, key, data in rows:
            if data is not None:
                yield key, decode_value(table, key, data)
        if len(rows) < PAGE_SIZE:
            return
        cursor = ScanCursor(*rows[-1][:2])
