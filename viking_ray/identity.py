"""Who is calling, and what they may see. Every URI from a caller passes through here before it is used."""

import dataclasses
import re
from functools import reduce
from typing import Literal

from msgspec.structs import replace

from viking_ray import uris
from viking_ray.errors import InvalidArgument, PermissionDenied
from viking_ray.store import tree
from viking_ray.store.tree import Directory
from viking_ray.uris import Path

ACCOUNT = re.compile("[a-z0-9][a-z0-9_-]{0,63}")
USER = re.compile("[A-Za-z0-9][A-Za-z0-9_.@+-]{0,127}")
NAMESPACES = ("resources", "user", "agent", "system")
USER_AREAS = ("memories", "peers", "privacy", "resources", "sessions", "skills")


@dataclasses.dataclass(frozen=True)
class Identity:
    account: str = "default"
    user: str = "default"
    local: bool = False  # Runs on this machine, and so may import its files by path.
    # A member is a user of an account, and root holds the root key. Dev calls a server that has no keys, and the owner
    # has opened the store itself.
    standing: Literal["member", "root", "dev", "owner"] = "dev"
    proof: bytes = b""  # The digest of their key, or their incarnation. `catalog.access` checks it.
    peer: str = ""  # The only one of their peers that they can see.

    def with_peer(self, peer: str) -> "Identity":
        if uris.usable_name(peer) != peer:
            raise InvalidArgument("The peer's id must be one name of a URI: no slash, and at most 255 bytes.")
        return dataclasses.replace(self, peer=peer)

    @property
    def home(self) -> Path:
        return ("user", self.user)

    @property
    def peers(self) -> Path:
        return (*self.home, "peers")

    @property
    def sessions(self) -> Path:
        """A peer's are its own, since the user's may quote any peer."""
        return (*self.peers, self.peer, "sessions") if self.peer else (*self.home, "sessions")

    @property
    def hidden(self) -> list[Path]:
        """The subtrees of their space in which they see only their peer's."""
        return [self.peers, (*self.home, "sessions")] if self.peer else []

    @property
    def fixtures(self) -> list[Path]:
        """The directories that exist before anything is written."""
        areas = (self.sessions if area == "sessions" else (*self.home, area) for area in USER_AREAS)
        return [("resources",), ("agent", "skills"), ("system",), *areas]

    def resolve(self, uri: str) -> Path:
        """The canonical path of a URI that this caller may read."""
        path = self._expand(uris.parse(uri))
        if path and path[0] not in NAMESPACES:
            raise uris.invalid(uri, f"it must start with one of {', '.join(NAMESPACES)} or ~")
        if len(path) > 1 and path[0] == "user" and path[1] != self.user:
            raise PermissionDenied(f"{uri} is in another user's space. Yours is viking://~/.")
        if not self.sees(path):
            raise PermissionDenied(f"{uri} is another peer's. Yours is viking://~/peers/{self.peer}/.")
        return path

    def sees(self, path: Path) -> bool:
        """Of a path in their scopes."""
        return path[:3] not in self.hidden or path[:4] in (self.peers, (*self.peers, self.peer))

    def is_above_peers(self, path: Path) -> bool:
        """Whether the stored directory holds peers that this caller cannot see."""
        return bool(self.peer) and path in (self.home, self.peers)

    def writable(self, uri: str) -> Path:
        if uris.below_sessions(path := self.removable(uri)) is not None:
            raise PermissionDenied(f"{uri} is among the sessions, which hold only their messages. Use another place.")
        return path

    def removable(self, uri: str) -> Path:
        path = self.resolve(uri)
        if not path:
            raise InvalidArgument(f"{uris.SCHEME} is built in. Name something under viking://resources or viking://~.")
        if path[0] == "system":
            raise PermissionDenied(f"{uri} is read-only. Write under viking://resources or viking://~.")
        if self.is_above_peers(path):
            raise PermissionDenied(f"{uri} holds other peers too. Name something inside it.")
        if path[:3] == (*self.home, "privacy"):
            raise PermissionDenied(f"Files are indexed, so {uri} takes none. Use `viking-ray privacy` for secrets.")
        if any(name in uris.SIDECARS for name in path):
            raise InvalidArgument(f"{uri} is a summary, made from its directory. Change the directory instead.")
        return path

    def scopes(self, path: Path) -> list[Path]:
        """The subtrees that a search at a resolved path covers."""
        if path == ():
            return [("agent",), ("resources",), self.home]
        return [self.home] if path == ("user",) else [path]

    def view(self, root: Directory) -> Directory:
        """The tree as this caller sees it: the fixtures, and no other user or peer."""
        if self.peer:
            return self._view(root)
        views: dict[str, Directory] = vars(root).setdefault("views", {})  # Kept on the root, which a change replaces.
        return views.get(self.user) or views.setdefault(self.user, self._view(root))

    def _view(self, root: Directory) -> Directory:
        home, own = tree.get(root, self.home), tree.get(root, (*self.peers, self.peer))
        root = tree.remove(root, ("user",), 0)
        if home:
            root = tree.put(root, self.home, home, home.updated)
        if self.peer:
            root = reduce(lambda root, path: tree.remove(root, path, 0), self.hidden, root)
            root = tree.put(root, (*self.peers, self.peer), own, own.updated) if own else root
        for path in self.fixtures:
            if tree.get(root, path) is None:
                root = tree.put(root, path, Directory(), 0)
        # The root's own time is that of anyone's last change.
        return replace(root, updated=max(child.updated for child in root.children.values()))

    def _expand(self, path: Path) -> Path:
        match path:
            case ("session", *rest) | ("~" | "user", "sessions", *rest):
                return (*self.sessions, *rest)
            case ("~", *rest):
                return (*self.home, *rest)
            case ("user", area, *rest) if area in USER_AREAS:
                return (*self.home, area, *rest)
            case ("agent", "skills", *_):
                return path
            case ("agent", "memories", *rest) | ("agent", _, "memories", *rest):
                return (*self.home, "agent", "memories", *rest)
            case ("agent", _, "skills", *rest):
                return ("agent", "skills", *rest)
        return path
