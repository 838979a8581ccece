"""`viking-ray bench`. Its code is in benchmarks/, and its libraries in the `bench` extra."""

import re
from collections.abc import Callable
from pathlib import Path
from typing import Any

import click

from viking_ray.cli import terminal
from viking_ray.cli.group import CONFIG_HELP, main

FOLDER = click.Path(exists=True, file_okay=False, path_type=Path)
NEW_FOLDER = click.Path(file_okay=False, resolve_path=True, path_type=Path)
COUNT = click.IntRange(1)
SECTIONS = {
    "quality": "What is found in each set: by us, with parts left out, and by the peers.",
    "memory": "What context recalls of long conversations, and what a long session costs.",
    "serving": "Throughput and latency: against OpenViking, during imports, and against the bare model.",
    "ingestion": "The speed, memory and storage requests of an import, by stage and by size.",
    "scale": "What a search costs as a store grows, and over shards and replicas.",
}


class Several(click.ParamType[list[Any]]):
    name = "list"

    def __init__(self, each: Any) -> None:
        self._each = click.types.convert_type(each)

    def convert(self, value: Any, param: click.Parameter | None, ctx: click.Context | None) -> list[Any]:
        return [self._each.convert(part, param, ctx) for part in value.split(",") if part]


def _layout(text: str) -> tuple[int, int]:
    if not (match := re.fullmatch(r"([1-9]\d*)x([1-9]\d*)", text)):
        raise ValueError(f"{text} is no layout. Two groups of shards with three replicas each are 2x3.")
    return int(match[1]), int(match[2])


PEERS = ("bm25", "lancedb", "floor", "openviking")
OPTIONS: list[Callable[[Any], Any]] = [
    click.argument("folder", metavar="SETS", type=FOLDER),
    click.option("--work", type=NEW_FOLDER, default=".bench/work", help="Keeps stores and downloads for later runs."),
    click.option("--out", type=NEW_FOLDER, default=".bench/results", help="Gets the results and the report."),
    click.option("--config", "config_file", metavar="FILE", help=CONFIG_HELP),
    click.option("--embedder", metavar="NAME", help="Default: the configured one, else minilm."),
    click.option("--set", "sweeps", multiple=True, metavar="KEY=A,B", help="Also try these values of a setting."),
    click.option("--timed", metavar="SET", help="The set for timings. Default: swebench-django, else the first."),
    click.option("--peers", type=Several(click.Choice(PEERS)), default=",".join(PEERS), help="May be empty."),
    click.option("--openviking", type=FOLDER, help="An environment that has it. Default: one is made in --work."),
    click.option("--queries", type=COUNT, help="Score only the first so many of each set."),
    click.option("--rounds", type=COUNT, default=3, help="How often a timing is taken."),
    click.option("--seconds", type=click.FloatRange(0.01, 3600), default=3.0, help="How long one load lasts."),
    click.option("--files", type=Several(COUNT), default="1,5000", help="The sizes of bulk imports."),
    click.option("--llm-workers", type=Several(COUNT), default="", help="Pools of a scripted LLM to import with."),
    click.option("--passages", type=Several(click.IntRange(100)), default="10000,100000", help="The sizes of stores."),
    click.option("--layouts", type=Several(_layout), default="1x1,2x2", help="SHARDSxREPLICAS, on the largest store."),
    click.option("--answerer", metavar="FILE", help="A configuration whose LLM answers from the recalled context."),
    click.option("--judge", metavar="FILE", help="A configuration whose LLM judges those answers."),
    click.option("--seed", type=click.IntRange(0), default=0),
]


@main.group(context_settings={"show_default": True})
def bench() -> None:
    """Measure quality and speed on labelled sets."""


def _harness() -> Any:
    try:
        from viking_ray.benchmarks import commands
    except ModuleNotFoundError as error:
        raise click.ClickException(f"{error}. Run `pip install '.[bench]'` in the checkout.") from None
    return commands


def _add(name: str, sections: list[str], description: str) -> None:
    def command(**options: Any) -> None:
        harness = _harness()
        failures = harness.measure(sections, options)
        terminal.echo(harness.report(options["out"]) if any(options["out"].glob("*.parquet")) else "")
        if failures:
            raise click.ClickException("\n".join(failures))

    for option in reversed(OPTIONS):
        command = option(command)
    bench.command(name, help=f"{description}\n\nSETS is a set's folder, or a folder of such folders.")(command)


_add("all", list(SECTIONS), "The standard run: every section, then the targets.")
for _name, _description in SECTIONS.items():
    _add(_name, [_name], _description)


@bench.command()
@click.argument("results", type=FOLDER)
def report(results: Path) -> None:
    """Write report.md and its plots into a folder of results."""
    terminal.echo(_harness().report(results))


@bench.command()
@click.argument("before", type=FOLDER)
@click.argument("after", type=FOLDER)
@click.option("--all", "everything", is_flag=True, help="Also list the differences that are within the noise.")
def compare(before: Path, after: Path, everything: bool) -> None:
    """Say which differences between two folders of results exceed the noise."""
    terminal.echo(_harness().compare(before, after, everything))
