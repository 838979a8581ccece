"""How a process with no copy of the tree reaches the store."""

import uuid
from functools import cache
from typing import NamedTuple

from pydantic import SecretBytes

from viking_ray.errors import FailedPrecondition
from viking_ray.store.blobs import Blobs
from viking_ray.store.objects import ID, Objects


class Reach(NamedTuple):
    url: str
    id: bytes | None
    key: SecretBytes | None
    outage_timeout_seconds: float = 0

    @classmethod
    def of(cls, objects: Objects) -> "Reach":
        return cls(objects.url, objects.get(ID), objects.key, objects.outage_timeout_seconds)

    @classmethod
    def mark(cls, objects: Objects) -> "Reach":
        if not objects.read_only and objects.get(ID) is None:
            objects.create(ID, objects.seal(uuid.uuid4().bytes, ID))
        return cls.of(objects)

    def blobs(self) -> Blobs:
        return _open(self)


@cache
def _open(reach: Reach) -> Blobs:
    objects = Objects(reach.url, read_only=True, key=reach.key)
    objects.outage_timeout_seconds = reach.outage_timeout_seconds
    if objects.get(ID) != reach.id:
        raise FailedPrecondition(
            f"A machine of the cluster does not see the store at {reach.url}. Put it on a shared mount or on S3."
        )
    return Blobs(objects)
