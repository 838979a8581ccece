"""Addresses, local sources, tars and buckets."""

import io
import json
import os
import tarfile
import time

import botocore.session
import fsspec
import pytest
from fsspec.implementations.memory import MemoryFileSystem
from minio_server import KEY, SECRET, minio
from remotes import QUOTED, TOKEN, reasons, refused, take

from viking_ray import limits
from viking_ray.errors import InvalidArgument, NotFound, PermissionDenied
from viking_ray.ingest.addresses import has_credentials, is_network_url, name_of, origin_of, repository_of
from viking_ray.ingest.generated import reason_to_skip


def tarred(files, compression=""):
    with tarfile.open(fileobj=(file := io.BytesIO()), mode=f"w:{compression}") as archive:
        for name, content in files.items():
            member = tarfile.TarInfo(name)
            if isinstance(content, tuple):
                (member.type, member.linkname), content = content, b""
            member.size = len(content)
            archive.addfile(member, io.BytesIO(content))
    return file.getvalue()


@pytest.mark.parametrize(
    ("location", "name", "origin", "network"),
    [
        (f"https://me:{QUOTED}@h.example/a/b.git", "b", "https://h.example/a/b.git", True),
        (f"https://me:{TOKEN}#@h.example/a/b.git/", "b", "https://h.example/a/b.git/", True),
        ("git+https://t0ken@h.example/next.js", "next.js", "git+https://h.example/next.js", True),
        ("https://h.example/a%20b.pdf?X-Amz-Signature=1", "a b", "https://h.example/a%20b.pdf", True),
        ("https://h.example/a.tar.gz?k=0123456789abcdef", "a", "https://h.example/a.tar.gz", True),
        ("https://h.example:8443/@me/std::vector?page=2", "std::vector", None, True),
        ("https://h.example/pdf/2401.12345v2", "2401.12345v2", None, True),
        ("https://h.example:8443/", "h.example", None, True),
        ("http://[::1]:8/a.html", "a", None, True),
        ("git@h.example:b.git", "b", None, True),
        ("ssh://git@h.example:2222/a/b", "b", None, True),
        ("https://github.com/a/b/tree/main/docs", "b", None, True),
        ("s3://my.bucket", "my.bucket", None, False),
        ("s3://bucket/a/docs.old/", "docs.old", None, False),
        (f"zip://::sftp://me:{QUOTED}@h.example/a.zip", "a", "zip://::sftp://h.example/a.zip", False),
        ("https://h.example/a::file:///b.md", "b", None, False),
        ("git+ext::sh -c x://y", "y", None, False),
    ],
)
def test_addresses(location, name, origin, network):
    assert (name_of(location), origin_of(location), is_network_url(location)) == (name, origin or location, network)
    assert has_credentials(location) == bool(origin)


def test_which_addresses_are_repositories():
    expected = {
        "https://github.com/a/b/": ("https://github.com/a/b.git", ""),
        "https://github.com/a/b?tab=readme": ("https://github.com/a/b.git", ""),
        "https://github.com/a/b/tree/x/y": ("https://github.com/a/b.git", "x/y"),
        "https://gitlab.com/a/b/c/-/tree/v1": ("https://gitlab.com/a/b/c.git", "v1"),
        "git+https://h.example/b.git@v1": ("https://h.example/b.git", "v1"),
        "https://github.com/a/b/issues/1": None,
        "https://gitlab.com/a/b/-/issues": None,
        "https://github.com/topics/search": None,
        "https://h.example/a/b": None,
    }
    assert {location: repository_of(location) for location in expected} == expected


def test_local_locations(folder, monkeypatch):
    source = folder({"a.md": "a", "d/b.txt": "b"}, "v1.2")
    monkeypatch.chdir(source)
    for location in (".", source, source.as_uri()):
        found, contents = take(location)
        assert (found.name, found.origin, found.commit, found.complete) == ("v1.2", str(source), "", True)
        assert contents == {"a.md": b"a", "d/b.txt": b"b"}
    assert (take("d/b.txt")[0].name, take("d", source_name="x.y")[0].name) == ("b", "x.y")
    refused(NotFound, "no file or folder", "missing")
    refused(InvalidArgument, "is empty", "")
    for location in (source, source.as_uri(), f"git+{source.as_uri()}", f"simplecache::{source.as_uri()}", "memory://"):
        assert not is_network_url(str(location))
        refused(PermissionDenied, "Upload", location, guarded=True)


def test_a_stamp_sees_an_edit_that_keeps_size_and_time(folder):
    file = folder({"a.md": "old"}) / "a.md"
    stamps = [take(file.parent)[0].items[0].stamp]
    for text in ("one", "two"):
        time.sleep(0.02)
        file.write_text(text)
        os.utime(file, (1e9, 1e9))
        stamps += [take(location)[0].items[0].stamp for location in (file, file.parent)]
    assert stamps[0] == "" != stamps[1] == stamps[2] != stamps[3] == stamps[4]


@pytest.mark.parametrize("suffix", ["tar", "tar.gz", "TGZ", "tar.bz2", "tar.xz"])
def test_tars(folder, suffix):
    files = {f"./d/{number}.md": b"text %d" % number for number in range(50)}
    links = {"hard.md": (tarfile.LNKTYPE, "./d/1.md"), "soft.md": (tarfile.SYMTYPE, "../outside")}
    archive = tarred(files | links, {"tar": "", "TGZ": "gz"}.get(suffix, suffix[4:]))
    source, contents = take(folder({f"a-1.0.{suffix}": archive}) / f"a-1.0.{suffix}")
    assert contents == {name[2:]: text for name, text in files.items()} | {"hard.md": b"text 1"}
    assert (source.name, list(reasons(source))) == ("a-1.0", ["soft.md"])


def test_bad_tars_are_refused_whole(folder, monkeypatch):
    monkeypatch.setattr(limits, "ARCHIVE_ENTRIES", 3)
    good, huge = tarred({"a": b"a", "b": b"b"}), tarfile.TarInfo("huge")
    huge.size = limits.ARCHIVE_BYTES + limits.MIB
    for message, archive in [
        ("leads outside", tarred({"../a": b"a"})),
        ("two entries", tarred({"a": b"a", "a/b": b"b"})),
        ("4 entries; the limit is 3", tarred(dict.fromkeys("abcde", b"x"))),
        ("the limit is 2048 MiB", huge.tobuf()),
        ("impossible size", tarred({"a": b"a", "n" * 2 * limits.MIB: b"x"})),
        ("cut short", good[:1024]),
        ("damaged", good[:1024] + b"?" + good[1025:]),
        ("cannot be read as a tar", tarred({"a": os.urandom(9000)}, "gz")[:4000]),
        ("cannot be read as a tar", b"<html>"),
    ]:
        refused(InvalidArgument, message, folder({"a.tar": archive}) / "a.tar")


def test_generated_files_are_left_out_and_own_text_is_not(folder):
    own = """vendor/contract.pdf Vendors/acme.md shop/vendor/models.py shop/migrations/0001_initial.py world.map
        third_party/notes.md manual/a.md api/own.go door.lock go/go.mod"""
    other = """uv.lock web/package-lock.json a_pb2.py a.pb.go a.js.map a.min.js third_party/z/z.c api/client.go
        static/js/vendor/jquery.js go/vendor/x/README.md env/pyvenv.cfg"""
    marks = "manual/** linguist-vendored\napi/*.go text linguist-generated=true\napi/own.go -linguist-generated\n"
    source = folder(dict.fromkeys((own + " " + other).split(), "text") | {".gitattributes": marks, ".git/HEAD": ""})
    found, contents = take(source)
    assert set(contents) == set(own.split())
    assert reasons(found)["go/vendor"] == "vendored; keep_generated takes it"
    assert list(take(source / "api")[1]) == ["own.go"]
    assert set(take(source, keep_generated=True)[1]) == {*own.split(), *other.split()}


@pytest.mark.parametrize(
    ("path", "content", "reason"),
    [
        ("a.pdf", b"version https://git-lfs.github.com/spec/v1\noid sha256:00\nsize 9\n", "LFS"),
        ("a.go", b"// Copyright\n\n// Code generated by stringer. DO NOT EDIT.\npackage a", "generated"),
        ("a.js", b"/**\n * @generated\n */\nlet a;", "generated"),
        ("a.js", b"/*! lib */\n" + b"function a(b){return b+1};" * 200, "minified"),
        ("a.js", b'export const logo = "' + b"QUJD" * 2000 + b'";', ""),
        ("a.md", b"# Code generated by tools. DO NOT EDIT.", ""),
        ("a.txt", b"one (long) line; " * 130_000, ""),
        ("gen.py", b'HEADER = """\n# @generated\n"""', ""),
        ("lint.py", b"# Skips files marked @generated.\n", ""),
        ("0001_initial.py", b"# Generated by Django 5.0 on 2024-01-01\n", ""),
    ],
    ids=lambda value: value if isinstance(value, str) else "",
)
def test_what_only_content_tells(path, content, reason):
    assert reason in (found := reason_to_skip(path, content, False)) and bool(found) == bool(reason)
    assert bool(reason_to_skip(path, content, True)) == (reason == "LFS")


def test_a_folder_that_cannot_be_listed_is_not_taken_for_empty(tmp_path, monkeypatch):
    url, ls = f"memory://{tmp_path.name}", MemoryFileSystem.ls
    fsspec.filesystem("memory").pipe({f"{url}/a.md": b"a", f"{url}/shut/b.md": b"b"})
    assert take(url)[0].complete

    def failing(self, path, **options):
        if path.endswith("shut"):
            raise RuntimeError("the driver's own error")
        return ls(self, path, **options)

    monkeypatch.setattr(MemoryFileSystem, "ls", failing)
    source, contents = take(url)
    assert (contents, source.complete, source.failed[0].place) == ({"a.md": b"a"}, False, ("shut",))
    refused(InvalidArgument, "cannot be listed", f"{url}/shut")


def test_bad_fsspec_urls():
    refused(InvalidArgument, "Protocol not known", f"nothing://me:{QUOTED}@h.example/a")
    refused(InvalidArgument, "environment", f"s3://key:{TOKEN}@bucket/a")
    refused(InvalidArgument, "no ref", "memory://a", ref="main")


@pytest.fixture
def s3(tmp_path, monkeypatch):
    with minio(tmp_path) as env:
        monkeypatch.setitem(
            fsspec.config.conf, "s3", {"key": KEY, "secret": SECRET, "endpoint_url": env["AWS_ENDPOINT_URL"]}
        )
        yield fsspec.filesystem("s3")


def test_s3(s3, monkeypatch):
    s3.mkdir("bucket")
    s3.pipe({"bucket/docs/a.md": b"a", "bucket/docs/d/b [1]?.md": b"b", "bucket/docs2/c.md": b"c"})
    s3.pipe("bucket/x.tgz", tarred({"t.md": b"t"}, "gz"))
    s3.call_s3("put_object", Bucket="bucket", Key="docs/marker/")
    first, contents = take("s3://bucket/docs")
    assert (first.name, first.skipped, contents) == ("docs", [], {"a.md": b"a", "d/b [1]?.md": b"b"})
    s3.pipe("bucket/docs/a.md", b"A")
    second = take("s3://bucket/docs/")[0]
    assert [old.stamp == new.stamp for old, new in zip(first.items, second.items, strict=True)] == [False, True]
    assert len(take("s3://bucket")[1]) == 4
    assert (take("s3://bucket/docs/a.md")[1], take("s3://bucket/x.tgz")[1]) == ({"a.md": b"A"}, {"t.md": b"t"})
    refused(NotFound, "no file or folder", "s3://bucket/missing")
    monkeypatch.setitem(fsspec.config.conf["s3"], "secret", "wrong")
    refused(InvalidArgument, "credentials", "s3://bucket/docs")


def test_s3_credentials_for_one_prefix(s3, monkeypatch):
    s3.mkdir("bucket")
    s3.pipe({"bucket/reports/a.md": b"a", "bucket/reports/d/b.md": b"b", "bucket/private/c.md": b"c"})
    settings = fsspec.config.conf["s3"]
    only_reports = {"StringLike": {"s3:prefix": "reports/*"}}
    statements = [
        {"Effect": "Allow", "Action": "s3:ListBucket", "Resource": "arn:aws:s3:::bucket", "Condition": only_reports},
        {"Effect": "Allow", "Action": "s3:GetObject", "Resource": "arn:aws:s3:::bucket/reports/*"},
    ]
    sts = botocore.session.Session().create_client(
        "sts", "us-east-1", endpoint_url=settings["endpoint_url"], aws_access_key_id=KEY, aws_secret_access_key=SECRET
    )
    policy = json.dumps({"Version": "2012-10-17", "Statement": statements})
    role = sts.assume_role(RoleArn="arn:minio:iam:::role/reader", RoleSessionName="test", Policy=policy)["Credentials"]
    restricted = {"key": role["AccessKeyId"], "secret": role["SecretAccessKey"], "token": role["SessionToken"]}
    monkeypatch.setitem(fsspec.config.conf, "s3", settings | restricted)
    for url in ("s3://bucket/reports/", "s3://bucket/reports"):
        assert take(url)[1] == {"a.md": b"a", "d/b.md": b"b"}
    assert take("s3://bucket/reports/a.md")[1] == {"a.md": b"a"}
    refused(InvalidArgument, "credentials", "s3://bucket/private/")
