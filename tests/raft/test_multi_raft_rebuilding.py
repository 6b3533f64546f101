"""A replica that is replaced while its links stay up."""

import errno

import pytest
import trio

from chaos.sim.clients import Consumer
from chaos.sim.story import story
from cluster.registry import METADATA_GROUP
from storage.errors import DamageError
from tests.raft.multi_raft_support import QUEUE, caught_up, orders, segment_files, start_with_queue
from tests.sim.support import STORE, healed, kept_aside


@story(errors=["replica stopped", "a replica is damaged"])
async def test_a_damaged_follower_of_an_idle_queue_is_rebuilt_without_any_traffic(cluster):
    leader, _, damaged = await start_with_queue(cluster)
    for body in orders(0, 6):
        await leader.publish(QUEUE, body)
    await caught_up(cluster, damaged)
    assert await damaged.parts.cluster.storage.store.checkpoint()
    [segment] = cluster.replicas(QUEUE)[damaged].log.state.segments
    [path] = [path for path in segment_files(damaged) if int(path.stem) == segment.number]
    async with leader.client() as client:  # The rewrite that this causes will find the damage.
        consumer = Consumer(client)
        for _ in range(4):
            await client.get(QUEUE, consumer.on_message)
        await consumer.ack_all()
        await client.close()
    damaged.disk.flip_bit(path, segment.frame_bytes * 9 // 10)
    await cluster.until(lambda: cluster.timeline.find("rebuilding a damaged replica"))

    await cluster.until(lambda: cluster.replicas(QUEUE)[damaged].core.is_voter)
    await caught_up(cluster, damaged)
    leader.crash()
    assert await damaged.drain(QUEUE) == orders(4, 2)


def no_space(*_):
    raise OSError(errno.ENOSPC, "No space left on device")


@story(errors=["replica stopped"])
@pytest.mark.parametrize("call", ["make_directory", "link"])
@pytest.mark.parametrize("group", [QUEUE, METADATA_GROUP])
async def test_a_rebuild_waits_for_room_to_keep_the_damaged_files(cluster, group, call):
    leader, _, damaged = await start_with_queue(cluster)
    await leader.publish(QUEUE, b"kept")
    setattr(damaged.disk, call, no_space)

    damage = DamageError(STORE, 0, "planted")
    damaged.parts.cluster.raft.fail(cluster.replicas(group)[damaged], damage)
    await trio.sleep(10)
    assert damaged.is_ready and damaged not in cluster.replicas(group)

    delattr(damaged.disk, call)
    await healed(cluster)
    assert kept_aside(damaged)
    assert damaged.disk.names(STORE.parent / "damaged") == ["1"]
    assert await damaged.drain(QUEUE) == [b"kept"]
