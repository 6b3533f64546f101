"""Clients with a deadline, for the faults during which the cluster promises to make progress."""

from collections.abc import Sequence
from contextlib import suppress

import trio

from chaos.client import Client, ConnectionLost
from chaos.sim.clients import Publisher
from chaos.sim.health import missing_copies
from chaos.sim.nemesis import Nemesis
from chaos.sim.node import SimulatedNode

_NEVER_S = 600
_RETRY_S = 0.5


class ProgressProbe:
    """Publishes to a quorum queue of its own, and reports each missed deadline to the nemesis."""

    def __init__(self, nemesis: Nemesis, fault: str) -> None:
        self.queue = f"probe.{fault.replace(' ', '-')}"
        self._nemesis, self._fault = nemesis, fault

    async def prepare(self) -> None:
        """Declare the queue. The cluster must be healthy."""
        cluster = self._nemesis.cluster
        node = cluster.random.choice([node for node in cluster.nodes if node.is_ready])
        await node.declare(self.queue)
        await cluster.until(lambda: not any(missing_copies(cluster)))

    def report(self, what: str) -> None:
        self._nemesis.cluster.timeline.note("", what)
        self._nemesis.violations.append(f"during {self._fault}, {what}")

    async def require_answers(self, nodes: Sequence[SimulatedNode], within_s: float) -> None:
        """On each node a publish is acked or nacked in time, or its client is turned away."""

        async def require(node: SimulatedNode) -> None:
            with trio.move_on_after(within_s):
                await self._publish(node)
                return
            self.report(f"a publish on {node} had no answer after {within_s:g} s")

        async with trio.open_nursery() as nursery:
            for node in nodes:
                nursery.start_soon(require, node)

    async def require_answer(self, client: Client, node: SimulatedNode, within_s: float) -> None:
        """As `require_answers`, for one connection that is already open."""
        with trio.move_on_after(within_s):
            with suppress(ConnectionLost):
                await self._publish_on(client)
            return
        self.report(f"a client of {node} had no answer to a publish after {within_s:g} s")

    async def require_confirms(self, nodes: Sequence[SimulatedNode], within_s: float) -> None:
        """On each node a publisher that tries again after a nack gets a confirm in time."""

        async def require(node: SimulatedNode) -> None:
            with trio.move_on_after(within_s):
                while not await self._publish(node):
                    await trio.sleep(_RETRY_S)
                return
            self.report(f"no publish on {node} was confirmed within {within_s:g} s")

        async with trio.open_nursery() as nursery:
            for node in nodes:
                nursery.start_soon(require, node)

    async def _publish(self, node: SimulatedNode) -> bool:
        """Whether it was confirmed."""
        with suppress(ConnectionLost):
            async with node.client(_NEVER_S) as client:
                return await self._publish_on(client)
        return False

    async def _publish_on(self, client: Client) -> bool:
        await client.pause(0)  # Raises ConnectionLost if the broker has closed it meanwhile.
        publisher = await Publisher.on(client)
        publisher.send(self.queue, b"probe")
        await publisher.answered()
        return bool(publisher.acked)
