"""The floor: the newest published checkpoint. A vacuum may erase the records up to it.

Invariant: nothing is erased until ERASE_SECONDS after the floor that allows it was published. So a reading of the floor
holds for TRUST_SECONDS, whatever any process's settings. Each process times its own wait; no two clocks are compared.

Floors are numbered, made with put-if-absent and never erased, so the newest is found without a listing.
"""

import re
import time
from typing import NamedTuple

from msgspec import Struct, msgpack

from viking_ray.store.objects import Objects, damaged
from viking_ray.store.state import birth

TRUST_SECONDS, ERASE_SECONDS = 2.0, 3.0
LENGTH_BYTES = 4  # Before each frame of a checkpoint.
_OURS = re.compile("[0-9]{20}|[0-9]+-[0-9a-f]{16}m?|[0-9a-f]{32}")  # Nothing with another name is ever erased.


class Floor(Struct, frozen=True):
    index: int = 0
    number: int = 0  # Of the last record that its checkpoint holds.
    weight: int = 0
    time: float = 0


class Keep(Struct, frozen=True):
    """A checkpoint's first frame. What it does not keep, no later state can refer to."""

    number: int = 0
    used: frozenset[str] = frozenset()
    closed: frozenset[str] = frozenset()
    fence: int = 0

    def erases(self, name: str) -> bool:
        _, _, folder, own = name.split("/")
        if name in self.used or folder == "floors" or not _OURS.fullmatch(own):
            return False
        if folder == "packs":
            return name in self.closed or birth(name) < self.fence
        return own.isdecimal() and int(own) < self.number + (folder == "log")


class _Reading(NamedTuple):
    floor: Floor
    began: tuple[float, float]


class Floors:
    def __init__(self, objects: Objects, folder: str) -> None:
        self.objects, self.folder = objects, folder
        self._reading = _Reading(Floor(), (-float("inf"),) * 2)

    def recent(self) -> Floor:
        """No record above this one has been erased yet."""
        floor, began = self._reading
        trusted = all(abs(now - then) < TRUST_SECONDS for now, then in zip(_clocks(), began, strict=True))
        return floor if trusted else self.read()

    def read(self) -> Floor:
        """One request if there is no new floor. Otherwise it doubles its step, and starts again when it overshoots."""
        began, floor, step = _clocks(), self._reading.floor, 1
        while (found := self.at(floor.index + step)) or step > 1:
            floor, step = (found, 2 * step) if found else (floor, 1)
        self._reading = _Reading(floor, began)
        return floor

    def at(self, index: int) -> Floor | None:
        data = self.objects.get(name := self.name(index))
        return None if data is None else msgpack.decode(self.objects.unseal(data, name), type=Floor)

    def publish(self, number: int, weight: int) -> None:
        """Unless a later checkpoint has been."""
        while (floor := self.read()).number < number:
            new = Floor(floor.index + 1, number, weight, time.time())
            self.objects.create(name := self.name(new.index), self.objects.seal(msgpack.encode(new), name))

    def checkpoint_name(self, number: int) -> str:
        return f"{self.folder}/checkpoints/{number:020}"

    def keep(self, floor: Floor | None = None) -> tuple[Floor, Keep]:
        """What this floor keeps, by default the newest. If its checkpoint has been erased, what the newest keeps."""
        floor = floor or self.read()
        while floor.index:
            length = self.objects.get(name := self.checkpoint_name(floor.number), 0, LENGTH_BYTES)
            end = LENGTH_BYTES + max(int.from_bytes(length or b"", "little"), 1)
            if length is not None and (frame := self.objects.get(name, LENGTH_BYTES, end)) is not None:
                return floor, msgpack.decode(self.objects.unseal(frame, name, LENGTH_BYTES), type=Keep)
            floor = self.after(floor)
        return floor, Keep()

    def after(self, floor: Floor) -> Floor:
        """The newer floor that explains why this one's checkpoint is missing."""
        if (newest := self.read()).index <= floor.index:
            raise damaged(self.checkpoint_name(floor.number), "is missing")
        return newest

    def name(self, index: int) -> str:
        return f"{self.folder}/floors/{index:020}"


def _clocks() -> tuple[float, float]:
    """Both, since the monotonic one stands still while a machine sleeps, and the other may be set back."""
    return time.monotonic(), time.time()
