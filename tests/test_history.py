"""The searches that a server keeps."""

import asyncio
import threading
from concurrent.futures import ThreadPoolExecutor, wait
from functools import partial

import msgspec
import pytest
from cachetools import Cache, TTLCache
from conftest import eventually
from gateway import Gateway

from viking_ray.errors import NotFound
from viking_ray.identity import Identity
from viking_ray.requests import Find
from viking_ray.retrieval import history
from viking_ray.retrieval.answer import hits_of
from viking_ray.retrieval.requests import Search


def test_a_search_is_kept_as_it_was_for_its_user_alone(tmp_path):
    with Gateway(tmp_path, kept_searches=3) as gateway:
        ada, bob = gateway.account("acme", "ada", "bob")
        (namesake,) = gateway.account("other", "bob")
        bob.write("viking://~/memories/birds/heron.md", "The heron fishes at dawn.", wait=True)
        found = bob.find("heron, with password: hunter2abc", limit=1)
        bob.rm("viking://~/memories/birds", recursive=True)
        (listed,) = bob.list_searches()
        kept = bob.get_search(listed.id)
        assert kept.request == {"query": "heron, with password: [secret]", "limit": 1, "target_uri": [""]}
        assert kept.hits == [{"uri": found.memories[0].uri, "score": found.memories[0].score, "lines": [1, 1]}]
        assert kept.trajectory.events[0].step == "position" and "dawn" not in str(kept)
        assert set(kept.trajectory.statistics.milliseconds) == {"embed", "position", "drill"}

        peer = gateway.client(bob.key, actor_peer_id="cy")
        for other in (ada, namesake, peer):
            assert other.list_searches() == []
            with pytest.raises(NotFound):
                other.get_search(listed.id)
        for query in ("one", "two"):
            peer.find(query)
        bob.search("three", mode="context")
        assert [(each.query, each.mode) for each in bob.list_searches()] == [
            ("three", "context"),
            ("two", "list"),
            ("one", "list"),
        ]

        task = ada.admin_remove_user("acme", "bob").task_id
        eventually(lambda: ada.get_task(task).status == "completed")
        assert gateway.client(ada.admin_register_user("acme", "bob").user_key).list_searches() == []


def test_under_load_every_search_is_kept_but_not_every_trajectory(tmp_path, monkeypatch):
    monkeypatch.setattr(history, "TRACED_AT_ONCE", 2)
    monkeypatch.setattr(history, "TRACED_A_SECOND", 1e-6)
    with Gateway(tmp_path) as gateway:
        (ada,) = gateway.account("acme", "ada")
        for number in range(5):
            ada.find(f"query {number}")
        traced = [bool(ada.get_search(each.id).trajectory) for each in ada.list_searches()]
        assert traced == [False, False, True, True, True]


def test_a_list_waits_for_its_own_accounts_searches_that_are_on_their_way(tmp_path, monkeypatch):
    keep, arrived, freed = history._keep, threading.Event(), threading.Event()

    def held(account, *args):
        if account.name == "acme":
            arrived.set()
            freed.wait(120)
        keep(account, *args)

    monkeypatch.setattr(history, "_keep", held)
    with Gateway(tmp_path) as gateway, ThreadPoolExecutor() as pool:
        (ada,), (bob,) = gateway.account("acme", "ada"), gateway.account("other", "bob")
        ada.find("heron")
        assert arrived.wait(120)
        listing = pool.submit(ada.list_searches)
        assert bob.list_searches() == []
        wait([listing], 0.5)
        freed.set()
        assert [each.query for each in listing.result()] == ["heron"]


def test_a_search_is_kept_once_without_what_its_plan_took_from_the_conversation(users):
    (ada, _), uri = users, "viking://resources/pump.md"
    ada.write(uri, "The bilge pump has a float switch.", wait=True)
    ada.add_message("s", "user", "Look at the bilge pump")
    found = ada.search("is it broken?", session_id="s")
    (listed,) = ada.list_searches()
    kept = ada.get_search(listed.id)
    assert "bilge" in str(found.query_plan) and "bilge" not in str(kept) and kept.hits[0].uri == uri


def test_a_secret_is_masked_where_a_long_query_is_cut(gateway, users):
    users[0].find("a " * 990 + "ghp_" + "a1B2c3" * 6)
    assert users[0].list_searches()[0].query == "a " * 990 + "[secret]"


def test_none_is_kept_when_that_is_turned_off(tmp_path):
    with Gateway(tmp_path, kept_searches=0) as gateway:
        (ada,) = gateway.account("acme", "ada")
        ada.find("heron")
        assert ada.list_searches() == []


def test_a_search_that_reads_contents_keeps_only_its_hits(tmp_path):
    with Gateway(tmp_path) as gateway:
        (ada,) = gateway.account("acme", "ada")
        ada.write("viking://resources/heron.md", "The heron fishes at dawn.")
        assert "dawn" in ada.find("heron", level=2, read_content=True).resources[0].content
        kept = ada.get_search(ada.list_searches()[0].id)
        assert [hit.uri for hit in kept.hits] == ["viking://resources/heron.md"] and "dawn" not in str(kept)


@pytest.mark.parametrize(("operation", "model"), [("find", Find), ("search", Search)])
def test_hits_that_pass_the_gateway_encoded_are_those_of_the_engine_and_are_kept(tmp_path, operation, model):
    with Gateway(tmp_path, root_key="") as gateway:
        for place in ("resources", "~/memories"):
            gateway.root.write(f"viking://{place}/héron.md", 'The "heron" fishes\nat dawn. 鷺')
        gateway.root.wait_processed()
        find = partial(getattr(gateway.engine, operation), Identity(), model(query="heron"))
        sent = getattr(gateway.root, operation)("heron")
        (kept,) = (gateway.root.get_search(each.id) for each in gateway.root.list_searches())
        plain, encoded = asyncio.run(find()), asyncio.run(find(encoded=True))
        assert sent == plain and isinstance(encoded["memories"], msgspec.Raw) and sent.memories and sent.resources
        assert [hit.uri for hit in kept.hits] == [hit["uri"] for hit in hits_of(plain)]


def test_old_searches_leave_memory_though_nobody_searches_again(tmp_path, monkeypatch):
    clock = [0]
    monkeypatch.setattr(history, "_kept_by_user", kept := TTLCache(10, history.KEPT_SECONDS, timer=lambda: clock[0]))
    with Gateway(tmp_path, root_key="") as gateway:
        gateway.root.find("heron")
        assert gateway.root.list_searches() and Cache.__len__(kept) == 1  # Its own count would drop them.
        clock[0] = history.KEPT_SECONDS + 1
        eventually(lambda: Cache.__len__(kept) == 0)


def test_forgetting_a_memory_drops_earlier_searches(tmp_path):
    with Gateway(tmp_path, kept_searches=3) as gateway:
        (ada,) = gateway.account("acme", "ada")
        ada.add_message("s", "user", "I prefer quokka tea.")
        (memory,) = ada.extract_session("s")
        ada.find("I prefer quokka tea")
        ada.rm(memory.uri)
        ada.find("herons")
        assert [each.query for each in ada.list_searches()] == ["herons"]
