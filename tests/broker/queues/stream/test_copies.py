"""Appending at given offsets: the machine against a plain model, and copies from clients."""

from random import Random

import pytest
import trio

from broker.formats.properties import Properties, encode_properties
from broker.queues.stream import index
from broker.queues.stream import operations as op
from broker.queues.stream.batches import batch_of
from broker.queues.stream.copies import KEY_PREFIX, MAX_COPIED, CopiedRun, copy_message, runs_of
from broker.queues.stream.rules import StreamRules, offset_base
from broker.queues.stream.scan import Cursor
from chaos.sim.clients import Consumer, Publisher
from chaos.sim.story import story
from tests.broker.queues.stream.support import FIRST, figures, offsets, read
from tests.broker.queues.stream.test_machine import Bench


def message(offset, key=None):
    properties = encode_properties(Properties(headers={"key": key}, user_id="another"))
    return b"\1x\1k", properties, str(offset).encode()


def source_stream(random, base):
    """Appends that copy a stream with gaps, and its messages and times by offset."""
    appends, messages, times, offset, time_ms = [], {}, {}, 0, 0
    for _ in range(80):
        gap, count = random.choice((0, 0, 1, 50)), random.choice((0, 1, 1, 9))
        skip = min(gap, random.choice((0, 0, 2))) if count else 0
        offset, time_ms = offset + gap, time_ms + random.choice((0, 3))
        batch = [message(at, random.choice((None, 1, 2))) for at in range(offset, offset + count)]
        messages |= dict(enumerate(batch, offset))
        times |= dict.fromkeys(range(offset, offset + count), time_ms)
        whole = batch_of([message(-1)] * skip + batch, "key")
        appends.append(op.AppendAt(whole, base + offset - skip, gap, time_ms, skip))
        offset += count
    return appends, messages, times


def read_all(bench, start):
    position = bench.replica.machine.resolve(start, bench.now_ms)
    cursor, found = Cursor(position.offset, position.not_before_ms), []
    while cursor.offset < bench.state.index.next_offset:
        page, after = bench.page(cursor)
        assert after != cursor
        cursor, found = after, found + page
    return found


@pytest.mark.parametrize("seed", range(24))
def test_a_copy_has_each_message_once_however_appends_repeat_or_overtake(seed, monkeypatch):
    random = Random(seed)
    monkeypatch.setattr(index, "BLOCK_ENTRIES", random.choice((2, 5, 512)))
    rules = StreamRules(
        dialect=random.choice(("rabbitmq", "lavinmq")),
        segment_bytes=random.choice((1, 700, 30_000)),
        max_length=random.choice((None, None, 25)),
        is_compacted=seed % 2 == 1,
    )
    bench = Bench(rules)
    appends, bench.sent, bench.times = source_stream(random, offset_base(rules.dialect))
    bench.now_ms, done = 1000, 0
    while done < len(appends):
        start, stop = max(0, done - random.choice((0, 0, 3))), done + random.choice((0, 1, 4))
        early = [each for each in appends[stop + 3 : stop + 4] if appends[stop].batch.count]
        bench.request(*appends[start:stop], *early)
        done = stop
        if random.random() < 0.2:
            bench.restart()
    kept = [at for at in bench.sent if at >= bench.state.index.first_offset]
    assert read_all(bench, op.StartPoint(op.StartKind.FIRST)) == kept
    assert bench.state.index.count == len(kept)
    for at in random.sample(kept, 5):
        later = [each for each in kept if bench.times[each] >= max(1, bench.times[at])]
        assert read_all(bench, op.StartPoint(op.StartKind.OFFSET, at - 1))[0] in (at - 1, at)
        since = op.StartPoint(op.StartKind.TIME_MS, max(1, bench.times[at]))
        assert read_all(bench, since) == later


async def copy(node, *bodies, stream="log"):
    """Whether each publish was confirmed."""
    async with node.client() as client:
        publisher = await Publisher.on(client)
        publisher.send(KEY_PREFIX + stream, *bodies)
        await publisher.answered()
    return [tag in publisher.acked for tag in range(1, len(bodies) + 1)]


def packed(numbers, next_offset, time_ms=None):
    runs = runs_of(numbers, [time_ms] * len(numbers), map(message, numbers), next_offset)
    return copy_message("log", runs)[2]


@story()
async def test_a_client_copies_offsets_gaps_and_times_through_any_node(cluster):
    n1, n2, n3 = await cluster.start()
    await n1.declare("log", "stream", initial_cluster_size=1)
    assert await copy(n2, packed([5, 6, 9], 0, 1000), packed([10], 10, 9000)) == [True, True]
    assert await copy(n3, packed([9, 10, 11], 7, 9000)) == [True]
    assert await copy(n3, copy_message("log", [CopiedRun(20, 8, None, [])])[2]) == [True]
    for node in (n1, n2, n3):
        async with node.client() as client:
            arguments = {**FIRST, "x-stream-times": True}
            consumer = await Consumer.on(client, "log", 10, arguments=arguments)
            await consumer.received(5)
        times = [each.properties.headers["x-stream-time-ms"] for each in consumer.deliveries]
        assert offsets(consumer) == [*map(int, consumer.bodies)] == [5, 6, 9, 10, 11]
        assert times == [1000, 1000, 1000, 9000, 9000]
    await trio.sleep(1)
    await n1.publish("log", b"20")
    assert await read(n2, 1, {"x-stream-offset": 12}) == [20]


@story()
async def test_a_copy_is_refused_wherever_a_message_could_be_lost(cluster):
    [node] = await cluster.start(1)
    await node.declare("log", "stream")
    await node.declare("from-one", "stream", stream_dialect="lavinmq")
    assert await copy(node, packed([0], 0), stream="from-one") == [False]
    assert await copy(node, packed([1], 0), stream="from-one") == [True]

    malformed = [[(b"\5x", b"\0\0", b"")], [(b"\0\0", b"\xff", b"")]]
    for messages in (*malformed, [message(0)] * (MAX_COPIED + 1)):
        assert await copy(node, copy_message("log", [CopiedRun(0, 0, 0, messages)])[2]) == [False]
    assert await copy(node, b"not packed") == [False]
    assert await copy(node, packed([0], 0), packed([2], 2)) == [True, False]
    await node.publish("log", b"its own")
    assert await copy(node, packed([1, 2], 1)) == [False]
    assert figures(cluster)["messages"] == 2
