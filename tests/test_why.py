"""Why a file is a hit, or is not."""

import subprocess

import pytest
from conftest import COMMAND, eventually
from test_index import ME, WORDS, corpus, embedded, load, run

from viking_ray import requests
from viking_ray.errors import PermissionDenied

FILES = {
    "sea/tides.md": "The moon pulls the sea, and the tide comes in twice a day.",
    "sea/ferry.md": "The ferry waits for the tide.",
    "food/bread.md": "Knead the dough and let it rise.",
}


@pytest.mark.parametrize(
    ("path", "fields", "verdict"),
    [
        ("sea/tides.md", {}, "returned"),
        ("sea/ferry.md", {}, "outranked"),
        ("sea/tides.md", {"score_threshold": 0.95}, "below_threshold"),
        ("sea/tides.md", {"tags": ["a=b"]}, "filtered"),
        ("sea/tides.md", {"level": 0}, "filtered"),
        ("sea/tides.md", {"target_uri": "viking://~"}, "out_of_scope"),
        ("sea/waves.md", {}, "missing"),
        ("sea", {}, "not_indexed"),
    ],
)
def test_verdicts(client, root, fill, path, fields, verdict):
    fill(FILES)
    client.wait_processed()
    asked = {"query": "why does the moon make the tide?", "target_uri": root, "limit": 1} | fields
    found = client.find(**asked, why=f"{root}/{path}")
    assert (why := found.pop("why")).verdict == verdict and found == client.find(**asked)
    if verdict == "outranked":
        assert why.rival.uri == found.resources[0].uri and why.rival.scores.total > why.scores.total > 0


def test_a_summary_that_is_a_hit_has_its_place(client, root, fill):
    fill(FILES)
    client.wait_processed()
    for place, hit in enumerate(hits := client.find("tide", root, level=0).resources, 1):
        why = client.find("tide", root, level=0, why=hit.uri).why
        assert (why.verdict, why.place) == ("returned", place)
    other = hits[0].uri.replace(".abstract", ".overview")
    assert client.find("tide", root, level=0, why=other).why.verdict == "not_indexed"


def test_a_file_without_vectors_says_so(configured, provider):
    client = configured(provider.section("embedding"))
    client.write("viking://resources/a.md", "Otters swim.", wait=True)
    provider.fault = lambda route, body: 503 if "Beavers" in str(body) else None
    client.write("viking://resources/b.md", "Beavers build dams.")
    why = eventually(
        lambda: (f := client.find("otters", limit=1, why="viking://resources/b.md")).get("warnings") is None and f
    ).why
    assert (why.verdict, why.embedded, why.passages) == ("not_embedded", 0, 1)


def test_the_reranker_has_the_last_word(configured, provider):
    provider.fault = lambda route, body: [9 - 18 * ("moon" in text) for text in body["documents"]]
    client = configured(provider.section("rerank"))
    client.batch_write("viking://", [{"uri": f"viking://resources/{p}", "content": t} for p, t in FILES.items()])
    verdicts = [
        client.find("moon tide", limit=1, level=2, why=f"viking://resources/{p}").why.verdict for p in list(FILES)[:2]
    ]
    assert verdicts == ["reranked", "returned"]
    tides, ferry = (
        client.find("moon tide", limit=1, level=2, score_threshold=0.99, why=f"viking://resources/{path}").why
        for path in list(FILES)[:2]
    )
    assert (tides.verdict, ferry.verdict) == ("reranked", "below_threshold")
    assert "rival" not in tides and "rival" not in ferry


def test_a_rival_is_a_file_that_got_in(configured):
    client = configured()
    client.batch_write("viking://", [{"uri": f"viking://resources/{p}", "content": t} for p, t in FILES.items()])
    least = client.find("moon tide", level=2).resources[0].score
    found = client.find("moon tide", level=2, score_threshold=least, why="viking://resources/food/bread.md")
    assert [hit.uri for hit in found.resources] == [found.why.rival.uri]


@pytest.mark.parametrize("hosts", [1, 3])
def test_the_parts_add_up_to_the_order_of_the_hits(tmp_path, hosts):
    with embedded(str(tmp_path), "static", hosts, 20) as engine:
        load(engine, files := corpus(60))
        seen = set()
        for query in (f"{WORDS[0]} {WORDS[3]} e1", "violin d2"):
            whys = [run(engine.find(ME, requests.Find(query=query, limit=5, why=f["uri"])))["why"] for f in files]
            whys.sort(key=lambda why: -why["scores"]["total"])
            assert [why.get("place") for why in whys] == [1, 2, 3, 4, 5, *[None] * 55]
            for why in whys[5:]:
                seen.add(why["verdict"])
                if why["verdict"] == "passed_over":
                    assert why["uri"].startswith(why["directory"] + "/")
                    assert why["scores"]["directory"] < max(each["scores"]["directory"] for each in whys[:5])
        assert seen >= {"outranked", "passed_over"}


def test_it_tells_nothing_of_another_user(client):
    with pytest.raises(PermissionDenied):
        client.find("tide", why="viking://user/bob/memories/a.md")


def test_the_command_gives_the_same_answer(tmp_path):
    def command(*words):
        return subprocess.run([COMMAND, *words, "--data", tmp_path], capture_output=True, text=True, check=True).stdout

    command("write", "viking://resources/a.md", "The tide turns.", "--embedder", "static")
    assert "a.md: It is hit number 1.\nfile" in command("find", "tide", "--why", "viking://resources/a.md")
