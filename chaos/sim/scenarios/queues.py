"""Traffic through a quorum queue, with a classic queue or a churning one beside it."""

from chaos.sim.cluster import SimulatedCluster
from chaos.sim.scenario import Scenario
from chaos.workloads import WORKLOADS
from chaos.workloads.base import Workload


def workloads(cluster: SimulatedCluster) -> list[Workload]:
    beside = cluster.random.choice(([], ["classic"], ["churn"]))
    return [WORKLOADS[name] for name in ("quorum", *beside)]


SCENARIO = Scenario(workloads, weight=4)
