"""What clients see on each side of a cut, in each mode."""

import pytest
import trio

from chaos.client import ConnectionLost
from chaos.sim.clients import Publisher
from chaos.sim.story import story
from cluster.partitions import MODES
from cluster.registry import METADATA_GROUP
from tests.cluster.support import THREE_AND_FOUR, inside, join


async def hang_up_reason(client, within_s):
    with pytest.raises(ConnectionLost) as loss:
        await client.pause(within_s)
    return str(loss.value)


@story()
async def test_a_minority_pauses_says_why_and_resumes_by_itself(cluster):
    n1, _, n3 = await cluster.start(3)
    await n1.declare("q")
    async with n3.client() as client:
        cluster.isolate(n3)
        assert "320 CONNECTION_FORCED - this node is paused" in await hang_up_reason(client, 5)
    with pytest.raises(ConnectionLost):
        await n3.publish("q", b"refused")
    await n1.publish("q", b"majority")

    seen = (await inside(n3).health.partition_statuses())["n3"]
    assert (seen.is_paused, sorted(seen.unreachable_since_ms)) == (True, ["n1", "n2"])
    assert 2000 < seen.decided_at_ms - seen.unreachable_since_ms["n1"] < 3000
    assert cluster.timeline.find("clients are turned away", "n3")

    cluster.heal()
    await cluster.until(lambda: n3.is_ready, within_s=5)
    assert await n3.drain("q") == [b"majority"]


@story()
async def test_autoheal_serves_what_is_safe_and_drops_what_was_revoked(cluster):
    n1, _, n3 = await cluster.start(3, partition_handling="autoheal")
    await n3.declare("q")
    await n3.declare("own", "classic")
    async with n3.client(stall_s=5) as client, n3.client() as owner:
        await owner.call(owner.channel.queue_declare, "private", exclusive=True)
        publisher = await Publisher.on(client)
        cluster.isolate(n3)
        publisher.send("q", b"in doubt")
        await publisher.answered()
        publisher.send("own", b"safe")
        await publisher.answered()
        assert (publisher.nacked, publisher.acked) == ([1], [2])

        await trio.sleep(3)
        cluster.heal()
        assert "exclusive queues were deleted" in await hang_up_reason(owner, 5)
        publisher.send("q", b"healed")
        await publisher.answered()
        assert publisher.acked == [2, 3]
    assert await n1.drain("own") == [b"safe"]


@pytest.mark.parametrize("mode", ["autoheal", "pause-minority"])
@story()
async def test_a_node_that_starts_without_a_majority_follows_its_mode(cluster, mode):
    n1, n2 = await cluster.start(2, partition_handling=mode)
    await n1.declare("own", "classic")
    await n1.publish("own", b"kept")
    n2.crash()
    n1.restart()

    await trio.sleep(6)
    assert n1.is_ready == (mode == "autoheal")
    if n1.is_ready:
        await n1.publish("own", b"alone")
    n2.start()
    await cluster.ready()
    assert await n2.drain("own") == [b"kept", b"alone"][: 1 + (mode == "autoheal")]


def even_split(cluster):
    cluster.isolate(*cluster.nodes[:2])


def deaf_leader(cluster):
    leader = cluster.leader_of(METADATA_GROUP)
    for node in cluster.others(leader):
        cluster.cut(node, leader)


def no_node_reaches_all(cluster):
    n1, n2, n3, n4 = cluster.nodes
    cluster.partition([n1], [n2])
    cluster.partition([n3], [n4])


@pytest.mark.parametrize(
    ("cut", "paused"), [(even_split, 2), (deaf_leader, 1), (no_node_reaches_all, 1)]
)
@story()
async def test_exactly_one_side_goes_on(cluster, cut, paused):
    nodes = await cluster.start(4)
    cut(cluster)
    await trio.sleep(5)
    serving = [node for node in nodes if node.is_ready]
    assert len(serving) == 4 - paused
    await serving[0].declare("made in the cut", "classic")

    cluster.heal()
    await cluster.until(lambda: all(node.is_ready for node in nodes), within_s=5)


@pytest.mark.parametrize("mode", MODES)
@pytest.mark.parametrize("stranded", [0, 1])
@story()
async def test_in_a_bridged_cut_the_bridge_leads_and_every_node_serves(cluster, mode, stranded):
    nodes = await cluster.start(3, partition_handling=mode)
    for node in nodes:
        await node.declare(f"of {node}")
    await trio.sleep(3)
    ends = [nodes[stranded], nodes[2]]

    cluster.partition(ends[:1], ends[1:])
    with trio.fail_after(2.2):
        for node, other in (ends, ends[::-1]):
            await node.publish(f"of {other}", b"across")

    await trio.sleep(5)
    elections = cluster.timeline.find("elected leader")
    await trio.sleep(20)
    assert cluster.timeline.find("elected leader") == elections
    assert [inside(node).health.pause_count for node in nodes] == [0, 0, 0]


@story()
async def test_a_node_that_dies_and_returns_moves_no_other_leader(cluster):
    n1, _, n3 = await cluster.start(3)
    await n1.declare("q")
    await cluster.leader("q")
    elections = cluster.timeline.find("elected leader")
    for end in (n3.crash, n3.cut_power):
        await trio.sleep(5)
        end()
        await trio.sleep(5)
        n3.start()
    await trio.sleep(5)
    assert cluster.timeline.find("elected leader") == elections


@story()
async def test_stalls_elections_and_lost_non_voters_pause_nothing(cluster):
    n1, n2, n3, *standbys = await cluster.start(7, THREE_AND_FOUR)
    for node in standbys:
        node.crash()
    for node in (n1, n2, n3):
        node.pause()
        await trio.sleep(4)
        node.resume()
        await trio.sleep(2)
    assert [inside(node).health.pause_count for node in (n1, n2, n3)] == [0, 0, 0]


@story()
async def test_a_flapping_link_pauses_a_node_once(cluster):
    _, _, n3 = await cluster.start(3)
    for _ in range(5):
        cluster.isolate(n3)
        await trio.sleep(4)
        cluster.heal()
        await cluster.until(lambda: inside(n3).health.has_metadata_leader)
        for node in cluster.others(n3):
            cluster.network.reset_connections(node.ip, n3.ip)
    assert inside(n3).health.pause_count == 1
    await cluster.ready()


@story()
async def test_auto_chooses_anew_when_a_node_joins_but_not_when_one_fails(cluster):
    n1, _ = await cluster.start(2)
    assert (await inside(n1).health.partition_statuses())["n1"].mode == "autoheal"
    (await join(cluster, n1)).crash()
    await trio.sleep(5)
    assert (await inside(n1).health.partition_statuses())["n1"].mode == "pause-minority"
