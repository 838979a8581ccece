"""Ranking depends neither on sharding nor on anyone else's data, and a scope never costs recall."""

import asyncio
import random
import subprocess
import sys

import numpy as np
import pytest
from conftest import eventually

from viking_ray import assembly, requests
from viking_ray.catalog.tasks import Tasks
from viking_ray.config import Cluster, load_config
from viking_ray.errors import PermissionDenied, Unavailable
from viking_ray.identity import Identity
from viking_ray.index import selection, vectors
from viking_ray.index.postings import Postings, by_term
from viking_ray.index.shards import Shards
from viking_ray.models.loading import quantise
from viking_ray.operations.system import Status
from viking_ray.retrieval import position

WORDS = ["tide", "moon", "bread", "yeast", "lava", "crust", "chess", "knight", "honey", "flower", "violin", "ferry"]
ME = Identity()


def corpus(count, root="viking://resources"):
    chance = random.Random(count)
    return [
        {"uri": f"{root}/d{n % 7}/e{n % 3}/{n}.md", "content": " ".join(chance.choices(WORDS, k=chance.randint(3, 30)))}
        for n in range(count)
    ]


def embedded(path, embedder=None, shard_hosts=1, shard_size=None):
    cluster = Cluster(shards=shard_hosts, shard_size=shard_size)
    return assembly.embedded(load_config(embedder=embedder, data=path, cluster=cluster))


def run(call):
    return asyncio.run(call)


def load(engine, operations, who=ME):
    run(engine.batch_write(who, requests.BatchWrite(root_uri="viking://", operations=operations)))
    run(engine.wait_processed(who, requests.Wait()))


def find(engine, query, who=ME, **fields):
    result = run(engine.find(who, requests.Find(query=query, include_provenance=True, **fields)))
    hits = [(hit["uri"], round(hit["score"], 4)) for hit in result["resources"] + result["memories"]]
    return hits, result["provenance"][0]["thinking_trace"]["events"][0]["hosts"]


def shard_count(engine):
    return run(engine.get_status(ME, Status()))["shards"]


def test_ranking_does_not_depend_on_sharding(tmp_path):
    queries = [f"{first} {second}" for first, second in zip(WORDS, WORDS[3:], strict=False)]
    with embedded(str(tmp_path), "static") as engine:
        load(engine, corpus(300))
        whole = [find(engine, query)[0] for query in queries]
    with embedded(str(tmp_path), shard_hosts=3, shard_size=60) as engine:
        eventually(lambda: shard_count(engine) > 3)
        assert [find(engine, query) for query in queries] == [(hits, [0, 1, 2]) for hits in whole]
        assert len(find(engine, "tide", target_uri="viking://resources/d3/e1")[1]) == 1
        held = [sum(s.live.sum() for s in host.role("default").files.segments) for host in engine.hosts.shards]
        assert sum(held) == 300 and min(held) > 0


def test_nor_does_a_hits_best_passage(tmp_path):
    chance = random.Random(0)
    for operation in (files := corpus(120)):
        operation["content"] = "".join(f"# Part\n{' '.join(chance.choices(WORDS, k=4))}\n" for _ in range(6))
    files[0]["content"] = "tide moon " * 40  # The best by far, on one host alone.

    def passages():
        found = (run(engine.find(ME, requests.Find(query=f"{word} tide sea", limit=120, level=[2]))) for word in WORDS)
        return [{hit["uri"]: hit["passage"] for hit in each["resources"]} for each in found]

    with embedded(str(tmp_path), "static") as engine:
        load(engine, files)
        whole = passages()
    with embedded(str(tmp_path), shard_hosts=3, shard_size=200) as engine:
        eventually(lambda: shard_count(engine) > 3)
        assert passages() == whole


def test_asking_for_the_trajectory_changes_no_hit(tmp_path):
    with embedded(str(tmp_path), "static") as engine:
        load(engine, corpus(300))
        for number, operation in enumerate(corpus(9, "viking://resources/late")):  # In segments of their own.
            run(engine.write(ME, requests.Write(**operation, wait=number == 8)))
        run(engine.wait_processed(ME, requests.Wait()))
        reasons = []
        for query, limit in zip(WORDS, range(1, 60, 5), strict=True):
            plain, traced = (
                run(engine.find(ME, requests.Find(query=f"{query} e1", limit=limit, include_provenance=asked)))
                for asked in (False, True)
            )
            assert plain["resources"] == traced["resources"]
            reasons += [hit["match_reason"] for hit in plain["resources"]]
        assert {"directory" in reason for reason in reasons} == {False, True}


def test_a_failed_shard_is_an_error_not_a_miss(tmp_path, monkeypatch):
    def fail_on_host_1(shards, state, epoch, check_map=Shards.check_map):
        if shards.host == 1:
            raise Unavailable("down")
        check_map(shards, state, epoch)

    with embedded(str(tmp_path), "static", shard_hosts=2, shard_size=20) as engine:
        load(engine, corpus(60))
        eventually(lambda: shard_count(engine) > 1)
        monkeypatch.setattr(Shards, "check_map", fail_on_host_1)
        with pytest.raises(Unavailable):
            find(engine, "tide")


@pytest.mark.parametrize("other", [Identity(user="bob"), Identity(account="other")])
def test_another_identity_is_neither_seen_nor_felt(tmp_path, other):
    def observed():
        return [
            find(engine, "tide secret", limit=100),
            run(engine.grep(ME, requests.Grep(uri="viking://", pattern="secret"))),
            run(engine.tree(ME, requests.Tree(uri="viking://", level_limit=9))),
            run(engine.overview(ME, requests.At(uri="viking://user"))),
            run(engine.stat(ME, requests.At(uri="viking://")))["count"],
            run(engine.get_status(ME, Status())),
            run(engine.check_consistency(ME, requests.At(uri="viking://"))),
            run(engine.list_tasks(ME, Tasks())),
        ]

    with embedded(str(tmp_path), "static") as engine:
        load(engine, corpus(30))
        before = observed()
        load(engine, [{"uri": f"viking://~/memories/{n}.md", "content": f"secret tide {n}"} for n in range(30)], other)
        run(engine.reindex(other, requests.Reindex(uri="viking://~")))
        assert find(engine, "secret", other)[0][0][0].startswith(f"viking://user/{other.user}/")
        assert observed() == before
        with pytest.raises(PermissionDenied):
            run(engine.read(ME, requests.Read(uri="viking://user/bob/memories/0.md")))


def test_two_passes_find_what_a_scan_does(tmp_path, monkeypatch):
    chance = random.Random(0)
    files = [
        {
            "uri": f"viking://resources/d{n % 7}/e{n % 3}/{n}.md",
            "content": "".join(f"# Part\n{' '.join(chance.sample(WORDS, 4) * 30)} {n}\n" for _ in range(1 + n % 3)),
        }
        for n in range(1500)
    ]
    scopes = ("", "viking://resources/d2", [f"viking://resources/d{n}/e1" for n in (0, 3, 6)])
    asked = [(text, scope) for text in ("ocean", "music", "bread yeast", "lava 77") for scope in scopes]
    monkeypatch.setattr(vectors, "NEAR", 200)
    monkeypatch.setattr(position, "_LEADERS", 30)

    def answers():
        found = (run(engine.find(ME, requests.Find(query=text, target_uri=scope))) for text, scope in asked)
        return [[(hit["uri"], hit["match_reason"], hit["passage"]) for hit in each["resources"]] for each in found]

    with embedded(str(tmp_path), "static") as engine:
        load(engine, files)
        run(engine.rm(ME, requests.Remove(uri="viking://resources/d2/e2", recursive=True)))
        exact = answers()
        passes, nearest = [], vectors.Vectors.nearest
        monkeypatch.setattr(vectors.Vectors, "nearest", lambda *args: passes.append(1) or nearest(*args))
        monkeypatch.setattr(selection, "EXACT_PASSAGES", 600)  # Only the widest scope has as many.
        assert all(a == b for a, b, (_, scope) in zip(answers(), exact, asked, strict=True) if scope)
        assert len(passes) == 4
        monkeypatch.setattr(selection, "EXACT_PASSAGES", 100)
        kept = [hit in rough for rough, own in zip(answers(), exact, strict=True) for hit in own]
        assert len(kept) == 10 * len(asked) and np.mean(kept) >= 0.95 and len(passes) == 4 + len(asked)


@pytest.mark.parametrize("width", [100, 1024])
def test_the_first_pass_copes_with_vectors_that_all_lean_one_way(width):
    chance = np.random.default_rng(0)
    made = chance.normal(size=(20_020, 16)) @ chance.normal(size=(16, width)) + 12 * chance.normal(size=width)
    queries, values = np.split(quantise(made), [20])
    index, mask = vectors.Vectors(np.zeros((len(values), 0), np.int8)), chance.random(len(values)) < 0.5
    for some in np.array_split(np.arange(len(values)), 7):
        index.put(some, values[some])
    exact = np.argsort(-index.cosines(queries, slice(None)) * mask)[:, :10]
    found = [index.nearest(query, slice(0, len(values)), mask)[0][:10] for query in queries]
    assert mask[found].all() and np.mean(list(map(np.isin, exact, found))) >= 0.95


def test_many_small_writes_leave_few_segments(tmp_path):
    with embedded(str(tmp_path), "static") as engine:
        for number, operation in enumerate(corpus(100), 5000):
            run(engine.write(ME, requests.Write(uri=operation["uri"], content=f"{operation['content']} {number}")))
            assert find(engine, str(number))[0][0][0] == operation["uri"]
        assert len(engine.hosts.shards[0].role("default").files.segments) <= 4


def test_postings_sum_repeats_and_survive_a_merge():
    entries = np.array([7, 9, 7, 7], np.uint64), np.array([0, 0, 0, 1]), np.array([200, 1, 200, 2], np.uint8)
    postings = Postings.of(*by_term(*entries), 3)
    merged = Postings.merge([(postings, np.array([1, -1, 0]))], 2)
    asked = np.array([8, 7], np.uint64)
    assert [column.tolist() for column in postings.find(asked, None)] == [[0, 2], [0, 1], [255, 2]]
    assert [column.tolist() for column in merged.find(asked, None)] == [[0, 1], [1], [255]]


def test_terms_that_differ_only_in_their_low_bits_are_sorted():
    terms = np.array([2**63 + 1, 3, 2**63, 2, 3, 2**40], np.uint64)
    assert by_term(terms, np.arange(6), np.arange(6))[1].tolist() == [3, 1, 4, 5, 2, 0]


def test_the_default_model_still_loads_after_usearch():
    program = (
        "import numpy; from viking_ray.index.vectors import Vectors\n"
        "values = numpy.eye(2, 8, dtype='i1'); Vectors(values).nearest(values[0], slice(0, 2), None)\n"
        "from viking_ray.models.minilm import MiniLM; print(MiniLM('', 1).embed(['a']).shape)"
    )
    assert subprocess.check_output([sys.executable, "-c", program], text=True) == "(1, 384)\n"
