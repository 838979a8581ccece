"""The commands that put the store in a model's hands."""

import asyncio
import os
import sys
from collections.abc import AsyncIterator
from contextlib import AsyncExitStack, asynccontextmanager
from functools import partial
from pathlib import Path
from typing import TYPE_CHECKING, Any

import click

from viking_ray.cli import browsing, terminal
from viking_ray.cli.group import main
from viking_ray.client import AsyncOpenViking
from viking_ray.errors import FailedPrecondition
from viking_ray.transports import Caller, Remote

if TYPE_CHECKING:
    from viking_ray.agents.tools import Tools

say = partial(click.echo, err=True)
_CONNECTION = ("url", "data", "embedder", "config", "account", "user", "actor_peer_id")
_OPTIONS = [
    *(option for option in browsing.find.params if option.name in _CONNECTION),
    click.Option(["--home"], type=Path, metavar="FOLDER", help="Use only the URL and key that connect saved there."),
]


@asynccontextmanager
async def _tools(home: Path | None, data: str | None, **connection: Any) -> AsyncIterator["Tools"]:
    from viking_ray.agents.tools import Tools
    from viking_ray.hooks.home import Home
    from viking_ray.hooks.places import place_of

    own = Home(home) if home else Home.default()
    place = partial(place_of, os.getcwd(), own)
    if not home:
        async with AsyncOpenViking(data, **connection) as client:
            yield Tools(client._call, place)
        return
    if not (saved := own.connection()):
        raise FailedPrecondition(f"{home} holds no connection. Run `viking-ray connect`.")
    yield Tools((remote := Remote(saved.url, saved.api_key, None, Caller(None, None, None))).call, place)
    await remote.close()


@main.command(params=list(_OPTIONS))
def mcp(**connection: Any) -> None:
    """Serve MCP on standard input and output, for an agent that starts this command."""
    from mcp.server.stdio import stdio_server

    from viking_ray.agents.server import server

    async def serve() -> None:
        async with _tools(**connection) as tools, stdio_server() as (incoming, outgoing):
            await (offered := server(tools)).run(incoming, outgoing, offered.create_initialization_options())

    asyncio.run(serve())


@main.command(params=list(_OPTIONS))
@click.argument("question", required=False)
def ask(question: str | None, **connection: Any) -> None:
    """Answer from the store, with citations. Without a question, chat. The LLM is that of --config, if any."""
    from viking_ray.agents.asking import Agent
    from viking_ray.config import load_config
    from viking_ray.models.loading import load_chat

    llm = load_config(connection["config"]).llm
    chat, chatting = load_chat(llm) if llm else None, question is None and sys.stdin.isatty()
    with asyncio.Runner() as runner:  # Input is read outside the loop, so that Ctrl-C ends it at once.
        tools = runner.run((stack := AsyncExitStack()).enter_async_context(_tools(**connection)))
        agent = Agent(tools, chat, llm.context_tokens if llm else 0, lambda text: say(terminal.inert(text)))
        try:
            say("Ask, and end with Ctrl-D." * chatting, nl=chatting)
            for asked in filter(str.strip, sys.stdin) if question is None else [question]:
                terminal.echo(runner.run(agent.answer(asked.strip())) + "\n" * (1 + (question is None)))
        finally:
            runner.run(stack.aclose())
