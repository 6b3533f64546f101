"""Snapshot transfer between whole nodes."""

import pytest
import trio

from chaos.sim.clients import Consumer
from chaos.sim.story import story
from tests.raft.multi_raft_support import (
    QUEUE,
    caught_up,
    orders,
    publish_and_compact,
    segment_files,
    start_with_queue,
)


async def begin_slow_transfer(cluster, bodies):
    """Returns the leader, the other follower, and one that has staged part of a snapshot."""
    leader, other, behind = await start_with_queue(cluster)
    await caught_up(cluster, behind)
    behind.crash()
    await publish_and_compact(cluster, leader, bodies)
    behind.disk.sync_latency_s = 0.05
    behind.start()
    await cluster.until(lambda: len(segment_files(behind)) >= 2)
    assert behind.name in cluster.replicas(QUEUE)[leader].compactor.sending
    return leader, other, behind


@story()
async def test_a_follower_behind_the_log_gets_the_live_entries_and_serves_them(cluster):
    leader, other, behind = await start_with_queue(cluster)
    await publish_and_compact(cluster, leader, orders(0, 16))
    await caught_up(cluster, behind)
    behind.crash()
    await leader.drain(QUEUE)
    await publish_and_compact(cluster, leader, orders(16, 64))
    base_index = cluster.replicas(QUEUE)[leader].log.base_index

    behind.start()
    await caught_up(cluster, behind)
    assert cluster.replicas(QUEUE)[behind].log.base_index >= base_index

    other.crash()  # It misses an entry, so that only `behind` can become the next leader.
    await leader.publish(QUEUE, b"last")
    leader.crash()
    behind.cut_power()
    behind.start()
    other.start()
    await cluster.ready()
    assert await cluster.leader(QUEUE) is behind
    assert await behind.drain(QUEUE) == [*orders(16, 64), b"last"]


@story()
async def test_a_transfer_that_is_cut_short_changes_nothing(cluster):
    leader, _, behind = await begin_slow_transfer(cluster, orders(0, 400))
    replica = cluster.replicas(QUEUE)[behind]
    before = replica.log.last_index, replica.log.snapshot_index, replica.compactor.capture()

    cluster.isolate(behind)
    cluster.network.reset_connections(leader.ip, behind.ip)
    await trio.sleep(10)
    after = replica.log.last_index, replica.log.snapshot_index, replica.compactor.capture()
    assert after == before and not segment_files(behind)
    assert not cluster.replicas(QUEUE)[leader].compactor.sending

    cluster.heal()
    await caught_up(cluster, behind)
    assert await behind.drain(QUEUE) == orders(0, 400)


@story()
@pytest.mark.parametrize("victim", ["sender", "receiver"])
async def test_a_power_cut_during_a_transfer_loses_nothing(cluster, victim):
    leader, _, behind = await begin_slow_transfer(cluster, orders(0, 64))
    node = leader if victim == "sender" else behind
    node.cut_power()
    await trio.sleep(5)
    node.start()
    await cluster.ready()
    await caught_up(cluster, behind)
    assert await behind.drain(QUEUE) == orders(0, 64)


@story()
async def test_the_sender_keeps_entries_that_are_acknowledged_during_a_transfer(cluster):
    leader, _, behind = await begin_slow_transfer(cluster, orders(0, 1200))
    async with leader.client() as client:
        consumer = await Consumer.on(client, QUEUE)
        await consumer.received(1200)
        await consumer.ack_all()
        await client.close()
    await leader.publish(QUEUE, b"last")
    await trio.sleep(1)
    assert await leader.parts.cluster.storage.store.checkpoint()
    sender = cluster.replicas(QUEUE)[leader]
    assert sender.compactor.sending and len(sender.log.state.live) == 1

    await caught_up(cluster, behind)
    assert await behind.drain(QUEUE) == [b"last"]


@story()
async def test_a_queue_that_is_deleted_during_a_transfer_leaves_no_file(cluster):
    leader, _, behind = await begin_slow_transfer(cluster, orders(0, 400))
    await leader.delete(QUEUE)
    await leader.declare(QUEUE)
    await leader.publish(QUEUE, b"new")
    await trio.sleep(30)
    assert all(node.disk.used_bytes < 200_000 for node in cluster.nodes)
    assert await behind.drain(QUEUE) == [b"new"]
