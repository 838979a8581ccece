"""Recall, queries and /ready do not wait for background work. Each test blocks that work during the call."""

import threading
from concurrent.futures import Future, ThreadPoolExecutor
from contextlib import contextmanager

import pytest
from conftest import eventually

from viking_ray.errors import Unavailable
from viking_ray.index import shards
from viking_ray.store import tree

TIMEOUT_SECONDS = 60


@contextmanager
def block_calls(monkeypatch, owner, name):
    """Calls of `owner.name` block until the context ends. Yields an event that the first call sets."""
    original, entered, released = getattr(owner, name), threading.Event(), threading.Event()

    def call_when_released(*args):
        entered.set()
        released.wait()
        return original(*args)

    monkeypatch.setattr(owner, name, call_when_released)
    try:
        yield entered
    finally:
        released.set()


def test_recall_does_not_call_the_worker(gateway, users, root, monkeypatch):
    alice = users[0]
    alice.write(f"{root}/heron.md", "The heron nests by the weir.", wait=True)
    monkeypatch.setattr(gateway.engine.hosts.worker, "submit", lambda *args: pytest.fail("The worker was called."))
    fields = {"mode": "context", "session_id": "s", "dedup_turns": 1, "query_expansion": "off", "target_uri": root}
    assert [len(alice.search("where does the heron nest?", **fields).entries) for _ in range(3)] == [1, 0, 1]


def test_planning_falls_back_to_rules_if_the_worker_does_not_answer(gateway, users, root, monkeypatch):
    alice = users[0]
    alice.write(f"{root}/heron.md", "The heron nests by the weir.", wait=True)
    monkeypatch.setattr(gateway.engine._finder, "has_llm", True)
    monkeypatch.setattr("viking_ray.retrieval.planning.SECONDS", 0)
    monkeypatch.setattr(gateway.engine.hosts.worker, "submit", lambda *args: Future())
    result = alice.search("where does the heron nest?", mode="context", target_uri=root)
    assert len(result.entries) == 1 and "The worker did not answer" in result.stats.warnings[0]


@pytest.fixture
def default_user(gateway, root):
    """A user of the account that /ready probes, with an index that is loaded."""
    user = gateway.client(gateway.root.admin_register_user("default", root.rpartition("/")[2]).user_key)
    user.write(f"{root}/old/heron.md", "The heron nests by the weir.", wait=True)
    assert user.find("heron", target_uri=root).total
    return user


def test_the_server_is_ready_during_a_catch_up(gateway, default_user, root, monkeypatch):
    with block_calls(monkeypatch, shards.Shards, "_follow") as entered:
        default_user.write(f"{root}/new/otter.md", "The otter swims.")
        assert entered.wait(TIMEOUT_SECONDS)
        assert gateway.http.get(f"{gateway.url}/ready").status_code == 200


def test_the_server_is_not_ready_while_a_catch_up_fails(gateway, default_user, root, monkeypatch):
    def fail(*args):
        raise Unavailable("A pack cannot be read.")

    with monkeypatch.context() as patch:
        patch.setattr(shards.Shards, "_follow", fail)
        default_user.write(f"{root}/new/otter.md", "The otter swims.")
        eventually(lambda: gateway.http.get(f"{gateway.url}/ready").status_code == 503)
    eventually(lambda: gateway.http.get(f"{gateway.url}/ready").status_code == 200)


def test_queries_and_writes_go_on_during_a_consistency_check(users, root, monkeypatch):
    alice, bob = users
    for name in ("heron", "otter", "vole"):
        alice.write(f"{root}/{name}.md", f"The {name} lives by the weir.", wait=True)
    walk_all, entered, released = tree.walk_all, threading.Event(), threading.Event()

    def walk_with_pause(*args):
        for path, node in walk_all(*args):
            if path[-1:] == ("otter.md",) and not entered.is_set():
                entered.set()
                released.wait()
            yield path, node

    monkeypatch.setattr(tree, "walk_all", walk_with_pause)
    monkeypatch.setattr(shards, "CHECK_BATCH_SIZE", 1)
    with ThreadPoolExecutor(2) as pool:
        check = pool.submit(bob.check_consistency, root)
        try:
            assert entered.wait(TIMEOUT_SECONDS)
            alice.rm(f"{root}/vole.md")
            alice.wait_processed()
            hits = pool.submit(alice.find, "weir", target_uri=root, level=2).result(TIMEOUT_SECONDS).resources
            assert len(hits) == 2 and not check.done()
        finally:
            released.set()
        assert check.result().ok  # The file that was removed meanwhile is not reported as missing.
