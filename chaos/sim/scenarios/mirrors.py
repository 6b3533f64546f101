"""A classic queue gains and loses replicas as its ha-mode policy changes."""

from typing import Any

from broker.catalog.changes import PutPolicy
from broker.catalog.records import PolicyRecord
from broker.formats.tables import canonical
from chaos.sim.cluster import SimulatedCluster
from chaos.sim.faults import DISK_LOSSES
from chaos.sim.scenario import Scenario
from chaos.workloads import WORKLOADS


async def change_policy(cluster: SimulatedCluster) -> None:
    random = cluster.random
    names = [node.name for node in random.sample(cluster.nodes, random.randint(1, 3))]
    definitions: list[dict[str, Any]] = [
        {"ha-mode": "all"},
        {"ha-mode": "exactly", "ha-params": random.randint(1, 3)},
        {"ha-mode": "nodes", "ha-params": names},
    ]
    policy = PolicyRecord("/", "mirrors", "", canonical(random.choice(definitions)))
    if node := cluster.best_informed():
        cluster.timeline.note(node.name, f"set {policy}")
        node.parts.catalog.submit(PutPolicy(policy))


SCENARIO = Scenario(
    lambda cluster: [WORKLOADS["classic"]], [change_policy] * 3, without=DISK_LOSSES
)
