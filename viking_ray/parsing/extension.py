"""Extending a file's document after an append, by parsing only its last passage and the appended text.

An extended document is a composite blob of chunks (see `Document.decode`). Its last part is a chunk that holds the last
passage alone. The next append discards that part, since the passage may grow; all other passages are final.
"""

from typing import NamedTuple

import numpy as np

from viking_ray.parsing import passages
from viking_ray.parsing.document import Document, format_topics, parse_outline
from viking_ray.secret_scanner import CONTEXT_BYTES, blank_secrets, render_blanked
from viking_ray.store import composites
from viking_ray.store.blobs import Stager
from viking_ray.store.composites import ReadBlob
from viking_ray.store.records import Composite
from viking_ray.store.state import State
from viking_ray.store.tree import File


class DocumentExtension(NamedTuple):
    composite: Composite
    passage_count: int
    topics: str
    secret_free: bool


def extend_document(
    state: State, name: str, file: File, text_size: int, suffix: bytes, read_blob: ReadBlob, stager: Stager
) -> DocumentExtension:
    """The document of `file`, whose text has `text_size` bytes, with the UTF-8 text `suffix` appended."""
    if composite := state.blobs.get_composite(file.document):
        parts, last_chunk = composite.parts[:-1], read_blob(composite.parts[-1].key)
    else:
        last_chunk = read_blob(file.document)
        parts = composites.get_parts(state, file.document, len(last_chunk))
    start_byte, _, start_line, _ = Document.decode(last_chunk).spans[-1].tolist()

    context_start = max(start_byte - CONTEXT_BYTES, 0)  # A secret may begin before the last passage.
    context = composites.read_tail(composites.get_parts(state, file.text, text_size), context_start, read_blob) + suffix
    blanked_context = blank_secrets(context)
    tail, blanked_tail = context[start_byte - context_start :], blanked_context[start_byte - context_start :]
    masked_tail = render_blanked(blanked_tail)
    _, outline = parse_outline(name, masked_tail.decode(), masked_tail)
    spans = passages.cut(tail, outline)
    offsets = np.array([start_byte, start_byte, start_line - 1, start_line - 1], np.uint32)

    def encode_chunk(start: int, end: int, names: list[str]) -> bytes:
        chunk = Document.of(blanked_tail, spans[start:end], names)
        return chunk._replace(spans=chunk.spans + offsets).encode(first_passage=shared_passages + start)

    shared_passages = file.passages - 1
    final_count = len(spans) - 1
    if final_count:
        parts = composites.extend_parts(parts, encode_chunk(0, final_count, outline.names), read_blob, stager)
    last_part = composites.stage_part(encode_chunk(final_count, len(spans), outline.names), stager)
    return DocumentExtension(
        composite=Composite((*parts, last_part), file.document, shared_passages),
        passage_count=shared_passages + len(spans),
        topics=_extend_topics(file.topics, outline.names),
        secret_free=file.secret_free and blanked_context is context,
    )


def _extend_topics(topics: str, names: list[str]) -> str:
    if topics.endswith("…"):  # It is already cut to its limit.
        return topics
    earlier_names = topics.split(", ") if topics else []
    return format_topics([*earlier_names, *(name for name in names if name not in topics)])
