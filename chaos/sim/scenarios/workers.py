"""Nodes with different numbers of workers, which die, freeze and change in number."""

from random import Random
from typing import Any

from chaos.sim.cluster import SimulatedCluster
from chaos.sim.scenario import Scenario, usual_nodes
from chaos.sim.worker_faults import MOST_WORKERS, WORKER_FAULTS
from chaos.workloads.base import Workload
from chaos.workloads.traffic import Traffic


def nodes(random: Random) -> list[dict[str, Any]]:
    founders = usual_nodes(random)[:4]
    return [{**each, "workers": random.randint(1, MOST_WORKERS)} for each in founders]


def workloads(cluster: SimulatedCluster) -> list[Workload]:
    return [Traffic(f"quorum{number}", "quorum") for number in range(2)]


SCENARIO = Scenario(workloads, nodes=nodes, faults=list(WORKER_FAULTS.values()), messages_per_s=6)
