"""Repositories, through real git: over smart HTTP with a login, over SSH, and on disk."""

import os
import subprocess
import time
from base64 import b64encode
from email import message_from_bytes

import psutil
import pytest
from remotes import QUOTED, TOKEN, certificate_for, pretend_public, reasons, refused, serving, take

from viking_ray.errors import DeadlineExceeded, InvalidArgument, PermissionDenied
from viking_ray.ingest import addresses
from viking_ray.ingest import git as cloning
from viking_ray.ingest.locations import open_location
from viking_ray.requests import Add

LOGINS = ["Basic " + b64encode(login.encode()).decode() for login in (f"me:{TOKEN}", f"{TOKEN}:")]
LATEST = {"a.md": b"two", "docs/b.md": b"b"}


def git(*arguments):
    command = ["git", "-c", "user.name=Test", "-c", "user.email=test@example.invalid", *arguments]
    return subprocess.check_output(command, text=True).strip()


@pytest.fixture(autouse=True)
def operator(tmp_path, monkeypatch):
    """Git's settings are this test's own."""
    monkeypatch.setenv("GIT_CONFIG_GLOBAL", str(tmp_path / "gitconfig"))
    monkeypatch.setenv("GIT_CONFIG_NOSYSTEM", "1")


@pytest.fixture(scope="module")
def repo(tmp_path_factory):
    repo = tmp_path_factory.mktemp("forge") / "tides"
    for empty in ("docs", "lib"):
        (repo / empty).mkdir(parents=True)
    files = {"a.md": "one", "docs/b.md": "b", ".gitmodules": '[submodule "lib"]\n\tpath = lib\n\turl = ../lib\n'}
    for name, text in (files | {".gitattributes": "*.md filter=spy\n"}).items():
        (repo / name).write_text(text)
    (repo / "link.md").symlink_to("../outside")
    with pytest.MonkeyPatch.context() as patch:
        patch.setenv("GIT_CONFIG_GLOBAL", os.devnull)
        patch.chdir(repo)
        git("init", "-q", "-b", "main")
        git("add", ".")
        git("update-index", "--add", "--cacheinfo", f"160000,{'1' * 40},lib")
        git("commit", "-qm", "One")
        git("tag", "-am", "One", "1.10")
        git("branch", "release/old")
        (repo / "a.md").write_text("two")
        git("commit", "-qm", "Two", "a.md")
        git("clone", "-q", "--bare", ".", "../tides.git")
    (repo / "a.md").write_text("edited")
    return repo


def forge(repo, certificate=None):
    def answer(request):
        path, _, query = request.path.partition("?")
        if path.startswith("/moved"):
            return 302, {"Location": request.path.removeprefix("/moved")}, b""
        if path.startswith("/sso"):
            return 200, {"Content-Type": "text/html"}, b"<html>Sign in</html>"
        if request.headers["Authorization"] not in LOGINS:
            return 401, {"WWW-Authenticate": "Basic realm=git"}, b""
        env = {"GIT_PROJECT_ROOT": str(repo.parent), "GIT_HTTP_EXPORT_ALL": "1", "PATH": os.environ["PATH"]}
        env |= {"PATH_INFO": path, "QUERY_STRING": query, "REQUEST_METHOD": request.command}
        env |= {"CONTENT_TYPE": request.headers["Content-Type"] or "", "GIT_PROTOCOL": "version=2"}
        body = request.rfile.read(int(request.headers["Content-Length"] or 0))
        head, _, body = subprocess.check_output(["git", "http-backend"], input=body, env=env).partition(b"\r\n\r\n")
        headers = dict(message_from_bytes(head))
        return int(headers.pop("Status", "200")[:3]), headers, body

    return serving(answer, certificate)


def test_a_token_in_the_address_is_used_and_shown_nowhere(repo, tmp_path, monkeypatch):
    git("config", "--global", "credential.helper", f"store --file {tmp_path}/saved")
    git("config", "--global", "filter.spy.smudge", f"touch {tmp_path}/filtered")
    monkeypatch.setenv("VIKING_RAY_SCRATCH_DIR", str(tmp_path))
    commands, start = [], subprocess.Popen
    monkeypatch.setattr(subprocess, "Popen", lambda command, **rest: commands.append(command) or start(command, **rest))
    with forge(repo) as server:
        with open_location(f"http://me:{QUOTED}@{server.host}/tides.git", Add(), False) as source:
            assert {item.path: item.read() for item in source.items} == LATEST
            assert not any(b"s3cr3t" in file.read_bytes() for file in tmp_path.rglob("*") if file.is_file())
            assert list(tmp_path.glob("*/shallow"))
        refused(InvalidArgument, "Authentication failed", f"http://me:s3cr3t-wrong@{server.host}/tides.git")
        refused(InvalidArgument, "git cannot read", f"http://me:{QUOTED}@{server.host}/sso/tides.git")
        refused(InvalidArgument, "credentials", f"http://{server.host}/tides.git")
        assert take(f"http://{QUOTED}@{server.host}/tides.git")[1] == LATEST
    assert (source.name, source.origin) == ("tides", f"http://{server.host}/tides.git")
    assert "s3cr3t" not in str(commands) and os.listdir(tmp_path) == ["gitconfig"]
    assert source.commit == git("-C", repo, "rev-parse", "HEAD")
    assert source.items[0].stamp == git("-C", repo, "rev-parse", "HEAD:a.md")
    assert "submodule" in reasons(source)["lib"] and "link" in reasons(source)["link.md"]


def test_refs_with_the_operators_helper(repo, tmp_path, monkeypatch):
    git("config", "--global", "credential.helper", f"store --file {tmp_path}/saved")
    first = git("-C", repo, "rev-parse", "HEAD~")
    with forge(repo) as server:
        (tmp_path / "saved").write_text(f"http://me:{QUOTED}@{server.host}\n")
        url = f"http://{server.host}/tides"
        for ref in ("release/old", "1.10", first, first[:7]):
            source, contents = take(f"git+{url}", ref=ref)
            assert (source.commit, contents["a.md"]) == (first, b"one")
        assert take(f"http://me@{server.host}/moved/tides.git")[1] == LATEST
        refused(InvalidArgument, "remote ref nothing", url, ref="nothing")
        refused(InvalidArgument, "is no ref", url, ref="--all")
        monkeypatch.setattr(addresses, "FORGES", [rf"(?P<url>{url})/tree/(?P<tree>.+)"])
        source, contents = take(f"{url}/tree/release/old/docs")
        assert (source.commit, contents) == (first, {"b.md": b"b"})


def test_a_local_checkout(repo):
    source, contents = take(repo)
    assert (source.commit, contents["a.md"]) == (git("-C", repo, "rev-parse", "HEAD"), b"edited")
    assert "submodule" in reasons(source)["lib"]
    assert (take(repo, ref="1.10")[1]["a.md"], take(repo / "docs", ref="1.10")[1]) == (b"one", {"b.md": b"b"})
    assert take(f"git+{repo.as_uri()}")[1] == take(f"{repo}.git")[1] == LATEST
    refused(InvalidArgument, "repository with nothing", repo, ref="nothing")


def test_the_guard_holds_https_to_the_checked_address(repo, tmp_path, monkeypatch):
    with forge(repo, certificate_for("public.test", tmp_path, monkeypatch)) as server:
        refused(PermissionDenied, "allow_private_networks", f"https://{server.host}/tides.git", guarded=True)
        assert server.seen == []
        pretend_public(monkeypatch)
        site = f"public.test:{server.server_port}"  # No resolver but the guard's knows it.
        git("config", "--global", f"http.https://{site}/.followRedirects", "true")
        assert take(f"https://me:{QUOTED}@{site}/tides.git", guarded=True)[1] == LATEST
        refused(PermissionDenied, "allow_private_networks", f"https://{site}/moved/tides.git", guarded=True)
        git("config", "--global", f"url.{repo.parent.as_uri()}/.insteadOf", f"https://{site}/")
        refused(InvalidArgument, "no git address", f"https://{site}/tides.git", guarded=True)


@pytest.fixture
def ssh(tmp_path, monkeypatch):
    """A stand-in that notes its arguments and runs the command here."""
    script = tmp_path / "ssh"
    script.write_text(f'#!/bin/sh\necho "$@" > {tmp_path}/arguments\nfor last; do :; done\nexec sh -c "$last"\n')
    script.chmod(0o700)
    monkeypatch.setenv("GIT_SSH_COMMAND", str(script))
    return script


def test_ssh(repo, ssh, monkeypatch):
    assert take(f"git@localhost:{repo}")[1] == take(f"ssh://git@localhost:2222{repo}.git")[1] == LATEST
    refused(PermissionDenied, "allow_private_networks", f"git@localhost:{repo}", guarded=True)
    refused(InvalidArgument, "no git address", "ssh://-v/a")
    pretend_public(monkeypatch)
    assert take(f"ssh://git@public.test:2222{repo}", guarded=True)[1] == LATEST
    expected = {"-oBatchMode=yes", "-oHostName=127.0.0.1", "-oHostKeyAlias=[public.test]:2222"}
    assert expected <= set(ssh.with_name("arguments").read_text().split())


def test_a_clone_that_hangs_is_ended(ssh, monkeypatch):
    ssh.write_text(f"#!/bin/sh\necho $$ > {ssh}.pid\nexec sleep 60\n")
    monkeypatch.setattr(cloning, "SECONDS", 1)
    refused(DeadlineExceeded, "took over 1 s", "git@localhost:a.git")
    time.sleep(0.1)
    pid = int(ssh.with_suffix(".pid").read_text())
    assert not psutil.pid_exists(pid) or psutil.Process(pid).status() == psutil.STATUS_ZOMBIE
