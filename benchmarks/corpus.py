"""A seeded corpus of any size, like prose in what decides the cost of a search.

Its 200,000 words follow Zipf's law: the tokenizer's own, then compounds of them. A topic is the words nearest to one
word, and some rare ones. A file mixes one of its directory's topics with any other, so vectors cluster, but not neatly.
"""

import uuid
from typing import Any

import numpy as np

from viking_ray.assembly import open_store
from viking_ray.catalog.derived import put_results
from viking_ray.config import Config
from viking_ray.hosts import commit
from viking_ray.index.postings import Array
from viking_ray.models.loading import quantise
from viking_ray.models.minilm import MiniLM
from viking_ray.models.spec import model_named
from viking_ray.models.static import Static
from viking_ray.parsing.document import derive
from viking_ray.store.account import Draft
from viking_ray.store.blobs import Staged, key_of
from viking_ray.store.records import PutFile, PutVectors

ROOT = "generated"
WORDS, TOPICS, PASSAGES = 200_000, 2000, 10  # The last is for each file.


class Corpus:
    def __init__(self) -> None:
        self.embedder = Static(teacher := MiniLM("", 1))
        ids, chance = teacher.tokenizer.get_vocab(), np.random.default_rng(0)
        real = [word for word in sorted(ids, key=ids.__getitem__)[1996:] if word.isascii() and word.isalpha()]
        short = [word for word in real if len(word) <= 5]
        compounds = map("".join, chance.choice(short, (2 * WORDS, 2)))
        self.words = np.array(list(dict.fromkeys([*real, *compounds]))[:WORDS], object)
        vectors = self.embedder.embed(real)
        vectors /= np.linalg.norm(vectors, axis=1, keepdims=True)
        centres = chance.integers(300, len(real), (TOPICS // 100, 100))
        near = (np.sort(np.argpartition(-row, 300)[:300]) for some in centres for row in vectors[some] @ vectors.T)
        self.topics = np.array([chance.permutation([*own, *chance.integers(len(real), WORDS, 100)]) for own in near])
        self._general, self._topical = (np.cumsum(1 / np.arange(1, count + 1)) for count in (WORDS, 400))

    def sample(self, chance: np.random.Generator, number: int, shape: tuple[int, ...]) -> Array:
        """Words as file `number` would use them."""
        main, other = (number // 100 * 3 + number % 8) % TOPICS, hash((number, 1)) % TOPICS
        general, topical = (law.searchsorted(chance.random(shape) * law[-1]) for law in (self._general, self._topical))
        source = chance.random(shape)
        return self.words[np.where(source < 0.3, self.topics[np.where(source < 0.2, main, other), topical], general)]

    def passages(self, number: int) -> list[str]:
        rows = self.sample(np.random.default_rng(number), number, (PASSAGES, 220)).tolist()
        rows[0][:5] = ["#", *rows[0][:3], f"\n{rows[0][4]}"]
        return [" ".join(row)[:995].rpartition(" ")[0] for row in rows]

    def queries(self, passages: int, count: int, seed: int) -> list[str]:
        """Of 2 to 40 words. Half take theirs from one passage; half only share a file's topics."""
        chance, queries = np.random.default_rng([passages, seed]), []
        for number in chance.integers(passages // PASSAGES, size=count).tolist():
            size = int(chance.choice([2, 3, 4, 6, 8, 12, 16, 40]))
            quoted = chance.choice(self.passages(number)[1].split(), size, replace=False)
            queries.append(" ".join(quoted if chance.random() < 0.5 else self.sample(chance, number, (size,))))
        return queries

    def fill(self, data: str, passages: int) -> None:
        """Commits what an import would, in less time: a static vector is the sum of its words' vectors."""
        account, _, model = open_store(Config(data=data, embedding=model_named("static")))
        table = self.embedder.embed(words := ["#", *self.words])
        places = {word: place for place, word in enumerate(words)}

        def put(draft: Draft, ops: list[Any], staged: Staged) -> None:
            draft.attach(staged)
            for op in ops:
                draft.do(op)

        for first in range(0, files := passages // PASSAGES, 1000):
            texts, vectors, puts, runs = account.stager(), account.stager(), [], []
            for number in range(first, min(first + 1000, files)):
                text = "\n\n".join(own := self.passages(number))
                file = derive("a.md", text.encode(), text, texts)
                assert file.passages == PASSAGES
                folders = (self.words[1000 * depth + number // 10**depth % 1000] for depth in (4, 3, 2))
                puts.append(PutFile(("resources", ROOT, *folders, f"{text.split()[1]}-{number}.md"), file))
                made = quantise(np.array([table[[places[word] for word in each.split()]].sum(axis=0) for each in own]))
                for start, end in ((0, 1), (1, PASSAGES)):  # A large import embeds each first passage first.
                    vectors.add(blob := key_of(values := made[start:end].tobytes()), values)
                    runs.append(PutVectors(model.slot(file.document), start, end, blob, made.shape[1]))
            commit(account, uuid.uuid4().hex, put_results, model, runs, vectors.finish())
            commit(account, uuid.uuid4().hex, put, puts, texts.finish())
