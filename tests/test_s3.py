"""The store on a real MinIO, behind a proxy that counts requests and spoils some."""

import http.client
import io
import os
import threading
import uuid
from concurrent.futures import ThreadPoolExecutor
from http.server import BaseHTTPRequestHandler, ThreadingHTTPServer
from pathlib import Path
from types import SimpleNamespace

import pytest
from conftest import free_port
from minio_server import minio
from s3fs import S3FileSystem
from storage import files_in, holding, opened, read, remove, upkeep, write
from viking_ray.jobs.coordinator import Terms

from viking_ray import SyncOpenViking, requests
from viking_ray.assembly import for_cluster
from viking_ray.catalog import tasks
from viking_ray.catalog.writing import batch_write
from viking_ray.config import load_config
from viking_ray.errors import Damaged, FailedPrecondition, Unavailable
from viking_ray.identity import Identity
from viking_ray.store import uploads
from viking_ray.store.account import Account
from viking_ray.store.objects import Objects
from viking_ray.upkeep import checking, copying


class Proxy(BaseHTTPRequestHandler):
    protocol_version, disable_nagle_algorithm = "HTTP/1.1", True

    def forward(self):
        body = self.rfile.read(int(self.headers.get("Content-Length", 0)))
        self.server.seen.append((self.command, self.path))
        fault = self.server.fault(self.command)
        if denied_key := self.server.find_denied_key(self.command, self.path, body):
            error = f"<Error><Key>{denied_key}</Key><Code>AccessDenied</Code><Message>Access Denied</Message></Error>"
            is_bulk = self.command == "POST"
            status, headers = 200 if is_bulk else 403, []
            data = (f"<DeleteResult>{error}</DeleteResult>" if is_bulk else error).encode()
        elif isinstance(fault, tuple):
            status, headers, data = (
                fault[0],
                [],
                f"<Error><Code>{fault[1]}</Code><Message>No</Message></Error>".encode(),
            )
        elif fault == "silent":
            self.close_connection = True
            return self.rfile.read(1)
        else:
            if fault == "overwrite":
                self.send_response(200)
                self.send_header("Content-Length", "0")
                return self.end_headers()
            upstream = http.client.HTTPConnection(self.server.upstream)
            upstream.request(self.command, self.path, body, dict(self.headers))
            reply = upstream.getresponse()
            status, headers, data = reply.status, reply.getheaders(), reply.read()
            upstream.close()
        if fault == "lost":
            self.close_connection = True
            return None
        self.send_response_only(status)
        for name, value in headers:
            if name.lower() not in ("content-length", "transfer-encoding", "connection"):
                self.send_header(name, value)
        self.send_header("Content-Length", str(len(data)))
        self.end_headers()
        self.close_connection = fault == "cut"
        self.wfile.write(data[: len(data) // 2] if fault == "cut" else data)

    do_GET = do_PUT = do_POST = do_DELETE = do_HEAD = forward

    def log_message(self, *_):
        pass


@pytest.fixture(scope="module")
def bucket(tmp_path_factory):
    with minio(tmp_path_factory.mktemp("minio")) as env, ThreadingHTTPServer(("127.0.0.1", 0), Proxy) as proxy:
        login = {"key": env["AWS_ACCESS_KEY_ID"], "secret": env["AWS_SECRET_ACCESS_KEY"]}
        proxy.fs = S3FileSystem(endpoint_url=env["AWS_ENDPOINT_URL"], use_listings_cache=False, **login)
        proxy.fs.mkdir("bucket")
        proxy.upstream = env["AWS_ENDPOINT_URL"].removeprefix("http://")
        proxy.env = env | {"AWS_ENDPOINT_URL": f"http://127.0.0.1:{proxy.server_port}"}
        threading.Thread(target=proxy.serve_forever, daemon=True).start()
        yield proxy
        proxy.shutdown()


@pytest.fixture
def s3(bucket, monkeypatch, tmp_path):
    for name, value in (bucket.env | {"VIKING_RAY_CACHE_DIR": str(tmp_path / "cache")}).items():
        monkeypatch.setenv(name, value)
    monkeypatch.setattr("viking_ray.store.floors.TRUST_SECONDS", 0.02)
    monkeypatch.setattr("viking_ray.store.floors.ERASE_SECONDS", 0.03)
    bucket.seen, bucket.fault, bucket.url = [], lambda method: None, f"s3://bucket/tmp/{uuid.uuid4().hex}"
    bucket.find_denied_key = lambda method, path, body: None
    S3FileSystem.clear_instance_cache()  # A client keeps the variables that it was made with.
    yield bucket
    S3FileSystem.clear_instance_cache()


def once(method, fault):
    left = [fault]
    return lambda asked: left.pop() if asked == method and left else None


def test_racing_writers_lose_no_append(s3):
    accounts = [opened(s3.url) for _ in range(3)]
    with ThreadPoolExecutor(3) as pool:
        list(pool.map(lambda n: write(accounts[n % 3], f"{n}\n", "append"), range(18)))
    assert sorted(map(int, read(opened(s3.url + "/")).split())) == list(range(18))


def test_a_store_moves_from_disk_and_a_warm_query_only_looks(s3, monkeypatch):
    copying.copy(Objects(str(Path(__file__).parent / "stores/format-1"), read_only=True), Objects(s3.url))
    monkeypatch.setattr("viking_ray.store.floors.TRUST_SECONDS", 1000)
    monkeypatch.setattr("viking_ray.hosts.TICK_SECONDS", 1000)
    monkeypatch.setenv("VIKING_RAY_READ_ONLY", "true")
    s3.seen.clear()
    with SyncOpenViking(s3.url) as client:
        assert client.find("moon gravity").resources[0].uri == "viking://resources/coast/tides.md"
        assert {method for method, _ in s3.seen} == {"GET"}
        s3.seen.clear()
        client.find("moon gravity")
        assert [(method, path.split("/")[-2]) for method, path in s3.seen] == [("GET", "log")]


def test_packs_are_read_in_cached_blocks_which_heal_and_are_erased(s3, tmp_path):
    texts = {f"viking://resources/d/{number}.txt": os.urandom(4000).hex() for number in range(300)}
    request = requests.BatchWrite.parse(
        {"root_uri": "viking://resources", "operations": [{"uri": uri, "content": text} for uri, text in texts.items()]}
    )
    batch_write(account := opened(s3.url), "k", Identity(), requests.Quota(), request)
    write(account, "in the log")

    def fetches():
        s3.seen.clear()
        fresh = opened(s3.url)
        assert set(texts.values()) < {fresh.blobs.read(at).decode("latin-1") for at in fresh.state.blobs.values()}
        return sum("/packs/" in path for _, path in s3.seen)

    assert (fetches(), fetches()) == (2, 0)
    blocks = sorted((tmp_path / "cache").glob("*/*"))
    assert [block.name.split("+")[2] for block in blocks] == ["packs", "packs"]
    blocks[0].write_bytes(b"VKR\x09" + blocks[0].read_bytes()[4:])
    assert (0 < fetches() <= 3, fetches()) == (True, 0)
    remove(account, "viking://resources/d")
    upkeep(account).vacuum()
    assert files_in(tmp_path / "cache") == {}
    stored = s3.fs.cat(s3.fs.find(s3.url))
    assert holding(stored, min(texts.values())) == []
    assert checking.check(account.objects, "default") == (1, [])
    s3.fs.pipe_file(holding(stored, "in the log")[-1], b"")
    with pytest.raises(Damaged):
        read(opened(s3.url))


@pytest.mark.parametrize("method", ["PUT", "GET"])
def test_a_passing_fault_is_tried_again_and_commits_once(s3, method):
    account = opened(s3.url)
    faults = ["lost", (500, "InternalError"), (503, "SlowDown"), (409, "ConditionalRequestConflict"), "cut"]
    for fault in faults:
        s3.fault = once(method, fault)
        write(account, "a", "append")
    assert (read(opened(s3.url)), account.state.number) == ("a" * len(faults), len(faults))


@pytest.mark.parametrize("fault", ["lost", "silent", (500, "InternalError")], ids=str)
def test_a_lasting_fault_is_an_error_that_may_pass(s3, monkeypatch, fault):
    monkeypatch.setattr(S3FileSystem, "read_timeout", 0.2 if fault == "silent" else 15)
    s3.fault = lambda method: fault
    with pytest.raises(Unavailable, match="then retry"):
        Objects(s3.url).get("id")
    assert len(s3.seen) <= 8


def test_a_wrong_set_up_is_refused_when_the_store_is_opened(s3, monkeypatch):
    def refused(kind, message, url=s3.url, **env):
        S3FileSystem.clear_instance_cache()
        with monkeypatch.context() as patch, pytest.raises(kind, match=message):
            for name, value in env.items():
                patch.setenv(name, value)
            SyncOpenViking(url, embedder="static").ls("viking://")

    refused(FailedPrecondition, "bucket does not exist", "s3://missing/store")
    refused(FailedPrecondition, "signature", AWS_SECRET_ACCESS_KEY="wrong")
    refused(FailedPrecondition, "credentials", AWS_SECRET_ACCESS_KEY="")
    refused(Unavailable, "connect", AWS_ENDPOINT_URL=f"http://127.0.0.1:{free_port()}")
    s3.fault = lambda method: "overwrite" if method == "PUT" else None
    refused(FailedPrecondition, "no put-if-absent")
    s3.fault = lambda method: (403, "AccessDenied") if method == "PUT" else None
    refused(FailedPrecondition, "permissions")


@pytest.fixture
def virtual_clock(monkeypatch):
    """For the retry loop alone, whose sleeps then take no time."""
    clock = SimpleNamespace(now=0.0)
    clock.monotonic = lambda: clock.now
    clock.sleep = lambda seconds: setattr(clock, "now", clock.now + seconds)
    monkeypatch.setattr("viking_ray.store.failures.time", clock)
    return clock


@pytest.mark.parametrize("fault", [(503, "SlowDown"), (429, "TooManyRequests")], ids=str)
def test_throttling_is_waited_out_with_backoff(s3, virtual_clock, fault):
    account = opened(s3.url)
    s3.seen.clear()
    s3.fault = lambda method: fault if virtual_clock.now < 10 else None
    write(account, "once", "append")
    assert len(s3.seen) < 30
    assert read(opened(s3.url)) == "once"
    s3.fault = lambda method: fault
    with pytest.raises(Unavailable, match="throttled"):
        account.look()


def test_a_job_waits_for_the_store_as_long_as_for_a_model(s3, virtual_clock, monkeypatch):
    monkeypatch.setenv("VIKING_RAY_INGEST__PATIENCE_MINUTES", "2")
    terms = Terms(for_cluster(load_config(embedder="static", data=s3.url)), "default", [])
    account = Account(terms.objects(), "default")
    s3.fault = lambda method: (503, "SlowDown") if virtual_clock.now < 60 else None
    write(account, "stored")
    s3.fault = lambda method: (500, "InternalError")
    with pytest.raises(Unavailable):
        account.look()
    assert 180 <= virtual_clock.now < 190


def deny_deletion(s3, key):
    """Have DeleteObject and DeleteObjects answer for `key` as S3 does under a policy that denies it."""

    def find_denied_key(method, path, body):
        is_denied = (method == "DELETE" and path.endswith(key)) or (method == "POST" and key.encode() in body)
        return key if is_denied else None

    s3.find_denied_key = find_denied_key


def test_an_upload_that_may_not_be_deleted_fails_the_erasure(s3):
    account, user = opened(s3.url), Identity("default", "ann")
    upload = uploads.save(account.objects, user, "a.md", io.BytesIO(b"private"))
    deny_deletion(s3, f"{upload}/0")
    with pytest.raises(FailedPrecondition, match="Access Denied"):
        uploads.discard_all(account.objects, user)
    task = account.commit("k", lambda draft: tasks.start_erasure(draft, "default", "delete_user", user.home))
    upkeep(account)._run()
    status = tasks.erasure(account, task["task_id"])
    assert status["status"] == "failed" and "Access Denied" in status["error"]


def test_a_record_that_may_not_be_deleted_fails_the_vacuum_and_keeps_no_other(s3):
    account = opened(s3.url)
    for number in range(20):
        write(account, f"secret {number}")
    remove(account)
    deny_deletion(s3, f"log/{1:020}")
    with pytest.raises(FailedPrecondition, match="Access Denied"):
        upkeep(account).vacuum()
    assert len(holding(s3.fs.cat(s3.fs.find(s3.url)), "secret")) == 1
