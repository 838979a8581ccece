"""Which project a folder is in. Clones and worktrees of one repository are one project; namesakes are not."""

import hashlib
import re
import sqlite3
import subprocess
from contextlib import suppress
from pathlib import Path
from typing import NamedTuple

from viking_ray.errors import FailedPrecondition
from viking_ray.hooks.home import Home

_REPOSITORIES = (".git", ".hg", ".jj", ".svn")
_MARKS = ("AGENTS.md", "CLAUDE.md", "GEMINI.md", "pyproject.toml", "package.json", "Cargo.toml", "go.mod", "pom.xml")


class Project(NamedTuple):
    root: str = ""
    slug: str = ""
    checkout: str = ""  # The root, or for a worktree that of its main checkout.


def project_at(folder: str, home: Home) -> Project:
    """The nearest repository, or else the outermost folder with a project's file. The home folder is never one."""
    here, users = Path(folder).resolve(), Path.home().resolve()
    above = [path for path in (here, *here.parents) if folder and not users.is_relative_to(path)]
    roots = [path for path in above if any((path / name).exists() for name in _REPOSITORIES)]
    roots += [path for path in reversed(above) if any((path / name).exists() for name in _MARKS)]
    return registered(roots[0], home) if roots else Project()


def registered(root: Path, home: Home) -> Project:
    checkout, origin = root, ""
    if (root / ".git").is_file() and (common := Path(_git(root, "rev-parse", "--git-common-dir"))).name == ".git":
        checkout = (root / common).resolve().parent
    if (root / ".git").exists():  # One address, whatever the protocol, the port and the credentials.
        origin = re.sub(r"(://[^/]*):\d+/", r"\1/", _git(root, "config", "remote.origin.url"))
        origin = re.sub(r"^(\w+://)?([^/]*@)?|(\.git)?/*(\?.*)?$", "", origin)
    local, identity = _digest(str(checkout)), _digest(origin.replace(":", "/").lower() or str(checkout))
    name = slug_of(re.split("[/:]", origin)[-1] or checkout.name)
    slug = name
    with suppress(FailedPrecondition), home.database() as database:  # A full disk must not stop the hook.
        # A project that gains its first remote stays itself.
        database.execute(
            "UPDATE OR IGNORE projects SET identity = ?1 WHERE identity = ?2 AND ?1 != ?2", (identity, local)
        )
        for candidate in (name, get_unique_slug(name, identity)):
            database.execute("INSERT OR IGNORE INTO projects VALUES (?, ?)", (candidate, identity))
        (slug,) = database.execute("SELECT slug FROM projects WHERE identity = ?", (identity,)).fetchone()
    return Project(str(root), slug, str(checkout))


def get_unique_slug(name: str, identity: str) -> str:
    return f"{name}-{identity[:8]}"


def get_remote_identity(database: sqlite3.Connection, project: Project) -> str:
    """The hash of the project's remote, which is the same on every machine. Empty if it has no remote."""
    row = database.execute("SELECT identity FROM projects WHERE slug = ?", (project.slug,)).fetchone()
    return row[0] if row and row[0] != _digest(project.checkout) else ""


def slug_of(name: str, longest: int = 40) -> str:
    return re.sub(r"[^\w.]+", "-", name.lower())[:longest].strip("-.") or "project"


def _digest(text: str) -> str:
    return hashlib.sha256(text.encode(errors="replace")).hexdigest()


def _git(root: Path, *args: str) -> str:
    with suppress(FileNotFoundError):
        return subprocess.run(["git", *args], cwd=root, capture_output=True, text=True, errors="replace").stdout.strip()
    return ""
