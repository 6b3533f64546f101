"""Cuts that last long enough for nodes to act on them, in each mode of partition handling."""

from random import Random
from typing import Any

import trio

from chaos.sim.cluster import SimulatedCluster
from chaos.sim.faults import DISK_LOSSES
from chaos.sim.scenario import Scenario, usual_nodes
from chaos.workloads import WORKLOADS
from cluster.partitions import MODES


def nodes(random: Random) -> list[dict[str, Any]]:
    mode = random.choice(MODES)
    return [{**settings, "partition_handling": mode} for settings in usual_nodes(random)]


async def long_cut(cluster: SimulatedCluster) -> None:
    """Some nodes may bridge it, and the smaller side may have to start without a majority."""
    random = cluster.random
    side = random.sample(cluster.nodes, random.randint(1, len(cluster.nodes) // 2))
    cluster.partition(side, cluster.others(*side)[random.choice((0, 0, 1)) :])
    if random.random() < 0.3:
        side[0].restart()
    await trio.sleep(random.uniform(4, 9))
    cluster.heal()


SCENARIO = Scenario(
    lambda cluster: [WORKLOADS["quorum"], WORKLOADS["classic"]],
    [long_cut] * 2,
    nodes,
    without=DISK_LOSSES,
    messages_per_s=5,
)
