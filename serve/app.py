"""The HTTP routes. Each parses a request, calls the engine's operation of that name, and wraps the result."""

import re
from collections.abc import Awaitable, Callable, Iterator
from functools import partial
from typing import IO
from urllib.parse import quote

from fastapi_offline import FastAPIOffline
from starlette.requests import Request
from starlette.responses import Response, StreamingResponse
from starlette.routing import Route
from viking_ray.serve import pages, probes, wire
from viking_ray.serve.gate import Gate
from viking_ray.serve.mcp import Mcp
from viking_ray.serve.openapi import describe_api
from viking_ray.serve.parsing import parse_request
from viking_ray.serve.recording import ANY_PATH, Recorder
from viking_ray.serve.routing import routing
from viking_ray.serve.uploading import uploaded

from viking_ray import limits
from viking_ray.config import Config
from viking_ray.engine import Engine, request_type
from viking_ray.errors import NotFound, Unimplemented
from viking_ray.operations.files import Download
from viking_ray.packs.exporting import Pack
from viking_ray.request_fields import FieldCheck
from viking_ray.routes import ACCEPTED, ALIASES, PREFIX, ROUTES, UPLOAD, WARNING_HEADER, changes_data, has_body

Endpoint = Callable[[Request], Awaitable[Response]]
# The parts of OpenViking's API that are not built.
LATER = re.compile(
    r"/(webdav|bot)(/.*)?|/api/v1/(acl|admin|agent-evolution|compile[^/]*|console|debug|observer"
    r"|openviking-assets|privacy-configs|sessions/[^/]+/tool-results|snapshot|user-settings)"
    r"(/.*)?"
)


def create_app(engine: Engine, config: Config, figures: Callable[[], bytes] | None = None) -> Recorder:
    """`figures` fetches the page of metrics."""
    gate = Gate(engine, config)
    engine.history.room = config.kept_searches

    def endpoint(operation: str) -> Endpoint:
        run, model, status = getattr(engine, operation), request_type(operation), 202 if operation in ACCEPTED else 200
        bodied, is_change = has_body(operation), changes_data(operation)
        if operation in ("find", "search"):  # It spares the gateway taking in hits only to encode them.
            run = partial(run, encoded=True)

        async def handle(request: Request) -> Response:
            body = await request.body() if bodied or is_change else b""
            check = FieldCheck(is_change)
            if not (bodied or is_change) and request.scope["by_name"].get("content-length", "0") != "0":
                check.warnings.append("The body of a GET request was ignored. Put its fields in the query string.")
            result = await run(request.scope["identity"], parse_request(model, request, body, check))
            if isinstance(result, Download | Pack):
                response = _attachment(result)
            else:
                response = wire.success(result, status, check.warnings)
            for warning in check.warnings:
                response.headers.append(WARNING_HEADER, warning)
            return response

        return handle

    async def upload(request: Request) -> Response:
        least = max(int(request.headers.get("content-length", 0)) - limits.MIB, 0)  # Less its form's share.
        await engine.check_upload(who := request.scope["identity"], least)  # Before the body is taken in.
        async with uploaded(request) as (name, file):
            return wire.success(await engine.upload(who, name, file))

    async def unknown(request: Request) -> Response:
        path = request.scope["path"]
        if LATER.fullmatch(path):
            raise Unimplemented(f"{path} is not available yet. /docs lists what is.")
        raise NotFound(f"There is no route {request.method} {path}. /docs lists them.", type="route", resource=path)

    # FastAPI serves the documentation alone: its routing and validation cost a query more than the search does.
    docs = FastAPIOffline(title="viking-ray", redoc_url=None, swagger_ui_parameters={"validatorUrl": None})
    docs.openapi = describe_api  # type: ignore[method-assign]
    paths = [*((name, route) for name, (_, route) in ROUTES.items()), *ALIASES.items()]
    routes = [
        *(Route(f"{PREFIX}privacy-configs/{name}", unknown) for name in ("scan", "tree", "selector")),  # No categories.
        *(Route(PREFIX + path, endpoint(name), methods=[ROUTES[name][0]]) for name, path in paths),
        Route(PREFIX + UPLOAD, upload, methods=["POST"]),
        Route(wire.MCP, Mcp(engine)),
        *probes.routes(engine, config, gate, figures),
        *pages.console(),
        *(Route(path, docs) for path in ("/docs", "/openapi.json", "/static-offline-docs/{name}")),
        Route(ANY_PATH, unknown, methods=["GET", "POST", "PUT", "PATCH", "DELETE", "OPTIONS", "PROPFIND"]),
    ]
    return Recorder(wire.Guard(routing(routes), gate, engine.hosts), routes, config.log)


def _attachment(download: Download | Pack) -> Response:
    disposition = f"attachment; filename*=UTF-8''{quote(download.name, safe='')}"
    if isinstance(download, Pack):
        return StreamingResponse(_parts(download.file), 200, {"Content-Disposition": disposition}, "application/zip")
    return Response(download.content, 200, {"Content-Disposition": disposition}, "application/octet-stream")


def _parts(file: IO[bytes]) -> Iterator[bytes]:
    with file:
        yield from iter(lambda: file.read(limits.MIB), b"")
