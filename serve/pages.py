"""Serves the console's files from the installed package, under a policy that lets nothing else run."""

from collections.abc import Iterator
from importlib.resources import files

from starlette.responses import Response
from starlette.routing import Route

import viking_ray

_TYPES = {"html": "text/html", "css": "text/css", "js": "text/javascript", "svg": "image/svg+xml"}
_HEADERS = {
    # With Trusted Types and no policy, the browser refuses to make markup or script of any string.
    "Content-Security-Policy": "default-src 'none'; script-src 'self'; style-src 'self'; img-src 'self'; "
    "connect-src 'self'; base-uri 'none'; form-action 'none'; frame-ancestors 'none'; "
    "require-trusted-types-for 'script'; trusted-types 'none'",
    "Referrer-Policy": "no-referrer",
    "Cache-Control": "no-cache",
}


def console() -> Iterator[Route]:
    for file in (files("viking_ray.serve") / "console").iterdir():
        if kind := _TYPES.get(file.name.rpartition(".")[2]):
            body = file.read_bytes().replace(b"{{version}}", viking_ray.__version__.encode())
            yield _route("/" if file.name == "index.html" else f"/console/{file.name}", body, kind)


def _route(path: str, body: bytes, kind: str) -> Route:
    async def page(request: object) -> Response:
        return Response(body, 200, _HEADERS, kind)

    return Route(path, page)
