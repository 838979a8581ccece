"""`viking-ray doctor`: really try each part of a configuration, and say what to fix."""

import io
import os
from collections.abc import Callable, Iterator
from contextlib import closing
from functools import partial
from importlib.util import find_spec
from shutil import which
from typing import NamedTuple

from viking_ray.assembly import open_store
from viking_ray.config import Config
from viking_ray.errors import FailedPrecondition, VikingError
from viking_ray.models.kinds import Chat, Embedder, Prompt
from viking_ray.models.loading import load_chat, load_embedder, load_reranker
from viking_ray.models.spec import Model
from viking_ray.store import keys
from viking_ray.store.objects import Objects, Rehearsal
from viking_ray.work import prompts
from viking_ray.work.models import MakePool
from viking_ray.work.pool import Load, LocalPool


class Finding(NamedTuple):
    part: str
    ok: bool
    detail: str


def examine(part: str, probe: Callable[[], str]) -> Finding:
    try:
        return Finding(part, True, probe())
    except Exception as error:
        return Finding(
            part, False, str(error) if isinstance(error, VikingError) else f"{type(error).__name__}: {error}"
        )


def locally(config: Config) -> Iterator[Finding]:
    theirs = os.path.expanduser("~/.openviking/ov.conf")
    hint = f" To use {theirs}, name it with --config." * os.path.exists(theirs)
    yield Finding("Configuration", True, config.file or f"No file; the defaults.{hint}")
    yield examine("Storage", partial(_storage, config))
    missing = [
        *["Git sources need git on the PATH."] * (not which("git")),
        *["Word, PowerPoint, Excel and HTML need `pip install '.[documents]'`."] * (not find_spec("unstructured")),
    ]
    yield Finding("Extras", True, " ".join(missing) or "git and the document parsers are installed.")


def models(config: Config, remote: MakePool) -> Iterator[Finding]:
    """Each model is tried where a job would run it."""

    def run(load: Load, spec: Model, function: Callable[..., str]) -> str:
        with closing(remote(load, spec) or LocalPool(load, spec)) as pool:
            made, _ = pool.submit(function).result()
        if isinstance(made, Exception):
            raise made
        return f"{spec.name} {made}"

    yield examine("Embedder", lambda: run(load_embedder, _embedder(config), _embed))
    for part, spec, probe in (("LLM", config.llm, _summarise), ("Vision", config.vision, _look)):
        yield (
            examine(part, partial(run, load_chat, spec, probe)) if spec else Finding(part, True, "None is configured.")
        )
    if config.rerank:
        yield examine("Reranker", partial(_rerank, config.rerank))


def _storage(config: Config) -> str:
    (objects := Objects(config.store, config.read_only)).probe()
    keys.unlock(Rehearsal(config.store), config.encryption, create=True)
    done = "read" if config.read_only else "written, read and committed to"
    return f"{objects.url} can be {done}.{' The encryption key works.' * bool(config.encryption)}"


def _embedder(config: Config) -> Model:
    """The one that the store would get, if it would take it."""
    _, definite, _ = open_store(config.model_copy(update={"data": config.data or "memory://"}), rehearsal=True)
    assert definite.embedding
    return definite.embedding


def _embed(embedder: Embedder) -> str:
    return f"gives vectors of {embedder.embed(['The moon makes the tides.']).shape[1]} values."


def _summarise(chat: Chat) -> str:
    prompt = prompts.fitted(prompts.system(prompts.FILE, ""), ["The moon makes the tides."], 500, 1024)
    return f"wrote: {prompts.summary_of(_complete_prompt(chat, prompt), 500, 600)[0]}"


def _look(chat: Chat) -> str:
    from PIL import Image

    Image.new("RGB", (64, 64), "red").save(image := io.BytesIO(), "JPEG")
    prompt = Prompt(prompts.IMAGE, "What colour is this?", 200, image=image.getvalue())
    return f"said of a red square: {_complete_prompt(chat, prompt)[:100]}"


def _rerank(spec: Model) -> str:
    bread, moon = load_reranker(spec).score("What makes tides?", ["Bread needs yeast.", "The moon makes the tides."])
    if moon <= bread:
        raise FailedPrecondition(f"{spec.name} put the wrong text first. Check that it is a reranker.")
    return f"{spec.name} put the right text first."


def _complete_prompt(chat: Chat, prompt: Prompt) -> str:
    return prompts.complete_with_retry(chat, lambda limit: prompt._replace(max_tokens=limit), prompt.max_tokens, 4096)
