"""Applying an import's renames and removals to the tree. Paths other than `root` are relative to it."""

from collections.abc import Collection

from msgspec.structs import replace

from viking_ray.catalog import relations
from viking_ray.catalog.renames import Renames
from viking_ray.store import tree
from viking_ray.store.account import Draft
from viking_ray.store.imported import compute_import_mark
from viking_ray.store.records import PutDirectory, PutFile, Remove
from viking_ray.store.tree import Directory, File
from viking_ray.uris import Path


def move_and_remove(
    draft: Draft, root: Path, renames: Renames, removed_paths: list[Path], listed_directories: Collection[Path]
) -> None:
    """Move the renamed entries with their tags and relations, and remove removed_paths, which may be in their way.

    listed_directories are still in the source. They are not pruned when empty, so they keep their tags and relations.
    """
    before = tree.require(draft.state.root, root)
    assert isinstance(before, Directory) and before.imported
    moves = {root + source: root + target for source, target in (renames.files | renames.directories).items()}
    detached = relations.detach_relations(draft, moves.keys())
    for path in [*removed_paths, *renames.files]:
        remove_file(draft, root, path, renames.directories, listed_directories)
    for source, target in renames.files.items():
        file, replaced = tree.get(before, source), tree.get(draft.state.root, root + target)
        assert isinstance(file, File)
        if isinstance(replaced, Directory) or _is_below_file(draft.state.root, root + target):
            continue  # A file that the user wrote is in the way, which `put` reports.
        tags = _merge_tags(replaced.tags if replaced else (), file.tags)
        moved = replace(file, import_mark=compute_import_mark(before.imported, target), stamp="", tags=tags)
        draft.do(PutFile(root + target, moved))
    for source, target in renames.directories.items():
        directory, merged = tree.get(before, source), tree.get(draft.state.root, root + target)
        if isinstance(directory, Directory) and isinstance(merged, Directory):
            description, tags = merged.description or directory.description, _merge_tags(merged.tags, directory.tags)
            if (description, tags) != (merged.description, merged.tags):
                draft.do(PutDirectory(root + target, description, tags, merged.imported))
        if isinstance(tree.get(draft.state.root, root + source), Directory):  # It still holds other files.
            del moves[root + source]
    relations.restore_relations(draft, detached, moves)


def remove_file(
    draft: Draft,
    root: Path,
    place: Path,
    renamed_directories: Collection[Path] = (),
    retained_directories: Collection[Path] = (),
) -> None:
    """Remove a file with the directories that it leaves empty. One with a description stays, unless it was renamed."""
    top = place
    while len(top) > 1:
        parent = tree.get(draft.state.root, root + top[:-1])
        if not isinstance(parent, Directory) or len(parent.children) > 1 or parent.imported:
            break
        if top[:-1] in retained_directories or (parent.description and top[:-1] not in renamed_directories):
            break
        top = top[:-1]
    draft.do(Remove(root + top))


def _is_below_file(top: Directory, path: Path) -> bool:
    return any(isinstance(tree.get(top, path[:depth]), File) for depth in range(1, len(path)))


def _merge_tags(first: tuple[str, ...], second: tuple[str, ...]) -> tuple[str, ...]:
    """Where both have a tag with the same key, the value in `second` is kept."""
    second_keys = {tag.partition("=")[0] for tag in second}
    return (*(tag for tag in first if tag.partition("=")[0] not in second_keys), *second)
