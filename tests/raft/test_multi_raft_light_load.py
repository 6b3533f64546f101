"""What whole nodes leave out under a steady, light load."""

import trio

from chaos.sim.clients import Consumer, Publisher
from chaos.sim.story import story
from raft.compaction import LogCompactor
from raft.core import RaftCore
from tests.raft.multi_raft_support import QUEUE, orders, start_with_queue


@story()
async def test_a_consumers_follower_infers_the_commits_of_a_publisher_on_the_leader(
    cluster, monkeypatch
):
    leader, follower, _ = await start_with_queue(cluster)
    for node in cluster.others(leader):
        node.disk.sync_latency_s = 0.005  # So the leader syncs first.
    inferred_by, infer_commit = [], RaftCore._infer_commit

    def note_inference(core, *arguments):
        before = core.commit_index
        infer_commit(core, *arguments)
        inferred_by.extend([core.node] * (core.commit_index - before))

    async with leader.client() as near, follower.client() as far:
        publisher, consumer = await Publisher.on(near), await Consumer.on(far, QUEUE)
        await trio.sleep(1)
        monkeypatch.setattr(RaftCore, "_infer_commit", note_inference)
        for number in range(20):
            publisher.send(QUEUE, b"%d" % number)
            await publisher.confirmed()
            await consumer.received(number + 1)
            await trio.sleep(0.01)
        assert consumer.bodies == [b"%d" % number for number in range(20)]
        # Now and then the leader hears first from the other follower, and announces the commit.
        assert set(inferred_by) == {follower.name} and len(inferred_by) >= 15


@story()
async def test_a_busy_log_takes_only_the_snapshots_that_its_store_asks_for(cluster, monkeypatch):
    leader, *_ = await start_with_queue(cluster)
    replica, store = cluster.replicas(QUEUE)[leader], leader.parts.cluster.storage.store
    await leader.publish(QUEUE, *orders(0, 8))
    asks, snapshots, ask, capture = [], [], store.on_snapshots_wanted, LogCompactor.capture
    store.on_snapshots_wanted = lambda logs: asks.extend(logs) or ask(logs)
    monkeypatch.setattr(LogCompactor, "capture", lambda c: snapshots.append(c) or capture(c))

    for node in cluster.nodes:
        node.disk.sync_latency_s = 0.05
    async with leader.client() as client:
        publisher = await Publisher.on(client)
        for _ in range(300):  # Some are always unapplied, so some log always remains.
            publisher.send(QUEUE, b"x")
            await client.pause(0.02)
        await publisher.confirmed()
    assert 0 < snapshots.count(replica.compactor) <= asks.count(replica.log)
    await cluster.until(lambda: replica.log.base_index == replica.log.last_index)
