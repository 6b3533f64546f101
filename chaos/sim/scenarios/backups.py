"""A queue and a stream that are backed up, deleted and restored, again and again amid faults."""

from collections.abc import Sequence
from contextlib import suppress
from functools import partial
from pathlib import Path
from tempfile import TemporaryDirectory

import trio
from pika.spec import Basic

from broker.catalog.changes import DeleteQueue
from broker.cli.api import UnreachableError
from broker.model.errors import FatalError
from chaos.checkers import QUEUE_CHECKERS, Checker
from chaos.client import Client
from chaos.history import Misbehaved
from chaos.sim.backups import SimulatedBackups
from chaos.sim.clients import Consumer
from chaos.sim.cluster import SimulatedCluster
from chaos.sim.scenario import Scenario
from chaos.workloads.base import WorkloadContext, declare
from chaos.workloads.messages import RetryingPublisher, UnsettledDeliveries

_TYPES = {"saved": "quorum", "saved-log": "stream"}
# A publish that got no confirm may arrive late, in a queue that is about to be restored.
_EXPECTED_REFUSALS = ("already holds", "were published to it")


class BackupsAndRestores:
    """Passes all messages through a backup in each round, so any that it loses or doubles shows."""

    name = "backups"
    checkers: Sequence[Checker] = QUEUE_CHECKERS

    def __init__(self, cluster: SimulatedCluster) -> None:
        self._cluster = cluster

    async def run(self, context: WorkloadContext) -> None:
        for queue, kind in _TYPES.items():
            await context.retry("declarer", partial(declare, queue=queue, queue_type=kind))
        publishers = [RetryingPublisher(context, f"to {queue}", queue) for queue in _TYPES]
        context.ready.set()
        with TemporaryDirectory() as directory:
            backups = SimulatedBackups(self._cluster, Path(directory))
            backups.loss_chance = 0.05
            while not context.faults_ended.is_set():
                await _publish_some(context, publishers)
                while not await self._try_backup(backups):
                    await trio.sleep(1)
                while not await self._try_restore(backups):
                    await trio.sleep(1)
                await context.sleep_during_faults(context.random.uniform(0, 3))
        await _publish_some(context, publishers)
        for queue in _TYPES:
            await context.retry("reader", partial(_read, context, queue))

    async def _try_backup(self, backups: SimulatedBackups) -> bool:
        with suppress(UnreachableError):  # Only the first request is not repeated.
            await backups.backup()
            return True
        return False

    async def _try_restore(self, backups: SimulatedBackups) -> bool:
        for queue in _TYPES:
            await self._delete(queue)
        try:
            for queue in _TYPES:  # Only these: some faults have queues of their own.
                await backups.restore(queue)
        except FatalError as error:
            if isinstance(error, UnreachableError) or any(
                each in str(error) for each in _EXPECTED_REFUSALS
            ):
                return False
            raise
        return True

    async def _delete(self, queue: str) -> None:
        """Delete by the group's id, so that a late deletion cannot hit the restored queue."""
        while True:
            node = self._cluster.best_informed()
            if node and node.is_ready:
                if (record := node.parts.catalog.now.vhost("/").queues.get(queue)) is None:
                    return
                node.parts.catalog.submit(DeleteQueue(record.group))
            await trio.sleep(0.2)


async def _publish_some(context: WorkloadContext, publishers: list[RetryingPublisher]) -> None:
    for publisher in publishers:
        publisher.size_weights = (1, 8, 1, 0)
        publisher.add(context.random.randint(1, 8))
        await context.retry("publisher", partial(_publish, publisher))


async def _publish(publisher: RetryingPublisher, client: Client) -> None:
    await publisher.attach(client)
    await publisher.flush(client)


async def _read(context: WorkloadContext, queue: str, client: Client) -> None:
    """Read until nothing more comes, and only then record it all."""
    is_stream = _TYPES[queue] == "stream"
    consumer = await Consumer.on(
        client, queue, 10_000, arguments={"x-stream-offset": "first"} if is_stream else {}
    )
    count = -1
    while count < (count := len(consumer.deliveries)):
        await client.pause(5)
    deliveries = UnsettledDeliveries(context, "reader", queue, client)
    for number, each in enumerate(consumer.deliveries):
        if is_stream and (offset := each.properties.headers["x-stream-offset"]) != number:
            context.record(Misbehaved("reader", f"message {number} has the offset {offset}"))
        deliveries.on_message(
            None,
            Basic.Deliver(delivery_tag=each.tag, redelivered=each.redelivered),
            each.properties,
            each.body,
        )
    deliveries.ack_all()
    await client.close()


SCENARIO = Scenario(lambda cluster: [BackupsAndRestores(cluster)])
