"""The faults, and a seeded order of them. One that hits nothing fails the run, and so does one with no recovery.

The seed fixes the kinds, their order and their severity. What a fault interrupts depends on timing as well.
"""

import itertools
import random
import time
from collections import Counter
from concurrent.futures import ThreadPoolExecutor
from contextlib import suppress

import psutil
from conftest import eventually

from cluster.history import READS
from cluster.nodes import PATIENCE, TITLES, is_alive, title_of

STORAGE = ("error", "delay", "dropped", "lost reply", "late")
SMALL = (*TITLES, *STORAGE)


def schedule(count, seed):
    """Rounds of one fault, or of two that overlap. The head and whole nodes cost the most time, and are the fewest."""
    rng = random.Random(seed)
    kinds = ["node"] * max(count // 16, 1)
    heads = [("head",)] * (count // 33)
    kinds += itertools.islice(itertools.cycle(SMALL), max(count - len(kinds) - len(heads), 0))
    rng.shuffle(kinds)
    rounds = []
    while kinds:
        together = 2 if len(set(kinds[:2])) == 2 and rng.random() < 0.5 else 1
        rounds.append(tuple(kinds.pop(0) for _ in range(together)))
    return rng.sample(rounds + heads, len(rounds + heads))


class Faults:
    def __init__(self, cluster, storage, load):
        self.cluster, self.storage, self.load = cluster, storage, load
        self.counts, self._full = Counter(), self._census()

    def inject(self, kinds, seed):
        """These faults at about the same time. It returns when the cluster is whole and serves again."""
        with ThreadPoolExecutor() as pool:
            hit = list(pool.map(lambda kind: self._one(kind, random.Random(f"{seed} {kind}")), kinds))
        eventually(lambda: self._census() >= self._full or time.sleep(0.5), PATIENCE)
        self.cluster.wait_until_whole()
        self.load.wait_for(("append", *READS))
        self.counts.update(kinds)
        return hit

    def _census(self):
        titles = [title_of(process) for node in self.cluster.nodes for process in node.processes()]
        return Counter(role for role, name in TITLES.items() for title in titles if name in title)

    def _one(self, kind, rng):
        time.sleep(rng.random())
        if kind in STORAGE:
            return self._trouble_storage(kind, rng)
        return self._kill_actor(kind, rng) if kind in TITLES else getattr(self, f"_kill_{kind}")(rng)

    def _trouble_storage(self, kind, rng):
        """Mostly the S3 client's own retries get through. The longest outlast them."""
        share, seconds = rng.choice([0.3, 0.6, 1]), rng.choice([1, 1, 2, 2, 3, 15])
        only = {"methods": ("PUT",)} if kind in ("lost reply", "late") or rng.random() < 0.3 else {}
        with self.storage.failing(kind, share, seed=rng.random(), **only) as trouble:
            eventually(lambda: trouble.hits, PATIENCE)
            time.sleep(seconds)
        return f"{kind} for {trouble.hits} requests"

    def _kill_actor(self, role, rng):
        def kill():
            with suppress(psutil.NoSuchProcess):  # Another fault may be first.
                if victims := self.cluster.actors(role):
                    (victim := rng.choice(victims)).kill()
                    return victim

        victim = eventually(kill, PATIENCE)
        eventually(lambda: not is_alive(victim), PATIENCE)
        return f"{role} {victim.pid} killed"

    def _kill_node(self, rng):
        def roles(node):
            return [role for role in TITLES for _ in self.cluster.actors(role, [node])]

        node, lost = rng.choice(
            eventually(lambda: [(n, r) for n in self.cluster.nodes[1:] if (r := roles(n))], PATIENCE)
        )
        self.cluster.kill_node(node)
        self.cluster.add_node()
        return f"a node killed, with {', '.join(lost)}"

    def _kill_head(self, rng):
        """Every other time, the old workers run on until the new cluster has taken writes."""
        head, *workers = self.cluster.nodes
        lingering = workers if self.counts["head"] % 2 == 0 else []
        for node in (head, *workers):
            if node not in lingering:
                self.cluster.kill_node(node)
        self.cluster.start()
        self.load.wait_for(["append"], 5)
        survivors = sum(len(self.cluster.actors(role, [node])) for role in TITLES for node in lingering)
        for node in lingering:
            node.kill()
        return f"the head killed, and {survivors} of its actors outlived the new start"
