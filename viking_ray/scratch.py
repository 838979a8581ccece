"""Temporary files and folders. Whatever holds users' data for a while is made here."""

import io
import os
import tempfile
from contextlib import AbstractContextManager
from typing import IO, Any

from cryptography.hazmat.primitives.ciphers import Cipher, algorithms, modes

from viking_ray.errors import FailedPrecondition

MEMORY = "/dev/shm"
_BLOCK = 16
off_disk = False  # Set for good once this process has the key of an encrypted store.


def file() -> IO[bytes]:
    """It has no name and no descriptor, and can be sought. Its key is in no place but this process's memory."""
    return io.BufferedRandom(_Encrypted(), 2**16)


def folder() -> AbstractContextManager[str]:
    """For what another program must read or write, and so cannot be encrypted."""
    parent = os.environ.get("VIKING_RAY_SCRATCH_DIR") or (MEMORY if off_disk else None)
    try:
        return tempfile.TemporaryDirectory(prefix="viking-", dir=parent)
    except OSError as error:
        cure = "Set VIKING_RAY_SCRATCH_DIR to one; for an encrypted store, in memory or on an encrypted disk."
        raise FailedPrecondition(f"There is no folder for temporary files ({error}). {cure}") from None


class _Encrypted(io.RawIOBase):
    """AES-CTR, in which any byte can be read alone."""

    def __init__(self) -> None:
        self._file = tempfile.TemporaryFile(buffering=0)  # noqa: SIM115  It is closed with this.
        self._key = algorithms.AES256(os.urandom(32))

    def readinto(self, buffer: Any) -> int:
        data = self._crypt(self._file.tell(), self._file.read(len(buffer)))
        buffer[: len(data)] = data
        return len(data)

    def write(self, data: Any) -> int:
        return self._file.write(self._crypt(self._file.tell(), data))

    def seek(self, offset: int, whence: int = 0) -> int:
        return self._file.seek(offset, whence)

    def truncate(self, size: int | None = None) -> int:
        return self._file.truncate(size)

    def close(self) -> None:
        self._file.close()
        super().close()

    def seekable(self) -> bool:
        return True

    readable = writable = seekable

    def _crypt(self, at: int, data: bytes) -> bytes:
        stream = Cipher(self._key, modes.CTR((at // _BLOCK).to_bytes(_BLOCK))).encryptor()
        stream.update(bytes(at % _BLOCK))
        return stream.update(data)
