"""Which sources a caller of the API may name, and opening one on their behalf.

The server can read much that its callers may not. So its files, buckets and git logins serve a caller who is not its
own user only below `import_roots`. That is decided whenever a source is opened, and so on each run of a watch.
"""

import os
import re
from collections.abc import Iterator
from contextlib import contextmanager
from pathlib import PurePath
from typing import IO
from urllib.parse import unquote

from viking_ray import limits, requests, scratch, uris
from viking_ray.config import Config
from viking_ray.errors import InvalidArgument, PermissionDenied, Unimplemented
from viking_ray.identity import Identity
from viking_ray.ingest import addresses, archives, client_uploads, sources
from viking_ray.ingest.locations import open_location
from viking_ray.store import uploads
from viking_ray.store.objects import Objects
from viking_ray.uris import Path

# What could make a URL mean something other than its names say.
_AMBIGUOUS = re.compile(r"[/:@]\.\.(?![\w.-])|[\\?#;%]|::(?![^/]*\])")
_ALIASES = {"s3a:": "s3:", "gcs:": "gs:"}


def checked(config: Config, who: Identity, request: requests.Add) -> requests.Add:
    if not request.preserve_structure:
        raise Unimplemented("preserve_structure=false is not available. Leave it out.")
    if request.upload:
        if request.path:
            raise InvalidArgument("There are two sources. Give either temp_file_id or path, not both.")
        if request.watch_interval:
            raise InvalidArgument("An upload cannot be watched. Leave watch_interval out.")
        if request.ref:
            raise InvalidArgument("An upload has no ref. Leave ref out, or give the repository's URL as path.")
        return request
    if not request.path:
        raise InvalidArgument("There is no source. Give temp_file_id, from an upload, or path.")
    if len(request.path) > limits.SOURCE_CHARS or "\0" in request.path:
        raise InvalidArgument(f"A path or URL has at most {limits.SOURCE_CHARS} characters, none a NUL. Check it.")
    if request.watch_interval and addresses.has_credentials(request.path):
        raise InvalidArgument("A watch would have to store the credentials in this URL. Give the server its own.")
    if request.watch_interval and not uris.is_url(request.path):  # It must mean the same from any working directory.
        return request.model_copy(update={"path": addresses.origin_of(request.path)})
    return request


@contextmanager
def opened(config: Config, objects: Objects, who: Identity, request: requests.Add) -> Iterator[sources.Source]:
    if request.upload:
        with scratch.file() as copy:
            name = uploads.load(objects, who, request.upload, copy)
            yield client_uploads.open_upload(copy, name, request.source_name, request)
        return
    location, names = request.path, _names(request.path)
    network, trusted = addresses.is_network_url(location), who.local or _is_below_a_root(config, location, names)
    if not (trusted or addresses.scheme_of(location) in ("http", "https")):
        raise PermissionDenied(  # The same words whether it exists or not.
            "The server's own files, buckets and SSH keys are used only below its import_roots. Upload the source, "
            "give an HTTPS address, or ask the operator for a root."
        )
    guarded, real = network and not config.allow_private_networks, "" if who.local else str(PurePath(*names))
    with open_location(location, sparing(config, request), guarded, not trusted, real) as source:
        if not trusted:  # A tiny repository can name one large file many times.
            archives.check_limits("source", len(source.items), sum(item.size for item in source.items))
        yield source


@contextmanager
def opened_file(objects: Objects, who: Identity, upload: str, path: str) -> Iterator[IO[bytes]]:
    if not upload and not (path and who.local):
        refusal = PermissionDenied if path else InvalidArgument
        raise refusal("The server reads no pack from its own disk for you. Upload it, and give temp_file_id.")
    with scratch.file() if upload else sources.opened(sources.existing(path)) as file:
        if upload:
            uploads.load(objects, who, upload, file)
        yield file


def sparing(config: Config, request: requests.Add) -> requests.Add:
    """The request, with the store, the configuration and the key files excluded, whoever asks."""
    names, exclude = _names(request.path), list(request.exclude)
    for own in map(_names, config.own_paths):
        shared = all(a.lower() == b.lower() for a, b in zip(names, own, strict=False))  # Some disks ignore case.
        if shared and len(names) >= len(own):
            raise PermissionDenied("The store, its configuration and its keys cannot be imported. Name another source.")
        if shared:
            exclude.append("/" + re.sub(r"[^\w/]", r"\\\g<0>", "/".join(own[len(names) :])))
    return request.model_copy(update={"exclude": exclude})


def _is_below_a_root(config: Config, location: str, names: Path) -> bool:
    if not addresses.is_local(origin := addresses.origin_of(location)):
        if _AMBIGUOUS.search(unquote(origin if addresses.is_network_url(location) else location)):
            return False
        if origin != location and not addresses.is_network_url(location):  # Its driver may find another host in it.
            return False
    return any(uris.within(names, _names(root)) for root in config.import_roots if root.strip())


def _names(location: str) -> Path:
    """The names that lead to it, after any link."""
    if addresses.is_local(origin := addresses.origin_of(location)):
        return PurePath(os.path.realpath(origin)).parts
    url = origin.removeprefix("git+").rstrip("/")
    url = re.sub(r"^[^/]*:(?!/)", r"\g<0>/~/", url.removesuffix(".git") if addresses.is_network_url(url) else url)
    return tuple(_ALIASES.get(name, name) for name in url.split("/") if name not in ("", "."))
