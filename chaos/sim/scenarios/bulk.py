"""A backlog of large messages, which fills the WAL alone, so that its files become segments."""

from chaos.sim.cluster import SimulatedCluster
from chaos.sim.scenario import Scenario
from chaos.workloads.backlog import Backlog
from chaos.workloads.base import Workload


def workloads(cluster: SimulatedCluster) -> list[Workload]:
    return [Backlog("bulk", properties={"headers": {"padding": "." * 1500}})]


SCENARIO = Scenario(workloads)
