"""Ray nodes on this machine's loopback, and `viking-ray serve` on their head. Any part of it can be killed."""

import json
import os
import secrets
import shutil
import subprocess
import sys
import tempfile
import time
from contextlib import suppress
from pathlib import Path

import httpx
import psutil
from conftest import COMMAND, eventually, free_port

PATIENCE = 600  # Seconds. It ends a run that hangs, and is far more than a slow machine needs.
TITLES = {"gateway": "ServeReplica", "shard": "ShardActor", "catalog": "CatalogActor", "worker": "WorkerActor"}
# `ray start` joins a cluster only by an address that other machines can reach.
NODE = """
import json, sys
from ray._private.node import Node
from ray._private.parameter import RayParams
options = json.loads(sys.argv[1])
node = Node(RayParams(**options), head="gcs_address" not in options, shutdown_at_exit=False, spawn_reaper=False)
print("node", node.gcs_address, node.node_id, flush=True)
sys.stdin.read()
node.kill_all_processes(check_alive=False)
"""
OPTIONS = {
    "node_ip_address": "127.0.0.1",
    "num_cpus": 1,
    "num_gpus": 0,
    "object_store_memory": 100 * 2**20,
    "include_dashboard": False,
    "min_worker_port": 0,
    "max_worker_port": 0,
    "dashboard_agent_listen_port": 0,
}


class Node:
    """A machine: its processes, and a disk of its own."""

    def __init__(self, folder, env, head=None):
        self.folder = Path(tempfile.mkdtemp(prefix="", dir=folder))
        # A head that finds no such file in its home asks the cloud providers' metadata addresses where it runs.
        (self.folder / "ray_bootstrap_config.yaml").write_text("{}")
        self.env = env | {"HOME": str(self.folder), "VIKING_RAY_CACHE_DIR": str(self.folder / "cache")}
        self._started, self._seen = [], []
        self._options = OPTIONS | {"temp_dir": str(self.folder)} | ({"gcs_address": head.address} if head else {})

    def start(self):
        self.address, self.id = self.run("ray", [sys.executable, "-c", NODE, json.dumps(self._options)], "node ")[:2]

    def run(self, name, command, ready):
        """Start a program, and wait for the line that begins with `ready`. Returns the other words of that line."""
        log = self.folder / f"{name}.log"
        with log.open("w") as output:
            process = subprocess.Popen(
                command, stdin=subprocess.PIPE, stdout=output, stderr=output, env=self.env, start_new_session=True
            )
        self._started.append(process)

        def line():
            assert process.poll() is None, log.read_text()
            return next((line for line in log.read_text().splitlines() if line.startswith(ready)), None)

        return eventually(line, PATIENCE).removeprefix(ready).split()

    def processes(self):
        """With the orphans, which are known by their session or from an earlier look."""
        sessions, seen = {process.pid for process in self._started}, {p.pid: p for p in self._seen if is_alive(p)}
        for process in psutil.process_iter():
            with suppress(psutil.Error, OSError):
                if process.pid not in seen and (os.getsid(process.pid) in sessions or process.ppid() in seen):
                    seen[process.pid] = process
        self._seen = living = list(filter(is_alive, seen.values()))
        return living

    def kill(self):
        """As a loss of power: all is frozen first, so that no part can report the death of another."""
        while processes := self.processes():
            for end in (psutil.Process.suspend, psutil.Process.kill):
                for process in processes:
                    with suppress(psutil.NoSuchProcess):
                        end(process)
        while self._started:
            self._started.pop().communicate()


class Cluster:
    """`options` are those of `serve`. Logs are kept in `folder` if the block fails."""

    def __init__(self, data, *options, nodes=3, env=None):
        self._command = [COMMAND, "serve", "--data", str(data), "--embedder", "static", *options]
        self._size, self.nodes, self._all = nodes, [], []
        caches = os.environ.get("XDG_CACHE_HOME") or str(Path.home() / ".cache")  # The embedder's weights are there.
        self.env = os.environ | {
            "XDG_CACHE_HOME": caches,
            "RAY_AUTH_MODE": "token",
            "RAY_ENABLE_WINDOWS_OR_OSX_CLUSTER": "0",  # Keeps Ray's ports on loopback.
            "RAY_USAGE_STATS_ENABLED": "0",
            "RAY_USAGE_STATS_REPORT_URL": "http://127.0.0.1:9/",
            "RAY_ENABLE_UV_RUN_RUNTIME_ENV": "0",
            # A dead node refuses each check at once. A slow one still has ten seconds for each of the five.
            "RAY_health_check_period_ms": "500",
            **(env or {}),
        }

    def __enter__(self):
        self.folder = tempfile.mkdtemp(prefix="vr", dir="/tmp")  # Ray's sockets are in it, and need short paths.
        try:
            self.start()
        except BaseException as error:
            self.__exit__(error)
            raise
        return self

    def __exit__(self, failed, *_):
        self.kill()
        print(f"The cluster's logs are in {self.folder}") if failed else shutil.rmtree(self.folder)

    def start(self):
        """A new Ray cluster with empty disks, on a new port. Nodes of an earlier one are left as they are."""
        self.env["RAY_AUTH_TOKEN"], self.nodes = secrets.token_hex(32), []
        for _ in range(self._size):
            self.add_node()
        port = free_port()
        self.head.env["RAY_ADDRESS"] = self.head.address
        self.head.run("serve", [*self._command, "--port", str(port)], "Serving on")
        self.url = f"http://127.0.0.1:{port}"
        self.wait_until_whole()

    @property
    def head(self):
        return self.nodes[0]

    def add_node(self):
        self._all.append(node := Node(self.folder, self.env, *self.nodes[:1]))
        node.start()
        self.nodes.append(node)
        return node

    def kill(self):
        for node in self._all:
            node.kill()

    def kill_node(self, node):
        self.nodes.remove(node)
        node.kill()

    def actors(self, role, nodes=None):
        """The processes of a role of `TITLES`."""
        return [each for node in nodes or self.nodes for each in node.processes() if TITLES[role] in title_of(each)]

    def get(self, path):
        """None unless the answer is a 200."""
        with suppress(httpx.TransportError):
            reply = httpx.get(self.url + path, timeout=60, trust_env=False, verify=False)
            return reply.json() if reply.status_code == 200 else None

    def status(self):
        return eventually(lambda: self.get("/api/v1/system/cluster") or time.sleep(0.5), PATIENCE)["result"]

    def wait_until_whole(self):
        """Until it is ready, and knows of just the nodes, gateways and actors that live, each of them warm."""

        def whole():
            status, living = self.status(), {each.pid for node in self.nodes for each in node.processes()}
            warm = all(actor["state"] == "warm" and actor.get("pid") in living for actor in status["actors"])
            counted = len(status["nodes"]), status["gateways"]
            return warm and counted == (len(self.nodes), len(self.actors("gateway"))) and self.get("/ready")

        eventually(lambda: whole() or time.sleep(0.5), PATIENCE)


def is_alive(process):
    with suppress(psutil.NoSuchProcess):
        return process.is_running() and process.status() != psutil.STATUS_ZOMBIE
    return False


def title_of(process):
    with suppress(psutil.Error):
        return " ".join(process.cmdline()[:1])
    return ""
