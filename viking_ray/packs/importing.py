"""Importing a pack: a long preparation, which changes nothing, and then one change.

A built-in directory is always there, so it is merged. What conflicts is each topmost entry that is not built in.
"""

from dataclasses import dataclass, field
from functools import lru_cache, partial
from itertools import starmap
from typing import Any

from msgspec.structs import replace

from viking_ray import limits, uris
from viking_ray.catalog import access, privacy, tasks
from viking_ray.catalog.importing import REPORTED
from viking_ray.catalog.placing import check_room, is_fixed, put_file, retagged
from viking_ray.config import Config
from viking_ray.errors import Conflict, InvalidArgument
from viking_ray.hosts import lengthy
from viking_ray.identity import Identity
from viking_ray.ingest import admission
from viking_ray.ingest.confidential import reason_by_content, reason_by_name
from viking_ray.ingest.prepare import Outcome, any_text
from viking_ray.packs import requests
from viking_ray.packs.manifest import Entry
from viking_ray.packs.sessions import Made, Session
from viking_ray.packs.unpacking import Opened, opened, without_fields
from viking_ray.parsing.document import derive, unindexed
from viking_ray.parsing.text import text_of
from viking_ray.requests import Tagging
from viking_ray.skills.places import folder_of
from viking_ray.skills.scanning import exposure
from viking_ray.skills.secrets import Moved, Remover, keep
from viking_ray.store import tree
from viking_ray.store.account import Account, Draft
from viking_ray.store.blobs import Staged, Stager, key_of
from viking_ray.store.failures import starting_again
from viking_ray.store.imported import Imported
from viking_ray.store.records import PutDirectory, PutFile, PutRelations, PutSecrets, PutSummary, Remove
from viking_ray.store.state import State
from viking_ray.store.tree import File, Period, Revision, Source, Timeline, Written
from viking_ray.summaries import basis_of
from viking_ray.uris import Path
from viking_ray.work.intake import Intake


@dataclass
class Plan:
    root: Path
    policy: str
    entries: dict[Path, Entry] = field(default_factory=dict)  # By where they go, parents first.
    files: dict[Path, File] = field(default_factory=dict)
    sessions: dict[Path, Session] = field(default_factory=dict)
    secrets: list[privacy.NewSecrets] = field(default_factory=list)
    moved: list[Moved] = field(default_factory=list)  # Out of its skills.
    left_out: list[Outcome] = field(default_factory=list)
    staged: Staged = field(default_factory=Staged)


@lengthy
@starting_again
def unpack(intake: Intake, key: str, who: Identity, request: requests.Restore) -> dict[str, Any]:
    account = intake.account
    account.objects.check_writable()
    access.admit(account.look(), who)
    with admission.opened_file(account.objects, who, request.upload, request.file_path) as file:
        plan = prepared(account, intake.config, who, request, opened(file))
    return intake.store(key, who, plan.staged, put, plan)


def prepared(account: Account, config: Config, who: Identity, request: requests.Restore, pack: Opened) -> Plan:
    if request.vector_mode == "require":
        raise InvalidArgument("A pack's vectors are never used: they are of other passages. Leave vector_mode out.")
    plan, state, stager = _placed(who, request, pack), account.look(), account.stager()
    existing = _existing(state, plan)
    if plan.policy != "skip":
        freed = sum(tree.size_of(node) for node in existing.values())
        access.check_space(state, config.quota, sum(entry.size or 0 for entry in plan.entries.values()) - freed)
    secrets = privacy.values_of(state, who) | privacy.strings_in([each.values for each in plan.secrets])

    @lru_cache(1)  # A skill's files come one after another.
    def remover(skill: Path) -> Remover:
        own = ((path, each) for path, each in plan.entries.items() if uris.within(path, skill))
        texts = {path: text_of(pack.read(each.member)) or "" for path, each in own if 0 < (each.size or 0) < limits.MIB}
        made = Remover(state, who, skill, texts, partial(account.read, state), skill in plan.entries)
        plan.moved.append(made.moved)
        return made

    for path, entry in plan.entries.items():
        inside = uris.below_sessions(path)
        if entry.kind == "directory":
            plan.sessions |= {path: Session(path)} if inside and len(inside) == 1 else {}
            continue
        if inside:
            made = plan.sessions[path[: len(path) - len(inside) + 1]].take(
                state, stager, secrets, path, plan.entries, pack
            )
        else:
            made = _parsed(config, stager, path, entry, pack, remover(skill) if (skill := folder_of(path)) else None)
        if isinstance(made, dict):
            plan.files |= made
        else:
            plan.left_out.append(Outcome(entry.path, path, *made))
    plan.staged = stager.finish()
    return plan


def put(draft: Draft, who: Identity, plan: Plan) -> dict[str, Any]:
    before, existing = draft.state.root, _existing(draft.state, plan)
    kept, left_out = existing if plan.policy == "skip" else {}, list(plan.left_out)
    left_out += [Outcome(plan.entries[path].path, path, "skipped", "already exists") for path in kept]
    for path in existing.keys() - kept.keys():
        draft.do(Remove(path))
    draft.attach(plan.staged)
    paths = sorted(path for path in {*plan.entries, *plan.files} if kept.keys().isdisjoint(_above(path)))
    goes = {entry.path: path for path in paths if (entry := plan.entries.get(path))}
    archives = {path: turns for session in plan.sessions.values() for path, turns in session.archives.items()}
    for path in paths:
        entry = plan.entries.get(path) or Entry(kind="file", path="")
        tagging = Tagging.model_construct(tags=entry.tags)  # An entry can gather more than one request may give.
        if file := plan.files.get(path):
            known = (each for each in entry.sources if each[1] < archives.get(goes.get(each[0], ()), 0))
            sources = tuple(Source(goes[at], draft.key, index, said, time) for at, index, said, time in known)
            if entry.periods and uris.context_type(path) == "memory":
                periods, history = tuple(starmap(Period, entry.periods)), tuple(starmap(Revision, entry.history))
                file = replace(file, timeline=Timeline(periods, history, entry.edited))
            put_file(draft, who, path, replace(file, sources=sources), tagging)
        elif entry.kind == "directory":
            check_room(draft.state.root, path)
            imported = Imported(**entry.imported.model_dump()) if entry.imported else None
            imported = replace(imported or Imported(""), id=draft.key) if path in archives else imported
            draft.do(PutDirectory(path, entry.description, retagged((), tagging), imported))
            if session := plan.sessions.get(path):
                session.put(draft, who, entry)
        elif isinstance(old := tree.get(before, path), File):  # What the pack may not bring, it does not take away.
            draft.do(PutFile(path, old))
    placed = {name: path for name, path in goes.items() if tree.get(draft.state.root, path)}
    for path in reversed(placed.values()):  # A directory's basis holds its children's summaries.
        entry, node = plan.entries[path], tree.require(draft.state.root, path)
        if entry.summary and (not isinstance(node, File) or node.text.hex() == entry.text):
            key = key_of(b"pack/" + basis_of(node) + "\n".join(entry.summary).encode())
            draft.do(PutSummary(Written(key, basis_of(node), *entry.summary), path))
        if links := {placed[at]: why for at, why in entry.links if at in placed}:
            draft.do(PutRelations(path, tuple(links.items())))
    configs, stored = draft.state.privacy, plan.files.keys() & paths
    for moved in plan.moved:
        if not stored.isdisjoint(moved.values):
            keep(draft, who, before, moved, moved.values.keys() - stored)
    for each in plan.secrets:
        name = PutSecrets(who.user, each.category, each.target_key).name
        if plan.policy == "overwrite" or name not in configs:
            privacy.put(draft, who, each, merge=draft.state.privacy.get(name) != configs.get(name))
        else:
            left_out.append(Outcome(f"privacy/{each.category}/{each.target_key}", (), "skipped", "already exists"))
    result = {
        "uri": uris.show(plan.root),
        "file_count": len(stored),
        "session_count": sum(path in plan.sessions for path in paths),
        "left_out_count": len(left_out),
        "left_out": [{"path": each.path, "status": each.status, "reason": each.reason} for each in left_out[:REPORTED]],
        "errors": [f"{each.path} {each.reason}" for each in left_out if each.status == "failed"][:REPORTED],
    }
    return tasks.start(draft, who, "import_pack", plan.root, result)


def _placed(who: Identity, request: requests.Restore, pack: Opened) -> Plan:
    """Where each entry goes, which must be where the caller may write."""
    if isinstance(request, requests.Import) != bool(pack.origin):
        wanted = "one directory. Import it under a parent" if pack.origin else "a backup. Restore it"
        raise InvalidArgument(f"This pack is {wanted}.")
    root = (*who.resolve(request.parent), pack.name) if isinstance(request, requests.Import) else ()
    homecoming = root == pack.origin and len(root) <= 2
    owner = _owner(who, request, pack) if homecoming else ""

    def target(place: Path) -> Path:
        path = root + place
        return who.resolve(uris.show((*who.home, *path[2:]) if path[:2] == ("user", owner) else path))

    plan = Plan(target(()), request.policy)
    for place, entry in pack.entries.items():
        match origin := pack.origin + place:
            case ("user", user, *rest) if homecoming and user != owner:
                plan.left_out += [Outcome(entry.path, (), "skipped", "is another user's space")] * (not rest)
            case ("user", _, "privacy", _, _, "current.json") if target(place)[:3] == (*who.home, "privacy"):
                plan.secrets.append(privacy.NewSecrets.parse(pack.read(entry.member)))
            case ("user", _, "privacy", *_):
                reason = "is of a privacy config, whose current values alone are taken, and only into viking://~"
                plan.left_out += [Outcome(entry.path, (), "skipped", reason)] * (entry.kind == "file")
            case _:
                inside = uris.below_sessions(path := target(place))
                whole_session = inside == uris.below_sessions(origin) and len(inside or ()) <= len(place) + 1
                if not (entry.kind == "directory" and is_fixed(who, path)):
                    (who.removable if whole_session else who.writable)(uris.show(path))
                    if (
                        is_fixed(who, path)
                        or path in plan.entries
                        or (entry.kind == "file" and inside is not None and len(inside) < 2)
                    ):
                        raise InvalidArgument(f"The pack's {entry.path!r} has no place there. Choose another parent.")
                    plan.entries[path] = entry
    return plan


def _owner(who: Identity, request: requests.Restore, pack: Opened) -> str:
    users = sorted({path[1] for place in pack.entries if len(path := pack.origin + place) > 1 and path[0] == "user"})
    owner = request.user_id or (users[0] if len(users) == 1 else who.user)
    if users and owner not in users:
        message = f"The pack has the spaces of {', '.join(users[:20])}, but not of {owner}. Give yours as user_id."
        raise InvalidArgument(message)
    return owner


def _existing(state: State, plan: Plan) -> dict[Path, tree.Node]:
    tops = (path for path in plan.entries if path[:-1] not in plan.entries)
    existing = {path: node for path in tops if (node := tree.get(state.root, path))}
    if existing and plan.policy == "fail":
        uri = uris.show(min(existing))
        raise Conflict(f"{uri} already exists. Set on_conflict to overwrite or skip.", resource=uri)
    return existing


def _above(path: Path) -> list[Path]:
    return [path[:depth] for depth in range(1, len(path) + 1)]


def _parsed(config: Config, stager: Stager, path: Path, entry: Entry, pack: Opened, remover: Remover | None) -> Made:
    """Of an import's rules, only that for secrets holds."""
    data, media = pack.read(entry.member), str(entry.media)
    if reason := reason_by_name(path[-1]) or reason_by_content(data):
        return "skipped", reason
    if remover and (cleaned := remover.cleaned(path, data)) is not data:
        return {path: derive(path[-1], cleaned, cleaned.decode(), stager)}
    origin = (*pack.origin, *entry.path.split("/"))
    if not entry.indexed or (not entry.text and uris.below_sessions(origin)):  # A session's record is not masked.
        return {path: unindexed(data, stager)}
    if entry.text:
        encoded = pack.read(entry.text_member) if entry.text_member else data * (entry.text == entry.sha256)
        text = encoded.decode(errors="replace")
        converted = bool(entry.text_member) and text != text_of(data)
    else:
        text, converted, media = any_text(path[-1], data, config)
        if "memory" in map(uris.context_type, (path, origin)):
            text = without_fields(text)
    if converted and (reason := reason_by_content(text.encode())):
        return "skipped", reason
    if reason := exposure(path, data, text):
        return "failed", reason
    file = derive("converted.md" if converted else path[-1], data, text, stager, media)
    return {path: replace(file, described=entry.described, import_mark=entry.import_mark, extractive=entry.extractive)}
