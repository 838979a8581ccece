"""Zips and tars as folders. No entry is ever made on disk under its own name, so none can land outside."""

import lzma
import re
import stat
import tarfile
import threading
import zipfile
from functools import partial
from itertools import chain
from typing import IO, Any

from viking_ray import limits, scratch
from viking_ray.errors import InvalidArgument
from viking_ray.ingest.folders import UNREADABLE, Children, Entry, nested, read_part
from viking_ray.parsing.text import text_of

_ENCRYPTED, _UTF8_NAME = 0x1, 0x800


def archive_suffix(name: str) -> str:
    return match[0] if (match := re.search(r"\.(zip|tgz|tar(\.(gz|bz2|xz))?)$", name, re.I)) else ""


def in_zip(file: IO[bytes]) -> Children:
    return nested(files_of_zip(file).items())


def files_of_zip(file: IO[bytes]) -> dict[str, Entry]:
    try:
        if end := zipfile._EndRecData(file):  # type: ignore[attr-defined]  # Opening it reads the whole listing.
            check_limits("zip", entries=end[4], listing=end[5])
        archive = zipfile.ZipFile(file)
    except UNREADABLE as error:
        raise InvalidArgument(f"The archive cannot be read as a zip ({error}). Make it again.") from None
    members = archive.infolist()
    # No more is read than a member declares, so a zip cannot lie its way past this.
    check_limits("zip", len(members), sum(max(member.file_size, member.compress_size) for member in members))
    real = _decoded([m.filename for m in members if not m.flag_bits & _UTF8_NAME], "cp437", "replace")
    files = []
    for member in members:
        if not (name := real.get(member.filename, member.filename).replace("\\", "/")).endswith("/"):
            read = None if stat.S_ISLNK(member.external_attr >> 16) else partial(_extract, archive, member)
            files.append((name, Entry("", member.file_size, read)))
    return _by_path("zip", files)


def in_tar(file: IO[bytes]) -> Children:
    """A compressed tar can only be read forwards. One pass copies its files into one nameless file."""
    spool, lock = scratch.file(), threading.Lock()  # It lasts as long as the entries.
    files: dict[str, Entry] = {}  # An appended entry replaces an earlier one.
    size = listing = 0
    try:
        with tarfile.open(fileobj=file, tarinfo=_Header, encoding="utf-8") as archive:
            for count, member in enumerate(archive, 1):
                linked = files.get(member.linkname, Entry("")) if member.islnk() else Entry("")
                size += member.size + linked.size
                listing += sum(map(len, (member.name, member.linkname, *chain(*member.pax_headers.items()))))
                check_limits("tar", count, size, listing)
                if member.isreg() and (content := archive.extractfile(member)):
                    start, length = spool.tell(), spool.write(content.read(limits.FILE_BYTES + 1))
                    files[member.name] = Entry("", member.size, partial(read_part, spool, lock, start, length))
                elif not member.isdir():
                    files[member.name] = linked
            # tarfile takes a damaged header for the end, and the files after it would count as removed.
            if not archive.fileobj.read(limits.MIB).startswith(bytes(tarfile.BLOCKSIZE)):
                raise EOFError("it is cut short or damaged")
    except (*UNREADABLE, tarfile.TarError, lzma.LZMAError, RecursionError) as error:
        cause = str(error).partition(":\n")[0]
        raise InvalidArgument(f"The archive cannot be read as a tar ({cause}). Make it again.") from None
    real = _decoded([name for name in files if not name.isprintable()], "utf-8", "surrogateescape")
    return nested(_by_path("tar", [(real.get(name, name), entry) for name, entry in files.items()]).items())


class _Header(tarfile.TarInfo):
    def _proc_member(self, archive: tarfile.TarFile) -> Any:
        """tarfile's hook for subclasses. It would read a long name or extended header whole, whatever its size."""
        if self.size < 0 or (not self.isreg() and self.size > limits.MIB):
            raise ValueError("a header has an impossible size")
        return super()._proc_member(archive)  # type: ignore[misc]


def check_limits(kind: str, entries: int, size: int = 0, listing: int = 0) -> None:
    if entries > limits.ARCHIVE_ENTRIES:
        raise InvalidArgument(
            f"The {kind} has at least {entries} entries; the limit is {limits.ARCHIVE_ENTRIES}. Split it."
        )
    if size > limits.ARCHIVE_BYTES:
        limit = limits.ARCHIVE_BYTES // limits.MIB
        raise InvalidArgument(f"The {kind} expands to {size // limits.MIB} MiB; the limit is {limit} MiB. Split it.")
    if listing > limits.LISTING_BYTES:
        limit = limits.LISTING_BYTES // limits.MIB
        raise InvalidArgument(f"The {kind}'s names and headers are over the limit of {limit} MiB. Split it.")


def _decoded(names: list[str], assumed: str, errors: str) -> dict[str, str]:
    """macOS and Windows write names in their own encoding without saying so. Together they are enough to tell it."""
    unmarked = [name for name in names if not name.isascii()]
    decoded = (text_of("\n".join(unmarked).encode(assumed, errors)) or "").split("\n")
    return dict(zip(unmarked, decoded, strict=True)) if len(decoded) == len(unmarked) and all(decoded) else {}


def _by_path(kind: str, files: list[tuple[str, Entry]]) -> dict[str, Entry]:
    paths: dict[str, Entry] = {}
    for name, entry in files:
        if name.startswith("/") or ".." in name.split("/"):
            raise InvalidArgument(f"The {kind}'s entry {name!r} leads outside it. Make it again with relative paths.")
        path = "/".join(part for part in name.split("/") if part not in ("", "."))
        if path and paths.setdefault(path, entry) is not entry:
            raise InvalidArgument(f"The {kind} holds two entries at {name!r}. Make it again with one.")
    folders: set[int] = set()
    for path in paths:
        parts = path.split("/", limits.DEPTH)
        above = ["/".join(parts[:depth]) for depth in range(1, len(parts))]
        folders.update(map(hash, above))
        check_limits(kind, len(folders))  # Folders need no entries of their own, and cost as much.
        if any(folder in paths for folder in above):
            raise InvalidArgument(f"The {kind} holds two entries on the way to {path!r}. Make it again with one.")
    return paths


def _extract(archive: zipfile.ZipFile, member: zipfile.ZipInfo) -> bytes:
    if member.flag_bits & _ENCRYPTED:
        raise OSError("it is protected by a password")
    if member.compress_type not in (zipfile.ZIP_STORED, zipfile.ZIP_DEFLATED):  # The others expand without bound.
        raise OSError("its compression is not deflate; zip it again with the default method")
    try:
        with archive.open(member) as file:  # zipfile would inflate all that is asked for, and then cut it.
            return file.read(min(member.file_size, limits.FILE_BYTES) + 1)
    except zipfile.BadZipFile as error:
        raise OSError(f"it is damaged, or over the limit of {member.file_size} bytes in its header ({error})") from None
