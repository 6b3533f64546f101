"""A scenario that counts the steps of a commit. Unlike times, counts vary little between runs."""

import json
import signal
import sys
from collections import Counter

from chaos.bench import counted_node
from chaos.bench.cluster import BenchCluster, BenchScenario, Metrics
from chaos.bench.programs import amqpload
from chaos.clusters.base import ClusterError, wait_for
from chaos.clusters.processes import LEVERET

COMMITS = 2000
WARM_UP_COMMITS = 100


def steps(cluster: BenchCluster) -> Metrics:
    """Leveret only. Calls, task switches, thread hand-offs and system calls per commit."""
    for node in cluster.nodes:
        if tuple(node.command[: len(LEVERET)]) != LEVERET:
            raise ClusterError("only Leveret's steps can be counted: pass --broker leveret")
        node.command[: len(LEVERET)] = sys.executable, "-m", counted_node.__name__
    cluster.restart()
    for node in cluster.nodes:
        node.wait_ready(len(cluster.nodes))
    count, metrics = cluster.scaled(COMMITS), {}
    with cluster.queue("steps") as queue:
        loads = {
            "confirm": {**queue, "mode": "publish", "window": 1},
            "ack": {**queue, "mode": "consume", "prefetch": 1, "ack_every": 1},
        }
        amqpload(**loads["confirm"], count=WARM_UP_COMMITS)
        for name, load in loads.items():
            before = _totals(cluster)
            amqpload(**load, count=count)
            for step, total in _totals(cluster).items():
                metrics[f"{name}_{step}"] = (total - before[step]) / count
    return metrics


def _totals(cluster: BenchCluster) -> Counter[str]:
    """The steps that all nodes together have taken since they started."""
    totals = Counter[str]()
    for node in cluster.nodes:
        path = node.directory / counted_node.TOTALS_FILE
        node.send_signal(signal.SIGUSR2)
        wait_for(path.exists, f"{node.name} to report its steps")
        totals.update(json.loads(path.read_text()))
        path.unlink()
    return totals


SCENARIOS = [BenchScenario(steps, needs_own_cluster=True, is_by_name_only=True)]
