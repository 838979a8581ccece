"""The skills in the tree, however they came there."""

from viking_ray import uris
from viking_ray.hosts import lengthy
from viking_ray.identity import Identity
from viking_ray.ingest.addresses import is_network_url
from viking_ray.secret_scanner import mask_summary
from viking_ray.skills import manifest, places, requests, secrets
from viking_ray.skills.manifest import Json
from viking_ray.store import tree
from viking_ray.store.account import Account, Draft
from viking_ray.store.failures import starting_again
from viking_ray.store.records import DropSecrets, Remove
from viking_ray.store.state import State
from viking_ray.store.tree import Directory
from viking_ray.summaries import summarise
from viking_ray.uris import Path


@lengthy
@starting_again
def listed(account: Account, who: Identity, request: requests.ListSkills) -> Json:
    state, roots = account.look(), places.roots(who, request.target_uri)
    nodes = (tree.get(state.root, root) for root in roots)
    names = sorted({name for node in nodes if isinstance(node, Directory) for name in node.children})
    folders = list(filter(None, (places.meant(state.root, roots, name) for name in names)))
    return _listing(roots, [_describe(account, state, folder)[0] for folder in folders[: request.node_limit]])


@starting_again
def of_hits(account: Account, who: Identity, request: requests.FindSkills, hits: list[Json]) -> Json:
    """Each skill once, with its best hit."""
    state, roots = account.look(), places.roots(who, request.target_uri)
    best: dict[Path, Json] = {}
    for hit in hits:
        if (folder := places.folder_of(uris.parse(hit["uri"]))) and folder == places.meant(
            state.root, roots, folder[-1]
        ):
            best.setdefault(folder, {field: hit[field] for field in ("score", "level", "abstract", "match_reason")})
    chosen = list(best)[: request.limit]
    return _listing(roots, [_describe(account, state, folder)[0] | best[folder] for folder in chosen])


@starting_again
def get(account: Account, who: Identity, request: requests.GetSkill) -> Json:
    state = account.look()
    folder = places.require(state.root, who, request.target_uri, request.name)
    (skill, text), node = _describe(account, state, folder), tree.get(state.root, folder)
    assert isinstance(node, Directory)
    for level, field in enumerate(("abstract", "overview")):
        if request.level in (None, level):
            skill[field] = summarise(node)[level]
    if request.include_content or request.level == 2:
        skill["content"] = secrets.filled(state, who, (*folder, places.MAIN), text)
    if is_network_url(origin := places.origin_of(node)):
        skill["source"] = {"type": "git", "source": origin, "clone_url": origin, "tracked": True}
    if request.include_files:
        skill["files"] = [
            {
                "name": place[-1],
                "uri": (uri := uris.show(folder + place)),
                "path": "/".join(place),
                "is_dir": (is_dir := isinstance(below, Directory)),
                "kind": "directory" if is_dir else "definition" if uri == skill["skill_md_uri"] else "auxiliary",
            }
            for place, below in tree.walk(node, ())
            if place
        ]
    return skill


def delete(draft: Draft, who: Identity, request: requests.Skill) -> Json:
    folder = places.require(draft.state.root, who, request.target_uri, request.name)
    count, config = (
        sum(tree.totals(tree.get(draft.state.root, folder))[:2]),
        secrets.config_of(draft.state, who, folder),
    )
    draft.do(Remove(folder))
    # The config may be that of the other skill of this name.
    deleted = config and (config.current.seal != places.PRIVATE) == uris.within(folder, places.SHARED)
    if config and deleted:
        draft.do(DropSecrets(config.name))
    named = {"name": request.name, "uri": uris.show(folder), "root_uri": uris.show(folder)}
    return named | {"estimated_deleted_count": count, "privacy_deleted": bool(deleted)}


def _describe(account: Account, state: State, folder: Path) -> tuple[Json, str]:
    """With its text. Its name is its folder's, and one that is broken says why."""
    main = places.main_of(state.root, folder)
    assert main
    found = manifest.parse(text := account.read(state, main[1].text).decode())
    skill = {
        "type": "skill",
        "name": folder[-1],
        "uri": uris.show(folder),
        "root_uri": uris.show(folder),
        "skill_md_uri": uris.show(main[0]),
        "description": mask_summary(found.description),
        "tags": found.tags,
        "allowed_tools": found.allowed_tools,
        "content_sha256": main[1].content.hex(),
    }
    return skill | ({"error": found.causes} if found.errors else {}), text


def _listing(roots: list[Path], skills: list[Json]) -> Json:
    return {"root_uris": list(map(uris.show, roots)), "skills": skills, "total": len(skills)}
