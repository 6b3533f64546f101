"""Whatever a machine raises stops its own replica, and not the node."""

import pytest

from chaos.client import ConnectionLost
from chaos.sim.clients import Publisher
from chaos.sim.story import story
from raft.machine import MACHINE_VERSION
from raft.messages import PushedNotice
from tests.raft.multi_raft_support import QUEUE, orders, publish_and_compact, start_with_queue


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
@pytest.mark.parametrize("method", ["snapshot", "attach_bodies"])
async def test_a_machine_that_raises_outside_apply(cluster, method):
    leader, _, faulty = await start_with_queue(cluster)
    setattr(cluster.replicas(QUEUE)[faulty].machine, method, fault)
    await publish_and_compact(cluster, leader, orders(0, 64))
    await faulty.declare(QUEUE)  # Its answer is a notice.
    await only_that_replica_stops(cluster, faulty)


@story(errors=["replica stopped"])
@pytest.mark.parametrize("kind", ["classic", "quorum"])
async def test_clients_on_every_node_hear_that_a_fault_has_stopped_their_queue(cluster, kind):
    nodes = await cluster.start(3)
    await nodes[0].declare(QUEUE, kind)
    await nodes[0].publish(QUEUE, b"kept")
    for replica in cluster.replicas(QUEUE).values():
        replica.machine.finish_entry = fault

    for node in reversed(nodes):
        async with node.client(stall_s=3) as client:
            publisher = await Publisher.on(client)
            publisher.send(QUEUE, b"in doubt")
            await publisher.answered()
            assert publisher.nacked == [1]
        with pytest.raises(ConnectionLost, match=r"stopped by a fault on node .*a bug"):
            await node.drain(QUEUE)

    for node in nodes:
        node.restart()
    await cluster.ready()
    assert (await nodes[2].drain(QUEUE))[0] == b"kept"


@story(errors=["malformed"])
async def test_a_notice_that_cannot_be_decoded_resets_only_its_link(cluster):
    leader, follower, _ = await start_with_queue(cluster)
    await follower.publish(QUEUE, b"before")
    notice = PushedNotice(
        cluster.group_id(QUEUE), follower.parts.cluster.storage.boot_id, 1, b"\xc1"
    )

    leader.parts.cluster.raft.outbox.post(follower.name, notice)

    await cluster.until(lambda: cluster.timeline.find("malformed message", follower.name))
    await follower.publish(QUEUE, b"after")
    assert await follower.drain(QUEUE) == [b"before", b"after"]
