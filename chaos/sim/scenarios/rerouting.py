"""Bindings and policies change during publishing, while nodes are frozen or cut off."""

from chaos.sim.admin import SimulatedAdmin
from chaos.sim.cluster import SimulatedCluster
from chaos.sim.outages import freeze
from chaos.sim.scenario import Scenario
from chaos.workloads.base import Workload
from chaos.workloads.routing import AlternateExchangeRouting, FanOut


def workloads(cluster: SimulatedCluster) -> list[Workload]:
    admin = SimulatedAdmin(cluster)
    if cluster.random.random() < 0.3:
        return [AlternateExchangeRouting("diverted", admin)]
    return [FanOut("fan", admin, ["quorum"], changing=3)]


SCENARIO = Scenario(workloads, faults=[freeze], messages_per_s=4, weight=2)
