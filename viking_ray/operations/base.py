"""How an operation reaches an account's catalog on a caller's behalf, and waits for its worker."""

import asyncio
import math
import uuid
from collections.abc import AsyncIterator, Callable, Sequence
from concurrent.futures import ThreadPoolExecutor
from contextlib import asynccontextmanager
from functools import cache, lru_cache
from typing import Any, TypeVar

from cachetools import TTLCache

from viking_ray.catalog import access
from viking_ray.errors import DeadlineExceeded, FailedPrecondition, ProcessingError, VikingError
from viking_ray.hosts import LENGTHY, Host
from viking_ray.identity import Identity
from viking_ray.index.shards import Shards
from viking_ray.requests import Quota, Request, Scale, Waiting
from viking_ray.retrieval.finding import Finder
from viking_ray.retrieval.history import History
from viking_ray.retrieval.scatter import Searcher
from viking_ray.store import uploads
from viking_ray.store.account import Account
from viking_ray.store.blobs import Blobs
from viking_ray.store.objects import Objects
from viking_ray.store.records import UseModel
from viking_ray.work.progress import Progress
from viking_ray.work.worker import Worker

R = TypeVar("R")
Json = dict[str, Any]


class Hosts:
    """Those of one process. A cluster's may be replaced at any time."""

    draining = False  # The server is about to stop.

    def __init__(self, catalog: Host[Account], shards: Sequence[Host[Shards]], worker: Host[Worker]) -> None:
        self.catalog, self.shards, self.worker = catalog, shards, worker

    async def describe(self, account: str) -> Json:
        return {"layout": None, "gateways": 0, "nodes": [], "actors": []}

    def scale(self, request: Scale) -> Json:
        raise FailedPrecondition("Only a server can be scaled. Give its URL, not the store's path.")


class Operations:
    def __init__(self, objects: Objects, hosts: Hosts, finder: Finder, model: UseModel, quota: Quota) -> None:
        self.hosts, self._objects, self._quota = hosts, objects, quota
        self._finder, self.history, blobs = finder, History(lambda: hosts.catalog), Blobs(objects)
        self._searcher = cache(lambda account: Searcher(account, lambda: hosts.shards, model, blobs))
        self._attended: TTLCache[str, object, float] = TTLCache(10_000, 1)
        self._uploaders = lru_cache(100)(lambda account: ThreadPoolExecutor(4))

    async def has_account(self, name: str) -> bool:
        """Asked first, since a host keeps in memory whatever account it is called for."""
        return name == Identity().account or await asyncio.to_thread(self._objects.has_account, name)

    async def _read(self, who: Identity, function: Callable[..., R], *args: Any) -> R:
        read: Callable[..., R] = access.read_at_length if function in LENGTHY else access.read
        return await self.hosts.catalog.call(who.account, read, who, function, *args)

    async def _commit(self, who: Identity, plan: Callable[..., R], *args: Any) -> R:
        return await self._change(who.account, access.commit, who, self._quota, plan, *args)

    async def _change(self, account: str, function: Callable[..., R], *args: Any) -> R:
        """The key is made here, so that a call which Ray repeats is committed once."""
        result = await self.hosts.catalog.call(account, function, uuid.uuid4().hex, *args)
        if account not in self._attended:  # The worker may have dropped the account, or never had it.
            self._attended[account] = self.hosts.worker.submit(account, Worker.hurry)
        return result

    async def _with_uploads(self, who: Identity, function: Callable[..., R], *args: Any) -> R:
        """In the account's own threads. The loop's few also check every account's keys, and embed its queries."""
        return await asyncio.wrap_future(self._uploaders(who.account).submit(function, self._objects, *args))

    async def _consume(
        self, who: Identity, upload: str, function: Callable[..., R], request: Request, *args: Any, secret: bool = False
    ) -> R:
        """Have the worker read a source. Its upload is kept only if a retry may pass, and never if it is `secret`."""
        spent = True
        try:
            return await self.hosts.worker.call(who.account, function, *args, who, request)
        except BaseException as error:
            spent = isinstance(error, VikingError) and error.status < 500 and error.status != 401
            raise
        finally:
            if spent or secret:
                await asyncio.to_thread(uploads.discard, self._objects, who, upload)

    async def _indexed(self, who: Identity, uri: str, request: Waiting) -> Json:
        if not request.wait:
            return {"semantic_status": "queued", "vector_status": "queued", "queue_status": None}
        queues = (await self._settle(who, uri, request.timeout)).queues
        if errors := [error["message"] for queue in queues.values() for error in queue["errors"]]:
            raise ProcessingError(f"{uri} is stored and found by keyword, but {errors[0]}. Reindex it to try again.")
        return {"semantic_status": "complete", "vector_status": "complete", "queue_status": queues}

    async def _settle(self, who: Identity, uri: str, timeout: float | None) -> Progress:
        path, pause = who.resolve(uri), 0.002
        progress = await self.hosts.worker.call(who.account, Worker.progress, who, path)
        began = up_to = progress.changed
        async with self._patience(f"{uri} is stored, but was not processed", timeout):
            while progress.busy:
                if progress.stuck:
                    raise type(progress.stuck)(f"{uri} is stored, but its model work waits. {progress.stuck}")
                await asyncio.sleep(pause := min(pause * 1.5, 0.25))
                limit = math.inf if progress.writing else up_to
                progress = await self.hosts.worker.call(who.account, Worker.progress, who, path, limit, began)
                up_to = progress.changed if limit == math.inf else up_to
        return progress

    @asynccontextmanager
    async def _patience(self, what: str, timeout: float | None) -> AsyncIterator[None]:
        try:
            async with asyncio.timeout(timeout):
                yield
        except TimeoutError:
            message = f"{what} within {timeout} s. The work goes on; wait again."
            raise DeadlineExceeded(message, operation="embedding", timeout=timeout) from None
