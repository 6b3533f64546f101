"""A change is answered strictly before a publish begins on a node that has not heard of it."""

from contextlib import suppress

import pytest
import trio

from broker.catalog.changes import PutPolicy
from broker.catalog.records import PolicyRecord
from broker.formats.tables import canonical
from chaos.client import ConnectionLost
from chaos.sim.clients import Publisher
from chaos.sim.story import story
from cluster.leases import LEASE_S
from cluster.registry import METADATA_GROUP
from tests.broker.http.support import Api
from tests.sim.support import healed, read_stream

TWO_ZONES = [{"zone": zone} for zone in "aab"]  # For which `auto` picks autoheal.


async def bind(node, queue):
    async with node.client() as client:
        await client.call(client.channel.queue_bind, queue, "amq.fanout", "")


async def is_confirmed(node, key, body, **options):
    async with node.client() as client:
        publisher = await Publisher.on(client)
        publisher.send(key, body, **options)
        await publisher.answered()
    return not publisher.nacked


@pytest.mark.parametrize("frozen_s", [0, 3])
@story()
async def test_a_node_that_was_frozen_routes_by_the_bindings_of_now(cluster, frozen_s):
    n1, _, n3 = await cluster.start(3)
    await n1.declare("old")
    await n1.declare("new")
    await bind(n1, "old")
    async with n3.client() as client:
        publisher = await Publisher.on(client)
        n3.pause()
        await trio.sleep(frozen_s)
        await bind(n1, "new")
        publisher.send("", b"after the bind", exchange="amq.fanout")
        await client.pause(0.01)
        n3.resume()
        await publisher.confirmed()
    assert await n1.drain("old") == await n1.drain("new") == [b"after the bind"]


@story()
async def test_a_repeated_bind_waits_like_the_first(cluster):
    n1, n2, n3 = await cluster.start(3, each=TWO_ZONES)
    await n3.declare("old", "classic")
    await n1.declare("new", "classic")
    await bind(n1, "old")
    cluster.isolate(n3)
    cluster.nursery.start_soon(bind, n1, "new")
    await trio.sleep(0.2)
    await bind(n2, "new")  # It finds the binding in place.
    assert not await is_confirmed(n3, "", b"after the bind", exchange="amq.fanout")


@story()
async def test_a_cut_off_node_confirms_only_what_names_its_queues(cluster):
    n1, _, n3 = await cluster.start(3, each=TWO_ZONES)
    await n3.declare("old", "classic")
    await bind(n1, "old")
    cluster.isolate(n3)
    await trio.sleep(30)
    await n1.declare("new")
    await bind(n1, "new")

    assert not await is_confirmed(n3, "", b"fanout", exchange="amq.fanout")
    assert not await is_confirmed(n3, "old", b"copy", headers={"BCC": ["new"]})
    assert await is_confirmed(n3, "old", b"named", headers={"CC": ["old"]})
    await n3.declare("old", "classic")  # A consumer can still start.
    with pytest.raises(ConnectionLost, match="partial tx"):
        async with n3.client() as client:
            await client.call(client.channel.tx_select)
            client.channel.basic_publish("amq.fanout", "", b"in a transaction")
            await client.call(client.channel.tx_commit)
    assert await n3.drain("old") == [b"named"]


async def node_with_its_own_queue(cluster, is_leader=False, workers=1):
    """A node in the mode autoheal, with the classic queue `own` bound to `amq.fanout`."""
    await cluster.start(3, partition_handling="autoheal", workers=workers)
    leader = await cluster.leader(METADATA_GROUP)
    node = leader if is_leader else cluster.others(leader)[0]
    await node.declare("own", "classic")
    await bind(node, "own")
    await trio.sleep(5)
    return node


@pytest.mark.parametrize("phase_s", [0, 0.25, 0.5, 0.75])  # Of the lease's renewals.
@pytest.mark.parametrize("is_leader", [False, True])
@pytest.mark.parametrize("workers", [1, 2])
@story()
async def test_confirms_by_name_never_pause_as_a_node_is_cut_off(
    cluster, workers, is_leader, phase_s
):
    node = await node_with_its_own_queue(cluster, is_leader, workers)
    await trio.sleep(phase_s)
    waits_s = []

    async def keep_timing(publish):
        while not node.parts.catalog.is_cut_off:
            began = trio.current_time()
            await publish()
            waits_s.append(trio.current_time() - began)
            await trio.sleep(0.05)

    async def over_amqp():
        assert await is_confirmed(node, "own", b"named")

    async def over_http():
        message = {"routing_key": "own", "payload": "named", "payload_encoding": "string"}
        path = "exchanges/%2F/amq.default/publish"
        assert await Api(node).ok("POST", path, {**message, "properties": {}}) == {"routed": True}

    async with trio.open_nursery() as nursery:
        for publish in (*[over_amqp] * workers, over_http):
            nursery.start_soon(keep_timing, publish)
        cluster.isolate(node)
    assert max(waits_s) < 0.2


@story()
async def test_a_publish_by_bindings_waits_out_a_cut_that_only_ends_the_lease(cluster):
    node = await node_with_its_own_queue(cluster)
    async with node.client() as client:
        publisher = await Publisher.on(client)
        cluster.isolate(node)
        await cluster.until(lambda: not node.parts.catalog.is_current)
        assert await is_confirmed(node, "own", b"named")
        publisher.send("", b"routed", exchange="amq.fanout")
        await client.pause(0.05)
        assert publisher.unanswered
        cluster.heal()
        await publisher.confirmed()


@story()
async def test_pause_minority_confirms_nothing_without_a_lease(cluster):
    *_, node = await cluster.start(3, partition_handling="pause-minority")
    await node.declare("own", "classic")
    cluster.isolate(node)
    await cluster.until(lambda: not node.parts.catalog.is_current)
    with suppress(ConnectionLost):
        assert not await is_confirmed(node, "own", b"named")
    cluster.heal()
    await healed(cluster)
    assert await node.drain("own") == []


@story()
async def test_a_node_that_was_only_frozen_catches_up_before_it_confirms_by_name(cluster):
    node = await node_with_its_own_queue(cluster)
    async with node.client() as client:
        returned = []
        await client.call(client.channel.confirm_delivery, lambda _: None)
        client.channel.add_on_return_callback(lambda *details: returned.append(details[-1]))
        node.pause()
        await trio.sleep(5)
        await cluster.others(node)[0].delete("own")
        cluster.isolate(node)  # It takes a moment to reconnect.
        node.resume()
        await cluster.until(lambda: not node.parts.cluster.health.has_metadata_leader)
        client.channel.basic_publish("", "own", b"too late", mandatory=True)
        await client.pause(0.05)
        cluster.heal()
        await client.until(lambda: returned, "the return")
    assert returned == [b"too late"]


@story()
async def test_dead_letters_that_must_arrive_wait_for_current_bindings(cluster):
    n1, _, n3 = await cluster.start(3, each=TWO_ZONES)
    await n3.declare("old", "classic")
    await n1.declare("new")
    await bind(n1, "old")
    rules = {
        "message-ttl": 0,
        "dead-letter-exchange": "amq.fanout",
        "dead-letter-strategy": "at-least-once",
    }
    await n3.declare("source", "classic")
    n1.parts.catalog.submit(PutPolicy(PolicyRecord("/", "p", "source", canonical(rules))))
    await trio.sleep(1)
    cluster.isolate(n3)
    await bind(n1, "new")
    await n3.publish("source", b"letter")
    await trio.sleep(10)
    cluster.heal()
    await trio.sleep(10)
    assert await n1.drain("old") == await n1.drain("new") == [b"letter"]


@pytest.mark.parametrize("restarts", ["never", "while cut off", "at the heal"])
@story()
async def test_messages_move_to_the_successor_of_a_replaced_queue(cluster, restarts):
    n1, _, n3 = await cluster.start(3, each=TWO_ZONES)
    await n3.declare("orders", "classic")
    await n3.publish("orders", b"before the deletion")
    cluster.isolate(n3)
    await trio.sleep(30)
    await n1.delete("orders")  # Its home node is "down", so the application starts over.
    await n1.declare("orders", "classic", max_length=1, overflow="reject-publish")
    await n3.publish("orders", b"paid", b"shipped")
    if restarts != "never":
        n3.cut_power()
        n3.start()
        await trio.sleep(10 if restarts == "while cut off" else 0)
    cluster.heal()
    for body in (b"paid", b"shipped"):  # The successor has room for one at a time.
        await trio.sleep(10)
        assert await n1.drain("orders") == [body]
    await healed(cluster)
    assert await n1.drain("orders") == []


@story()
async def test_a_replicated_stream_moves_its_messages_once(cluster):
    n1, _, _, n4, n5 = await cluster.start(5, partition_handling="autoheal")
    await n1.declare("events", "stream")
    cluster.move("events", [n1, n4, n5], 3)
    await trio.sleep(10)
    await n4.publish("events", b"before the deletion")
    cluster.isolate(n4, n5)
    await trio.sleep(30)
    await n1.delete("events")
    await n1.declare("events", "stream")
    await n4.publish("events", b"1")
    await n5.publish("events", b"2")
    cluster.heal()
    await healed(cluster)
    await trio.sleep(10)
    assert await read_stream(n1, "events") == [b"1", b"2"]


@story()
async def test_without_a_successor_the_count_is_logged(cluster):
    n1, _, n3 = await cluster.start(3, each=TWO_ZONES)
    await n3.declare("orders", "classic")
    cluster.isolate(n3)
    await trio.sleep(30)
    await n1.delete("orders")
    await n3.publish("orders", b"consumed")
    assert await n3.drain("orders") == [b"consumed"]
    await n3.publish("orders", b"1", b"2")
    cluster.heal()
    await trio.sleep(10)
    [line] = cluster.timeline.find("was deleted while this node was cut off")
    assert "moved_to_successor=0 deleted=2" in str(line)
    assert len(n3.parts.cluster.storage.store.logs) == 1


@pytest.mark.parametrize("kind", ["quorum", "stream"])
@pytest.mark.parametrize("frozen_after_s", [0, 0.0005, 0.001, 0.002])  # From the publish.
@story()
async def test_a_frozen_leader_brings_back_nothing_of_a_deleted_queue(
    cluster, kind, frozen_after_s
):
    n1, *_ = await cluster.start(3)
    await n1.declare("orders", kind)
    leader = await cluster.leader("orders")
    other = cluster.others(leader)[0]
    await trio.sleep(2)
    async with other.client() as client:
        publisher = await Publisher.on(client)
        publisher.send("orders", b"deleted")
        await client.pause(frozen_after_s)
        leader.pause()
        await publisher.confirmed()
    await other.delete("orders")
    await other.declare("orders")
    await trio.sleep(LEASE_S)

    leader.resume()
    await healed(cluster)
    await trio.sleep(5)
    assert await other.drain("orders") == []


@story()
async def test_a_follower_confirms_nothing_that_its_leader_would_not_move(cluster):
    """The leader's first entry without a lease reaches the follower, whose answer is lost."""
    n1, _, _, n4, n5 = await cluster.start(5, partition_handling="autoheal")
    await n1.declare("orders")
    cluster.move("orders", [n1, n4, n5], 3)
    await trio.sleep(10)
    cluster.isolate(n1)  # So that one of the other two leads before they are cut off.
    await trio.sleep(5)
    cluster.heal()
    await trio.sleep(5)
    leader, follower = (n4, n5) if cluster.leader_of("orders") is n4 else (n5, n4)
    await follower.publish("orders", b"before the deletion")
    async with follower.client() as client:
        publisher = await Publisher.on(client)
        cluster.isolate(n4, n5)
        await client.pause(10)
        await n1.delete("orders")
        await n1.declare("orders")
        follower.disk.sync_latency_s = 0.1
        publisher.send("orders", b"cut off")
        await client.pause(0.02)
        cluster.network.cut(follower.ip, leader.ip)
        await client.pause(0.3)
    follower.cut_power()
    cluster.network.reset_connections(follower.ip, leader.ip)
    cluster.heal()
    await trio.sleep(10)
    assert not publisher.acked or await n1.drain("orders") == [b"cut off"]


@story()
async def test_a_partition_that_has_healed_moves_nothing_later(cluster):
    n1, _, n3 = await cluster.start(3, each=TWO_ZONES)
    await n3.declare("orders", "classic")
    cluster.isolate(n3)
    await trio.sleep(10)
    await n3.publish("orders", b"stored without a lease")
    cluster.heal()
    await trio.sleep(10)
    await n3.stop()
    await n1.delete("orders")
    await n1.declare("orders", "classic")
    n3.start()
    await healed(cluster)
    assert await n1.drain("orders") == []


@story()
async def test_a_lease_outlasts_the_loss_of_the_metadata_leader(cluster):
    await cluster.start(3)
    await trio.sleep(0.9)
    leader = await cluster.leader(METADATA_GROUP)
    leader.pause()
    for _ in range(100):
        await trio.sleep(0.05)
        assert all(node.parts.catalog.is_current for node in cluster.others(leader))


@story()
async def test_a_node_that_is_long_dead_delays_no_change(cluster):
    n1, _, n3 = await cluster.start(3)
    n3.cut_power()
    await trio.sleep(2 * LEASE_S)
    began = trio.current_time()
    await n1.declare("orders")
    assert trio.current_time() - began < LEASE_S / 10


@pytest.mark.parametrize("stopped", ["n1", "n2", "n3"])
@story()
async def test_a_clean_stop_delays_a_change_by_one_lease_at_most(cluster, stopped):
    await cluster.start(3)
    await cluster[stopped].stop()
    began = trio.current_time()
    await cluster.others(cluster[stopped])[0].declare("orders")
    assert trio.current_time() - began < 1.1 * LEASE_S


@story()
async def test_a_partial_cut_without_a_bridging_voter_nacks_in_bounded_time(cluster):
    n1, n2, n3, n4, n5 = await cluster.start(5)
    await n1.declare("orders")
    cluster.move("orders", [n1, n2, n3], 3)
    await trio.sleep(10)
    cluster.partition([n5], [n1, n2, n3])  # Only n4 reaches all, and it holds no replica.
    await trio.sleep(10)
    assert n5.is_ready
    async with n5.client(stall_s=10) as client:
        publisher = await Publisher.on(client)
        publisher.send("orders", b"stranded")
        await publisher.answered()
    assert publisher.nacked
    await n4.publish("orders", b"bridge")
    cluster.heal()
    await trio.sleep(2)
    await n5.publish("orders", b"healed")


@story()
async def test_a_cut_off_node_does_not_answer_a_bind_from_its_old_table(cluster):
    n1, _, n3 = await cluster.start(3, partition_handling="autoheal")
    await n1.declare("orders")
    async with n1.client() as client:
        await client.call(client.channel.queue_bind, "orders", "amq.fanout", "")
        cluster.isolate(n3)
        await client.call(client.channel.queue_unbind, "orders", "amq.fanout", "")
    await trio.sleep(6)

    async with n3.client() as client:
        with pytest.raises(ConnectionLost, match="cannot reach a majority"):
            await client.call(client.channel.queue_bind, "orders", "amq.fanout", "")


@story()
async def test_a_node_that_missed_a_redeclaration_deletes_the_present_queue(cluster):
    nodes = await cluster.start(3)
    leader = cluster.leader_of(METADATA_GROUP)
    stale = next(node for node in nodes if node is not leader)
    await leader.declare("q", "classic")
    async with stale.client() as client:
        stale.pause()
        await leader.delete("q")
        await leader.declare("q", "classic")
        await leader.publish("q", b"doomed")
        deleted = []
        client.channel.queue_delete("q", callback=deleted.append)
        await client.pause(0.1)
        stale.resume()
        await client.until(lambda: deleted, "delete-ok")
    assert deleted[0].method.message_count == 1
    assert "q" not in leader.parts.catalog.now.vhost("/").queues
