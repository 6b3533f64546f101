"""Seven nodes in three zones, of which three vote."""

from statistics import median

import trio
from trio.to_thread import run_sync

from chaos.clusters.base import CLUSTER_PORT, Cluster
from chaos.clusters.processes import ProcessNode
from chaos.drills.drill import PROBED_QUEUE, Drill, planned_nodes, set_flag
from chaos.drills.proxy import delay_connections
from cluster.network import Address

PROMOTE_AFTER_S = 3
PROXY_PORT = 35672
DELAY_S = 0.05
SAMPLE_S = 10


def _three_and_four(drill: Drill, *flags: str) -> list[ProcessNode]:
    nodes = planned_nodes(drill.stack, 7, *flags)
    for node in nodes[3:]:
        node.command += ["--role", "non-voter"]
    return nodes


def frozen_non_voters(drill: Drill) -> None:
    """Freezing all four non-voters stops no confirm."""
    nodes = _three_and_four(drill)
    drill.start(nodes, non_voters=4)

    async def act() -> None:
        await drill.wait_for_replicas(nodes[0], voters=3, replicas=7)
        probe, began_at_s = await drill.probe(nodes[0]), trio.current_time()
        for node in nodes[3:]:
            node.freeze()
        await trio.sleep(6)
        # A commit that waited for a non-voter would stall for the silence timeout of 1 s.
        drill.within("longest wait for a confirm", probe.longest_gap_s(began_at_s), 0.5)
        for node in nodes[3:]:
            node.thaw()
        await run_sync(Cluster(nodes).wait_ready)

    drill.under_load(nodes, act)


def promotion(drill: Drill) -> None:
    """The three original voters are killed in turn, and non-voters take over."""
    nodes = _three_and_four(drill, "--promote-after", str(PROMOTE_AFTER_S))
    drill.start(nodes, non_voters=4)

    async def act() -> None:
        await drill.wait_for_replicas(nodes[-1], voters=3, replicas=7)
        probe, began_at_s = await drill.probe(nodes[-1]), trio.current_time()
        for victim in nodes[:3]:
            killed_at_s = trio.current_time()
            await run_sync(victim.kill)
            await drill.wait_for_replicas(nodes[-1], voters=3, replicas=7, but=victim.name)
            took_s = trio.current_time() - killed_at_s
            drill.within(f"{victim.name} was replaced after", took_s, PROMOTE_AFTER_S + 2)
            await trio.sleep(1)
        drill.within("longest wait for a confirm", probe.longest_gap_s(began_at_s), 2)

    drill.under_load(nodes, act)


def distant_non_voters(drill: Drill) -> None:
    """With four nodes 50 ms away, three voters confirm at local speed, and seven cannot."""
    nodes = _three_and_four(drill)
    # The smaller name dials, so all links of the last four nodes pass through their proxies.
    ports = [CLUSTER_PORT] * 3 + [PROXY_PORT] * 4
    peers = ",".join(f"{n.name}={n.host}:{port}" for n, port in zip(nodes, ports, strict=True))
    for node in nodes:
        set_flag(node, "--peers", peers)

    async def median_ms(voters: int) -> float:
        await drill.wait_for_replicas(nodes[0], voters, replicas=7)
        leader = await run_sync(Cluster(nodes).leader_of, PROBED_QUEUE)
        probe = await drill.probe(leader)
        await trio.sleep(SAMPLE_S)
        return 1000 * median(confirm.at_s - confirm.sent_at_s for confirm in probe.confirms)

    async def act() -> None:
        near_ms = await median_ms(voters=3)
        drill.within("median confirm with 3 voters and 4 non-voters", near_ms, 10, "ms")
        for queue in await drill.api(nodes[0], "GET", "queues"):
            for node in nodes[3:]:
                path = f"queues/quorum/%2F/{queue['name']}/replicas/add"
                await drill.api(nodes[0], "POST", path, {"node": node.name, "membership": "voter"})
        far_ms = await median_ms(voters=7)
        drill.expect(f"median confirm with 7 voters: {far_ms:.2f} ms", far_ms > 2000 * DELAY_S)

    async def behind_proxies() -> None:
        async with trio.open_nursery() as nursery:
            for node in nodes[3:]:
                ends = Address(node.host, PROXY_PORT), Address(node.host, CLUSTER_PORT)
                nursery.start_soon(delay_connections, *ends, DELAY_S)
            await run_sync(lambda: drill.start(nodes, non_voters=4))
            await run_sync(drill.under_load, nodes, act)
            nursery.cancel_scope.cancel()

    trio.run(behind_proxies)
