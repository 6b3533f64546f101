"""A follower whose disk is too small for what it has missed."""

import pytest
import trio

from chaos.sim.story import story
from storage.limits import KIB
from tests.raft.multi_raft_support import (
    QUEUE,
    caught_up,
    orders,
    publish_and_compact,
    start_with_queue,
)


@story()
@pytest.mark.parametrize("remedy", ["delete", "drain"])
async def test_a_snapshot_that_does_not_fit_gives_its_room_back(cluster, remedy):
    leader, _, small = await start_with_queue(cluster, disk_free_limit_bytes=100 * KIB)
    small.crash()
    await publish_and_compact(cluster, leader, orders(0, 160))
    small.disk.capacity_bytes = small.disk.used_bytes + 400 * KIB
    small.start()
    await cluster.until(lambda: cluster.timeline.find("publishers are blocked"))

    await getattr(leader, remedy)(QUEUE)
    await trio.sleep(60)
    await leader.declare(QUEUE)
    await leader.publish(QUEUE, b"unblocked")
    await caught_up(cluster, small)


@story()
@pytest.mark.parametrize("remedy", ["delete", "drain"])
async def test_a_follower_does_not_fill_its_disk_with_what_it_has_missed(cluster, remedy):
    leader, _, small = await start_with_queue(cluster, disk_free_limit_bytes=200 * KIB)
    await caught_up(cluster, small)
    small.crash()
    replica = cluster.replicas(QUEUE)[leader]
    replica.compactor.compact = lambda: None  # As in a WAL of the usual size.
    for first in range(0, 160, 8):
        await leader.publish(QUEUE, *orders(first, 8))
    small.disk.capacity_bytes = small.disk.used_bytes + 400 * KIB
    small.start()
    await trio.sleep(3)
    del replica.compactor.compact

    await getattr(leader, remedy)(QUEUE)
    await trio.sleep(60)
    await leader.declare(QUEUE)
    await leader.publish(QUEUE, b"unblocked")
    await caught_up(cluster, small)


@story()
async def test_a_snapshot_that_never_fits_is_sent_ever_less_often(cluster):
    leader, _, small = await start_with_queue(cluster, disk_free_limit_bytes=100 * KIB)
    small.crash()
    await publish_and_compact(cluster, leader, orders(0, 160))
    small.disk.capacity_bytes = small.disk.used_bytes + 400 * KIB
    small.start()

    await trio.sleep(80)
    times_s = [line.at_s for line in cluster.timeline.find("a snapshot does not fit")]
    assert times_s[-1] - times_s[-2] > 1.5 * (times_s[1] - times_s[0])

    small.disk.capacity_bytes = small.disk.CAPACITY_BYTES
    await caught_up(cluster, small)
