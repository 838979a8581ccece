"""The stage that gives passages and directory summaries their vectors."""

from collections.abc import Callable, Sequence
from itertools import accumulate, pairwise
from typing import Any, NamedTuple

import numpy as np
from numpy.typing import NDArray

from viking_ray import summaries
from viking_ray.catalog.derived import document_of
from viking_ray.errors import Damaged, FailedPrecondition
from viking_ray.formats.convert import Unreadable, pictures
from viking_ray.models.choosing import check_width
from viking_ray.models.kinds import Embedder, Refused
from viking_ray.models.loading import quantise
from viking_ray.parsing.document import Document, decode_chunk_spans
from viking_ray.secret_scanner import CONTEXT_BYTES, blank_range, decode_blanked
from viking_ray.store.blobs import Blobs, Stager, key_of
from viking_ray.store.reach import Reach
from viking_ray.store.records import BlobAddress, PutVectors, UseModel
from viking_ray.store.tree import File, Node
from viking_ray.uris import Path
from viking_ray.work.pool import Pool
from viking_ray.work.stage import Piece, Stage, Work

SHORTEST = 60  # Characters. A text that is refused at this length is not refused for its length.


class Passages(NamedTuple):
    text: BlobAddress
    document: BlobAddress
    start: int
    end: int
    long: bool  # It will be asked for again and again.
    image: BlobAddress | None  # To stand for the first passage.
    secret_free: bool
    text_part_sizes: list[int]  # Empty unless the text is a composite.


class Embedding(Stage):
    activity = "embedding"

    def __init__(self, pool: Pool, wake: Callable[[], None], store: Reach, model: UseModel, batch_size: int) -> None:
        super().__init__(pool, wake)
        self.model, self.batch_size, self._store = model, batch_size, store

    def wanted(self, path: Path, node: Node) -> Work | None:
        if summaries.searchable(path, node):
            return Work(path, node, self.model.slot(document_of(node)), node.passages if isinstance(node, File) else 1)
        return None

    def done(self, work: Work) -> int:
        return self.state.embedded(work.key)

    def order(self, work: Work, done: int) -> int:
        """Directories, then each file's first passage, then the rest."""
        return isinstance(work.node, File) + (done > 0)

    def end_of_piece(self, work: Work, start: int) -> int:
        # A job of a few batches is over too soon for anyone to gain from first passages first.
        first_only = start == 0 and work.job > 32 * self.batch_size
        return min(work.size, start + (1 if first_only else 4 * self.batch_size))

    def call(self, batch: list[Piece]) -> tuple[Any, ...]:
        def source(node: Node, start: int, end: int) -> Passages | str:
            if not isinstance(node, File):
                return summaries.summarise(node).gist
            at = self.state.blobs
            image = at[node.content] if node.media == "image" and start == 0 else None
            text, document, is_long = at[node.text], at[node.document], node.passages > 100
            composite = at.get_composite(node.text) if isinstance(text, tuple) else None
            part_sizes = [part.size for part in composite.parts] if composite else []
            return Passages(text, document, start, end, is_long, image, node.secret_free, part_sizes)

        sources = [source(work.node, start, end) for work, start, end in batch]
        return embed, self._store, self.model, self.state.width(self.model), sources

    def result(self, piece: Piece, made: NDArray[np.int8], stager: Stager) -> PutVectors:
        stager.add(blob := key_of(values := made.tobytes()), values)
        return PutVectors(piece.work.key, piece.start, piece.end, blob, made.shape[1])


def embed(
    embedder: Embedder, store: Reach, model: UseModel, width: int | None, sources: list[Passages | str]
) -> list[NDArray[np.int8] | Exception]:
    if embedder.fingerprint != model.fingerprint:
        raise FailedPrecondition(f"This worker's {model.name} is not the store's. Give every machine the same files.")
    made = _embed(embedder, store.blobs(), sources)
    for vectors in made:
        check_width(model, width, 0 if isinstance(vectors, Exception) else vectors.shape[1])
    return made


def _embed(embedder: Embedder, blobs: Blobs, sources: list[Passages | str]) -> list[NDArray[np.int8] | Exception]:
    """Of a batch that is refused, each half is tried alone."""
    try:
        texts = [_texts(blobs, source) for source in sources]
        joined = [text for own in texts for text in own]
        vectors = embedder.embed(joined) if len(sources) > 1 else _shortening(embedder, joined)
        starts = list(accumulate(map(len, texts), initial=0))
        for start, source in zip(starts, sources, strict=False):
            if embedder.sees_images and isinstance(source, Passages) and source.image:
                vectors[start] = embedder.embed_images([pictures(blobs.read(source.image), "image")[0][1]])[0]
    except (Refused, Damaged, Unreadable) as error:
        if len(sources) == 1:
            return [Refused(str(error))]
        half = len(sources) // 2
        return _embed(embedder, blobs, sources[:half]) + _embed(embedder, blobs, sources[half:])
    quantised = quantise(vectors)
    return [quantised[start:end] for start, end in pairwise(starts)]


def _shortening(embedder: Embedder, texts: Sequence[str]) -> NDArray[np.float32]:
    """Endpoints do not say how long an input may be. One that is refused is cut in two, and its halves are added."""
    try:
        return embedder.embed(texts)
    except Refused:
        if len(texts) > 1:
            return np.vstack([_shortening(embedder, half) for half in _halves(texts)])
        if len(texts[0]) < SHORTEST:
            raise
        return np.sum([_shortening(embedder, [half]) for half in _halves(texts[0])], axis=0)


def _halves(whole: Any) -> tuple[Any, Any]:
    return whole[: len(whole) // 2], whole[len(whole) // 2 :]


def _texts(blobs: Blobs, source: Passages | str) -> list[str]:
    if isinstance(source, str):
        return [source]
    read = blobs.cached if source.long else blobs.read
    ranges = _read_ranges(read, source)
    text_offset, text = _read_text_from(read, source, ranges[0][0] - CONTEXT_BYTES)
    ranges = [(first - text_offset, last - text_offset) for first, last in ranges]
    if source.secret_free:
        return [text[first:last].decode() for first, last in ranges]
    offset = ranges[0][0]
    blanked = blank_range(text, offset, ranges[-1][1])
    return [decode_blanked(blanked[first - offset : last - offset]) for first, last in ranges]


def _read_ranges(read: Callable[[BlobAddress], bytes], source: Passages) -> list[tuple[int, int]]:
    """The passages' byte ranges. Of an appended document, only the last parts are decoded if they hold them all."""
    if isinstance(source.document, tuple):
        for first_part in reversed(range(1, len(source.document))):
            first_passage, spans = decode_chunk_spans(read(source.document[first_part:]))
            if first_passage <= source.start:
                return spans[source.start - first_passage : source.end - first_passage, :2].tolist()
    return Document.decode(read(source.document)).spans[source.start : source.end, :2].tolist()


def _read_text_from(read: Callable[[BlobAddress], bytes], source: Passages, start: int) -> tuple[int, bytes]:
    """An offset that is at most `start`, and the text from there on. Earlier parts of a composite are not read."""
    if not isinstance(source.text, tuple):
        return 0, read(source.text)
    offset, first_part = 0, 0
    for part_size in source.text_part_sizes[:-1]:
        if offset + part_size > start:
            break
        offset, first_part = offset + part_size, first_part + 1
    return offset, read(source.text[first_part:])
