"""API keys. A user's key names its account and user, so that checking it reads one account's log and no other."""

import base64
import hashlib
import re
import secrets
from pathlib import Path

from viking_ray.config import Config
from viking_ray.errors import InvalidArgument, Unauthenticated
from viking_ray.identity import ACCOUNT, USER, Identity
from viking_ray.parsing.text import text_of


def new_key(account: str, user: str) -> str:
    fields = (account.encode(), user.encode(), secrets.token_bytes(32))
    return ".".join(base64.urlsafe_b64encode(field).decode().rstrip("=") for field in fields)


def digest(key: str) -> bytes:
    """All that is stored of a key. Its secret is random, so a slow hash would add nothing."""
    return hashlib.sha256(key.encode()).digest()


def claimed(key: str) -> Identity:
    """Whose a key says that it is."""
    if fields := re.fullmatch(r"([\w-]{2,86})\.([\w-]{2,171})\.[\w-]{43}", key, re.ASCII):
        account, user = (_decoded(field) for field in fields.groups())
        if ACCOUNT.fullmatch(account) and USER.fullmatch(user):
            return Identity(account, user, standing="member", proof=digest(key))
    raise refusal()


def refusal() -> Unauthenticated:
    """The same whatever is wrong, so that it tells nobody which accounts and users exist."""
    return Unauthenticated(
        "The key is missing, wrong or revoked. Send one from your admin as X-API-Key, or set OPENVIKING_API_KEY."
    )


def root_key(config: Config) -> str:
    """Empty if the server has none."""
    key = config.root_key.get_secret_value()
    if not key and config.root_key_file:
        try:
            key = (text_of(Path(config.root_key_file).expanduser().read_bytes()) or "").strip()
        except OSError as error:
            raise InvalidArgument(f"{config.root_key_file} cannot be read: {error.strerror}. Check the path.") from None
    if (key or config.root_key_file) and not re.fullmatch("[!-~]+", key):
        raise InvalidArgument("The root key must be one word in ASCII. Make one with `openssl rand -hex 32`.")
    if config.mode == "dev" and key:
        raise InvalidArgument("auth_mode is dev, in which the root key would guard nothing. Remove one of the two.")
    if config.mode == "api_key" and not key:
        raise InvalidArgument("auth_mode api_key needs a root key. Set VIKING_RAY_ROOT_KEY, or give --root-key-file.")
    return key


def _decoded(field: str) -> str:
    return base64.urlsafe_b64decode(field + "==").decode("latin-1") if len(field) % 4 != 1 else ""
