"""Steady publishing and consuming through one durable queue."""

from collections.abc import Sequence
from dataclasses import dataclass
from functools import partial

import trio

from chaos.checkers import QUEUE_CHECKERS, Checker
from chaos.client import Client
from chaos.workloads.base import WorkloadContext, declare
from chaos.workloads.messages import LARGER_SIZE_WEIGHTS, RetryingPublisher, UnsettledDeliveries


@dataclass(frozen=True)
class Traffic:
    """Runs publishers and consumers on one queue.

    Publishers resend what is in doubt. Consumers ack, requeue, get, pause and reconnect.
    """

    name: str  # Also the name of the queue.
    queue_type: str
    publishers: int = 2
    consumers: int = 2
    checkers: Sequence[Checker] = QUEUE_CHECKERS
    reads_slowly: bool = False  # Messages are larger, and consumers leave their sockets unread.

    async def run(self, context: WorkloadContext) -> None:
        await context.retry(
            "declarer", partial(declare, queue=self.name, queue_type=self.queue_type)
        )
        context.ready.set()
        await self.send_and_receive(context, context)

    async def send_and_receive(
        self, context: WorkloadContext, consuming: WorkloadContext, exchange: str = ""
    ) -> None:
        """The consumers may use another cluster, to which a bridge brings the messages."""
        async with trio.open_nursery() as consumers:
            for number in range(1, self.consumers + 1):
                consumers.start_soon(self._consume_for_ever, consuming, f"consumer{number}")
            async with trio.open_nursery() as publishers:
                for number in range(1, self.publishers + 1):
                    name = f"publisher{number}"
                    publisher = RetryingPublisher(context, name, self.name)
                    publisher.exchange = exchange
                    if self.reads_slowly:
                        publisher.size_weights = LARGER_SIZE_WEIGHTS
                    publishers.start_soon(context.retry, name, publisher.send_until_faults_end)
            await context.wait_until_drained()
            consumers.cancel_scope.cancel()

    async def _consume_for_ever(self, context: WorkloadContext, name: str) -> None:
        while True:
            await context.retry(name, partial(self._consume_a_while, context, name))

    async def _consume_a_while(self, context: WorkloadContext, name: str, client: Client) -> None:
        unsettled = UnsettledDeliveries(context, name, self.name, client)
        if not context.faults_ended.is_set() and context.random.random() < 0.25:
            await self._poll(context, client, unsettled)
        else:
            await self._subscribe(context, client, unsettled)
        if context.random.random() < 0.5:
            await client.close()

    async def _poll(
        self, context: WorkloadContext, client: Client, unsettled: UnsettledDeliveries
    ) -> None:
        for _ in range(context.random.randint(1, 30)):
            _settle(context, unsettled)
            if not await client.get(self.name, unsettled.on_message):
                await client.pause(0.05)

    async def _subscribe(
        self, context: WorkloadContext, client: Client, unsettled: UnsettledDeliveries
    ) -> None:
        random, channel = context.random, client.channel
        prefetch = 200 if context.faults_ended.is_set() else random.choice((1, 10, 200))
        await client.call(channel.basic_qos, prefetch_count=prefetch)
        await client.call(
            channel.basic_consume, self.name, unsettled.on_message, consumer_tag="chaos"
        )
        leave_at_s = trio.current_time() + random.uniform(0.5, 5)
        while (left_s := leave_at_s - trio.current_time()) > 0:
            _settle(context, unsettled)
            await client.pause(left_s, unless=lambda: unsettled)
            # Pausing builds a backlog, so that faults find messages that only the broker has.
            if not context.faults_ended.is_set() and random.random() < 0.02:
                await client.pause(random.uniform(0.1, 1))
            if self.reads_slowly and not context.faults_ended.is_set() and random.random() < 0.3:
                with client.not_reading():
                    await client.pause(random.uniform(0.5, 4))
        if self.reads_slowly and random.random() < 0.5:
            await client.call(channel.basic_cancel, "chaos")
        if context.faults_ended.is_set():
            unsettled.ack_all()
            await client.pause(0)


def _settle(context: WorkloadContext, unsettled: UnsettledDeliveries) -> None:
    if context.faults_ended.is_set() or context.random.random() < 0.5:
        unsettled.ack_all()
    else:
        unsettled.settle_one_by_one(requeue_chance=0.1)
