"""The passage vectors of one segment: scanned exactly by usearch's kernels, or searched in two passes.

The first pass compares one bit for each dimension: on which side of the segment's mean a vector lies. usearch ranks
what gets through. Unlike a graph, bits take any mask, an eighth more memory, and next to no time to build.
"""

from copy import copy
from functools import cache
from typing import Any

import numkong
import numpy as np

from viking_ray.index.postings import Array

NEAR = 400  # How many passages of a segment get through the first pass.
_PACKED_PASSAGES = 20_000
_CHUNK = 2048


class Vectors:
    def __init__(self, values: Array) -> None:
        self.values = values
        self.scales = inverse_norms(values)  # Zero while the vector is missing.
        self._packed: numkong.PackedMatrix | None = None
        self._mean, self._averaged = np.zeros(0), 0
        self._signs = np.zeros((0, 0), np.uint64)  # By 64 dimensions, then by passage.
        self._sign(np.arange(0))

    def copy(self) -> "Vectors":
        twin = copy(self)
        twin.values, twin.scales, twin._signs = self.values.copy(), self.scales.copy(), self._signs.copy()
        return twin

    def put(self, passages: Array, values: Array) -> None:
        if not self.values.shape[1]:
            self.values = np.zeros((len(self.scales), values.shape[1]), np.int8)
        self.values[passages], self.scales[passages], self._packed = values, inverse_norms(values), None
        self._sign(passages)

    def cosines(self, queries: Array, passages: Array | slice) -> Array:
        """Each is multiplied by its query's length."""
        scales = self.scales[passages]
        if not self.values.shape[1] or not queries.shape[1] or not len(scales):
            return np.zeros((len(queries), len(scales)), np.float32)
        if isinstance(passages, slice) and 4 * len(scales) > len(self.scales) < _PACKED_PASSAGES:
            # Laid out for the kernel, all of a small segment is scanned faster than a quarter of it in place.
            if self._packed is None:
                self._packed = numkong.dots_pack(self.values, dtype="int8")
            dots = np.asarray(numkong.dots_packed(queries, self._packed))[:, passages]
        else:
            values = self.values[passages] if isinstance(passages, slice) else self.values.take(passages, axis=0)
            dots = np.asarray(numkong.cdist(queries, values, metric="dot", out_dtype="float32"))
        cosines = dots.astype(np.float32, copy=False)
        cosines *= scales
        return cosines

    def nearest(self, query: Array, passages: slice, mask: Array | None) -> tuple[Array, Array]:
        """Very likely the nearest of the passages that the mask allows, and their cosines, the best first."""
        if not query.any():
            return np.arange(0), np.zeros(0, np.float32)
        allowed = self.scales[passages] > 0 if mask is None else (self.scales[passages] > 0) & mask[passages]
        if np.count_nonzero(allowed) > NEAR:
            distances = self._distances(query, passages, allowed)
            allowed = distances <= np.partition(distances, NEAR)[NEAR]
        if not len(near := np.flatnonzero(allowed) + passages.start):
            return near, np.zeros(0, np.float32)
        found = _usearch().search(
            self.values.take(near, axis=0), query, min(len(near), NEAR // 4), "cos", exact=True, threads=1
        )
        return near[found.keys], 1 - found.distances

    def _distances(self, query: Array, passages: slice, allowed: Array) -> Array:
        # What all the vectors share tells none from another, and the query's weak dimensions add mostly noise.
        query = query - self._mean * (query @ self._mean)
        strength = np.abs(query)
        wanted, counted = _bits(np.array([query > 0, strength * len(query) >= 0.75 * strength.sum()]))
        distances, differing = np.multiply(~allowed, 2**15, dtype=np.uint16), np.empty(len(allowed), np.uint64)
        for signs, own, strong in zip(self._signs[:, passages], wanted, counted, strict=True):
            np.bitwise_xor(signs, own, out=differing)
            differing &= strong
            distances += np.bitwise_count(differing)
        return distances

    def _sign(self, passages: Array) -> None:
        """The mean is taken again, and every bit with it, whenever the vectors have doubled."""
        if (count := int(np.count_nonzero(self.scales))) <= NEAR:
            return
        if count >= 2 * self._averaged:
            passages, self._averaged = np.arange(len(self.scales)), count
            self._mean = np.einsum("i,ij->j", self.scales, self.values, dtype=np.float32) / np.float32(count)
            self._signs = np.zeros((len(_bits(self._mean > 0)), len(passages)), np.uint64)
        for start in range(0, len(passages), _CHUNK):
            some = passages[start : start + _CHUNK]
            self._signs[:, some] = _bits(self.values[some] * self.scales[some, None] > self._mean).T


@cache
def _usearch() -> Any:
    # usearch carries its own copy of the C++ library. Loaded first, it makes ONNX Runtime crash on import.
    import onnxruntime  # noqa: F401
    import usearch.index

    return usearch.index


def _bits(flags: Array) -> Array:
    packed = np.packbits(flags, axis=-1)
    padding = np.zeros((*packed.shape[:-1], -packed.shape[-1] % 8), np.uint8)
    return np.concatenate([packed, padding], axis=-1).view(np.uint64)


def inverse_norms(vectors: Array) -> Array:
    norms = np.sqrt(np.einsum("ij,ij->i", vectors, vectors, dtype=np.float32))
    return np.divide(1, norms, out=norms, where=norms > 0)
