"""HTTP calls on loopback, compared with the baselines on requests, aiohttp and httpx.

The servers run in separate processes.
"""

import asyncio
import json
import multiprocessing
import os
import resource
import shutil
import socket
import subprocess
import tempfile
import time
from contextlib import contextmanager
from pathlib import Path

import aiohttp
import httpx
import httpx2
import requests

from benchmarks import peers
from benchmarks.calls import LONG_PAGE
from benchmarks.measure import format_duration, format_verdict, measure_time_per_call, print_table
from fsm_tooluse import Runtime
from fsm_tooluse.http import (
    AsyncResilientTransport,
    ResilientSession,
    ResilientTransport,
    http_tool,
)

SMALL_BODY = '{"city":"Paris","temp":21.5,"weather":"clear","humidity":40}'
ROW = {"id": 1, "name": "a row of ordinary size", "tags": ["a", "b"], "price": 9.5, "note": None}
HEADERS = {"X-API-Key": "k-3f9a1c77d2e04b58"}
TOKEN = {"Authorization": "Bearer made-up-7c41d09b2e6f"}
SEARCH_QUERY = {"q": "café près de 東京", "limit": 20}
# Each is a method, a path, and a function that returns the client's options for one request.
CLIENT_REQUESTS = {
    "small GET": ("GET", "/small", dict),
    "GET with a query and many headers": (
        "GET",
        "/rich",
        lambda: {"params": SEARCH_QUERY, "headers": TOKEN | {"X-Request-Id": os.urandom(8).hex()}},
    ),
    "small PUT": ("PUT", "/small", lambda: {"json": ROW}),
}
IN_FLIGHT = 100
SLOW_CALL_COUNT = 5000
BATCH_SIZE = 40
ROUNDS = 31
NGINX_PATH = shutil.which("nginx") or shutil.which("/usr/sbin/nginx")

NGINX_CONF = """
daemon off; master_process off; pid {directory}/pid; error_log stderr;
{user_directive}
events {{ worker_connections 1024; }}
http {{
    access_log off; keepalive_requests 1000000; client_max_body_size 0;
    client_body_temp_path {directory}; proxy_temp_path {directory}; fastcgi_temp_path {directory};
    uwsgi_temp_path {directory}; scgi_temp_path {directory};
    server {{
        listen 127.0.0.1:{port}; default_type application/json; root {directory};
        location /small/ {{ return 200 '{small_body}'; }}
        location /rich/ {{
            add_header Cache-Control "private, max-age=60"; add_header X-Request-Id $request_id;
            add_header Vary Accept; add_header Vary Origin; add_header X-RateLimit-Remaining 4999;
            add_header Access-Control-Allow-Credentials true; add_header X-Frame-Options deny;
            add_header Set-Cookie "node=$connection-a7f3c9d1; Path=/; HttpOnly";
            return 200 '{small_body}';
        }}
    }}
}}
"""


def main():
    if not NGINX_PATH:
        print("http: skipped; it requires nginx")
        return
    with tempfile.TemporaryDirectory() as directory_name:
        directory = Path(directory_name)
        (directory / "page").write_text(json.dumps(LONG_PAGE))
        (directory / "large").write_text(json.dumps([ROW] * 110_000))
        with run_nginx(directory) as url:
            compare_tools(url, directory)
            compare_async_tools(url, directory)
            compare_sessions(url, directory)
    compare_slow_calls()


def compare_tools(url, directory):
    session = requests.Session()
    session.headers.update(HEADERS)

    def send_request(method, path, **options):
        response = session.request(method, url + path, timeout=30, **options)
        response.raise_for_status()
        return response.json()

    def get_small(city: str):
        return send_request("GET", f"/small/{city}")

    def search(q: str, limit: int):
        return send_request("GET", "/rich/Paris", params={"q": q, "limit": limit}, headers=TOKEN)

    def get_page():
        return send_request("GET", "/page")

    def get_large():
        return send_request("GET", "/large")

    def upload_rows(rows: list[dict]):
        return send_request("POST", "/small/rows", json={"rows": rows})

    query = {"properties": {"q": {"type": "string"}, "limit": {"type": "integer"}}}
    rows = {"properties": {"rows": {"type": "array", "items": {"type": "object"}}}}
    runtime = Runtime(directory / "calls.jsonl")
    runtime.add(
        http_tool("get_small", "GET", url + "/small/{city}", headers=HEADERS),
        http_tool("search", "GET", url + "/rich/Paris", parameters=query, headers=HEADERS | TOKEN),
        http_tool("get_page", "GET", url + "/page", headers=HEADERS),
        http_tool("get_large", "GET", url + "/large", headers=HEADERS),
        http_tool("upload_rows", "POST", url + "/small/rows", parameters=rows, headers=HEADERS),
    )
    logger = peers.create_logger(directory / "peers.jsonl")

    def create_candidates(function, arguments):
        usual = peers.wrap_with_tenacity(function, logger)
        fastest = peers.wrap_with_pyresilience(function, logger)
        return {
            "ours": lambda: runtime.call(function.__name__, arguments).unwrap(),
            "usual": lambda: usual(**arguments),
            "fastest": lambda: fastest(**arguments),
        }

    results = []
    for work, function, arguments, number, rounds, target in [
        ("GET of small JSON", get_small, {"city": "Paris"}, 100, ROUNDS, 0.5),
        ("GET with a query and many headers", search, SEARCH_QUERY, 100, ROUNDS, 0.5),
        ("GET of 40 kB", get_page, {}, 30, ROUNDS, 1.0),
        ("GET of 10 MB", get_large, {}, 2, 3, 1.0),
        ("POST of 1 MB", upload_rows, {"rows": [ROW] * 11_000}, 5, 7, 1.0),
    ]:
        candidates = create_candidates(function, arguments)
        results.append(
            (work, measure_time_per_call(candidates, number=number, rounds=rounds), target)
        )
    print_results("HTTP tools, journaled: client CPU per call", results)


def compare_async_tools(url, directory):
    runtime = Runtime(directory / "async.jsonl")
    runtime.add(http_tool("get_small", "GET", url + "/small/{city}", headers=HEADERS))
    logger = peers.create_logger(directory / "peers.jsonl")

    async def call_tool(city):
        return (await runtime.acall("get_small", {"city": city})).unwrap()

    async def get_with_aiohttp(city: str):
        async with aiohttp_session.get(f"{url}/small/{city}", raise_for_status=True) as response:
            return await response.json()

    async def get_with_httpx(city: str):
        return (await httpx_client.get(f"{url}/small/{city}")).raise_for_status().json()

    async def create_aiohttp_session():
        return aiohttp.ClientSession(headers=HEADERS, timeout=aiohttp.ClientTimeout(total=30))

    async def run_batch(function):
        await asyncio.gather(*(function(city="Paris") for _ in range(IN_FLIGHT)))

    functions = {
        "ours": call_tool,
        "aiohttp": peers.wrap_async_with_tenacity(get_with_aiohttp, logger),
        "httpx": peers.wrap_async_with_tenacity(get_with_httpx, logger),
    }
    with asyncio.Runner() as runner:
        aiohttp_session = runner.run(create_aiohttp_session())
        httpx_client = httpx.AsyncClient(headers=HEADERS, timeout=30)
        candidates = {
            name: lambda function=function: runner.run(run_batch(function))
            for name, function in functions.items()
        }
        times = measure_time_per_call(candidates, number=2, rounds=ROUNDS)
        runner.run(aiohttp_session.close())
        runner.run(httpx_client.aclose())
    rows = []
    for name, target in ("aiohttp", 1.0), ("httpx", 0.25):
        ratio = times["ours"] / times[name]
        durations = [format_duration(times[key] / IN_FLIGHT) for key in ("ours", name)]
        verdict = f"{target}: {format_verdict(ratio <= target)}"
        rows.append([f"pydantic + tenacity + {name}", *durations, f"{ratio:.2f}", verdict])
    title = f"Async GET, {IN_FLIGHT} in flight, journaled: client CPU per call"
    print_table(title, ["Peer", "fsm_tooluse", "Peer's CPU", "Ratio", "Target"], rows)


def compare_slow_calls():
    """Measure the wall time of many concurrent calls that each take one second."""
    _, hard_limit = resource.getrlimit(resource.RLIMIT_NOFILE)
    resource.setrlimit(resource.RLIMIT_NOFILE, (min(4 * SLOW_CALL_COUNT, hard_limit), hard_limit))
    failures = []

    async def call_tools():
        calls = await asyncio.gather(*(runtime.acall("slow") for _ in range(SLOW_CALL_COUNT)))
        failures.extend(call for call in calls if call.error)

    async def call_aiohttp():
        async def get_json():
            async with session.get(url) as response:
                return await response.json()

        async with aiohttp.ClientSession(connector=aiohttp.TCPConnector(limit=0)) as session:
            await asyncio.gather(*(get_json() for _ in range(SLOW_CALL_COUNT)))

    with socket.create_server(("127.0.0.1", 0)) as listener:
        url = f"http://127.0.0.1:{listener.getsockname()[1]}/"
        runtime = Runtime()
        runtime.add(http_tool("slow", "GET", url))
        server = multiprocessing.Process(target=serve_slowly, args=[listener], daemon=True)
        server.start()
        candidates = {
            "ours": lambda: asyncio.run(call_tools()),
            "aiohttp": lambda: asyncio.run(call_aiohttp()),
        }
        times = measure_time_per_call(candidates, number=1, rounds=3, clock=time.perf_counter)
        server.terminate()
    ratio = times["ours"] / times["aiohttp"]
    verdict = format_verdict(ratio <= 1.5 and not failures)
    print_table(
        f"{SLOW_CALL_COUNT} concurrent one-second calls: wall time",
        ["fsm_tooluse", "Bare aiohttp", "Ratio", "Failed calls", "Target 1.5"],
        [[*map(format_duration, times.values()), f"{ratio:.2f}", len(failures), verdict]],
    )


def serve_slowly(listener):
    head = f"HTTP/1.1 200 OK\r\nContent-Type: application/json\r\nContent-Length: {len(SMALL_BODY)}"
    reply = f"{head}\r\n\r\n{SMALL_BODY}".encode()

    class SlowProtocol(asyncio.Protocol):
        def connection_made(self, transport):
            self.transport = transport

        def data_received(self, data):
            if data.endswith(b"\r\n\r\n"):
                loop.call_later(1, self.transport.write, reply)

    loop = asyncio.new_event_loop()
    server = loop.create_server(SlowProtocol, sock=listener, backlog=SLOW_CALL_COUNT)
    loop.run_until_complete(loop.run_until_complete(server).serve_forever())


def compare_sessions(url, directory):
    """Compare each resilient client with the usual stack on the same HTTP library."""
    runtime = Runtime(directory / "session.jsonl")
    logger = peers.create_logger(directory / "peers.jsonl")

    def send_request(client, work, city):
        method, path, create_options = CLIENT_REQUESTS[work]
        return client.request(method, f"{url}{path}/{city}", timeout=30, **create_options())

    def measure_sync_clients(work, resilient_client, plain_client):
        def get_json(city: str):
            return send_request(plain_client, work, city).json()

        usual = peers.wrap_with_tenacity(get_json, logger)
        candidates = {
            "ours": lambda: send_request(resilient_client, work, "Paris").json(),
            "usual": lambda: usual(city="Paris"),
        }
        with resilient_client, plain_client:
            for client in resilient_client, plain_client:
                client.headers.update(HEADERS)
            return measure_time_per_call(candidates, number=BATCH_SIZE, rounds=ROUNDS)

    def measure_async_clients(work, resilient_client, plain_client):
        async def get_with_transport(city):
            return (await send_request(resilient_client, work, city)).json()

        async def get_json(city: str):
            return (await send_request(plain_client, work, city)).json()

        async def run_batch(function):
            for _ in range(BATCH_SIZE):
                await function(city="Paris")

        usual = peers.wrap_async_with_tenacity(get_json, logger)
        with asyncio.Runner() as runner:
            candidates = {
                "ours": lambda: runner.run(run_batch(get_with_transport)),
                "usual": lambda: runner.run(run_batch(usual)),
            }
            times = measure_time_per_call(candidates, number=1, rounds=ROUNDS)
            for client in resilient_client, plain_client:
                runner.run(client.aclose())
        return {name: seconds / BATCH_SIZE for name, seconds in times.items()}

    for work in CLIENT_REQUESTS:
        times = measure_sync_clients(work, ResilientSession(runtime, "api"), requests.Session())
        results = [("ResilientSession", times, 0.7)]
        for library in httpx, httpx2:
            client = library.Client(transport=ResilientTransport(runtime, "api"))
            times = measure_sync_clients(work, client, library.Client())
            results.append((f"ResilientTransport, {library.__name__}", times, 1.0))
            transport = AsyncResilientTransport(runtime, "api")
            client = library.AsyncClient(transport=transport, headers=HEADERS)
            times = measure_async_clients(work, client, library.AsyncClient(headers=HEADERS))
            results.append((f"AsyncResilientTransport, {library.__name__}", times, 1.0))
        print_results(f"Sessions and transports, journaled: client CPU per {work}", results)


def print_results(title, results):
    """Print each `(name, times, target)`. The ratio is to the faster peer, if there are two."""
    rows = []
    for name, times, target in results:
        ratio = times["ours"] / min(seconds for key, seconds in times.items() if key != "ours")
        verdict = f"{target}: {format_verdict(ratio <= target)}"
        rows.append([name, *map(format_duration, times.values()), f"{ratio:.2f}", verdict])
    peer_names = [key.capitalize() for key in times if key != "ours"]
    print_table(title, ["Work", "fsm_tooluse", *peer_names, "Ratio", "Target"], rows)


@contextmanager
def run_nginx(directory):
    with socket.create_server(("127.0.0.1", 0)) as probe:
        port = probe.getsockname()[1]
    # Run as root, nginx looks up the group "nobody", which Debian does not have.
    user_directive = "user root root;" if os.getuid() == 0 else ""
    (directory / "conf").write_text(
        NGINX_CONF.format(
            directory=directory, port=port, small_body=SMALL_BODY, user_directive=user_directive
        )
    )
    server = subprocess.Popen([NGINX_PATH, "-e", "stderr", "-c", directory / "conf"])
    try:
        for _ in range(200):
            with socket.socket() as probe:
                if probe.connect_ex(("127.0.0.1", port)) == 0:
                    break
            time.sleep(0.05)
        yield f"http://127.0.0.1:{port}"
    finally:
        server.terminate()
        server.wait()


if __name__ == "__main__":
    main()
