"""A consumer that keeps a few messages of each batch, so that leaders relocate those."""

from collections.abc import Sequence
from dataclasses import dataclass
from functools import partial

import trio

from chaos.checkers import QUEUE_CHECKERS, Checker
from chaos.client import Client
from chaos.history import Acked, Delivered
from chaos.sim.clients import Consumer, Delivery
from chaos.workloads.base import WorkloadContext
from chaos.workloads.labelled import LabelledConsumer, LabelledPublisher, PublishOptions

_BATCH = 12
_FIRST_BATCHES = 6
_PADDING = {"headers": {"padding": "." * 8000}}
_KEPT_SHARE = 0.2
_LINGER_S = 7  # Long enough for a relocation after the last fault.


@dataclass(frozen=True)
class Stragglers:
    """Leaves most log entries with few live messages, and settles those at random times."""

    name: str  # Also the name of the queue.
    checkers: Sequence[Checker] = QUEUE_CHECKERS

    async def run(self, context: WorkloadContext) -> None:
        await context.retry("declarer", self._declare)
        options = partial(PublishOptions, self.name, "", self.name, _PADDING)
        sender = LabelledPublisher(context, "publisher", options)
        async with trio.open_nursery() as nursery:
            nursery.start_soon(context.retry, "keeper", partial(self._keep_some, context))
            await context.retry("publisher", partial(self._publish, context, sender, options()))
            await trio.sleep(_LINGER_S)
            nursery.cancel_scope.cancel()
        receiver = LabelledConsumer(context, self.name)
        await context.retry("receiver", partial(receiver.consume, context.is_drained))

    async def _declare(self, client: Client) -> None:
        arguments = {"x-queue-type": "quorum", "x-delivery-limit": -1}
        await client.call(
            client.channel.queue_declare, self.name, durable=True, arguments=arguments
        )

    async def _publish(
        self,
        context: WorkloadContext,
        sender: LabelledPublisher,
        options: PublishOptions,
        client: Client,
    ) -> None:
        await sender.attach(client)
        if not context.ready.is_set():  # So that there is something to relocate from the start.
            for _ in range(_FIRST_BATCHES):
                sender.send(client, options, _BATCH)
                await sender.await_answers(client)
            context.ready.set()
        while not context.faults_ended.is_set():
            sender.send(client, options, _BATCH)
            await sender.await_answers(client)
            await client.pause(_BATCH / context.target.messages_per_s)
        await sender.send_until_confirmed(client)

    async def _keep_some(self, context: WorkloadContext, client: Client) -> None:
        consumer, random = await Consumer.on(client, self.name), context.random
        kept: list[Delivery] = []

        def acknowledge(delivery: Delivery) -> None:
            client.channel.basic_ack(delivery.tag)
            context.record(Acked(delivery.body.decode()))

        while True:
            deliveries, consumer.deliveries = consumer.deliveries, []
            for each in deliveries:
                context.record(Delivered(each.body.decode(), self.name, "keeper", each.redelivered))
                if each.redelivered or random.random() < _KEPT_SHARE:
                    kept.append(each)
                else:
                    acknowledge(each)
            if kept and random.random() < 0.5:
                straggler = kept.pop(random.randrange(len(kept)))
                if random.random() < 0.3:
                    acknowledge(straggler)
                else:
                    client.channel.basic_nack(straggler.tag)
            await client.pause(0.25, unless=lambda: consumer.deliveries)
