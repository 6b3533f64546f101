"""A scenario that measures a shovel between two quorum queues of one cluster."""

import time

from chaos.bench.cluster import BenchCluster, BenchScenario, Metrics
from chaos.bench.programs import amqpload

BACKLOG = 100_000


def shovel(cluster: BenchCluster) -> Metrics:
    """A shovel moves a backlog between quorum queues, with the protocols amqp091 and local."""
    count, metrics = cluster.scaled(BACKLOG), {}
    with cluster.queue("there") as there, cluster.queue("back") as back:
        amqpload(**back, mode="publish", vary=True, coalesce=True, count=count)
        for protocol, source, destination in (("amqp091", back, there), ("local", there, back)):
            metrics[f"{protocol}_per_s"] = _move(
                cluster, protocol, source["queue"], destination["queue"], count
            )
        amqpload(**back, mode="consume", count=count)  # It checks their order and content.
    return metrics


def _move(cluster: BenchCluster, protocol: str, source: str, destination: str, count: int) -> float:
    """The rate at which the destination fills, after the first tenth has warmed the shovel up."""
    path, value = "parameters/shovel/%2F/bench", dict[str, str]()
    for end, queue in (("src", source), ("dest", destination)):
        value |= {f"{end}-protocol": protocol, f"{end}-uri": "amqp://", f"{end}-queue": queue}
    cluster.api("PUT", path, {"value": value})
    first, started_s = cluster.expect_depth(destination, "quorum", count // 10), time.monotonic()
    cluster.expect_depth(destination, "quorum", count)
    rate = (count - first) / (time.monotonic() - started_s)
    time.sleep(1)  # For the last acknowledgements, or the source would keep those messages.
    cluster.api("DELETE", path)
    return rate


SCENARIOS = [BenchScenario(shovel, needs_own_cluster=True, rabbitmq_plugins=["rabbitmq_shovel"])]
