"""nftables cuts a queue's leader off from the other two nodes, and later heals the cut."""

from math import inf

import trio
from trio.to_thread import run_sync

from chaos.clusters.namespaces import namespace_cluster
from chaos.drills.drill import PROBED_QUEUE, Drill
from chaos.drills.probe import ConfirmProbe
from cluster.partitions import AUTOHEAL

CUT_S = 8


def partition(mode: str, drill: Drill) -> None:
    cluster = drill.stack.enter_context(namespace_cluster(3))
    for node in cluster.nodes:
        node.kill()
        node.command += ["--partition-handling", mode]
    drill.start(cluster.nodes)
    victim, network_faults = cluster.leader_of(PROBED_QUEUE), cluster.network_faults
    other = next(node for node in cluster.nodes if node is not victim)
    victim.api("PUT", "queues/%2F/own", {"arguments": {"x-queue-type": "classic"}})
    assert network_faults is not None

    def is_healthy(minority: ConfirmProbe, since_s: float) -> bool:
        seen = [each for node in cluster.nodes for each in node.api("GET", "nodes")]
        is_connected = all(n["running"] and not n["paused"] and not n["partitions"] for n in seen)
        online = [len(queue["online"]) for queue in other.api("GET", "queues")]
        return is_connected and sorted(online) == [1, 3, 3] and minority.confirms[-1].at_s > since_s

    async def act() -> None:
        await drill.wait_for_replicas(other, voters=3, replicas=3)
        majority, minority = await drill.probe(other), await drill.probe(victim)
        own, began_at_s = await drill.probe(victim, "own"), trio.current_time()
        await run_sync(network_faults.cuts["partition"], victim)
        cut_at_s = trio.current_time()
        await trio.sleep(CUT_S)

        drill.within("the majority confirmed again after", majority.longest_gap_s(began_at_s), 2)
        drill.expect("the minority confirmed nothing", minority.confirms[-1].sent_at_s < cut_at_s)
        if mode == AUTOHEAL:
            nacked_s = min(minority.nacked_at_s, default=inf) - began_at_s
            drill.within("the minority nacked after", nacked_s, 5)
            drill.within("longest wait for its own queue", own.longest_gap_s(began_at_s), 1)
        else:
            dropped_s = min(own.dropped_at_s, default=inf) - began_at_s
            drill.within("the minority closed its clients after", dropped_s, 5)
            drill.expect("and let none back in", own.confirms[-1].at_s < began_at_s + dropped_s)

        healed_at_s = trio.current_time()
        await run_sync(network_faults.heal)
        await drill.until("the cluster to recover", lambda: is_healthy(minority, healed_at_s))
        drill.within("the cluster had recovered after", trio.current_time() - healed_at_s, 10)

    drill.under_load(cluster.nodes, act)
