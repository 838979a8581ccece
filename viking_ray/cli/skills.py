"""`viking-ray skill`."""

from typing import Any

import click

from viking_ray.cli import terminal
from viking_ray.cli.browsing import Client, command
from viking_ray.cli.group import main

name, source = click.argument("name"), click.argument("source", type=click.Path())
shared = click.option("--shared", "target_uri", flag_value="viking://agent/skills", help="Among the account's skills.")
wait = click.option("--wait/--no-wait", default=True, help="Wait for the models; keywords work at once. Default: wait.")


@main.group()
def skill() -> None:
    """Keep skills, and find them by task."""


def _skills(result: Any) -> str:
    lines = (
        f"{f'{each.score:.2f}  ' if 'score' in each else ''}{each.get('uri') or each.name}\n"
        f"  {each.get('error') or ' '.join(each.description.split())}\n"
        for each in result.skills
    )
    return "".join(lines) or "No skills.\n"


def _added(result: Any) -> str:
    if "task_id" not in result:
        return _skills(result)
    lines = []
    for each in result.skills:
        lines += [each.uri, *(f"  Warning: {warning.message}" for warning in each.warnings)]
        lines += [f"  Moved to your privacy config: {', '.join(each.secrets)}"] * bool(each.secrets)
    return "".join(map(terminal.line, lines + [f"Left out: {f.path} ({f.reason})" for f in result.skipped_files]))


def _verdict(result: Any) -> str:
    lines = [f"Error: {e.message}" for e in result.errors] + [f"Warning: {w.message}" for w in result.warnings]
    return "".join(map(terminal.line, lines + [f"{result.name} is valid."] * result.valid))


@command(_added, skill)
@source
@click.option("--only", "skills", multiple=True, metavar="NAME", help="Of several skills, take this one.")
@click.option("--list", "list_only", is_flag=True, help="Only name the skills in SOURCE.")
@shared
@wait
def add(client: Client, source: str, **fields: Any) -> Any:
    """Add the skills of a folder, archive, repository, SKILL.md, or MCP tool definition in JSON."""
    return client.add_skill(source, **fields)


@command(_added, skill)
@name
@source
@shared
@wait
def update(client: Client, name: str, source: str, **fields: Any) -> Any:
    """Replace a skill with a folder, or only its SKILL.md with a file."""
    return client.update_skill(name, source, **fields)


@command(_skills, skill, "ls")
@shared
def listed(client: Client, **fields: Any) -> Any:
    """List your skills, and the shared ones."""
    return client.list_skills(**fields)


@command(_skills, skill)
@click.argument("query")
@click.option("--limit", "-n", default=5, show_default=True)
@shared
def find(client: Client, **fields: Any) -> Any:
    """Find the skills for a task."""
    return client.find_skills(**fields)


@command(lambda result: result.content, skill)
@name
@shared
def show(client: Client, **fields: Any) -> Any:
    """Print a skill's SKILL.md, with your secrets filled in."""
    return client.get_skill(include_content=True, **fields)


@command(_verdict, skill)
@source
@click.option("--strict", is_flag=True, help="Count every departure from the specification as an error.")
def validate(client: Client, source: str, strict: bool) -> Any:
    """Check a skill against the Agent Skills specification."""
    return client.validate_skill(source, strict=strict)


@command(lambda result: f"Deleted {result.uri}{' and its privacy config' * result.privacy_deleted}.\n", skill, "rm")
@name
@shared
def delete(client: Client, **fields: Any) -> Any:
    """Delete a skill, and your privacy config for it."""
    return client.delete_skill(**fields)
