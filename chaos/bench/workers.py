"""Measures what further worker processes give one node, and what they cost."""

from contextlib import ExitStack
from dataclasses import replace

from chaos.bench.cluster import BenchCluster, BenchScenario, Metrics
from chaos.clusters.base import Cluster
from chaos.clusters.processes import leveret_nodes, loopback_hosts, scratch_directory


def workers(cluster: BenchCluster) -> Metrics:
    """As quorum-many on a lone Leveret node, with one, two and four workers."""
    for node in cluster.nodes:
        node.kill()
    metrics: Metrics = {}
    for count in (1, 2, 4):
        with ExitStack() as stack:
            nodes = leveret_nodes(scratch_directory(stack), loopback_hosts(1))
            nodes[0].command += "--workers", str(count)
            Cluster(nodes).start(stack)
            alone = replace(cluster, nodes=nodes)
            with alone.queues("many", 30) as queues:
                result = alone.throughput(queues, window=50, prefetch=50, ack_every=1)
        metrics |= {f"{count}_{key}": value for key, value in result.items()}
    return metrics


SCENARIOS = [BenchScenario(workers, needs_own_cluster=True, is_by_name_only=True)]
