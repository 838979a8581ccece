"""What an account's log says of a caller: whether they are still who they were, and what they may use.

Invariant: a gateway's knowledge of a key is only a hint. Whoever answers checks it against the state that the answer
came from, or that the change is made to. So a revoked key fails at once, and a deleted user's work lands nowhere.
"""

from collections.abc import Callable, Iterator
from contextlib import contextmanager
from typing import Any, TypeVar

from viking_ray import credentials
from viking_ray.errors import NotFound, PermissionDenied, ResourceExhausted
from viking_ray.hosts import lengthy
from viking_ray.identity import Identity
from viking_ray.requests import Quota
from viking_ray.store import tree
from viking_ray.store.account import Account, Draft
from viking_ray.store.blobs import Staged
from viking_ray.store.state import State

R = TypeVar("R")
ENTRY_BYTES = 512  # What a file or directory counts for beyond its contents, since each actor holds it in memory.


def admit(state: State, who: Identity) -> None:
    if who.standing == "root":
        raise PermissionDenied("The root key reaches no data. Make a user with `viking-ray admin`, and use its key.")
    if who.proof:
        if not (user := state.users.get(who.user)) or who.proof not in (user.digest, user.incarnation):
            raise credentials.refusal()
    elif state.account.deleted:
        raise NotFound(f"The account {who.account} was deleted. Create it again.", type="account", resource=who.account)


def role_of(state: State, who: Identity) -> str:
    if who.standing != "member":
        return who.standing
    return user.role if (user := state.users.get(who.user)) else "user"


def read(account: Account, who: Identity, function: Callable[..., R], *args: Any) -> R:
    """Run `function(account, who, *args)`, which begins with a look. The check comes after it, and shares that look."""
    try:
        return function(account, who, *args)
    finally:
        admit(account.state, who)


@lengthy
def read_at_length(*args: Any) -> Any:
    return read(*args)


def commit(account: Account, key: str, who: Identity, defaults: Quota, plan: Callable[..., R], *args: Any) -> R:
    """Run `plan(draft, who, *args)` as one change of this caller's."""

    def checked(draft: Draft) -> R:
        admit(before := draft.state, who)
        draft.user, result = who.user, plan(draft, who, *args)
        if quota_of(before, defaults).stored_bytes is not None:
            check_space(before, defaults, stored_bytes(draft.state) - stored_bytes(before))
        return result

    return account.commit(key, checked)


@contextmanager
def leaving_nothing(account: Account, staged: Staged) -> Iterator[None]:
    """Around a commit: delete the packs that it did not use. They would stay for a day, and count for no quota."""
    pack_names = {blob.location.object for blob in staged.packed}
    try:
        yield
    except Exception as error:
        account.discard_packs(pack_names, error)
        raise
    account.discard_packs(pack_names)  # A repeated change returns its first result, and attaches nothing.


def quota(account: Account, who: Identity, defaults: Quota) -> Quota:
    return quota_of(account.look(), defaults)


def quota_of(state: State, defaults: Quota) -> Quota:
    return defaults.model_copy(update=state.account.quota) if state.account.quota else defaults


def stored_bytes(state: State) -> int:
    live = sum(session.size for session in state.sessions.values())
    links = sum(ENTRY_BYTES + len(why) for each in state.relations.values() for _, why in each.links)
    return live + links + tree.size_of(state.root) + ENTRY_BYTES * (state.root.files + state.root.directories)


def check_space(state: State, defaults: Quota, growth: int) -> None:
    """An account that is over its quota may still shrink."""
    if (limit := quota_of(state, defaults).stored_bytes) is not None and growth > max(limit - stored_bytes(state), 0):
        raise ResourceExhausted(
            f"This would take the account past its {limit:,} stored bytes. Remove something, or ask for more.",
            limit="stored_bytes",
        )
