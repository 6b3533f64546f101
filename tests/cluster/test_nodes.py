"""Joining, leaving, moving, and recovery from a lost majority."""

from random import Random

import pytest
import structlog
import trio
from msgspec.structs import replace

from broker.node.recovery import recover
from chaos.sim.clients import Consumer, Publisher
from chaos.sim.cluster import CLUSTER_PORT, DATA_DIR
from chaos.sim.health import convergence_problems
from chaos.sim.story import story
from cluster.network import Address
from cluster.registry import METADATA_GROUP
from tests.broker.http.support import Api
from tests.cluster.support import THREE_AND_FOUR, done, inside, join, refused, settled


@story()
async def test_one_node_grows_to_three_and_its_queue_with_it(cluster):
    (n1,) = await cluster.start(1)
    await n1.declare("q")
    await n1.publish("q", b"old")

    early = await join(cluster, n1, name="early")  # It dials; the other is dialled.
    late = await join(cluster, early, name="zed")
    await settled(cluster, "q", 3)
    await settled(cluster, METADATA_GROUP, 3)
    for node in cluster.nodes:
        node.cut_power()
    early.start()
    late.start()
    await cluster.ready()
    assert await late.drain("q") == [b"old"]


@story()
async def test_running_nodes_pass_everything_on_before_they_leave(cluster):
    n1, n2, n3 = await cluster.start(3)
    await n3.declare("q")
    await n3.declare("classic", "classic")
    await n3.publish("classic", b"only copy")
    n4 = await join(cluster, n2)

    for node in (n3, n2, n1):
        await done(n4, "DELETE", f"nodes/{node}")
        await cluster.until(lambda node=node: not node.is_running)
        node.stays_off = True
        assert not node.exits
    await cluster.until(lambda: not any(convergence_problems(cluster)))
    assert await n4.drain("classic") == [b"only copy"]
    assert "last node" in await refused(n4, "DELETE", "nodes/n4")


@story(errors=["has forgotten n3"])
async def test_a_forgotten_node_is_replaced_and_returns_only_empty(cluster):
    n1, _, n3 = await cluster.start(3)
    await n1.declare("q")
    await n1.publish("q", b"kept")
    await n3.declare("classic", "classic")
    await join(cluster, n1)

    n3.crash()
    await done(n1, "DELETE", "nodes/n3")
    assert await settled(cluster, "q", 3) == (["n1", "n2", "n4"], [])
    assert "forgotten" in inside(n1).metadata.registry.groups[cluster.group_id("classic")].lost

    n3.start()
    await cluster.until(lambda: n3.exits)
    assert "empty its data directory" in str(n3.exits[0])
    n3.wipe()
    n3.start()
    await cluster.ready(n3)
    assert await n3.drain("q") == [b"kept"]


@story(errors=["already named n2"])
async def test_a_name_is_taken_over_from_a_dead_node_but_not_from_a_running_one(cluster):
    n1, n2, n3 = await cluster.start(3)
    await n1.declare("q")
    await n1.publish("q", b"kept")

    twin = cluster.add(name="n2", join=Address(n1.ip, CLUSTER_PORT))
    twin.start()
    await cluster.until(lambda: twin.exits)
    assert "already named n2" in str(twin.exits[0])

    n2.crash()
    twin.start()
    await cluster.ready(twin)
    await settled(cluster, "q", 3)
    n1.crash()
    assert await n3.drain("q") == [b"kept"]


@story(errors=["rebuilding this node"])
async def test_a_sole_founder_that_gained_peers_rebuilds_from_them(cluster):
    (n1,) = await cluster.start(1)
    await join(cluster, n1)
    await join(cluster, n1)
    await n1.declare("q")
    await n1.publish("q", b"kept")
    await settled(cluster, "q", 3)

    await n1.stop()
    n1.disk.flip_bit(DATA_DIR / "store" / "manifest", 20)
    n1.start()
    await cluster.ready(n1)
    assert await n1.drain("q") == [b"kept"]


@story()
async def test_the_others_find_a_node_that_has_moved(cluster):
    n1, _, n3 = await cluster.start(3)
    await n3.stop()
    peers = {**n3.settings.peers, "n3": Address(n3.ip, 4000)}
    n3.settings = replace(n3.settings, cluster_port=4000, peers=peers)
    n3.start()
    await cluster.ready(n3)

    n1.restart()  # Its own --peers is out of date.
    await cluster.until(lambda: n1.is_ready and len(inside(n1).messenger.reachable()) == 3)


@pytest.mark.parametrize("workers", [1, 2])
@story()
async def test_a_leader_with_outdated_flags_sends_snapshots_to_a_moved_node(cluster, workers):
    n1, n2, n3 = await cluster.start(3, workers=workers)
    await n1.stop()
    peers = {**n1.settings.peers, "n1": Address(n1.ip, 4000)}
    n1.settings = replace(n1.settings, cluster_port=4000, peers=peers)
    n1.start()
    await cluster.ready(n1)
    for queue in ("a", "b"):  # One for each worker.
        await n3.declare(queue)
    await trio.sleep(1)

    n1.crash()
    await n3.declare("missed")
    for queue in ("a", "b"):
        await n3.publish(queue, b"kept")
    await trio.sleep(1)
    for worker in n3.workers:
        for replica in worker.cluster.raft.replicas.values():
            replica.compactor.compact()
    await n3.stop()
    n2.crash()

    # Nothing can be committed until n1 has a snapshot, and n3's --peers has n1's old port.
    n1.start()
    n3.start()
    await cluster.ready(n1, n3)
    assert [await n1.drain(queue) for queue in ("a", "b")] == [[b"kept"], [b"kept"]]


@story()
async def test_a_rolling_restart_shows_clients_elsewhere_only_a_short_delay(cluster):
    *voters, edge = await cluster.start(4, THREE_AND_FOUR)
    await edge.declare("q")

    async def roll():
        for node in voters:
            await done(edge, "POST", f"nodes/{node}/drain")
            await node.stop()
            node.start()
            await cluster.ready(node)
        rolled.set()

    rolled, sent = trio.Event(), []
    async with edge.client(stall_s=0.5) as client:
        publisher, consumer = await Publisher.on(client), await Consumer.on(client, "q")
        cluster.nursery.start_soon(roll)
        while not rolled.is_set():
            sent.append(b"%d" % len(sent))
            publisher.send("q", sent[-1])
            await publisher.confirmed()
            await client.pause(0.02)
        await consumer.received(len(sent))
        assert consumer.bodies == sent


@story()
async def test_a_non_voter_restores_the_cluster_and_says_what_is_lost(cluster):
    n1, n2, n3, n4 = await cluster.start(4, THREE_AND_FOUR)
    await n1.declare("q", non_voters=1)
    await n1.declare("elsewhere")
    await n1.publish("q", b"copied")
    await settled(cluster, "q", 3, 1)
    await trio.sleep(1)
    for node in cluster.nodes:
        node.crash()

    async def attempt(agrees):
        def confirm(lines):
            shown[:] = lines
            return agrees

        return await recover(n4.disk, DATA_DIR, confirm, Random(1), structlog.get_logger())

    shown = []
    assert not await attempt(agrees=False)
    assert await attempt(agrees=True)
    assert any("'q'" in line and "confirmed after 2027-01-15" in line for line in shown)
    assert any("'elsewhere'" in line and "LOST" in line for line in shown)

    for node in (n3, n4):
        node.start()
    await cluster.ready(n4)
    await trio.sleep(3)
    assert inside(n4).messenger.reachable() == ["n4"]
    await n4.publish("q", b"new")
    n4.restart()
    await cluster.ready(n4)
    [entry] = await Api(n4).get("audit", action="cluster.recovered")
    assert (entry["name"], entry["protocol"]) == ("n4", "data-directory")
    assert entry["details"] == {"forgotten": ["n1", "n2", "n3"], "lost_queues": 1}

    for node in (n1, n2, n3):
        node.wipe()
        node.settings = replace(node.settings, peers={}, join=Address(n4.ip, CLUSTER_PORT))
        node.start()
    await settled(cluster, "q", 3, 1)
    assert await n1.drain("q") == [b"copied", b"new"]


@story()
async def test_further_nodes_join_through_whichever_founder_is_up(cluster):
    n1, n2, n3 = cluster.plan(3)

    def start_further(name):
        node = cluster.add(name=name, peers=n1.settings.peers)
        node.settings = replace(node.settings, advertise=node.settings.bind)
        node.start()
        return node

    early = start_further("early")  # Its name sorts first, yet it founds nothing.
    n1.start()
    n2.start()
    await trio.sleep(20)
    assert not any(node.is_ready for node in (early, n1, n2))
    n3.start()
    await cluster.ready()
    await n1.declare("q")
    await n1.publish("q", b"old")

    n1.crash()
    late = start_further("zed")
    await cluster.ready(late)
    assert await late.drain("q") == [b"old"]
    n1.start()
    early.restart()
    await cluster.ready()
    await settled(cluster, METADATA_GROUP, 5)


@story()
async def test_a_lone_founder_grows_when_its_list_of_peers_does(cluster):
    """The Helm chart lists one founder for one replica, and three for more."""
    n1, n2, n3 = cluster.plan(3)
    three = n1.settings
    n1.settings = replace(three, peers={"n1": three.address})
    n1.start()
    await cluster.ready(n1)
    await n1.declare("q")
    await n1.publish("q", b"old")
    n2.start()
    n3.start()
    await cluster.ready()
    await settled(cluster, "q", 3)

    n1.wipe()
    n1.settings = three
    n1.start()
    await cluster.ready()
    assert await n1.drain("q") == [b"old"]
