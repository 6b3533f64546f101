"""Commands about streams and super streams leave ordinary exchanges and queues alone."""

import pytest

from broker.protocols.stream import wire
from broker.protocols.stream.wire import CommandKey, OffsetType, ResponseCode
from chaos.sim.story import story
from tests.broker.protocols.stream.support import GROUP, locate, next_consumer_update
from tests.cluster.support import api, refused

ORDER = "x-stream-partition-order"
BIG = wire.text("big")


async def declare_by_hand(node, kind, arguments, orders):
    """The exchange `big`, with a stream bound for each of `orders`, and two ordinary queues."""
    queues = {f"big-{n}": ("stream", order) for n, order in enumerate(orders)}
    queues |= {"audit.classic": ("classic", None), "audit.quorum": ("quorum", -1)}
    async with node.client() as client:
        channel = client.channel
        await client.call(channel.exchange_declare, "big", kind, durable=True, arguments=arguments)
        for name, (queue_type, order) in queues.items():
            await node.declare(name, queue_type)
            table = {} if order is None else {ORDER: order}
            await client.call(channel.queue_bind, name, "big", "key", table)


async def names(node, what):
    listed = (await api(node, "GET", what)).body
    return [each["name"] for each in listed if each["name"].startswith(("big", "audit"))]


@pytest.mark.parametrize(
    ("kind", "arguments", "orders"),
    [
        ("fanout", {}, [None, None]),
        ("fanout", {}, [0, 1]),
        ("topic", {}, [None]),
        ("direct", {}, [None, None]),
        ("direct", {}, [0, None]),
        ("direct", {}, []),
        ("direct", {"x-super-stream": False}, [None]),
    ],
)
@story()
async def test_an_ordinary_exchange_is_not_deleted(cluster, kind, arguments, orders):
    (node,) = await cluster.start(1)
    await declare_by_hand(node, kind, arguments, orders)
    queues = await names(node, "queues")

    async with node.stream_client() as client:
        assert (
            await client.code_of(CommandKey.DELETE_SUPER_STREAM, BIG)
            is ResponseCode.PRECONDITION_FAILED
        )
    assert "is not a super stream" in await refused(node, "DELETE", "stream/super-streams/%2F/big")

    assert await names(node, "exchanges") == ["big"]
    assert await names(node, "queues") == queues and len(queues) == len(orders) + 2


@pytest.mark.parametrize(
    ("arguments", "orders"),
    [
        ({"x-super-stream": True}, [0, 1]),
        ({"x-super-stream": True}, [None, None]),
        ({"x-super-stream": True}, []),
        ({}, [0, 1]),
        ({}, ["0", "1"]),
    ],
)
@story()
async def test_a_super_stream_that_was_declared_over_amqp_is_deleted(cluster, arguments, orders):
    (node,) = await cluster.start(1)
    await declare_by_hand(node, "direct", arguments, orders)

    async with node.stream_client() as client:
        assert await client.code_of(CommandKey.DELETE_SUPER_STREAM, BIG) is ResponseCode.OK
        assert (
            await client.code_of(CommandKey.DELETE_SUPER_STREAM, BIG)
            is ResponseCode.STREAM_DOES_NOT_EXIST
        )

    assert await names(node, "exchanges") == []
    assert await names(node, "queues") == ["audit.classic", "audit.quorum"]


@story()
async def test_a_node_with_an_old_view_spares_a_stream_that_was_unbound(cluster):
    nodes = await cluster.start(3)
    await declare_by_hand(nodes[0], "direct", {"x-super-stream": True}, [0, 1])
    stale, other = nodes[2], nodes[0]
    async with stale.stream_client(stall_s=30) as client, other.client() as operator:
        cluster.isolate(stale)
        await operator.call(operator.channel.queue_unbind, "big-1", "big", "key", {ORDER: 1})
        cluster.heal()
        assert await client.code_of(CommandKey.DELETE_SUPER_STREAM, BIG) is ResponseCode.OK

    assert await names(other, "queues") == ["audit.classic", "audit.quorum", "big-1"]


@pytest.mark.parametrize("kind", ["direct", "fanout"])
@story()
async def test_partitions_and_routes_name_only_streams(cluster, kind):
    (node,) = await cluster.start(1)
    await declare_by_hand(node, kind, {}, [1, 0])
    await api(node, "POST", "bindings/%2F/e/big/e/amq.topic", routing_key="key")

    async with node.stream_client() as client:
        partitions = (await client.request(CommandKey.PARTITIONS, BIG)).texts()
        routes = (await client.request(CommandKey.ROUTE, wire.text("key"), BIG)).texts()

    assert (partitions, sorted(routes)) == (["big-1", "big-0"], ["big-0", "big-1"])


@story()
async def test_an_ordinary_queue_does_not_shift_the_partitions_of_a_group(cluster):
    (node,) = await cluster.start(1)
    await declare_by_hand(node, "direct", {}, [0, 1])
    group = {**GROUP, "super-stream": "big"}
    async with node.stream_client() as first, node.stream_client() as second:
        for number in (0, 1):
            await first.subscribe(number, f"big-{number}", OffsetType.FIRST, group)
            first.answer(await next_consumer_update(first))
        for number in (0, 1):
            await second.subscribe(number, f"big-{number}", OffsetType.FIRST, group)

        update = await next_consumer_update(first)

    assert (update.subscription, update.is_active) == (1, False)


@pytest.mark.parametrize("kind", ["classic", "quorum"])
@story()
async def test_an_ordinary_queue_is_no_stream_to_any_command(cluster, kind):
    (node,) = await cluster.start(1)
    await node.declare("jobs", kind)
    await node.publish("jobs", b"kept")
    jobs, name = wire.text("jobs"), wire.text("name")

    async with node.stream_client() as client:
        assert await locate(client, "jobs") == (ResponseCode.STREAM_DOES_NOT_EXIST, None, [])
        for command in [
            (CommandKey.DELETE, jobs),
            (CommandKey.DELETE_SUPER_STREAM, jobs),
            (CommandKey.PARTITIONS, jobs),
            (CommandKey.STREAM_STATS, jobs),
            (CommandKey.QUERY_OFFSET, name, jobs),
            (CommandKey.DECLARE_PUBLISHER, b"\0", name, jobs),
        ]:
            assert await client.code_of(*command) is ResponseCode.STREAM_DOES_NOT_EXIST, command
        assert (
            await client.code_of(CommandKey.CREATE, jobs, wire.table({}))
            is ResponseCode.PRECONDITION_FAILED
        )

    assert await node.drain("jobs") == [b"kept"]
