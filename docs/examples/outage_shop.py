"""The shop of the runbook. Its upstreams are simulated by the file `upstream.txt`."""

import time
from pathlib import Path

from fsm_tooluse import NetworkError, Redrive, Runtime, ToolContext
from fsm_tooluse.testing import FakeClock

UPSTREAM = Path("upstream.txt")


def create_runtime(clock=None, faults=()) -> Runtime:
    """Return the shop's runtime. Each of `faults` applies to one request."""
    runtime = Runtime("shop.jsonl", store="shop.db", clock=clock, retry=None)
    remaining_faults = iter(faults)

    def send_request(action: str) -> dict:
        fault = next(remaining_faults, None)
        if fault == "refused":
            raise NetworkError("connection refused", maybe_executed=False)
        if fault != "reset":
            with UPSTREAM.open("a") as upstream:
                print(action, file=upstream)
        if fault:
            raise ConnectionResetError("the connection was reset")
        return {"id": action}

    def find_charge(call: ToolContext) -> dict | None:
        if next(remaining_faults, None):
            raise ConnectionError("the lookup is unavailable")
        action = f"charge {call.arguments['order']}"
        return {"id": action} if action in UPSTREAM.read_text().splitlines() else None

    @runtime.tool(effect="write", upstream="payments", reconcile=find_charge, redrive=Redrive())
    def charge(order: str) -> dict:
        return send_request(f"charge {order}")

    @runtime.tool(effect="write", upstream="payments", approval=True)
    def refund(order: str) -> dict:
        return send_request(f"refund {order}")

    @runtime.tool(effect="write", upstream="mail")
    def send_receipt(order: str) -> dict:
        return send_request(f"receipt {order}")

    return runtime


def simulate_outage() -> None:
    """Leave failed, held and in-doubt executions from eight hours ago in `shop.db`."""
    clock = FakeClock(start=time.time() - 8 * 3600)
    faults = ["lost_reply", "refused", "reset", "refused", "refused", "lost_reply", "refused"]
    shop = create_runtime(clock, faults)
    for order in "A1", "A2", "A3":  # executed, not executed, and never sent; lookups fail too
        shop.call("charge", {"order": order})
    for order in "A1", "A2":  # executed, and never sent
        shop.call("send_receipt", {"order": order})
    for order in "B1", "B2":
        shop.call("refund", {"order": order})
    shop.open_breaker("payments", by="on-call", reason="provider incident")


runtime = create_runtime()
