"""A node comes back from an older copy of its disk, such as a VM snapshot or a backup."""

from copy import deepcopy

import pytest
import trio

from broker.node.recovery import recover
from chaos.client import ConnectionLost
from chaos.sim.clients import Publisher
from chaos.sim.cluster import DATA_DIR
from chaos.sim.story import story
from cluster.alarms import LOG_CONFLICT
from cluster.sync_marks import REMEMBERED_BOOTS, Boot, BootHistory, SyncMark
from tests.sim.support import healed, kept_aside, read_stream, record_of

REBUILT = ["rebuilding this node"]


async def back_up(cluster, node):
    await node.stop()
    node.disk.power_cut()
    image = deepcopy(node.disk._root)
    node.start()
    await cluster.ready(node)
    await trio.sleep(2)
    return image


def restore(node, image):
    node.wipe()
    node.disk._root = deepcopy(image)


def contents(node):
    return {path: node.disk.synced_bytes(path) for path in node.disk.files()}


@pytest.mark.parametrize("disk", ["wiped", "restored"])
@story(errors=REBUILT)
async def test_one_bad_disk_of_three_loses_nothing(cluster, disk):
    n1, n2, n3 = await cluster.start(3)
    await n1.declare("orders")
    await n1.publish("orders", b"before")
    image = await back_up(cluster, n2)
    n3.crash()
    await n1.publish("orders", b"paid")  # On n1 and n2.
    n1.crash()  # Its disk stays intact.
    restore(n2, image) if disk == "restored" else n2.wipe()
    n2.start()
    n3.start()
    await trio.sleep(20)
    n1.start()
    await cluster.ready(n1, n2, n3)
    await trio.sleep(20)
    assert await n3.drain("orders") == [b"before", b"paid"]
    assert bool(kept_aside(n2)) == (disk == "restored")


@story(errors=REBUILT)
async def test_replicas_of_a_stream_never_differ_for_good(cluster):
    n1, n2, n3 = await cluster.start(3, partition_handling="autoheal")
    await n1.declare("events", "stream")
    await n1.publish("events", b"0")
    image = await back_up(cluster, n2)
    n3.crash()
    for body in (b"a1", b"a2", b"a3", b"a4", b"a5", b"a6"):
        await n1.publish("events", body)
    cluster.isolate(n1)
    restore(n2, image)
    n2.start()
    n3.start()
    await trio.sleep(20)
    with pytest.RaisesGroup(pytest.RaisesExc(AssertionError, match="refused")):
        await n3.publish("events", b"b1")
    cluster.heal()
    await trio.sleep(60)
    first, *others = [await read_stream(node, "events") for node in (n1, n2, n3)]
    assert first[:7] == [b"0", b"a1", b"a2", b"a3", b"a4", b"a5", b"a6"]
    assert others == [first, first]


@story(errors=REBUILT)
async def test_a_classic_queue_that_went_back_in_time_is_reported_and_refuses(cluster):
    n1, n2, _ = await cluster.start(3)
    await n2.declare("orders", "classic")
    await n1.publish("orders", b"acked long ago")
    image = await back_up(cluster, n2)
    assert await n1.drain("orders") == [b"acked long ago"]
    await n1.publish("orders", b"paid")
    restore(n2, image)
    n2.start()
    await cluster.ready(n2)
    await trio.sleep(10)
    assert "older copy" in record_of(cluster, "orders").lost
    async with n1.client() as client:
        publisher = await Publisher.on(client)
        publisher.send("orders", b"3")
        await publisher.answered()
    assert publisher.nacked


@story(errors=REBUILT)
async def test_a_snapshot_of_a_running_node_is_noticed_after_a_second(cluster):
    n1, n2, _ = await cluster.start(3)
    await n2.declare("orders", "classic")
    await trio.sleep(3)
    image = deepcopy(n2.disk._root)
    await n1.publish("orders", b"paid")
    await trio.sleep(1.1)
    for node in cluster.nodes:  # Only marks that are on disk survive this.
        node.cut_power()
    restore(n2, image)
    for node in cluster.nodes:
        node.start()
    await cluster.ready()
    assert "older copy" in record_of(cluster, "orders").lost


@story(errors=["leveret recover"])
async def test_a_restored_majority_changes_nothing_and_can_be_recovered(cluster):
    n1, n2, n3 = await cluster.start(3)
    await n1.declare("orders")
    images = {}
    for node in (n1, n2, n3):  # A backup takes the nodes one after another.
        await n1.publish("orders", node.name.encode())
        images[node] = await back_up(cluster, node)
    for node, image in images.items():
        restore(node, image)
    before = [contents(node) for node in cluster.nodes]

    for node in cluster.nodes:
        node.start()
    await trio.sleep(30)
    for node in cluster.nodes:
        assert "n1, n2 are older" in str(node.exits[0])
        assert "`leveret recover`" in str(node.exits[0])
    assert [contents(node) for node in cluster.nodes] == before

    log = cluster.timeline.logger("n3", lambda: True)
    assert await recover(n3.disk, DATA_DIR, lambda _: True, cluster.random, log)
    n3.start()
    await cluster.ready(n3)
    assert await n3.drain("orders") == [b"n1", b"n2", b"n3"]


@story(errors=[*REBUILT, "older copy"])
async def test_a_restored_node_that_started_alone_stops_when_it_meets_a_peer(cluster):
    n1, n2, _ = await cluster.start(3)
    await n1.declare("orders")
    image = await back_up(cluster, n2)
    await n1.publish("orders", b"paid")
    cluster.isolate(n2)
    restore(n2, image)
    n2.start()
    await trio.sleep(20)
    cluster.heal()
    await cluster.until(lambda: n2.exits)
    assert "older copy" in str(n2.exits[0])

    n2.start()
    await healed(cluster)
    assert kept_aside(n2)
    assert await n2.drain("orders") == [b"paid"]


@story(errors=["replica stopped"])
async def test_a_committed_entry_in_conflict_stops_the_replica(cluster, monkeypatch):
    """What is left when no mark shows the restore: the one node that knows better says so."""
    monkeypatch.setattr(BootHistory, "is_behind", lambda *_: False)
    n1, n2, n3 = await cluster.start(3, partition_handling="autoheal")
    await n1.declare("events", "stream")
    image = await back_up(cluster, n2)
    n3.crash()
    await n1.publish("events", b"confirmed")
    cluster.isolate(n1)
    restore(n2, image)
    n2.start()
    n3.start()
    await trio.sleep(20)
    await n3.publish("events", b"in its place")
    group = cluster.group_id("events")
    cluster.heal()
    await cluster.until(lambda: LOG_CONFLICT in n2.parts.cluster.alarms.of("n1"))

    assert group not in n1.groups
    kept = [path for path in n1.disk.files() if "damaged" in path.parts]
    assert any(b"confirmed" in n1.disk.synced_bytes(path) for path in kept)


@story()
async def test_a_node_that_restarts_often_is_not_taken_for_restored(cluster):
    n1, n2, n3 = await cluster.start(3)
    await n2.declare("orders", "classic")
    await n1.publish("orders", b"paid")
    await trio.sleep(2)
    n3.crash()  # Its mark for n2 becomes older than every boot that n2 remembers.
    for _ in range(REMEMBERED_BOOTS + 2):
        n2.cut_power()
        n2.start()
        await cluster.ready(n2)
    n3.start()
    await healed(cluster)
    assert await n3.drain("orders") == [b"paid"]


@story()
async def test_an_idle_cluster_stores_no_new_marks(cluster):
    nodes = await cluster.start(3)
    await trio.sleep(10)
    before = [node.disk.sync_count for node in nodes]
    await trio.sleep(30)
    assert [node.disk.sync_count for node in nodes] == before


@story()
async def test_a_waiting_node_can_be_stopped(cluster):
    n1, n2, n3 = await cluster.start(3)
    image = await back_up(cluster, n2)
    n1.crash()
    restore(n2, image)
    n2.start()
    await trio.sleep(30)
    assert n2.is_running and not n2.is_ready
    with pytest.raises(ConnectionLost):
        await n2.declare("orders")
    await n2.stop()
    assert not n2.exits and not kept_aside(n2) and n3.is_running


@pytest.mark.parametrize(
    ("mark", "is_behind"),
    [
        (SyncMark(7, 1, 40), False),
        (SyncMark(7, 1, 41), True),  # That boot went on after the copy was made.
        (SyncMark(7, 2, 900), False),  # The present boot.
        (SyncMark(7, 3, 40), True),  # A boot after the copy was made.
        (SyncMark(8, 3, 900), False),  # Another node.
    ],
)
def test_a_history_is_behind_the_marks_that_it_does_not_reach(mark, is_behind):
    history = BootHistory(7).with_boot(Boot(1, 0)).with_boot(Boot(2, 40))
    assert history.is_behind(mark) == is_behind
