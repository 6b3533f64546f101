"""Nodes come and go while clients work."""

import trio
from trio.to_thread import run_sync

from chaos.clusters.base import CLUSTER_PORT, Cluster
from chaos.drills.drill import Drill, planned_nodes, set_flag


def grow_and_shrink(drill: Drill) -> None:
    """Three nodes become seven. Then four leave, and all the founders are among them."""
    nodes = planned_nodes(drill.stack, 7)
    founders, joiners = nodes[:3], nodes[3:]
    for node in founders:
        set_flag(node, "--peers", ",".join(f"{n.name}={n.host}:{CLUSTER_PORT}" for n in founders))
    for node in joiners:
        set_flag(node, "--peers", "")
        node.command += ["--join", f"{founders[0].host}:{CLUSTER_PORT}"]
    drill.start(founders, target_group_size=5, non_voters=2)

    async def act() -> None:
        for node in joiners:
            node.start()
        await run_sync(Cluster(nodes).wait_ready)
        await drill.wait_for_replicas(nodes[-1], voters=5, replicas=7)
        probe, began_at_s = await drill.probe(nodes[-1]), trio.current_time()
        for node in nodes[:4]:
            await drill.api(nodes[-1], "DELETE", f"nodes/{node.name}")
            drill.expect(f"{node.name} left cleanly", await run_sync(node.wait_exit, 60) == 0)
        await drill.wait_for_replicas(nodes[-1], voters=3, replicas=3)
        drill.within("longest wait for a confirm", probe.longest_gap_s(began_at_s), 2)

    drill.under_load(nodes, act)


def zone_loss(drill: Drill) -> None:
    """Three of seven nodes die at once, and later return."""
    nodes = planned_nodes(drill.stack, 7, "--promote-after", "3")
    drill.start(nodes, non_voters=4)
    zone, observer = nodes[::3], nodes[1]

    def is_spread() -> bool:
        lost = {node.name for node in zone}
        return all(lost.intersection(queue["voters"]) for queue in observer.api("GET", "queues"))

    async def act() -> None:
        await drill.wait_for_replicas(observer, voters=3, replicas=7)
        probe, began_at_s = await drill.probe(observer), trio.current_time()
        for node in zone:
            node.freeze()  # So that none sees the others go.
        for node in zone:
            node.kill()
        await drill.wait_for_replicas(observer, voters=3, replicas=7)
        await trio.sleep(1)
        drill.within("longest wait for a confirm", probe.longest_gap_s(began_at_s), 2)
        for node in zone:
            node.start()
        await drill.until("a vote to return to the zone", is_spread)

    drill.under_load(nodes, act)


def rolling_restart(drill: Drill) -> None:
    """Each node is drained and restarted, and a client on the next one only waits a little."""
    nodes = planned_nodes(drill.stack, 3)
    drill.start(nodes)

    async def act() -> None:
        for node, other in zip(nodes, [*nodes[1:], nodes[0]], strict=True):
            await drill.wait_for_replicas(other, voters=3, replicas=3)
            probe, began_at_s = await drill.probe(other), trio.current_time()
            await drill.api(other, "POST", f"nodes/{node.name}/drain")
            await run_sync(node.terminate)
            node.start()
            await run_sync(Cluster(nodes).wait_ready)
            drill.within(
                f"longest wait while {node.name} restarted", probe.longest_gap_s(began_at_s), 1
            )
            drill.expect("no nack and no disconnect", not (probe.nacked_at_s or probe.dropped_at_s))

    drill.under_load(nodes, act)
