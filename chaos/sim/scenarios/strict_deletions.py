"""Operators ask to delete a queue "only if it is empty", while a client holds its message."""

from collections.abc import Sequence
from contextlib import suppress
from dataclasses import dataclass

from broker.model.errors import BrokerError
from broker.node.wiring import NodeWiring
from chaos import checkers
from chaos.checkers import Checker
from chaos.client import Client, ConnectionLost
from chaos.history import Confirmed
from chaos.sim.cluster import SimulatedCluster
from chaos.sim.scenario import Scenario
from chaos.workloads.base import WorkloadContext


async def _delete_if_empty(parts: NodeWiring, name: str) -> None:
    with suppress(BrokerError):
        queue = await parts.topology.find_queue("/", name)
        await parts.topology.delete_queue(queue, if_unused=False, if_empty=True, is_strict=True)


@dataclass
class HeldMessage:
    """Takes a queue's only message again and again, and never acknowledges it.

    The queue is therefore never empty, although it seldom has a ready message.
    """

    cluster: SimulatedCluster
    name: str = "held"
    checkers: Sequence[Checker] = (checkers.the_broker_keeps_to_the_protocol,)

    async def run(self, context: WorkloadContext) -> None:
        async def hold(client: Client) -> None:
            await self._take(client)
            self._ask_for_deletion()
            await client.pause(context.random.uniform(0, 2))

        await context.retry("publisher", self._fill)
        context.record(Confirmed(self.name))
        context.ready.set()
        while not context.faults_ended.is_set():
            await context.retry("holder", hold)
        await context.retry("holder", self._take)

    async def _fill(self, client: Client) -> None:
        channel, arguments = client.channel, {"x-queue-type": "quorum", "x-delivery-limit": -1}
        await client.call(channel.queue_declare, self.name, durable=True, arguments=arguments)
        await client.call(channel.tx_select)
        channel.basic_publish("", self.name, b"held")
        await client.call(channel.tx_commit)

    async def _take(self, client: Client) -> None:
        try:
            while not await client.get(self.name, lambda *_: None):
                await client.pause(0.2)
        except ConnectionLost as loss:
            # The reply code does not tell: a queue without a quorum is "not found" too.
            is_gone = f"no queue '{self.name}'" in str(loss)
            assert not is_gone, "a queue was deleted with its message"
            raise

    def _ask_for_deletion(self) -> None:
        node = self.cluster.random.choice(self.cluster.nodes)
        if node.is_ready and not node.is_paused:
            node.parts.nursery.start_soon(_delete_if_empty, node.parts, self.name)


SCENARIO = Scenario(lambda cluster: [HeldMessage(cluster)])
