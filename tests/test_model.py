"""Random operations and reopenings, against a plain dict. Two hosts and tiny shards keep entries changing hands."""

from contextlib import ExitStack
from uuid import uuid4

import pytest
from hypothesis import settings
from hypothesis import strategies as st
from hypothesis.stateful import RuleBasedStateMachine, invariant, rule

from viking_ray import SyncOpenViking, VikingError

ROOT = "viking://resources/"
# Few names, so that operations collide; "a" and "ab" expose prefix mistakes.
paths = st.lists(st.sampled_from(["a", "ab", "b"]), min_size=1, max_size=3).map("/".join)
WORDS = ["heron", "otter", "walrus"]
texts = st.lists(st.sampled_from(WORDS), min_size=1, max_size=2).map(lambda words: "\n".join(words) + "\n")


def inside(path, root):
    return (path + "/").startswith(root + "/")


def parents(path):
    return ["/".join(path.split("/")[:depth]) for depth in range(1, path.count("/") + 1)]


class StoreMatchesDict(RuleBasedStateMachine):
    def __init__(self):
        super().__init__()
        self.url, self.model = f"memory://{uuid4().hex}", {}  # A text for a file, and None for a directory.
        self.open = ExitStack()
        self.reopen()

    def teardown(self):
        self.open.close()

    @rule()
    def reopen(self):
        self.open.close()
        with pytest.MonkeyPatch.context() as patch:
            patch.setenv("VIKING_RAY_CLUSTER", '{"shards": 2, "shard_size": 2}')
            self.client = self.open.enter_context(SyncOpenViking(self.url, embedder="static"))

    def attempt(self, allowed, call, *arguments, **fields):
        if allowed:
            call(*arguments, **fields)
        else:
            with pytest.raises(VikingError) as refusal:
                call(*arguments, **fields)
            assert refusal.value.status < 500
        return allowed

    def has_room(self, path):
        return all(self.model.get(parent) is None for parent in parents(path))

    @rule(path=paths, text=texts, mode=st.sampled_from(["replace", "append", "create"]), wait=st.booleans())
    def write(self, path, text, mode, wait):
        free = path not in self.model or (self.model[path] is not None and mode != "create")
        if self.attempt(free and self.has_room(path), self.client.write, ROOT + path, text, mode, wait=wait):
            self.model |= dict.fromkeys(parents(path))
            self.model[path] = self.model.get(path, "") + text if mode == "append" else text

    @rule(path=paths)
    def mkdir(self, path):
        if self.attempt(path not in self.model and self.has_room(path), self.client.mkdir, ROOT + path):
            self.model |= dict.fromkeys([*parents(path), path])

    @rule(path=paths, recursive=st.booleans())
    def rm(self, path, recursive):
        if self.attempt(recursive or self.model.get(path, "") is not None, self.client.rm, ROOT + path, recursive):
            self.model = {other: text for other, text in self.model.items() if not inside(other, path)}

    @rule(data=st.data(), destination=paths, keep=st.booleans())
    def move_or_copy(self, data, destination, keep):
        source = data.draw(st.sampled_from(sorted(self.model) or ["a"]))
        fits = all(self.model.get(parent, "") is None for parent in parents(destination)) and not inside(
            destination, source
        )
        free = destination not in self.model or None not in (self.model[destination], self.model.get(source))
        call = (lambda *uris: self.client.cp(*uris, recursive=True)) if keep else self.client.mv
        if self.attempt(
            source in self.model and (source == destination or (fits and free)), call, ROOT + source, ROOT + destination
        ):
            moved = {path: text for path, text in self.model.items() if inside(path, source)}
            self.model = {path: text for path, text in self.model.items() if keep or path not in moved}
            self.model |= {destination + path[len(source) :]: text for path, text in moved.items()}

    @invariant()
    def holds_the_same_tree(self):
        entries = self.client.tree(ROOT, level_limit=64)
        assert {e.rel_path: None if e.isDir else self.client.read(e.uri) for e in entries} == self.model

    @invariant()
    def finds_the_same_words(self):
        for word in WORDS:
            expected = {ROOT + path for path, text in self.model.items() if word in (text or "")}
            assert {match.uri for match in self.client.grep(ROOT, word, node_limit=9999).matches} == expected
            hits = self.client.find(word, ROOT, limit=1000, level=2).resources
            assert sorted(hit.uri for hit in hits if "keywords" in hit.match_reason) == sorted(expected)
            assert all(self.model[hit.uri.removeprefix(ROOT)].strip() == hit.passage.text for hit in hits)


TestStore = StoreMatchesDict.TestCase
TestStore.settings = settings(max_examples=15, stateful_step_count=30)
