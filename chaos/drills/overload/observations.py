"""What the nodes' logs and metrics say about how they bore a load."""

import json
from collections import Counter
from collections.abc import Iterator, Sequence
from typing import Any

import requests

from chaos.clusters.base import Node
from cluster.registry import METADATA_GROUP
from storage.limits import KIB

SCRAPE_BYTES = 2800  # What the request for the metrics itself holds for each queue.
IDLE_SHARE_BYTES = 256 * KIB  # The well-behaved clients hold a little.
ALARMS = ("leveret_alarm{", "leveret_fault_alarm{")


class LogWatch:
    """Reads the nodes' logs as they grow, for elections, lost links, errors and long turns."""

    def __init__(self, nodes: Sequence[Node]) -> None:
        self.elections: list[str] = []  # Other than a group's first.
        self.lost_links: list[str] = []
        self.errors: list[str] = []
        self.alarms = 0
        self.long_turns: list[tuple[int, int, str]] = []  # Milliseconds of CPU, in all, and cause.
        self._lines_read = dict.fromkeys(nodes, 0)
        self._led_groups = {METADATA_GROUP}

    def skip_start(self) -> None:
        """Forget the elections and lost links of the cluster's founding."""
        self.update()
        self.elections.clear()
        self.lost_links.clear()

    def update(self) -> None:
        for node, record in sorted(self._new_records(), key=lambda it: it[1].get("timestamp", "")):
            match record:
                case {"event": "elected leader", "group": group, "term": term}:
                    if group in self._led_groups:
                        self.elections.append(f"{node.name} won term {term} of group {group}")
                    self._led_groups.add(group)
                case {"event": "link down", "peer": peer, "cause": cause}:
                    self.lost_links.append(f"{node.name} to {peer}: {cause}")
                case {"event": "publishers are blocked"}:
                    self.alarms += 1
                case {"event": "the event loop was held up"}:
                    self.long_turns.append((record["cpu_ms"], record["for_ms"], record["cause"]))
                case {"event": "a worker has died"}:
                    self.errors.append(f"{node.name}: {record}")
                case {"level": "error" | "critical"} | {"exception": _}:
                    self.errors.append(f"{node.name}: {record}")

    def frequent_causes(self, most: int) -> Iterator[str]:
        for cause, times in Counter(cause for _, _, cause in self.long_turns).most_common(most):
            cpu_ms = max(cpu_ms for cpu_ms, _, each in self.long_turns if each == cause)
            yield f"{times} times, with up to {cpu_ms} ms of CPU: {cause}"

    def _new_records(self) -> Iterator[tuple[Node, dict[str, Any]]]:
        for node, lines_read in self._lines_read.items():
            *lines, _partial = node.log().split("\n")
            self._lines_read[node] = len(lines)
            for line in lines[lines_read:]:
                try:
                    yield node, json.loads(line)
                except ValueError:  # Only a crash prints anything else.
                    yield node, {"level": "error", "event": line}


def scrape(node: Node) -> dict[str, float]:
    """The node's metrics, by their names with their labels."""
    with requests.Session() as session:
        session.trust_env = False
        response = session.get(f"{node.http_url}/metrics", timeout=10)
    response.raise_for_status()
    samples = (line.rpartition(" ") for line in response.text.splitlines() if line[:1] != "#")
    return {name: float(value) for name, _, value in samples if name}


def leftovers(node: Node) -> list[str]:
    """The alarms that are on, and the shares of memory that are not about empty."""
    metrics = scrape(node)
    shares = [name for name in metrics if name.startswith("leveret_memory_share_used_bytes")]
    alarms = [name for name in metrics if name.startswith(ALARMS)]
    assert shares and alarms, f"{node.name} exports no memory shares or no alarms"
    found = [name for name in alarms if metrics[name]]
    if output := next((name for name in shares if '"output"' in name), None):
        metrics[output] = max(0, metrics[output] - SCRAPE_BYTES * metrics["leveret_queues"])
    found += [name for name in shares if abs(metrics[name]) > IDLE_SHARE_BYTES]
    return [f"{node.name} has {name} at {metrics[name]:.0f}" for name in found]
