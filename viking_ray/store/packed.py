"""The two maps that have several entries for each file, kept as bytes. As objects they would be far larger.

A map is immutable, and split by the end of the key into buckets. A bucket is its rows end to end: the key, the value's
length, and the value in MessagePack. Keys are hashes, so one is found in a bucket only where its row begins.
"""

from collections.abc import Iterator, Mapping
from typing import Any, ClassVar, Generic, Self, TypeVar

from msgspec import msgpack
from rpds import HashTrieMap

from viking_ray.store.records import TAG_BYTES, BlobAddress, Composite, Location, PutVectors

V = TypeVar("V")
S = TypeVar("S")
_LENGTH = 3
_MSGPACK_MAP_HEADERS = range(0x80, 0x90)


class Packed(Mapping[bytes, V], Generic[V, S]):
    """`V` is the type that a lookup returns, and `S` the type that is stored."""

    key_bytes: ClassVar[int]

    def __init__(self, buckets: Mapping[int, bytes] | None = None) -> None:
        self.buckets = HashTrieMap.convert(buckets or {})

    def __getitem__(self, key: bytes) -> V:
        if (value := self.get(key)) is None:
            raise KeyError(key)
        return value

    def __contains__(self, key: Any) -> bool:
        return self._row(key)[2] > 0

    def __iter__(self) -> Iterator[bytes]:
        return (key for key, _ in self._rows())

    def __len__(self) -> int:
        return sum(1 for _ in self._rows())

    def get(self, key: bytes, default: Any = None) -> Any:
        bucket, start, end = self._row(key)
        return self._decode(key, bucket[start + self.key_bytes + _LENGTH : end]) if end else default

    def insert(self, key: bytes, value: S) -> Self:
        assert len(key) == self.key_bytes
        (bucket, start, end), encoded = self._row(key), self._encode(value)
        row = key + len(encoded).to_bytes(_LENGTH) + encoded
        return type(self)(self.buckets.insert(_bucket(key), bucket[:start] + row + bucket[end:]))

    def discard(self, key: bytes) -> Self:
        bucket, start, end = self._row(key)
        if rest := bucket[:start] + bucket[end:]:
            return type(self)(self.buckets.insert(_bucket(key), rest)) if end else self
        return type(self)(self.buckets.discard(_bucket(key)))

    def _row(self, key: bytes) -> tuple[bytes, int, int]:
        bucket = self.buckets.get(_bucket(key), b"")
        start = bucket.find(key) if len(key) == self.key_bytes else -1
        return (bucket, start, self._end(bucket, start)) if start >= 0 else (bucket, 0, 0)

    def _end(self, bucket: bytes, start: int) -> int:
        value = start + self.key_bytes + _LENGTH
        return value + int.from_bytes(bucket[value - _LENGTH : value])

    def _rows(self) -> Iterator[tuple[bytes, bytes]]:
        for bucket in self.buckets.values():
            end = 0
            while (start := end) < len(bucket):
                end = self._end(bucket, start)
                yield bucket[start : start + self.key_bytes], bucket[start + self.key_bytes + _LENGTH : end]

    def _encode(self, value: S) -> bytes:
        return msgpack.encode(value)

    def _decode(self, key: bytes, value: bytes) -> V:
        raise NotImplementedError


class Locations(Packed[BlobAddress, Location | Composite]):
    """The address of every blob. A composite is dropped no later than its parts, so its lookup cannot fail."""

    key_bytes = 32
    _location_decoder = msgpack.Decoder(Location)
    _composite_decoder = msgpack.Decoder(Composite)

    def entries(self) -> Iterator[tuple[bytes, Location]]:
        """The blobs that lie in an object. Composites are left out."""
        for key, value in self._rows():
            stored = self._decode_stored(value)
            if isinstance(stored, Location):
                yield key, stored

    def iterate_composites(self) -> Iterator[tuple[bytes, Composite]]:
        for key, value in self._rows():
            stored = self._decode_stored(value)
            if isinstance(stored, Composite):
                yield key, stored

    def get_composite(self, key: bytes) -> Composite | None:
        stored = self._get_stored(key)
        return stored if isinstance(stored, Composite) else None

    def get_part_keys(self, key: bytes) -> list[bytes]:
        """The keys of the stored blobs that hold this blob's bytes: its own, unless it is a composite."""
        composite = self.get_composite(key)
        return [part.key for part in composite.parts] if composite else [key]

    def _decode_stored(self, value: bytes) -> Location | Composite:
        """A location is encoded as an array, and a composite as a map."""
        decoder = self._composite_decoder if value[0] in _MSGPACK_MAP_HEADERS else self._location_decoder
        return decoder.decode(value)

    def _get_stored(self, key: bytes) -> Any:
        bucket, start, end = self._row(key)
        return self._decode_stored(bucket[start + self.key_bytes + _LENGTH : end]) if end else None

    def _decode(self, key: bytes, value: bytes) -> BlobAddress:
        stored = self._decode_stored(value)
        if isinstance(stored, Location):
            return stored
        return tuple(self._get_stored(part.key) for part in stored.parts)


class Runs(Packed[tuple[PutVectors, ...], tuple[PutVectors, ...]]):
    key_bytes = TAG_BYTES + 32

    def _encode(self, value: tuple[PutVectors, ...]) -> bytes:
        return msgpack.encode([(run.start, run.end, run.blob, run.width) for run in value])

    def _decode(self, key: bytes, value: bytes) -> tuple[PutVectors, ...]:
        return tuple([PutVectors(key, *run) for run in msgpack.decode(value)])


def _bucket(key: bytes) -> int:
    return int.from_bytes(key[-2:]) >> 2
