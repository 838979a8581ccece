"""Saved segments make a start quicker, and whatever has become of them, change no answer."""

import shutil
import uuid

import pytest
from conftest import eventually
from test_index import corpus

from viking_ray.errors import Unavailable
from viking_ray.hosts import commit
from viking_ray.index import segment
from viking_ray.index.shards import Shards
from viking_ray.index.shelf import Shelf
from viking_ray.store.account import Account, Draft
from viking_ray.store.objects import Objects, unseal
from viking_ray.store.records import Forget, Move, PutCuts, PutVectors, Remove, UseModel

D2, D4 = ("resources", "d2"), ("resources", "d4")


@pytest.fixture
def saved(tmp_path, monkeypatch):
    monkeypatch.setenv("VIKING_RAY_CACHE_DIR", str(tmp_path / "cache"))
    monkeypatch.setattr(segment, "LARGE_POSTINGS", 500)
    prefix = Shelf(Account(Objects(str(tmp_path / "store")), "default"), "files")._prefix
    return lambda: sorted((tmp_path / "cache").glob(f"*/{prefix}*"))


@pytest.fixture
def start(tmp_path, configured, saved):
    """Starts a host on a store of 300 files, and returns it when it has saved its segments."""
    client = configured()
    client.batch_write("viking://resources", corpus(300))
    client.wait_processed()
    client.close()
    shutil.rmtree(tmp_path / "cache", ignore_errors=True)

    def start(host=0, hosts=1):
        shards = Shards(Account(Objects(str(tmp_path / "store")), "default"), host, hosts)
        shards.reads, read = [], shards.account.blobs.read
        shards.account.blobs.read = lambda location: shards.reads.append(location) or read(location)
        return settled(shards)

    return start


def settled(shards):
    shards.tick()
    eventually(lambda: not any(table.shelf._writer.is_alive() for table in (shards.files, shards.directories)))
    return shards


def change(shards, *ops):
    for op in ops:
        commit(shards.account, uuid.uuid4().hex, Draft.do, op)


def contents(shards):
    """Each live file's row, vectors and keywords."""
    found = {}
    for each in shards.files.segments:
        for index in each.live.nonzero()[0]:
            p, cells = each.postings, (index, index + len(each.rows))
            terms = [p.terms[p.starts.searchsorted((p.rows == cell).nonzero()[0], "right") - 1] for cell in cells]
            values = each.vectors.values[each.first[index] : each.first[index + 1]].tobytes()
            assert each.paths[index] not in found and each.index_of(each.paths[index]) == index
            found[each.paths[index]] = each.rows[index], values.strip(b"\0"), [own.tolist() for own in terms]
    return found


def test_a_start_reads_no_blob_and_the_cache_holds_no_words(start, saved):
    cold, warm = start(), start()
    assert len(cold.reads) > 600 and not warm.reads
    assert contents(warm) == contents(cold)
    ((name, data),) = [(file.name, file.read_bytes()) for file in saved()]
    plain = unseal(data[8 + int.from_bytes(data[:8]) :], name)
    assert b"NUMPY" in plain and not any(word in plain for word in (b"violin", b"resources", b"299.md"))


@pytest.mark.parametrize("left", [None, 0, 5, 100, -1])
def test_index_files_that_are_lost_or_cut_are_rebuilt_with_no_model_call(configured, provider, saved, left):
    client = configured(provider.section("embedding"))
    client.batch_write("viking://resources", corpus(300))
    client.wait_processed()
    before = client.find("ocean violin", level=2)
    eventually(saved)
    client.close()
    for file in saved():
        file.unlink() if left is None else file.write_bytes(file.read_bytes()[:left])
    provider.calls.clear()

    client = configured(provider.section("embedding"))
    assert client.find("ocean violin", level=2) == before and before.total == 10
    assert provider.inputs == [["ocean violin"]]
    client.write("viking://resources/new.md", "The zeppelin has landed.")
    assert client.find("zeppelin").resources[0].uri == "viking://resources/new.md"
    assert client.find(corpus(300)[7]["content"]).resources[0].uri == corpus(300)[7]["uri"]


@pytest.mark.parametrize("stale", ["tree", "vectors", "model", "release", "sharding"])
def test_a_stale_segment_gives_only_what_is_still_true(start, saved, monkeypatch, stale):
    first, place = start(), (1, 2) if stale == "sharding" else (0, 1)
    slots = [first.state.model.slot(row.key) for row in first.files.segments[0].rows]
    other = first.state.vectors[slots[2]][0]
    ops = {
        "tree": [Remove(("resources", "d0")), Move((*D2, "e1"), ("resources", "tide"))],
        "vectors": [Forget(slots[0]), Forget(slots[1]), PutVectors(slots[1], 0, 1, other.blob, other.width)],
        "model": [UseModel("another", "another")],
        "sharding": [PutCuts((((), 0), (D4, 1)))],
    }
    before = contents(first)
    change(first, *ops.get(stale, ()))
    if stale == "release":
        monkeypatch.setattr(segment, "__version__", "next")
    warm = start(*place)
    assert len(saved()) == 1, "the old one is not left beside the new"
    saved()[0].unlink()
    cold = start(*place)
    assert contents(warm) == contents(cold)
    assert (contents(cold) == before) == (stale == "release")
    assert (len(warm.reads) < len(cold.reads) / 2) == (stale != "release")
    if stale != "sharding":  # A host that was running all along agrees.
        assert contents(settled(first)) == contents(cold)


def test_a_range_that_moves_is_read_once_and_let_go(start, saved, tmp_path):
    hosts = [start(0, 2), start(1, 2)]
    whole, reads = contents(hosts[0]), len(hosts[0].reads)
    change(hosts[0], PutCuts((((), 0), ((*D2, "e1", "2.md"), 1), (D4, 2), (("resources", "d6"), 3))))
    kept, taken = (contents(settled(host)) for host in hosts)
    assert kept | taken == whole and len(kept) + len(taken) == 300 and len(taken) > 100
    assert all(host.owns(host.state, path) for host, own in zip(hosts, (kept, taken), strict=True) for path in own)
    assert len(hosts[0].reads) == reads and len(hosts[1].reads) < 20  # Only its directories' vectors.
    assert [sum(len(each.spans) for each in host.files.segments) for host in hosts] == [len(kept), len(taken)]
    assert len(saved()) == 2  # The one that they were cut from is gone.


def test_a_follow_that_fails_halfway_leaves_no_ghost(start, monkeypatch):
    def fail(*_):
        raise Unavailable("Storage is away.")

    shards = start()
    before = contents(shards)
    change(shards, Move(D2, ("resources", "away")))
    with monkeypatch.context() as patch, pytest.raises(Unavailable):
        patch.setattr(segment.Segment, "load_vectors", fail)
        shards.tick()
    change(shards, Move(("resources", "away"), ("resources", "far")))
    assert {path[1] for path in contents(settled(shards))} == {path[1] for path in before} - {"d2"} | {"far"}


def test_a_saved_segment_is_searched_though_its_first_rows_have_gone(configured, saved):
    client = configured()
    client.batch_write("viking://resources", corpus(300))
    client.wait_processed()
    client.find("ocean violin")
    eventually(saved)
    client.rm(min(file["uri"] for file in corpus(300)))
    client.wait_processed()
    before = client.find("ocean violin")
    client.close()
    assert configured().find("ocean violin") == before
