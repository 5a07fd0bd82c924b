"""Decorated methods, `bind_instance` and `with_options`."""

import asyncio
import inspect
import subprocess
import sys
from unittest import mock

import httpx
import pydantic
import pytest

from fsm_tooluse import LastGood, Redrive, Runtime, ToolError, current_call
from fsm_tooluse.replay import replay
from tests.support import ROOT


def define_payments(runtime, **options):
    class Payments:
        def __init__(self, region="eu", *, is_down=False):
            self.region = region
            self.is_down = is_down
            self.orders = []

        @runtime.tool(effect="idempotent", **options)
        def charge(self, order: str) -> str:
            """Charge an order."""
            if self.is_down:
                raise ConnectionResetError
            self.orders.append(order)
            return self.region

        @runtime.tool(effect="read")
        async def get_call(self):
            return current_call()

    return Payments


def test_self_is_not_an_argument():
    runtime = Runtime()
    payments = define_payments(runtime)()
    call = asyncio.run(payments.get_call())
    assert (call.tool_name, call.arguments, runtime.tools) == ("Payments.get_call", {}, {})

    runtime.bind_instance(payments)
    assert list(runtime.tools["Payments.charge"].schema["properties"]) == ["order"]
    assert runtime.call("Payments.charge", {"order": "7"}).result == "eu"


def test_method_is_introspectable_like_a_plain_one():
    runtime = Runtime()
    payments_class = define_payments(runtime)
    payments = payments_class()
    assert str(inspect.signature(payments.charge)) == "(order: str) -> str"
    assert (payments.charge.__name__, payments.charge.__doc__) == ("charge", "Charge an order.")
    assert inspect.iscoroutinefunction(payments.get_call)
    assert payments.charge == payments.charge != payments_class().charge
    assert payments_class.charge(payments, "7") == "eu"
    mock.create_autospec(payments_class, instance=True).charge("7")

    class Client(pydantic.BaseModel):
        region: str

        @runtime.tool(effect="read")
        def get_region(self):
            return self.region

    assert Client(region="us").get_region() == "us"


def test_classes_with_one_method_name_have_separate_tools():
    runtime = Runtime()

    class Base:
        @runtime.tool(effect="read")
        def get(self):
            return [current_call().tool_name]

    class Inheriting(Base): ...

    class Overriding(Base):
        @runtime.tool(effect="read")
        def get(self):
            return [current_call().tool_name, *super().get()]

    runtime.open_breaker("Base.get")
    with pytest.raises(ToolError, match="breaker"):
        Base().get()
    assert Inheriting().get() == ["Inheriting.get"]
    assert Overriding().get() == ["Overriding.get", "Overriding.Base.get"]

    runtime.bind_instance(Inheriting())
    runtime.bind_instance(Overriding())
    assert list(runtime.tools) == ["Inheriting.get", "Overriding.get"]


def test_class_and_static_methods():
    runtime = Runtime()

    class Rates:
        @classmethod
        @runtime.tool(effect="read")
        def get_name(cls, suffix: str):
            return cls.__name__ + suffix

        @staticmethod
        @runtime.tool(effect="read")
        def double(value: int):
            return 2 * value

    runtime.bind_instance(Rates)
    assert Rates.get_name("!") == runtime.call("Rates.get_name", {"suffix": "!"}).result == "Rates!"
    assert Rates().double(2) == 4
    with pytest.raises(TypeError, match="takes its class"):
        Rates.get_name.with_options(deadline=1)("!")


def test_replay_waits_for_bound_instance(journal):
    runtime = Runtime(journal, retry=None)
    payments_class = define_payments(runtime)
    with pytest.raises(ConnectionResetError):
        payments_class(is_down=True).charge("7")

    replay(runtime, journal)
    assert "bind_instance" in runtime.call("Payments.charge").error.message
    payments = payments_class()
    runtime.bind_instance(payments)
    replay(runtime, journal)
    assert payments.orders == ["7"]


def test_named_instances_replay_their_own_calls(journal):
    runtime = Runtime(journal, retry=None)
    payments_class = define_payments(runtime)
    instances = [payments_class(region, is_down=True) for region in ("eu", "us")]
    for payments in instances:
        runtime.bind_instance(payments, name=payments.region)
        with pytest.raises(ConnectionResetError):
            payments.charge(f"{payments.region}-7")
        payments.is_down = False

    replay(runtime, journal)
    assert [payments.orders for payments in instances] == [["eu-7"], ["us-7"]]


@pytest.mark.parametrize("binds_another", [False, True])
def test_held_call_resumes_on_instance_that_made_it(binds_another):
    runtime = Runtime()
    payments_class = define_payments(runtime, approval=True)
    if binds_another:
        runtime.bind_instance(payments_class("eu"))
    with pytest.raises(ToolError, match="held for approval"):
        payments_class("us").charge("7")
    assert runtime.resume(runtime.pending()[0].id, approve=True).result == "us"


def test_held_call_stays_in_store_until_another_runtime_has_instance(tmp_path):
    first = Runtime(store=tmp_path / "state.db")
    with pytest.raises(ToolError, match="held for approval"):
        define_payments(first, approval=True)().charge("7")

    second = Runtime(store=tmp_path / "state.db")
    payments_class = define_payments(second, approval=True)
    (held,) = second.pending()
    with pytest.raises(ToolError, match="bind_instance"):
        second.resume(held.id, approve=True)
    second.bind_instance(payments_class("us"))
    with pytest.raises(ToolError, match="account or address"):
        second.resume(held.id, approve=True)
    second.bind_instance(payments_class("eu"), replace=True)
    assert second.resume(held.id, approve=True).result == "eu"


@pytest.mark.parametrize("binds_first", [False, True])
def test_key_is_shared_only_by_equally_configured_instances(binds_first):
    runtime = Runtime()
    payments_class = define_payments(runtime, idempotency_key=lambda call: call.arguments["order"])
    first, equal, other = map(payments_class, ("eu", "eu", "us"))
    if binds_first:
        runtime.bind_instance(first)
    assert first.charge("7") == equal.charge("7") == "eu"
    with pytest.raises(ToolError, match="another instance"):
        other.charge("7")
    assert other.charge.with_options(scope={"region": "us"})("7") == "us"
    assert (first.orders, equal.orders, other.orders) == (["7"], [], ["7"])


def test_bound_instance_keeps_its_keys_when_its_configuration_changes(tmp_path):
    for region in "eu", "us":
        runtime = Runtime(store=tmp_path / "state.db")
        payments = define_payments(runtime)(region)
        runtime.bind_instance(payments)
        assert payments.charge.with_options(idempotency_key="k")("7") == "eu"


@pytest.mark.parametrize("is_redriven", [False, True])
def test_failed_call_runs_again_only_on_an_equal_instance(journal, is_redriven):
    runtime = Runtime(journal, retry=None)
    payments_class = define_payments(runtime, redrive=Redrive())
    with pytest.raises(ConnectionResetError):
        payments_class("us", is_down=True).charge("7")

    instances = [payments_class("eu"), payments_class("us")]
    reasons = []
    for payments in instances:
        runtime.bind_instance(payments, replace=True)
        report = runtime.redrive_executions() if is_redriven else replay(runtime, journal)
        reasons += [entry.reason for entry in report.entries]
    assert reasons == ["unknown_instance", None]
    assert [payments.orders for payments in instances] == [[], ["7"]]


@pytest.mark.parametrize(
    "create_client",
    [
        lambda tenant: httpx.Client(base_url=f"http://{tenant}.test", verify=False),
        lambda tenant: httpx.Client(headers={"authorization": tenant}, verify=False),
        lambda tenant: {"tenant": tenant},
    ],
)
def test_last_good_result_stays_with_its_client(create_client):
    runtime = Runtime(retry=None, breaker=None)

    class Account:
        def __init__(self, tenant, *, is_down, request_id):
            self.client = create_client(tenant)
            self.is_down = is_down
            self.request_id = request_id

        @runtime.tool(effect="read", fallback=LastGood(max_age=60))
        def get_balance(self):
            if self.is_down:
                raise ConnectionResetError
            return 5

    Account("acme", is_down=False, request_id="1").get_balance()
    assert Account("acme", is_down=True, request_id="2").get_balance() == 5
    with pytest.raises(ConnectionResetError):
        Account("globex", is_down=True, request_id="3").get_balance()


def test_lookup_method_asks_the_instance_that_wrote():
    runtime = Runtime()

    class Payments:
        def __init__(self, region):
            self.region = region
            self.is_indexed = True

        @runtime.tool(effect="write", reconcile="Payments.find_charge")
        def charge(self, order: str):
            raise ConnectionResetError

        @runtime.tool(effect="read")
        def find_charge(self, order: str):
            return self.region if self.is_indexed else None

    runtime.bind_instance(Payments("eu"))
    payments = Payments("us")
    assert payments.charge("7") == "us"
    payments.is_indexed = False
    with pytest.raises(ConnectionResetError):
        payments.charge("7")
    assert runtime.redrive_executions().counts == {"skipped": 1}
    runtime.bind_instance(Payments("us"), replace=True)
    assert runtime.redrive_executions().counts == {"succeeded": 1}


def test_fallback_method_runs_on_same_instance():
    runtime = Runtime(retry=None)

    class Prices:
        @runtime.tool(effect="read", fallback="Prices.get_cached")
        def get(self):
            raise ConnectionResetError

        @runtime.tool(effect="read")
        def get_cached(self):
            return self

    runtime.bind_instance(Prices())
    prices = Prices()
    assert prices.get() is prices


def test_ambiguous_binding_and_duplicate_names_are_refused():
    runtime = Runtime()
    payments_class = define_payments(runtime, name="charge")
    runtime.bind_instance(payments_class("eu"))
    with pytest.raises(ValueError, match="already bound"):
        runtime.bind_instance(payments_class("us"))
    runtime.bind_instance(payments_class("us"), replace=True)
    assert runtime.call("charge", {"order": "7"}).result == "us"

    with pytest.raises(TypeError, match="no method decorated"):
        runtime.bind_instance(payments_class)
    with pytest.raises(ValueError, match="already registered"):
        define_payments(runtime)

    unbound = Runtime()
    define_payments(unbound, name="charge")
    with pytest.raises(ValueError, match="already registered"):
        unbound.tool(name="charge", effect="read")(lambda: None)


def test_with_options_applies_to_functions_and_methods():
    runtime = Runtime()
    options = {"idempotency_key": "order-7", "deadline": 5, "scope": {"tenant": "acme"}}

    def get_options():
        return {name: getattr(current_call(), name) for name in options}

    class Client:
        @runtime.tool(effect="read")
        async def fetch(self, deadline: int):
            return self, deadline, get_options()

    function = runtime.tool(effect="read")(get_options)
    client = Client()
    assert function.with_options(**options)() == options
    assert function()["deadline"] is None
    assert asyncio.run(client.fetch.with_options(**options)(deadline=1)) == (client, 1, options)


TYPED_SAMPLE = """
from typing import assert_type
from fsm_tooluse import Runtime

runtime = Runtime()

@runtime.tool(effect="read")
def get_size(name: str) -> int:
    return 1

class Payments:
    @runtime.tool(effect="write")
    async def charge(self, order: str) -> bytes:
        return b""

    @staticmethod
    @runtime.tool(effect="read")
    def double(value: int) -> int:
        return 2 * value

class Refunds(Payments): ...

async def main(payments: Refunds) -> None:
    assert_type(get_size("a"), int)
    assert_type(get_size.with_options(deadline=1)(name="a"), int)
    assert_type(await payments.charge("7"), bytes)
    assert_type(await payments.charge.with_options(idempotency_key="k")(order="7"), bytes)
    assert_type(await Payments.charge(payments, "7"), bytes)
    assert_type(Payments.double(1), int)
    get_size(1)  # type: ignore[arg-type]
    get_size.with_options(deadline=1)(1)  # type: ignore[arg-type]
    get_size.with_options(deadlin=1)  # type: ignore[call-arg]
    await payments.charge(7)  # type: ignore[arg-type]
    await payments.charge.with_options(deadline=1)()  # type: ignore[call-arg]
"""


@pytest.mark.integration
def test_strict_mypy_sees_original_signatures(tmp_path):
    sample = tmp_path / "sample.py"
    sample.write_text(TYPED_SAMPLE)
    command = [sys.executable, "-m", "mypy", "--strict", "--follow-imports=silent", str(sample)]
    checked = subprocess.run(command, cwd=ROOT, capture_output=True, text=True)
    assert checked.returncode == 0, checked.stdout
