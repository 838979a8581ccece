"""Calling the server from a hook. It uses urllib, since loading the Python client would take a hook's whole time."""

import json
import threading
import urllib.parse
import urllib.request
from collections.abc import Callable
from typing import Any

from viking_ray import uris
from viking_ray.hooks.home import Connection
from viking_ray.routes import PREFIX, ROUTES

REQUEST_TIMEOUT_SECONDS = 60


def call_server(connection: Connection, operation: str, body: dict[str, Any] | None, **path_fields: str) -> Any:
    """Return the operation's result. Raises `OSError`, which is an `HTTPError` if the server refused the request."""
    method, route = ROUTES[operation]
    segments = {name: urllib.parse.quote(value, safe="") for name, value in path_fields.items()}
    url = connection.url.rstrip("/") + PREFIX + route.format_map(segments)
    data = None if body is None else json.dumps(body).encode()
    request = urllib.request.Request(url, data, {"Content-Type": "application/json"}, method=method)
    if connection.api_key:
        request.add_unredirected_header("X-API-Key", connection.api_key)
    proxies: dict[str, str] | None = {} if uris.is_loopback(urllib.parse.urlsplit(url).hostname or "") else None
    opener = urllib.request.build_opener(urllib.request.ProxyHandler(proxies))
    with opener.open(request, timeout=REQUEST_TIMEOUT_SECONDS) as reply:
        return json.load(reply)["result"]


def run_with_timeout(function: Callable[[], str], timeout_seconds: float) -> str:
    """In a thread, since no signal or timeout ends the look-up of a host's name."""
    answer: str | Exception = TimeoutError(
        "The server gave no answer in time. Raise wait_seconds in rules.toml, if it is far away."
    )

    def run_function() -> None:
        nonlocal answer
        try:
            answer = function()
        except Exception as error:
            answer = error

    thread = threading.Thread(target=run_function, daemon=True)
    thread.start()
    thread.join(timeout_seconds)
    if isinstance(answer, Exception):
        raise answer
    return answer
