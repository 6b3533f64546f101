"""Whatever a machine raises stops its own replica, and not the node."""

import pytest

from chaos.sim.story import story
from raft.machine import MACHINE_VERSION
from tests.raft.hosts import QUEUE, orders, publish_and_compact, start_with_queue


def fault(*_):
    raise KeyError("a bug")


async def only_that_replica_stops(cluster, node):
    await cluster.until(lambda: node not in cluster.replicas(QUEUE))
    assert node.is_ready and not node.exits
    assert await node.drain(QUEUE) == orders(0, 64)


@story(errors=["replica stopped"])
@pytest.mark.parametrize("cause", ["newer release", "bug"])
async def test_a_snapshot_that_cannot_be_restored(cluster, monkeypatch, cause):
    leader, _, behind = await start_with_queue(cluster)
    cluster.isolate(behind)
    await publish_and_compact(cluster, leader, orders(0, 64))
    replicas = cluster.replicas(QUEUE)
    snapshot = replicas[leader].state.snapshot

    def from_the_future(*arguments):
        with monkeypatch.context() as patch:
            patch.setattr(replicas[leader].state, "version", MACHINE_VERSION + 1)
            return snapshot(*arguments)

    if cause == "bug":
        replicas[behind].machine.restore = fault
    else:
        replicas[leader].state.snapshot = from_the_future
    cluster.heal()
    await only_that_replica_stops(cluster, behind)


@story(errors=["replica stopped"])
@pytest.mark.parametrize("method", ["snapshot", "attach"])
async def test_a_machine_that_raises_outside_apply(cluster, method):
    leader, _, faulty = await start_with_queue(cluster)
    setattr(cluster.replicas(QUEUE)[faulty].machine, method, fault)
    await publish_and_compact(cluster, leader, orders(0, 64))
    await faulty.declare(QUEUE)  # Its answer is a notice.
    await only_that_replica_stops(cluster, faulty)
