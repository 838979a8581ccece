"""From a source to skills in the tree. It is listed and read as an import is, and stored as `write` stores."""

import json
import re
from collections.abc import Iterator
from contextlib import contextmanager, suppress
from functools import partial
from typing import NamedTuple

from msgspec.structs import replace

from viking_ray import limits, requests, uris
from viking_ray.catalog import access, tasks
from viking_ray.catalog.placing import put_file
from viking_ray.errors import InvalidArgument, SkillInvalid
from viking_ray.hosts import lengthy
from viking_ray.identity import Identity
from viking_ray.ingest import admission, prepare
from viking_ray.ingest.addresses import is_network_url
from viking_ray.ingest.sources import Item, Source, skip_hidden_items
from viking_ray.masking import masked
from viking_ray.parsing.document import derive
from viking_ray.parsing.outline import first_sentence
from viking_ray.parsing.text import text_of
from viking_ray.skills import manifest, places, secrets
from viking_ray.skills.manifest import Json, Manifest
from viking_ray.skills.places import MAIN
from viking_ray.skills.requests import AddSkill, SkillSource, UpdateSkill, ValidateSkill
from viking_ray.store import tree
from viking_ray.store.account import Account, Draft
from viking_ray.store.blobs import Staged
from viking_ray.store.failures import starting_again
from viking_ray.store.imported import Imported
from viking_ray.store.records import PutDirectory, Remove
from viking_ray.store.tree import Directory, File
from viking_ray.uris import Path
from viking_ray.work.intake import Intake


class Offered(NamedTuple):
    place: Path  # Of its folder, in the source.
    text: str
    manifest: Manifest
    others: list[Item] | None  # None if the source is one text, which says nothing of the other files.
    origin: str = ""  # The address that it can be fetched from again.


class Ready(NamedTuple):
    files: dict[Path, File]
    moved: secrets.Moved
    replacing: bool
    warnings: list[Json]
    origin: str


@lengthy
def validate(intake: Intake, who: Identity, request: ValidateSkill) -> Json:
    """Of several skills, the one with the most errors."""
    with _offered(intake, who, request, strict=request.strict) as (offered, _):
        worst = max((each.manifest for each in offered), key=lambda found: len(found.errors))
    shown = worst._replace(description=masked(worst.description))
    return {"valid": not worst.errors, "strict": request.strict, **shown._asdict()}


@lengthy
@starting_again
def add(intake: Intake, key: str, who: Identity, request: AddSkill) -> Json:
    account, name = intake.account, request.name if isinstance(request, UpdateSkill) else ""
    if isinstance(request, UpdateSkill) and request.from_source:
        request = request.model_copy(update={"path": _origin(account, who, request), "data": None})
    with _offered(intake, who, request, name) as (offered, left_out):
        state, stager, ready = account.look(), account.stager(), []
        root = places.roots(who, request.target_uri)[0]
        if name:
            root = places.require(state.root, who, request.target_uri, name)[:-1]
        chosen = _chosen(offered, [name] if name else request.skills, request.list_only)
        if request.list_only:
            listed = [_listed(each) for each in chosen]
            return {"skills": listed, "total": len(listed)}
        account.objects.check_writable()
        if sum(len(each.text) + sum(item.size for item in each.others or ()) for each in chosen) > limits.SKILL_BYTES:
            raise InvalidArgument(
                f"The skills are over the limit of {limits.SKILL_BYTES // limits.MIB} MiB. Add fewer."
            )
        for place, text, found, others, origin in chosen:
            folder = (*root, found.name)
            contents = {(*folder, MAIN): text.encode()}
            for each in prepare.read(others or [], {}, remote=False):
                if isinstance(each, prepare.Outcome):
                    left_out.append(each)
                elif isinstance(each.data, bytes):
                    contents[folder + each.place[len(place) :]] = each.data
            if failed := [each for each in left_out if each.status == "failed" and uris.within(each.place, place)]:
                raise SkillInvalid(f"Nothing was added: {failed[0].path} {failed[0].reason}.")
            texts, replacing = {path: text_of(content) or "" for path, content in contents.items()}, others is not None
            remover = secrets.Remover(state, who, folder, texts, partial(account.read, state), replacing)
            contents = {path: remover.cleaned(path, content) for path, content in contents.items()}
            files = {path: derive(path[-1], data, text_of(data) or "", stager) for path, data in contents.items()}
            if (stored := manifest.parse(contents[*folder, MAIN].decode())).errors:
                raise SkillInvalid(f"A secret cannot be taken out of the front matter of {found.name}. Move it below.")
            files[*folder, MAIN] = replace(files[*folder, MAIN], abstract=first_sentence(stored.description))
            ready.append(Ready(files, remover.moved, replacing, found.warnings, origin))
    staged = stager.finish()
    result = intake.store(key, who, staged, _put, ready, staged, bool(name))
    skipped = [{"path": each.path, "status": "skipped", "reason": each.reason} for each in left_out[:1000]]
    return result | {"skipped_files": skipped}


def _put(draft: Draft, who: Identity, ready: list[Ready], staged: Staged, updating: bool) -> Json:
    draft.attach(staged)
    before, added = draft.state.root, []
    for files, moved, replacing, warnings, origin in ready:
        folder, uri = moved.folder, uris.show(moved.folder)
        if updating:
            places.require(before, who, uris.show(folder[:-1]), folder[-1])
        needed = {path[:depth] for path in files for depth in range(len(path))}
        for path, node in tree.walk_all(before, [folder]):
            gone = path not in (files if isinstance(node, File) else needed)
            if gone and (replacing or _is_main(path[len(folder) :], ())) and tree.get(draft.state.root, path):
                draft.do(Remove(path))
        for path, file in files.items():
            put_file(draft, who, path, file, requests.Tagging())
        top = tree.get(draft.state.root, folder)
        if (replacing or origin) and isinstance(top, Directory) and origin != places.origin_of(top):
            draft.do(PutDirectory(folder, top.description, top.tags, Imported(draft.key, origin) if origin else None))
        others = tree.totals(tree.get(draft.state.root, folder))[0] - 1
        fields = {"auxiliary_files": others, "secrets": secrets.keep(draft, who, before, moved), "warnings": warnings}
        added.append({"name": folder[-1], "uri": uri, "root_uri": uri, **fields})
    result = {"status": "success", **added[0], "skills": added, "total": len(added)}
    place = folder if len(added) == 1 else folder[:-1]
    result |= {"root_uri": uris.show(place), "action": "update" if updating else "add"}
    return tasks.start(draft, who, "add_skill", place, result)


@contextmanager
def _offered(
    intake: Intake, who: Identity, request: SkillSource, name: str = "", strict: bool = False
) -> Iterator[tuple[list[Offered], list[prepare.Outcome]]]:
    """The skills of a source, and the files that no import takes."""
    account, config = intake.account, intake.config
    access.admit(account.look(), who)
    url = request.data if isinstance(request.data, str) and re.fullmatch(r"https?://\S+", request.data) else ""
    if request.data is not None and not url:  # The ov command sends a repository's address as data.
        yield [_lone(request.data, name, strict)], []
        return
    if not (request.upload or request.path or url):
        raise InvalidArgument("There is no skill. Give data, or temp_file_id from an upload.")
    asked = requests.Add.parse({"temp_file_id": request.upload, "path": url or request.path, "keep_generated": True})
    with admission.opened(config, account.objects, who, admission.checked(config, who, asked)) as source:
        skip_hidden_items(source)  # A repository's .claude/skills would duplicate its published skills.
        left_out = prepare.Listing.of(source).left_out
        lone = [item.place for item in source.items] == [(f"{source.name}.md",)]  # Where an import puts a document.
        if not (offered := [_lone(_text(source.items[0]), name, strict)] if lone else _folders(source, strict)):
            causes = "".join(f" Left out: {each.path} ({each.reason})." for each in left_out[:5])
            raise SkillInvalid(f"{source.name} holds no {MAIN}. Give a skill's folder.{causes}")
        origin = source.origin if is_network_url(source.origin) else ""
        yield [each._replace(origin=origin) for each in offered], left_out


def _origin(account: Account, who: Identity, request: UpdateSkill) -> str:
    access.admit(state := account.look(), who)
    folder = places.require(state.root, who, request.target_uri, request.name)
    if not is_network_url(origin := places.origin_of(tree.get(state.root, folder))):
        raise InvalidArgument(f"{request.name} was not added from a repository. Give its new files.")
    return origin


def _lone(data: str | Json, name: str, strict: bool) -> Offered:
    if isinstance(data, str) and data.lstrip().startswith("{") and len(data) < limits.MIB:
        with suppress(ValueError, RecursionError):
            data = json.loads(data)
    text = data if isinstance(data, str) else manifest.text_of_dict(data, name)
    text = text_of(text.encode(errors="replace")) or ""
    return Offered((), text, manifest.parse(text, strict=strict), None)


def _folders(source: Source, strict: bool) -> list[Offered]:
    """A SKILL.md inside a skill is one of its files."""
    mains = [item for item in source.items if _is_main(item.place, item.place[:-1])]
    if len(mains) > limits.SKILLS or sum(item.size for item in mains) > limits.SKILL_BYTES:
        raise InvalidArgument(f"{source.name} is over the limit of {limits.SKILLS} skills, or their size. Split it.")
    found: dict[Path, Offered] = {}
    for main in sorted(mains, key=lambda item: (len(item.place), item.place)):
        if not any(uris.within(main.place, above) for above in found):
            place, text = main.place[:-1], _text(main)
            others = [item for item in source.items if uris.within(item.place, place) and item is not main]
            folder = place[-1] if place else source.name if source.origin else ""  # An upload's name is arbitrary.
            found[place] = Offered(place, text, manifest.parse(text, folder, strict), others)
    return list(found.values())


def _is_main(place: Path, folder: Path) -> bool:
    return len(place) == len(folder) + 1 and place[-1].lower() == MAIN.lower()


def _text(item: Item) -> str:
    (content,) = prepare.read([item], {}, remote=False)
    if isinstance(content, prepare.Outcome):
        raise SkillInvalid(f"{item.path} {content.reason}.")
    if not isinstance(content.data, bytes) or (text := text_of(content.data)) is None:
        raise SkillInvalid(f"{item.path} is not text. Give a {MAIN} in Markdown, its folder, or a zip.")
    return text


def _chosen(offered: list[Offered], names: list[str], listing: bool) -> list[Offered]:
    held = [each.manifest.name for each in offered]
    missing = [name for name in names if name not in (*held, "*")]
    chosen = [each for each in offered if not names or missing or {"*", each.manifest.name} & {*names}]
    for place, _, found, *_ in chosen if not listing or len(offered) == 1 else ():
        if found.errors:
            raise SkillInvalid(f"{'/'.join((*place, MAIN))} is not valid. {found.causes}", errors=found.errors)
        if held.count(found.name) > 1:
            raise SkillInvalid(f"Two skills are named {found.name}. Rename one.")
    if missing:
        raise SkillInvalid(
            f"The source holds no skill named {missing[0]}, only {', '.join(held[:20])}. Check the name."
        )
    return chosen


def _listed(offered: Offered) -> Json:
    found = offered.manifest
    listed = {"name": found.name, "description": masked(found.description), "path": "/".join(offered.place) or "."}
    return listed | ({"error": found.causes} if found.errors else {})
