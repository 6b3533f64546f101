"""The loads. Metrics that end in _per_s are better high, and all others low."""

import time
from collections.abc import Callable, Mapping, Sequence
from typing import Any

from chaos.bench.amqpload import amqpload
from chaos.bench.rig import LONG_TIMEOUT_S, Metrics, Rig
from chaos.clusters.base import wait_for
from chaos.clusters.processes import ProcessNode

IDLE_QUEUES = 1000
WARM_UP_S = 2


def hosts(nodes: Sequence[ProcessNode]) -> str:
    return ",".join(node.host for node in nodes)


def throughput(result: dict[str, Any]) -> Metrics:
    return {key: result[key] for key in ("delivered_per_s", "cpu_us_per_msg")}


def one_queue(rig: Rig, name: str, **options: Any) -> Metrics:
    with rig.queue(name) as queue:
        options |= {**queue, "vary": True, "window": 1000, "prefetch": 1000, "ack_every": 100}
        amqpload(**options, seconds=WARM_UP_S)
        return throughput(rig.load(**options, seconds=rig.seconds))


def quorum(rig: Rig) -> Metrics:
    """One quorum queue, 1 KiB, one message per send."""
    return one_queue(rig, "quorum", size=1024)


def quorum_small(rig: Rig) -> Metrics:
    """One quorum queue, 100 B, coalesced writes."""
    return one_queue(rig, "small", size=100, coalesce=True)


def quorum_many(rig: Rig) -> Metrics:
    """30 quorum queues and publishers over all nodes, window 50, single acks."""
    options: dict[str, Any] = {"queue": "many", "queues": 30, "host": hosts(rig.nodes)}
    amqpload(**options, mode="declare", declare="quorum")
    options["consumer_host"] = hosts([*rig.nodes[1:], rig.nodes[0]])
    options |= {"size": 1024, "vary": True, "window": 50, "prefetch": 50, "ack_every": 1}
    amqpload(**options, seconds=WARM_UP_S)
    result = rig.load(**options, seconds=rig.seconds)
    rig.delete(*(f"many-{i}" for i in range(options["queues"])))
    return throughput(result)


def latency(rig: Rig) -> Metrics:
    """Confirm round trip with window 1; end to end at 2,000 messages/s."""
    with rig.queue("latency") as queue:
        options = {**queue, "size": 1024, "vary": True}
        amqpload(**options, rate=2000, seconds=WARM_UP_S)
        single = amqpload(**options, window=1, seconds=rig.seconds)
        paced = amqpload(**options, rate=2000, seconds=rig.seconds)
    return {
        **{key: single[key] for key in ("confirm_p50_ms", "confirm_p99_ms")},
        **{key: paced[key] for key in ("e2e_p50_ms", "e2e_p99_ms")},
    }


def stream(rig: Rig) -> Metrics:
    """Confirmed 1 KiB writes to a stream, then a replay from the start on a follower."""
    for name, seconds in (("stream-warm-up", WARM_UP_S), ("stream", rig.seconds)):
        with rig.queue(name, "stream") as queue:
            write = rig.load(**queue, mode="publish", size=1024, vary=True, seconds=seconds)
            replay = rig.load(**queue, mode="consume", from_first=True, count=write["confirmed"])
    return {
        "write_per_s": write["confirmed_per_s"],
        "write_cpu_us_per_msg": write["cpu_us_per_msg"],
        "replay_per_s": replay["delivered_per_s"],
        "replay_cpu_us_per_msg": replay["cpu_us_per_msg"],
    }


def backlog(rig: Rig) -> Metrics:
    """1M x 256 B in a quorum queue: memory, then kill -9 of all nodes to first delivery."""
    leader, _ = rig.declare("backlog", "quorum")
    metrics = rig.fill("backlog", leader)
    for node in rig.nodes:
        node.kill()
    killed = time.monotonic()
    for node in rig.nodes:
        node.start()

    def first_delivery() -> float | None:
        options = {"mode": "consume", "queue": "backlog", "count": 1, "prefetch": 1}
        for node in rig.nodes:
            launched = time.monotonic()
            result = amqpload(**options, host=node.host, timeout=5, check=False)
            if result["delivered"]:
                return float(launched + result["launch_to_delivery_s"])
        return None

    delivered = wait_for(first_delivery, "the backlog's first message", LONG_TIMEOUT_S)
    rig.expect_depth("backlog", "quorum", rig.backlog - 1)
    return {**metrics, "recovery_s": delivered - killed}


def lazy(rig: Rig) -> Metrics:
    """1M x 256 B in a classic lazy queue: memory."""
    host = rig.nodes[0].host
    amqpload(mode="declare", host=host, queue="lazy", declare="lazy")
    metrics = rig.fill("lazy", host)
    rig.expect_depth("lazy", "lazy", rig.backlog)
    return metrics


def idle_queues(rig: Rig) -> Metrics:
    """Declare 1,000 quorum queues one by one over all nodes; then idle CPU and memory."""
    options = {"host": hosts(rig.nodes), "queue": "idle", "queues": IDLE_QUEUES}
    result = amqpload(**options, mode="declare", declare="quorum", timeout=LONG_TIMEOUT_S)
    return {"declare_s": result["seconds"], **rig.idle()}


def boot(rig: Rig) -> Metrics:
    """Cold start to a ready cluster; then idle CPU and memory."""
    return {"boot_s": rig.boot_seconds, **rig.idle()}


SCENARIOS: Mapping[str, Callable[[Rig], Metrics]] = {
    scenario.__name__.replace("_", "-"): scenario
    for scenario in (
        *(boot, quorum, quorum_small, quorum_many, latency, stream),
        *(backlog, lazy, idle_queues),
    )
}
