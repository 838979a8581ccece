"""`viking-ray session`."""

import json
import sys
from typing import Any

import click

from viking_ray.cli import terminal
from viking_ray.cli.browsing import Client, command
from viking_ray.cli.group import main
from viking_ray.errors import InvalidArgument

session_id = click.argument("session_id")


@main.group()
def session() -> None:
    """Keep conversations, and turn them into memories."""


def _context(result: Any) -> str:
    lines = [each.abstract for each in result.pre_archive_abstracts] + [result.latest_archive_overview]
    for message in result.messages:
        parts = (
            part.get("text") or f"[{part.get('tool_name') or part.get('uri') or part.type}]" for part in message.parts
        )
        lines.append(f"{message.get('peer_id', message.role)}: {' '.join(parts)}")
    return "".join(map(terminal.line, [*filter(None, lines), f"({result.estimatedTokens} tokens)"]))


def _memories(made: Any) -> str:
    return "".join(f"{memory.uri}\n  {memory.abstract}\n" for memory in made) or "Nothing new was remembered.\n"


@command(terminal.table, session, "ls")
def listed(client: Client) -> Any:
    """List your sessions."""
    return [{"session_id": each.session_id, "mod_time": each.mod_time} for each in client.list_sessions()]


@command(lambda result: f"{result.message_count} live messages, {result.pending_tokens} tokens.\n", session, "add")
@session_id
@click.argument("content", required=False)
@click.option("--role", type=click.Choice(["user", "assistant"]), default="user", show_default=True)
def add(client: Client, session_id: str, content: str | None, role: str) -> Any:
    """Add CONTENT as a message, or the messages on standard input, in JSON or JSON Lines."""
    if content is not None:
        return client.add_message(session_id, role, content)
    from viking_ray.parsing.text import text_of

    text = (text_of(sys.stdin.buffer.read()) or "").strip()
    try:
        messages = (
            json.loads(text)
            if text.startswith("[")
            else [json.loads(each) for each in text.split("\n") if each.strip()]
        )
    except (ValueError, RecursionError) as error:
        raise InvalidArgument(f"Standard input is not a JSON list, or a message on each line: {error}.") from None
    return client.batch_add_messages(session_id, messages)


@command(_context, session)
@session_id
@click.option("--token-budget", default=128_000, show_default=True)
def context(client: Client, **fields: Any) -> Any:
    """Print the summaries of a session's archives, and its newest messages."""
    return client.get_session_context(**fields)


@command(lambda result: terminal.line(result.archive_uri or "There is nothing to commit."), session)
@session_id
@click.option("--keep", "keep_recent_count", default=0, help="Messages to leave live.")
@click.option("--wait/--no-wait", default=True, help="Wait for its summary and memories. Default: wait.")
def commit(client: Client, **fields: Any) -> Any:
    """Archive a session's live messages, and make memories of them."""
    return client.commit_session(**fields)


@command(_memories, session)
@session_id
def extract(client: Client, session_id: str) -> Any:
    """Commit, and print the memories that were made."""
    return client.extract_session(session_id)


@command(lambda result: f"Deleted {result.session_id}.\n", session, "rm")
@session_id
def delete(client: Client, session_id: str) -> Any:
    """Delete a session and its archives. Its memories stay."""
    return client.delete_session(session_id)
