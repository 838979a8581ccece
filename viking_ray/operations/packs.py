"""The operations on packs."""

import uuid

from viking_ray.identity import Identity
from viking_ray.operations.base import Json, Operations
from viking_ray.packs import exporting, importing, requests
from viking_ray.packs.exporting import Pack


class Packs(Operations):
    async def export_ovpack(self, who: Identity, request: requests.Export) -> Pack:
        """A directory as a pack. The answer is the zip."""
        return await self.backup_ovpack(who, request)

    async def backup_ovpack(self, who: Identity, request: requests.Backup) -> Pack:
        """All that the caller can see, as a pack. The answer is the zip."""
        return await self._with_uploads(who, exporting.zipped, *await self._read(who, exporting.listed, request))

    async def import_ovpack(self, who: Identity, request: requests.Import) -> Json:
        """Put a pack's directory under a parent, whole or not at all."""
        return await self.restore_ovpack(who, request)

    async def restore_ovpack(self, who: Identity, request: requests.Restore) -> Json:
        """Put a backup's entries back, whole or not at all. Its user's space becomes the caller's."""
        result = await self._consume(who, request.upload, importing.unpack, request, uuid.uuid4().hex)
        return result | await self._indexed(who, result["uri"], request)
