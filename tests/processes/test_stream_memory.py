"""A real node with little memory serves readers of sub-batches that each unpack to 63 MiB."""

import trio

from broker.node.process import DEFAULT_MEMORY_FRACTION
from chaos.client import connect, connect_as
from chaos.clusters.base import AMQP_PORT
from chaos.sim.clients import Consumer
from chaos.stream_client import StreamClient, publish_frame, sub_batch
from cluster.network import Address, LocalNetwork
from storage.limits import MIB

LIMIT_BYTES = 128 * MIB
BATCHES, MESSAGES, ZSTD = 5, 630, 4


def test_readers_of_different_large_sub_batches_all_advance_within_memory(new_nodes):
    (node,) = new_nodes(1)
    node.command += ["--memory-limit-bytes", str(LIMIT_BYTES)]
    node.start()
    node.wait_ready()
    node.api("PUT", "queues/%2F/log", {"durable": True, "arguments": {"x-queue-type": "stream"}})
    network, address = LocalNetwork(""), Address(node.host, AMQP_PORT)

    async def write():
        frame = publish_frame(0, [(1, sub_batch([bytes(MIB // 10)] * MESSAGES, ZSTD))])
        async with connect_as(StreamClient, network, node.stream_address, node.login, 45) as client:
            await client.declare_publisher(0, "log")
            client.send(frame * BATCHES)
            await client.until(lambda: len(client.confirmed) == BATCHES, "confirms")

    async def read(batch, count, task_status=trio.TASK_STATUS_IGNORED):
        async with connect(network, address, node.login, 45) as client:
            start = {"x-stream-offset": batch * MESSAGES}
            consumer = await Consumer.on(client, "log", 1, arguments=start)
            for received in range(1, count):
                await consumer.received(received)
                await consumer.ack_all()
            await consumer.received(count)
            task_status.started()
            await trio.sleep_forever()

    async def run():
        await write()
        async with trio.open_nursery() as connected:
            for count in 1, 10:  # The first readers stall at their first message.
                async with trio.open_nursery() as advancing:
                    for batch in range(BATCHES):
                        advancing.start_soon(connected.start, read, batch, count)
            connected.cancel_scope.cancel()

    trio.run(run)
    assert node.peak_rss_bytes() < LIMIT_BYTES / DEFAULT_MEMORY_FRACTION
