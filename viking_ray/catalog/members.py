"""An account's users, its quota and its audit log. Each act is one change, with its line in that log."""

import dataclasses
from collections.abc import Callable
from typing import Any, NamedTuple, TypeVar

from msgspec.structs import replace

from viking_ray import uris
from viking_ray.catalog import access, tasks
from viking_ray.catalog import member_requests as requests
from viking_ray.catalog.entries import iso
from viking_ray.errors import AlreadyExists, InvalidArgument, NotFound, PermissionDenied
from viking_ray.identity import Identity
from viking_ray.requests import Quota, Scale
from viking_ray.store.account import Account, Draft
from viking_ray.store.records import Act, DropAccount, DropUser, PutAccount, PutCuts, PutUser
from viking_ray.store.state import State

R = TypeVar("R")
Json = dict[str, Any]


class Known(NamedTuple):
    who: Identity
    role: str
    quota: Quota


def recognise(account: Account, claims: list[Identity], defaults: Quota) -> list[Known | None]:
    """A claim with no proof is a trusted gateway's, and gets its user's incarnation for one."""
    state = account.look()

    def known(claim: Identity) -> Known | None:
        if (user := state.users.get(claim.user)) is None or claim.proof not in (b"", user.digest):
            return None
        who = dataclasses.replace(claim, proof=claim.proof or user.incarnation)
        return Known(who, user.role, access.quota_of(state, defaults))

    return list(map(known, claims))


def manage(account: Account, key: str, who: Identity, plan: Callable[..., R], *args: Any) -> R:
    def checked(draft: Draft) -> R:
        _check_manager(draft.state, who, account.name)
        return plan(draft, who, *args)

    return account.commit(key, checked)


def inspect(account: Account, who: Identity, function: Callable[..., R], *args: Any) -> R:
    _check_manager(state := account.look(), who, account.name, function is audit_log)
    return function(state, who, *args)


def unknown_account(name: str) -> NotFound:
    return NotFound(f"There is no account {name}. List them, or create it.", type="account", resource=name)


def create_account(draft: Draft, who: Identity, request: requests.NewAccount, digest: bytes) -> None:
    if _exists(draft.state, name := request.account_id):
        raise AlreadyExists(f"The account {name} already exists. Add a user to it.", type="account", resource=name)
    draft.do(PutAccount(draft.time))
    draft.do(PutUser(request.admin_user_id, "admin", digest, draft.key.encode(), draft.time))
    _audit(draft, who, "create_account", request.admin_user_id)


def delete_account(draft: Draft, who: Identity, request: requests.OfAccount) -> Json:
    if request.account_id == Identity().account:
        raise InvalidArgument("The account default is built in. Remove its users and its files instead.")
    draft.do(DropAccount())
    _audit(draft, who, "delete_account")
    return tasks.start_erasure(draft, request.account_id, "delete_account", ())


def set_quota(draft: Draft, who: Identity, request: requests.SetQuota) -> None:
    quota = request.model_dump(exclude={"account_id"}, exclude_none=True)
    draft.do(replace(draft.state.account, quota=quota))
    _audit(draft, who, "set_quota", detail=", ".join(f"{name}={value}" for name, value in quota.items()))


def add_user(draft: Draft, who: Identity, request: requests.NewUser, digest: bytes) -> None:
    if (name := request.user_id) in draft.state.users:
        raise AlreadyExists(f"The user {name} already exists. Give them a new key instead.", type="user", resource=name)
    draft.do(PutUser(name, request.role, digest, draft.key.encode(), draft.time))
    _audit(draft, who, "register_user", name, request.role)


def enrol(draft: Draft, who: Identity) -> None:
    """A trusted gateway's user, at their first request."""
    if not _exists(draft.state, who.account):
        draft.do(PutAccount(draft.time))
    if who.user not in draft.state.users:
        draft.do(PutUser(who.user, "user", b"", draft.key.encode(), draft.time))
        _audit(draft, who, "enrol", who.user)


def set_role(draft: Draft, who: Identity, request: requests.SetRole) -> None:
    draft.do(replace(_user(draft.state, request), role=request.role))
    _audit(draft, who, "set_role", request.user_id, request.role)


def set_key(draft: Draft, who: Identity, request: requests.OfUser, digest: bytes) -> None:
    draft.do(replace(_user(draft.state, request), digest=digest))
    _audit(draft, who, "regenerate_key", request.user_id)


def remove_user(draft: Draft, who: Identity, request: requests.OfUser) -> Json:
    draft.do(DropUser(_user(draft.state, request).id))
    home, old = ("user", request.user_id), draft.state.shard_map
    if (cuts := tuple(cut for cut in old.cuts if not uris.within(cut[0], home))) != old.cuts:  # They hold names.
        draft.do(PutCuts(cuts, old.size))
    _audit(draft, who, "remove_user", request.user_id)
    return tasks.start_erasure(draft, request.account_id, "delete_user", home)


def note_scaling(draft: Draft, who: Identity, request: Scale) -> None:
    _audit(draft, who, "scale", detail=request.model_dump_json(exclude_defaults=True))


def listed(account: Account) -> Json | None:
    """None once it has been deleted and erased."""
    state = account.look()
    return _describe_account(state, account.name) if _exists(state, account.name) or tasks.erasures(state) else None


def get_account(state: State, who: Identity, request: requests.OfAccount, defaults: Quota) -> Json:
    return _describe_account(state, request.account_id) | {
        "quota": access.quota_of(state, defaults).model_dump(),
        "stored_bytes": access.stored_bytes(state),
        "usage": usage(state),
    }


def list_users(state: State, who: Identity, request: requests.Users) -> list[Json]:
    users = sorted(user.id for user in state.users.values() if request.role in ("", user.role))
    return [_describe_user(state.users[name]) for name in request.page_of(list(filter(request.matches, users)))]


def get_user(state: State, who: Identity, request: requests.OfUser) -> Json:
    return _describe_user(_user(state, request))


def audit_log(state: State, who: Identity, request: requests.Audit) -> list[Json]:
    """An admin does not see the acts of an earlier account of the same name."""
    acts = [state.audit[number] for number in reversed(range(len(state.audit)))]
    shown = [act for act in acts if who.standing != "member" or act.time >= state.account.created]
    fields = ("actor", "action", "user_id", "detail")
    return [
        {"time": iso(act.time), **{field: getattr(act, field) for field in fields}} for act in request.page_of(shown)
    ]


def usage(state: State) -> Json:
    fields = ("calls", "input_tokens", "output_tokens")
    return {stage: dict(zip(fields, counts, strict=True)) for stage, counts in sorted(state.usage.items())}


def _check_manager(state: State, who: Identity, name: str, even_deleted: bool = False) -> None:
    if who.standing == "member":
        access.admit(state, who)
        if access.role_of(state, who) != "admin":
            raise PermissionDenied("Only an admin of the account may do this. Ask one.")
    if not (even_deleted or _exists(state, name)):
        raise unknown_account(name)


def _exists(state: State, name: str) -> bool:
    """`ingest --account` makes one too, which has no users yet."""
    return name == Identity().account or bool(state.number and not state.account.deleted)


def _user(state: State, request: requests.OfUser) -> PutUser:
    if (user := state.users.get(request.user_id)) is None:
        raise NotFound(f"There is no user {request.user_id}. List them.", type="user", resource=request.user_id)
    return user


def _audit(draft: Draft, who: Identity, action: str, user_id: str = "", detail: str = "") -> None:
    draft.do(Act(draft.time, f"user:{who.user}" if who.standing == "member" else who.standing, action, user_id, detail))


def _describe_account(state: State, name: str) -> Json:
    return {
        "account_id": name,
        "created_at": iso(state.account.created or state.root.created),
        "user_count": len(state.users),
        "status": "deleting" if state.account.deleted else "active",
    }


def _describe_user(user: PutUser) -> Json:
    return {"user_id": user.id, "role": user.role, "created_at": iso(user.created)}
