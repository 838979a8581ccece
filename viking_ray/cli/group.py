"""What all commands share."""

import json
from collections.abc import Callable
from typing import Any

import click

from viking_ray import __version__
from viking_ray.cli import terminal
from viking_ray.errors import VikingError

CONFIG_HELP = "A TOML file, or an ov.conf. Default: $VIKING_RAY_CONFIG."
EMBEDDER_HELP = "minilm, static, or PROVIDER:MODEL. Default: the configured one, else the store's, else minilm."
SECTIONS = {
    "Search": "find search ask grep glob",
    "Browse": "ls tree abstract overview read",
    "Change": "add ingest watches write mv rm export import",
    "Agents": "connect disconnect mcp session skill privacy",
    "Serve": "serve status scale admin doctor bench",
    "Upkeep": "reindex check vacuum backup restore make-key rotate-key encrypt decrypt",
}


def import_options(function: Callable[..., Any]) -> Callable[..., Any]:
    options = [
        click.option("--ref", help="The branch, tag or commit of a git source."),
        click.option("--include", multiple=True, metavar="PATTERN", help="Take only the files that match."),
        click.option("--exclude", multiple=True, metavar="PATTERN", help="Leave out the files that match."),
        click.option("--keep-generated", is_flag=True, help="Take vendored, generated and minified files too."),
        click.option("--tag", "tags", multiple=True, metavar="KEY=VALUE"),
        click.option("--reason", help="Why it is added. It steers an LLM's summaries."),
        click.option("--instruction", help="How an LLM should summarise it."),
        click.option(
            "--confirm-removal",
            is_flag=True,
            help="Allow the removals that another source, a narrower filter or a vanished directory causes.",
        ),
    ]
    for option in reversed(options):
        function = option(function)
    return function


class Commands(click.Group):
    def format_commands(self, ctx: click.Context, formatter: click.HelpFormatter) -> None:
        for title, names in SECTIONS.items():
            with formatter.section(title):
                formatter.write_dl([(name, self.commands[name].get_short_help_str(200)) for name in names.split()])

    def invoke(self, ctx: click.Context) -> Any:
        try:
            return super().invoke(ctx)
        except VikingError as error:
            if ctx.meta.get("json"):
                click.echo(json.dumps({"error": error.to_wire()}))
            raise click.ClickException(terminal.inert(str(error))) from None


@click.group(cls=Commands, context_settings={"help_option_names": ["-h", "--help"]})
@click.version_option(__version__)
def main() -> None:
    """A context database for AI agents."""
