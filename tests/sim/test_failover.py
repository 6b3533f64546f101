"""What clients see while leaders and nodes come and go."""

import pytest
import trio

from broker.core.flow_control import CONNECTION_UNCONFIRMED_BYTES
from chaos.sim.clients import Consumer, Publisher
from chaos.sim.story import story
from cluster.registry import METADATA_GROUP
from raft.multi_raft import ABANDON_AFTER_S
from storage.limits import KIB, MIB
from tests.sim.support import cast, figures, healed, notices, numbered


@story()
@pytest.mark.parametrize("harm", ["crash", "cut_power", "pause", "wipe"])
async def test_clients_on_surviving_nodes_ride_through_a_leader_change(cluster, harm):
    leader, one, other = await cast(cluster)
    bodies = numbered(100)
    async with one.client() as sending, other.client() as receiving:
        publisher, consumer = await Publisher.on(sending), await Consumer.on(receiving, "orders")
        for number, body in enumerate(bodies):
            publisher.send("orders", body)
            await sending.pause(0.0005)
            if number == 50:
                assert publisher.unanswered
                assert consumer.deliveries
                getattr(leader, harm)()
        await publisher.confirmed()
        await consumer.received(100)
        await consumer.ack_all()  # Also of what the old leader delivered.
        await receiving.pause(2 * ABANDON_AFTER_S)

    assert consumer.bodies == bodies
    assert not any(delivery.redelivered for delivery in consumer.deliveries)
    assert figures(cluster, "orders")["messages"] == 0


@story()
async def test_a_publish_that_is_forwarded_again_is_stored_once(cluster):
    leader, deaf, heir = await cast(cluster)
    async with deaf.client() as client:
        publisher = await Publisher.on(client)
        cluster.cut(leader, deaf)
        publisher.send("orders", b"once")
        await client.pause(0.2)
        assert figures(cluster, "orders")["messages"] == 1
        assert publisher.unanswered

        leader.cut_power()
        cluster.cut(deaf, leader)
        await publisher.confirmed()

    assert await heir.drain("orders") == [b"once"]


@story()
async def test_a_delivery_that_a_dead_leader_never_sent_comes_from_the_next(cluster):
    leader, *_ = await cast(cluster, count=4)
    [outsider] = cluster.others(*cluster.replicas("orders"))
    async with outsider.client() as client:
        consumer = await Consumer.on(client, "orders")
        await leader.publish("orders", b"arrived")
        await consumer.received(1)
        cluster.cut(leader, outsider)
        await leader.publish("orders", b"never sent")
        assert figures(cluster, "orders")["messages_unacknowledged"] == 2

        leader.cut_power()
        await client.pause(2 * ABANDON_AFTER_S)

    assert [(each.body, each.redelivered) for each in consumer.deliveries] == [
        (b"arrived", False),
        (b"never sent", False),
    ]


@story()
async def test_replaying_the_log_after_a_restart_delivers_nothing_again(cluster):
    *replicas, outsider = await cast(cluster, count=4)
    cluster.move("orders", replicas, voters=3)
    await healed(cluster)
    async with outsider.client() as client:
        consumer = await Consumer.on(client, "orders")
        await outsider.publish("orders", b"before")
        for node in replicas:
            node.restart()
        await replicas[0].publish("orders", b"after")
        await client.pause(1)

    assert consumer.bodies == [b"before", b"after"]


@story()
@pytest.mark.parametrize("dies", [1, 0], ids=["on a follower", "with the leader"])
async def test_what_a_dead_node_held_is_delivered_again(cluster, dies):
    nodes = await cast(cluster)
    doomed, survivor = nodes[dies], nodes[2]
    await survivor.publish("orders", b"held")
    async with doomed.client() as holding, survivor.client() as client:
        await (await Consumer.on(holding, "orders")).received(1)
        consumer = await Consumer.on(client, "orders")

        doomed.cut_power()
        await client.pause(ABANDON_AFTER_S / 2)
        assert not consumer.deliveries  # It might only be slow.
        await consumer.received(1)

    assert consumer.deliveries[0].redelivered


@story()
async def test_a_late_ack_from_a_node_that_was_given_up_on_settles_nothing(cluster):
    leader, slow, _ = await cast(cluster)
    await leader.publish("orders", b"held")
    async with slow.client() as late, leader.client() as client:
        first = await Consumer.on(late, "orders")
        await first.received(1)
        slow.pause()
        await (await Consumer.on(client, "orders")).received(1)

        await first.ack_all()
        slow.resume()
        await client.pause(5)
        assert figures(cluster, "orders")["messages_unacknowledged"] == 1


@story()
async def test_without_a_majority_nothing_is_confirmed_and_memory_stays_bounded(cluster):
    await cast(cluster, count=5)  # The metadata keeps its majority, so no node is cut off.
    await healed(cluster)
    node, *others = cluster.replicas("orders")
    await node.declare("local", "classic")
    await node.publish("local", *numbered(3))
    for other in others:
        other.crash()

    async with node.client(stall_s=120) as sending, node.client() as receiving:
        publisher, heard = await Publisher.on(sending), notices(sending)
        publisher.send("orders", *[bytes(100 * KIB)] * 120)
        await sending.pause(8)
        assert not publisher.acked
        assert heard == ["waiting for a majority of a queue's replicas"]
        assert node.parts.flow.unconfirmed_bytes < CONNECTION_UNCONFIRMED_BYTES + MIB

        consumer = await Consumer.on(receiving, "local", prefetch=1)
        for count in (1, 2, 3):
            await consumer.received(count)
            await consumer.ack_all()

        others[0].start()
        await publisher.answered()
    assert heard[-1] is None
    assert figures(cluster, "orders")["messages"] >= len(publisher.acked) > 0


@story()
async def test_a_queue_redeclared_while_a_node_was_down_does_not_get_its_old_messages(cluster):
    absent, present, _ = await cast(cluster)
    await absent.publish("orders", b"old")
    absent.crash()
    await present.delete("orders")
    await present.declare("orders")
    await present.publish("orders", b"new")

    absent.start()
    await healed(cluster)  # Its old replica is gone too.

    assert await absent.drain("orders") == [b"new"]


@story()
async def test_a_slow_delete_does_not_remove_the_queue_that_came_after(cluster):
    await cast(cluster, partition_handling="autoheal")
    quick = await cluster.leader(METADATA_GROUP)
    slow = cluster.others(quick)[0]
    async with slow.client() as client:
        cluster.isolate(slow)
        client.channel.queue_delete("orders")
        await client.pause(0.1)
        await quick.delete("orders")
        await quick.declare("orders")
        await quick.publish("orders", b"new")
        cluster.heal()
        await client.pause(10)

    assert await slow.drain("orders") == [b"new"]


@story()
async def test_a_publish_is_confirmed_only_once_every_target_has_it(cluster):
    here, there, _ = await cluster.start(3)
    await here.declare("near", "classic")
    await there.declare("far", "classic")
    async with here.client() as client:
        for queue in ("near", "far"):
            await client.call(client.channel.queue_bind, queue, "amq.fanout")
        publisher = await Publisher.on(client)
        there.disk.sync_latency_s = 4
        publisher.send("", b"both", exchange="amq.fanout")
        await client.pause(0.5)
        assert figures(cluster, "near")["messages"] == 1
        assert publisher.unanswered

        there.disk.sync_latency_s = 0.001
        await publisher.confirmed()
        assert figures(cluster, "far")["messages"] == 1


@story()
async def test_a_node_that_missed_a_binding_catches_up_before_it_calls_anything_unroutable(cluster):
    await cast(cluster, partition_handling="autoheal")
    informed = await cluster.leader(METADATA_GROUP)
    stale = cluster.others(informed)[0]

    async def bind_unseen(key):
        cluster.isolate(stale)
        async with informed.client() as client:
            await client.call(client.channel.queue_bind, "orders", "amq.direct", key)

    async with stale.client() as client:
        publisher = await Publisher.on(client)
        await bind_unseen("new")
        publisher.send("new", b"routed", exchange="amq.direct")
        await client.pause(0.1)
        cluster.heal()
        await publisher.answered()
        await bind_unseen("newer")
        publisher.send("newer", b"cannot know", exchange="amq.direct")
        await publisher.answered()

    assert (publisher.acked, publisher.nacked) == ([1], [2])
    assert await informed.drain("orders") == [b"routed"]


@story()
async def test_only_the_leaders_clock_expires_messages_and_its_time_never_goes_back(cluster):
    n1, *_ = await cluster.start(3)
    await n1.declare("orders", message_ttl=10_000)
    leader = await cluster.leader("orders")
    ahead, _ = cluster.others(leader)
    ahead.clock_offset_ms = 3_600_000
    await ahead.publish("orders", b"fresh")
    await trio.sleep(5)
    assert await ahead.drain("orders") == [b"fresh"]

    replica = cluster.replicas("orders")[ahead]
    time_ms, leader.clock_offset_ms = replica.state.time_ms, -3_600_000
    await ahead.publish("orders", b"stale")
    assert replica.state.time_ms >= time_ms
    leader.clock_offset_ms = 0
    await trio.sleep(11)
    await healed(cluster)
    assert figures(cluster, "orders")["messages"] == 0


@story()
async def test_the_count_of_a_poison_messages_deliveries_outlives_leaders(cluster):
    n1, *_ = await cluster.start(3)
    await n1.declare("orders", delivery_limit=2)
    await n1.publish("orders", b"poison")

    for _ in range(3):
        async with n1.client() as client:  # It hangs up with the message, as if it had crashed.
            await (await Consumer.on(client, "orders")).received(1)
        await healed(cluster)
        (await cluster.leader("orders")).restart()
        await healed(cluster)

    assert await n1.drain("orders") == []
