"""Delivers the captures in order, in a process of its own, so that no agent waits. One runs at a time."""

import asyncio
import fcntl
import json
import sys
import time
from contextlib import closing, suppress
from pathlib import Path
from tempfile import TemporaryDirectory
from typing import TYPE_CHECKING

from viking_ray import masking
from viking_ray.errors import AlreadyExists, InvalidArgument, NotFound, VikingError
from viking_ray.hooks import spool
from viking_ray.hooks.home import Connection, Home
from viking_ray.hooks.places import Place, place_of
from viking_ray.hooks.projects import Project
from viking_ray.hooks.slug_claims import claim_slug

if TYPE_CHECKING:
    from viking_ray.transports import Remote

PATIENCE_SECONDS, PAUSE_SECONDS = 900, 1  # After an outage this long, the next hook tries again.
# Not every agent says when it ends, and any may be killed.
POLICY = {"idle_timeout_seconds": 300, "pending_token_threshold": 20_000}
GUIDES = ("readme", "agents", "claude", "gemini")


def run(home: Home) -> None:
    deadline = time.monotonic() + PATIENCE_SECONDS
    while (connection := home.connection()) and spool.oldest(home):  # Asked again once the lock is let go.
        with closing((home.folder / "courier.lock").open("w")) as lock:
            try:
                fcntl.flock(lock, fcntl.LOCK_EX | fcntl.LOCK_NB)
                asyncio.run(_deliver_all(home, connection))
            except BlockingIOError:
                return
            except VikingError as error:
                home.note("delivery", str(error))
                if not _is_transient(error) or time.monotonic() > deadline:
                    return
                time.sleep(PAUSE_SECONDS)


async def deliver_unspooled(home: Home, capture: spool.Capture) -> None:
    """Deliver a capture that could not be written to disk. This process has the only copy, and retries in an outage."""
    from viking_ray.transports import Caller, Remote

    if capture.kind in ("prompt", "answer") and not capture.text.strip():
        return
    place = place_of(capture.folder, home, Project(capture.root, capture.slug, capture.checkout))
    deadline = time.monotonic() + PATIENCE_SECONDS
    while place.capture and (connection := home.connection()):
        server = Remote(connection.url, connection.api_key, 60, Caller(None, None, None))
        try:
            return await _deliver(server, capture, place)
        except VikingError as error:
            if not _is_transient(error) or time.monotonic() > deadline:
                raise
        finally:
            await server.close()
        await asyncio.sleep(PAUSE_SECONDS)


def _is_transient(error: VikingError) -> bool:
    return error.status >= 500 or error.status == 429


async def _deliver_all(home: Home, connection: Connection) -> None:
    from viking_ray.transports import Caller, Remote

    server = Remote(connection.url, connection.api_key, 60, Caller(None, None, None))
    try:
        while capture := spool.oldest(home):
            project = Project(capture.root, capture.slug, capture.checkout)
            place = place_of(capture.folder, home, project)
            if place.capture:
                place = place_of(capture.folder, home, claim_slug(home, connection, project, may_write=True))
            try:
                if place.capture:
                    await _deliver(server, capture, place)
                if place.capture and capture.root:
                    with suppress(VikingError):  # Over a quota, say. The next capture tries again.
                        await _visit(server, home, connection, Project(capture.root, place.learned_in))
                spool.settle(home, capture)
            except InvalidArgument as error:
                spool.settle(home, capture, str(error))
        home.note("delivery", "")
    finally:
        await server.close()


async def _deliver(server: "Remote", capture: spool.Capture, place: Place) -> None:
    session = {"session_id": place.session(capture.session)}
    if capture.kind in ("compact", "end"):
        with suppress(NotFound):  # Nothing was said in it.
            await server.call("commit_session", session)
        return
    with suppress(AlreadyExists):
        await server.call("create_session", session | place.session_fields | {"auto_commit_policy": POLICY})
    message = {"role": "user" if capture.kind == "prompt" else "assistant", "content": capture.text}
    await server.call("add_message", session | message | {"created_at": capture.time, "sequence": capture.sequence})


async def _visit(server: "Remote", home: Home, connection: Connection, project: Project) -> None:
    """Import its guides, the first time. Where there are keys there are other users, so there they stay private."""
    from viking_ray.parsing.text import text_of

    with home.database() as database:
        if database.execute(
            "SELECT 1 FROM visits WHERE url = ? AND slug = ?", (connection.url, project.slug)
        ).fetchone():
            return
    folder = f"viking://{'~/' * bool(connection.api_key)}resources/projects/{project.slug}"
    for path in Path(project.root).glob("*"):
        is_guide = path.stem.lower() in GUIDES and path.suffix.lower() in ("", ".md", ".rst", ".txt", ".adoc")
        if is_guide and path.is_file() and not path.is_symlink():  # A link could lead to any file of the user's.
            try:
                await server.call("stat", {"uri": f"{folder}/{path.stem}"})
            except NotFound:
                with suppress(InvalidArgument, OSError), TemporaryDirectory() as scratch:  # It is empty, or unreadable.
                    # Nobody asked for this import, so it must not carry a secret away.
                    text = masking.masked(text_of(path.read_bytes()) or "")
                    (copy := Path(scratch, path.name)).write_bytes(text.encode())
                    await server.call("add_resource", {"path": str(copy), "to": f"{folder}/{path.stem}"})
    with home.database() as database:
        database.execute("INSERT OR IGNORE INTO visits VALUES (?, ?)", (connection.url, project.slug))


if __name__ == "__main__":
    if unspooled := sys.stdin.buffer.read():
        asyncio.run(deliver_unspooled(Home(Path(sys.argv[1])), spool.Capture(*json.loads(unspooled))))
    else:
        run(Home(Path(sys.argv[1])))
