"""A short way to a route. Starlette tries them in turn and wraps each call twice, which a small read would feel."""

from starlette.requests import Request
from starlette.routing import Route, Router
from starlette.types import ASGIApp, Receive, Scope, Send


def routing(routes: list[Route]) -> ASGIApp:
    """It asks Starlette once for each method and path without parameters, and from then on calls the function."""
    router, found = Router(routes, redirect_slashes=False), dict[tuple[str, str], Route]()

    async def route(scope: Scope, receive: Receive, send: Send) -> None:
        if known := found.get(key := (scope.get("method", ""), scope.get("path", ""))):
            scope["route"], scope["path_params"] = known, {}
            response = await known.endpoint(Request(scope, receive))
            await response(scope, receive, send)
            return
        await router(scope, receive, send)
        chosen = scope.get("route")  # It may be one of an inner app's.
        if chosen and not scope["path_params"] and key[0] in (chosen.methods or ()) and chosen in routes:
            found[key] = chosen

    return route
