"""Readers of a stream that keeps everything, drops its oldest segments, or is compacted."""

from chaos.sim.cluster import SimulatedCluster
from chaos.sim.scenario import Scenario
from chaos.workloads.base import Workload
from chaos.workloads.offsets import Keeping
from chaos.workloads.streams import StreamTraffic


def workloads(cluster: SimulatedCluster) -> list[Workload]:
    keeping = cluster.random.choice((Keeping(), Keeping(max_length=30), Keeping(is_compacted=True)))
    return [StreamTraffic("stream", keeping, cluster.random.choice((1000, 5000, 500_000)))]


SCENARIO = Scenario(workloads, weight=3)
