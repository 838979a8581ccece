"""The imported copy of a set, which is kept in the work folder and used again."""

import asyncio
import hashlib
import json
import sys
from collections.abc import Callable
from dataclasses import fields
from functools import partial
from pathlib import Path
from typing import NamedTuple

import numpy as np
from viking_ray.benchmarks.run import Run
from viking_ray.benchmarks.sets import Set

from viking_ray import requests
from viking_ray.assembly import embedded
from viking_ray.config import Config, Ranking
from viking_ray.identity import Identity
from viking_ray.index.postings import Array
from viking_ray.models.choosing import choose
from viking_ray.parsing.document import RECIPE, Document
from viking_ray.store import tree
from viking_ray.store.account import Account
from viking_ray.store.objects import Objects

WHO = Identity(local=True)
BY_VECTORS = Ranking(**{field.name: float(field.name == "meaning") for field in fields(Ranking)})


class Passages(NamedTuple):
    paths: list[str]
    texts: list[str]
    vectors: Array


def kept(run: Run, name: str, recipe: object, make: Callable[[str], object]) -> Path:
    """A store's name has a hash of all that decides its content, and it gets that name only when it is complete."""
    digest = hashlib.sha256(json.dumps([recipe, RECIPE], sort_keys=True).encode()).hexdigest()
    if not (store := run.work / "stores" / f"{name}-{digest[:12]}").exists():
        print(f"Making the store {store.name}", file=sys.stderr)
        store.parent.mkdir(exist_ok=True, parents=True)
        with run.scratch(store.name) as scratch:
            make(str(scratch / "store"))
            (scratch / "store").rename(store)
    return store


def imported(run: Run, labelled: Set, config: Config) -> Config:
    """The configuration, with a store that holds the set."""
    spec, model = choose(config, None)

    def make(data: str) -> None:
        (archive := Path(data).with_name("set.zip")).write_bytes(labelled.zipped())
        with embedded(config.model_copy(update={"data": data})) as engine:
            asyncio.run(engine.add_resource(WHO, requests.Add(path=str(archive), to=labelled.root, wait=True)))

    writer = config.llm and config.model_dump(mode="json", include={"llm", "prompts"})
    store = kept(run, labelled.name, [labelled.files, model.fingerprint, writer], make)
    return config.model_copy(update={"data": str(store), "embedding": spec})


def passages(store: str) -> Passages:
    """What the store embedded, with the vectors that it got, so that a peer needs no second pass of the model."""
    account, paths, texts, vectors = Account(Objects(store, True), WHO.account), [], [], []
    state = account.state
    assert state.model

    blob = partial(account.read, state)

    for path, file in tree.walk(state.root, ()):
        if isinstance(file, tree.File):
            text, spans = blob(file.text), Document.decode(blob(file.document)).spans.tolist()
            for run in state.vectors.get(state.model.slot(file.document), ()):
                paths += ["/".join(path[2:])] * (run.end - run.start)
                texts += [text[start:end].decode() for start, end, *_ in spans[run.start : run.end]]
                vectors.append(np.frombuffer(blob(run.blob), np.int8).reshape(-1, run.width))
    return Passages(paths, texts, np.concatenate(vectors))
