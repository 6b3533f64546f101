"""Classic queues, which survive everything but the loss of their disk."""

from chaos.sim.cluster import SimulatedCluster
from chaos.sim.faults import DISK_LOSSES
from chaos.sim.scenario import Scenario
from chaos.workloads import WORKLOADS
from chaos.workloads.base import Workload


def workloads(cluster: SimulatedCluster) -> list[Workload]:
    names = cluster.random.choice((["classic"], ["classic", "churn"], ["churn"]))
    return [WORKLOADS[name] for name in names]


SCENARIO = Scenario(workloads, without=DISK_LOSSES, weight=2)
