"""A self-hosted model in a pool of Ray actors: one for each GPU or tensor-parallel group, or for each CPU.

An actor starts when a call needs it and ends soon after its last, which gives its GPUs back. Each takes one call at a
time, from one queue, so an actor that dies takes only its own batch with it, and one that cannot be placed takes none.
"""

import os
import pickle
import threading
import time
from collections import deque
from collections.abc import Callable
from concurrent.futures import Future
from typing import Any

import ray
from viking_ray.actors.cluster import yield_to_queries
from viking_ray.actors.gpus import read_gpus
from viking_ray.actors.reporting import Reporter

from viking_ray import metrics
from viking_ray.errors import FailedPrecondition, Unavailable
from viking_ray.models.kinds import Usage
from viking_ray.models.spec import BUILT_IN, Model
from viking_ray.work.pool import Load, Pool, Reply, Runner

IDLE_SECONDS, PLACING_SECONDS, CLOSING_SECONDS = 60, 20, 20


class WorkerLost(Exception):
    """It counts as an attempt, since the batch may be what killed the worker."""


class ModelActor:
    def __init__(self, load: Load, spec: Model, recording: bool) -> None:
        yield_to_queries()
        self._reporter = Reporter("model", recording, read_gpus)
        if spec.provider not in BUILT_IN and not spec.gpus and not spec.workers:
            os.environ.pop("OMP_NUM_THREADS", None)  # Ray's 1. A lone worker on the CPU should have every core.
        self._runner = Runner(load, spec)

    def placed(self) -> None:
        pass

    def load(self) -> str:
        """Before it takes any work, so that no file is blamed. Returns what went wrong."""
        try:
            self._runner.load()
        except Exception as error:
            return str(error) or type(error).__name__
        return ""

    def run(self, call: bytes) -> bytes:
        function, args = pickle.loads(call)
        made, usage = self._runner.run(function, *args)
        return pickle.dumps((portable(made), usage))

    def close(self) -> None:
        self._reporter.close()
        self._runner.close()


class ActorPool(Pool):
    def __init__(self, load: Load, spec: Model, workers: int) -> None:
        super().__init__(spec, 2 * workers)
        self._load, self._workers = load, workers
        self._changed = threading.Condition()
        self._calls: deque[tuple[bytes, Future[Reply]]] = deque()
        self._actors: dict[threading.Thread, Any] = {}  # Each is driven by a thread of its own.
        self._working: set[Any] = set()  # Those that have loaded the model.
        self._busy, self._deaths, self._closed = 0, 0, False

    def submit(self, function: Callable[..., Any], *args: Any) -> Future[Reply]:
        outcome: Future[Reply] = Future()
        with self._changed:
            self._calls.append((pickle.dumps((function, args)), outcome))
            self._grow()
            self._changed.notify_all()
        return outcome

    def close(self) -> None:
        with self._changed:
            self._closed, actors = True, dict(self._actors)
            self._changed.notify_all()
        deadline = time.monotonic() + CLOSING_SECONDS * (not self._busy)
        for thread, actor in actors.items():
            thread.join(max(deadline - time.monotonic(), 0) * (actor in self._working))
            ray.kill(actor)

    def _grow(self) -> None:
        while not self._closed and len(self._actors) < min(self._workers, self._busy + len(self._calls)):
            thread = threading.Thread(target=self._drive, daemon=True)
            self._actors[thread] = _remote(self.spec.gpus or 0).remote(self._load, self.spec, metrics.recording)
            thread.start()

    def _drive(self) -> None:
        with self._changed:
            actor = self._actors[threading.current_thread()]
        outcome: Future[Reply] | None = None
        try:
            placed = actor.placed.remote()
            while not ray.wait([placed], timeout=PLACING_SECONDS)[0]:
                self._refuse(
                    Unavailable(f"No worker for {self.spec.name}, with {self.spec.gpus:g} GPUs, has a place yet.")
                )
            if cause := ray.get(actor.load.remote()):
                self._refuse(FailedPrecondition(cause))
                with self._changed:  # While others work, one that cannot must not start again and again.
                    self._changed.wait_for(lambda: self._closed or not self._working, IDLE_SECONDS)
            else:
                self._working.add(actor)
                self._deaths = 0
            while not cause and (taken := self._take()):
                call, outcome = taken
                self._answer(outcome, pickle.loads(ray.get(actor.run.remote(call))))
                outcome = None
            ray.wait([actor.close.remote()], timeout=CLOSING_SECONDS)  # An engine has child processes to end.
        except Exception as error:
            self._deaths += actor not in self._working
            if outcome:
                self._answer(outcome, (WorkerLost("its worker died"), Usage()))
            elif self._deaths >= 3:
                cure = "Check that it fits in memory, and that every machine has viking-ray."
                self._refuse(
                    FailedPrecondition(f"Workers die while loading {self.spec.name} ({type(error).__name__}). {cure}")
                )
        with self._changed:
            del self._actors[threading.current_thread()]
            self._working.discard(actor)
            if not self._closed:
                ray.kill(actor)
                self._grow()

    def _refuse(self, error: Exception) -> None:
        """Answer the waiting calls, unless some worker can."""
        while not self._working and (taken := self._take(0)):
            self._answer(taken[1], (error, Usage()))

    def _take(self, patience: float = IDLE_SECONDS) -> tuple[bytes, Future[Reply]] | None:
        with self._changed:
            if not self._changed.wait_for(lambda: self._calls or self._closed, patience) or self._closed:
                return None
            self._busy += 1
            return self._calls.popleft()

    def _answer(self, outcome: Future[Reply], reply: Reply) -> None:
        with self._changed:
            self._busy -= 1
        outcome.set_result(reply)


def _remote(gpus: float) -> Any:
    """It reserves no CPU, which on a small machine would leave none for parsing."""
    options: dict[str, Any] = {"num_cpus": 0, "num_gpus": gpus, "enable_task_events": False}
    return ray.remote(ModelActor).options(scheduling_strategy="DEFAULT" if gpus else "SPREAD", **options)


def portable(made: Any) -> Any:
    """A library's exception may not unpickle in a process that lacks the library."""
    if isinstance(made, Exception) and not type(made).__module__.startswith(("viking_ray", "builtins")):
        return RuntimeError(f"{type(made).__name__}: {made}")
    return made
