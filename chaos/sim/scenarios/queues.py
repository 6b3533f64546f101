"""Replicated queues under every fault, lost and damaged disks included."""

from chaos.sim.cluster import SimulatedCluster
from chaos.sim.scenario import Scenario
from chaos.workloads.base import Workload
from chaos.workloads.churn import QueueChurn
from chaos.workloads.traffic import Traffic


def workloads(cluster: SimulatedCluster) -> list[Workload]:
    traffic = Traffic("quorum", "quorum")
    return (
        [traffic, QueueChurn("churn", ("quorum",))] if cluster.random.random() < 0.3 else [traffic]
    )


SCENARIO = Scenario(workloads, weight=4)
