"""Creating the store's SQLite file, checking its application id, and migrating its format."""

import os
import sqlite3
import sys
import time
from contextlib import ExitStack, suppress
from pathlib import Path
lazy import fcntl

_APPLICATION_ID = int.from_bytes(b"fsmt")
# The statements at index N upgrade a file from format version N. An empty file has version 0.
# Release 0.1.0 created the table WITHOUT ROWID, which works too, but is slower for large values.
_MIGRATIONS = (
    (
        """CREATE TABLE fsm_tooluse (
            kind TEXT, key TEXT, value BLOB NOT NULL, expires REAL, PRIMARY KEY (kind, key)
        )""",
        "CREATE INDEX fsm_tooluse_expiry ON fsm_tooluse (expires) WHERE expires NOT NULL",
        f"PRAGMA application_id = {_APPLICATION_ID}",
    ),
    (
        "ALTER TABLE fsm_tooluse ADD COLUMN label TEXT",
        "ALTER TABLE fsm_tooluse ADD COLUMN timestamp REAL",
        """CREATE INDEX fsm_tooluse_label ON fsm_tooluse (kind, label, timestamp, key)
        WHERE label NOT NULL""",
    ),
)
_FORMAT_VERSION = len(_MIGRATIONS)
_IDENTITY_QUERY = """
    SELECT application_id, user_version, (SELECT count(*) FROM sqlite_master)
    FROM pragma_application_id, pragma_user_version
"""


def open_database(path: Path, timeout_seconds: float) -> sqlite3.Connection:
    """Connect to the store at `path`. Raise for any other file, and leave it unmodified."""
    if not path.exists():
        _create_file(path)
    connection = sqlite3.connect(
        path, timeout=timeout_seconds, isolation_level=None, check_same_thread=False
    )
    try:
        application_id, version, table_count = connection.execute(_IDENTITY_QUERY).fetchone()
        if not (application_id or version or table_count):
            # Held calls contain secrets, so restrict even an empty file that the user created.
            with suppress(PermissionError):
                path.chmod(0o600)
            _enable_wal(connection, timeout_seconds)
        elif application_id != _APPLICATION_ID:
            raise sqlite3.DatabaseError("it is another program's database; use a separate file")
        elif version > _FORMAT_VERSION:
            raise sqlite3.DatabaseError(f"its format is version {version}; upgrade fsm_tooluse")
        connection.execute("PRAGMA secure_delete = ON")
        if version < _FORMAT_VERSION:
            _migrate_schema(connection)
    except BaseException:
        connection.close()
        raise
    return connection


def is_busy(error: BaseException | None) -> bool:
    """Return whether `error` means that another connection holds a lock."""
    return getattr(error, "sqlite_errorcode", 0) & 0xFF == sqlite3.SQLITE_BUSY


def _migrate_schema(connection: sqlite3.Connection) -> None:
    with connection:
        connection.execute("BEGIN IMMEDIATE")
        # Another process may have migrated the file while this one waited for the write lock.
        (version,) = connection.execute("PRAGMA user_version").fetchone()
        for new_version, statements in enumerate(_MIGRATIONS[version:], version + 1):
            for statement in *statements, f"PRAGMA user_version = {new_version}":
                connection.execute(statement)


def _create_file(path: Path) -> None:
    path.parent.mkdir(parents=True, exist_ok=True)
    with ExitStack() as stack:
        # The WAL files of a deleted store would corrupt the new one. The directory lock keeps a
        # slower process from removing the new WAL files. Windows cannot delete an open store.
        if sys.platform != "win32":
            directory_descriptor = os.open(path.parent, os.O_RDONLY)
            stack.callback(os.close, directory_descriptor)
            fcntl.flock(directory_descriptor, fcntl.LOCK_EX)
            if path.exists():
                return
            for suffix in "-wal", "-shm":
                Path(f"{path}{suffix}").unlink(missing_ok=True)
        path.touch(0o600)


def _enable_wal(connection: sqlite3.Connection, timeout_seconds: float) -> None:
    # SQLite does not apply its busy timeout to this pragma when two processes race for it.
    deadline = time.monotonic() + timeout_seconds
    while True:
        try:
            connection.execute("PRAGMA journal_mode = WAL").fetchall()
            return
        except sqlite3.OperationalError as error:
            if not is_busy(error) or time.monotonic() > deadline:
                raise
            time.sleep(0.01)
