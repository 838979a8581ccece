"""Real models in the Ray pools of `viking-ray ingest`, and what a client then gets."""

import json
import subprocess
import sys
from pathlib import Path

from viking_ray import SyncOpenViking
from viking_ray.store import tree
from viking_ray.store.account import Account
from viking_ray.store.objects import Objects

ROOT = "viking://resources/coast"
FILES = {
    "tides.md": "# Tides\n\nThe moon's gravity pulls the oceans, which makes high and low tides twice a day.\n",
    "birds/herons.md": "# Herons\n\nHerons wade in shallow water, and spear fish with their long beaks.\n",
}


def ingest(tmp_path, files, config):
    for name, content in files.items():
        (file := tmp_path / "coast" / name).parent.mkdir(parents=True, exist_ok=True)
        file.write_bytes(content if isinstance(content, bytes) else content.encode())
    (tmp_path / "config.toml").write_text(config)
    command = [Path(sys.executable).with_name("viking-ray"), "ingest", "coast", "--data", "store", "--json"]
    done = subprocess.run([*command, "--config", "config.toml"], cwd=tmp_path, capture_output=True, text=True)
    assert done.returncode == 0, done.stdout + done.stderr
    return json.loads(done.stdout)


def test_summaries_by_vllm_come_back_from_abstract_and_overview(tmp_path, vllm_model):
    config = f"""
        [llm]
        provider = "vllm"
        model = "{vllm_model.model}"
        context_tokens = {vllm_model.context_tokens}
        options = {{ dtype = "float32", enforce_eager = true }}"""
    calls, _, written = ingest(tmp_path, FILES, config)["usage"]["summarising"]
    assert calls >= 5 and written > 50

    stored = tree.get(Account(Objects(str(tmp_path / "store")), "default").state.root, ("resources", "coast")).written
    with SyncOpenViking(tmp_path / "store") as client:
        print(client.overview(ROOT))
        assert client.abstract(ROOT) == stored.abstract and stored.overview in client.overview(ROOT)
        assert "heron" in client.overview(f"{ROOT}/birds").lower()


def test_transformers_embed_describe_and_rerank(tmp_path, disc):
    config = """
        embedding = { provider = "transformers", model = "intfloat/e5-small-v2" }
        vision = { provider = "transformers", model = "HuggingFaceTB/SmolVLM-256M-Instruct" }
        rerank = { provider = "transformers", model = "cross-encoder/ms-marco-MiniLM-L6-v2" }
        prompts.image = "Describe the image in one short sentence."
    """
    assert ingest(tmp_path, FILES | {"buoy.png": disc("red")}, config)["files"] == {"done": 3}
    with SyncOpenViking(tmp_path / "store", config=tmp_path / "config.toml") as client:
        assert "red" in client.read(f"{ROOT}/buoy.png").lower()
        found = client.find("which animal hunts in rivers?", level=2, include_provenance=True)
        assert found.resources[0].uri == f"{ROOT}/birds/herons.md" and "cosine" in found.resources[0].match_reason
        assert found.provenance[0].thinking_trace.events[-1].step == "rerank"
