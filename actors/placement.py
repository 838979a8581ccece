"""Where the replicas of each group of shards belong: apart from each other first, and evenly spread second."""

from collections import Counter
from collections.abc import Sequence
from typing import NamedTuple


class Group(NamedTuple):
    """The shards whose number is `number` modulo `of`. Each replica of it is one actor."""

    number: int
    of: int


class Replica(NamedTuple):
    name: str
    group: Group
    node: str
    warm: bool = False


def arrange(
    replicas: Sequence[Replica], wanted: dict[Group, int], nodes: Sequence[str]
) -> tuple[list[tuple[Group, str]], list[Replica]]:
    """The next step: where to start replicas, and which to retire. No group falls below its count of warm ones."""
    held = Counter((replica.group, replica.node) for replica in replicas if replica.group in wanted)
    load = Counter(node for _, node in held.elements())

    def crowding(group: Group, node: str, less: int = 0) -> tuple[int, int]:
        return held[group, node] - less, load[node] - less

    def emptiest(group: Group) -> str:
        return min(nodes, key=lambda node: crowding(group, node))

    started, retired = [], [replica for replica in replicas if replica.group not in wanted]
    for group, count in wanted.items():
        own = [replica for replica in replicas if replica.group == group]
        for _ in range(count - len(own)):
            started.append((group, node := emptiest(group)))
            held[group, node] += 1
            load[node] += 1
        if len(own) > count and all(replica.warm for replica in own):
            retired.append(max(own, key=lambda replica: crowding(replica.group, replica.node)))
    if started or retired or not all(replica.warm for replica in replicas):
        return started, retired
    # A move is one replica too many, in a better place. They go one at a time, since each loads its shards anew.
    moves = ((replica, emptiest(replica.group)) for replica in replicas)
    return [(r.group, node) for r, node in moves if crowding(r.group, node) < crowding(r.group, r.node, 1)][:1], []
