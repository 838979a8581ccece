"""A lone gateway's own port. Serve's ingress would cost each request more than a search does."""

import asyncio
import socket
from contextlib import suppress
from functools import partial
from typing import Any

import uvicorn
from starlette.types import ASGIApp, Message, Receive, Scope, Send
from uvicorn.protocols.http.httptools_impl import HttpToolsProtocol

from viking_ray import limits

STALL_SECONDS = 90
SLOWEST_BYTES = 2**14  # Of a body, in that time.
# uvloop takes one connection from each listening socket in a turn of the loop, and under load a turn is milliseconds.
ACCEPTED_AT_ONCE = 32


class Port:
    def __init__(self, app: ASGIApp, host: str, port: int) -> None:
        options: dict[str, Any] = {"ws": "none", "lifespan": "off", "proxy_headers": False, "server_header": False}
        options |= {"access_log": False, "log_config": None, "log_level": "error", "timeout_keep_alive": STALL_SECONDS}
        self._server = uvicorn.Server(uvicorn.Config(app, http=_Connection, **options))
        with socket.create_server((host, port), backlog=2048) as listener:
            plain = isinstance(asyncio.get_running_loop(), asyncio.BaseEventLoop)  # It takes all that wait.
            copies = [listener.dup() for _ in range(1 if plain else ACCEPTED_AT_ONCE)]
        self._serving = asyncio.create_task(self._server.serve(copies))

    async def close(self) -> None:
        """It stays open while requests are in flight, so that those who come meanwhile are told to go elsewhere."""
        while self._server.server_state.tasks:
            await asyncio.sleep(0.1)
        self._server.should_exit = True
        await self._serving


class _Connection(HttpToolsProtocol):
    """Does what clients rely on behind Serve's ingress: a request ends when its caller leaves.

    uvicorn bounds only the silence after an answer, so a caller that stalls at any other time is cut off here.
    """

    _task: asyncio.Task[None] | None = None
    _answers = _head = _body = 0

    def connection_made(self, transport: Any) -> None:
        self._joining = _Joining(transport)
        super().connection_made(self._joining)  # type: ignore[arg-type]
        self.app = partial(self._answer, self.app)
        self._watch(())

    def connection_lost(self, exc: Exception | None) -> None:
        super().connection_lost(exc)
        self._timer.cancel()
        if self._task:
            self._task.cancel()

    def data_received(self, data: bytes) -> None:
        self._head += len(data)  # uvicorn would keep any number of them.
        super().data_received(data)
        if self._head > limits.HEAD_BYTES and not self.transport.is_closing():
            self.send_400_response(f"The URL and headers are over the limit of {limits.HEAD_BYTES // 1024} KiB.")

    def on_headers_complete(self) -> None:
        self._head = 0
        super().on_headers_complete()

    def on_body(self, body: bytes) -> None:
        self._head, self._body = 0, self._body + (0 if self.cycle.response_complete else len(body))
        super().on_body(body)

    def _watch(self, before: tuple[int, ...]) -> None:
        progress = self._answers, self._body // SLOWEST_BYTES, self.transport.get_write_buffer_size()
        self._timer = self.loop.call_later(STALL_SECONDS, self._watch, progress)
        our_turn = self._task and not (self.cycle.more_body or self.flow.write_paused)
        if progress == before and not our_turn:
            self.transport.abort()

    async def _answer(self, app: ASGIApp, scope: Scope, receive: Receive, send: Send) -> None:
        async def joined(message: Message) -> None:
            if message["type"] == "http.response.start":
                self._joining.hold = scope["method"] != "HEAD"
            await send(message)

        self._task = asyncio.current_task()
        with suppress(asyncio.CancelledError):
            await app(scope, receive, joined)
        self._task, self._answers = None, self._answers + 1


class _Joining:
    """A transport that can hold a response's head for its body. Sent alone, it would wake the caller for nothing."""

    def __init__(self, transport: asyncio.Transport) -> None:
        self._transport, self._held, self.hold = transport, b"", False
        self.is_closing = transport.is_closing

    def __getattr__(self, name: str) -> Any:
        return getattr(self._transport, name)

    def write(self, data: bytes) -> None:
        if not self.hold:
            self._transport.write(self._held + data)
        self._held, self.hold = data if self.hold else b"", False
