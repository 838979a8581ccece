"""A shard may answer ahead of records that cannot affect a query. It must answer as one that has applied them all."""

import asyncio
import os
import random
import sys
import threading
import time
from collections import Counter
from concurrent.futures import ThreadPoolExecutor
from contextlib import closing, suppress
from types import SimpleNamespace

import pytest
from storage import opened, remove, upkeep, write

from viking_ray import requests
from viking_ray.catalog import arranging, derived
from viking_ray.config import Ranking
from viking_ray.errors import VikingError
from viking_ray.hosts import LocalHost, commit
from viking_ray.identity import Identity
from viking_ray.index import precedence
from viking_ray.index.segment import Segment
from viking_ray.index.shards import Shards
from viking_ray.retrieval.query import plan
from viking_ray.retrieval.scatter import Ask, Searcher, respond, respond_at_once
from viking_ray.store import floors, tree
from viking_ray.store.blobs import key_of
from viking_ray.store.records import PutVectors, UseModel

ROOT, MODEL = "viking://resources", UseModel("model", "1")
PLACES = [f"{ROOT}/{place}" for place in ("a", "ab", "a/b", "c")]


def change(account, plan, *args):
    return commit(account, os.urandom(8).hex(), plan, *args)


def embed(account):
    stager, state, results = account.stager(), account.look(), []
    for _, node in tree.walk(state.root, ()):
        stager.add(blob := key_of(values := derived.document_of(node)[:8]), values)
        results.append(PutVectors(MODEL.slot(derived.document_of(node)), 0, 1, blob, 8))
    change(account, derived.put_results, MODEL, results, stager.finish())


def found(shards, uri):
    query = plan(Identity(), requests.Find(query="tide moon", target_uri=[uri], limit=50), Ranking())
    query.model, query.vector = MODEL.fingerprint, bytes(range(1, 9))
    asks = [Ask("answer", 0, query)]
    reply = respond_at_once(shards, asks)[0] or respond(shards, asks)[0]
    return sorted((hit["uri"], round(hit["score"], 4), hit["abstract"], hit["tags"]) for hit in reply["resources"])


def test_answers_are_those_of_a_shard_that_is_not_behind(tmp_path, monkeypatch):
    monkeypatch.setattr(floors, "TRUST_SECONDS", 0)
    monkeypatch.setattr("viking_ray.index.shards.LITTLE_WORK", 5)
    chance, writer, seen = random.Random(1), opened(tmp_path), Counter()
    change(writer, derived.use_model, MODEL)
    shards, keeper = Shards(opened(tmp_path), 0, 1), upkeep(writer)
    keeper._ended.wait = lambda seconds: False

    def file():
        return f"{chance.choice(PLACES)}/{chance.randrange(3)}.md"

    actions = {
        lambda: write(writer, " ".join(chance.choices(["tide", "moon", "sea"], k=6)), uri=file()): 12,
        lambda: embed(writer): 10,
        lambda: remove(writer, chance.choice([file(), file(), *PLACES[1:3]])): 3,
        lambda: change(writer, arranging.mv, Identity(), requests.Move(from_uri=file(), to_uri=file())): 3,
        lambda: change(writer, arranging.set_tags, Identity(), requests.SetTags(uri=file(), tags=["a=b"])): 3,
        lambda: change(writer, derived.reindex, Identity(), requests.Reindex(uri=file(), force=True)): 1,
        keeper.vacuum: 1,
        shards.tick: 3,
    }
    for _ in range(250):
        with suppress(VikingError):
            chance.choices(list(actions), actions.values())[0]()
        uri = chance.choice([*PLACES, *PLACES, file(), ROOT])
        hits = found(shards, uri)
        assert hits == found(Shards(writer, 0, 1), uri)
        seen[shards.state.number < writer.state.number] += bool(hits)
    assert min(seen[True], seen[False]) > 25


@pytest.mark.parametrize("step", ["build", "merge", "load_vectors"])
def test_a_query_elsewhere_is_answered_in_the_middle_of_catching_up(tmp_path, monkeypatch, step):
    writer = opened(tmp_path)
    for place in PLACES:
        write(writer, f"The tide at {place}.", uri=f"{place}/old.md")
    embed(writer)
    shards = Shards(opened(tmp_path), 0, 1)
    before, during, real = found(shards, PLACES[0]), [], getattr(Segment, step)
    for number in range(3):
        write(writer, f"Moon {number}.", uri=f"{PLACES[3]}/{number}.md")
    embed(writer)

    def interrupted(*args):
        during.append(caller.submit(found, shards, PLACES[0]).result())
        return real(*args)

    with monkeypatch.context() as patch, ThreadPoolExecutor(1) as caller:
        patch.setattr(Segment, step, interrupted)
        shards.tick()
    assert before and during and all(hits == before for hits in during)
    assert found(shards, PLACES[3]) == found(Shards(writer, 0, 1), PLACES[3])


@pytest.mark.parametrize("large", ["file", "removal"])
def test_a_query_that_waits_long_for_new_records_holds_up_no_other(tmp_path, monkeypatch, large):
    build, awaiting = Segment.build, precedence.Precedence.awaiting
    writer, waits, freed = opened(tmp_path), threading.Event(), threading.Event()
    host = LocalHost(lambda name: Shards(opened(tmp_path), 0, 1))
    searcher = Searcher(writer.name, lambda: [host], MODEL, writer.blobs)

    async def find(uri):
        answer = await searcher.find(plan(Identity(), requests.Find(query="tide", target_uri=[uri]), Ranking()))
        return [hit["uri"] for hit in answer["resources"] if hit["is_leaf"]]

    async def both():
        write(writer, "The tide is low.", uri=f"{PLACES[0]}/old.md")
        write(writer, "The moon.", uri=f"{PLACES[3]}/old/a.md")
        before = await find(PLACES[0])
        monkeypatch.setattr(Segment, "build", lambda *args: freed.wait() and build(*args))
        monkeypatch.setattr(precedence.Precedence, "awaiting", lambda *args: waits.set() or awaiting(*args))
        if large == "removal":
            remove(writer, f"{PLACES[3]}/old")
        write(writer, "The tide is high.\n\n" * (20_000 if large == "file" else 1), uri=f"{PLACES[3]}/new.md")
        held, beside = (asyncio.create_task(find(place)) for place in (PLACES[3], PLACES[0]))
        try:
            assert await asyncio.wait_for(beside, 60) == before == [f"{PLACES[0]}/old.md"]
            assert await asyncio.to_thread(waits.wait, 60)
            assert await asyncio.wait_for(find(PLACES[0]), 60) == before and not held.done()
        finally:
            freed.set()
        assert await held == [f"{PLACES[3]}/new.md"]

    with closing(host):
        asyncio.run(both())


def test_background_work_waits_for_a_query_and_has_longer_turns_when_one_waits_for_it(monkeypatch):
    monkeypatch.setattr(precedence, "_QUIET_SECONDS", 1e9)
    monkeypatch.setattr(precedence, "_TURN_SECONDS", 0)
    turns, clock, tracer = precedence.Precedence(), [0.0], sys.gettrace()
    monkeypatch.setattr(precedence, "time", SimpleNamespace(monotonic=lambda: clock[0], sleep=time.sleep))
    monkeypatch.setattr(turns._free, "wait", lambda seconds: clock.append(clock.pop() + 8))

    def turn():
        """How long it waited at one call, and may then run."""
        with turns.yielded("ours"):
            began, turns._turn_ends = clock[0], -1
            threading.current_thread()
            return clock[0] - began, turns._turn_ends - clock[0]

    with turns:
        pass
    assert turn() == (0, 0)
    with turns:
        assert turn() == (8, 2)
        for awaited, seconds in (("another account's", 2), ("ours", 8)):
            with turns.awaiting(awaited):
                assert turn() == (8, seconds)
    for awaited in ("another account's", "ours"):  # In a lull, work that is awaited stops looking out for queries.
        with turns.awaiting(awaited), turns.yielded("ours"):
            clock[0] += 9
            threading.current_thread()
            assert (sys.gettrace() is None) == (awaited == "ours")
    assert sys.gettrace() is tracer


def test_two_hosts_never_set_their_tracers_at_once(monkeypatch):
    setting = threading.Lock()

    def settrace(tracer):
        """As Python 3.11's, whose audit hooks let another thread run."""
        assert setting.acquire(blocking=False)
        time.sleep(0.01)
        setting.release()

    def tick(_):
        with precedence.Precedence().yielded(None):
            pass

    monkeypatch.setattr(sys, "settrace", settrace)
    with ThreadPoolExecutor(4) as threads:
        list(threads.map(tick, range(4)))


def test_large_segments_are_merged_in_a_pause_or_once_they_are_many(tmp_path, monkeypatch):
    monkeypatch.setattr("viking_ray.index.segment.LARGE_POSTINGS", 1)
    monkeypatch.setattr(precedence, "_QUIET_SECONDS", 1e9)
    writer, counts = opened(tmp_path), []
    shards = Shards(opened(tmp_path), 0, 1)
    for number in range(9):
        write(writer, f"Moon {number}.", uri=f"{ROOT}/{number}.md")
        hits = found(shards, ROOT)
        shards.tick()
        counts.append(len(shards.files.segments))
    assert counts[:6] == [1, 2, 3, 4, 5, 6] and counts[6] < 3 <= counts[8]
    monkeypatch.setattr(precedence, "_QUIET_SECONDS", 0)
    shards.tick()
    assert len(shards.files.segments) < counts[8] and found(shards, ROOT) == hits


def test_a_busy_host_rids_a_large_segment_of_its_dead_rows_once_they_are_half(tmp_path, monkeypatch):
    monkeypatch.setattr("viking_ray.index.segment.LARGE_POSTINGS", 1)
    monkeypatch.setattr(precedence, "_QUIET_SECONDS", 1e9)
    writer, rows = opened(tmp_path), []
    for number in range(6):
        write(writer, f"Moon {number}.", uri=f"{ROOT}/{number}.md")
    shards = Shards(opened(tmp_path), 0, 1)
    for number in range(4):
        assert sum(uri.endswith(".md") and "/." not in uri for uri, *_ in found(shards, ROOT)) == 6 - number
        rows.append(len(shards.files.segments[0].rows))
        remove(writer, f"{ROOT}/{number}.md")
    assert rows == [6, 6, 6, 3]
