"""What all drills share: a cluster under load, an operator's actions, and the results."""

from collections.abc import Awaitable, Callable, Collection, Sequence
from contextlib import ExitStack
from functools import partial
from random import Random
from typing import Any, TypeVar

import trio
from trio.to_thread import run_sync

from chaos.client import ConnectionLost
from chaos.clusters.base import Cluster, ClusterError, Node, wait_for
from chaos.clusters.processes import ProcessNode, leveret_nodes, loopback_hosts, scratch_directory
from chaos.drills.probe import ConfirmProbe, read_all
from chaos.history import Confirmed, select
from chaos.trial import run_trial
from chaos.workloads import WORKLOADS
from chaos.workloads.base import TargetCluster
from cluster.network import LocalNetwork

T = TypeVar("T")

LOADED_QUEUE = "quorum"
PROBED_QUEUE = "probed"
WAIT_TIMEOUT_S = 90
TIMED_WAIT_TIMEOUT_S = 30


def planned_nodes(stack: ExitStack, count: int, *flags: str) -> list[ProcessNode]:
    """Make `count` nodes over three zones, without starting them."""
    nodes = leveret_nodes(scratch_directory(stack), loopback_hosts(count))
    for node in nodes:
        node.command += flags
        stack.callback(node.kill)
    return nodes


def describe(observer: Node, queue: str) -> Any:
    return observer.api("GET", f"queues/%2F/{queue}")


def set_flag(node: ProcessNode, flag: str, value: str) -> None:
    node.command[node.command.index(flag) + 1] = value


class Drill:
    """Runs the load around one drill's steps, and collects the expectations that were not met.

    Without `is_timed`, figures are reported but their limits are ignored, for a busy machine.
    """

    def __init__(
        self,
        stack: ExitStack,
        messages_per_s: float,
        echo: Callable[[str], None],
        is_timed: bool = True,
    ) -> None:
        self.stack, self.echo, self._is_timed = stack, echo, is_timed
        self.failures: list[str] = []
        self.messages_per_s = messages_per_s
        self._probes: list[ConfirmProbe] = []

    def expect(self, what: str, holds: bool) -> None:
        self.echo(f"{'ok    ' if holds else 'FAILED'} {what}")
        if not holds:
            self.failures.append(what)

    def within(self, what: str, value: float, limit: float, unit: str = "s") -> None:
        if self._is_timed:
            self.expect(f"{what}: {value:.2f} {unit} (limit {limit:g})", value <= limit)
        else:
            self.echo(f"       {what}: {value:.2f} {unit}")

    async def eventually(self, what: str, check: Callable[[], object]) -> bool:
        """Expect `check` to become true. Unlike after `until`, the drill goes on if it does not."""
        timeout_s = TIMED_WAIT_TIMEOUT_S if self._is_timed else WAIT_TIMEOUT_S
        try:
            await run_sync(wait_for, check, what, timeout_s, abandon_on_cancel=True)
        except ClusterError:
            self.expect(f"{what}, within {timeout_s} s", holds=False)
            return False
        self.expect(what, holds=True)
        return True

    async def expect_refusal(self, node: ProcessNode, what: str, *words: str) -> None:
        """The node, which is starting, must give up with an error that has all of `words`."""
        if await self.eventually(f"{what} exited", lambda: not node.is_running()):
            self.expect_error(node, *words)
        await run_sync(node.kill)

    def expect_error(self, node: ProcessNode, *words: str) -> None:
        """The node, which has exited, must have failed with an error that has all of `words`."""
        reason = node.log().splitlines()[-1]
        is_clear = reason.startswith("Error: ") and all(word in reason for word in words)
        self.expect(f"it failed, and said why: {reason}", node.wait_exit() != 0 and is_clear)

    def start(self, nodes: Sequence[ProcessNode], **policy: int) -> None:
        """Found the cluster, and declare both queues under `policy`."""
        Cluster(nodes).start(self.stack)
        self.prepare(nodes[0], **policy)

    def prepare(self, node: Node, **policy: int) -> None:
        if definition := {key.replace("_", "-"): value for key, value in policy.items()}:
            node.api("PUT", "policies/%2F/drill", {"pattern": "", "definition": definition})
        for queue in (LOADED_QUEUE, PROBED_QUEUE):
            node.api("PUT", f"queues/%2F/{queue}", {"arguments": {"x-queue-type": "quorum"}})

    async def declare(self, node: Node, queue: str, kind: str, **arguments: object) -> None:
        """Declare a queue that `node` leads at first. `max_length=2` means `x-max-length: 2`."""
        table = {f"x-{key.replace('_', '-')}": value for key, value in arguments.items()}
        table |= {"x-queue-type": kind, "x-queue-leader-locator": "client-local"}
        await self.api(node, "PUT", f"queues/%2F/{queue}", {"arguments": table})
        what = f"{node.name} to lead '{queue}'"
        await self.until(what, lambda: describe(node, queue)["leader"] == node.name)

    async def api(self, node: Node, method: str, path: str, body: object = None) -> Any:
        return await run_sync(node.api, method, path, body, 30)

    async def until(self, what: str, check: Callable[[], T | None]) -> T:
        return await run_sync(
            partial(wait_for, check, what, WAIT_TIMEOUT_S), abandon_on_cancel=True
        )

    async def wait_for_replicas(
        self, observer: Node, voters: int, replicas: int, but: str = ""
    ) -> None:
        """Wait until both queues have these numbers of replicas and of online voters."""

        def has_replicas(queue: str) -> bool:
            found = describe(observer, queue)
            voting = [name for name in found["voters"] if name in found["online"] and name != but]
            counts = len(voting), len(found["voters"]), len(found["members"])
            return counts == (voters, voters, replicas)

        what = f"{voters} voters among {replicas} replicas"
        await self.until(what, lambda: has_replicas(LOADED_QUEUE) and has_replicas(PROBED_QUEUE))

    async def probe(self, node: Node, queue: str = PROBED_QUEUE) -> ConfirmProbe:
        """Start a probe that runs as long as the load does, and wait for its first confirm."""
        self._probes.append(probe := ConfirmProbe(node, queue))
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
        target = TargetCluster(LocalNetwork(""), addresses, nodes[0].login, self.messages_per_s)
        outcome = await run_trial([WORKLOADS[LOADED_QUEUE]], target, act_with_probes, Random())
        confirmed = len(list(select(outcome.histories[LOADED_QUEUE], Confirmed)))
        summary = f"every guarantee holds for {confirmed:,} confirmed messages"
        self.expect("\n".join([summary, *outcome.failures()]), outcome.passed)
        reader = next(node for node in nodes if node.is_running())
        for queue in dict.fromkeys(probe.queue for probe in self._probes):
            owed = {
                c.body for probe in self._probes if probe.queue == queue for c in probe.confirms
            }
            await self.expect_kept(reader, queue, owed)
        self._probes.clear()

    async def expect_kept(self, reader: Node, queue: str, owed: Collection[bytes]) -> None:
        try:
            lost = set(owed).difference(await read_all(reader, queue))
        except ConnectionLost as error:
            self.expect(f"'{queue}' cannot be read: {error}", holds=False)
        else:
            self.expect(f"{len(lost)} of {len(owed):,} confirmed in '{queue}' are lost", not lost)
