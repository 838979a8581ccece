"""Checkpoints, vacuum, and the commands that look after a store."""

import errno
import io
import json
import os
import shutil
import subprocess
import sys
import threading
import time
from pathlib import Path

import pytest
from click.testing import CliRunner
from conftest import eventually
from msgspec.structs import asdict
from storage import URI, files_in, holding, opened, read, remove, upkeep, write

from viking_ray import SyncOpenViking, requests
from viking_ray.catalog import importing
from viking_ray.catalog.derived import put_results
from viking_ray.cli import main
from viking_ray.config import Config
from viking_ray.errors import Damaged, FailedPrecondition, NotFound, Unavailable
from viking_ray.hosts import commit
from viking_ray.identity import Identity
from viking_ray.ingest.prepare import Content, Listing, prepare
from viking_ray.store import checkpoints, tree, uploads
from viking_ray.store import records as op
from viking_ray.store.account import Draft
from viking_ray.store.blobs import Blobs, key_of
from viking_ray.store.failures import Erased
from viking_ray.store.objects import Objects
from viking_ray.store.state import State
from viking_ray.upkeep import sweeping
from viking_ray.work import embedding

STORES = Path(__file__).parent / "stores"
OTHER = "viking://resources/b.md"


@pytest.fixture(autouse=True)
def short_waits(monkeypatch):
    monkeypatch.setattr("viking_ray.store.floors.TRUST_SECONDS", 0.02)
    monkeypatch.setattr("viking_ray.store.floors.ERASE_SECONDS", 0.03)


@pytest.fixture
def often(monkeypatch):
    monkeypatch.setenv("VIKING_RAY_UPKEEP__GRACE_SECONDS", "0.1")
    monkeypatch.setenv("VIKING_RAY_UPKEEP__INTERVAL_SECONDS", "0.1")
    monkeypatch.setattr("viking_ray.hosts.TICK_SECONDS", 0.05)


def run(*words):
    result = CliRunner().invoke(main, list(map(str, words)), catch_exceptions=False)
    return result.exit_code, result.output


def interrupt(*_):
    raise KeyboardInterrupt


def noise(size):
    return os.urandom(size // 2).hex()


def later(monkeypatch, seconds):
    monkeypatch.setattr(time, "time", lambda real=time.time: real() + seconds)


def staged_import(account, text):
    """An import that has written its pack, and the call that commits it."""
    prepared = prepare([Content("n.txt", ("n.txt",), "", text.encode())], (), account.stager(), Config(), True)
    listing = Listing("n", "", "", True, [("n.txt",)], [])
    request = requests.Add(to="viking://resources/n")
    return lambda: commit(account, noise(16), importing.add, Identity(), request, listing, prepared)


def test_a_checkpoint_holds_every_field_of_the_state(tmp_path):
    account = opened(shutil.copytree(STORES / "format-1", tmp_path / "store"))
    write(account, noise(600_000))
    for fact in (
        op.PutFailure(key_of(b"x"), "why"),
        op.PutHold("h", (("resources",),), time.time() + 600),
        op.PutWatch("w", "default", False, ("resources",), ("a",), {"path": "x"}, 1, True, 1, 2),
        op.PutCuts((((), 0), (("user",), 1)), 7),
        op.PutAccount(1, {"stored_bytes": 5}),
        op.PutUser("u", "admin", b"digest", b"incarnation", 1),
        op.PutSecrets("u", "skill", "weather", (op.SecretVersion(b"{}", 1, "why"),), 1, 1),
        op.Act(1, "root", "scale"),
        op.DropUser("other"),
        op.PutSession("s", "u", ("user", "u", "sessions", "s"), 1, 2, end=1, policy={"keep_recent_count": 1}),
        op.PutMessage("s/0", b"{}", 4),
        op.PutExtraction("e", "u", ("user", "u"), "s", 1, (op.Turn(0, "m", "user", "", 1, "2026-01-01", "text"),)),
        op.PutForgotten(b"key", "u", 1),
        op.PutRelations(("resources",), ((("agent",), "why"),)),
    ):
        commit(account, noise(16), Draft.do, fact)
    upkeep(account).compact()
    commit(account, noise(16), Draft.do, op.Sweep([], [key_of(b"y")], [], [], 1))
    checkpoints.publish(account.floors, *account.snapshot())
    shutil.rmtree(tmp_path / "store/accounts/default/log")

    def plain(state):
        nodes = tree.walk(state.root, ())
        return asdict(state) | {"root": [(path, asdict(node) | {"children": None}) for path, node in nodes]}

    assert plain(opened(tmp_path / "store").state) == plain(account.state)
    assert [name for name, default in plain(State()).items() if plain(account.state)[name] == default] == []


def test_a_long_log_gets_a_checkpoint_and_a_repeat_is_still_known(tmp_path, monkeypatch):
    monkeypatch.setattr("viking_ray.upkeep.rounds.REPLAY_WEIGHT", 1000)
    account = opened(tmp_path)
    first = write(account, "once", "append", key="k")
    for number in range(15):
        upkeep(account).checkpoint()
        write(account, str(number), uri=OTHER)
    assert (account.floors.read().index, account.floors.read().number) == (1, 10)
    upkeep(account).vacuum()
    assert write(opened(tmp_path), "once", "append", key="k") == first
    assert read(opened(tmp_path)) == "once"


def test_a_reader_that_slept_through_a_vacuum_sees_only_the_change(tmp_path):
    account = opened(tmp_path)
    write(account, "kept", uri="viking://resources/d/kept.md")
    write(account, "old")
    sleeper = opened(tmp_path, read_only=True)
    before = sleeper.state
    write(account, "new")
    upkeep(account).vacuum()
    assert read(sleeper) == "new"
    assert [path for path, _ in tree.changes(before.root, sleeper.state.root)] == [
        (),
        ("resources",),
        ("resources", "a.md"),
    ]
    with pytest.raises(Erased):
        Blobs(Objects(str(tmp_path))).read(before.blobs[key_of(b"old")])


@pytest.mark.parametrize("pause", [0, 2 * 3600])
def test_a_writer_that_slept_through_a_vacuum_commits_again_or_says_it_cannot_tell(tmp_path, monkeypatch, pause):
    account, sleeper = opened(tmp_path), opened(tmp_path)
    write(account, "first", uri=OTHER)
    create, old = sleeper.objects.create, []

    def paused(name, data):
        monkeypatch.setattr(sleeper.objects, "create", create)
        write(account, "one")
        old.append(account.state.blobs[key_of(b"one")])
        later(monkeypatch, pause)
        upkeep(account).vacuum()
        return create(name, data)

    monkeypatch.setattr(sleeper.objects, "create", paused)
    if pause:
        with pytest.raises(Unavailable, match="unknown"):
            write(sleeper, "two")
    else:
        write(sleeper, "two")
    assert read(opened(tmp_path)) == ("one" if pause else "two")
    with pytest.raises(Erased):  # The late record has the name of the erased one, and a blob at the same place.
        account.blobs.read(old[0])


def test_space_comes_back_and_an_import_is_untouched(tmp_path, monkeypatch):
    monkeypatch.setattr(os, "fsync", lambda descriptor: None)
    account = opened(tmp_path)
    write(account, "kept", uri=OTHER)
    for number in range(5000):
        write(account, f"secret {number}")
    remove(account)
    later(monkeypatch, 2 * 3600)
    with monkeypatch.context() as patch, pytest.raises(KeyboardInterrupt):
        patch.setattr("viking_ray.upkeep.sweeping.relocate", lambda *_: None)
        patch.setattr(checkpoints, "publish", interrupt)
        upkeep(account).vacuum()
    (tmp_path / "accounts/default/log" / f".{noise(32)}").write_text("a killed writer's")
    finish = staged_import(account, text := noise(600_000))
    assert run("vacuum", "--data", tmp_path)[0] == 0
    finish()
    assert (read(opened(tmp_path), "viking://resources/n/n.txt"), read(opened(tmp_path), OTHER)) == (text, "kept")
    remove(account, "viking://resources/n")
    upkeep(account).vacuum()
    left = files_in(tmp_path / "accounts/default")
    assert sorted(name.split("/")[0] for name in left if "floors" not in name) == ["checkpoints", "heads", "packs"]
    assert (holding(left, "secret"), len(holding(left, "kept"))) == ([], 2)  # Its abstract, and its text.
    assert sum(map(len, left.values())) < 3000


def test_what_was_abandoned_for_a_day_is_erased_and_cannot_be_committed(tmp_path, monkeypatch):
    account = opened(tmp_path)
    write(account, "kept")
    finish = staged_import(account, text := noise(600_000))
    uploads.save(account.objects, Identity(), "a.md", io.BytesIO(text.encode()))
    upkeep(account).vacuum()
    assert len(holding(files_in(tmp_path), text)) == 2
    later(monkeypatch, 25 * 3600)
    upkeep(account).vacuum()
    assert holding(files_in(tmp_path), text) == []
    with pytest.raises(Unavailable, match="abandoned"):
        finish()


def test_content_that_was_already_stored_may_be_erased_before_its_commit(tmp_path, monkeypatch):
    account = opened(tmp_path)
    write(account, "twice", uri="viking://resources/a.txt")
    finish, commit_now = staged_import(account, "twice"), account.commit

    def paused(key, plan):
        monkeypatch.setattr(account, "commit", commit_now)
        remove(account, "viking://resources/a.txt")
        upkeep(account).vacuum()
        with pytest.raises(Erased):
            finish()
        return commit_now(key, plan)

    monkeypatch.setattr(account, "commit", paused)
    write(account, "twice", uri="viking://resources/b.txt")
    assert read(opened(tmp_path), "viking://resources/b.txt") == "twice"


def test_what_is_used_again_during_a_sweep_is_not_dropped(tmp_path):
    write(account := opened(tmp_path), "back")
    remove(account)
    upkeep(account).compact()
    unused = sweeping.survey(account.look(), time.time())
    assert key_of(b"back") in unused.doomed
    write(account, "back")
    assert [commit(account, noise(16), sweeping.sweep, unused, [], 0) for _ in range(2)] == [True, False]
    assert read(opened(tmp_path)) == "back"


def test_a_small_removal_leaves_a_large_pack_until_the_thorough_round(tmp_path, monkeypatch):
    monkeypatch.setattr("viking_ray.upkeep.rounds.SMALL_BYTES", 100_000)
    monkeypatch.setattr("viking_ray.upkeep.rounds.THOROUGH_ROUNDS", 10**9)
    with SyncOpenViking(tmp_path, embedder="static") as client:
        files = [{"uri": URI, "content": "secret"}, {"uri": OTHER, "content": noise(600_000)}]
        client.batch_write("viking://resources", files)
    remove(account := opened(tmp_path))
    (pack,) = holding(files_in(tmp_path / "accounts/default/packs"), "secret")
    for thorough in (False, False, False, True):
        assert holding(files_in(tmp_path / "accounts/default/packs"), "secret") == [pack]
        upkeep(account).compact(thorough)
        upkeep(account).erase(0)
    assert holding(files_in(tmp_path), "secret") == []


def test_vectors_outlast_a_short_removal_and_a_reindex_that_is_under_way(tmp_path, monkeypatch):
    account, models = opened(tmp_path), [op.UseModel("old", "1"), op.UseModel("new", "2")]
    write(account, "text")
    slots = [model.slot(tree.get(account.state.root, ("resources", "a.md")).document) for model in models]
    for model, slot in zip(models, slots, strict=True):
        (stager := account.stager()).add(key_of(slot), slot)
        commit(account, noise(16), put_results, model, [op.PutVectors(slot, 0, 1, key_of(slot), 40)], stager.finish())
    remove(account)
    upkeep(account).compact()
    write(account, "text")
    upkeep(account).vacuum()
    assert [account.blobs.read(account.look().blobs[key_of(slot)]) for slot in slots] == slots
    later(monkeypatch, 8 * 24 * 3600)
    upkeep(account).vacuum()
    assert list(account.look().vectors) == slots[:1]


def test_summaries_descriptions_and_tasks_go_with_their_files(tmp_path):
    account = opened(store := shutil.copytree(STORES / "format-1", tmp_path / "store"))
    failed = op.PutTask("t", "default", "add_resource", ("resources", "coast"), "failed", 1, 2e10, {}, "refused: moon")
    commit(account, noise(16), Draft.do, failed)
    texts = ["moon", "A red buoy.", "Summary 4a78a1d3.", "buoy.png"]
    assert all(holding(files_in(store), text) for text in texts)
    with pytest.MonkeyPatch.context() as patch:
        for name in ("tides.md", "buoy.png"):
            remove(account, f"viking://resources/coast/{name}")
        later(patch, 2 * 3600)
        upkeep(account).vacuum()
    assert [text for text in texts if holding(files_in(store), text)] == []
    assert run("check", "--data", store)[0] == 0


def test_a_worker_vacuums_by_itself_and_two_processes_agree_meanwhile(tmp_path, often):
    with SyncOpenViking(tmp_path, embedder="static") as one, SyncOpenViking(tmp_path) as two:
        one.write(URI, "A heron wades.", wait=True)
        assert two.find("heron", level=2).resources[0].uri == URI
        one.write(OTHER, "An otter swims.")
        one.rm(URI)
        for _ in range(2):
            assert [entry.uri for entry in two.ls("viking://resources")] == [OTHER]
            assert [hit.uri for hit in two.find("heron otter", level=2).resources] == [OTHER]
            assert two.read(OTHER) == "An otter swims."
            eventually(lambda: not holding(files_in(tmp_path), "heron"), 30)
        two.wait_processed()
        assert two.check_consistency().ok


def test_model_work_whose_blobs_were_moved_is_done_again(tmp_path, monkeypatch):
    texts, moved = embedding._texts, threading.Event()

    def late(blobs, source):
        if not isinstance(source, str) and not moved.is_set():
            upkeep(opened(tmp_path)).vacuum()
            moved.set()
        return texts(blobs, source)

    monkeypatch.setattr(embedding, "_texts", late)
    with SyncOpenViking(tmp_path, embedder="static") as client:
        assert client.write(URI, "A heron wades.", wait=True).vector_status == "complete"
    assert moved.is_set() and not opened(tmp_path).state.failures


def test_a_full_disk_stops_only_writes_and_compaction_and_only_while_it_is_full(tmp_path, monkeypatch, often, caplog):
    with SyncOpenViking(tmp_path, embedder="static") as client:
        client.write(URI, "A heron wades.", wait=True)
        client.write(OTHER, "secret")
        client.rm(OTHER)
    full, fsync = threading.Event(), os.fsync

    def filling(descriptor):
        if full.is_set():
            raise OSError(errno.ENOSPC, "No space left on device")
        fsync(descriptor)

    monkeypatch.setattr(os, "fsync", filling)
    full.set()
    with SyncOpenViking(tmp_path) as client:
        with pytest.raises(Unavailable, match=r"No space left.*Free some space"):
            client.write(OTHER, "lost")
        eventually(lambda: "Upkeep is waiting" in caplog.text, 30)
        assert client.find("heron").resources[0].passage.text == client.read(URI) == "A heron wades."
        full.clear()
        client.write(OTHER, "stored")
        eventually(lambda: not holding(files_in(tmp_path), "secret"), 30)
        assert (client.read(URI), client.read(OTHER)) == ("A heron wades.", "stored")


ADDING = """
import sys
from pathlib import Path
from viking_ray import SyncOpenViking
with SyncOpenViking(sys.argv[1], embedder="static") as client:
    for file in sorted(Path(sys.argv[2]).iterdir()):
        print(client.add_resource(file).root_uri, flush=True)
    sys.stdin.read()
"""


def test_a_process_killed_among_a_hundred_imports_needs_no_clean_up(tmp_path, folder, often):
    source = folder({f"n{number:03}.md": f"Note {number}." for number in range(100)})
    command = [sys.executable, "-c", ADDING, tmp_path / "store", source]
    with subprocess.Popen(command, stdin=subprocess.PIPE, stdout=subprocess.PIPE, text=True) as process:
        acknowledged = [process.stdout.readline().strip() for _ in range(50)]
        process.kill()
    with SyncOpenViking(tmp_path / "store") as client:
        client.wait_processed(timeout=60)
        found = client.glob("**/*.md", node_limit=200).matches
        assert [uri.rpartition("/")[0] for uri in found[:50]] == acknowledged
        assert [client.read(uri) for uri in found] == [f"Note {number}." for number in range(len(found))]
        eventually(lambda: [task.status for task in client.list_tasks(limit=200)] == ["completed"] * len(found), 30)


def test_a_read_only_client_follows_and_writes_nothing(tmp_path, monkeypatch, often):
    with SyncOpenViking(tmp_path, embedder="static") as client:
        client.write(URI, "A heron wades.", wait=True)
    monkeypatch.setenv("VIKING_RAY_READ_ONLY", "true")
    with SyncOpenViking(tmp_path) as client:
        write(opened(tmp_path), "An otter swims.")
        before = files_in(tmp_path)
        assert client.find("otter", level=2).resources[0].passage.text == "An otter swims."
        for change in (lambda: client.write(OTHER, "x"), lambda: client.rm(URI), lambda: client.add_resource(__file__)):
            with pytest.raises(FailedPrecondition, match="read-only"):
                change()
        time.sleep(0.3)
    assert run("vacuum", "--data", tmp_path)[0] == 1
    assert files_in(tmp_path) == before


def test_check_names_each_damaged_object_and_its_files(tmp_path):
    account = opened(tmp_path)
    write(account, noise(600_000))
    write(account, noise(600_000), uri=OTHER)
    write(account, "sound", uri="viking://resources/c.md")
    assert run("check", "--data", tmp_path) == (0, "Accounts: 1. Files: 3. Damaged objects: 0.\n")
    packs = [account.state.blobs[tree.get(account.state.root, ("resources", n)).text].object for n in ("a.md", "b.md")]
    (tmp_path / packs[0]).unlink()
    os.truncate(tmp_path / packs[1], 1000)
    write(account, "another text", uri="viking://resources/c.md")
    status, output = run("check", "--data", tmp_path, "--json")
    found = {each["object"]: each["uris"] for each in json.loads(output)["damaged"]}
    assert (status, found) == (1, {packs[0]: [URI], packs[1]: [OTHER]})
    assert "no store" in run("check", "--data", tmp_path / "typo")[1] and not (tmp_path / "typo").exists()


@pytest.mark.parametrize("folder", ["checkpoints", "floors"])
def test_a_lost_or_damaged_checkpoint_or_floor_is_never_misread(tmp_path, folder):
    write(account := opened(tmp_path), "precious")
    upkeep(account).vacuum()
    last = max((tmp_path / "accounts/default" / folder).iterdir())
    whole = last.read_bytes()
    for at in range(len(whole)):
        for data in (whole[:at], whole[:at] + bytes([whole[at] ^ 1]) + whole[at + 1 :]):
            last.write_bytes(data)
            with pytest.raises(Damaged, match=last.name):
                opened(tmp_path)
    assert f"{folder}/{last.name}" in run("check", "--data", tmp_path)[1]
    last.unlink()
    with pytest.raises(Damaged):
        opened(tmp_path)


def test_a_backup_is_whole_or_refused_and_overwrites_nothing(tmp_path, monkeypatch):
    store, backup = shutil.copytree(STORES / "format-1", tmp_path / "store"), tmp_path / "backup"
    with monkeypatch.context() as patch:
        patch.setattr(checkpoints, "publish", interrupt)
        assert run("backup", tmp_path / "cut", "--data", store)[0] == 1
    assert "never finished" in run("restore", tmp_path / "cut", "--data", tmp_path / "new")[1]
    with pytest.raises(FailedPrecondition, match="never finished"):
        SyncOpenViking(tmp_path / "cut").ls("viking://")
    assert run("backup", backup, "--data", store) == (0, f"Copied to {backup}. Accounts: 1. Files: 4.\n")
    assert "not empty" in run("backup", backup, "--data", store)[1]
    assert "not empty" in run("restore", backup, "--data", store)[1]
    assert run("restore", backup, "--data", tmp_path / "new")[0] == 0
    with SyncOpenViking(tmp_path / "new") as client:
        assert client.check_consistency().ok
        assert client.find("moon gravity").resources[0].uri == "viking://resources/coast/tides.md"


@pytest.mark.parametrize("target", ["memory://x", "s3:/bucket/x", "s3://key:se/cret@bucket/x", "store/accounts/copy"])
def test_a_backup_goes_nowhere_that_would_not_keep_it(tmp_path, monkeypatch, target):
    monkeypatch.chdir(tmp_path)
    write(opened(tmp_path / "store"), "precious")
    before = files_in(tmp_path)
    status, output = run("backup", target, "--data", "store")
    assert (status, "cret" in output, files_in(tmp_path)) == (1, False, before)


def test_a_backup_holds_no_removed_text_and_is_not_held_up_by_its_damage(tmp_path):
    account = opened(tmp_path / "store")
    write(account, "the secret")
    write(account, noise(600_000), uri=OTHER)
    write(account, "kept")
    (pack,) = (tmp_path / "store/accounts/default/packs").iterdir()
    os.truncate(pack, 1000)
    assert run("backup", tmp_path / "first", "--data", tmp_path / "store")[0] == 1
    remove(account, OTHER)
    assert run("backup", tmp_path / "copy", "--data", tmp_path / "store")[0] == 0
    assert holding(files_in(tmp_path / "copy"), "the secret") == [] and read(opened(tmp_path / "copy")) == "kept"


def test_a_vacuum_that_damage_holds_up_says_so(tmp_path):
    write(account := opened(tmp_path), "precious")
    (record,) = (tmp_path / "accounts/default/log").iterdir()
    record.write_bytes(b"\0" + record.read_bytes()[1:])
    status, output = run("vacuum", "--data", tmp_path)
    assert status == 1 and record.name in output
    remove(account)
    assert run("vacuum", "--data", tmp_path)[0] == run("check", "--data", tmp_path)[0] == 0


def test_nothing_that_is_not_the_stores_own_is_touched(tmp_path, folder, monkeypatch):
    theirs = {"accounts/default/packs/invoice.pdf": b"1", "accounts/default/log/1": b"2", "accounts/notes": b"3"}
    place = folder(theirs)
    for command in (["vacuum"], ["check"], ["backup", tmp_path / "copy"]):
        assert "no store" in run(*command, "--data", place)[1]
    with monkeypatch.context() as patch, pytest.raises(NotFound):
        patch.setenv("VIKING_RAY_READ_ONLY", "true")
        SyncOpenViking(place).ls()
    assert files_in(place) == theirs
    write(opened(place), "ours")
    assert run("vacuum", "--data", place)[0] == run("backup", tmp_path / "copy", "--data", place)[0] == 0
    assert theirs.items() <= files_in(place).items()


def test_a_store_that_is_replaced_while_it_is_open_takes_no_write(tmp_path):
    write(account := opened(tmp_path / "store"), "first")
    run("backup", tmp_path / "copy", "--data", tmp_path / "store")
    write(account, "second")
    (tmp_path / "store").rename(tmp_path / "old")
    for step in (lambda: None, lambda: run("restore", tmp_path / "copy", "--data", tmp_path / "store")):
        step()
        time.sleep(0.03)
        with pytest.raises(FailedPrecondition, match="replaced or removed"):
            write(account, "third")
    assert read(opened(tmp_path / "store")) == "first"


SCRIPT = """
import sys, time, viking_ray, viking_ray.store.floors as floors
floors.ERASE_SECONDS, time.time = 0.1, lambda real=time.time: real() + int(sys.argv[2]) * 86400
client = viking_ray.SyncOpenViking(sys.argv[1], embedder="static")
for number in range(30):
    client.write(f"viking://resources/{number}.md", f"Day {sys.argv[2]}, note {number}.")
"""


def test_scripts_that_never_close_or_linger_exit_cleanly_and_still_vacuum(tmp_path):
    write(account := opened(tmp_path), "the secret")
    remove(account)
    for day in "123":
        done = subprocess.run([sys.executable, "-c", SCRIPT, tmp_path, day], capture_output=True, text=True)
        assert (done.returncode, done.stderr) == (0, "")
    assert holding(files_in(tmp_path), "the secret") == []
