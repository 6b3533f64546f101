"""One node's fdatasync does not return, while its process and links stay up."""

import pytest
import trio

from chaos.client import ConnectionLost
from chaos.sim.clients import Consumer, Publisher
from chaos.sim.story import story
from cluster.registry import METADATA_GROUP
from tests.sim.support import SMALL, cast, healed, numbered

HUNG_S = 10_000  # Longer than any story.


@story()
async def test_publishers_on_the_healthy_majority_go_on(cluster):
    await cluster.start(3)
    await cluster.nodes[0].declare("orders", max_length=2)
    leader = await cluster.leader("orders")
    healthy, _ = cluster.others(leader)
    leader.disk.sync_latency_s = HUNG_S
    async with healthy.client(stall_s=600) as client:
        publisher = await Publisher.on(client)
        for _ in range(70):
            publisher.send("orders", bytes(4 << 20))
            await publisher.confirmed()
            await client.pause(0.1)
    await trio.sleep(10)
    assert cluster.leader_of("orders") not in (leader, None)
    assert "its disk does not answer" in leader.process.unready_reason


@story()
async def test_the_alarm_of_a_failed_node_blocks_nobody_else(cluster):
    hung, healthy, _ = await cast(cluster)
    hung.disk.sync_latency_s = HUNG_S
    await healthy.publish("orders", b"starts a sync")
    hung.memory_used_bytes = 1 << 40
    await trio.sleep(1)
    assert healthy.parts.flow.blocking_alarms
    await healthy.publish("orders", b"waits for the node to fail")
    assert hung.parts.flow.blocking_alarms


@story(errors=["writes are waiting for disk space"])
async def test_a_full_disk_is_not_hung_until_a_retried_write_does_not_return(cluster):
    cluster.limits = SMALL
    leader, healthy, _ = await cast(cluster)
    health = leader.parts.cluster.health
    leader.disk.capacity_bytes = 0
    await healthy.declare("needs a write")
    await cluster.until(lambda: cluster.timeline.find("writes are waiting", leader.name))
    await trio.sleep(30)
    assert not health.is_disk_hung
    assert not cluster.timeline.find("the disk does not answer")

    leader.hang_disk(every_call=False)
    await cluster.until(lambda: health.is_disk_hung, within_s=12)
    await healthy.publish("orders", b"confirmed by the others")
    assert cluster.leader_of("orders") not in (leader, None)


@story()
async def test_a_standby_replaces_a_voter_whose_disk_hangs(cluster):
    await cluster.start(4, each=[{}, {}, {}, {"role": "non-voter"}], promote_after=30)
    await cluster.nodes[0].declare("orders", non_voters=1)
    await trio.sleep(10)
    leader = await cluster.leader("orders")
    hung, _ = [node for node in cluster.nodes[:3] if node is not leader]
    hung.disk.sync_latency_s = HUNG_S
    for _ in range(12):
        await leader.publish("orders", b"x")
        await trio.sleep(10)
    for group in ("orders", METADATA_GROUP):
        assert hung.name not in cluster.replicas(group)[leader].core.config.voters


@pytest.mark.parametrize("kind", ["stream", "quorum"])
@pytest.mark.parametrize("role", ["leader", "follower"])
@story()
async def test_a_consumer_on_that_node_goes_on(cluster, kind, role):
    await cluster.start(3)
    await cluster.nodes[0].declare("events", kind)
    leader = await cluster.leader("events")
    follower, healthy = cluster.others(leader)
    hung = leader if role == "leader" else follower
    async with hung.client(stall_s=120) as reading, healthy.client() as client:
        consumer = await Consumer.on(reading, "events", 1000)
        hung.disk.sync_latency_s = HUNG_S
        publisher = await Publisher.on(client)
        for number, body in enumerate(numbered(300)):
            publisher.send("events", body)
            await publisher.confirmed()
            await client.pause(15 if number == 290 else 0)
        await reading.pause(120, lambda: len(consumer.bodies) == 300)
    assert consumer.bodies == numbered(300)


@story()
async def test_publishers_to_a_queue_that_lives_only_there_are_nacked(cluster):
    hung, n2, _ = await cluster.start(3)
    await hung.declare("orders", "classic")
    hung.disk.sync_latency_s = HUNG_S
    for node in (n2, n2):
        async with node.client(stall_s=15) as client:
            publisher = await Publisher.on(client)
            publisher.send("orders", b"x")
            await publisher.answered()
        assert publisher.nacked


@story()
async def test_new_queues_avoid_it_and_its_clients_go_once_its_metadata_is_stale(cluster):
    hung, n2, *_ = await cluster.start(4)
    async with hung.client(stall_s=600) as client:
        hung.disk.sync_latency_s = HUNG_S
        await n2.declare("starts a sync", "classic")
        await trio.sleep(11)
        await n2.declare("orders")
        assert hung not in cluster.replicas("orders")
        async with n2.client() as declaring:
            for number in range(300):  # More than a leader sends without an answer.
                await declaring.call(declaring.channel.exchange_declare, f"e{number}")
        with pytest.raises(ConnectionLost, match="its disk does not answer"):
            await client.pause(10)


@story()
async def test_the_node_resumes_when_its_disk_answers_again(cluster):
    hung, n2, _ = await cast(cluster)
    await hung.declare("own", "classic")
    usual_s, hung.disk.sync_latency_s = hung.disk.sync_latency_s, 60
    await n2.publish("orders", b"1")
    await cluster.until(lambda: not hung.is_ready)
    hung.disk.sync_latency_s = usual_s
    await n2.publish("orders", b"2")
    await cluster.until(lambda: hung.is_ready, within_s=120)
    await healed(cluster)
    await n2.publish("own", b"3")
    assert await hung.drain("orders") == [b"1", b"2"]
    assert not hung.parts.cluster.alarms.of(hung.name)


@story()
async def test_a_frozen_process_is_not_taken_for_a_hung_disk(cluster):
    n1, n2, _ = await cast(cluster)
    n1.disk.sync_latency_s = 1
    await n2.publish("orders", b"1")
    n1.pause()
    await trio.sleep(60)
    n1.resume()
    await trio.sleep(10)
    assert not cluster.timeline.find("does not answer")
