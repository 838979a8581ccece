"""The one actor of a job that holds the tree. It commits what the parsers make, and feeds the pools of models.

Those pools are fed from the log, not by Ray Data: a directory's summary needs its children's, a cycle that a dataset
could follow only by starting the engines again for every level of the tree.
"""

import threading
import time
import uuid
from collections.abc import Callable
from contextlib import suppress
from functools import partial
from typing import Any, NamedTuple

from viking_ray.actors import readings
from viking_ray.actors.reporting import Reporter
from viking_ray.actors.roles import RoleActor
from viking_ray.actors.sizing import pool_for

from viking_ray.assembly import Settings
from viking_ray.catalog import derived, importing
from viking_ray.errors import Unavailable, VikingError
from viking_ray.hosts import LocalHost, commit
from viking_ray.ingest.prepare import Listing
from viking_ray.store import tree
from viking_ray.store.account import Account, Draft
from viking_ray.store.objects import Objects, Rehearsal
from viking_ray.store.records import PutHold, UseModel
from viking_ray.store.tree import File
from viking_ray.upkeep.rounds import Upkeep
from viking_ray.uris import Path
from viking_ray.work.backlog import Backlog, Subtrees
from viking_ray.work.describing import Describing
from viking_ray.work.models import Models
from viking_ray.work.stage import Stage, Work
from viking_ray.work.summarising import Summarising

HOLD_SECONDS = 120  # After which a server takes over from a job that was killed.


class Terms(NamedTuple):
    settings: Settings
    account: str
    roots: list[Path]
    dry_run: bool = False
    hold: bool = True

    def objects(self) -> Objects:
        """A job waits for a store that is down or throttling as long as it does for a model."""
        objects = self.settings.objects(Rehearsal if self.dry_run else Objects)
        objects.outage_timeout_seconds = 60 * self.settings.config.ingest.patience_minutes
        return objects


class StageStatus(NamedTuple):
    activity: str
    finished: int
    left: int
    idle: bool
    blocked: bool  # All that is left waits for pictures to be described.
    trouble: VikingError | None


class Coordinator:
    def __init__(self, terms: Terms, wake: Callable[[], None], reporter: Reporter) -> None:
        config, self._terms, self._wake, self._reporter = terms.settings.config, terms, wake, reporter
        self._account, self._own = Account(terms.objects(), terms.account), Subtrees(terms.roots)
        self._models = Models(config, partial(pool_for, config, bulk=True), bulk=True)
        self._backlog = Backlog(
            self._account, self._commit, wake, config, self._models, terms.settings.model, self._own
        )
        self._id, self._usage, self._ended = uuid.uuid4().hex, self._account.state.usage, False
        self._renew_at, self._ticking = 0.0, threading.Lock()
        self._hold()

    @property
    def stages(self) -> list[Stage]:
        return self._backlog.stages

    def commit(self, key: str, plan: Callable[..., Any], *args: Any) -> Any:
        try:
            return commit(self._account, key, plan, *args)
        finally:
            self._wake()

    def stored(self, root: Path, places: list[Path]) -> dict[Path, File]:
        return importing.imported_files(tree.get(self._account.state.root, root), places)

    def get_commit(self, root: Path) -> str:
        return importing.get_commit(self._account.state.root, root)

    def select_paths_to_hash(self, root: Path, listing: Listing, sizes: list[int], stamps: list[str]) -> list[Path]:
        return importing.select_paths_to_hash(self._account.state, root, listing, sizes, stamps)

    def get_fence(self) -> int:
        return self._account.state.fence

    def discard_packs(self, pack_names: list[str], error: VikingError) -> None:
        self._account.discard_packs(pack_names, error)

    def redo(self, force: bool, rewrite: bool) -> None:
        self._commit(_redo, self._own, self._terms.settings.model, force, rewrite)

    def tick(self) -> None:
        with self._ticking:
            if not (self._terms.dry_run or self._ended):
                self._hold()
                self._backlog.tick()

    def status(self, being_read: list[Path]) -> list[StageStatus]:
        self._backlog.expect(being_read)
        self._wake()
        pending, found = self._pending(), []
        pictures = Subtrees(work.path for stage in pending if isinstance(stage, Describing) for work in pending[stage])
        for stage, works in pending.items():
            left = sum({work.key: work.size - stage.done(work) for work in works}.values())
            blocked = isinstance(stage, Summarising) and all(work.path in pictures for work in works)
            trouble = self._backlog.trouble(stage) if left else None
            found.append(StageStatus(stage.activity, stage.finished, left, stage.idle, blocked, trouble))
        return found

    def cost(self) -> dict[str, int]:
        """At most, by stage. Directories that look alike now may differ once their children are summarised."""
        return {
            stage.activity: sum(
                {
                    work.key if isinstance(work.node, File) else work.path: work.size - stage.done(work)
                    for work in works
                    if not (isinstance(work.node, File) and stage.stored(work))
                }.values()
            )
            for stage, works in self._pending().items()
        }

    def end(self) -> tuple[dict[Path, str], dict[str, tuple[int, ...]]]:
        """Release the models. Returns what they have not done, and why, and the account's usage during the job."""
        with self._ticking:
            self._ended = True
            self._backlog.tick(last=True)
        state, unfinished = self._backlog.unfinished([()])
        undone = {
            work.path: failure or f"{stage.activity} is not done: {self._backlog.trouble(stage) or 'the job stopped'}"
            for stage, work, failure in reversed(unfinished)
            if failure or not self._terms.dry_run
        }
        self._models.close()
        if self._terms.hold:
            self._commit(Draft.do, PutHold(self._id, (), 0))
        if not self._terms.dry_run:  # No server may be up to do it, and the next start would replay the whole job.
            with suppress(Unavailable):
                Upkeep.alone(self._account, self._terms.settings.config.upkeep).checkpoint()
                self._account.mark_head()
        self._reporter.close()
        before = self._usage
        return undone, {
            name: tuple(now - then for now, then in zip(counts, before.get(name, (0, 0, 0)), strict=True))
            for name, counts in state.usage.items()
            if counts != before.get(name)
        }

    def _pending(self) -> dict[Stage, list[Work]]:
        left = [each for each in self._backlog.unfinished([()])[1] if not each.failure]
        return {stage: [each.work for each in left if each.stage is stage] for stage in self._backlog.stages}

    def _hold(self) -> None:
        if self._terms.hold and time.time() > self._renew_at:
            self._commit(Draft.do, PutHold(self._id, tuple(self._terms.roots), time.time() + HOLD_SECONDS))
            self._renew_at = time.time() + HOLD_SECONDS / 3

    def _commit(self, plan: Callable[..., Any], *args: Any) -> Any:
        return commit(self._account, uuid.uuid4().hex, plan, *args)


class CoordinatorActor(RoleActor):
    """No gateway calls it, and a person reads its log. So it has neither the shortcut nor the JSON of the others."""

    def __init__(self, terms: Terms) -> None:
        self.host = LocalHost(lambda name: Coordinator(terms, lambda: self.host.wake(name), reporter), Coordinator.tick)
        reporter = Reporter("job", terms.settings.config.metrics, lambda: readings.of_stages(self._stages()))

    def _stages(self) -> list[Stage]:
        return [stage for coordinator in self.host.roles.values() for stage in coordinator.stages]


def _redo(draft: Draft, own: Subtrees, model: UseModel, force: bool, rewrite: bool) -> None:
    for path, node in list(tree.walk(draft.state.root, ())):
        if path and path in own:
            derived.redo(draft, path, node, model, force, rewrite)
