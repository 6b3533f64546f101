"""Groups on whole nodes, when one replica stops, sticks or misses a deletion."""

import trio

from chaos.sim.clients import Consumer, Publisher
from chaos.sim.story import story
from raft.progress import WINDOW_APPENDS
from tests.raft.multi_raft_support import QUEUE, caught_up, orders, start_with_queue


@story(errors=["replica stopped"])
async def test_a_leader_that_fails_on_a_live_node_is_replaced_and_its_clients_carry_on(cluster):
    leader, _, _ = await start_with_queue(cluster)
    async with leader.client() as client:
        consumer, publisher = await Consumer.on(client, QUEUE), await Publisher.on(client)
        cluster.replicas(QUEUE)[leader].machine.apply = lambda *_: 1 / 0
        publisher.send(QUEUE, *orders(0, 8))
        await publisher.confirmed()
        await consumer.received(8)
        await client.pause(5)
    assert consumer.bodies == orders(0, 8)
    assert leader not in cluster.replicas(QUEUE) and not cluster.timeline.find("link down")


@story()
async def test_a_follower_with_a_stuck_disk_gets_one_window_and_still_serves_its_clients(cluster):
    _, _, stuck = await start_with_queue(cluster)
    await caught_up(cluster, stuck)
    log = cluster.replicas(QUEUE)[stuck].log
    stuck.disk.sync_latency_s = 1000
    bodies = [b"%d" % number for number in range(WINDOW_APPENDS + 20)]
    async with stuck.client() as client:
        publisher = await Publisher.on(client)
        for body in bodies:
            publisher.send(QUEUE, body)
            await publisher.confirmed()
        consumer = await Consumer.on(client, QUEUE)
        await consumer.received(len(bodies))
    assert consumer.bodies == bodies
    assert log.last_index - log.synced_index == WINDOW_APPENDS


@story()
async def test_a_replica_that_missed_its_queues_deletion_does_not_return_in_the_new_one(cluster):
    absent, other, _ = await start_with_queue(cluster)
    await absent.publish(QUEUE, b"old")
    old_group = cluster.group_id(QUEUE)
    absent.crash()
    await other.delete(QUEUE)
    await other.declare(QUEUE)
    await other.publish(QUEUE, b"new")

    absent.start()
    await cluster.ready()
    await trio.sleep(1)
    assert old_group not in absent.parts.cluster.storage.store.logs
    assert await absent.drain(QUEUE) == [b"new"]
