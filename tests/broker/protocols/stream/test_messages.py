"""What is stored of a publish, and what each kind of reader gets."""

import trio

from broker.formats.amqp10 import described
from broker.formats.amqp10_mapping import APPLICATION, FromAmqp10
from broker.formats.stream_entries import CODECS, SUB_BATCH, entry_of
from broker.protocols.stream import wire
from broker.protocols.stream.wire import CommandKey, OffsetType
from chaos.sim.clients import Consumer
from chaos.sim.story import story
from chaos.stream_client import publish_frame, sub_batch
from tests.broker.protocols.stream.support import data, numbered, read, send, with_stream, write
from tests.cluster.support import api


async def read_by_amqp(node, offset="first", **arguments):
    async with node.client() as client:
        arguments = {"x-stream-offset": offset, **arguments}
        consumer = await Consumer.on(client, "log", 60_000, arguments=arguments)
        await client.pause(1)
    return consumer.bodies


@story()
async def test_repeats_are_confirmed_but_not_stored_even_within_a_sub_batch_or_a_frame(cluster):
    (node,) = await with_stream(cluster)
    await write(node, numbered(0, 1, 2), 3, "till")
    assert await write(node, numbered(1, 2, 5, 4, 5, 6), 6, "till") == [1, 2, 5, 4, 5, 6]
    pairs = [(n, sub_batch([b"%da" % n, b"%db" % n])) for n in (6, 7)]
    await write(node, publish_frame(0, pairs) + numbered(7), 3, "till")
    await write(node, numbered(1, 1), 2)
    node.restart()
    await cluster.ready(node)
    stored = dict(enumerate([b"0", b"1", b"2", b"5", b"6", b"7a", b"7b", b"1", b"1"]))
    assert await read(node) == stored
    assert await read_by_amqp(node) == list(stored.values())
    async with node.stream_client() as client:
        assert await client.query_sequence("till", "log") == 7


@story()
async def test_each_compression_is_passed_on_to_stream_readers_and_undone_for_others(cluster):
    (node,) = await with_stream(cluster)
    bodies = [b"%d" % n * 50 for n in range(2 * len(CODECS))]
    batches = [(n, sub_batch(list(map(data, bodies[2 * n :][:2])), n)) for n in CODECS]
    await write(node, publish_frame(0, batches), len(CODECS))
    assert await read(node) == dict(enumerate(map(data, bodies)))
    assert list(await read(node, 3)) == list(range(2, 10))  # Its sub-batch comes whole.
    assert await read_by_amqp(node, 3) == bodies[3:]
    shown = (await api(node, "GET", "queues/%2F/log/messages?offset=3&count=2")).body
    assert [each["payload"].encode() for each in shown] == bodies[3:5]


@story()
async def test_a_broken_sub_batch_keeps_its_offsets_for_amqp_readers(cluster):
    (node,) = await with_stream(cluster)
    broken = SUB_BATCH.pack(0x90, 2, 100, 3) + b"bad"
    await write(node, publish_frame(0, [(1, broken)]) + numbered(2), 2)
    assert await read_by_amqp(node) == [b"bad", b"", b"2"]


@story()
async def test_a_credit_buys_one_chunk(cluster):
    (node,) = await with_stream(cluster)
    for number in range(4):
        await write(node, numbered(2 * number, 2 * number + 1), 2)
    async with node.stream_client() as client:
        client.returns_credit = False
        await client.subscribe(0, "log", 1, credit=1)
        await client.pause(1)
        assert [each.offset for each in client.received] == [1]
        client.credit(0, 2)
        await client.pause(1)
        assert [each.offset for each in client.received] == [1, 2, 3, 4, 5]


@story()
async def test_a_reader_that_takes_nothing_holds_a_bounded_amount(cluster):
    (node,) = await with_stream(cluster)
    await write(node, publish_frame(0, [(1, entry_of(bytes(200_000)))]) * 50, 50)
    async with node.stream_client() as client:
        [connection] = node.parts.clients
        connection.output.writer._socket = Stuck()
        client.send(wire.frame(CommandKey.SUBSCRIBE, bytes(5), wire.text("log"), b"\0\1\xff\xff"))
        await client.pause(2)
        assert 1_000_000 < connection.output.writer.backlog_bytes < 2_000_000


class Stuck:
    def try_send(self, data):
        return 0

    try_send_parts = try_send

    async def wait_writable(self):
        await trio.sleep_forever()


@story()
async def test_filters_work_across_the_protocols(cluster):
    (node,) = await with_stream(cluster)
    entries = [(n, entry_of(data(b"%d" % n))) for n in range(5)]
    await write(node, publish_frame(0, entries, ["blue", "red", "blue", "red", ""]), 5)
    await node.publish("log", b"5", headers={"x-stream-filter-value": "gold,red"})
    await node.publish("log", b"6", headers={"x-stream-filter-value": "blue"})
    await write(node, numbered(7), 1)
    assert list(await read(node, properties={"filter.0": "red"})) == [1, 2, 3, 5]
    others = {"filter.0": "green", "match-unfiltered": "true"}
    assert list(await read(node, properties=others)) == [4, 7]
    assert await read_by_amqp(node, **{"x-stream-filter": "red"}) == [b"1", b"3", b"5"]


@story()
async def test_compaction_finds_keys_in_both_protocols_and_leaves_gaps(cluster):
    limits = {"stream_compaction_key": "key", "stream_max_segment_size_bytes": 400}
    (node,) = await with_stream(cluster, arguments=limits)
    keyed = [described(APPLICATION, {"key": key}) + data(key.encode()) for key in "abacd"]
    await write(node, publish_frame(0, [(1, sub_batch(keyed, 1))]), 1, "till")
    await node.publish("log", b"c again", headers={"key": "c"})
    await node.publish("log", bytes(500))
    await trio.sleep(5)
    bodies = {at: FromAmqp10("")(each, b"")[2] for at, each in (await read(node)).items()}
    assert bodies == {1: b"b", 2: b"a", 4: b"d", 5: b"c again", 6: bytes(500)}


@story()
async def test_statistics_and_resolved_offsets_follow_the_dialect(cluster):
    (node,) = await with_stream(cluster, arguments={"stream_dialect": "lavinmq"})
    async with node.stream_client() as client:
        assert set((await client.stats("log")).values()) == {-1}
        await client.declare_publisher(0, "log")
        await send(client, numbered(1, 2), 2)
        await client.pause(1)
        moment = OffsetType.TIMESTAMP.to_bytes(2) + node.parts.cluster.clock.now_ms().to_bytes(8)
        await send(client, numbered(3, 4), 2)
        stats = await client.stats("log")
        resolved = await client.request(CommandKey.RESOLVE_OFFSET, wire.text("log"), moment)
    assert [stats[key] for key in ("first_chunk_id", "committed_chunk_id", "committed_offset")] == [
        1,
        3,
        4,
    ]
    assert (resolved.u16(), resolved.u64()) == (OffsetType.OFFSET, 3)
    assert await read(node, 4) == {4: b"4"}
