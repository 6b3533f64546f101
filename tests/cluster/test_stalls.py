"""A stall that a worker has announced causes no election, unless it lasts too long."""

from contextlib import nullcontext

import pytest
import trio

from chaos.sim.story import story
from cluster.stalls import LONGEST_STALL_S, NOTICE_TIMEOUT_S

EACH_KIND_OF_WORKER = pytest.mark.parametrize(("workers", "number"), [(1, 0), (3, 0), (3, 2)])


async def leader_of_a_queue(cluster, workers):
    n1, n2, _ = await cluster.start(3, workers=workers)
    await n1.declare("q")
    await trio.sleep(2)
    return n1, n2


async def stall(node, number, for_s):
    node.pause_worker(number)
    await trio.sleep(for_s)
    node.resume()


def lost_links(cluster):
    """Nodes restart once to get their workers, so this need not begin at 0."""
    return len(cluster.timeline.find("link down"))


@EACH_KIND_OF_WORKER
@pytest.mark.parametrize(
    ("is_announced", "for_s", "is_missed"),
    [(True, LONGEST_STALL_S, False), (True, LONGEST_STALL_S + 2, True), (False, 3, True)],
)
@story()
async def test_peers_wait_only_for_an_announced_stall(
    cluster, workers, number, is_announced, for_s, is_missed
):
    n1, n2 = await leader_of_a_queue(cluster, workers)
    before = lost_links(cluster)
    async with n1.workers[number].cluster.stalls.announced() if is_announced else nullcontext():
        await stall(n1, number, for_s)
    await trio.sleep(3)
    assert (lost_links(cluster) > before) == is_missed
    await n2.publish("q", b"after")
    assert await n1.drain("q") == [b"after"]


@EACH_KIND_OF_WORKER
@story()
async def test_the_wait_ends_with_the_stall(cluster, workers, number):
    n1, _ = await leader_of_a_queue(cluster, workers)
    async with n1.workers[number].cluster.stalls.announced():
        await stall(n1, number, 0.1)
    await trio.sleep(0.1)
    before = lost_links(cluster)
    await stall(n1, number, 2.5)
    assert lost_links(cluster) > before


@story()
async def test_a_node_that_is_killed_during_its_stall_is_missed_at_once(cluster):
    n1, n2 = await leader_of_a_queue(cluster, 1)
    async with n1.parts.cluster.stalls.announced():
        n1.crash()
        with trio.fail_after(0.5):
            await n2.publish("q", b"after")
    assert await n2.drain("q") == [b"after"]


@story()
async def test_a_frozen_peer_does_not_hold_up_the_announcement(cluster):
    n1, n2 = await leader_of_a_queue(cluster, 1)
    n2.pause()
    began = trio.current_time()
    async with n1.parts.cluster.stalls.announced():
        assert trio.current_time() - began < 1.1 * NOTICE_TIMEOUT_S
