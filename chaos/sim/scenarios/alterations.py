"""Queues change their type and arguments in place, while leaders rebalance by themselves."""

from functools import partial
from random import Random
from typing import Any

from broker.core.alterations import QueueAlteration
from broker.node.wiring import NodeWiring
from broker.queues.fifo.machine import QueueMachine
from broker.queues.fifo.precedence import rules_now
from chaos.sim.admin import request_until_answered
from chaos.sim.cluster import SimulatedCluster
from chaos.sim.faults import DISK_LOSSES
from chaos.sim.scenario import Scenario, usual_nodes
from chaos.workloads.alterations import Alterations
from chaos.workloads.base import Workload


def nodes(random: Random) -> list[dict[str, Any]]:
    return [{**settings, "rebalance_after": 1} for settings in usual_nodes(random)]


async def alter(cluster: SimulatedCluster, name: str, kind: str, arguments: dict[str, Any]) -> None:
    async def request(parts: NodeWiring) -> None:
        await parts.catalog.require_current()
        record = parts.catalog.now.vhost("/").queue(name)
        change = parts.topology.plan_alteration(record, QueueAlteration(kind, arguments))
        await parts.catalog.change(change)

    await request_until_answered(cluster, f"{name} to be {kind} with {arguments}", request)


def workloads(cluster: SimulatedCluster) -> list[Workload]:
    change = partial(alter, cluster)
    return [Alterations("busy", change), Alterations("backlog", change, has_backlog=True)]


async def check(cluster: SimulatedCluster) -> None:
    """Each queue works by its latest declaration, and has the replicas that it asks for."""
    observer = cluster.best_informed()
    assert observer, "no node is running"
    parts = observer.parts
    for group, record in parts.catalog.now.queues.items():
        for node, replica in cluster.replicas(group).items():
            assert isinstance(replica.machine, QueueMachine)
            has_rules = replica.machine.state.rules == rules_now(parts.catalog, record)
            assert has_rules, f"{record} has outdated rules on {node}"
        goal = parts.queues.type_of(record).replica_counts_for(record, {})
        wanted, actual = min(goal.voters, len(cluster.nodes)), len(cluster.replicas(group))
        assert actual == wanted, f"{record} has {actual} replicas, and asks for {wanted}"


SCENARIO = Scenario(
    workloads, nodes=nodes, without=(*DISK_LOSSES, "move"), check=check, messages_per_s=6
)
