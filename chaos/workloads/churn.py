"""One queue name, declared, used, deleted with messages in it, and declared again."""

from collections.abc import Sequence
from dataclasses import dataclass
from functools import partial

import trio

from chaos.checkers import QUEUE_CHECKERS, Checker, deleted_messages_stay_deleted
from chaos.client import Client
from chaos.history import Deleted, Deleting
from chaos.workloads.base import Stage, declare
from chaos.workloads.messages import Inbox, Outbox


@dataclass(frozen=True)
class Churn:
    """Each step goes through a random node, so all of them must agree on which queue is meant."""

    name: str
    queue_types: Sequence[str] = ("quorum", "classic")
    checkers: Sequence[Checker] = (*QUEUE_CHECKERS, deleted_messages_stay_deleted)

    async def run(self, stage: Stage) -> None:
        stage.ready.set()
        life, is_last = 0, False
        while not is_last:
            queue, queue_type = f"{self.name}-{life}", stage.random.choice(self.queue_types)
            is_reusable = True
            while is_reusable and not is_last:
                life, is_last = life + 1, stage.calm.is_set()
                await _use(stage, queue, queue_type, life)
                is_reusable = await _delete(stage, queue)
                await trio.sleep(stage.random.choice((0, 0.5)))


async def _use(stage: Stage, queue: str, queue_type: str, life: int) -> None:
    await stage.persist("declarer", partial(declare, queue=queue, queue_type=queue_type))
    await _publish(stage, Outbox(stage, f"life{life}", queue))
    await stage.persist("getter", partial(_drain, stage, queue))
    await _publish(stage, Outbox(stage, f"life{life}-leftovers", queue, is_doomed=True))


async def _publish(stage: Stage, outbox: Outbox) -> None:
    async def job(client: Client) -> None:
        await outbox.attach(client)
        await outbox.flush(client)

    outbox.add(stage.random.randint(1, 8))
    await stage.persist("publisher", job)


async def _drain(stage: Stage, queue: str, client: Client) -> None:
    inbox = Inbox(stage, "getter", queue, client)
    while not stage.is_drained():
        if not await client.get(queue, inbox.on_message):
            await client.pause(0.2)
        inbox.ack_all()
    await client.close()


async def _delete(stage: Stage, queue: str) -> bool:
    """Whether the name is safe to reuse: a request left in doubt could delete its next queue."""
    requests = 0

    async def job(client: Client) -> None:
        nonlocal requests
        requests += 1
        stage.record(Deleting(queue))
        await client.call(client.channel.queue_delete, queue)
        stage.record(Deleted(queue))

    await stage.persist("deleter", job)
    return requests == 1
