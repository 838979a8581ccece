"""MCP over streamable HTTP. `wire.Guard` has identified the caller, and nothing outlives a request."""

import asyncio
import importlib
from functools import partial

from starlette.requests import Request
from starlette.types import Message, Receive, Scope, Send

from viking_ray import limits, requests
from viking_ray.engine import Engine
from viking_ray.transports import call_engine


class Mcp:
    def __init__(self, engine: Engine) -> None:
        self._engine, self._imported = engine, False

    async def __call__(self, scope: Scope, receive: Receive, send: Send) -> None:
        if not self._imported:  # It takes half a second, for which neither the start nor other callers should wait.
            self._imported = bool(await asyncio.to_thread(importlib.import_module, "viking_ray.agents.server"))
        from mcp.server.streamable_http_manager import StreamableHTTPSessionManager

        from viking_ray.agents.server import server
        from viking_ray.agents.tools import Tools

        body = await Request(scope, receive).body()  # Here, since the SDK would swallow the guard's refusals.
        if len(body) > limits.JSON_VALUES:
            requests.Request.parse(body)
        unread: list[Message] = [{"type": "http.request", "body": body}]

        async def again() -> Message:
            return unread.pop() if unread else await receive()

        tools = Tools(partial(call_engine, self._engine, scope["identity"]))
        manager = StreamableHTTPSessionManager(server(tools), stateless=True, max_request_body_size=limits.BODY_BYTES)
        async with manager.run():
            await manager.handle_request(scope, again, send)
