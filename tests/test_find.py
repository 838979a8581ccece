"""What `find` returns, in what order, and how it got there."""

import time

import pytest

from viking_ray import SyncOpenViking
from viking_ray.config import Ranking
from viking_ray.errors import InvalidArgument, PermissionDenied
from viking_ray.identity import Identity
from viking_ray.index.asides import is_aside
from viking_ray.requests import Find
from viking_ray.retrieval.query import plan

NOTES = {
    "tides.md": "The moon's gravity pulls the oceans, causing high and low tides twice a day.",
    "bread.md": "Sourdough bread rises thanks to wild yeast and lactic acid bacteria.",
    "lava.md": "Volcanoes erupt when magma rises through the crust and lava flows out.",
}


def test_the_default_model_finds_by_meaning_alone(tmp_path):
    with SyncOpenViking(tmp_path) as client:
        for name, text in NOTES.items():
            client.write(f"viking://resources/{name}", text, wait=True)
        best, *others = client.find("baking a loaf with a fermented starter", level=2).resources
        assert best.uri == "viking://resources/bread.md" and "keywords" not in best.match_reason
        assert best.score > 0.35 > max(hit.score for hit in others)
        client.write("viking://resources/zh.md", "我们今天在会议上讨论了公司的历史和发展。", wait=True)
        assert client.find("大山里的天气如何", score_threshold=0.35).total == 0


def test_a_directory_finds_a_file_that_flat_search_misses(tmp_path, monkeypatch):
    """Sixty services have the same runbook. Only its directory says which one belongs to the card payments."""
    runbook = "Restart the service, then check that the queue drains."
    files = {f"service-{n:02}/runbook.md": runbook for n in range(60)}
    wanted, query = "viking://resources/service-47/runbook.md", "restart the card payments service"
    with SyncOpenViking(tmp_path, embedder="static") as client:
        client.mkdir("viking://resources/service-47", "Takes card payments and refunds.")
        operations = [{"uri": f"viking://resources/{path}", "content": text} for path, text in files.items()]
        client.batch_write("viking://resources", operations)
        result = client.find(query, limit=3, include_provenance=True)
    monkeypatch.setenv("VIKING_RAY_RANKING__CONTEXT", "0")
    with SyncOpenViking(tmp_path) as client:
        assert wanted not in [hit.uri for hit in client.find(query, limit=3).resources]
    assert result.resources[0].uri == wanted
    position, opened, *_ = result.provenance[0].thinking_trace.events
    assert wanted not in [file.uri for file in position.files]
    assert (opened.step, opened.uri, opened.files[0].uri) == ("open", "viking://resources/service-47", wanted)


def test_a_signal_with_no_weight_finds_nothing(configured, monkeypatch):
    def found(*weights):
        hits = configured("[ranking]", *weights).find("volcanic eruption", level=2).resources
        return [hit.uri.removeprefix("viking://resources/") for hit in hits]

    client = configured()
    client.write("viking://resources/volcanic.md", NOTES["bread.md"], wait=True)
    client.write("viking://resources/a.md", "A volcano: lava, magma, ash and a crater.", wait=True)
    assert found("whole = 0", "names = 0", "passage = 0")[0] == "a.md"
    assert found("names = 5") == ["volcanic.md", "a.md"]
    for weights in (["meaning = -1"], ["meanig = 1"], ["whole = 0", "names = 0", "passage = 0", "meaning = 0"]):
        with pytest.raises(InvalidArgument, match="ranking"):
            found(*weights)
    monkeypatch.setattr("viking_ray.retrieval.finding.QueryEmbedder._embed", None)
    assert found("meaning = 0", "context = 0") == ["volcanic.md"]


def test_the_trajectory_descends_from_parent_to_child(client, root, fill):
    client.mkdir(f"{root}/ships", "Everything on ferries and their harbours.")
    fill({"ships/a/b/x.md": "A timetable.", "ships/a/c/x.md": "A price list.", "food/y.md": "A menu."})
    result = client.find("ferries", root, include_provenance=True)
    opened = [step for step in result.provenance[0].thinking_trace.events if step.step == "open"]
    assert (opened[0].uri, opened[0].subdirectories) == (f"{root}/ships", [f"{root}/ships/a"])
    reached = {file.uri for step in opened for file in step.files}
    assert reached == {hit.uri for hit in result.resources if "directory" in hit.match_reason}
    assert f"{root}/ships/a/b/x.md" in reached
    assert "provenance" not in client.find("ferries", root)


def test_a_hit_has_its_best_passage_and_lines(client, root, fill):
    words = [f"{'qwrtpsdfgh'[n % 10]}u{'zxcv'[n // 10]}ink" for n in range(40)]
    fill({"long.md": "".join(f"## Notes\n\nIt is {word}.\n\n" for word in words)})
    for number, word in enumerate(words):
        passage = client.find(word, root).resources[0].passage
        assert passage == {
            "text": f"## Notes\n\nIt is {word}.",
            "start_line": 4 * number + 1,
            "end_line": 4 * number + 3,
        }


def test_keywords(fill, find):
    fill(
        {f"{n}.md": f"Incident CODE-{4700 + n}: the payment timed out." for n in range(20)}
        | {"a.py": "def parseHttpHeader(): ...", "zh.md": "我们讨论了熊猫的历史。", "café/ünï.md": "Nothing here."}
    )
    for query, path in [
        ("CODE-4711", "11.md"),
        ("parsing http_headers", "a.py"),
        ("熊猫", "zh.md"),
        ("CAFE", "café/ünï.md"),
    ]:
        assert find(query)[0] == path
    assert len(find('* AND ("')) == len(find("the")) == 10


def test_a_long_querys_subject_outweighs_its_body(configured):
    client = configured("[ranking]", "meaning = 0")
    client.write("viking://resources/a.md", "The walrus crashed.")
    client.write("viking://resources/b.md", "A gasket and a piston.")
    query = "What is it that we should do about the walrus?" + "\ngasket piston" * 9
    texts = query, f"Hello,\n{query}", query.replace("\n", " ")
    assert [client.find(text).resources[0].uri[-4:] for text in texts] == ["a.md", "a.md", "b.md"]


def test_a_word_that_frames_a_question_weighs_less():
    assert list(plan(Identity(), Find(query="What kinds of tea, tea?"), Ranking()).keywords().values()) == [0.25, 1]


def test_names_weigh_more_for_a_query_with_a_body():
    def names(text):
        return plan(Identity(), Find(query=text), Ranking(names=0.5)).ranking.names

    assert [names(text) for text in ("why " * 20, "why\nnot", "why " * 20 + "\nnot")] == [0.5, 0.5, 1]


@pytest.mark.parametrize("traced", [False, True])
def test_tests_and_changelogs_come_second_unless_asked_for(fill, find, traced):
    text = "# Retry a failed upload.\n"
    fill({"CHANGELOG.md": text, "retry_test.go": text, "upload.txt": text + "It waits.", "z.md": "Nothing here."})
    assert find("retry failed", include_provenance=traced)[0] == "upload.txt"
    assert find("test of retry failed", include_provenance=traced)[0] == "retry_test.go"
    assert find("which release: retry failed", include_provenance=traced)[2] == "upload.txt"


def test_what_is_an_aside():
    asides = [
        "tests/a.py",
        "test_a.py",
        "a_test.go",
        "a.spec.ts",
        "UserTest.java",
        "app/tests.py",
        "NEWS",
        "docs/Changes.rst",
    ]
    others = [
        "tests/blood.md",
        "test_results.md",
        "latest.py",
        "Contest.java",
        "spec/openapi.yaml",
        "news.md",
        "history.py",
    ]
    assert [path for path in asides + others if is_aside(tuple(path.split("/")))] == asides


def test_only_the_same_statement_scores_as_a_duplicate(client, root, fill):
    statements = [
        "Staging uses port 8443.",
        "Staging uses port 8080.",
        "Staging never uses port 8443.",
        "Prefers tea over coffee.",
        "Prefers coffee over tea.",
        "Writes C++.",
        "Writes C#.",
        "Keep it at -5 degrees.",
        "Keep it at 5 degrees.",
        "Keep it at .5 degrees.",
        "Deploy if env != prod.",
        "Deploy if env = prod.",
        "Run rm -rf ./build",
        "Run rm -rf /build",
    ]
    fill({f"{n}.md": text for n, text in enumerate(statements)})
    for number, text in enumerate(statements):
        hits = client.find(text.upper().rstrip("."), root).resources
        assert [hit.uri for hit in hits if hit.score > 0.85] == [f"{root}/{number}.md"]


def test_scores_fall_with_rank_whatever_the_limit(client, root, fill):
    fill({f"d{n % 4}/{n}.md": f"{list(NOTES.values())[n % 3]} {'Tides. ' * (n % 5)} Note {n}." for n in range(40)})
    ranked = [[(hit.uri, hit.score) for hit in client.find("ocean tides", root, n).resources] for n in (1, 7, 50)]
    assert ranked[2][:7] == ranked[1] and ranked[2][:1] == ranked[0]
    scores = [score for _, score in ranked[2]]
    assert scores == sorted(scores, reverse=True) and 0 <= scores[-1] < scores[0] < 0.85
    assert client.find("ocean tides", root, 50, score_threshold=scores[5]).total == 6
    assert client.find("ocean tides", root, 0).total == 0


def test_levels(client, root, fill):
    fill({"sea/tides.md": NOTES["tides.md"]})

    def found(**fields):
        return [
            (hit.level, hit.uri.removeprefix(root)) for hit in client.find("tides", root + "/sea", **fields).resources
        ]

    assert found() == [(2, "/sea/tides.md"), (0, "/sea/.abstract.md")]
    assert found(level=1) == found(level="1") == [(1, "/sea/.overview.md")]
    assert found(filter={"op": "must", "field": "level", "conds": [2]}) == found(level=[2]) == [(2, "/sea/tides.md")]


def test_a_memorys_abstract_is_its_text(client, root):
    uri = f"viking://~/memories/preferences/{root[-8:]}.md"
    client.write(uri, "Drinks green tea. Never after six.")
    (hit,) = client.find("tea", uri, context_type="memory").memories
    assert (hit.abstract, hit.category, hit.is_leaf) == ("Drinks green tea. Never after six.", "preferences", True)
    assert client.find("tea", uri, context_type=["resource", "skill"]).total == 0


def test_filters_come_before_ranking(client, root, fill, find):
    fill({f"near/{n}.md": f"{NOTES['tides.md']} {n}" for n in range(60)})
    time.sleep(0.01)
    for path, tags in [("a.md", ["k=1"]), ("d/b.md", ["k=1", "j=1"]), ("d/e/c.md", ["k=2"]), ("de.md", [])]:
        client.write(f"{root}/far/{path}", f"Bread {path}", tags=tags, wait=True)
    since, bare = client.stat(f"{root}/near/0.md").modTime[:-1] + "999Z", root.removeprefix("viking:/")

    def found(**fields):
        return " ".join(sorted(path.removeprefix("far/") for path in find("tides", limit=5, **fields)))

    def must(field, *values, op="must", **extra):
        return {"op": op, "field": field, "conds": list(values), **extra}

    assert found(tags=["k=1"]) == "a.md d/b.md"
    assert found(tags=["k=1", "j=1"]) == "d/b.md"
    assert found(since=since) == found(since=since, until="0s", time_field="created_at") == "a.md d/b.md d/e/c.md de.md"
    assert found(until="1d") == ""
    assert found(filter={"op": "range", "field": "updated_at", "gt": since}) == found(since=since)
    assert found(filter=must("uri", f"{root}/far/d")) == found(filter=must("uri", f"{bare}/far/d")) == "d/b.md d/e/c.md"
    assert found(filter=must("uri", f"{bare}/far", para="-d=1")) == "a.md de.md"
    assert found(filter=must("uri", f"{bare}/far", f"{bare}/far/a.md", para="-d=0")) == "a.md"
    assert found(filter=must("uri", f"{bare}/far", para="-d=-1")) == found(since=since)
    others = {"op": "and", "conds": [must("uri", f"{root}/near", op="must_not"), must("tags", "k=1", op="must_not")]}
    assert found(filter=others) == "d/e/c.md de.md"
    assert found(filter={"op": "or", "conds": [others, must("tags", "j=1")]}) == "d/b.md d/e/c.md de.md"
    assert find(filter=must("tags", "k=1", "k=2")) == ["far/a.md", "far/d/b.md", "far/d/e/c.md"]


@pytest.mark.parametrize(
    ("fields", "error"),
    [
        ({"query": " "}, InvalidArgument),
        ({"limit": 1001}, InvalidArgument),
        ({"query": "x" * 32_001}, InvalidArgument),
        ({"since": "last week"}, InvalidArgument),
        ({"filter": {"op": "near"}}, InvalidArgument),
        ({"filter": {"op": "must", "field": "colour", "conds": ["red"]}}, InvalidArgument),
        ({"filter": {"op": "must", "field": "uri", "conds": ["/resources"], "para": "-d=x"}}, InvalidArgument),
        ({"filter": {"op": "range", "field": "size", "gt": "big"}}, InvalidArgument),
        ({"target_uri": "viking://user/other"}, PermissionDenied),
        ({"image_url": "data:,"}, InvalidArgument),
        ({"max_tokens": 100}, InvalidArgument),
    ],
)
def test_bad_queries(client, fields, error):
    with pytest.raises(error):
        client.search(**{"query": "tides", **fields})
