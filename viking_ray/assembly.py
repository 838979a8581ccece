"""Putting the roles together over one store. The embedded client and the cluster differ only in their hosts."""

import time
import uuid
from collections.abc import Callable, Iterator
from contextlib import ExitStack, closing, contextmanager
from dataclasses import dataclass, field
from functools import partial
from typing import Any
from weakref import WeakValueDictionary

from viking_ray.catalog.derived import use_model
from viking_ray.config import Config, Encryption
from viking_ray.engine import Engine
from viking_ray.hosts import ALARM_SECONDS, Alarm, Host, LocalHost, commit
from viking_ray.identity import Identity
from viking_ray.index.precedence import Precedence
from viking_ray.index.shards import Shards
from viking_ray.models.choosing import choose
from viking_ray.models.spec import Model
from viking_ray.operations.base import Hosts
from viking_ray.retrieval import history
from viking_ray.retrieval.finding import Finder
from viking_ray.store import keys
from viking_ray.store.account import Account, Draft
from viking_ray.store.blobs import Pack
from viking_ray.store.objects import ID, Objects, Rehearsal
from viking_ray.store.reach import Reach
from viking_ray.store.records import UseModel
from viking_ray.work.models import Models
from viking_ray.work.worker import Worker


@dataclass(frozen=True)
class Settings:
    """All that a process needs to take any role."""

    config: Config
    model: UseModel
    store_id: bytes | None = None  # For processes that may be on another machine.

    def account(self, name: str) -> Account:
        return Account(self.objects(), name, self.store_id)

    def objects(self, kind: type[Objects] = Objects) -> Objects:
        encryption = self.config.encryption
        assert not encryption or encryption.store_key, "The configuration must come from open_store."
        return kind(self.config.data, self.config.read_only, encryption.store_key if encryption else None)

    def catalog(self) -> LocalHost[Account]:
        return LocalHost(self.account, history.expire, Account.mark_head, rest=_until_called)

    def shards(self, number: int, groups: int) -> LocalHost[Shards]:
        make = partial(Shards, host=number, hosts=groups, precedence=Precedence())  # Any account's query goes first.
        return LocalHost(lambda name: make(self.account(name)), Shards.tick, rest=_until_called)

    def worker(self, catalog: Host[Account], models: Models) -> LocalHost[Worker]:
        def make(name: str) -> Worker:
            return Worker(self.account(name), catalog, self.config, models, self.model, lambda: host.wake(name))

        stored = partial(_intact, self.objects())  # Their pending work is resumed.
        if self.config.read_only:
            host = LocalHost(make, rest=_until_called)
        else:
            host = LocalHost(make, Worker.tick, Worker.end, stored, _until_due)
        return host

    def engine(self, hosts: Hosts, *loaders: Callable[[Model], Any]) -> Engine:
        return Engine(self.objects(), hosts, Finder(self.config, self.model, *loaders), self.model, self.config.quota)


@dataclass(frozen=True)
class _Together(Settings):
    """For roles in one process, which share an account for as long as any of them has it."""

    accounts: WeakValueDictionary[str, Account] = field(default_factory=WeakValueDictionary)

    def account(self, name: str) -> Account:
        return self.accounts.get(name) or self.accounts.setdefault(name, super().account(name))


def _until_called(role: object) -> Alarm:
    return lambda: False


def _until_due(worker: Worker) -> Alarm | None:
    """Or until some process writes. It is opened a little early, since alarms are not asked all the time."""
    has_grown, due = worker.account.growth(), worker.due() - ALARM_SECONDS
    return (lambda: time.time() >= due or has_grown()) if time.time() < due else None


def _intact(objects: Objects) -> list[str]:
    """One account's damaged key does not hold up the others."""
    return objects.accounts(damage=[])


def open_store(
    config: Config, name: str = Identity().account, rehearsal: bool = False, reindexing: bool = False
) -> tuple[Account, Config, UseModel]:
    """Check the store and the embedder before anything starts. The configuration comes back with both made definite."""
    objects = Rehearsal(config.store) if rehearsal else Objects(config.store, config.read_only)
    objects.probe()
    if objects.read_only:
        objects.check_exists()
    account = Account(keys.unlock(objects, config.encryption, create=True), name)
    spec, model = choose(config, account.state.model)
    Reach.mark(objects)
    if not reindexing:  # A read-only deployment checks the model, and records nothing.
        use_model(draft := Draft("", account.state, Pack(""), account.blobs, 0), model)
        if draft.ops and not objects.read_only:
            commit(account, uuid.uuid4().hex, use_model, model)
    encryption = Encryption.unlocked(objects.key) if objects.key else None
    return account, config.model_copy(update={"data": objects.url, "embedding": spec, "encryption": encryption}), model


def for_cluster(config: Config) -> Settings:
    account, config, model = open_store(config)
    return Settings(config, model, account.objects.get(ID))


@contextmanager
def embedded(config: Config) -> Iterator[Engine]:
    account, config, model = open_store(config)
    settings, groups = _Together(config, model), config.cluster.shards
    settings.accounts[account.name] = account
    with ExitStack() as stack:
        models = stack.enter_context(closing(Models(config)))
        catalog = stack.enter_context(closing(settings.catalog()))
        shards = [stack.enter_context(closing(settings.shards(number, groups))) for number in range(groups)]
        worker = stack.enter_context(closing(settings.worker(catalog, models)))
        worker.role(account.name)  # However soon it is closed, it sees to what is overdue.
        yield settings.engine(Hosts(catalog, shards, worker))
