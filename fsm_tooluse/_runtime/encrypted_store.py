"""Encrypts the values of every durable table, in front of any durable store."""

import dataclasses
import functools
import math
import os
from collections.abc import Collection, Iterator
from typing import Any, NamedTuple

import msgspec

from fsm_tooluse._policy.clock import Clock
from fsm_tooluse._policy.store import (
    IndexEntry,
    LinkedRow,
    Reducer,
    Store,
    StoreIdentity,
    StoreUnavailableError,
    Table,
)
from fsm_tooluse._serialization.encryption import Cipher, DecryptionError
from fsm_tooluse._stores import open_store
from fsm_tooluse._stores.value_codec import (
    ENCRYPTED_TAG,
    decode_value,
    encode_value,
    is_encrypted_value,
)


class _EncryptedValue(NamedTuple):
    """Stored as an array, which no table's type accepts, so a process without the key fails.

    An object could instead decode as a record with default fields, and a write could run twice.
    """

    tag: str
    token: str
    index_entry: IndexEntry | None


_ENCRYPTED_VALUES = Table(
    "an encrypted table", _EncryptedValue, _EncryptedValue(ENCRYPTED_TAG, "", None)
)


class EncryptedStore:
    """Binds each value to its table and key. Values stored without encryption are still read.

    Tables that are not durable hold only breaker and limit state, and are not encrypted.
    """

    durable = True

    def __init__(self, store: Store, cipher: Cipher) -> None:
        self._store = store
        self._cipher = cipher

    def update[S, E, R](
        self,
        table: Table[S],
        key: str,
        reducer: Reducer[S, E, R],
        event: E,
        linked_row: LinkedRow | None = None,
    ) -> R:
        if linked_row and linked_row.table.durable:
            encrypted = self._encrypt_value(*linked_row)
            linked_row = LinkedRow(_get_raw_table(linked_row.table), linked_row.key, encrypted)
        if not table.durable:
            return self._store.update(table, key, reducer, event, linked_row)

        def reduce_encrypted(stored: Any, event: E, now: float) -> tuple[Any, R]:
            old_value = self._decrypt_value(table, key, stored)
            new_value, result = reducer(old_value, event, now)
            if new_value is old_value:
                return stored, result
            return None if new_value is None else self._encrypt_value(table, key, new_value), result

        return self._store.update(_get_raw_table(table), key, reduce_encrypted, event, linked_row)

    def items[S](self, table: Table[S]) -> list[tuple[str, S]]:
        if not table.durable:
            return self._store.items(table)
        pairs = self._store.items(_get_raw_table(table))
        return [(key, self._decrypt_value(table, key, stored)) for key, stored in pairs]

    def scan[S](
        self, table: Table[S], labels: Collection[str], since: float = -math.inf
    ) -> Iterator[tuple[str, S]]:
        for key, stored in self._store.scan(_get_raw_table(table), labels, since):
            yield key, self._decrypt_value(table, key, stored)

    def get_identity(self) -> StoreIdentity:
        return self._store.get_identity()

    def __repr__(self) -> str:
        return repr(self._store)

    def _encrypt_value[S](self, table: Table[S], key: str, value: S) -> _EncryptedValue:
        token = self._cipher.encrypt(encode_value(value), f"{table.name}/{key}")
        index_entry = table.get_index_entry(value) if table.get_index_entry else None
        return _EncryptedValue(ENCRYPTED_TAG, token, index_entry)

    def _decrypt_value[S](self, table: Table[S], key: str, stored: Any) -> S:
        if stored is None:
            return table.default
        data = encode_value(stored)
        if is_encrypted_value(data):
            token = decode_value(_ENCRYPTED_VALUES, key, data).token
            try:
                data = self._cipher.decrypt(token, f"{table.name}/{key}")
            except DecryptionError as error:
                raise StoreUnavailableError(
                    f"cannot read the value of {key} in {table.name}: {error}"
                ) from None
        return decode_value(table, key, data)


@functools.lru_cache(maxsize=64)
def _get_raw_table(table: Table[Any]) -> Table[Any]:
    """Return a table that shares the data of `table`, and leaves its values undecoded."""

    def get_index_entry(stored: Any) -> Any:
        data = encode_value(stored)
        if is_encrypted_value(data):
            return decode_value(_ENCRYPTED_VALUES, "an entry", data).index_entry
        return table.get_index_entry and table.get_index_entry(
            decode_value(table, "an entry", data)
        )

    return dataclasses.replace(
        table,
        value_type=msgspec.Raw,
        default=None,
        get_index_entry=get_index_entry if table.get_index_entry else None,
    )


def open_encrypted_store(
    target: str | os.PathLike[str] | Store | None, clock: Clock, cipher: Cipher | None
) -> Store:
    """Open a store, encrypted if there is a `cipher` and the data leaves this process."""
    store = open_store(target, clock)
    return EncryptedStore(store, cipher) if cipher and store.durable else store
