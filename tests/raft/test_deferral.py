"""Under a light load one follower gets entries in batches, and a confirm hardly depends on it."""

from collections import Counter

import pytest
import trio

from chaos.sim.clients import Publisher
from chaos.sim.story import story
from cluster.messenger import PeerMessenger
from raft.deferral import SMALL_ENTRY_BYTES
from raft.leadership import TICK_S
from raft.messages import AppendEntries
from tests.raft.multi_raft_support import QUEUE, caught_up

COUNT = 200


@pytest.fixture
def appends(monkeypatch):
    """Counts the messages with entries, by the node that they are sent to."""
    counts, send_batch = Counter(), PeerMessenger.send_batch

    def count(messenger, worker, messages):
        counts[worker] += sum(
            type(each) is AppendEntries and bool(each.entries) for each in messages
        )
        send_batch(messenger, worker, messages)

    monkeypatch.setattr(PeerMessenger, "send_batch", count)
    return counts


async def start(cluster, appends):
    """Returns the queue's leader, and then its followers."""
    n1, *_ = await cluster.start(3)
    await n1.declare(QUEUE)
    await trio.sleep(2)
    for node in cluster.nodes:
        node.disk.sync_latency_s = 0.0002
    appends.clear()
    leader = await cluster.leader(QUEUE)
    return leader, *cluster.others(leader)


async def confirm_times(node, body=b"x", before_each=lambda number: None):
    """Publish one message at a time, and return how long each confirm took."""
    times_s = []
    async with node.client() as client:
        publisher = await Publisher.on(client)
        for number in range(COUNT):
            before_each(number)
            started_at = trio.current_time()
            publisher.send(QUEUE, body)
            await publisher.answered()
            times_s.append(trio.current_time() - started_at)
        assert len(publisher.acked) == COUNT
    return times_s


@pytest.mark.parametrize("slow", [0, 1])
@story()
async def test_the_slower_follower_gets_batches_and_misses_nothing(cluster, appends, slow):
    leader, *followers = await start(cluster, appends)
    deferred = followers.pop(slow)
    deferred.disk.sync_latency_s = 0.01
    await confirm_times(leader)
    assert appends[followers[0].name] >= COUNT > 3 * appends[deferred.name]
    await trio.sleep(2 * TICK_S)
    logs = {node: replica.log for node, replica in cluster.replicas(QUEUE).items()}
    assert logs[deferred].last_index == logs[leader].last_index
    await caught_up(cluster, deferred)


@pytest.mark.parametrize("with_client", [0, 1])
@story()
async def test_a_follower_with_a_client_gets_each_entry_at_once(cluster, appends, with_client):
    _, *followers = await start(cluster, appends)
    node = followers.pop(with_client)
    await confirm_times(node)
    assert appends[node.name] >= COUNT > 2 * appends[followers[0].name]


@story()
async def test_large_entries_go_to_both_at_once(cluster, appends):
    leader, *followers = await start(cluster, appends)
    await confirm_times(leader, bytes(SMALL_ENTRY_BYTES + 1))
    assert min(appends[node.name] for node in followers) >= COUNT


@story()
async def test_a_chosen_follower_that_stalls_delays_one_confirm_by_a_tick(cluster, appends):
    leader, *followers = await start(cluster, appends)

    def stall_the_chosen(number):
        if number == 20:
            max(followers, key=lambda node: appends[node.name]).pause()

    *others_s, longest_s = sorted(await confirm_times(leader, before_each=stall_the_chosen))
    assert others_s[-1] < longest_s < TICK_S + others_s[-1]
    assert others_s[-1] < TICK_S / 4


@story()
async def test_the_voters_may_change_while_the_followers_are_timed(cluster):
    n1, *_ = nodes = await cluster.start(4)
    await n1.declare(QUEUE)
    async with trio.open_nursery() as nursery:

        async def publish_forever():
            while True:
                await confirm_times(n1)

        nursery.start_soon(publish_forever)
        for left_out in nodes[1:] * 2:
            voters = cluster.others(left_out)
            cluster.move(QUEUE, voters, voters=3)
            await cluster.until(lambda voters=voters: set(cluster.replicas(QUEUE)) == set(voters))
        nursery.cancel_scope.cancel()
    assert all(node.is_running for node in nodes)
