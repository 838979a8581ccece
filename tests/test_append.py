"""Appends and edits work on a file's original bytes, and an append costs what it adds."""

import asyncio
import base64
import codecs
import hashlib
import random
import threading

import pytest
import samples
import storage
from hypothesis import given, settings
from hypothesis import strategies as st

from viking_ray import SyncOpenViking
from viking_ray.agents.tools import Tools
from viking_ray.catalog import appending
from viking_ray.errors import InvalidArgument
from viking_ray.parsing.document import Document
from viking_ray.store import tree
from viking_ray.store.objects import Objects
from viking_ray.upkeep import checking, copying

URI = storage.URI
PATH = ("resources", "a.md")
GERMAN = "Größere Änderungen müssen geprüft werden, bevor sie für alle gültig sind.\n"
CHINESE = "灯塔的看守人每天晚上都会点亮灯光，为海上的船只指引方向。\n"
SAVED_TEXTS = {
    "crlf": (b"", "utf-8", GERMAN.replace("\n", "\r\n")),
    "utf-8 with a mark": (codecs.BOM_UTF8, "utf-8", GERMAN),
    "utf-16-le": (codecs.BOM_UTF16_LE, "utf-16-le", CHINESE.replace("\n", "\r\n")),
    "utf-16-be": (codecs.BOM_UTF16_BE, "utf-16-be", GERMAN),
    "gbk": (b"", "gbk", CHINESE),
    "windows-1252": (b"", "cp1252", GERMAN),
}


@pytest.fixture
def short_erase_waits(monkeypatch):
    monkeypatch.setattr("viking_ray.store.floors.TRUST_SECONDS", 0.02)
    monkeypatch.setattr("viking_ray.store.floors.ERASE_SECONDS", 0.03)


def generate_lines(line_count, seed=1):
    generator = random.Random(seed)
    return [" ".join(generator.randbytes(4).hex() for _ in range(30)) + "\n" for _ in range(line_count)]


def edit_file(client, uri, old_string, new_string, replace_all=False):
    """Runs the MCP tool on `client`."""

    async def call_operation(operation, fields):
        return getattr(client, operation)(**fields)

    arguments = {"uri": uri, "old_string": old_string, "new_string": new_string, "replace_all": replace_all}
    return asyncio.run(Tools(call_operation).run("edit", arguments))


def build_base64_operation(uri, content, **fields):
    return {"uri": uri, "content_base64": base64.b64encode(content).decode(), **fields}


def get_stored_size(directory):
    return sum(map(len, storage.files_in(directory).values()))


@pytest.mark.parametrize("line_count", [5, 200])
@pytest.mark.parametrize("saved_as", SAVED_TEXTS)
def test_append_keeps_the_original_and_its_encoding(client, root, folder, saved_as, line_count):
    mark, encoding, line = SAVED_TEXTS[saved_as]
    client.add_resource(folder({"a.txt": mark + (line * line_count).encode(encoding)}), to=root)
    for _ in range(2):
        client.write(f"{root}/a.txt", line, "append")
    expected = line * (line_count + 2)
    assert client.download(f"{root}/a.txt") == mark + expected.encode(encoding)
    assert client.read(f"{root}/a.txt") == expected.replace("\r\n", "\n")


def test_append_refuses_a_character_that_the_encoding_lacks(client, root, folder):
    original = (GERMAN * 5).encode("cp1252")
    client.add_resource(folder({"a.txt": original}), to=root)
    with pytest.raises(InvalidArgument, match="has no '灯'"):
        client.write(f"{root}/a.txt", CHINESE, "append")
    assert client.download(f"{root}/a.txt") == original


def test_append_extends_the_bytes_of_a_converted_table(client, root, folder):
    client.add_resource(folder({"a.csv": "id,name\r\n1,Ann\r\n"}), to=root)
    client.write(f"{root}/a.csv", "2,Bob\r\n", "append")
    assert client.download(f"{root}/a.csv") == b"id,name\r\n1,Ann\r\n2,Bob\r\n"
    assert client.read(f"{root}/a.csv") == "id,name\n1,Ann\n2,Bob\n"


def test_append_and_edit_refuse_a_binary_file(client, root, folder):
    documents = {
        "a.xlsx": samples.workbook(tides=[["port", "height"], ["Leith", 5]]),
        "a.docx": samples.word("High water at Leith."),
        "a.pdf": samples.pdf(["High water at Leith."]),
    }
    client.add_resource(folder(documents), to=root)
    for name, content in documents.items():
        for suffix in ({"content": "more"}, {"content_base64": base64.b64encode(b"more").decode()}):
            with pytest.raises(InvalidArgument, match="binary file"):
                client.batch_write(root, [{"uri": f"{root}/{name}", "mode": "append", **suffix}])
        with pytest.raises(InvalidArgument, match="binary file"):
            edit_file(client, f"{root}/{name}", "Leith", "Oban")
        assert client.download(f"{root}/{name}") == content
        assert "Leith" in client.read(f"{root}/{name}")


@pytest.mark.parametrize("saved_as", SAVED_TEXTS)
def test_edit_changes_no_other_byte(client, root, folder, saved_as):
    mark, encoding, line = SAVED_TEXTS[saved_as]
    line_ending = "\r\n" if "\r" in line else "\n"

    def encode_file(middle):
        return mark + (line * 5 + middle.replace("\n", line_ending) + line).encode(encoding)

    client.add_resource(folder({"a.txt": encode_file("one\ntwo\n")}), to=root)
    edit_file(client, f"{root}/a.txt", "one\ntwo", "1\n\\2\n3")
    assert client.download(f"{root}/a.txt") == encode_file("1\n\\2\n3\n")


def test_edit_keeps_a_stray_byte(client, root, folder):
    content = (GERMAN * 5).encode() + b"old \xff"
    client.add_resource(folder({"a.txt": content}), to=root)
    edit_file(client, f"{root}/a.txt", "old", "new")
    assert client.download(f"{root}/a.txt") == content.replace(b"old", b"new")


@pytest.mark.parametrize(
    ("original", "old_string", "new_string", "expected"),
    [
        (b"a\r\nb\r\n", "\r", "", b"a\nb\n"),
        (b"a\r\nb\r\n", "\r\n", "\n", b"a\nb\n"),
        (b"a\nb\n", "\n", "\r\n", b"a\r\nb\r\n"),
        (b"a\r\nb\r\nc\r\nd\ne", "d\ne", "D\nE", b"a\r\nb\r\nc\r\nD\nE"),
        (b"50%\r100%\nb\nc\n", "b", "1\n2", b"50%\r100%\n1\n2\nc\n"),
    ],
)
def test_edit_changes_only_the_line_endings_that_it_names(
    client, root, folder, original, old_string, new_string, expected
):
    client.add_resource(folder({"a.txt": original}), to=root)
    edit_file(client, f"{root}/a.txt", old_string, new_string, replace_all=True)
    assert client.download(f"{root}/a.txt") == expected


@pytest.mark.parametrize("text", ["old\r\nline\r\n", "old\0with\0nulls\0", "%PDF- starts every old PDF"])
def test_edit_keeps_a_written_text_as_it_was_written(client, root, text):
    client.write(f"{root}/a.txt", text)
    edit_file(client, f"{root}/a.txt", "old", "new")
    assert client.read(f"{root}/a.txt") == text.replace("old", "new")


@pytest.mark.parametrize(
    ("encoding", "text", "addition"),
    [
        ("cp1251", "Привет, мир, как дела\n", "ok\n" * 200),
        ("cp1252", "Voilà, très bien à Genève\n", "è ì ò ù\n"),
        ("cp1252", "id,name\n1,José\n", "2,Søren Åberg\n"),
    ],
    ids=["detected as cp1250 afterwards", "detected as cp1255 afterwards", "detected as cp1250 at first"],
)
def test_encoding_stays_when_its_detection_changes(client, root, folder, encoding, text, addition):
    client.add_resource(folder(dict.fromkeys(["appended.txt", "edited.txt"], f"{text}END".encode(encoding))), to=root)
    for suffix in (addition, text):
        client.write(f"{root}/appended.txt", suffix, "append")
        edit_file(client, f"{root}/edited.txt", "END", f"{suffix}END")
    for name, expected in (("appended", f"{text}END{addition}{text}"), ("edited", f"{text}{addition}{text}END")):
        assert client.read(f"{root}/{name}.txt") == expected
        assert client.download(f"{root}/{name}.txt") == expected.encode(encoding)


def test_encoding_of_written_bytes_is_honoured_or_refused(client, root):
    uri, content = f"{root}/a.txt", "да".encode("koi8-r")
    client.batch_write(root, [build_base64_operation(uri, content, encoding="koi8-r")])
    for fields in ({"encoding": "unicode-escape"}, {"encoding": "nope"}, {"encoding": "cp1251", "mode": "append"}):
        with pytest.raises(InvalidArgument, match="encoding"):
            client.batch_write(root, [build_base64_operation(uri, content, **fields)])
    assert client.read(uri) == "да"
    skill = build_base64_operation("viking://agent/skills/x/a.md", "a hidden text".encode("cp037"), encoding="cp037")
    with pytest.raises(InvalidArgument, match="not recognised as cp037"):
        client.batch_write("viking://agent/skills", [skill])


def test_appended_bytes_cannot_make_a_text_unreadable(client, root):
    uri = f"{root}/a.txt"
    client.write(uri, "Größe ")
    with pytest.raises(InvalidArgument, match="is not text"):
        client.batch_write(root, [build_base64_operation(uri, b"\xff\0\1\2\0" * 9, mode="append")])
    client.batch_write(root, [build_base64_operation(uri, b"\xe9", mode="append")])
    assert client.read(uri) == "Größe \ufffd"


def test_file_never_shares_a_key_with_an_appended_part(client, root):
    client.write(f"{root}/log.md", "word " * 1000)
    client.write(f"{root}/log.md", "1\n", "append")
    client.write(f"{root}/path.txt", "part/1\n")
    assert client.read(f"{root}/path.txt") == "part/1\n"


def test_appended_text_is_found_at_its_line(client, root):
    uri = f"{root}/log.md"
    client.write(uri, "".join(generate_lines(40)), wait=True)
    client.batch_write(root, [{"uri": uri, "mode": "append", "content": part} for part in ("\n# Birds\nThe her", "on")])
    client.write(uri, " nests by the river.\n\n# Rest\n", "append")
    for line in generate_lines(10, seed=2):
        client.write(uri, line, "append")
    client.wait_processed()
    for query in ("heron", "a wading bird beside a stream"):
        passage = client.find(query, target_uri=root, level=2).resources[0].passage
        assert (passage.start_line, passage.text) == (42, "# Birds\nThe heron nests by the river.")
    assert [match.line for match in client.grep(root, "heron").matches] == [43]
    assert client.check_consistency(root).ok
    client.write(uri, "end", "append", expected_sha256=hashlib.sha256(client.download(uri)).hexdigest())


@settings(max_examples=25)
@given(
    st.lists(st.lists(st.sampled_from(["é灯 ", "word ", "\n", "\n\n", "# H\n", "x" * 700]), max_size=30), max_size=8)
)
def test_passages_cover_the_text_however_it_was_appended(tmp_path_factory, pieces):
    account = storage.opened(tmp_path_factory.mktemp("store"))
    text = "start " * 700
    storage.write(account, text)
    for piece in pieces:
        text += "".join(piece)
        storage.write(account, "".join(piece), "append")
    encoded = text.encode()
    file = tree.get(account.state.root, PATH)
    assert storage.read(account) == text
    assert (file.content, file.size) == (hashlib.sha256(encoded).digest(), len(encoded))
    document = Document.decode(account.read(account.state, file.document))
    spans = document.spans.tolist()
    assert len(spans) == file.passages
    assert b"".join(b"".join(encoded[start:end].split()) for start, end, _, _ in spans) == b"".join(encoded.split())
    for start, end, first_line, last_line in spans:
        assert (first_line, last_line) == (encoded.count(b"\n", 0, start) + 1, encoded.count(b"\n", 0, end) + 1)
    expected = Document.of(encoded, document.spans)
    for column in ("sizes", "terms", "counts"):
        assert getattr(document, column).tolist() == getattr(expected, column).tolist()


def test_append_to_a_large_file_stores_and_embeds_only_its_end(configured, provider, tmp_path):
    client = configured(provider.section("embedding"))
    client.write(URI, "".join(generate_lines(2000)), wait=True)
    size_before = get_stored_size(tmp_path / "store")
    provider.calls.clear()
    lines = generate_lines(20, seed=2)
    for line in lines:
        client.write(URI, line, "append", wait=True)
    assert sum(len(text) for texts in provider.inputs for text in texts) < len(lines) * 2000
    assert get_stored_size(tmp_path / "store") - size_before < len(lines) * 6000 < size_before / 4


def test_vectors_that_arrive_after_the_next_append_are_reused(configured, provider):
    client = configured(provider.section("embedding"))
    entered, released = threading.Event(), threading.Event()

    def block_embedder(route, body):
        if any("marker" in text for text in body["input"][1:]):
            entered.set()
            released.wait(60)

    provider.fault = block_embedder
    client.write(URI, "".join("marker " + line for line in generate_lines(60)))
    assert entered.wait(60)
    for _ in range(3):
        client.write(URI, "more\n", "append")
    released.set()
    client.wait_processed()
    provider.calls.clear()
    client.write(URI, "last\n", "append", wait=True)
    assert sum("marker" in text for texts in provider.inputs for text in texts) == 1


def test_appended_file_survives_vacuum_and_backup_and_is_erased(tmp_path, short_erase_waits):
    lines = generate_lines(60)
    store = tmp_path / "store"
    with SyncOpenViking(store, embedder="static") as client:
        for line in lines[:50]:
            client.write(URI, line, "append", wait=True)
    account = storage.opened(store)
    assert account.state.blobs.get_composite(tree.get(account.state.root, PATH).content)
    for line in lines[50:]:
        storage.upkeep(account).vacuum()
        appending._cursors.clear()  # As in another process.
        storage.write(account, line, "append")
    copying.copy(account.objects, Objects(str(tmp_path / "backup")))
    for directory in (store, tmp_path / "backup"):
        assert checking.check(Objects(str(directory)), "default") == (1, [])
        with SyncOpenViking(directory, embedder="static") as client:
            client.wait_processed()
            assert client.read(URI) == "".join(lines)
            assert lines[55].strip() in client.find(lines[55], level=2).resources[0].passage.text
    storage.remove(account)
    storage.upkeep(account).vacuum()
    assert not any(storage.holds(store, line) for line in lines[::10])
    assert list(account.look().blobs.iterate_composites()) == []
