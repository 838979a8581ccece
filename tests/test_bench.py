"""The benchmark harness, on small generated sets."""

import gzip
import hashlib
import itertools
import json
import math
import socket
import subprocess
import threading
import time
import zipfile
from http.server import BaseHTTPRequestHandler, ThreadingHTTPServer
from pathlib import Path
from types import SimpleNamespace

import numpy as np
import pandas as pd
import pytest
from click.testing import CliRunner
from conftest import COMMAND, free_port
from viking_ray.benchmarks import load, quality, scale, servers, serving, sets, stores
from viking_ray.benchmarks.compare import differences
from viking_ray.benchmarks.corpus import Corpus
from viking_ray.benchmarks.report import report
from viking_ray.benchmarks.run import KEY, OURS, Run, read
from viking_ray.benchmarks.targets import TARGETS
from viking_ray.benchmarks.traffic import Traffic

from viking_ray.cli import main
from viking_ray.config import Ranking
from viking_ray.errors import FailedPrecondition, InvalidArgument

TOPICS = {
    "land": ["volcanoes", "glaciers", "orchards", "railways", "libraries", "vineyards", "elephants", "cathedrals"],
    "sea": ["dolphins", "submarines", "lighthouses", "hurricanes", "fishermen", "harbours", "icebergs", "shipwrecks"],
}


def lines(*rows):
    return "".join(json.dumps(row) + "\n" for row in rows)


def corpus(files):
    return gzip.compress(lines(*({"path": path, "text": text} for path, text in files.items())).encode())


@pytest.fixture
def generated(folder):
    """Each query names its file's topic. The last is labelled with a file that it does not speak of."""
    files = {f"{place}/{topic}.md": f"All about {topic}." for place, own in TOPICS.items() for topic in own}
    queries = [{"id": path, "query": text.split()[-1], "scope": "", "gold": [path]} for path, text in files.items()]
    queries[1]["scope"] = "land"
    queries[-1]["query"] = " ".join(TOPICS["land"])
    return folder({"corpus.jsonl.gz": corpus(files), "queries.jsonl": lines(*queries)}, "tiny")


def a_run(folder, **given):
    places = ["--work", str(folder.parent / "work"), "--out", str(folder.parent / "out"), "--embedder", "static"]
    return Run(**main.commands["bench"].commands["all"].make_context("all", [str(folder), *places]).params | given)


def table(section, case, system, measure, values):
    rows = [(section, case, system, measure, str(sample), value) for sample, value in enumerate(values)]
    return pd.DataFrame(rows, columns=[*KEY, "sample", "value"])


def test_metrics_are_by_file():
    hits = [(path, "four") for path in "xxaxyzuvbwq" + "pc"]  # The files are x a y z u v b w q p, and c is eleventh.
    gain, ideal = 1 / math.log2(3) + 1 / 3, 1 + 1 / math.log2(3) + 1 / 2
    expected = {"recall@1": 0, "recall@5": 1 / 3, "recall@10": 2 / 3, "nDCG@10": gain / ideal, "MRR@10": 1 / 2}
    assert quality.metrics(hits, ["a", "b", "c"]) == pytest.approx(expected | {"tokens": 10})
    assert set(quality.metrics([], ["a"]).values()) == {0}
    assert quality.metrics([(path, "") for path in "abcdefghijkl"], list("abcdefghijkl"))["nDCG@10"] == 1


def test_a_beir_folder(folder, tmp_path):
    documents = lines({"_id": "d/1", "title": "Tides", "text": "They turn."}, {"_id": "d2", "text": "Rain."})
    queries = lines(*({"_id": name, "text": f"About {name}"} for name in ("q1", "unlabelled", "irrelevant")))
    labels = "query-id\tcorpus-id\tscore\nq1\td/1\t2\nq1\td2\t0\nirrelevant\td2\t0\n"
    loaded = sets.load(
        folder({"corpus.jsonl": documents, "queries.jsonl": queries, "qrels/test.tsv": labels}), tmp_path
    )
    assert loaded.files == {"d%2F1.md": "Tides\n\nThey turn.", "d2.md": "Rain."}
    assert loaded.queries == [sets.Query("q1", "About q1", ["d%2F1.md"])]


def test_a_code_set_is_the_wheel_that_it_names(folder, tmp_path):
    with zipfile.ZipFile(wheel := tmp_path / "a.whl", "w") as archive:
        archive.writestr("a/b.py", "b = 1")
        archive.writestr("a/c.txt", "c")
    source = {"pypi": "a==1", "file": "a.whl", "sha256": hashlib.sha256(wheel.read_bytes()).hexdigest()}
    queries = lines({"id": "1", "query": "b", "gold": ["a/b.py"]})
    code = folder({"source.json": json.dumps(source | {"include": "**/*.py"}), "queries.jsonl": queries})
    assert sets.load(code, tmp_path).files == {"a/b.py": "b = 1"}
    wheel.write_bytes(b"another")
    with pytest.raises(FailedPrecondition, match="checksum"):
        sets.load(code, tmp_path)


QUERY = {"id": "1", "query": "a", "gold": ["a.md"]}


@pytest.mark.parametrize(
    ("files", "cause"),
    [
        ({"queries.jsonl": lines(QUERY) + "{"}, "Line 2 of .*queries.jsonl"),
        ({"queries.jsonl": lines({"id": "1", "query": "a"})}, "missing required field `gold`"),
        ({"queries.jsonl": ""}, "at least one"),
        ({"queries.jsonl": lines(QUERY, QUERY)}, "another id"),
        ({"queries.jsonl": lines(QUERY | {"gold": ["b.md"]})}, "gold files that the corpus has"),
        ({"queries.jsonl": lines(QUERY | {"scope": "a"})}, "in its scope"),
        ({"corpus.jsonl.gz": "plain"}, "corpus.jsonl.gz cannot be read"),
        ({"source.json": "{}"}, "source.json cannot be read"),
        ({"qrels/dev.tsv": ""}, "test.tsv cannot be read"),
    ],
)
def test_a_bad_set_is_refused(folder, tmp_path, files, cause):
    sound = {"queries.jsonl": lines(QUERY), "corpus.jsonl.gz": corpus({"a.md": "a"})}
    with pytest.raises(InvalidArgument, match=cause):
        sets.load(folder(sound | files), tmp_path)


@pytest.mark.parametrize(
    ("arguments", "cause"),
    [
        ("all empty", "has a queries.jsonl"),
        ("all tiny --timed other", "Name one of tiny"),
        ("all tiny --set rankings.meaning=1", "needs a key of the configuration"),
        ("all tiny --set ranking.meening=1", "ranking.meening"),
        ("all tiny --set ranking.meaning=1,much", "ranking.meaning"),
        ("all tiny --layouts 2", "is no layout"),
        ("all tiny --openviking empty", "Install openviking==0.5.2"),
        ("all tiny --judge judge.toml", "judge"),
        ("report empty", "holds no results"),
    ],
)
def test_bad_options_are_refused_before_any_work(generated, tmp_path, monkeypatch, arguments, cause):
    (tmp_path / "empty").mkdir()
    monkeypatch.chdir(tmp_path)
    done = CliRunner().invoke(main, ["bench", *arguments.split()])
    assert done.exit_code and cause in done.stderr and not (tmp_path / ".bench").exists()


def test_a_run_from_start_to_report(generated, tmp_path, provider):
    provider.fault = lambda route, body: list(range(len(body["documents"]))) if route == "rerank" else None
    (tmp_path / "config.toml").write_text(provider.section("rerank") + provider.section("llm"))
    options = "--embedder static --config config.toml --work work --out out --peers bm25,lancedb,floor"
    options += " --set ranking.context=0,0.2 --rounds 1 --seconds 0.1 --files="
    for section in ("quality", "ingestion"):
        command = [COMMAND, "bench", section, generated, *options.split()]
        done = subprocess.run(command, cwd=tmp_path, capture_output=True, text=True)
        assert done.returncode == 0, done.stderr
    results = read(out := tmp_path / "out")
    recall = results[results.measure == "recall@1"].groupby("system").value.mean().to_dict()
    reranked = {
        system: recall.pop(system) for system in (f"{OURS}, reranked", "ranking.context=0", "ranking.context=0.2")
    }
    assert max(reranked.values()) < 0.2  # The scripted reranker turns the order round.
    assert len(recall) == 8 and set(recall.values()) == {15 / 16}
    assert provider.prompts and len(list(tmp_path.glob("work/stores/*"))) == 2  # With and without the LLM.

    (miss,) = map(json.loads, (out / f"misses/tiny/{OURS}.jsonl").read_text().splitlines())
    assert (miss["position"], miss["missed"]) == (15, ["sea/shipwrecks.md"])
    assert "viking://resources/tiny/land" in miss["trajectory"][0]["searched_directories"]

    stage = (
        results[results.system.isin(["until found by meaning", "16 files, until searchable"])]
        .set_index("measure")
        .value
    )
    assert stage.files_per_second * stage.seconds == pytest.approx(16) and stage.puts >= 2 and stage.memory_mib > 10
    cost = results[results.case == "encryption"]
    assert set(cost.system) == {"plain", "encrypted"} and (cost.value > 0).all()
    about = json.loads((out / "quality.json").read_text())
    assert about["finished"] and about["configuration"]["embedding"]["provider"] == "static"
    assert "| BM25 | 0.938 ± 0.062 | 1.000 / 0.875 |" in done.stdout == (out / "report.md").read_text()
    assert (out / "quality.png").read_bytes().startswith(b"\x89PNG")
    assert (
        "0 differ by more than the noise" in CliRunner().invoke(main, ["bench", "compare", str(out), str(out)]).stdout
    )


def test_the_memory_suite(generated, tmp_path, provider, monkeypatch):
    monkeypatch.setattr("viking_ray.benchmarks.memory.LENGTHS", (100, 200))
    turn = {"speaker": "Kim", "text": "We sailed <far>.", "caption": "a yacht", "date": "1:56 pm on 8 May, 2023"}
    conversation = {"id": "land", "sessions": [{"session": 1, "turns": [turn]}]}
    (generated / "conversations.json.gz").write_bytes(gzip.compress(json.dumps([conversation]).encode()))
    said, asked = "We sailed <far>. [image: a yacht]", {"scope": "land", "gold": ["land/orchards.md"], "answer": "Far"}
    (generated / "queries.jsonl").write_text(
        lines(
            asked | {"id": "a", "query": "Where did Kim sail?", "category": "near", "evidence": [said]},
            asked | {"id": "b", "query": "Kim's yacht", "category": "far", "evidence": [said, "Never said."]},
        )
    )
    replies = {"answering": "Offshore", "judging": "Yes."}
    provider.fault = lambda route, body: "No" if "Question: Kim's" in str(body) else replies[body["model"]]
    options = f"--embedder static --work {tmp_path}/work --out {tmp_path}/out --rounds 1"
    for option, model in zip(("answerer", "judge"), replies, strict=True):
        (tmp_path / f"{model}.toml").write_text(provider.section("llm", model))
        options += f" --{option} {tmp_path}/{model}.toml"
    done = CliRunner().invoke(main, ["bench", "memory", str(generated), *options.split()])
    assert not done.exit_code, done.stderr
    means = read(tmp_path / "out").groupby(["case", "measure"]).value.mean()
    assert (means["tiny", "evidence"], means["tiny, far", "evidence"], means["tiny", "model-judged"]) == (
        0.75,
        0.5,
        0.5,
    )
    assert "# 2023-05-08\nKim: We sailed" in provider.prompts[0] and "Given answer: Offshore" in provider.prompts[1]
    text = report(tmp_path / "out")
    assert "| tiny (2) | 0.750 ± 0.250 | 0.667 |" in text and "model-judged" in text and "| 200 messages |" in text


def test_a_store_is_used_again_only_if_it_is_whole_and_of_the_same_recipe(generated, monkeypatch):
    run, made = a_run(generated), []

    def make(data):
        made.append(data)
        Path(data).mkdir()
        if len(made) == 1:
            raise KeyboardInterrupt

    with pytest.raises(KeyboardInterrupt):
        stores.kept(run, "a", "model", make)
    first = stores.kept(run, "a", "model", make)
    assert (stores.kept(run, "a", "model", make), len(made)) == (first, 2)
    assert stores.kept(run, "a", "another model", make) != first
    monkeypatch.setattr(stores, "RECIPE", "another")
    assert stores.kept(run, "a", "model", make) != first


def test_loads_on_a_cluster(generated, server):
    run = a_run(generated, rounds=1, seconds=0.15)
    traffic, ours = Traffic(labelled := run.load(), 0), servers.Server(OURS, server.port, [])
    ours.settle = lambda: None
    with pytest.raises(FailedPrecondition, match="answers only 0 of"):
        traffic.check([ours], "read")
    try:
        with run.section("serving"):
            serving.alone(run, labelled, traffic, [ours])
            serving.beside_imports(run, labelled, traffic, ours, {"upload": ours.add}, 1)
    finally:
        ours.call("rm", uri=labelled.root, recursive=True)
    figures = read(run.out).pivot(index=["case", "system"], columns="measure", values="value").dropna(subset="requests")
    assert len(figures) == 27 and (figures.errors == 0).all() and (figures.p99_ms > 0).all()
    assert "| grep, a third of full load | viking-ray during upload |" in report(run.out)


def test_no_query_is_sent_twice(generated):
    traffic = Traffic(a_run(generated).load(), 0)
    sent = [
        *itertools.islice(traffic.requests(None, "find"), 100),
        *itertools.islice(traffic.requests(None, "find"), 100),
    ]
    assert len(set(sent)) == 200


def test_a_generated_store_is_searched_against_a_full_scan(tmp_path, monkeypatch):
    corpus = Corpus()
    corpus.fill(str(tmp_path / "store"), 200)
    passages = stores.passages(str(tmp_path / "store"))
    stored, embedded = passages.vectors.astype(float), corpus.embedder.embed(passages.texts)
    cosines = (stored * embedded).sum(axis=1) / np.linalg.norm(stored, axis=1) / np.linalg.norm(embedded, axis=1)
    assert len(cosines) == 200 and cosines.min() > 0.99
    monkeypatch.setattr("viking_ray.index.selection.EXACT_PASSAGES", 10)
    assert scale.recall(tmp_path / "store", corpus.queries(200, 5, 0), Ranking()) > 0.9


@pytest.fixture
def scripted():
    """A server that treats its requests as `script` says, in turn, and then answers well."""

    class Handler(BaseHTTPRequestHandler):
        protocol_version, disable_nagle_algorithm = "HTTP/1.1", True

        def do_GET(self):
            step = http.script.pop(0) if http.script else None
            if step == "drop":
                return self.connection.shutdown(socket.SHUT_RDWR)
            if step == "hang":
                return self.rfile.read()
            time.sleep(0.5 * (step == "stall"))
            body = b'{"warnings":["No model."]}' if step == "degrade" else b"{}"
            self.send_response_only(500 if step == "fail" else 200)
            self.send_header("Content-Length", len(body))
            self.end_headers()
            self.wfile.write(body)

    with ThreadingHTTPServer(("127.0.0.1", 0), Handler) as http:
        threading.Thread(target=http.serve_forever, args=[0.01], daemon=True).start()
        yield http
        http.shutdown()


def at_100_a_second(port):
    return load.drive(port, itertools.repeat(load.request("ls")), seconds=0.2, connections=1, rate=100)


def test_every_kind_of_failure_is_an_error(scripted, monkeypatch):
    scripted.script = [None, "fail", "drop", None, "degrade"]
    assert at_100_a_second(scripted.server_port).items() >= {"requests": 20, "errors": 3}.items()
    assert at_100_a_second(free_port()).items() >= {"requests": 20, "errors": 20, "per_second": 0}.items()
    monkeypatch.setattr(load, "PATIENCE_SECONDS", 0.05)
    clock, zero = time.perf_counter, time.perf_counter() - 10_000  # There, 0.2 s later is a little over 0.2 s later.
    monkeypatch.setattr(load, "time", SimpleNamespace(perf_counter=lambda: clock() - zero))
    scripted.script = ["hang"]
    assert at_100_a_second(scripted.server_port).items() >= {"requests": 20, "errors": 20}.items()


def test_a_load_that_starts_late_still_sends_a_request(scripted):
    scripted.script = []
    assert load.drive(scripted.server_port, itertools.repeat(load.request("ls")), 1e-7, 1)["requests"] == 1


def test_a_stall_counts_against_the_requests_that_it_held_up(scripted):
    scripted.script = ["stall"]  # All twenty are due by 0.2 s, and none can be answered before 0.5 s.
    figures = at_100_a_second(scripted.server_port)
    assert (figures["requests"], figures["errors"]) == (20, 0) and figures["p50_ms"] >= 300


def test_compare_tells_a_difference_from_noise():
    chance = np.random.default_rng(0)
    scores = chance.random(200)  # Queries differ far more than the runs do, so only pairing them can tell.
    before = {"gain": scores, "jitter": scores, "faster": [100, 104, 97], "drift": [100, 130, 80], "once": [1]}
    after = {"gain": scores + chance.normal(0.01, 0.02, 200), "jitter": scores + chance.normal(0, 0.02, 200)}
    after |= {"faster": [150, 155, 147], "drift": [115, 145, 90], "once": [9]}
    runs = [
        pd.concat(table("quality" if len(own) > 3 else "serving", case, OURS, "m", own) for case, own in run.items())
        for run in (before, after)
    ]
    verdicts = differences(*runs).set_index("case").verdict.to_dict()
    assert verdicts == {"gain": "real", "jitter": "noise", "faster": "real", "drift": "noise", "once": "one sample"}


@pytest.mark.parametrize(
    ("during", "errors", "verdict"),
    [
        ([14, 28, 900], 0, "aim"),
        ([30, 60, 30], 0, "must"),
        ([31, 62, 10], 0, "**no**"),
        ([10, 20, 10], 2, "**no**: 2 errors"),
    ],
)
def test_a_target_is_the_median_ratio_of_rounds_without_errors(during, errors, verdict):
    target = next(each for each in TARGETS if "during upload" in each.figure[2])
    idle = table(*target.figure[:2], OURS, "p99_ms", [10, 20, 10])
    assert target.verdict(idle) == "not run"
    assert (
        target.verdict(pd.concat([idle, table(*target.figure, during), table(*target.figure[:3], "errors", [errors])]))
        == verdict
    )
