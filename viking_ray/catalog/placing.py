"""The rules for putting an entry at a path, shared by every operation that does."""

from msgspec.structs import replace

from viking_ray import limits, requests, uris
from viking_ray.errors import InvalidArgument
from viking_ray.identity import Identity
from viking_ray.memory.timeline import update_timeline
from viking_ray.store import tree
from viking_ray.store.account import Draft
from viking_ray.store.records import PutDirectory, PutFile
from viking_ray.store.tree import Directory, File, Node
from viking_ray.uris import Path


def check_room(root: Directory, path: Path) -> None:
    """Refuse a path that is too deep, or that runs through a file."""
    uris.check_depth(path)
    node: Node | None = root
    for depth, name in enumerate(path[:-1], 1):
        if isinstance(node := tree.get(node, (name,)), File):
            raise InvalidArgument(f"{uris.show(path[:depth])} is a file, so nothing can go below it. Move it first.")


def is_fixed(who: Identity, path: Path) -> bool:
    return any(uris.within(fixture, path) for fixture in who.fixtures)


def put_file(draft: Draft, who: Identity, path: Path, file: File, tagging: requests.Tagging) -> str:
    """Create or replace a file, and say which: created, updated or unchanged."""
    old = tree.get(draft.state.root, path)
    if isinstance(old, Directory) or is_fixed(who, path):
        raise InvalidArgument(f"{uris.show(path)} is a directory. Name a file inside it, or remove it first.")
    check_room(draft.state.root, path)
    if file.media and not file.described and (described := draft.state.descriptions.get(file.content)):
        file = with_text_of(file, described)
    same = old is not None and old.content == file.content
    new = replace(
        file,
        created=old.created if old else draft.time,
        updated=old.updated if old and same else draft.time,
        tags=retagged(old.tags if old else file.tags, tagging),
        written=old.written if old and old.text == file.text else file.written,
        sources=file.sources or (old.sources if old else ()),
        uses=old.uses if old else 0,
        import_base=get_import_base(old) if old and not file.import_mark else "",
        timeline=update_timeline(draft, path, old, file),
    )
    if new != old:
        draft.do(PutFile(path, new))
    return "unchanged" if same else "updated" if old else "created"


def get_import_base(edited_file: File) -> str:
    """The imported version that an edit of this file derives from. The next import uses it to detect conflicts."""
    if edited_file.import_mark:
        return f"{edited_file.import_mark}:{edited_file.content.hex()}"
    return edited_file.import_base


def with_text_of(file: File, described: File) -> File:
    kept = ("created", "updated", "tags", "import_mark", "import_base", "stamp")
    return replace(described, **{field: getattr(file, field) for field in kept})


def put_tags(draft: Draft, path: Path, node: Node, tagging: requests.Tagging) -> bool:
    if (tags := retagged(node.tags, tagging)) == node.tags:
        return False
    if isinstance(node, File):
        draft.do(PutFile(path, replace(node, tags=tags)))
    else:
        draft.do(PutDirectory(path, node.description, tags, node.imported))
    return True


def retagged(tags: tuple[str, ...], tagging: requests.Tagging) -> tuple[str, ...]:
    if tagging.tag_mode == "clear":
        return ()
    if tagging.tags is None:
        return tags
    keys = {tag.partition("=")[0] for tag in tagging.tags}
    kept = [tag for tag in tags if tagging.tag_mode == "append" and tag.partition("=")[0] not in keys]
    tags = tuple(dict.fromkeys([*kept, *tagging.tags]))
    if sum(map(len, tags)) > limits.TAG_CHARS:
        raise InvalidArgument(f"An entry's tags are over the limit of {limits.TAG_CHARS:,} characters. Use fewer.")
    return tags
