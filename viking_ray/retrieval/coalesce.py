"""Many waiting requests in one call. There is no timer, so a lone request waits for nothing."""

import asyncio
from collections import deque
from collections.abc import Awaitable, Callable, Sequence
from typing import Generic, TypeVar

from viking_ray import limits

Item = TypeVar("Item")
Result = TypeVar("Result")


class Coalescer(Generic[Item, Result]):
    def __init__(
        self,
        run: Callable[[list[Item]], Awaitable[Sequence[Result | Exception]]],
        size: int,
        in_flight: int,
        lanes: Callable[[], int] = lambda: 1,
    ) -> None:
        """The other side has `lanes` that work apart from each other, and each may have `in_flight` calls."""
        self._run, self._size, self._in_flight, self._lanes = run, size, in_flight, lanes
        self._waiting: deque[tuple[Item, asyncio.Future[Result]]] = deque()
        self._runners: set[asyncio.Task[None]] = set()

    def __call__(self, item: Item) -> asyncio.Future[Result]:
        future = asyncio.get_running_loop().create_future()
        self._waiting.append((item, future))
        if len(self._waiting) > 2 * limits.REQUESTS_IN_FLIGHT:  # The other side is stalled, and callers have left.
            self._waiting = deque(each for each in self._waiting if not each[1].done())
        # A further call starts only for a full batch: it keeps the other side busy, without thinning the batches.
        if len(self._runners) < self._lanes() * (self._in_flight if len(self._waiting) >= self._size else 1):
            self._runners.add(asyncio.create_task(self._drain()))
        return future

    async def _drain(self) -> None:
        try:
            while self._waiting:
                taken = [self._waiting.popleft() for _ in range(min(self._size, len(self._waiting)))]
                if batch := [(item, future) for item, future in taken if not future.done()]:
                    await self._answer(batch)
        finally:
            self._runners.discard(asyncio.current_task())

    async def _answer(self, batch: list[tuple[Item, asyncio.Future[Result]]]) -> None:
        try:
            results = await self._run([item for item, _ in batch])
        except Exception as error:
            results = [error] * len(batch)
        for (_, future), result in zip(batch, results, strict=True):
            if not future.done():
                future.set_exception(result) if isinstance(result, Exception) else future.set_result(result)
