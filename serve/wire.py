"""The envelope around every answer, and the checks in front of every request."""

import math
from collections.abc import Sequence
from typing import Any

import msgspec
from starlette.responses import Response
from starlette.types import ASGIApp, Message, Receive, Scope, Send
from viking_ray.serve.gate import Gate, Shares

from viking_ray import limits
from viking_ray.errors import (
    InvalidArgument,
    Unavailable,
    VikingError,
)
from viking_ray.operations.base import Hosts
from viking_ray.results import Page
from viking_ray.routes import PREFIX, UPLOAD

MCP = "/mcp"


def json(body: Any, status: int = 200, retry_after: float = 1) -> Response:
    headers = {"Retry-After": str(math.ceil(retry_after))} if status in (429, 503) else None
    return Response(msgspec.json.encode(body), status, headers, "application/json")


def success(result: Any, status: int = 200, warnings: Sequence[str] = ()) -> Response:
    envelope = {"status": "ok", "result": result}
    if isinstance(result, Page):
        envelope["has_more"] = result.has_more
    if warnings:
        envelope["warnings"] = warnings
    return json(envelope, status)


def failure(error: VikingError) -> Response:
    return json({"status": "error", "error": error.to_wire()}, error.status, error.details.get("retry_after") or 1)


class Guard:
    """Identifies the caller, bounds the body and the load, and turns every error into the envelope."""

    def __init__(self, app: ASGIApp, gate: Gate, hosts: Hosts) -> None:
        self._app, self._gate, self._hosts = app, gate, hosts
        self._bytes = Shares(limits.BYTES_IN_FLIGHT, "The server is taking in too many large requests.")

    async def __call__(self, scope: Scope, receive: Receive, send: Send) -> None:
        if scope["type"] != "http":
            return await self._app(scope, receive, send)
        received, admitted = 0, False
        holder: str | None = None  # Whose share it takes.
        headers, in_memory = scope["by_name"], scope["path"] != PREFIX + UPLOAD
        limit = limits.BODY_BYTES if in_memory else limits.ARCHIVE_BYTES + limits.MIB

        def check_size(size: int) -> None:
            if size > limit:
                raise InvalidArgument(f"The body is over the limit of {limit // limits.MIB} MiB. Send it in parts.")

        async def bounded() -> Message:
            nonlocal received
            message = await receive()
            received += (size := len(message.get("body", b"")))
            self._bytes.add(holder, size * in_memory)
            check_size(received)
            if in_memory and received > limits.MIB:
                self._bytes.check(holder)
            return message

        try:
            if self._hosts.draining and scope["path"] not in ("/health", "/metrics"):
                raise Unavailable("This server is stopping. Try again, or try another.")
            if scope["path"].startswith(PREFIX) or scope["path"] == MCP:
                who = scope["identity"] = await self._gate.identify(scope, headers)
                holder = who.account if who.standing == "member" else None
                self._gate.requests.check(holder)
                self._gate.requests.add(holder, admitted := True)
            else:
                self._gate.check_page(scope, headers)
            check_size(int(headers.get("content-length", 0)))
            await self._app(scope, bounded, send)
        except Exception as error:
            scope["error"] = error
            internal = VikingError(f"Internal error. The server's log has it under request {scope['request_id']}.")
            await failure(error if isinstance(error, VikingError) else internal)(scope, receive, send)
        finally:
            self._gate.requests.add(holder, -admitted)
            self._bytes.add(holder, -received * in_memory)
