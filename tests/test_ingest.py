"""Bulk jobs, run as an operator runs them, on one Ray cluster with four logical GPUs."""

import json
import os
import signal
import subprocess
from collections import Counter
from contextlib import contextmanager
from pathlib import Path

import pyarrow.parquet as pq
import pytest
from conftest import COMMAND, eventually, has_crash
from remotes import QUOTED
from test_git import forge, git, repo  # noqa: F401
from test_summaries import picture

from viking_ray import SyncOpenViking
from viking_ray.store.objects import unseal

TOP = "viking://resources"


@pytest.fixture
def start(head, tmp_path):
    @contextmanager
    def start(*arguments, config=""):
        (tmp_path / "config.toml").write_text(f'data = "store"\n{config}')
        embedder = [] if "[embedding]" in config else ["--embedder", "static"]
        command = [COMMAND, *arguments, "--config", "config.toml", *embedder]
        with (tmp_path / "output").open("w") as output:
            job = subprocess.Popen(command, cwd=tmp_path, env=head.env, stdout=output, stderr=output)
        try:
            yield job
        finally:
            job.kill()
            job.wait()

    return start


@pytest.fixture
def run(start, tmp_path):
    def run(*arguments, config="", code=0):
        with start(*arguments, config=config) as job:
            eventually(lambda: job.poll() is not None, 300)
        output = (tmp_path / "output").read_text()
        assert job.returncode == code and not has_crash(output), output
        return output

    return run


@pytest.fixture
def report(tmp_path):
    def report():
        rows = pq.read_table(tmp_path / "ingest-report.parquet").to_pylist()
        return {row["uri"].removeprefix(TOP + "/"): (row["status"], row["reason"]) for row in rows}

    return report


def statuses(report):
    return {uri: status for uri, (status, _) in report().items()}


def test_two_nights(run, report, folder, tmp_path, provider):
    docs = folder(
        {"a/heron.md": "Herons wade.", "a/otter.md": "Otters swim.", "bad.pdf": "%PDF-1.4", ".env": "x"}, "docs"
    )
    folder({"stoat.py": "def hunt(): ...", "notes.txt": "Not this."}, "code")
    manifest = (
        "Sources for tonight\n\nSource;To;Tags;Exclude\ndocs;;team=a;\ncode;viking://resources/src;;*.txt\nlost;;;\n"
    )
    (tmp_path / "m.csv").write_text(manifest, "utf-16")
    night = {"config": provider.section("llm"), "code": 3}

    output = run("ingest", "--manifest", "m.csv", "--dry-run", **night)
    assert "7 summary calls" in output and not provider.calls and not (tmp_path / "store").exists()
    with SyncOpenViking(tmp_path / "store", embedder="static") as client:  # As a running server would.
        output = run("ingest", "--manifest", "m.csv", **night)
        assert all(f"{bar}: 100%" in output for bar in ("Listing", "Parsing", "Summarising")), output
        assert "Summarising  7 calls" in output and len(provider.calls) == 7
        assert statuses(report) == {
            **dict.fromkeys(["docs/a/heron.md", "docs/a/otter.md", "src/stoat.py"], "done"),
            **dict.fromkeys(["docs/.env", "src/notes.txt"], "skipped"),
            **dict.fromkeys(["docs/bad.pdf", "lost"], "failed"),
        }
        assert client.find("birds", tags=["team=a"]).resources[0].uri == f"{TOP}/docs/a/heron.md"
        assert client.abstract(f"{TOP}/docs").startswith("Summary ") and client.check_consistency().ok

        (docs / "a/otter.md").unlink()
        (docs / "bad.pdf").unlink()
        folder({"found.md": "Found."}, "found")
        (tmp_path / "m.csv").write_text(manifest.replace("lost", "found"))
        run("ingest", "--manifest", "m.csv", "--retry-failed", config=night["config"])
        expected = {"docs/a/heron.md": "unchanged", "docs/a/otter.md": "removed", "docs/.env": "skipped"}
        assert statuses(report) == expected | {
            "found/found.md": "done",
            "src/stoat.py": "done",
            "src/notes.txt": "skipped",
        }
        assert len(provider.calls) == 7 + 2 + 3
        assert client.glob("**/*.md").matches == [f"{TOP}/docs/a/heron.md", f"{TOP}/found/found.md"]


def test_the_pool_loses_nothing_to_a_killed_worker_or_job(start, run, report, folder, tmp_path, head):
    source, log = folder({f"d{n % 4}/{n}.md": f"Note {n}." for n in range(240)}), tmp_path / "calls"
    config = f"""[llm]
        provider = "python"
        model = "viking_ray.benchmarks.scripted_engine:ScriptedEngine"
        batch_size = 4
        options = {{ seconds = 0.6, log = "{log}" }}"""

    def calls():
        return [json.loads(line) for line in log.read_text().split("\n")[:-1]] if log.exists() else []

    def repeated():
        return sum(count - 1 for count in Counter(each for call in calls() for each in call["prompts"]).values())

    with start("ingest", source, config=config):  # Leaving it kills the job.
        eventually(lambda: len({call["pid"] for call in calls()}) == 4)
        os.kill(calls()[-1]["pid"], signal.SIGKILL)
        eventually(lambda: repeated() and len({call["pid"] for call in calls()}) == 5 and len(calls()) > 40)
    assert repeated() <= 4 and {call["gpus"] for call in calls()} == set("0123")
    run("ingest", source, config=config)
    assert sum(status in ("done", "unchanged") for status in statuses(report).values()) == 240
    assert len({each for call in calls() for each in call["prompts"]}) == 240 + 6
    assert repeated() < 140  # What was in flight or not yet committed, not all of the 160 that were done.
    with SyncOpenViking(tmp_path / "store") as client:
        assert all(entry.abstract.startswith("Scripted") for entry in client.tree(TOP, level_limit=9))
    eventually(lambda: not head.titled("ModelActor"))


def test_reindex_changes_the_embedder_while_queries_go_on(start, run, tmp_path, provider, configured):
    client = configured(provider.section("embedding"))
    client.batch_write(TOP, [{"uri": f"{TOP}/{n}.md", "content": f"Herons wade {n}."} for n in range(30)])
    new = provider.section("embedding", "narrow", batch_size=4, concurrency=1)

    def sent():
        return [text for _, body in provider.calls if body["model"] == "narrow" for text in body["input"]]

    provider.fault = lambda route, body: 503 if body["model"] == "narrow" and len(sent()) > 20 else None
    output = run("reindex", config="ingest.patience_minutes = 0.05\n" + new, code=1)
    assert "embedding is not done" in output and client.get_status().embedder.endswith("scripted")
    assert "cosine" in client.find("birds").resources[0].match_reason
    provider.fault, provider.calls = lambda route, body: None, []
    run("reindex", config=new)
    assert 0 < len(sent()) < 15
    assert "cosine" in client.find("birds").resources[0].match_reason and sent()[-1] == "birds"
    client.write(f"{TOP}/late.md", "Otters swim.", wait=True)
    assert client.get_status().embedder.endswith("narrow") and client.check_consistency().ok


def test_mistakes_are_caught_before_the_night(run, folder):
    twins = [folder({"a.md": "a"}, f"{owner}/utils") for owner in ("one", "two")]
    assert "Give it a destination" in run("ingest", *twins, code=1)
    assert "Check --report" in run("ingest", twins[0], "--report", twins[0] / "a.md/r.parquet", code=1)
    assert "is a folder" in run("ingest", twins[0], "--report", twins[1], code=1)


def test_a_model_that_cannot_start_blames_no_file_and_stops_no_other(run, report, folder, provider):
    source = folder({"a/1.md": "Herons wade.", "b/2.png": picture("red", "PNG")})
    config = provider.section("llm") + '[vision]\nprovider = "python"\nmodel = "sys:exit"'
    assert "Workers die while loading" in run("ingest", source, config=config, code=3)
    assert [uri for uri, status in statuses(report).items() if status == "done"] == ["source/a/1.md"]
    assert "source/a" not in report()
    run("ingest", source, config=provider.section("llm") + provider.section("vision"))


def test_doctor_really_probes(run, provider):
    provider.fault = lambda route, body: [-1, 2] if route == "rerank" else 401 if "image_url" in str(body) else None
    output = run("doctor", config="".join(map(provider.section, ("llm", "vision", "rerank"))), code=1)
    verdicts = {line.split()[1]: line.split()[0] for line in output.splitlines() if line[:3] in ("ok ", "FIX")}
    assert verdicts == dict.fromkeys(
        ["Configuration", "Storage", "Extras", "Ray", "Embedder", "LLM", "Reranker"], "ok"
    ) | {"Vision": "FIX"}
    assert "GPUs: 4" in output and "384 values" in output


def test_a_token_reaches_no_store_report_task_or_log(run, report, repo, configured, tmp_path, head):  # noqa: F811
    with forge(repo) as site:
        good, wrong = (f"http://me:{token}@{site.host}/tides.git" for token in (QUOTED, "s3cr3t-wrong"))
        (tmp_path / "m.jsonl").write_text(json.dumps({"source": wrong, "to": f"{TOP}/wrong"}))
        output = run("ingest", good, "--manifest", "m.jsonl", "--ref", "1.10", code=3)
        client = configured("allow_private_networks = true")
        added = client.add_resource(good, wait=True)
    assert (client.read(f"{TOP}/tides/a.md"), client.read(f"{added.root_uri}/a.md")) == ("one", "two")
    assert client.attrs(added.root_uri).attrs.commit == git("-C", repo, "rev-parse", "HEAD")
    assert "Authentication failed" in report()["wrong"][1] and "submodule" in report()["tides/lib"][1]
    stored = [
        unseal(data[int.from_bytes(data[-8:], "little") : -8], "")
        for data in map(Path.read_bytes, tmp_path.glob("store/*/*/log/*"))
    ]
    logs = Path(head.titled("raylet/raylet")[0].environ()["HOME"]).glob("session_latest/logs/**/*.*")
    texts = [output, pq.read_table(tmp_path / "ingest-report.parquet").to_pylist(), client.list_tasks(), stored]
    logged = list(map(Path.read_bytes, filter(Path.is_file, logs)))
    assert logged and "s3cr3t" not in repr([texts, logged])


def test_job_guards_removals_and_follows_renames(run, report, folder, tmp_path, configured):
    client, root = configured(), f"{TOP}/docs"
    source = folder({"a.md": "Herons.", "b.md": "Otters.", "c.md": "Stoats.", "d.txt": "Voles."}, "docs")
    client.add_resource(source, to=root)
    client.add_resource(folder({"a.md": "First."}, "first"), to=f"{TOP}/shared")
    client.set_tags(f"{root}/a.md", ["team=a"])
    client.link(f"{root}/c.md", [f"{root}/a.md"])
    client.write(f"{root}/b.md", "Edited.")
    (folder({"b.md": "Changed.", "new/e.md": "Herons."}, "docs") / "a.md").unlink()
    folder({"a.md": "Second."}, "second")
    (tmp_path / "m.csv").write_text(f"source,to,include\ndocs,{root},*.md\nsecond,{TOP}/shared,\n")

    assert f"Conflict: {root}/b.md" in run("ingest", "--manifest", "m.csv", code=3)
    assert statuses(report) == {
        "docs": "failed",
        "docs/a.md": "removed",
        "docs/b.md": "conflict",
        "docs/c.md": "unchanged",
        "docs/d.txt": "kept",
        "docs/new/e.md": "done",
        "shared": "failed",
    }
    assert client.attrs(f"{root}/new/e.md").attrs.tags == ["team=a"]
    assert [link.uri for link in client.relations(f"{root}/c.md")] == [f"{root}/new/e.md"]
    assert client.read(f"{TOP}/shared/a.md") == "First." and client.attrs(root).attrs.conflicts == ["b.md"]

    client.rm(f"{root}/b.md")
    run("ingest", "--manifest", "m.csv", "--retry-failed", "--confirm-removal")
    assert statuses(report)["docs/d.txt"] == "removed" and client.read(f"{TOP}/shared/a.md") == "Second."
