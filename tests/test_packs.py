"""Packs. Those in packs/ were written by OpenViking 0.5.2, of texts made for this test and with a mock for its LLM."""

import json
import subprocess
import zipfile
from pathlib import Path

import pytest
from conftest import COMMAND, eventually
from PIL import Image

from viking_ray import SyncOpenViking, limits
from viking_ray.errors import Conflict, InvalidArgument, PermissionDenied, ResourceExhausted
from viking_ray.packs.manifest import Entry, digest_of

LIGHTHOUSE, BACKUP = (Path(__file__).parent / "packs" / f"{name}.ovpack" for name in ("lighthouse", "backup"))
WRITTEN = "The keeper of a lighthouse wrote these notes."


def members(pack):
    with zipfile.ZipFile(pack) as archive:
        return {name: archive.read(name) for name in archive.namelist()}


def everything(client, uri):
    entries = client.tree(uri, level_limit=64, show_all_hidden=True, include_tags=True)
    return {
        each.rel_path: (client.attrs(each.uri).attrs.tags, None if each.isDir else client.download(each.uri))
        for each in entries
        if not each.rel_path.endswith((".abstract.md", ".overview.md"))
    }


def test_a_pack_of_openvikings_arrives_whole(client, root, find):
    uri = client.import_ovpack(LIGHTHOUSE, root, wait=True)
    assert uri == f"{root}/lighthouse"
    assert {each.path for each in uri.report.left_out} == {".env", "deploy.key"}
    packed = {name.removeprefix("lighthouse/files/"): data for name, data in members(LIGHTHOUSE).items()}
    expected = {
        name.rstrip("/"): ([], None if name.endswith("/") else data)
        for name, data in packed.items()
        if name and not name.startswith("lighthouse/") and not name.endswith((".abstract.md", ".overview.md"))
    }
    assert {".gitignore", "yarn.lock", "vacant", "empty.md", "lens.bin", "node_modules/x/a.min.js"} < expected.keys()
    assert everything(client, uri) == {
        name: each for name, each in expected.items() if name not in (".env", "deploy.key")
    }
    assert find("puffins")[0] == "lighthouse/odd (50%) & é.txt"
    assert find("灯塔守护人")[0] == "lighthouse/潮汐/灯塔笔记.md"

    assert client.abstract(f"{uri}/tides") == WRITTEN and "Begin with the tides." in client.overview(f"{uri}/tides")
    assert client.abstract(f"{uri}/seals") == "Seals bask on the skerry."  # Its LLM failed there.
    assert client.abstract(f"{uri}/charts") == "Charts of the northern reef."
    assert client.abstract(f"{uri}/vacant") == "An empty directory."
    client.write(f"{uri}/tides/more.md", "Neap tides are weak.")
    assert client.abstract(f"{uri}/tides") != WRITTEN


def test_a_backup_of_openvikings_becomes_the_callers(users):
    alice, bob = users
    with pytest.raises(InvalidArgument, match="maren, piet"):
        alice.restore_ovpack(BACKUP)
    report = alice.restore_ovpack(BACKUP, user_id="maren", wait=True).report
    assert {"path": "user/piet", "status": "skipped", "reason": "is another user's space"} in report.left_out
    tea = "viking://~/memories/preferences/drinks/tea.md"
    assert alice.read(tea) == "Maren prefers smoked tea." and b"MEMORY_FIELDS" in alice.download(tea)
    assert alice.grep("viking://", "MEMORY_FIELDS|not-a-real-secret").count == 0
    assert alice.find("rowing boats").memories[0].uri == "viking://user/alice/peers/otto/memories/preferences/boats.md"
    assert alice.find("weather at sea").skills[0].uri.startswith("viking://user/alice/skills/forecast")
    assert alice.privacy_get("skill", "forecast").current["values"] == {"token": "not-a-real-secret-123"}

    (live,) = alice.get_session_context("monday").messages
    assert (live.peer_id, live.parts[0].text) == ("otto", "When is high water?")
    assert alice.get_session_archive("monday", "archive_001").messages[1].parts[1].tool_name == "calendar"
    assert [each.uri.rpartition("/")[2] for each in alice.grep("viking://~", "paraffin").matches] == ["transcript.md"]
    assert alice.commit_session("monday").archive_uri.endswith("archive_002")

    with pytest.raises(Conflict, match="lighthouse"):
        bob.restore_ovpack(BACKUP, user_id="piet")
    assert bob.restore_ovpack(BACKUP, user_id="piet", on_conflict="skip").report.file_count == 0
    assert bob.privacy_categories() == [] == bob.list_sessions()


def test_a_directory_makes_the_round_trip(client, root, folder, tmp_path):
    source = f"{root}/sea"
    client.add_resource(folder({"prices.csv": "fish,price\ncod,4\n", "a/b.md": "# B"}), to=source, tags=["team=blue"])
    client.write(f"{source}/back\\slash #1?.md", "Line\r\n")
    client.write(f"{source}/plain.csv", "a,b\n1,2\n")
    client.mkdir(f"{source}/vacant", "Kept free for charts.")
    client.import_ovpack(LIGHTHOUSE, source)
    client.link(f"{source}/a/b.md", [source, root], "explains")
    pack = client.export_ovpack(source, tmp_path)
    assert pack == str(tmp_path / "sea.ovpack")

    copy = client.import_ovpack(pack, target=f"{root}/copy")
    assert everything(client, copy) == everything(client, source)
    for name in ("prices.csv", "plain.csv", "back\\slash #1?.md"):
        assert client.read(f"{copy}/{name}") == client.read(f"{source}/{name}")
    assert "fish: cod" in client.read(f"{copy}/prices.csv")
    assert client.abstract(f"{copy}/vacant") == "Kept free for charts."
    assert client.abstract(f"{copy}/lighthouse/tides") == WRITTEN
    assert client.relations(f"{copy}/a/b.md") == [{"uri": copy, "reason": "explains"}]


def test_what_models_wrote_comes_along(configured, provider, root, tmp_path):
    Image.new("RGB", (80, 80), "red").save(tmp_path / "photo.png")
    client = configured(provider.section("vision"), provider.section("llm"))
    photo = client.add_resource(tmp_path / "photo.png", to=f"{root}/photo").root_uri
    eventually(lambda: "\n\nPoints " in client.overview(photo))  # The directory is summarised last.
    text, overview = client.read(f"{photo}/photo.md"), client.overview(photo)
    pack = client.export_ovpack(photo, tmp_path / "saved")
    with SyncOpenViking(tmp_path / "other", embedder="static") as other:  # It has neither model.
        assert other.import_ovpack(pack, root) == photo
        assert text and (other.read(f"{photo}/photo.md"), other.overview(photo)) == (text, overview)
        assert other.ls(photo)[0].abstract == client.ls(photo)[0].abstract


def test_conflicts(users, root, tmp_path):
    alice, _ = users
    for name in ("a.md", ".env"):
        alice.write(f"{root}/sea/{name}", "old")
    pack = alice.export_ovpack(f"{root}/sea", tmp_path / "saved")
    for name in ("a.md", "b.md", ".env"):
        alice.write(f"{root}/sea/{name}", "new")
    before = everything(alice, root)
    with pytest.raises(Conflict):
        alice.import_ovpack(pack, root)
    assert alice.import_ovpack(pack, root, on_conflict="skip").report.left_out[-1].reason == "already exists"
    assert everything(alice, root) == before
    alice.import_ovpack(pack, root, force=True)
    assert everything(alice, f"{root}/sea") == {"a.md": ([], b"old"), ".env": ([], b"new")}


def test_a_backup_holds_only_what_the_caller_sees(gateway, users, tmp_path):
    alice, bob = users
    bob.write("viking://~/memories/b.md", "zebrafinch")
    alice.privacy_set("mail", "work", {"token": "zebrafinch"})
    alice.write("viking://~/peers/lee/memories/a.md", "quokka")
    alice.write("viking://~/peers/kim/memories/a.md", "heron")
    alice.add_message("chat", "user", "quokka")
    kim = gateway.client(alice.key, actor_peer_id="kim")
    kim.add_message("chat", "user", "otter")
    whole, kims = (str(members(each.backup_ovpack(tmp_path))) for each in (alice, kim))
    assert "quokka" in whole and "zebrafinch" not in whole and "bob" not in whole
    assert "heron" in kims and "otter" in kims and "quokka" not in kims and "lee" not in kims
    assert kim.restore_ovpack(tmp_path / "backup.ovpack", force=True).report.session_count == 1
    assert alice.get_session("chat").message_count == kim.get_session("chat").message_count == 1
    with pytest.raises(PermissionDenied):
        kim.restore_ovpack(alice.backup_ovpack(tmp_path), force=True)
    with pytest.raises(PermissionDenied):
        alice.export_ovpack("viking://user/bob", tmp_path)
    assert [file.name for file in tmp_path.iterdir()] == ["backup.ovpack"]


def test_memories_keep_their_sources_and_the_forgotten_stay_so(users, tmp_path):
    alice, bob = users
    alice.create_session("idle", auto_commit_policy={"message_count_threshold": 50})
    alice.add_message("idle", "user", "Hello.")
    for fact in ("the ferry leaves at noon", "puffins nest in May"):
        alice.add_message("chat", "user", f"Remember that {fact}.")
    ferry, puffins = sorted(alice.extract_session("chat"), key=lambda memory: "puffins" in memory.abstract)
    alice.rm(ferry.uri)
    alice.add_message("chat", "user", "Good night.")

    bob.restore_ovpack(alice.backup_ovpack(tmp_path), wait=True)
    assert bob.get_session("idle").auto_commit_policy == {"message_count_threshold": 50}
    assert [bob.get_session_context(name).messages[0].parts[0].text for name in ("idle", "chat")] == [
        "Hello.",
        "Good night.",
    ]
    assert bob.get_session("chat").total_message_count == 3
    assert (bob.grep("viking://~", "ferry").count, bob.grep("viking://~", "puffins").count) == (0, 2)
    bob.rm(puffins.uri.replace("alice", "bob"))
    assert bob.grep("viking://~", "puffins").count == 0


def test_a_skills_secret_is_moved_out_and_never_exported(users, root, tmp_path):
    alice, _ = users
    text = "---\nname: mail\ndescription: Send mail\n---\n\napi_key: k7Qz93hTw2LmX8vB4nRd\n"
    alice.write(f"{root}/mail/SKILL.md", text)
    pack = alice.export_ovpack(f"{root}/mail", tmp_path)
    for policy in ("fail", "overwrite", "skip"):
        uri = alice.import_ovpack(pack, "viking://~/skills", on_conflict=policy)
        assert alice.read(f"{uri}/SKILL.md") == text
    exported = str(members(alice.export_ovpack("viking://~", tmp_path)))
    assert "ov_privacy:skill:mail" in exported and "k7Qz93" not in exported


def renamed(path):
    def change(files, manifest):
        entry = next(each for each in manifest["entries"] if each["path"] == "empty.md")
        entry["path"], files[f"lighthouse/files/{path}"] = path, files.pop("lighthouse/files/empty.md")
        manifest["content_sha256"] = digest_of([Entry(**each) for each in manifest["entries"]])

    return change


@pytest.mark.parametrize(
    ("change", "message"),
    [
        (lambda files, _: files.update({"lighthouse/files/yarn.lock": b"left-pad@2\n"}), "fails its checksum"),
        (lambda files, _: files.pop("lighthouse/files/yarn.lock"), "is missing"),
        (lambda files, _: files.update({"lighthouse/files/more.md": b"a"}), "does not list"),
        (lambda _, manifest: manifest["entries"].pop(), "list of files fails"),
        (lambda _, manifest: manifest["entries"].append({"kind": "directory", "path": "vacant"}), "twice"),
        (lambda _, manifest: manifest["entries"].append({"kind": "directory", "path": "../up"}), "not a plain one"),
        (lambda _, manifest: manifest["entries"].append({"kind": "directory", "path": "/up"}), "not a plain one"),
        (lambda _, manifest: manifest.update(format_version=4), "not of format 3"),
        (renamed("../up.md"), "leads outside"),
        (renamed("nowhere/a.md"), "in no directory"),
    ],
)
def test_a_damaged_pack_changes_nothing(users, root, tmp_path, change, message):
    files, name = members(LIGHTHOUSE), "lighthouse/_ovpack/manifest.json"
    change(files, manifest := json.loads(files[name]))
    with zipfile.ZipFile(tmp_path / "bad.ovpack", "w") as archive:
        for member, data in (files | {name: json.dumps(manifest)}).items():
            archive.writestr(member, data)
    with pytest.raises(InvalidArgument, match=message):
        users[0].import_ovpack(tmp_path / "bad.ovpack", root)
    assert users[0].ls("viking://resources") == []


def test_refusals(gateway, users, root, tmp_path, monkeypatch):
    alice, _ = users
    for parent in ("system", "user/bob", "~/sessions", "~/privacy"):
        with pytest.raises(PermissionDenied):
            alice.import_ovpack(LIGHTHOUSE, f"viking://{parent}")
    with zipfile.ZipFile(tmp_path / "other.zip", "w") as archive:
        archive.writestr("a.md", "a")
    for file, message in ((tmp_path / "other.zip", "not a pack"), (__file__, "as a zip"), (BACKUP, "Restore it")):
        with pytest.raises(InvalidArgument, match=message):
            alice.import_ovpack(file, root)
    with pytest.raises(InvalidArgument, match="vector_mode"):
        alice.import_ovpack(LIGHTHOUSE, root, vector_mode="require")
    with pytest.raises(InvalidArgument, match="include_vectors"):
        alice.backup_ovpack(tmp_path, include_vectors=True)
    key = {"X-API-Key": alice.key}
    assert (
        gateway.http.post("pack/import", json={"file_path": str(LIGHTHOUSE), "parent": root}, headers=key).status_code
        == 403
    )
    assert gateway.http.post("pack/backup", json={"to": str(tmp_path / "a")}, headers=key).status_code == 400

    alice.write(f"{root}/large.md", "word " * 20_000)
    pack = alice.export_ovpack(root, tmp_path)
    gateway.root.admin_set_quota(root.rpartition("/")[2], stored_bytes=150_000)
    with pytest.raises(ResourceExhausted):
        alice.import_ovpack(pack, "viking://~/resources")
    alice.import_ovpack(pack, "viking://resources", force=True)
    monkeypatch.setattr(limits, "ARCHIVE_BYTES", 50_000)
    with pytest.raises(InvalidArgument, match="Split it"):
        alice.export_ovpack(root, tmp_path)


def test_the_commands(tmp_path):
    def run(*words):
        store = ["--data", tmp_path / "store", "--embedder", "static"]
        return subprocess.run(
            [COMMAND, *words, *store], cwd=tmp_path, capture_output=True, text=True, check=True
        ).stdout

    assert "Left out: .env: a .env file" in run("import", LIGHTHOUSE, "viking://resources")
    saved = run("export", "viking://").strip()
    with SyncOpenViking(tmp_path / "other", embedder="static") as client:
        assert client.restore_ovpack(saved) == "viking://"
        assert "two bulges" in client.read("viking://resources/lighthouse/tides/tides.md")
