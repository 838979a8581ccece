"""Privacy configs: a user's secrets, with every version that they have had.

They are in the log but not in the tree, and only the tree is indexed, summarised or sent to a model. No plan here
returns a secret, since a change's result is remembered after the config is deleted.
"""

from typing import Annotated, Any

import msgspec
from msgspec.structs import replace
from pydantic import ConfigDict, Field, JsonValue

from viking_ray import limits
from viking_ray.catalog.entries import iso
from viking_ray.errors import InvalidArgument, NotFound
from viking_ray.identity import Identity
from viking_ray.requests import Request
from viking_ray.skills import places
from viking_ray.store.account import Account, Draft
from viking_ray.store.records import DropSecrets, PutSecrets, SecretVersion
from viking_ray.store.state import State

Json = dict[str, Any]
Label = Annotated[str, Field(max_length=128, pattern=r"^\w[^/\x00-\x1f\x7f]*$")]


class Category(Request):
    category: Label


class Secrets(Category):
    target_key: Label


class SecretsVersion(Secrets):
    version: int


class NewSecrets(Secrets):
    model_config = ConfigDict(str_max_length=limits.BODY_BYTES)

    values: dict[str, JsonValue]
    change_reason: str = Field(default="", max_length=2000)
    labels: dict[str, JsonValue] | None = None


def categories(account: Account, who: Identity) -> list[str]:
    return sorted({config.category for config in _own(account.look(), who)})


def keys(account: Account, who: Identity, request: Category) -> list[str]:
    return sorted(config.key for config in _own(account.look(), who) if config.category == request.category)


def get(account: Account, who: Identity, request: Secrets) -> Json:
    config = _named(account.look(), who, request)
    meta = {
        "category": config.category,
        "target_key": config.key,
        "active_version": config.active,
        "latest_version": len(config.versions),
        "created_at": iso(config.versions[0].created),
        "updated_at": iso(config.updated),
        "updated_by": config.user,
        "labels": msgspec.json.decode(config.labels),
    }
    return {"meta": meta, "current": _describe(config, config.active)}


def versions(account: Account, who: Identity, request: Secrets) -> list[int]:
    return list(range(1, len(_named(account.look(), who, request).versions) + 1))


def version(account: Account, who: Identity, request: Secrets, number: int) -> Json:
    return _describe(_named(account.look(), who, request), number)


def put(draft: Draft, who: Identity, request: NewSecrets, merge: bool, seal: bytes | None = None) -> int:
    new = PutSecrets(who.user, request.category, request.target_key)
    old = draft.state.privacy.get(new.name, new)
    kept = msgspec.json.decode(old.current.values) if merge and old.versions else {}
    # They are for the skill that the name means now, unless a private skill's values come along.
    carried = kept.keys() - request.values.keys() and old.current.seal == places.PRIVATE
    if seal is None and request.category == places.CATEGORY and not carried:
        seal = places.seal_of_name(draft.state.root, who, request.target_key)
    values = msgspec.json.encode(kept | request.values)
    added = SecretVersion(values, draft.time, request.change_reason, seal or places.PRIVATE)
    labels = old.labels if request.labels is None else msgspec.json.encode(request.labels)
    number = len(old.versions) + 1
    draft.do(replace(old, versions=(*old.versions, added), active=number, updated=draft.time, labels=labels))
    if len(msgspec.msgpack.encode(_own(draft.state, who))) > limits.PRIVACY_BYTES:
        most = f"{limits.PRIVACY_BYTES // limits.MIB} MiB"
        raise InvalidArgument(f"A user's privacy configs may have {most}, with all their versions. Delete some.")
    return number


def activate(draft: Draft, who: Identity, request: SecretsVersion) -> int:
    _describe(config := _named(draft.state, who, request), request.version)
    draft.do(replace(config, active=request.version, updated=draft.time))
    return request.version


def delete(draft: Draft, who: Identity, request: Secrets) -> Json:
    draft.do(DropSecrets(_named(draft.state, who, request).name))
    return {"category": request.category, "target_key": request.target_key, "deleted": True}


def values_of(state: State, who: Identity) -> set[str]:
    """Every string that any version holds."""
    return strings_in([msgspec.json.decode(each.values) for config in _own(state, who) for each in config.versions])


def strings_in(value: Any) -> set[str]:
    inner = value.values() if isinstance(value, dict) else value if isinstance(value, list) else ()
    return {value} if isinstance(value, str) else {found for each in inner for found in strings_in(each)}


def _own(state: State, who: Identity) -> list[PutSecrets]:
    return [config for config in state.privacy.values() if config.user == who.user]


def _named(state: State, who: Identity, request: Secrets) -> PutSecrets:
    if config := state.privacy.get(PutSecrets(who.user, request.category, request.target_key).name):
        return config
    name = f"{request.category}/{request.target_key}"
    raise NotFound(f"There is no privacy config {name}. List its category.", type="privacy_config", resource=name)


def _describe(config: PutSecrets, number: int) -> Json:
    if not 1 <= number <= len(config.versions):
        message = f"There is no version {number}. The versions are 1 to {len(config.versions)}."
        raise NotFound(message, type="privacy_config_version", resource=f"{config.category}/{config.key}/{number}")
    found = config.versions[number - 1]
    return {
        "version": number,
        "category": config.category,
        "target_key": config.key,
        "values": msgspec.json.decode(found.values),
        "created_at": iso(found.created),
        "created_by": config.user,
        "change_reason": found.reason,
    }
