"""What delivering and settling cost a node grows with the work, and is spread over turns."""

from contextlib import asynccontextmanager
from unittest.mock import Mock

import pytest
import trio
import trio.testing
from pika import BasicProperties

from broker.core.counters import DeliveryCounts
from broker.core.deliveries import DeliveryTracker
from broker.core.guard import unguarded
from broker.core.memory import MemoryBudget
from broker.core.unacked import BLOCK_RANGES, DeliveryRange
from broker.model.errors import MemoryLimitError
from broker.model.message import Outcome
from broker.timers import Timers
from chaos.sim.clients import Consumer
from chaos.sim.story import story
from raft.notices import NoticeDispatcher
from raft.scheduler import BatchScheduler
from storage.limits import MIB
from tests.work import LINES_PER_SLICE, counting_lines, measuring_turns


@story()
async def test_a_shared_prefetch_does_not_make_each_message_cost_every_consumer(cluster):
    async def lines_with(count):
        await node.declare(queue := f"q{count}", "classic")
        async with node.client() as client:
            consumer, channel = Consumer(client), client.channel
            await client.call(channel.basic_qos, prefetch_count=10, global_qos=True)
            for tag in range(count):
                await client.call(
                    channel.basic_consume, queue, consumer.on_message, consumer_tag=f"{tag}"
                )
            await client.pause(1)
            with counting_lines() as work:
                for tag in range(1, 21):
                    channel.basic_publish("", queue, b"x")
                    await consumer.received(tag)
                    channel.basic_ack(tag)
            return work.lines

    (node,) = await cluster.start(1)
    assert await lines_with(400) < 1.2 * await lines_with(40)


@story()
async def test_consumers_take_turns_at_a_shared_prefetch(cluster):
    (node,) = await cluster.start(1)
    async with node.client() as client:
        consumer = Consumer(client)
        await client.call(client.channel.basic_qos, prefetch_count=1, global_qos=True)
        for queue in "abc":
            await node.declare(queue)
            await node.publish(queue, *[queue.encode()] * 5)
            await client.call(
                client.channel.basic_consume, queue, consumer.on_message, consumer_tag=queue
            )
        for count in range(1, 15):
            await consumer.received(count)
            await consumer.ack_all()
    assert all(len({*consumer.bodies[at : at + 3]}) == 3 for at in range(2, 11))


class Get:
    """The holder and the recipient of one fetched message."""

    def __init__(self, events, timeout_s):
        self.events, self.timeout_s = events, timeout_s
        self.counts = DeliveryCounts()

    def settle(self, outcome, ranges):
        self.events += [outcome] * len(ranges)

    def release(self, on_done):
        self.events.append("released")
        on_done(None)


@asynccontextmanager
async def tracker_with_gets(count, timeout_s=1000):
    async with trio.open_nursery() as nursery:
        nursery.start_soon((scheduler := BatchScheduler()).run)
        nursery.start_soon((timers := Timers()).run)
        memory, events = MemoryBudget(MIB, MIB, lambda: 0), []
        memory.transactions.limit_bytes = MIB
        log = type("Log", (), {"warning": lambda *_, **__: events.append("timed out")})()
        tracker = DeliveryTracker(
            Mock(), Mock(), unguarded, Mock(), scheduler, timers, memory, log, {}
        )
        for tag in range(1, count + 1):
            get = Get(events, timeout_s)
            tracker.add_unacked(DeliveryRange(tag, 1, tag, get, False, get, trio.current_time()))
        yield tracker, events, memory.transactions
        nursery.cancel_scope.cancel()


ACTIONS = {
    Outcome.RETURN: DeliveryTracker.requeue_all,
    "released": DeliveryTracker.release_all,
    "timed out": lambda tracker: None,
}


@pytest.mark.parametrize("event", ACTIONS)
def test_giving_many_deliveries_back_is_linear_and_takes_short_turns(event):
    async def measure(count):
        async with tracker_with_gets(count, 1 if event == "timed out" else 1000) as parts:
            tracker, events, _ = parts
            with measuring_turns() as work:
                ACTIONS[event](tracker)
                await trio.sleep(1.5)
            assert events == [event] * count
            return work

    few, many = (
        trio.run(measure, count, clock=trio.testing.MockClock(0, 0)) for count in (5000, 50_000)
    )
    assert many.lines < 11 * few.lines and many.longest_turn < 3 * LINES_PER_SLICE


async def test_acknowledgements_that_wait_for_a_turn_come_before_a_release():
    async with tracker_with_gets(10_000) as (tracker, events, _):
        tracker.settle(Outcome.DONE, 9999, multiple=True)
        assert len(events) < 9999
        tracker.release_all()
        assert events == [Outcome.DONE] * 9999 + ["released"]


async def test_acknowledging_out_of_order_never_moves_many_ranges():
    async with tracker_with_gets(0) as (tracker, events, _):
        tracker.add_unacked(DeliveryRange(1, 10_000, 1, Get(events, 1), True, None, 0))
        tracker.acknowledge_each([*range(10_000, 0, -2)])
        assert [each.first_tag for each in tracker.unacked] == [*range(1, 10_000, 2)]
        assert max(map(len, tracker.unacked._blocks)) <= BLOCK_RANGES


async def test_a_transaction_with_too_many_settlements_is_refused_and_loses_none():
    async with tracker_with_gets(10_000) as (tracker, events, share):
        tracker.begin_transactions()
        with pytest.raises(MemoryLimitError, match="'transactions' share"):
            tracker.acknowledge_each([*range(1, 10_001)])
        for released in tracker.release_all():
            await released.wait()
        assert events == ["released"] * 10_000 and share.used_bytes == 0


@pytest.mark.parametrize("has_replica", [True, False])
@story()
async def test_serving_many_notices_takes_short_turns(cluster, monkeypatch, has_replica):
    """Each message has an expiration of its own, and so becomes a notice of its own."""
    home, away = await cluster.start(2)
    await home.declare("q", "classic")
    async with home.client() as client:
        for number in range(1500):
            properties = BasicProperties(expiration=str(600_000 + number))
            client.channel.basic_publish("", "q", b"x", properties)
        await client.pause(1)
    serve, longest = NoticeDispatcher.serve, [0]

    def serve_and_measure(dispatcher, leadership):
        before = work.lines
        serve(dispatcher, leadership)
        longest[0] = max(longest[0], work.lines - before)

    async with (home if has_replica else away).client() as client:
        with measuring_turns() as work, monkeypatch.context() as patch:
            patch.setattr(NoticeDispatcher, "serve", serve_and_measure)
            consumer = await Consumer.on(client, "q")
            await consumer.received(1500)
    assert longest[0] < 0.6 * LINES_PER_SLICE
