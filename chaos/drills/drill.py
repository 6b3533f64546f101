"""What every drill has: a cluster under load, an operator's hands, and a list of results."""

from collections.abc import Awaitable, Callable, Sequence
from contextlib import ExitStack
from functools import partial
from random import Random
from typing import Any, TypeVar

import trio
from trio.to_thread import run_sync

from chaos.clusters.base import Cluster, Node, wait_for
from chaos.clusters.processes import ProcessNode, leveret_nodes, loopback_hosts, scratch_directory
from chaos.drills.probe import Probe, read_all
from chaos.history import Confirmed, select
from chaos.trial import run_trial
from chaos.workloads import WORKLOADS
from chaos.workloads.base import Target
from cluster.network import LocalNetwork

T = TypeVar("T")

LOADED_QUEUE = "quorum"
PROBED_QUEUE = "probed"
PATIENCE_S = 90


def planned_nodes(stack: ExitStack, count: int, *flags: str) -> list[ProcessNode]:
    """Over three zones, and not yet started."""
    nodes = leveret_nodes(scratch_directory(stack), loopback_hosts(count))
    for node in nodes:
        node.command += flags
        stack.callback(node.kill)
    return nodes


def set_flag(node: ProcessNode, flag: str, value: str) -> None:
    node.command[node.command.index(flag) + 1] = value


class Drill:
    def __init__(self, stack: ExitStack, messages_per_s: float, say: Callable[[str], None]) -> None:
        self.stack, self.say = stack, say
        self.failures: list[str] = []
        self._messages_per_s = messages_per_s
        self._probes: list[Probe] = []

    def expect(self, what: str, holds: bool) -> None:
        self.say(f"{'ok    ' if holds else 'FAILED'} {what}")
        if not holds:
            self.failures.append(what)

    def within(self, what: str, value: float, limit: float, unit: str = "s") -> None:
        self.expect(f"{what}: {value:.2f} {unit} (limit {limit:g})", value <= limit)

    def start(self, nodes: Sequence[ProcessNode], **policy: int) -> None:
        """Found the cluster, and declare both queues under `policy`."""
        Cluster(nodes).start(self.stack)
        self.prepare(nodes[0], **policy)

    def prepare(self, node: Node, **policy: int) -> None:
        if definition := {key.replace("_", "-"): value for key, value in policy.items()}:
            node.api("PUT", "policies/%2F/drill", {"pattern": "", "definition": definition})
        for queue in (LOADED_QUEUE, PROBED_QUEUE):
            node.api("PUT", f"queues/%2F/{queue}", {"arguments": {"x-queue-type": "quorum"}})

    async def api(self, node: Node, method: str, path: str, body: object = None) -> Any:
        return await run_sync(node.api, method, path, body, 30)

    async def until(self, what: str, check: Callable[[], T | None]) -> T:
        return await run_sync(partial(wait_for, check, what, PATIENCE_S), abandon_on_cancel=True)

    async def seated(self, witness: Node, voters: int, replicas: int, but: str = "") -> None:
        """Wait until both queues have so many voters, all online, and so many replicas."""

        def is_seated(queue: str) -> bool:
            found = witness.api("GET", f"queues/%2F/{queue}")
            voting = [name for name in found["voters"] if name in found["online"] and name != but]
            counts = len(voting), len(found["voters"]), len(found["members"])
            return counts == (voters, voters, replicas)

        what = f"{voters} voters among {replicas} replicas"
        await self.until(what, lambda: is_seated(LOADED_QUEUE) and is_seated(PROBED_QUEUE))

    async def probe(self, node: Node, queue: str = PROBED_QUEUE) -> Probe:
        """Start one, which lasts as long as the load, and wait for its first confirm."""
        self._probes.append(probe := Probe(node, queue))
        self._probing.start_soon(probe.run)
        await self.until(f"a confirm on {node.name}", lambda: probe.confirms)
        return probe

    def under_load(self, nodes: Sequence[ProcessNode], act: Callable[[], Awaitable[None]]) -> None:
        """Clients use all of `nodes` while `act` runs. Then every message is accounted for."""
        trio.run(self._run, nodes, act)
        for node in nodes:
            if "Traceback (" in node.log():
                self.expect(f"{node.name} logged no traceback", holds=False)

    async def _run(self, nodes: Sequence[ProcessNode], act: Callable[[], Awaitable[None]]) -> None:
        async def act_with_probes() -> None:
            async with trio.open_nursery() as self._probing:
                await act()
                self._probing.cancel_scope.cancel()

        addresses = [node.amqp_address for node in nodes]
        target = Target(LocalNetwork(""), addresses, nodes[0].login, self._messages_per_s)
        outcome = await run_trial([WORKLOADS[LOADED_QUEUE]], target, act_with_probes, Random())
        confirmed = len(list(select(outcome.histories[LOADED_QUEUE], Confirmed)))
        summary = f"every guarantee holds for {confirmed:,} confirmed messages"
        self.expect("\n".join([summary, *outcome.failures()]), outcome.passed)
        reader = next(node for node in nodes if node.is_running())
        for queue in dict.fromkeys(probe.queue for probe in self._probes):
            owed = {
                c.body for probe in self._probes if probe.queue == queue for c in probe.confirms
            }
            lost = owed.difference(await read_all(reader, queue))
            self.expect(f"{len(lost)} of {len(owed):,} confirmed in '{queue}' are lost", not lost)
        self._probes.clear()
