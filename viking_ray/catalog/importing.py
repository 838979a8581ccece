"""Committing an import: where it goes, and what of an earlier import it replaces.

An import replaces or removes only what an earlier import put at that very place. Its root carries an id, and each of
its files a mark made from that id and the file's path below the root. Moving the root keeps the marks true; writing,
renaming or copying a file does not, and so makes the file the user's own.

A root has one source. An import from another source is refused if it would remove or overwrite a file, unless the
request has confirm_removal. `removals` decides which files of the same source may be removed, and `renames` which of
them were renamed.

An upload is one change. A bulk job makes the same steps as many: `begin`, then `put` for each batch.
"""

from collections import Counter, defaultdict
from collections.abc import Collection, Iterable
from itertools import count
from typing import Any, NamedTuple

from msgspec.structs import replace

from viking_ray import requests, uris
from viking_ray.catalog import access, removals, tasks, watches
from viking_ray.catalog.import_moves import move_and_remove, remove_file
from viking_ray.catalog.placing import check_room, get_import_base, put_file, put_tags
from viking_ray.catalog.renames import count_files_by_directory, find_renames
from viking_ray.errors import FailedPrecondition, InvalidArgument
from viking_ray.identity import Identity
from viking_ray.ingest.prepare import Listing, Outcome, Prepared
from viking_ray.store import tree
from viking_ray.store.account import Draft
from viking_ray.store.failures import Erased
from viking_ray.store.imported import Imported, compute_import_mark
from viking_ray.store.records import PutDirectory, PutWatch
from viking_ray.store.state import State
from viking_ray.store.tree import Directory, File, Node
from viking_ray.uris import Path

REPORTED = 1000
STORED = ("created", "updated", "unchanged")
_LISTED_STATUSES = ("removed", "kept", "conflict", "failed", "unsupported", "skipped")
_CONFLICT_CURE = "The stored text was kept. Move or remove it to follow the source, or exclude it to keep it"


class Begun(NamedTuple):
    root: Path
    outcomes: list[Outcome]  # Of every file that `put` will not be given.
    renamed_paths: list[Path]  # New paths that now hold a renamed file.


def root_for(root: Directory, who: Identity, request: requests.Add, name: str) -> Path:
    view = who.view(root)
    if request.to and (request.parent or request.target):
        raise InvalidArgument("Give either to (the exact root) or parent, not both.")
    if request.parent and request.target and request.parent != request.target:
        raise InvalidArgument("parent and target name different directories. Give only one of them.")
    if request.to:
        path = who.writable(request.to)
        if len(path) < 2 or path == who.home or isinstance(tree.get(view, path), File):
            raise InvalidArgument(f"{uris.show(path)} cannot be an import's root. Name a directory in a namespace.")
    else:
        parent = who.writable(request.parent or request.target or "viking://resources")
        if request.parent and not request.create_parent:
            tree.require(view, parent)
        names = (uris.usable_name(f"{name}_{number}" if number else name) for number in count())
        path = who.writable(uris.show(next((*parent, free) for free in names if not tree.get(view, (*parent, free)))))
    check_room(view, path)
    return path


def imported_files(top: Node | None, places: Iterable[Path]) -> dict[Path, File]:
    """Those of these places below an import's root that still hold what it put there."""
    if not isinstance(top, Directory) or not top.imported:
        return {}
    found = ((place, tree.get(top, place)) for place in places)
    return {
        at: file
        for at, file in found
        if isinstance(file, File) and file.import_mark == compute_import_mark(top.imported, at)
    }


def get_commit(top: Directory, root: Path) -> str:
    """The commit of the last import to root, if any."""
    node = tree.get(top, root)
    return node.imported.commit if isinstance(node, Directory) and node.imported else ""


def describe_import(view: Directory, path: Path) -> dict[str, Any]:
    """The import-related attrs of the entry at path: of an import's root, or of a file in conflict."""
    node = tree.get(view, path)
    if isinstance(node, Directory) and node.imported:
        attributes: dict[str, Any] = {"source": node.imported.origin, "commit": node.imported.commit}
        if conflicts := [name for name in node.imported.conflicts if tree.get(node, tuple(name.split("/")))]:
            attributes["conflicts"] = conflicts
        if node.imported.kept_count:
            attributes["kept_count"] = node.imported.kept_count
        return attributes
    if isinstance(node, File):
        for depth in range(1, len(path)):
            ancestor = tree.get(view, path[:depth])
            imported = ancestor.imported if isinstance(ancestor, Directory) else None
            if imported and "/".join(path[depth:]) in imported.conflicts:
                return {"conflict": True}
    return {}


def select_paths_to_hash(state: State, root: Path, listing: Listing, sizes: list[int], stamps: list[str]) -> list[Path]:
    """The paths whose content keys `begin` needs: possible targets of renames, and files of another source.

    sizes and stamps correspond to listing.places. A size of 0 is unknown.
    """
    top = tree.get(state.root, root)
    if not isinstance(top, Directory) or not top.imported:
        return []
    old_files = imported_files(top, (path for path, _ in tree.walk(top, ())))
    is_same_source = removals.is_same_source(state, root, top.imported, listing)
    unverified_sizes = {}
    for path, size, stamp in zip(listing.places, sizes, stamps, strict=True):
        if is_same_source and stamp and path in old_files and old_files[path].stamp == stamp:
            del old_files[path]
        else:
            unverified_sizes[path] = size
    size_counts = Counter(file.size for file in old_files.values())
    selected_paths = set()
    for path, size in unverified_sizes.items():
        has_own_size = path in old_files and old_files[path].size == size
        if size_counts[size] > has_own_size or (old_files and not size):
            selected_paths.add(path)
    # A changed file may be the origin of a rename too, when another file takes its path.
    target_sizes = {unverified_sizes[path] for path in selected_paths}
    for path in unverified_sizes.keys() & old_files.keys():
        if not is_same_source or old_files[path].size in target_sizes:
            selected_paths.add(path)
    return list(selected_paths)


def begin(
    draft: Draft, who: Identity, request: requests.Add, listing: Listing, content_keys: dict[Path, bytes]
) -> Begun:
    """Make the root, apply the source's renames, and remove what has left the source.

    content_keys covers at least the readable files among those that `select_paths_to_hash` gives.
    """
    access.admit(draft.state, who)
    root = root_for(draft.state.root, who, request, listing.name)
    old = tree.get(draft.state.root, root) or Directory()
    assert isinstance(old, Directory)
    if not listing.places and not _has_unimportable_file(old, listing.left_out):
        raise _nothing(listing.name, listing.left_out)
    previous = old.imported or Imported(draft.key)
    old_paths = [path for path, node in tree.walk(old, ()) if isinstance(node, File)]
    old_files = imported_files(old, old_paths)

    present_paths = {*listing.places, *(left.place for left in listing.left_out if left.status == "failed")}
    unlisted_paths = old_files.keys() - present_paths
    if listing.base_commit != previous.commit:  # Another import to this root has committed since the listing.
        listing = listing._replace(deleted_by_commits=(), renamed_by_commits=())
    committed_paths = set(listing.deleted_by_commits)
    skipped_paths = removals.find_skipped_paths(unlisted_paths - committed_paths, listing, request)
    deleted_paths = unlisted_paths - skipped_paths.keys() if listing.complete else set()
    new_paths = set(listing.places).difference(old_paths)
    if old_files and not request.confirm_removal and not removals.is_same_source(draft.state, root, previous, listing):
        _check_other_source(root, previous, old_files, content_keys)
    renames = find_renames(old_files, deleted_paths, new_paths, content_keys, listing.renamed_by_commits)
    deleted_paths -= renames.files.keys()
    conflicts = _find_deleted_edits(old, set(old_paths) - old_files.keys() - present_paths, listing, request)

    removal_reasons = dict.fromkeys(deleted_paths, "is no longer in the source")
    removal_reasons |= {path: outcome.reason for path, outcome in skipped_paths.items()}
    kept_reasons: dict[Path, str] = {}
    missing_directories: set[Path] = set()
    if not request.confirm_removal:
        missing_paths = (deleted_paths | {conflict.place for conflict in conflicts}) - committed_paths
        kept_reasons, missing_directories = removals.find_unconfirmed_removals(
            missing_paths, skipped_paths, old_files, previous, listing, request.ref
        )
    removed_paths = sorted(removal_reasons.keys() - kept_reasons.keys())
    outcomes = [Outcome("/".join(path), path, "removed", removal_reasons[path]) for path in removed_paths]
    for path, target in sorted(renames.files.items()):
        if path not in present_paths:
            outcomes.append(Outcome("/".join(path), path, "removed", f"was renamed to {'/'.join(target)}"))
    outcomes += _report_kept_files(listing.name, kept_reasons)
    outcomes += conflicts
    outcomes += [left for left in listing.left_out if left.unimportable or left.place not in skipped_paths]

    imported = replace(
        previous,
        origin=listing.origin,
        commit=listing.commit,
        upload_name=listing.upload_name,
        ref=request.ref,
        conflicts=(),
        kept_count=0,
        missing_directories=tuple(sorted(missing_directories)) if listing.complete else previous.missing_directories,
    )
    if guidance := "\n".join(filter(None, (request.reason, request.instruction))):
        imported = replace(imported, guidance=guidance)
    if request.processing_mode:
        imported = replace(imported, extractive=request.processing_mode == "vectors_only")
    _update_root(draft, root, imported, outcomes)
    if renames.files or removed_paths:
        move_and_remove(draft, root, renames, removed_paths, count_files_by_directory(listing.places))
    return Begun(root, outcomes, sorted(new_paths.intersection(renames.files.values())))


def put(
    draft: Draft,
    who: Identity,
    request: requests.Add,
    root: Path,
    prepared: Prepared,
    renamed_paths: Collection[Path] = (),
) -> list[Outcome]:
    """Store one batch of files. Those at renamed_paths are reported as created, although `begin` moved them there."""
    top = tree.require(draft.state.root, root)
    if not isinstance(top, Directory) or not top.imported:
        raise InvalidArgument(f"{uris.show(root)} was replaced during its import. Import it again.")
    draft.attach(prepared.staged)
    outcomes = prepared.left_out + _remove_outdated_files(draft, request, root, prepared.left_out)
    ours, renamed_paths = imported_files(top, prepared.files), set(renamed_paths)
    for place, (path, file) in prepared.files.items():
        mark = compute_import_mark(top.imported, place)
        if place not in ours and isinstance(old := tree.get(top, place), File) and old.content != file.content:
            if old.import_base == get_import_base(replace(file, import_mark=mark)):
                outcomes.append(Outcome(path, place, "skipped", "written here; remove it to take the source's"))
            else:
                reason = f"was written in the store, and the source has another version. {_CONFLICT_CURE}"
                outcomes.append(Outcome(path, place, "conflict", reason))
            continue
        try:
            status = put_file(draft, who, root + place, replace(file, import_mark=mark), request)
            outcomes.append(Outcome(path, place, "created" if place in renamed_paths else status))
        except Erased:  # It was unchanged, so it was not read.
            outcomes.append(Outcome(path, place, "failed", "was removed during its import. Import it again"))
        except InvalidArgument as error:
            outcomes.append(Outcome(path, place, "failed", f"has no place: {error}"))
    _update_root(draft, root, top.imported, outcomes)
    for folder in {o.place[:depth] for o in outcomes if o.status in STORED for depth in range(len(o.place))}:
        put_tags(draft, root + folder, tree.require(draft.state.root, root + folder), request)
    return outcomes


def add(
    draft: Draft,
    who: Identity,
    request: requests.Add,
    listing: Listing,
    prepared: Prepared,
    watch: PutWatch | None = None,
) -> dict[str, Any]:
    if watch:
        watches.check_root(draft.state, watch)
    left_out = listing.left_out + prepared.left_out
    if request.strict and any(left.status != "skipped" for left in left_out):
        raise _nothing(listing.name, left_out)
    if not prepared.files:
        top = tree.get(draft.state.root, root_for(draft.state.root, who, request, listing.name))
        if not _has_unimportable_file(top, left_out):
            raise _nothing(listing.name, left_out)
    brought = {*prepared.staged.inline, *(blob.key for blob in prepared.staged.packed)}
    draft.require(key for _, file in prepared.files.values() for key in file.blobs if key not in brought)
    content_keys = {path: file.content for path, (_, file) in prepared.files.items()}
    root, outcomes, renamed_paths = begin(draft, who, request, listing, content_keys)
    outcomes += put(draft, who, request, root, prepared, renamed_paths)
    counts = Counter(outcome.status for outcome in outcomes)
    stored = [outcome for outcome in outcomes if outcome.status in STORED]
    meta: dict[str, Any] = {
        "dir_name": listing.name,
        "commit": listing.commit,
        "file_count": len(stored),
        "total_processable": len(stored) + counts["failed"],
        **{f"{status}_count": counts[status] for status in (*STORED, *_LISTED_STATUSES)},
        "processed_files": [{"path": "/".join(outcome.place), "parser": "text"} for outcome in stored[:REPORTED]],
    }
    for status in _LISTED_STATUSES:
        chosen = [outcome for outcome in outcomes if outcome.status == status][:REPORTED]
        meta[f"{status}_files"] = [{"path": each.path, "status": status, "reason": each.reason} for each in chosen]
    errors = [f"{file['path']}: {file['reason']}" for file in meta["failed_files"]]
    errors += [f"{file['path']}: conflict: it {file['reason']}" for file in meta["conflict_files"]]
    result = {
        "status": "success",
        "errors": errors,
        "source_path": listing.origin or listing.name,
        "root_uri": uris.show(root),
        "temp_uri": uris.show(root),
        "context_count": len(stored),
        "meta": meta,
    }
    if request.watch_interval:
        watches.start(draft, who, root, request)
    return tasks.start(draft, who, "add_resource", root, result)


def _check_other_source(
    root: Path, previous: Imported, old_files: dict[Path, File], content_keys: dict[Path, bytes]
) -> None:
    """Refuse another source unless it has each of old_files with the same content."""
    lost_paths = [path for path, file in old_files.items() if content_keys.get(path) != file.content]
    if lost_paths:
        previous_source = previous.origin or f"the upload {previous.upload_name or 'of an unknown name'}"
        raise FailedPrecondition(
            f"{uris.show(root)} was imported from {previous_source}. Importing another source there would remove or "
            f"overwrite {len(lost_paths)} of its {len(old_files)} files, such as {'/'.join(lost_paths[0])}, so nothing "
            "was changed. Give another root as `to`, or set confirm_removal (--confirm-removal) to replace them."
        )


def _has_unimportable_file(top: Node | None, left_out: list[Outcome]) -> bool:
    """True if a file that was imported below top is now empty or a secret in the source."""
    return bool(imported_files(top, (left.place for left in left_out if left.unimportable)))


def _report_kept_files(source_name: str, reasons: dict[Path, str]) -> list[Outcome]:
    """One failure for each distinct reason, then one outcome for each file."""
    paths_by_reason = defaultdict(list)
    for path in sorted(reasons):
        paths_by_reason[reasons[path]].append(path)
    failures = []
    for reason, paths in paths_by_reason.items():
        others = f" and {len(paths) - 1} more" if len(paths) > 1 else ""
        cure = "Set confirm_removal (--confirm-removal) to remove them"
        message = f"has unconfirmed removals. Kept {'/'.join(paths[0])}{others}: {reason}. {cure}"
        failures.append(Outcome(source_name, (), "failed", message))
    return failures + [Outcome("/".join(path), path, "kept", reasons[path]) for path in sorted(reasons)]


def _find_deleted_edits(top: Directory, paths: set[Path], listing: Listing, request: requests.Add) -> list[Outcome]:
    """A conflict for each of the unlisted paths that holds an edit of a file which the source has deleted."""
    if not top.imported or not listing.complete:
        return []
    edited_paths = set()
    for path in paths:
        file = tree.get(top, path)
        if isinstance(file, File) and file.import_base.startswith(compute_import_mark(top.imported, path)):
            edited_paths.add(path)
    deleted_paths = edited_paths - removals.find_skipped_paths(edited_paths, listing, request).keys()
    reason = "was edited in the store, and the source has deleted it. The stored text was kept. Move or remove it"
    return [Outcome("/".join(path), path, "conflict", reason) for path in sorted(deleted_paths)]


def _remove_outdated_files(draft: Draft, request: requests.Add, root: Path, left_out: list[Outcome]) -> list[Outcome]:
    """Handle the earlier versions of files whose new content was skipped. A file that failed keeps its earlier text."""
    skipped = {left.place: left for left in left_out if left.status != "failed"}
    outcomes, kept_reasons = [], {}
    for path in imported_files(tree.get(draft.state.root, root), skipped):
        if skipped[path].unimportable or request.confirm_removal:
            remove_file(draft, root, path)
            outcomes.append(Outcome(skipped[path].path, path, "removed", skipped[path].reason))
        else:
            kept_reasons[path] = "its new content is not imported, so the stored text is outdated"
    return outcomes + _report_kept_files(root[-1], kept_reasons)


def _update_root(draft: Draft, root: Path, imported: Imported, outcomes: list[Outcome]) -> None:
    """Store `imported` at root, with the conflicts and kept files among outcomes added to it."""
    conflicts = ["/".join(outcome.place) for outcome in outcomes if outcome.status == "conflict"]
    imported = replace(
        imported,
        conflicts=tuple(dict.fromkeys([*imported.conflicts, *conflicts]))[:REPORTED],
        kept_count=imported.kept_count + sum(outcome.status == "kept" for outcome in outcomes),
    )
    old = tree.get(draft.state.root, root) or Directory()
    assert isinstance(old, Directory)
    if imported != old.imported:
        draft.do(PutDirectory(root, old.description, old.tags, imported))


def _nothing(name: str, left_out: list[Outcome]) -> InvalidArgument:
    worst = sorted(left_out, key=lambda left: left.status == "skipped")[:5]
    causes = "; ".join(f"{left.path}: {left.reason}" for left in worst)
    return InvalidArgument(f"Nothing was imported from {name}. {causes or 'It holds no files'}.")
