"""The two servers, each in processes of its own, and spoken to alike."""

import json
import os
import signal
import socket
import subprocess
import sys
import time
from collections.abc import Callable, Iterator, Sequence
from contextlib import contextmanager, suppress
from pathlib import Path
from typing import Any

import httpx
import psutil
from viking_ray.benchmarks.run import OURS, Overrides, Run, environment
from viking_ray.benchmarks.sets import Set

from viking_ray.errors import FailedPrecondition
from viking_ray.ports import free_port
from viking_ray.routes import PREFIX, ROUTES, UPLOAD, WITH_BODY

COMMAND = str(Path(sys.executable).with_name("viking-ray"))
PEER, PEER_VERSION = "OpenViking", "0.5.2"
START_SECONDS = 900


class Server:
    def __init__(self, name: str, port: int, processes: Sequence[psutil.Process]) -> None:
        self.name, self.port, self._processes = name, port, processes
        self._http = httpx.Client(base_url=f"http://127.0.0.1:{port}{PREFIX}", timeout=None, trust_env=False)

    def call(self, operation: str, **fields: Any) -> Any:
        method, route = ROUTES[operation]
        return self._send(method, route, **{"json" if method in WITH_BODY else "params": fields})

    def add(self, to: Set, archive: bytes) -> float:
        """The seconds from the start of an upload until all of it is searchable."""
        started = time.perf_counter()
        upload = self._send("POST", UPLOAD, files={"file": ("set.zip", archive)})["temp_file_id"]
        mode = {"processing_mode": "vectors_only"} if self.name == PEER else {}
        self.call("add_resource", temp_file_id=upload, source_name=to.name, to=to.root, wait=True, **mode)
        self.call("wait_processed")
        self.call("find", query="a first question", target_uri=to.root)  # An index may be built only when it is asked.
        return time.perf_counter() - started

    def cpu_seconds(self) -> float:
        return self._total(lambda process: sum(process.cpu_times()[:2]))

    def memory_mib(self) -> float:
        """Shared pages count once, where the system can tell."""
        return self._total(lambda p: p.memory_full_info().pss if psutil.LINUX else p.memory_info().rss) / 2**20

    def settle(self) -> None:
        """Wait, within reason, until it has finished what an import left to do."""
        for _ in range(60):
            spent = self.cpu_seconds()
            time.sleep(0.5)
            if self.cpu_seconds() - spent < 0.2:
                return

    def _total(self, of: Callable[[psutil.Process], float]) -> float:
        amount = 0.0
        for process in (each for first in self._processes for each in (first, *first.children(recursive=True))):
            with suppress(psutil.Error):
                amount += of(process)
        return amount

    def _send(self, method: str, route: str, **request: Any) -> Any:
        if (reply := self._http.request(method, route, **request)).is_error:
            raise FailedPrecondition(f"{self.name} answered {route} with {reply.status_code}: {reply.text[:300]}")
        return reply.json()["result"]


@contextmanager
def ours(run: Run, store: Path, embedder: str | None, overrides: Overrides, name: str = OURS) -> Iterator[Server]:
    command = [
        COMMAND,
        "serve",
        *store_options(run, store, embedder),
        "--host",
        "127.0.0.1",
        "--port",
        port := str(free_port()),
    ]
    log, env = (
        run.work / f"{name.replace('/', '-')}.log",
        os.environ | environment({**overrides, "root_key": "", "root_key_file": "", "auth_mode": "dev"}),
    )
    with _started(command, log, env, lambda: "Serving on" in log.read_text()) as process:
        yield Server(name, int(port), [process])


def store_options(run: Run, store: Path, embedder: str | None) -> list[str]:
    return [
        f"--{key}={value}"
        for key, value in {"data": store, "config": run.config_file, "embedder": embedder}.items()
        if value
    ]


@contextmanager
def openviking(run: Run, embedder: str | None) -> Iterator[Server]:
    """On a new workspace, with a home of its own, and without an LLM."""
    program, port, model_port = installed_peer(run), str(free_port()), str(free_port())
    endpoint = [
        sys.executable,
        "-m",
        "viking_ray.benchmarks.embedding_endpoint",
        model_port,
        run.config_file or "",
        embedder or "",
    ]
    model = {"provider": "openai", "model": "bench", "api_base": f"http://127.0.0.1:{model_port}/v1", "api_key": "none"}
    with (
        run.scratch("openviking") as home,
        _started(endpoint, home / "endpoint.log", None, lambda: _listens(model_port)) as embedding,
    ):
        sample = httpx.post(
            f"{model['api_base']}/embeddings", json={"input": "a"}, trust_env=False, timeout=None
        ).json()
        settings = {
            "server": {"host": "127.0.0.1", "port": int(port)},
            "storage": {"workspace": str(home.resolve() / "data")},
            "embedding": {"dense": model | {"input": "text", "dimension": len(sample["data"][0]["embedding"])}},
            "vlm": model,
        }
        (home / "ov.conf").write_text(json.dumps(settings))
        env = {"PATH": os.environ["PATH"], "HOME": str(home.resolve()), "LITELLM_LOCAL_MODEL_COST_MAP": "True"}
        command = [str(program), "--config", str(home / "ov.conf")]
        with _started(command, home / "server.log", env, lambda: _listens(port)) as process:
            yield Server(PEER, int(port), [process, embedding])


def installed_peer(run: Run) -> Path:
    """It has an environment of its own: its licence is the AGPL, and its dependencies are many."""
    folder = run.openviking or run.work / f"openviking-{PEER_VERSION}"
    if not (program := folder / "bin/openviking-server").exists() and not run.openviking:
        subprocess.run([sys.executable, "-m", "venv", folder])
        subprocess.run([folder / "bin/python", "-m", "pip", "install", "--quiet", f"openviking=={PEER_VERSION}"])
    if not (program.exists() and any(folder.glob(f"lib/*/site-packages/openviking-{PEER_VERSION}.dist-info"))):
        raise FailedPrecondition(f"Install openviking=={PEER_VERSION} in {folder}, or leave it out of --peers.")
    return program


@contextmanager
def _started(
    command: list[str], log: Path, env: dict[str, str] | None, ready: Callable[[], bool]
) -> Iterator[psutil.Process]:
    with log.open("w") as output:
        process = psutil.Popen(command, stdout=output, stderr=output, env=env, start_new_session=True)
    try:
        deadline = time.monotonic() + START_SECONDS
        while not ready():
            if process.poll() is not None or time.monotonic() > deadline:
                raise FailedPrecondition(f"{command[0]} did not start. {log} ends: {log.read_text()[-500:]}")
            time.sleep(0.1)
        yield process
    finally:
        with suppress(psutil.NoSuchProcess):
            family = [process, *process.children(recursive=True)]
            process.send_signal(signal.SIGTERM)
            for left in psutil.wait_procs(family, timeout=60)[1]:
                left.kill()


def _listens(port: str) -> bool:
    with socket.socket() as probe:
        return probe.connect_ex(("127.0.0.1", int(port))) == 0
