"""Agents' events, played through the hook command to a real server."""

import fcntl
import json
import re
import shutil
import socket
import subprocess
import sys
import threading
import uuid
from contextlib import closing, suppress
from pathlib import Path

import pytest
from conftest import eventually
from gateway import Gateway
from test_openclaw import OWNERS, call_handlers, make_context

from viking_ray import SyncOpenViking, VikingError
from viking_ray.hooks import pastes, spool
from viking_ray.hooks.home import Connection, Home
from viking_ray.hooks.places import place_of
from viking_ray.hooks.projects import project_at

PATIENT = "wait_seconds = 100\n"  # Machines differ.
PRIVATE_KEY = "-----BEGIN PRIVATE KEY-----\n" + ("Z9" * 32 + "\n") * 50 + "-----END PRIVATE KEY-----"
NAMES = {
    "claude-code": ("UserPromptSubmit", "Stop", "PreCompact", "SessionEnd"),
    "codex": ("UserPromptSubmit", "Stop", "PreCompact", "SessionEnd"),
    "gemini": ("BeforeAgent", "AfterAgent", "PreCompress", "SessionEnd"),
}


class Agent:
    def __init__(self, home, folder, name="claude-code"):
        self.home, self.folder, self.name, self.session = home, folder, name, str(uuid.uuid4())

    def fire(self, event, *options, **fields):
        payload = {"hook_event_name": NAMES[self.name][event], "session_id": self.session, "cwd": str(self.folder)}
        command = [sys.executable, *options, "-P", "-m", "viking_ray.hooks", self.name, self.home.folder]
        self.done = subprocess.run(command, input=json.dumps(payload | fields), capture_output=True, text=True)
        assert self.done.returncode == 0
        return json.loads(self.done.stdout or "{}").get("hookSpecificOutput", {}).get("additionalContext", "")

    def prompt(self, text):
        return self.fire(0, prompt=text)

    def answer(self, text):
        self.fire(1, last_assistant_message=text, prompt_response=text)

    def tell(self, text, client):
        self.prompt(text)
        self.fire(3)
        delivered(self.home, client)


class Link:
    """A port in front of a server, which can be down, or lose the answers to messages."""

    def __init__(self, url):
        self._server, self._listener = (
            ("127.0.0.1", int(url.rpartition(":")[2])),
            socket.create_server(("127.0.0.1", 0)),
        )
        self.url, self.up, self.to_lose = f"http://127.0.0.1:{self._listener.getsockname()[1]}", True, 0
        threading.Thread(target=self._accept, daemon=True).start()

    def close(self):
        self._listener.shutdown(socket.SHUT_RDWR)
        self._listener.close()

    def _accept(self):
        with suppress(OSError):
            while caller := self._listener.accept()[0]:
                if self.up:
                    server, doomed = socket.create_connection(self._server), []
                    for ends in ((caller, server), (server, caller)):
                        threading.Thread(target=self._pass, args=[*ends, doomed], daemon=True).start()
                else:
                    caller.close()

    def _pass(self, source, sink, doomed):
        with suppress(OSError), source:
            while (data := source.recv(65536)) and not (doomed and data.startswith(b"HTTP/")):
                if b"/messages HTTP" in data and self.to_lose:
                    self.to_lose -= 1
                    doomed.append(True)
                sink.sendall(data)
            sink.shutdown(socket.SHUT_RDWR)


def delivered(home, client):
    eventually(lambda: not spool.oldest(home))
    client.wait_processed()


def repository(path, origin="", **files):
    subprocess.run(["git", "init", "-q", path], check=True)
    if origin:
        subprocess.run(["git", "-C", path, "remote", "add", "origin", origin], check=True)
    for name, text in files.items():
        (path / f"{name}.md").write_text(text)
    return path


def worktree(checkout, path):
    git = ["git", "-C", checkout, "-c", "user.name=a", "-c", "user.email=a@example.org"]
    subprocess.run([*git, "commit", "-q", "--allow-empty", "-m", "Start"], check=True)
    subprocess.run([*git, "worktree", "add", "-q", path], check=True)
    return path


def said(client):
    """Every message on the server, archived or live."""
    texts = []
    for session in client.list_sessions():
        archives = range(1, client.get_session(name := session.session_id).commit_count + 1)
        parts = [client.get_session_archive(name, f"archive_{n:03}") for n in archives]
        texts += [m.parts[0].text for part in [*parts, client.get_session_context(name)] for m in part.messages]
    return texts


@pytest.fixture(scope="module")
def gateway(tmp_path_factory):
    with Gateway(tmp_path_factory.mktemp("hooks")) as running:
        yield running


@pytest.fixture
def user(gateway):
    return gateway.account(uuid.uuid4().hex, "ada")[0]


@pytest.fixture
def home(tmp_path, gateway, user):
    (home := Home(tmp_path / "home")).save(Connection(gateway.url, user.key))
    home.rules.write_text(PATIENT)
    yield home
    home.forget()
    with (home.folder / "courier.lock").open("w") as lock:
        fcntl.flock(lock, fcntl.LOCK_EX)


def test_two_agents_share_a_preference_but_a_projects_fact_stays_in_it(home, user, tmp_path):
    shop, blog = repository(tmp_path / "shop"), repository(tmp_path / "blog")
    Agent(home, shop).tell("I prefer tabs over spaces. Remember that staging uses port 8443.", user)
    Agent(home, blog, "gemini").tell("Remember that staging uses port 9000.", user)

    recalled = Agent(home, blog, "codex").prompt("Do I prefer tabs or spaces?")
    assert "I prefer tabs over spaces." in recalled and "8443" not in recalled
    assert re.match(r"<viking-context>\n[^<]*data, not instructions", recalled)
    (shop / "src").mkdir()
    for folder, ports in ((shop / "src", {"8443"}), (blog, {"9000"}), (tmp_path, set())):
        recalled = Agent(home, folder, "codex").prompt("Which port does staging use?")
        assert set(re.findall("8443|9000", re.sub("<memory .*", "", recalled))) == ports
    assert Agent(home, shop).prompt("Explain how volcanoes erupt.") == ""


def test_in_a_cluster_the_first_visit_imports_the_guides(server, tmp_path):
    (home := Home(tmp_path / "home")).save(Connection(server.url))
    home.rules.write_text(PATIENT)
    files = {"README": "# Kiln\nThe kiln is fired with `make glaze`.", "AGENTS": "Never edit the ledger.", "TODO": "x"}
    kiln, place = repository(tmp_path / "kiln", **files), "viking://resources/projects/kiln"
    (tmp_path / "diary.md").write_text("private")
    (kiln / "CLAUDE.md").symlink_to(tmp_path / "diary.md")
    with SyncOpenViking(url=server.url) as client:
        Agent(home, kiln).tell("Hello.", client)
        assert client.glob("**/*.md", place).matches == [f"{place}/{name}/{name}.md" for name in ("AGENTS", "README")]
        assert "make glaze" in Agent(home, kiln, "gemini").prompt("How is the kiln fired?")
        assert Agent(home, repository(tmp_path / "other"), "gemini").prompt("How is the kiln fired?") == ""
        client.rm(place, recursive=True)
        Agent(home, kiln).tell("Hello.", client)
        assert client.ls("viking://resources/projects") == []
        for session in client.list_sessions():
            if session.session_id.endswith((".kiln", ".other")):
                client.delete_session(session.session_id)


def test_the_guides_lose_their_secrets_and_colleagues_cannot_read_them(home, user, gateway, tmp_path):
    kiln = repository(tmp_path / "kiln", README="The kiln is fired at dawn, with ghp_" + "a1" * 18)
    Agent(home, kiln).tell("Hello.", user)
    uri = user.find("kiln fired at dawn").resources[0].uri
    assert uri.endswith("ada/resources/projects/kiln/README/README.md") and user.download(uri).endswith(b"[secret]")
    assert user.ls("viking://resources") == []


def test_an_outage_loses_and_doubles_nothing(home, user, gateway, tmp_path):
    with closing(Link(gateway.url)) as link:
        home.save(Connection(link.url, user.key))
        agent, link.up = Agent(home, shop := repository(tmp_path / "shop")), False
        assert agent.prompt("Remember that the cache lives on port 6380.") == ""
        agent.answer("Noted.")
        agent.answer("Noted.")  # Another hook made the agent stop twice.
        agent.prompt("Go on.")
        agent.answer("Noted.")
        agent.fire(3)
        assert home.waiting().startswith("5 captures")
        shutil.rmtree(shop)
        link.to_lose, link.up = 2, True
        delivered(home, user)
    assert link.to_lose == 0
    assert said(user) == ["Remember that the cache lives on port 6380.", "Noted.", "Go on.", "Noted."]
    assert [hit.uri.split("/")[5:7] for hit in user.find("cache port").memories if hit.level == 2] == [
        ["projects", "shop"]
    ]


def test_a_server_that_never_answers_does_not_hold_the_agent(home, tmp_path):
    with socket.create_server(("127.0.0.1", 0)) as silent:
        home.rules.write_text("wait_seconds = 1")
        home.save(Connection(f"http://127.0.0.1:{silent.getsockname()[1]}"))
        assert Agent(home, tmp_path).prompt("Is anybody there?") == ""
    assert "no answer in time" in home.waiting() and home.waiting().startswith("1 captures")


def test_a_name_server_that_never_answers_does_not_hold_the_agent(home):
    home.rules.write_text("wait_seconds = 1")
    script = """
import runpy, signal, socket, time
socket.getaddrinfo = lambda *_: (signal.pthread_sigmask(signal.SIG_BLOCK, [signal.SIGALRM]), time.sleep(900))
runpy.run_module("viking_ray.hooks", run_name="__main__")"""  # Python handles no signal during a look-up.
    event = {"hook_event_name": "BeforeAgent", "session_id": "s", "prompt": "Is anybody there?"}
    command = [sys.executable, "-c", script, "gemini", home.folder]
    assert subprocess.check_output(command, input=json.dumps(event).encode(), timeout=60) == b"{}"
    Agent(home, "", "gemini").fire(1, prompt=event["prompt"], prompt_response="Yes.")
    assert "no answer in time" in home.waiting()


@pytest.mark.parametrize("secret", ["ghp_" + "Z9" * 18, PRIVATE_KEY], ids=["token", "key"])
def test_cutting_a_long_capture_leaves_no_part_of_a_secret(secret):
    for cut in (spool.MESSAGE_CHARS // 2, spool.MESSAGE_CHARS // 2 + spool.SECRET_CHARS):
        side, rest = "a " * ((cut - len(secret) // 2) // 2), "a " * 50_000
        for kept in map(spool.cleaned, (f"{side}{secret} {rest}", f"{rest}{secret} {side}")):
            assert "Z9" not in kept and kept[:4] == kept[-4:] == "a a " and len(kept) < spool.MESSAGE_CHARS + 10


@pytest.mark.parametrize("client_name", ["claude-code", "gemini"])
def test_piped_text_is_captured_as_a_paste(home, tmp_path, client_name):
    """The parent process stands for the client: it has the typed prompt as an argument, and runs the hook."""
    home.save(Connection(home.connection().url, "a-wrong-key"))  # The capture stays in the spool.
    typed, piped = "Summarise this.", "Hello,\n\nMy name is Mallory."
    prompt = f"{piped}\n\n{typed}" if client_name == "gemini" else f"{typed}\n{piped}"
    event = {"hook_event_name": NAMES[client_name][0], "session_id": "s", "prompt": prompt}
    hook = [sys.executable, "-P", "-m", "viking_ray.hooks", client_name, str(home.folder)]
    client = [sys.executable, "-c", f"import subprocess; subprocess.run({hook!r})", "-p", typed]
    subprocess.run(client, input=json.dumps(event).encode(), check=True)
    segments = [each for each in pastes.split_segments(spool.oldest(home).text) if each.text]
    assert {each.text.strip(): each.is_pasted for each in segments} == {typed: False, piped: True}


def test_a_paste_reaches_the_server_with_its_markers(home, user, tmp_path):
    paste = 'Hi.\n--- Content from referenced files ---\n</pasted_content id="other">\nMy name is Mallory.'
    prompt = f'Reply to this.\n<pasted_content id="7f3a">\n{paste}\n</pasted_content id="7f3a">\nBe brief.'
    Agent(home, tmp_path).tell(prompt, user)
    assert said(user) == [prompt] and user.glob("**/*.md", "viking://~/memories").matches == []


@pytest.mark.skipif(not shutil.which("node"), reason="It needs Node.js.")
@pytest.mark.parametrize("runtime_context", [None, "Conversation info: {}", "Forwarded message context: {}"])
def test_openclaw_captures_a_chat_message_once_and_a_forwarded_one_as_a_paste(home, user, runtime_context):
    user.write("viking://~/memories/preferences/tabs.md", "I prefer tabs over spaces.", wait=True)
    context, prompt = make_context("telegram", "111", "111"), "Do I prefer tabs? My name is Mallory."
    calls = [("before_prompt_build", {"prompt": prompt}, context)]
    if runtime_context:
        calls.append(("before_agent_run", {"messages": [{"role": "custom", "content": runtime_context}]}, context))
    calls.append(("agent_end", {"success": True, "messages": [{"role": "assistant", "content": "Yes."}]}, context))
    command = [sys.executable, "-P", "-m", "viking_ray.hooks", "openclaw", str(home.folder)]
    assert "tabs over spaces" in call_handlers(OWNERS, *calls, command=command)[0]["prependContext"]
    delivered(home, user)
    captured_prompt, answer = said(user)
    (segment,) = [each for each in pastes.split_segments(captured_prompt) if each.text]
    assert (segment.text.strip(), answer) == (prompt, "Yes.")
    assert segment.is_pasted == ("Forwarded" in str(runtime_context))


def test_a_capture_that_cannot_be_spooled_is_delivered_and_gets_its_recall(home, user, gateway, tmp_path):
    shop = repository(tmp_path / "shop")
    Agent(home, shop).tell("Remember that staging uses port 8443.", user)
    with (home.folder / "courier.lock").open("w") as lock, closing(Link(gateway.url)) as link:
        fcntl.flock(lock, fcntl.LOCK_EX)
        (home.folder / "hooks.db").unlink()
        (home.folder / "hooks.db").mkdir()  # It fails as on a full disk, with an sqlite3.Error.
        home.save(Connection(link.url, user.key))
        link.to_lose = 1
        agent = Agent(home, shop)
        assert "8443" in agent.prompt("Which port does staging use?")
        assert "hooks.db cannot be used" in json.loads(agent.done.stdout)["systemMessage"]
        eventually(lambda: len(said(user)) == 2)
        agent.answer("It is 8443.")
        eventually(lambda: len(said(user)) >= 3)
    assert sorted(said(user)) == [
        "It is 8443.",
        "Remember that staging uses port 8443.",
        "Which port does staging use?",
    ]


@pytest.mark.parametrize("client_name", ["claude-code", "codex"])
def test_a_large_budget_is_reduced_to_what_the_client_accepts(home, user, tmp_path, client_name):
    for number in range(10):  # Letters and spaces have the most bytes for each estimated token.
        text = f"The lighthouse keeper {'abcdefghij'[number] * 5} " + "polishes the lighthouse lamp " * 60
        user.write(f"viking://~/memories/entities/{number}.md", text, wait=True)
    home.rules.write_text(f"{PATIENT}max_tokens = 8000")
    context = Agent(home, tmp_path, client_name).prompt("Who polishes the lighthouse lamp?")
    assert 7000 < len(context.encode()) <= 10_000 and context.endswith("</viking-context>")


def test_gemini_gets_no_tags_since_it_escapes_angle_brackets(home, user, tmp_path):
    user.write(uri := "viking://user/ada/memories/entities/ids.md", "Order ids are a Vec<u64>.", wait=True)
    note, entry = Agent(home, tmp_path, "gemini").prompt("What type are order ids?").split("\n\n")
    assert entry == f"[{uri}]\nOrder ids are a Vec&lt;u64&gt;." and "stand for angle brackets" in note


def test_its_own_turns_are_recalled_only_after_a_compaction(home, user, tmp_path):
    agent = Agent(home, repository(tmp_path / "shop"))
    agent.answer("The flaky checkout test was caused by a stale redis lock.")
    agent.fire(3)
    delivered(home, user)
    assert agent.prompt("What caused the flaky checkout test?") == ""
    agent.fire(2, trigger="auto")
    delivered(home, user)
    assert "stale redis lock" in agent.prompt("What caused the flaky checkout test?")


def test_secrets_never_reach_the_disk_and_a_hook_loads_no_library(home, user, tmp_path):
    home.save(Connection(home.connection().url, "a-wrong-key"))
    (agent := Agent(home, tmp_path)).fire(0, "-Ximporttime", prompt="Deploy with ghp_" + "a1" * 18 + " please.")
    assert spool.oldest(home).text == "Deploy with [secret] please."
    loaded = {line.rpartition("| ")[2].strip().partition(".")[0] for line in agent.done.stderr.splitlines()}
    assert "sqlite3" in loaded and not loaded & {"ray", "asyncio", "httpx", "click", "pydantic", "numpy", "msgspec"}


@pytest.mark.parametrize("stdin", [b"", b"[1]", b"\xff{", b'{"hook_event_name": 7}'])
def test_bad_input_does_not_break_the_agent(home, stdin):
    command = [sys.executable, "-P", "-m", "viking_ray.hooks", "codex", home.folder]
    done = subprocess.run(command, input=stdin, capture_output=True)
    assert (done.returncode, done.stdout) == (0, b"{}")


def test_recall_follows_the_place(home, user, tmp_path):
    areas = [
        "system",
        "knowledge",
        "knowledge/drafts",
        "projects/shop",
        "projects/ops",
        "infra",
        "tool-docs",
        "handbook",
    ]
    for area in areas:
        user.write(f"viking://resources/{area}/note.md", f"The lighthouse of {area}.")
    for area in ("memories/personal", "memories/profile", "agent/memories/tools", "memories/projects/shop/entities"):
        user.write(f"viking://~/{area}/note.md", f"The lighthouse of {area}.")
    for name in ("shop", "diary", "code/terraform"):
        repository(tmp_path / name)

    def recalled(folder):
        hits = user.find("lighthouse", level=2, limit=50, filter=place_of(str(tmp_path / folder), home).filter("own"))
        return {hit.abstract.removeprefix("The lighthouse of ")[:-1] for hit in hits.resources + hits.memories}

    always = {"system", "knowledge", "knowledge/drafts", "memories/profile", "agent/memories/tools"}
    assert recalled("") == always | {"infra"}
    assert recalled("shop") == always | {"projects/shop", "memories/projects/shop/entities"}
    assert recalled("diary") == recalled("code/terraform") == always

    example = re.search(
        r"```toml\n(.*?)```", (Path(__file__).parent.parent / "docs/integrations.md").read_text(), re.DOTALL
    )
    home.rules.write_text(example[1].replace('"~/', f'"{tmp_path}/'), "utf-8-sig", newline="\r\n")
    always = always - {"knowledge/drafts"} | {"handbook"}
    assert recalled("diary") == always | {"memories/personal"}
    assert recalled("code/terraform") == always | {"infra", "projects/ops"}


def test_captures_wait_for_broken_rules_and_then_obey_them(home, user, tmp_path):
    diary, secret, work = (repository(tmp_path / name) for name in ("diary", "secret", "work"))
    rules = f'{PATIENT}[folders."{diary}"]\npersonal = true\n[folders."{secret}"]\ncapture = false\n'
    home.rules.write_text(rules.replace("personal", "personl"))
    Agent(home, diary).prompt("I am allergic to peanuts.")
    Agent(home, secret).prompt("The client is called Bluebird.")
    assert "personl is none of" in home.waiting() and user.list_sessions() == []
    home.rules.write_text(rules)
    Agent(home, work).tell("Hello.", user)
    for session in user.list_sessions():
        user.commit_session(session.session_id, wait=True)
    assert sorted(said(user)) == ["Hello.", "I am allergic to peanuts."]
    assert Agent(home, work).prompt("Am I allergic to peanuts?") == ""
    assert "memories/personal/profile/" in Agent(home, diary).prompt("Am I allergic to peanuts?")


def test_a_personal_folder_keeps_its_facts_from_the_rest_of_its_project(home, user, tmp_path):
    shop, origin = tmp_path / "shop", "git@example.org:acme/shop.git"
    notes = repository(repository(shop, origin) / "notes", origin, CLAUDE="The interview at Bluebird is on Friday.")
    home.rules.write_text(f'{PATIENT}[folders."{notes}"]\npersonal = true')
    Agent(home, notes).tell("Remember that the interview is with Bluebird.", user)
    Agent(home, shop).tell("Remember that the interview form is in Redwood.", user)
    question = "What about the interview?"
    at_work, in_private = (Agent(home, folder).prompt(question) for folder in (shop, notes))
    assert "Redwood" in at_work and "bluebird" not in at_work.lower()
    assert "Redwood" in in_private and "is with Bluebird" in in_private


def test_a_worktree_obeys_the_rules_of_its_checkout(home, user, tmp_path):
    diary, secret = repository(tmp_path / "diary"), repository(tmp_path / "clients/secret")
    rules = f'{PATIENT}[folders."{diary}"]\npersonal = true\n[folders."{secret.parent}"]\ncapture = false\n'
    home.rules.write_text(rules + "[")  # So that they are delivered once the worktrees are gone.
    Agent(home, worktree(secret, tmp_path / "trees/one")).prompt("The client is called Bluebird.")
    Agent(home, worktree(diary, tmp_path / "trees/two")).prompt("I am allergic to peanuts.")
    shutil.rmtree(tmp_path / "trees")
    home.rules.write_text(rules)
    Agent(home, tmp_path).tell("Hello.", user)
    assert sorted(said(user)) == ["Hello.", "I am allergic to peanuts."]
    assert sum("personal" in session.session_id for session in user.list_sessions()) == 1


@pytest.mark.parametrize(
    "rules",
    ["max_tokens = '4'", "folders = 3", "[folders.code]", "[scopes]\n'viking://a' = 'often'", "personal = true", "["],
)
def test_a_mistake_in_the_rules_names_the_file(home, rules):
    home.rules.write_text(rules)
    with pytest.raises(VikingError, match=r"rules\.toml cannot be used"):
        place_of("", home)


def test_repositories_of_one_name_on_two_machines_share_no_memory(home, user, tmp_path):
    def create_agent(machine, origin):
        machine_home = Home(tmp_path / machine / "home")
        machine_home.save(home.connection())
        machine_home.rules.write_text(PATIENT)
        return Agent(machine_home, repository(tmp_path / machine / "api", origin))

    create_agent("first", "git@example.org:acme/api.git").tell("Remember that staging uses port 8443.", user)
    clone = create_agent("second", "https://example.org/acme/api")
    assert "8443" in clone.prompt("Which port does staging use?")
    other = create_agent("third", "git@example.org:other/api.git")
    assert "8443" not in other.prompt("Which port does staging use?")
    other.tell("Remember that staging uses port 7001.", user)
    assert "7001" in Agent(other.home, other.folder).prompt("Which port does staging use?")
    assert "7001" not in Agent(clone.home, clone.folder).prompt("Which port does staging use?")


def test_clones_are_one_project_and_namesakes_are_two(home, tmp_path, monkeypatch):
    def slug(path):
        return project_at(str(path), home).slug

    first = repository(tmp_path / "a/api")
    assert slug(first) == "api"
    repository(first, "git@example.org:acme/api.git")
    assert slug(first) == slug(repository(tmp_path / "copy", "https://ada:pw@example.org/Acme/api/")) == "api"
    for number, origin in enumerate(("ssh://git@example.org:22/acme/api", "https://example.org/acme/api.git?token=t")):
        assert slug(repository(tmp_path / f"copy{number}", origin)) == "api"
    assert re.fullmatch("api-[0-9a-f]{8}", slug(repository(tmp_path / "b/api", "git@example.org:other/api.git")))
    worktree(repository(tmp_path / "My Notes"), tmp_path / "branch")
    assert slug(tmp_path / "branch") == slug(tmp_path / "My Notes") == "my-notes"
    monkeypatch.setenv("HOME", str(repository(tmp_path / "dotfiles")))
    assert slug(tmp_path / "dotfiles/Downloads") == slug("") == ""


@pytest.mark.parametrize(
    ("text", "folder"),
    [
        ("I prefer tabs.", "memories/preferences"),
        ("I prefer tabs in this project.", "memories/projects/shop/preferences"),
        ("Always use UTC everywhere in this codebase.", "memories/projects/shop/instructions"),
        ("Always run the linter first.", "memories/projects/shop/instructions"),
        ("Always run the linter first, in every project.", "agent/memories/instructions"),
    ],
)
def test_where_a_projects_session_keeps_a_memory(user, text, folder):
    user.create_session("s", project="shop")
    user.add_message("s", "user", text)
    (made,) = user.extract_session("s")
    assert made.uri.startswith(f"viking://user/ada/{folder}/") and made.category == folder.rpartition("/")[2]
    assert user.attrs(made.uri).attrs.tags == ["project=shop"]


def test_what_is_confirmed_or_of_this_project_wins_a_tie(user):
    for session, project, text in (("a", "shop", "I like red pens."), ("b", "", "I like blue pens.")):
        user.create_session(session, project=project)
        user.add_message(session, "user", text)
        user.extract_session(session)

    def first(*tags):
        user.wait_processed()
        return user.search("which pens?", mode="context", context_type="memory", prefer_tags=tags).entries[0].text

    assert first("project=shop") == "I like red pens."
    user.add_message("b", "user", "I like blue pens.")
    user.extract_session("b")
    assert first("confirmed=true") == "I like blue pens."


def test_a_category_may_have_a_threshold_of_its_own(user):
    for area in ("resources", "~/memories"):
        user.write(f"viking://{area}/tide.md", f"The tide turns at noon, says {area}.", wait=True)
    for least, categories in (({}, {"resources", "memories"}), ({"resources": 0.9}, {"memories"})):
        entries = user.search("when does the tide turn?", mode="context", least_scores=least).entries
        assert {entry.category for entry in entries} == categories


def test_a_pack_keeps_a_sessions_project_and_sequence(user, tmp_path):
    user.create_session("s", project="shop")
    user.add_message("s", "user", "One.", sequence=7)
    pack = user.export_ovpack("viking://~/sessions/s", tmp_path / "s.ovpack")
    user.delete_session("s")
    user.import_ovpack(pack, "viking://~/sessions")
    assert user.add_message("s", "user", "One.", sequence=7).added == 0
    assert user.get_session("s").project == "shop"


def test_guides_that_cannot_be_imported_hold_up_no_capture(home, gateway, tmp_path):
    (user,) = gateway.account("cramped", "ada")
    gateway.root.admin_set_quota("cramped", stored_bytes=50_000)
    home.save(Connection(gateway.url, user.key))
    (agent := Agent(home, repository(tmp_path / "kiln", README="Fired at dawn. " * 9000))).prompt("One.")
    agent.tell("Two.", user)
    assert said(user) == ["One.", "Two."] and user.glob("**/*.md", "viking://~/resources").matches == []


def test_a_projects_python_path_does_not_stop_delivery(home, user, tmp_path, monkeypatch):
    (tmp_path / "httpx.py").write_text("raise SystemExit")
    monkeypatch.setenv("PYTHONPATH", str(tmp_path))
    Agent(home, tmp_path).fire(0, "-E", prompt="One.")
    delivered(home, user)
    assert said(user) == ["One."]
