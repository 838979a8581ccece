"""The `ov` command."""

import json
import re
import shlex
import subprocess
import sys
from pathlib import Path

import pytest
from gateway import ROOT_KEY
from remotes import serving
from test_git import LOGINS, forge

SKILL = "---\nname: {}\ndescription: Forecasts {}.\n---\nLook up.\n"


@pytest.fixture
def ov(connection, tmp_path):
    def ov(line, fails=False):
        command = [Path(sys.executable).with_name("ov"), *shlex.split(line)]
        done = subprocess.run(command, stdin=subprocess.DEVNULL, capture_output=True, text=True, timeout=120)
        assert bool(done.returncode) == fails, done.stdout + done.stderr
        return done.stdout + done.stderr

    (tmp_path / ".openviking").mkdir()
    (tmp_path / ".openviking/ovcli.conf").write_text(json.dumps(connection._asdict() | {"root_api_key": ROOT_KEY}))
    ov("language en")
    return ov


def result(text):
    return json.loads(text[text.index("{") :])["result"]


def test_resources(ov, folder, root):
    folder({"tides.md": "# Tides\n\nThe moon makes the tides.\n", "net.py": "def cast(): ...\n"})
    task = result(ov(f"add-resource source --to {root} --wait -o json"))["task_id"]
    ov("wait")
    assert "completed" in ov(f"task status {task}") and task in ov("task list")
    assert all("tides.md" in ov(f"{verb} {root}") for verb in ("ls", "tree", "abstract", "overview"))
    for line in (f"find moon -u {root}", f"search moon -u {root}", f"grep moon -u {root}", f"glob *.md -u {root}"):
        assert f"{root}/tides.md" in ov(line)
    ov(f"write {root}/a.md --content one")
    ov(f"write {root}/a.md --content two --append --wait")
    ov(f"mkdir {root}/deep")
    ov(f"cp {root}/a.md {root}/deep/b.md")
    ov(f"mv {root}/deep/b.md {root}/c.md")
    ov(f"get {root}/c.md c.md")
    assert Path("c.md").read_text() == ov(f"read {root}/a.md").strip() == "onetwo"
    ov(f"set-tags {root} --tags env=test,team=sea")
    ov(f"set-tags {root} --tags env=prod --mode append")
    assert ov(f"attrs get {root} tags").split() == ["team=sea", "env=prod"]
    assert "completed" in ov(f"reindex {root}") and result(ov(f"system consistency {root} -o json"))["ok"]
    ov(f"export {root} part.ovpack")
    ov("backup all.ovpack")
    for line in ("import part.ovpack viking://resources", "restore all.ovpack --on-conflict skip"):
        ov(f"rm {root} -r")
        assert "NOT_FOUND" in ov(f"stat {root}", fails=True)
        ov(line)
        assert "moon" in ov(f"read {root}/tides.md")


def test_status(ov, root):
    ov(f"write {root}/a.md --content one --wait")
    assert "Healthy" in ov("health") and "reachable" in ov("config validate")
    assert re.search(r"\(Healthy\)\s+Pending +\d.*Errors +0.*Embedding +static", ov("status"), re.DOTALL)
    for part in ("queue", "vikingdb", "models", "retrieval", "filesystem", "system"):
        assert f"[{part}] (healthy)" in ov(f"observer {part}")
    assert "UNIMPLEMENTED" in ov("snapshot log", fails=True)


def test_sessions_and_memory(ov):
    ov("add-memory 'I prefer green tea.'")
    chat = result(ov("session new -o json"))["session_id"]
    ov(f"session add-message {chat} --role user --content 'I live in Oslo.'")
    ov(f"""session add-messages {chat} '[{{"role": "assistant", "content": "Noted."}}]'""")
    assert chat in ov("session list") and result(ov(f"session get {chat} -o json"))["message_count"] == 2
    assert "Noted." in ov(f"session get-session-context {chat}")
    ov(f"session commit {chat}")
    ov("wait")
    assert "Oslo" in ov(f"session get-session-archive {chat} archive_001")
    ov(f"session delete {chat}")
    assert "green tea" in ov("find tea -u viking://~/memories") and "Oslo" in ov("find city -u viking://~/memories")


def test_skills_and_their_secrets(ov, folder):
    folder({"SKILL.md": SKILL.format("weather", "rain"), "notes.txt": "Clouds."}, "weather")
    ov("skills add ./weather --wait --yes")
    assert "weather" in ov("skills list") and "weather" in ov("skills find rain")
    assert "notes.txt" in ov("skills show weather --files")
    for value in ("first", "second"):
        ov(f"privacy upsert skill weather --field token={value}")
    assert "weather" in ov("privacy list skill") and ov("privacy versions skill weather").split() == ["1", "2"]
    ov("privacy activate skill weather 1")
    assert "first" in ov("privacy get skill weather")
    ov("privacy delete skill weather --yes")
    ov("skills remove weather --yes")
    assert "NOT_FOUND" in ov("skills show weather", fails=True)


def test_a_skill_follows_its_repository(ov, folder, monkeypatch):
    def publish(subject):
        repo = folder({"skills/storm/SKILL.md": SKILL.format("storm", subject)}, "skills.git")
        for line in ("init", "add .", "-c user.name=a -c user.email=a@example.com commit -m change"):
            subprocess.run(["git", *line.split()], cwd=repo, check=True, capture_output=True)
        return repo

    monkeypatch.setattr("test_git.LOGINS", [*LOGINS, None])
    with forge(publish("gales")) as server:
        ov(f"skills add http://{server.host}/skills.git --yes")
        assert server.host in ov("skills show storm --source")
        publish("hail")
        ov("skills update --yes")
    assert "Forecasts hail." in ov("skills show storm")


def test_watches(ov, root):
    with serving(lambda request: (200, {"Content-Type": "text/markdown"}, b"# News")) as site:
        ov(f"add-resource http://{site.host}/news.md --to {root} --watch-interval 60")
        assert root in ov("task watch ls")
        ov(f"task watch update {root} --interval 30")
        ov(f"task watch pause {root}")
        watch = result(ov(f"task watch show {root} -o json"))
        assert (watch["watch_interval"], watch["is_active"]) == (30, False)
        ov(f"task watch resume {root}")
        ov(f"task watch trigger {root}")
        ov(f"task watch rm {root}")
        assert root not in ov("task watch ls")


def test_administration(ov, connection):
    if not connection.api_key:
        assert "PERMISSION_DENIED" in ov("admin list-accounts", fails=True)
        return
    ov("admin create-account other --admin olga --sudo")
    assert "other" in ov("admin list-accounts --sudo")
    ov("admin delete-account other --sudo")
    first = result(ov("admin register-user acme bob -o json"))["user_key"]
    assert result(ov("admin regenerate-key acme bob -o json"))["user_key"] != first
    ov("admin set-role acme bob admin --sudo")
    assert re.search("bob +admin", ov("admin list-users acme"))
    ov("admin remove-user acme bob")
    assert "bob" not in ov("admin list-users acme")
