"""Readers of a stream that keeps everything, drops its oldest segments, or is compacted."""

from chaos.sim.cluster import SimulatedCluster
from chaos.sim.scenario import Scenario
from chaos.workloads.base import Workload
from chaos.workloads.offsets import RetentionPolicy
from chaos.workloads.streams import StreamTraffic


def workloads(cluster: SimulatedCluster) -> list[Workload]:
    retention = cluster.random.choice(
        (RetentionPolicy(), RetentionPolicy(max_length=30), RetentionPolicy(is_compacted=True))
    )
    return [StreamTraffic("stream", retention, cluster.random.choice((1000, 5000, 500_000)))]


SCENARIO = Scenario(workloads, weight=3)
