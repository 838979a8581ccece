"""The stage that has a vision model describe images and read scanned pages. What it says becomes the file's text."""

from collections.abc import Callable
from itertools import islice
from typing import Any, NamedTuple

from msgspec.structs import replace

from viking_ray.config import Config
from viking_ray.errors import Damaged
from viking_ray.formats.convert import Limits, Unreadable, convert, pictures, with_pages
from viking_ray.ingest.prepare import parsing_limits
from viking_ray.models.kinds import Chat, Prompt, Refused
from viking_ray.models.loading import chat_batch_size
from viking_ray.parsing.document import of_text
from viking_ray.store.blobs import Blobs, Stager
from viking_ray.store.reach import Reach
from viking_ray.store.records import BlobAddress, PutFile
from viking_ray.store.tree import File, Node
from viking_ray.uris import Path
from viking_ray.work import prompts
from viking_ray.work.pool import Pool
from viking_ray.work.stage import Piece, Stage, Work

PAGES_AT_ONCE = 4  # Of one scan. An outage costs no more, and the budget is looked at in between.
Pages = dict[int, str]  # Page 0 is an image.


class Ask(NamedTuple):
    media: str
    content: BlobAddress
    read: Pages
    prompt: Prompt


class Describing(Stage):
    activity = "describing"

    def __init__(self, pool: Pool, wake: Callable[[], None], store: Reach, config: Config) -> None:
        super().__init__(pool, wake)
        self.batch_size, self._store, self._config = min(chat_batch_size(pool.spec), 16), store, config
        self._read: dict[bytes, Pages] = {}

    def wanted(self, path: Path, node: Node) -> Work | None:
        return Work(path, node, node.content) if isinstance(node, File) and node.media and not node.described else None

    def stored(self, work: Work) -> PutFile | None:
        file = self.state.descriptions.get(work.key)
        return PutFile(work.path, file) if file else None

    def call(self, batch: list[Piece]) -> tuple[Any, ...]:
        asks = []
        for work, _, _ in batch:
            file = work.node
            assert isinstance(file, File)
            prompt = Prompt(prompts.PAGE, "Transcribe this page.", 2000)
            if file.media == "image":
                prompt = Prompt(self._config.prompts.image or prompts.IMAGE, "Describe this image.", 400)
            tokens = min(prompt.max_tokens * 4 ** self.attempts[work.key], self.pool.spec.context_tokens // 2)
            read = self._read.get(work.key, {})
            asks.append(Ask(file.media, self.state.blobs[file.content], read, prompt._replace(max_tokens=tokens)))
        return describe, self._store, parsing_limits(self._config), asks

    def is_whole(self, work: Work, made: Pages | str) -> bool:
        self._read.pop(work.key, None)
        self._read |= {work.key: made} if isinstance(made, dict) else {}
        return isinstance(made, str)

    def result(self, piece: Piece, made: str, stager: Stager) -> PutFile:
        old = piece.work.node
        assert isinstance(old, File)
        file = of_text("described.md", old.content, old.size, made, stager, old.media)
        return PutFile(piece.work.path, replace(file, described=True))


def describe(chat: Chat, store: Reach, limits: Limits, asks: list[Ask]) -> list[Pages | str | Exception]:
    """For each, its whole text, or the pages so far."""
    blobs, made = store.blobs(), dict[int, Pages | str | Exception]()
    sent: dict[int, dict[int, Prompt]] = {}
    for number, (media, content, read, prompt) in enumerate(asks):
        try:
            found = pictures(blobs.read(content), media, limits, max(read, default=-1), PAGES_AT_ONCE)
            sent[number] = {page: prompt._replace(image=image) for page, image in found}
        except (Unreadable, Damaged) as error:
            made[number] = Refused(str(error))
    everything = [prompt for pages in sent.values() for prompt in pages.values()]
    answers = iter(chat.complete(everything) if everything else ())
    for number, pages in sent.items():
        own = dict(zip(pages, islice(answers, len(pages)), strict=True))
        try:
            read = asks[number].read | {page: _said(answer) for page, answer in own.items()}
            made[number] = read if len(own) == PAGES_AT_ONCE else _whole(read, blobs, asks[number].content, limits)
        except (Refused, Unreadable, prompts.NoAnswer) as error:
            made[number] = error
    return [made[number] for number in range(len(asks))]


def _said(answer: str | Refused) -> str:
    if isinstance(answer, Refused):
        raise answer
    return answer.strip() and prompts.without_reasoning(answer)


def _whole(read: Pages, blobs: Blobs, content: BlobAddress, limits: Limits) -> str:
    """A scan may have blank pages, but not only those."""
    if not (text := read[0] if 0 in read else with_pages(convert("scan.pdf", blobs.read(content), limits).text, read)):
        raise Refused("the model found no text in it") if 0 not in read else prompts.NoAnswer("the answer was empty")
    return text
