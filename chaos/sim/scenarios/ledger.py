"""Named producers and a group of single active consumers, over the stream protocol."""

from broker.queues.stream.coordinator import MACHINE_TYPE
from chaos.sim.cluster import SimulatedCluster
from chaos.sim.scenario import Scenario
from chaos.workloads.base import Workload
from chaos.workloads.super_streams import SuperStreamTraffic


def workloads(cluster: SimulatedCluster) -> list[Workload]:
    return [SuperStreamTraffic("ledger", cluster.random.choice((1000, 5000, 500_000)))]


async def kill_a_leader(cluster: SimulatedCluster) -> None:
    leaders = [
        node
        for node in cluster.nodes
        for group in node.groups.values()
        if group.leadership and group.kind_name == MACHINE_TYPE and not node.is_paused
    ]
    if leaders:
        cluster.random.choice(leaders).restart()


SCENARIO = Scenario(workloads, actions=[kill_a_leader], weight=2)
