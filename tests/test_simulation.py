"""Writers, readers, vacuums and backups on one store, with a pause, an error or a crash at any storage operation.

A pause runs other processes, and moves the clock, in the middle of the operation. The truth is kept apart from the
protocol: it is the records that were the first to take their names.
"""

import random
from collections import Counter
from contextlib import nullcontext, suppress
from types import SimpleNamespace

import fsspec
import pytest
from storage import holding, opened, read, remove, upkeep, write

from viking_ray.catalog.derived import put_results
from viking_ray.errors import NotFound, Unavailable
from viking_ray.hosts import commit
from viking_ray.store import account as accounts
from viking_ray.store import blobs, failures, floors, tree
from viking_ray.store.objects import Objects
from viking_ray.store.records import PutVectors, UseModel
from viking_ray.upkeep import checking, copying
from viking_ray.upkeep import rounds as upkeeping

URIS = [f"viking://resources/{name}.md" for name in ("a", "b", "d/c")]
TEXTS = [f"secret {number} ." for number in range(6)]  # Few, so that removed texts come back.
MODEL = UseModel("model", "1")


class Crash(BaseException):
    pass


class World:
    def __init__(self, seed, monkeypatch, tmp_path):
        self.random, self.url, self.now = random.Random(seed), f"memory://{tmp_path.name}/{seed}", 1e9
        self.fs, self.depth, self.calm, self.seen = fsspec.filesystem("memory"), 0, False, Counter()
        self.idle, self.intents, self.committed = [None] * 5, {}, []
        self.history, self.records = [{}], 0
        clock = SimpleNamespace(time=lambda: self.now, monotonic=lambda: self.now, sleep=lambda seconds: None)
        for module in (accounts, blobs, failures, floors, upkeeping):
            monkeypatch.setattr(module, "time", clock)
        monkeypatch.setattr(upkeeping, "ThreadPoolExecutor", lambda _: nullcontext(SimpleNamespace(map=map)))
        monkeypatch.setattr(blobs.Stager.finish, "__defaults__", (self.random.choice([0, 1000]),))
        monkeypatch.setenv("VIKING_RAY_CACHE_GIB", "0")

    def __getattr__(self, method):
        """As the file system."""

        def call(path, *args, **options):
            self.disturb()
            result = getattr(self.fs, method)(path, *args, **options)
            if method == "pipe_file" and path.endswith(f"/log/{self.records + 1:020}"):
                self.records += 1
                for change in accounts.decode_record(Objects(self.url), args[0], path).changes:
                    self.committed.append(change.key)
                    self.history.append(self.history[-1] | self.intents.get(change.key, {}))
            self.disturb()
            return result

        return call

    def disturb(self):
        if (luck := 1 if self.calm else self.random.random()) < 0.003:
            raise Crash
        if luck < 0.02:
            raise TimeoutError
        if luck < 0.05 and self.depth < 2:
            for _ in range(self.random.randrange(6)):
                self.now += self.random.choices([0, 1, 700, 100_000], [30, 10, 3, 1])[0]
                self.step()

    def step(self):
        account = self.idle.pop(self.random.randrange(len(self.idle)))
        action = self.random.choices([self.write, self.embed, self.read, self.vacuum, self.backup], [8, 2, 6, 5, 1])[0]
        self.depth += 1
        try:
            if not account:
                objects = Objects(self.url)
                objects._fs = self
                account = accounts.Account(objects, "default")
            action(account)
            self.seen[action.__name__] += 1
        except Unavailable:
            self.seen["errors"] += 1
        except Crash:
            account = None
            self.seen["crashes"] += 1
        self.depth -= 1
        self.idle.append(account)

    def write(self, account):
        key, uri, text = str(len(self.intents)), self.random.choice(URIS), self.random.choice([*TEXTS, None, None])
        self.intents[key], began = {uri: text}, len(self.history) - 1
        write(account, text, key=key, uri=uri) if text else remove(account, uri, key)
        assert key in self.committed or text in (then.get(uri) for then in self.history[began:]), "a lost write"

    def embed(self, account):
        if file := tree.get(account.look().root, ("resources", "a.md")):
            values, stager = bytes([self.random.randrange(3)]), account.stager()
            stager.add(blob := blobs.key_of(values), values)
            results = [PutVectors(MODEL.slot(file.document), 0, 1, blob, 1)]
            commit(account, f"e{self.random.random()}", put_results, MODEL, results, stager.finish())

    def read(self, account):
        uri, began, text = self.random.choice(URIS), len(self.history) - 1, None
        with suppress(NotFound):
            text = read(account, uri)
        assert text in (then.get(uri) for then in self.history[began:]), "a stale read"

    def vacuum(self, account):
        def wait(seconds):
            with suppress(TimeoutError):
                self.disturb()
            self.now += seconds

        keeper = upkeep(account)
        keeper._ended.wait = wait
        self.random.choice([keeper.vacuum, keeper.vacuum, keeper.compact, lambda: keeper.erase(600)])()

    def backup(self, account):
        began, url = len(self.history) - 1, f"{self.url}-{self.random.random()}"
        if self.records:
            copying.copy(account.objects, Objects(url))
            assert self.contents(url) in ([then.get(uri) for uri in URIS] for then in self.history[began:])

    def contents(self, url):
        account = opened(url)
        assert checking.check(account.objects, "default")[1] == [], "a dangling reference"
        stored = [tree.get(account.state.root, tuple(uri.split("/")[2:])) for uri in URIS]
        return [file and read(account, uri) for file, uri in zip(stored, URIS, strict=True)]

    def run(self, steps):
        opened(self.url)  # A backup within the first step needs the store to have its id.
        for _ in range(steps):
            self.step()
            assert self.contents(self.url) == [self.history[-1].get(uri) for uri in URIS], "a lost write"
        assert len(self.committed) == len(set(self.committed)), "a write that counted twice"
        self.calm, self.now = True, self.now + 100_000
        (objects := Objects(self.url))._fs = self
        keeper = upkeep(account := accounts.Account(objects, "default"))
        keeper._ended.wait = lambda seconds: False
        keeper.vacuum()
        left = self.fs.cat(self.fs.find(self.url + "/"))
        assert {text for text in TEXTS if holding(left, text)} == set(self.history[-1].values()) - {None}
        needed = {location.object for location in account.look().blobs.values()}
        needed.add(account.floors.checkpoint_name(account.state.number))
        needed.add(f"{account.folder}/heads/{account.state.number:020}")
        names = [name for name in left if "/accounts/" in name and "/floors/" not in name]
        assert {name[name.index("accounts/") :] for name in names} == needed
        self.fs.rm(self.url.rpartition("/")[0], recursive=True)
        return self.seen


def simulate(monkeypatch, tmp_path, seeds):
    return sum((World(seed, monkeypatch, tmp_path).run(60) for seed in seeds), Counter())


def test_no_schedule_loses_a_write_or_gives_a_stale_read(monkeypatch, tmp_path):
    seen = simulate(monkeypatch, tmp_path, range(6))
    assert min(seen[kind] for kind in ("write", "read", "vacuum", "backup", "crashes")) > 0


@pytest.mark.parametrize(
    ("target", "fault"),
    [
        ("viking_ray.store.floors.TRUST_SECONDS", 1e9),
        ("viking_ray.store.floors.ERASE_SECONDS", 0),
    ],
    ids=["an old floor is trusted", "no wait"],
)
def test_the_simulation_finds_a_planted_fault(monkeypatch, tmp_path, target, fault):
    monkeypatch.setattr(target, fault)
    with pytest.raises((AssertionError, KeyError, checking.Damaged)):
        simulate(monkeypatch, tmp_path, range(100))
