"""What is recalled where the user works, and whether it is captured: the built-in rules, changed by `rules.toml`.

The file is the user's own. A repository has no say, or a cloned one could ask for another project's memories.
"""

import os
import tomllib
from pathlib import Path
from typing import Any, NamedTuple

from viking_ray.errors import InvalidArgument
from viking_ray.hooks.home import Home
from viking_ray.hooks.projects import Project, project_at, registered, slug_of

SCOPES = {
    "viking://~/memories": "always",
    "viking://~/agent/memories": "always",
    "viking://resources/system": "always",
    "viking://resources/knowledge": "always",
    "viking://~/memories/projects": "project",
    "viking://~/resources/projects": "project",
    "viking://resources/projects": "project",
    "viking://resources/infra": "infrastructure",
    "viking://~/memories/personal": "personal",
    "viking://resources/tool-docs": "never",
}
PERSONAL = "@personal"  # No slug has an @.
_WHEN = ("always", "project", "infrastructure", "personal", "never")
Json = dict[str, Any]


class Place(NamedTuple):
    project: str = ""
    personal: bool = False
    infrastructure: bool = False
    capture: bool = True
    max_tokens: int = 600
    wait_seconds: int = 2
    scopes: dict[str, str] = SCOPES

    @property
    def learned_in(self) -> str:
        """What is personal has a name of its own, since the same project may also be worked on elsewhere."""
        return self.project and self.project + PERSONAL * self.personal

    @property
    def session_fields(self) -> Json:
        return {"project": self.learned_in, "personal": self.personal}

    def session(self, conversation: str) -> str:
        """A conversation that moves to another project goes on in another session."""
        return ".".join(filter(None, [conversation, self.learned_in]))

    def filter(self, own_session: str) -> Json:
        """The most specific scope decides. A conversation is recalled where it was held."""
        holds = {"always": True, "infrastructure": self.infrastructure or not self.project, "personal": self.personal}
        projects = sorted({self.project, self.learned_in} - {""})
        wanted = {f"{uri}/{name}": True for uri, when in self.scopes.items() if when == "project" for name in projects}
        wanted |= {uri: holds.get(when, False) for uri, when in self.scopes.items()}
        unwanted = [uri for uri in wanted if not wanted[uri]] + [f"viking://~/sessions/{own_session}"]

        def under(uri: str, *more: Json) -> Json:
            inside = [other for other in unwanted if not uri.startswith(other + "/")]
            return {"op": "and", "conds": [_is("must", "uri", uri), _is("must_not", "uri", *inside), *more]}

        tags = [f"project={name}" for name in projects]
        here = _is("must", "tags", *tags) if tags else _is("must_not", "tag_keys", "project")
        return {"op": "or", "conds": [under("viking://~/sessions", here), *map(under, filter(wanted.get, wanted))]}


def place_of(folder: str, home: Home, project: Project | None = None) -> Place:
    """`project` is the one that was there at the time, since the folder may be gone."""
    project, here = project or project_at(folder, home), [Path(folder).resolve()] if folder else []
    if project.root:  # Agents make worktrees where they like, and the checkout's rules must hold there too.
        here += [Path(project.checkout, os.path.relpath(each, project.root)).resolve() for each in here]
    try:
        rules = tomllib.loads(home.rules.read_text("utf-8-sig")) if home.rules.exists() else {}
        folders = rules.pop("folders", {})
        place, marked = _changed(Place(), rules, "capture", "max_tokens", "wait_seconds", "scopes"), None
        if relative := [name for name in folders if not os.path.isabs(os.path.expanduser(name))]:
            raise ValueError(f"the folder {relative[0]} must start with / or ~")
        for path, name in sorted((Path(name).expanduser().resolve(), name) for name in folders):
            changed = _changed(place, folders[name], *Place._fields)
            if any(each.is_relative_to(path) for each in here):
                place, marked = changed, path if folders[name].get("personal") else marked
    except (ValueError, TypeError, AttributeError) as error:
        raise InvalidArgument(f"{home.rules} cannot be used: {error}. Mend it, and save it as UTF-8.") from None
    slug = slug_of(place.project) if place.project else project.slug
    return place._replace(project=slug or (registered(marked, home).slug if marked and place.personal else ""))


def _changed(place: Place, rules: Json, *keys: str) -> Place:
    for key, value in rules.items():
        if key not in keys:
            raise ValueError(f"{key} is none of {', '.join(keys)}")
        if type(value) is not type(default := Place._field_defaults[key]):
            raise ValueError(f"{key} takes a value of type {type(default).__name__}")
    scopes = {uri.rstrip("/"): when for uri, when in rules.get("scopes", {}).items()}
    if wrong := [uri for uri, when in scopes.items() if when not in _WHEN or not uri.startswith("viking://")]:
        raise ValueError(f"the scope {wrong[0]} must be a viking:// URI, set to one of {', '.join(_WHEN)}")
    return place._replace(**rules)._replace(scopes=place.scopes | scopes)


def _is(op: str, field: str, *values: str) -> Json:
    return {"op": op, "field": field, "conds": list(values)}
