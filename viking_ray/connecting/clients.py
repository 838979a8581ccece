"""Where each client keeps its settings, and what they must say. docs/integrations.md gives the sources."""

import os
import re
import shlex
import shutil
import sys
from pathlib import Path
from typing import Any, NamedTuple

from viking_ray.connecting.files import File, Settings
from viking_ray.errors import FailedPrecondition
from viking_ray.hooks.events import EVENTS

NAME = "viking-ray"
# A client starts these in the project's folder. With -E and -P, Python imports nothing from there.
_PYTHON = [sys.executable, "-E", "-P", "-m"]
_HOOK_SECONDS, _LAST_HOOK_SECONDS = 10, 3  # Codex gives a session's end no more.
NOTES = {
    "codex": "Codex skips new or changed hooks until you trust them: start it, and type /hooks.",
    "gemini": "Gemini CLI starts MCP servers and hooks only in folders that you trust.",
    "openclaw": "OpenClaw shows a plugin your conversations only once you allow it: run `openclaw config set "
    f"plugins.entries.{NAME}.hooks.allowConversationAccess true`. If you keep a plugins.allow list, add {NAME} to it. "
    "In a chat app, only the senders in commands.ownerAllowFrom get memory.",
}


class Layout(NamedTuple):
    folder: Path
    servers: Path
    servers_key: tuple[str, ...]
    hooks: Path


def layout(client: str) -> Layout:
    def place(variable: str, default: Path) -> Path:
        return Path(os.path.expanduser(os.environ.get(variable) or default)).absolute()

    home = Path.home()
    if client == "claude-code":
        folder, state = place("CLAUDE_CONFIG_DIR", home / ".claude"), place("CLAUDE_CONFIG_DIR", home)
        return Layout(folder, state / ".claude.json", ("mcpServers",), folder / "settings.json")
    if client == "codex":
        folder = place("CODEX_HOME", home / ".codex")
        return Layout(folder, folder / "config.toml", ("mcp_servers",), folder / "hooks.json")
    if client == "gemini":
        folder = place("GEMINI_CLI_HOME", home) / ".gemini"
        return Layout(folder, folder / "settings.json", ("mcpServers",), folder / "settings.json")
    profile = f"-{os.environ.get('OPENCLAW_PROFILE') or 'default'}".removesuffix("-default")
    folder = place("OPENCLAW_STATE_DIR", place("OPENCLAW_HOME", home) / f".openclaw{profile}")
    file = place("OPENCLAW_CONFIG_PATH", folder / "openclaw.json")
    return Layout(folder, file, ("mcp", "servers"), file)


def is_present(client: str) -> bool:
    where = layout(client)
    return bool(shutil.which(client.removesuffix("-code"))) or any(map(os.path.exists, (where.folder, where.servers)))


def edits(client: str, home: Path | None) -> list[File]:
    """The files that must change for `client` to use the connection in `home`, or with None, to use none."""
    where = layout(client)
    servers = Settings(where.servers)
    hooks = servers if where.hooks == where.servers else Settings(where.hooks)
    files: list[File] = list(dict.fromkeys((servers, hooks)))
    hook = [*_PYTHON, "viking_ray.hooks", client, str(home)] if home else []
    if expanded := [part for part in hook if re.search(r"\$[\w{]" if client == "gemini" else r"\$\{", part)]:
        raise FailedPrecondition(f"{client} would take the $ in {expanded[0]} for a variable. Use a path without one.")
    entry = servers.get((*where.servers_key, NAME), dict)
    if entry and "command" not in entry:  # The user's own, by URL. With a command too, it would be invalid.
        if home:
            raise servers.unusable(f"already has a server named {NAME}, over HTTP, which must be removed or renamed")
    elif home:
        arguments = [*_PYTHON[1:], "viking_ray", "mcp", "--home", str(home)]
        servers.put((*where.servers_key, NAME), {"command": _PYTHON[0], "args": arguments})
    else:
        servers.drop((*where.servers_key, NAME))
    if client == "openclaw":
        files = _plugin(hooks, where.folder, hook) + files
    else:
        _hooks(hooks, client, hook)
    changed = [file for file in files if file.changes]
    for file in changed:
        if not os.access(next(filter(os.path.exists, (file.path, *file.path.parents))), os.W_OK):
            raise file.unusable("is read-only")
    return changed


def _hooks(settings: Settings, client: str, command: list[str]) -> None:
    """An entry is replaced where it stands, since Codex records its trust in a hook by position."""
    for event, kind in EVENTS[client].items():
        groups = settings.get(("hooks", event), list) or []
        ours = [
            ("hooks", event, group, "hooks", index)
            for group in range(len(groups))
            for index, hook in enumerate(settings.get(("hooks", event, group, "hooks"), list) or [])
            if isinstance(hook, dict) and f" -m viking_ray.hooks {client} " in str(hook.get("command"))
        ]
        for keys in reversed(ours[bool(command) :]):
            settings.drop(keys)
        if command:
            timeout = (_LAST_HOOK_SECONDS if kind == "end" else _HOOK_SECONDS) * (1000 if client == "gemini" else 1)
            entry: dict[str, Any] = {"type": "command", "command": shlex.join(command), "timeout": timeout}
            entry |= {"name": NAME} if client == "gemini" else {}  # It shows a hook's name while it runs.
            settings.put(ours[0] if ours else ("hooks", event, len(groups), "hooks", 0), entry)


def _plugin(settings: Settings, folder: Path, command: list[str]) -> list[File]:
    """The plugin is copied, so that OpenClaw still starts once this package is gone."""
    if command:
        settings.put(("plugins", "entries", NAME), {"enabled": True, "config": {"command": command}})
    else:
        settings.drop(("plugins", "entries", NAME))
    copies = [File(folder / "extensions" / NAME / name) for name in ("index.mjs", "openclaw.plugin.json")]
    for copy in copies:
        copy.fill((Path(__file__).parent / "openclaw" / copy.path.name).read_text() if command else "")
    return copies
