"""Each stated limit, tried just past its value on a gateway whose process is short of memory and CPU time."""

import gzip
import io
import json
import os
import socket
import subprocess
import sys
import tarfile
import zipfile
import zlib
from concurrent.futures import ThreadPoolExecutor
from contextlib import suppress
from functools import cache
from pathlib import Path

import httpx
import pytest
import zstandard
from conftest import eventually, free_port
from remotes import QUOTED, serving
from test_git import forge, git, operator  # noqa: F401
from test_locations import tarred

from viking_ray import limits
from viking_ray.limits import MIB
from viking_ray.routes import PREFIX, UPLOAD

pytestmark = pytest.mark.skipif(sys.platform != "linux", reason="No other system enforces a cap on memory.")
CAPPED = """
import asyncio, resource, sys
resource.setrlimit(resource.RLIMIT_DATA, (1536 * 2**20,) * 2)
resource.setrlimit(resource.RLIMIT_CPU, (300, 300))
from viking_ray.assembly import embedded
from viking_ray.config import load_config
from viking_ray.serve.app import create_app
from viking_ray.serve.port import Port

async def serve(engine):
    port = Port(create_app(engine, config), "127.0.0.1", int(sys.argv[2]))
    print(flush=True)
    await asyncio.to_thread(sys.stdin.read)

config = load_config(embedder="static", data=sys.argv[1])
with embedded(config) as engine:
    asyncio.run(serve(engine))
"""
TOP = "viking://resources/sea"
WIDE = f"{TOP}/0/wide.txt"


class Capped(httpx.Client):
    def must(self, route, **body):
        reply = self.post(route, json=body)
        assert reply.is_success, reply.text
        return reply.json()["result"]

    def traces(self):
        """The tree, the stored contents and uploads, and the temporary files, with those that have no name."""
        stored = {
            file for kind in ("packs", "uploads") for file in self.store.glob(f"*/*/{kind}/**/*") if file.is_file()
        }
        held = set()
        for descriptor in Path(f"/proc/{self.pid}/fd").iterdir():
            with suppress(OSError):
                held.add(descriptor.readlink())
        tree = self.get("fs/tree", params={"uri": "viking://", "include_tags": True, "output": "original"}).json()
        return (
            stored,
            tree["result"],
            [*self.temporary.iterdir(), *(file for file in held if self.temporary in file.parents)],
        )


@pytest.fixture(scope="module")
def capped(tmp_path_factory):
    """It holds 256 copies of a file of 1 MiB, and one more in another folder."""
    store, temporary, port = tmp_path_factory.mktemp("store"), tmp_path_factory.mktemp("temporary"), free_port()
    env = os.environ | {"TMPDIR": str(temporary), "VIKING_RAY_ROOT_KEY": "k" * 32}
    env |= {"VIKING_RAY_ALLOW_PRIVATE_NETWORKS": "1", "OPENBLAS_NUM_THREADS": "1"}
    command, url = [sys.executable, "-c", CAPPED, store, str(port)], f"http://127.0.0.1:{port}{PREFIX}"
    with (
        subprocess.Popen(command, env=env, stdin=subprocess.PIPE, stdout=subprocess.PIPE) as process,
        Capped(base_url=url, headers={"X-API-Key": "k" * 32}, trust_env=False, timeout=600) as http,
    ):
        try:
            assert process.stdout.readline()
            http.store, http.temporary, http.pid = store, temporary, process.pid
            http.headers["X-API-Key"] = http.must("admin/accounts", account_id="a", admin_user_id="u")["user_key"]
            http.must("content/write", uri=WIDE, content="heron".ljust(MIB, "\n"))
            for number in range(256):
                http.must("fs/cp", from_uri=WIDE, to_uri=f"{TOP}/0/{number}.txt")
            http.must("fs/mv", from_uri=f"{TOP}/0/0.txt", to_uri=f"{TOP}/last.txt")
            http.must("system/wait")
            yield http
        finally:
            process.kill()


@pytest.fixture
def http(capped):
    before = capped.traces()
    yield capped
    eventually(lambda: capped.traces() == before, 30)


def refusal(reply):
    assert reply.status_code == 400, reply.text[:500]
    assert len(reply.content) < 5000
    return reply.json()["error"]["message"]


def nested(levels):
    return {"op": "and", "conds": [nested(levels - 1)] if levels else []}


def appends(count):
    return {"root_uri": TOP, "operations": [{"uri": WIDE, "mode": "append", "content_base64": ""}] * count}


def tags(count):
    return {"op": "must", "field": "tags", "conds": ["a"] * count}


REQUESTS = {
    "file": ("content/write", lambda: {"uri": f"{TOP}/a", "content": "a" * (limits.FILE_BYTES + 1)}, "64 MiB"),
    "append": ("content/write", lambda: {"uri": WIDE, "mode": "append", "content": "a" * (63 * MIB + 1)}, "64 MiB"),
    "name": ("fs/mkdir", {"uri": f"{TOP}/{'é' * 128}"}, "255 bytes"),
    "depth": ("fs/mkdir", {"uri": TOP + "/a" * 63}, "64 levels"),
    "uri": ("fs/mkdir", {"uri": TOP.ljust(32_001, "/")}, "32000 characters"),
    "huge uri": ("fs/mkdir", lambda: {"uri": TOP + "/a" * 50 * MIB}, "32000 characters"),
    "query": ("search/find", {"query": "a" * 32_001}, "32000 characters"),
    "hits": ("search/find", {"query": "a", "limit": 1001}, "equal to 1000"),
    "targets": ("search/find", {"query": "a", "target_uri": [TOP] * 101}, "100 items"),
    "levels": ("search/find", lambda: {"query": "a", "level": "0," * 20 * MIB}, "100 items"),
    "contents": ("search/find", {"query": "heron", "level": 2, "limit": 257, "read_content": True}, "256 MiB"),
    "conditions": ("search/find", {"filter": tags(1001)}, "1000 conditions"),
    "filter depth": ("search/find", {"filter": nested(17)}, "16 deep"),
    "uri in a filter": ("search/find", {"filter": tags(0) | {"field": "uri", "conds": ["/" * 32_000]}}, "32000 char"),
    "json depth": ("search/find", b'{"a":' + b"[" * 201 + b"]" * 201 + b"}", "recursion limit"),
    "json values": ("search/find", lambda: {"filter": tags(limits.JSON_VALUES)}, "1,000,000 JSON values"),
    "empty values": (
        "search/find",
        lambda: b'{"\\\\":"\\"","a":[' + b"[]," * 40 * MIB + b"0]}",
        "1,000,000 JSON values",
    ),
    "pattern": ("search/grep", {"uri": TOP, "pattern": "a" * 2001}, "2000 characters"),
    "page": ("search/grep", {"uri": TOP, "pattern": "a", "node_limit": 1_000_001}, "equal to 1000000"),
    "context": ("search/grep", {"uri": TOP, "pattern": "a", "after_context": 101}, "equal to 100"),
    "matches": ("search/grep", {"uri": TOP, "pattern": "^", "node_limit": 10**6, "after_context": 100}, "256 MiB"),
    "braces": ("search/glob", {"pattern": "{1..65}"}, "64 patterns"),
    "many braces": ("search/glob", {"pattern": "{1..999999999}" * 99}, "64 patterns"),
    "glob depth": ("search/glob", {"pattern": "**/*/" * 32 + "a"}, "64 levels"),
    "tags": ("fs/attrs/set_tags", {"uri": WIDE, "tags": ["a"] * 101}, "100 items"),
    "tag": ("fs/attrs/set_tags", {"uri": WIDE, "tags": ["a" * 257]}, "256 characters"),
    "all tags": ("fs/attrs/set_tags", {"uri": WIDE, "tags": ["a", *(f"{n:250}" for n in range(16))]}, "4,000 char"),
    "batch": ("content/batch-write", lambda: appends(10_001), "10000 items"),
    "appends": ("content/batch-write", appends(257), "256 MiB"),
    "patterns": ("resources", {"path": "/", "include": ["a"] * 201}, "200 items"),
    "source": ("resources", {"path": "/" * 8001}, "8000 characters"),
    "secrets": ("privacy-configs/a/b", lambda: {"values": {"a": "a" * limits.PRIVACY_BYTES}}, "4 MiB"),
    "user id": ("admin/accounts/a/users", {"user_id": "u" * 129}, "{0,127}"),
}


@pytest.mark.parametrize("case", REQUESTS)
def test_a_request(http, case):
    route, body, limit = REQUESTS[case]
    body = body() if callable(body) else body
    assert limit in refusal(http.post(route, content=body if isinstance(body, bytes) else json.dumps(body)))


def test_what_is_just_within_is_served(http):
    assert http.must("search/find", query="heron ".ljust(32_000, "a"), limit=1000, filter=nested(16))["total"] > 256
    quoted = '{"a\\\\":[",,"]}' * limits.JSON_VALUES  # Text is not counted as values.
    assert http.must("search/glob", pattern="{1..64}", unknown=quoted, more=[0] * 999_990)["count"] == 0


def test_code_that_would_take_its_parser_hours_is_stored_as_text(capped):
    capped.must("content/write", uri="viking://resources/slow.go", content="otter " + "<!--" * 50_000, wait=True)
    assert capped.must("search/find", query="otter")["resources"][0]["uri"].endswith("slow.go")


def test_a_body_of_no_stated_length(http):
    assert "128 MiB" in refusal(http.post("content/write", content=iter([*[b" " * MIB] * 128, b" "])))


@pytest.mark.parametrize(
    ("route", "head", "limit"),
    [
        ("content/write", f"Content-Length: {limits.BODY_BYTES + 1}\r\n\r\n", b"128 MiB"),
        (UPLOAD, f"Content-Length: {limits.ARCHIVE_BYTES + MIB + 1}\r\n\r\n", b"2049 MiB"),  # With its form's share.
        (UPLOAD, "Endless: ".ljust(limits.HEAD_BYTES, "a"), b"64 KiB"),
    ],
    ids=["body", "upload", "headers"],
)
def test_a_head_is_enough_to_refuse(http, route, head, limit):
    with socket.create_connection(("127.0.0.1", http.base_url.port), 300) as connection:
        start = f"POST {PREFIX}{route} HTTP/1.1\r\nConnection: close\r\nX-API-Key: {http.headers['X-API-Key']}\r\n"
        connection.sendall((start + head).encode())
        answer = connection.makefile("rb").read()
    assert answer.startswith(b"HTTP/1.1 400") and limit in answer


def zipped(names, content=b"a", **declared):
    with zipfile.ZipFile(file := io.BytesIO(), "w") as archive:
        for name in names:
            archive.writestr(name, content)
            for field, value in declared.items():
                setattr(archive.getinfo(name), field, value)
    return file.getvalue()


@cache
def zeros(size):
    return {"content": zlib.compress(bytes(size), wbits=-15), "compress_type": 8, "CRC": zlib.crc32(bytes(size))}


def bomb(files, size=64 * MIB, declared=None):
    return zipped([f"{number}.txt" for number in range(files)], **zeros(size), file_size=declared or size)


def numbered(count, form="{}"):
    return [form.format(number) for number in range(count)]


def tar_of(headers):
    return gzip.compress(b"".join(headers) + bytes(1024), 1)


def office():
    return zipped(["[Content_Types].xml", "word/document.xml"], file_size=256 * MIB + 1)


FILES = {
    "expanded.zip": (lambda: zipped("ab", file_size=1024 * MIB + 1), "limit is 2048 MiB"),
    "entries.zip": (lambda: zipped(numbered(65_001)), "limit is 65000"),
    "folders.zip": (lambda: zipped(numbered(1301, "{}" + "/a" * 50)), "limit is 65000"),
    "names.zip": (lambda: zipped(numbered(512, "{:65500}")), "limit of 32 MiB"),
    "depth.zip": (lambda: zipped(["a/" * 56 + "a"]), "limit is 56 levels"),
    "file.zip": (lambda: bomb(1, limits.FILE_BYTES + 1), "limit of 64 MiB"),
    "nested.zip": (lambda: zipped(["inner.zip"], bomb(160)), "inner.zip: is not text"),
    "entries.tgz": (lambda: tar_of([tarfile.TarInfo("a").tobuf()] * 65_001), "limit is 65000"),
    "names.tgz": (lambda: tar_of([tarfile.TarInfo("a" * (MIB - 1)).tobuf(tarfile.GNU_FORMAT)] * 33), "limit of 32 MiB"),
    "links.tar": (lambda: tarred({"a": bytes(MIB)} | dict.fromkeys(numbered(2048), (b"1", "a"))), "limit is 2048 MiB"),
    "office.docx": (office, "limit of 512 MiB"),
}


def add(http, name, content):
    upload = http.post(UPLOAD, files={"file": (name, content)}).json()["result"]
    return http.post("resources", json=upload)


@pytest.mark.parametrize("name", FILES)
def test_an_upload(http, name):
    make, limit = FILES[name]
    assert limit in refusal(add(http, name, make()))


@pytest.mark.parametrize(
    ("encoding", "compress", "limit"), [("gzip", gzip.compress, "64 MiB"), ("zstd", zstandard.compress, "not by gzip")]
)
def test_a_compressed_download(http, encoding, compress, limit):
    with serving(lambda _: (200, {"Content-Encoding": encoding}, compress(bytes(limits.FILE_BYTES + 1)))) as web:
        assert limit in refusal(http.post("resources", json={"path": f"http://{web.host}/a.txt"}))


@pytest.mark.parametrize(("size", "widths", "limit"), [(MIB, [2049], "2048 MiB"), (1, [1000] * 3, "32 MiB of names")])
def test_a_tiny_repository_that_names_one_file_many_times(http, tmp_path, size, widths, limit):
    def put(*command, given):
        return subprocess.check_output(["git", "-C", repository, *command], input=given, text=True).strip()

    git("init", "-q", "--bare", repository := tmp_path / "a.git")
    entry = "100644 blob " + put("hash-object", "-w", "--stdin", given="a" * size)
    for width in widths:
        entry = "040000 tree " + put("mktree", given="".join(f"{entry}\t{name}\n" for name in range(width)))
    git("-C", repository, "update-ref", "HEAD", git("-C", repository, "commit-tree", "-m", "One", entry.split()[2]))
    with forge(repository) as web:
        assert limit in refusal(http.post("resources", json={"path": f"http://me:{QUOTED}@{web.host}/a.git"}))


def refuses_bombs(http, other):
    """F26. Each bomb is a few MB."""
    bombs = {"expands to 10240 MiB; the limit is 2048": bomb(160), "limit of 99 bytes": bomb(160, declared=99)}
    bombs["100000 entries; the limit is 65000"] = zipped(numbered(100_000))
    with ThreadPoolExecutor(3) as pool:
        replies = {limit: pool.submit(add, http, "a.zip", content) for limit, content in bombs.items()}
        while other() and not all(reply.done() for reply in replies.values()):
            pass
        assert all(limit in refusal(reply.result()) for limit, reply in replies.items()) and other()


def test_zip_bombs(http):
    refuses_bombs(http, lambda: http.must("search/find", query="heron")["total"])


def test_zip_bombs_on_a_cluster_while_another_caller_is_served(server, root):
    def served():
        other.must("content/write", uri=f"{root}/a.md", content="heron ", mode="append")
        return other.must("search/find", query="heron", target_uri=root)["total"]

    def traces():
        uploads = {file for file in server.data.glob("*/*/uploads/**/*") if file.is_file()}
        return uploads, other.must("search/glob", uri="viking://resources", pattern="*")

    place = {"base_url": server.url + PREFIX, "trust_env": False, "timeout": 600}
    with Capped(**place) as bomber, Capped(**place) as other:
        served()
        before = traces()
        refuses_bombs(bomber, served)
        assert traces() == before


def test_a_copy(capped):
    """The last test, since the gateway is then busy with this tree."""
    top = "viking://resources/large"
    operations = [{"uri": f"{top}/{number}{'/a' * 9}", "content": ""} for number in range(10_000)]
    capped.must("content/batch-write", root_uri=top, operations=operations, wait=False)
    reply = capped.post("fs/cp", json={"from_uri": top, "to_uri": f"{top}2", "recursive": True})
    assert "100,000 entries" in refusal(reply)
    assert capped.get("fs/stat", params={"uri": f"{top}2"}).status_code == 404
