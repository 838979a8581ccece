"""Encryption at rest: what a copy of the store, the caches and the logs gives away, and what a change to it can do."""

import hashlib
import io
import json
import os
import pickle
import random
import shutil
import subprocess
import tempfile
import zipfile
from concurrent.futures import ThreadPoolExecutor
from contextlib import suppress
from pathlib import Path

import psutil
import pytest
import zstandard
from conftest import COMMAND, Server, eventually
from gateway import ROOT_KEY, Gateway
from storage import URI, files_in, read, remove, upkeep, write
from test_index import corpus
from test_s3 import bucket, s3  # noqa: F401
from test_upkeep import STORES, interrupt, run, short_waits  # noqa: F401

from viking_ray import SyncOpenViking, scratch
from viking_ray.assembly import for_cluster
from viking_ray.config import Encryption, load_config
from viking_ray.doctor import locally
from viking_ray.errors import Damaged, FailedPrecondition, NotFound, VikingError
from viking_ray.identity import Identity
from viking_ray.store import cipher, keys, uploads
from viking_ray.store.account import Account
from viking_ray.store.blobs import key_of
from viking_ray.store.objects import Objects, seal
from viking_ray.store.reach import Reach

KEY, OTHER_KEY, VARIABLE = "5a" * 32, "c3" * 32, "VIKING_RAY_ENCRYPTION__KEY"
ACCOUNT, USER, TEXT, NAME, TAG, UPLOAD = MARKERS = [
    f"zebra{kind}" for kind in ("account", "user", "text", "name", "tag", "upload")
]


@pytest.fixture(autouse=True)
def keyed(monkeypatch, tmp_path):
    monkeypatch.setenv(VARIABLE, KEY)
    monkeypatch.setenv("VIKING_RAY_CACHE_DIR", str(tmp_path / "cache"))
    monkeypatch.setattr(scratch, "off_disk", False)


def unlocked(url, key=KEY):
    return keys.unlock(Objects(str(url)), Encryption(key=key), create=True)


def opened(url, key=KEY, account="default"):
    Reach.mark(objects := unlocked(url, key))
    return Account(objects, account)


def revealed(files, markers=MARKERS):
    """The markers in any name, byte or Zstandard frame, which by itself would hide most of them."""

    def readings(name, data):
        yield from (name.encode(), data)
        at = -1
        while (at := data.find(zstandard.FRAME_HEADER, at + 1)) >= 0:
            with suppress(zstandard.ZstdError):
                yield zstandard.ZstdDecompressor().decompressobj().decompress(data[at:])

    found = {}
    for name, data in files.items():
        for reading in readings(name, data):
            found |= {marker: name for marker in markers if marker.encode() in reading}
    return found


def open_temporary_files(folder):
    """They have no name, but Linux shows them among a process's descriptors."""
    found = {}
    for link in Path("/proc/self/fd").glob("*"):
        with suppress(OSError):
            if os.readlink(link).startswith(str(folder)):
                found[link.name] = link.read_bytes()
    return found


@pytest.mark.parametrize("encrypted", [False, True])
def test_markers_show_in_a_plain_bucket_and_its_cache_and_not_in_an_encrypted_one(s3, tmp_path, monkeypatch, encrypted):  # noqa: F811
    monkeypatch.setattr("viking_ray.index.segment.LARGE_POSTINGS", 500)
    if not encrypted:
        monkeypatch.delenv(VARIABLE)
    text, uri = f"The {TEXT} tides. " * 30, f"viking://~/resources/{NAME}/{NAME}.md"
    with SyncOpenViking(s3.url, embedder="static") as client:
        client.write(URI, "Another account's.")
    settings = for_cluster(load_config(embedder="static", data=s3.url))
    account, who = settings.account(ACCOUNT), Identity(ACCOUNT, USER)
    uploads.save(account.objects, who, f"{UPLOAD}.md", io.BytesIO(f"{UPLOAD} ".encode() * 30))
    seen = {}
    for _ in range(2):  # With its blobs in the log, and then with a checkpoint and a pack.
        with SyncOpenViking(s3.url, embedder="static", account=ACCOUNT, user=USER) as client:
            if not seen:
                client.write(uri, text)
                client.set_tags(uri, [f"kind={TAG}"])
                client.batch_write("viking://resources", corpus(300))
            client.wait_processed()
            assert client.find(TEXT, level=2).resources[0].uri.endswith(f"{NAME}.md")
            assert client.read(uri) == text
            eventually(lambda: list(tmp_path.glob("cache/*/segment-*")))
        seen |= s3.fs.cat(s3.fs.find(s3.url))
        cached = files_in(tmp_path / "cache")
        upkeep(account).vacuum()
    assert {name.split("/")[-2] for name in seen} >= {"log", "packs", "checkpoints", "floors"}
    assert any("+packs+" in name for name in cached)
    stored = [*MARKERS, "default"]
    assert set(revealed(seen, stored)) == set(stored * (not encrypted))
    in_cache = [ACCOUNT, TEXT, "NUMPY"]
    assert set(revealed(cached, in_cache + MARKERS * encrypted)) == set(in_cache * (not encrypted))
    assert not revealed(seen | cached, [hashlib.sha256(text.encode()).hexdigest()[:16], KEY])


def test_a_cluster_serves_and_ingests_an_encrypted_store_and_logs_nothing_of_it(tmp_path, folder):
    with zipfile.ZipFile(archive := tmp_path / "upload.zip", "w") as zipped:
        zipped.writestr(f"{NAME}.md", f"Uploaded {UPLOAD} about glaciers.")
    source = folder({f"{NAME}.md": f"Ingested {TEXT} about volcanoes."})
    (work := tmp_path / "work").mkdir()
    env = os.environ | {
        "VIKING_RAY_CACHE_DIR": str(work / "cache"),
        "TMPDIR": str(work),
        "VIKING_RAY_ROOT_KEY": ROOT_KEY,
    }
    with Server(work, "--import", source, env=env) as server, SyncOpenViking(url=server.url, api_key=ROOT_KEY) as root:
        with SyncOpenViking(url=server.url, api_key=root.admin_register_user("default", "ann").user_key) as client:
            assert client.find(TEXT, level=2).resources[0].uri == f"viking://resources/source/{NAME}.md"
        with SyncOpenViking(url=server.url, api_key=root.admin_create_account(ACCOUNT, USER).user_key) as client:
            client.add_resource(archive, to="viking://~/resources/up", tags=[f"kind={TAG}"], wait=True)
            assert client.find(UPLOAD, level=2).resources[0].uri == f"viking://user/{USER}/resources/up/{NAME}.md"
            client.privacy_set("skill", NAME, {"token": TEXT})
            with pytest.raises(NotFound):
                client.read(f"viking://resources/{NAME}.md")
            assert client.admin_get_user(ACCOUNT, USER).role == "admin"
        processes = psutil.Process(server.process.pid).children(recursive=True)
        words = []
        for process in processes:
            with suppress(psutil.Error):
                words += process.cmdline()
        logs = files_in(Path(next(word for word in words if word.startswith("--log_dir=")).partition("=")[2]))
    prefix = unlocked(server.data).folder(ACCOUNT)
    assert max(os.listdir(server.data / prefix / "heads")) == max(os.listdir(server.data / prefix / "log"))
    assert any(name.startswith("worker-") for name in logs)
    secrets = [KEY, unlocked(server.data).key.get_secret_value().hex()]
    assert revealed(files_in(work) | logs | {"commands": " ".join(words).encode()}, MARKERS + secrets) == {}


def test_a_dry_run_on_a_cluster_stores_no_key(tmp_path, folder, head):
    command = [COMMAND, "ingest", folder({"a.md": "tides"}), "--data", tmp_path / "store", "--embedder", "static"]
    done = subprocess.run([*command, "--dry-run", "--json"], env=head.env | {VARIABLE: KEY}, capture_output=True)
    assert json.loads(done.stdout)["files"] == {"done": 1}, done.stderr
    assert not (tmp_path / "store").exists()


@pytest.mark.skipif(not psutil.LINUX, reason="reads /proc")
def test_a_temporary_file_behaves_as_a_file_and_shows_nothing(tmp_path, monkeypatch):
    monkeypatch.setattr(tempfile, "tempdir", str(tmp_path))
    chance, model = random.Random(0), io.BytesIO()
    with scratch.file() as file, tempfile.TemporaryFile() as plain:
        for _ in range(300):
            at, size = chance.randint(0, model.seek(0, 2)), chance.choice([1, 7, 1000, 20_000])
            assert file.seek(at) == model.seek(at)
            if chance.random() < 0.5:
                assert file.write(TEXT.encode() * size) == model.write(TEXT.encode() * size)
            assert (file.read(5 * size), file.tell()) == (model.read(5 * size), model.tell())
        for each in (plain, file):
            each.write(UPLOAD.encode() if each is plain else TEXT.encode())
            each.flush()
        assert len(on_disk := open_temporary_files(tmp_path)) == 2 and set(revealed(on_disk)) == {UPLOAD}


def test_temporary_folders_leave_the_disk_once_a_key_is_held(tmp_path, monkeypatch):
    monkeypatch.setattr(scratch, "MEMORY", str(memory := tmp_path / "memory"))
    with scratch.folder() as folder:
        assert Path(folder).parent == Path(tempfile.gettempdir())
    opened(tmp_path / "store")
    with pytest.raises(FailedPrecondition, match="VIKING_RAY_SCRATCH_DIR"):
        scratch.folder()
    memory.mkdir()
    for parent in (memory, tmp_path):
        with scratch.folder() as folder:
            assert Path(folder).parent == parent
        monkeypatch.setenv("VIKING_RAY_SCRATCH_DIR", str(tmp_path))


def test_a_change_to_any_byte_of_any_object_is_found(tmp_path):
    account = opened(store := tmp_path / "store")
    write(account, "in a pack")
    upkeep(account).vacuum()
    write(account, "in the log", uri=URI + "2")

    def read_all():
        account = opened(store)
        return [account.blobs.read(location) for location in account.state.blobs.values()]

    files = {name: data for name, data in files_in(store).items() if name != "probe" and data}  # Markers are empty.
    last_floor = account.floors.name(account.floors.read().index)
    files = {name: data for name, data in files.items() if "/floors/" not in name or name == last_floor}
    assert len(files) == 7 and read_all()
    for name, whole in files.items():
        for at in {*range(min(40, len(whole))), *range(0, len(whole), 13), len(whole) - 1}:
            for changed in (whole[:at] + bytes([whole[at] ^ 1]) + whole[at + 1 :], whole[:at]):
                (store / name).write_bytes(changed)
                with pytest.raises(Damaged, match=f"object {name} "):
                    read_all()
        (store / name).write_bytes(whole)


def test_a_frame_opens_only_in_its_own_place_and_a_plain_one_nowhere(tmp_path):
    places = []
    for name in ("a", "a", "b"):
        (stager := opened(tmp_path, account=name).stager()).add(key_of(b"pay"), b"pay")
        stager.add(key_of(b"owe"), b"owe")
        places += [blob.location for blob in stager.finish(0).packed]
    blobs, (first, *_) = opened(tmp_path).blobs, places
    frames = [(tmp_path / each.object).read_bytes()[each.start : each.end] for each in places]
    assert blobs.read(first) == b"pay" and len(set(map(len, frames))) == 1
    for frame in [*frames[1:], seal(b"owe")]:
        (tmp_path / first.object).write_bytes(frame)
        with pytest.raises(Damaged, match=f"{first.object} fails authentication"):
            blobs.read(first)


def test_a_wrong_or_missing_key_is_refused_with_its_cure_and_changes_nothing(tmp_path, monkeypatch):
    write(opened(store := tmp_path / "store"), "private")
    plain = shutil.copytree(STORES / "format-1", tmp_path / "plain")

    def refused(store, key, message):
        monkeypatch.setenv(VARIABLE, key) if key else monkeypatch.delenv(VARIABLE)
        before = files_in(store)
        with pytest.raises(VikingError, match=message), SyncOpenViking(store, embedder="static") as client:
            client.write(URI, "plain")
        assert files_in(store).keys() - {"probe"} == before.keys() - {"probe"}

    refused(store, OTHER_KEY, "wrong key")
    assert "wrong key" in run("check", "--data", store)[1]
    assert not list(locally(load_config(data=str(store))))[1].ok
    refused(store, None, r"is encrypted.*\[encryption\]")
    with pytest.raises(FailedPrecondition, match="is encrypted"):
        Account(Objects(str(store)), "default")
    refused(plain, KEY, "viking-ray encrypt")
    (plain / "id").unlink(missing_ok=True)
    refused(plain, KEY, "viking-ray encrypt")
    (store / "id").write_bytes(seal(b"sixteen bytes..."))
    refused(store, KEY, "id fails authentication")
    (store / "id").unlink()
    refused(store, None, "is encrypted")


def test_a_lost_key_of_an_account_is_named_and_stops_a_backup_but_no_other_account(tmp_path):
    for name in ("a", "b"):
        write(account := opened(store := tmp_path / "store", account=name), name)
    (store / account.folder / "key").unlink()
    for command in (["check"], ["backup", tmp_path / "backup"]):
        code, output = run(*command, "--data", store)
        assert code == 1 and f"{account.folder}/key is missing" in output
    assert unlocked(store).accounts(damage=[]) == ["a"] and read(opened(store, account="a")) == "a"


def test_racing_processes_agree_on_the_keys_and_a_reader_makes_none(tmp_path):
    with ThreadPoolExecutor(6) as pool:
        accounts = list(pool.map(opened, [tmp_path] * 6))
        assert not accounts[0].objects.has_account("default") and not (tmp_path / "accounts").exists()
        list(pool.map(lambda n: write(accounts[n % 6], f"{n}\n", "append"), range(24)))
    assert sorted(map(int, read(opened(tmp_path)).split())) == list(range(24))
    assert (objects := unlocked(tmp_path)).has_account("default") and objects.accounts() == ["default"]


def test_other_processes_get_the_stores_key_and_not_the_root_key(tmp_path):
    config = load_config(embedder="static", data=str(tmp_path / "store"))
    settings = pickle.loads(sent := pickle.dumps(for_cluster(config)))
    write(account := settings.account("new"), "tides")
    reach = pickle.loads(pickle.dumps(Reach.of(account.objects)))
    assert reach.blobs().read(account.state.blobs[key_of(b"tides")]) == b"tides"
    shown = repr((config, settings, reach, vars(reach.blobs().objects)["_key"])) + settings.config.model_dump_json()
    assert KEY.encode() not in sent and KEY not in shown and repr(reach.key.get_secret_value()) not in shown


def test_the_key_file_is_known_to_the_actors_as_what_no_import_may_take(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    monkeypatch.delenv(VARIABLE)
    monkeypatch.setenv(f"{VARIABLE}_FILE", "tides.txt")
    run("make-key", "tides.txt")
    settings = pickle.loads(pickle.dumps(for_cluster(load_config(embedder="static", data="store"))))
    assert settings.config.own_paths == [str(tmp_path / "store"), str(tmp_path / "tides.txt")]


def test_a_rotation_rewrites_no_data_survives_a_crash_and_disturbs_no_server(tmp_path, monkeypatch):
    write(running := opened(store := tmp_path / "store"), "kept")
    file = tmp_path / "new.key"
    assert run("make-key", file)[0] == 0 and file.stat().st_mode & 0o077 == 0
    new, before = file.read_text(), files_in(store)
    assert run("make-key", file)[0] == 1 and file.read_text() == new
    with monkeypatch.context() as patch:
        patch.setattr(Objects, "delete", interrupt)
        assert run("rotate-key", file, "--data", store)[0] != 0
    assert read(opened(store)) == read(opened(store, new)) == "kept"
    for _ in range(2):
        assert run("rotate-key", file, "--data", store)[0] == 0
    after = files_in(store)
    assert {name.split("/")[0] for name, _ in before.items() ^ after.items()} == {"keys"} and len(after) == len(before)
    with pytest.raises(FailedPrecondition, match="wrong key"):
        opened(store)
    write(Account(running.objects, "later"), "made by a process that had the old key")
    assert read(opened(store, new, "later")).startswith("made by")
    file.write_text(OTHER_KEY)
    assert "wrong key" in run("rotate-key", file, "--data", store)[1]


def test_a_store_is_converted_backed_up_restored_and_converted_back(tmp_path, monkeypatch):
    def answers(store):
        with SyncOpenViking(store) as client:
            uris = client.glob("**/*.*").matches
            hits = [(hit.uri, hit.score) for hit in client.find("moon gravity").resources]
            return [client.download(uri) for uri in uris], hits

    plain = shutil.copytree(STORES / "format-1", tmp_path / "plain")
    encrypted, backup, restored, back = (tmp_path / name for name in ("encrypted", "backup", "restored", "back"))
    assert "viking-ray encrypt" in run("backup", backup, "--data", plain)[1]
    assert "Files: 4" in run("encrypt", encrypted, "--data", plain)[1]
    assert run("encrypt", tmp_path / "twice", "--data", encrypted)[0] == 1
    assert run("backup", backup, "--data", encrypted)[0] == run("restore", backup, "--data", restored)[0] == 0
    assert run("decrypt", back, "--data", restored)[0] == run("check", "--data", restored)[0] == 0
    words = ["tides.md", "green tea", "default"]
    assert [len(revealed(files_in(each), words)) for each in (encrypted, backup, restored, back)] == [0, 0, 0, 3]
    monkeypatch.setenv("VIKING_RAY_READ_ONLY", "true")
    found = answers(restored)
    monkeypatch.delenv(VARIABLE)
    assert found == answers(plain) == answers(back) and len(found[0]) == 4


def test_an_encrypted_store_of_format_1_opens_whole(tmp_path):
    with Gateway(shutil.copytree(STORES / "format-1-encrypted", tmp_path / "store")) as gateway:
        first = gateway.client(gateway.root.admin_register_user("default", "default").user_key)
        assert first.read("viking://~/memories/tea.md") == "Drinks green tea. No sugar."
        assert first.find("moon gravity").resources[0].uri == "viking://resources/coast/tides.md"
        ann = gateway.client((STORES / "format-1-encrypted.user-key").read_text().strip())
        assert ann.read("viking://user/ann/memories/port.md") == "Sails from Brest."
        assert ann.privacy_get("skill", "tides")["current"]["values"] == {"token": "not-a-real-one"}
    assert run("check", "--data", tmp_path / "store")[0] == 0


def test_a_vacuum_erases_what_even_the_key_could_read(tmp_path):
    account = opened(tmp_path)
    write(account, TEXT)
    write(account, "kept", uri=URI + "2")
    upload = uploads.save(account.objects, Identity(), "a.md", io.BytesIO(b"waiting"))
    remove(account)

    def decrypted():
        found = {}
        for name, data in files_in(tmp_path).items():
            starts = [at for at in range(len(data)) if data.startswith(cipher.MAGIC, at)] * name.startswith("accounts")
            for start, end in zip(starts, [*starts[1:], len(data)], strict=False):
                for behind in (0, 4, 8):  # The next frame's length, or a record's trailer.
                    with suppress(Damaged):
                        found[f"{name}@{start}"] = account.objects.unseal(data[start : end - behind], name, start)
        return found

    assert revealed(decrypted())
    assert run("vacuum", "--data", tmp_path)[0] == 0
    assert not revealed(decrypted()) and b"kept" in decrypted().values()
    assert read(opened(tmp_path), URI + "2") == "kept"
    assert uploads.load(unlocked(tmp_path), Identity(), upload, file := io.BytesIO()) == "a.md"
    assert file.read() == b"waiting"
