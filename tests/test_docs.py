"""The manual matches the program."""

import json
import re
import shlex
import shutil
import tomllib
from pathlib import Path

import click
import pytest
from click.testing import CliRunner

from viking_ray import SyncOpenViking
from viking_ray.cli import main
from viking_ray.config import parse_config
from viking_ray.routes import ROUTES

CHECKOUT = Path(__file__).parent.parent
PAGES = [CHECKOUT / "README.md", CHECKOUT / "CHANGELOG.md", *sorted(CHECKOUT.glob("docs/*.md"))]
FENCED = re.compile(r"^```(\w*)\n(.*?)^```", re.DOTALL | re.MULTILINE)
each_page = pytest.mark.parametrize("page", PAGES, ids=lambda page: page.name)


def blocks(page, *languages):
    return [text for language, text in FENCED.findall(page.read_text()) if language in languages]


def prose(page):
    return FENCED.sub("", page.read_text())


def anchors(page):
    headings = re.findall(r"^#+ (.*)", prose(page), re.MULTILINE)
    return {re.sub(r"[^\w -]", "", heading.lower()).replace(" ", "-") for heading in headings}


@each_page
def test_links_lead_somewhere(page):
    for path, anchor in re.findall(r"\]\((?!https?:)([^)#]*)#?([^)]*)\)", prose(page)):
        target = page.parent / (path or page.name)
        assert target.exists(), path
        assert not anchor or anchor in anchors(target), f"{path}#{anchor}"


def test_the_pages_that_the_source_names_exist():
    sources = [file for top in ("viking_ray", "actors", "jobs", "serve") for file in (CHECKOUT / top).rglob("*.py")]
    sources += [file for file in (CHECKOUT / "configs").rglob("*") if file.is_file()]
    named = {name for file in sources for name in re.findall(r"(?<![/\w])docs/[a-z-]+\.md", file.read_text())}
    assert named
    assert [name for name in named if not (CHECKOUT / name).exists()] == []


def test_every_operation_is_listed():
    page = (CHECKOUT / "docs/api.md").read_text()
    assert [name for name in ROUTES if f"`{name}`" not in page] == []


def test_the_help_lists_every_command():
    listed = re.findall(r"^  ([a-z][a-z-]+)  ", CliRunner().invoke(main, ["--help"]).output, re.MULTILINE)
    assert sorted(listed) == sorted(main.commands)


def parse(line, whole):
    """As far as the command would before it runs. A sentence may name a command without its arguments."""
    command, words = main, shlex.split(line, comments=True)
    while isinstance(command, click.Group) and words and not words[0].startswith("-"):
        command = command.commands.get(words.pop(0))
        assert command, f"No such command: {line}"
    try:
        command.make_context(command.name, [word for word in words if word != "--help"])
    except (click.MissingParameter, click.exceptions.NoArgsIsHelpError):
        assert not whole, f"Something is missing: {line}"
    except click.UsageError as error:
        pytest.fail(f"{error.format_message()} In: {line}")


@each_page
def test_command_lines_parse(page, monkeypatch):
    monkeypatch.setattr(click.Path, "convert", lambda self, value, *_: value)  # The reader's files are not here.
    command = re.compile(r"(?:^|[ (]|bin/)viking-ray ([^)&;|<>\n]*)", re.MULTILINE)
    typed = [
        line for block in blocks(page, "console") for line in re.findall(r"^\$ (?:.*\\\n)*.*", block, re.MULTILINE)
    ]
    for line in command.findall("\n".join(typed + blocks(page, "sh")).replace("\\\n", " ")):
        parse(line, whole=True)
    for line in command.findall("\n".join(re.findall(r"`([^`]+)`", prose(page).replace("\n", " ")))):
        parse(line, whole=False)


@each_page
def test_configurations_load(page, monkeypatch):
    monkeypatch.setenv("OPENAI_API_KEY", "unused")
    for block in blocks(page, "toml"):
        settings = tomllib.loads(block)
        if "scopes" not in settings:  # The hooks' rules, which test_hooks.py follows.
            parse_config(settings, page.name)
    for block in blocks(page, "json"):
        json.loads(block)


def examples(page):
    """Without those that need a bulk job's report, or OpenViking."""
    return [block for block in blocks(page, "python") if not re.search("ingest-report|OLD_URL", block)]


@pytest.mark.parametrize("page", list(filter(examples, PAGES)), ids=lambda page: page.name)
def test_python_examples_print_what_their_comments_say(page, tmp_path, monkeypatch, capsys):
    monkeypatch.chdir(tmp_path)
    monkeypatch.setenv("VIKING_RAY_EMBEDDING__PROVIDER", "static")
    (tmp_path / "docs").mkdir()
    for name in ("encryption.md", "operations.md"):
        shutil.copy(CHECKOUT / "docs" / name, tmp_path / "docs")
    with SyncOpenViking(path="given") as client:
        client.add_resource("docs", wait=True)
        for example in examples(page):
            exec(example, {"client": client})
            printed, promises = capsys.readouterr().out, re.findall(r"print\(.*\)  # (.*)", example)
            assert promises
            assert [promise for promise in promises if promise.strip("…") not in printed] == []
