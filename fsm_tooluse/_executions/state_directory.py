"""The log in the user's state directory, which arbitrates replays without a durable store."""

import os
import zlib
from collections.abc import Callable
from contextlib import suppress
from functools import cached_property
from pathlib import Path

lazy from platformdirs import user_state_path

from fsm_tooluse._executions.log import ExecutionLog
from fsm_tooluse._policy.store import Store, StoreUnavailableError

# Keys share these empty files by hash, so none has to be deleted.
_MAX_MARKER_COUNT = 4096


class StateDirectory:
    def __init__(self, open_store: Callable[[Path], Store]) -> None:
        self._open_store = open_store

    @property
    def path(self) -> Path:
        return user_state_path("fsm-tooluse") / "state.db"

    def exists(self) -> bool:
        return os.path.isfile(self.path)

    def has_marker(self, key: str) -> bool:
        """True if `create_marker` was called for `key`, or for another with the same hash."""
        return os.access(self._get_marker_path(key), os.F_OK)

    def create_marker(self, key: str) -> None:
        with suppress(OSError):  # The store cannot be written either.
            os.makedirs(self._marker_directory, 0o700, exist_ok=True)
            Path(self._get_marker_path(key)).touch(0o600)

    def _get_marker_path(self, key: str) -> str:
        return f"{self._marker_directory}{os.sep}{zlib.crc32(key.encode()) % _MAX_MARKER_COUNT}"

    @cached_property
    def _marker_directory(self) -> str:
        try:
            return str(self.path.with_name("markers"))
        except RuntimeError:  # The user has no home directory.
            return os.devnull

    @cached_property
    def log(self) -> ExecutionLog:
        """Opens the store, creating it if necessary. Raises StoreUnavailableError."""
        try:
            return ExecutionLog(self._open_store(self.path))
        except (ValueError, OSError, RuntimeError) as error:
            raise StoreUnavailableError(str(error)) from None

    @cached_property
    def store_id(self) -> str | None:
        """The store's id, or None if it cannot be opened, as on a read-only file system."""
        try:
            return self.log.store.get_identity().id
        except StoreUnavailableError:
            return None
