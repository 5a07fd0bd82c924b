"""A bounded pool of PostgreSQL connections, with a client-side timeout on every statement.

psycopg_pool is not used: it connects from background threads, which do not survive a fork.
"""

import math
import selectors
import time
from collections.abc import Sequence
from queue import Empty, SimpleQueue
from typing import Any

from fsm_tooluse._extras import require_extra
from fsm_tooluse._forks import register_fork_reset
from fsm_tooluse._policy.store import StoreUnavailableError
from fsm_tooluse._stores.postgres_settings import PostgresSettings
from fsm_tooluse._stores.postgres_statements import CONFIGURE_SESSION, Statements

with require_extra("postgres"):
    import psycopg
    from psycopg import generators, pq
    from psycopg.abc import PQGen
    from psycopg.adapt import Transformer

# Firewalls drop idle connections silently, and detecting that would cost a timeout.
_MAX_IDLE_SECONDS = 60.0
_Selector = getattr(selectors, "PollSelector", selectors.SelectSelector)

type Row = tuple[Any, ...]


class PostgresError(StoreUnavailableError):
    """`sqlstate` is None unless the server reported the error."""

    sqlstate: str | None = None
    is_timeout = False


class _Connection(psycopg.Connection[Row]):
    timeout_seconds: float

    def wait[R](self, gen: PQGen[R], interval: float = 0.1, timeout: float | None = None) -> R:
        # The server's `statement_timeout` does not cover a stalled server or network.
        return super().wait(gen, interval, timeout or self.timeout_seconds)

    def __del__(self, *_: object) -> None:
        """Do not warn. libpq's handle closes itself, but only in the process that opened it."""


class _PooledConnection:
    """Holds what refers to `connection`. A reference cycle would delay closing a dropped one."""

    def __init__(self, connection: _Connection) -> None:
        self.close = connection.close
        self._connection = connection
        self._statement_names: dict[str, bytes] = {}
        self._transformer = Transformer(connection)
        self._selector = _Selector()
        self._selector.register(connection.fileno(), selectors.EVENT_READ)
        self._last_used_at = time.monotonic()

    def execute(self, statement: str, parameters: Sequence[object]) -> list[Row]:
        """Use psycopg's libpq wrapper, because a cursor would double the client's CPU time.

        The server infers the type of each parameter from `statement`.
        """
        pgconn = self._connection.pgconn
        if (name := self._statement_names.get(statement)) is None:
            name = b"statement_%d" % len(self._statement_names)
            pgconn.send_prepare(name, statement.encode())
            self._receive_result()
            self._statement_names[statement] = name
        values = [
            value if value is None or type(value) is bytes else str(value).encode()
            for value in parameters
        ]
        formats = [int(type(value) is bytes) for value in parameters]
        pgconn.send_query_prepared(name, values, formats, pq.Format.BINARY)
        result = self._receive_result()
        self._transformer.set_pgresult(result)
        rows = self._transformer.load_rows(0, result.ntuples, tuple)
        result.clear()
        self._last_used_at = time.monotonic()
        return rows

    def _receive_result(self) -> pq.abc.PGresult:
        connection = self._connection
        results: list[pq.abc.PGresult] = connection.wait(generators.execute(connection.pgconn))
        # A failed commit is a second result, after the statement's rows.
        for result in results:
            if result.status == pq.ExecStatus.FATAL_ERROR:
                raise psycopg.errors.error_from_result(result)
        return results[0]

    def is_reusable(self) -> bool:
        """An idle connection is readable only if the server is closing it."""
        is_recent = time.monotonic() - self._last_used_at < _MAX_IDLE_SECONDS
        return is_recent and not self._selector.select(0)


class PostgresPool:
    def __init__(self, settings: PostgresSettings, statements: Statements) -> None:
        self._settings = settings
        self._statements = statements
        self.reset()
        register_fork_reset(self)

    def reset(self) -> None:
        self._idle_connections: list[_PooledConnection] = []
        self._permits: SimpleQueue[None] = SimpleQueue()
        for _ in range(self._settings.max_connections):
            self._permits.put(None)

    def execute(self, statement: str, parameters: Sequence[object] = ()) -> list[Row]:
        """Run `statement` once, in its own transaction. Raises PostgresError."""
        permits = self._permits
        timeout = self._settings.timeout
        try:
            permits.get(timeout=timeout)
        except Empty:
            cause = f"no connection was free within socket_timeout={timeout:g} s"
            raise self.create_error(cause, is_timeout=True) from None
        start_time = time.monotonic()
        try:
            try:
                return self._execute(statement, parameters)
            except psycopg.errors.UndefinedTable:
                # The table was dropped, so nothing ran. A new connection creates it again.
                self._idle_connections.clear()
                return self._execute(statement, parameters)
        except (psycopg.Error, OSError) as error:
            raise self._convert_error(error, time.monotonic() - start_time >= timeout) from None
        finally:
            permits.put(None)

    def create_error(self, cause: str, *, is_timeout: bool) -> PostgresError:
        error = PostgresError(f"cannot use the store {self._settings.address}: {cause}")
        error.is_timeout = is_timeout
        return error

    def _convert_error(self, error: psycopg.Error | OSError, is_timeout: bool) -> PostgresError:
        sqlstate = getattr(error, "sqlstate", None)
        if sqlstate is None:
            # The idle connections may be broken too, and each would cost a timeout to detect it.
            self._idle_connections.clear()
        # The later lines of a server error can quote stored values.
        converted = self.create_error(str(error).partition("\n")[0], is_timeout=is_timeout)
        converted.sqlstate = sqlstate
        return converted

    def _execute(self, statement: str, parameters: Sequence[object]) -> list[Row]:
        connection = self._pop_idle_connection() or self._connect()
        try:
            rows = connection.execute(statement, parameters)
        except BaseException:
            connection.close()  # It may have an unread reply.
            raise
        self._idle_connections.append(connection)
        return rows

    def _pop_idle_connection(self) -> _PooledConnection | None:
        while True:
            try:
                connection = self._idle_connections.pop()
            except IndexError:
                return None
            if connection.is_reusable():
                return connection
            connection.close()

    def _connect(self) -> _PooledConnection:
        settings = self._settings
        connection = _Connection.connect(
            autocommit=True, cursor_factory=psycopg.RawCursor, **settings.libpq_parameters
        )
        connection.timeout_seconds = settings.timeout
        try:
            parameters = self._statements.table_name, str(math.ceil(settings.timeout * 1000))
            has_table = connection.execute(CONFIGURE_SESSION, parameters).fetchall()[0][0]
            # A role without the CREATE privilege can use an existing table.
            if not has_table:
                connection.execute(self._statements.create_schema)
        except BaseException:
            connection.close()
            raise
        return _PooledConnection(connection)
