"""A cluster under load loses nothing to faults. FAULTS and SEED set the run; by default, each kind but the head's."""

import os
import subprocess
import threading
import time
import uuid
from collections import Counter
from contextlib import contextmanager
from itertools import pairwise
from pathlib import Path

import pytest
from conftest import COMMAND, eventually

from cluster.faults import SMALL, Faults, schedule
from cluster.history import READS, WRITES, shortfalls, violations
from cluster.load import Load
from cluster.nodes import PATIENCE, Cluster
from cluster.storage import minio

FAULTS, SEED = int(os.environ.get("FAULTS") or len(SMALL) + 1), int(os.environ.get("SEED") or 1)
DATA = "s3://bucket/store"
OPTIONS = ("--replicas", "2", "--shards", "2", "--shard-replicas", "2", "--shard-size", "8")
UPKEEP = {"VIKING_RAY_UPKEEP__GRACE_SECONDS": "10", "VIKING_RAY_UPKEEP__INTERVAL_SECONDS": "5"}


@pytest.fixture
def storage(tmp_path):
    with minio(tmp_path) as proxy:
        yield proxy


@contextmanager
def shard_changes(cluster):
    """How often the number of shards is seen to rise and to fall."""
    numbers, stop = [], threading.Event()

    def watch():
        while not stop.wait(0.5):
            if answer := cluster.get("/api/v1/system/status"):
                numbers.append(answer["result"]["shards"])

    (watcher := threading.Thread(target=watch)).start()
    try:
        yield lambda: Counter("splits" if new > old else "merges" for old, new in pairwise(numbers) if new != old)
    finally:
        stop.set()
        watcher.join()


def test_nothing_is_lost_stale_or_incomplete(storage):
    env, began = storage.env | UPKEEP, time.monotonic()
    with Cluster(DATA, *OPTIONS, env=env) as cluster:
        with Load(cluster, SEED) as load, shard_changes(cluster) as changes:
            faults = Faults(cluster, storage, load)
            load.wait_for(WRITES + READS)
            try:
                for number, kinds in enumerate(schedule(FAULTS, SEED)):
                    print(f"{time.monotonic() - began:4.0f} s  {' + '.join(kinds)}: ", end="", flush=True)
                    print(*faults.inject(kinds, f"{SEED} {number}"), sep="; ")
                eventually(lambda: len(changes()) == 2 and not shortfalls(load.calls, FAULTS // 2), PATIENCE)
            finally:
                report(faults, changes(), load.calls)
                Path(cluster.folder, "history.txt").write_text("\n".join(map(repr, load.calls)))
        load.read_everything()
        cluster.kill()
        checked = subprocess.run([COMMAND, "check", "--data", DATA], env=cluster.env, capture_output=True, text=True)
        with Cluster(DATA, nodes=1, env=env) as load.cluster:
            load.read_everything()
        found = violations(load.calls)
        one_of_each = {(each.reason[:9], each.call.outcome): each for each in reversed(found)}.values()
        assert not found, f"{len(found)} violations:\n" + "\n".join(map(repr, one_of_each))
        assert shortfalls(load.calls, FAULTS // 2) == []
        assert checked.returncode == 0, checked.stdout + checked.stderr
        assert faults.counts.total() == FAULTS


def report(faults, changes, calls):
    print(f"\nSeed {SEED}: {faults.counts.total()} faults {dict(faults.counts)}")
    print(f"{len(calls)} calls, shards {dict(changes)}, S3 requests {dict(faults.storage.counts)}")
    for kind in WRITES + READS:
        print(f"  {kind:8}", dict(Counter(call.outcome for call in calls if call.kind == kind).most_common()))


def test_the_checker_catches_bugs_planted_in_a_running_server(storage, tmp_path):
    switch = tmp_path / "shards-skip-their-look"
    env = storage.env | {"PYTHONPATH": str(Path(__file__).with_name("planted")), "PLANTED_SWITCH": str(switch)}

    def wrong_answers():
        with Load(cluster, SEED, f"viking://resources/{uuid.uuid4().hex}") as load:
            load.wait_for(("grep", "find", "append"), 15)
        return {found.call.kind for found in violations(load.calls) if found.call.answered}

    with Cluster(DATA, nodes=1, env=env) as cluster:
        assert wrong_answers() == set()
        switch.touch()
        assert eventually(wrong_answers, PATIENCE) <= {"grep", "find"}
        switch.unlink()

        load = Load(cluster, SEED)
        # To the end: one record stored behind a swallowed one would leave a gap, and the store would refuse to open.
        with storage.failing("swallowed", methods=("PUT",)) as trouble:
            assert load.call("replace", "room", files={"a.md": "beacon\n"}).outcome == "ok" and trouble.hits
            for catalog in cluster.actors("catalog"):  # It alone remembers the write.
                catalog.kill()
            eventually(lambda: load.call("read", "room", path="a.md").answered, PATIENCE)
        assert [(found.call.kind, found.call.room) for found in violations(load.calls)] == [("read", "room")]
