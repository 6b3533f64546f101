"""Dead letters and delayed messages, with full, deleted and hidden targets and a wrong policy."""

from random import Random
from typing import Any

from chaos.sim.admin import SimulatedAdmin
from chaos.sim.cluster import SimulatedCluster
from chaos.sim.scenario import Scenario, usual_nodes
from chaos.workloads.base import Workload
from chaos.workloads.forwarding import Forwarding

_SOURCE = "letters.source"


def nodes(random: Random) -> list[dict[str, Any]]:
    """At least four, so that a queue can move off its leader and keep three voters."""
    each = usual_nodes(random)
    return each if len(each) > 3 else [*each, each[0]]


def workloads(cluster: SimulatedCluster) -> list[Workload]:
    chance = cluster.random.random
    is_delayed = chance() < 0.3
    return [
        Forwarding(
            "letters",
            SimulatedAdmin(cluster),
            is_delayed,
            uses_bcc=chance() < 0.5,
            floods_a_full_target=chance() < 0.2,
            replaces_a_target=chance() < 0.5,
            corrects_its_policy=not is_delayed and chance() < 0.5,
        )
    ]


async def move_the_source_off_its_leader(cluster: SimulatedCluster) -> None:
    node = cluster.best_informed()
    vhost = node.parts.catalog.now.vhosts.get("/") if node else None
    if vhost and _SOURCE in vhost.queues and (leader := cluster.leader_of(_SOURCE)):
        cluster.move(_SOURCE, cluster.random.sample(cluster.others(leader), 3), voters=3)


SCENARIO = Scenario(workloads, [move_the_source_off_its_leader], nodes, weight=2)
