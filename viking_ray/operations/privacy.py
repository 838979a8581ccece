"""The operations on a user's privacy configs."""

from collections.abc import Callable
from typing import Any

from viking_ray import requests
from viking_ray.catalog import privacy
from viking_ray.identity import Identity
from viking_ray.operations.base import Json, Operations


class PrivacyConfigs(Operations):
    async def privacy_categories(self, who: Identity, request: requests.Request) -> list[str]:
        """The categories in which the caller has secrets."""
        return await self._read(who, privacy.categories)

    async def privacy_keys(self, who: Identity, request: privacy.Category) -> list[str]:
        """The configs of a category."""
        return await self._read(who, privacy.keys, request)

    async def privacy_get(self, who: Identity, request: privacy.Secrets) -> Json:
        """A config, with its active version."""
        return await self._read(who, privacy.get, request)

    async def privacy_versions(self, who: Identity, request: privacy.Secrets) -> list[int]:
        """The numbers of a config's versions."""
        return await self._read(who, privacy.versions, request)

    async def privacy_version(self, who: Identity, request: privacy.SecretsVersion) -> Json:
        """One version."""
        return await self._read(who, privacy.version, request, request.version)

    async def privacy_set(self, who: Identity, request: privacy.NewSecrets) -> Json:
        """Add a version that holds exactly these values."""
        return await self._version_after(who, privacy.put, request, False)

    async def privacy_update(self, who: Identity, request: privacy.NewSecrets) -> Json:
        """Add a version: the active one, with these values merged in."""
        return await self._version_after(who, privacy.put, request, True)

    async def privacy_activate(self, who: Identity, request: privacy.SecretsVersion) -> Json:
        """Go back, or forward, to a version."""
        return await self._version_after(who, privacy.activate, request)

    async def privacy_delete(self, who: Identity, request: privacy.Secrets) -> Json:
        """Delete a config and all its versions."""
        return await self._commit(who, privacy.delete, request)

    async def _version_after(self, who: Identity, plan: Callable[..., int], request: Any, *args: Any) -> Json:
        return await self._read(who, privacy.version, request, await self._commit(who, plan, request, *args))
