"""A whole node's data in format 1, which every later release must still serve."""

from contextlib import closing
from pathlib import Path

import trio

from broker.formats.stream_entries import entry_of
from chaos.sim.clients import Consumer, Publisher
from chaos.sim.cluster import DATA_DIR
from chaos.sim.story import story
from chaos.stream_client import publish_frame, sub_batch
from storage import files
from storage.limits import StorageLimits
from tests.broker.protocols.stream.support import GROUP, next_consumer_update, read, send
from tests.cluster.support import api
from tests.sim.support import checkpoint

VERSION_1 = Path(__file__).parent / "version_1"
LIMITS = StorageLimits(wal_padding_bytes=0, reserve_bytes=0, reclaim_bytes=1 << 30)
AGES = ("snapshot", "log")  # Of each thing, one is in a snapshot and one only in the log.
DELAY_S = 600


async def put(node, path, **body):
    assert (await api(node, "PUT", path, **body)).status == 201


async def fill(node, age):
    """`version_1` is what this wrote for each age, with a checkpoint between them."""
    await put(node, f"users/{age}", password="secret", tags="management")
    await put(node, f"policies/%2F/{age}", pattern=f"^{age}.dead", definition={"max-length": 9})
    delayed = {"type": "x-delayed-message", "arguments": {"x-delayed-type": "fanout"}}
    await put(node, f"exchanges/%2F/{age}", durable=True, **delayed)
    dead_letters = {"dead_letter_exchange": "", "dead_letter_routing_key": f"{age}.dead"}
    await node.declare(f"{age}.quorum", message_deduplication=True, **dead_letters)
    await node.declare(f"{age}.dead")
    await node.declare(f"{age}.classic", "classic")
    await node.declare(f"{age}.stream", "stream")
    await node.publish(f"{age}.classic", b"persistent")
    await node.publish(f"{age}.classic", b"transient", delivery_mode=1)
    await node.publish(f"{age}.stream", b"zero", b"one")
    for body, priority in ((b"low", 1), (b"high", 9), (b"late", 1)):
        await node.publish(f"{age}.quorum", body, priority=priority, message_id=body.decode())
    await node.publish(f"{age}.quorum", b"expires", priority=0, expiration=str(1000 * DELAY_S))
    async with node.client() as client:
        await client.call(client.channel.queue_bind, f"{age}.classic", age)
        await client.get(f"{age}.quorum", Consumer(client).on_message)  # It comes back.
        publisher = await Publisher.on(client)
        publisher.send("", b"delayed", exchange=age, headers={"x-delay": 1000 * DELAY_S})
        await publisher.confirmed()
        await client.close()
    await fill_by_stream_protocol(node, f"{age}.stream")


async def fill_by_stream_protocol(node, stream):
    tracked = {"x-stream-offset": 1, "x-stream-automatic-offset-tracking": True}
    async with node.client() as client:
        options = {"consumer_tag": "tracked", "arguments": tracked}
        await (await Consumer.on(client, stream, 9, **options)).received(1)
    async with node.stream_client() as client:
        await client.declare_publisher(0, stream, "till")
        await send(client, publish_frame(0, [(1, entry_of(b"two"))], ["red"]), 1)
        repeat_and_new = [(1, entry_of(b"two")), (2, sub_batch([b"three", b"four"], codec=1))]
        await send(client, publish_frame(0, repeat_and_new), 2)
        client.store_offset("audit", stream, 3)
        await client.subscribe(0, stream, properties=GROUP)


async def check(node, age):
    assert (await api(node, "GET", f"users/{age}")).body["tags"] == ["management"]
    assert (await api(node, "GET", f"queues/%2F/{age}.dead")).body["policy"] == age
    assert await node.drain(f"{age}.classic") == [b"persistent", b"delayed"]
    await node.publish(f"{age}.quorum", b"a repeat", message_id="low")
    async with node.client() as client:
        consumer = await Consumer.on(client, f"{age}.quorum")
        await consumer.received(3)
        stream, tracked = f"{age}.stream", {"x-stream-automatic-offset-tracking": True}
        reader = await Consumer.on(client, stream, 9, consumer_tag="tracked", arguments=tracked)
        await client.pause(1)
    seen = [(delivery.body, delivery.redelivered) for delivery in consumer.deliveries]
    assert seen == [(b"high", True), (b"low", False), (b"late", False)]
    assert reader.bodies == [b"one", b"two", b"three", b"four"]
    assert await read(node, properties={"filter.0": "red"}, stream=stream) == {2: b"two"}
    async with node.stream_client() as client:
        assert await client.query_sequence("till", stream) == 2
        assert await client.query_offset("audit", stream) == 3
        await client.subscribe(0, stream, properties=GROUP)
        assert (await next_consumer_update(client)).is_active
    assert await node.drain(f"{age}.dead") == [b"expires"]


async def write_sample(cluster):
    (node,) = await cluster.start(1)
    await fill(node, "snapshot")
    await checkpoint(node)
    await fill(node, "log")
    await node.stop()
    return node


async def serves_everything(cluster, node):
    node.clock_offset_ms = 2000 * DELAY_S
    node.start()
    await cluster.ready(node)
    await trio.sleep(3)
    for age in AGES:
        await check(node, age)


def copy_sample(directory, node):
    for source in sorted(path for path in directory.rglob("*") if path.is_file()):
        target = DATA_DIR / source.relative_to(directory)
        files.make_directories(node.disk, target.parent)
        with closing(node.disk.create(target)) as file:
            files.write_all(file, 0, [source.read_bytes()])


@story()
async def test_what_this_code_writes_is_served_after_a_restart(cluster):
    cluster.limits = LIMITS
    await serves_everything(cluster, await write_sample(cluster))


@story(seed=1)
async def test_what_version_1_wrote_is_still_served(cluster):
    cluster.limits = LIMITS
    (node,) = cluster.plan(1)
    copy_sample(VERSION_1, node)
    await serves_everything(cluster, node)
