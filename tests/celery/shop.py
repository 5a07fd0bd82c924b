"""The module that real workers load: a shop's tools, for the servers named in the environment."""

import os

from celery import Celery

from fsm_tooluse import Runtime
from fsm_tooluse.celery import CeleryWorkers
from fsm_tooluse.http import http_tool

API_KEY = "k-8f3a91c2e7"


def build(redis_url, api_url, journal=None):
    runtime = Runtime(journal, store=f"{redis_url}?socket_timeout=10")
    options = {"parameters": {"type": "object", "properties": {"order": {"type": "string"}}}}
    options["headers"] = {"X-API-Key": API_KEY}
    keyed = {"idempotency_header": "Idempotency-Key"}
    runtime.add(
        http_tool("charge", "POST", f"{api_url}/charges", **options),
        http_tool("keyed_charge", "POST", f"{api_url}/charges", **options, **keyed),
    )
    app = Celery(broker=redis_url, set_as_current=False)
    app.conf.broker_transport_options = {
        # Far shorter than in production, so that a dead worker's messages come back soon.
        "visibility_timeout": 2,
        "unacked_restore_interval": 1,
        "unacked_restore_throttle": 1,
        "unacked_mutex_expire": 1,
    }
    return app, runtime, CeleryWorkers(runtime, app, lease=2)


if "SHOP" in os.environ:
    app, runtime, workers = build(*os.environ["SHOP"].split("\n"))
