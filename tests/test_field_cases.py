"""Faults that users of such systems have met. The case of a machine without a network is in test_packaging.py."""

import threading
import uuid
import zipfile

from viking_ray import SyncOpenViking
from viking_ray.models.static import Static


def test_late_vectors_bring_nothing_back(tmp_path, monkeypatch):
    embedding, release, embed = threading.Event(), threading.Event(), Static.embed

    def held(self, texts, queries=False):
        if any("wades" in text for text in texts):
            embedding.set()
            assert release.wait(60)
        return embed(self, texts)

    def seen(word):
        hits = client.find(word, level=2).resources
        grepped = [match.uri for match in client.grep("viking://", word).matches]
        assert [hit.uri for hit in hits if word in hit.passage.text] == grepped
        return [hit.uri.removeprefix("viking://resources/") for hit in hits if hit.uri.endswith("x.md")], len(grepped)

    monkeypatch.setattr(Static, "embed", held)
    with SyncOpenViking(tmp_path, embedder="static") as client:
        client.write("viking://resources/top/other.md", "Something else entirely.", wait=True)
        client.write("viking://resources/top/a/b/x.md", "A heron wades.")
        assert embedding.wait(60)
        assert seen("heron") == (["top/a/b/x.md"], 1)
        client.mv("viking://resources/top/a", "viking://resources/top/c")
        assert seen("heron") == (["top/c/b/x.md"], 1)
        client.write("viking://resources/top/c/b/x.md", "An otter swims.")
        assert (seen("heron"), seen("otter")) == (([], 0), (["top/c/b/x.md"], 1))
        client.rm("viking://resources/top/c", recursive=True)
        release.set()
        client.wait_processed()
        assert seen("heron") == seen("otter") == ([], 0)
        summaries = [client.overview(uri) for uri in ("viking://", "viking://resources", "viking://resources/top")]
        summaries += [hit.overview for hit in client.find("heron otter", level=1).resources]
        assert not any(word in summary for summary in summaries for word in ("heron", "otter", "x.md"))


def test_an_import_removes_only_what_an_import_to_that_root_put_there(client, root, folder, contents):
    source = folder({"one.md": "one", "two.md": "two"})
    client.add_resource(source / "one.md", parent=root, create_parent=True)
    client.write(f"{root}/mine.md", "mine")
    client.add_resource(source / "two.md", to=root, wait=True)
    assert contents() == {"one/one.md": "one", "two.md": "two", "mine.md": "mine"}


def test_every_uri_that_comes_back_works_unchanged(client, root, tmp_path):
    names = ["Q3 10% off.md", "a%20b.md", "c#?.md", "会议 记录.md"]
    for name in names:
        client.write(f"{root}/{name}", f"walrus {name}")
    with zipfile.ZipFile(tmp_path / "long.zip", "w") as archive:
        archive.writestr("长" * 100 + "a.md", "walrus a")
        archive.writestr("长" * 100 + "b.md", "walrus b")
        archive.writestr("heading.md", "# " + "word " * 100 + "\n\nwalrus")
    client.add_resource(tmp_path / "long.zip", to=root)
    (tmp_path / "lone.md").write_text("walrus lone")
    client.add_resource(tmp_path / "lone.md", parent=root, source_name="n" * 300 + ".md")

    listed = [entry.uri for entry in client.ls(root, recursive=True) if not entry.isDir]
    assert len(listed) == 8 and {f"{root}/{name}" for name in names} < set(listed)
    assert sorted(hit.uri for hit in client.find("walrus", root, level=2).resources) == sorted(listed)
    assert len({client.read(uri) for uri in listed}) == 8
    for uri in listed:
        client.mv(uri, f"{root}/moved")
        client.mv(f"{root}/moved", uri)
        assert client.rm(uri).estimated_deleted_count == 1


def test_names_that_look_alike_stay_apart(client, root, folder, contents):
    files = {
        name: f"text of {name}" for name in ("x/intro.md", "y/intro.md", "plan.md", "plan.txt", "a b.md", "a_b.md")
    }
    for _ in range(2):
        client.add_resource(folder(files), to=root)
        assert contents() == files


def test_every_scope_that_holds_a_file_finds_it(client, root):
    word, memories = "w" + uuid.uuid4().hex, f"viking://user/default/memories/{uuid.uuid4().hex}"
    client.write(f"{memories}/m.md", word)
    client.write(f"{root}/r.md", word, wait=True)

    def found(scope):
        result = client.find(word, scope, level=2)
        hits = result.memories + result.resources
        assert all(hit.uri.startswith(scope) for hit in hits)
        return {hit.uri for hit in hits if hit.passage.text == word}

    for scope in ("", "viking://"):
        assert found(scope) == {f"{memories}/m.md", f"{root}/r.md"}
    for scope in ("viking://user", "viking://user/default", memories, memories + "/", f"{memories}/m.md"):
        assert found(scope) == {f"{memories}/m.md"}
    for scope in ("viking://resources", root, root + "/"):
        assert found(scope) == {f"{root}/r.md"}


def test_a_summary_does_not_take_a_documents_place(client, root, fill):
    fill({"tides/tides.md": "The moon causes the tides.", "bread/bread.md": "Sourdough rises."})
    hits = client.find("tides and the moon", root, limit=2).resources
    assert [hit.uri for hit in hits] == [f"{root}/tides/tides.md", f"{root}/bread/bread.md"]
