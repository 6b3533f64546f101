"""One publish for several queues, whose leaders fail at different moments."""

from chaos.sim.admin import SimulatedAdmin
from chaos.sim.cluster import SimulatedCluster
from chaos.sim.scenario import Scenario
from chaos.workloads.base import Workload
from chaos.workloads.routing import FanOut


def workloads(cluster: SimulatedCluster) -> list[Workload]:
    return [FanOut("fan", SimulatedAdmin(cluster), ["quorum"] * cluster.random.randint(2, 3))]


SCENARIO = Scenario(workloads, messages_per_s=4)
