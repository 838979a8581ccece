"""The root key, wherever it is kept. It wraps one thing: a store's own key. No error here quotes a secret."""

import os
import re
import ssl
from base64 import b64decode, b64encode
from pathlib import Path
from typing import Any

import httpx

from viking_ray.config import Encryption
from viking_ray.errors import FailedPrecondition, InvalidArgument, Unavailable
from viking_ray.store import cipher

_PURPOSE = "viking-ray store key"
_SECONDS = 10


def wrap(root: Encryption, key: bytes) -> bytes:
    """It is tried in both directions, since a key that may only encrypt would lose the store."""
    if root.vault_key:
        wrapped = _vault(root, "encrypt", plaintext=b64encode(key).decode())["ciphertext"].encode()
    elif root.kms_key:
        wrapped = _kms(root, "encrypt", Plaintext=key)["CiphertextBlob"]
    else:
        wrapped = cipher.encrypt(_local(root), key, _PURPOSE)
    if unwrap(root, wrapped) != key:
        raise FailedPrecondition("The root key does not open what it has wrapped. Use another.")
    return wrapped


def unwrap(root: Encryption, wrapped: bytes) -> bytes | None:
    if root.vault_key:
        return b64decode(_vault(root, "decrypt", ciphertext=wrapped.decode())["plaintext"])
    if root.kms_key:
        return _kms(root, "decrypt", CiphertextBlob=wrapped)["Plaintext"]
    return cipher.decrypt(_local(root), wrapped, _PURPOSE)


def _local(root: Encryption) -> bytes:
    text, cure = root.key.get_secret_value(), "`viking-ray make-key FILE` makes one for a new store."
    if root.key_file:
        try:
            text = Path(os.path.expanduser(root.key_file)).read_text("utf-8-sig", errors="replace")
        except OSError as error:  # Not named, in case the key itself was given as the path.
            raise FailedPrecondition(f"The key file cannot be read: {error.strerror}. Check its path. {cure}") from None
    if not re.fullmatch("[0-9a-fA-F]{64}", text.strip()):
        raise InvalidArgument(f"An encryption key is 64 hexadecimal digits, and this is not. {cure}")
    return bytes.fromhex(text.strip())


def _vault(root: Encryption, action: str, **body: str) -> Any:
    address = root.vault_address or os.environ.get("VAULT_ADDR", "")
    token = (root.vault_token.get_secret_value() or os.environ.get("VAULT_TOKEN", "")).strip()
    if not (address.startswith(("http://", "https://")) and re.fullmatch("[!-~]+", token)):
        raise InvalidArgument("Vault needs an http(s) address and a token. Set VAULT_ADDR and VAULT_TOKEN.")
    try:
        reply = httpx.post(
            f"{address.rstrip('/')}/v1/{root.vault_mount.strip('/')}/{action}/{root.vault_key}",
            json=body,
            headers={"X-Vault-Token": token, "X-Vault-Namespace": os.environ.get("VAULT_NAMESPACE", "")},
            verify=ssl.create_default_context(cafile=os.environ.get("VAULT_CACERT") or None),
            timeout=_SECONDS,
        )
        if reply.is_success:
            return reply.json()["data"]
        said = " ".join(" ".join(reply.json()["errors"]).split())
    except (httpx.HTTPError, httpx.InvalidURL, OSError, ValueError, KeyError) as error:
        raise Unavailable(
            f"Vault gave no answer ({error}). Check that it is up, VAULT_ADDR and VAULT_CACERT."
        ) from None
    cure = "Check that it is unsealed, that the token may use that key, and that it is this store's."
    kind = Unavailable if reply.is_server_error else FailedPrecondition
    raise kind(f"Vault would not {action} with {root.vault_key}: {said}. {cure}")


def _kms(root: Encryption, action: str, **body: bytes) -> Any:
    try:
        from botocore import config, exceptions, session
    except ImportError:
        raise FailedPrecondition("A KMS needs botocore. Run `pip install '.[kms]'` in the checkout.") from None
    patience = config.Config(connect_timeout=_SECONDS, read_timeout=_SECONDS, retries={"total_max_attempts": 3})
    region = root.kms_key.split(":")[3] if re.match("arn:.*:kms:.*:", root.kms_key) else None
    try:
        client = session.get_session().create_client("kms", region, config=patience)
        return getattr(client, action)(KeyId=root.kms_key, EncryptionContext={"purpose": _PURPOSE}, **body)
    except (exceptions.ConnectionError, exceptions.HTTPClientError) as error:
        raise Unavailable(f"The KMS gave no answer ({error}). Check that it can be reached.") from None
    except (exceptions.BotoCoreError, exceptions.ClientError, ValueError) as error:
        cure = "Check the AWS_* variables, that they may use that key, and that it is this store's."
        raise FailedPrecondition(f"The KMS would not {action}: {str(error).rstrip('.: ')}. {cure}") from None
