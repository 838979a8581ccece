"""ls, tree and glob. Each answers one page, and says whether there is more."""

import fnmatch
import re
from collections.abc import Callable, Iterable, Iterator
from itertools import islice, pairwise
from typing import Any, TypeVar

import bracex

from viking_ray import limits, requests, uris
from viking_ray.catalog.entries import Entry, Sidecar, Virtual, describe, extra_fields, locate
from viking_ray.errors import InvalidArgument
from viking_ray.hosts import lengthy
from viking_ray.identity import Identity
from viking_ray.results import Page
from viking_ray.store.account import Account
from viking_ray.store.tree import Directory, Node
from viking_ray.summaries import get_listed_abstract, summarise
from viking_ray.uris import Path

T = TypeVar("T")
# What is left of one alternative of a glob: a matcher for each name, and None for `**`.
Steps = tuple[Callable[[str], object] | None, ...]


def ls(account: Account, who: Identity, request: requests.Ls) -> Page:
    root, directory = _directory(account, who, request.uri)
    depth = limits.DEPTH if request.recursive else 1
    entries = _below(directory, root, depth, request.show_all_hidden, request.sort_by, request.sort_order == "desc")
    page = _list(entries, request, root if request.recursive else None)
    return Page([entry["uri"] for entry in page], page.has_more) if request.simple else page


@lengthy
def tree(account: Account, who: Identity, request: requests.Tree) -> Page:
    root, directory = _directory(account, who, request.uri)
    entries = _below(directory, root, request.level_limit, request.show_all_hidden, "name", False)
    return _list((e for e in entries if isinstance(e[1], Directory) or not request.directories_only), request, root)


@lengthy
def glob(account: Account, who: Identity, request: requests.Glob) -> dict[str, Any]:
    root, directory = _directory(account, who, request.uri)
    if request.pattern.startswith(uris.SCHEME):
        raise InvalidArgument("The pattern is relative to uri. Put the directory in uri, and the rest in pattern.")
    try:
        patterns = bracex.expand(request.pattern, keep_escapes=True, limit=64)
    except (bracex.ExpansionLimitException, RecursionError):
        raise InvalidArgument("The pattern's braces expand to more than 64 patterns. Use fewer.") from None
    found = (
        (path, node)
        for path, node in _matching(directory, root, set(map(_steps, patterns)))
        if set(request.tags) <= set(node.tags) and (isinstance(node, Directory) or not request.pattern.endswith("/"))
    )
    page, has_more = _page(found, request.offset, request.node_limit)
    requested = request.extra_fields or ()
    matches = [
        describe(path, node)
        | (extra_fields(path, node) if request.extra_fields else {})
        | ({"abstract": get_listed_abstract(path, node)} if "abstract" in requested else {})
        | ({"tags": list(node.tags)} if "tags" in requested or request.include_tags else {})
        if request.extra_fields is not None or request.include_tags
        else uris.show(path) + "/" * isinstance(node, Directory)
        for path, node in page
    ]
    return {"matches": matches, "count": len(matches), "has_more": has_more}


def _directory(account: Account, who: Identity, uri: str) -> tuple[Path, Directory]:
    path, entry = locate(account.look(), who, uri)
    if not isinstance(entry, Directory):
        raise InvalidArgument(f"{uris.show(path)} is a file, not a directory. Use read or stat.")
    return path, entry


def _page(items: Iterable[T], offset: int, limit: int) -> tuple[list[T], bool]:
    page = list(islice(items, offset, offset + limit + 1))
    return page[:limit], len(page) > limit


def _below(
    directory: Directory, path: Path, depth: int, hidden: bool, sort_by: str, reverse: bool
) -> Iterator[tuple[Path, Entry]]:
    """Depth first, directories before files."""
    if depth == 0:
        return
    children = sorted(directory.listing, key=lambda c: c[1].updated) if sort_by == "mtime" else directory.listing
    for directories in (True, False):
        for name, node in reversed(children) if reverse else children:
            if isinstance(node, Directory) == directories and (hidden or not name.startswith(".")):
                yield (*path, name), node
                if depth > 1 and isinstance(node, Directory):
                    yield from _below(node, (*path, name), depth - 1, hidden, sort_by, reverse)
    if hidden:
        yield from (((*path, name), Sidecar(directory, level)) for level, name in enumerate(uris.SIDECARS))


def _list(entries: Iterable[tuple[Path, Entry]], request: requests.Listing, root: Path | None) -> Page:
    tagged = (entry for entry in entries if set(request.tags) <= set(entry[1].tags)) if request.tags else entries
    page, has_more = _page(tagged, request.offset, request.node_limit if request.limit is None else request.limit)
    abstracts = request.output == "agent" if request.include_abstract is None else request.include_abstract
    listed = []
    for path, entry in page:
        fields = describe(path, entry)
        if root is not None:
            fields["rel_path"] = "/".join(path[len(root) :])
        if abstracts or "abstract" in request.extra_fields:
            fields["abstract"] = (
                "" if isinstance(entry, Virtual) else get_listed_abstract(path, entry)[: request.abs_limit]
            )
        if (request.include_overview or "overview" in request.extra_fields) and isinstance(entry, Directory):
            fields["overview"] = summarise(entry).overview[: request.overview_limit]
        if request.include_tags or "tags" in request.extra_fields:
            fields["tags"] = list(entry.tags)
        listed.append(fields | extra_fields(path, entry) if request.extra_fields else fields)
    return Page(listed, has_more)


def _steps(pattern: str) -> Steps:
    names = [name for name in pattern.split("/") if name not in ("", ".")]
    names = [name for above, name in pairwise(["", *names]) if not above == name == "**"]
    if len(names) > limits.DEPTH:
        raise InvalidArgument(f"The pattern is over the limit of {limits.DEPTH} levels. Shorten it.")
    return tuple(None if name == "**" else re.compile(fnmatch.translate(name)).match for name in names)


def _matching(directory: Directory, path: Path, patterns: set[Steps]) -> Iterator[tuple[Path, Node]]:
    """Every way to match is followed at once, so nothing backtracks, and a branch that cannot match is skipped."""
    live: set[Steps] = set()
    for steps in patterns:
        while steps and steps not in live:
            live.add(steps)
            steps = steps[1:] if steps[0] is None else ()
    for name, node in directory.listing:
        left = {steps if steps[0] is None else steps[1:] for steps in live if steps[0] is None or steps[0](name)}
        if () in left or ((None,) in live and (None,) in left):
            yield (*path, name), node
        if isinstance(node, Directory) and any(left):
            yield from _matching(node, (*path, name), left)
