"""A stream's consumers use their node's replica, whichever worker has it."""

import pytest
import trio

from chaos.client import ConnectionLost
from chaos.sim.clients import Consumer
from chaos.sim.story import story
from tests.broker.queues.stream.support import FIRST, bodies, offsets, read

WORKERS = 2  # Consecutive connections go to different ones.


async def stream_with_non_voters(cluster):
    """Returns the leader, and a node with a non-voter."""
    n1, *_ = await cluster.start(workers=WORKERS, partition_handling="autoheal")
    await n1.declare("log", "stream", initial_cluster_size=1, non_voters=2)
    await n1.publish("log", *bodies(range(3)))
    await trio.sleep(5)
    leader = await cluster.leader("log")
    return leader, cluster.others(leader)[0]


@story()
async def test_a_cut_off_node_replays_on_every_worker_but_guesses_no_start(cluster):
    _, node = await stream_with_non_voters(cluster)
    cluster.isolate(node)
    await trio.sleep(5)
    for _ in range(WORKERS):
        assert await read(node, 3) == [0, 1, 2]
    for _ in range(WORKERS):
        with pytest.raises(ConnectionLost, match="no quorum on this side"):
            await read(node, 1, {"x-stream-offset": 5})


@story()
async def test_no_page_comes_from_the_leader_while_the_nodes_replica_is_current(cluster):
    leader, node = await stream_with_non_voters(cluster)
    leaders_reads = []
    for worker in leader.workers:
        worker.stream_replicas.read = lambda *arguments: leaders_reads.append(arguments)
    for end in range(4, 4 + WORKERS):
        async with node.client() as client:
            consumer = await Consumer.on(client, "log", 10, arguments=FIRST)
            await consumer.received(end - 1)
            await leader.publish("log", b"new")
            await consumer.received(end)
    assert leaders_reads == []


@story()
async def test_the_leader_serves_while_the_replica_on_another_worker_lags(cluster):
    leader, node = await stream_with_non_voters(cluster)
    cluster.replicas("log")[node].core.receive = lambda *_: None
    await leader.publish("log", *bodies(range(3, 6)))
    (holder,) = [w for w in node.workers if w.stream_replicas.find(cluster.group_id("log"))]
    async with node.client() as one, node.client() as other:
        client = other if holder is node.workers[0] else one
        consumer = await Consumer.on(client, "log", 10, arguments=FIRST)
        await consumer.received(6)
    assert offsets(consumer) == [*range(6)]


@story()
async def test_every_worker_knows_the_newest_batch_of_a_stream_that_it_reads(cluster):
    leader, node = await stream_with_non_voters(cluster)
    await leader.publish("log", b"last")
    await trio.sleep(1)
    for _ in range(WORKERS):
        await read(node, 4)
    group = cluster.group_id("log")
    assert [each.stream_replicas.last_batch_offset(group) for each in node.workers] == [3, 3]
