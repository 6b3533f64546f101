"""Scenarios that speak the stream protocol, in frames of 100 messages as its clients do."""

from typing import Any

from chaos.bench.cluster import WARM_UP_S, BenchCluster, BenchScenario, Metrics
from chaos.bench.programs import attempt
from chaos.clusters.base import ClusterError

SIZES = {"100b": 100, "1kib": 1024}
BACKLOG_BYTES = 300_000_000
RETENTION = {"x-max-length-bytes": 1_000_000_000, "x-stream-max-segment-size-bytes": 64_000_000}


def stream_write(cluster: BenchCluster) -> Metrics:
    """Stream protocol: confirmed writes on the leader, with 10,000 unconfirmed."""
    metrics: Metrics = {}
    for label, size in SIZES.items():
        with cluster.queue(f"write-{label}", "stream", RETENTION) as stream:
            options = {"queue": stream["queue"], "host": stream["host"], "size": size}
            _measure(cluster, label, **options, seconds=min(WARM_UP_S, cluster.seconds))
            metrics |= _measure(cluster, label, **options, seconds=cluster.seconds)
    return metrics


def stream_replay(cluster: BenchCluster) -> Metrics:
    """Stream protocol: replays of 300 MB from the start, on a follower."""
    metrics: Metrics = {}
    for label, size in SIZES.items():
        with cluster.queue(f"replay-{label}", "stream") as stream:
            options = {"queue": stream["queue"], "count": cluster.scaled(BACKLOG_BYTES // size)}
            _measure(cluster, label, **options, host=stream["host"], size=size)
            options |= {"mode": "consume", "host": stream["consumer_host"]}
            _measure(cluster, label, **options, seconds=min(WARM_UP_S, cluster.seconds))
            metrics |= _measure(cluster, label, **options, seconds=cluster.seconds)
    return metrics


def _measure(cluster: BenchCluster, label: str, **options: Any) -> Metrics:
    before = cluster.cpu_seconds()
    result = attempt("streamload", options)
    if result["error"]:
        raise ClusterError(f"streamload: {result['error']}")
    messages = result["confirmed"] + result["delivered"]
    return {
        f"{label}_per_s": result["confirmed_per_s"] + result["delivered_per_s"],
        f"{label}_cpu_us_per_msg": (cluster.cpu_seconds() - before) * 1e6 / messages,
    }


SCENARIOS = [BenchScenario(stream_write), BenchScenario(stream_replay)]
