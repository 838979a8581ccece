"""Appending to a file: to its original bytes, in their encoding, at a cost in proportion to what is appended.

The original, the text and the document of a large file each become a composite blob that shares all but its last parts
with the previous version. The first append to a file in a process reads the file once, to resume its SHA-256.
"""

import hashlib
import threading
from pathlib import PurePosixPath
from typing import Any, NamedTuple

from cachetools import LRUCache

from viking_ray import limits, uris
from viking_ray.catalog.vector_reuse import reuse_vectors
from viking_ray.errors import InvalidArgument
from viking_ray.parsing.encoding import create_binary_file_error, encode_text, get_text_encoding
from viking_ray.parsing.extension import extend_document
from viking_ray.parsing.text import decode_text, normalize_newlines, text_of
from viking_ray.store import composites
from viking_ray.store.account import Draft
from viking_ray.store.blobs import Stager, key_of
from viking_ray.store.composites import ReadBlob
from viking_ray.store.records import Composite, PutComposite, PutVectorRuns
from viking_ray.store.state import State
from viking_ray.store.tree import File
from viking_ray.uris import Path

MIN_EXTENDED_BYTES = 4096  # A smaller file is parsed and stored again whole, which also renews its abstract.


class _Cursor(NamedTuple):
    """What an append must know about a whole file."""

    content_hash: Any  # A hashlib object, which is copied before it is updated.
    text_hash: Any
    text_size: int
    encoding: str
    is_converted: bool  # Its text is a conversion, as of a table or a web page, and not the decoded original.


# By the keys of a file's original and text, which determine the value.
_cursors = LRUCache[tuple[bytes, bytes], _Cursor](1000)
_cursors_lock = threading.Lock()


class Rewrite(NamedTuple):
    """The whole file after an append, to be parsed like any other write."""

    content: bytes
    text: str


class PreparedFile(NamedTuple):
    """A parsed file whose blobs are staged. One that extends another also needs ops for its blobs and vectors."""

    file: File
    composites: tuple[PutComposite, ...] = ()
    vectors: PutVectorRuns | None = None

    def apply_ops(self, draft: Draft) -> None:
        for op in self.composites:
            if op.key not in draft.state.blobs:
                draft.do(op)
        if self.vectors and self.vectors.key not in draft.state.vectors:
            draft.do(self.vectors)


def is_always_rewritten(path: Path) -> bool:
    """A skill's file is searched for secrets as a whole."""
    return uris.context_type(path) == "skill"


def check_file_size(path: Path, size: int) -> None:
    if size > limits.FILE_BYTES:
        raise InvalidArgument(f"{uris.show(path)} would exceed {limits.FILE_BYTES // limits.MIB} MiB. Split it.")


def append_to_file(
    state: State, path: Path, file: File, suffix: str | bytes, read_blob: ReadBlob, stager: Stager
) -> Rewrite | PreparedFile:
    """A `suffix` of bytes is appended as it is, and a string in the file's encoding."""
    uri = uris.show(path)
    cursor = _get_cursor(uri, file, read_blob)
    content_suffix = encode_text(uri, suffix, cursor.encoding) if isinstance(suffix, str) else suffix
    check_file_size(path, file.size + len(content_suffix))
    if not content_suffix:
        return PreparedFile(file)
    try:
        text_suffix = content_suffix.decode(cursor.encoding)
    except UnicodeDecodeError:
        return _append_undecodable(uri, read_blob(file.content), content_suffix, cursor.encoding)
    if cursor.is_converted:
        content = read_blob(file.content) + content_suffix
        return Rewrite(content, decode_text(content, cursor.encoding))
    if file.text != file.content:
        text_suffix = normalize_newlines(text_suffix)
    if cursor.text_size < MIN_EXTENDED_BYTES or not file.indexed or is_always_rewritten(path):
        return Rewrite(read_blob(file.content) + content_suffix, read_blob(file.text).decode() + text_suffix)
    return _extend_file(state, path, file, cursor, content_suffix, text_suffix.encode(), read_blob, stager)


def _append_undecodable(uri: str, content: bytes, suffix: bytes, encoding: str) -> Rewrite:
    """For a `suffix` that is not valid in the file's `encoding`. Only an ASCII file can turn out to have another."""
    appended = content + suffix
    text = text_of(appended)
    if content and text is None:
        raise InvalidArgument(f"content_base64 is not text, and would make {uri} unreadable. Write it to another file.")
    return Rewrite(appended, (text or "") if content.isascii() else decode_text(appended, encoding))


def _get_cursor(uri: str, file: File, read_blob: ReadBlob) -> _Cursor:
    with _cursors_lock:
        cursor = _cursors.get((file.content, file.text))
    if cursor is None:
        cursor = _read_cursor(uri, file, read_blob)
        _cache_cursor(file, cursor)
    return cursor


def _cache_cursor(file: File, cursor: _Cursor) -> None:
    with _cursors_lock:
        _cursors[file.content, file.text] = cursor


def _read_cursor(uri: str, file: File, read_blob: ReadBlob) -> _Cursor:
    if file.media:
        raise create_binary_file_error(uri)
    content = read_blob(file.content)
    content_hash = hashlib.sha256(content)
    if file.text == file.content:
        return _Cursor(content_hash, content_hash, len(content), "utf-8", is_converted=False)
    text = read_blob(file.text)
    encoding = get_text_encoding(uri, content, text.decode())
    # A memory from a pack has a trailing comment that is not part of its text.
    is_converted = not text or not decode_text(content, encoding).startswith(text.decode())
    return _Cursor(content_hash, hashlib.sha256(text), len(text), encoding, is_converted)


def _extend_file(
    state: State,
    path: Path,
    file: File,
    cursor: _Cursor,
    content_suffix: bytes,
    text_suffix: bytes,
    read_blob: ReadBlob,
    stager: Stager,
) -> PreparedFile:
    def extend_blob(key: bytes, size: int, old_hash: Any, suffix: bytes) -> tuple[Any, PutComposite]:
        new_hash = old_hash.copy()
        new_hash.update(suffix)
        parts = composites.extend_parts(composites.get_parts(state, key, size), suffix, read_blob, stager)
        return new_hash, PutComposite(new_hash.digest(), Composite(parts))

    content_hash, content_op = extend_blob(file.content, file.size, cursor.content_hash, content_suffix)
    if file.text == file.content:
        text_hash, text_op = content_hash, content_op
    else:
        text_hash, text_op = extend_blob(file.text, cursor.text_size, cursor.text_hash, text_suffix)

    document = extend_document(state, path[-1], file, cursor.text_size, text_suffix, read_blob, stager)
    # The passages depend on where earlier appends ended, so the key cannot be that of the same text parsed whole.
    document_key = key_of(b"/".join((b"append", file.document, text_op.key, PurePosixPath(path[-1]).suffix.encode())))
    extended = File(
        content=content_op.key,
        text=text_op.key,
        document=document_key,
        size=file.size + len(content_suffix),
        passages=document.passage_count,
        abstract=file.abstract,
        topics=document.topics,
        secret_free=document.secret_free,
    )
    text_size = cursor.text_size + len(text_suffix)
    _cache_cursor(extended, cursor._replace(content_hash=content_hash, text_hash=text_hash, text_size=text_size))
    return PreparedFile(
        extended,
        (content_op, text_op, PutComposite(document_key, document.composite)),
        reuse_vectors(state, document_key, document.composite, read_blob, stager),
    )
