"""Disks that take longer to sync than an election is given."""

import pytest

from chaos.sim.story import story
from tests.raft.multi_raft_support import QUEUE, start_with_queue


@story()
@pytest.mark.parametrize("sync_s", [2, 5])
async def test_slow_disks_still_elect_a_leader(cluster, sync_s):
    leader, *followers = await start_with_queue(cluster)
    await leader.publish(QUEUE, b"paid")
    for node in followers:
        node.disk.sync_latency_s = sync_s
    leader.crash()
    await cluster.until(lambda: cluster.leader_of(QUEUE), within_s=20 * sync_s)
