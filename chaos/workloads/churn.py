"""One queue name, declared, used, deleted with messages in it, and declared again."""

from collections.abc import Sequence
from dataclasses import dataclass
from functools import partial

import trio

from chaos.checkers import QUEUE_CHECKERS, Checker, deleted_messages_stay_deleted
from chaos.client import Client
from chaos.history import Deleted, Deleting
from chaos.workloads.base import WorkloadContext, declare
from chaos.workloads.messages import RetryingPublisher, UnsettledDeliveries


@dataclass(frozen=True)
class QueueChurn:
    """Declares, uses and deletes a queue again and again under the same name.

    Each step goes through a random node, so all nodes must agree on which queue is meant.
    """

    name: str
    queue_types: Sequence[str] = ("quorum", "classic")
    checkers: Sequence[Checker] = (*QUEUE_CHECKERS, deleted_messages_stay_deleted)

    async def run(self, context: WorkloadContext) -> None:
        context.ready.set()
        generation, is_last = 0, False
        while not is_last:
            queue, queue_type = f"{self.name}-{generation}", context.random.choice(self.queue_types)
            is_reusable = True
            while is_reusable and not is_last:
                generation, is_last = generation + 1, context.faults_ended.is_set()
                await _use(context, queue, queue_type, generation)
                is_reusable = await _delete(context, queue)
                await trio.sleep(context.random.choice((0, 0.5)))


async def _use(context: WorkloadContext, queue: str, queue_type: str, generation: int) -> None:
    await context.retry("declarer", partial(declare, queue=queue, queue_type=queue_type))
    await _publish(context, RetryingPublisher(context, f"life{generation}", queue))
    await context.retry("getter", partial(_drain, context, queue))
    await _publish(
        context, RetryingPublisher(context, f"life{generation}-leftovers", queue, is_doomed=True)
    )


async def _publish(context: WorkloadContext, publisher: RetryingPublisher) -> None:
    async def job(client: Client) -> None:
        await publisher.attach(client)
        await publisher.flush(client)

    publisher.add(context.random.randint(1, 8))
    await context.retry("publisher", job)


async def _drain(context: WorkloadContext, queue: str, client: Client) -> None:
    unsettled = UnsettledDeliveries(context, "getter", queue, client)
    while not context.is_drained():
        if not await client.get(queue, unsettled.on_message):
            await client.pause(0.2)
        unsettled.ack_all()
    await client.close()


async def _delete(context: WorkloadContext, queue: str) -> bool:
    """Whether the name is safe to reuse: a request left in doubt could delete its next queue."""
    requests = 0

    async def job(client: Client) -> None:
        nonlocal requests
        requests += 1
        context.record(Deleting(queue))
        await client.call(client.channel.queue_delete, queue)
        context.record(Deleted(queue))

    await context.retry("deleter", job)
    return requests == 1
