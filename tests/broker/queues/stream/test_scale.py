"""Each stream operation at N and at 10 N, in lines of Python that run."""

from random import Random
from types import SimpleNamespace

import pytest
import trio

from broker.formats.amqp10 import NESTING_MAX, Encoded, described, write
from broker.formats.amqp10_mapping import APPLICATION, FromAmqp10
from broker.protocols.stream import wire
from broker.protocols.stream.locator import StreamWatcher
from broker.protocols.stream.wire import CommandKey
from broker.queues.stream import index, subscriber
from broker.queues.stream import operations as op
from broker.queues.stream.offset_tracking import UnsettledOffsets
from broker.queues.stream.rules import StreamRules
from chaos.client import ConnectionLost
from chaos.sim.story import story
from tests.broker.queues.stream.load import MIB, count_calls, small_nodes, tracing_memory
from tests.broker.queues.stream.support import stream_on
from tests.broker.queues.stream.test_machine import Bench
from tests.work import LINES_PER_SLICE, counting_lines, measuring_turns

NEXT = op.StartPoint(op.StartKind.NEXT)


def retention(bench, count):
    bench.request(bench.appending(["key"] * count))
    yield
    bench.propose_as_leader(op.Configure(StreamRules(max_length=1), 2))
    assert bench.state.index.count == 1


def snapshot(bench, count):
    for _ in range(count):
        bench.request(bench.appending(["key"]))
    yield
    bench.restart()


def seeking(bench, count):
    bench.request(bench.appending(["key"] * count))
    yield
    assert all(bench.state.index.block_from(at).first_offset == at for at in range(count))


def stored_names(bench, count):
    yield
    bench.request(*[op.StoreOffset(str(n), n) for n in range(count)])
    bench.request(*[op.ClaimProducerName(str(n)) for n in range(count)])


def one_group(bench, count):
    yield
    membership = op.GroupMembership("billing", 0)
    bench.request(*[op.Subscribe(n, NEXT, membership=membership) for n in range(count)])
    bench.request(*[op.Unsubscribe(n, "billing") for n in range(count)])
    assert not bench.state.groups


@pytest.mark.parametrize("scenario", [retention, snapshot, seeking, stored_names, one_group])
def test_the_cost_of_the_machine_is_linear(scenario):
    work = {}
    for count in 100, 1000:
        next(steps := scenario(Bench(StreamRules(segment_bytes=1)), count))
        with counting_lines() as work[count]:
            next(steps, None)
    assert work[1000].lines < 11 * work[100].lines


@pytest.mark.parametrize("seed", range(3))
def test_a_group_keeps_its_order_through_joins_departures_and_restarts(seed):
    random, bench, members = Random(seed), Bench(StreamRules()), []
    for _ in range(300):
        number = random.randrange(40)
        if random.random() < 0.5:
            bench.request(op.Subscribe(number, NEXT, membership=op.GroupMembership("billing", 0)))
            members.append(("n1", number))
        else:
            bench.request(op.Unsubscribe(number, "billing"))
            members = [each for each in members if each != ("n1", number)]
        if random.random() < 0.05:
            bench.restart()
        assert [m for group in bench.state.groups.values() for m in group.members] == members


def test_reading_a_segment_decodes_its_blocks_once(monkeypatch):
    monkeypatch.setattr(index, "BLOCK_ENTRIES", 1)
    bench = Bench(StreamRules(segment_bytes=20_000))
    while not bench.state.index.closed:
        bench.request(bench.appending(["key"]))
    decodings = count_calls(monkeypatch, index, "_decode_blocks")
    assert all(bench.state.index.block_from(at).first_offset == at for at in range(100))
    assert len(decodings) <= 1


@pytest.mark.parametrize("seed", range(5))
def test_unsettled_offsets_agree_with_a_dictionary(seed):
    random, runs, plain, next_id, offset = Random(seed), UnsettledOffsets(), {}, 0, 0
    for _ in range(300):
        if not plain or random.random() < 0.3:
            count = random.randint(1, 9)
            offsets = [offset := offset + random.choice([1] * 6 + [3]) for _ in range(count)]
            runs.add(next_id, offsets)
            plain.update(enumerate(offsets, next_id))
            next_id += count
        else:
            first, count = random.choice(list(plain)), 1
            while first + count in plain and random.random() < 0.6:
                count += 1
            assert runs.remove(first, count) == min(map(plain.pop, range(first, first + count)))
        assert runs.lowest == min(plain.values(), default=None)


def test_consecutive_unsettled_offsets_take_no_memory_each():
    runs = UnsettledOffsets()
    with tracing_memory() as memory:
        for first in range(0, 60_000, 100):
            runs.add(first, list(range(first + 7, first + 107)))
    assert memory.kept_bytes < 5000 and runs.lowest == 7


def test_a_message_with_very_many_values_is_passed_on_without_decoding_them():
    work = {}
    for count in 20_000, 60_000:
        message = described(APPLICATION, {"nulls": [None] * count})
        with counting_lines() as work[count]:
            assert FromAmqp10("log")(message, b"")[2] == message
    assert work[60_000].lines < 1.1 * work[20_000].lines


def test_nested_values_are_not_copied_at_each_level():
    value = bytes(MIB)
    for _ in range(NESTING_MAX - 5):
        value = Encoded(write([value]))
    message = described(0x71, value)
    with tracing_memory() as memory:
        assert FromAmqp10("log")(message, b"")[2] == b""
    assert memory.peak_bytes < 4 * MIB


@story()
async def test_watching_a_stream_calls_only_the_new_listener_and_a_change_runs_in_slices(cluster):
    (node,) = await small_nodes(cluster)
    metadata, health = node.parts.cluster.metadata, SimpleNamespace(on_check=[])
    watcher, calls = StreamWatcher(metadata, health, node.parts.cluster.groups.scheduler), []

    for _ in range(400):
        watcher.watch(stream_on(node), lambda _: calls.append(sum(n for n in range(1000))))
        health.on_check[0]()
    await trio.sleep(0.1)
    assert len(calls) == 400
    with measuring_turns() as work:
        await node.delete("log")
        await trio.sleep(0.1)
    assert len(calls) >= 800 and work.longest_turn < 3 * LINES_PER_SLICE


@story()
async def test_metadata_for_very_many_streams_is_answered_in_slices(cluster):
    (node,) = await small_nodes(cluster)
    names = wire.texts([str(number) for number in range(10_000)])
    async with node.stream_client() as client:
        with measuring_turns() as work:
            await client.exchange(CommandKey.METADATA, names)
    assert work.longest_turn < 3 * LINES_PER_SLICE


@story()
async def test_uncommitted_offsets_are_charged(cluster):
    (node,) = await small_nodes(cluster)
    share = node.parts.memory.unconfirmed
    async with node.stream_client() as client:
        node.hang_disk()
        for offset in range(1000):
            client.store_offset("till", "log", offset)
        await client.pause(0.5)
        charged_bytes = share.used_bytes
        node.release_disk()
        assert await client.query_offset("till", "log") == 999
    assert charged_bytes > 1000 * 500 and share.used_bytes == 0


@story()
async def test_only_so_many_consumers_start_without_a_leader(cluster, monkeypatch):
    monkeypatch.setattr(subscriber, "MAX_UNANSWERED", 3)
    node, *others = await cluster.start(3, partition_handling="autoheal")
    await node.declare("log", "stream")
    async with node.stream_client() as client:
        await client.subscribe(9, "log")
        for other in others:
            other.crash()
        await cluster.until(lambda: not stream_on(node).leader)
        for subscription in range(3):
            await client.subscribe(subscription, "log")
        with pytest.raises(ConnectionLost, match="STREAM_NOT_AVAILABLE"):
            await client.subscribe(3, "log")
