"""The stage that has an LLM summarise files, and then directories from the bottom up."""

import time
from collections.abc import Callable, Container
from typing import Any, NamedTuple

from viking_ray import summaries
from viking_ray.config import Prompts
from viking_ray.errors import Damaged
from viking_ray.models.kinds import Chat, Prompt, Refused, Truncated
from viking_ray.models.loading import chat_batch_size
from viking_ray.store import tree
from viking_ray.store.blobs import NO_TEXT, Stager, key_of
from viking_ray.store.imported import Imported
from viking_ray.store.reach import Reach
from viking_ray.store.records import BlobAddress, PutSummary
from viking_ray.store.tree import File, Node, Written
from viking_ray.uris import Path
from viking_ray.work import prompts
from viking_ray.work.pool import Pool
from viking_ray.work.stage import Piece, Stage, Work

QUIET_SECONDS = 2  # A directory that is still being written to is not summarised for each write.


class Ask(NamedTuple):
    system: str
    content: BlobAddress | list[str]  # A file's text, or a directory's material.
    max_tokens: int
    overview_bytes: int


class Summarising(Stage):
    activity = "summarising"

    def __init__(
        self, pool: Pool, wake: Callable[[], None], store: Reach, tasks: Prompts, undescribed: Container[Path]
    ) -> None:
        super().__init__(pool, wake)
        self.batch_size, self._store, self._undescribed = chat_batch_size(pool.spec), store, undescribed
        self._tasks = {True: tasks.file or prompts.FILE, False: tasks.directory or prompts.DIRECTORY}

    def wanted(self, path: Path, node: Node) -> Work | None:
        if ((written := summaries.written_of(node)) and not written.due) or self._import(path).extractive:
            return None
        if isinstance(node, File):
            has_content = node.text != NO_TEXT and summaries.searchable(path, node) and not node.extractive
        else:
            has_content = summaries.searchable(path, node) and bool(node.files and summaries.material(node))
        return Work(path, node, summaries.summary_failure(node)) if has_content else None

    def order(self, work: Work, done: int) -> int:
        return -len(work.path)

    def ready(self, work: Work) -> bool:
        if isinstance(work.node, File):
            return work.path not in self._undescribed
        children = ((*work.path, name) for name in work.node.children)
        quiet = abs(time.time() - work.node.updated) >= QUIET_SECONDS
        return quiet and not any(child in self.pending or child in self._undescribed for child in children)

    def stored(self, work: Work) -> PutSummary | None:
        written = self.state.summaries.get(self._key(work))
        return PutSummary(written, work.path) if written else None

    def call(self, batch: list[Piece]) -> tuple[Any, ...]:
        context, asks = self.pool.spec.context_tokens, []
        for work, _, _ in batch:
            more = 4 ** self.attempts[work.key]  # A model that reasons may have run out of room.
            if isinstance(work.node, File):
                ask = Ask(self._system(work), self.state.blobs[work.node.text], 300 * more, 600)
            else:
                ask = Ask(self._system(work), summaries.material(work.node), 800 * more, 4000)
            asks.append(ask._replace(max_tokens=min(ask.max_tokens, context // 2)))
        return summarise, self._store, context, asks

    def result(self, piece: Piece, made: tuple[str, str], stager: Stager) -> PutSummary:
        work = piece.work
        return PutSummary(Written(self._key(work), summaries.basis_of(work.node), *made), work.path)

    def _import(self, path: Path) -> Imported:
        return tree.import_over(self.state.root, path) or Imported("")

    def _system(self, work: Work) -> str:
        return prompts.system(self._tasks[isinstance(work.node, File)], self._import(work.path).guidance)

    def _key(self, work: Work) -> bytes:
        return key_of(f"{self.pool.spec.name}\n{self._system(work)}\n".encode() + summaries.basis_of(work.node))


def summarise(chat: Chat, store: Reach, context: int, asks: list[Ask]) -> list[tuple[str, str] | Exception]:
    def prompt(ask: Ask, share: float) -> Prompt:
        lines = ask.content if isinstance(ask.content, list) else [store.blobs().read(ask.content).decode()]
        return prompts.fitted(ask.system, lines, int(ask.max_tokens * share), context * share)

    made: dict[int, tuple[str, str] | Exception] = {}
    sent: dict[int, Prompt] = {}
    for share in (1, 1 / 2, 1 / 4):
        batch = {}
        for number, ask in enumerate(asks):
            # A shorter prompt does not help a truncated answer: the stage retries that with a higher max_tokens.
            if share == 1 or (isinstance(made[number], Refused) and not isinstance(made[number], Truncated)):
                try:
                    if (shorter := prompt(ask, share)) != sent.get(number):
                        batch[number] = sent[number] = shorter
                except Damaged as error:
                    made[number] = error
        for number, answer in zip(batch, chat.complete(list(batch.values())) if batch else (), strict=True):
            try:
                sizes = batch[number].max_tokens, asks[number].overview_bytes
                made[number] = answer if isinstance(answer, Refused) else prompts.summary_of(answer, *sizes)
            except prompts.NoAnswer as error:
                made[number] = error
    return [made[number] for number in range(len(asks))]
