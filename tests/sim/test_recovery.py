"""Torn, damaged, lost, failing and full disks."""

import pytest
import trio

from chaos.client import ConnectionLost
from chaos.sim.clients import Consumer, Publisher
from chaos.sim.cluster import DATA_DIR
from chaos.sim.story import story
from storage.errors import SyncError
from storage.inspection import inspect
from storage.limits import KIB
from tests.sim.support import (
    SMALL,
    STORE,
    cast,
    checkpoint,
    healed,
    kept_aside,
    notices,
    numbered,
    rot,
)


@story()
async def test_a_torn_tail_is_dropped_and_what_was_confirmed_stays(cluster):
    cluster.limits = SMALL
    (node,) = await cluster.start(1)
    await node.declare("orders")
    await node.publish("orders", b"confirmed")
    await trio.sleep(1)

    async with node.client() as client:
        publisher = await Publisher.on(client)
        node.disk.crash_after(0)  # Part-way through the next write.
        publisher.send("orders", b"torn" * 2000)
        with pytest.raises(ConnectionLost):
            await publisher.answered()
    node.start()
    await cluster.ready()

    assert cluster.timeline.find("dropped the torn end of the WAL")
    assert await node.drain("orders") == [b"confirmed"]
    assert not kept_aside(node)


@story(errors=["rebuilding this node from its peers"])
async def test_a_node_with_a_damaged_wal_keeps_it_aside_and_is_refilled(cluster):
    leader, victim, _ = await cast(cluster)
    await leader.publish("orders", *numbered(5))
    await trio.sleep(1)
    before = cluster.replicas("orders")[victim].log.incarnation

    path = rot(victim, b"message 2;", ".wal")
    victim.crash()
    assert [problem.path for problem in inspect(victim.disk, DATA_DIR).problems] == [str(path)]
    victim.start()
    await healed(cluster)

    assert path.name in kept_aside(victim)
    assert cluster.replicas("orders")[victim].log.incarnation != before
    assert cluster.timeline.find(f"non_voters=['{victim}']")
    leader.crash()
    assert await victim.drain("orders") == numbered(5)


@story(errors=[".segment is damaged"])
@pytest.mark.parametrize("role", [0, 1], ids=["leader", "follower"])
async def test_a_damaged_segment_is_never_served_and_only_its_replica_is_rebuilt(cluster, role):
    cluster.limits = SMALL
    victim = (await cast(cluster))[role]
    await victim.declare("other")
    await victim.publish("orders", *numbered(5, 2 * KIB))
    await checkpoint(victim)
    bystander = cluster.replicas("other")[victim]

    path = rot(victim, b"message 2;", ".segment")

    async with victim.client() as client:
        consumer = await Consumer.on(client, "orders")
        await consumer.received(5)
        assert consumer.bodies == numbered(5, 2 * KIB)
    await healed(cluster)
    assert path.name in kept_aside(victim)
    assert cluster.replicas("other")[victim] is bystander


@story()
async def test_a_node_with_an_empty_disk_is_refilled_before_it_votes_again(cluster):
    cluster.limits = SMALL
    leader, wiped, third = await cast(cluster)
    await leader.publish("orders", *numbered(100, KIB))
    await checkpoint(leader)

    wiped.wipe()
    wiped.start()
    await healed(cluster)
    assert cluster.timeline.find(f"non_voters=['{wiped}']")

    for node in (leader, third):  # Now only the refilled copy descends from the first.
        node.wipe()
        node.start()
        await healed(cluster)
    assert await wiped.drain("orders") == numbered(100, KIB)


@story()
async def test_a_wiped_node_cannot_help_a_stale_one_win(cluster):
    ann, bob, cat = await cast(cluster)
    orders = cluster.group_id("orders")
    cluster.isolate(cat)
    await ann.publish("orders", b"paid")  # Only ann and bob hold it.

    ann.crash()
    bob.wipe()
    bob.start()
    cluster.heal()
    await trio.sleep(30)
    assert cluster.leader_of(orders) is None  # Waiting beats forgetting.

    ann.start()
    await healed(cluster)
    assert await cat.drain("orders") == [b"paid"]


@story()
async def test_an_empty_disk_never_founds_a_cluster_that_exists(cluster):
    founder, *others = await cluster.start(3)
    await founder.declare("orders")
    await founder.publish("orders", b"paid")

    founder.wipe()
    cluster.isolate(founder)
    founder.start()
    await trio.sleep(30)
    assert not founder.groups

    cluster.heal()
    await healed(cluster)
    assert await founder.drain("orders") == [b"paid"]
    assert await others[0].drain("orders") == []


@story(errors=[".wal is damaged"])
async def test_a_lone_node_with_a_damaged_wal_names_file_and_offset_and_changes_nothing(cluster):
    (node,) = await cluster.start(1)
    await node.declare("orders")
    await node.publish("orders", b"paid")
    await trio.sleep(1)
    path = rot(node, b"paid", ".wal")
    damaged = node.disk.synced_bytes(path)

    node.restart()
    [error] = await cluster.until(lambda: node.exits)

    assert f"{path} is damaged at byte " in str(error)
    assert node.disk.synced_bytes(path) == damaged


@story(errors=[".segment is damaged"])
async def test_a_damaged_sole_copy_is_reported_to_its_clients_and_kept(cluster):
    cluster.limits = SMALL
    home, elsewhere, _ = await cluster.start(3)
    await home.declare("orders", "classic")
    await home.publish("orders", *numbered(5, 2 * KIB))
    await checkpoint(home)
    path = rot(home, b"message 2;", ".segment")

    with pytest.raises(ConnectionLost):
        await home.drain("orders")
    with pytest.raises(ConnectionLost, match=f"only copy.*{path} is damaged at byte"):
        await elsewhere.drain("orders")

    home.restart()
    await cluster.ready()
    await checkpoint(home)
    assert path.name in [each.name for each in home.disk.files()]


@story()
async def test_a_classic_queue_whose_disk_was_lost_says_so_and_never_passes_for_empty(cluster):
    home, elsewhere, _ = await cluster.start(3)
    await home.declare("orders", "classic")
    await home.publish("orders", b"paid")

    home.wipe()
    home.start()
    await cluster.ready()

    with pytest.raises(ConnectionLost, match="n1 came back with an empty disk"):
        await elsewhere.drain("orders")
    await elsewhere.delete("orders")
    await home.declare("orders", "classic")
    assert await elsewhere.drain("orders") == []


@story(errors=[".snapshot is damaged"])
async def test_an_unreadable_catalog_does_not_make_healthy_queues_look_orphaned(cluster):
    cluster.limits = SMALL
    home, *_ = await cluster.start(3)
    await home.declare("only-here", "classic")
    await home.publish("only-here", b"paid")
    await checkpoint(home)

    rot(home, b"only-here", ".snapshot")
    cluster.isolate(home)
    home.restart()
    await trio.sleep(10)
    cluster.heal()
    await healed(cluster)

    assert kept_aside(home)
    assert await home.drain("only-here") == [b"paid"]


@story(errors=["could not be made durable"])
async def test_a_failed_sync_stops_the_node_and_confirms_nothing(cluster):
    (node,) = await cluster.start(1)
    await node.declare("orders")
    await node.publish("orders", b"safe")
    await trio.sleep(1)

    async with node.client() as client:
        publisher = await Publisher.on(client)
        node.disk.fail_sync_after(0)
        publisher.send("orders", b"in doubt")
        with pytest.raises(ConnectionLost):
            await publisher.answered()
    assert not publisher.acked
    assert [type(error) for error in node.exits] == [SyncError]

    node.start()  # The page cache still shows what the disk never took.
    await node.publish("orders", b"later")
    node.cut_power()
    node.start()
    assert await node.drain("orders") == [b"safe", b"in doubt", b"later"]


@story()
async def test_a_full_disk_blocks_publishers_while_consumers_free_it(cluster):
    cluster.limits = SMALL
    leader, tight, _ = await cast(cluster, disk_free_limit_bytes=200 * KIB)
    tight.disk.capacity_bytes = tight.disk.used_bytes + 500 * KIB

    async with leader.client() as client:
        publisher, heard = await Publisher.on(client), notices(client)
        for _ in range(100):
            if not heard:
                publisher.send("orders", bytes(20 * KIB))
                await client.pause(0.25)
        assert heard == ["low on disk"]
        assert publisher.unanswered

        stored = len(publisher.acked)
        assert len(await tight.drain("orders")) >= stored > 10
        await publisher.confirmed()
    assert heard == ["low on disk", None]


@story(errors=["No space left on device"])
async def test_acks_go_on_from_the_reserve_when_something_else_fills_the_disk(cluster):
    cluster.limits = SMALL
    (node,) = await cluster.start(1, disk_free_limit_bytes=100 * KIB)
    await node.declare("orders")
    for body in numbered(20, 20 * KIB):
        await node.publish("orders", body)
    await checkpoint(node)
    await trio.sleep(5)  # Until the WAL has given back the space that it could overwrite.

    node.disk.capacity_bytes = node.disk.used_bytes
    assert await node.drain("orders") == numbered(20, 20 * KIB)
    await node.publish("orders", b"there is room again")

    assert cluster.timeline.find("using its reserve")


@story()
async def test_disk_comes_back_while_one_old_message_stays_unacknowledged(cluster):
    cluster.limits = SMALL
    leader, *_ = nodes = await cast(cluster)
    await leader.declare("idle")
    await leader.publish("idle", b"pins no WAL file either")
    for body in numbered(50, 20 * KIB):
        await leader.publish("orders", body)
    assert all(sum(node.disk.files(STORE).values()) > 1000 * KIB for node in nodes)

    async with leader.client() as client:
        await (await Consumer.on(client, "orders", prefetch=1)).received(1)
        assert len(await leader.drain("orders")) == 49
        await client.pause(10)
        assert all(sum(node.disk.files(STORE).values()) < 100 * KIB for node in nodes)
        for node in nodes:
            node.cut_power()
            node.start()

    await healed(cluster)
    assert await leader.drain("orders") == numbered(1, 20 * KIB)
    assert await leader.drain("idle") == [b"pins no WAL file either"]


@story()
@pytest.mark.parametrize("harm", ["crash", "cut_power"])
async def test_a_classic_queue_keeps_only_persistent_messages_at_a_restart(cluster, harm):
    home, elsewhere, _ = await cluster.start(3)
    await home.declare("orders", "classic")
    await elsewhere.publish("orders", b"first")
    await elsewhere.publish("orders", b"transient", delivery_mode=1)
    await elsewhere.publish("orders", b"last")

    getattr(home, harm)()
    home.start()
    await cluster.ready()
    await elsewhere.publish("orders", b"new and transient", delivery_mode=1)

    assert await elsewhere.drain("orders") == [b"first", b"last", b"new and transient"]
