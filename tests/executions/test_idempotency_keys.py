import asyncio
import hashlib
import threading
import uuid
from concurrent.futures import ThreadPoolExecutor

import pytest
from pydantic import BaseModel, Field

from fsm_tooluse import NetworkError, ProtocolError, Runtime, current_call
from fsm_tooluse.catalog import load_runtime
from fsm_tooluse.replay import replay
from fsm_tooluse.testing import FlakyServer
from tests.support import format_triggers

ORDER = {"order": "7"}
REFUSED = NetworkError("connection refused", maybe_executed=False)
DECLINED = ProtocolError("HTTP 402", status=402, maybe_executed=False)


def test_second_call_gets_stored_result(driver, bank, store_target):
    runtime = bank.create_runtime(store_target)
    first = driver.call(runtime, "charge", ORDER, idempotency_key="k")
    second = driver.call(runtime, "charge", {**ORDER, "cents": "100"}, idempotency_key="k")
    assert (second.result, second.attempts, second.duplicate_of) == (first.result, 0, first.id)
    assert (format_triggers(second), bank.charges) == ("start attempt respond succeed", ["7"])
    assert runtime.get_execution(second.id).call_id == first.id


@pytest.mark.parametrize(("fault", "status"), [(REFUSED, "failed"), (DECLINED, "rejected")])
def test_second_call_runs_if_first_did_not_execute(bank, store_target, fault, status):
    runtime = bank.create_runtime(store_target)
    bank.faults = [fault]
    first = runtime.call("charge", ORDER, idempotency_key="k")
    assert runtime.get_execution(first.id).status == status
    assert runtime.call("charge", ORDER, idempotency_key="k").state == "SUCCESS"
    assert (runtime.get_execution(first.id).status, bank.charges) == ("succeeded", ["7"])


def test_in_doubt_write_blocks_its_key_and_its_fallback_for_ever(bank, clock):
    runtime = bank.create_runtime(clock=clock, fallback="spare")
    runtime.tool(effect="write", name="spare")(bank.charge)
    bank.faults = [ConnectionResetError()]
    runtime.call("charge", ORDER, idempotency_key="k")
    clock.advance(400 * 86400)
    second = runtime.call("charge", ORDER, idempotency_key="k")
    assert (second.stop_reason, second.error.maybe_executed) == ("unsafe_to_repeat", True)
    assert bank.charges == ["7"]


def test_key_with_other_arguments_conflicts(bank, store_target):
    runtime = bank.create_runtime(store_target)
    runtime.call("charge", ORDER, idempotency_key="k")
    other = runtime.call("charge", {"order": "8"}, idempotency_key="k")
    assert (other.error.code, bank.charges) == ("idempotency_conflict", ["7"])


def test_key_is_scoped_and_expires(bank, clock):
    runtime = bank.create_runtime(clock=clock, idempotency_key_ttl=60)
    for tenant in "a", "b", "a":
        runtime.call("charge", ORDER, idempotency_key="k", scope={"tenant": tenant})
    assert len(bank.charges) == 2
    clock.advance(61)
    runtime.call("charge", ORDER, idempotency_key="k", scope={"tenant": "a"})
    assert len(bank.charges) == 3


def test_key_function_deduplicates_and_may_decline(bank, store_target):
    def get_key(call):
        return None if call.arguments["order"] == "guest" else call.arguments["order"]

    runtime = bank.create_runtime(store_target, idempotency_key=get_key)
    for order in "7", "7", "guest", "guest":
        runtime.call("charge", {"order": order}).unwrap()
    assert bank.charges == ["7", "guest", "guest"]


@pytest.mark.parametrize("get_key", [lambda call: call.arguments["id"], lambda _: "", lambda _: []])
def test_call_with_failing_key_function_does_not_run(bank, get_key):
    call = bank.create_runtime(idempotency_key=get_key).call("charge", ORDER)
    assert (call.state, call.maybe_executed, bank.charges) == ("FAILURE", False, [])


def test_generated_default_is_not_a_conflict():
    class Charge(BaseModel):
        request_id: str = Field(default_factory=lambda: uuid.uuid4().hex)

    runtime = Runtime()

    @runtime.tool(effect="write")
    def create_charge(charge: Charge):
        return charge.request_id

    first, second = (
        runtime.call("create_charge", {"charge": {}}, idempotency_key="k") for _ in range(2)
    )
    assert first.unwrap() == second.unwrap()


def test_concurrent_calls_wait_for_the_owner(store_target):
    runtime = Runtime(store=store_target)
    callers_started = threading.Barrier(5, timeout=20)
    charges = []

    @runtime.tool(effect="write")
    def charge():
        charges.append(1)
        callers_started.wait()
        return len(charges)

    def call_charge():
        return runtime.call("charge", idempotency_key="k").unwrap()

    with ThreadPoolExecutor(4) as pool:
        futures = [
            pool.submit(lambda: (callers_started.wait(), call_charge())[1]) for _ in range(4)
        ]
        assert call_charge() == 1
    assert [future.result() for future in futures] == [1] * 4


def test_duplicate_of_held_call_is_not_held_again(bank, store_target):
    runtime = bank.create_runtime(store_target, approval=True)
    held = runtime.call("charge", ORDER, idempotency_key="k")
    assert runtime.call("charge", ORDER, idempotency_key="k").error.code == "awaiting_approval"
    result = runtime.resume(held.id, approve=True).unwrap()
    assert runtime.call("charge", ORDER, idempotency_key="k").result == result
    assert (bank.charges, runtime.pending()) == (["7"], [])


@pytest.mark.parametrize("replay_first", [True, False])
def test_replay_and_same_key_execute_once_between_them(bank, store_target, journal, replay_first):
    runtime = bank.create_runtime(store_target, journal=journal)
    bank.faults = [REFUSED]
    runtime.call("charge", ORDER, idempotency_key="k")
    old_log = journal.copy(journal.with_name("old.jsonl"))
    operations = [
        lambda: replay(bank.create_runtime(store_target), old_log),
        lambda: runtime.call("charge", ORDER, idempotency_key="k").unwrap(),
    ]
    for operation in operations if replay_first else reversed(operations):
        operation()
    assert bank.charges == ["7"]


def test_catalog_names_the_key_argument(tmp_path):
    with FlakyServer() as server:
        catalog = tmp_path / "tools.yaml"
        entry = (
            f"{{name: charge, method: POST, url: '{server.url}/{{order}}', idempotency_key: order}}"
        )
        catalog.write_text(f"tools:\n  - {entry}\n")
        runtime = load_runtime(str(catalog))
        for order in "7", "7", "8":
            runtime.call("charge", {"order": order}).unwrap()
    assert len(server.requests) == 2


def test_key_lifetime_starts_when_the_operation_is_settled(bank, clock):
    runtime = bank.create_runtime(clock=clock, approval=True)
    held = runtime.call("charge", ORDER, idempotency_key="k")
    clock.advance(3 * 86400)
    runtime.resume(held.id, approve=True)
    assert runtime.call("charge", ORDER, idempotency_key="k").duplicate_of == held.id


def test_duplicate_that_is_cancelled_while_waiting_is_not_replayed(journal):
    runtime = Runtime(journal)
    charges = []

    async def cancel_duplicate():
        has_started = asyncio.Event()
        may_finish = asyncio.Event()

        @runtime.tool(effect="write")
        async def charge():
            charges.append(1)
            has_started.set()
            await may_finish.wait()

        owner = asyncio.create_task(runtime.acall("charge", idempotency_key="k"))
        await has_started.wait()
        with pytest.raises(TimeoutError):
            await asyncio.wait_for(runtime.acall("charge", idempotency_key="k"), 0.1)
        may_finish.set()
        await owner

    asyncio.run(cancel_duplicate())
    assert (replay(runtime, journal).counts, charges) == ({"skipped": 1}, [1])


def test_order_of_integer_keys_is_not_a_conflict():
    runtime = Runtime()
    orders = []

    @runtime.tool(effect="write", idempotency_key=lambda call: "k")
    def create_order(quantities: dict[int, int]):
        orders.append(quantities)

    create_order({1: 5, 2: 7})
    create_order({2: 7, 1: 5})
    assert len(orders) == 1


@pytest.mark.parametrize("effect", ["write", "idempotent"])
def test_key_derived_from_secret_argument_is_not_logged(journal, effect):
    runtime = Runtime(journal)
    keys = []

    @runtime.tool(effect=effect, idempotency_key=lambda call: f"pay-{call.arguments['token']}")
    def pay(token: str):
        keys.append(current_call().idempotency_key)

    for token in "first-card-value", "first-card-value", "other-card-value":
        pay(token)
    assert len(keys) == len(set(keys)) == 2
    assert "card-value" not in journal.read_text()


@pytest.mark.parametrize("effect", ["write", "idempotent"])
def test_caller_key_with_secret_argument_is_not_logged(driver, journal, tmp_path, effect):
    runtime = Runtime(journal, store=tmp_path / "state.db")

    @runtime.tool(effect=effect)
    def pay(token: str, cents: int):
        return cents

    rejected, first, second = (
        driver.call(
            runtime, "pay", {"token": "card-value", "cents": cents}, idempotency_key="a-card-value"
        )
        for cents in ("many", 5, 5)
    )
    assert rejected.error.code == "invalid_arguments"
    assert (second.result, second.duplicate_of) == (5, first.id)
    assert "card-value" not in journal.read_text()
    assert not any(b"card-value" in path.read_bytes() for path in tmp_path.glob("state.db*"))


def test_short_secret_in_key_is_not_logged_and_does_not_select_the_record(journal):
    runtime = Runtime(journal)

    @runtime.tool(effect="write", idempotency_key=lambda call: call.arguments["reference"])
    def withdraw(reference: str, pin: str):
        return 1

    first = runtime.call("withdraw", {"reference": "account:4821", "pin": "4821"})
    assert "account:4821" not in journal.read_text()
    assert "account" not in first.idempotency_key
    second = runtime.call("withdraw", {"reference": "account:4821", "pin": "7777"})
    assert second.error.code == "idempotency_conflict"


@pytest.mark.parametrize("key", ["old-made-up:7", "old-made-up", "4821"])
@pytest.mark.parametrize("is_derived", [True, False])
def test_hashed_key_conflicts_with_the_same_key_unhashed(driver, key, is_derived):
    runtime = Runtime()
    pay = runtime.tool(name="pay", effect="write", idempotency_key=lambda call: key)
    pay(lambda token: 1)
    first, second = (
        driver.call(runtime, "pay", {"token": token}, idempotency_key=None if is_derived else key)
        for token in (key.partition(":")[0], "new-made-up")
    )
    assert first.idempotency_key != key
    assert (first.result, second.attempts, second.error.code) == (1, 0, "idempotency_conflict")


@pytest.mark.parametrize("effect", ["write", "idempotent"])
def test_key_does_not_execute_again_after_its_argument_is_declared_secret(tmp_path, effect):
    customers = []
    for secrets in [], ["customer"]:
        runtime = Runtime(store=tmp_path / "state.db")
        bill = runtime.tool(name="bill", effect=effect, secrets=secrets)
        bill(lambda customer: customers.append(customer))
        runtime.call("bill", {"customer": "acme-corp"}, idempotency_key="may-acme-corp")
    assert customers == ["acme-corp"]


def test_operation_in_doubt_is_not_sent_again_under_the_hashed_key(tmp_path):
    customer = "acme-corp" * 6
    sent_keys = []

    def bill(customer: str):
        sent_keys.append(current_call().idempotency_key)
        raise TimeoutError

    for secrets in [], ["customer"]:
        runtime = Runtime(store=tmp_path / "state.db", retry=None)
        runtime.tool(effect="idempotent", secrets=secrets)(bill)
        runtime.call("bill", {"customer": customer}, idempotency_key=customer)
    assert sent_keys == [customer]


@pytest.mark.parametrize("scope", [None, {"tenant": "acme"}])
def test_hashed_key_of_an_earlier_call_selects_its_record(scope):
    runtime = Runtime()
    runtime.tool(name="pay", effect="write")(lambda token: 1)
    arguments = {"token": "made-up-value"}
    first = runtime.call("pay", arguments, idempotency_key="a-made-up-value", scope=scope)
    second = runtime.call("pay", arguments, idempotency_key=first.idempotency_key, scope=scope)
    assert "made-up" not in first.idempotency_key
    assert second.duplicate_of == first.id


def test_passed_and_derived_key_with_short_secret_are_sent_as_one_key(journal):
    runtime = Runtime(journal, retry=None)
    sent_keys = []

    @runtime.tool(effect="idempotent", idempotency_key=lambda call: "account:4821")
    def withdraw(pin: str):
        sent_keys.append(current_call().idempotency_key)
        raise TimeoutError

    for key in None, "account:4821":
        runtime.call("withdraw", {"pin": "4821"}, idempotency_key=key)
    assert sent_keys[0] == sent_keys[1]
    assert "account:4821" not in journal.read_text()


def test_digests_of_a_short_secret_are_salted_and_stretched(tmp_path, monkeypatch):
    runtime = Runtime(store=tmp_path / "state.db")
    hashes = []
    scrypt = hashlib.scrypt
    monkeypatch.setattr(
        hashlib, "scrypt", lambda *a, **k: hashes.append(scrypt(*a, **k)) or hashes[-1]
    )

    @runtime.tool(effect="write", idempotency_key=lambda call: call.arguments["card_number"])
    def charge(card_number: str):
        return 1

    def call_charge(key, card_number="4242424242424242"):
        return runtime.call("charge", {"card_number": card_number}, idempotency_key=key)

    calls = [call_charge(key) for key in ("a", "b", None)]
    digests = {runtime.get_execution(call.id).record.argument_digests[0] for call in calls}
    assert len(digests) == 3
    assert digests <= {each.hex() for each in hashes}
    assert "4242424242424242" not in calls[2].idempotency_key
    assert call_charge("a").duplicate_of == calls[0].id
    assert call_charge("4242424242424242").duplicate_of == calls[2].id
    assert call_charge("a", "5555555555554444").error.code == "idempotency_conflict"


def test_memory_store_keeps_the_type_of_a_local_result_class():
    class Charge(BaseModel):
        id: str

    @Runtime().tool(effect="write", idempotency_key=lambda call: "k")
    def create_charge():
        return Charge(id=uuid.uuid4().hex)

    assert create_charge() == create_charge()


@pytest.mark.parametrize("is_scope", [False, True])
def test_objects_that_cannot_be_serialized_are_told_apart(is_scope):
    class Tenant:
        def __init__(self, name):
            self.name = name

    runtime = Runtime()
    runtime.tool(name="charge", effect="write")(lambda tenant=None: "charged")

    def call_for(name):
        values = {"tenant": Tenant(name)}
        arguments, scope = ({}, values) if is_scope else (values, None)
        return runtime.call("charge", arguments, idempotency_key="k", scope=scope)

    first = call_for("acme")
    assert call_for("acme").duplicate_of == first.id
    assert call_for("globex").error.code == "idempotency_conflict"


def test_secret_in_the_key_of_a_read_is_not_logged(journal):
    runtime = Runtime(journal)

    @runtime.tool(effect="read")
    def get_balance(password: str):
        return 1

    runtime.call("get_balance", {"password": "made-up-pw"}, idempotency_key="k:made-up-pw").unwrap()
    assert "made-up-pw" not in journal.read_text()
