"""How soon a lone gateway takes a connection, and how long a caller can hold it."""

import asyncio
import socket
from contextlib import ExitStack, suppress

import pytest
import uvloop
from conftest import free_port
from starlette.requests import Request
from starlette.responses import Response
from viking_ray.serve import port

POST = b"POST / HTTP/1.1\r\nHost: localhost\r\nContent-Length: %d\r\n\r\n"


def converse(monkeypatch, stall, sent, drip=b""):
    """All that comes back before the connection ends. The answer takes several times as long as a caller may stall."""
    monkeypatch.setattr(port, "STALL_SECONDS", stall)
    connections = []

    async def app(scope, receive, send):
        with suppress(Exception):
            await Request(scope, receive).body()
            monkeypatch.setattr(port, "STALL_SECONDS", 0.05)  # Only now, however long the request took to come.
            for connection in connections[0]:
                connection._watch(())
            await asyncio.sleep(0.3)
            await Response("done")(scope, receive, send)

    async def call():
        served = port.Port(app, "127.0.0.1", number := free_port())
        connections.append(served._server.server_state.connections)
        reader, writer = await asyncio.open_connection("127.0.0.1", number)
        writer.write(sent)
        reply = asyncio.create_task(reader.read())
        try:
            async with asyncio.timeout(60):
                while not (await asyncio.wait([reply], timeout=0.01))[0]:
                    writer.write(drip)
            return b"" if isinstance(reply.exception(), ConnectionError) else reply.result()
        finally:
            writer.close()
            await served.close()

    return asyncio.run(call())


@pytest.mark.parametrize(
    ("sent", "drip"),
    [(b"", b""), (b"GET / HTTP/1.1\r\nName: ", b"a"), (POST % 10**6, b"a")],
    ids=["silence", "a slow head", "a slow body"],
)
def test_a_caller_cannot_hold_a_connection(monkeypatch, sent, drip):
    assert converse(monkeypatch, 0.1, sent, drip) == b""


def test_a_slow_answer_is_not_cut_off(monkeypatch):
    closing = POST.replace(b"Host", b"Connection: close\r\nHost")
    assert converse(monkeypatch, 1000, closing % 1 + b"a").endswith(b"done")


@pytest.mark.parametrize("run", [asyncio.run, uvloop.run])
def test_callers_who_come_together_do_not_each_wait_for_a_turn_of_the_loop(run):
    async def count_turns():
        served, turns = port.Port(Response("done"), "127.0.0.1", number := free_port()), 0
        while not served._server.started:
            await asyncio.sleep(0.01)
        with ExitStack() as callers:
            for _ in range(100):
                callers.enter_context(socket.create_connection(("127.0.0.1", number)))
            while len(served._server.server_state.connections) < 100:
                await asyncio.sleep(0)
                turns += 1
        await served.close()
        socket.create_server(("127.0.0.1", number)).close()  # No copy of its socket is left open.
        return turns

    assert run(count_turns()) < 10
