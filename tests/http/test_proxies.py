"""HTTPS and SOCKS proxies, for tools, sessions and transports."""

import asyncio
import socket
import ssl
import threading

import httpx
import pytest

from fsm_tooluse.http import (
    AsyncResilientTransport,
    ResilientSession,
    ResilientTransport,
    http_tool,
)
from fsm_tooluse.testing import Reply

pytestmark = [
    pytest.mark.integration,
    pytest.mark.filterwarnings("error::urllib3.exceptions.InsecureRequestWarning"),
]


async def accept_socks_request(reader, writer):
    await reader.readexactly((await reader.readexactly(2))[1])
    writer.write(b"\5\0")
    address_type = (await reader.readexactly(4))[3]
    await reader.readexactly(4 if address_type == 1 else (await reader.readexactly(1))[0])
    port = int.from_bytes(await reader.readexactly(2))
    writer.write(b"\5\0\0\1" + bytes(6))
    return port, b""


async def accept_http_request(reader, writer):
    head = await reader.readuntil(b"\r\n\r\n")
    method, target, _ = head.split(b" ", 2)
    port = int(target.rpartition(b":")[2].partition(b"/")[0])
    if method != b"CONNECT":
        return port, head.replace(target, b"/", 1)
    writer.write(b"HTTP/1.1 200 Connected\r\n\r\n")
    return port, b""


async def copy_stream(reader, writer):
    try:
        while data := await reader.read(65536):
            writer.write(data)
    finally:
        writer.transport.abort()


@pytest.fixture(params=["https", "socks5"])
def proxied_ports(request, certificate_authority, ca_bundle, monkeypatch):
    """Start a proxy that reaches only loopback, and return the ports that it has connected to."""
    ports = []
    context = None
    if request.param == "https":
        context = ssl.SSLContext(ssl.PROTOCOL_TLS_SERVER)
        certificate_authority.issue_cert("127.0.0.1").configure_cert(context)

    async def relay(reader, writer):
        port, head = await (accept_http_request if context else accept_socks_request)(
            reader, writer
        )
        ports.append(port)
        upstream_reader, upstream_writer = await asyncio.open_connection("127.0.0.1", port)
        upstream_writer.write(head)
        copies = copy_stream(reader, upstream_writer), copy_stream(upstream_reader, writer)
        await asyncio.gather(*copies, return_exceptions=True)

    async def serve():
        proxy = await asyncio.start_server(relay, sock=listener, ssl=context)
        await asyncio.to_thread(stopped.wait)
        proxy.close()
        proxy.abort_clients()

    stopped = threading.Event()
    listener = socket.create_server(("127.0.0.1", 0))
    monkeypatch.setenv("all_proxy", f"{request.param}://127.0.0.1:{listener.getsockname()[1]}")
    monkeypatch.setenv("REQUESTS_CA_BUNDLE", ca_bundle)
    monkeypatch.setenv("SSL_CERT_FILE", ca_bundle)
    thread = threading.Thread(target=lambda: asyncio.run(serve()))
    thread.start()
    yield ports
    stopped.set()
    thread.join()


def post_with(kind, runtime, url):
    """Send two POSTs, and return whether each succeeded."""

    async def post_async():
        if kind == "async tool":
            return [(await runtime.acall("tool")).error is None for _ in range(2)]
        async with httpx.AsyncClient(transport=AsyncResilientTransport(runtime, "api")) as client:
            return [await acheck(client) for _ in range(2)]

    async def acheck(client):
        try:
            return (await client.post(url)).is_success
        except httpx.TransportError:
            return False

    def check(client):
        try:
            return client.post(url).status_code == 200
        except OSError, httpx.TransportError:
            return False

    runtime.add(http_tool("tool", "POST", url))
    if kind.startswith("async"):
        return asyncio.run(post_async())
    if kind == "tool":
        return [runtime.call("tool").error is None for _ in range(2)]
    if kind == "session":
        client = ResilientSession(runtime, "api")
    else:
        client = httpx.Client(transport=ResilientTransport(runtime, "api"))
    with client:
        return [check(client) for _ in range(2)]


@pytest.mark.parametrize("kind", ["tool", "async tool", "session", "httpx", "async httpx"])
@pytest.mark.parametrize("server_name", ["server", "tls_server"])
def test_write_through_proxy_is_retried_only_with_proof(
    request, runtime, proxied_ports, kind, server_name
):
    server = request.getfixturevalue(server_name)
    server.script(429, Reply(200, {}), "lost_reply")
    assert post_with(kind, runtime, server.url) == [True, False]
    assert (len(server.requests), set(proxied_ports)) == (3, {server.port})
