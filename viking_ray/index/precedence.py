"""Background work that stands aside for queries in the same process.

A query lets go of the interpreter's lock at almost every array operation, and a busy thread then keeps it for 5 ms.
No priority helps with that. So the background thread checks the clock at every call, and waits its turn.
"""

import sys
import threading
import time
from collections.abc import Iterator
from contextlib import contextmanager
from functools import partial

_TURN_SECONDS = 0.0002
_LONGEST_WAIT = 0.005  # It may hold a lock that the query needs.
_QUIET_SECONDS = 1  # With no query for this long, there is nobody to stand aside for.
_LULL_SECONDS = 0.05  # Nor after this long, while a query waits for the work.
_tracing = threading.RLock()  # Python 3.11 refuses to set one thread's tracer while another thread sets its own.


class Precedence:
    def __init__(self) -> None:
        self._queries: set[int] = set()
        self._free, self._last_query, self._turn_ends = threading.Event(), -float("inf"), 0.0
        self._awaited: list[object] = []

    def __enter__(self) -> None:
        """Around a query."""
        self._queries.add(threading.get_ident())
        self._free.clear()

    def __exit__(self, *_: object) -> None:
        self._queries.discard(threading.get_ident())
        self._last_query = time.monotonic()
        if not self._queries:
            self._free.set()

    @property
    def busy(self) -> bool:
        return time.monotonic() < self._last_query + _QUIET_SECONDS

    @contextmanager
    def awaiting(self, work: object) -> Iterator[None]:
        """Around a query that needs this background work, which then hurries."""
        self._awaited.append(work)
        try:
            yield
        finally:
            self._awaited.remove(work)

    @contextmanager
    def yielded(self, work: object) -> Iterator[None]:
        """Around the background work."""
        earlier = sys.gettrace()
        with _tracing:
            sys.settrace(partial(self._check, work) if self.busy else earlier)
        try:
            yield
        finally:
            with _tracing:
                sys.settrace(earlier)

    def _check(self, work: object, frame: object, event: str, argument: object) -> None:
        if (now := time.monotonic()) > self._turn_ends:
            time.sleep(0)  # A query that has just arrived could not say so yet.
            if (awaited := work in self._awaited) and not self._queries and now > self._last_query + _LULL_SECONDS:
                with _tracing:
                    return sys.settrace(None)
            if self._queries:
                self._free.wait(_LONGEST_WAIT)
            waited = time.monotonic() - now
            # Even at full load it gets a fifth of the time, or half while a query waits for it.
            self._turn_ends = now + waited + max(_TURN_SECONDS, waited if awaited else waited / 4)
