"""Blobs: sealed one by one and laid end to end in an object, so that one range read fetches any of them."""

import hashlib
import secrets
import threading
import time
from collections import defaultdict
from collections.abc import Callable, Container, Iterable, Iterator, Mapping
from contextlib import suppress

from cachetools import FIFOCache, LRUCache, cached
from msgspec import Struct

from viking_ray.errors import Damaged, FailedPrecondition, VikingError
from viking_ray.limits import MIB
from viking_ray.store.failures import Erased
from viking_ray.store.floors import Floors
from viking_ray.store.objects import Objects, checksum_of, damaged, seal
from viking_ray.store.records import BlobAddress, Location, PutBlob

PACK_BYTES = 32 * MIB
INLINE_BYTES = MIB // 4
BLOCK_BYTES = MIB
UNCACHE_SECONDS = 600


def key_of(data: bytes) -> bytes:
    return hashlib.sha256(data).digest()


NO_TEXT = key_of(b"")


class Blobs:
    """Reads blobs. A location's bytes never change, so no cache can be stale.

    A remote object is fetched in aligned blocks. The last few stay in memory, and those of packs in the disk cache.
    """

    def __init__(self, objects: Objects) -> None:
        self.objects = objects
        self._kept = FIFOCache[bytes | Location, bytes](256 * MIB, getsizeof=lambda data: len(data) + 200)
        self._keeping = threading.Lock()  # A read changes nothing in a FIFO, and needs no lock.
        blocks = LRUCache[object, bytes](16 * MIB, getsizeof=lambda data: len(data) + 200)
        self._recent = cached(blocks, condition=threading.Condition())(self._fetch)
        self._uncached: dict[str, float] = {}

    def cached(self, blob: bytes | BlobAddress, locations: Mapping[bytes, BlobAddress] = {}) -> bytes:
        """By location, or by key. Finding a key's location takes longer than finding its blob here."""
        if isinstance(blob, tuple):  # Its parts are cached.
            return self.read(blob)
        try:
            return self._kept[blob]
        except KeyError:
            data = self.read(locations[blob] if isinstance(blob, bytes) else blob)
        with self._keeping, suppress(ValueError):  # It is larger than the cache.
            self._kept[blob] = data
        return data

    def read(self, location: BlobAddress) -> bytes:
        if isinstance(location, tuple):  # The parts are cached, since the versions of a growing file share them.
            return b"".join(self.cached(part) for part in location)
        name, start, end = location.object, location.start, location.end
        if not self.objects.local:
            blocks = range(start // BLOCK_BYTES, (end - 1) // BLOCK_BYTES + 1)
            with suppress(Damaged, FailedPrecondition):  # A damaged version looks like a later one.
                return self.opened(b"".join(self._part(location, block) for block in blocks), location)
            self._recent.cache_clear()
            for block in blocks:
                self.objects.cache.discard(_block_name(name, block))
        return self.checked(self.objects.get(name, start, end), location)

    def frames(self, name: str, blobs: Iterable[tuple[bytes, Location]]) -> Iterator[tuple[bytes, bytes]]:
        """Some blobs of one object, sealed but not encrypted, for one request."""
        whole = self.objects.get(name)
        for key, location in blobs:
            self.checked(frame := whole and whole[location.start : location.end], location)
            yield key, self.objects.decrypt(frame or b"", name, location.start)

    def uncache_erased(self, floors: Floors) -> None:
        with suppress(VikingError):  # The next floor brings another try.
            prefix = f"{floors.folder}/packs/".replace("/", "+")
            if not self.objects.local and (names := self.objects.cache.names(prefix)):
                _, keep = floors.keep()
                for name in names:
                    if keep.erases(name.rpartition("+")[0].replace("+", "/")):
                        self.objects.cache.discard(name)

    def checked(self, frame: bytes | None, location: Location) -> bytes:
        """Tells damage from the work of a vacuum."""
        try:
            return self.opened(frame, location)
        except Damaged:
            if Floors(self.objects, _folder_of(location.object)).keep()[1].erases(location.object):
                raise Erased("A vacuum moved what this request was reading. Retry it.") from None
            raise

    def opened(self, frame: bytes | None, location: Location) -> bytes:
        if frame is None:
            raise damaged(location.object, "is missing")
        if location.checksum not in (0, checksum_of(frame)):
            raise damaged(location.object, "fails its checksum")
        return self.objects.unseal(frame, location.object, location.start)

    def _part(self, location: Location, block: int) -> bytes:
        name, first = location.object, block * BLOCK_BYTES
        start, end = max(location.start - first, 0), min(location.end - first, BLOCK_BYTES)
        return self.objects.cache.get(_block_name(name, block), start, end) or self._recent(name, block)[start:end]

    def _fetch(self, name: str, block: int) -> bytes:
        data = self.objects.get(name, block * BLOCK_BYTES, (block + 1) * BLOCK_BYTES)
        if data and not in_log(name):
            self.objects.cache.put(_block_name(name, block), data)
            folder, now = _folder_of(name), time.monotonic()
            if now - self._uncached.setdefault(folder, now) > UNCACHE_SECONDS:  # This machine may follow no log.
                self._uncached[folder] = now
                self.uncache_erased(Floors(self.objects, folder))
        return data or b""


def in_log(name: str) -> bool:
    return name.split("/")[2] == "log"


def by_object(blobs: Iterable[tuple[bytes, Location]]) -> dict[str, list[tuple[bytes, Location]]]:
    """In the order in which they were written, so that what is read together stays together."""
    found = defaultdict(list)
    for blob in blobs:
        found[blob[1].object].append(blob)
    return {name: sorted(found[name], key=lambda blob: blob[1].start) for name in sorted(found)}


def _folder_of(name: str) -> str:
    return name.rsplit("/", 2)[0]


def _block_name(name: str, block: int) -> str:
    return f"{name}/{block}".replace("/", "+")


class Pack:
    """An object in the making."""

    def __init__(self, name: str, encrypt: Callable[[bytes, str, int], bytes] = lambda frame, *_: frame) -> None:
        self.name, self.data, self._encrypt = name, bytearray(), encrypt

    def add(self, frame: bytes) -> Location:
        frame = self._encrypt(frame, self.name, len(self.data))
        self.data += frame
        checksum = checksum_of(frame) if in_log(self.name) else 0
        return Location(self.name, len(self.data) - len(frame), len(self.data), checksum)


class Staged(Struct):
    """The blobs that a change brings: some already in packs, and a few small ones to ride in its record."""

    packed: list[PutBlob] = []
    inline: dict[bytes, bytes] = {}


class Stager:
    """Writes blobs to packs ahead of a commit, so that no lock is held while large contents are stored."""

    def __init__(
        self, objects: Objects, account: str, stored: Container[bytes], suffix: str = "", fence: int = 0
    ) -> None:
        """`fence` is the account's. It is in the future if a vacuum ran while its clock was ahead."""
        self._objects, self._account, self._stored, self._suffix = objects, account, stored, suffix
        self._fence = fence
        self.pack_names: list[str] = []  # Of every pack that it has written or tried to write.
        self._packed: dict[bytes, PutBlob] = {}
        self._frames: dict[bytes, bytes] = {}
        self._size = 0

    def add(self, key: bytes, data: bytes) -> None:
        if key not in self._stored and key not in self._packed and key not in self._frames:
            self.add_frame(key, seal(data))

    def add_frame(self, key: bytes, frame: bytes) -> None:
        self._frames[key] = frame
        self._size += len(frame)
        if self._size >= PACK_BYTES:
            self._flush()

    def finish(self, inline_bytes: int = INLINE_BYTES) -> Staged:
        if self._size > inline_bytes:
            self._flush()
        return Staged(list(self._packed.values()), self._frames)

    def _flush(self) -> None:
        timestamp = max(int(time.time()), self._fence)  # A pack with an earlier one cannot be committed.
        name = f"{self._objects.folder(self._account)}/packs/{timestamp}-{secrets.token_hex(8)}{self._suffix}"
        self.pack_names.append(name)
        pack = Pack(name, self._objects.encrypt)
        self._packed |= {key: PutBlob(key, pack.add(frame)) for key, frame in self._frames.items()}
        self._objects.create(pack.name, bytes(pack.data))
        self._frames, self._size = {}, 0
