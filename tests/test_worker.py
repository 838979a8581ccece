"""Background embedding: what it costs, what it survives, and what a caller can wait for."""

import threading

import pytest

from viking_ray import SyncOpenViking
from viking_ray.errors import DeadlineExceeded, FailedPrecondition, ProcessingError, Unavailable
from viking_ray.models.kinds import Prompt
from viking_ray.models.static import Static

ROOT = "viking://resources/d"


@pytest.fixture
def model(monkeypatch):
    """The real model, watched. `before` may hold a call up or fail it."""

    class Watch:
        texts = []  # noqa: RUF012
        before = staticmethod(lambda texts: None)

    def watched(self, texts, queries=False, embed=Static.embed):
        Watch.before(texts)
        Watch.texts += texts
        return embed(self, texts)

    monkeypatch.setattr(Static, "embed", watched)
    return Watch


@pytest.fixture
def store(tmp_path):
    with SyncOpenViking(tmp_path / "store", embedder="static") as client:
        yield client


def test_a_move_a_copy_a_reimport_and_a_restart_embed_no_file_again(store, model, folder, tmp_path):
    source = folder({"a.md": "Herons wade.", "e/b.md": "Otters swim."})
    store.add_resource(source, to=ROOT, wait=True)
    store.add_resource(source, to=ROOT, wait=True)
    store.mv(ROOT, ROOT + "2")
    store.cp(ROOT + "2", ROOT, recursive=True)
    store.close()
    store.wait_processed()
    assert (model.texts.count("Herons wade."), model.texts.count("Otters swim.")) == (1, 1)
    assert store.reindex(ROOT, force=True).rebuilt_records == 4
    assert model.texts.count("Herons wade.") == 2
    assert store.check_consistency().ok


def test_a_wait_times_out_while_keywords_already_work(store, model):
    release = threading.Event()
    model.before = lambda texts: any("wade" in text for text in texts) and release.wait(60)
    with pytest.raises(DeadlineExceeded):
        store.write(f"{ROOT}/a.md", "Herons wade.", wait=True, timeout=0.05)
    assert store.find("heron").resources[0].uri == f"{ROOT}/a.md"
    assert f"{ROOT}/a.md" in [missing.uri for missing in store.check_consistency().missing_records]
    assert store.get_status().pending_passages == 1
    release.set()
    assert store.wait_processed().Embedding.processed == 1
    assert store.check_consistency().ok


def test_a_bad_item_fails_alone_and_visibly(store, model, folder):
    def refuse(texts):
        if any("poison" in text for text in texts):
            raise ValueError("refused")

    model.before = refuse
    source = folder({"bad.md": "This sentence opens the file well enough. Then comes poison.", "good.md": "Fine."})
    with pytest.raises(ProcessingError, match=r"bad\.md: embedding failed: refused"):
        store.add_resource(source, to=ROOT, wait=True)
    assert store.list_tasks()[0].status == "failed"
    queue = store.wait_processed().Embedding
    assert (queue.processed, queue.error_count) == (1, 1)
    store.write(f"{ROOT}/later.md", "Another's failure is not mine.", wait=True)
    model.before = lambda texts: None
    assert store.reindex(ROOT).failed_records == 0
    assert store.check_consistency().ok


def test_small_writes_and_first_passages_go_first(store, model, folder, monkeypatch):
    monkeypatch.setattr(Static, "batch_size", 1)
    started, release = threading.Event(), threading.Event()
    model.before = lambda texts: (started.set(), release.wait(60))
    files = {f"{n}.md": f"# A\n\nfirst {n}\n\n# B\n\nsecond {n}" for n in range(40)}
    store.add_resource(folder(files), to=ROOT)
    assert started.wait(60)
    store.write("viking://~/memories/urgent.md", "urgent")
    release.set()
    store.wait_processed()
    order = [text.split()[-2] if text != "urgent" else text for text in model.texts if text[:2] in ("# ", "ur")]
    assert [word for word in order if word in ("urgent", "first", "second")] == ["urgent"] + ["first"] * 40 + [
        "second"
    ] * 40


def test_another_embedder_is_refused_once_the_store_has_vectors(store, tmp_path):
    store.close()
    with SyncOpenViking(tmp_path / "store", embedder="minilm") as client:
        client.write(f"{ROOT}/a.md", "Herons wade.", wait=True)
    with pytest.raises(FailedPrecondition, match=r"minilm .* not static .*viking-ray reindex"):
        store.initialize()
    with SyncOpenViking(tmp_path / "store") as client:
        assert client.find("birds").resources[0].match_reason.startswith("cosine")


def test_a_second_process_sees_every_acknowledged_change(store, tmp_path):
    with SyncOpenViking(tmp_path / "store") as other:
        for number in range(10):
            store.write(f"{ROOT}/{number}.md", "heron")
            store.rm(f"{ROOT}/{number - 1}.md")
            assert [hit.uri for hit in other.find("heron", level=2).resources] == [f"{ROOT}/{number}.md"]
            assert other.ls(ROOT, simple=True) == [f"{ROOT}/{number}.md"]


def test_an_llm_call_that_ends_after_the_store_is_closed_logs_nothing(configured, provider, caplog):
    client, called, released = configured(provider.section("llm")), threading.Event(), threading.Event()
    client.mkdir(ROOT)
    worker = client._transport._engine.hosts.worker.role("default")

    def late(chat, context):
        chat.complete([Prompt("Say something.", "Hello", 10)])
        called.set()
        released.wait(120)

    with pytest.raises(Unavailable, match="within"):
        worker.ask("planning", 0, late)
    assert called.wait(120)
    client.close()
    released.set()
    worker._models.llm._threads.shutdown()
    assert not caplog.records
