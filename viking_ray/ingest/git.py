"""A git repository at one commit, read from its objects.

Nothing is checked out, so no hook or filter runs, and no submodule or LFS object is fetched. A login from the address
reaches git through the environment alone: never an argument, a file, or the operator's helper, which might save it.
"""

import os
import re
import shlex
import subprocess
import threading
import time
from collections.abc import Iterator, Sequence
from contextlib import contextmanager, suppress
from functools import partial
from pathlib import Path as LocalPath

import psutil

from viking_ray import limits, scratch
from viking_ray.errors import DeadlineExceeded, FailedPrecondition, InvalidArgument, PermissionDenied
from viking_ray.ingest import addresses, guard
from viking_ray.ingest.addresses import Repository
from viking_ray.ingest.folders import SUBMODULE, Children, Entry, nested

SECONDS = 1800
_LISTING_BYTES = 256 * limits.MIB  # A tiny repository can name one folder a billion times.
_HOST = r"(?P<host>\w[\w.-]*|\[[\da-fA-F:.]+\])"
_ADDRESSES = (
    rf"(?P<site>(?P<scheme>https?)://{_HOST}(?::(?P<port>[1-9]\d*))?)(?:/.*)?",
    rf"(?P<scheme>ssh)://(?:\w[\w.-]*@)?{_HOST}(?::(?P<port>[1-9]\d*))?/.+",
    rf"(?:\w[\w.-]*@)?{_HOST}:(?!//|:).+",
)
_HELPER = """!f() { printf 'username=%s\\npassword=%s\\n' "$VIKING_GIT_USER" "$VIKING_GIT_PASSWORD"; }; f"""
_NEVER_ASK = {"GIT_TERMINAL_PROMPT": "0", "GIT_ASKPASS": "", "GCM_INTERACTIVE": "never", "SSH_ASKPASS_REQUIRE": "never"}
_INHERITED = ("GIT_DIR", "GIT_WORK_TREE", "GIT_COMMON_DIR", "GIT_OBJECT_DIRECTORY", "GIT_TRACE", "GIT_CURL_VERBOSE")
_IMPERSONAL = re.compile(r"PATH|SYSTEMROOT|GIT_EXEC_PATH|GIT_SSL_CA\w+|SSL_CERT_\w+|(?:https?|all|no)_proxy", re.I)


class Git:
    """Runs git in one repository. It can reach no other until `env` allows a protocol."""

    def __init__(self, folder: LocalPath, shown: str, anonymous: bool = False) -> None:
        self.folder, self.shown = folder, shown
        self._most = limits.LISTING_BYTES if anonymous else _LISTING_BYTES
        self.config = [f"core.hooksPath={os.devnull}", "core.fsmonitor=false", "gc.auto=0", "maintenance.auto=false"]
        self.env = {name: value for name, value in os.environ.items() if not name.startswith(_INHERITED)}
        if anonymous:  # No helper, header, certificate or ticket; and no .netrc, which is looked for in HOME.
            self.env = {name: value for name, value in self.env.items() if _IMPERSONAL.fullmatch(name)}
            self.env |= {"HOME": str(folder), "GIT_CONFIG_NOSYSTEM": "1", "KRB5CCNAME": "MEMORY:"}
        self.env |= _NEVER_ASK | {"GIT_ALLOW_PROTOCOL": "", "LC_ALL": "C"}

    def start(self, arguments: Sequence[str], stdin: int, stdout: int, stderr: int) -> subprocess.Popen[bytes]:
        command = ["git", "-C", str(self.folder), *(f for pair in self.config for f in ("-c", pair)), *arguments]
        try:  # In a session of its own there is no terminal to prompt on.
            return subprocess.Popen(
                command, env=self.env, stdin=stdin, stdout=stdout, stderr=stderr, start_new_session=True
            )
        except FileNotFoundError:
            raise FailedPrecondition(f"Reading {self.shown} needs git. Install it.") from None

    def run(self, *arguments: str, cure: str = "Check the address, the ref, and your credentials or key.") -> str:
        deadline = time.monotonic() + SECONDS
        with (
            scratch.folder() as spools,  # Not pipes, which a lingering ssh would hold open.
            LocalPath(spools, "out").open("w+b") as out,
            LocalPath(spools, "err").open("w+b") as err,
            self.start(arguments, subprocess.DEVNULL, out.fileno(), err.fileno()) as process,
        ):
            try:
                while process.returncode is None:
                    if not _ended(process) and time.monotonic() > deadline:
                        raise DeadlineExceeded(f"{self.shown} took over {SECONDS} s. Clone it, and add the folder.")
                    fetched = _pack_bytes(self.folder) if arguments[0] == "fetch" else 0
                    if fetched > limits.ARCHIVE_BYTES or out.tell() + err.tell() > self._most:
                        limit = f"{limits.ARCHIVE_BYTES // limits.MIB} MiB, or {self._most // limits.MIB} MiB of names"
                        raise InvalidArgument(f"{self.shown} is over the limit of {limit}. Clone it, and add a folder.")
            finally:
                _kill(process)
            out.seek(0), err.seek(0)
            if process.returncode:
                said = " ".join(err.read(600).decode(errors="replace").split()).rstrip(".")
                raise InvalidArgument(f"git cannot read {self.shown} ({said}). {cure}")
            return out.read().decode(errors="surrogateescape").removesuffix("\n")

    def commit(self, ref: str) -> str:
        return self.run("rev-parse", "--verify", f"{ref}^{{commit}}", cure=f"Check that it is a repository with {ref}.")


def open_self_contained(folder: LocalPath) -> Git:
    """git would follow a .git file, a link or a list of alternates to any other repository on the machine."""
    git = Git(folder, str(folder))
    marks = (above / ".git" for above in (folder, *folder.parents))
    mark = next(filter(os.path.lexists, marks), None)
    if not (mark and mark.parent == folder and (mark.is_symlink() or mark.is_file())):
        own = LocalPath(git.run("rev-parse", "--absolute-git-dir", cure="Check that it is a repository."))
        pointers = (own / "commondir", own / "objects/info/alternates")
        links = (file for file in own.rglob("*") if file.is_symlink() and file.relative_to(own).parts[0] != "hooks")
        if own in (mark, folder) and not any(map(os.path.lexists, pointers)) and not any(links):
            return git
    raise PermissionDenied(f"{folder} leads to a repository outside it. Give that one, or the folder with no ref.")


@contextmanager
def at_ref(folder: LocalPath, ref: str) -> Iterator[tuple[str, Children]]:
    git = open_self_contained(folder)
    commit = git.commit(_checked(ref or "HEAD"))
    with _files(git, commit) as children:
        yield commit, children


@contextmanager
def cloned(
    repository: Repository, login: tuple[str, str] | None, ref: str, guarded: bool, anonymous: bool
) -> Iterator[tuple[str, Children]]:
    with scratch.folder() as folder:
        git = Git(LocalPath(folder), repository.url, anonymous)
        git.run("init", "--quiet", "--bare", "--template=")
        site = _connect(git, repository.url, guarded)
        try:
            commit, below = _fetch_as(git, repository, ref, site, login)
        except InvalidArgument as error:
            if guarded and re.search(r"returned error: 30\d", str(error)):
                cause = "redirects, perhaps to a private address. Give the final address"
                raise PermissionDenied(f"{repository.url} {cause}. {guard.CURE}") from None
            raise
        with _files(git, f"{commit}:{below}") as children:
            yield commit, children


def _connect(git: Git, url: str, guarded: bool) -> str:
    """Allow the one protocol, and if guarded the one address. Returns the site, if it is one that takes a login."""
    real = git.run("ls-remote", "--get-url", "--", url) if url.isprintable() else ""  # After the operator's insteadOf.
    bare = addresses.without_login(real) if real.startswith("http") else real
    if not (match := next(filter(None, (re.fullmatch(form, bare, re.ASCII) for form in _ADDRESSES)), None)):
        raise InvalidArgument(f"{url!r} is no git address. Write https://HOST/PATH, ssh://HOST/PATH or USER@HOST:PATH.")
    parts = match.groupdict()
    scheme, host, port = parts.get("scheme", "ssh"), parts["host"].strip("[]"), parts.get("port")
    address = guard.checked_address(host) if guarded else ""
    git.env["GIT_ALLOW_PROTOCOL"] = scheme
    git.config += ["fetch.unpackLimit=1", "fetch.uriProtocols="]
    if scheme == "ssh":
        options = ["BatchMode=yes", "ConnectTimeout=30"]
        if guarded:
            known_as = host if port in (None, "22") else f"[{host}]:{port}"
            options += [f"HostName={address}", f"HostKeyAlias={known_as}", "ProxyCommand=none", "ControlPath=none"]
        ssh = git.env.get("GIT_SSH_COMMAND") or git.run("config", "--default=", "--get", "core.sshCommand")
        ssh = ssh or shlex.quote(git.env.get("GIT_SSH", "ssh"))
        git.env["GIT_SSH_COMMAND"] = f"{ssh} {shlex.join(f'-o{option}' for option in options)}"
        return ""
    git.config += ["http.lowSpeedLimit=1", "http.lowSpeedTime=120"]
    if guarded:
        if [int(number) for number in re.findall(r"\d+", git.run("version"))[:2]] < [2, 37]:
            raise FailedPrecondition("git before 2.37 cannot be held to a checked address. Upgrade it on the server.")
        pinned = f"*:{port or (443 if scheme == 'https' else 80)}:{f'[{address}]' if ':' in address else address}"
        git.env["no_proxy"] = git.env["NO_PROXY"] = "*"
        # A setting for the whole URL outranks any of the operator's.
        settings = ("followRedirects=false", "proxy=", f"curloptResolve={pinned}")
        git.config += [f"http.{scope}{setting}" for scope in ("", bare.partition("=")[0] + ".") for setting in settings]
    return parts["site"]


def _fetch_as(git: Git, repository: Repository, ref: str, site: str, login: tuple[str, str] | None) -> tuple[str, str]:
    if not (login and site):
        return _fetch(git, repository, ref)
    if not "".join(login).isprintable():
        raise InvalidArgument(f"The login for {repository.url} holds a control character. Copy it again.")
    git.env["VIKING_GIT_USER"], git.env["VIKING_GIT_PASSWORD"] = login
    git.config += ["credential.helper=", f"credential.{site}.helper={_HELPER}"]
    try:
        return _fetch(git, repository, ref)
    except InvalidArgument as error:
        if login[1] or "Authentication failed" not in str(error):
            raise
    del git.config[-2:]  # The lone name was no token. Some forges put the user's in every address.
    return _fetch(git, repository, ref)


def _fetch(git: Git, repository: Repository, ref: str) -> tuple[str, str]:
    """The commit, and the folder in it that the address names."""
    named, _, below = repository.tree.partition("/")
    if below:
        refs = re.findall(r"\trefs/\w+/(.+)", git.run("ls-remote", "--heads", "--tags", "--", repository.url))
        named = max((name for name in refs if f"{repository.tree}/".startswith(f"{name}/")), key=len, default=named)
        below = repository.tree[len(named) + 1 :]
    ref = _checked(ref or named or "HEAD")
    if not below.isprintable():
        raise InvalidArgument(f"{below!r} is no folder of {repository.url}. Check the address.")
    fetch = partial(git.run, "fetch", "--quiet", "--no-tags", "--no-recurse-submodules")
    try:
        fetch("--depth=1", "--", repository.url, ref)
        return git.commit("FETCH_HEAD"), below
    except InvalidArgument as error:
        if not (re.fullmatch("[0-9a-fA-F]{4,40}", ref) and re.search("remote ref|not our ref|unadvert", str(error))):
            raise
    # A server gives no commit by a shortened id, and an old server none by any. Only the history can find it.
    fetch("--", repository.url, "refs/heads/*:refs/heads/*", "refs/tags/*:refs/tags/*")
    return git.commit(ref), below


def _checked(ref: str) -> str:
    if not ref.isprintable() or re.search(r"^[-+^]|[\s:*]", ref):
        raise InvalidArgument(f"{ref!r} is no ref. Give a branch, tag or commit.")
    return ref


@contextmanager
def _files(git: Git, tree: str) -> Iterator[Children]:
    listing, lock = git.run("ls-tree", "-r", "-l", "-z", tree), threading.Lock()

    def read(blob: str, size: int) -> bytes:
        assert reader.stdin and reader.stdout
        if size > limits.FILE_BYTES:
            raise OSError(f"it is over the limit of {limits.FILE_BYTES // limits.MIB} MiB")
        with lock:
            reader.stdin.write(f"{blob}\n".encode())
            reader.stdin.flush()
            found = reader.stdout.readline().split()[1:2] == [b"blob"]
            if not found or len(content := reader.stdout.read(size)) < size or not reader.stdout.read(1):
                raise OSError("git does not have it")
            return content

    def entries() -> Iterator[tuple[str, Entry]]:
        for line in re.finditer(r"(\d+) \w+ (\w+) +(\S+)\t([^\0]+)", listing):
            mode, blob, size, path = line.groups()
            if not mode.startswith("100"):
                yield path, Entry("", skip=SUBMODULE if mode == "160000" else "")
            else:
                length = int(size) if size.isdigit() else 1  # A partial clone lacks it: let the read say so.
                yield path, Entry("", length, partial(read, blob, length), stamp=blob)

    with git.start(["cat-file", "--batch"], subprocess.PIPE, subprocess.PIPE, subprocess.DEVNULL) as reader:
        try:
            yield nested(entries())
        finally:
            _kill(reader)


def _ended(process: subprocess.Popen[bytes]) -> bool:
    with suppress(subprocess.TimeoutExpired):
        process.wait(0.2)
    return process.returncode is not None


def _pack_bytes(folder: LocalPath) -> int:
    with suppress(FileNotFoundError):  # git renames a pack when it is whole.
        return sum(pack.stat().st_size for pack in folder.glob("objects/pack/*"))
    return 0


def _kill(process: subprocess.Popen[bytes]) -> None:
    if process.poll() is None:
        with suppress(psutil.Error):
            for child in psutil.Process(process.pid).children(recursive=True):
                with suppress(psutil.Error):
                    child.kill()
        process.kill()
