"""A channel's requests take effect in order, even if a settlement takes several turns."""

import pytest
import trio

from broker.core.sliced_work import SLICE_ITEMS
from chaos.sim.clients import Consumer, Publisher
from chaos.sim.story import story


@story()
async def test_a_purge_after_a_large_nack_removes_all_that_was_requeued(cluster):
    (node,) = await cluster.start(1)
    await node.declare("q")
    count = 2 * SLICE_ITEMS + 1
    async with node.client() as client:
        consumer, publisher = await Consumer.on(client, "q"), await Publisher.on(client)
        for number in range(count):  # Each is then a delivery of its own.
            publisher.send("q", b"", delivery_mode=1 + number % 2)
        await consumer.received(count)
        await client.call(client.channel.basic_cancel, "q")
        client.channel.basic_nack(0, multiple=True)
        purged = await client.call(client.channel.queue_purge, "q")
    assert purged.message_count == count


@pytest.mark.parametrize("method", ["queue_purge", "queue_delete"])
@story()
async def test_what_was_rejected_before_a_purge_or_deletion_is_dead_lettered(cluster, method):
    node, *_ = await cluster.start(3)
    await node.declare("dead")
    await node.declare("q", dead_letter_exchange="", dead_letter_routing_key="dead")
    await node.publish("q", b"first", b"second")
    async with node.client() as client:
        await (await Consumer.on(client, "q")).received(2)
        await client.call(client.channel.basic_cancel, "q")
        client.channel.basic_nack(0, multiple=True, requeue=False)
        await client.call(getattr(client.channel, method), "q")
    await trio.sleep(1)
    assert await node.drain("dead") == [b"first", b"second"]
