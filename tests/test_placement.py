"""Where shards are cut, and where their replicas go."""

from collections import Counter
from itertools import count

from hypothesis import given
from hypothesis import strategies as st
from viking_ray.actors.placement import Group, Replica, arrange

from viking_ray.index import shard_map
from viking_ray.store import tree
from viking_ray.store.tree import Directory, File

SIZE = 20
paths = st.lists(st.sampled_from(["a", "ab", "b", "c"]), min_size=1, max_size=3).map(tuple)
trees = st.dictionaries(st.tuples(paths, st.sampled_from("123")), st.integers(1, 8), max_size=60)


@given(st.lists(trees, min_size=1, max_size=4))
def test_shards_split_and_merge_to_fit_whatever_the_tree_becomes(history):
    cuts = (((), 0),)
    for files in history:
        root = Directory()
        for (folder, name), passages in files.items():
            root = tree.put(root, (*folder, name), File(b"", b"", b"", 0, passages, "", ""), 0)
        cuts = shard_map.recut(root, cuts, SIZE)
        assert shard_map.recut(root, cuts, SIZE) == cuts
        assert cuts[0][0] == () and list(cuts) == sorted(cuts)
        assert sorted(number for _, number in cuts) == list(range(len(cuts)))
        sizes = Counter()
        for (folder, name), passages in files.items():
            sizes[shard_map.owner(cuts, (*folder, name), len(cuts))] += passages
        assert max(sizes.values(), default=0) <= SIZE
        assert len(cuts) <= 1 + 4 * root.passages // SIZE


@given(
    st.lists(
        st.tuples(st.lists(st.integers(1, 4), min_size=1, max_size=4), st.sets(st.sampled_from("wxyz"), min_size=1)),
        min_size=1,
        max_size=4,
    )
)
def test_replicas_settle_apart_and_evenly_and_stay_warm_meanwhile(history):
    replicas, names = [], count()
    for counts, nodes in history:
        wanted = {Group(number, len(counts)): each for number, each in enumerate(counts)}
        replicas = [replica for replica in replicas if replica.node in nodes]
        for _ in range(100):
            started, retired = arrange(replicas, wanted, sorted(nodes))
            for group in {replica.group for replica in retired} & set(wanted):
                assert sum(r.warm for r in replicas if r.group == group and r not in retired) >= wanted[group]
            if not started and not retired and all(replica.warm for replica in replicas):
                break
            replicas = [replica._replace(warm=True) for replica in replicas if replica not in retired]
            replicas += [Replica(str(next(names)), group, node) for group, node in started]
        else:
            raise AssertionError("it never settles")
        assert Counter(replica.group for replica in replicas) == wanted
        for group, each in wanted.items():
            assert len({replica.node for replica in replicas if replica.group == group}) == min(each, len(nodes))
        loads = [sum(replica.node == node for replica in replicas) for node in nodes]
        assert max(loads) - min(loads) <= 1
