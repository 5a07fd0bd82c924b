"""The PostgreSQL store: schema, round trips, and behaviour during server failures."""

import os
import signal
import socket
import threading
import time
from contextlib import contextmanager, suppress

import psycopg
import pytest

from fsm_tooluse import Runtime, ToolError, function_tool
from fsm_tooluse._policy.clock import Clock
from fsm_tooluse._policy.store import (
    IndexEntry,
    StoreUnavailableError,
    Table,
    get_value,
    swap_value,
)
from fsm_tooluse._stores import open_store
from fsm_tooluse._stores.postgres_statements import SWEEP_BATCH_SIZE
from fsm_tooluse.testing import FakeClock
from tests.stores.concurrency import run_concurrently, wait_until
from tests.stores.postgres_server import PASSWORD, PostgresServer
from tests.support import create_scripted_tool

pytestmark = pytest.mark.integration

COUNTS = Table("counts.v1", int, 0)
STATUSES = Table("statuses.v1", str, "", get_index_entry=lambda label: IndexEntry(label, 0, None))


def increment(count, amount, _now):
    return count + amount, count


def create_runtime(url, clock=None, **options):
    runtime = Runtime(store=url, clock=clock)
    runtime.add(function_tool(create_scripted_tool(1), name="tool", effect="read", **options))
    return runtime


@pytest.fixture
def prefix():
    return f"test_{os.urandom(4).hex()}"


@pytest.fixture
def url(shared_postgres, prefix):
    return f"{shared_postgres.url}?prefix={prefix}&application_name={prefix}&socket_timeout=10"


@pytest.fixture
def store(url):
    return open_store(url, Clock())


@pytest.fixture
def get_backend_pids(shared_postgres, prefix):
    query = f"SELECT pid FROM pg_stat_activity WHERE application_name = '{prefix}'"
    return lambda: [pid for (pid,) in shared_postgres.execute(query)]


@pytest.fixture(scope="module")
def restartable_postgres(postgres_installed):
    with PostgresServer() as server:
        yield server


@contextmanager
def run_resetting_proxy(server, should_reset):
    """Yield a port. While `should_reset` is set, a write's reply becomes a closed connection."""

    def forward_bytes(source, destination, is_reply):
        with suppress(OSError):
            while data := source.recv(65536):
                if is_reply and b"SELECT 1\0" in data and should_reset.is_set():
                    should_reset.clear()
                    break
                destination.sendall(data)
            destination.shutdown(socket.SHUT_RDWR)
        source.close()

    def accept_connections():
        with suppress(OSError):
            while True:
                client, _ = listener.accept()
                backend = socket.create_connection(("127.0.0.1", server.port))
                for arguments in (client, backend, False), (backend, client, True):
                    threading.Thread(target=forward_bytes, args=arguments, daemon=True).start()

    with socket.create_server(("127.0.0.1", 0)) as listener:
        threading.Thread(target=accept_connections, daemon=True).start()
        yield listener.getsockname()[1]
        listener.shutdown(socket.SHUT_RDWR)


def test_concurrent_processes_create_one_table(store):
    run_concurrently(8, lambda _: store.update(COUNTS, "key", increment, 1))
    assert store.items(COUNTS) == [("key", 8)]


def test_dropped_table_is_created_again_with_new_id(shared_postgres, store, prefix):
    old_id = store.get_identity().id
    shared_postgres.execute(f"DROP TABLE {prefix}_v1")
    assert store.update(COUNTS, "key", increment, 1) == 0
    assert store.get_identity().id != old_id


def test_role_without_create_privilege_uses_existing_table(shared_postgres, store, url, prefix):
    old_id = store.get_identity().id
    shared_postgres.execute(
        f"""CREATE ROLE {prefix} LOGIN PASSWORD '{PASSWORD}';
        ALTER ROLE {prefix} SET default_transaction_isolation = serializable;
        GRANT SELECT, INSERT, UPDATE, DELETE ON {prefix}_v1 TO {prefix}"""
    )
    limited = open_store(url.replace("tester", prefix), Clock())
    run_concurrently(4, lambda _: [limited.update(COUNTS, "key", increment, 1) for _ in range(10)])
    assert (limited.items(COUNTS), limited.get_identity().id) == ([("key", 40)], old_id)


def test_insert_and_later_updates_cost_one_statement_each(store, monkeypatch):
    monkeypatch.setattr("fsm_tooluse._stores.postgres._MAX_CLOCK_SAMPLE_AGE_SECONDS", 600)
    store.update(STATUSES, "first", swap_value, "running")
    statements = []
    execute = store._pool.execute
    monkeypatch.setattr(
        store._pool, "execute", lambda *args: statements.append(0) or execute(*args)
    )
    previous = [store.update(STATUSES, "key", swap_value, new) for new in ("held", "running", None)]
    assert (previous, len(statements)) == (["", "held", "running"], 3)


def test_reducer_exception_on_mispredicted_value_is_not_raised(store, url):
    store.update(COUNTS, "other", increment, 1)
    open_store(url, Clock()).update(COUNTS, "key", increment, 4)
    store.update(COUNTS, "other", get_value, None)
    assert store.update(COUNTS, "key", lambda count, *_: (count + 1, 8 // count), None) == 2


def test_only_synced_writes_wait_for_flush(shared_postgres, url, prefix):
    store = open_store(f"{url}&options=-csynchronous_commit%3Doff", Clock())
    store.items(COUNTS)
    # A deferred trigger runs at commit, and so observes the setting that the commit uses.
    shared_postgres.execute(
        f"""CREATE TABLE {prefix}_log (id serial, setting text);
        CREATE FUNCTION {prefix}() RETURNS trigger LANGUAGE plpgsql AS $$ BEGIN
            INSERT INTO {prefix}_log (setting) VALUES (current_setting('synchronous_commit'));
            RETURN NULL;
        END $$;
        CREATE CONSTRAINT TRIGGER log_setting AFTER INSERT OR UPDATE ON {prefix}_v1
            INITIALLY DEFERRED FOR EACH ROW EXECUTE FUNCTION {prefix}()"""
    )
    for flags in [{}, {"synced": False}, {}, {"durable": False}] * 4:
        store.update(Table("counts.v1", int, 0, **flags), "key", increment, 1)
    settings = shared_postgres.execute(f"SELECT setting FROM {prefix}_log ORDER BY id")
    assert settings == [("on",), ("off",)] * 8


def test_expired_rows_are_swept_in_bounded_batches(shared_postgres, store, prefix):
    store.items(COUNTS)
    shared_postgres.execute(
        f"""INSERT INTO {prefix}_v1 SELECT 'old.v1', int4send(n), '', '1', 1
        FROM generate_series(1, {SWEEP_BATCH_SIZE + 10}) AS n"""
    )
    count_query = f"SELECT count(*) FROM {prefix}_v1"
    store.update(COUNTS, "key", increment, 1)
    assert shared_postgres.execute(count_query) == [(11,)]
    for _ in range(SWEEP_BATCH_SIZE // 4):
        store.update(COUNTS, "key", increment, 1)
    assert shared_postgres.execute(count_query) == [(1,)]


def test_threads_share_at_most_max_connections(url, get_backend_pids):
    store = open_store(f"{url}&max_connections=2", Clock())
    run_concurrently(12, lambda index: store.update(COUNTS, str(index), increment, 1), threads=True)
    assert len(get_backend_pids()) <= 2
    assert len(store.items(COUNTS)) == 12


def test_forked_child_leaves_parent_connection_open(store, get_backend_pids):
    store.update(COUNTS, "key", increment, 1)
    parent_pids = get_backend_pids()
    (pids_in_child,) = run_concurrently(1, lambda _: store.items(COUNTS) and get_backend_pids())
    assert len(pids_in_child) == 2
    assert store.update(COUNTS, "key", increment, 1) == 1
    wait_until(lambda: get_backend_pids() == parent_pids)


def test_workers_with_clock_skew_agree_on_cooldown(url):
    behind, ahead = (
        create_runtime(url, FakeClock(time.time() + hours * 3600)) for hours in (-5, 5)
    )
    behind.open_breaker("tool", 100)
    assert 50 < ahead.call("tool").error.retry_after <= 100.1


def test_write_with_lost_reply_is_applied_once_and_returns_its_result(shared_postgres, url):
    should_reset = threading.Event()

    def increment_and_reset(count, amount, now):
        if count:
            should_reset.set()
        return increment(count, amount, now)

    with run_resetting_proxy(shared_postgres, should_reset) as port:
        store = open_store(url.replace(f":{shared_postgres.port}/", f":{port}/"), Clock())
        store.update(COUNTS, "key", increment, 1)
        assert store.update(COUNTS, "key", increment_and_reset, 1) == 1
        assert not should_reset.is_set()
        assert store.update(COUNTS, "key", get_value, None) == 2


def test_stalled_server_times_out_and_discards_late_write(store, url, get_backend_pids):
    open_store(url, Clock()).update(COUNTS, "key", increment, 1)
    wait_until(lambda: not get_backend_pids())
    store = open_store(f"{url}&socket_timeout=1", Clock())
    store.items(COUNTS)
    (pid,) = get_backend_pids()

    def suspend_backend_and_increment(count, amount, now):
        os.kill(pid, signal.SIGSTOP)
        return increment(count, amount, now)

    try:
        with pytest.raises(StoreUnavailableError, match="timeout"):
            store.update(COUNTS, "key", suspend_backend_and_increment, 1)
    finally:
        os.kill(pid, signal.SIGCONT)
    wait_until(lambda: not get_backend_pids())
    assert store.update(COUNTS, "key", get_value, None) == 1


def test_locked_table_times_out(shared_postgres, store, url, prefix):
    store.items(COUNTS)
    with psycopg.connect(shared_postgres.url) as connection:
        connection.execute(f"LOCK TABLE {prefix}_v1")
        with pytest.raises(StoreUnavailableError, match="timeout"):
            open_store(f"{url}&socket_timeout=0.3", Clock()).update(COUNTS, "key", increment, 1)
    assert store.items(COUNTS) == []


def test_program_starts_during_outage_and_held_call_survives_crash(restartable_postgres, prefix):
    url = f"{restartable_postgres.url}?prefix={prefix}&socket_timeout=10"
    old_runtime = create_runtime(url, approval=True)
    held = old_runtime.call("tool")
    identity = open_store(url, Clock()).get_identity()
    restartable_postgres.kill()
    try:
        new_runtime = create_runtime(url, max_concurrency=1)
        assert new_runtime.call("tool").result == 1
        with pytest.raises(ToolError) as raised:
            new_runtime.resume(held.id, approve=True)
        assert raised.value.code == "store_unavailable"
    finally:
        restartable_postgres.start()
    assert old_runtime.resume(held.id, approve=True).result == 1
    assert open_store(url, Clock()).get_identity() == identity


def test_promotion_of_standby_sets_data_lost_at(restartable_postgres, prefix):
    store = open_store(f"{restartable_postgres.url}?prefix={prefix}&socket_timeout=10", Clock())
    store_id = store.get_identity().id
    restartable_postgres.kill()
    (restartable_postgres.data_directory / "standby.signal").touch()
    restartable_postgres.start()
    with pytest.raises(StoreUnavailableError, match="read-only"):
        store.update(COUNTS, "key", increment, 1)
    restartable_postgres.run_program("pg_ctl", "promote")
    identity = store.get_identity()
    assert identity.id == store_id
    assert identity.data_lost_at is not None
    assert store.get_identity() == identity


def test_identity_works_without_privilege_to_read_timeline(restartable_postgres, prefix):
    restartable_postgres.execute(
        f"""CREATE ROLE {prefix} LOGIN PASSWORD '{PASSWORD}';
        CREATE SCHEMA AUTHORIZATION {prefix};
        REVOKE EXECUTE ON FUNCTION pg_walfile_name FROM PUBLIC"""
    )
    store = open_store(restartable_postgres.url.replace("tester", prefix), Clock())
    identity = store.get_identity()
    assert store.get_identity() == (identity.id, None)


def test_scan_page_reads_few_blocks_of_large_table(shared_postgres, store, prefix):
    assert list(store.scan(STATUSES, ["a"])) == []
    shared_postgres.execute(
        f"""INSERT INTO {prefix}_v1 SELECT 'statuses.v1', n::text::bytea, '', '"a"', NULL, 'a', n
        FROM generate_series(1, 50000) AS n"""
    )
    statement = f"EXPLAIN (ANALYZE, BUFFERS, FORMAT JSON) {store._statements.read_page}"
    plan = store._pool.execute(statement, (STATUSES.name, '["a", "b"]', 25000.0, b""))[0][0][0][
        "Plan"
    ]
    assert plan["Actual Rows"] == 100
    assert plan["Shared Hit Blocks"] + plan["Shared Read Blocks"] < 50


def test_wrong_password_is_never_revealed(shared_postgres, url, caplog):
    wrong_url = url.replace(PASSWORD, "hunter3")
    assert create_runtime(wrong_url).call("tool").result == 1
    expected_message = f"127.0.0.1:{shared_postgres.port}/postgres.*password authentication failed"
    with pytest.raises(ToolError, match=expected_message) as raised:
        create_runtime(wrong_url).pending()
    assert "store_unavailable" in caplog.text
    assert "hunter" not in f"{caplog.text} {raised.value} {open_store(wrong_url, Clock())!r}"


def test_unix_socket_and_short_scheme_are_supported(shared_postgres, store, prefix):
    location = f"host={shared_postgres.directory}&port={shared_postgres.port}"
    url = f"postgres:///postgres?{location}&user=tester&password={PASSWORD}&prefix={prefix}"
    assert open_store(url, Clock()).get_identity() == store.get_identity()


@pytest.mark.parametrize(
    "invalid_url",
    [
        "postgresql:/me:hunter2@127.0.0.1:1/db",
        "postgresql://me:a@hunter2@127.0.0.1:1/db",
        "postgresql://me:1/hunter2@127.0.0.1:1/db",
        "postgresql://me:a?hunter2@127.0.0.1:1/db",
        "postgresql://me:hunter2%zz@127.0.0.1:1/db",
        "postgresql://me:hunter2/db",
        "postgresql://127.0.0.1:1?password=a@hunter2",
        "postgresql://127.0.0.1:1?password=a&hunter2",
        "postgresql://me:hunter2@127.0.0.1:1/db?prefx=a",
        "postgresql://me:hunter2@127.0.0.1:1/db?prefix=a%22b",
        "postgresql://me:hunter2@127.0.0.1:1/db?socket_timeout=0",
        "postgresql://me:hunter2@127.0.0.1:1/db?socket_timeout=nan",
        "postgresql://me:hunter2@127.0.0.1:1/db?max_connections=0",
    ],
)
def test_invalid_url_is_rejected_without_revealing_password(invalid_url):
    with pytest.raises(ValueError, match="must look like postgresql://") as raised:
        Runtime(store=invalid_url)
    assert "hunter2" not in str(raised.value)
