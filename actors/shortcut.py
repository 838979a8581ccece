"""The short way to an actor on the same node: a Unix socket, which costs far less than a Ray call.

It is only ever a shortcut. Where there is none, or it breaks, the call goes through Ray, which knows what has become of
the actor. Both ends unpickle what they are sent, so each first asks the kernel whose process the other is.
"""

import asyncio
import os
import socket
import struct
import sys
import threading
from collections.abc import Callable
from contextlib import suppress
from typing import Any

_LENGTH, _CREDENTIALS = struct.Struct("<Q"), struct.Struct("iII")
AVAILABLE = sys.platform == "linux"


def address(node: str, actor: str) -> str:
    """In Linux's abstract namespace, where a name ends with its process."""
    return f"\0viking-ray/{node[:32]}/{actor}"


def listen(at: str, answer: Callable[[bytes], bytes]) -> None:
    """Each connection has a thread, and one call at a time."""

    def accept(listener: socket.socket) -> None:
        with listener:
            while True:
                threading.Thread(target=converse, args=[listener.accept()[0]], daemon=True).start()

    def converse(connection: socket.socket) -> None:
        # `answer` must return its errors as replies. If it raises, the connection closes and Ray repeats the call.
        with suppress(Exception), connection, connection.makefile("rb") as incoming:
            _check_peer(connection)
            while head := incoming.read(_LENGTH.size):
                reply = answer(incoming.read(*_LENGTH.unpack(head)))
                connection.sendall(_LENGTH.pack(len(reply)) + reply)

    with suppress(OSError):
        if AVAILABLE:
            (listener := socket.socket(socket.AF_UNIX)).bind(at)
            listener.listen(1024)
            threading.Thread(target=accept, args=[listener], daemon=True).start()


class Line(asyncio.Protocol):
    """One connection. Unlike a stream, it needs no task to hear the answer to a caller who has left."""

    def __init__(self, idle: list["Line"]) -> None:
        self._idle, self._heard = idle, bytearray()
        self._reply: asyncio.Future[bytes | None] | None = None

    def send(self, message: bytes) -> asyncio.Future[bytes | None]:
        """None if there was no answer. The actor may have done the work even so."""
        reply = self._reply = asyncio.get_running_loop().create_future()
        if self._transport.is_closing():
            self._end(None)
        else:
            self._transport.write(_LENGTH.pack(len(message)) + message)
        return reply

    def connection_made(self, transport: Any) -> None:
        self._transport: asyncio.Transport = transport

    def data_received(self, data: bytes) -> None:
        self._heard += data
        if 0 <= len(self._heard) - _LENGTH.size == _LENGTH.unpack_from(self._heard)[0]:
            self._idle.append(self)
            self._end(bytes(memoryview(self._heard)[_LENGTH.size :]))

    def connection_lost(self, exc: Exception | None) -> None:
        with suppress(ValueError):
            self._idle.remove(self)
        self._end(None)

    def _end(self, answer: bytes | None) -> None:
        if self._reply and not self._reply.done():
            self._reply.set_result(answer)
        self._reply, self._heard = None, bytearray()


class Shortcut:
    """For the callers of one event loop."""

    def __init__(self, at: str) -> None:
        self._at, self._idle = at, list[Line]()

    async def line(self) -> Line | None:
        """For one call."""
        if self._idle:
            return self._idle.pop()
        if AVAILABLE:
            # uvloop cannot connect to an abstract name.
            with suppress(OSError), socket.socket(socket.AF_UNIX) as connection:
                connection.setblocking(False)
                connection.connect(self._at)
                _check_peer(connection)
                connect = asyncio.get_running_loop().create_unix_connection
                return (await connect(lambda: Line(self._idle), sock=connection.dup()))[1]
        return None


def _check_peer(connection: socket.socket) -> None:
    _, user, _ = _CREDENTIALS.unpack(connection.getsockopt(socket.SOL_SOCKET, socket.SO_PEERCRED, _CREDENTIALS.size))
    if user != os.geteuid():
        raise PermissionError("The other end is another user's.")
