"""Where skills are, and which one a name means."""

import msgspec

from viking_ray import uris
from viking_ray.errors import InvalidArgument, NotFound
from viking_ray.identity import Identity
from viking_ray.store import tree
from viking_ray.store.blobs import key_of
from viking_ray.store.tree import Directory, File
from viking_ray.uris import Path

SHARED, MAIN = ("agent", "skills"), "SKILL.md"
CATEGORY = "skill"  # Of privacy configs.
PRIVATE = b""  # The seal of a private skill, which only its owner can change.


def roots(who: Identity, target_uri: str = "") -> list[Path]:
    """The first shadows the second."""
    both = [(*who.home, "skills"), SHARED]
    if target_uri and who.resolve(target_uri) not in both:
        raise InvalidArgument(f"{target_uri} holds no skills. Use viking://~/skills or viking://agent/skills.")
    return [who.resolve(target_uri)] if target_uri else both


def folder_of(path: Path) -> Path:
    """Of the skill that a file is in, or else empty."""
    depth = 3 if uris.within(path, SHARED) else 4
    return path[:depth] if uris.context_type(path) == "skill" and len(path) > depth else ()


def main_of(root: Directory, folder: Path) -> tuple[Path, File] | None:
    files = ((path, tree.get(root, path)) for path in ((*folder, name) for name in (MAIN, "skill.md", "Skill.md")))
    return next(((path, file) for path, file in files if isinstance(file, File)), None)


def meant(root: Directory, among: list[Path], name: str) -> Path:
    return next(((*each, name) for each in among if main_of(root, (*each, name))), ())


def require(root: Directory, who: Identity, target_uri: str, name: str) -> Path:
    if not (folder := meant(root, roots(who, target_uri), name)):
        raise NotFound(f"There is no skill {name}. List the skills, or add it.", type="skill", resource=name)
    return folder


def seal_of(root: Directory, folder: Path) -> bytes:
    """What a version of secrets is given to. Anyone may change a shared skill, so its seal covers all its files."""
    if not uris.within(folder, SHARED):
        return PRIVATE
    files = [(path, node.content) for path, node in tree.walk_all(root, [folder]) if isinstance(node, File)]
    return key_of(msgspec.msgpack.encode(files))


def seal_of_name(root: Directory, who: Identity, name: str) -> bytes:
    return PRIVATE if has_private(root, who, name) else seal_of(root, meant(root, [SHARED], name))


def has_private(root: Directory, who: Identity, name: str) -> bool:
    """Even one whose SKILL.md is still to be written."""
    return tree.get(root, (*who.home, "skills", name)) is not None


def origin_of(folder: tree.Node | None) -> str:
    return folder.imported.origin if isinstance(folder, tree.Directory) and folder.imported else ""
