"""The operations on sessions."""

import asyncio

from viking_ray import requests as common
from viking_ray.identity import Identity
from viking_ray.memory import keeping
from viking_ray.operations.base import Json, Operations
from viking_ray.sessions import live, requests
from viking_ray.work.worker import Worker


class Sessions(Operations):
    async def create_session(self, who: Identity, request: requests.NewSession) -> Json:
        """Start a conversation. Without an id it gets a new one."""
        return await self._commit(who, live.create, request)

    async def list_sessions(self, who: Identity, request: common.Request) -> list[Json]:
        """The caller's sessions."""
        return await self._read(who, live.listed)

    async def get_session(self, who: Identity, request: requests.GetSession) -> Json:
        """A session's counts."""
        return await (
            self._commit(who, live.ensure, request) if request.auto_create else self._read(who, live.get, request)
        )

    async def configure_session(self, who: Identity, request: requests.Configure) -> Json:
        """Change when a session is committed, or which memories it gives."""
        return await self._commit(who, live.configure, request)

    async def delete_session(self, who: Identity, request: requests.Session) -> Json:
        """Delete a session and its archives. Its memories stay."""
        return await self._commit(who, live.delete, request)

    async def add_message(self, who: Identity, request: requests.AddMessage) -> Json:
        """Add a message. An unknown session is created."""
        return await self._commit(who, live.add, request.session_id, [request])

    async def batch_add_messages(self, who: Identity, request: requests.AddMessages) -> Json:
        """Add several messages, all or none."""
        return await self._commit(who, live.add, request.session_id, request.messages)

    async def get_session_context(self, who: Identity, request: requests.Context) -> Json:
        """The newest messages, and summaries of the archives, within a token budget."""
        return await self._read(who, live.context, request)

    async def commit_session(self, who: Identity, request: requests.Commit) -> Json:
        """Archive the live messages now. Their summary and memories follow."""
        result = await self._commit(who, live.commit, request)
        if request.wait and result["archived"]:
            await self._settle(who, "viking://~", request.timeout)
        elif result["archived"]:
            self.hosts.worker.submit(who.account, Worker.hurry)
        return result

    async def extract_session(self, who: Identity, request: requests.Extract) -> list[Json]:
        """Commit, and answer with the memories that were made or changed."""
        task_id = (await self._commit(who, live.commit, requests.Commit(session_id=request.session_id)))["task_id"]
        pause = 0.002
        async with self._patience("The session is archived, but its memories were not made", request.timeout):
            while task_id and (made := await self._read(who, keeping.made_by, task_id)) is None:
                if stuck := await self.hosts.worker.call(who.account, Worker.hurry):
                    raise type(stuck)(f"The session is archived, but its memories wait. {stuck}")
                await asyncio.sleep(pause := min(pause * 1.5, 0.25))
        return made or [] if task_id else []

    async def get_session_archive(self, who: Identity, request: requests.Archive) -> Json:
        """An archive's summary and messages."""
        return await self._read(who, live.get_archive, request)

    async def session_used(self, who: Identity, request: requests.Used) -> Json:
        """Say which of the recalled contexts, and which skill, were of use. That breaks later ties."""
        return await self._commit(who, live.used, request)

    async def session_stats(self, who: Identity, request: requests.Session) -> Json:
        """How many turns a session has had, and how many memories it gave."""
        return await self._read(who, live.stats, request)

    async def memory_stats(self, who: Identity, request: requests.MemoryStats) -> Json:
        """The caller's memories, counted by kind, use and age."""
        return await self._read(who, keeping.stats, request)
