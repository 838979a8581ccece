"""`find`, and the searches that are kept."""

import base64
import re
import time
from contextlib import suppress

from viking_ray import uris
from viking_ray.catalog import reading
from viking_ray.errors import InvalidArgument, NotFound
from viking_ray.identity import Identity
from viking_ray.operations.base import Json
from viking_ray.operations.relations import Relations
from viking_ray.requests import At, Find, Request
from viking_ray.retrieval import history, requests, why
from viking_ray.retrieval.query import plan


class Finding(Relations):
    async def find(self, who: Identity, request: Find, encoded: bool = False) -> Json:
        """Search by meaning and keywords, drilling down through directories."""
        began = time.perf_counter()
        return self._keep(who, request, await self._find(who, request, encoded), began)

    async def list_searches(self, who: Identity, request: Request) -> list[Json]:
        """The caller's last searches on this server, newest first."""
        await self.history.flush(who.account)
        return await self._read(who, history.listed)

    async def get_search(self, who: Identity, request: requests.Kept) -> Json:
        """One of them, with its hits and its trajectory as they were."""
        return await self._read(who, history.get, request.search_id)

    async def _find(
        self, who: Identity, request: Find, encoded: bool = False, counted: bool = False, kept: bool = True
    ) -> Json:
        query = plan(who, request, self._finder.ranking)
        image = await self._image(who, request.image_url) if request.image_url else b""
        query.why = (who.resolve(request.why) or ("",)) if request.why else ()
        query.traced = query.traced or bool(query.why) or (kept and self.history.wants_trajectory())
        query.encoded, query.counted = encoded, counted
        found = await self._finder.find(self._searcher(who.account), query, image)
        if query.why and "scores" not in found["why"]:
            try:
                await self._read(who, reading.stat, At(uri=request.why))
            except NotFound:
                found["why"] = why.decided({"uri": uris.show(query.why)}, "missing")
        return await self._with_relations(who, found)

    def _keep(self, who: Identity, request: Find, found: Json, began: float) -> Json:
        """A trajectory that the caller did not ask for leaves the answer."""
        (provenance,) = (found.get if request.include_provenance else found.pop)("provenance", [None])
        self.history.note(who, request, found, provenance, began)
        return found

    async def _image(self, who: Identity, url: str) -> bytes:
        if url.startswith(uris.SCHEME):
            return (await self._read(who, reading.download, At(uri=url)))[1]
        if header := re.match("data:[^,]*;base64,", url):
            with suppress(ValueError):
                return base64.b64decode(url[header.end() :]) or b"\0"
        raise InvalidArgument("image_url must be a data: URL in base64, or the viking:// URI of a stored image.")
