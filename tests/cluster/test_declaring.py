"""A declare costs few packets, and is still answered only once every node has the queue."""

from collections import Counter
from contextlib import suppress

import pytest
import trio

from chaos.client import ConnectionLost
from chaos.sim.story import story
from cluster.applied_reports import REPORT_WAIT_S, AppliedReports
from cluster.leases import AWAIT_APPLIED
from cluster.messenger import PeerMessenger
from cluster.registry import METADATA_GROUP
from raft import first_elections, multi_raft
from raft.messages import LeaderResignation

QUORUM = {"x-queue-type": "quorum"}


@pytest.fixture
def calls(monkeypatch):
    """Counts the calls between nodes, by name."""
    counts, call = Counter(), PeerMessenger.call

    async def counting(messenger, node, procedure, request):
        counts[procedure.name] += 1
        return await call(messenger, node, procedure, request)

    monkeypatch.setattr(PeerMessenger, "call", counting)
    return counts


async def declare(client, name, **arguments):
    arguments = QUORUM | arguments
    await client.call(client.channel.queue_declare, name, durable=True, arguments=arguments)


def has_queue(node, name):
    return name in node.parts.catalog.now.vhosts["/"].queues


@story()
async def test_no_node_need_be_asked_whether_it_has_a_new_queue(cluster, calls):
    for node in await cluster.start(3):
        await node.declare(f"first of {node.name}")
        calls.clear()
        await node.declare(node.name)
        assert all(has_queue(each, node.name) for each in cluster.nodes)
        assert calls[AWAIT_APPLIED.name] == 0


@pytest.mark.parametrize("delay_s", [REPORT_WAIT_S / 2, 4 * REPORT_WAIT_S])
@story()
async def test_a_declare_waits_for_a_node_that_hears_of_it_late(cluster, delay_s):
    await cluster.start(3)
    leader = await cluster.leader(METADATA_GROUP)
    author, late = cluster.others(leader)
    await author.declare("first")
    cluster.network.set_delay(leader.ip, late.ip, delay_s)
    async with author.client() as client:
        await declare(client, "second")
        assert has_queue(late, "second")


@story()
async def test_nodes_that_send_no_reports_are_asked_at_once(cluster, calls, monkeypatch):
    monkeypatch.setattr(AppliedReports, "send", lambda *_: None)  # As in the first release.
    node, *_ = await cluster.start(3)
    async with node.client() as client:
        with trio.fail_after(REPORT_WAIT_S):
            await declare(client, "q")
    assert all(has_queue(each, "q") for each in cluster.nodes)
    assert calls[AWAIT_APPLIED.name] == 2


async def declare_many(cluster, count):
    async with cluster.nodes[0].client() as client:
        for number in range(count):
            await declare(client, f"q{number}")
    await cluster.until(lambda: all(cluster.leader_of(f"q{n}") for n in range(count)))


@story()
async def test_the_elections_of_many_new_queues_share_packets_and_syncs(cluster, monkeypatch):
    nodes, count = await cluster.start(3), 90
    packets, schedule = [], cluster.network.schedule
    monkeypatch.setattr(cluster.network, "schedule", lambda s: (packets.append(s), schedule(s)))
    syncs = [node.parts.cluster.health.sync_latencies for node in nodes]
    syncs_before = sum(sum(each.counts) for each in syncs)
    await declare_many(cluster, count)
    assert len(packets) < 17 * count
    assert sum(sum(each.counts) for each in syncs) - syncs_before < 5 * count
    leaders = Counter(cluster.leader_of(f"q{number}") for number in range(count))
    assert set(leaders.values()) == {count // 3}


@pytest.mark.parametrize("locator", ["balanced", "client-local"])
@story()
async def test_a_new_queue_that_a_client_uses_waits_for_no_tick(cluster, monkeypatch, locator):
    node, *_ = await cluster.start(3)
    monkeypatch.setattr(multi_raft, "TICK_S", 60)
    monkeypatch.setattr(first_elections, "BURST_S", 60)
    await trio.sleep(1)
    async with node.client() as client:
        for name in "abcdef":
            await declare(client, name, **{"x-queue-leader-locator": locator})
            with trio.fail_after(1):
                await node.publish(name, b"first")


@story()
async def test_no_election_is_put_off_while_a_node_may_run_the_first_release(cluster, monkeypatch):
    await cluster.start(3, hold_upgrade=True)
    monkeypatch.setattr(multi_raft, "TICK_S", 60)
    await trio.sleep(1)
    with trio.fail_after(5):
        await declare_many(cluster, 12)


@pytest.mark.parametrize("after_s", [0, 0.01, 0.03])
@story()
async def test_new_queues_survive_a_power_cut_before_their_first_election(cluster, after_s):
    nodes, names = await cluster.start(3), list("abcdef")
    with suppress(ConnectionLost):
        async with nodes[0].client() as client:
            for name in names:
                await declare(client, name)
            await trio.sleep(after_s)
            for node in nodes:
                node.cut_power()
            for node in nodes:
                node.start()
    await cluster.ready()
    for name in names:
        await nodes[1].publish(name, b"after")
        assert await nodes[2].drain(name) == [b"after"]


async def use_exclusive_queue(node):
    async with node.client() as client:
        await client.call(client.channel.queue_declare, "", exclusive=True)


@story()
async def test_deleting_an_exclusive_queue_sends_nothing_but_its_commit(cluster, monkeypatch):
    await cluster.start(3)
    node, _ = cluster.others(await cluster.leader(METADATA_GROUP))
    others = cluster.others(node)
    batches, send = [], PeerMessenger.send_batch

    def recording(messenger, worker, messages):
        batches.append({type(message) for message in messages})
        send(messenger, worker, messages)

    monkeypatch.setattr(PeerMessenger, "send_batch", recording)
    for _ in range(10):
        await use_exclusive_queue(node)
    assert batches.count({LeaderResignation}) <= len(others)
    await trio.sleep(1)
    assert sum(LeaderResignation in batch for batch in batches) == 10 * len(others)
