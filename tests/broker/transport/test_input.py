"""Half-received messages and open transactions stay within their shares, and can finish."""

import gc
import weakref
from contextlib import AsyncExitStack

import pytest
import trio

from broker.core.memory import CHANNEL_COST_BYTES, CONSUMER_COST_BYTES, STALL_S, Reservation
from broker.transport.input import READ_BYTES
from chaos.client import ConnectionLost
from chaos.sim.clients import Consumer, Publisher
from chaos.sim.story import story
from storage.limits import KIB, MIB
from tests.broker.small_nodes import peak_of, start_small


async def half_sent(stack, node, size_bytes, missing_bytes=1000):
    """A publisher that has sent all but the end of a message, and a function that sends the end."""
    client = await stack.enter_async_context(node.client(stall_s=60))
    publisher, connection = await Publisher.on(client), client._connection
    publisher.send("q", bytes(size_bytes))
    frames, connection._output = b"".join(connection._output), []
    connection._writer.send(frames[:-missing_bytes])
    await client.pause(0.01)
    return publisher, lambda: connection._writer.send(frames[-missing_bytes:])


def half_received_bytes(node):
    return sum(each._scanner.held_bytes for each in node.parts.clients)


@story()
async def test_large_messages_that_arrive_side_by_side_take_turns(cluster, monkeypatch):
    (node,) = await start_small(cluster, monkeypatch)
    await node.declare("q")
    async with AsyncExitStack() as stack:
        with peak_of(lambda: half_received_bytes(node)) as peak:
            senders = [await half_sent(stack, node, 3 * MIB) for _ in range(5)]
            await node.publish("q", bytes(100), bytes(100 * KIB))  # These do not wait behind them.
            for _, finish in senders:
                finish()
            for publisher, _ in senders:
                await publisher.confirmed()
    assert 3 * MIB - READ_BYTES < peak[0] < 3 * MIB + 5 * READ_BYTES
    assert not cluster.timeline.find("publishers are blocked")


@story()
async def test_what_is_half_received_raises_no_alarm(cluster, monkeypatch):
    (node,) = await start_small(cluster, monkeypatch)
    await node.declare("q")
    async with AsyncExitStack() as stack:
        publisher, finish = await half_sent(stack, node, 3 * MIB)
        node.memory_used_bytes = node.memory_limit_bytes + 2 * MIB
        await publisher._client.pause(1)
        assert not node.parts.flow.alarms
        finish()
        await publisher.confirmed()


@story()
async def test_a_stalled_sender_is_closed_only_once_another_needs_its_memory(cluster, monkeypatch):
    (node,) = await start_small(cluster, monkeypatch)
    await node.declare("q")
    async with AsyncExitStack() as stack:
        stalled, _ = await half_sent(stack, node, 3 * MIB)
        await stalled._client.pause(STALL_S * 2.5)
        await node.publish("q", bytes(3 * MIB))
        with pytest.raises(ConnectionLost, match=r"506 .*'large_input' share .*memory-limit-bytes"):
            await stalled._client.pause(1)


@story()
async def test_blocked_publishers_are_read_from_in_small_pieces(cluster, monkeypatch):
    (node,) = await start_small(cluster, monkeypatch)
    await node.declare("q")
    node.memory_used_bytes = 1 << 40
    async with AsyncExitStack() as stack:
        clients = [await stack.enter_async_context(node.client()) for _ in range(30)]
        publishers = [await Publisher.on(client) for client in clients]
        await clients[0].pause(1)
        for client, publisher in zip(clients, publishers, strict=True):
            publisher.send("q", *[bytes(2 * KIB)] * 100)
            await client.pause(0.01)
        read_bytes = sum(each.client.received_bytes for each in node.parts.clients)
        assert read_bytes < node.parts.memory.small_input.limit_bytes + 30 * 8 * KIB
        node.memory_used_bytes = 0
        for publisher in publishers:
            await publisher.confirmed()


@story()
async def test_a_message_that_can_never_fit_is_refused_with_the_limits_name(cluster, monkeypatch):
    (node,) = await start_small(cluster, monkeypatch)
    await node.declare("q")
    await node.publish("q", bytes(4 * MIB))
    with pytest.raises(ConnectionLost, match=r"406 .*4194304, .*eighth of --memory-limit-bytes"):
        await node.publish("q", bytes(4 * MIB + 1))


async def stage(client, *bodies):
    await client.call(client.channel.tx_select)
    for body in bodies:
        client.channel.basic_publish("", "q", body)
    await client.call(client.channel.basic_qos)


@story()
async def test_an_open_transaction_does_not_block_its_own_commit(cluster, monkeypatch):
    (node,) = await start_small(cluster, monkeypatch)
    await node.declare("q")
    async with node.client() as client:
        await stage(client, *[bytes(MIB)] * 3)
        node.memory_used_bytes = node.memory_limit_bytes + 2 * MIB
        await client.pause(1)
        await stage(client, b"last")
        await client.call(client.channel.tx_commit)
    assert len(await node.drain("q")) == 4


@story()
async def test_transactions_beyond_their_share_are_refused_and_free_it(cluster, monkeypatch):
    (node,) = await start_small(cluster, monkeypatch)
    await node.declare("q")
    share = node.parts.memory.transactions
    async with node.client() as greedy, node.client() as first, node.client() as second:
        with pytest.raises(ConnectionLost, match=r"406 .*may take at most .*'transactions' share"):
            await stage(greedy, *[bytes(MIB)] * 5)
        await stage(first, *[bytes(MIB)] * 4)
        with pytest.raises(ConnectionLost, match=r"406 .*too many transactions are open"):
            await stage(second, *[bytes(MIB)] * 3)
        assert 4 * MIB < share.used_bytes < 5 * MIB
    await node.publish("q", b"only")
    assert share.used_bytes == 0 and await node.drain("q") == [b"only"]


@story()
async def test_a_node_that_is_nearly_full_takes_nothing_new_and_serves_the_rest(cluster):
    (node,) = cluster.plan(1)
    node.memory_limit_bytes, node.machine_memory_bytes = 153 * MIB, 256 * MIB
    node.start()
    await cluster.ready()
    await node.declare("q")
    await node.publish("q", b"kept")
    requests = {
        "queues": lambda c: c.call(c.channel.queue_declare, "new"),
        "exchanges": lambda c: c.call(c.channel.exchange_declare, "new"),
        "bindings": lambda c: c.call(c.channel.queue_bind, "q", "amq.direct"),
        "consumers": lambda c: c.call(c.channel.basic_consume, "q", print),
        "channels": lambda c: c._open(),
    }
    async with AsyncExitStack() as stack:
        old, *clients = [await stack.enter_async_context(node.client()) for _ in range(6)]
        node.memory_used_bytes = 210 * MIB
        await old.pause(1)
        for client, (things, request) in zip(clients, requests.items(), strict=True):
            with pytest.raises(ConnectionLost, match=f"506 .*takes no more {things}"):
                await request(client)
        with pytest.raises(ConnectionLost):
            await node.declare("q")
        assert cluster.timeline.find("give the node more memory")
        assert await old.get("q", lambda *_: None)
        node.memory_used_bytes = 100 * MIB
        await old.pause(1)
        await node.declare("new")


@story()
async def test_channels_and_consumers_beyond_their_share_are_refused(cluster):
    (node,) = await cluster.start(1)
    await node.declare("q")
    share = node.parts.memory.channels
    share.limit_bytes = 2 * CHANNEL_COST_BYTES + 2 * CONSUMER_COST_BYTES
    async with node.client() as first, node.client() as second:
        await Consumer.on(first, "q")
        await Consumer.on(first, "q", consumer_tag="another")
        await first.call(first.channel.basic_cancel, "another")
        await Consumer.on(first, "q", consumer_tag="in its place")
        async with node.client() as newcomer:  # A first channel and consumer always fit.
            await Consumer.on(newcomer, "q")
            with pytest.raises(ConnectionLost, match=r"506 .*no more channels.*'channels' share"):
                await second._open()
            with pytest.raises(ConnectionLost, match=r"506 .*no more consumers.*'channels' share"):
                await Consumer.on(newcomer, "q", consumer_tag="another")
    await node.publish("q", b"after")
    await trio.sleep(1)
    assert share.used_bytes == 0


@story()
async def test_closed_channels_and_deleted_replicas_need_no_garbage_collection(cluster):
    (node,) = await cluster.start(1)
    await node.declare("q")
    gc.disable()
    try:
        async with node.client() as client:
            [connection] = node.parts.clients
            tracker = weakref.ref(connection.channels[1].core.deliveries)
            replica = weakref.ref(cluster.replicas("q")[node])
            await client.call(client.channel.queue_delete, "q")
        await trio.sleep(15)
        assert (tracker(), replica()) == (None, None)
    finally:
        gc.enable()


@story()
async def test_a_backlog_that_has_been_worked_off_neither_waits_for_memory_nor_keeps_it(
    cluster, monkeypatch
):
    (node,) = await start_small(cluster, monkeypatch)
    await node.declare("q")
    share = node.parts.memory.large_input
    (others := Reservation(share)).force(share.limit_bytes)
    async with node.client() as client:
        publisher = await Publisher.on(client)
        node.hang_disk()
        client.channel.queue_purge("q")  # The publishes wait behind it.
        publisher.send("q", *[bytes(100 * KIB)] * 20)
        await client.pause(2)
        node.release_disk()
        await client.pause(2)
        assert not publisher.unanswered
        others.release()
        assert share.used_bytes == 0


@story()
async def test_a_consumer_without_a_prefetch_gets_no_more_than_the_node_can_track(
    cluster, monkeypatch
):
    monkeypatch.setattr("broker.queues.fifo.subscription.WINDOW_MESSAGES", 20)
    (node,) = await cluster.start(1)
    node.parts.memory.most_unacked_ranges = 100
    await node.declare("q")
    async with node.client() as client:
        publisher = await Publisher.on(client)
        for number in range(200):  # Each is a run of its own.
            publisher.send("q", b"", expiration=f"{9**9 + number}")
        await publisher.confirmed()
        consumer = await Consumer.on(client, "q")
        await client.pause(5)
        assert 100 < len(consumer.deliveries) <= 120
        await consumer.ack_all()
        await consumer.received(200)
