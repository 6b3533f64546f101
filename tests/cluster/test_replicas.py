"""Non-voters, promotion, policies and an operator's choices."""

from collections import Counter

import pytest
import trio

from chaos.sim.clients import Consumer
from chaos.sim.story import story
from cluster.registry import METADATA_GROUP
from tests.cluster.support import (
    THREE_AND_FOUR,
    ZONES,
    api,
    confirm_time_s,
    done,
    refused,
    set_policy,
    settled,
    voters_and_non_voters,
    zones_of,
)

REPLICAS = "queues/quorum/%2F/q/replicas"


@story()
async def test_frozen_non_voters_delay_no_confirm_and_serve_consumers_afterwards(cluster):
    n1, _, _, *standbys = await cluster.start(7, THREE_AND_FOUR)
    await n1.declare("q", non_voters=4)
    assert await settled(cluster, "q", 3, 4) == (["n1", "n2", "n3"], ["n4", "n5", "n6", "n7"])

    for node in standbys:
        node.pause()
    assert await confirm_time_s(n1) < 0.05
    await trio.sleep(4)
    assert await confirm_time_s(n1) < 0.05

    for node in standbys:
        node.resume()
    await trio.sleep(2)
    async with standbys[0].client() as client:
        await (await Consumer.on(client, "q")).received(2)


@story()
async def test_the_original_voters_die_one_by_one_and_return_without_votes(cluster):
    nodes = await cluster.start(7, THREE_AND_FOUR, promote_after=3)
    await nodes[0].declare("q", non_voters=4)
    await settled(cluster, "q", 3, 4)

    for victim in nodes[:3]:
        await nodes[6].publish("q", victim.name.encode())
        victim.crash()
        await trio.sleep(2)
        assert victim.name in voters_and_non_voters(cluster, "q")[0]
        await trio.sleep(2)
        for group in ("q", METADATA_GROUP):
            voters, _ = voters_and_non_voters(cluster, group)
            assert victim.name not in voters
            assert zones_of(cluster, voters) == "abc"
    assert await nodes[6].drain("q") == [b"n1", b"n2", b"n3"]

    for node in nodes[:3]:
        node.start()
    await trio.sleep(12)
    assert {"n1", "n2", "n3"} <= set(voters_and_non_voters(cluster, "q")[1])
    await done(nodes[0], "POST", "rebalance/queues")
    await cluster.until(lambda: voters_and_non_voters(cluster, "q")[0] == ["n1", "n2", "n3"])


@pytest.mark.parametrize(("promote_after", "victims"), [(2, 2), (float("inf"), 1)])
@story()
async def test_no_promotion_by_a_minority_or_when_it_is_off(cluster, promote_after, victims):
    nodes = await cluster.start(5, THREE_AND_FOUR, promote_after=promote_after)
    await nodes[0].declare("q", non_voters=2)
    await settled(cluster, "q", 3, 2)

    for node in nodes[:victims]:
        node.crash()
    await trio.sleep(35)
    for replica in cluster.replicas("q").values():
        assert sorted(replica.core.config.voters) == ["n1", "n2", "n3"]


@story()
async def test_votes_spread_out_again_when_a_lost_zone_returns(cluster):
    nodes = await cluster.start(5, ZONES, promote_after=2)
    await nodes[0].declare("q", non_voters=2)
    await settled(cluster, "q", 3, 2)

    nodes[2].cut_power()
    await trio.sleep(5)
    assert zones_of(cluster, voters_and_non_voters(cluster, "q")[0]) in ("aab", "abb")
    nodes[2].start()
    await cluster.until(lambda: zones_of(cluster, voters_and_non_voters(cluster, "q")[0]) == "abc")


@story()
async def test_a_policy_resizes_a_live_queue_but_leaves_an_operators_choices(cluster):
    n1, *_ = await cluster.start(5, ZONES)
    await n1.declare("q")
    await n1.publish("q", b"kept")
    (barred, *_), _ = await settled(cluster, "q", 3)
    pinned = next(node.name for node in cluster.nodes if node not in cluster.replicas("q"))

    await done(n1, "DELETE", f"{REPLICAS}/delete", node=barred)
    await done(n1, "POST", f"{REPLICAS}/add", node=pinned, membership="non_voter")
    await settled(cluster, "q", 2, 1)
    (await cluster.leader(METADATA_GROUP)).restart()
    await trio.sleep(3)
    assert (await settled(cluster, "q", 2, 1))[1] == [pinned]

    await set_policy(n1, non_voters=2)
    voters, non_voters = await settled(cluster, "q", 3, 1)
    assert barred not in voters
    assert non_voters == [pinned]
    assert await n1.drain("q") == [b"kept"]


@story()
async def test_ha_mode_replicates_a_classic_queue_in_place(cluster):
    n1, n2, n3 = await cluster.start(3)
    await n1.declare("q", "classic")
    await n1.publish("q", b"before")

    await set_policy(n2, ha_mode="all")
    await n1.publish("q", b"during")
    await settled(cluster, "q", 3)
    n1.wipe()
    await n2.declare("q", "classic")
    await n2.publish("q", b"after")
    n1.start()
    await settled(cluster, "q", 3)

    await set_policy(n2, ha_mode="nodes", ha_params=["rabbit@n3", "rabbit@elsewhere"])
    assert await settled(cluster, "q", 1) == (["n3"], [])
    await set_policy(n2)
    assert await n3.drain("q") == [b"before", b"during", b"after"]


@story()
async def test_a_change_that_would_cost_the_quorum_is_refused(cluster):
    n1, _, n3 = await cluster.start(3)
    await n1.declare("q")
    await n1.declare("alone", "classic")
    await settled(cluster, "q", 3)
    n3.crash()

    assert "no quorum for queue 'q'" in await refused(n1, "DELETE", f"{REPLICAS}/delete", node="n2")
    for method, path in (("POST", "nodes/n2/drain"), ("DELETE", "nodes/n2")):
        assert "the cluster's metadata, queue 'q' in" in await refused(n1, method, path)
    assert "not a node" in await refused(n1, "POST", f"{REPLICAS}/add", node="n9")
    assert "ha-mode" in await refused(n1, "POST", "queues/quorum/%2F/alone/replicas/add", node="n2")

    await done(n1, "DELETE", f"{REPLICAS}/delete", node="n3")
    await done(n1, "DELETE", f"{REPLICAS}/delete", node="n2")
    assert "only replica" in await refused(n1, "DELETE", f"{REPLICAS}/delete", node="n1")
    await n1.publish("q", b"still writable")


@pytest.mark.parametrize("kind", ["quorum", "stream"])
@story()
async def test_growing_shrinking_and_moving(cluster, kind):
    n1, *_ = await cluster.start(4)
    await n1.declare("q", kind)
    await done(n1, "PUT", f"queues/{kind}/%2F/q/replicas", nodes=["n1", "n2", "n3"])
    await n1.publish("q", b"x")

    await done(n1, "POST", f"queues/{kind}/replicas/on/n4/grow", queue_pattern="^other")
    await done(n1, "POST", f"queues/{kind}/replicas/on/n4/grow", strategy="even")
    assert await settled(cluster, "q", 3) == (["n1", "n2", "n3"], [])
    await done(n1, "POST", f"queues/{kind}/replicas/on/n4/grow")
    await done(n1, "DELETE", f"queues/{kind}/replicas/on/n1/shrink")
    assert await settled(cluster, "q", 3) == (["n2", "n3", "n4"], [])

    cluster["n4"].crash()
    await n1.publish("q", b"y")
    _, rows = await api(n1, "GET", f"queues/{kind}/%2F/q/status")
    assert sorted(row["state"] for row in rows) == ["follower", "leader", "unreachable"]
    assert [(row["membership"], row.get("lag")) for row in rows].count(("voter", 0)) == 2


@story()
async def test_a_drained_node_leads_and_serves_nothing_until_it_is_revived(cluster):
    n1, n2, _ = await cluster.start(3)
    queues = [f"q{number}" for number in range(6)]
    for queue in queues:
        await n1.declare(queue)

    await done(n1, "POST", "nodes/n2/drain")
    await trio.sleep(2)
    assert not n2.is_ready
    assert all(cluster.leader_of(group) not in (n2, None) for group in (METADATA_GROUP, *queues))

    await done(n2, "POST", "nodes/n2/revive")
    await done(n2, "POST", "rebalance/queues")
    await trio.sleep(2)
    assert list(Counter(map(cluster.leader_of, queues)).values()) == [2, 2, 2]
    await n2.publish("q0", b"welcome back")


@story()
async def test_a_new_replica_copies_at_a_bounded_rate_while_the_queue_works(cluster):
    n1, n2 = await cluster.start(2, copy_rate=1 << 20)
    await n1.declare("q", quorum_initial_group_size=1, queue_leader_locator="client-local")
    for _ in range(6):
        await n1.publish("q", bytes(1 << 20))

    await done(n1, "POST", f"{REPLICAS}/add", node="n2")
    await trio.sleep(3)
    assert voters_and_non_voters(cluster, "q") == (["n1"], ["n2"])
    assert await confirm_time_s(n2) < 0.05
    await settled(cluster, "q", 2)


@story()
async def test_a_replica_leaves_the_status_when_it_leaves_the_members(cluster):
    n1, _, _ = await cluster.start(3)
    await n1.declare("q")
    await cluster.leader("q")
    await api(n1, "DELETE", "queues/quorum/%2F/q/replicas/delete", node="n3")
    with trio.fail_after(10):
        while "n3" in (await api(n1, "GET", "queues/%2F/q")).body["members"]:
            await trio.sleep(0.001)
    _, rows = await api(n1, "GET", "queues/quorum/%2F/q/status")
    assert sorted(row["node"] for row in rows) == ["n1", "n2"]
