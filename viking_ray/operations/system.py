"""The operations on the system itself: its state, its health and its size."""

import asyncio

from pydantic import Field

from viking_ray import requests, uris
from viking_ray.catalog import members, reading
from viking_ray.errors import NotFound, PermissionDenied
from viking_ray.hosts import commit
from viking_ray.identity import Identity
from viking_ray.index import shard_map
from viking_ray.index.shards import Shards
from viking_ray.operations.base import Json, Operations
from viking_ray.work.worker import Worker


class Status(requests.Request):
    uri: str = uris.SCHEME


class Cluster(requests.Request):
    account_id: str = Field(default="default", description="Whose shards, and lag behind whose log.")


class System(Operations):
    async def get_status(self, who: Identity, request: Status) -> Json:
        """Who the caller is, and how much of what they can see at `uri` is embedded."""
        if who.standing == "root":
            return {"initialized": True, "user": "root"}
        progress = await self.hosts.worker.call(who.account, Worker.progress, who, path := who.resolve(request.uri))
        return {
            "initialized": True,
            "user": who.user,
            "uri": uris.show(path),
            "embedder": progress.embedder,
            **await self._read(who, reading.totals),
            "shard_hosts": len(self.hosts.shards),
            "passages": progress.passages,
            "pending_passages": progress.pending_passages,
            "queues": progress.queues,
            "ingesting": progress.ingesting,
        }

    async def get_cluster(self, who: Identity, request: Cluster) -> Json:
        """The nodes, the shards and their sizes, and each actor with how many records it is behind the log."""
        _check_operator(who)
        if not await self.has_account(account := request.account_id):
            raise NotFound("There is no such account. `admin accounts` lists them.", type="account", resource=account)
        depth = 1 if who.standing == "root" else None  # The root key reads no one's names.
        record, shards = await self.hosts.catalog.call(account, shard_map.describe, len(self.hosts.shards), depth)
        cluster = await self.hosts.describe(account)
        for actor in cluster["actors"]:
            actor["lag"] = max(record - actor.pop("record", 0), 0)
        return cluster | {"record": record, "shards": shards}

    async def scale(self, who: Identity, request: requests.Scale) -> Json:
        """Change the number of groups of shards, or their replicas, while serving. It holds until the server stops."""
        _check_operator(who)
        layout = await asyncio.to_thread(self.hosts.scale, request)
        if who.standing == "root" and not self._objects.read_only:
            await self._change(who.account, commit, members.note_scaling, who, request)
        return layout

    async def wait_processed(self, who: Identity, request: requests.Wait) -> Json:
        """Answer when everything written so far is embedded."""
        return (await self._settle(who, uris.SCHEME, request.timeout)).queues

    async def check_consistency(self, who: Identity, request: requests.At) -> Json:
        """Compare the tree with what the shards really hold."""
        await self._read(who, reading.stat, request)
        return await self._searcher(who.account).consistency(who, who.scopes(who.resolve(request.uri)))

    async def probe(self, who: Identity) -> dict[str, str]:
        """Really try each part that a query needs. The value is "ok", or what went wrong."""
        model = self._searcher(who.account).model
        checks = {
            "filesystem": self._read(who, reading.stat, requests.At(uri=uris.SCHEME)),
            "vectordb": asyncio.gather(*(host.call(who.account, Shards.check_ready) for host in self.hosts.shards)),
            "embedding": self._finder.probe(model),
        }
        outcomes = await asyncio.gather(*(asyncio.wait_for(c, 10) for c in checks.values()), return_exceptions=True)
        failures = (str(each) or "no answer" if isinstance(each, Exception) else "ok" for each in outcomes)
        return dict(zip(checks, failures, strict=True))


def _check_operator(who: Identity) -> None:
    if who.standing == "member":
        raise PermissionDenied("The cluster serves every account, so this needs the root key. Ask its operator.")
