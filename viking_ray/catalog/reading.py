"""Reading one entry."""

from typing import Any

import msgspec

from viking_ray import requests, uris
from viking_ray.catalog import members
from viking_ray.catalog.entries import Entry, Virtual, describe, extra_fields, get_timestamp_version, iso, locate
from viking_ray.catalog.importing import describe_import
from viking_ray.errors import InvalidArgument
from viking_ray.identity import Identity
from viking_ray.memory.timeline import describe_timeline
from viking_ray.skills import secrets
from viking_ray.store.account import Account
from viking_ray.store.blobs import NO_TEXT
from viking_ray.store.failures import starting_again
from viking_ray.store.state import State
from viking_ray.store.tree import Directory, File
from viking_ray.summaries import Summary, summarise


def stat(account: Account, who: Identity, request: requests.At) -> dict[str, Any]:
    path, entry = locate(account.look(), who, request.uri)
    return describe(path, entry) | extra_fields(path, entry)


def attrs(account: Account, who: Identity, request: requests.At) -> dict[str, Any]:
    path, entry = locate(state := account.look(), who, request.uri)
    found: dict[str, Any] = {"tags": list(entry.tags)}
    if uris.below_sessions(path) is None:
        found |= describe_import(who.view(state.root), path)
    if isinstance(entry, File) and uris.context_type(path) == "memory":
        found |= _memory_fields(who, entry) | describe_timeline(entry)
    return {"uri": uris.show(path), "context_type": uris.context_type(path), "attrs": found}


@starting_again
def read(account: Account, who: Identity, request: requests.Read) -> str | dict[str, Any]:
    path, entry = locate(state := account.look(), who, request.uri)
    text = _contents(account, state, path, entry, original=False)
    if request.raw and isinstance(entry, File) and entry.sources and uris.context_type(path) == "memory":
        fields = msgspec.json.encode(_memory_fields(who, entry)).replace(b">", b"\\u003e")
        text += b"\n\n<!-- MEMORY_FIELDS " + fields + b" -->"
    if request.offset or request.limit >= 0:
        text = b"".join(_lines(text)[request.offset :][: request.limit if request.limit >= 0 else None])
    fill = request.fill_secrets and isinstance(entry, File)
    content = secrets.filled(state, who, path, text.decode()) if fill else text.decode()
    if not request.with_meta:
        return content
    version = get_timestamp_version(entry) if isinstance(entry, File) else None
    return {"uri": uris.show(path), "content": content, "timestamp_version": version}


@starting_again
def download(account: Account, who: Identity, request: requests.At) -> tuple[str, bytes]:
    """A file's name, and its original bytes."""
    path, entry = locate(state := account.look(), who, request.uri)
    content = _contents(account, state, path, entry, original=True)
    return path[-1], content


def _contents(account: Account, state: State, path: uris.Path, entry: Entry, original: bool) -> bytes:
    if isinstance(entry, Directory):
        raise InvalidArgument(f"{uris.show(path)} is a directory. Use ls, abstract or overview.")
    if isinstance(entry, Virtual):
        return entry.text(path)
    if not original and entry.text == NO_TEXT != entry.content:
        raise InvalidArgument(f"{uris.show(path)} is not text. Use download.")
    return account.read(state, entry.content if original else entry.text)


def summary(account: Account, who: Identity, request: requests.At) -> Summary:
    """For a file, that of its directory."""
    state = account.look()
    path, entry = locate(state, who, request.uri)
    while not isinstance(entry, Directory):
        path, entry = locate(state, who, uris.show(path[:-1]))
    return summarise(entry)


def totals(account: Account, who: Identity) -> dict[str, Any]:
    """They are of all the account's users, so a member is not told."""
    state = account.look()
    return {} if who.standing == "member" else {"shards": len(state.shard_map.cuts), "usage": members.usage(state)}


def _memory_fields(who: Identity, file: File) -> dict[str, Any]:
    own = (source for source in file.sources if uris.within(source.archive, who.home) and who.sees(source.archive))
    sources = [{"archive_uri": uris.show(s.archive), "message_id": s.message, "created_at": iso(s.time)} for s in own]
    return {"sources": sources, "uses": file.uses}


def _lines(text: bytes) -> list[bytes]:
    """Only a newline ends a line, here as in grep and in passages."""
    *whole, rest = text.split(b"\n")
    return [line + b"\n" for line in whole] + [rest]
