"""The load generator: bare sockets in one thread, since it shares its cores with the server."""

import json
import math
import select
import socket
import time
from collections.abc import Callable, Iterator
from typing import Any
from urllib.parse import urlencode

import httptools

from viking_ray.routes import PREFIX, ROUTES, WITH_BODY

PATIENCE_SECONDS = 30  # After this much silence, every open request is an error.


def request(operation: str, **fields: Any) -> bytes:
    method, route = ROUTES[operation]
    query, body = ("?" + urlencode(fields), "") if method not in WITH_BODY else ("", json.dumps(fields))
    headers = f"Host: 127.0.0.1\r\nContent-Type: application/json\r\nContent-Length: {len(body)}"
    return f"{method} {PREFIX}{route}{query} HTTP/1.1\r\n{headers}\r\n\r\n{body}".encode()


class _Connection(socket.socket):
    def __init__(self) -> None:
        super().__init__()
        self.setsockopt(socket.IPPROTO_TCP, socket.TCP_NODELAY, 1)
        self.parser = httptools.HttpResponseParser(self)
        self.due, self.degraded, self.reusable = 0.0, False, True
        self.sound: bool | None = None  # Until the answer is whole.

    def on_body(self, body: bytes) -> None:
        self.degraded |= b'"warnings":["' in body  # A search that went on without its model.

    def on_message_complete(self) -> None:
        self.sound = self.parser.get_status_code() == 200 and not self.degraded
        self.reusable = self.parser.should_keep_alive()

    def ask(self, message: bytes, due: float) -> None:
        self.due, self.sound, self.degraded = due, None, False
        self.sendall(message)

    def receive(self) -> None:
        try:
            if data := self.recv(2**18):
                return self.parser.feed_data(data)
        except (OSError, httptools.HttpParserError):
            pass
        self.sound = self.reusable = False


def drive(
    port: int,
    requests: Iterator[bytes],
    seconds: float,
    connections: int,
    rate: float = 0,
    over: Callable[[], bool] = lambda: False,
) -> dict[str, float]:
    """Send for `seconds`, or until it is `over`, and wait for every answer.

    Without a rate, each connection asks again as soon as it is answered. With one, requests are due at even intervals,
    and are timed from then: a stall counts against every request that it held up, sent or not.
    """
    idle: list[_Connection] = []
    busy: set[_Connection] = set()
    latencies, sent, start = list[float](), 0, time.perf_counter()
    end = start + seconds
    while True:
        now = time.perf_counter() if sent else start
        end = min(end, now) if sent and over() else end
        while (due := start + sent / rate if rate else now) <= now and due < end and len(busy) < connections:
            connection, sent = idle.pop() if idle else _Connection(), sent + 1
            try:
                if not connection.due:
                    connection.connect(("127.0.0.1", port))
                connection.ask(next(requests), due if rate else time.perf_counter())
                busy.add(connection)
            except OSError:
                connection.close()
                break
        if due >= end and not busy:
            break
        sending = due < end and len(busy) < connections
        wait = max(due - time.perf_counter(), 0) if sending else PATIENCE_SECONDS
        ready = select.select([*busy, *idle], [], [], wait)[0]
        if not (ready or sending):
            sent = max(sent, math.ceil(round((end - start) * rate, 3)))
            break
        for connection in ready:
            connection.receive()
            if connection not in busy:  # The server has closed one that was idle.
                idle.remove(connection)
                connection.close()
            elif connection.sound is not None:
                busy.remove(connection)
                latencies += [time.perf_counter() - connection.due] * connection.sound
                idle.append(connection) if connection.reusable else connection.close()
    elapsed = time.perf_counter() - start
    for connection in (*idle, *busy):
        connection.close()
    ordered = sorted(latencies) or [math.nan]
    p50, p99 = (1000 * ordered[math.ceil(share * len(ordered)) - 1] for share in (0.5, 0.99))
    figures = {"per_second": len(latencies) / elapsed, "p50_ms": p50, "p99_ms": p99}
    return figures | {"requests": sent, "errors": sent - len(latencies)}


def in_batches(answer: Callable[[list[str]], Any], texts: Iterator[str], size: int, seconds: float) -> dict[str, float]:
    """The rate of a function in this thread."""
    answer([next(texts)])
    started, done = time.perf_counter(), 0
    while (elapsed := time.perf_counter() - started) < seconds or not done:
        answer([next(texts) for _ in range(size)])
        done += size
    return {"per_second": done / elapsed, "requests": done}
