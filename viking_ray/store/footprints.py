"""Which searches a record can affect, told from its ops without applying them."""

import math
from collections.abc import Sequence
from typing import NamedTuple

from viking_ray import uris
from viking_ray.store import records as op
from viking_ray.uris import Path

_STORING = {op.PutBlob, op.ClosePack}
_AT_A_PATH = {op.PutFile, op.PutDirectory, op.Remove, op.PutSummary}
_KEEPING_BOOKS = {op.PutDescription, op.PutFailure, op.AddUsage, op.PutHold, op.PutWatch, op.DropWatch, op.PutTask}
_KEEPING_BOOKS |= {op.Act, op.PutSecrets, op.DropSecrets}  # Not a user's ops: a search must see a revoked key.
_KEEPING_BOOKS |= {op.PutSession, op.PutMessage, op.PutExtraction, op.DropExtraction, op.PutForgotten}
_KNOWN = _STORING | _AT_A_PATH | _KEEPING_BOOKS | {op.PutVectors, op.PutCuts}  # Any other may affect every search.


class Footprint(NamedTuple):
    number: int  # Of the record.
    work: float  # To apply it: its ops and its new passages. A removal may be of any size.
    subtrees: list[Path]
    vectors: bool  # They are keyed by content, so they may be for any entry that lacks some.
    cuts: bool

    @classmethod
    def of(cls, record: op.Record) -> "Footprint":
        subtrees: list[Path] = []
        kinds: set[type] = set()
        for change in record.changes:
            kinds |= (own := set(map(type, change.ops)))
            if not own <= _KNOWN or own <= _STORING:  # Blobs that come alone are being moved by a vacuum.
                subtrees.append(())
            elif own & _AT_A_PATH:
                paths = [each.path for each in change.ops if type(each) in _AT_A_PATH]  # type: ignore[union-attr]
                subtrees.append(_shared(min(paths), max(paths)))
        ops = [each for change in record.changes for each in change.ops]
        work = len(ops) + sum(each.file.passages for each in ops if type(each) is op.PutFile)
        return cls(
            record.number,
            math.inf if op.Remove in kinds else work,
            subtrees,
            op.PutVectors in kinds,
            op.PutCuts in kinds,
        )

    def overlaps(self, scopes: Sequence[Path]) -> bool:
        return any(uris.within(own, scope) or uris.within(scope, own) for own in self.subtrees for scope in scopes)


def _shared(first: Path, last: Path) -> Path:
    return first if uris.within(last, first) else _shared(first[:-1], last)
