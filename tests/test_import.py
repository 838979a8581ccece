"""Importing files, folders, zips and checkouts."""

import gzip
import os
import random
import shutil
import subprocess
import zipfile

import pytest
from samples import endless_pdf, pdf

from viking_ray import SyncOpenViking, limits
from viking_ray.errors import InvalidArgument, NotFound, PermissionDenied
from viking_ray.ingest import sources
from viking_ray.parsing.text import text_of
from viking_ray.requests import Selection

CHINESE = "# 潮汐\n\n潮汐是海水在月球和太阳引力作用下所产生的周期性运动，每天涨落两次。\n"


def zipped(path, files):
    with zipfile.ZipFile(path, "w", zipfile.ZIP_DEFLATED) as archive:
        for name, content in files.items():
            archive.writestr(name, content)
    return path


def test_a_lone_file_gets_a_directory(client, root, folder, contents):
    file = folder({"net.py": "def retry(): ...\n"}) / "net.py"
    with pytest.raises(NotFound):
        client.add_resource(file, parent=root)
    assert client.add_resource(file, target=root).root_uri == f"{root}/net"
    assert client.add_resource(file, parent=root).root_uri == f"{root}/net_1"
    assert list(contents()) == ["net/net.md", "net_1/net.md"]
    assert client.abstract(f"{root}/net") == "Defines retry."


def test_a_checkout_leaves_out_what_git_does(client, root, folder, contents):
    paths = "a.log keep.log secret.txt build/x.md src/build src/secret.txt src/a.tmp src/b.log docs/a.tmp local.md"
    ignores = {
        ".gitignore": "\ufeff*.log\r\n!keep.log\r\n/secret.txt\r\nbuild/\r\n!\r\n",
        "src/.gitignore": "*.tmp\n!b.log",
    }
    checkout = folder(dict.fromkeys(paths.split(), "text") | ignores)
    subprocess.run(["git", "init", "-q", checkout], check=True)
    (checkout / ".git/info/exclude").write_text("local.md")
    listed = subprocess.check_output(["git", "ls-files", "--others", "--exclude-standard"], cwd=checkout, text=True)
    result = client.add_resource(checkout, to=root)
    assert sorted(contents()) == [path for path in listed.split() if ".gitignore" not in path]
    assert {"path": "a.log", "status": "skipped", "reason": "matches .gitignore"} in result.meta.skipped_files


def test_part_of_a_checkout_obeys_the_rules_above_it(client, root, folder, contents):
    checkout = folder({".git/HEAD": "x", ".gitignore": "*.key\nout/", "a/b.key": "x", "a/b.md": "x", "out/c.md": "x"})
    client.add_resource(checkout / "a", to=f"{root}/a")
    client.add_resource(checkout / "out", to=f"{root}/out")
    assert list(contents()) == ["a/b.md", "out/c.md"]


def test_what_is_left_out_is_reported(client, root, folder, contents):
    source = folder(
        {"a.md": "a", "b.txt": "b", "d/c.md": "c", ".env": "x", "empty.md": "", "node_modules/x.js": "x"}
        | {"data.bin": b"\0\0\0\0" + bytes(range(256)), "paper.pdf": "%PDF-1.4\n1 0 obj"}
    )
    (source / "link.md").symlink_to(folder({"outside.md": "outside"}, "other") / "outside.md")
    with pytest.raises(InvalidArgument, match=r"data\.bin"):
        client.add_resource(source, to=root, strict=True)
    meta = client.add_resource(source, to=root, exclude="*.txt", ignore_dirs="d").meta
    assert contents() == {"a.md": "a"}
    assert [file.path for file in meta.unsupported_files + meta.failed_files] == ["data.bin", "paper.pdf"]
    assert {file.path for file in meta.skipped_files} == {".env", "b.txt", "d", "empty.md", "link.md", "node_modules"}


def test_importing_again_follows_the_source_and_spares_the_users_work(client, root, folder, contents):
    source = folder(dict.fromkeys(["keep.md", "edit.md", "gone/a.md", "saved/a.md", "mine.md", "flip"], "old"))
    client.add_resource(source, to=f"{root}/first")
    client.mv(f"{root}/first", to := f"{root}/moved")
    client.mv(f"{to}/saved", f"{to}/archive")
    client.write(f"{to}/mine.md", "edited")
    shutil.rmtree(source)
    meta = client.add_resource(folder({"keep.md": "old", "edit.md": "new", "flip/a.md": "new"}), to=to).meta
    expected = {"keep.md": "old", "edit.md": "new", "flip/a.md": "new", "archive/a.md": "old", "mine.md": "edited"}
    assert contents() == {f"moved/{path}": text for path, text in expected.items()}
    assert [entry.name for entry in client.ls(to) if entry.isDir] == ["archive", "flip"]
    assert (meta.created_count, meta.updated_count, meta.unchanged_count, meta.removed_count) == (1, 1, 1, 2)


def test_a_file_that_fails_keeps_its_earlier_text(client, root, tmp_path, contents):
    client.add_resource(zipped(tmp_path / "a.zip", {"a.md": "old a", "b.md": "old b", "c.md": "old c"}), to=root)
    with zipfile.ZipFile(tmp_path / "a.zip", "w") as archive:
        archive.writestr("a.md", "new a")
        archive.writestr("b.md", "new b")
        archive.writestr("c.md", b"c" * (limits.FILE_BYTES + 1), zipfile.ZIP_DEFLATED)
    (tmp_path / "a.zip").write_bytes((tmp_path / "a.zip").read_bytes().replace(b"new b", b"NEW B"))
    errors = client.add_resource(tmp_path / "a.zip", to=root).errors
    assert "CRC" in errors[0] and "64 MiB" in errors[1]
    with pytest.raises(InvalidArgument, match="Nothing was imported"):
        client.add_resource(zipped(tmp_path / "a.zip", {}), to=root)
    assert contents() == {"a.md": "new a", "b.md": "old b", "c.md": "old c"}


@pytest.mark.parametrize(
    ("text", "encoding"),
    [
        (CHINESE, "gbk"),
        (CHINESE, "utf-16"),
        (CHINESE, "utf-8-sig"),
        ("# Tides\n\nThe moon’s gravity pulls the oceans.\n", "cp1252"),
        ("# Menu\n\nCrème brûlée costs €5 at the café – “good”.\n", "cp1252"),
        ("# Приливы\n\nЛуна притягивает океаны, и вода поднимается.\n", "cp1251"),
    ],
)
def test_files_read_the_same_however_they_were_saved(client, root, folder, find, text, encoding):
    saved = text.replace("\n", "\r\n").encode(encoding)
    client.add_resource(folder({"a.md": saved}), to=root)
    assert (client.read(f"{root}/a.md"), client.download(f"{root}/a.md")) == (text, saved)
    assert find(text.split()[1]) == ["a.md"]


@pytest.mark.parametrize("encoding", ["utf-8", "gbk"])
def test_zips_as_macos_and_windows_make_them(client, root, tmp_path, contents, encoding):
    name = "项目文档\\会议记录和工作计划.md".encode(encoding)
    archive = zipped(tmp_path / "A.ZIP", {"x" * len(name): "text", "__MACOSX/a": "x"})
    archive.write_bytes(archive.read_bytes().replace(b"x" * len(name), name))
    client.add_resource(archive, to=root)
    assert contents() == {"项目文档/会议记录和工作计划.md": "text"}


@pytest.mark.parametrize(
    ("files", "message"),
    [
        ({"ok.md": "x", "../a.md": "x"}, "leads outside"),
        ({"ok.md": "x", "/etc/a.md": "x"}, "leads outside"),
        ({"a": "x", "a/b/c.md": "x"}, "two entries"),
    ],
)
def test_bad_zips_are_refused_whole(client, root, tmp_path, files, message):
    with pytest.raises(InvalidArgument, match=message):
        client.add_resource(zipped(tmp_path / "a.zip", files), to=root)
    with pytest.raises(NotFound):
        client.stat(root)


def test_archive_limits_are_checked_before_anything_is_read(tmp_path, monkeypatch):
    with zipfile.ZipFile(tmp_path / "bomb.zip", "w") as archive:
        for name in "ab":
            archive.writestr(name, "x")
            archive.getinfo(name).file_size = limits.ARCHIVE_BYTES // 2 + limits.MIB
    monkeypatch.setattr(limits, "ARCHIVE_ENTRIES", 2)
    with SyncOpenViking(tmp_path / "store", embedder="static") as client:
        with pytest.raises(InvalidArgument, match="expands to 2050 MiB; the limit is 2048"):
            client.add_resource(tmp_path / "bomb.zip")
        with pytest.raises(InvalidArgument, match="3 entries; the limit is 2"):
            client.add_resource(zipped(tmp_path / "many.zip", dict.fromkeys("abc", "x")))


def test_an_import_is_a_task(client, root, folder):
    added = client.add_resource(folder({"a.md": "a"}), to=root, tags=["k=v"], wait=True)
    task = client.get_task(added.task_id)
    assert (task.status, task.result.root_uri) == ("completed", root)
    assert client.list_tasks(resource_id=root) == [task] == [client.cancel_task(task.task_id)]
    assert client.attrs(f"{root}/a.md").attrs.tags == ["k=v"]
    assert client.check_consistency(root) == {
        "ok": True,
        "expected_count": 2,
        "missing_record_count": 0,
        "missing_records": [],
        "missing_records_truncated": False,
    }


def test_an_import_does_not_overwrite_what_a_user_wrote(client, root, folder, contents):
    client.write(f"{root}/mine.md", "my own")
    source = folder({"mine.md": "theirs", "edited.md": "theirs", "same.md": "theirs"})
    client.add_resource(source, to=root)
    client.write(f"{root}/edited.md", " and mine", mode="append")
    meta = client.add_resource(source, to=root).meta
    assert contents() == {"mine.md": "my own", "edited.md": "theirs and mine", "same.md": "theirs"}
    assert [file.path for file in meta.skipped_files] == ["edited.md"]
    assert [file.path for file in meta.conflict_files] == ["mine.md"]


def test_most_of_a_tree_is_removed_only_on_the_callers_word(client, root, folder, contents):
    source = folder({f"{n}.md": "text" for n in range(20)})
    client.add_resource(source, to=root)
    shutil.rmtree(source)
    shrunk = folder({"0.md": "new"})
    assert "no longer has 19 of its 20 files" in client.add_resource(shrunk, to=root).errors[0]
    assert len(contents()) == 20 and contents()["0.md"] == "new"
    assert client.add_resource(shrunk, to=root, confirm_removal=True).meta.removed_count == 19


def test_nothing_is_removed_after_an_incomplete_listing(configured, folder, monkeypatch):
    client, source = configured(), folder({"a.md": "a", "gone.md": "b", "share/c.md": "c"})
    root = client.add_resource(source).root_uri
    (source / "gone.md").unlink()

    def unmounted(path, scandir=os.scandir):
        return scandir("/no/such/mount" if str(path).endswith("share") else path)

    monkeypatch.setattr(os, "scandir", unmounted)
    assert "cannot be listed" in client.add_resource(source, to=root).errors[0]
    assert len(client.glob("**/*.md", root).matches) == 3


@pytest.mark.parametrize("source", ["http://127.0.0.1:9/a.md", "http://localhost:9/a.git"])
def test_a_url_may_not_reach_this_machine(client, source):
    with pytest.raises(PermissionDenied, match="allow_private_networks"):
        client.add_resource(source)


@pytest.mark.parametrize("seed", range(25))
def test_gitignore_means_what_it_does_to_git(folder, seed):
    chance = random.Random(seed)
    lines = "* !*/ !*.md *.pem !t/ s/** !s/t/ !s/t/k.md s/**/ **/t s/* /a.md t/ !/s s/**/k.pem"
    lines += " *.[[:digit:]] [!a].* [ k?p*"
    files = {
        f"{way}{name}": "x" for way in ("", "s/", "t/", "s/t/", "s/u/t/") for name in ("a.md", "k.md", "k.pem", "b.1")
    }
    rules = {f"{way}.gitignore": "\n".join(chance.sample(lines.split(), 4)) for way in ("", "s/")}
    checkout = folder(files | rules)
    subprocess.run(["git", "init", "-q", checkout], check=True)
    listed = subprocess.check_output(["git", "ls-files", "--others", "--exclude-standard"], cwd=checkout, text=True)
    taken = sources.of_folder(checkout, "", Selection()).items
    assert {item.path for item in taken} == set(listed.split()) - set(rules), rules


def test_bad_documents_fail_alone(configured, folder):
    good = {f"{n}.pdf": pdf([f"Heron number {n}."]) for n in range(10)}
    bad = {"locked.pdf": pdf(["Secret."], password="x"), "cut.pdf": good["0.pdf"][:200], "endless.pdf": endless_pdf()}
    client = configured("ingest.parse_seconds = 3")
    meta = client.add_resource(folder(good | bad)).meta
    reasons = {file.path: file.reason for file in meta.failed_files}
    assert meta.created_count == 10 and set(reasons) == set(bad)
    assert "password" in reasons["locked.pdf"] and "limit of 3 s" in reasons["endless.pdf"]
    later = client.add_resource(folder({"a.pdf": pdf(["Stoats hunt."], ["Otters swim."])}, "later")).root_uri
    assert client.find("otters", later).resources[0].passage.page == 2


def test_each_of_forty_equal_headings_is_found_at_its_lines(client, root, folder):
    text = "".join(f"## Notes\n\nThe word is zq{n}x.\n\n" for n in range(100, 140))
    client.add_resource(folder({"long.md": text}) / "long.md", to=root, wait=True)
    assert client.read(f"{root}/long.md") == text
    passages = [client.find(f"zq{n}x", root).resources[0].passage for n in range(100, 140)]
    assert [(each.start_line, each.end_line) for each in passages] == [(4 * n + 1, 4 * n + 3) for n in range(40)]


def test_a_stray_byte_spoils_only_itself_and_no_archive_is_text():
    assert text_of("Le café est très bon.\n".encode() * 30 + b"caf\xe9").endswith("très bon.\ncaf\ufffd")
    assert text_of(CHINESE.encode() + b"\xff") == CHINESE + "\ufffd"
    assert text_of(gzip.compress(b"hi there")) is text_of(b"\xde\x12\x04\x95\0\0\0\0" + b"a\0\0\0b\0" * 9) is None


def test_files_that_turn_into_lfs_pointers_keep_their_text(client, root, folder, contents):
    client.add_resource(folder({"a.md": "text", "b.md": "text"}), to=root)
    pointer = "version https://git-lfs.github.com/spec/v1\noid sha256:0\nsize 4\n"
    assert "LFS" in client.add_resource(folder({"a.md": pointer}), to=root).meta.skipped_files[0].reason
    assert contents() == {"a.md": "text", "b.md": "text"}
