"""Importing to a root again: removals, conflicts, renames and tracked files, in process and over HTTP."""

import io
import shutil
import subprocess
import uuid

import pytest
from conftest import COMMAND, eventually
from msgspec.structs import replace
from test_git import forge, git
from test_safe_imports import KEY

from viking_ray import SyncOpenViking
from viking_ray.catalog.renames import find_renames
from viking_ray.errors import FailedPrecondition, InvalidArgument, NotFound
from viking_ray.identity import Identity
from viking_ray.store import tree, uploads
from viking_ray.store.account import Account
from viking_ray.store.objects import Objects
from viking_ray.store.records import PutDirectory
from viking_ray.store.tree import File


@pytest.fixture(scope="module")
def http_client(gateway):
    return gateway.account("reimport", "user")[0]


@pytest.fixture(scope="module", params=["embedded", "http"])
def client(request, tmp_path_factory):
    if request.param == "http":
        yield request.getfixturevalue("http_client")
    else:
        with SyncOpenViking(tmp_path_factory.mktemp("store"), embedder="static") as embedded_client:
            yield embedded_client


def make_files(prefix, count):
    return {f"{prefix}{index}.md": f"Text of {prefix}{index}." for index in range(count)}


def list_paths(client, root):
    entries = client.tree(root, level_limit=64, show_all_hidden=True)
    return sorted(e.rel_path for e in entries if not e.isDir and not e.uri.endswith((".abstract.md", ".overview.md")))


def get_paths(files):
    return sorted(file.path for file in files)


def get_tags(client, uri):
    return client.attrs(uri).attrs.tags


def commit_all(directory):
    git("init", "-q", directory)
    git("-C", directory, "add", "--force", "--all")
    git("-C", directory, "commit", "-q", "-m", "Update")


def upload_zip(gateway, client, directory, **fields):
    """Upload as OpenViking's client does: a zip of the whole directory under a random name."""
    archive_path = shutil.make_archive(str(directory.parent / uuid.uuid4().hex), "zip", directory)
    with open(archive_path, "rb") as archive:
        reply = gateway.http.post("resources/temp_upload", files={"file": archive}, headers={"X-API-Key": client.key})
    return client.add_resource("", temp_file_id=reply.json()["result"]["temp_file_id"], **fields)


@pytest.mark.parametrize("other_files", [{"new.md": "New."}, {"a.md": "Overwritten.", "b.md": "B."}])
def test_other_source_needs_confirmation(client, root, folder, contents, other_files):
    client.add_resource(folder({"a.md": "A.", "b.md": "B."}), to=root)
    for _ in range(2):
        with pytest.raises(FailedPrecondition, match="confirm_removal"):
            client.add_resource(folder(other_files, "other"), to=root)
    assert contents() == {"a.md": "A.", "b.md": "B."}
    client.add_resource(folder(other_files, "other"), to=root, confirm_removal=True)
    assert contents() == other_files


def test_other_source_with_every_file_needs_no_confirmation(client, root, folder):
    client.add_resource(folder({"a.md": "A."}), to=root)
    assert client.add_resource(folder({"a.md": "A.", "b.md": "B."}, "moved"), to=root).meta.created_count == 1


def test_lone_file_is_not_the_directory_of_the_same_stem(client, root, folder):
    client.add_resource(folder({"a.md": "A."}, "notes"), to=root)
    with pytest.raises(FailedPrecondition):
        client.add_resource(folder({"notes.md": "Notes."}) / "notes.md", to=root)


def test_filters_apply_to_a_lone_file(client, root, folder):
    path = folder({"notes.txt": "Notes."}) / "notes.txt"
    for options in ({"exclude": "*.txt"}, {"include": "*.md"}):
        with pytest.raises(InvalidArgument, match="excluded, or not included"):
            client.add_resource(path, to=root, **options)
    assert client.add_resource(path, to=root, include="*.txt").context_count == 1
    with pytest.raises(InvalidArgument, match="parent and target"):
        client.add_resource(path, parent=root, target=f"{root}/other")


def test_same_source_name_is_one_source(client, root, folder):
    client.add_resource(folder({"a.md": "A.", "b.md": "B."}, "first"), to=root, source_name="docs")
    result = client.add_resource(folder({"a.md": "New."}, "second"), to=root, source_name="docs")
    assert (result.errors, get_paths(result.meta.removed_files)) == ([], ["b.md"])


def test_uploads_of_another_client(gateway, http_client, root, folder):
    source = folder({"a.md": "A.", "b.sql": "select 1;", ".ci/c.yml": "on: push", ".gitignore": "*.sql"})
    commit_all(source)
    folder({"untracked.sql": "select 2;"})
    upload_zip(gateway, http_client, source, to=root, source_name="source")
    assert list_paths(http_client, root) == [".ci/c.yml", "a.md", "b.sql"]
    (source / "a.md").unlink()
    with pytest.raises(FailedPrecondition):
        upload_zip(gateway, http_client, source, to=root, source_name="other")
    assert upload_zip(gateway, http_client, source, to=root, source_name="source").meta.removed_count == 1
    (source / "b.sql").unlink()
    assert http_client.add_resource(source, to=root).meta.removed_count == 1
    with pytest.raises(InvalidArgument, match="upload has no ref"):
        upload_zip(gateway, http_client, source, to=root, ref="main")


def test_root_without_stored_upload_name(gateway, http_client, root, folder):
    source = folder({"a.md": "A.", "b.md": "B."})
    http_client.add_resource(source, to=root)
    account, path = Account(Objects(str(gateway.data)), "reimport"), tuple(root.split("/")[2:])
    imported = replace(tree.get(account.look().root, path).imported, upload_name="")
    account.commit(uuid.uuid4().hex, lambda draft: draft.do(PutDirectory(path, imported=imported)))
    with pytest.raises(FailedPrecondition, match="unknown name"):
        http_client.add_resource(folder({"c.md": "C."}, "other"), to=root)
    (source / "b.md").unlink()
    assert http_client.add_resource(source, to=root).meta.removed_count == 1


@pytest.mark.parametrize(
    ("options", "new_files"),
    [
        ({"include": "c.py"}, {}),
        ({"exclude": "d/"}, {}),
        ({"ignore_dirs": "d"}, {}),
        ({}, {".gitignore": "a.py"}),
        ({}, {"d/pyvenv.cfg": "home = /usr"}),
    ],
)
def test_narrower_filter_needs_confirmation(client, root, folder, options, new_files):
    client.add_resource(folder({"d/a.py": "a = 1", "c.py": "c = 1"}), to=root)
    for _ in range(2):
        result = client.add_resource(folder(new_files), to=root, **options)
        assert "confirm_removal" in result.errors[0] and get_paths(result.meta.kept_files) == ["d/a.py"]
    assert list_paths(client, root) == ["c.py", "d/a.py"] and client.attrs(root).attrs.kept_count == 1
    result = client.add_resource(folder({}), to=root, confirm_removal=True, **options)
    assert (result.errors, get_paths(result.meta.removed_files)) == ([], ["d/a.py"])
    assert "d/a.py" not in get_paths(result.meta.skipped_files) and "kept_count" not in client.attrs(root).attrs


@pytest.mark.parametrize(("file_count", "kept_count"), [(10, 0), (11, 11)])
def test_vanished_directory_of_over_ten_files_needs_confirmation(client, root, folder, file_count, kept_count):
    source = folder(make_files("top", 20) | make_files("a/mount/", file_count) | {"a/b.md": "B."})
    client.add_resource(source, to=root)
    shutil.rmtree(source / "a/mount")
    (source / "a/mount").mkdir()
    (source / "top0.md").unlink()
    result = client.add_resource(source, to=root)
    assert (result.meta.kept_count, result.meta.removed_count) == (kept_count, file_count + 1 - kept_count)
    assert bool(result.errors) == bool(kept_count)
    assert client.add_resource(source, to=root, confirm_removal=True).meta.removed_count == kept_count


def test_kept_majority_stays_after_new_files_outnumber_it(client, root, folder):
    source = folder(make_files("old", 12))
    client.add_resource(source, to=root)
    shutil.rmtree(source)
    for _ in range(2):
        assert client.add_resource(folder(make_files("new", 20)), to=root).meta.kept_count == 12


def test_committed_deletion_needs_no_confirmation(client, root, folder):
    source = folder(make_files("docs/old/", 12) | {"docs/a.md": "A.", "b.md": "B."})
    commit_all(source)
    folder(make_files("docs/untracked/", 11))
    client.add_resource(source / "docs", to=root)
    shutil.rmtree(source / "docs/old")
    shutil.rmtree(source / "docs/untracked")
    assert client.add_resource(source / "docs", to=root).meta.kept_count == 23
    commit_all(source)
    meta = client.add_resource(source / "docs", to=root).meta
    assert (meta.removed_count, meta.kept_count) == (12, 11)
    assert client.attrs(root).attrs.commit == git("-C", source, "rev-parse", "HEAD")


def test_kept_directory_stays_after_a_new_file_appears_in_it(client, root, folder):
    source = folder(make_files("top", 20) | make_files("mount/", 12))
    client.add_resource(source, to=root)
    shutil.rmtree(source / "mount")
    for new_files in ({}, {"mount/new.md": "New."}, {}):
        assert client.add_resource(folder(new_files), to=root).meta.kept_count == 12
    meta = client.add_resource(folder(make_files("mount/", 11)), to=root).meta
    assert (meta.kept_count, get_paths(meta.removed_files)) == (0, ["mount/11.md"])


def test_kept_directory_stays_after_a_pack_is_restored(client, root, folder, tmp_path):
    source = folder(make_files("top", 20) | make_files("mount/", 12))
    client.add_resource(source, to=f"{root}/docs")
    shutil.rmtree(source / "mount")
    client.add_resource(source, to=f"{root}/docs")
    pack_path = client.export_ovpack(f"{root}/docs", str(tmp_path / "docs.ovpack"))
    client.import_ovpack(pack_path, f"{root}/restored")
    assert client.add_resource(folder({"mount/new.md": "New."}), to=f"{root}/restored/docs").meta.kept_count == 12


def test_edited_file_counts_towards_a_vanished_directory(client, root, folder):
    source = folder(make_files("top", 20) | make_files("mount/", 11))
    client.add_resource(source, to=root)
    client.write(f"{root}/mount/0.md", "Edited.")
    shutil.rmtree(source / "mount")
    meta = client.add_resource(source, to=root).meta
    assert (meta.removed_count, meta.kept_count, meta.conflict_count) == (0, 10, 1)


def test_deletion_on_a_diverged_branch_needs_no_confirmation(client, root, folder):
    source = folder(make_files("top", 20) | make_files("old/", 12))
    commit_all(source)
    git("-C", source, "branch", "other")
    commit_all(folder({"top0.md": "Edited."}))
    client.add_resource(source, to=root)
    git("-C", source, "checkout", "-q", "other")
    shutil.rmtree(source / "old")
    commit_all(source)
    assert client.add_resource(source, to=root).meta.removed_count == 12


def test_deletion_of_files_committed_after_the_import(client, root, folder):
    source = folder(make_files("docs/top", 30) | make_files("docs/restored/", 11))
    commit_all(source)
    client.add_resource(folder(make_files("docs/drafts/", 12)) / "docs", to=root)
    shutil.rmtree(source / "docs/restored")
    commit_all(source)
    shutil.rmtree(source / "docs/drafts")
    commit_all(folder(make_files("docs/restored/", 11)))
    shutil.rmtree(source / "docs/restored")
    meta = client.add_resource(source / "docs", to=root).meta
    assert (meta.removed_count, meta.kept_count) == (12, 11)


def test_tags_and_relations_follow_a_committed_rename_with_an_edit(client, root, folder):
    text = "".join(f"Line {index}.\n" for index in range(50))
    source = folder({"docs/a.md": text, "docs/b.md": "B."})
    commit_all(source)
    client.add_resource(source / "docs", to=root)
    client.set_tags(f"{root}/a.md", ["team=billing"])
    client.link(f"{root}/b.md", [f"{root}/a.md"])
    (source / "docs/a.md").unlink()
    commit_all(folder({"docs/c.md": text + "More."}))
    client.add_resource(source / "docs", to=root)
    assert (client.read(f"{root}/c.md"), get_tags(client, f"{root}/c.md")) == (text + "More.", ["team=billing"])
    assert [relation.uri for relation in client.relations(f"{root}/b.md")] == [f"{root}/c.md"]


def test_rename_over_a_tagged_file_leaves_one_value_per_key(client, root, folder):
    source = folder({"a.md": "A.", "b.md": "B."})
    client.add_resource(source, to=root)
    client.set_tags(f"{root}/a.md", ["team=a"])
    client.set_tags(f"{root}/b.md", ["team=b", "kind=note"])
    (source / "a.md").rename(source / "b.md")
    client.add_resource(source, to=root)
    assert sorted(get_tags(client, f"{root}/b.md")) == ["kind=note", "team=a"]


def test_include_selects_hidden_directory_inside_a_named_one(client, root, folder):
    paths = [".config/.app/a.yml", ".config/.git/config", ".other/b.yml"]
    client.add_resource(folder(dict.fromkeys(paths, "text")), to=root, include=".config/**")
    assert list_paths(client, root) == paths[:1]


def test_git_url(configured, folder):
    client, root = configured("allow_private_networks = true"), "viking://resources/repository"
    source = folder(
        make_files("old/", 12) | {"a.sql": "select 1;", ".ci/b.yml": "b: 1", ".gitignore": "*.sql"}, "tides"
    )
    commit_all(source)
    git("clone", "-q", "--bare", source, source.with_suffix(".git"))
    with forge(source.with_suffix(".git")) as site:
        url = f"http://me:s3cr3t%2Ft0ken@{site.host}/tides.git"
        assert client.add_resource(url, to=root).meta.created_count == 14
        shutil.rmtree(source / "old")
        commit_all(source)
        git("-C", source, "push", "-q", source.with_suffix(".git"), "HEAD")
        meta = client.add_resource(f"git+{url}/", to=root, exclude="*.sql").meta
    assert (meta.removed_count, get_paths(meta.kept_files)) == (12, ["a.sql"])
    assert list_paths(client, root) == [".ci/b.yml", "a.sql"]


def test_other_ref_keeps_most_files_unless_a_commit_deleted_them(configured, folder):
    client, source = configured(), folder(make_files("old", 12) | {"a.md": "A."})
    commit_all(source)
    git("-C", source, "tag", "first")
    git("-C", source, "rm", "-q", "old*")
    commit_all(source)
    git("-C", source, "tag", "second")
    git("-C", source, "checkout", "-q", "--orphan", "unrelated")
    commit_all(folder(make_files("page", 20)))
    root = client.add_resource(source, ref="first").root_uri
    assert client.add_resource(source, to=root, ref="second").meta.removed_count == 12
    client.add_resource(source, to=root, ref="first")
    for _ in range(2):
        assert client.add_resource(source, to=root, ref="unrelated").meta.kept_count == 12


def test_emptied_files_count_as_missing(client, root, folder):
    files = make_files("note", 12)
    client.add_resource(folder(files), to=root)
    assert client.add_resource(folder(dict.fromkeys(files, "")), to=root).meta.kept_count == 12
    assert client.add_resource(folder(files | {"note0.md": ""}), to=root).meta.removed_count == 1


def test_tracked_files_are_imported(client, root, folder):
    expected = [".editorconfig", ".github/workflows/ci.yml", "build/keep.md", "schema.sql"]
    skipped = {".gitignore": "*.sql\nbuild/", ".gitattributes": "* text", ".env": "A=1", ".github/deploy": KEY}
    skipped |= {".npmrc": "_authToken=abc", ".aws/credentials": "[default]"}
    source = folder(dict.fromkeys(expected, "heron") | skipped)
    commit_all(source)
    folder(dict.fromkeys(["build/output.md", "dump.sql", ".github/draft.md", ".idea/a.xml"], "untracked"))
    client.add_resource(source, to=f"{root}/checkout")
    assert list_paths(client, f"{root}/checkout") == expected
    assert len(client.find("heron", f"{root}/checkout", level=2).resources) == len(expected)
    shutil.copytree(source, folder({"notes.md": "Notes."}, "workspace") / "nested")
    client.add_resource(source.parent / "workspace", to=f"{root}/workspace")
    assert list_paths(client, f"{root}/workspace/nested") == expected


@pytest.mark.parametrize(
    ("include", "expected"),
    [
        (".config/**", [".config/app/a.yml"]),
        (".config", [".config/app/a.yml", "d/.config/b.yml"]),
        ("d/.notes.md,.env,.git/**,c.yml", ["c.yml", "d/.notes.md"]),
        ("*.yml", ["c.yml", "d/.lint.yml"]),
        ("**", ["c.yml"]),
    ],
)
def test_include_selects_hidden_files(client, root, folder, include, expected):
    paths = [".config/app/a.yml", "d/.config/b.yml", "c.yml", "d/.lint.yml", "d/.notes.md", ".env", ".git/config"]
    client.add_resource(folder(dict.fromkeys(paths, "text")), to=root, include=include)
    assert list_paths(client, root) == expected


@pytest.mark.parametrize(("source_path", "other_files"), [("", {"b.md": "B."}), ("", {}), ("a.md", {})])
def test_file_that_now_holds_a_private_key_is_removed(client, root, folder, source_path, other_files):
    source = folder({"a.md": "Old text."} | other_files) / source_path
    client.add_resource(source, to=root)
    folder({"a.md": KEY})
    [removed] = client.add_resource(source, to=root).meta.removed_files
    assert (removed.path, removed.reason) == ("a.md", "holds a private key")
    assert list_paths(client, root) == list(other_files)


def test_edit_and_source_change_conflict(client, root, folder, contents):
    source = folder({"both.md": "Old.", "edited.md": "Same.", "deleted.md": "Gone."})
    client.add_resource(source, to=root)
    for name in ("both.md", "edited.md", "deleted.md"):
        client.write(f"{root}/{name}", "First edit.")
        client.write(f"{root}/{name}", " Second edit.", mode="append")
    assert client.add_resource(source, to=root).errors == []

    (folder({"both.md": "New."}) / "deleted.md").unlink()
    result = client.add_resource(source, to=root, confirm_removal=True, wait=True)
    assert get_paths(result.meta.conflict_files) == ["both.md", "deleted.md"] and len(result.errors) == 2
    assert eventually(lambda: client.get_task(result.task_id).result).errors == result.errors
    assert sorted(client.attrs(root).attrs.conflicts) == ["both.md", "deleted.md"]
    assert client.attrs(f"{root}/both.md").attrs.conflict and "conflict" not in client.attrs(f"{root}/edited.md").attrs
    assert set(contents().values()) == {"First edit. Second edit."}

    client.rm(f"{root}/both.md")
    client.mv(f"{root}/deleted.md", f"{root}/saved.md")
    assert client.add_resource(source, to=root).errors == [] and "conflicts" not in client.attrs(root).attrs
    assert contents()["both.md"] == "New."


def test_add_command_exits_with_1_on_conflict(gateway, http_client, root, folder):
    source = folder({"a.md": "Old.", "b.md": "B."})
    http_client.add_resource(source, to=root)
    http_client.write(f"{root}/a.md", "Edited.")
    (folder({"a.md": "New."}) / "b.md").unlink()
    command = [COMMAND, "add", source, "--to", root, "--url", gateway.url]
    process = subprocess.run(command, env={"OPENVIKING_API_KEY": http_client.key}, capture_output=True, text=True)
    assert process.returncode == 1 and "Conflict: a.md" in process.stdout and "Removed: b.md" in process.stdout


def test_watch_keeps_a_vanished_directory(configured, folder):
    client, source = configured(), folder(make_files("top", 20) | make_files("mount/", 11))
    root = client.add_resource(source, watch_interval=600).root_uri
    shutil.rmtree(source / "mount")
    client.trigger_watch(to_uri=root)
    assert "confirm_removal" in eventually(lambda: client.list_watches(to_uri=root).last_error)
    assert len(list_paths(client, root)) == 31


def test_tags_and_relations_follow_renames(client, root, folder):
    duplicates = {"old/LICENSE": "License.", "other/LICENSE": "License."}
    source = folder(make_files("old/", 12) | duplicates | {"other/x.md": "X.", "a.md": "A.", "fixed.md": "Fixed."})
    client.add_resource(source, to=root)
    new_paths = {"a.md": "a.md/b.md", "old": "new", "old/0.md": "new/0.md", "old/LICENSE": "new/LICENSE"}
    new_paths["other/LICENSE"] = "second/LICENSE"
    for path in new_paths:
        client.set_tags(f"{root}/{path}", [f"was={path}"])
    client.link(f"{root}/fixed.md", [f"{root}/{path}" for path in new_paths])
    client.link(f"{root}/a.md", [f"{root}/old/1.md"], reason="Cites.")
    (source / "old").rename(source / "new")
    (source / "other").rename(source / "second")
    (source / "a.md").unlink()
    result = client.add_resource(folder({"a.md/b.md": "A.", "new/0.md": "Edited."}), to=root)

    assert result.errors == [] and client.read(f"{root}/new/0.md") == "Edited."
    assert [get_tags(client, f"{root}/{path}") for path in new_paths.values()] == [[f"was={old}"] for old in new_paths]
    assert [link.uri for link in client.relations(f"{root}/fixed.md")] == [f"{root}/{p}" for p in new_paths.values()]
    assert client.relations(f"{root}/a.md/b.md") == [{"uri": f"{root}/new/1.md", "reason": "Cites."}]
    with pytest.raises(NotFound):
        client.stat(f"{root}/old")
    (source / "new/1.md").unlink()
    assert client.add_resource(source, to=root).meta.removed_count == 1


def test_tags_follow_renumbered_files(client, root, folder):
    client.add_resource(folder({"d/1.md": "One.", "d/2.md": "Two."}), to=root)
    for path in ("d", "d/1.md", "d/2.md"):
        client.set_tags(f"{root}/{path}", [f"was={path}"])
    (folder({"d/2.md": "One.", "d/3.md": "Two."}) / "d/1.md").unlink()
    client.add_resource(folder({}), to=root)
    tags = [get_tags(client, f"{root}/{path}") for path in ("d", "d/2.md", "d/3.md")]
    assert tags == [["was=d"], ["was=d/1.md"], ["was=d/2.md"]]


@pytest.mark.parametrize(
    ("before", "after", "expected"),
    [
        ("a=1 b=2", "a=2 b=1", "a=b b=a"),
        ("a=1", "a=2 backup=1", ""),
        ("a=1 b=1", "c=1", ""),
        ("a=1", "b=1 c=1", ""),
        ("a=1 b=1", "a=1 c=1", "b=c"),
        ("x/a=1 x/b=1", "y/a=1 y/b=1", "x/a=y/a x/b=y/b"),
        ("x/a=1 y/a=1 x/k=2 y/k=3", "x/b=1 y/c=1 x/k=2 y/k=3", "x/a=x/b y/a=y/c"),
    ],
)
def test_find_renames(before, after, expected):
    def parse_pairs(text):
        return {tuple(path.split("/")): value for path, value in (pair.split("=") for pair in text.split())}

    old_files = {path: File(key.encode(), b"", b"", 1, 1, "", "") for path, key in parse_pairs(before).items()}
    keys = {path: key.encode() for path, key in parse_pairs(after).items()}
    renames = find_renames(old_files, old_files.keys() - keys.keys(), keys.keys() - old_files.keys(), keys)
    assert {source: "/".join(target) for source, target in renames.files.items()} == parse_pairs(expected)


def test_upload_discarded_during_read_is_an_error(tmp_path, monkeypatch):
    monkeypatch.setattr(uploads, "PART_BYTES", 4)
    objects = Objects(str(tmp_path))
    upload_id = uploads.save(objects, Identity(), "a.md", io.BytesIO(b"first and second"))

    class DiscardingFile(io.BytesIO):
        def write(self, data):
            uploads.discard(objects, Identity(), upload_id)
            return super().write(data)

    with pytest.raises(NotFound, match="after 4 of 16 bytes"):
        uploads.load(objects, Identity(), upload_id, DiscardingFile())
