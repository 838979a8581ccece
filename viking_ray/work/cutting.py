"""Splits and joins shards as the tree changes."""

import time
from collections.abc import Callable

from viking_ray.index import shard_map
from viking_ray.store.account import Account, Draft
from viking_ray.store.records import PutCuts
from viking_ray.store.tree import Directory


class Cutter:
    def __init__(self, account: Account, commit: Callable[..., object], size: int | None) -> None:
        """A configured size is stored once, and then the stored one counts: two clusters must not undo each other."""
        self._account, self._commit, self._size = account, commit, size
        self._cut_at, self._root = 0.0, Directory()

    def tick(self) -> None:
        state = self._account.state
        if state.root is not self._root and time.monotonic() - self._cut_at > 1:
            old, size = state.shard_map, self._size or state.shard_map.size
            cuts = shard_map.recut(state.root, old.cuts, size or shard_map.DEFAULT_SHARD_SIZE)
            if (cuts, size) != (old.cuts, old.size):
                self._commit(_put_cuts, PutCuts(cuts, size), state.erasures)
            self._size, self._cut_at, self._root = None, time.monotonic(), state.root


def _put_cuts(draft: Draft, cuts: PutCuts, erasures: int) -> None:
    if draft.state.erasures == erasures:  # Otherwise they may name a deleted user's paths.
        draft.do(cuts)
