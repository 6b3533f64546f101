"""A running cluster under benchmark, and the helpers that all scenarios share."""

import contextlib
import time
from collections.abc import Callable, Iterator, Sequence
from concurrent.futures import ThreadPoolExecutor, wait
from dataclasses import dataclass
from typing import Any, NamedTuple

from chaos.bench.programs import Result, amqpload, attempt
from chaos.clusters.base import wait_for
from chaos.clusters.processes import ProcessNode

Metrics = dict[str, float]  # Those that end in _per_s are better high, and all others low.
Options = dict[str, Any]

MIB = 1 << 20
WARM_UP_S = 2
SETTLE_S = 3
IDLE_PERIODS = 4  # CPU time is counted in steps of 10 ms, and an idle cluster uses few of them.
LONG_TIMEOUT_S = 3000


@dataclass
class BenchCluster:
    """Declares queues on a running cluster, puts load on it and measures its nodes."""

    nodes: Sequence[ProcessNode]
    seconds: float
    scale: float  # Of backlogs, and of the numbers of queues and connections.
    boot_seconds: float

    def scaled(self, count: int) -> int:
        return max(2, round(count * self.scale))

    def hosts(self, first: int = 0) -> str:
        return ",".join(node.host for node in [*self.nodes[first:], *self.nodes[:first]])

    def api(self, method: str, path: str, body: object = None) -> Any:
        return self.nodes[0].api(method, path, body, timeout_s=LONG_TIMEOUT_S)

    def declare(self, name: str, kind: str = "quorum", arguments: Options | None = None) -> Options:
        """Declare a queue, and return the options with which amqpload uses it.

        Those options put the publisher on its leader, and the consumer on a follower.
        """
        path, by_name = f"queues/%2F/{name}", {node.name: node for node in self.nodes}
        arguments = {"x-queue-type": kind, **(arguments or {})}
        self.api("PUT", path, {"durable": True, "arguments": arguments})
        leader = wait_for(lambda: by_name.get(self.api("GET", path).get("leader")), "a leader")
        follower = next(node for node in self.nodes if node is not leader)
        return {"queue": name, "host": leader.host, "consumer_host": follower.host}

    @contextlib.contextmanager
    def queue(
        self, name: str, kind: str = "quorum", arguments: Options | None = None
    ) -> Iterator[Options]:
        yield self.declare(name, kind, arguments)
        self.api("DELETE", f"queues/%2F/{name}")

    @contextlib.contextmanager
    def queues(self, name: str, count: int) -> Iterator[Options]:
        """Quorum queues over all nodes. Each one's publisher is where it was declared."""
        options = {"queue": name, "queues": count, "host": self.hosts()}
        amqpload(**options, mode="declare", declare="quorum")
        yield {**options, "consumer_host": self.hosts(first=1)}
        for number in range(count):
            self.api("DELETE", f"queues/%2F/{name}-{number}")

    def restart(self, **environment: str) -> None:
        """Kill all nodes at once, and start them again without waiting."""
        for node in self.nodes:
            node.kill()
        for node in self.nodes:
            node.environment |= environment
            node.start()

    def cpu_seconds(self) -> float:
        return sum(node.cpu_seconds() for node in self.nodes)

    def rss_mib(self) -> float:
        """The resident memory of the largest node."""
        return max(node.rss_bytes() for node in self.nodes) / MIB

    def load(self, **options: Any) -> Result:
        """amqpload's result, plus the CPU that all nodes together spent per message."""
        before = self.cpu_seconds()
        result = amqpload(**options)
        messages = max(result["confirmed"], result["delivered"], 1)
        return {**result, "cpu_us_per_msg": (self.cpu_seconds() - before) * 1e6 / messages}

    def throughput(self, options: Options, **more: Any) -> Metrics:
        """Warm up, then measure the delivery rate and CPU cost with distinct messages."""
        options = {"vary": True, **options, **more}
        amqpload(**options, seconds=min(WARM_UP_S, self.seconds))
        result = self.load(**options, seconds=self.seconds)
        return {key: result[key] for key in ("delivered_per_s", "cpu_us_per_msg")}

    def idle(self) -> Metrics:
        """CPU of all nodes together, in percent of one core, and memory."""
        time.sleep(SETTLE_S)
        before, start = self.cpu_seconds(), time.monotonic()
        time.sleep(IDLE_PERIODS * self.seconds)
        percent = 100 * (self.cpu_seconds() - before) / (time.monotonic() - start)
        return {"idle_cpu_percent": percent, "idle_rss_mib": self.rss_mib()}

    def watch(self, sample: Callable[[], float], options: Options) -> tuple[Result, list[float]]:
        """amqpload's result, and four samples for each second that it ran."""
        with ThreadPoolExecutor(1) as pool:
            job = pool.submit(amqpload, **options, timeout=LONG_TIMEOUT_S)
            samples = [sample()]
            while wait([job], timeout=0.25).not_done:
                samples.append(sample())
        return job.result(), samples

    def expect_depth(self, name: str, kind: str, at_least: int) -> int:
        """Wait until the queue holds that many messages, and return how many it holds."""
        options = {"mode": "declare", "host": self.nodes[0].host, "queue": name, "declare": kind}

        def depth() -> int | None:
            found: int = attempt("amqpload", {**options, "timeout": 10})["queued_at_declare"]
            return found if found >= at_least else None

        return wait_for(depth, f"{name} to hold {at_least} messages", 60 * max(1, self.scale))


class BenchScenario(NamedTuple):
    """One benchmark: the function that runs it, and how the command schedules it."""

    run: Callable[[BenchCluster], Metrics]
    needs_own_cluster: bool = False
    is_by_name_only: bool = False  # Left out of `all`.
    rabbitmq_plugins: Sequence[str] = ()  # For its own cluster, so that no other pays for them.
    protocols: tuple[str, ...] = ()  # The optional ones, for a cluster of its own.

    @property
    def name(self) -> str:
        return self.run.__name__.replace("_", "-")
