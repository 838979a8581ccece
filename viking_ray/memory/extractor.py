"""Works off an account's extractions: each user's in the order of their commits, and several users' at once.

An extraction is pending while the log holds it, so a restart finds it again. No lock is held across a model call: if
the memories change meanwhile, the decisions are made again. An outage is waited out; any other failure ends its task.
"""

import logging
import threading
from collections import defaultdict
from collections.abc import Callable, Sequence
from concurrent.futures import Future
from contextlib import suppress
from functools import partial
from typing import Any

import numpy as np

from viking_ray.errors import FailedPrecondition, ResourceExhausted, Unavailable, VikingError
from viking_ray.memory import asking, forgetting, keeping, rules, superseding
from viking_ray.memory.keeping import Memory
from viking_ray.memory.reconciling import Reconciler, dated
from viking_ray.memory.rules import Candidate
from viking_ray.models.kinds import Embedder, Usage
from viking_ray.parsing.terms import count_terms
from viking_ray.store.account import Account
from viking_ray.store.records import PutExtraction
from viking_ray.uris import Path
from viking_ray.work.models import Models
from viking_ray.work.pool import Reply

AT_ONCE = 4
OFFERED = 8  # The memories that an LLM compares a candidate with.
PATIENT_ROUNDS = 3  # After which only a change to a memory that it would rewrite makes it decide again.
LONGEST_PAUSE = 15
log = logging.getLogger(__name__)


class Extractor:
    def __init__(
        self,
        account: Account,
        commit: Callable[..., Any],
        wake: Callable[[], None],
        models: Models,
        spent: Callable[[], VikingError | None],
        enabled: bool,
    ) -> None:
        self._account, self._commit, self._wake, self._models, self._spent = account, commit, wake, models, spent
        self._threads: dict[str, threading.Thread] = {}  # By user.
        self._enabled, self._ended = enabled, threading.Event()
        self.trouble: VikingError | None = None  # Why the LLM is not being called.

    def tick(self) -> None:
        for job in sorted(self._account.state.extractions.values(), key=lambda job: job.created):
            if job.user not in self._threads and len(self._threads) < AT_ONCE:
                thread = self._threads[job.user] = threading.Thread(target=self._work, args=[job], daemon=True)
                thread.start()

    def end(self) -> None:
        """Rules take no time, so a script that commits and leaves has its memories. An LLM's wait for a restart."""
        self._ended.set()
        for thread in self._threads.copy().values():
            if thread.is_alive():
                thread.join()
        if not self._models.llm:
            for job in sorted(self._account.look().extractions.values(), key=lambda job: job.created):
                self._extract(job)

    def _work(self, job: PutExtraction) -> None:
        try:
            self._extract(job)
        except (Unavailable, FailedPrecondition):  # Storage or the catalog is away, or this process is ending.
            self._ended.wait(1)
        except Exception as error:
            if not isinstance(error, VikingError):
                log.exception("An extraction failed")
            with suppress(VikingError):
                self._commit(keeping.give_up, job.id, str(error) or type(error).__name__)
        del self._threads[job.user]
        self._wake()

    def _extract(self, job: PutExtraction) -> None:
        usage, warnings = Usage(), list[str]()
        found = self._candidates(job, usage, warnings) if self._enabled else []
        judge = partial(self._judge, job, usage) if self._models.llm else None
        for round_ in range(3 * PATIENT_ROUNDS):
            state = self._account.look()
            reconciler = Reconciler(state, partial(self._account.blobs.cached, locations=state.blobs), job, judge)
            forgotten = list[Candidate]()
            remaining = forgetting.remaining(state, job.user, job.turns)
            forgotten_indexes = {old.index for old, new in zip(job.turns, remaining, strict=True) if old is not new}
            for candidate in found:
                stated, peer = max(turn.time for turn in candidate.turns), reconciler.peer_of(candidate)
                has_forgotten_turn = any(turn.index in forgotten_indexes for turn in candidate.turns)
                if has_forgotten_turn or forgetting.is_forgotten(state, job.user, peer, candidate.text, stated):
                    forgotten.append(candidate)
                else:
                    reconciler.add(candidate)
            if forgotten:
                sources = [forgetting.source_of(job, turn) for each in forgotten for turn in each.turns]
                self._commit(forgetting.erase_sources, job.user, sources, [each.text for each in forgotten])
            result = keeping.summarize_changes(reconciler.changes) | {
                "method": "llm" if judge else "rules",
                "warnings": warnings,
                "token_usage": {"prompt_tokens": usage.input_tokens, "completion_tokens": usage.output_tokens},
            }
            basis = reconciler.basis if round_ < PATIENT_ROUNDS else {}
            if self._commit(keeping.store, job.id, self._prepare_outcome(job, reconciler, basis, result)):
                self._account.look()
                return
        raise Unavailable("The memories kept changing.")

    def _prepare_outcome(
        self, job: PutExtraction, reconciler: Reconciler, basis: dict[Path, float], result: dict[str, Any]
    ) -> keeping.Outcome:
        state, stager = self._account.look(), self._account.stager()
        writes = [keeping.prepare_write(memory, stager) for memory in reconciler.changed_memories]
        facts = [fact for each in reconciler.superseded_facts.values() for fact in each]
        read = partial(self._account.read, state)
        marked = list(superseding.mark_transcripts(state, read, stager, job, facts, reconciler.superseded_sources))
        difference = keeping.prepare_difference(reconciler.changes, stager)
        return keeping.Outcome(writes, marked, difference, stager.finish(), basis, result)

    def _candidates(self, job: PutExtraction, usage: Usage, warnings: list[str]) -> list[Candidate]:
        by_rules, llm = rules.candidates(job.turns), self._models.llm
        if not llm or {"self", "peer"} <= set(job.unwanted):
            return by_rules
        found, by_turn = list[Candidate](), defaultdict[int, list[Candidate]](list)
        for candidate in by_rules:
            by_turn[candidate.turns[-1].index].append(candidate)
        requested = {index for index, candidates in by_turn.items() if any(each.requested for each in candidates)}
        for turns in asking.portions(job.turns, llm.spec.context_tokens):
            answer = self._ask(job, usage, asking.extract, turns)
            own, invalid = answer or ([], 0)
            found += [each._replace(requested=any(turn.index in requested for turn in each.turns)) for each in own]
            cited = {turn.index for each in own for turn in each.turns}
            for candidate in (each for turn in turns for each in by_turn[turn.index]):
                if not answer or (candidate.requested and candidate.turns[-1].index not in cited):
                    found.append(candidate)
                elif candidate.kind not in keeping.ADDED:  # A correction applies even if the LLM passes over it.
                    found.append(candidate._replace(replaces_only=True))
            span = f"{turns[0].index + 1} to {turns[-1].index + 1}"
            if not answer:
                warnings.append(f"The LLM gave no usable answer for messages {span}, so rules were used.")
            if invalid:
                warnings.append(f"{invalid} of the LLM's memories of messages {span} were not valid.")
        return sorted(found, key=lambda candidate: max(turn.index for turn in candidate.turns))

    def _judge(self, job: PutExtraction, usage: Usage, text: str, day: str, known: Sequence[Memory]) -> Any:
        offered = self._most_alike(text, known)
        decision = self._ask(job, usage, asking.decide, f"{day} {text}", [dated(known[number]) for number in offered])
        return decision and decision._replace(memory=offered[decision.memory])

    def _most_alike(self, text: str, known: Sequence[Memory]) -> list[int]:
        """By shared words, and by the vectors that are in place."""
        state, terms = self._account.state, count_terms(text).keys()
        scores = np.array([len(terms & count_terms(memory.text).keys()) / max(len(terms), 1) for memory in known])
        if len(known) > OFFERED and state.model:
            pool, _ = self._models.embedder(state.model)
            vector, _ = self._awaited(pool.in_turn(self, True, (_embed, text)))
            for number, memory in enumerate(known if isinstance(vector, np.ndarray) else ()):
                if runs := memory.stored and state.vectors.get(state.model.slot(memory.stored[1].document)):
                    own = np.frombuffer(self._account.blobs.cached(runs[0].blob, state.blobs), np.int8, runs[0].width)
                    scores[number] += own @ vector / max(np.linalg.norm(own * 1.0) * np.linalg.norm(vector), 1e-9)
        return sorted(np.argsort(-scores, kind="stable")[:OFFERED].tolist())

    def _ask(self, job: PutExtraction, usage: Usage, function: Callable[..., Any], *args: Any) -> Any:
        """None if the model gave nothing that can be used."""
        llm, pause = self._models.llm, 0.0
        assert llm
        while not self._ended.wait(pause) and job.id in self._account.state.extractions:
            made: Any = self._spent()
            if not made:
                call = (function, llm.spec.context_tokens, job.language, *args)
                made, cost = self._awaited(llm.in_turn(self, True, call))
                usage.calls, usage.input_tokens = usage.calls + cost.calls, usage.input_tokens + cost.input_tokens
                usage.output_tokens += cost.output_tokens
                if cost.calls:
                    self._commit(keeping.add_usage, job.archive, job.session, cost)
                    self._account.look()  # The next call is checked against a budget that includes this one.
            self.trouble = made if isinstance(made, Unavailable | FailedPrecondition | ResourceExhausted) else None
            if not self.trouble:
                return None if isinstance(made, Exception) else made
            pause = min(2 * pause + 0.5, LONGEST_PAUSE)
        raise Unavailable("It is no longer wanted here.")

    def _awaited(self, future: Future[Reply]) -> Reply:
        while not self._ended.is_set():
            with suppress(TimeoutError):
                return future.result(0.2)
        raise Unavailable("This process is ending.")


def _embed(embedder: Embedder, text: str) -> Any:
    return embedder.embed([text[:1000]])[0]
