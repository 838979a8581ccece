"""The log: atomic, checksummed, and safe for several writers."""

import errno
import io
import os
import pickle
import shutil
import threading
import time
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path

import pytest
from storage import URI, opened, read, upkeep, write

from viking_ray import SyncOpenViking
from viking_ray.assembly import for_cluster
from viking_ray.config import load_config
from viking_ray.errors import AlreadyExists, Damaged, FailedPrecondition, Unavailable
from viking_ray.identity import Identity
from viking_ray.store import checkpoints, uploads
from viking_ray.store.objects import Objects
from viking_ray.store.records import DropAccount, DropUser, PutDirectory


def records(store):
    return sorted((store / "accounts/default/log").iterdir())


def test_of_racing_creates_exactly_one_wins(tmp_path):
    objects = Objects(str(tmp_path))
    with ThreadPoolExecutor(8) as pool:
        for name in map(str, range(30)):
            won = list(pool.map(objects.create, [name] * 8, [bytes([n]) * 1000 for n in range(8)]))
            assert won.count(True) == 1
            assert objects.get(name) == bytes([won.index(True)]) * 1000


@pytest.mark.parametrize("scheme", ["", "memory://"])
def test_writers_that_share_only_storage_lose_no_append(tmp_path, scheme):
    url = f"{scheme}{tmp_path}"
    accounts = [opened(url) for _ in range(3)]
    with ThreadPoolExecutor(6) as pool:
        list(pool.map(lambda n: write(accounts[n % 3], f"{n}\n", "append"), range(90)))
    assert sorted(map(int, read(opened(url)).split())) == list(range(90))


def test_waiting_changes_share_a_record_and_fail_alone(tmp_path):
    account = opened(tmp_path)
    with ThreadPoolExecutor(4) as pool:
        with account._writing:
            outcomes = [pool.submit(write, account, f"text {n}", "create") for n in range(3)]
            outcomes.append(pool.submit(write, account, "other", uri=URI + "2"))
            while len(account._waiting) < 4:
                pass
        errors = [outcome.exception() for outcome in outcomes]
    assert [type(error) for error in errors].count(AlreadyExists) == 2
    assert len(records(tmp_path)) == 1
    assert (read(opened(tmp_path)), read(opened(tmp_path), URI + "2")) == (f"text {errors.index(None)}", "other")


def test_callers_that_wait_together_share_a_look_and_its_failure(tmp_path, monkeypatch):
    account, requests_made, arrived = opened(tmp_path), [], threading.Barrier(9)
    write(account, "kept")

    def down(name, *_):
        requests_made.append(name)
        time.sleep(0.2)
        raise Unavailable("down")

    with monkeypatch.context() as patch, ThreadPoolExecutor(8) as pool:
        patch.setattr(account.objects, "get", down)
        outcomes = [pool.submit(lambda: (arrived.wait(), account.look())) for _ in range(8)]
        arrived.wait()
        assert [type(outcome.exception()) for outcome in outcomes] == [Unavailable] * 8
    assert len(requests_made) < 8 and read(account) == "kept"


def test_a_machine_that_sees_another_folder_at_the_stores_path_neither_answers_nor_writes(tmp_path):
    settings = for_cluster(load_config(embedder="static", data=str(tmp_path / "store")))
    assert pickle.loads(pickle.dumps(settings)).account("default").state.model
    shutil.rmtree(tmp_path / "store")
    with pytest.raises(FailedPrecondition, match="does not see it"):
        settings.account("default")
    assert not (tmp_path / "store").exists()


def test_a_repeated_call_is_committed_once_even_after_a_restart(tmp_path):
    first = write(opened(tmp_path), "once", "append", key="k")
    assert write(opened(tmp_path), "once", "append", key="k") == first
    assert read(opened(tmp_path)) == "once"


def test_a_write_is_synced_before_it_is_acknowledged(tmp_path, monkeypatch):
    account = opened(tmp_path)
    write(account, "first")
    synced, fsync = [], os.fsync
    monkeypatch.setattr(os, "fsync", lambda descriptor: (fsync(descriptor), synced.append(os.fstat(descriptor).st_ino)))
    write(account, "second")
    assert synced == [records(tmp_path)[-1].stat().st_ino, records(tmp_path)[-1].parent.stat().st_ino]


def test_a_full_disk_fails_the_write_and_nothing_else(tmp_path, monkeypatch):
    account = opened(tmp_path)
    write(account, "kept")

    def full(descriptor):
        raise OSError(errno.ENOSPC, "No space left on device")

    with monkeypatch.context() as patch, pytest.raises(Unavailable, match="No space left"):
        patch.setattr(os, "fsync", full)
        write(account, "lost")
    assert read(account) == "kept"
    write(account, " and more", "append")
    assert (read(opened(tmp_path)), len(records(tmp_path))) == ("kept and more", 2)


def test_a_record_cut_or_changed_at_any_byte_is_never_misread(tmp_path):
    write(opened(tmp_path), "precious")
    (record,) = records(tmp_path)
    whole = record.read_bytes()
    for at in range(len(whole)):
        record.write_bytes(whole[:at])
        with pytest.raises(Damaged, match=record.name):
            opened(tmp_path)
        record.write_bytes(whole[:at] + bytes([whole[at] ^ 1]) + whole[at + 1 :])
        with pytest.raises(Damaged, match=record.name):
            account = opened(tmp_path)
            [account.blobs.read(location) for location in account.state.blobs.values()]


def test_a_gap_in_the_log_is_refused(tmp_path):
    account = opened(tmp_path)
    for text in "abc":
        write(account, text)
    records(tmp_path)[1].unlink()
    with pytest.raises(Damaged, match="00002 is missing"):
        opened(tmp_path)


def test_a_later_format_is_refused(tmp_path, monkeypatch):
    with monkeypatch.context() as patch:
        patch.setattr("viking_ray.store.objects.VERSION", 2)
        write(opened(tmp_path), "from the future")
    with pytest.raises(FailedPrecondition, match="Upgrade"):
        opened(tmp_path)


def test_an_account_exists_from_its_first_record_and_through_a_vacuum(tmp_path, monkeypatch):
    monkeypatch.setattr("viking_ray.store.floors.ERASE_SECONDS", 0)
    has = (account := opened(tmp_path)).objects.has_account
    assert not has("default") and not (tmp_path / "accounts").exists()
    write(account, "first")
    assert (has("default"), has("other"), has("x/../default")) == (True, False, False)
    upkeep(account).vacuum()
    assert not account.has_record(1) and has("default")


@pytest.mark.parametrize("scheme", ["", "memory://"])
def test_uploads_are_counted_and_discarded_by_user_and_by_account(tmp_path, scheme):
    objects = Objects(f"{scheme}{tmp_path}")
    for who in (Identity("a", "ann"), Identity("a", "anna"), Identity("ab", "ann")):
        uploads.save(objects, who, "x.bin", io.BytesIO(os.urandom(1000)))
    assert uploads.pending_bytes(objects, "a") // 1000 == 2
    for _ in range(2):
        uploads.discard_all(objects, Identity("a", "ann"))
        assert uploads.pending_bytes(objects, "a") // 1000 == 1
    uploads.discard_account(objects, "a")
    assert [uploads.pending_bytes(objects, account) // 1000 for account in ("a", "ab")] == [0, 1]


def test_the_results_of_a_users_changes_go_with_the_user_and_all_with_the_account(tmp_path):
    def change(user, op):
        def plan(draft):
            draft.user = user
            draft.do(op)

        account.commit(f"{user} {type(op).__name__}", plan)
        return [[key for key, _ in each.snapshot()[1]] for each in (account, opened(tmp_path))]

    account = opened(tmp_path)
    for user in ("ann", "bob"):
        change(user, PutDirectory(("resources", user)))
    checkpoints.publish(account.floors, *account.snapshot())
    assert change("bob", DropUser("ann")) == [["bob PutDirectory", "bob DropUser"]] * 2
    assert change("", DropAccount()) == [[" DropAccount"]] * 2


def test_only_the_owner_can_read_a_new_store(tmp_path):
    write(opened(tmp_path / "store"), "private")
    assert (tmp_path / "store").stat().st_mode & 0o077 == 0


@pytest.mark.parametrize(("name", "tasks"), [("format-1", 2), ("format-1-vacuumed", 1)])
def test_a_store_of_format_1_opens_whole(tmp_path, name, tasks):
    store = shutil.copytree(Path(__file__).parent / "stores" / name, tmp_path / "store")
    with SyncOpenViking(store) as client:
        assert client.glob("**/*.*").matches == [
            "viking://resources/coast/buoy.png",
            "viking://resources/coast/tides.md",
            "viking://resources/coast/waves.py",
            "viking://user/default/memories/tea.md",
        ]
        assert client.read("viking://~/memories/tea.md") == "Drinks green tea. No sugar."
        assert client.download("viking://resources/coast/tides.md").decode("utf-16").startswith("# Tides\r\n")
        assert client.attrs("viking://resources/coast/waves.py").attrs.tags == ["lang=python"]
        assert client.abstract("viking://resources/empty") == "Kept for later."
        assert client.abstract("viking://resources/coast") == "Summary 4a78a1d3."
        assert client.read("viking://resources/coast/buoy.png") == "A red buoy."
        assert client.attrs("viking://resources/coast").attrs.source == "https://example.com/sea.zip"
        assert [task.status for task in client.list_tasks()] == ["completed"] * tasks
        assert client.check_consistency().ok
        hit = client.find("moon gravity").resources[0]
        assert (hit.uri, hit.match_reason[:16]) == ("viking://resources/coast/tides.md", "keywords, cosine")
