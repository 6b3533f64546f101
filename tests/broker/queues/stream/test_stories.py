"""Streams on simulated clusters."""

import pytest
import trio
from msgspec.structs import replace

from broker.queues.stream import compaction
from chaos.client import ConnectionLost
from chaos.sim.clients import Consumer, Publisher
from chaos.sim.cluster import DATA_DIR
from chaos.sim.story import story
from tests.broker.queues.stream.support import (
    FIRST,
    SMALL_STORE,
    TRACKED,
    bodies,
    figures,
    offsets,
    read,
    stream_on,
)


@story()
async def test_a_reader_follows_while_its_replica_goes_and_comes_back(cluster):
    n1, n2, n3 = await cluster.start()
    await n1.declare("log", "stream")
    async with n3.client() as client:
        consumer = await Consumer.on(client, "log", 100, arguments=FIRST)
        for number, nodes in enumerate([(n1, n2), (n1,), (n2, n3), (n1, n2)]):
            cluster.move("log", nodes, len(nodes))
            await cluster.until(lambda nodes=nodes: tuple(cluster.replicas("log")) == nodes)
            await n1.publish("log", *bodies([number]))
            with trio.fail_after(2):
                await consumer.received(number + 1)
    assert consumer.bodies == bodies(range(4))


@story()
async def test_a_node_without_a_replica_seeks_past_many_small_entries(cluster):
    await cluster.start(2)
    await cluster["n1"].declare("log", "stream", initial_cluster_size=1)
    [home] = cluster.replicas("log")
    async with home.client() as client:
        publisher = await Publisher.on(client)
        for body in bodies(range(400)):
            publisher.send("log", body)
            await publisher.confirmed()
    [away] = cluster.others(home)
    assert await read(away, 2, {"x-stream-offset": 398}) == [398, 399]
    browsed = await stream_on(away).browse(-5, count=3, max_bytes=1000)
    assert [(at, int(body)) for at, (_, _, body) in browsed] == [(n, n) for n in (395, 396, 397)]
    assert len(await stream_on(away).browse(0, count=1000, max_bytes=1 << 20)) == 400
    assert len(await stream_on(away).browse(0, count=1000, max_bytes=1)) == 1


@story()
async def test_a_cut_off_node_replays_what_it_has_but_guesses_no_start(cluster):
    n1, _, n3 = await cluster.start(each=[{"zone": zone} for zone in "aab"])  # It does not pause.
    await n1.declare("log", "stream")
    await n1.publish("log", *bodies(range(3)))
    await trio.sleep(1)
    cluster.isolate(n3)
    await trio.sleep(5)
    await n1.publish("log", *bodies(range(3, 6)))
    assert await read(n3, 3) == [0, 1, 2]
    with pytest.raises(ConnectionLost, match="no quorum on this side"):
        await read(n3, 1, {"x-stream-offset": 5})

    cluster.heal()
    await cluster.until(lambda: n3.parts.cluster.groups.leader_of(cluster.group_id("log")))
    assert await read(n3, 1, {"x-stream-offset": 5}) == [5]


@story()
async def test_age_empties_an_idle_stream_and_its_disk_but_not_at_a_restart(cluster):
    cluster.limits = SMALL_STORE
    nodes = await cluster.start()
    await nodes[0].declare("log", "stream", max_age="1m", stream_max_segment_size_bytes=10_000)
    for first in range(0, 500, 20):
        await nodes[0].publish("log", *bodies(range(first, first + 20), 1000))
    for node in nodes:
        node.cut_power()
        node.start()
    await cluster.ready()
    assert await read(nodes[1], 1) == [0]
    await trio.sleep(80)
    starts = {(await read(node, 1))[0] for node in nodes}
    assert starts == {figures(cluster)["active_segment_offset"]}
    assert max(node.disk.used_bytes for node in nodes) < 150_000


@story()
async def test_compaction_gives_disk_back_on_every_replica(cluster, monkeypatch):
    monkeypatch.setattr(compaction, "MAX_KEYS", 3)  # Many passes for each round.
    cluster.limits = SMALL_STORE
    nodes = await cluster.start()
    arguments = {"stream_compaction_key": "key", "stream_max_segment_size_bytes": 10_000}
    await nodes[0].declare("log", "stream", **arguments)
    async with nodes[0].client() as client:
        publisher = await Publisher.on(client)
        for number in range(800):
            publisher.send("log", *bodies([number], 1000), headers={"key": number % 10})
            if number % 8 == 7:
                await publisher.confirmed()
    await trio.sleep(30)
    survivors = list(range(figures(cluster)["active_segment_offset"] - 10, 800))
    for node in nodes:
        assert node.disk.used_bytes < 150_000
        node.cut_power()
        node.start()
    await cluster.ready()
    for node in nodes:
        assert await read(node, len(survivors)) == survivors


@story(errors=["damaged"])
async def test_a_reader_that_meets_damage_carries_on_from_a_peer(cluster):
    cluster.limits = SMALL_STORE
    n1, _, n3 = await cluster.start()
    await n1.declare("log", "stream")
    for first in range(0, 200, 20):
        await n1.publish("log", *bodies(range(first, first + 20), 1000))
    await trio.sleep(10)
    segments = {p: size for p, size in n3.disk.files(DATA_DIR).items() if p.suffix == ".segment"}
    n3.disk.flip_bit(max(segments, key=segments.get), 10_000)
    assert await read(n3, 200) == list(range(200))
    assert cluster.timeline.find("damaged")


@story()
async def test_a_position_never_passes_an_unacknowledged_or_requeued_message(cluster):
    n1, n2, n3 = await cluster.start()
    await n1.declare("log", "stream")
    await n1.publish("log", *bodies(range(6)))
    async with n1.client() as client:
        consumer = await Consumer.on(client, "log", 10, arguments=TRACKED)
        await consumer.received(6)
        client.channel.basic_ack(1)
        client.channel.basic_reject(2, requeue=False)
        client.channel.basic_ack(6)
        await client.pause(1)
        assert await read(n2, 1, TRACKED) == [2]
        client.channel.basic_ack(3)
        client.channel.basic_nack(4, requeue=True)
        client.channel.basic_ack(5)
        await client.pause(1)
        assert offsets(consumer) == list(range(6))
        n1.crash()
    assert await read(n3, 1, TRACKED) == [3]


@story()
async def test_the_consumers_has_readers_everywhere_and_tracked_ones_that_left(cluster):
    n1, n2, n3 = await cluster.start()
    await n1.declare("log", "stream")
    await n1.publish("log", *bodies(range(10)))
    await read(n1, 4, {**TRACKED, "x-stream-track-on": "delivery"}, consumer_tag="gone")
    async with n2.client() as client:
        consumer = await Consumer.on(client, "log", 7, arguments=FIRST, consumer_tag="here")
        await consumer.received(7)
        consumers = await n3.parts.stream_statistics.consumers([cluster.group_id("log")])
    found = [(each.tag, each.node, each.next_offset, end.next_offset) for each, end in consumers]
    assert found == [("here", "n2", 7, 10), ("gone", None, 4, 10)]


@story()
async def test_a_stream_keeps_the_dialect_of_the_day_it_was_made(cluster):
    [node] = await cluster.start(1, stream_dialect="lavinmq")
    await node.declare("log", "stream")
    await node.publish("log", b"one")
    node.settings = replace(node.settings, stream_dialect="rabbitmq")
    node.restart()
    await cluster.ready()
    assert await read(node, 1) == [1]


@story()
async def test_consumers_are_counted_until_their_node_dies_and_cancelled_by_a_delete(cluster):
    n1, n2, n3 = await cluster.start()
    await n1.declare("log", "stream")
    async with n3.client() as client:
        await Consumer.on(client, "log", 1, exclusive=True)
        with pytest.raises(ConnectionLost, match="in exclusive use"):
            await read(n2, 1)
        n3.cut_power()
    await cluster.until(lambda: cluster.leader_of("log") and not figures(cluster)["consumers"])
    async with n2.client() as client:
        await Consumer.on(client, "log", 1)
        await n1.delete("log")
        with pytest.raises(ConnectionLost, match="cancelled the consumer"):
            await client.pause(1)


@story()
async def test_a_channel_s_shared_prefetch_paces_a_reader(cluster):
    [node] = await cluster.start(1)
    await node.declare("log", "stream")
    await node.publish("log", *bodies(range(10)))
    async with node.client() as client:
        await client.call(client.channel.basic_qos, prefetch_count=3, global_qos=True)
        consumer = await Consumer.on(client, "log", 0, arguments=FIRST)
        for expected in (3, 6, 9, 10):
            await client.pause(1)
            assert offsets(consumer) == list(range(expected))
            await consumer.ack_all()


@story()
async def test_a_non_voter_serves_readers_from_its_own_replica(cluster):
    await cluster.start(each=[{"zone": zone} for zone in "aab"])
    await cluster["n1"].declare("log", "stream", initial_cluster_size=1, non_voters=2)
    await cluster["n1"].publish("log", *bodies(range(3)))
    await trio.sleep(5)
    leader = await cluster.leader("log")
    non_voters = cluster.others(leader)
    config = cluster.replicas("log")[leader].core.config
    assert sorted(config.non_voters) == [node.name for node in non_voters]
    leader.crash()
    await trio.sleep(1)
    assert await read(non_voters[0], 3) == [0, 1, 2]
