"""Opening any location as a Source: a local path, an fsspec URL, a web address or a git repository."""

import os
from collections.abc import Iterator
from contextlib import ExitStack, contextmanager
from pathlib import Path as LocalPath

from viking_ray import requests, scratch
from viking_ray.errors import InvalidArgument, PermissionDenied, Unavailable
from viking_ray.ingest import addresses, git, sources, web
from viking_ray.ingest.addresses import Repository, is_network_url, name_of, origin_of
from viking_ray.ingest.archives import archive_suffix
from viking_ray.ingest.buckets import Bucket
from viking_ray.ingest.checkouts import Checkout
from viking_ray.ingest.folders import Children, check_direct, entry_on_disk
from viking_ray.ingest.sources import Source


@contextmanager
def open_location(
    location: str, request: requests.Add, guarded: bool, anonymous: bool = False, real: str = ""
) -> Iterator[Source]:
    """Its items can be read, from any thread, until the block ends.

    `guarded` allows only public network addresses, and `anonymous` none of this machine's logins. `real` is where a
    local path was found to lead when it was admitted: it is read there, even if a link has changed since.
    """
    origin = origin_of(location)
    with ExitStack() as stack:
        with addresses.discreet(location):
            if not location.strip():
                raise InvalidArgument("The source is empty. Give a path or a URL.")
            if guarded and not is_network_url(location):
                raise PermissionDenied("Over the API, a source is an http(s) or git address. Upload anything else.")
            try:
                source = _open(location, request, guarded, anonymous, real, stack)
            except OSError as error:
                raise Unavailable(
                    f"{origin} cannot be read: {error.strerror or error}. Fix that, then retry."
                ) from None
            if source.failed and not source.failed[0].place:
                raise InvalidArgument(f"{origin} {source.failed[0].reason}. Check its permissions.")
        source.origin = origin
        if not request.source_name:
            source.name = name_of(location)
        elif addresses.is_local(origin):  # The HTTP client would have uploaded it under this name.
            source.upload_name = sources.strip_archive_suffix(request.source_name)
        yield source


def _open(location: str, request: requests.Add, guarded: bool, anonymous: bool, real: str, stack: ExitStack) -> Source:
    origin = origin_of(location)
    if addresses.is_local(origin):
        is_git = location.startswith(("git+file:", "git+/", "git+.", "git+~"))
        return _local(sources.existing(origin), real, is_git, request, stack)
    repository = addresses.repository_of(location)
    if request.ref and is_network_url(location):  # Only a repository has one.
        repository = repository or Repository(origin)
    if repository:
        clone = git.cloned(repository, addresses.login_of(location), request.ref, guarded, anonymous)
        return _commit(*stack.enter_context(clone), request)
    if request.ref or location.startswith(("git+", "git://")):
        raise InvalidArgument(f"{origin} is no repository that can be read. Give an HTTPS or SSH address, or no ref.")
    if is_network_url(location):
        file = stack.enter_context(scratch.file())
        file_name, name = web.download(location, file, guarded), request.source_name
        if name and not archive_suffix(file_name):  # A name like "Release 1.2" must not hide the format.
            name = name.removesuffix(suffix := LocalPath(file_name).suffix) + suffix
        return sources.of_file(file, file_name, name, request)
    bucket = Bucket(location)
    if bucket.top.children:
        return sources.of_tree(bucket.top.children, request.source_name, request)
    if not bucket.top.read:
        raise InvalidArgument(f"{origin} is a link or special file. Give the file that it stands for.")
    if not archive_suffix(bucket.top.name):
        return sources.of_document(bucket.top, request.source_name, request)
    bucket.copy_to(copy := stack.enter_context(scratch.file()))
    return sources.of_file(copy, bucket.top.name, request.source_name, request)


def _local(named: LocalPath, real: str, is_git: bool, request: requests.Add, stack: ExitStack) -> Source:
    path = LocalPath(real) if real else named.resolve()
    if is_git or request.ref or (named.suffix == ".git" and (path / "HEAD").is_file()):
        source = _commit(*stack.enter_context(git.at_ref(path, request.ref)), request)
        source.find_deletions = Checkout(path, confined=True, commit=source.commit).find_deletions
        return source
    if path.is_dir():
        return sources.of_folder(path, request.source_name, request, resolved=True, confined=bool(real))
    file = stack.enter_context(sources.opened(path))
    check_direct(str(path), file.fileno())
    if archive_suffix(named.name):
        return sources.of_file(file, named.name, request.source_name, request)
    entry = entry_on_disk(named.name, str(path), os.fstat(file.fileno()))
    return sources.of_document(entry, request.source_name, request)


def _commit(commit: str, children: Children, request: requests.Add) -> Source:
    source = sources.of_tree(children, request.source_name, request, all_tracked=True)
    source.commit, source.is_commit = commit, True
    return source
