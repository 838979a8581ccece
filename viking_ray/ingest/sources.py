"""Listing a source: which of its files an import takes, where each goes, and why the others are left out."""

import os
import threading
from collections.abc import Callable, Iterable
from contextlib import suppress
from dataclasses import dataclass, field
from functools import partial
from pathlib import Path as LocalPath
from pathlib import PurePosixPath
from typing import IO, NamedTuple

from viking_ray import limits, uris
from viking_ray.errors import InvalidArgument, NotFound
from viking_ray.ingest import confidential, generated
from viking_ray.ingest.archives import archive_suffix, in_tar, in_zip
from viking_ray.ingest.checkouts import Checkout, list_index_paths
from viking_ray.ingest.folders import SUBMODULE, UNREADABLE, Children, Entry, on_disk, read_part
from viking_ray.ingest.rules import Rules, printable
from viking_ray.ingest.selection import PathFilter
from viking_ray.requests import Selection
from viking_ray.uris import Path

NEVER = ("node_modules", "__pycache__", "__MACOSX")
# Tracked, but about the repository rather than the project. An include pattern can still select them.
GIT_FILES = (".gitignore", ".gitattributes", ".gitmodules", ".gitkeep", ".mailmap", ".git-blame-ignore-revs")
MAX_NESTED_CHECKOUTS = 1000  # Reading the index of each one starts two git processes.
HIDDEN, IGNORED = "hidden", "matches .gitignore"


class Item(NamedTuple):
    path: str  # As the source names it.
    place: Path  # Below the import's root.
    read: Callable[[], bytes]
    size: int
    stamp: str  # Changes whenever the content may have. Empty if only reading can tell.


class LeftOut(NamedTuple):
    path: str
    place: Path
    reason: str
    unimportable: bool = False  # The file is empty or a secret, so no option imports it.


@dataclass
class Source:
    name: str
    items: list[Item] = field(default_factory=list)
    skipped: list[LeftOut] = field(default_factory=list)
    failed: list[LeftOut] = field(default_factory=list)
    origin: str = ""  # Where it came from, without credentials. An upload has none.
    commit: str = ""
    complete: bool = True  # If not, a file that is not listed may still be in the source.
    upload_name: str = ""  # Uploads with the same name are one source.
    is_commit: bool = False  # It was read from a commit's objects, not from a working tree.
    find_deletions: Callable[[str], dict[str, str]] = lambda base_commit: {}  # See Checkout.find_deletions.


def of_folder(
    folder: LocalPath, name: str, selection: Selection, resolved: bool = False, confined: bool = False
) -> Source:
    folder = folder if resolved else folder.resolve()
    checkout, walk = Checkout(folder, confined), _Walk(name, selection)
    walk.add_tracked_paths("", checkout.list_tracked_paths())
    source = walk.run(partial(on_disk, str(folder)), Rules.around(folder))
    source.commit = checkout.commit
    source.find_deletions = checkout.find_deletions
    return source


def of_tree(children: Children, name: str, selection: Selection, all_tracked: bool = False) -> Source:
    """With all_tracked, every entry is treated as tracked by git."""
    return _Walk(name, selection, all_tracked).run(children, Rules())


def strip_archive_suffix(name: str) -> str:
    return name.removesuffix(archive_suffix(name))


def skip_hidden_items(source: Source) -> None:
    """Move every item with a hidden name in its path to source.skipped, even if git tracks it."""
    items, source.items = source.items, []
    for item in items:
        if any(name.startswith(".") for name in item.place):
            source.skipped.append(LeftOut(item.path, item.place, HIDDEN))
        else:
            source.items.append(item)


def of_file(file: IO[bytes], file_name: str, name: str, selection: Selection) -> Source:
    """An archive, or one document."""
    if suffix := archive_suffix(file_name):
        name = name or file_name
        children = in_zip(file) if suffix.lower() == ".zip" else in_tar(file)
        return of_tree(children, strip_archive_suffix(name), selection)
    entry = Entry(file_name, read=partial(read_part, file, threading.Lock(), 0, limits.FILE_BYTES + 1))
    return of_document(entry, name, selection)


def of_document(file: Entry, name: str, selection: Selection) -> Source:
    """A document is always readable at `<root>/<stem>.md`, whatever its extension."""
    assert file.read
    named = PurePosixPath((name or file.name).replace("\\", "/"))
    place = (uris.usable_name(named.stem + ".md"),)
    path = named.name if named.suffix else named.name + PurePosixPath(file.name).suffix
    if reason := confidential.reason_by_name(file.name) or confidential.reason_by_name(named.name):
        return Source(named.stem, skipped=[LeftOut(path, place, reason, unimportable=True)])
    if PathFilter(selection).rejects_file(printable(path)):
        return Source(named.stem, skipped=[LeftOut(path, place, "excluded, or not included")])
    return Source(named.stem, [Item(path, place, file.read, file.size, file.stamp)])


def list_withheld_document(file_name: str, name: str, reason: str) -> Source:
    """The source for a document that the client did not send because it is a secret."""
    source = of_document(Entry(file_name, read=bytes), name, Selection())
    source.skipped += [LeftOut(item.path, item.place, reason, unimportable=True) for item in source.items]
    source.items = []
    return source


def existing(path: str) -> LocalPath:
    local = LocalPath(os.path.abspath(os.path.expanduser(path)))
    if not (os.path.isdir(local) or os.path.isfile(local)):
        raise NotFound(f"There is no file or folder at {path}. Check the path.", type="path", resource=path)
    return local


def opened(path: LocalPath) -> IO[bytes]:
    try:
        return path.open("rb")
    except OSError as error:
        raise InvalidArgument(f"{path} cannot be read: {error.strerror}. Check its permissions.") from None


class _Scope(NamedTuple):
    """What the entries of a directory inherit from its ancestors. Neither applies to tracked files."""

    hidden: bool = False
    ignored: bool = False


class _Walk:
    def __init__(self, name: str, selection: Selection, all_tracked: bool = False) -> None:
        self._source, self._keep_generated = Source(name), selection.keep_generated
        self._filter, self._all_tracked = PathFilter(selection), all_tracked
        self._tracked_paths: set[str] = set()  # Of files, and of the directories above them.
        self._checkout_count = 0

    def add_tracked_paths(self, directory: str, relative_paths: Iterable[str]) -> None:
        for relative_path in relative_paths:
            path = printable(f"{directory}/{relative_path}" if directory else relative_path)
            while path and path not in self._tracked_paths:
                self._tracked_paths.add(path)
                path = path.rpartition("/")[0]

    def run(self, children: Children, rules: Rules) -> Source:
        self._list(children, "", (), rules, set(), _Scope())
        return self._source

    def _list(
        self, children: Children, folder: str, above: Path, rules: Rules, beside: set[str], scope: _Scope
    ) -> None:
        try:
            entries = sorted(children(), key=lambda entry: entry.name)
            rules = rules.with_those_in(entries)
        except UNREADABLE as error:  # Without its .gitignore, a folder could give away what must stay out.
            self._fail(folder or ".", above, f"cannot be listed: {error}")
            return
        names = {entry.name for entry in entries}
        if folder and (reason := self._reason_to_skip_folder(above[-1], names, beside, rules)):
            self._source.skipped.append(LeftOut(folder, above, reason))
            return
        if ".git" in names and (folder or not self._tracked_paths):
            self._read_git_index(folder, entries)
        folders = {entry.name for entry in entries if entry.children}
        for entry in entries:
            path = printable(f"{folder}/{entry.name}" if folder else entry.name)
            place = (*above, uris.usable_name(entry.name))
            is_hidden = scope.hidden or entry.name.startswith((".", "~$"))
            is_ignored = scope.ignored or rules.match(".gitignore", entry.name + "/" if entry.children else entry.name)
            if entry.read and (reason := confidential.reason_by_name(entry.name)):
                self._source.skipped.append(LeftOut(path, place, reason, unimportable=True))
            elif reason := self._reason_to_skip(entry, path, rules, scope, is_hidden, is_ignored):
                self._source.skipped.append(LeftOut(path, place, reason, unimportable=reason == "empty"))
            elif len(place) > limits.DEPTH - 8:
                self._fail(path, place, f"is nested too deeply; the limit is {limits.DEPTH - 8} levels")
            elif entry.children:
                self._list(entry.children, path, place, rules.below(entry.name), names, _Scope(is_hidden, is_ignored))
            elif entry.name in folders:  # An object store allows it.
                self._source.skipped.append(LeftOut(path, place, "has the name of a folder"))
            elif entry.read:
                self._source.items.append(Item(path, place, entry.read, entry.size, entry.stamp))

    def _read_git_index(self, directory: str, entries: list[Entry]) -> None:
        """Learn the tracked files of a checkout inside the source: in a subdirectory, an archive or a bucket."""
        self._checkout_count += 1
        git_directory = next(entry for entry in entries if entry.name == ".git")
        if git_directory.children and self._checkout_count <= MAX_NESTED_CHECKOUTS:
            with suppress(*UNREADABLE):
                for entry in git_directory.children():
                    if entry.name == "index" and entry.read:
                        self.add_tracked_paths(directory, list_index_paths(entry.read()))

    def _fail(self, path: str, place: Path, reason: str) -> None:
        self._source.failed.append(LeftOut(path, place, printable(reason)))
        self._source.complete = False

    def _reason_to_skip_folder(self, name: str, inside: set[str], beside: set[str], rules: Rules) -> str:
        if (not inside or ".git" in inside) and rules.match(".gitmodules", ""):
            return SUBMODULE
        return "" if self._keep_generated else generated.reason_by_folder(name, inside, beside)

    def _is_hidden_entry_selected(self, entry: Entry, path: str, scope: _Scope) -> bool:
        if not entry.children:
            return self._filter.selects_hidden_file(path, scope.hidden)
        if entry.name.startswith("."):
            return self._filter.selects_hidden_directory(path)
        return scope.hidden

    def _reason_to_skip(
        self, entry: Entry, path: str, rules: Rules, scope: _Scope, is_hidden: bool, is_ignored: bool
    ) -> str:
        is_tracked = self._all_tracked or path in self._tracked_paths
        if entry.name.lower() == ".git":  # Its configuration may hold credentials.
            return HIDDEN
        needs_pattern = is_hidden and (not is_tracked or entry.name in GIT_FILES)
        if needs_pattern and not self._is_hidden_entry_selected(entry, path, scope):
            return HIDDEN
        if entry.name in NEVER:
            return "generated or installed"
        if not (entry.read or entry.children):
            return entry.skip or "a link or special file"
        if is_ignored and not is_tracked:
            return IGNORED
        if self._filter.is_excluded(path, bool(entry.children)):
            return "excluded"
        if entry.children:
            return ""
        if not self._filter.is_included(path):
            return "not included"
        if not entry.size:
            return "empty"
        return "" if self._keep_generated else generated.reason_by_path(path, rules.match(".gitattributes", entry.name))
