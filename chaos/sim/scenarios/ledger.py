"""Named producers and a group of single active consumers, over the stream protocol."""

from chaos.sim.cluster import SimulatedCluster
from chaos.sim.scenario import Scenario
from chaos.workloads.base import Workload
from chaos.workloads.ledger import Ledger


def workloads(cluster: SimulatedCluster) -> list[Workload]:
    return [Ledger("ledger", cluster.random.choice((1000, 5000, 500_000)))]


async def kill_a_leader(cluster: SimulatedCluster) -> None:
    if leader := cluster.leader_of(cluster.random.choice(Ledger("ledger").partitions)):
        leader.restart()


SCENARIO = Scenario(workloads, actions=[kill_a_leader], weight=2)
