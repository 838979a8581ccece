"""Keeping apart two repositories of one name that a user works on from different machines.

Each machine chooses slugs by itself, so the server records which repository a slug belongs to, in a privacy config of
the user's. A machine checks that once for each project, before the slug is first used.
"""

from urllib.error import HTTPError

from viking_ray.errors import Unavailable
from viking_ray.hooks.home import Connection, Home
from viking_ray.hooks.projects import Project, get_remote_identity, get_unique_slug
from viking_ray.hooks.server_calls import call_server

CATEGORY = "project"


def claim_slug(home: Home, connection: Connection, project: Project, may_write: bool) -> Project:
    """Return `project`, with a new slug if another repository has its own. A free slug is claimed if `may_write`."""
    with home.database() as database:
        key = (connection.url, project.slug)
        is_checked = database.execute("SELECT 1 FROM claims WHERE url = ? AND slug = ?", key).fetchone()
        # A slug that this machine has already used stays, or the project would lose its memories.
        is_in_use = database.execute("SELECT 1 FROM visits WHERE url = ? AND slug = ?", key).fetchone()
        identity = get_remote_identity(database, project)
    if is_checked or not identity:
        return project
    try:
        owner = _fetch_owner(connection, project.slug)
        if owner is None and may_write:
            owner = identity
            body = {"values": {"repository": identity}}
            call_server(connection, "privacy_set", body, category=CATEGORY, target_key=project.slug)
    except OSError as error:
        if isinstance(error, HTTPError) and error.code < 500:  # The call that follows reports a wrong key or a quota.
            return project
        raise Unavailable(f"No answer from {connection.url} ({error}). Is `viking-ray serve` running there?") from None
    if owner is None:
        return project
    slug = project.slug if owner == identity or is_in_use else get_unique_slug(project.slug, identity)
    with home.database() as database:
        database.execute("UPDATE projects SET slug = ? WHERE identity = ?", (slug, identity))
        database.execute("UPDATE captures SET slug = ? WHERE slug = ?", (slug, project.slug))
        database.execute("INSERT OR IGNORE INTO claims VALUES (?, ?)", (connection.url, slug))
    return project._replace(slug=slug)


def _fetch_owner(connection: Connection, slug: str) -> str | None:
    try:
        config = call_server(connection, "privacy_get", None, category=CATEGORY, target_key=slug)
    except HTTPError as error:
        if error.code == 404:
            return None
        raise
    return str(config["current"]["values"].get("repository"))
