"""Extending a blob without storing its earlier bytes again.

A composite's parts shrink geometrically from first to last: a new part is merged into the one before it until that
one is more than twice as large. So a blob of n bytes has O(log n) parts, and each byte is rewritten O(log n) times.
"""

import hashlib
from collections.abc import Callable, Sequence

from viking_ray.store.blobs import Stager
from viking_ray.store.records import BlobPart
from viking_ray.store.state import State

ReadBlob = Callable[[bytes], bytes]
MERGE_RATIO = 2


def get_parts(state: State, key: bytes, size: int) -> tuple[BlobPart, ...]:
    """The parts of the blob `key`, which has `size` bytes. A stored blob is its own only part."""
    composite = state.blobs.get_composite(key)
    return composite.parts if composite else (BlobPart(key, size),)


def stage_part(data: bytes, stager: Stager) -> BlobPart:
    # Not SHA-256: a part's key must never be that of a file's content, which may be a composite itself.
    key = hashlib.blake2b(data, digest_size=32).digest()
    stager.add(key, data)
    return BlobPart(key, len(data))


def extend_parts(parts: Sequence[BlobPart], data: bytes, read_blob: ReadBlob, stager: Stager) -> tuple[BlobPart, ...]:
    """The parts of a blob that is `parts` followed by `data`. The one new part is staged."""
    kept_parts = list(parts)
    while kept_parts and kept_parts[-1].size <= MERGE_RATIO * len(data):
        data = read_blob(kept_parts.pop().key) + data
    return (*kept_parts, stage_part(data, stager))


def read_tail(parts: Sequence[BlobPart], start: int, read_blob: ReadBlob) -> bytes:
    """A blob's bytes from offset `start` on. The parts that end before it are not read."""
    pieces = []
    offset = 0
    for part in parts:
        if offset + part.size > start:
            pieces.append(read_blob(part.key)[max(start - offset, 0) :])
        offset += part.size
    return b"".join(pieces)
