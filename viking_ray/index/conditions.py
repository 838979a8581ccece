"""Which rows a query may return. A scope, a filter and a time range all become one mask, applied before ranking."""

import numpy as np
from msgspec import Struct

from viking_ray.index.postings import Array
from viking_ray.index.segment import Segment
from viking_ray.uris import Path


class Condition(Struct, frozen=True):
    def mask(self, segment: Segment) -> Array:
        raise NotImplementedError


class All(Condition, frozen=True):
    parts: tuple[Condition, ...] = ()

    def mask(self, segment: Segment) -> Array:
        mask = np.ones(len(segment.rows), bool)
        for part in self.parts:
            mask &= part.mask(segment)
        return mask


class Not(Condition, frozen=True):
    part: Condition

    def mask(self, segment: Segment) -> Array:
        return ~self.part.mask(segment)


class Either(Condition, frozen=True):
    parts: tuple[Condition, ...]

    def mask(self, segment: Segment) -> Array:
        return ~All(tuple(map(Not, self.parts))).mask(segment)


class Under(Condition, frozen=True):
    """The path itself, and what lies at most `depth` levels below it; with -1, everything below."""

    root: Path
    depth: int = -1

    def mask(self, segment: Segment) -> Array:
        mask, rows = np.zeros(len(segment.rows), bool), segment.under(self.root)
        mask[rows] = self.depth < 0 or segment.depths[rows] <= len(self.root) + self.depth
        return mask


class Labelled(Condition, frozen=True):
    field: str  # tags, tag_keys or context_type
    value: str

    def mask(self, segment: Segment) -> Array:
        mask = np.zeros(len(segment.rows), bool)
        mask[segment.labelled.get((self.field, self.value), [])] = True
        return mask


class Between(Condition, frozen=True):
    field: str  # size, created_at or updated_at
    low: float
    high: float

    def mask(self, segment: Segment) -> Array:
        mask = (segment.column(self.field) >= self.low) & (segment.column(self.field) <= self.high)
        if self.field != "size":  # A memory or a transcript is selected by the times of its messages.
            row_indexes, starts, ends = segment.periods
            mask[row_indexes] = False
            mask[row_indexes[(ends >= self.low) & (starts <= self.high)]] = True
        return mask


ALWAYS, NEVER = All(), Either(())
