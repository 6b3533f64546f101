"""Deliveries to a node that has no replica, and publishes from it."""

import pytest

from chaos.sim.clients import Consumer, Publisher
from chaos.sim.story import story
from storage.limits import KIB
from tests.raft.multi_raft_support import QUEUE


@story()
async def test_deliveries_wait_for_a_congested_link_rather_than_break_it(cluster, monkeypatch):
    home, away, _ = await cluster.start(3)
    await home.declare(QUEUE, "classic")
    bodies = [b"%03d" % number + b"." * 32 * KIB for number in range(64)]
    for body in bodies:
        await home.publish(QUEUE, body)
    monkeypatch.setattr("raft.outbox.BATCH_BYTES", 32 * KIB)
    monkeypatch.setattr("raft.outbox.CONGESTED_BYTES", 128 * KIB)
    monkeypatch.setattr("cluster.links.session.MAX_BACKLOG_BYTES", 1024 * KIB)

    async with away.client(stall_s=5) as client:
        consumer = await Consumer.on(client, QUEUE)
        await consumer.received(len(bodies))
    assert consumer.bodies == bodies and not cluster.timeline.find("link down")


async def fan_out_over_a_narrow_link(cluster, monkeypatch):
    """One message to all of these queues is more than twice what a link holds."""
    home, away, _ = await cluster.start(3)
    queues = [f"q{number}" for number in range(36)]
    async with home.client() as client:
        for queue in queues:
            await client.call(client.channel.queue_declare, queue, durable=True)
            await client.call(client.channel.queue_bind, queue, "amq.fanout", "")
    monkeypatch.setattr("raft.outbox.BATCH_BYTES", 32 * KIB)
    monkeypatch.setattr("raft.outbox.REQUEST_BACKLOG_BYTES", 128 * KIB)
    monkeypatch.setattr("cluster.links.session.MAX_BACKLOG_BYTES", 1024 * KIB)
    return home, away, queues


@pytest.mark.parametrize("is_cut", [False, True])
@story()
async def test_publishes_wait_for_a_full_link_and_arrive_once_in_order(
    cluster, monkeypatch, is_cut
):
    home, away, queues = await fan_out_over_a_narrow_link(cluster, monkeypatch)
    bodies = [b"1" * 64 * KIB, b"small", b"3" * 64 * KIB]

    async with away.client() as client:
        publisher = await Publisher.on(client)
        if is_cut:  # The link ends while requests wait for it.
            cluster.partition([away], [home])
        for priority, body in enumerate(bodies):  # Each becomes an operation of its own.
            publisher.send("", body, exchange="amq.fanout", priority=priority)
        await client.pause(1.5)
        cluster.heal()
        await publisher.confirmed()

    assert not cluster.timeline.find("bytes behind")
    assert bool(cluster.timeline.find("link down")) == is_cut
    assert [await home.drain(queue) for queue in queues] == [bodies] * len(queues)
