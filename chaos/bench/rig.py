"""A ready cluster, and the ways of loading and measuring it that scenarios share."""

import contextlib
import time
from collections.abc import Iterator, Sequence
from concurrent.futures import ThreadPoolExecutor, wait
from dataclasses import dataclass
from typing import Any

from chaos.bench.amqpload import amqpload
from chaos.clusters.base import wait_for
from chaos.clusters.processes import ProcessNode

Metrics = dict[str, float]

MIB = 1 << 20
SETTLE_S = 3
LONG_TIMEOUT_S = 600


@dataclass
class Rig:
    nodes: Sequence[ProcessNode]
    seconds: float
    backlog: int
    boot_seconds: float

    def declare(self, name: str, kind: str) -> tuple[str, str]:
        """Declare a replicated queue; return the hosts of its leader and of a follower."""
        first = self.nodes[0]
        amqpload(mode="declare", host=first.host, queue=name, declare=kind)
        by_name = {node.name: node for node in self.nodes}
        leader = wait_for(
            lambda: by_name.get(first.api("GET", f"queues/%2F/{name}").get("leader")),
            f"{name} to have a leader",
        )
        return leader.host, next(node.host for node in self.nodes if node is not leader)

    def delete(self, *names: str) -> None:
        for name in names:
            self.nodes[0].api("DELETE", f"queues/%2F/{name}", timeout_s=60)

    @contextlib.contextmanager
    def queue(self, name: str, kind: str = "quorum") -> Iterator[dict[str, str]]:
        """amqpload options for a new queue: publisher on its leader, consumer on a follower."""
        leader, follower = self.declare(name, kind)
        yield {"queue": name, "host": leader, "consumer_host": follower}
        self.delete(name)

    def cpu_seconds(self) -> float:
        return sum(node.cpu_seconds() for node in self.nodes)

    def rss_mib(self) -> float:
        """The resident memory of the largest node."""
        return max(node.rss_bytes() for node in self.nodes) / MIB

    def load(self, **options: Any) -> dict[str, Any]:
        """amqpload's result, plus the CPU that all nodes together spent per message."""
        before = self.cpu_seconds()
        result = amqpload(**options)
        messages = max(result["confirmed"], result["delivered"], 1)
        return {**result, "cpu_us_per_msg": (self.cpu_seconds() - before) * 1e6 / messages}

    def idle(self) -> Metrics:
        """CPU of all nodes together, in percent of one core, and memory."""
        time.sleep(SETTLE_S)
        before, start = self.cpu_seconds(), time.monotonic()
        time.sleep(self.seconds)
        percent = 100 * (self.cpu_seconds() - before) / (time.monotonic() - start)
        return {"idle_cpu_percent": percent, "idle_rss_mib": self.rss_mib()}

    def fill(self, name: str, host: str) -> Metrics:
        """Publish the backlog with no consumer, watching memory."""
        options = {"mode": "publish", "host": host, "queue": name, "count": self.backlog}
        peak = self.rss_mib()
        with ThreadPoolExecutor(1) as pool:
            job = pool.submit(
                amqpload, **options, size=256, vary=True, coalesce=True, timeout=LONG_TIMEOUT_S
            )
            while wait([job], timeout=0.25).not_done:
                peak = max(peak, self.rss_mib())
        rate = job.result()["confirmed_per_s"]
        time.sleep(SETTLE_S)
        settled = self.rss_mib()
        return {"fill_per_s": rate, "peak_rss_mib": max(peak, settled), "settled_rss_mib": settled}

    def expect_depth(self, name: str, kind: str, at_least: int) -> None:
        options = {"mode": "declare", "host": self.nodes[0].host, "queue": name, "declare": kind}
        wait_for(
            lambda: amqpload(**options, timeout=10, check=False)["queued_at_declare"] >= at_least,
            f"{name} to hold {at_least} messages",
            timeout_s=60,
        )
