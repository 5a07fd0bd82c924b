"""Unnamed instances are interchangeable unless they name different accounts."""

import itertools
import time
import uuid
from types import SimpleNamespace

import httpx
import pytest
import requests
import stripe

from fsm_tooluse import LastGood, NetworkError, Redrive, Runtime, ToolError
from fsm_tooluse.replay import replay

REFUSED = NetworkError("connection refused", maybe_executed=False)
COUNTER = itertools.count()


class Tenant:
    def __init__(self, name):
        self.name = name
        self.loaded_at = time.time_ns()


def create_session(headers):
    session = requests.Session()
    session.headers.update(headers)
    return session


def create_transient_state():
    """Return attributes that differ between any two instances of one account."""
    token = uuid.uuid4().hex
    headers = {"Authorization": f"Bearer {token}", "X-Request-Id": token}
    return {
        "id": uuid.uuid4(),
        "name": f"worker-{token}",
        "client_id": token,
        "url_count": next(COUNTER),
        "created_at": time.time_ns(),
        "token": token,
        "last_url": f"http://shop.test/{token}",
        "request": SimpleNamespace(url=f"http://shop.test/{token}"),
        "session": create_session(headers),
        "client": httpx.Client(base_url="http://shop.test", headers=headers, verify=False),
        "tenant": Tenant("acme"),
    }


def define_payments(runtime, charges, **options):
    class Payments:
        def __init__(self, **attributes):
            vars(self).update(attributes)

        @runtime.tool(effect="write", **options)
        def charge(self, order: str):
            if getattr(self, "is_down", False):
                raise REFUSED
            charges.append(order)
            return len(charges)

    return Payments


def test_key_is_shared_despite_transient_state():
    charges = []
    payments_class = define_payments(Runtime(), charges, idempotency_key=lambda call: "k")
    results = [payments_class(**create_transient_state()).charge("7") for _ in range(2)]
    assert (results, charges) == ([1, 1], ["7"])


@pytest.mark.parametrize("recovery", ["replay", "redrive", "approval"])
def test_another_runtime_recovers_the_call_despite_transient_state(tmp_path, journal, recovery):
    charges = []
    options = {"redrive": Redrive(), "approval": recovery == "approval"}
    first = Runtime(journal, retry=None, store=tmp_path / "state.db")
    payments = define_payments(first, charges, **options)(is_down=True, **create_transient_state())
    with pytest.raises(ToolError) as raised:
        payments.charge("7")

    second = Runtime(store=tmp_path / "state.db")
    second.bind_instance(define_payments(second, charges, **options)(**create_transient_state()))
    if recovery == "approval":
        second.resume(raised.value.call_id, approve=True)
    elif recovery == "redrive":
        second.redrive_executions()
    else:
        replay(second, journal)
    assert charges == ["7"]


@pytest.mark.parametrize(
    "create_attributes",
    [
        lambda name: {"_tenant_id": name},
        lambda name: {"api_key": name},
        lambda name: {"tenant": Tenant(name)},
        lambda name: {"settings": {"base_url": f"http://{name}.test"}},
        lambda name: {"shop": httpx.Client(base_url=f"http://{name}.test", verify=False)},
        lambda name: {"transport": create_session({"Stripe-Account": name})},
        lambda name: {"gateway": stripe.StripeClient(f"sk_test_{name}")},
    ],
)
def test_key_is_not_shared_between_accounts(create_attributes):
    payments_class = define_payments(Runtime(), [], idempotency_key=lambda call: "k")
    first, equal, other = (payments_class(**create_attributes(name)) for name in "aab")
    assert first.charge("7") == equal.charge("7") == 1
    with pytest.raises(ToolError, match="another instance"):
        other.charge("7")


def test_instance_may_open_its_client_after_it_is_bound(journal):
    runtime = Runtime(journal, retry=None)
    payments_class = define_payments(runtime, [])
    client = SimpleNamespace(base_url="http://shop.test")
    with pytest.raises(NetworkError):
        payments_class(is_down=True, client=client).charge("7")

    payments = payments_class(client=None)
    runtime.bind_instance(payments)
    payments.client = client
    assert replay(runtime, journal).counts == {"succeeded": 1}


def test_argument_object_may_have_transient_state():
    class DatabaseSession:
        def __init__(self):
            self.query_count = next(COUNTER)

    runtime = Runtime()
    runtime.tool(name="charge", effect="write")(lambda session: "charged")
    first, second = (
        runtime.call("charge", {"session": DatabaseSession()}, idempotency_key="k")
        for _ in range(2)
    )
    assert second.duplicate_of == first.id


def test_last_good_result_depends_on_any_text_attribute():
    runtime = Runtime(retry=None, breaker=None)

    class Forecast:
        def __init__(self, city, *, is_down):
            self.city = city
            self.is_down = is_down

        @runtime.tool(effect="read", fallback=LastGood(max_age=60))
        def get_temperature(self):
            if self.is_down:
                raise ConnectionResetError
            return 21

    Forecast("Oslo", is_down=False).get_temperature()
    assert Forecast("Oslo", is_down=True).get_temperature() == 21
    with pytest.raises(ConnectionResetError):
        Forecast("Rome", is_down=True).get_temperature()
