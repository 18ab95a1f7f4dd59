"""The server's connections, with real sockets around a small application, and with short time limits."""

import asyncio
import socket

import pytest

connections = pytest.importorskip("moe_runtime.serving.connections")
REQUEST, PIECES = b"GET / HTTP/1.1\r\nHost: x\r\nConnection: close\r\n\r\n", 400


async def long_answer(scope, receive, send):
    """More than the kernel's buffers hold, after a wait that is longer than any limit."""
    with scope["state"]["connection"].answering():
        await asyncio.sleep(1)
        await send({"type": "http.response.start", "status": 200})
        for _ in range(PIECES):
            await send({"type": "http.response.body", "body": bytes(65536), "more_body": True})
        await send({"type": "http.response.body"})


@pytest.mark.parametrize("reads", [False, True])
def test_a_client_keeps_its_connection_only_while_it_reads(monkeypatch, reads):
    monkeypatch.setattr(connections, "_REQUEST_SECONDS", 0.5)
    monkeypatch.setattr(connections, "_READING_SECONDS", 0.5)

    async def received():
        with socket.create_server(("127.0.0.1", 0)) as listener:
            server = connections.Connections(long_answer, listener, 1000)
            serving = asyncio.ensure_future(server.serve())
            reader, writer = await asyncio.open_connection(*listener.getsockname())
            writer.write(REQUEST)
            size = len(await reader.read(1))
            while not reads and server.open:
                await asyncio.sleep(0.05)
            while data := await reader.read(65536):
                size += len(data)
                await asyncio.sleep(0.003)
            writer.close()
            serving.cancel()
            return size

    assert (asyncio.run(asyncio.wait_for(received(), 30)) > PIECES * 65536) == reads
