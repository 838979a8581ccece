"""The upload that our client makes of a local source: a header, then a zip of the selected files.

The client filters the source, so that no secret or excluded file is sent. The header tells the server what the zip
cannot: which files were skipped rather than deleted, and what git knows. Zip readers ignore data before the archive.
"""

import shutil
import tempfile
import zipfile
from typing import IO

import msgspec

from viking_ray import limits
from viking_ray.errors import InvalidArgument
from viking_ray.ingest import confidential, sources
from viking_ray.ingest.archives import in_zip
from viking_ray.ingest.sources import LeftOut, Source
from viking_ray.requests import Selection

_MAGIC = b"viking-ray upload 1\n"


class _Header(msgspec.Struct, omit_defaults=True):
    skipped: list[LeftOut] = []
    commit: str = ""
    base_commit: str = ""
    deletions: dict[str, str] = {}  # By the commits after base_commit: see Checkout.find_deletions.
    document_name: str = ""  # Set if the source is one file that was withheld as a secret.


def write_directory(source: Source, base_commit: str, output_file: IO[bytes], is_update: bool) -> None:
    """A file missing from the zip would count as deleted, so an unreadable file is an error.

    base_commit is the commit of the previous import to the same root, if any. An upload without files is refused
    unless is_update, in which case the server may have files to remove.
    """
    if source.failed:
        raise InvalidArgument(f"{source.failed[0].path} {source.failed[0].reason}. Fix that, or exclude it.")
    with tempfile.TemporaryFile() as zip_file:
        with zipfile.ZipFile(zip_file, "w", zipfile.ZIP_DEFLATED, compresslevel=1) as archive:
            for item in source.items:
                try:
                    content = item.read()
                except OSError as error:
                    cause = error.strerror or error
                    raise InvalidArgument(f"{item.path} cannot be read: {cause}. Fix that, or exclude it.") from None
                if reason := confidential.reason_by_content(content):
                    source.skipped.append(LeftOut(item.path, item.place, reason, unimportable=True))
                else:
                    archive.writestr("/".join(item.place), content)
            if source.skipped and not archive.filelist and not is_update:
                causes = "; ".join(f"{left.path}: {left.reason}" for left in source.skipped[:5])
                raise InvalidArgument(f"Nothing was imported from {source.name}. {causes}.")
        deletions = source.find_deletions(base_commit)
        _write_header(_Header(source.skipped, source.commit, base_commit, deletions), output_file)
        zip_file.seek(0)
        shutil.copyfileobj(zip_file, output_file)
    output_file.seek(0)


def write_withheld_document(file_name: str, reason: str, output_file: IO[bytes]) -> None:
    """An upload without content, so that the server removes the earlier version of a file that now holds a secret."""
    _write_header(_Header([LeftOut(file_name, (), reason, unimportable=True)], document_name=file_name), output_file)
    output_file.seek(0)


def open_upload(file: IO[bytes], file_name: str, source_name: str, selection: Selection) -> Source:
    """List an upload of any client. source_name is the request's, and may be empty."""
    header = _read_header(file)
    if header is None:
        source = sources.of_file(file, file_name, source_name, selection)
    elif header.document_name and header.skipped:
        file_name = header.document_name
        source = sources.list_withheld_document(file_name, source_name, header.skipped[0].reason)
    else:
        name = sources.strip_archive_suffix(source_name or file_name)
        source = sources.of_tree(in_zip(file), name, selection, all_tracked=True)
        source.skipped += header.skipped
        source.commit = header.commit[:64]
        source.find_deletions = lambda commit: header.deletions if commit == header.base_commit else {}
    source.upload_name = sources.strip_archive_suffix(source_name or file_name)
    return source


def _write_header(header: _Header, output_file: IO[bytes]) -> None:
    output_file.write(_MAGIC + msgspec.json.encode(header) + b"\n")


def _read_header(file: IO[bytes]) -> _Header | None:
    try:
        if file.read(len(_MAGIC)) != _MAGIC:
            return None
        return msgspec.json.decode(file.readline(limits.LISTING_BYTES), type=_Header)
    except msgspec.DecodeError:
        limit = limits.LISTING_BYTES // limits.MIB
        message = f"The upload's list of skipped files is invalid or over {limit} MiB. Exclude whole directories."
        raise InvalidArgument(message) from None
    finally:
        file.seek(0)
