"""Producers and groups of consumers, while nodes come and go."""

import pytest
import trio

from broker.protocols.stream import wire
from broker.protocols.stream.wire import CommandKey, OffsetType, ResponseCode
from chaos.client import ConnectionLost
from chaos.sim.story import story
from tests.broker.protocols.stream.support import (
    GROUP,
    locate,
    next_consumer_update,
    numbered,
    read,
    send,
    with_stream,
    write,
)
from tests.cluster.support import api


async def leader_first(cluster, **settings):
    nodes = await with_stream(cluster, 3, **settings)
    leader = await cluster.leader("log")
    return leader, *[node for node in nodes if node is not leader]


@story()
async def test_publishers_hear_of_a_new_leader_once_all_is_confirmed_and_readers_go_on(cluster):
    old, one, two = await leader_first(cluster)
    async with one.stream_client() as first, two.stream_client() as second:
        async with one.stream_client() as reader:
            clients = {one: first, two: second}
            assert await locate(first) == (ResponseCode.OK, old.ip, sorted([one.ip, two.ip]))
            await reader.subscribe(0, "log")
            for client in clients.values():
                await client.declare_publisher(0, "log")
            old.crash()
            for client in clients.values():
                client.send(numbered(1))
                await client.pause(0)
            await reader.pause(2)
        assert first.confirmed == second.confirmed == [1]
        new = await cluster.leader("log")
        [follower] = [node for node in clients if node is not new]
        assert (clients[new].dropped, clients[follower].dropped) == ([], ["log"])
        assert await locate(first) == (ResponseCode.OK, new.ip, [follower.ip])
        assert (reader.dropped, len(reader.received)) == ([], 2)


@story()
async def test_deleting_a_stream_tells_its_clients_on_every_node(cluster):
    one, two, three = await leader_first(cluster)
    async with two.stream_client() as publisher, three.stream_client() as reader:
        await publisher.declare_publisher(0, "log")
        await reader.subscribe(0, "log")
        await one.delete("log")
        await reader.pause(1)
        assert publisher.dropped == reader.dropped == ["log"]
        assert await locate(reader) == (ResponseCode.STREAM_DOES_NOT_EXIST, None, [])


@story()
async def test_what_a_cut_off_node_still_holds_cannot_displace_its_producers_next_messages(cluster):
    leader, lost, _ = await leader_first(cluster, partition_handling="autoheal")
    async with lost.stream_client() as stranded:
        await stranded.declare_publisher(0, "log", "till")
        cluster.isolate(lost)
        stranded.send(numbered(1, 2, 3))
        await stranded.until(lambda: stranded.dropped, "the update")
    async with leader.stream_client() as client:
        await client.declare_publisher(0, "log", "till")
        cluster.heal()
        await client.pause(10)
        assert await client.query_sequence("till", "log") == 0 and not stranded.confirmed
        await send(client, numbered(2), 1)
    assert await read(leader) == {0: b"2"}


@story()
async def test_a_producer_whose_name_was_taken_over_is_told_to_declare_again(cluster):
    (node,) = await with_stream(cluster)
    async with node.stream_client() as older:
        await older.declare_publisher(0, "log", "till")
        await write(node, numbered(1), 1, "till")
        older.send(numbered(2))
        await older.until(lambda: older.dropped, "the update")
        assert not older.confirmed
        await older.declare_publisher(0, "log", "till")
        await send(older, numbered(2), 1)
    assert await read(node) == {0: b"1", 1: b"2"}


@pytest.mark.parametrize("fault", ["crash", "isolate"])
@story()
async def test_the_next_member_resumes_when_the_active_ones_node_is_lost(cluster, fault):
    leader, one, _ = await leader_first(cluster, partition_handling="autoheal")
    await write(leader, numbered(0, 1, 2), 3)
    async with one.stream_client() as waiting, leader.stream_client() as active:
        await active.subscribe(0, "log", OffsetType.FIRST, GROUP)
        await waiting.subscribe(0, "log", OffsetType.FIRST, GROUP)
        active.answer(await next_consumer_update(active))
        active.store_offset("billing", "log", 1)
        await active.pause(1)
        assert (len(active.received), len(waiting.inbox)) == (3, 0)
        leader.crash() if fault == "crash" else cluster.isolate(leader)
        update = await next_consumer_update(waiting)
        waiting.answer(update, await waiting.query_offset("billing", "log") + 1)
        await waiting.pause(5)
        assert [each.message for each in waiting.received] == [b"2"]
        assert active.dropped == ([] if fault == "crash" else ["log"])


@story()
async def test_a_partition_moves_only_after_its_member_has_yielded(cluster):
    one, two, _ = await cluster.start(3)
    assert (await api(one, "PUT", "stream/super-streams/%2F/big", partitions=2)).status == 204
    group = {**GROUP, "super-stream": "big"}
    async with one.stream_client() as first, two.stream_client() as second:
        for number in (0, 1):
            await first.subscribe(number, f"big-{number}", OffsetType.FIRST, group)
            first.answer(await next_consumer_update(first))
            await second.subscribe(number, f"big-{number}", OffsetType.FIRST, group)
        update = await next_consumer_update(first)
        await one.publish("big-1", b"meanwhile")
        await second.pause(5)
        assert update[1:] == (1, False) and not first.inbox and not second.inbox
        first.store_offset("billing", "big-1", 41)
        first.answer(update)
        await first.pause(0)
        assert (await next_consumer_update(second))[1:] == (1, True)
        assert await second.query_offset("billing", "big-1") == 41


@story()
async def test_a_member_that_never_answers_is_disconnected(cluster):
    (node,) = await with_stream(cluster)
    async with node.stream_client() as mute, node.stream_client(stall_s=70) as waiting:
        for client in (mute, waiting):
            await client.subscribe(0, "log", OffsetType.FIRST, GROUP)
        assert (await next_consumer_update(waiting)).is_active
        with pytest.raises(ConnectionLost, match="not answered in time"):
            await mute.pause(1)


@story()
async def test_a_super_stream_is_made_whole_or_not_at_all(cluster):
    (node,) = await cluster.start(1)
    await node.declare("big-b")
    path = "stream/super-streams/%2F/big"
    for status, body in [
        (409, {"binding-keys": "a, b"}),
        (400, {"binding-keys": "a,a"}),
        (400, {"binding-keys": "a", "partitions": 1}),
        (400, {"partitions": 2, "arguments": {"x-max-age": "soon"}}),
    ]:
        assert (await api(node, "PUT", path, **body)).status == status
    assert [queue["name"] for queue in (await api(node, "GET", "queues")).body] == ["big-b"]
    assert (await api(node, "PUT", path, partitions=11)).status == 204
    await api(node, "POST", "bindings/%2F/e/big/q/big-b", routing_key="audit")
    async with node.stream_client() as client:
        partitions = (await client.request(CommandKey.PARTITIONS, wire.text("big"))).texts()
        routed = (await client.request(CommandKey.ROUTE, wire.text("10"), wire.text("big"))).texts()
        await client.request(CommandKey.DELETE_SUPER_STREAM, wire.text("big"))
    assert (partitions[:11], routed) == ([f"big-{n}" for n in range(11)], ["big-10"])
    await trio.sleep(1)
    assert [queue["name"] for queue in (await api(node, "GET", "queues")).body] == ["big-b"]


@pytest.mark.parametrize("name", ["leveret-move/7.1000", "leveret-replay/7.1000"])
@story()
async def test_no_client_can_take_the_name_of_a_move(cluster, name):
    (node,) = await with_stream(cluster)
    async with node.stream_client() as client:
        fields = bytes([0]), wire.text(name), wire.text("log")
        code = await client.code_of(CommandKey.DECLARE_PUBLISHER, *fields)
        assert code == ResponseCode.PRECONDITION_FAILED
