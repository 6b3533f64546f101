"""Non-voters across zones, with promotion so eager that votes move during most faults."""

from random import Random
from typing import Any

import trio

from broker.catalog.changes import PutPolicy
from broker.catalog.records import PolicyRecord
from broker.formats.tables import canonical
from chaos.sim.cluster import SimulatedCluster
from chaos.sim.scenario import Scenario
from chaos.workloads.base import Workload
from chaos.workloads.traffic import Traffic
from cluster.registry import NON_VOTER, VOTER


def nodes(random: Random) -> list[dict[str, Any]]:
    count, role = random.choice((4, 5, 5, 7)), random.choice((VOTER, NON_VOTER))
    promote_after = random.choice((0.2, 1, 3))
    return [
        {"zone": "abc"[n % 3], "role": VOTER if n < 3 else role, "promote_after": promote_after}
        for n in range(count)
    ]


def workloads(cluster: SimulatedCluster) -> list[Workload]:
    policy = PolicyRecord("/", "standbys", "", canonical({"non-voters": 4}))
    cluster.nodes[0].parts.catalog.submit(PutPolicy(policy))
    return [Traffic("quorum", "quorum")]


async def lose_a_zone(cluster: SimulatedCluster) -> None:
    zone = cluster.random.choice("abc")
    lost = [node for node in cluster.nodes if node.settings.zone == zone]
    cluster.isolate(*lost)
    await trio.sleep(cluster.random.uniform(1, 6))
    for node in lost:
        node.cut_power()
    cluster.heal()


SCENARIO = Scenario(workloads, [lose_a_zone], nodes)
