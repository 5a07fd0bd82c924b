"""Runs order_flow.yaml against a flaky shop on loopback. A refund waits for approval.

Its tools also serve the command line: `--tools docs/examples/order_flow.py`.
"""

from pathlib import Path

from fsm_tooluse import Runtime
from fsm_tooluse.flows import Flow
from fsm_tooluse.http import http_tool
from fsm_tooluse.testing import FlakyServer

shop = FlakyServer(
    {
        "GET /orders/7": {"parcel": "LX-41", "total": 59.9},
        "GET /parcels/LX-41": {"status": "lost"},
        "GET /users/9": {"tier": 4},
        "GET /users/2": {"tier": 1},
        "POST /orders/7/refunds": {"refund": "R-1"},
        "POST /users/{user_id}/apologies": {"sent": True},
    }
)
shop.start()
shop.script("reset", 503)

REFUND = {
    "properties": {"order_id": {"type": "integer"}, "amount": {"type": "number"}},
    "required": ["order_id", "amount"],
}
runtime = Runtime()
runtime.add(
    http_tool("find_order", "GET", shop.url + "/orders/{order_id}"),
    http_tool("track_parcel", "GET", shop.url + "/parcels/{number}"),
    http_tool("get_tier", "GET", shop.url + "/users/{user_id}"),
    http_tool("send_apology", "POST", shop.url + "/users/{user_id}/apologies"),
    http_tool(
        "offer_refund",
        "POST",
        shop.url + "/orders/{order_id}/refunds",
        parameters=REFUND,
        approval=lambda call: call.arguments["amount"] > 50,
    ),
)

if __name__ == "__main__":
    flow = Flow.load(Path(__file__).with_suffix(".yaml"))

    run = flow.run(runtime, {"order_id": 7, "user_id": 2})
    print("tier 1:", run.output)
    assert run.steps["apology"].status == "success"

    run = flow.run(runtime, {"order_id": 7, "user_id": 9})
    (refund,) = run.pending
    print("tier 4:", run.status, refund.arguments)
    runtime.resume(refund.id, approve=True, by="support")
    run = flow.resume(runtime, run)
    print("approved:", run.output)
    assert run.output == {"refund": "R-1"}
    assert sum(request.path.endswith("/refunds") for request in shop.requests) == 1
