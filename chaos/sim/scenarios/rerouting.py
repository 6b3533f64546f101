"""Bindings and policies change during publishing, while nodes are frozen or cut off."""

from chaos.sim.backstage import SimulatedBackstage
from chaos.sim.cluster import SimulatedCluster
from chaos.sim.outages import freeze
from chaos.sim.scenario import Scenario
from chaos.workloads.base import Workload
from chaos.workloads.routing import Diversion, FanOut


def workloads(cluster: SimulatedCluster) -> list[Workload]:
    backstage = SimulatedBackstage(cluster)
    if cluster.random.random() < 0.3:
        return [Diversion("diverted", backstage)]
    return [FanOut("fan", backstage, ["quorum"], changing=3)]


SCENARIO = Scenario(workloads, faults=[freeze], messages_per_s=4, weight=2)
