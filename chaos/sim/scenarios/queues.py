"""Replicated queues under every fault, lost and damaged disks included."""

from chaos.sim.cluster import SimulatedCluster
from chaos.sim.scenario import Scenario
from chaos.workloads.base import Workload
from chaos.workloads.churn import QueueChurn
from chaos.workloads.traffic import Traffic
from cluster.partitions import PAUSE_MINORITY


def workloads(cluster: SimulatedCluster) -> list[Workload]:
    traffic = Traffic("quorum", "quorum")
    if cluster.random.random() < 0.3 and not _may_serve_deleted_queues(cluster):
        return [traffic, QueueChurn("churn", ("quorum",))]
    return [traffic]


def _may_serve_deleted_queues(cluster: SimulatedCluster) -> bool:
    """Of five nodes, two can be cut off and still be a queue's majority. `autoheal` serves it."""
    return (
        len(cluster.nodes) >= 5 and cluster.nodes[0].settings.partition_handling != PAUSE_MINORITY
    )


SCENARIO = Scenario(workloads, weight=4)
