"""Faults around the store: a lost log tail, a full disk, a wrong clock, competing writers and refused writes."""

import io
import os
import random
import shutil
import subprocess
import threading
import time
import uuid
from concurrent.futures import ThreadPoolExecutor
from itertools import count

import pytest
from pydantic import SecretBytes
from storage import URI, files_in, holding, opened, read, remove, upkeep, write
from test_upkeep import OTHER, later, noise, run, short_waits, staged_import  # noqa: F401

from viking_ray import SyncOpenViking, requests
from viking_ray.catalog import access
from viking_ray.catalog.writing import batch_write
from viking_ray.errors import AlreadyExists, Damaged, FailedPrecondition, InvalidArgument, Unavailable
from viking_ray.identity import Identity
from viking_ray.store import tree, uploads
from viking_ray.store.account import Account
from viking_ray.store.blobs import key_of
from viking_ray.store.failures import Contended, Full
from viking_ray.store.objects import Objects
from viking_ray.store.records import PutDirectory, PutHold


def list_objects(store, kind):
    return sorted((store / "accounts/default" / kind).glob("[0-9]*"))


def assert_loss_is_detected(store):
    exit_code, output = run("check", "--data", store)
    assert exit_code == 1 and "is missing" in output and "--repair" in output
    with pytest.raises(Damaged, match="is missing"):
        opened(store)


@pytest.mark.parametrize("wait", [False, True])
def test_a_lost_newest_record_is_detected_after_a_close(tmp_path, wait):
    with SyncOpenViking(tmp_path, embedder="static") as client:
        for number in range(5):
            client.write(URI, f"Note {number}.", wait=wait)
    assert len(list_objects(tmp_path, "heads")) == 1
    list_objects(tmp_path, "log")[-1].unlink()
    assert_loss_is_detected(tmp_path)


@pytest.mark.parametrize("kinds", [["log"], ["log", "floors", "checkpoints"]])
def test_a_lost_log_is_detected_after_a_vacuum(tmp_path, kinds):
    write(account := opened(tmp_path), "before")
    upkeep(account).vacuum()
    if kinds == ["log"]:
        with SyncOpenViking(tmp_path, embedder="static") as client:
            client.write(URI, "after")
    for kind in kinds:
        shutil.rmtree(tmp_path / "accounts/default" / kind)
    assert_loss_is_detected(tmp_path)


def test_the_lost_record_of_a_pack_is_detected_without_a_close(tmp_path):
    write(opened(tmp_path), noise(600_000))
    list_objects(tmp_path, "log")[-1].unlink()
    assert_loss_is_detected(tmp_path)


def test_a_running_worker_marks_what_another_process_committed(tmp_path, monkeypatch):
    monkeypatch.setattr("viking_ray.upkeep.rounds.HEAD_MARKER_SECONDS", 0)
    maintenance = upkeep(opened(tmp_path))
    write(opened(tmp_path), "by a process that is then killed")
    maintenance._run()
    list_objects(tmp_path, "log")[-1].unlink()
    assert_loss_is_detected(tmp_path)


@pytest.mark.parametrize("lost_paths", [["accounts"], ["accounts/acme"], ["accounts/acme/log", "accounts/acme/heads"]])
def test_a_lost_account_directory_is_detected(tmp_path, lost_paths):
    objects = opened(store := tmp_path / "store").objects
    write(account := Account(objects, "acme"), "text")
    account.mark_head()
    for path in lost_paths:
        shutil.rmtree(store / path)
    assert objects.has_account("acme")
    with pytest.raises(Damaged, match="is missing"):
        Account(objects, "acme")
    exit_code, output = run("check", "--data", store)
    assert exit_code == 1 and "accounts/acme/log" in output
    exit_code, output = run("check", "--repair", tmp_path / "repaired", "--data", store)
    assert exit_code == 1 and "(acme)" in output
    assert run("check", "--data", tmp_path / "repaired")[0] == 0


def test_a_lost_directory_of_an_encrypted_account_is_detected(tmp_path):
    key = SecretBytes(bytes(32))
    write(account := Account(Objects(str(tmp_path), key=key), "acme"), "text")
    account.mark_head()
    assert [path for path in files_in(tmp_path) if "acme" in path] == []
    shutil.rmtree(tmp_path / account.folder)
    with pytest.raises(Damaged, match="key is missing"):
        Objects(str(tmp_path), key=key).accounts()


def test_a_crash_a_restore_and_other_processes_raise_no_false_alarm(tmp_path):
    store = tmp_path / "store"
    first, second = opened(store), opened(store)
    write(first, "first")
    run("backup", tmp_path / "backup", "--data", store)
    staged_import(first, noise(600_000))  # Its process is killed before the commit.
    write(second, "second")
    for account in (second, first):
        account.mark_head()
    assert run("check", "--data", store)[0] == 0
    write(second, "third")
    shutil.rmtree(store)
    run("restore", tmp_path / "backup", "--data", store)
    with pytest.raises(FailedPrecondition, match="replaced"):
        second.mark_head()
    assert (run("check", "--data", store)[0], read(opened(store))) == (0, "first")


@pytest.fixture
def small_disk(tmp_path):
    """A real filesystem of 16 MiB."""
    (mount_point := tmp_path / "disk").mkdir()
    command = ["mount", "-t", "tmpfs", "-o", "size=16m", "tmpfs", mount_point]
    if not shutil.which("mount") or subprocess.run(command, capture_output=True).returncode:
        pytest.skip("mounting a tmpfs needs root on Linux")
    yield mount_point
    subprocess.run(["umount", "--lazy", mount_point], check=True)


def fill_disk(mount_point):
    """As another program would."""
    with open(mount_point / "filler", "ab", buffering=0) as file, pytest.raises(OSError, match="No space"):
        while True:
            file.write(bytes(4096))


def write_until_full(account, sizes):
    texts, generator = {}, random.Random(0)
    with pytest.raises(Full, match="viking-ray vacuum"):
        for number in count():
            uri = f"viking://resources/{number}.txt"
            text = generator.randbytes(sizes[number % len(sizes)] // 2).hex()
            write(account, text, uri=uri)
            texts[uri] = text
    return texts


@pytest.mark.parametrize("sizes", [[200_000], [900_000], [900_000, 3_000, 100_000]], ids=str)
def test_a_full_disk_is_freed_by_rm_and_vacuum(small_disk, sizes):
    account = opened(store := small_disk / "store")
    texts = write_until_full(account, sizes)
    fill_disk(small_disk)
    removed = {uri: texts.pop(uri) for uri in list(texts)[::2]}
    for uri in removed:
        remove(opened(store), uri)
    with pytest.raises(Full):  # What the removals released is not for other writes.
        write(account, "small")
    assert run("vacuum", "--data", store)[0] == 0
    write(account, noise(900_000))
    assert {uri: read(account, uri) for uri in texts} == texts
    assert holding(files_in(store), next(iter(removed.values()))) == []
    assert run("check", "--data", store)[0] == 0


def test_a_pack_that_is_mostly_live_is_rewritten_on_a_full_disk(small_disk):
    with SyncOpenViking(store := small_disk / "store", embedder="static") as client:
        files = [{"uri": f"viking://resources/{number}.txt", "content": noise(600_000)} for number in range(10)]
        client.batch_write("viking://resources", files, wait=True)
    fill_disk(small_disk)
    with SyncOpenViking(store) as client:
        client.rm(files[0]["uri"])
    fill_disk(small_disk)
    assert run("vacuum", "--data", store)[0] == 0
    assert holding(files_in(store), files[0]["content"]) == []
    assert read(opened(store), files[1]["uri"]) == files[1]["content"]


def test_removals_leave_a_vacuum_its_share_of_the_reserve(small_disk):
    account = opened(store := small_disk / "store")
    uris = [f"viking://resources/{number}.txt" for number in range(400)]
    for uri in uris:
        write(account, uri, uri=uri)
    fill_disk(small_disk)
    with pytest.raises(Full):
        while True:
            remove(account, uris[-1])
            uris.pop()
    assert run("vacuum", "--data", store)[0] == 0
    for uri in uris:
        remove(account, uri)


def test_a_restored_store_has_a_reserve_before_its_first_write(small_disk, tmp_path):
    with SyncOpenViking(tmp_path / "original", embedder="static") as client:
        client.write(URI, "removed", wait=True)
    run("backup", store := small_disk / "store", "--data", tmp_path / "original")
    with SyncOpenViking(store) as client:
        fill_disk(small_disk)
        client.rm(URI)
    assert run("vacuum", "--data", store)[0] == 0
    assert holding(files_in(store), "removed") == []


def test_refused_large_writes_leave_the_reserve_whole(small_disk):
    write(account := opened(store := small_disk / "store"), "removed")
    fill_disk(small_disk)
    reserve_size = (store / "reserve").stat().st_size
    for _ in range(3):
        with pytest.raises(Full):
            write(account, noise(600_000), uri=OTHER)
    assert (account.look().number, (store / "reserve").stat().st_size) == (1, reserve_size)


def test_removals_go_on_while_another_program_keeps_the_disk_full(small_disk):
    account = opened(small_disk / "store")
    uris = [f"viking://resources/{number}.txt" for number in range(100)]
    for uri in uris:
        write(account, uri, uri=uri)
    for uri in uris:
        fill_disk(small_disk)
        remove(account, uri)
    assert account.look().root.files == 0


def test_a_removal_commits_beside_a_write_that_the_full_disk_refuses(small_disk):
    write(account := opened(small_disk / "store"), "removed")
    fill_disk(small_disk)
    with ThreadPoolExecutor(2) as pool, account._writing:
        removal, other_write = pool.submit(remove, account), pool.submit(write, account, "new", uri=OTHER)
        while len(account._waiting) < 2:
            time.sleep(0.01)
    assert (removal.exception(), type(other_write.exception()), account.look().root.files) == (None, Full, 0)


def test_writes_and_vacuum_go_on_after_the_clock_was_a_year_ahead(tmp_path, monkeypatch):
    account = opened(tmp_path)
    with monkeypatch.context() as patch:
        later(patch, 365 * 86400)
        write(account, noise(800_000))
        later(patch, 2 * 86400)
        upkeep(account).vacuum()
        account.commit("hold", lambda draft: draft.do(PutHold("killed job", (("resources",),), draft.time + 120)))
        uploads.save(account.objects, Identity(), "a.md", io.BytesIO(b"the secret"))
    assert account.state.fence > time.time()
    write(account, text := noise(800_000), uri=OTHER)
    write(account, "the secret")
    remove(account)
    staged_import(account, abandoned := noise(800_000))
    finish_import = staged_import(account, noise(800_000))
    upkeep(account).vacuum()
    finish_import()
    assert not account.state.holds
    assert (read(opened(tmp_path), OTHER), holding(files_in(tmp_path), "the secret")) == (text, [])
    later(monkeypatch, 2 * 86400)
    upkeep(account).vacuum()
    assert holding(files_in(tmp_path), abandoned) == []


def test_a_slow_transaction_commits_beside_a_busy_writer(tmp_path):
    slow_account, busy_account, is_done = opened(tmp_path), opened(tmp_path), threading.Event()

    def write_continuously():
        for number in count(1):
            write(busy_account, str(number))
            if is_done.is_set():
                return number

    def plan_slowly(draft):
        time.sleep(0.3)
        draft.do(PutDirectory(("resources", "slow")))

    with ThreadPoolExecutor(1) as pool:
        busy_writer = pool.submit(write_continuously)
        try:
            slow_account.commit("slow", plan_slowly)
        finally:
            is_done.set()
    assert read(account := opened(tmp_path)) == str(busy_writer.result())
    assert tree.get(account.state.root, ("resources", "slow"))


def test_a_transaction_that_loses_every_race_fails_and_leaves_no_pack(tmp_path, monkeypatch):
    """The other writer outwaits each reservation, as it would one of a writer that was killed."""
    monkeypatch.setattr("viking_ray.store.account.COMMIT_TIMEOUT_SECONDS", 0)
    monkeypatch.setattr("viking_ray.store.account.MAX_RESERVATION_SECONDS", 0.1)
    account, other_account = opened(tmp_path), opened(tmp_path)

    def plan(draft):
        time.sleep(0.03)
        write(other_account, uuid.uuid4().hex)
        (stager := draft.stager()).add(key_of(data := os.urandom(300_000)), data)
        draft.attach(stager.finish())

    with pytest.raises(Contended, match="not applied"):
        account.commit("slow", plan)
    assert list_objects(tmp_path, "packs") == []
    write(account, "the lock is free")


def test_a_change_that_was_applied_as_its_commit_timed_out_is_not_reported_as_refused(tmp_path, monkeypatch):
    """The writer is paused after its put, while another process publishes a floor that includes the record."""
    monkeypatch.setattr("viking_ray.store.account.COMMIT_TIMEOUT_SECONDS", 0)
    monkeypatch.setattr("viking_ray.store.account.MIN_COMMIT_ATTEMPTS", 1)
    account = opened(tmp_path)
    create = account.objects.create

    def create_then_vacuum(name, data):
        is_created = create(name, data)
        upkeep(opened(tmp_path)).vacuum()
        return is_created

    monkeypatch.setattr(account.objects, "create", create_then_vacuum)
    assert write(account, "once", "append")["content_updated"]
    assert read(opened(tmp_path)) == "once"


def test_a_refused_or_repeated_large_write_leaves_no_pack(tmp_path, monkeypatch):
    write(account := opened(tmp_path), "first", key="k")
    write(account, noise(600_000), key="k")
    with pytest.raises(AlreadyExists):
        write(account, noise(600_000), "create")
    monkeypatch.setattr("viking_ray.store.blobs.PACK_BYTES", 100_000)  # So that a pack precedes the bad operation.
    operations = [{"uri": OTHER, "content": noise(600_000)}, {"uri": URI, "content_base64": "not base64"}]
    request = requests.BatchWrite.parse({"root_uri": "viking://resources", "operations": operations})
    with pytest.raises(InvalidArgument):
        batch_write(account, "batch", Identity(), requests.Quota(), request)
    assert (list_objects(tmp_path, "packs"), account.look().number) == ([], 1)


@pytest.mark.parametrize(("error", "is_kept"), [(Unavailable("timeout"), True), (RuntimeError("unknown"), False)])
def test_a_commit_that_is_still_in_flight_never_refers_to_a_deleted_pack(tmp_path, error, is_kept):
    account = opened(tmp_path)
    (stager := account.stager()).add(key := key_of(data := os.urandom(300_000)), data)
    with pytest.raises(type(error)), access.leaving_nothing(account, staged := stager.finish()):
        raise error
    if is_kept:
        account.commit("late", lambda draft: draft.attach(staged))
        assert account.read(account.state, key) == data
    else:
        with pytest.raises(Unavailable):
            account.commit("late", lambda draft: draft.attach(staged))
        assert list_objects(tmp_path, "packs") == []
