"""The stages of one account, kept in step with its log."""

import threading
import time
from collections.abc import Callable, Iterable
from typing import NamedTuple

from viking_ray.catalog.access import quota_of
from viking_ray.catalog.derived import put_results
from viking_ray.config import Config
from viking_ray.errors import ResourceExhausted, VikingError
from viking_ray.store import tree
from viking_ray.store.account import Account
from viking_ray.store.reach import Reach
from viking_ray.store.records import UseModel
from viking_ray.store.state import State
from viking_ray.store.tree import Directory, File, Node
from viking_ray.uris import Path
from viking_ray.work.describing import Describing
from viking_ray.work.embedding import Embedding
from viking_ray.work.models import Models
from viking_ray.work.stage import Stage, Work
from viking_ray.work.summarising import Summarising


class Subtrees:
    """Some subtrees, and the directories above them."""

    def __init__(self, roots: Iterable[Path]) -> None:
        self.roots = frozenset(roots)
        self._above = {root[:depth] for root in self.roots for depth in range(len(root))}

    def __contains__(self, path: Path) -> bool:
        return path in self._above or any(path[:depth] in self.roots for depth in range(len(path) + 1))


class Unfinished(NamedTuple):
    stage: Stage
    work: Work
    failure: str  # Empty while it is pending.


class Backlog:
    def __init__(
        self,
        account: Account,
        commit: Callable[..., object],
        wake: Callable[[], None],
        config: Config,
        models: Models,
        model: UseModel,
        own: Subtrees | None = None,
    ) -> None:
        """A job has subtrees of its `own`, and keeps to `model`. A worker has the rest, and follows the store's."""
        self._account, self._commit, self._wake = account, commit, wake
        self._config, self._models, self._model, self._own = config, models, model, own
        self._store, self._lock = Reach.of(account.objects), threading.Lock()
        self._state, self._held, self._rested_at = State(), own or Subtrees(()), 0.0
        self._embedding: Embedding | None = None
        self._writing: list[Stage] = [Describing(models.vision, wake, self._store, config)] if models.vision else []
        if models.llm:
            undescribed = self._writing[0].pending if models.vision else ()
            self._writing.append(Summarising(models.llm, wake, self._store, config.prompts, undescribed))

    @property
    def stages(self) -> list[Stage]:
        return [*self._writing, *filter(None, [self._embedding])]

    def unfinished(self, scopes: list[Path]) -> tuple[State, list[Unfinished]]:
        with self._lock:
            self._follow()
            return self._state, [Unfinished(stage, *each) for stage in self.stages for each in stage.unfinished(scopes)]

    def expect(self, roots: list[Path]) -> None:
        """A job is still adding files under these, so their directories wait, and are done once."""
        with self._lock:
            self._hold(roots)

    def trouble(self, stage: Stage) -> VikingError | None:
        """Why a stage is not calling its model."""
        return ((stage.pool.spec.hosted or stage is not self._embedding) and self.overspent()) or stage.trouble

    def overspent(self) -> ResourceExhausted | None:
        budget = quota_of(self._state, self._config.quota).daily_tokens
        uncommitted = sum(stage.tokens for stage in self.stages)
        if budget is not None and self._state.tokens_in_day_before(time.time()) + uncommitted >= budget:
            return ResourceExhausted(
                f"The budget of {budget} tokens in 24 hours is spent. Wait, or raise daily_tokens; nothing is lost."
            )
        return None

    def tick(self, last: bool = False) -> None:
        """Store what the models have finished, and unless it is the last time, keep them busy."""
        with self._lock:
            for stage in self.stages:
                stage.collect()
            rested = last or time.monotonic() >= self._rested_at
            finished = [stage for stage in self.stages if rested and stage.should_commit(last or self._spent(stage))]
            erasures = self._state.erasures
        if finished:
            stager = self._account.stager()
            results = [op for stage in finished for op in stage.results(stager)]
            self._commit(put_results, self._model, results, stager.finish(), erasures)
        with self._lock:
            if rested:
                self._follow()
            for stage in finished:
                stage.committed()
            for stage in self.stages:
                if not (last or self._spent(stage)):
                    stage.dispatch(self._is_held)
                if rested and stage.should_commit(False):  # Results that needed no model.
                    self._wake()

    def _spent(self, stage: Stage) -> bool:
        return isinstance(self.trouble(stage), ResourceExhausted)

    def _follow(self) -> None:
        old, state, started = self._state, self._account.look(), time.monotonic()
        model = self._model if self._own or not state.model else state.model
        dropped = old.vector_drops != state.vector_drops
        if dropped or not self._embedding or self._embedding.model.fingerprint != model.fingerprint:
            pool, batch_size = self._models.embedder(model)
            self._embedding = Embedding(pool, self._wake, self._store, model, batch_size)
            self._embedding.follow(state, self._changes(Directory(), state.root))
        if state is not old:
            changes = self._changes(old.root, state.root)
            for stage in self.stages:
                if stage.state is not state:
                    stage.follow(state, changes)
            if old.number and old.sweeps != state.sweeps:  # It may have dropped a vector that a directory just took up.
                nodes = (each for each in tree.walk(state.root, ()) if isinstance(each[1], Directory))
                idle = (each for each in nodes if each[0] not in self._embedding.pending)
                self._embedding.follow(state, [each for each in idle if not self._own or each[0] in self._own])
            self._state = state
            # A change in a huge directory costs a pass over it. That must not be all that this process does.
            self._rested_at = time.monotonic() + 3 * (spent := time.monotonic() - started) * (spent > 0.02)
        if not self._own:
            self._hold([path for hold in state.holds.values() if hold.until > time.time() for path in hold.paths])

    def _hold(self, roots: list[Path]) -> None:
        if self._held.roots != frozenset(roots):
            self._held = Subtrees(roots)
            for stage in self.stages:
                stage.release()

    def _changes(self, old: Directory, new: Directory) -> list[tuple[Path, Node | None]]:
        changes = dict(tree.changes(old, new))
        for path, node in list(changes.items()):
            if isinstance(node, Directory) and _is_extraction_switched(tree.get(old, path), node):
                changes |= tree.walk(node, path)
        return [change for change in changes.items() if not self._own or change[0] in self._own]

    def _is_held(self, work: Work) -> bool:
        if isinstance(work.node, File) and (self._own or not work.node.import_mark):
            return False  # Neither a job's files nor a user's own writes wait for the job.
        return work.path in self._held


def _is_extraction_switched(old: Node | None, new: Directory) -> bool:
    """That changes what is wanted of everything below it."""
    if not isinstance(old, Directory):
        return False
    return bool(old.imported and old.imported.extractive) != bool(new.imported and new.imported.extractive)
