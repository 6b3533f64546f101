"""Nodes join, and others are stopped for good and forgotten."""

from contextlib import suppress

import trio

from chaos.sim.cluster import CLUSTER_PORT, SimulatedCluster
from chaos.sim.faults import DISK_LOSSES
from chaos.sim.health import missing_copies
from chaos.sim.node import SimulatedNode
from chaos.sim.scenario import Scenario
from chaos.workloads.traffic import Traffic
from cluster.network import Address
from cluster.registry import RefusedError

MOST_NODES = 7


def _members(cluster: SimulatedCluster) -> list[SimulatedNode]:
    observer = cluster.best_informed()
    names = observer.parts.cluster.metadata.registry.nodes if observer else {}
    return [node for node in cluster.nodes if node.name in names]


async def join(cluster: SimulatedCluster) -> None:
    first = cluster.nodes[0]
    if sum(not node.stays_off for node in cluster.nodes) < MOST_NODES:
        cluster.add(
            join=Address(first.ip, CLUSTER_PORT),
            zone=cluster.random.choice("abc"),
            disk_free_limit_bytes=first.settings.disk_free_limit_bytes,
        ).start()


async def remove(cluster: SimulatedCluster) -> None:
    """Remove one node at a time, and never the first, through which the others join."""
    await join(cluster)
    await trio.sleep(cluster.random.uniform(0, 3))
    members, first = _members(cluster), cluster.nodes[0]
    if len(members) <= 3 or any(n.stays_off for n in members) or any(missing_copies(cluster)):
        return
    victim = cluster.random.choice(members[1:])
    victim.stays_off = True
    victim.crash()
    while victim in (members := _members(cluster)) or not members:
        if first.is_ready and not first.is_paused:
            with suppress(RefusedError), trio.move_on_after(3):
                await first.parts.cluster.admin.forget(victim.name)
        await trio.sleep(0.5)


SCENARIO = Scenario(
    lambda cluster: [Traffic("quorum", "quorum")], [join, remove], without=(*DISK_LOSSES, "move")
)
