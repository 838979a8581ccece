"""Replicas, autoscaling, overload and draining, on real servers under load."""

import asyncio
import os
import signal
import subprocess
import sys
import threading
from collections import Counter
from concurrent.futures import ThreadPoolExecutor
from contextlib import ExitStack, contextmanager, suppress
from itertools import islice

import httpx
import psutil
import pytest
from conftest import COMMAND, Server, eventually, free_port
from gateway import ROOT_KEY

from viking_ray import SyncOpenViking, limits
from viking_ray.errors import FailedPrecondition, InvalidArgument, VikingError

ROOT, FILES = "viking://resources/birds", 40


def fill(client):
    client.batch_write(ROOT, [{"uri": f"{ROOT}/d{n % 8}/{n}.md", "content": f"heron {n}"} for n in range(FILES)])


@contextmanager
def load(url, callers=4):
    """Every query, for as long as it is open, must find every file. Yields a call that waits for more answers."""
    outcomes, over = Counter(), threading.Event()

    async def call():
        async with httpx.AsyncClient(base_url=url, timeout=120, verify=False) as http:
            while not over.is_set():
                try:
                    reply = await http.post("/api/v1/search/find", json={"query": "heron", "level": 2, "limit": 99})
                    outcomes[reply.json()["result"]["total"] if reply.is_success else reply.text] += 1
                except httpx.HTTPError as error:
                    outcomes[repr(error)] += 1

    async def call_all():
        await asyncio.gather(*(call() for _ in range(callers)))

    def go_on():
        enough = outcomes.total() + 5 * callers
        eventually(lambda: outcomes.total() >= enough)

    (thread := threading.Thread(target=asyncio.run, args=[call_all()])).start()
    try:
        go_on()
        yield go_on
        go_on()
    finally:
        over.set()
        thread.join()
    assert list(outcomes) == [FILES]


def warm(client, role="shards"):
    return [actor for actor in client.get_cluster().actors if (actor.role, actor.state) == (role, "warm")]


def groups(client):
    return sorted(actor.group for actor in client.get_cluster().actors if actor.role == "shards")


@contextmanager
def frozen(pid):
    os.kill(pid, signal.SIGSTOP)
    try:
        yield
    finally:
        with suppress(ProcessLookupError):
            os.kill(pid, signal.SIGCONT)


@pytest.fixture(scope="module")
def scaled(tmp_path_factory):
    options = ["--max-replicas", "2", "--shards", "2", "--shard-replicas", "2", "--shard-size", "12"]
    env = os.environ | {"VIKING_RAY_CLUSTER__DOWNSCALE_SECONDS": "2"}
    with (
        Server(tmp_path_factory.mktemp("scaled"), *options, env=env) as server,
        SyncOpenViking(url=server.url) as client,
    ):
        fill(client)
        eventually(lambda: len(client.get_cluster().shards) > 2)
        yield server, client


def test_a_replica_that_dies_or_hangs_fails_no_query(scaled):
    server, client = scaled
    with load(server.url) as go_on:
        victims = {actor.group: actor.pid for actor in warm(client)}
        with frozen(victims[0]):
            go_on()
            os.kill(victims[1], signal.SIGKILL)
            go_on()
            eventually(lambda: len({actor.pid for actor in warm(client)} - set(victims.values())) == 4, 400)


def test_gateways_come_and_go_with_the_load_and_fail_no_request(scaled):
    server, client = scaled
    with load(server.url, 1):
        assert client.get_cluster().gateways == 1
        with load(server.url, 100):
            eventually(lambda: client.get_cluster().gateways == 2, 240)
        eventually(lambda: client.get_cluster().gateways == 1, 240)


def test_groups_and_hot_subtrees_change_while_serving(scaled):
    server, client = scaled
    with load(server.url, 2):
        hot = next(shard for shard in client.get_cluster().shards[1:] if shard.group == 1).start
        assert client.scale(shard_replicas=1, hot={hot: 2}) == {"shards": 2, "shard_replicas": 1, "hot": {hot: 2}}
        eventually(lambda: groups(client) == [0, 1, 1])
        before = {actor.pid for actor in warm(client)}
        client.scale(shards=1, hot={hot: 0})
        eventually(lambda: groups(client) == [0] and not any(map(psutil.pid_exists, before)))
    with pytest.raises(InvalidArgument):
        client.scale(shards=0)
    with pytest.raises(FailedPrecondition, match="memory"):
        client.scale(shards=1024, shard_replicas=64)


def test_shards_merge_as_they_shrink(scaled):
    _, client = scaled
    assert sum(shard.passages for shard in client.get_cluster().shards) == FILES
    client.rm(ROOT, recursive=True)
    eventually(lambda: len(client.get_cluster().shards) == 1)
    fill(client)


def test_overload_is_refused_and_requests_whose_callers_left_are_dropped(server, root):
    async def flood():
        pool = httpx.Limits(max_connections=None)
        async with httpx.AsyncClient(base_url=server.url, timeout=120, limits=pool) as http:
            bodies = [{"uri": f"{root}/{n}.md", "content": "late"} for n in range(limits.REQUESTS_IN_FLIGHT + 20)]
            calls = [asyncio.create_task(http.post("/api/v1/content/write", json=body)) for body in bodies]
            refused = [await call for call in islice(asyncio.as_completed(calls), 20)]
            assert (await http.get("/health")).is_success
            for call in calls:
                call.cancel()
            await asyncio.wait(calls)
            return refused

    with SyncOpenViking(url=server.url) as client:
        with frozen(warm(client, "catalog")[0].pid):
            refused = asyncio.run(flood())
            search = {"json": {"query": "a", "target_uri": root}, "timeout": 120}
            eventually(lambda: httpx.post(f"{server.url}/api/v1/search/find", **search).is_success)
        assert {(r.status_code, r.headers["Retry-After"], r.json()["error"]["code"]) for r in refused} == {
            (429, "1", "RESOURCE_EXHAUSTED")
        }
        client.write(f"{root}/last.md", "in time", wait=True)
        assert 1 < len(client.ls(root)) < limits.REQUESTS_IN_FLIGHT / 4


def test_a_follower_sees_each_write_makes_none_and_drains_on_sigterm(tmp_path):
    with SyncOpenViking(tmp_path / "store", embedder="static") as writer:
        writer.write(f"{ROOT}/first.md", "heron")
        with Server(tmp_path, "--read-only") as server, SyncOpenViking(url=server.url) as follower:
            writer.write(f"{ROOT}/second.md", "otter")
            assert follower.find("otter").resources[0].uri == f"{ROOT}/second.md"
            with pytest.raises(VikingError, match="read-only"):
                follower.write(f"{ROOT}/third.md", "refused")

            def answered(route):
                return httpx.get(server.url + route, timeout=60).status_code

            with ThreadPoolExecutor(1) as pool:
                with frozen(warm(follower, "catalog")[0].pid):
                    slow = pool.submit(follower.read, f"{ROOT}/first.md")
                    eventually(lambda: answered("/ready") == 503)  # By which time the read has arrived.
                    server.process.terminate()
                    eventually(lambda: answered("/api/v1/nothing") == 503)
                assert slow.result() == "heron"
            assert server.process.wait(120) == 0
        with pytest.raises(FailedPrecondition):
            writer.scale(shards=2)


@pytest.mark.parametrize("options", [[], ["--auth-mode", "trusted"], ["--root-key", "fifteen-letters"]])
def test_it_does_not_leave_loopback_without_a_good_key(tmp_path, options):
    command = [COMMAND, "serve", "--data", tmp_path, "--host", "127.0.0.2", *options]
    done = subprocess.run(command, capture_output=True, text=True, timeout=300)
    assert done.returncode == 1 and "VIKING_RAY_ROOT_KEY" in done.stderr


SERVE_CONFIG = """
import os, sys
from viking_ray.actors import cluster
from viking_ray.serve.application import build
import ray
from ray import serve
with cluster.connect():
    serve.start(http_options={"host": "127.0.0.1", "port": int(sys.argv[2])})
    embedding = {"provider": "static", "replicas": 1}
    serve.run(build({"data": sys.argv[1], "embedding": embedding}), name="viking-ray")
    shown = repr(ray.get(serve.context._get_global_client()._controller.get_serve_instance_details.remote()))
    print("up", ray.available_resources()["GPU"], "Gateway" in shown, os.environ["VIKING_RAY_ROOT_KEY"] in shown)
    sys.stdout.flush()
    sys.stdin.read()
    serve.shutdown()
"""


def test_the_application_of_a_serve_config_with_its_embedder_on_a_gpu(tmp_path, head):
    command = [sys.executable, "-c", SERVE_CONFIG, tmp_path / "store", str(port := free_port())]
    url, env = f"http://127.0.0.1:{port}", head.env | {"VIKING_RAY_ROOT_KEY": ROOT_KEY}
    with (
        subprocess.Popen(command, stdin=subprocess.PIPE, stdout=subprocess.PIPE, text=True, env=env) as process,
        SyncOpenViking(url=url, api_key=ROOT_KEY) as root,
        ExitStack() as stack,
    ):
        assert (
            next(line for line in process.stdout if line.startswith("up ")) == "up 3.0 True False\n"
        )  # The dashboard has no key.
        key = root.admin_create_account("team", "ada").user_key
        client = stack.enter_context(SyncOpenViking(url=url, api_key=key))
        client.write(f"{ROOT}/a.md", "The moon makes the tides.", wait=True)
        assert "cosine" in client.find("ocean").resources[0].match_reason
        assert httpx.get(f"{url}/api/v1/fs/ls?uri=viking://").status_code == 401
        local = httpx.post(f"{url}/api/v1/resources", json={"path": __file__}, headers={"X-API-Key": key})
        assert local.status_code == 403
