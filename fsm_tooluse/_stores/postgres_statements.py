"""The PostgreSQL store's schema and SQL statements."""

from typing import Literal

from fsm_tooluse._stores.paging import PAGE_SIZE

SWEEP_BATCH_SIZE = 512

type WriteOperation = Literal["insert", "update", "delete"]

_NOW = "date_part('epoch', statement_timestamp())"
_IS_UNEXPIRED = f"(stored.expires IS NULL OR stored.expires > {_NOW})"
_IS_CURRENT_ROW = f"stored.kind = $1 AND stored.key = $2 AND {_IS_UNEXPIRED}"
# A write that arrives after its sender's timeout is discarded.
_IS_BEFORE_DEADLINE = f"{_NOW} < $3"
_ROW_COLUMNS = "(version, value, expires, label, timestamp)"
_SET_NEW_ROW = f"""SET {_ROW_COLUMNS} = (
    excluded.version, excluded.value, excluded.expires, excluded.label, excluded.timestamp
)"""
_SKIP_FLUSH = "set_config('synchronous_commit', 'off', true)"

# A failed compare-and-swap must not be a serialization error. A plan cached for a small table
# must use its indexes, and must not be JIT-compiled because of the resulting cost estimate.
CONFIGURE_SESSION = """
    SELECT
        to_regclass($1) IS NOT NULL,
        set_config('statement_timeout', $2, false),
        set_config('default_transaction_isolation', 'read committed', false),
        set_config('enable_seqscan', 'off', false),
        set_config('enable_bitmapscan', 'off', false),
        set_config('jit', 'off', false),
        set_config('plan_cache_mode', 'force_generic_plan', false),
        CASE current_setting('synchronous_commit')
            WHEN 'off' THEN set_config('synchronous_commit', 'on', false)
        END
"""
# The timeline changes when a standby is promoted, or a backup is recovered to a point in time.
READ_TIMELINE = """
    SELECT CASE WHEN NOT pg_is_in_recovery() THEN left(pg_walfile_name(pg_current_wal_lsn()), 8) END
"""


class Statements:
    """The statements for one prefix, which must be safe inside a quoted identifier.

    Each statement on one key takes its table's name and the key as $1 and $2. A write also takes
    its deadline and whether it is synced as $3 and $4. Both return (server time, data, version,
    whether it wrote), where data and version are those before the statement, unless it wrote.
    A linked write takes the columns of a second row last.
    """

    def __init__(self, prefix: str) -> None:
        name = f"{prefix}_v1"
        self.table_name = table = f'"{name}"'
        # One implicit transaction. `IF NOT EXISTS` alone fails if two sessions race.
        self.create_schema = f"""
            SELECT pg_advisory_xact_lock({int.from_bytes(b"fsmt")});
            CREATE TABLE IF NOT EXISTS {table} (
                kind text COLLATE "C",
                key bytea,
                version bytea NOT NULL,
                value bytea NOT NULL,
                expires float8,
                label text COLLATE "C",
                timestamp float8,
                PRIMARY KEY (kind, key)
            );
            CREATE INDEX IF NOT EXISTS "{name}_expiry" ON {table} (expires)
                WHERE expires IS NOT NULL;
            CREATE INDEX IF NOT EXISTS "{name}_label" ON {table} (kind, label, timestamp, key)
                WHERE label IS NOT NULL
        """
        self.read = f"""
            SELECT {_NOW}, value, version, false
            FROM (SELECT) AS one_row LEFT JOIN {table} AS stored ON {_IS_CURRENT_ROW}
        """
        insert = f"""
            INSERT INTO {table} AS stored SELECT $1, $2, $5, $6, $7, $8, $9
            WHERE {_IS_BEFORE_DEADLINE}
            ON CONFLICT (kind, key) DO UPDATE {_SET_NEW_ROW} WHERE stored.expires <= {_NOW}
        """
        update = f"""
            UPDATE {table} AS stored SET {_ROW_COLUMNS} = ($5, $6, $7, $8, $9)
            WHERE {_IS_CURRENT_ROW} AND version = $10 AND {_IS_BEFORE_DEADLINE}
        """
        delete = f"""
            DELETE FROM {table} AS stored
            WHERE {_IS_CURRENT_ROW} AND version = $5 AND {_IS_BEFORE_DEADLINE}
        """
        self.writes: dict[WriteOperation, str] = {
            "insert": self._build_write(insert),
            "update": self._build_write(update),
            "delete": self._build_write(delete),
        }
        self.linked_writes: dict[WriteOperation, str] = {
            "insert": self._build_write(insert, self._build_linked_insert(10)),
            "update": self._build_write(update, self._build_linked_insert(11)),
        }
        self.read_all = (
            f"SELECT key, value FROM {table} AS stored WHERE kind = $1 AND {_IS_UNEXPIRED}"
        )
        self.read_page = f"""
            SELECT page.* FROM json_array_elements_text($2::json) AS labels (name), LATERAL (
                SELECT timestamp, key, value FROM {table} AS stored
                WHERE kind = $1 AND label = name AND (timestamp, key) > ($3, $4) AND {_IS_UNEXPIRED}
                ORDER BY timestamp, key LIMIT {PAGE_SIZE}
            ) AS page
            ORDER BY timestamp, key LIMIT {PAGE_SIZE}
        """
        self.sweep = f"""
            WITH deleted AS (
                DELETE FROM {table} WHERE expires <= {_NOW} AND ctid = ANY (ARRAY(
                    SELECT ctid FROM {table} WHERE expires <= {_NOW}
                    ORDER BY expires LIMIT {SWEEP_BATCH_SIZE} FOR UPDATE SKIP LOCKED
                ))
            )
            SELECT {_SKIP_FLUSH}
        """

    def _build_linked_insert(self, first_number: int) -> str:
        kind, key, *columns = (f"${first_number + offset}" for offset in range(6))
        return f""", linked AS (
            INSERT INTO {self.table_name} SELECT {kind}, {key}, $5, {", ".join(columns)}
            FROM written ON CONFLICT (kind, key) DO UPDATE {_SET_NEW_ROW}
        )"""

    def _build_write(self, statement: str, linked_insert: str = "") -> str:
        return f"""
            WITH written AS ({statement} RETURNING 1) {linked_insert}
            SELECT {_NOW}, value, version, is_written,
                CASE WHEN NOT ($4 AND is_written) THEN {_SKIP_FLUSH} END
            FROM (SELECT EXISTS (SELECT FROM written) AS is_written) AS outcome
            LEFT JOIN {self.table_name} AS stored ON NOT is_written AND {_IS_CURRENT_ROW}
        """
