"""Which shard owns a path. A shard is one contiguous range of path order, cut between subtrees."""

from bisect import bisect_left, bisect_right
from collections.abc import Iterable, Iterator
from itertools import islice, pairwise, takewhile
from operator import itemgetter
from typing import Any

from viking_ray import uris
from viking_ray.store import tree
from viking_ray.store.account import Account
from viking_ray.store.records import Cuts
from viking_ray.store.tree import Directory, Node
from viking_ray.uris import Path

DEFAULT_SHARD_SIZE = 50_000
_START = itemgetter(0)


def owner(cuts: Cuts, path: Path, hosts: int) -> int:
    return cuts[bisect_right(cuts, path, key=_START) - 1][1] % hosts


def owners(cuts: Cuts, scopes: Iterable[Path], hosts: int) -> set[int]:
    ranges = ((bisect_right(cuts, s, key=_START) - 1, bisect_left(cuts, uris.after(s), key=_START)) for s in scopes)
    return {number % hosts for first, end in ranges for _, number in cuts[first:end]}


def recut(root: Directory, cuts: Cuts, size: int) -> Cuts:
    """Cut each shard of over `size` passages into ones with room to grow, and join neighbours that have shrunk."""
    shards: list[tuple[Path, int | None]] = []
    before = 0  # The passages of the last of those.
    for start, number, pieces in _contents(root, cuts, size // 2):
        total = sum(passages for _, passages in pieces)
        if shards and (not (total and before) or before + total <= size // 2):
            shards[-1] = shards[-1] if before >= total else (shards[-1][0], number)  # The smaller one moves.
        else:
            shards.append((start, number))
            before = 0
        for path, passages in pieces:
            if total > size and before and before + passages > 0.75 * size:
                shards.append((path, None))
                before = 0
            before += passages
    # The numbers stay 0 to n - 1, so that any number of groups gets equal shares.
    free = iter(sorted(set(range(len(shards))) - {number for _, number in shards}))
    return tuple((start, next(free) if n is None or n >= len(shards) else n) for start, n in shards)


def describe(account: Account, groups: int, depth: int | None) -> tuple[int, list[dict[str, Any]]]:
    """The number of the last record, and each shard, with the first `depth` names of its start."""
    state = account.look()
    return state.number, [
        {"start": uris.show(start[:depth]), "group": number % groups, "passages": sum(size for _, size in pieces)}
        for start, number, pieces in _contents(state.root, state.shard_map.cuts, state.root.passages)
    ]


def _contents(root: Directory, cuts: Cuts, size: int) -> Iterator[tuple[Path, int, list[tuple[Path, int]]]]:
    for (start, number), (end, _) in pairwise([*cuts, (uris.after(()), 0)]):
        yield start, number, list(_subtrees(root, (), start, end, size))


def _subtrees(node: Node, path: Path, start: Path, end: Path, size: int) -> Iterator[tuple[Path, int]]:
    """The largest subtrees from `start` to `end` that have at most `size` passages, and files of any size."""
    if path >= end or uris.after(path) <= start or not (passages := tree.totals(node)[2]):
        return
    if not isinstance(node, Directory):
        if path >= start:
            yield path, passages
    elif passages <= size and start <= path and uris.after(path) <= end:
        yield path, passages
    else:
        first = bisect_left(node.listing, start[len(path)], key=_START) if start > path else 0
        for name, child in takewhile(lambda entry: (*path, entry[0]) < end, islice(node.listing, first, None)):
            yield from _subtrees(child, (*path, name), start, end, size)
