"""`viking-ray privacy`. Values are never arguments, which other users and the shell's history would see."""

import json
import sys
from typing import Any

import click

from viking_ray.cli import terminal
from viking_ray.cli.browsing import Client, command
from viking_ray.cli.group import main
from viking_ray.errors import InvalidArgument

category, target_key = click.argument("category"), click.argument("target_key")


@main.group()
def privacy() -> None:
    """Keep your secrets, with their versions. They are never indexed or sent to a model."""


def _active(result: Any) -> str:
    return "{category}/{target_key} is at version {version}.\n".format_map(result)


@command(lambda names: "".join(map(terminal.line, names)), privacy, "ls")
def listed(client: Client) -> Any:
    """List your configs."""
    return [f"{name}/{key}" for name in client.privacy_categories() for key in client.privacy_keys(name)]


@command(lambda result: terminal.line(json.dumps(result["values"], ensure_ascii=False, indent=2)), privacy)
@category
@target_key
@click.option("--version", type=int, help="Default: the active one.")
def get(client: Client, version: int | None, **names: str) -> Any:
    """Print a config's values."""
    return client.privacy_get(**names).current if version is None else client.privacy_version(**names, version=version)


@command(_active, privacy, "set")
@category
@target_key
@click.argument("fields", nargs=-1)
@click.option("--replace", is_flag=True, help="Drop the values that are not given.")
@click.option("--reason", "change_reason")
def put(client: Client, fields: tuple[str, ...], replace: bool, **options: Any) -> Any:
    """Add a version. It asks for the value of each of FIELDS, or with none, reads a JSON object from standard input."""
    values = {field: click.prompt(field, hide_input=True, err=True) for field in fields}
    try:
        values = values or json.loads(sys.stdin.buffer.read())
    except (ValueError, RecursionError):
        raise InvalidArgument('Standard input is not JSON. Give an object, as in {"api_key": "…"}.') from None
    return (client.privacy_set if replace else client.privacy_update)(values=values, **options)


@command(terminal.table, privacy)
@category
@target_key
def versions(client: Client, **names: str) -> Any:
    """List a config's versions, without their values."""
    active = client.privacy_get(**names).meta.active_version
    found = (client.privacy_version(**names, version=number) for number in client.privacy_versions(**names))
    shown = ("version", "created_at", "change_reason")
    return [{field: each[field] for field in shown} | {"active": each.version == active} for each in found]


@command(_active, privacy)
@category
@target_key
@click.argument("version", type=int)
def activate(client: Client, **fields: Any) -> Any:
    """Roll back, or forward, to a version."""
    return {name: value for name, value in client.privacy_activate(**fields).items() if name != "values"}


@command(lambda result: f"Deleted {result.category}/{result.target_key}.\n", privacy, "rm")
@category
@target_key
def delete(client: Client, **names: str) -> Any:
    """Delete a config and all its versions."""
    return client.privacy_delete(**names)
