"""A queue or stream that has lost its majority is forced online from a survivor."""

from math import inf

import pytest
import trio

from chaos.client import ConnectionLost
from chaos.sim.clients import Consumer, Publisher
from chaos.sim.story import story
from tests.broker.diagnosis.support import the_finding
from tests.broker.http.support import Api
from tests.sim.support import SMALL, checkpoint, healed, numbered, rot

FORCE = "queues/%2F/orders/force-online"


async def three_of_five(cluster, kind="quorum", **settings):
    """The leader of a new queue, its two followers, and the two other nodes."""
    first, *_ = await cluster.start(5, **settings)
    await first.declare("orders", kind)
    leader = await cluster.leader("orders")
    await trio.sleep(1)
    holders = [leader, *(node for node in cluster.replicas("orders") if node is not leader)]
    return *holders, *cluster.others(*holders)


async def kill(*nodes):
    await trio.sleep(0.5)
    for node in nodes:
        node.cut_power()
    await trio.sleep(4)


async def reaches(api, state):
    with trio.fail_after(60):
        while (progress := await api.get(FORCE))["state"] != state:
            await trio.sleep(0.05)
    return progress


def stored_groups(node):
    return sorted(group for each in node.workers for group in each.cluster.storage.store.logs)


@story()
async def test_a_queue_continues_with_its_bindings_and_its_old_replicas_are_fenced(cluster):
    leader, follower, survivor, other, _ = await three_of_five(cluster, workers=2)
    api, old_group = Api(other), cluster.group_id("orders")
    await api.ok("POST", "bindings/%2F/e/amq.fanout/q/orders")
    async with other.client() as client:
        publisher = await Publisher.on(client)
        consumer = await Consumer.on(client, "orders", prefetch=1)
        publisher.send("", b"held", b"waiting", exchange="amq.fanout")
        await publisher.confirmed()
        assert "needs no forcing" in (await api("POST", FORCE)).reason
        await trio.sleep(0.5)
        cluster.isolate(survivor)
        await leader.publish("orders", b"lost")
        await trio.sleep(1.5)  # Until its links are down, what was sent could still arrive.
        leader.crash()
        follower.crash()
        cluster.heal()
        await trio.sleep(5)

        plan = await api.ok("POST", FORCE, dry_run="true")
        assert (plan["node"], plan["survivors"][0]["messages"]) == (survivor.name, 2)
        assert sorted(plan["missing"]) == sorted([leader.name, follower.name])
        assert await api.get(FORCE) == {"state": "offline"}
        await api.ok("POST", FORCE)
        with pytest.raises(ConnectionLost, match="cancel"):
            await consumer.received(2)
    async with other.client() as client:
        publisher = await Publisher.on(client)
        publisher.send("", b"new", exchange="amq.fanout")
        await publisher.confirmed()

    leader.start()
    follower.start()
    await healed(cluster)
    assert len(cluster.replicas("orders")) == 3
    assert all(old_group not in stored_groups(node) for node in cluster.nodes)
    assert await leader.drain("orders") == [b"held", b"waiting", b"new"]
    [entry] = await api.get("audit", action="queue.forced_online")
    assert (entry["user"], entry["name"]) == ("admin", "orders")
    assert entry["details"]["survivor"] == survivor.name


@story()
async def test_what_a_cut_off_old_majority_confirms_reaches_the_forced_queue(cluster):
    leader, follower, survivor, *_ = await three_of_five(cluster, partition_handling="autoheal")
    await leader.publish("orders", b"before")
    await trio.sleep(0.5)
    cluster.isolate(leader, follower)
    await trio.sleep(5)
    await Api(survivor).ok("POST", FORCE)
    await survivor.publish("orders", b"forced")
    await leader.publish("orders", b"cut off")

    cluster.heal()
    await trio.sleep(10)

    assert await leader.drain("orders") == [b"before", b"forced", b"cut off"]


@story()
async def test_a_stream_keeps_its_offsets_although_the_copy_is_interrupted(cluster):
    cluster.limits = SMALL
    leader, follower, survivor, other, _ = await three_of_five(cluster, "stream")
    api, bodies = Api(other), numbered(30, size_bytes=30_000)
    for body in bodies:
        await leader.publish("orders", body)
    await kill(leader, follower)
    survivor.disk.sync_latency_s = 0.2

    await api.ok("POST", FORCE)
    await trio.sleep(1)
    assert 0 < (await reaches(api, "copying"))["percent"] < 100
    assert "still copying" in (await api("POST", FORCE)).reason
    survivor.cut_power()
    survivor.disk.sync_latency_s = 0.001
    survivor.start()
    await reaches(api, "running")
    await other.publish("orders", b"new")

    async with other.client() as client:
        start = {"x-stream-offset": 28}
        reader = await Consumer.on(client, "orders", prefetch=9, arguments=start)
        await reader.received(3)
    assert reader.bodies == [*bodies[28:], b"new"]


@story()
async def test_the_best_survivor_is_chosen_and_another_serves_if_its_copy_fails(cluster):
    cluster.limits = SMALL
    first, *_ = await cluster.start(5)
    await first.declare("orders", "quorum", quorum_initial_group_size=4)
    await first.publish("orders", b"on both")
    await trio.sleep(1)
    leader = await cluster.leader("orders")
    follower, behind, best = (node for node in cluster.replicas("orders") if node is not leader)
    await checkpoint(best)
    behind.crash()
    await leader.publish("orders", b"on one")
    await kill(leader, follower)
    behind.start()
    await cluster.ready()
    await trio.sleep(5)
    api = Api(behind)

    plan = await api.ok("POST", FORCE, dry_run="true")
    assert [(each["node"], each["messages"]) for each in plan["survivors"]] == [
        (best.name, 2),
        (behind.name, 1),
    ]
    assert "has no usable replica" in (await api("POST", FORCE, {"node": leader.name})).reason
    rot(best, b"on both", ".segment")
    await api.ok("POST", FORCE)
    assert "try to force it again" in (await reaches(api, "lost"))["reason"]
    assert "delete" not in (await the_finding(api, "queue_lost"))["advice"]

    await api.ok("POST", FORCE, {"node": behind.name})
    await reaches(api, "running")
    assert await best.drain("orders") == [b"on both"]


@story()
async def test_wiped_voters_are_no_majority_and_a_lost_cluster_is_sent_to_recover(cluster):
    leader, follower, survivor, other, last = await three_of_five(cluster)
    await leader.publish("orders", b"paid")
    await kill(leader, follower)
    for node in (leader, follower):
        node.wipe()
        node.start()
    await cluster.ready()
    await trio.sleep(10)
    api = Api(other)
    assert await api.get(FORCE) == {"state": "offline"}
    assert "force_queue_online" in (await the_finding(api, "queue_unavailable"))["advice"]

    survivor.parts.cluster.storage.store.free_bytes = lambda: 10
    assert "has only 10 free" in (await api("POST", FORCE)).reason
    del survivor.parts.cluster.storage.store.free_bytes
    await api.ok("POST", FORCE)
    assert await last.drain("orders") == [b"paid"]

    await kill(leader, follower, survivor)
    answer = await api("POST", FORCE)
    assert (answer.status, "leveret recover" in answer.reason) == (503, True)


@story()
async def test_a_queue_whose_consumer_waited_through_the_outage_does_not_expire(cluster):
    leader, follower, survivor, other, _ = await three_of_five(cluster)
    api = Api(other)
    await api.ok("PATCH", "queues/%2F/orders", {"arguments": {"x-expires": 10_000}})
    await leader.publish("orders", b"held", b"waiting")
    async with other.client() as client:
        await (await Consumer.on(client, "orders", prefetch=1)).received(1)
        await kill(leader, follower)
        await trio.sleep(10)
        await api.ok("POST", FORCE)
    await trio.sleep(3)
    assert await survivor.drain("orders") == [b"held", b"waiting"]


@story()
async def test_replicas_that_only_the_asked_node_cannot_reach_are_not_given_up(cluster):
    leader, follower, survivor, other, _ = await three_of_five(cluster)
    cluster.partition([leader, follower], [survivor, other])
    await trio.sleep(8)
    await leader.publish("orders", b"paid")

    answer = await Api(other)("POST", FORCE)

    assert answer.status == 400 and "is running, and did not answer" in answer.reason
    cluster.heal()
    await healed(cluster)
    assert await other.drain("orders") == [b"paid"]


@story()
async def test_a_non_voter_can_be_forced_after_the_voter_was_forgotten(cluster):
    first, *_ = await cluster.start(3, promote_after=inf)
    await first.declare("orders", "quorum", quorum_initial_group_size=1, non_voters=1)
    await first.publish("orders", b"paid")
    await trio.sleep(1)
    voter = await cluster.leader("orders")
    [survivor] = (node for node in cluster.replicas("orders") if node is not voter)
    await kill(voter)
    api = Api(survivor)
    await api.ok("DELETE", f"nodes/{voter.name}", force="true")
    await reaches(api, "lost")
    survivor.restart()
    await trio.sleep(8)
    api = Api(survivor)

    assert "force_queue_online orders" in (await the_finding(api, "queue_lost"))["advice"]
    await api.ok("POST", FORCE)
    assert await survivor.drain("orders") == [b"paid"]


@story()
async def test_of_two_operators_who_force_at_once_one_is_refused(cluster):
    leader, follower, survivor, *others = await three_of_five(cluster)
    await leader.publish("orders", b"paid")
    await kill(leader, follower)
    statuses = []

    async def force(node):
        statuses.append((await Api(node)("POST", FORCE)).status)

    async with trio.open_nursery() as nursery:
        for node in others:
            nursery.start_soon(force, node)

    assert sorted(statuses) == [200, 400]
    assert await survivor.drain("orders") == [b"paid"]
