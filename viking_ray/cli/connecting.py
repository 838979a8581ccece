"""`viking-ray connect` and `disconnect`."""

import asyncio
import os
from contextlib import suppress
from pathlib import Path

import click

from viking_ray.cli import terminal
from viking_ray.cli.group import main
from viking_ray.client import DEFAULT_URL
from viking_ray.errors import FailedPrecondition, NotFound, PermissionDenied, Unauthenticated, VikingError
from viking_ray.hooks.events import EVENTS
from viking_ray.hooks.home import Connection, Home
from viking_ray.transports import Caller, Remote

which = click.argument("client", type=click.Choice([*EVENTS, "all"]))
yes = click.option("--yes", "-y", is_flag=True, help="Do not ask.")
dry_run = click.option("--dry-run", is_flag=True, help="Only show the change.")


@main.command()
@which
@click.option("--url", envvar="OPENVIKING_URL", help=f"Default: $OPENVIKING_URL, the last one, else {DEFAULT_URL}.")
@yes
@dry_run
def connect(client: str, url: str | None, yes: bool, dry_run: bool) -> None:
    """Give a coding agent memory, by MCP and hooks. The key is $OPENVIKING_API_KEY, else the last one for that URL."""
    from viking_ray.connecting.clients import NOTES, is_present

    if not (clients := list(filter(is_present, EVENTS)) if client == "all" else [client]):
        raise NotFound(f"None of {', '.join(EVENTS)} is installed here. Install one, or name it.")
    home = Home.default()
    saved = home.connection()
    url = (url or (saved.url if saved else DEFAULT_URL)).rstrip("/")
    key = os.environ.get("OPENVIKING_API_KEY", "").strip() or (saved.api_key if saved and saved.url == url else None)
    connection = Connection(url, key)
    try:
        asyncio.run(_check(connection))
    except VikingError as error:  # This is when captures pile up.
        raise type(error)(f"{error} {home.waiting()}".strip()) from None
    click.echo(f"{url} answers{', and takes the key' * bool(key)}.")
    own = f"{home.folder}\n  + the URL{' and the key' * bool(key)}, for all clients" * (connection != saved)
    if own and (waiting := home.waiting()):  # It may have been meant for another server, or another user.
        own += f"\n  ! {waiting} What waits will go to {url}, with this key."
    if _apply(clients, home.folder.absolute(), own, yes, dry_run):
        home.save(connection)
        notes = [f"Connected: {', '.join(clients)}. Restart what is running.", *map(NOTES.get, clients), home.waiting()]
        click.echo("\n".join(filter(None, notes)))


@main.command()
@which
@yes
@dry_run
def disconnect(client: str, yes: bool, dry_run: bool) -> None:
    """Undo connect. The memories stay on the server."""
    from viking_ray.connecting.clients import edits

    home, clients, last = Home.default(), list(EVENTS) if client == "all" else [client], False
    with suppress(FailedPrecondition):  # A client whose settings cannot be read may still need the key.
        last = bool(home.connection()) and not any(edits(other, None) for other in EVENTS if other not in clients)
    clients = [each for each in clients if edits(each, None)]
    if _apply(clients, None, f"{home.folder}\n  - the URL and the key" * last, yes, dry_run):
        said = [f"Disconnected: {', '.join(clients)}." * bool(clients), home.waiting()]
        click.echo("".join(f"{line}\n" for line in said if line), nl=False)
        if last:
            home.forget()


async def _check(connection: Connection) -> None:
    """As a hook will call: with this key, and no name from the environment."""
    remote = Remote(connection.url, connection.api_key, 10, Caller(None, None, None))
    try:
        await remote.call("ls", {"uri": "viking://resources", "node_limit": 1})
    except (Unauthenticated, PermissionDenied) as error:
        raise type(error)(f"{error} Set OPENVIKING_API_KEY to a user's key, not the root key.") from None
    finally:
        await remote.close()


def _apply(clients: list[str], folder: Path | None, own: str, yes: bool, dry_run: bool) -> bool:
    """`own` describes the change to the saved connection, which is the caller's to make."""
    from viking_ray.connecting.clients import edits

    files = [file for client in clients for file in edits(client, folder)]
    shown = "\n".join([*("\n  ".join([str(file.path), *file.changes]) for file in files), own]).strip()
    terminal.echo(terminal.line(shown or "Nothing to change."))
    if dry_run:
        return False
    if shown and not yes:
        click.confirm("Make this change?", abort=True)
        files = [file for client in clients for file in edits(client, folder)]  # A client may have saved meanwhile.
    for file in files:
        file.save()
    return True
