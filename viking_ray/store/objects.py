"""Immutable objects at an fsspec URL. Every stored byte passes through `seal` and `unseal`.

In an encrypted store, a sealed frame is also encrypted once its place is known, under the key of its account.
"""

import hashlib
import os
import re
import struct
import time
import zlib
from collections.abc import Callable
from contextlib import suppress
from functools import cached_property, partial
from pathlib import Path
from typing import Any, TypeVar

import fsspec
import zstandard
from fsspec.implementations.local import LocalFileSystem
from pydantic import SecretBytes

from viking_ray import metrics, scratch
from viking_ray.errors import Damaged, FailedPrecondition, InvalidArgument, NotFound
from viking_ray.identity import ACCOUNT
from viking_ray.store import cipher, disk
from viking_ray.store.cache import DiskCache
from viking_ray.store.failures import Full, code_of, is_set_up, retrying
from viking_ray.store.reserve import Reserve

R = TypeVar("R")
ID = "id"  # Random bytes that tell this store from a folder at the same path on another machine.
PROBE = "probe"
ACCOUNT_MARKERS = "account-markers"  # The prefix of one empty object for each account. See heads.py.
INCOMPLETE = "incomplete"  # Exists while the store is being copied into.
MAGIC, VERSION = b"VKR", 1
NEEDS_KEY = "The store is encrypted. Give its key in an [encryption] section of the configuration (docs/encryption.md)."
_HEADER = struct.Struct("<3sBI")
# With more concurrency, s3fs puts a HEAD before each GET. Retries are ours alone, so that their time is bounded.
_S3 = {"max_concurrency": 1, "config_kwargs": {"retries": {"total_max_attempts": 1}, "max_pool_connections": 64}}


def seal(data: bytes) -> bytes:
    body = zstandard.compress(data, 3)
    return _HEADER.pack(MAGIC, VERSION, zlib.crc32(body)) + body


def checksum_of(frame: bytes) -> int:
    return _HEADER.unpack_from(frame.ljust(_HEADER.size, b"\0"))[2]


def unseal(frame: bytes, name: str) -> bytes:
    magic, version, checksum = _HEADER.unpack_from(frame.ljust(_HEADER.size, b"\0"))
    if magic == MAGIC and version > VERSION:
        raise FailedPrecondition(f"{name} has format {version}; this release reads {VERSION}. Upgrade viking-ray.")
    body = frame[_HEADER.size :]
    if (magic, version) != (MAGIC, VERSION) or not body or zlib.crc32(body) != checksum:
        raise damaged(name, "fails its checksum")
    return zstandard.decompress(body)


def damaged(name: str, how: str) -> Damaged:
    cure = "Restore a backup, or salvage what is intact with `viking-ray check --repair`."
    return Damaged(f"The stored object {name} {how}. {cure}", object=name)


class Objects:
    def __init__(self, url: str, read_only: bool = False, key: SecretBytes | None = None) -> None:
        options = _S3 if (s3 := url.startswith(("s3://", "s3a://"))) else {}
        if re.match("s3a?://[^/]*:.*@", url):
            raise InvalidArgument("A store's URL may hold no keys. Set AWS_ACCESS_KEY_ID and AWS_SECRET_ACCESS_KEY.")
        if re.match("(?!file:)[a-z][a-z0-9]+:/(?!/)", url):
            raise InvalidArgument(
                "A store's URL has two slashes, as in s3://bucket/prefix. For a folder, start with ./"
            )
        try:
            self._fs, root = fsspec.url_to_fs(url, use_listings_cache=False, **options)
        except (ImportError, ValueError) as error:
            cure = " Run `pip install '.[s3]'` in the checkout." * (s3 and isinstance(error, ImportError))
            raise FailedPrecondition(f"Cannot open the store: {str(error).rstrip('.')}.{cure}") from None
        if s3:
            self._fs.retries = 1
        self._root, self.local, self.read_only = root.rstrip("/"), isinstance(self._fs, LocalFileSystem), read_only
        self.url = root if self.local else url  # The same store from any working directory.
        self.key = key  # The store's own, if it is encrypted.
        self.reserve = Reserve(Path(self._root)) if self.local and not read_only else None
        self.outage_timeout_seconds = 0.0  # How long a request waits for a store that is down. A bulk job raises it.
        self._accounts: dict[str, str] = {}  # By folder.
        self._account_keys: dict[str, bytes] = {}

    @property
    def key(self) -> SecretBytes | None:
        return self._key

    @key.setter
    def key(self, key: SecretBytes | None) -> None:
        self._key = key
        scratch.off_disk |= bool(key)

    @cached_property
    def cache(self) -> DiskCache:
        return DiskCache(hashlib.sha256(self.url.encode() + (self.get(ID) or b"")).hexdigest()[:32])

    def probe(self) -> None:
        """Refuse a store on which an answer could be stale, or two writers could lose writes."""
        if self.local:
            disk.check_mount(Path(self._root))
        self.check_whole()
        try:
            if not self.read_only and all(self.create(PROBE, os.urandom(16)) for _ in range(2)):
                raise FailedPrecondition("The store has no put-if-absent, so writers could lose writes. Use another.")
        except Full:  # It can still serve reads.
            if self.get(ID) is None:
                raise
        if self.reserve:  # An upgraded or restored store has none, and the disk may fill before its first write.
            self.reserve.create()

    def check_whole(self) -> None:
        if self.get(INCOMPLETE) is not None:
            raise FailedPrecondition("This copy of a store was never finished. Delete it, and make it again.")

    def check_exists(self) -> None:
        """For whatever must not take an empty or a stranger's folder for a store."""
        self.check_whole()
        if not (self.get(ID) or b"").startswith((MAGIC, cipher.MAGIC)):
            raise NotFound("There is no store at that address. Check it.", type="store")

    def check_key(self, store_id: bytes | None) -> None:
        """A store is encrypted whole or not at all, and its id says which."""
        if store_id is not None and self.decrypt(store_id, ID).startswith(cipher.MAGIC):
            raise FailedPrecondition(NEEDS_KEY)

    def accounts(self, damage: list[Damaged] | None = None) -> list[str]:
        """An account whose key is damaged has no name. That is an error, which goes to `damage` if it is given."""
        found = self._list("accounts")
        names = {entry["name"].rstrip("/").rpartition("/")[2] for entry in found if entry["type"] == "directory"}
        names |= (marked_names := set(self.names(ACCOUNT_MARKERS)))
        if not self.key:
            return sorted(filter(ACCOUNT.fullmatch, names))
        known = []
        for alias in sorted(name for name in names if re.fullmatch("[0-9a-f]{32}", name)):
            folder = f"accounts/{alias}"
            try:
                # A folder is made a moment before its key.
                if folder in self._account_keys or alias in marked_names or self.names(folder):
                    self._account_key(folder)
                    known.append(self._accounts[folder])
            except Damaged as error:
                if damage is None:
                    raise
                damage.append(error)
        return sorted(known)

    def alias(self, name: str) -> str:
        """What stands for a name in those of objects and of cached files."""
        return cipher.alias(self.key.get_secret_value(), name) if self.key else name

    def folder(self, account: str) -> str:
        self._accounts[folder := f"accounts/{self.alias(account)}"] = account
        return folder

    def has_account(self, name: str) -> bool:
        """Whether anything was ever committed to it. Record 1 is erased only once there is a floor."""
        alias = self.alias(name)
        firsts = [f"accounts/{alias}/{kind}/{1:020}" for kind in ("log", "floors")] + [f"{ACCOUNT_MARKERS}/{alias}"]
        return bool(ACCOUNT.fullmatch(name)) and any(self.get(first, 0, 1) is not None for first in firsts)

    def encrypt(self, frame: bytes, name: str, at: int = 0) -> bytes:
        """A sealed frame, as it is to lie at this offset of this object."""
        return cipher.encrypt(self._key_of(name, create=True), frame, name, at) if self.key else frame

    def decrypt(self, stored: bytes, name: str, at: int = 0) -> bytes:
        frame = cipher.decrypt(self._key_of(name), stored, name, at) if self.key else stored
        if frame is None:
            raise damaged(name, "fails authentication: it was changed, or put there without the key")
        return frame

    def seal(self, data: bytes, name: str, at: int = 0) -> bytes:
        return self.encrypt(seal(data), name, at)

    def unseal(self, stored: bytes, name: str, at: int = 0) -> bytes:
        return unseal(self.decrypt(stored, name, at), name)

    def _key_of(self, name: str, create: bool = False) -> bytes:
        assert self.key
        match name.split("/", 2):
            case ["accounts", alias, below] if below != "key":
                return self._account_key(f"accounts/{alias}", create)
        return self.key.get_secret_value()

    def _account_key(self, folder: str, create: bool = False) -> bytes:
        """It is made by the account's first write, and stored with the account's name."""
        while folder not in self._account_keys:
            if (stored := self.get(name := f"{folder}/key")) is None:
                if not create:
                    raise damaged(name, "is missing")
                stored = self.seal(os.urandom(cipher.KEY_BYTES) + self._accounts[folder].encode(), name)
                if not self.create(name, stored):
                    continue
            data = self.unseal(stored, name)
            self._accounts[folder] = data[cipher.KEY_BYTES :].decode()
            self._account_keys.setdefault(folder, data[: cipher.KEY_BYTES])
        return self._account_keys[folder]

    def check_writable(self) -> None:
        if self.read_only:
            raise FailedPrecondition("This deployment is read-only. Send the change to one that writes the store.")

    def create(self, name: str, data: bytes) -> bool:
        """Put-if-absent, the only commit primitive. True means durable; False, that the name has other bytes."""
        self.check_writable()
        path = f"{self._root}/{name}"

        def attempt() -> bool:
            try:
                self._create_file(name, data) if self.local else self._fs.pipe_file(path, data, mode="create")
            except Exception as error:
                # Stores word a lost race in many ways, and a put whose reply was lost may have happened.
                if is_set_up(error) or (found := self._found(path, self._fs.cat_file)) is None:
                    raise
                if found != data:
                    return False
            if self.local:
                disk.sync_folder(Path(path).parent)
            return True

        return self._request("put", name, attempt)

    def get(self, name: str, start: int | None = None, end: int | None = None) -> bytes | None:
        read = disk.read if self.local else self._fs.cat_file
        return self._call("get", name, partial(read, start=start, end=end), likely=end is not None)

    def sizes(self, folder: str) -> dict[str, int]:
        """A listing may be stale, so nothing but cost may depend on what it lacks."""
        found = self._list(folder)
        return {entry["name"].rsplit("/", 1)[-1]: entry["size"] for entry in found if not entry["name"].endswith("/")}

    def names(self, folder: str) -> list[str]:
        return sorted(name for name in self.sizes(folder) if not name.startswith("."))

    def get_modified_time(self, name: str) -> float | None:
        """By the storage's clock. None if there is no such object."""
        return self._call("get", name, lambda path: self._fs.modified(path).timestamp())

    def sync_directory(self, name: str) -> None:
        """Make durable the objects that another process has created there, and may not have synced yet."""
        if self.local:
            self._call("put", name, lambda path: disk.sync_folder(Path(path)))

    def delete(self, name: str, folder: bool = False) -> None:
        self.check_writable()
        self._call("delete", name, self._delete_tree if folder else self._fs.rm_file)

    def _request(self, kind: str, name: str, attempt: Callable[[], R]) -> R:
        def timed() -> R:
            began = time.perf_counter()
            try:
                return attempt()
            finally:
                metrics.STORAGE_SECONDS.observe(time.perf_counter() - began, kind)

        try:
            return retrying(name, timed, self.outage_timeout_seconds)
        except Exception:
            metrics.STORAGE_ERRORS.add(1, kind)
            raise

    def _create_file(self, name: str, data: bytes) -> None:
        path = Path(self._root, name)
        if self.reserve and name.startswith(("accounts/", ACCOUNT_MARKERS)):
            disk.make_directory(Path(self._root))
            self.reserve.run_write(partial(disk.create, path, data), len(data), is_pack="/packs/" in name)
        else:
            disk.create(path, data)

    def _delete_tree(self, path: str) -> None:
        with suppress(FileNotFoundError):
            self._fs.rm(path, recursive=True)
        # DeleteObjects answers 200 with an error for each key that it kept, and s3fs before 2027.1 drops those errors.
        # Deleting one object raises its error.
        for remaining_path in self._fs.find(path):
            with suppress(FileNotFoundError):
                self._fs.rm_file(remaining_path)

    def _list(self, folder: str) -> list[dict[str, Any]]:
        return self._call("list", folder, lambda path: self._fs.ls(path, detail=True)) or []

    def _call(self, kind: str, name: str, function: Callable[[str], R], likely: bool = False) -> R | None:
        return self._request(kind, name or "its root", partial(self._found, f"{self._root}/{name}", function, likely))

    def _found(self, path: str, function: Callable[[str], Any], likely: bool = False) -> Any:
        """None if there is nothing at the path. If something is `likely` there, only its absence is doubted."""
        if self.local:
            if likely:
                with suppress(FileNotFoundError):
                    return function(path)
            disk.revalidate(os.path.dirname(path))
        try:
            return function(path)
        except OSError as error:
            if (code := code_of(error)) == "InvalidRange":  # The object ends before that.
                return b""
            if not isinstance(error, FileNotFoundError) or code == "NoSuchBucket":
                raise
        return None


class Rehearsal(Objects):
    """For a dry run. It writes nothing, and from its first write on, sees no further record of the real log."""

    _written = False

    def probe(self) -> None:
        Objects(self.url, read_only=True).probe()

    def create(self, name: str, data: bytes) -> bool:
        self._written = True
        return True

    def delete(self, name: str, folder: bool = False) -> None:
        pass

    def get(self, name: str, start: int | None = None, end: int | None = None) -> bytes | None:
        hidden = self._written and start is None and ("/log/" in name or "/floors/" in name)
        return None if hidden else super().get(name, start, end)
