"""`viking://` URIs. Inside the program a URI is a tuple of names.

A URI is literal: nothing is percent-decoded, and `#` and `?` are ordinary characters.
Tuples sort so that every subtree is one contiguous range, which scopes and shards both rely on.
"""

import hashlib
import ipaddress
import re
from contextlib import suppress
from pathlib import PurePosixPath

from viking_ray import limits
from viking_ray.errors import InvalidURI, PermissionDenied

Path = tuple[str, ...]

SCHEME = "viking://"
SIDECARS = (".abstract.md", ".overview.md")  # By level.
MESSAGES, DIFFERENCE = "messages.jsonl", "memory_diff.json"  # Of a session or an archive.
_UNUSABLE = re.compile("[\x00-\x1f\x7f\ud800-\udfff]")


def parse(uri: str) -> Path:
    if not uri.startswith(SCHEME):
        raise invalid(uri, f"it must start with {SCHEME}")
    if len(uri) > limits.QUERY_CHARS:
        raise invalid(uri[:300], f"it is over the limit of {limits.QUERY_CHARS} characters")
    if _UNUSABLE.search(uri):
        raise invalid(uri, "it holds a control character")
    path = tuple(name for name in uri[len(SCHEME) :].split("/") if name not in ("", "."))
    if ".." in path:
        raise PermissionDenied(f"{uri} holds a '..' segment. Give the full URI instead.")
    if any(len(name.encode()) > limits.NAME_BYTES for name in path):
        raise invalid(uri, f"a name may have at most {limits.NAME_BYTES} bytes")
    check_depth(path)
    return path


def check_depth(path: Path) -> None:
    if len(path) > limits.DEPTH:
        raise invalid(show(path), f"a URI may be at most {limits.DEPTH} levels deep")


def invalid(uri: str, reason: str) -> InvalidURI:
    uri = ascii(uri)[1:-1] if _UNUSABLE.search(uri) else uri
    return InvalidURI(f"'{uri[:300]}' is not a valid URI: {reason}.", uri=uri[:300], reason=reason)


def is_url(source: str) -> bool:
    return bool(re.match(r"[a-zA-Z][a-zA-Z0-9+.-]+://|[\w.-]+@[\w.-]+:", source))


def show(path: Path) -> str:
    return SCHEME + "/".join(path)


def within(path: Path, root: Path) -> bool:
    return path[: len(root)] == root


def after(root: Path) -> Path:
    """The first path that sorts after everything within `root`."""
    return (*root[:-1], root[-1] + "\0") if root else ("\U0010ffff",)


def context_type(path: Path) -> str:
    match path:
        case ("user", _, "memories", *_) | ("user", _, "agent", "memories", *_):
            return "memory"
        case ("user", _, "peers", _, "memories", *_):
            return "memory"
        case ("user", _, "skills", *_) | ("agent", "skills", *_):
            return "skill"
    return "resource"


def category(memory: Path) -> str:
    """The folder that it is in, just below `memories`, a project's memories or the personal ones."""
    match memory[memory.index("memories", 4 if memory[2] == "peers" else 2) + 1 : -1]:
        case ("projects", _, kind, *_) | ("personal", kind, *_) | (kind, *_):
            return kind
    return ""


def below_sessions(path: Path) -> Path | None:
    """The rest of a path that lies in a user's or a peer's `sessions`."""
    match path:
        case ("user", _, "sessions", *rest) | ("user", _, "peers", _, "sessions", *rest):
            return tuple(rest)
    return None


def file_id(path: Path) -> str:
    return hashlib.sha256(show(path).encode()).hexdigest()[:32]


def usable_name(name: str) -> str:
    """A name from outside as a name in the tree. One that has to change gains a hash, so that it stays unique."""
    clean = _UNUSABLE.sub("_", name).replace("/", "_")
    if clean == name and name not in ("", ".", "..", *SIDECARS) and len(name.encode()) <= limits.NAME_BYTES:
        return name
    suffix = PurePosixPath(clean).suffix[:10]
    digest = hashlib.sha256(name.encode(errors="surrogatepass")).hexdigest()[:8]
    stem = clean.removesuffix(suffix).lstrip(".").encode()[:190].decode(errors="ignore")
    return f"{stem}-{digest}{suffix}"


def is_loopback(host: str) -> bool:
    """Whether a connection to this host stays on the machine, and so must pass no proxy."""
    with suppress(ValueError):
        return (address := ipaddress.ip_address(host)).is_loopback or address.is_unspecified
    return host.rpartition(".")[2] == "localhost"
