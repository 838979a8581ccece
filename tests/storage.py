"""What the tests of the store share."""

import os
from contextlib import suppress

import zstandard

from viking_ray import requests
from viking_ray.catalog import arranging, reading, writing
from viking_ray.config import Upkeep as Schedule
from viking_ray.hosts import commit
from viking_ray.identity import Identity
from viking_ray.store.account import Account
from viking_ray.store.objects import MAGIC, Objects
from viking_ray.store.reach import Reach
from viking_ray.store.reserve import RESERVE
from viking_ray.upkeep.rounds import Upkeep

URI = "viking://resources/a.md"


def opened(url, read_only=False):
    Reach.mark(objects := Objects(str(url), read_only))
    return Account(objects, "default")


def write(account, text, mode="replace", key=None, uri=URI):
    request = requests.Write(uri=uri, content=text, mode=mode)
    return writing.write(account, key or os.urandom(8).hex(), Identity(), requests.Quota(), request)


def read(account, uri=URI):
    return reading.read(account, Identity(), requests.Read(uri=uri))


def remove(account, uri=URI, key=None):
    request = requests.Remove(uri=uri, recursive=True)
    return commit(account, key or os.urandom(8).hex(), arranging.rm, Identity(), request)


def upkeep(account):
    return Upkeep.alone(account, Schedule())


def files_in(folder):
    while True:
        with suppress(FileNotFoundError):  # A vacuum may be at work.
            paths = [path for path in folder.rglob("*") if path.is_file() and path.name != RESERVE]  # Only padding.
            return {str(path.relative_to(folder)): path.read_bytes() for path in paths}


def holding(objects, text):
    """The names of the objects that have this text in any frame, referred to or not."""

    def inflated(data):
        at = -1
        while (at := data.find(MAGIC + b"\1", at + 1)) >= 0:
            yield zstandard.ZstdDecompressor().decompressobj().decompress(data[at + 8 :])

    return [name for name, data in objects.items() if any(text.encode() in frame for frame in inflated(data))]


def holds(folder, text):
    return bool(holding(files_in(folder), text))
