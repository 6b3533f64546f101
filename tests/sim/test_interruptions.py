"""Power cuts between the file operations of a first start, a rebuild and a refill."""

from itertools import count

import trio

from chaos.sim.story import story
from storage.limits import KIB
from tests.sim.support import SMALL, cast, checkpoint, healed, kept_aside, numbered, rot


async def is_interrupted(node, operations):
    """Boot it, and cut its power after so many file operations, unless it needs fewer."""
    node.disk.crash_after(operations)
    node.start()
    await trio.sleep(0.4)
    node.disk.crash_after(None)
    if node.is_running:
        return False
    node.cut_power()
    node.start()
    return True


@story()
async def test_a_first_start_that_is_cut_short_can_be_repeated(cluster):
    (node,) = cluster.plan(1)
    for operations in count():
        node.wipe()
        if not await is_interrupted(node, operations):
            break
        await node.declare("orders")
    assert operations > 20


@story(errors=[".wal is damaged"])
async def test_a_rebuild_that_is_cut_short_never_revives_the_old_vote(cluster):
    leader, victim, _ = await cast(cluster)
    await leader.publish("orders", b"paid")
    for operations in range(20):  # What comes after is a first start.
        await trio.sleep(0.3)
        old = cluster.replicas("orders")[victim].log.incarnation
        kept = len(kept_aside(victim))
        rot(victim, b"paid", ".wal")
        victim.crash()
        assert await is_interrupted(victim, operations)
        await healed(cluster)
        assert cluster.replicas("orders")[victim].log.incarnation != old
        assert len(kept_aside(victim)) > kept
    assert await victim.drain("orders") == [b"paid"]


@story()
async def test_a_refill_by_snapshot_that_is_cut_short_starts_over(cluster):
    cluster.limits = SMALL
    leader, victim, _ = await cast(cluster)
    await leader.publish("orders", *numbered(3, 30 * KIB))
    await checkpoint(leader)
    for operations in count(20, 5):  # What comes before is a first start.
        victim.wipe()
        was_interrupted = await is_interrupted(victim, operations)
        await healed(cluster)
        if not was_interrupted:
            break
    assert await victim.drain("orders") == numbered(3, 30 * KIB)


@story()
async def test_a_stop_during_the_first_start_is_clean(cluster):
    (node,) = cluster.plan(1)
    node.disk.sync_latency_s = 0.01
    for delay_ms in range(0, 30, 3):
        node.wipe()
        node.start()
        await trio.sleep(delay_ms / 1000)
        await node.stop()
        assert not node.exits

        node.start()
        await cluster.ready(node)
