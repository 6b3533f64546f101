"""Publishes and acknowledgements in AMQP transactions, which commit, roll back or are cut short."""

from collections.abc import Iterator, Sequence
from dataclasses import dataclass
from functools import partial
from itertools import count
from typing import Any

import pika
import trio

from chaos.checkers import QUEUE_CHECKERS, Checker, Violation
from chaos.client import Client, ConnectionLost
from chaos.history import Acked, Confirmed, Delivered, Event, History, Published, select
from chaos.workloads.base import WorkloadContext, declare

_PRECONDITION_FAILED = 406
_LINGER_S = 5  # Longer than a queue takes to requeue what a vanished node held.


class RolledBack(Event, frozen=True):
    """The publish was part of a transaction that was never committed."""

    digest: str


class AckCommitted(Event, frozen=True):
    """The broker has answered the commit of a transaction that acknowledged the message."""

    digest: str


def a_rolled_back_publish_is_never_delivered(history: History) -> Iterator[Violation]:
    rolled_back = {event.digest for event in select(history, RolledBack)}
    for delivery in select(history, Delivered):
        if delivery.digest in rolled_back:
            yield Violation(delivery.at_s, f"{delivery.digest} was rolled back, yet delivered")


def a_committed_ack_is_final(history: History) -> Iterator[Violation]:
    """There is one consumer at a time, so no delivery can have been on its way to another."""
    settled: set[str] = set()
    for event in history:
        match event:
            case AckCommitted(digest):
                settled.add(digest)
            case Delivered(digest) if digest in settled:
                yield Violation(event.at_s, f"{digest} came again after its ack was committed")


@dataclass(frozen=True)
class Transactions:
    """Runs one transactional publisher and one transactional consumer on one queue."""

    name: str  # Also the name of the queue.
    queue_type: str = "quorum"
    checkers: Sequence[Checker] = (
        *QUEUE_CHECKERS,
        a_rolled_back_publish_is_never_delivered,
        a_committed_ack_is_final,
    )

    async def run(self, context: WorkloadContext) -> None:
        await context.retry(
            "declarer", partial(declare, queue=self.name, queue_type=self.queue_type)
        )
        context.ready.set()
        async with trio.open_nursery() as nursery:
            nursery.start_soon(self._consume_for_ever, context)
            await context.retry("publisher", partial(self._publish, context, count(1)))
            await context.wait_until_drained(_LINGER_S)
            nursery.cancel_scope.cancel()

    async def _publish(
        self, context: WorkloadContext, channels: Iterator[int], client: Client
    ) -> None:
        channel, tags, random = f"publisher.{next(channels)}", count(1), context.random
        await client.call(client.channel.tx_select)
        while True:
            is_last, labels = context.faults_ended.is_set(), []
            for _ in range(random.randint(1, 6)):
                labels.append(label := f"{channel}/{(tag := next(tags))}")
                context.record(Published(label, self.name, channel, tag))
                properties = pika.BasicProperties(delivery_mode=2)
                client.channel.basic_publish("", self.name, label.encode(), properties)
            if not is_last and random.random() < 0.2:
                for label in labels:
                    context.record(RolledBack(label))
                await client.call(client.channel.tx_rollback)
            else:
                await _commit(client)
                for label in labels:
                    context.record(Confirmed(label))
            if is_last:
                return
            await client.pause(len(labels) / context.target.messages_per_s)

    async def _consume_for_ever(self, context: WorkloadContext) -> None:
        while True:
            await context.retry("consumer", _Consumer(context, self.name).consume_a_while)


class _Consumer:
    """Settles its deliveries in transactions. It requeues some, and rolls some settlements back."""

    def __init__(self, context: WorkloadContext, queue: str) -> None:
        self._context, self._queue = context, queue
        self._held: list[tuple[int, Delivered]] = []

    async def consume_a_while(self, client: Client) -> None:
        random, channel, self._held = self._context.random, client.channel, []
        await client.call(channel.tx_select)
        await client.call(channel.basic_qos, prefetch_count=random.choice((10, 200)))
        await client.call(channel.basic_consume, self._queue, self._hold, consumer_tag="chaos")
        leave_at_s = trio.current_time() + (
            2 if self._context.faults_ended.is_set() else random.uniform(1, 9)
        )
        while trio.current_time() < leave_at_s:
            await client.pause(1, unless=lambda: self._held)
            if not self._context.faults_ended.is_set():  # Let faults find it holding deliveries.
                await client.pause(random.choice((0, 0.05, 0.5)))
            if self._held:
                await self._settle(client)

    def _hold(self, _channel: object, method: Any, _properties: object, body: bytes) -> None:
        delivery = Delivered(body.decode(), self._queue, "consumer", method.redelivered)
        self._context.record(delivery)
        self._held.append((method.delivery_tag, delivery))

    async def _settle(self, client: Client) -> None:
        context, held, acked = self._context, self._held, []
        self._held = []
        for tag, delivery in held:
            if not delivery.redelivered and context.random.random() < 0.1:
                client.channel.basic_nack(tag, requeue=True)
            else:
                client.channel.basic_ack(tag)
                acked.append(delivery.digest)
        if context.random.random() < 0.15:
            await client.call(client.channel.tx_rollback)
            self._held[:0] = held
            return
        for digest in acked:
            context.record(Acked(digest))
        await _commit(client)
        for digest in acked:
            context.record(AckCommitted(digest))


async def _commit(client: Client) -> None:
    """A commit that fails is a transaction's nack, so its 406 does not blame the client."""
    try:
        await client.call(client.channel.tx_commit)
    except ConnectionLost as loss:
        if loss.reply_code == _PRECONDITION_FAILED and "delivery tag" not in str(loss):
            raise ConnectionLost(f"the commit failed: {loss}") from loss
        raise
