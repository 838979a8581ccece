"""The server's life: starting, importing, losing processes, and stopping. And the ports that it opens."""

import os
import signal
import subprocess
from contextlib import suppress
from pathlib import Path

import grpc
import httpx
import psutil
import pytest
from conftest import COMMAND, Server, eventually, free_port, has_crash
from gateway import ROOT_KEY

from viking_ray import SyncOpenViking

HOME = ("127.0.0.1", "::ffff:127.0.0.1", "::1")
KEYED = {"VIKING_RAY_ROOT_KEY": ROOT_KEY}


def family(server):
    return [(top := psutil.Process(server.process.pid)), *top.children(recursive=True)]


def titled(server, title):
    return [
        process for process in family(server) if process.status() != "zombie" and title in " ".join(process.cmdline())
    ]


def running(processes):
    return [process for process in processes if process.is_running() and process.status() != "zombie"]


def test_import_ask_crash_restart_and_stop(tmp_path, folder):
    source = folder({f"d{n % 5}/{n}.md": f"Report number {1000 + n}." for n in range(450)} | {".gitignore": "d4/"})
    with Server(tmp_path, "--import", source, "--ask", "report 1123") as server:
        assert "Parsing: 100%" in server.output and "Files: 360 done, 2 skipped" in server.output
        assert "viking://resources/source/d3/123.md:1-1" in server.output and "\n  open " in server.output
        # The server closes this connection first, which leaves its port in TIME_WAIT.
        body = {"uri": "viking://resources/last.md", "content": "acknowledged"}
        httpx.post(f"{server.url}/api/v1/content/write", json=body, headers={"Connection": "close"}).raise_for_status()
        processes = family(server)
        for action in (signal.SIGSTOP, signal.SIGKILL):
            for process in processes:
                with suppress(psutil.NoSuchProcess):
                    process.send_signal(action)
        server.process.wait()

    with Server(tmp_path, port=server.port) as server, SyncOpenViking(url=server.url) as client:
        assert client.wait_processed().Embedding.processed == 361
        assert client.find("acknowledged").resources[0].uri == body["uri"]
        processes = family(server)
    assert (server.process.returncode, running(processes)) == (0, [])
    assert not has_crash(server.output), server.output


def test_any_actor_or_the_gateway_may_die(server, root):
    with SyncOpenViking(url=server.url) as client:
        for number, title in enumerate(["CatalogActor", "ShardActor", "WorkerActor", "ServeReplica"]):
            victim = titled(server, title)[0]
            victim.kill()
            eventually(lambda victim=victim: not running([victim]) and client.is_healthy())
            client.write(f"{root}/{number}.md", f"heron {number}", wait=True)
            assert len(client.find("heron", root, level=2).resources) == number + 1


def sockets(processes):
    found = []
    for process in processes:
        with suppress(psutil.NoSuchProcess):
            found += process.net_connections()
    return found


def open_ports(processes):
    """Those that are not bound to the usual loopback address."""
    return {
        each.laddr for each in sockets(processes) if each.status in ("LISTEN", "NONE") and each.laddr.ip not in HOME
    }


def test_nothing_leaves_loopback(server):
    assert [each for each in sockets(family(server)) if each.raddr and each.raddr.ip not in HOME] == []
    assert open_ports(family(server)) == set()
    (raylet,) = titled(server, "raylet/raylet")
    assert raylet.environ()["RAY_AUTH_MODE"] == "token" and raylet.environ()["RAY_USAGE_STATS_ENABLED"] == "0"
    assert Path(raylet.environ()["HOME"], "ray_bootstrap_config.yaml").exists()


@pytest.fixture(scope="module")
def shared(tmp_path_factory):
    """Two gateways with keys. To the server this address is an outside one, though no other machine reaches it."""
    options = ["--host", "127.0.0.2", "--replicas", "2"]
    with Server(tmp_path_factory.mktemp("shared"), *options, env=os.environ | KEYED) as server:
        server.url = f"http://127.0.0.2:{server.port}"
        yield server


def test_beyond_loopback_one_port_is_open_and_needs_a_key(shared):
    assert open_ports(family(shared)) == {("127.0.0.2", shared.port)}
    url = f"{shared.url}/api/v1/admin/accounts"
    replies = [httpx.get(url, headers=key, trust_env=False, timeout=60) for key in ({}, {"X-API-Key": ROOT_KEY})]
    assert [reply.status_code for reply in replies] == [401, 200]


def test_a_new_replica_loads_the_accounts_in_use_and_no_other(shared):
    with SyncOpenViking(url=shared.url, api_key=ROOT_KEY) as root:
        keys = [root.admin_create_account(name, "ada").user_key for name in ("busy", "quiet")]
        with SyncOpenViking(url=shared.url, api_key=keys[0]) as client:
            client.write("viking://resources/a.md", "heron", wait=True)
            assert client.find("heron").resources[0].uri == "viking://resources/a.md"

        def warm():
            actors = [each for each in root.get_cluster().actors if (each.role, each.state) == ("shards", "warm")]
            return len(actors) == 2 and [each.accounts for each in actors]

        root.scale(shard_replicas=2)
        assert eventually(warm) == [2, 2]  # With the default account.


@pytest.mark.parametrize(("mode", "cure"), [("disabled", "RAY_AUTH_MODE=token"), ("token", "Cannot join Ray")])
def test_keys_are_not_served_without_rays_token(tmp_path, head, mode, cure):
    env = head.env | KEYED | {"RAY_AUTH_MODE": mode, "RAY_AUTH_TOKEN": "wrong"}
    command = [COMMAND, "serve", "--data", tmp_path, "--embedder", "static", "--port", str(free_port())]
    done = subprocess.run(command, env=env, capture_output=True, text=True, timeout=300)
    assert done.returncode == 1 and cure in done.stderr and not has_crash(done.stderr)


def test_a_busy_port_is_a_clear_error(server, tmp_path):
    done = subprocess.run([COMMAND, "serve", "--data", tmp_path, "--port", str(server.port)], capture_output=True)
    assert done.returncode == 1 and b"Choose another --port" in done.stderr


def test_it_joins_the_cluster_at_ray_address_and_leaves_it_running(tmp_path, head, monkeypatch):
    (tmp_path / "viking_ray").mkdir()  # As in a checkout, it has no actors.
    (tmp_path / "viking_ray/__init__.py").touch()
    monkeypatch.chdir(tmp_path)
    with Server(tmp_path, env=head.env) as server, SyncOpenViking(url=server.url) as client:
        client.write("viking://resources/a.md", "heron", wait=True)
        assert not titled(server, "raylet")
        ((_, port),) = open_ports(head.titled("ServeReplica"))  # Serve opens it to all on a Ray that is not ours.
        with grpc.insecure_channel(f"127.0.0.1:{port}") as channel, pytest.raises(grpc.RpcError) as refusal:
            channel.unary_unary("/ray.serve.ASGIService/HandleRequest")(b"", timeout=60)
        assert refusal.value.code() == grpc.StatusCode.UNAUTHENTICATED
        server.process.kill()  # Serve and its port outlive this.
        server.process.wait()
    with Server(tmp_path, port=server.port, env=head.env) as server, SyncOpenViking(url=server.url) as client:
        assert client.find("heron").resources[0].uri == "viking://resources/a.md"
    assert not client.is_healthy()
    client.close()
    assert head.titled("gcs_server")
