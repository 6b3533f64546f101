"""Queues are deleted and declared anew during publishing, often while their node is cut off."""

from random import Random
from typing import Any

import trio

from chaos.sim.admin import SimulatedAdmin
from chaos.sim.cluster import SimulatedCluster
from chaos.sim.faults import DISK_LOSSES
from chaos.sim.nemesis import Nemesis
from chaos.sim.scenario import Scenario, usual_nodes
from chaos.workloads.base import Workload
from chaos.workloads.routing import Redeclaration
from cluster.partitions import AUTOHEAL, PAUSE_MINORITY


def nodes(random: Random) -> list[dict[str, Any]]:
    """Mostly `autoheal`, since only then does a cut-off node go on confirming."""
    mode = random.choice((AUTOHEAL, AUTOHEAL, AUTOHEAL, PAUSE_MINORITY))
    return [{**settings, "partition_handling": mode} for settings in usual_nodes(random)]


def workloads(cluster: SimulatedCluster) -> list[Workload]:
    is_autoheal = cluster.nodes[0].settings.partition_handling == AUTOHEAL
    admin = SimulatedAdmin(cluster)
    return [Redeclaration("redeclared", admin, verifies_declarations=is_autoheal)]


async def cut_off_the_last_node(nemesis: Nemesis) -> None:
    """Always isolate the same node, so that the others keep a majority when such cuts overlap."""
    cluster = nemesis.cluster
    cluster.isolate(cluster.nodes[-1])
    await trio.sleep(nemesis.random.uniform(8, 18))
    cluster.heal()


SCENARIO = Scenario(
    workloads,
    nodes=nodes,
    without=DISK_LOSSES,
    faults=[cut_off_the_last_node],
    messages_per_s=6,
    weight=2,
)
