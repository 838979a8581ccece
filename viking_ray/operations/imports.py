"""The operations that bring sources in, and those on the tasks and watches that follow."""

import time
import uuid
from typing import IO

from viking_ray import requests
from viking_ray.agents.converting import Convert
from viking_ray.catalog import access, derived, tasks, watches
from viking_ray.errors import ResourceExhausted
from viking_ray.identity import Identity
from viking_ray.operations.base import Json, Operations
from viking_ray.store import uploads
from viking_ray.work import intake


class Imports(Operations):
    async def check_upload(self, who: Identity, size: int) -> None:
        """Uploads that wait to be added may take as much again as the account may store."""
        if (limit := (await self._read(who, access.quota, self._quota)).stored_bytes) is not None:
            waiting = await self._with_uploads(who, uploads.pending_bytes, who.account)
            if waiting + size > limit:
                message = f"The account may store {limit:,} bytes, and its uploads would be more. Send less."
                raise ResourceExhausted(message, limit="stored_bytes")

    async def upload(self, who: Identity, name: str, file: IO[bytes]) -> Json:
        await self.check_upload(who, file.seek(0, 2))
        upload = await self._with_uploads(who, uploads.save, who, name, file)
        return {"temp_file_id": upload, "temp_path": upload}

    async def add_resource(self, who: Identity, request: requests.Add) -> Json:
        """Import a file, folder, archive, URL or repository. It is stored before the answer; model work comes later."""
        result = await self._consume(who, request.upload, intake.add, request, uuid.uuid4().hex)
        return result | await self._indexed(who, result["root_uri"], request)

    async def convert(self, who: Identity, request: Convert) -> str:
        """One file, URL, upload or stored file as Markdown. Nothing is stored."""
        return await self._consume(who, request.temp_file_id, intake.convert, request)

    async def reindex(self, who: Identity, request: requests.Reindex) -> Json:
        """Do again the model work that failed, or with force, all of it."""
        started = time.monotonic()
        result = await self._commit(who, derived.reindex, request)
        if not request.wait:
            return result | {"status": "accepted"}
        queues = (await self._settle(who, result["uri"], request.timeout)).queues
        failed = sum(queue["error_count"] for queue in queues.values())
        return result | {"failed_records": failed, "duration_ms": int((time.monotonic() - started) * 1e3)}

    async def list_tasks(self, who: Identity, request: tasks.Tasks) -> list[Json]:
        """The caller's tasks, newest first."""
        return await self._read(who, tasks.newest, request)

    async def get_task(self, who: Identity, request: tasks.Task) -> Json:
        """One task."""
        if who.standing == "root" or (who.standing == "owner" and "." in request.task_id):
            if not await self.has_account(name := request.task_id.partition(".")[0]):
                raise tasks.unknown(request.task_id)
            return await self.hosts.catalog.call(name, tasks.erasure, request.task_id)
        return await self._read(who, tasks.get, request)

    async def cancel_task(self, who: Identity, request: tasks.Task) -> Json:
        """Stop tracking a task. What it stored stays, and is embedded, until it is removed."""
        return await self._commit(who, tasks.cancel, request)

    async def list_watches(self, who: Identity, request: watches.Watches) -> Json:
        """The caller's imports that repeat, or with to_uri, that one watch."""
        return await self._read(who, watches.listed, request)

    async def get_watch(self, who: Identity, request: watches.Watch) -> Json:
        """One watch, with the error of its last run."""
        return await self._read(who, watches.get, request)

    async def update_watch(self, who: Identity, request: watches.WatchChange) -> Json:
        """Pause or resume a watch, or change its interval."""
        return await self._commit(who, watches.update, request)

    async def delete_watch(self, who: Identity, request: watches.Watch) -> Json:
        """End a watch. What it imported stays."""
        return await self._commit(who, watches.delete, request)

    async def trigger_watch(self, who: Identity, request: watches.Watch) -> Json:
        """Run a watch as soon as possible."""
        return await self._commit(who, watches.trigger, request)
