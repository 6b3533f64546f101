"""A message wakes few of the consumers with shared prefetch, and still finds one that has room."""

from collections import Counter

import pytest

from broker.queues.fifo import operations as op
from broker.queues.fifo.machine import QueueMachine
from chaos.sim.clients import Consumer, Publisher
from chaos.sim.story import story
from tests.broker.queues.fifo.test_machine import Replicas, enqueue


def watched_by(count, version=2, nodes=("ann",)):
    replicas = Replicas()
    replicas.version = version
    for position, replicas.node in enumerate(nodes):
        for number in range(position * count, (position + 1) * count):
            replicas.apply(op.Subscribe(number, 0, False), op.Credit(number, 1, 100, at_once=True))
    return replicas


def told(notices):
    return [notice.holder for notice in notices if isinstance(notice, op.Available)]


def test_each_node_is_told_of_each_new_message_and_once_more_after_any_later_entry():
    replicas = watched_by(10, nodes=("ann", "bob"))
    assert told(replicas.apply(enqueue([1, 1]))) == [0, 1, 10, 11]
    replicas.restore_twin()
    assert told(replicas.apply(op.Cancel(10))) == [2, 12]
    assert told(replicas.apply(op.Credit(11, 2, 0, at_once=True))) == []
    assert told(replicas.apply(enqueue([1]))) == [3, 13]


def test_version_1_tells_every_watcher():
    assert told(watched_by(10, version=1).apply(enqueue([1]))) == [*range(10)]


async def crowd(client, count, shared, each=0):
    """Many consumers on one channel, whose deliveries go to one list."""
    consumer, channel = Consumer(client), client.channel
    await client.call(channel.basic_qos, prefetch_count=shared, global_qos=True)
    await client.call(channel.basic_qos, prefetch_count=each)
    for number in range(count):
        await client.call(channel.basic_consume, "q", consumer.on_message, consumer_tag=f"{number}")
    await client.pause(1)
    return consumer


@pytest.mark.parametrize("burst", [1, 3])
@story()
async def test_what_a_message_costs_the_queue_does_not_grow_with_the_consumers(
    cluster, monkeypatch, burst
):
    """A burst of three overfills the shared prefetch each time."""
    (node,) = await cluster.start(1)
    await node.declare("q")
    applied, apply = Counter(), QueueMachine.apply

    def count_and_apply(machine, context, operation):
        applied[type(operation)] += 1
        return apply(machine, context, operation)

    async with node.client() as client:
        consumer, publisher = await crowd(client, 200, shared=1), await Publisher.on(client)
        monkeypatch.setattr(QueueMachine, "apply", count_and_apply)
        for _ in range(10):
            publisher.send("q", *[b"m"] * burst)
            for _ in range(burst):
                await consumer.received(consumer.deliveries[-1].tag + 1 if consumer.bodies else 1)
                await client.pause(0.1)
                client.channel.basic_ack(consumer.deliveries[-1].tag)
            await client.pause(0.5)
    assert applied[op.Credit] <= 5 * 10 * burst


@pytest.mark.parametrize("limits", [{"shared": 5}, {"shared": 99, "each": 1}])
@pytest.mark.parametrize("other_node", [0, 1])
@story()
async def test_a_message_passes_the_consumers_that_are_full(cluster, limits, other_node):
    nodes = await cluster.start(3)
    await nodes[0].declare("q")
    async with nodes[0].client() as first, nodes[other_node].client() as second:
        full = await crowd(first, 5, **limits)
        for count in range(1, 6):
            await nodes[2].publish("q", b"kept")
            await full.received(count)
        free = await crowd(second, 1, shared=99)
        for count in range(1, 8):
            await nodes[2].publish("q", b"m")
            await free.received(count)


@story()
async def test_a_message_outlives_the_consumer_that_waited_for_it(cluster):
    (node,) = await cluster.start(1)
    await node.declare("q")
    async with node.client() as client:
        consumer = await crowd(client, 6, shared=1)
        await node.publish("q", b"first")
        await node.publish("q", b"second")
        await client.pause(1)
        for number in range(5):
            await client.call(client.channel.basic_cancel, f"{number}")
        await consumer.ack_all()
        await consumer.received(2)
