"""Messages so large that their queues share one copy, on nodes with little memory to spare."""

from chaos.sim.admin import SimulatedAdmin
from chaos.sim.cluster import SimulatedCluster
from chaos.sim.scenario import Scenario
from chaos.workloads.base import Workload
from chaos.workloads.routing import FanOut
from storage.limits import KIB


def workloads(cluster: SimulatedCluster) -> list[Workload]:
    return [FanOut("fan", SimulatedAdmin(cluster), ["quorum"] * 4, padding_bytes=44 * KIB)]


SCENARIO = Scenario(workloads, messages_per_s=1)
