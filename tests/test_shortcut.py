"""The socket between a gateway and the actors of its node."""

import asyncio
import os
import sys
import threading
import uuid
from functools import partial
from unittest.mock import Mock

import httpx
import psutil
import pytest
import uvloop
from conftest import eventually
from ray.exceptions import RaySystemError
from viking_ray.actors import roles, shortcut

pytestmark = pytest.mark.skipif(not shortcut.AVAILABLE, reason="It needs Linux.")


def listening(answer):
    shortcut.listen(at := shortcut.address("node", uuid.uuid4().hex), answer)
    return shortcut.Shortcut(at)


async def call(way, message):
    return (line := await way.line()) and await line.send(message)


@pytest.mark.parametrize("run", [asyncio.run, uvloop.run])
def test_each_call_gets_its_own_answer_and_a_fault_gives_none(run):
    way = listening(lambda message: 1 / 0 if message == b"fault" else message * 2)
    messages = [b"a", os.urandom(9_000_000), b"c"]

    async def calls():
        assert await call(shortcut.Shortcut(shortcut.address("node", "nobody")), b"a") is None
        for _ in range(2):
            answers = await asyncio.gather(*(call(way, message) for message in [b"fault", *messages]))
            assert answers == [None, *(message * 2 for message in messages)]

    run(calls())


@pytest.mark.parametrize("caller", [True, False])
def test_neither_end_hears_another_user(monkeypatch, caller):
    heard, own = [], os.geteuid()
    way = listening(lambda message: heard.append(message) or b"answer")
    monkeypatch.setattr(
        os, "geteuid", lambda: own + ((threading.current_thread() is threading.main_thread()) == caller)
    )
    assert asyncio.run(call(way, b"question")) is None and not heard


def test_a_gateway_takes_it(server):
    def connected():
        assert httpx.post(f"{server.url}/api/v1/search/find", json={"query": "heron"}, timeout=None).is_success
        actors = httpx.get(f"{server.url}/api/v1/system/cluster", timeout=None).json()["result"]["actors"]
        return {actor["role"] for actor in actors if actor["state"] == "warm" and sockets(actor["pid"]) > 1}

    def sockets(pid):  # One listens.
        return sum("viking-ray/" in each.laddr for each in psutil.Process(pid).net_connections("unix"))

    eventually(lambda: connected() >= {"catalog", "shards"})


class UnpicklableError(Exception):
    def __init__(self, first, second):
        super().__init__(first)


class CountingHost:
    call_count = 0

    def run(self, account, function):
        self.call_count += 1
        return function()


def raise_key_error():
    raise KeyError("heron")


def raise_unpicklable_error():
    raise UnpicklableError(1, 2)


def raise_ray_error():
    raise RaySystemError("Another actor is gone.")


@pytest.mark.parametrize(
    ("function", "expected_type", "expected_frame"),
    [
        (raise_key_error, KeyError, "raise_key_error"),
        (raise_unpicklable_error, RuntimeError, "raise_unpicklable_error"),
        (raise_ray_error, RuntimeError, "raise_ray_error"),
        (sys.exit, RuntimeError, "SystemExit"),
        (threading.Lock, TypeError, "cannot pickle"),  # The result cannot be sent.
    ],
)
def test_a_call_that_raises_an_unexpected_exception_runs_once(monkeypatch, function, expected_type, expected_frame):
    """The socket is real. The actor's handle is a mock, which shows any call through Ray."""
    host, handle, address = CountingHost(), Mock(), shortcut.address("node", uuid.uuid4().hex)
    shortcut.listen(address, partial(roles._run, host))
    monkeypatch.setattr(roles, "_address", lambda actor_id: address)
    handle.run.remote.side_effect = AssertionError("The call was repeated through Ray.")
    with pytest.raises(expected_type) as raised:
        asyncio.run(roles.ActorHost(handle).call("default", function))
    assert host.call_count == 1 and expected_frame in raised.value.__notes__[0]
