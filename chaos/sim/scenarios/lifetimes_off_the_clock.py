"""`lifetimes` while wall clocks jump. Messages may then come early, but none may get stuck."""

from dataclasses import replace

from chaos.sim.cluster import SimulatedCluster
from chaos.sim.scenarios import lifetimes
from chaos.workloads.base import Workload
from chaos.workloads.queue_features import feature_workloads


def workloads(cluster: SimulatedCluster) -> list[Workload]:
    return [*cluster.random.sample(feature_workloads(clocks_are_right=False), 2)]


SCENARIO = replace(lifetimes.SCENARIO, workloads=workloads, without=(), weight=1)
