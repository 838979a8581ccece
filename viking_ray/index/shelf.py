"""Built segments in the machine's disk cache, so that a start need not read and sort every document again.

Invariant: nothing here is trusted to be current. A saved row is only a digest of all that it was built from, and comes
to life only for a row of the tree with that digest. Its vectors are then checked against the log. So a file that is
stale, or that another account, model, sharding or release left, gives fewer rows, and never a wrong one.
"""

import hashlib
import io
import threading
from collections.abc import Iterable, Iterator
from contextlib import suppress

import numpy as np

from viking_ray.allocator import give_back_memory
from viking_ray.errors import Damaged, VikingError
from viking_ray.index.postings import Array
from viking_ray.index.segment import Row, Segment
from viking_ray.store.account import Account

_HEAD = 8  # A file is the length of its sealed digests, those, and its sealed arrays.


class Shelf:
    def __init__(self, account: Account, table: str) -> None:
        self._objects, self._place = account.objects, f"{account.folder}/cache/"  # Its files are encrypted for this.
        self._prefix = f"segment-{hashlib.sha256(f'{account.folder}/{table}'.encode()).hexdigest()[:16]}-"
        self.mine: set[str] = set()  # Those to discard once they are superseded.
        self._writer = threading.Thread()

    def names(self) -> list[str]:
        return self._objects.cache.names(self._prefix)

    def take(self, wanted: dict[bytes, Row]) -> Iterator[Segment]:
        """Saved segments for rows, by their digests. It removes from `wanted` the rows that it has found."""
        heads = {}
        for name in self.names() if wanted else ():
            with suppress(VikingError):
                heads[name] = self._read(name, digests=True)[0].tolist()
        for name in sorted(heads, key=lambda name: -sum(digest in wanted for digest in heads[name])):
            if 8 * sum(digest in wanted for digest in heads[name]) > len(heads[name]):
                with suppress(VikingError):
                    arrays = self._read(name, digests=False)
                    self.mine.add(name)
                    yield Segment.restore([wanted.pop(digest, None) for digest in arrays[0].tolist()], arrays)

    def keep(self, segments: Iterable[Segment]) -> None:
        """Have these saved in the background, in place of those that were before."""
        large = {self._prefix + self._objects.alias(each.name): each for each in segments if each.large}
        if large.keys() != self.mine and not self._writer.is_alive():
            # Vectors may arrive meanwhile. A row is saved as having those that it has now.
            new = {name: large[name].arrays() for name in large.keys() - self.mine}
            self._writer = threading.Thread(target=self._write, args=(new, self.mine - large.keys()))
            self.mine = set(large)
            self._writer.start()

    def _write(self, new: dict[str, list[Array]], superseded: set[str]) -> None:
        with suppress(VikingError):
            for name in new.keys() - self.names():
                if not threading.main_thread().is_alive():  # The program is ending.
                    return
                head = self._frame(new[name][:1], name, _HEAD)
                body = self._frame(new.pop(name), name, _HEAD + len(head))
                self._objects.cache.put(name, b"".join([len(head).to_bytes(_HEAD), head, body]))
                del body
            for name in superseded:
                self._objects.cache.discard(name)
        give_back_memory()

    def _read(self, name: str, digests: bool) -> list[Array]:
        cache = self._objects.cache
        middle = _HEAD + int.from_bytes(cache.get(name, 0, _HEAD) or b"") % 2**24  # Bounded, since it is unchecked.
        start, end = (_HEAD, middle) if digests else (middle, None)
        try:
            data = self._objects.unseal(cache.get(name, start, end) or b"", self._place + name, start)
        except Damaged:
            cache.discard(name)
            raise
        stream, arrays = io.BytesIO(data), []
        while stream.tell() < len(data):
            arrays.append(np.load(stream))
        return arrays

    def _frame(self, arrays: list[Array], name: str, at: int) -> bytes:
        stream = io.BytesIO()
        for array in arrays:
            np.save(stream, array)
        return self._objects.seal(stream.getvalue(), self._place + name, at)
