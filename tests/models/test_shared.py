"""A real embedder and reranker in deployments of their own, behind a real server."""

import signal
import socket
import subprocess
import sys
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path

import psutil

from viking_ray import SyncOpenViking

CONFIG = """
embedding = { provider = "transformers", model = "sentence-transformers/all-MiniLM-L6-v2", replicas = 1 }
rerank = { provider = "transformers", model = "cross-encoder/ms-marco-MiniLM-L6-v2", replicas = 1 }
"""
TEXTS = {"sea": "The moon makes the tides.", "volcano": "Lava flows from the crater.", "baking": "Bread needs yeast."}


def test_callers_that_share_a_batch_get_their_own_answers_and_no_gateway_loads_torch(tmp_path):
    (tmp_path / "config.toml").write_text(CONFIG)
    with socket.create_server(("127.0.0.1", 0)) as probe:
        port = probe.getsockname()[1]
    command = [Path(sys.executable).with_name("viking-ray"), "serve", "--data", "store", "--config", "config.toml"]
    with subprocess.Popen([*command, "--port", str(port)], cwd=tmp_path, stdout=subprocess.PIPE, text=True) as server:
        try:
            assert any("Serving on" in line for line in server.stdout)
            with SyncOpenViking(url=f"http://127.0.0.1:{port}") as client, ThreadPoolExecutor(9) as pool:
                for number, text in enumerate(TEXTS.values()):
                    client.write(f"viking://resources/{number}.md", text, wait=True)
                found = list(pool.map(lambda query: client.find(query, include_provenance=True), [*TEXTS] * 3))
            assert [each.resources[0].passage.text for each in found] == [*TEXTS.values()] * 3
            assert {each.provenance[0].thinking_trace.events[-1].step for each in found} == {"rerank"}
            processes = psutil.Process(server.pid).children(recursive=True)
            loaded = [each for each in processes if any("libtorch" in file.path for file in each.memory_maps())]
            assert sorted(each.cmdline()[0].rpartition(":")[2] for each in loaded) == ["embedding", "rerank"]
        finally:
            server.send_signal(signal.SIGINT)
