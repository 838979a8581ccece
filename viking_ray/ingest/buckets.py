"""A file or folder at an fsspec URL."""

import threading
from collections.abc import Callable
from contextlib import nullcontext
from functools import partial
from typing import IO, Any

import fsspec

from viking_ray import limits
from viking_ray.errors import FailedPrecondition, InvalidArgument, NotFound, Unavailable
from viking_ray.ingest import addresses
from viking_ray.ingest.folders import Entry, nested

_TAGS = ("ETag", "etag", "generation", "md5Hash", "blob_id", "sha")


class Bucket:
    def __init__(self, location: str) -> None:
        self._location, self._origin = location, addresses.origin_of(location)
        if addresses.has_credentials(location) and addresses.scheme_of(location) in ("s3", "s3a", "gs", "gcs"):
            raise InvalidArgument(f"{self._origin} takes no credentials in its URL. Put them in the environment.")
        try:
            self._fs, self._root = fsspec.url_to_fs(location, use_listings_cache=False)
            info = self._get_root_info()
        except ImportError as error:
            cure = "Run `pip install '.[s3]'` in the checkout" if "s3fs" in str(error) else error
            raise FailedPrecondition(f"{self._origin} needs a package that is not installed. {cure}.") from None
        except FileNotFoundError:
            message = f"There is no file or folder at {self._origin}. Check the URL."
            raise NotFound(message, type="path", resource=self._origin) from None
        except Exception as error:  # Each driver has errors of its own.
            kind = InvalidArgument if isinstance(error, ValueError | PermissionError) else Unavailable
            raise kind(f"{self._origin} cannot be opened ({error}). Check the URL and your credentials.") from None
        self._turn = nullcontext() if self._fs.async_impl else threading.Lock()  # FTP and the like have one connection.
        self.top = self._entry(info | {"name": self._root})
        if self.top.children and "s3" in self._fs.protocol:
            self.top = self.top._replace(children=self._all_keys)

    def _get_root_info(self) -> dict[str, Any]:
        try:
            return dict(self._fs.info(self._root))
        except PermissionError:
            # Credentials for `bucket/reports/*` may not HEAD the key `reports`, but may list the prefix `reports/`.
            if "s3" not in self._fs.protocol:
                raise
            bucket_name, prefix, _ = self._fs.split_path(self._root.rstrip("/") + "/")
            if not self._fs.call_s3("list_objects_v2", Bucket=bucket_name, Prefix=prefix, MaxKeys=1).get("Contents"):
                raise
            return {"type": "directory"}

    def copy_to(self, file: IO[bytes]) -> None:
        def copy() -> None:
            with self._fs.open(self._root, cache_type="none") as source:
                while file.tell() <= limits.ARCHIVE_BYTES and (part := source.read(16 * limits.MIB)):
                    file.write(part)

        if self.top.size <= limits.ARCHIVE_BYTES:
            self._call(copy)
        if max(self.top.size, file.tell()) > limits.ARCHIVE_BYTES:
            limit = limits.ARCHIVE_BYTES // limits.MIB
            raise InvalidArgument(f"{self._origin} is over the limit of {limit} MiB. Split it.")
        file.seek(0)

    def _children(self, folder: str) -> list[Entry]:
        """By `ls`, because `walk`, and the `find` built on it, pass over a folder that they cannot list."""
        found = self._call(self._fs.ls, folder, detail=True)
        return [self._entry(info) for info in found if info["name"].strip("/") != folder.strip("/")]

    def _all_keys(self) -> list[Entry]:
        """S3's own `find` hides no error, and takes a request for each thousand keys, not for each folder."""
        prefix = self._root.rstrip("/") + "/"
        found = self._call(self._fs.find, self._root, detail=True)
        keys = (key for key in found if key.startswith(prefix) and not key.endswith("/"))
        return list(nested((key.removeprefix(prefix), self._entry(found[key])) for key in keys)())

    def _entry(self, info: dict[str, Any]) -> Entry:
        path, size = info["name"], info.get("size")
        name = path.rstrip("/").rpartition("/")[2]
        if info.get("islink") or info["type"] not in ("file", "directory"):
            return Entry(name)
        if info["type"] == "directory":
            return Entry(name, children=partial(self._children, path))
        stamp = next((f"{size}:{info[tag]}" for tag in _TAGS if info.get(tag)), "")
        return Entry(name, 1 if size is None else size, partial(self._read, path, size or 0), stamp=stamp)

    def _read(self, path: str, size: int) -> bytes:
        if size > limits.FILE_BYTES:
            raise OSError(f"it is over the limit of {limits.FILE_BYTES // limits.MIB} MiB")
        return self._call(self._fs.cat_file, path)

    def _call(self, method: Callable[..., Any], *arguments: str, **options: bool) -> Any:
        """Any driver's error becomes an OSError, with no credentials in it or behind it."""
        try:
            with self._turn:
                return method(*arguments, **options)
        except Exception as error:
            cause = addresses.scrubbed(str(error) or type(error).__name__, self._location)
        raise OSError(cause)
