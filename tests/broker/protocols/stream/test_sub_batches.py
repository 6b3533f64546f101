"""Sub-batches are unpacked once, within the memory budget, and in short turns."""

import weakref

import pytest
import trio

from broker.core.memory import Reservation
from broker.formats import stream_entries
from broker.formats.amqp10 import described
from broker.formats.amqp10_mapping import APPLICATION
from broker.formats.stream_entries import entry_of
from broker.protocols.stream.publish_frames import batch_of, read_publish
from broker.queues.stream.batches import message_lists
from broker.queues.stream.read_ahead import IDLE_S
from broker.queues.stream.scan import Chunk
from chaos.client import ConnectionLost
from chaos.sim.clients import Consumer
from chaos.sim.story import story
from chaos.stream_client import publish_frame, sub_batch
from tests.broker.protocols.stream.support import data, read, write
from tests.broker.queues.stream.load import (
    MIB,
    Reader,
    acknowledge_until,
    count_calls,
    small_nodes,
    tracing_memory,
)
from tests.broker.queues.stream.support import FIRST, bodies, figures
from tests.cluster.support import api
from tests.work import LINES_PER_SLICE, counting_lines, measuring_turns

ZSTD = 4


def compressed(numbers, size_bytes):
    return publish_frame(0, [(1, sub_batch(bodies(numbers, size_bytes), ZSTD))])


@pytest.fixture
def unpackings(monkeypatch):
    return count_calls(monkeypatch, stream_entries, "_decompress")


def test_moving_a_sub_batch_to_a_successor_takes_a_few_messages_at_a_time(unpackings):
    batch = batch_of(read_publish(compressed(range(1000), 0)[4:], False), False, [])
    lists = list(message_lists([Chunk(batch, 0, 5, 1000, 0)], "log"))
    assert [body for each in lists for _, _, body in each] == bodies(range(5, 1000))
    assert len(lists) == 4 and len(unpackings) == 1


@pytest.mark.parametrize("size_bytes", [100, 1000])
@story()
async def test_a_sub_batch_is_unpacked_once_for_all_its_readers(cluster, unpackings, size_bytes):
    (node,) = await small_nodes(cluster)
    await write(node, compressed(range(2500), size_bytes), 1)
    readers = await Reader.on(node, 3, prefetch=500)
    await acknowledge_until(readers, 2500)
    shown = (await api(node, "GET", "queues/%2F/log/messages?offset=2400&count=2")).body
    assert [each["payload"].strip() for each in shown] == ["2400", "2401"]
    assert all(each.starts == bodies(range(2500)) for each in readers) and len(unpackings) == 1
    await trio.sleep(2 * IDLE_S + 1)
    assert not any(share.used_bytes for share in node.parts.memory.shares)


@pytest.mark.parametrize("is_remote", [False, True])
@story()
async def test_readers_of_sub_batches_that_each_fill_the_share_take_turns(
    cluster, monkeypatch, is_remote
):
    home, *_, node = 2 * await small_nodes(cluster, 1 + is_remote)
    share, decompress, alive = node.parts.memory.sub_batches, stream_entries._decompress, []
    share.limit_bytes = MIB

    def decompress_alone(codec, packed, size_bytes):
        assert size_bytes < share.used_bytes < 2 * size_bytes and not any(each() for each in alive)
        alive.append(weakref.ref((data := decompress(codec, packed, size_bytes)).obj))
        return data

    monkeypatch.setattr(stream_entries, "_decompress", decompress_alone)
    for first in range(0, 400, 100):
        await write(home, compressed(range(first, first + 100), 30_000), 1)
    stalled = await Reader.on(node, 4, offset=lambda number: 100 * number)
    live = await Reader.on(node, 4, offset=lambda number: 100 * number)
    await acknowledge_until(live, 100)
    assert [each.starts for each in live] == [bodies(range(n, n + 100)) for n in range(0, 400, 100)]
    assert all(len(each.starts) == 1 for each in stalled) and len(alive) < 20


@story()
async def test_a_reader_goes_on_when_retention_removes_the_sub_batch_that_it_waits_for(cluster):
    (node,) = await small_nodes(cluster, stream_max_segment_size_bytes=100, max_length=100)
    await write(node, compressed(range(100), 30_000), 1)
    blocker = Reservation(node.parts.memory.sub_batches)
    blocker.force(100 * MIB)
    (reader,) = await Reader.on(node, 1)
    await write(node, compressed(range(100, 300), 1), 1)
    blocker.release()
    await acknowledge_until([reader], 1)
    assert int(reader.starts[0]) == figures(cluster)["first_offset"] > 100


@story()
async def test_a_message_that_cannot_fit_is_refused_with_the_name_of_the_limit(cluster):
    (node,) = await small_nodes(cluster)
    await write(node, publish_frame(0, [(1, sub_batch([b"small", bytes(17 * MIB)], ZSTD))]), 1)
    with pytest.raises(ConnectionLost, match=r"506 .*an eighth of --memory-limit-bytes"):
        async with node.client() as client:
            consumer = await Consumer.on(client, "log", 9, arguments=FIRST)
            await consumer.received(2)
    assert consumer.bodies == [b"small"]
    answer = await api(node, "GET", "queues/%2F/log/messages?offset=1&count=1")
    assert "an eighth of --memory-limit-bytes" in str(answer.body)


@story()
async def test_a_compacted_stream_stores_a_large_sub_batch_in_parts(cluster, unpackings):
    (node,) = await small_nodes(cluster, stream_compaction_key="key")
    frame = compressed(range(400), 50_000)
    async with node.stream_client() as client:
        await client.declare_publisher(0, "log")
        node.hang_disk()
        with tracing_memory() as memory:
            client.send(frame)
            await client.pause(1)
        node.release_disk()
        assert not client.confirmed
        await client.until(lambda: client.confirmed, "the confirm")
        assert figures(cluster)["messages"] == 400 and client.confirmed == [1]
    assert memory.peak_bytes < 20 * MIB and len(unpackings) == 1
    await acknowledge_until(readers := await Reader.on(node, 1, 400), 400)
    assert readers[0].starts == bodies(range(400))


@pytest.mark.parametrize("producer", ["", "till"])
@story()
async def test_compaction_keys_are_found_in_short_turns(cluster, producer):
    (node,) = await small_nodes(
        cluster, stream_compaction_key="key", stream_max_segment_size_bytes=200_000
    )
    keyed = [described(APPLICATION, {"key": n % 1500}) + data(b"") for n in range(3000)]
    plain = [(n, entry_of(each)) for n, each in enumerate(keyed[1500:], 2)]
    frame = publish_frame(0, [(1, sub_batch(keyed[:1500], ZSTD)), *plain])
    with measuring_turns() as work:
        assert await write(node, frame, 1501, producer) == list(range(1, 1502))
    assert work.longest_turn < 3 * LINES_PER_SLICE < work.lines / 2
    if producer:
        await write(node, frame, 1501, producer)
    await node.publish("log", bytes(200_000))
    await trio.sleep(5)
    assert list(await read(node)) == list(range(1500, 3001))


@pytest.mark.parametrize(
    ("arguments", "producer", "sizes", "filter_values"),
    [
        ({"stream_compaction_key": "key"}, "", [17 * MIB], []),
        ({"stream_compaction_key": "key"}, "till", [MIB] * 17, []),
        ({}, "", [0] * 1000, ["x" * 20_000]),
    ],
)
@story()
async def test_what_cannot_be_stored_at_once_is_refused_with_the_name_of_the_limit(
    cluster, arguments, producer, sizes, filter_values
):
    (node,) = await small_nodes(cluster, **arguments)
    frame = publish_frame(0, [(1, sub_batch(list(map(bytes, sizes)), ZSTD))], filter_values)
    with pytest.raises(ConnectionLost, match="an eighth of --memory-limit-bytes: FRAME_TOO_LARGE"):
        await write(node, frame, 1, producer)
    assert figures(cluster)["messages"] == 0


@story()
async def test_converting_a_batch_costs_no_more_than_its_messages(cluster):
    (node,) = await small_nodes(cluster)
    work = {}
    for count in 1000, 10_000:
        (reader,) = await Reader.on(node, 1, count, offset=lambda _: "next")
        reader.is_stalled = True
        await write(node, publish_frame(0, [(n, entry_of(b"")) for n in range(count)]), count)
        reader.is_stalled = False
        with counting_lines() as work[count]:
            reader.subscription.replenish()
            await acknowledge_until([reader], count)
        reader.subscription.release()
    assert work[10_000].lines < 10.5 * work[1000].lines
