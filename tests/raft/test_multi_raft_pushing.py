"""Deliveries to a node that has no replica."""

from chaos.sim.clients import Consumer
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
