"""The driver's side of a job: its coordinator, its progress bars, and the wait for its models."""

import sys
import threading
import time
import uuid
from collections.abc import Callable
from contextlib import suppress
from typing import Any, Self

import ray
from tqdm import tqdm
from viking_ray.actors.cluster import on_this_node
from viking_ray.actors.roles import launch
from viking_ray.jobs.coordinator import Coordinator, CoordinatorActor, StageStatus, Terms

from viking_ray.errors import FailedPrecondition, Unavailable, VikingError

_UNITS = {"embedding": "passage", "summarising": "summary", "describing": "file"}


class Job:
    def __init__(self, terms: Terms) -> None:
        self.terms, self.host = terms, launch(CoordinatorActor, None, terms, **on_this_node())
        self.being_read = set(terms.roots)
        self._bars: dict[str, tqdm[Any]] = {}
        self._down_since: dict[str, float] = {}
        self._polling, self._over = threading.Lock(), threading.Event()

    def __enter__(self) -> Self:
        if not self.terms.dry_run:
            threading.Thread(target=self._keep_showing, daemon=True).start()
        return self

    def __exit__(self, kind: type[BaseException] | None, *_: object) -> None:
        self._over.set()
        if kind:  # So that a server need not wait for the hold to lapse.
            with suppress(Exception):
                self.host.submit(self.terms.account, Coordinator.end).result(10)
        with self._polling:
            self.close_bars(*self._bars)
        ray.kill(self.host.actor)

    def call(self, function: Callable[..., Any], *args: Any) -> Any:
        return self.host.run(self.terms.account, function, *args)

    def commit(self, plan: Callable[..., Any], *args: Any) -> Any:
        return self.call(Coordinator.commit, uuid.uuid4().hex, plan, *args)

    def show(self, name: str, unit: str, done: int, total: int, note: str = "") -> None:
        if name not in self._bars and total:
            interval = 0.2 if sys.stderr.isatty() else 30  # A log is not redrawn.
            self._bars[name] = tqdm(
                desc=name,
                unit=unit,
                total=total,
                smoothing=0,
                mininterval=interval,
                miniters=0,
                position=None if interval < 1 else 0,
            )
        if (bar := self._bars.get(name)) is not None:
            bar.total = total
            bar.set_postfix_str(note, refresh=False)
            bar.update(done - bar.n)

    def close_bars(self, *names: str) -> None:
        for name in filter(self._bars.__contains__, names):
            self._bars[name].clear()  # It is printed a last time where the cursor is, not where it stood.
            self._bars[name].close()

    def await_models(self) -> None:
        """Until each stage has finished, or cannot go on."""
        self.being_read = set()
        while not self.terms.dry_run:
            stages, pause = self._poll()
            over = [self._is_stuck(stage) or (stage.idle and (stage.blocked or not stage.left)) for stage in stages]
            if all(over):
                return
            time.sleep(pause)

    def _is_stuck(self, stage: StageStatus) -> bool:
        if not isinstance(stage.trouble, Unavailable):
            self._down_since.pop(stage.activity, None)
            return isinstance(stage.trouble, FailedPrecondition) or bool(stage.trouble and stage.idle)
        down = time.monotonic() - self._down_since.setdefault(stage.activity, time.monotonic())
        return down >= 60 * self.terms.settings.config.ingest.patience_minutes

    def _poll(self) -> tuple[list[StageStatus], float]:
        """With the pause that keeps asking from being a load."""
        with self._polling:
            started, stages = time.monotonic(), self.call(Coordinator.status, list(self.being_read))
            for activity, finished, left, _, _, trouble in stages if not self._over.is_set() else ():
                self.show(activity.capitalize(), _UNITS[activity], finished, finished + left, str(trouble or ""))
            return stages, min(max(20 * (time.monotonic() - started), 0.2), 2)

    def _keep_showing(self) -> None:
        while not self._over.wait(2):
            with suppress(VikingError):  # The job's own calls will say so.
                self._poll()
