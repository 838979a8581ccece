"""Imports that repeat on a schedule."""

import pytest
from conftest import eventually

from viking_ray.catalog import watches
from viking_ray.errors import InvalidArgument, NotFound
from viking_ray.store.account import Account
from viking_ray.store.objects import Objects
from viking_ray.work import intake


def test_a_watch_follows_its_source(client, root, folder, contents):
    client.add_resource(folder({"a.md": "old"}), to=root, watch_interval=600, reason="why")
    watch = client.list_watches(to_uri=root)
    assert (watch.watch_interval, watch.reason, watch.is_active) == (600, "why", True)
    folder({"a.md": "triggered"})
    client.trigger_watch(watch.task_id)
    eventually(lambda: contents() == {"a.md": "triggered"})

    source = folder({"b.md": "scheduled"})
    assert client.update_watch(to_uri=root, watch_interval=0.005).task_id == watch.task_id
    eventually(lambda: "b.md" in contents())
    source.rename(source.with_name("unmounted"))
    assert "There is no file or folder" in eventually(lambda: client.get_watch(watch.task_id).last_error)
    assert len(contents()) == 2

    assert client.update_watch(watch.task_id, is_active=False).next_execution_time is None
    assert root not in str(client.list_watches(active_only=True))
    client.delete_watch(to_uri=root)
    with pytest.raises(NotFound):
        client.get_watch(watch.task_id)


def test_a_watch_ends_with_its_root(client, root, folder):
    client.add_resource(folder({"a.md": "a"}), to=root, watch_interval=600)
    client.rm(root, recursive=True)
    client.add_resource(folder({"b.md": "b"}, "other"), to=root)
    assert root not in str(client.list_watches())


def test_a_watch_that_is_over_brings_nothing_back(configured, folder, monkeypatch):
    client, root = configured(), "viking://resources/d"
    client.add_resource(folder({"a.md": "a"}), to=root, watch_interval=0.001)
    client.add_resource(folder({"b.md": "b"}, "other"), to=root, confirm_removal=True)
    monkeypatch.setattr("viking_ray.work.watching.WATCHING_AFTER", 0)
    eventually(lambda: not Account(Objects(str(folder({}, "store"))), "default").state.watches)
    assert client.ls(root, simple=True) == [f"{root}/b.md"]


def test_watch_is_not_due_before_its_interval(configured, folder):
    configured().add_resource(folder({"a.md": "a"}), watch_interval=600)
    state = Account(Objects(str(folder({}, "store"))), "default").state
    [watch] = state.watches.values()
    # The watcher passes 0 for its first WATCHING_AFTER seconds.
    assert [len(watches.due(state, time)) for time in (0, watch.next - 1, watch.next)] == [0, 0, 1]


def test_root_removed_during_a_run_is_not_recreated(configured, folder, monkeypatch):
    client, root = configured(), "viking://resources/d"
    client.add_resource(folder({"a.md": "a"}), to=root, watch_interval=600)
    folder({"a.md": "changed"})
    prepare = intake.prepare

    def remove_root_and_prepare(*arguments):
        client.rm(root, recursive=True)
        return prepare(*arguments)

    monkeypatch.setattr(intake, "prepare", remove_root_and_prepare)
    client.trigger_watch(to_uri=root)
    account = Account(Objects(str(folder({}, "store"))), "default")
    assert "was removed" in eventually(lambda: "".join(watch.error for watch in account.look().watches.values()))
    assert client.ls("viking://resources", simple=True) == []


def test_a_watch_stores_no_credentials(client):
    with pytest.raises(InvalidArgument, match="credentials") as raised:
        client.add_resource("https://user:s3cret@127.0.0.1:9/a.git", watch_interval=5)
    assert "s3cret" not in str(raised.value)
