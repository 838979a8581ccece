"""The commands that run on Ray: on the cluster at $RAY_ADDRESS, or a private one."""

import functools
import json
import shlex
import signal
import sys
import time
from collections.abc import Callable
from contextlib import redirect_stdout
from typing import Any

import click

from viking_ray import limits, uris
from viking_ray.cli import terminal
from viking_ray.cli.group import CONFIG_HELP, EMBEDDER_HELP, import_options, main
from viking_ray.client import SyncOpenViking

PARTIAL = 3  # The exit status of a job that stored some of its files. 1 is for none, and 2 for bad usage.


def on_store(function: Callable[..., None]) -> Callable[..., None]:
    @click.option("--data", metavar="PATH_OR_URL", help="The store: a folder or an fsspec URL.")
    @click.option("--config", "file", metavar="FILE", help=CONFIG_HELP)
    @functools.wraps(function)
    def run(data: str | None, file: str | None, embedder: str | None = None, **options: Any) -> None:
        from pydantic import SecretStr

        from viking_ray.config import load_config

        keys = {name: options.pop(name, None) for name in ("host", "port", "read_only", "root_key_file", "auth_mode")}
        keys["import_roots"] = list(options.pop("import_roots", ())) or None
        if (root_key := options.pop("root_key", None)) is not None or keys["root_key_file"] is not None:
            if not (root_key or keys["root_key_file"]):  # An unset variable must not open the server.
                raise click.UsageError("The root key is empty. Make one with `openssl rand -hex 32`.")
            keys["root_key"] = SecretStr(root_key or "")
        function(load_config(file, embedder, data=data, **keys), **options)

    return run


def configured(function: Callable[..., None]) -> Callable[..., None]:
    return on_store(click.option("--embedder", metavar="NAME", help=EMBEDDER_HELP)(function))


def _identity(context: click.Context, option: click.Parameter, account: str) -> Any:
    from viking_ray.identity import ACCOUNT, Identity

    if not ACCOUNT.fullmatch(account):
        raise click.BadParameter("it may have up to 64 small letters, digits, _ and -.")
    return Identity(account, local=True)


account = click.option(
    "--account", "who", default="default", show_default=True, callback=_identity, help="Whose it is."
)
as_json = click.option("--json", "as_json", is_flag=True, help="Print the result as JSON.")


@main.command()
@configured
@click.option("--host", metavar="ADDRESS", help="Beyond loopback it needs a root key. [127.0.0.1]")
@click.option("--root-key", metavar="KEY", help="Turns keys on. Safer from ps: $VIKING_RAY_ROOT_KEY, or a file.")
@click.option("--root-key-file", metavar="FILE")
@click.option("--auth-mode", type=click.Choice(["dev", "api_key", "trusted"]), help="[api_key with a root key]")
@click.option("--import-root", "import_roots", multiple=True, metavar="PATH_OR_URL", help="Callers may import from it.")
@click.option("--port", type=click.IntRange(1, 65534), help="[1933]")
@click.option("--read-only", is_flag=True, default=None, help="Follow a store that another server writes.")
@click.option("--replicas", type=click.IntRange(1), help="Gateways. [1]")
@click.option("--max-replicas", type=click.IntRange(1), help="Add gateways under load, up to this many.")
@click.option("--shards", type=click.IntRange(1, limits.GROUPS), help="Groups that the shards are dealt to. [1]")
@click.option("--shard-replicas", type=click.IntRange(1, limits.REPLICAS), help="Actors for each group. [1]")
@click.option("--shard-size", type=click.IntRange(1), metavar="PASSAGES", help="Split a shard above this. [50000]")
@click.option("--import", "source", metavar="SOURCE", help="First import this, as ingest does.")
@click.option("--ask", metavar="QUESTION", help="Then show the answer to this, and the path that led to it.")
def serve(config: Any, source: str | None, ask: str | None, **cluster: int | None) -> None:
    """Serve a store."""
    given = {name: value for name, value in cluster.items() if value}
    config = config.model_copy(update={"cluster": config.cluster.model_copy(update=given)})
    if ask and config.mode != "dev":
        raise click.UsageError("--ask has no user's key to ask with. Leave it out, and use find.")
    click.echo("Starting…", err=True)
    from viking_ray.serve.server import running

    try:
        with running(config) as server:
            signal.signal(signal.SIGTERM, signal.default_int_handler)  # Ray has set its own by now.
            if source:
                terminal.echo(terminal.tally(server.ingest(source)))
            if ask:
                with SyncOpenViking(url=server.url) as client:
                    terminal.echo(f"\n$ viking-ray find --trace --limit 3 {shlex.quote(ask)}\n")
                    terminal.echo(terminal.found(client.find(ask, limit=3, include_provenance=True)) + "\n")
            click.echo(f"Serving on {server.url} (open it for the console; API at /docs). Ctrl-C stops it.")
            while True:
                time.sleep(3600)
    except KeyboardInterrupt:
        click.echo("Stopped.", err=True)


@main.command()
@click.argument("sources", nargs=-1)
@configured
@click.option("--manifest", metavar="FILE", help="CSV, JSONL or Parquet, with a row for each source.")
@click.option("--to", metavar="URI", help="The root of a lone SOURCE. Several, or a manifest's, go under it by name.")
@import_options
@click.option(
    "--processing-mode",
    type=click.Choice(["vectors_only", "semantic_and_vectors"]),
    help="vectors_only keeps it from the LLM.",
)
@click.option("--report", default="ingest-report.parquet", show_default=True, metavar="PATH_OR_URL")
@click.option("--dry-run", is_flag=True, help="Store nothing and call no model; say what it would cost.")
@click.option("--retry-failed", is_flag=True, help="Leave out the sources that the report shows sound.")
@account
@as_json
def ingest(
    config: Any,
    sources: tuple[str, ...],
    manifest: str | None,
    to: str | None,
    report: str,
    dry_run: bool,
    retry_failed: bool,
    who: Any,
    as_json: bool,
    **fields: Any,
) -> None:
    """Import folders, archives, URLs and git repositories in bulk, whether or not a server is up.

    Run it again to resume, or to bring in what changed. It exits with 0 if nothing failed, 3 if some files did, and 1
    if none was stored.
    """
    if not sources and not manifest:
        raise click.UsageError("Give at least one SOURCE, or --manifest.")
    from viking_ray.ingest.manifest import read_manifest
    from viking_ray.jobs.commands import run_ingest
    from viking_ray.requests import Add

    shared, lone = {name: value for name, value in fields.items() if value}, len(sources) == 1 and not manifest
    rows: list[dict[str, Any]] = [{"path": source, "to": to if lone else None} for source in sources]
    rows += [row.model_dump(exclude_unset=True) for row in read_manifest(manifest)] if manifest else []
    for row in rows:  # A row's own value wins over an option's, but these two add up.
        row |= {name: [*shared[name], *row.get(name, ())] for name in ("tags", "exclude") if name in shared}
    wanted = [Add.parse(shared | row) for row in rows]
    with redirect_stdout(sys.stderr):  # Where Ray repeats what its workers print.
        tally = run_ingest(config, who, wanted, to or "viking://resources", report, dry_run, retry_failed)
    _conclude(tally, as_json, f"Report: {report}\n" * (bool(tally.files) and not dry_run))


@main.command()
@click.argument("uri", default=uris.SCHEME)
@configured
@click.option("--summaries", is_flag=True, help="Write summaries again where their model or prompt has changed.")
@click.option("--force", is_flag=True, help="Embed everything again; with --summaries, also summarise and describe it.")
@account
@as_json
def reindex(config: Any, who: Any, uri: str, summaries: bool, force: bool, as_json: bool) -> None:
    """Move a store to the configured embedder or prompts, and retry what failed, while queries go on."""
    from viking_ray.jobs.commands import run_reindex

    with redirect_stdout(sys.stderr):
        tally = run_reindex(config, who, uri, summaries, force)
    _conclude(tally, as_json, "")


@main.command()
@configured
def doctor(config: Any) -> None:
    """Try the storage, Ray and each model, and say what to fix."""
    from viking_ray.jobs.doctor import findings

    failed = False
    for part, ok, detail in findings(config):
        terminal.echo(f"{'ok' if ok else 'FIX':5}{part:15}{' '.join(detail.split())}\n")
        failed |= not ok
    sys.exit(int(failed))


def _conclude(tally: Any, as_json: bool, footer: str) -> None:
    terminal.echo(
        json.dumps(tally._asdict(), ensure_ascii=False, indent=2) + "\n" if as_json else terminal.tally(tally) + footer
    )
    sys.exit(0 if not tally.failures else PARTIAL if tally.stored else 1)
