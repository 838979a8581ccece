"""The faults of a network file system, injected under the store."""

import builtins
import errno
import os
from collections import defaultdict
from types import SimpleNamespace

import psutil
import pytest
from storage import files_in, holding, opened, read, upkeep, write

from viking_ray.errors import FailedPrecondition, Unavailable
from viking_ray.store.objects import Objects


@pytest.fixture(autouse=True)
def short_waits(monkeypatch):
    monkeypatch.setattr("viking_ray.store.floors.TRUST_SECONDS", 0.02)
    monkeypatch.setattr("viking_ray.store.floors.ERASE_SECONDS", 0.03)


def test_a_name_that_was_absent_is_asked_for_again(tmp_path, monkeypatch):
    """As in Linux's NFS client, a miss is remembered until the folder of the first missing name is opened."""
    absent, real_open, real_os_open = defaultdict(set), builtins.open, os.open

    def look_up(path):
        folder = str(tmp_path)
        for name in os.path.relpath(path, folder).split("/") if str(path).startswith(folder + "/") else ():
            if name in absent[folder] or not os.path.exists(f"{folder}/{name}"):
                absent[folder].add(name)
                raise FileNotFoundError(errno.ENOENT, "No such file or directory")
            folder = f"{folder}/{name}"

    def on_nfs(function):
        with monkeypatch.context() as patch:
            patch.setattr(builtins, "open", lambda path, *a, **k: look_up(path) or real_open(path, *a, **k))
            patch.setattr(os, "open", lambda p, *a: look_up(p) or absent[str(p)].clear() or real_os_open(p, *a))
            return function()

    reader, writer = on_nfs(lambda: opened(tmp_path, read_only=True)), opened(tmp_path)
    for text in ("one", "two", "three"):
        write(writer, text)
        if text == "three":
            upkeep(writer).vacuum()
        assert on_nfs(lambda: read(reader)) == text
    assert on_nfs(lambda: reader.objects.get("a/part", 1, 3)) is None
    writer.objects.create("a/part", b"tide")
    assert on_nfs(lambda: reader.objects.get("a/part", 1, 3)) == b"id"
    assert on_nfs(lambda: read(reader)) == "three"
    monkeypatch.setattr("viking_ray.store.disk.revalidate", lambda folder: None)
    write(writer, "four")
    assert on_nfs(lambda: read(reader)) == "three"  # So the fault is real.


def test_a_mount_that_would_not_ask_again_is_refused(tmp_path, monkeypatch):
    mounts = [SimpleNamespace(mountpoint="/", opts="rw"), SimpleNamespace(mountpoint=str(tmp_path), opts="rw,nocto")]
    monkeypatch.setattr(psutil, "disk_partitions", lambda all: mounts)
    Objects(f"{tmp_path}-beside", read_only=True).probe()
    with pytest.raises(FailedPrecondition, match="nocto"):
        Objects(str(tmp_path / "store"), read_only=True).probe()


def test_stale_listings_only_delay_a_vacuum(tmp_path, monkeypatch):
    account = opened(tmp_path)
    write(account, "secret")
    with monkeypatch.context() as patch:
        seen, ls = {}, type(account.objects._fs).ls
        patch.setattr(type(account.objects._fs), "ls", lambda fs, path, **k: seen.setdefault(path, ls(fs, path, **k)))
        for text in ("one", "two", "three"):
            write(opened(tmp_path), text)
            upkeep(account).vacuum()
            assert read(opened(tmp_path)) == text
    upkeep(account).vacuum()
    assert [text for text in ("secret", "two", "three") if holding(files_in(tmp_path), text)] == ["three"]


@pytest.mark.parametrize(
    ("module", "call"), [(builtins, "open"), (os, "open"), (os, "link"), (os, "fsync"), (os, "scandir")]
)
def test_a_stale_handle_is_tried_again(tmp_path, monkeypatch, module, call):
    real, left = getattr(module, call), []

    def stale(*args, **options):
        if left and left.pop():
            raise OSError(errno.ESTALE, "Stale file handle")
        return real(*args, **options)

    write(opened(tmp_path), "a")
    with monkeypatch.context() as patch:
        patch.setattr(module, call, stale)
        for calls_before in range(12):
            left[:] = [True] + [False] * calls_before
            write(opened(tmp_path), "a", "append")
        left[:] = [True] * 100
        with pytest.raises(Unavailable, match="Stale file handle"):
            opened(tmp_path).objects.create("x", b"")
    assert read(opened(tmp_path)) == "a" * 13


@pytest.mark.parametrize("code", [errno.EEXIST, errno.EIO, errno.ESTALE, errno.ENOENT])
def test_a_link_that_reports_failure_after_succeeding_commits_once(tmp_path, monkeypatch, code):
    def lying(source, target, link=os.link):
        link(source, target)
        raise OSError(code, os.strerror(code))

    monkeypatch.setattr(os, "link", lying)
    (account := opened(tmp_path)).objects.probe()
    write(account, "once", "append")
    assert (read(opened(tmp_path)), account.state.number) == ("once", 1)
    assert [account.objects.create("x", data) for data in (b"mine", b"theirs")] == [True, False]


def test_a_mount_without_hard_links_is_refused(tmp_path, monkeypatch):
    def unsupported(source, target):
        raise OSError(errno.ENOTSUP, "Operation not supported")

    monkeypatch.setattr(os, "link", unsupported)
    with pytest.raises(FailedPrecondition, match="hard links"):
        Objects(str(tmp_path)).probe()
