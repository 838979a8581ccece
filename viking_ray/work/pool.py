"""A pool runs functions on a model: in this process's threads, or in Ray actors. Nothing else knows which."""

import threading
import time
from collections.abc import Callable
from concurrent.futures import Future, ThreadPoolExecutor
from contextlib import suppress
from functools import partial
from typing import Any, NamedTuple

from viking_ray.models.kinds import Usage, metered
from viking_ray.models.spec import Model

Reply = tuple[Any, Usage]  # The result or the exception, and what it cost either way.
Load = Callable[[Model], Any]
HEAD_START_SECONDS = 30  # Of a small job's call. Not for ever, or a stream of them would starve another's import.


class _Turn(NamedTuple):
    owner: object
    small: bool
    since: float
    call: tuple[Any, ...]
    outcome: Future[Reply]


class Pool:
    def __init__(self, spec: Model, depth: int) -> None:
        self.spec, self.depth = spec, depth  # How many calls keep it busy.
        self.spare = 0  # How many of those are kept free for small jobs.
        self._waiting: list[_Turn] = []
        self._owners: list[object] = []  # Of the calls that are running.
        self._turning = threading.RLock()

    def submit(self, function: Callable[..., Any], *args: Any) -> Future[Reply]:
        """Run `function(model, *args)`."""
        raise NotImplementedError

    def close(self) -> None:
        raise NotImplementedError

    def in_turn(self, owner: object, small: bool, call: tuple[Any, ...]) -> Future[Reply]:
        """As `submit`, but a place that comes free goes to the owner that has the fewest."""
        turn = _Turn(owner, small, time.monotonic() - HEAD_START_SECONDS * small, call, Future())
        with self._turning:
            self._waiting.append(turn)
            self._start()
        return turn.outcome

    def _start(self) -> None:
        while (free := self.depth - len(self._owners)) and (
            able := [turn for turn in self._waiting if turn.small or free > self.spare]
        ):
            self._waiting.remove(turn := min(able, key=lambda turn: (self._owners.count(turn.owner), turn.since)))
            running = self.submit(*turn.call)
            self._owners.append(turn.owner)
            running.add_done_callback(partial(self._finish, turn))

    def _finish(self, turn: _Turn, running: Future[Reply]) -> None:
        with self._turning, suppress(RuntimeError):  # It has been closed.
            self._owners.remove(turn.owner)
            self._start()
        if not running.cancelled():
            turn.outcome.set_result(running.result())


class Runner:
    """Loads its model when it is first needed."""

    def __init__(self, load: Load, spec: Model) -> None:
        self._load, self._spec, self._loading = load, spec, threading.Lock()
        self._model: Any = None

    def run(self, function: Callable[..., Any], *args: Any) -> Reply:
        with metered() as usage:
            try:
                return function(self.load(), *args), usage
            except Exception as error:
                return error, usage

    def load(self) -> Any:
        with self._loading:
            self._model = self._model or self._load(self._spec)
        return self._model

    def close(self) -> None:
        if hasattr(self._model, "close"):
            self._model.close()


class LocalPool(Pool):
    def __init__(self, load: Load, spec: Model) -> None:
        super().__init__(spec, spec.concurrency if spec.hosted else 1)
        self._runner, self._threads = Runner(load, spec), ThreadPoolExecutor(self.depth)

    def submit(self, function: Callable[..., Any], *args: Any) -> Future[Reply]:
        return self._threads.submit(self._runner.run, function, *args)

    def close(self) -> None:
        self._threads.shutdown(wait=False, cancel_futures=True)
        self._runner.close()
