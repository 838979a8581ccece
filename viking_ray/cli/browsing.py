"""The commands that talk to a server, or with --data open a store themselves."""

import functools
import json
import os
import sys
import time
from collections.abc import Callable
from contextlib import suppress
from typing import Any

import click

from viking_ray import uris
from viking_ray.cli import terminal
from viking_ray.cli.group import CONFIG_HELP, EMBEDDER_HELP, import_options, main
from viking_ray.client import SyncOpenViking
from viking_ray.errors import InvalidArgument, NotFound, PermissionDenied, ProcessingError
from viking_ray.results import Page

Client = SyncOpenViking


def command(
    show: Callable[[Any], str], group: click.Group = main, name: str | None = None
) -> Callable[[Callable[..., Any]], click.Command]:
    """A command that is given a client, and whose result is printed by `show` or as JSON."""

    def register(function: Callable[..., Any]) -> click.Command:
        @functools.wraps(function)
        def run(data: str | None, as_json: bool, **arguments: Any) -> None:
            click.get_current_context().meta["json"] = as_json
            if (
                data
                and function.__name__ not in ("add", "write", "unpack", "create_account")
                and not (uris.is_url(data) or os.path.isdir(os.path.expanduser(data)))
            ):
                raise NotFound(f"There is no store at {data}. Check the path; add and write make one.")
            connection = ("url", "embedder", "config", "account", "user", "actor_peer_id")
            with Client(data, **{option: arguments.pop(option) for option in connection}) as client:
                result = function(client, **arguments)
            terminal.echo(json.dumps(result, ensure_ascii=False, indent=2) + "\n" if as_json else show(result))
            if result.has_more if isinstance(result, Page) else isinstance(result, dict) and result.get("has_more"):
                click.echo("There is more. Raise --limit, or go on with --offset.", err=True)
            if isinstance(result, dict) and result.get("errors"):
                sys.exit(1)

        registered = group.command(name)(run)
        registered.params += [
            click.Option(["--url"], help="The server. Default: $OPENVIKING_URL, else http://127.0.0.1:1933."),
            click.Option(["--data"], help="Open this store directly, with no server."),
            click.Option(["--embedder"], help=f"With --data: {EMBEDDER_HELP}"),
            click.Option(["--config"], help=f"With --data: {CONFIG_HELP}"),
            click.Option(["--account"], help="With --data, or in trusted mode. Otherwise $OPENVIKING_API_KEY says."),
            click.Option(["--user"], help="As --account."),
            click.Option(["--peer", "actor_peer_id"], help="Hide your other peers."),
            click.Option(["--json", "as_json"], is_flag=True, help="Print the result as JSON."),
        ]
        return registered

    return register


def paged(function: Callable[..., Any]) -> Callable[..., Any]:
    limit = click.option("--limit", "-n", "node_limit", default=1000, show_default=True)
    return limit(click.option("--offset", default=0)(function))


@command(terminal.added)
@click.argument("path")
@click.option("--to", metavar="URI", help="The exact root. Adding to it again updates it.")
@click.option("--parent", metavar="URI", help="The directory to add it under. Default: viking://resources.")
@import_options
@click.option("--watch", "watch_interval", type=float, metavar="MINUTES", help="Have the server repeat this import.")
@click.option("--wait/--no-wait", default=True, help="Wait for the models; keywords work at once. Default: wait.")
def add(client: Client, path: str, wait: bool, tags: tuple[str, ...], **fields: Any) -> Any:
    """Import a file, folder, archive, URL or git repository. For many, use ingest."""
    result = client.add_resource(path, tags=tags or None, **fields)
    if wait:
        _await_vectors(client, result.task_id)
    return result


@command(terminal.found)
@click.argument("query")
@click.option("--in", "target_uri", multiple=True, metavar="URI", help="Search only here.")
@click.option("--limit", "-n", default=5, show_default=True)
@click.option("--level", multiple=True, type=int, help="0 abstracts, 1 overviews, 2 files.")
@click.option("--type", "context_type", multiple=True, help="resource, memory or skill.")
@click.option("--tag", "tags", multiple=True, metavar="KEY=VALUE")
@click.option("--since", help="ISO 8601, or an age such as 2h or 7d.")
@click.option("--until")
@click.option("--trace", "include_provenance", is_flag=True, help="Show the path that retrieval took.")
@click.option("--why", metavar="URI", help="Say why this file is a hit, or is not.")
def find(client: Client, **fields: Any) -> Any:
    """Search by meaning and keywords."""
    return client.find(**fields)


@command(terminal.context)
@click.argument("query")
@click.option("--in", "target_uri", multiple=True, metavar="URI", help="Search only here.")
@click.option("--session", "session_id", metavar="ID", help="Its last turns say what the query refers to.")
@click.option("--tokens", "max_tokens", default=1600, show_default=True, help="The budget.")
@click.option("--detail", help="At most abstract, overview, passages or full.")
@click.option("--type", "context_type", multiple=True, help="resource, memory or skill.")
def search(client: Client, **fields: Any) -> Any:
    """Print the context that a task needs, within a token budget."""
    return client.search(mode="context", **fields)


@command(terminal.listing)
@click.argument("uri", default=uris.SCHEME)
@click.option("--all", "-a", "show_all_hidden", is_flag=True, help="Show hidden files and summaries too.")
@paged
def ls(client: Client, **fields: Any) -> Any:
    """List a directory, with each entry's abstract."""
    return client.ls(**fields)


@command(terminal.listing)
@click.argument("uri", default=uris.SCHEME)
@click.option("--depth", "-L", "level_limit", default=3, show_default=True)
@paged
def tree(client: Client, **fields: Any) -> Any:
    """List everything below a directory."""
    return client.tree(**fields)


@command(str)
@click.argument("uri")
@click.option("--offset", default=0, help="Lines to skip.")
@click.option("--limit", "-n", default=-1, help="Lines to show.")
def read(client: Client, **fields: Any) -> Any:
    """Print a file (L2)."""
    return client.read(**fields)


@command(terminal.line)
@click.argument("uri")
def abstract(client: Client, uri: str) -> Any:
    """Print a directory's abstract (L0)."""
    return client.abstract(uri)


@command(terminal.line)
@click.argument("uri")
def overview(client: Client, uri: str) -> Any:
    """Print a directory's overview (L1)."""
    return client.overview(uri)


@command(lambda result: "".join(f"{match.uri}:{match.line}:{match.content}\n" for match in result.matches))
@click.argument("pattern")
@click.argument("uri", default=uris.SCHEME)
@click.option("--ignore-case", "-i", "case_insensitive", is_flag=True)
@paged
def grep(client: Client, **fields: Any) -> Any:
    """Print the lines that match a regular expression (RE2)."""
    return client.grep(**fields)


@command(lambda result: "".join(f"{uri}\n" for uri in result.matches))
@click.argument("pattern")
@click.argument("uri", default=uris.SCHEME)
@paged
def glob(client: Client, **fields: Any) -> Any:
    """List the entries that match a pattern such as '**/*.md'."""
    return client.glob(**fields)


@command(lambda result: f"Wrote {result.written_bytes} bytes to {result.uri}\n")
@click.argument("uri")
@click.argument("content", required=False)
@click.option("--mode", type=click.Choice(["replace", "create", "append"]), default="replace", show_default=True)
@click.option("--wait/--no-wait", default=True, help="Wait for the vectors. Default: wait.")
def write(client: Client, content: str | None, **fields: Any) -> Any:
    """Write CONTENT, or standard input, to a file."""
    if content is None:
        from viking_ray.parsing.text import text_of

        if (content := text_of(sys.stdin.buffer.read())) is None:
            raise InvalidArgument("Standard input is not text. Convert it first.")
    return client.write(content=content, **fields)


@command(lambda result: f"Moved {result['from']} to {result.to}\n")
@click.argument("from_uri")
@click.argument("to_uri")
def mv(client: Client, **fields: Any) -> Any:
    """Move a file or a directory."""
    return client.mv(**fields)


@command(lambda result: f"Removed {result.uri}\n")
@click.argument("uri")
@click.option("--recursive", "-r", is_flag=True)
def rm(client: Client, uri: str, recursive: bool) -> Any:
    """Remove a file, or with -r a directory."""
    client.stat(uri)  # The API takes a missing path as removed. Typed by a person, it is a mistake.
    return client.rm(uri, recursive)


@command(terminal.watches)
@click.option("--run", "trigger", metavar="URI", help="First run the watch of this root now.")
@click.option("--end", metavar="URI", help="First end the watch of this root.")
def watches(client: Client, trigger: str | None, end: str | None) -> Any:
    """List the imports that repeat."""
    if trigger:
        client.trigger_watch(to_uri=trigger)
    if end:
        client.delete_watch(to_uri=end)
    return client.list_watches()


@command(terminal.status)
def status(client: Client) -> Any:
    """Show what the store holds, what is still to be done, and the nodes and shards that serve it."""
    status = client.get_status()
    with suppress(PermissionDenied):  # With keys on, root sees the cluster, and a user their data.
        status["cluster"] = client.get_cluster()
    return status


@command(terminal.layout)
@click.option("--shards", type=int, help="Groups that the shards are dealt to.")
@click.option("--shard-replicas", type=int, help="Actors for each group.")
@click.option("--hot", type=(str, int), multiple=True, metavar="URI N", help="N replicas for a subtree. 0 ends that.")
def scale(client: Client, hot: tuple[tuple[str, int], ...], **fields: Any) -> Any:
    """Change a running server's groups and replicas. New ones take queries once they are warm."""
    return client.scale(hot=dict(hot), **fields)


def _await_vectors(client: Client, task_id: str) -> None:
    from tqdm import tqdm

    total = client.get_status().pending_passages
    with tqdm(total=total, desc="Embedding", unit="passage", smoothing=0, disable=not total) as bar:
        while (task := client.get_task(task_id)).status == "running":
            status = client.get_status()
            bar.update(max(total - status.pending_passages - bar.n, 0))
            if cause := next(filter(None, (queue.waiting_for for queue in status.queues.values())), None):
                raise ProcessingError(f"The files are stored and found by keyword. Their model work waits: {cause}")
            time.sleep(0.2)
        bar.update(total - bar.n)
    if task.error:
        raise ProcessingError(f"The files are stored and found by keyword, but {task.error}.")
