"""The worker: all that is done for one account behind its writes. Each part has its own file; `tick` runs them."""

import math
import threading
import time
import uuid
from collections.abc import Callable
from concurrent.futures import Future, wait
from contextlib import suppress
from typing import Any

from viking_ray.catalog import tasks, watches
from viking_ray.config import Config
from viking_ray.errors import Unavailable, VikingError
from viking_ray.hosts import Host, commit
from viking_ray.identity import Identity
from viking_ray.memory.extractor import Extractor
from viking_ray.sessions import archiving
from viking_ray.store.account import Account, Draft
from viking_ray.store.records import AddUsage, UseModel
from viking_ray.store.state import State
from viking_ray.upkeep.rounds import Upkeep
from viking_ray.uris import Path
from viking_ray.work.backlog import Backlog
from viking_ray.work.cutting import Cutter
from viking_ray.work.intake import Intake
from viking_ray.work.models import Models
from viking_ray.work.pool import Reply
from viking_ray.work.progress import Progress, errors_of, lasting, progress_of
from viking_ray.work.stage import Stage
from viking_ray.work.watching import Watcher


class Worker(Intake):
    def __init__(
        self,
        account: Account,
        catalog: Host[Account],
        config: Config,
        models: Models,
        model: UseModel,
        wake: Callable[[], None],
    ) -> None:
        super().__init__(account, catalog, config, wake)
        self._backlog = Backlog(account, self._commit, wake, config, models, model)
        self._upkeep = Upkeep(account, self._commit, config.upkeep)
        self._cutter = Cutter(account, self._commit, config.cluster.shard_size)
        self._watcher = Watcher(self, self._commit)
        self._extractor = Extractor(
            account, self._commit, wake, models, self._backlog.overspent, config.extract_memories
        )
        self._models, self._asking = models, threading.Semaphore(8)
        self._sessions_at: tuple[object, float, str] = (None, math.inf, "")
        self._tasks_at = (0.0, State())

    @property
    def stages(self) -> list[Stage]:
        return self._backlog.stages

    @property
    def state(self) -> State:
        return self.account.state

    def hurry(self) -> VikingError | None:
        """Start on what was just committed. Returns why waiting for its memories will not help, if so."""
        self._wake()
        return lasting(self._extractor.trouble)

    def ask(self, activity: str, seconds: float, function: Callable[..., Any], *args: Any) -> Any:
        """One call to the LLM, for someone who is waiting. Its cost is counted even if it comes too late."""
        if spent := self._backlog.overspent():
            raise spent
        if not (llm := self._models.llm) or not self._asking.acquire(blocking=False):
            raise Unavailable("The LLM is busy.")

        def count(done: Future[Reply]) -> None:
            self._asking.release()
            if (cost := done.result()[1]).calls:
                usage = AddUsage(activity, cost.calls, cost.input_tokens, cost.output_tokens)
                with suppress(RuntimeError):  # The store has been closed.
                    self._catalog.submit(self.account.name, commit, uuid.uuid4().hex, Draft.do, usage)

        reply = llm.in_turn(self, True, (function, llm.spec.context_tokens, *args))
        in_time = wait([reply], seconds).done
        reply.add_done_callback(count)  # Only now, so that the caller cannot close the store before it has run.
        if not in_time:
            raise Unavailable(f"The LLM did not answer within {seconds:g} s.")
        if isinstance(made := reply.result()[0], Exception):
            raise Unavailable(str(made))
        return made

    def progress(self, who: Identity, path: Path, up_to: float = math.inf, began: float = math.inf) -> Progress:
        """Of the work at `path`. Writes after `up_to`, and commits after `began`, cannot keep a wait going."""
        progress = progress_of(self._backlog, self._extractor.trouble, who, path, up_to, began)
        self._wake()
        return progress

    def tick(self) -> None:
        self._upkeep.tick()
        self._cutter.tick()
        self._backlog.tick()
        self._end_tasks()
        self._extractor.tick()
        self._watcher.tick()
        if (session := self._next_session())[0] <= time.time():
            self._commit(archiving.commit_if_due, self.account.name, session[1])
            self._wake()

    def due(self) -> float:
        """When it next has work, if the log does not grow."""
        state, left = self._backlog.unfinished([()])
        working = any(not each.failure for each in left) or not all(stage.idle for stage in self._backlog.stages)
        if working or self._watcher.thread.is_alive() or any(task.status == "running" for task in state.tasks.values()):
            return 0
        return min(
            [due := self._upkeep.due, self._next_session()[0], *(watch.next for watch in watches.due(state, due))]
        )

    def end(self) -> None:
        self._extractor.end()
        self._upkeep.end()
        self._backlog.tick(last=True)

    def _next_session(self) -> tuple[float, str]:
        """The first that its policy will commit, and when."""
        if (sessions := self.account.state.sessions) is not self._sessions_at[0]:
            dues = ((archiving.due(session), uri) for uri, session in sessions.items() if session.policy)
            self._sessions_at = (sessions, *min(dues, default=(math.inf, "")))
        return self._sessions_at[1:]

    def _end_tasks(self) -> None:
        started, (due, seen) = time.monotonic(), self._tasks_at
        if self.account.state is seen or started < due:
            return
        state, ended = self.account.state, {}
        for task in (task for task in state.tasks.values() if task.status == "running" and task.user):
            _, left = self._backlog.unfinished(Identity(self.account.name, task.user).scopes(task.path))
            if all(each.failure for each in left) and task.id not in state.extractions:
                ended[task.id] = "; ".join(errors_of(left)[:10])
        spent = time.monotonic() - started
        if ended:
            self._commit(tasks.end_all, ended)
        self._tasks_at = (started + 10 * spent, state)

    def _commit(self, plan: Callable[..., Any], *args: Any) -> Any:
        return self._catalog.run(self.account.name, commit, uuid.uuid4().hex, plan, *args)
