"""Messages are read when their socket has room, and none is lost or stuck while it waits."""

import errno
from contextlib import asynccontextmanager

import pytest
import trio
from pika import BasicProperties

from broker.core.memory import SMALLEST_BUDGET_BYTES, STALL_S, Reservation
from broker.queues.fifo.delivery_bodies import DeliveryBodies
from broker.queues.fifo.subscription import CANCEL_WAIT_S
from chaos.sim.clients import Consumer
from chaos.sim.story import story
from storage.limits import KIB, MIB
from tests.sim.support import SMALL, checkpoint, figures, numbered, rot

BODIES = numbered(60, 100 * KIB)


async def start(cluster, count, kind="quorum", bodies=BODIES, **settings):
    """Nodes with the least memory. The queue's leader is first, and those with a replica next."""
    nodes = cluster.plan(count, **settings)
    for node in nodes:
        node.memory_limit_bytes = SMALLEST_BUDGET_BYTES
        node.start()
    await cluster.ready(*nodes)
    await trio.sleep(2)
    await nodes[0].declare("q", kind)
    for at in range(0, len(bodies), 10):
        await nodes[0].publish("q", *bodies[at : at + 10])
    leader, replicas = await cluster.leader("q"), cluster.replicas("q")
    return sorted(nodes, key=lambda node: (node is not leader, node not in replicas))


async def open_channels(client, count):
    channels = [client.channel.connection.channel() for _ in range(count)]
    await client.until(lambda: all(channel.is_open for channel in channels), "channels")
    return channels


@pytest.fixture
def reads(monkeypatch):
    """The size of each delivery that a node has read for a client, its own or another node's."""
    sizes, read = [], DeliveryBodies.read

    def read_and_count(bodies, request):
        if messages := read(bodies, request):
            sizes.append(sum(len(body) for _, _, body in messages))
        return messages

    monkeypatch.setattr(DeliveryBodies, "read", read_and_count)
    return sizes


@asynccontextmanager
async def stalled_consumer(node, **options):
    """Most of the messages are checked out and wait. The client reads again after the block."""
    node.parts.delivery_bodies.most_kept_bytes = 0
    async with node.client() as client:
        consumer = Consumer(client)
        with client.not_reading():
            client.channel.basic_consume("q", consumer.on_message, consumer_tag="q", **options)
            await client.pause(1)
            yield client, consumer
        await client.until(lambda: len(set(consumer.bodies)) == len(BODIES), "all messages")


@pytest.mark.parametrize("has_replica", [True, False])
@story()
async def test_consumers_on_an_unread_connection_stay_within_memory(cluster, reads, has_replica):
    bodies = numbered(240, 100 * KIB)
    node = (await start(cluster, 2, "classic", bodies))[0 if has_replica else 1]
    async with node.client() as client:
        consumer, channels = Consumer(client), await open_channels(client, 20)
        for channel in channels:
            await client.call(channel.basic_qos, prefetch_count=12)
        with client.not_reading():
            for channel in channels:
                channel.basic_consume("q", consumer.on_message, consumer_tag="q")
            await client.pause(3)
            assert figures(cluster, "q")["messages_unacknowledged"] == len(bodies)
            assert sum(reads) < 3 * MIB and node.parts.memory.output.used_bytes < 3 * MIB
            assert node.parts.delivery_bodies.kept_bytes <= (0 if has_replica else 8 * MIB)
        await consumer.received(len(bodies))
    assert sorted(consumer.bodies) == sorted(bodies)
    assert not any(each.redelivered for each in consumer.deliveries)
    await trio.sleep(1)
    assert node.parts.memory.output.used_bytes == node.parts.delivery_bodies.kept_bytes == 0


@pytest.mark.parametrize("has_replica", [True, False])
@story()
async def test_gets_on_many_channels_of_an_unread_connection_wait_too(cluster, reads, has_replica):
    node = (await start(cluster, 2, "classic"))[0 if has_replica else 1]
    node.parts.delivery_bodies.most_kept_bytes = 0
    async with node.client() as client:
        consumer, channels = Consumer(client), await open_channels(client, len(BODIES))
        with client.not_reading():
            for channel in channels:
                channel.basic_get("q", consumer.on_message, auto_ack=True)
            await client.pause(3)
            assert sum(reads) < 2 * MIB and node.parts.memory.output.used_bytes < 2 * MIB
        await consumer.received(len(BODIES))
    assert sorted(consumer.bodies) == sorted(BODIES)


@story()
async def test_a_consumer_without_acks_loses_only_what_was_written_to_its_socket(cluster):
    (node,) = await start(cluster, 1)
    async with node.client() as client:
        with client.not_reading():
            client.channel.basic_consume("q", Consumer(client).on_message, True, consumer_tag="q")
            await client.pause(1)
            assert figures(cluster, "q")["messages_unacknowledged"] > 10
    await trio.sleep(1)
    left = await node.drain("q")
    assert len(left) > 30 and left == BODIES[-len(left) :]


@pytest.mark.parametrize("fault", ["leader crashes", "replica moves", "no descriptors", "damage"])
@story(errors=["replica stopped", "damaged"])
async def test_what_waits_arrives_once_and_in_order_whatever_its_replica_suffers(
    cluster, monkeypatch, fault
):
    def refuse(path, *, writable=False):
        raise OSError(errno.EMFILE, "Too many open files")

    cluster.limits = SMALL
    leader, node, other, spare = await start(cluster, 4)
    await checkpoint(node)
    async with stalled_consumer(node) as (client, consumer):
        if fault == "leader crashes":
            leader.crash()
        elif fault == "replica moves":
            cluster.move("q", [leader, other, spare], 3)
            await cluster.until(lambda: node not in cluster.replicas("q"))
        elif fault == "no descriptors":
            monkeypatch.setattr(node.disk, "open", refuse)
        else:
            rot(node, b"message 35;", ".segment")
        await client.pause(1)
    assert consumer.bodies == BODIES
    assert not any(each.redelivered for each in consumer.deliveries)
    assert bool(cluster.timeline.find("replica stopped")) == (fault == "damage")


@story()
async def test_what_waits_is_not_sent_once_the_queue_has_taken_it_back(cluster):
    *_, node = await start(cluster, 4, partition_handling="autoheal")
    async with stalled_consumer(node) as (client, consumer):
        cluster.isolate(node)
        await cluster.until(lambda: not figures(cluster, "q")["messages_unacknowledged"])
        cluster.heal()
        await client.pause(3)
    assert len(consumer.bodies) < len(BODIES) + 25


@pytest.mark.parametrize("stall_s", [1, CANCEL_WAIT_S + 1])
@story()
async def test_a_cancel_delivers_or_returns_what_waits(cluster, stall_s):
    (node,) = await start(cluster, 1)
    async with node.client() as client:
        consumer, answers = await Consumer.on(client, "q", auto_ack=True), []
        # pika would drop what arrives for a consumer that it is cancelling.
        client.channel._on_deliver = lambda frame, _, body: consumer.on_message(
            None, frame.method, None, body
        )
        with client.not_reading():
            await client.pause(1)
            client.channel.basic_cancel("q", lambda _: answers.append(len(consumer.bodies)))
            await client.pause(stall_s)
        await client.until(lambda: answers, "cancel-ok")
        await client.pause(1)
        assert figures(cluster, "q")["messages_unacknowledged"] == 0
        assert answers == [len(consumer.bodies)] and (answers[0] > 35) == (stall_s == 1)
        assert consumer.bodies + await node.drain("q") == BODIES


@story()
async def test_what_waits_for_longer_than_the_consumer_timeout_goes_back(cluster):
    (node,) = await start(cluster, 1)
    async with stalled_consumer(node, auto_ack=True, arguments={"x-consumer-timeout": 3000}):
        assert figures(cluster, "q")["messages_unacknowledged"] > 10
        await trio.sleep(8)
        assert figures(cluster, "q")["messages_unacknowledged"] == 0


@story()
async def test_a_full_share_lets_small_messages_through_and_not_a_large_one_among_them(cluster):
    bodies = [*numbered(500, 100), bytes(500 * KIB)]
    (node,) = await start(cluster, 1, bodies=[])
    share = node.parts.memory.output
    (others := Reservation(share)).force(share.limit_bytes)
    async with node.client() as client:
        for body in bodies:
            client.channel.basic_publish("", "q", body)
        await client.pause(1)
        consumer = await Consumer.on(client, "q")
        await client.pause(2)
        assert consumer.bodies == bodies[:-1]
        others.release()
        await consumer.received(len(bodies))


@story()
async def test_a_client_that_reads_nothing_is_closed_when_another_needs_its_memory(cluster):
    (node,) = await start(cluster, 1, bodies=[])
    node.parts.memory.output.limit_bytes = 4 * MIB
    await node.publish("q", body := bytes(3 * MIB))
    await node.publish("q", body)
    async with node.client() as stalled, node.client(stall_s=3 * STALL_S) as client:
        stalled.channel.connection._heartbeat_checker.stop()
        await stalled.call(stalled.channel.basic_qos, prefetch_count=1)
        with stalled.not_reading():
            stalled.channel.basic_consume("q", Consumer(stalled).on_message, consumer_tag="q")
            await stalled.pause(1)
            consumer = await Consumer.on(client, "q")
            await consumer.received(2)
    assert consumer.bodies == [body, body] and cluster.timeline.find("stopped reading")


@pytest.mark.parametrize("has_replica", [True, False])
@story()
async def test_before_the_upgrade_nothing_is_fetched_and_nothing_is_lost(cluster, has_replica):
    leader, node, other, spare = await start(cluster, 4)
    for each in cluster.nodes:
        each.parts.cluster.raft.leader_router.version = 1
        each.parts.cluster.raft.leader_router.use_version = lambda version: None
        del each.parts.cluster.messenger._procedures["read-bodies"]
    async with stalled_consumer(node if has_replica else spare) as (_, consumer):
        if has_replica:
            cluster.move("q", [leader, other, spare], 3)
            await cluster.until(lambda: node not in cluster.replicas("q"))
    assert sorted(consumer.bodies) == sorted(BODIES)
    assert any(each.redelivered for each in consumer.deliveries) == has_replica


@story()
async def test_returns_that_nobody_reads_stay_within_the_output_share(cluster):
    async def publish_unroutable(task_status):
        async with node.client() as client:
            with client.not_reading():
                client.channel.basic_publish("", "nowhere", bytes(MIB), mandatory=True)
                await client.pause(0.2)
                task_status.started()
                await client.pause(5)

    (node,) = await start(cluster, 1, bodies=[])
    node.parts.memory.output.limit_bytes = 2 * MIB
    async with trio.open_nursery() as nursery:
        for _ in range(8):
            await nursery.start(publish_unroutable)
        assert 2 * MIB < node.parts.memory.output.used_bytes < 4 * MIB


@story()
async def test_direct_replies_to_a_client_that_does_not_read_stay_within_the_share(cluster):
    (node,) = await start(cluster, 1, bodies=[])
    async with node.client() as caller:
        await Consumer.on(caller, "amq.rabbitmq.reply-to", auto_ack=True)
        caller.channel.basic_publish(
            "", "q", b"", BasicProperties(reply_to="amq.rabbitmq.reply-to")
        )
        await caller.pause(1)
        async with node.client() as responder:
            await (requests := await Consumer.on(responder, "q")).received(1)
        with caller.not_reading():
            for _ in range(10):
                await node.publish(requests.deliveries[0].properties.reply_to, bytes(MIB))
            assert 3 * MIB < node.parts.memory.output.used_bytes < 6 * MIB


@story()
async def test_shared_prefetch_writes_nothing_to_the_log_while_deliveries_wait(cluster):
    (node,) = await start(cluster, 1)
    share, log = node.parts.memory.output, cluster.replicas("q")[node].log
    (others := Reservation(share)).force(share.limit_bytes)
    async with node.client() as client:
        await client.call(client.channel.basic_qos, prefetch_count=100, global_qos=True)
        consumer = await Consumer.on(client, "q")
        await client.pause(0.2)
        last_index = log.last_index
        await client.pause(0.5)
        assert log.last_index == last_index and not consumer.bodies
        others.release()
        await consumer.received(len(BODIES))
    assert consumer.bodies == BODIES
