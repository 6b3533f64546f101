"""What the upgrade tests do to a cluster, whichever release its nodes run."""

import json

import pika

from chaos.clusters.base import Cluster, wait_for
from chaos.clusters.processes import leveret_nodes, loopback_hosts, scratch_directory
from storage.limits import MIB, StorageLimits
from tests.contract.wire import confirming, declare, publish
from tests.upgrade.releases import PATIENCE_S, runs_old_release, start_from


def planned_cluster(stack):
    """Three nodes that are not started yet, and are killed when `stack` closes."""
    nodes = leveret_nodes(scratch_directory(stack), loopback_hosts(3))
    for node in nodes:
        stack.callback(node.kill)
    return Cluster(nodes)


def found_on_old_release(cluster, old_release):
    start_from(old_release, *cluster.nodes)
    cluster.wait_ready()
    assert all(map(runs_old_release, cluster.nodes))


def connection_to(node):
    """It has no heartbeats, so it may lie unused for as long as a busy machine needs."""
    return pika.BlockingConnection(pika.URLParameters(f"{node.amqp_url}?heartbeat=0"))


def force_checkpoint(cluster):
    """Make every node move what its WAL holds into segments and snapshots.

    A node does so once that would free enough space, so this writes messages and deletes them.
    """
    stores = [node.data_directory / "store" for node in cluster.nodes]
    old_files = [path for store in stores for path in store.glob("*.wal")]
    assert len(old_files) >= len(stores)
    with connection_to(cluster.nodes[0]) as connection:
        channel = confirming(connection)
        declare(channel, "filler", "quorum")
        publish(channel, "filler", *[bytes(MIB)] * (2 * StorageLimits().reclaim_bytes // MIB))
        await_all_replicas(cluster.nodes[0], "filler")
        channel.queue_purge("filler")
    wait_for(lambda: not any(path.exists() for path in old_files), "checkpoints", PATIENCE_S)


def await_all_replicas(node, *names):
    """Wait until the named queues, or else all, have a leader and only current, online voters."""

    def is_whole(queue):
        if queue["state"] != "running":
            return False
        all_vote = sorted(queue["voters"]) == sorted(queue["members"]) == sorted(queue["online"])
        return all_vote and not (names and any(queue["replica_lag"].values()))

    def all_are_whole():
        return all(
            is_whole(q) for q in node.api("GET", "queues") if q["name"] in names or not names
        )

    wait_for(all_are_whole, "every replica to be in service", PATIENCE_S)


def complaints(node):
    """The errors that the node has logged, and all that it has printed outside its log format."""
    return [
        line
        for line in node.log().splitlines()
        if not line.startswith("{") or json.loads(line)["level"] in ("error", "critical")
    ]
