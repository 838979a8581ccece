"""Deciding which files of an earlier import have certainly left the source. Removing others needs confirm_removal."""

from collections.abc import Iterable
from typing import NamedTuple

from viking_ray import requests
from viking_ray.catalog.renames import count_files_by_directory
from viking_ray.ingest import addresses
from viking_ray.ingest.checkouts import COMMIT_ID
from viking_ray.ingest.prepare import Listing, Outcome
from viking_ray.ingest.selection import PathFilter
from viking_ray.store.imported import Imported
from viking_ray.store.state import State
from viking_ray.store.tree import File
from viking_ray.uris import Path

MAX_UNCONFIRMED_FILES = 10
FILTERED = "the import's filters no longer select it"


class UnconfirmedRemovals(NamedTuple):
    reasons: dict[Path, str]  # For each file that is kept.
    missing_directories: set[Path]  # See Imported.missing_directories.


def is_same_source(state: State, root: Path, imported: Imported, listing: Listing) -> bool:
    if listing.upload_name and listing.upload_name == imported.upload_name:
        return True
    if imported.origin or imported.upload_name:
        return bool(listing.origin) and _normalize_origin(imported.origin) == _normalize_origin(listing.origin)
    # Older stores lack the upload's name. The task of its last import has it, until that task expires.
    imports = [task for task in state.tasks.values() if task.kind == "add_resource" and task.path == root]
    if not imports or not listing.upload_name:
        return False
    return bool(max(imports, key=lambda task: task.created).result.get("source_path") == listing.name)


def _normalize_origin(origin: str) -> tuple[str, str]:
    """The location and its subdirectory. All refs of a repository, and all spellings of its URL, are one source."""
    if repository := addresses.repository_of(origin):
        return repository.url.removesuffix(".git"), repository.tree.partition("/")[2]
    return origin.rstrip("/"), ""


def find_skipped_paths(paths: Iterable[Path], listing: Listing, request: requests.Add) -> dict[Path, Outcome]:
    """Those of the unlisted paths that may still be in the source, each with the outcome that skipped it."""
    skipped = {outcome.place: outcome for outcome in listing.left_out if outcome.status == "skipped"}
    path_filter, found = PathFilter(request), {}
    for path in paths:
        ancestors = (path[:depth] for depth in range(len(path), 0, -1))
        if outcome := next((skipped[ancestor] for ancestor in ancestors if ancestor in skipped), None):
            found[path] = outcome
        elif not listing.origin and path_filter.rejects_file("/".join(path)):  # A client may filter before it uploads.
            found[path] = Outcome("/".join(path), path, "skipped", "excluded")
    return found


def find_unconfirmed_removals(
    missing_paths: set[Path],
    skipped_paths: dict[Path, Outcome],
    old_files: dict[Path, File],
    imported: Imported,
    listing: Listing,
    ref: str,
) -> UnconfirmedRemovals:
    """Those of old_files in missing_paths and skipped_paths whose removal needs confirm_removal.

    missing_paths also has the files that were edited in the store, which count towards the size of their directory.
    """
    reasons, unexplained_paths = {}, set(missing_paths)
    for path, outcome in skipped_paths.items():
        if not outcome.unimportable or outcome.place != path:
            reasons[path] = FILTERED
        elif outcome.reason == "empty":  # A failed copy leaves empty files, so they count as missing.
            unexplained_paths.add(path)
    if listing.is_commit:
        # A file with a blob id as its stamp was read from another commit, so git deleted it. But another ref may be
        # an unrelated branch, which is assumed if it lacks most files.
        unedited_paths = unexplained_paths & old_files.keys()
        committed_paths = {path for path in unedited_paths if COMMIT_ID.fullmatch(old_files[path].stamp)}
        is_same_ref = (ref, _get_url_ref(listing.origin)) == (imported.ref, _get_url_ref(imported.origin))
        is_related = is_same_ref or len(committed_paths) <= len(old_files) / 2
        if is_related and () not in imported.missing_directories:
            unexplained_paths -= committed_paths
    mass_deletions = _find_mass_deletions(unexplained_paths, len(missing_paths | old_files.keys()), imported, listing)
    reasons |= {path: reason for path, reason in mass_deletions.reasons.items() if path in old_files}
    return mass_deletions._replace(reasons=reasons)


def _get_url_ref(origin: str) -> str:
    repository = addresses.repository_of(origin)
    return repository.tree if repository else ""


def _find_mass_deletions(
    unexplained_paths: set[Path], file_count: int, imported: Imported, listing: Listing
) -> UnconfirmedRemovals:
    """Those of unexplained_paths that look like a missing mount or a partial copy.

    Files that were kept once stay unconfirmed, even if new files have since appeared beside them.
    """
    if len(unexplained_paths) <= MAX_UNCONFIRMED_FILES:
        return UnconfirmedRemovals({}, set())
    if len(unexplained_paths) > file_count / 2 or () in imported.missing_directories:
        reason = f"the source no longer has {len(unexplained_paths)} of its {file_count} files"
        return UnconfirmedRemovals(dict.fromkeys(unexplained_paths, reason), {()})
    present_directories = count_files_by_directory(listing.places).keys() - set(imported.missing_directories)
    missing_directories = {
        directory
        for directory, missing_count in count_files_by_directory(unexplained_paths).items()
        if missing_count > MAX_UNCONFIRMED_FILES and directory not in present_directories
    }
    reasons = {}
    for path in unexplained_paths:
        ancestors = (path[:depth] for depth in range(1, len(path)))
        if directory := next(filter(missing_directories.__contains__, ancestors), None):
            reasons[path] = f"the whole directory {'/'.join(directory)} is missing from the source"
    return UnconfirmedRemovals(reasons, missing_directories)
