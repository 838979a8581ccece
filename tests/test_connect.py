"""`connect` and `disconnect`, on settings as people keep them, against a real server."""

import json
import os
import shutil
import subprocess
import sys
import tomllib

import json5
import pytest
from click.testing import CliRunner
from gateway import ROOT_KEY, Gateway

from viking_ray.cli import main
from viking_ray.connecting import clients
from viking_ray.hooks import spool
from viking_ray.hooks.events import EVENTS, Event, parse
from viking_ray.hooks.home import Connection, Home
from viking_ray.hooks.projects import Project

SECRET = "sk-the-users-secret"
CLAUDE, CODEX, GEMINI = ".claude/settings.json", ".codex/config.toml", ".gemini/settings.json"
OPENCLAW = ".openclaw/openclaw.json"
THEIR_HOOK = {"hooks": [{"type": "command", "command": f"notify {SECRET}"}]}
THEIRS = {
    ".claude.json": json.dumps({"mcpServers": {"é": {"env": {"KEY": SECRET}}}, "n": 1}, indent=2, ensure_ascii=False),
    CLAUDE: json.dumps({"hooks": {"Stop": [THEIR_HOOK]}}, indent="\t") + "\n",
    CODEX: f'# Mine.\nmodel = "m"  # Why.\n\n[mcp_servers.other]\ncommand = "{SECRET}"\n\n# Last.\n[tui]\nx = 1\n',
    GEMINI: f'/* Mine. */\n{{\n    "url": "http://x/{SECRET}" // Why.\n    // "old": 1\n}}\n',
    OPENCLAW: f"{{\n  // Mine.\n  mcp: {{\n    servers: {{\n      'a': {{command: '{SECRET}'}},\n    }},\n  }},\n}}\n",
}


@pytest.fixture(scope="module")
def server(tmp_path_factory):
    with Gateway(tmp_path_factory.mktemp("store")) as gateway:
        [gateway.user] = gateway.account("acme", "ann")
        yield gateway


@pytest.fixture(autouse=True)
def home(tmp_path, monkeypatch, server):
    for name in list(os.environ):
        if name.startswith(("XDG_", "CLAUDE_", "CODEX_", "GEMINI_", "OPENCLAW_", "OPENVIKING_", "VIKING_RAY_")):
            monkeypatch.delenv(name)
    (folder := tmp_path / """Ann's "home"; é""").mkdir()
    monkeypatch.setenv("HOME", str(folder))
    monkeypatch.setenv("OPENVIKING_URL", server.url)
    monkeypatch.setenv("OPENVIKING_API_KEY", server.user.key)
    assert Home.default().folder.is_relative_to(folder)
    return folder


def run(*arguments, code=0, **options):
    result = CliRunner().invoke(main, arguments, catch_exceptions=False, **options)
    assert result.exit_code == code, result.output
    return result.output


def write(home, files):
    for name, text in files.items():
        (home / name).parent.mkdir(exist_ok=True)
        (home / name).write_bytes(text.encode() if isinstance(text, str) else text)


def settings(home):
    files = (path for path in home.rglob("*") if path.is_file() and not path.is_relative_to(Home.default().folder))
    return {str(path.relative_to(home)): path.read_bytes().decode(errors="replace") for path in files}


def read(home, name):
    return (tomllib if name.endswith("toml") else json5).loads((home / name).read_text("utf-8-sig"))


@pytest.mark.parametrize("saved", [str, lambda text: "\ufeff" + text.replace("\n", "\r\n")], ids=["plain", "windows"])
def test_connecting_adds_once_and_disconnecting_restores_every_byte(home, server, saved):
    write(home, before := {name: saved(text) for name, text in THEIRS.items()})
    shown = run("connect", "all", "--yes")
    after = settings(home)
    assert SECRET not in shown and server.user.key not in shown + "".join(after.values())
    assert Home.default().connection() == (server.url, server.user.key)
    servers = [read(home, ".claude.json")["mcpServers"], read(home, CODEX)["mcp_servers"]]
    servers += [read(home, GEMINI)["mcpServers"], read(home, OPENCLAW)["mcp"]["servers"]]
    assert [each["viking-ray"]["args"][-3:] for each in servers] == [["mcp", "--home", str(Home.default().folder)]] * 4
    for client, name, timeout in (
        ("claude-code", CLAUDE, 10),
        ("codex", ".codex/hooks.json", 10),
        ("gemini", GEMINI, 1e4),
    ):
        hooks = read(home, name)["hooks"]
        assert hooks.keys() == EVENTS[client].keys()
        assert max(groups[-1]["hooks"][0]["timeout"] for groups in hooks.values()) == timeout
    assert all(after[name].count("\r") == after[name].count("\n") * (saved is not str) for name in before)
    assert "/hooks" in shown and "allowConversationAccess" in shown and "allowConv" not in after[OPENCLAW]
    assert "Nothing to change" in run("connect", "all") and settings(home) == after
    assert SECRET not in run("disconnect", "all", "--yes")
    assert settings(home) == before and Home.default().connection() is None


@pytest.mark.parametrize(
    ("client", "name", "text"),
    [
        ("gemini", GEMINI, ""),
        ("gemini", GEMINI, '{"a":1,"hooks":{"AfterAgent":[]},"mcpServers":{}}'),
        ("gemini", GEMINI, "{ // Nothing yet.\n}"),
        ("gemini", GEMINI, '{"a": 1 // Mine.\n, "b": "}"}// End.'),
        ("codex", CODEX, 'mcp_servers = {other = {command = "x"}}'),
        ("codex", CODEX, 'mcp_servers.other.command = "x"\nmodel = "m"\n'),
        ("codex", CODEX, '[mcp_servers.a]\ncommand = "x"\n[tui]\nx = 1\n[mcp_servers.b]\ncommand = "y"'),
    ],
)
def test_other_spellings(home, client, name, text):
    write(home, {name: text})
    before = {key: value for key, value in read(home, name).items() if key != "hooks" and value} if text else {}
    run("connect", client, "--yes")
    assert read(home, name)["mcp_servers" if client == "codex" else "mcpServers"]["viking-ray"]["command"]
    run("disconnect", client, "--yes")
    left = settings(home).get(name, "")
    assert (read(home, name) if left else {}) == before and left.count("//") == text.count("//")


def test_what_the_user_adds_outlives_a_move_and_a_disconnect(home, monkeypatch):
    with monkeypatch.context() as before_the_move:
        before_the_move.setattr(clients, "_PYTHON", ["/old venv/python", "-P", "-m"])
        for client in EVENTS:
            run("connect", client, "--yes")
    claude = read(home, CLAUDE)
    claude["hooks"]["Stop"][0]["hooks"] += THEIR_HOOK["hooks"]
    claude["hooks"]["PreCompact"] += [THEIR_HOOK, claude["hooks"]["PreCompact"][0]]
    added = "# Mine.\n[tui]\nx = 1\n"
    write(home, {CLAUDE: json.dumps(claude), CODEX: f"{settings(home)[CODEX]}tool_timeout_sec = 5\n\n{added}"})
    run("connect", "all", "--yes")
    assert "old venv" not in "".join(settings(home).values())
    assert settings(home)[CLAUDE].count("viking_ray.hooks") == 4
    assert read(home, CODEX)["mcp_servers"]["viking-ray"]["tool_timeout_sec"] == 5
    run("disconnect", "all", "--yes")
    assert settings(home).keys() == {CLAUDE, CODEX} and settings(home)[CODEX] == added
    assert read(home, CLAUDE) == {"hooks": {"Stop": [THEIR_HOOK], "PreCompact": [THEIR_HOOK]}}


def test_a_link_and_its_mode_stay(home):
    write(home, {"dotfiles/gemini.json": THEIRS[GEMINI]})
    (target := home / "dotfiles/gemini.json").chmod(0o640)
    (home / ".gemini").mkdir()
    (home / GEMINI).symlink_to(target)
    run("connect", "gemini", "--yes")
    assert (home / GEMINI).is_symlink() and target.stat().st_mode & 0o777 == 0o640 and "hooks" in target.read_text()


@pytest.mark.parametrize(
    ("name", "text", "cause"),
    [
        (GEMINI, '{\n"a": }', "is not valid JSON (line 2"),
        (GEMINI, "{}".encode("utf-16"), "is not in UTF-8"),
        (GEMINI, "[]", "needs an object at its top"),
        (GEMINI, '{"hooks": {"AfterAgent": {}}}', "needs a list at hooks.AfterAgent"),
        (GEMINI, '{"mcpServers": null}', "needs an object at mcpServers"),
        (CODEX, "model = ", "is not valid TOML"),
    ],
)
def test_one_bad_file_stops_everything(home, name, text, cause):
    write(home, THEIRS | {name: text})
    before = settings(home)
    assert f"{home / name} {cause}" in run("connect", "all", "--yes", code=1)
    assert settings(home) == before and Home.default().connection() is None


def test_nothing_is_written_without_consent_or_a_working_key(home):
    assert "+ mcp_servers.viking-ray = " in run("connect", "codex", "--dry-run")
    assert "Make this change?" in run("connect", "codex", input="n\n", code=1)
    for key in ROOT_KEY, "wrong", "":
        assert "a user's key" in run("connect", "codex", "--yes", env={"OPENVIKING_API_KEY": key}, code=1)
    assert "No answer" in run("connect", "codex", "--yes", "--url", "not a URL", code=1)
    assert settings(home) == {} and Home.default().connection() is None


def test_the_key_is_kept_for_its_server_while_a_client_needs_it(server):
    run("connect", "codex", "--yes")
    bare = {"OPENVIKING_API_KEY": None, "OPENVIKING_URL": None}
    run("connect", "gemini", input="y\n", env=bare)
    assert "a user's key" in run("connect", "gemini", "--url", server.url.replace("//", "//u@"), env=bare, code=1)
    run("disconnect", "codex", "--yes")
    assert Home.default().connection() == (server.url, server.user.key)
    run("disconnect", "gemini", "--yes")
    assert Home.default().connection() is None


def test_all_takes_the_clients_that_are_there_by_their_own_variables(home):
    assert "is installed" in run("connect", "all", env={"PATH": ""}, code=1)
    places = {"CLAUDE_CONFIG_DIR": "a", "CODEX_HOME": "b", "GEMINI_CLI_HOME": "c", "OPENCLAW_STATE_DIR": "d"}
    for folder in "a", "b", "c/.gemini", "d":
        (home / folder).mkdir(parents=True)
    run("connect", "all", "--yes", env={name: str(home / folder) for name, folder in places.items()})
    expected = {"a/.claude.json", "a/settings.json", "b/config.toml", "b/hooks.json", "c/.gemini/settings.json"}
    plugin = {f"d/extensions/viking-ray/{name}" for name in ("index.mjs", "openclaw.plugin.json")}
    assert settings(home).keys() == expected | plugin | {"d/openclaw.json"}


def test_a_path_that_the_client_would_expand_is_refused(home):
    assert "for a variable" in run("connect", "gemini", "--yes", env={"HOME": str(home / "$USER")}, code=1)


def test_the_commands_run_in_any_project(home, tmp_path, server):
    run("connect", "claude-code", "--yes")
    write(tmp_path, {"viking_ray/__init__.py": "raise SystemExit('from the project')"})
    options = {"cwd": tmp_path, "env": {"PYTHONPATH": "."}, "capture_output": True, "text": True, "check": True}
    mcp = read(home, ".claude.json")["mcpServers"]["viking-ray"]
    assert "--home" in subprocess.run([mcp["command"], *mcp["args"], "--help"], **options).stdout
    hook = read(home, CLAUDE)["hooks"]["Stop"][0]["hooks"][0]["command"]
    assert subprocess.run(hook, shell=True, input="{}", **options).stderr == ""
    words = subprocess.run(f"printf '%s\\n' {hook}", shell=True, **options).stdout.splitlines()
    assert (words[0], words[-1]) == (sys.executable, str(Home.default().folder))


@pytest.mark.skipif(not shutil.which("node"), reason="The plugin is JavaScript.")
def test_the_openclaw_plugin_hands_events_to_the_command(home):
    run("connect", "openclaw", "--yes")
    script = """
        const handlers = {}, context = { runId: "r", sessionId: "s", sessionKey: "agent:main:main", trigger: "user" };
        const { default: plugin } = await import(process.argv[1]);
        plugin.register({ pluginConfig: { command: ["cat"] }, on: (name, handler) => (handlers[name] = handler) });
        const content = [{ type: "thinking", thinking: "Hm." }, { type: "text", text: "Yes." }];
        const event = { prompt: "Tabs?", success: true, messages: [{ role: "assistant", content }] };
        const calls = ["before_prompt_build", "agent_end", "before_compaction", "session_end"].map((name) =>
            handlers[name](event, context));
        const again = (changed) => handlers.before_prompt_build({ prompt: "Go on." }, { ...context, ...changed });
        calls.push(again({}), again({ runId: "2", trigger: "heartbeat" }));
        calls.push(again({ runId: "3", inputProvenance: { kind: "inter_session" } }));
        console.log(JSON.stringify(await Promise.all(calls)));
    """
    plugin = (home / ".openclaw/extensions/viking-ray/index.mjs").as_uri()
    payloads = json.loads(subprocess.check_output(["node", "--input-type=module", "-e", script, plugin]))
    expected = [("prompt", "Tabs?"), ("answer", "Yes."), ("compact", ""), ("end", ""), ("prompt", "Tabs?")]
    events = [parse("openclaw", each) for each in payloads]
    assert events == [*((kind, "s", "", text) for kind, text in expected), None, None]


def test_it_warns_before_waiting_captures_go_to_another_connection(server):
    (own := Home.default()).save(Connection(server.url, "the-key-at-home"))
    spool.add(own, "codex", Event("prompt", "s", "", "I am allergic to peanuts."), Project())
    assert f"wait for the server. What waits will go to {server.url}" in run("connect", "codex", "--dry-run")


def test_it_says_what_waits_when_the_server_refuses(server):
    (own := Home.default()).save(Connection(server.url, "a-revoked-key"))
    spool.add(own, "codex", Event("prompt", "s", "", "Hello."), Project())
    assert "1 captures" in run("connect", "codex", env={"OPENVIKING_API_KEY": None}, code=1)


def test_disconnect_names_only_what_was_connected():
    run("connect", "codex", "--yes")
    assert "Disconnected: codex." in run("disconnect", "all", "--yes")
    assert "Disconnected" not in run("disconnect", "all", "--yes")


@pytest.mark.parametrize("text", ["", '{"url": 1}', '{"url": "http://127.0.0.1:1", "key": "k"}', "[]"])
def test_a_damaged_connection_is_named(text):
    (own := Home.default()).save(Connection("http://127.0.0.1:1"))
    (own.folder / "connection.json").write_text(text)
    assert "connection.json is damaged" in run("connect", "codex", "--yes", code=1)


def test_a_damaged_database_is_named_and_does_not_keep_the_key():
    run("connect", "codex", "--yes")
    ((own := Home.default()).folder / "hooks.db").write_text("Not a database. " * 100)
    assert "hooks.db cannot be used" in run("disconnect", "codex", "--yes") and own.connection() is None


def test_the_users_own_http_entry_is_neither_spoiled_nor_removed(home):
    write(home, own := {CODEX: '[mcp_servers.viking-ray]\nurl = "http://127.0.0.1:1933/mcp"\n'})
    assert "already has" in run("connect", "codex", "--yes", code=1)
    run("disconnect", "all", "--yes")
    assert settings(home) == own
