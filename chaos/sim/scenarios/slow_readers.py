"""Deliveries wait for their sockets, without bodies, while leaders change and replicas move."""

from random import Random
from typing import Any

from chaos.sim.cluster import SimulatedCluster
from chaos.sim.scenario import Scenario, usual_nodes
from chaos.workloads.base import Workload
from chaos.workloads.traffic import Traffic


def nodes(random: Random) -> list[dict[str, Any]]:
    """At least four, so that some have no replica."""
    founders = usual_nodes(random)
    return founders if len(founders) > 3 else [*founders, founders[0]]


def _shrink_output(cluster: SimulatedCluster) -> None:
    for node in cluster.nodes:
        for worker in node.workers if node.is_ready else ():
            worker.memory.output.limit_bytes = cluster.random.choice((64, 256)) << 10
            worker.delivery_bodies.most_kept_bytes = cluster.random.choice((0, 32 << 10))


async def shrink_output(cluster: SimulatedCluster) -> None:
    """A restart gives a node its usual limits back."""
    _shrink_output(cluster)


def workloads(cluster: SimulatedCluster) -> list[Workload]:
    _shrink_output(cluster)
    return [Traffic("quorum", "quorum", consumers=3, reads_slowly=True)]


SCENARIO = Scenario(workloads, [shrink_output], nodes, messages_per_s=8)
