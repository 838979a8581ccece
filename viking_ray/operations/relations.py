"""The operations on relations."""

from viking_ray import requests
from viking_ray.catalog import relations
from viking_ray.identity import Identity
from viking_ray.operations.base import Json, Operations
from viking_ray.retrieval.answer import hits_of


class Relations(Operations):
    async def link(self, who: Identity, request: requests.Link) -> Json:
        """Relate an entry to others. They come back with it when it is found."""
        return await self._commit(who, relations.link, request)

    async def unlink(self, who: Identity, request: requests.Unlink) -> Json:
        """End a relation."""
        return await self._commit(who, relations.unlink, request)

    async def relations(self, who: Identity, request: requests.At) -> list[Json]:
        """What an entry is linked to."""
        return await self._read(who, relations.listed, request)

    async def _with_relations(self, who: Identity, found: Json) -> Json:
        """They may lead outside the search's scope, so the catalog gives them, if a hit has any."""
        if found.pop("linked", False) and (hits := hits_of(found)):
            for hit, own in zip(hits, await self._read(who, relations.of_hits, [h["uri"] for h in hits]), strict=True):
                hit["relations"] = own
        return found
