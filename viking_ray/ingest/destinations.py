"""Where each source of a bulk job goes. It is the same place every time, so that the next import is an update."""

import os
import uuid
from typing import NamedTuple

from viking_ray import requests, uris
from viking_ray.catalog.importing import root_for
from viking_ray.errors import InvalidArgument
from viking_ray.identity import Identity
from viking_ray.ingest.addresses import name_of, origin_of
from viking_ray.store import tree
from viking_ray.store.tree import Directory
from viking_ray.uris import Path


class Entry(NamedTuple):
    request: requests.Add
    origin: str
    root: Path
    key: str


def place(top: Directory, who: Identity, sources: list[requests.Add], parent: str) -> list[Entry]:
    """A source with no `to` goes under `parent`, by its name."""
    entries: dict[Path, Entry] = {}
    for request in sources:
        origin = origin_of(request.path)
        to = request.to or f"{parent}/{uris.usable_name(name_of(request.path))}"
        path = request.path if uris.is_url(request.path) else os.path.abspath(os.path.expanduser(request.path))
        root = root_for(top, who, placed := request.model_copy(update={"to": to, "path": path}), "")
        other = entries[root].origin if root in entries else None
        if not request.to and isinstance(old := tree.get(top, root), Directory) and old.imported:
            other = other or (None if old.imported.origin == origin else old.imported.origin or "an upload")
        if other:
            raise InvalidArgument(
                f"{origin} would go to {uris.show(root)}, as does {other}. Give it a destination, with --to or in the "
                "manifest's `to` column."
            )
        entries[root] = Entry(placed, origin, root, uuid.uuid4().hex)
    return list(entries.values())
