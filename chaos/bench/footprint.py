"""Scenarios that measure start-up time, and the cost of backlogs, queues and connections."""

import contextlib
import re
import time

import requests

from chaos.bench.cluster import (
    LONG_TIMEOUT_S,
    MIB,
    SETTLE_S,
    BenchCluster,
    BenchScenario,
    Metrics,
    Options,
)
from chaos.bench.programs import amqpload, attempt
from chaos.clusters.base import ClusterError, wait_for
from chaos.clusters.processes import ProcessNode

BACKLOG_MESSAGES = 1_000_000
IDLE_QUEUES = 1000
CONNECTIONS = 500


def boot(cluster: BenchCluster) -> Metrics:
    """Cold start to a ready cluster; then idle CPU and memory."""
    return {"boot_s": cluster.boot_seconds, **cluster.idle()}


def backlog(cluster: BenchCluster) -> Metrics:
    """1M x 256 B in a quorum queue: memory, kill -9 of all nodes to first delivery, draining."""
    queue, count = cluster.declare("backlog"), cluster.scaled(BACKLOG_MESSAGES)
    metrics = _fill(cluster, queue, count)
    killed_at_s = time.monotonic()
    cluster.restart()

    def first_delivery() -> float | None:
        options = {"mode": "consume", "queue": "backlog", "count": 1, "prefetch": 1, "timeout": 5}
        for node in cluster.nodes:
            launched_at_s = time.monotonic()
            result = attempt("amqpload", {**options, "host": node.host})
            if result["delivered"]:
                return float(launched_at_s + result["launch_to_delivery_s"])
        return None

    recovery_s = wait_for(first_delivery, "the first message", LONG_TIMEOUT_S) - killed_at_s
    cluster.expect_depth("backlog", "quorum", count - 1)
    drain = amqpload(**queue, mode="consume", resume=True, count=count - 1, timeout=LONG_TIMEOUT_S)
    return {**metrics, "recovery_s": recovery_s, "drain_per_s": drain["delivered_per_s"]}


def lazy(cluster: BenchCluster) -> Metrics:
    """1M x 256 B in a classic lazy queue: memory."""
    queue, count = (
        {"queue": "lazy", "host": cluster.nodes[0].host},
        cluster.scaled(BACKLOG_MESSAGES),
    )
    amqpload(**queue, mode="declare", declare="lazy")
    metrics = _fill(cluster, queue, count)
    cluster.expect_depth("lazy", "lazy", count)
    return metrics


def _fill(cluster: BenchCluster, queue: Options, count: int) -> Metrics:
    load = {"mode": "publish", "count": count, "size": 256, "vary": True, "coalesce": True}
    result, samples = cluster.watch(cluster.rss_mib, {**queue, **load})
    time.sleep(SETTLE_S)
    return {
        "fill_per_s": result["confirmed_per_s"],
        "peak_rss_mib": max(*samples, cluster.rss_mib()),
    }


def idle_queues(cluster: BenchCluster) -> Metrics:
    """Declare 1,000 quorum queues one by one over all nodes; then idle CPU and memory."""
    options = {"host": cluster.hosts(), "queue": "idle", "queues": cluster.scaled(IDLE_QUEUES)}
    result = amqpload(**options, mode="declare", declare="quorum", timeout=LONG_TIMEOUT_S)
    return {"declare_s": result["seconds"], **cluster.idle()}


def connections(cluster: BenchCluster) -> Metrics:
    """500 connections over all nodes, which each publish once a second."""
    count = cluster.scaled(CONNECTIONS)
    load = {"host": cluster.hosts(), "publishers": count, "rate": count, "window": 10, "vary": True}
    with cluster.queue("connections") as queue:
        result, samples = cluster.watch(
            cluster.rss_mib, {**queue, **load, "seconds": cluster.seconds}
        )
    return {
        "connect_s": result["setup_s"],
        "confirm_p50_ms": result["confirm_p50_ms"],
        "peak_rss_mib": max(samples),
    }


def soak(cluster: BenchCluster) -> Metrics:
    """Leveret only. One queue for --seconds: peaks in the first and the last quarter."""
    queue, disk_mib = cluster.declare("soak"), []

    def sample() -> float:
        disk_mib.append(max(map(_disk_bytes, cluster.nodes)) / MIB)
        return cluster.rss_mib()

    amqpload(**queue, count=1)
    elections = _elections(cluster)
    # With no more prefetch than the publisher's window, a backlog would grow and hide a leak.
    load = {**queue, "vary": True, "prefetch": 4000, "seconds": cluster.seconds}
    result, rss_mib = cluster.watch(sample, load)
    quarter = max(1, len(rss_mib) // 4)
    return {
        "delivered_per_s": result["delivered_per_s"],
        "early_rss_mib": max(rss_mib[:quarter]),
        "late_rss_mib": max(rss_mib[-quarter:]),
        "early_disk_mib": max(disk_mib[:quarter]),
        "late_disk_mib": max(disk_mib[-quarter:]),
        "elections": _elections(cluster) - elections,
    }


def _disk_bytes(node: ProcessNode) -> int:
    total = 0
    for path in (node.directory / "data").rglob("*"):
        with contextlib.suppress(FileNotFoundError):
            total += path.stat().st_size
    return total


def _elections(cluster: BenchCluster) -> float:
    total = 0.0
    for node in cluster.nodes:
        text = requests.get(f"{node.http_url}/metrics", auth=node.login, timeout=10).text
        if not (counts := re.findall(r"^leveret_elections_total\S* (\S+)$", text, re.MULTILINE)):
            raise ClusterError(f"{node.name} does not count its elections")
        total += sum(map(float, counts))
    return total


SCENARIOS = [
    *(BenchScenario(run, True) for run in (boot, backlog, lazy, idle_queues, connections)),
    BenchScenario(soak, needs_own_cluster=True, is_by_name_only=True),
]
