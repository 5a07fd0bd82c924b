"""Runs weather_flow.json against a flaky API on loopback: check a city, get its weather, branch.

Its tools also serve the command line: `--tools docs/examples/weather_flow.py`.
"""

from pathlib import Path

from fsm_tooluse import Runtime
from fsm_tooluse.flows import Flow
from fsm_tooluse.http import http_tool
from fsm_tooluse.testing import FlakyServer

api = FlakyServer(
    {
        "GET /cities/Seville": {"id": 1},
        "GET /cities/Bergen": {"id": 2},
        "GET /weather/1": {"main": {"temp": 31}},
        "GET /weather/2": {"temp": 9},
        "GET /ideas/outdoors": {"idea": "a swim"},
        "GET /ideas/indoors": {"idea": "a museum"},
    }
)
api.start()
api.script(503, "ok", "reset")

runtime = Runtime()
runtime.add(
    http_tool("check_city", "GET", api.url + "/cities/{name}"),
    http_tool(
        "get_weather",
        "GET",
        api.url + "/weather/{city_id}",
        fields={"temperature": ["temp", "main.temp"]},
    ),
    http_tool("suggest", "GET", api.url + "/ideas/{kind}"),
)

if __name__ == "__main__":
    flow = Flow.load(Path(__file__).with_suffix(".json"))
    runs = {city: flow.run(runtime, {"city": city}) for city in ("Seville", "Bergen", "Atlantis")}
    for city, run in runs.items():
        print(city, [step.status for step in run.steps], run.output or run.error)

    assert runs["Seville"].output == {"idea": "a swim"}
    assert runs["Bergen"].output == {"idea": "a museum"}
    assert runs["Atlantis"].error.status == 404
