"""The engine on hosted embedders and rerankers that misbehave."""

import base64
import io

import pytest
from conftest import eventually
from PIL import Image
from test_summaries import picture

from viking_ray.errors import FailedPrecondition, InvalidArgument

ROOT = "viking://resources/d"


def test_inputs_are_cut_to_fit_and_a_refused_one_fails_alone(configured, provider, folder):
    def fault(route, body):
        return 400 if any(len(text) > 512 or "poison" in text for text in body["input"]) else None

    provider.fault = fault
    files = {f"{n}.md": f"Note {n}." for n in range(48)}
    files |= {"bad.md": "This opens the file well enough. Then poison.", "long.txt": "tide " * 40_000 + "zugzwang"}
    client = configured(provider.section("embedding"))
    client.add_resource(folder(files), to=ROOT)
    queue = client.wait_processed().Embedding
    assert (queue.processed, [error.message.split(":")[1] for error in queue.errors]) == (49, ["//resources/d/bad.md"])
    assert provider.inputs.count([files["bad.md"]]) == 1
    hit = client.find("zugzwang").resources[0]
    assert hit.uri == f"{ROOT}/long.txt" and "cosine" in hit.match_reason
    assert "warnings" not in client.find("tide " * 500)


@pytest.mark.parametrize("other", ["another", "narrow"])
def test_another_model_is_refused(configured, provider, other):
    provider.fault = lambda route, body: 400 if "dimensions" in body else None
    configured(provider.section("embedding", dimensions=384)).write(f"{ROOT}/a.md", "Herons wade.", wait=True)
    with pytest.raises(FailedPrecondition, match=f"scripted .* not .*{other} .*viking-ray reindex"):
        configured(provider.section("embedding", other))


def test_a_model_that_changes_behind_its_name_is_not_mixed_in(configured, provider):
    configured(provider.section("embedding")).write(f"{ROOT}/a.md", "Herons wade.", wait=True)
    client = configured(provider.section("embedding"))
    provider.fault = lambda route, body: body.update(model="narrow")
    for action in (lambda: client.write(f"{ROOT}/b.md", "Otters swim.", wait=True), lambda: client.find("heron")):
        with pytest.raises(FailedPrecondition, match="64 values, and the store's have 384"):
            action()


def test_an_outage_uses_up_no_attempts(configured, provider, folder, monkeypatch):
    monkeypatch.setattr("viking_ray.work.stage.LONGEST_PAUSE", 0.2)
    provider.fault = lambda route, body: 429 if len(provider.calls) < 4 else 503
    client = configured(provider.section("embedding", retries=0))
    client.add_resource(folder({f"{n}.md": f"Heron {n}." for n in range(20)}), to=ROOT)
    eventually(lambda: len(provider.calls) > 14)
    client.write(f"{ROOT}/late.md", "Otters swim.")
    found = client.find("otters")
    assert found.resources[0].uri == f"{ROOT}/late.md" and "by keyword alone" in found.warnings[0]
    assert client.get_status().queues.Embedding.waiting_for
    provider.fault = lambda route, body: None
    queue = client.wait_processed().Embedding
    assert (queue.processed, queue.error_count, queue.requeue_count) == (21, 0, 0)
    assert client.check_consistency().ok


def test_raw_logits_keep_their_order_and_become_scores(configured, provider):
    logits = {"Tides are high twice a day.": -9, "The moon pulls the sea.": -1.5, "Bread rises.": -11.2}
    provider.fault = lambda route, body: [logits[text.splitlines()[-1]] for text in body["documents"]]
    client = configured(provider.section("rerank"))
    client.batch_write(ROOT, [{"uri": f"{ROOT}/{n}.md", "content": text} for n, text in enumerate(logits)])
    found = client.find("why are there tides?", level=2, include_provenance=True)
    scores = [hit.score for hit in found.resources]
    assert [hit.uri[-4:] for hit in found.resources] == ["1.md", "0.md", "2.md"]
    assert 0.85 > scores[0] > 0.35 > scores[2] >= 0 and scores == sorted(set(scores), reverse=True)
    assert found.provenance[0].thinking_trace.events[-1].step == "rerank"
    assert client.find("why are there tides?", level=2, limit=1).resources == found.resources[:1]
    assert [hit.score > 0.85 for hit in client.find("bread rises", level=2).resources][:2] == [True, False]
    provider.fault = lambda route, body: 503
    found = client.find("why are there tides?", level=2, limit=2)
    assert (found.resources[0].uri[-4:], found.total, found.warnings[0][:12]) == ("0.md", 2, "Not reranked")


@pytest.mark.parametrize("scale", [1, 0.01])
def test_a_reranker_moves_a_hit_only_as_far_as_it_is_sure(configured, provider, scale):
    scores = {"0.md": 4, "1.md": 4.1, "2.md": 0, "3.md": 9}
    provider.fault = lambda route, body: [
        scale * scores.get(text.splitlines()[0][-4:], 0) for text in body["documents"]
    ]
    client = configured(provider.section("rerank"))
    client.batch_write(ROOT, [{"uri": f"{ROOT}/{name}", "content": "Tides are high."} for name in scores])
    assert [hit.uri[-4] for hit in client.find("tides", level=2).resources] == ["3", "0", "1", "2"]


def test_find_by_image(configured, provider, folder, monkeypatch):
    with pytest.raises(InvalidArgument, match="cannot embed images"):
        configured(provider.section("embedding")).find(image_url="data:image/png;base64,AAAA")

    def by_colour(route, body):
        for number, given in enumerate(body["input"]):
            if "image" in given:
                pixel = Image.open(io.BytesIO(base64.b64decode(given["image"].split(",")[-1]))).getpixel((1, 1))
                given = "ruby red" if pixel[0] > pixel[2] else "navy blue"
            body["input"][number] = given["text"] if isinstance(given, dict) else given

    provider.fault = by_colour
    client = configured(provider.section("embedding", "jina-clip-v2", provider="jina", multimodal=True))
    client.add_resource(folder({"1.png": picture("red", "PNG"), "2.png": picture("blue", "PNG")}), to=ROOT, wait=True)
    query = "data:image/jpeg;base64," + base64.b64encode(picture("darkblue", "JPEG")).decode()
    assert client.find(image_url=query).resources[0].uri == f"{ROOT}/2.png"
    assert (
        client.find(image_url=f"{ROOT}/1.png").resources[0].uri
        == client.find("red").resources[0].uri
        == f"{ROOT}/1.png"
    )
