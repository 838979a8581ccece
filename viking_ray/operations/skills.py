"""The operations on skills."""

import uuid

from viking_ray import limits
from viking_ray.identity import Identity
from viking_ray.operations.base import Json
from viking_ray.operations.searching import Searching
from viking_ray.requests import Find
from viking_ray.skills import adding, requests, stored


class Skills(Searching):
    async def add_skill(self, who: Identity, request: requests.AddSkill) -> Json:
        """Add or replace the skills of a source, all or none. Their secrets move to the caller's privacy configs."""
        result = await self._consume(who, request.upload, adding.add, request, uuid.uuid4().hex, secret=True)
        return result if request.list_only else result | await self._indexed(who, result["root_uri"], request)

    async def update_skill(self, who: Identity, request: requests.UpdateSkill) -> Json:
        """Replace a skill with a folder, or only its SKILL.md with a text."""
        return await self.add_skill(who, request)

    async def validate_skill(self, who: Identity, request: requests.ValidateSkill) -> Json:
        """Check a skill against the Agent Skills specification, and store nothing."""
        return await self._consume(who, request.upload, adding.validate, request, secret=True)

    async def list_skills(self, who: Identity, request: requests.ListSkills) -> Json:
        """The caller's skills, and the shared ones that those do not shadow."""
        return await self._read(who, stored.listed, request)

    async def get_skill(self, who: Identity, request: requests.GetSkill) -> Json:
        """A skill and its files. Its content has the caller's secrets filled in."""
        return await self._read(who, stored.get, request)

    async def delete_skill(self, who: Identity, request: requests.Skill) -> Json:
        """Delete a skill, and the caller's privacy config for it."""
        return await self._commit(who, stored.delete, request)

    async def find_skills(self, who: Identity, request: requests.FindSkills) -> Json:
        """The skills for a task, best first."""
        roots = (await self._read(who, stored.of_hits, request, []))["root_uris"]
        fields = request.model_dump() | {"target_uri": roots}
        for limit in (min(5 * request.limit, limits.HITS), limits.HITS):  # One skill's files may take all the places.
            hits = (await self.find(who, Find.parse(fields | {"limit": limit})))["skills"]
            found = await self._read(who, stored.of_hits, request, hits)
            if found["total"] == request.limit or len(hits) < limit:
                break
        return found
