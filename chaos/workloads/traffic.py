"""Steady traffic through one durable queue, between clients with all the usual habits."""

from collections.abc import Sequence
from dataclasses import dataclass
from functools import partial

import trio

from chaos.checkers import QUEUE_CHECKERS, Checker
from chaos.client import Client
from chaos.workloads.base import Stage, declare
from chaos.workloads.messages import Inbox, Outbox

_LINGER_S = 1  # Consumers stay this long after the last message, for any that should not come.


@dataclass(frozen=True)
class Traffic:
    """Publishers resend what is in doubt. Consumers ack, requeue, get, dawdle and reconnect."""

    name: str  # Also the name of the queue.
    queue_type: str
    publishers: int = 2
    consumers: int = 2
    checkers: Sequence[Checker] = QUEUE_CHECKERS

    async def run(self, stage: Stage) -> None:
        await stage.persist(
            "declarer", partial(declare, queue=self.name, queue_type=self.queue_type)
        )
        stage.ready.set()
        async with trio.open_nursery() as consumers:
            for number in range(1, self.consumers + 1):
                consumers.start_soon(self._consume_for_ever, stage, f"consumer{number}")
            async with trio.open_nursery() as publishers:
                for number in range(1, self.publishers + 1):
                    name = f"publisher{number}"
                    job = Outbox(stage, name, self.name).send_until_calm
                    publishers.start_soon(stage.persist, name, job)
            while not stage.is_drained():
                await trio.sleep(0.1)
            await trio.sleep(_LINGER_S)
            consumers.cancel_scope.cancel()

    async def _consume_for_ever(self, stage: Stage, name: str) -> None:
        while True:
            await stage.persist(name, partial(self._consume_a_while, stage, name))

    async def _consume_a_while(self, stage: Stage, name: str, client: Client) -> None:
        inbox = Inbox(stage, name, self.name, client)
        if not stage.calm.is_set() and stage.random.random() < 0.25:
            await self._poll(stage, client, inbox)
        else:
            await self._subscribe(stage, client, inbox)
        if stage.random.random() < 0.5:
            await client.close()

    async def _poll(self, stage: Stage, client: Client, inbox: Inbox) -> None:
        for _ in range(stage.random.randint(1, 30)):
            _settle(stage, inbox)
            if not await client.get(self.name, inbox.on_message):
                await client.pause(0.05)

    async def _subscribe(self, stage: Stage, client: Client, inbox: Inbox) -> None:
        random, channel = stage.random, client.channel
        prefetch = 200 if stage.calm.is_set() else random.choice((1, 10, 200))
        await client.call(channel.basic_qos, prefetch_count=prefetch)
        await client.call(channel.basic_consume, self.name, inbox.on_message, consumer_tag="chaos")
        leave_at_s = trio.current_time() + random.uniform(0.5, 5)
        while (left_s := leave_at_s - trio.current_time()) > 0:
            _settle(stage, inbox)
            await client.pause(left_s, unless=lambda: inbox)
            # Dawdling builds a backlog, so that faults find messages that only the broker has.
            if not stage.calm.is_set() and random.random() < 0.02:
                await client.pause(random.uniform(0.1, 1))
        if stage.calm.is_set():
            inbox.ack_all()
            await client.pause(0)


def _settle(stage: Stage, inbox: Inbox) -> None:
    if stage.calm.is_set() or stage.random.random() < 0.5:
        inbox.ack_all()
    else:
        inbox.settle_one_by_one(requeue_chance=0.1)
