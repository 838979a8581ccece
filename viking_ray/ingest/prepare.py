"""Reading and parsing an import's files. An upload does it in the worker; a bulk job, on many batches at once."""

from collections.abc import Iterable, Iterator
from concurrent.futures import ThreadPoolExecutor
from typing import NamedTuple

from msgspec.structs import replace

from viking_ray import limits, uris
from viking_ray.config import Config
from viking_ray.formats.convert import Converted, Limits, Unreadable, Unsupported, convert
from viking_ray.ingest.confidential import reason_by_content
from viking_ray.ingest.folders import UNREADABLE
from viking_ray.ingest.generated import reason_to_skip
from viking_ray.ingest.sources import Item, Source
from viking_ray.parsing.document import derive
from viking_ray.parsing.text import text_of
from viking_ray.skills.scanning import exposure
from viking_ray.store.blobs import Staged, Stager, key_of
from viking_ray.store.tree import File
from viking_ray.uris import Path

BATCH_FILES, BATCH_BYTES = 200, 8 * limits.MIB
READERS = 8  # For sources that are far away.


class Outcome(NamedTuple):
    path: str  # As the source names it.
    place: Path  # Below the import's root.
    status: str  # created, updated, unchanged, removed, kept, conflict, skipped, unsupported or failed.
    reason: str = ""
    unimportable: bool = False  # The file is empty or a secret, so an earlier version of it is removed.


class Listing(NamedTuple):
    """What the catalog needs to know of a source before any file is read."""

    name: str
    origin: str
    commit: str
    complete: bool
    places: list[Path]
    left_out: list[Outcome]
    upload_name: str = ""
    is_commit: bool = False
    base_commit: str = ""  # Of the previous import to the same root.
    deleted_by_commits: tuple[Path, ...] = ()  # Since base_commit.
    renamed_by_commits: tuple[tuple[Path, Path], ...] = ()  # Those of them that git found at a new path.

    @classmethod
    def of(cls, source: Source, base_commit: str = "") -> "Listing":
        left_out = [
            Outcome(left.path, left.place, status, left.reason, left.unimportable)
            for status, entries in (("skipped", source.skipped), ("failed", source.failed))
            for left in entries
        ]
        deletions = source.find_deletions(base_commit)
        return cls(
            name=source.name,
            origin=source.origin,
            commit=source.commit,
            complete=source.complete,
            places=[item.place for item in source.items],
            left_out=left_out,
            upload_name=source.upload_name,
            is_commit=source.is_commit,
            base_commit=base_commit,
            deleted_by_commits=tuple(map(_parse_path, deletions)),
            renamed_by_commits=tuple((_parse_path(old), _parse_path(new)) for old, new in deletions.items() if new),
        )


def _parse_path(source_path: str) -> Path:
    return tuple(map(uris.usable_name, source_path.split("/")))


class Content(NamedTuple):
    path: str
    place: Path
    stamp: str
    data: bytes | File  # The stored file, if it is unchanged.


class Prepared(NamedTuple):
    """Files whose contents are in storage, but in no tree yet."""

    files: dict[Path, tuple[str, File]]
    left_out: list[Outcome]
    staged: Staged


def batches(items: Iterable[Item]) -> Iterator[list[Item]]:
    batch: list[Item] = []
    size = 0
    for item in items:
        batch.append(item)
        if (size := size + item.size) >= BATCH_BYTES or len(batch) == BATCH_FILES:
            yield batch
            batch, size = [], 0
    if batch:
        yield batch


def read(items: list[Item], stored: dict[Path, File], remote: bool) -> list[Content | Outcome]:
    def one(item: Item) -> Content | Outcome:
        old = stored.get(item.place)
        if old and item.stamp and old.stamp == item.stamp:
            return Content(item.path, item.place, item.stamp, old)
        try:
            data = item.read()
        except UNREADABLE as error:
            return Outcome(
                item.path, item.place, "failed", f"cannot be read: {getattr(error, 'strerror', '') or error}"
            )
        if len(data) > limits.FILE_BYTES:
            return Outcome(
                item.path, item.place, "failed", f"is over the limit of {limits.FILE_BYTES // limits.MIB} MiB"
            )
        if reason := reason_by_content(data):  # Here, so that a bulk job does not send it through Ray.
            return Outcome(item.path, item.place, "skipped", reason, unimportable=True)
        return Content(item.path, item.place, item.stamp, old if old and old.content == key_of(data) else data)

    if not remote:
        return list(map(one, items))
    with ThreadPoolExecutor(READERS) as readers:
        return list(readers.map(one, items))


def compute_content_keys(items: list[Item], remote: bool) -> dict[Path, bytes]:
    """The content key of each of items that can be read and holds no secret."""
    contents = (content for batch in batches(items) for content in read(batch, {}, remote))
    return {
        content.place: key_of(content.data)
        for content in contents
        if isinstance(content, Content) and isinstance(content.data, bytes)
    }


def prepare(
    contents: Iterable[Content | Outcome], root: Path, stager: Stager, config: Config, keep_generated: bool
) -> Prepared:
    files, left_out = {}, []
    for content in contents:
        if isinstance(content, Outcome):
            left_out.append(content)
        elif isinstance(parsed := _parse(content, root, stager, config, keep_generated), File):
            files[content.place] = content.path, replace(parsed, stamp=content.stamp)
        else:
            left_out.append(parsed)
    return Prepared(files, left_out, stager.finish())


def _parse(content: Content, root: Path, stager: Stager, config: Config, keep_generated: bool) -> File | Outcome:
    path, place, _, data = content
    if isinstance(data, File):
        return data
    if reason := reason_to_skip(path, data, keep_generated):
        return Outcome(path, place, "skipped", reason)
    try:
        text, markdown, media = convert(path, data, parsing_limits(config))
    except Unsupported as error:
        return Outcome(path, place, "unsupported", str(error))
    except Unreadable as error:
        return Outcome(path, place, "failed", str(error))
    if markdown and (reason := reason_by_content(text.encode())):  # A document's own bytes may be compressed.
        return Outcome(path, place, "skipped", reason, unimportable=True)
    if reason := exposure(root + place, data, text):
        return Outcome(path, place, "failed", reason)
    seen = config.vision or (media == "image" and config.embedding and config.embedding.multimodal)
    if not text and not media:
        return Outcome(path, place, "skipped", "empty", unimportable=True)
    if not text and not seen:
        status = "failed" if media == "scan" else "unsupported"
        return Outcome(path, place, status, "has no text, only pictures. Configure a vision model")
    return derive("converted.md" if markdown else path, data, text, stager, media)


def any_text(name: str, data: bytes, config: Config) -> Converted:
    """For a file that is kept whatever it is. Text stays as it was written."""
    if (text := text_of(data)) is not None:
        return Converted(text, False)
    try:
        return convert(name, data, parsing_limits(config))
    except (Unsupported, Unreadable):
        return Converted("", False)


def parsing_limits(config: Config) -> Limits:
    return Limits(config.ingest.parse_seconds, config.ingest.parse_memory_mib)
