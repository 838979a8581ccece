"""One suite, two hosts: `client` is the embedded engine, and then a real server on Ray with two shard actors."""

import os
import signal
import subprocess
import sys
import time
import uuid
from contextlib import ExitStack, closing, suppress
from pathlib import Path

import psutil
import pytest
from hypothesis import settings
from provider import Provider

from viking_ray import SyncOpenViking
from viking_ray.ports import free_port

settings.register_profile("seeded", derandomize=True, deadline=None, database=None)
settings.load_profile("seeded")
for name in [name for name in os.environ if name.startswith(("RAY_ADDRESS", "OPENVIKING_", "VIKING_RAY_"))]:
    del os.environ[name]
COMMAND = str(Path(sys.executable).with_name("viking-ray"))


def eventually(condition, seconds=120):
    deadline = time.monotonic() + seconds
    while not (result := condition()):
        assert time.monotonic() < deadline, "the condition never held"
        time.sleep(0.05)
    return result


def has_crash(output):
    """Python's own report of an error, or a server's JSON line for one."""
    return "Traceback" in output or '"exception": ' in output


class Server:
    def __init__(self, folder, *options, port=None, env=None):
        self.port, self.data, self._log = port or free_port(), folder / "store", folder / f"{uuid.uuid4().hex}.log"
        self.url = f"http://127.0.0.1:{self.port}"
        command = [COMMAND, "serve", "--data", self.data, "--port", str(self.port), "--embedder", "static", *options]
        with self._log.open("w") as log:
            self.process = subprocess.Popen(command, stdout=log, stderr=log, env=env, start_new_session=True)

    @property
    def output(self):
        return self._log.read_text()

    def __enter__(self):
        try:
            eventually(lambda: "Serving on" in self.output or self.process.poll() is not None, 400)
            assert self.process.poll() is None, self.output
        except BaseException:
            self.__exit__()
            raise
        return self

    def __exit__(self, *_):
        if self.process.poll() is None:
            os.killpg(self.process.pid, signal.SIGINT)  # As Ctrl-C does.
            self.process.wait(120)


HEAD = """
import os, sys
from viking_ray.actors import cluster
import ray
with cluster.connect():
    print("head", ray.get_runtime_context().gcs_address, os.environ["RAY_AUTH_TOKEN"], flush=True)
    sys.stdin.read()
"""


class Head:
    def __init__(self, process):
        _, address, token = next(line for line in process.stdout if line.startswith("head ")).split()
        self.env = os.environ | {"RAY_ADDRESS": address, "RAY_AUTH_MODE": "token", "RAY_AUTH_TOKEN": token}
        self.env["RAY_ENABLE_WINDOWS_OR_OSX_CLUSTER"] = "0"
        self._process = psutil.Process(process.pid)

    def titled(self, title):
        def title_of(process):
            with suppress(psutil.Error):
                return " ".join(process.cmdline())

        return [each for each in self._process.children(recursive=True) if title in (title_of(each) or "")]


@pytest.fixture(scope="session", autouse=True)
def disk_cache(tmp_path_factory):
    os.environ["VIKING_RAY_CACHE_DIR"] = str(tmp_path_factory.mktemp("cache"))


@pytest.fixture(scope="session")
def head():
    """A Ray cluster to join. Its four GPUs are only numbers."""
    env = os.environ | {"RAY_OVERRIDE_RESOURCES": '{"GPU": 4}'}
    with subprocess.Popen(
        [sys.executable, "-c", HEAD], stdin=subprocess.PIPE, stdout=subprocess.PIPE, text=True, env=env
    ) as process:
        yield Head(process)


@pytest.fixture(scope="session")
def server(tmp_path_factory):
    with Server(tmp_path_factory.mktemp("server"), "--shards", "2", "--shard-size", "12") as running:
        yield running


@pytest.fixture(scope="session", params=["embedded", "cluster"])
def client(request, tmp_path_factory):
    if request.param == "embedded":
        place = {"path": tmp_path_factory.mktemp("store"), "embedder": "static"}
    else:
        place = {"url": request.getfixturevalue("server").url}
    with SyncOpenViking(**place) as opened:
        yield opened


@pytest.fixture(scope="module")
def gateway(tmp_path_factory):
    from gateway import Gateway  # It imports this file.

    with Gateway(tmp_path_factory.mktemp("store")) as running:
        yield running


@pytest.fixture
def users(gateway, root):
    """Alice, an admin, and Bob, in an account that is named as `root` is."""
    return gateway.account(root.rpartition("/")[2], "alice", "bob")


@pytest.fixture
def root():
    """A directory of this test's own."""
    return f"viking://resources/{uuid.uuid4().hex[:8]}"


@pytest.fixture
def fill(client, root):
    def fill(files):
        client.batch_write(root, [{"uri": f"{root}/{path}", "content": text} for path, text in files.items()])

    return fill


@pytest.fixture
def find(client, root):
    """The files that a query finds under `root`, best first."""

    def find(query="", **fields):
        hits = client.find(query, **{"target_uri": root, "level": 2, **fields}).resources
        return [hit.uri.removeprefix(root + "/") for hit in hits]

    return find


@pytest.fixture
def contents(client, root):
    def contents():
        entries = client.tree(root, level_limit=64)
        return {entry.rel_path: client.read(entry.uri) for entry in entries if not entry.isDir}

    return contents


@pytest.fixture
def folder(tmp_path):
    def folder(files, name="source"):
        for path, content in files.items():
            file = tmp_path / name / path
            file.parent.mkdir(parents=True, exist_ok=True)
            file.write_bytes(content if isinstance(content, bytes) else content.encode())
        return tmp_path / name

    return folder


@pytest.fixture
def provider():
    with closing(Provider()) as running:
        yield running


@pytest.fixture
def configured(tmp_path, monkeypatch):
    """Opens this test's store in process, with the given TOML. The last client is closed first."""
    monkeypatch.setattr("viking_ray.work.summarising.QUIET_SECONDS", 0.2)
    with ExitStack() as stack:

        def configured(*sections):
            stack.close()
            (tmp_path / "config.toml").write_text("\n".join(sections))
            embedder = None if any("[embedding]" in section for section in sections) else "static"
            return stack.enter_context(
                SyncOpenViking(tmp_path / "store", embedder=embedder, config=tmp_path / "config.toml")
            )

        yield configured
