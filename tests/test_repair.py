"""`check --repair`: what it salvages from each kind of damage, and what it says is lost."""

import json
import os
import random
import shutil

import pytest
from storage import URI, files_in, holding, read, remove, upkeep, write
from test_upkeep import OTHER, STORES, noise, run, short_waits  # noqa: F401

from viking_ray import SyncOpenViking, scratch
from viking_ray.config import load_config
from viking_ray.store import checkpoints, keys, tree
from viking_ray.store import records as op
from viking_ray.store.account import Account
from viking_ray.store.objects import Objects
from viking_ray.store.reach import Reach
from viking_ray.store.tree import File
from viking_ray.uris import parse, show


@pytest.fixture(params=["plain", "encrypted"])
def store(request, tmp_path, monkeypatch):
    monkeypatch.setattr(scratch, "off_disk", False)
    if request.param == "encrypted":
        monkeypatch.setenv("VIKING_RAY_ENCRYPTION__KEY", "5a" * 32)
    return tmp_path / "store"


def open_account(store, name="default"):
    Reach.mark(objects := keys.unlock(Objects(str(store)), load_config().encryption, create=True))
    return Account(objects, name)


def get_record_path(store, account):
    """Of the newest record."""
    return store / account.folder / "log" / f"{account.state.number:020}"


def get_location(account, uri, field="content"):
    return account.state.blobs[getattr(tree.get(account.state.root, parse(uri)), field)]


def corrupt_byte(path, offset):
    data = bytearray(path.read_bytes())
    data[offset] ^= 0xFF
    path.write_bytes(data)


def commit_ops(account, *ops):
    account.commit(noise(16), lambda draft: [draft.do(each) for each in ops])


def repair(store):
    """Returns the new store's default account, and each loss's problem by its subject."""
    target, before = store.with_name(noise(16)), files_in(store)
    exit_code, output = run("check", "--data", store, "--repair", target, "--json")
    losses = {loss["subject"]: loss["problem"] for loss in json.loads(output)["lost"]}
    assert (exit_code, files_in(store)) == (int(bool(losses)), before)
    assert run("check", "--data", target)[0] == 0
    return open_account(target), losses


def read_files(account, prefix="viking://resources"):
    files = {show(path): node for path, node in tree.walk(account.state.root, ()) if isinstance(node, File)}
    return {
        uri: account.read(account.state, file.text).decode() for uri, file in files.items() if uri.startswith(prefix)
    }


@pytest.mark.parametrize("damage", ["truncated", "missing"])
@pytest.mark.parametrize("damaged_index", [0, 2, 4])
def test_the_records_around_a_lost_one_are_salvaged(store, damage, damaged_index):
    account, paths = open_account(store), []
    texts = {f"viking://resources/{number}.md": f"Note {number} is about herons." for number in range(5)}
    for uri, text in texts.items():
        write(account, text, uri=uri)
        paths.append(get_record_path(store, account))
    account.mark_head()
    path = paths[damaged_index]
    os.truncate(path, path.stat().st_size - 40) if damage == "truncated" else path.unlink()
    lost_text = texts.pop(f"viking://resources/{damaged_index}.md")
    repaired, losses = repair(store)
    assert read_files(repaired) == texts
    assert "removed then may be back" in losses[str(path.relative_to(store))]
    orphans = read_files(repaired, "viking://user/lost-found-")
    assert list(orphans.values()) == ([lost_text] if damage == "truncated" else [])
    with SyncOpenViking(repaired.objects.url, embedder="static") as client:
        client.write(URI, "An otter swims.", wait=True)
        assert {hit.uri for hit in client.find("herons otter", level=2).resources} == {URI, *texts}


def test_a_sound_store_and_a_cut_trailer_lose_nothing(store):
    write(account := open_account(store), "the secret")
    write(account, "kept")
    for cut_bytes in (0, 5):
        os.truncate(path := get_record_path(store, account), path.stat().st_size - cut_bytes)
        repaired, losses = repair(store)
        assert (read(repaired), losses) == ("kept", {})
    (store / "id").write_bytes(b"VK")
    exit_code, output = run("check", "--repair", "--data", store)
    assert exit_code == 0 and f"{store}-repaired" in output
    assert holding(files_in(store.with_name("store-repaired")), "the secret") == []
    assert "not empty" in run("check", "--repair", "--data", store)[1]
    assert "no store" in run("check", "--repair", "--data", store.with_name("typo"))[1]


def test_a_damaged_pack_loses_only_the_files_whose_original_is_damaged(store):
    account, appended_uri = open_account(store), "viking://resources/appended.txt"
    write(account, "Lost.")
    write(account, "Its document is rebuilt.", uri=OTHER)
    write(account, "A line.\n" * 40_000, uri=appended_uri)
    write(account, "The last line.\n", "append", uri=appended_uri)
    upkeep(account).vacuum()
    parts = get_location(account, appended_uri)
    assert isinstance(parts, tuple)
    for location in (get_location(account, URI), get_location(account, OTHER, "document"), parts[-1]):
        corrupt_byte(store / location.object, location.end - 1)
    repaired, losses = repair(store)
    assert (read_files(repaired), set(losses)) == ({OTHER: "Its document is rebuilt."}, {URI, appended_uri})


def test_a_blob_is_recovered_from_a_copy_that_is_not_erased_yet(store):
    write(account := open_account(store), "Stored twice.")
    upkeep(account).compact()
    (store / get_location(account, URI).object).unlink()
    repaired, losses = repair(store)
    assert (read(repaired), losses) == ("Stored twice.", {})


def test_a_damaged_checkpoint_or_floor_loses_nothing_while_the_log_is_whole(store):
    write(account := open_account(store), "before")
    checkpoints.publish(account.floors, *account.snapshot())
    write(account, "after", uri=OTHER)
    for name in (account.floors.checkpoint_name(1), account.floors.name(1)):
        os.truncate(store / name, 10)
    repaired, losses = repair(store)
    assert (read_files(repaired), losses) == ({URI: "before", OTHER: "after"}, {})


def test_each_intact_frame_of_a_damaged_checkpoint_is_used(store, monkeypatch):
    monkeypatch.setattr(checkpoints, "DIRECTORIES", 1)
    account = open_account(store)
    texts = {f"viking://resources/d{number}/note.md": f"Note {number}." for number in range(3)}
    for uri, text in {**texts, URI: "the secret"}.items():
        write(account, text, uri=uri)
    remove(account)
    commit_ops(account, user := op.PutUser("ann", "user", b"digest", b"1", 1))
    upkeep(account).vacuum()
    whole = (path := store / account.floors.checkpoint_name(account.state.number)).read_bytes()
    write(account, "Later.", uri=OTHER)
    frame_end, outcomes = 0, []
    while frame_end < len(whole):
        frame_end += 4 + int.from_bytes(whole[frame_end : frame_end + 4], "little")
        path.write_bytes(whole)
        corrupt_byte(path, frame_end - 1)
        repaired, losses = repair(store)
        assert read_files(repaired).items() <= {**texts, OTHER: "Later."}.items()
        assert sorted(read_files(repaired, "").values()) == ["Later.", *texts.values()]
        outcomes.append((len(read_files(repaired)), repaired.state.users.get("ann") == user, bool(losses)))
    assert outcomes == [(4, True, False), (4, False, True), *[(3, True, True)] * 3, *[(4, True, True)] * 2]
    path.unlink()
    repaired, losses = repair(store)
    assert sorted(read_files(repaired, "").values()) == ["Later.", *texts.values()]
    assert str(path.relative_to(store)) in losses


def test_a_lost_record_brings_back_no_key_and_no_user_who_is_known_to_be_deleted(store):
    account = open_account(store)
    users = {name: op.PutUser(name, "user", name.encode() * 8, b"1", 1) for name in ("ann", "bob", "cat", "dan")}
    commit_ops(account, *users.values())
    write(account, "private")
    file = tree.get(account.state.root, parse(URI))
    commit_ops(account, *(op.PutFile(("user", name, "resources", "a.md"), file) for name in ("bob", "cat")))
    commit_ops(account, op.PutUser("ann", "user", b"new", b"1", 1), op.DropUser("bob"), op.DropUser("cat"))
    lost_record = get_record_path(store, account)
    commit_ops(account, users["dan"], op.PutUser("bob", "user", b"another bob", b"2", 3))
    commit_ops(account, op.PutTask("t", "", "delete_user", ("user", "cat"), "completed", 2, 3, {}))
    lost_record.unlink()
    repaired, losses = repair(store)
    digests = {name: user.digest for name, user in repaired.state.users.items()}
    assert digests.pop("ann") != users["ann"].digest and "revoked" in losses["user ann"]
    assert (digests, read_files(repaired, "viking://user")) == ({"bob": b"another bob", "dan": b"dan" * 8}, {})


def test_a_lost_removal_does_not_bring_back_what_a_vacuum_dropped(store):
    write(account := open_account(store), "the secret")
    remove(account)
    lost_record = get_record_path(store, account)
    with pytest.MonkeyPatch.context() as patch:
        patch.setattr(checkpoints, "publish", lambda *_: None)
        for _ in range(2):
            upkeep(account).compact()
    lost_record.unlink()
    repaired, losses = repair(store)
    assert read_files(repaired, "") == {} and "removed or replaced" in losses[URI]


@pytest.mark.parametrize("store", ["encrypted"], indirect=True)
def test_an_account_with_a_damaged_key_is_reported_and_the_others_stay_encrypted(store):
    write(open_account(store), "kept")
    write(other := open_account(store, "other"), "lost")
    os.truncate(store / other.folder / "key", 30)
    repaired, losses = repair(store)
    assert (read(repaired), list(losses)) == ("kept", [f"{other.folder}/key"])
    assert holding(files_in(store.with_name(os.path.basename(repaired.objects.url))), "kept") == []


def test_a_store_works_after_the_loss_of_any_one_object(tmp_path, monkeypatch):
    monkeypatch.setattr("viking_ray.upkeep.rounds.Upkeep.end", lambda _: None)  # It would compact this old store.
    original = shutil.copytree(STORES / "format-1", tmp_path / "original")
    with SyncOpenViking(original) as client:
        client.write("viking://resources/old/a.md", "A heron wades.", wait=True)
        client.mv("viking://resources/old", "viking://resources/new")
        client.link("viking://resources/new/a.md", ["viking://resources/coast/tides.md"])
        for text in ("I live in Brest.", "I prefer tea.", "My editor is Vim."):
            client.add_message("chat", "user", text)
    generator = random.Random(0)
    for name, data in sorted(files_in(original).items()):
        if "/log/" in name or "/packs/" in name:
            store = shutil.copytree(original, tmp_path / noise(16))
            os.truncate(store / name, generator.randrange(len(data) - 8))
            repaired, losses = repair(store)
            assert losses or "/packs/" in name  # A pack may hold only what can be derived again.
            with SyncOpenViking(repaired.objects.url, embedder="static") as client:
                client.commit_session("chat")
                client.wait_processed(timeout=60)
                assert client.check_consistency().ok
                for hit in client.find("moon heron tea", level=2).resources:
                    client.read(hit.uri)
