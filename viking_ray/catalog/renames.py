"""Matching the files and directories that a source renamed. All paths are relative to the import's root.

A file is renamed if its content left one path and appeared at another. Copies of one content are matched only where
their paths give a unique answer, so that no tag is moved by a guess. A file whose content also changed is matched if
git reports the rename, or if its directory was renamed.
"""

from collections import Counter, defaultdict
from collections.abc import Callable, Hashable, Iterable
from functools import partial
from typing import NamedTuple

from viking_ray.store.tree import File
from viking_ray.uris import Path


class Renames(NamedTuple):
    """Each map leads from the old path to the new path."""

    files: dict[Path, Path]
    directories: dict[Path, Path]


def find_renames(
    old_files: dict[Path, File],
    deleted_paths: set[Path],
    new_paths: set[Path],
    content_keys: dict[Path, bytes],
    git_renames: Iterable[tuple[Path, Path]] = (),
) -> Renames:
    """deleted_paths are the old_files that left the source, and new_paths the source's paths that are free in the tree.

    content_keys has the current content of at least each file that may be the target of a rename.
    """
    changed_paths = {path for path, key in content_keys.items() if path in old_files and old_files[path].content != key}
    sources = {path: old_files[path].content for path in deleted_paths | changed_paths}
    if not sources:
        return Renames({}, {})
    targets = {path: key for path, key in content_keys.items() if path in new_paths or path in changed_paths}
    files: dict[Path, Path] = {}

    def match_unique(get_source_key: Callable[[Path], Hashable], get_target_key: Callable[[Path], Hashable]) -> None:
        target_groups = _group_paths(targets, get_target_key)
        for group_key, group in _group_paths(sources, get_source_key).items():
            if len(group) == 1 and len(target_groups.get(group_key, ())) == 1:
                files[group[0]] = target_groups[group_key][0]
                del sources[group[0]], targets[files[group[0]]]

    old_directory_sizes = count_files_by_directory(old_files)
    surviving_directories = count_files_by_directory(old_files.keys() - deleted_paths)
    vanished_directories = {
        path: file_count for path, file_count in old_directory_sizes.items() if path not in surviving_directories
    }
    match_unique(_get_no_key, _get_no_key)
    match_unique(partial(_translate_path, _infer_directories(files, vanished_directories, 0)), lambda path: path)
    for length in range(max(map(len, sources), default=0), 0, -1):
        match_unique(partial(_get_suffix, length), partial(_get_suffix, length))
    match_unique(_get_parent, _get_parent)
    match_unique(_get_no_key, _get_no_key)
    _drop_copies(files, deleted_paths)

    free_paths = new_paths - set(files.values())
    # Git pairs identical files arbitrarily, so a file with an unmatched copy among the targets stays ambiguous.
    ambiguous_keys = set(targets.values())
    for path, target in git_renames:
        if path in deleted_paths and path in sources and target in free_paths and sources[path] not in ambiguous_keys:
            files[path] = target
            free_paths.remove(target)
    directories = _infer_directories(files, vanished_directories, 0.5)
    for path in sorted(deleted_paths - files.keys()):  # Files that were edited while their directory was renamed.
        if (target := _translate_path(directories, path)) in free_paths:
            files[path] = target
            free_paths.remove(target)
    return Renames(files, directories)


def count_files_by_directory(file_paths: Iterable[Path]) -> Counter[Path]:
    """The number of file_paths at any depth below each directory other than the root."""
    return Counter(path[:depth] for path in file_paths for depth in range(1, len(path)))


def _group_paths(content_keys: dict[Path, bytes], get_key: Callable[[Path], Hashable]) -> dict[Hashable, list[Path]]:
    groups: dict[Hashable, list[Path]] = defaultdict(list)
    for path, content_key in content_keys.items():
        groups[content_key, get_key(path)].append(path)
    return groups


def _get_no_key(path: Path) -> None:
    return None


def _get_suffix(length: int, path: Path) -> Path:
    return path[-length:]


def _get_parent(path: Path) -> Path:
    return path[:-1]


def _drop_copies(files: dict[Path, Path], deleted_paths: set[Path]) -> None:
    """Drop each match whose old path is still in the source and is no rename's target: it was copied, then edited."""
    targets = set(files.values())
    pending = [path for path in files if path not in deleted_paths and path not in targets]
    while pending:
        if (target := files.pop(pending.pop())) in files:
            pending.append(target)


def _infer_directories(files: dict[Path, Path], file_counts: dict[Path, int], min_share: float) -> dict[Path, Path]:
    """For each directory in file_counts, the directory that most of its files moved to, if at least min_share did."""
    votes: dict[Path, Counter[Path]] = defaultdict(Counter)
    for source, target in files.items():
        for length in range(1, min(len(source), len(target))):
            if source[:-length] in file_counts:
                votes[source[:-length]][target[:-length]] += 1
            if source[-length - 1] != target[-length - 1]:
                break
    directories = {}
    for directory, counts in votes.items():
        (target, vote_count), *others = counts.most_common(2)
        is_tie = bool(others) and others[0][1] == vote_count
        if target != directory and not is_tie and vote_count >= min_share * file_counts[directory]:
            directories[directory] = target
    return directories


def _translate_path(directories: dict[Path, Path], path: Path) -> Path:
    """The path after the rename of its nearest renamed ancestor."""
    for depth in range(len(path) - 1, 0, -1):
        if path[:depth] in directories:
            return directories[path[:depth]] + path[depth:]
    return path
