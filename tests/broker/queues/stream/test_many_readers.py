"""What a stream's readers keep is bounded over the node, and their cost is linear."""

import pytest
import trio

from broker.formats.stream_entries import entry_of
from broker.protocols.stream.wire import OffsetType
from broker.queues.stream import replicas
from broker.queues.stream.read_ahead import IDLE_S
from chaos.sim.story import story
from chaos.stream_client import publish_frame
from tests.broker.protocols.stream.support import write
from tests.broker.queues.stream.load import (
    MIB,
    Reader,
    acknowledge_until,
    count_calls,
    small_nodes,
    tracing_memory,
)
from tests.broker.queues.stream.support import bodies
from tests.work import LINES_PER_SLICE, counting_lines, measuring_turns


async def write_batch(node, numbers, size_bytes):
    entries = [(n, entry_of(body)) for n, body in enumerate(bodies(numbers, size_bytes))]
    await write(node, publish_frame(0, entries), len(entries))


@pytest.mark.parametrize("is_remote", [False, True])
@story()
async def test_waiting_readers_share_one_limit_and_miss_nothing(cluster, monkeypatch, is_remote):
    home, *_, node = 2 * await small_nodes(cluster, 1 + is_remote)
    for first in range(0, 160, 40):
        await write_batch(home, range(first, first + 40), 6000)
    share, reads = node.parts.memory.stream_reads, count_calls(monkeypatch, replicas, "read_page")
    with tracing_memory() as memory:
        readers = await Reader.on(node, 120, offset=lambda number: number)
        await cluster.until(lambda: all(each.starts for each in readers))
    assert memory.kept_bytes < share.limit_bytes + MIB and 0 < share.used_bytes < share.limit_bytes

    await acknowledge_until(readers, 20)
    assert [each.starts for each in readers] == [bodies(range(n, n + 20)) for n in range(120)]
    assert len(reads) < 120 * 20 / 3  # Those that lost their page kept a few messages.
    await trio.sleep(2 * IDLE_S + 1)
    assert share.used_bytes == 0
    await acknowledge_until(readers[:1], 160)
    assert readers[0].starts == bodies(range(160))


@story()
async def test_subscriptions_without_credit_share_the_limit_and_miss_nothing(cluster):
    (node,) = await small_nodes(cluster)
    for first in range(0, 300, 10):
        await write_batch(node, range(first, first + 10), 100)
    async with node.stream_client() as client:
        client.returns_credit = False
        pool = node.parts.stream_replicas.read_ahead
        pool.limit_bytes = 50_000
        for subscription in range(10):
            await client.subscribe(subscription, "log", OffsetType.FIRST, credit=2)
        await client.pause(1)
        assert 0 < pool.used_bytes <= pool.limit_bytes
        client.returns_credit = True
        for subscription in range(10):
            client.credit(subscription)
        await client.until(lambda: len(client.inbox) >= 3000, "all messages")
    for subscription in range(10):
        own = [each.offset for each in client.inbox if each.subscription == subscription]
        assert own == list(range(300))


@story()
async def test_nothing_is_read_for_a_client_without_room(cluster, monkeypatch):
    (node,) = await small_nodes(cluster)
    (reader,) = await Reader.on(node, 1)
    reader.is_stalled, reads = True, count_calls(monkeypatch, replicas, "read_page")
    await node.publish("log", b"new")
    await trio.sleep(2)
    assert not reads


@story()
async def test_readers_at_the_end_share_each_page_from_another_node(cluster, monkeypatch):
    home, other = await small_nodes(cluster, 2)
    readers = await Reader.on(other, 100)
    await trio.sleep(0.5)
    reads = count_calls(monkeypatch, replicas, "read_page")
    await home.publish("log", b"new")
    await cluster.until(lambda: all(each.starts for each in readers))
    assert len(reads) <= 2


@story()
async def test_one_append_wakes_its_readers_in_slices_and_nothing_else_wakes_them(cluster):
    (node,) = await small_nodes(cluster)
    readers, appending, other_work = [], {}, {}
    for count in 200, 2000:
        readers += await Reader.on(node, count - len(readers), 10, offset=lambda _: "next")
        await trio.sleep(1)
        with counting_lines() as other_work[count]:
            await Reader.on(node, 1, offset=lambda _: "next")
            await trio.sleep(2)
        with measuring_turns() as appending[count]:
            await node.publish("log", b"%d" % count)
            await trio.sleep(0.1)
        assert all(each.starts[-1] == b"%d" % count for each in readers)
    assert other_work[2000].lines < 1.5 * other_work[200].lines
    assert appending[2000].lines < 11 * appending[200].lines
    assert appending[2000].longest_turn < 2 * LINES_PER_SLICE < appending[2000].lines


@story()
async def test_a_filter_with_many_criteria_runs_in_slices(cluster):
    (node,) = await small_nodes(cluster)
    await node.publish("log", *bodies(range(200)), headers={"x-stream-filter-value": "c399"})
    wanted = {"x-stream-filter": [f"c{number}" for number in range(400)]}
    with measuring_turns() as work:
        await acknowledge_until(await Reader.on(node, 1, 200, **wanted), 200)
    assert work.longest_turn < 3 * LINES_PER_SLICE < work.lines / 2
