"""What is kept of each request: its id, its figures, and a line in the log if it failed or was slow."""

import logging
import random
import re
import time
from collections.abc import Sequence

from starlette.routing import Match, Route
from starlette.types import ASGIApp, Message, Receive, Scope, Send

from viking_ray import metrics
from viking_ray.config import Log

ANY_PATH = "/{path:path}"
_ID = re.compile(r"[\w.:-]{1,64}", re.ASCII)
_METHODS = frozenset(("GET", "HEAD", "POST", "PUT", "PATCH", "DELETE", "OPTIONS"))
_LEFT = 499  # The caller did, before any answer.
log = logging.getLogger(__name__)


class Recorder:
    """In the scope, the app finds `request_id` and the headers `by_name`, and leaves the `error` that it gave."""

    def __init__(self, app: ASGIApp, routes: Sequence[Route], settings: Log) -> None:
        self._app, self._routes, self._access, self._slow = app, routes, settings.access, settings.slow_seconds
        self.in_flight = 0
        self.echoed = False  # Serve's ingress sends back whatever id came.

    async def __call__(self, scope: Scope, receive: Receive, send: Send) -> None:
        if scope["type"] != "http":
            return await self._app(scope, receive, send)
        started, status = time.perf_counter(), _LEFT
        headers = scope["by_name"] = {name.decode("latin-1"): text.decode("latin-1") for name, text in scope["headers"]}
        given = headers.get("x-request-id")
        name = scope["request_id"] = given if given and _ID.fullmatch(given) else random.randbytes(16).hex()

        async def stamped(message: Message) -> None:
            nonlocal status
            if message["type"] == "http.response.start":
                status, seconds = message["status"], b"%.6f" % (time.perf_counter() - started)
                message["headers"] += [(b"x-process-time", seconds), (b"x-content-type-options", b"nosniff")]
                if not (self.echoed and name is given):
                    message["headers"].append((b"x-request-id", name.encode()))
            await send(message)

        self.in_flight += 1
        try:
            await self._app(scope, receive, stamped)
        finally:
            self.in_flight -= 1
            self._note(scope, status, time.perf_counter() - started)

    def _note(self, scope: Scope, status: int, seconds: float) -> None:
        route, method = self._template(scope), scope["method"] if scope["method"] in _METHODS else "other"
        error = scope.pop("error", None)  # Its frames hold the scope, and such a cycle would keep the body.
        metrics.REQUESTS.add(1, route, method, str(status))
        metrics.REQUEST_SECONDS.observe(seconds, route, method)
        if status >= 500 and status != 501:
            level, message = logging.ERROR, "A request failed"
        elif seconds >= self._slow:
            level, message = logging.WARNING, "A request was slow"
        elif self._access:
            level, message = logging.INFO, "A request ended"
        else:
            return
        fields = {"request_id": scope["request_id"], "method": method, "route": route, "status": status}
        fields |= {"seconds": round(seconds, 6)} | ({"error": type(error).__name__} if error else {})
        log.log(level, message, extra={"fields": fields}, exc_info=error if status == 500 else None)

    def _template(self, scope: Scope) -> str:
        """A request that was refused at the door has met no route yet."""
        route = scope.get("route") or next((r for r in self._routes if r.matches(scope)[0] is Match.FULL), None)
        return route.path if route and route.path != ANY_PATH else "unknown"
