"""Finding the intact frames of a damaged object, whose offsets may be lost."""

import errno
import re
from collections.abc import Iterator
from contextlib import suppress
from typing import NamedTuple

from viking_ray.errors import Damaged, Unavailable
from viking_ray.store import cipher
from viking_ray.store.objects import MAGIC, VERSION, Objects

MAX_GAP_BYTES = 8  # After a frame: a length prefix, a record's trailer, or part of one.
MAX_FALSE_HEADERS = 3  # Within one frame, whose data may contain the header's bytes by chance.


class Frame(NamedTuple):
    start: int
    end: int
    data: bytes  # Decrypted and decompressed.


def read_object(objects: Objects, name: str) -> bytes:
    """Empty if the object is missing, or if the disk cannot read it."""
    try:
        return objects.get(name) or b""
    except Unavailable as error:
        if objects.local and getattr(error.__cause__, "errno", None) == errno.EIO:
            return b""
        raise


def scan_frames(objects: Objects, name: str, stored: bytes) -> Iterator[Frame]:
    """Each frame in `stored`, the bytes of the object `name`, that passes its checksum or its authentication."""
    header = cipher.MAGIC if objects.key else MAGIC + bytes([VERSION])
    offsets = [match.start() for match in re.finditer(re.escape(header), stored)] + [len(stored)]
    previous_end = 0
    for index, start in enumerate(offsets[:-1]):
        if start < previous_end:
            continue
        next_offsets = offsets[index + 1 : index + 2 + MAX_FALSE_HEADERS]
        for end in (offset - gap for offset in next_offsets for gap in range(MAX_GAP_BYTES + 1)):
            with suppress(Damaged):
                data = objects.unseal(stored[start:end], name, start)
                previous_end = end
                yield Frame(start, end, data)
                break
