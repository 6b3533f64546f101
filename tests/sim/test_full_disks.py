"""A disk that fills beyond its alarm is freed by clients alone, and the node recovers."""

import pytest
import trio
from msgspec.structs import replace

from chaos.sim.clients import Publisher
from chaos.sim.shortage import LIMITS, DiskShortage
from chaos.sim.story import story
from storage.limits import KIB
from tests.sim.support import checkpoint, read_stream


async def start(cluster, count, queues=1, limits=LIMITS):
    cluster.limits = limits
    first, *_ = await cluster.start(count, disk_free_limit_bytes=1)
    disks = DiskShortage(cluster, [f"q{number}" for number in range(queues)])
    await disks.declare(first)
    return await cluster.leader("q0"), disks


@story()
@pytest.mark.parametrize("count", [1, 3])
@pytest.mark.parametrize("remedy", ["drain", "purge", "delete"])
async def test_what_was_admitted_and_does_not_fit_is_refused(cluster, count, remedy):
    node, disks = await start(cluster, count)
    disks.leave_free(cluster.nodes, 300 * KIB)
    await disks.publish(node, 20, 4 * KIB, burst=5)
    await disks.publish(node, 10, 60 * KIB, burst=10)
    assert len(disks.confirmed) >= 20
    assert disks.refused
    await cluster.until(lambda: cluster.timeline.find("the disk lacks room for new messages"))

    if remedy == "drain":
        assert await disks.consume(node, "q0", prefetch=1) == disks.confirmed
    elif remedy == "purge":
        async with node.client() as client:
            await client.call(client.channel.queue_purge, "q0")
    else:
        await node.delete("q0")
    await disks.expect_recovery()


@story()
@pytest.mark.parametrize("count", [1, 3])
async def test_a_wide_fan_out_of_small_messages_leaves_the_reserve_alone(cluster, count):
    node, disks = await start(cluster, count, queues=12)
    await disks.publish(node, 2, 2 * KIB, burst=1)
    disks.leave_free(cluster.nodes, 80 * KIB)
    await disks.publish(node, 1, 14 * KIB, burst=1)
    assert disks.refused

    await disks.drain(node)
    await disks.expect_recovery()


@story()
@pytest.mark.parametrize("restarts", [False, True])
async def test_single_acks_that_add_up_to_more_than_the_reserve(cluster, restarts):
    """No segment is freed before the last ack, and all the messages began in the WAL."""
    node, disks = await start(cluster, 1, limits=replace(LIMITS, segment_bytes=256 * KIB))
    await disks.publish(node, 600, 100, burst=100)
    await trio.sleep(10)
    disks.leave_free([node], 0)
    if restarts:
        node.cut_power()
        node.start()

    await disks.drain(node)
    await disks.expect_recovery()


@story()
async def test_snapshots_do_not_use_up_the_reserve_while_no_checkpoint_fits(cluster):
    node, disks = await start(cluster, 1)
    await disks.publish(node, 150, 800, burst=1)
    disks.leave_free([node], 0)
    async with node.client() as client:
        for _ in range(20):  # Each changes the queue, and frees nothing.
            await client.call(client.channel.queue_declare, "q0", passive=True)
            await client.pause(2)

    await disks.drain(node, prefetch=50)
    await disks.expect_recovery()


@story()
async def test_a_queue_whose_snapshot_is_larger_than_the_reserve(cluster):
    node, disks = await start(cluster, 1, limits=replace(LIMITS, reserve_bytes=8 * KIB))
    await disks.publish(node, 400, 200, burst=1)
    await trio.sleep(5)
    await checkpoint(node)
    await trio.sleep(5)
    assert node.groups[cluster.group_id("q0")].log.snapshot_bytes > 8 * KIB
    disks.leave_free([node], 0)

    await disks.drain(node)
    await disks.expect_recovery()


@story()
async def test_a_majority_without_room_replaces_the_leader_whose_entry_it_cannot_take(cluster):
    leader, disks = await start(cluster, 3)
    await disks.publish(leader, 40, 4 * KIB, burst=10)
    await trio.sleep(10)
    disks.leave_free(cluster.others(leader), 20 * KIB)
    await disks.publish(leader, 1, 100 * KIB, burst=1)

    await disks.drain(leader)
    await disks.expect_recovery()


@story()
async def test_a_non_durable_queue_has_the_reserve_too(cluster):
    cluster.limits = LIMITS
    (node,) = await cluster.start(1, disk_free_limit_bytes=1)
    disks = DiskShortage(cluster, ["brief"])
    async with node.client() as client:
        await client.call(client.channel.queue_declare, "brief")
        await client.call(client.channel.queue_bind, "brief", "amq.fanout")
    await disks.publish(node, 40, 4 * KIB, burst=10)
    await trio.sleep(10)
    disks.leave_free([node], 0)

    await disks.drain(node)
    await disks.expect_recovery()


@story()
async def test_a_streams_messages_wait_for_the_space_that_a_queue_frees(cluster):
    node, disks = await start(cluster, 1)
    await node.declare("log", "stream")
    await disks.publish(node, 60, 4 * KIB, burst=10)
    await trio.sleep(10)
    disks.leave_free([node], 20 * KIB)

    async with node.client() as client:
        publisher = await Publisher.on(client)
        publisher.send("log", bytes(80 * KIB), b"behind it")
        await client.pause(5)
        assert publisher.unanswered == [1, 2]
        await disks.drain(node)
        await publisher.confirmed()
    assert await read_stream(node, "log") == [bytes(80 * KIB), b"behind it"]


@story()
@pytest.mark.parametrize("count", [1, 3])
async def test_a_held_upgrade_stores_a_message_that_fits_only_once(cluster, count):
    """It cannot be refused, and if it waited, so would the consumer that makes room for it."""
    cluster.limits = LIMITS
    first, *_ = await cluster.start(count, disk_free_limit_bytes=1, hold_upgrade=True)
    disks = DiskShortage(cluster, ["q0"])
    await disks.declare(first)
    await disks.publish(first, 60, 4 * KIB, burst=10)
    await trio.sleep(10)
    disks.leave_free(cluster.nodes, 200 * KIB)
    await disks.publish(first, 1, 130 * KIB, burst=1)

    await disks.drain(first)
    assert len(disks.confirmed) == 61
    await disks.expect_recovery()


@story()
async def test_a_message_that_waits_for_space_raises_the_disk_alarm_until_it_is_stored(cluster):
    cluster.limits = LIMITS
    (node,) = await cluster.start(1, disk_free_limit_bytes=1)
    await node.declare("log", "stream")
    await trio.sleep(10)
    node.disk.capacity_bytes = node.disk.used_bytes + 200 * KIB
    async with node.client() as client:
        publisher = await Publisher.on(client)
        publisher.send("log", bytes(130 * KIB))
        await client.pause(5)
        assert publisher.unanswered and node.parts.flow.alarms == {"n1": ["disk"]}
        node.disk.capacity_bytes += 1000 * KIB
        await publisher.confirmed()
        await client.pause(1)
    assert not node.parts.flow.alarms
