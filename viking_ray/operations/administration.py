"""The operations on accounts, users and keys. A key is made here, and only its digest goes any further."""

import asyncio
from collections.abc import Callable
from typing import Any, TypeVar

from viking_ray import credentials
from viking_ray.catalog import member_requests as requests
from viking_ray.catalog import members
from viking_ray.errors import PermissionDenied
from viking_ray.hosts import commit
from viking_ray.identity import Identity
from viking_ray.operations.base import Json, Operations
from viking_ray.store import uploads

R = TypeVar("R")


class Administration(Operations):
    async def admin_create_account(self, who: Identity, request: requests.NewAccount) -> Json:
        """Make an account and its first admin. The key is shown only now."""
        _check_root(who)
        key = credentials.new_key(request.account_id, request.admin_user_id)
        await self._change(request.account_id, commit, members.create_account, who, request, credentials.digest(key))
        return {"account_id": request.account_id, "admin_user_id": request.admin_user_id, "user_key": key}

    async def admin_list_accounts(self, who: Identity, request: requests.Named) -> list[Json]:
        """The accounts, by name."""
        _check_root(who)
        names = filter(request.matches, sorted({Identity().account, *await asyncio.to_thread(self._objects.accounts)}))
        found = await asyncio.gather(*(self.hosts.catalog.call(name, members.listed) for name in names))
        return request.page_of(list(filter(None, found)))

    async def admin_get_account(self, who: Identity, request: requests.OfAccount) -> Json:
        """An account, with its quota and what it has used."""
        return await self._inspect(who, members.get_account, request, self._quota)

    async def admin_delete_account(self, who: Identity, request: requests.OfAccount) -> Json:
        """Its keys and data are gone at once. The task ends when the data is erased from storage."""
        _check_root(who)
        result = await self._manage(who, members.delete_account, request)
        await asyncio.to_thread(uploads.discard_account, self._objects, request.account_id)
        return request.model_dump() | result

    async def admin_set_quota(self, who: Identity, request: requests.SetQuota) -> Json:
        """Replace an account's quota. What is left out follows the server's configuration."""
        _check_root(who)
        await self._manage(who, members.set_quota, request)
        return await self.admin_get_account(who, request)

    async def admin_audit(self, who: Identity, request: requests.Audit) -> list[Json]:
        """An account's administrative acts, newest first."""
        return await self._inspect(who, members.audit_log, request)

    async def admin_register_user(self, who: Identity, request: requests.NewUser) -> Json:
        """Add a user. The key is shown only now."""
        return await self._issue(who, members.add_user, request)

    async def admin_regenerate_key(self, who: Identity, request: requests.NewKey) -> Json:
        """Give a user a new key. The old one stops working at once."""
        return await self._issue(who, members.set_key, request)

    async def admin_list_users(self, who: Identity, request: requests.Users) -> list[Json]:
        """An account's users, by name."""
        return await self._inspect(who, members.list_users, request)

    async def admin_get_user(self, who: Identity, request: requests.OfUser) -> Json:
        """One user."""
        return await self._inspect(who, members.get_user, request)

    async def admin_set_role(self, who: Identity, request: requests.SetRole) -> Json:
        """Make a user an admin, or an admin a user."""
        await self._manage(who, members.set_role, request)
        return request.model_dump()

    async def admin_remove_user(self, who: Identity, request: requests.OfUser) -> Json:
        """Their key and private data are gone at once. The task ends when that data is erased from storage."""
        result = await self._manage(who, members.remove_user, request)
        await asyncio.to_thread(uploads.discard_all, self._objects, Identity(request.account_id, request.user_id))
        return request.model_dump() | result

    async def _issue(self, who: Identity, plan: Callable[..., None], request: requests.OfUser) -> Json:
        key = credentials.new_key(request.account_id, request.user_id)
        await self._manage(who, plan, request, credentials.digest(key))
        return {"account_id": request.account_id, "user_id": request.user_id, "user_key": key}

    async def _manage(self, who: Identity, plan: Callable[..., R], request: requests.OfAccount, *args: Any) -> R:
        return await self._change(await self._reachable(who, request), members.manage, who, plan, request, *args)

    async def _inspect(self, who: Identity, function: Callable[..., R], request: requests.OfAccount, *args: Any) -> R:
        account = await self._reachable(who, request)
        return await self.hosts.catalog.call(account, members.inspect, who, function, request, *args)

    async def _reachable(self, who: Identity, request: requests.OfAccount) -> str:
        """Whether a member is an admin, only the account's log can say."""
        if (who.standing, who.account) != ("member", request.account_id):
            _check_root(who)
            if not await self.has_account(request.account_id):
                raise members.unknown_account(request.account_id)
        return request.account_id


def _check_root(who: Identity) -> None:
    if who.standing == "dev":
        raise PermissionDenied("This server has no accounts or keys. Start it with a root key.")
    if who.standing == "member":
        raise PermissionDenied("This needs the root key. Ask the server's operator.")
