"""Replicas spread over nodes, and a query survives the loss of one."""

import os

import pytest
from conftest import eventually
from test_scaling import fill, load, warm

from cluster.nodes import PATIENCE, Cluster
from viking_ray import SyncOpenViking


@pytest.mark.skipif("FAULTS" not in os.environ, reason="make test-cluster runs it")
def test_a_node_that_is_killed_fails_no_query_and_a_new_one_gets_its_share(tmp_path):
    def places():
        return sorted((actor.group, actor.node) for actor in warm(client))

    def is_spread():
        found = places()
        return len(set(found)) == len(found) == 4 and {node for _, node in found} == {n.id for n in cluster.nodes}

    options = ("--shards", "2", "--shard-replicas", "2", "--shard-size", "12")
    with Cluster(tmp_path, *options) as cluster, SyncOpenViking(url=cluster.url) as client:
        fill(client)
        assert is_spread()
        with load(cluster.url):
            cluster.kill_node(cluster.nodes[-1])
            cluster.wait_until_whole()
            eventually(is_spread, PATIENCE)
            cluster.add_node()
            eventually(is_spread, PATIENCE)
