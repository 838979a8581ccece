"""AES-256-GCM, bound to a place. Each frame has a key of its own, so no count of frames can wear a key out."""

import os
from contextlib import suppress

from cryptography.exceptions import InvalidTag
from cryptography.hazmat.primitives.ciphers.aead import AESGCM
from cryptography.hazmat.primitives.hashes import SHA256
from cryptography.hazmat.primitives.kdf.hkdf import HKDFExpand

MAGIC = b"VKE\1"
KEY_BYTES, _NONCE_BYTES = 32, 12
_HEAD = len(MAGIC) + 16  # The salt lies where a plain frame has its checksum, and tells frames apart as well.


def encrypt(key: bytes, data: bytes, name: str, at: int = 0) -> bytes:
    """For the object `name`, at the offset `at`."""
    head = MAGIC + os.urandom(_HEAD - len(MAGIC))
    return head + AESGCM(_derive(key, head, name)).encrypt(head[-_NONCE_BYTES:], data, at.to_bytes(8, "little"))


def decrypt(key: bytes, frame: bytes, name: str, at: int = 0) -> bytes | None:
    """None unless this key encrypted it, for this place."""
    head, body = frame[:_HEAD], memoryview(frame)[_HEAD:]
    if body and head.startswith(MAGIC):
        with suppress(InvalidTag):
            return AESGCM(_derive(key, head, name)).decrypt(head[-_NONCE_BYTES:], body, at.to_bytes(8, "little"))
    return None


def alias(key: bytes, name: str) -> str:
    return _derive(key, b"alias", name)[:16].hex()


def _derive(key: bytes, purpose: bytes, name: str) -> bytes:
    return HKDFExpand(SHA256(), KEY_BYTES, purpose + name.encode()).derive(key)
