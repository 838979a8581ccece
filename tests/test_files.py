"""The filesystem: reading, writing, listing and arranging."""

import base64
import hashlib

import pytest

from viking_ray.errors import (
    AlreadyExists,
    Conflict,
    InvalidArgument,
    InvalidURI,
    NotFound,
    PermissionDenied,
    Unimplemented,
)


@pytest.mark.parametrize("text", ["", "no newline", "\ufeffa\r\nb\rc\u2028d\n", "\0", "骆驼\n\n"])
def test_written_text_reads_back_exactly(client, root, text):
    assert client.write(f"{root}/any.name", text, wait=True).written_bytes == len(text.encode())
    assert (client.read(f"{root}/any.name"), client.download(f"{root}/any.name")) == (text, text.encode())


def test_modes(client, root):
    client.write(f"{root}/a.md", "one", "append")
    client.write(f"{root}/a.md", "two", "append")
    with pytest.raises(AlreadyExists) as refusal:
        client.write(f"{root}/a.md", "three", "create")
    assert (client.read(f"{root}/a.md"), refusal.value.details["resource"]) == ("onetwo", f"{root}/a.md")


def test_read_counts_lines_as_grep_does(client, root, fill):
    fill({"a.md": "zero\fstill\none\ntwo"})
    assert client.read(f"{root}/a.md", offset=1, limit=1) == "one\n"
    assert client.read(f"{root}/a.md", offset=2) == "two"
    assert client.grep(root, "two").matches[0].line == 3


def test_a_batch_lands_whole_or_not_at_all(client, root, fill, contents):
    fill({"a.md": "old"})
    operations = [{"uri": f"{root}/b.md", "content": "b"}, {"uri": f"{root}/a.md", "content": "new"}]
    operations[1]["expected_sha256"] = "0" * 64
    with pytest.raises(Conflict):
        client.batch_write(root, operations)
    assert contents() == {"a.md": "old"}
    assert client.batch_write(root, operations, skip_conflicts=True).skipped == [f"{root}/a.md"]
    operations[1]["expected_sha256"] = hashlib.sha256(b"old").hexdigest()
    result = client.batch_write(root, operations)
    assert (result.unchanged, result.updated) == ([f"{root}/b.md"], [f"{root}/a.md"])


def test_bytes_that_are_not_text_are_kept_for_download(client, root):
    image = b"\x89PNG\r\n\x1a\n\0\0\0\rIHDR" + bytes(range(256))
    client.batch_write(root, [{"uri": f"{root}/a.png", "content_base64": base64.b64encode(image).decode()}])
    for refused in (lambda: client.read(f"{root}/a.png"), lambda: client.write(f"{root}/a.png", "x", "append")):
        with pytest.raises(InvalidArgument, match="not text"):
            refused()
    assert client.download(f"{root}/a.png") == image


def test_listings_page_and_say_so(client, root, fill):
    fill({"b.md": "x", "a.md": "x", "z/c.md": "x\nx", ".hidden": "y"})
    assert [entry.name for entry in client.ls(root)] == ["z", "a.md", "b.md"]
    assert [entry.name for entry in client.ls(root, sort_order="desc")] == ["z", "b.md", "a.md"]
    assert [entry.rel_path for entry in client.tree(root)] == ["z", "z/c.md", "a.md", "b.md"]
    for ask, total in [
        (lambda **page: client.ls(root, recursive=True, **page), 4),
        (lambda **page: client.tree(root, **page), 4),
        (lambda **page: client.glob("**/*.md", root, **page), 3),
        (lambda **page: client.grep(root, "x", **page), 4),
    ]:
        pages = [ask(node_limit=2), ask(node_limit=2, offset=2), ask()]
        assert [page.has_more for page in pages] == [True, False, False]
        first, second, whole = (page if isinstance(page, list) else page.matches for page in pages)
        assert first + second == whole and len(whole) == total


@pytest.mark.parametrize(
    ("pattern", "expected"),
    [
        ("*.md", "a.md"),
        ("**/*.md", "a.md d/e/c.md"),
        ("*/*", "d/b.py d/e/"),
        ("d/**", "d/b.py d/e/ d/e/c.md"),
        ("**/", "d/ d/e/"),
        ("**/**/e/*", "d/e/c.md"),
        ("**/?.{py,md}", "a.md d/b.py d/e/c.md"),
        ("**/[ab].*", "a.md d/b.py"),
        ("**/" * 200 + "*a" * 200 + "b", ""),
    ],
)
def test_glob(client, root, fill, pattern, expected):
    fill({"a.md": "x", "d/b.py": "x", "d/e/c.md": "x", "a" * 250: "x"})
    assert client.glob(pattern, root).matches == [f"{root}/{path}" for path in expected.split()]


def test_grep(client, root, fill):
    fill(
        {"a.md": "one\r\nTwo two\r\n\r\nthree\r\n", "d/b.md": "two", "long.md": "x" * 50_000 + "needle" + "y" * 50_000}
    )

    def lines(pattern, **fields):
        return [(m.uri.removeprefix(root), m.line) for m in client.grep(root, pattern, **fields).matches]

    assert lines("two$") == [("/a.md", 2), ("/d/b.md", 1)]
    assert lines("TWO", case_insensitive=True, exclude_uri=f"{root}/d") == [("/a.md", 2)]
    assert lines("^$") == [("/a.md", 3)]
    assert lines(r"one\s+Two") == lines("(x+)+z") == []
    (match,) = client.grep(root, "Two", before_context=5, after_context=1).matches
    assert (match.before_context, match.after_context) == (
        [{"line": 1, "content": "one"}],
        [{"line": 3, "content": ""}],
    )
    assert "needle" in client.grep(root, "needle").matches[0].content
    with pytest.raises(InvalidArgument, match="RE2"):
        client.grep(root, r"(a)\1")


def test_nothing_is_lost_to_a_careless_move(client, root, fill, contents):
    fill(files := {"d/1.md": "1", "e/2.md": "2", "3.md": "3"})
    for source, target, error in [
        ("d", "e", Conflict),
        ("3.md", "e", Conflict),
        ("d", "3.md", Conflict),
        ("d", "d/inner", InvalidArgument),
        ("d", "absent/d", NotFound),
        ("d", "3.md/d", InvalidArgument),
    ]:
        with pytest.raises(error):
            client.mv(f"{root}/{source}", f"{root}/{target}")
    for builtin in ("viking://", "viking://resources", "viking://user"):
        with pytest.raises(InvalidArgument):
            client.rm(builtin, recursive=True)
    assert contents() == files


def test_summaries(client, root, fill):
    fill(
        {
            "README.md": "# Harbour\n\nTools for planning a crossing. They need a tide table.\n\n## Install\n",
            "tides/table.py": '"""Predicts high water."""\n\ndef next_high_water(port): ...\n',
        }
    )
    assert client.abstract(root) == client.abstract(f"{root}/README.md") == "Harbour: Tools for planning a crossing."
    assert "## Entry points\n\nREADME.md" in client.overview(root)
    assert "- tides/: Predicts high water." in client.overview(root)
    assert "Covers: next_high_water" in client.overview(f"{root}/tides")
    assert client.read(f"{root}/.abstract.md").endswith("---\n\nHarbour: Tools for planning a crossing.\n")
    assert [entry.name for entry in client.ls(root, show_all_hidden=True)][-2:] == [".abstract.md", ".overview.md"]
    with pytest.raises(InvalidArgument, match="summary"):
        client.write(f"{root}/.abstract.md", "mine")


def test_an_acl_is_refused_rather_than_ignored(client, root):
    with pytest.raises(Unimplemented, match="no ACLs"):
        client.write(f"{root}/a.md", "one", acl={"acl_mode": "restricted"})


def test_tags_survive_a_rewrite_and_a_move(client, root):
    client.write(f"{root}/a.md", "one", tags=["j=1", "k=1"])
    client.write(f"{root}/a.md", "two")
    client.mv(f"{root}/a.md", f"{root}/b.md")
    client.set_tags(root, ["k=2"], mode="append", recursive=True)
    assert client.attrs(f"{root}/b.md").attrs.tags == ["j=1", "k=2"]
    assert client.read(client.stat(f"{root}/b.md").id) == "two"


@pytest.mark.parametrize(
    ("given", "canonical"),
    [
        ("~/memories/a.md", "user/default/memories/a.md"),
        ("user/peers/p/memories/a.md", "user/default/peers/p/memories/a.md"),
        ("agent/memories/a.md", "user/default/agent/memories/a.md"),
        ("agent/0123456789ab/memories/a.md", "user/default/agent/memories/a.md"),
        ("agent/default/skills/s/a.md", "agent/skills/s/a.md"),
    ],
)
def test_short_uris_mean_the_caller(client, given, canonical):
    assert client.write(f"viking://{given}", "text").uri == f"viking://{canonical}"


@pytest.mark.parametrize(
    ("uri", "error"),
    [
        ("resources/a.md", InvalidURI),
        ("viking://nowhere/a.md", InvalidURI),
        ("viking://resources/a\n.md", InvalidURI),
        ("viking://resources/" + "n" * 256, InvalidURI),
        ("viking://resources" + "/d" * 64, InvalidURI),
        ("viking://resources/../user/a.md", PermissionDenied),
        ("viking://user/other/a.md", PermissionDenied),
        ("viking://system/a.md", PermissionDenied),
        ("viking://~/skills", InvalidArgument),
        ("viking://", InvalidArgument),
    ],
)
def test_unusable_uris(client, uri, error):
    with pytest.raises(error):
        client.write(uri, "text")
