"""`viking-ray export` and `viking-ray import`."""

from typing import Any

import click

from viking_ray.cli import terminal
from viking_ray.cli.browsing import Client, command


def _arrived(report: Any) -> str:
    lines = [f"{report.uri}: {report.file_count} files, {report.session_count} sessions"]
    lines += [f"Left out: {each.path}: {each.reason}" for each in report.left_out]
    if more := report.left_out_count - len(report.left_out):
        lines.append(f"Left out: {more} more")
    return "".join(map(terminal.line, lines))


@command(terminal.line)
@click.argument("uri")
@click.argument("to", default=".")
def export(client: Client, uri: str, to: str) -> Any:
    """Save a directory as an .ovpack. That of viking:// is a backup of all that you can see."""
    return client.export_ovpack(uri, to)


@command(_arrived, name="import")
@click.argument("file")
@click.argument("parent", required=False)
@click.option("--on-conflict", type=click.Choice(["fail", "overwrite", "skip"]), default="fail", show_default=True)
@click.option("--from-user", "user_id", help="Of a backup with several users, the one whose space becomes yours.")
@click.option("--wait/--no-wait", default=True, help="Wait for the models; keywords work at once. Default: wait.")
def unpack(client: Client, file: str, parent: str | None, **fields: Any) -> Any:
    """Import an .ovpack under PARENT. Without PARENT, restore a backup."""
    return (client.import_ovpack(file, parent, **fields) if parent else client.restore_ovpack(file, **fields)).report
