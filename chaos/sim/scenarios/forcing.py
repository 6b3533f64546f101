"""A queue or stream loses two of its three replicas, is forced online, and the two return."""

from collections.abc import Iterator
from random import Random
from typing import Any

import trio

from broker.core.forcing import QueueForcing
from broker.node.wiring import NodeWiring
from chaos.sim.admin import request_until_answered
from chaos.sim.cluster import SimulatedCluster
from chaos.sim.faults import DISK_LOSSES
from chaos.sim.nemesis import Nemesis
from chaos.sim.node import SimulatedNode
from chaos.sim.scenario import Scenario
from chaos.workloads.base import Workload
from chaos.workloads.forcing import Forced
from cluster.partitions import MODES
from cluster.registry import GroupRecord

_NAME = "forced"
_MAY_LAG, _ARE_DEAD = "the survivor may lag from now on", "the majority is dead"
_MOST_LOSSES = 2


def nodes(random: Random) -> list[dict[str, Any]]:
    """Five nodes, so that the metadata keeps its majority."""
    return [{"partition_handling": random.choice(MODES)}] * 5


def _gaps_s(cluster: SimulatedCluster) -> Iterator[tuple[float, float]]:
    starts, ends = cluster.timeline.find(_MAY_LAG), cluster.timeline.find(_ARE_DEAD)
    return ((start.at_s, end.at_s) for start, end in zip(starts, ends, strict=True))


def workloads(cluster: SimulatedCluster) -> list[Workload]:
    kind = cluster.random.choice(("quorum", "quorum", "stream"))
    return [Forced(_NAME, kind, lambda: list(_gaps_s(cluster)))]


async def lose_the_majority(nemesis: Nemesis) -> None:
    """Other faults overlap the forcing, the copy, and the return of the old replicas."""
    cluster, random = nemesis.cluster, nemesis.random
    async with nemesis.alone() as is_healthy:
        if not is_healthy or len(cluster.timeline.find(_ARE_DEAD)) >= _MOST_LOSSES:
            return
        group = cluster.group_id(_NAME)
        survivor, *dead = random.sample(list(cluster.replicas(group)), 3)
        await _kill(cluster, survivor, dead)
    await trio.sleep(random.uniform(1, 3))
    await _force(cluster, group, survivor)
    await nemesis.sleep_fault_duration()
    if is_cut_off := random.random() < 0.5:  # The old majority cannot learn of the forcing.
        cluster.isolate(*dead)
    for node in dead:
        node.stays_off = False
        node.start()
    if is_cut_off:
        await trio.sleep(random.uniform(4, 10))
        cluster.heal()


async def _kill(
    cluster: SimulatedCluster, survivor: SimulatedNode, dead: list[SimulatedNode]
) -> None:
    cluster.timeline.note(survivor.name, _MAY_LAG)
    await trio.sleep(0.5)  # All that was confirmed before the note reaches its disk.
    if cluster.random.random() < 0.5:
        cluster.isolate(survivor)
        await trio.sleep(cluster.random.uniform(0.5, 2.5))
    for node in dead:
        node.stays_off = True
        node.cut_power()
    cluster.timeline.note(survivor.name, _ARE_DEAD)
    cluster.heal()


async def _force(cluster: SimulatedCluster, group: int, survivor: SimulatedNode) -> None:
    def needs_forcing(record: GroupRecord | None) -> bool:
        return record is not None and (record.id == group or bool(record.lost))

    async def request(parts: NodeWiring) -> None:
        await parts.catalog.require_current()
        if needs_forcing(_record_on(parts)):
            own = parts.cluster
            forcing = QueueForcing(own.messenger, own.groups, own.health, parts.catalog)
            change = (await forcing.plan("/", _NAME)).change
            if change.origin == group:
                cluster.nursery.start_soon(_interrupt_copy, cluster, survivor, group)
                await parts.catalog.change(change)

    while True:
        observer = cluster.best_informed()
        record = _record_on(observer.parts) if observer else None
        if needs_forcing(record):
            await request_until_answered(cluster, f"group {group} to be forced", request)
        elif record and not record.origin:
            return
        await trio.sleep(0.2)


def _record_on(parts: NodeWiring) -> GroupRecord | None:
    vhost = parts.catalog.now.vhosts.get("/")
    queue = vhost.queues.get(_NAME) if vhost else None
    return parts.cluster.groups.record_of(queue.group) if queue else None


async def _interrupt_copy(cluster: SimulatedCluster, survivor: SimulatedNode, group: int) -> None:
    with trio.move_on_after(cluster.random.choice((0, 1))):
        while group in survivor.groups:
            await trio.sleep(0.001)
        await trio.sleep(cluster.random.uniform(0, 8 * survivor.disk.sync_latency_s))
        survivor.cut_power()


async def check(cluster: SimulatedCluster) -> None:
    """No fenced replica is left on any disk."""
    for node in cluster.nodes:
        stored = sorted(g for each in node.workers for g in each.cluster.storage.store.logs)
        assert stored == sorted(node.groups), f"{node} still stores the groups {stored}"


SCENARIO = Scenario(
    workloads,
    nodes=nodes,
    without=(*DISK_LOSSES, "move"),
    faults=[lose_the_majority],
    check=check,
    messages_per_s=5,
)
