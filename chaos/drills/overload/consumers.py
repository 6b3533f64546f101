"""The kinds of client that overload a node by how they consume, or by just being there."""

from functools import cache

import trio

from chaos.client import connect_as
from chaos.drills.overload import frames
from chaos.drills.overload.load import Clients, Load, kind
from chaos.drills.overload.publishers import ALL_TYPES, DURABLE_TYPES
from chaos.drills.overload.raw_clients import VHOST, RawClient, connect
from chaos.stream_client import StreamClient, publish_frame, sub_batch
from cluster.network import LocalNetwork
from storage.limits import KIB, MIB

BACKLOG_BYTES = 120 * MIB
BACKLOG_MESSAGES = 50_000
ZSTANDARD = 4
SUB_BATCHES = 4
AMQP_DATA_SECTION = b"\x00\x53\x75\xb0"


async def _consume(load: Load, client: RawClient, count: int) -> None:
    tag = await client.receive(count)
    load.consumed += count
    await client.send(frames.ack_up_to(tag))


@kind(
    type=ALL_TYPES,
    kib=(2, 100, 4096),
    clients=(1, 4, 16),
    channels=(1, 40, 200),
    elsewhere=(False, True),
)
async def unread_consumers(
    load: Load, type: str, kib: int, clients: int, channels: int, elsewhere: bool
) -> Clients:
    """They never read their sockets. Those `elsewhere` use a node without a replica."""
    sizes = {"quorum": "quorum_initial_group_size", "stream": "initial_cluster_size"}
    queue = await load.declare(type, **({sizes[type]: 1} if elsewhere and type in sizes else {}))
    await load.fill(min(BACKLOG_MESSAGES, BACKLOG_BYTES // (kib * KIB)), kib * KIB)
    requests = b"".join(
        frames.open_channel(number)
        + frames.qos(1000, channel=number)
        + frames.consume(queue, type == "stream", number)
        for number in range(2, 2 + channels)
    )

    async def subscribe() -> None:
        async with connect(load.other if elsewhere else load.node) as client:
            await client.send(requests)
            await trio.sleep_forever()

    return [subscribe] * clients


@kind(consumers=(200, 2000), prefetch=(1, 10, 100), burst=(1, 1000))
async def shared_prefetch(load: Load, consumers: int, prefetch: int, burst: int) -> Clients:
    """Many consumers on one channel share its prefetch count. The queue empties between bursts."""
    queue = await load.declare("classic")
    messages = [frames.publish(10, queue)] * burst

    async def exchange() -> None:
        async with connect(load.node) as consumer, connect(load.other) as publisher:
            await consumer.send(frames.qos(prefetch, is_shared=True))
            await consumer.call(frames.consume(queue) * consumers, frames.CONSUME_OK, consumers)
            while True:
                await load.publish(publisher, messages)
                for _ in messages:
                    await _consume(load, consumer, 1)

    return [exchange]


@kind(type=DURABLE_TYPES, messages=(5000, 60_000), by=("nack", "disconnect"))
async def mass_requeue(load: Load, type: str, messages: int, by: str) -> Clients:
    """A consumer takes a whole backlog and returns it at once, again and again."""
    queue = await load.declare(type)
    await load.fill(messages, 20)

    async def take_and_return() -> None:
        while True:
            async with connect(load.other) as client:
                await client.send(frames.qos(messages) + frames.consume(queue))
                tag = await client.receive(messages)
                while by == "nack":
                    await client.send(frames.requeue_up_to(tag))
                    tag = await client.receive(messages)

    return [take_and_return]


@kind(type=DURABLE_TYPES, levels=(2, 10, 32), size=(100, 10_000))
async def priorities(load: Load, type: str, levels: int, size: int) -> Clients:
    """Neighbouring messages differ in priority, and a consumer takes the highest first."""
    queue = await load.declare(type, max_priority=levels - 1)

    async def consume() -> None:
        async with connect(load.other) as client:
            await client.send(frames.qos(200) + frames.consume(queue))
            while True:
                await _consume(load, client, 100)

    messages = [frames.publish(size, queue, priority=n % levels) for n in range(500)]
    return [consume, *[load.publisher(messages)] * 2]


class _StreamPublisher(StreamClient):
    """A stream protocol client in the drill's vhost."""

    vhost = VHOST


@cache
def _compressed_batch(messages: int, size_bytes: int) -> bytes:
    return sub_batch([AMQP_DATA_SECTION + frames.long(bytes(size_bytes))] * messages, ZSTANDARD)


@kind(shape=((1000, 1000), (60_000, 1000), (60, 1_000_000)), readers=(5, 50), unread=(0, 20))
async def sub_batches(load: Load, shape: tuple[int, int], readers: int, unread: int) -> Clients:
    """AMQP clients read compressed sub-batches. The shape is a batch's messages, and their size."""
    stream, node = await load.declare("stream"), load.node
    address = node.stream_address
    async with connect_as(_StreamPublisher, LocalNetwork(""), address, node.login, 60) as writer:
        await writer.declare_publisher(0, stream)
        for number in range(SUB_BATCHES):
            writer.send(publish_frame(0, [(number, _compressed_batch(*shape))]))
        await writer.until(lambda: len(writer.confirmed + writer.errors) == SUB_BATCHES, "confirms")
    load.confirmed += shape[0] * len(writer.confirmed)
    load.nacked += shape[0] * len(writer.errors)
    subscription = frames.qos(20) + frames.consume(stream, is_stream=True)

    async def read() -> None:
        async with connect(load.other) as client:
            await client.send(subscription)
            while True:
                await client.send(frames.ack_up_to(await client.receive(10)))
                await trio.sleep(0.05)  # Readers that linger keep more batches in use.

    async def subscribe() -> None:
        async with connect(load.other) as client:
            await client.send(subscription)
            await trio.sleep_forever()

    return [read] * readers + [subscribe] * unread


@kind(clients=(200, 800), channels=(1, 10, 50))
async def idle_connections(load: Load, clients: int, channels: int) -> Clients:
    """They open their channels, and then do nothing."""
    requests = b"".join(map(frames.open_channel, range(2, 1 + channels)))

    async def idle() -> None:
        async with connect(load.node) as client:
            await client.send(requests)
            await client.receive(1)  # Only a refusal ends this.

    return [idle] * clients


KINDS = (unread_consumers, shared_prefetch, mass_requeue, priorities, sub_batches, idle_connections)
