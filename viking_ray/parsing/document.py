"""A document is what the index needs of one text. It is derived once, and stored under the text's hash and recipe."""

import io
from collections.abc import Sequence
from pathlib import PurePosixPath
from typing import Any, NamedTuple

import msgpack
import msgspec
import numpy as np
from numpy.typing import NDArray

from viking_ray.parsing import code, markdown, passages
from viking_ray.parsing.outline import Outline, first_sentence, shorten
from viking_ray.parsing.terms import count_terms
from viking_ray.secret_scanner import blank_secrets, decode_blanked
from viking_ray.store.blobs import Stager, key_of
from viking_ray.store.tree import File

RECIPE = "3"
PROSE = ("", ".md", ".markdown", ".mdx", ".rst", ".txt")

_COLUMN_TYPES = ("<u4", "<u4", "<u8", "u1", "<u8")


class Document(NamedTuple):
    spans: NDArray[np.uint32]  # As `passages.cut` gives them.
    sizes: NDArray[np.uint32]  # How many of the terms belong to each passage.
    terms: NDArray[np.uint64]
    counts: NDArray[np.uint8]
    names: NDArray[np.uint64]  # The terms of its headings or definitions.

    @classmethod
    def of(cls, text: bytes, spans: NDArray[np.uint32], names: Sequence[str] = ()) -> "Document":
        terms, counts = [], []
        for start, end, _, _ in spans.tolist():
            found = count_terms(text[start:end].decode())
            terms.append(np.fromiter(found, np.uint64, len(found)))
            counts.append(np.fromiter(found.values(), np.int64, len(found)).clip(max=255).astype(np.uint8))
        sizes = np.fromiter(map(len, terms), np.uint32)
        named = np.fromiter(count_terms(" ".join(names)), np.uint64)
        return cls(spans, sizes, np.concatenate(terms), np.concatenate(counts), named)

    def encode(self, first_passage: int | None = None) -> bytes:
        """With `first_passage`, a chunk that continues a document at the passage with that index."""
        fields: list[bytes | int] = [column.tobytes() for column in self]
        if first_passage is not None:
            fields.append(first_passage)
        return msgspec.msgpack.encode(fields)

    @classmethod
    def decode(cls, data: bytes) -> "Document":
        """`data` is a document, followed by any number of chunks. The first chunk replaces its last passage."""
        first, *chunks = _unpack_values(data)
        document = cls._from_columns(first)
        if not chunks:
            return document
        first_passage = chunks[0][-1]
        term_count = int(document.sizes[:first_passage].sum())
        added = cls._from_columns([b"".join(chunk[index] for chunk in chunks) for index in range(len(cls._fields))])
        return cls(
            np.concatenate([document.spans[:first_passage], added.spans]),
            np.concatenate([document.sizes[:first_passage], added.sizes]),
            np.concatenate([document.terms[:term_count], added.terms]),
            np.concatenate([document.counts[:term_count], added.counts]),
            np.unique(np.concatenate([document.names, added.names])),
        )

    @classmethod
    def _from_columns(cls, columns: list[bytes]) -> "Document":
        spans, *rest = (np.frombuffer(column, dtype) for column, dtype in zip(columns, _COLUMN_TYPES, strict=False))
        return cls(spans.reshape(-1, 4), *rest)


def decode_chunk_spans(data: bytes) -> tuple[int, NDArray[np.uint32]]:
    """For chunks without the document that they continue: the index of their first passage, and their spans."""
    chunks = _unpack_values(data)
    spans = np.frombuffer(b"".join(chunk[0] for chunk in chunks), _COLUMN_TYPES[0])
    return chunks[0][-1], spans.reshape(-1, 4)


def _unpack_values(data: bytes) -> list[Any]:
    return list(msgpack.Unpacker(io.BytesIO(data), max_buffer_size=0))


def derive(name: str, content: bytes, text: str, stager: Stager, media: str = "") -> File:
    """Parse a file and stage its blobs. Of the name, only the extension matters."""
    stager.add(key := key_of(content), content)
    return of_text(name, key, len(content), text, stager, media)


def of_text(name: str, content: bytes, size: int, text: str, stager: Stager, media: str) -> File:
    """For the stored content with this key."""
    encoded = text.encode()
    blanked = blank_secrets(encoded)
    if blanked is not encoded:
        text = decode_blanked(blanked)  # It has the same lines, so the outline is valid for the stored text.
    parser, outline = parse_outline(name, text, text.encode())
    outline.abstract = outline.abstract or first_sentence(text)
    return of_outline(parser, outline, content, size, encoded, stager, media, blanked)


def parse_outline(name: str, text: str, encoded: bytes) -> tuple[str, Outline]:
    """The name of the parser for a file called `name`, and its outline of `text`, which is `encoded` in UTF-8."""
    suffix = PurePosixPath(name).suffix.lower()
    if suffix in code.LANGUAGES and (outline := code.outline(encoded, code.LANGUAGES[suffix])):
        return code.LANGUAGES[suffix], outline
    if suffix in PROSE:
        return "markdown", markdown.outline(text)
    return "text", Outline()


def format_topics(names: Sequence[str]) -> str:
    return shorten(", ".join(dict.fromkeys(name for name in names[:40] if name[:1] != "_")), 160)


def unindexed(content: bytes, stager: Stager) -> File:
    stager.add(key := key_of(content), content)
    return File(key, key, key, len(content), passages=0, abstract="", topics="", indexed=False)


def of_outline(
    parser: str,
    outline: Outline,
    content: bytes,
    size: int,
    encoded: bytes,
    stager: Stager,
    media: str = "",
    blanked: bytes | None = None,
) -> File:
    """`blanked` is `blank_secrets(encoded)`, if the caller has it. No term of the document comes from a secret."""
    if blanked is None:
        blanked = blank_secrets(encoded)
    secret_free = blanked is encoded
    document = Document.of(blanked, passages.cut(encoded, outline), outline.names)
    text_key = key_of(encoded)
    # An earlier version may have stored a document of the same text that includes its secrets.
    masking_key = b"" if secret_free else key_of(blanked)
    file = File(
        content=content,
        text=text_key,
        document=key_of(f"{parser}/{RECIPE}/".encode() + text_key + (content if media else b"") + masking_key),
        size=size,
        passages=len(document.spans),
        abstract=outline.abstract,
        topics=format_topics(outline.names),
        media=media,
        secret_free=secret_free,
    )
    stager.add(file.text, encoded)
    stager.add(file.document, document.encode())
    return file
