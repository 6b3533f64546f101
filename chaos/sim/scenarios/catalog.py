"""The catalog gains what needs machine version 2, and a queue holds transient messages."""

from contextlib import suppress
from dataclasses import dataclass
from functools import partial
from random import Random
from typing import Any

from chaos.checkers import Checker
from chaos.client import Client
from chaos.sim.catalog_changes import CatalogChanges
from chaos.sim.clients import Consumer, Publisher
from chaos.sim.cluster import SimulatedCluster
from chaos.sim.faults import DISK_LOSSES
from chaos.sim.scenario import Scenario, usual_nodes
from chaos.workloads.base import Workload, WorkloadContext
from chaos.workloads.traffic import Traffic
from cluster.registry import RefusedError

_ARGUMENTS = {"x-max-priority": 2, "x-delayed-retry-type": "failed", "x-delayed-retry-min": 700}


@dataclass(frozen=True)
class MixedPersistence:
    """Keeps transient and persistent messages ready, unacknowledged and waiting for a retry.

    Transient ones may be lost, so it has no checker. The invariants check the queue's counts.
    """

    name: str = "mixed"
    checkers: tuple[Checker, ...] = ()

    async def run(self, context: WorkloadContext) -> None:
        context.ready.set()
        await context.retry(self.name, partial(self._publish_and_settle, context))

    async def _publish_and_settle(self, context: WorkloadContext, client: Client) -> None:
        random, channel = context.random, client.channel
        await client.call(channel.queue_declare, self.name, durable=True, arguments=_ARGUMENTS)
        publisher, consumer = await Publisher.on(client), await Consumer.on(client, self.name, 3)
        while not context.faults_ended.is_set():
            bodies = [bytes(random.randrange(9)) for _ in range(random.randint(1, 3))]
            mode, priority = random.choice((1, 2)), random.randrange(3)
            publisher.send(self.name, *bodies, delivery_mode=mode, priority=priority)
            await client.pause(0.3)
            if consumer.deliveries:
                settle = random.choice(
                    (channel.basic_ack, channel.basic_reject, channel.basic_nack)
                )
                settle(consumer.deliveries.pop(0).tag)


def nodes(random: Random) -> list[dict[str, Any]]:
    """A node runs one worker for as long as its upgrade is held."""
    held = {"hold_upgrade": True, "workers": 1} if random.random() < 0.5 else {}
    return [{**settings, **held} for settings in usual_nodes(random)]


def workloads(cluster: SimulatedCluster) -> list[Workload]:
    return [CatalogChanges(cluster), MixedPersistence(), Traffic("quorum", "quorum", 1, 1)]


async def finalize_the_upgrade(cluster: SimulatedCluster) -> None:
    async def finalize() -> None:
        with suppress(RefusedError):
            await admin.finalize_upgrade()

    if node := cluster.best_informed():
        cluster.timeline.note(node.name, "finalize the upgrade")
        admin = node.parts.cluster.admin
        node.parts.nursery.start_soon(finalize)


SCENARIO = Scenario(
    workloads,
    [finalize_the_upgrade],
    nodes,
    without=(*DISK_LOSSES, "change_workers"),
    messages_per_s=4,
)
