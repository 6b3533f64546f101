"""Two clusters and a shovel or a federation link, with faults in each and between them."""

from functools import partial
from random import Random
from typing import Any

import trio

from broker.bridges.reports import BridgeReport
from chaos.sim import bridged_traffic as bridged
from chaos.sim.cluster import SimulatedCluster
from chaos.sim.nemesis import Nemesis
from chaos.sim.scenario import Scenario, usual_nodes
from chaos.workloads.base import Workload

_WEIGHTS: dict[Any, int] = {
    bridged.QueueShovel: 5,
    bridged.ExchangeShovel: 1,
    bridged.StreamShovel: 1,
    bridged.StreamStandby: 2,
    bridged.FederatedQueue: 1,
    bridged.FederatedExchange: 2,
}


def nodes(random: Random) -> list[dict[str, Any]]:
    """Three in each cluster, so that a seed stays cheap."""
    return usual_nodes(random)[:3]


def workloads(cluster: SimulatedCluster) -> list[Workload]:
    (kind,) = cluster.random.choices(list(_WEIGHTS), list(_WEIGHTS.values()))
    cluster.timeline.note("", f"the workload is {kind.__name__}")
    return [kind(cluster, cluster.peer, pushes=cluster.random.random() < 0.5)]


def _routes_between(cluster: SimulatedCluster) -> list[tuple[str, str]]:
    assert cluster.peer
    return [(own.ip, other.ip) for own in cluster.nodes for other in cluster.peer.nodes]


async def cut_clusters(nemesis: Nemesis) -> None:
    """Block all traffic to the other cluster, and at times that from it. What waits may be lost."""
    cluster, routes = nemesis.cluster, _routes_between(nemesis.cluster)
    if nemesis.random.random() < 0.3:
        routes += [(other, own) for own, other in routes]
    cluster.timeline.note("", f"{len(routes)} routes between the clusters are cut")
    for route in routes:
        cluster.network.cut(*route)
    await trio.sleep(nemesis.random.choice((0.5, 2, 6, 12)))
    if nemesis.random.random() < 0.6:
        _reset(cluster)
    cluster.timeline.note("", "the cut between the clusters ends")
    for route in routes:
        cluster.network.uncut(*route)


def _reset(cluster: SimulatedCluster) -> None:
    cluster.timeline.note("", "reset between the clusters")
    for route in _routes_between(cluster):
        cluster.network.reset_connections(*route)


async def interrupt_transfer(nemesis: Nemesis) -> None:
    """Strike while the bridge has messages on their way. A freeze lasts until it is taken over."""
    cluster, random = nemesis.cluster, nemesis.random
    report = await _next_transfer(nemesis)
    await nemesis.sleep_part_of_a_commit()
    node = next((each for each in cluster.nodes if report and each.name == report.node), None)
    node = node or nemesis.victim()
    random.choice((node.crash, node.cut_power, node.pause, partial(_reset, cluster)))()
    if node.is_paused:
        await trio.sleep(random.uniform(4, 8))
        node.resume()


async def _next_transfer(nemesis: Nemesis) -> BridgeReport | None:
    cluster = nemesis.cluster
    assert cluster.peer
    with trio.move_on_after(3):
        while True:
            for report in bridged.reports_of(cluster) + bridged.reports_of(cluster.peer):
                if report.pending:
                    return report
            await trio.sleep(2 * (nemesis.delay_s + nemesis.sync_latency_s))
    return None


SCENARIO = Scenario(
    workloads,
    nodes=nodes,
    faults=[cut_clusters, interrupt_transfer],
    has_peer=True,
    messages_per_s=5,
)
