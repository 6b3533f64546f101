"""Workloads for queue features: TTLs, dead letters, retries, delays and de-duplication."""

from collections.abc import Callable, Iterator, Mapping, Sequence
from dataclasses import dataclass, field
from functools import partial
from itertools import count
from typing import Any

import trio

from chaos import checkers
from chaos.checkers import Checker, Violation
from chaos.client import Client
from chaos.history import Acked, Confirmed, Delivered, Event, History, Nacked, Published, select
from chaos.sim.clients import Consumer, Publisher
from chaos.workloads.base import WorkloadContext

SHORTEST_TTL_MS = 300  # Policies may lower a queue's TTL, but not below this.
_LONGEST_TTL_MS = 2000
_ROUNDING_S = 0.002  # Brokers count in milliseconds.
_LINGER_S = 3


class NotDueBefore(Event, frozen=True):
    """The message may not arrive sooner than this long after it was first sent."""

    digest: str
    wait_s: float


def nothing_comes_early(history: History) -> Iterator[Violation]:
    """No message leaves before its TTL or its delay is over."""
    due_s = {event.digest: event.at_s + event.wait_s for event in select(history, NotDueBefore)}
    for delivery in select(history, Delivered):
        if (early_s := due_s.get(delivery.digest, 0) - delivery.at_s) > _ROUNDING_S:
            yield Violation(delivery.at_s, f"{delivery.digest} came {early_s:.3f} s early")


AT_LEAST_ONCE: tuple[Checker, ...] = (
    checkers.nothing_confirmed_is_lost,
    checkers.only_what_was_sent_is_delivered,
    checkers.the_broker_keeps_to_the_protocol,
    checkers.work_resumes_after_the_faults,
)


@dataclass(frozen=True)
class QueueFeatureTraffic:
    """Sends messages through dead-lettering, a delay or de-duplication, and consumes them.

    A resend repeats its message exactly, so a digest here names a message and not a publish.
    """

    name: str  # Also the name of the queue where messages end up.
    checkers: Sequence[Checker]
    arguments: Mapping[str, object] = field(default_factory=dict)
    source_arguments: Mapping[str, object] | None = None  # Of a queue that comes before it.
    rejects_at_source: bool = False
    is_delayed: bool = False  # Messages go through a delayed exchange.
    wait_ms: int = 0

    @property
    def source(self) -> str:
        return f"{self.name}.source"

    async def run(self, context: WorkloadContext) -> None:
        await context.retry("declarer", self._declare)
        context.ready.set()
        async with trio.open_nursery() as consumers:
            consumers.start_soon(context.retry, "consumer", partial(self._consume, context))
            if self.rejects_at_source:
                consumers.start_soon(context.retry, "rejecter", partial(self._reject, context))
            await context.retry("publisher", _ResendingPublisher(self, context).send)
            await context.wait_until_drained(_LINGER_S)
            consumers.cancel_scope.cancel()

    async def _declare(self, client: Client) -> None:
        channel, name = client.channel, self.name
        queues = {name: self.arguments}
        if self.source_arguments is not None:
            queues[self.source] = {
                "x-dead-letter-exchange": "",
                "x-dead-letter-routing-key": name,
                "x-dead-letter-strategy": "at-least-once",
                "x-overflow": "reject-publish",
                **self.source_arguments,
            }
        for queue, own in queues.items():
            arguments = {"x-queue-type": "quorum", "x-delivery-limit": -1, **own}
            await client.call(channel.queue_declare, queue, durable=True, arguments=arguments)
        if self.is_delayed:
            kind, arguments = "x-delayed-message", {"x-delayed-type": "direct"}
            await client.call(
                channel.exchange_declare, name, kind, durable=True, arguments=arguments
            )
            await client.call(channel.queue_bind, name, name, name)

    async def _consume(self, context: WorkloadContext, client: Client) -> None:
        def settle(tag: int, digest: str, redelivered: bool) -> None:
            context.record(Delivered(digest, self.name, "consumer", redelivered))
            client.channel.basic_ack(tag)
            context.record(Acked(digest))

        await _serve(client, self.name, settle)

    async def _reject(self, context: WorkloadContext, client: Client) -> None:
        def settle(tag: int, digest: str, redelivered: bool) -> None:
            client.channel.basic_reject(tag, requeue=context.random.random() < 0.3)

        await _serve(client, self.source, settle)


async def _serve(client: Client, queue: str, settle: Callable[[int, str, bool], None]) -> None:
    consumer = await Consumer.on(client, queue, prefetch=50)
    while True:
        deliveries, consumer.deliveries = consumer.deliveries, []
        for delivery in deliveries:
            settle(delivery.tag, delivery.body.decode(), delivery.redelivered)
        await client.pause(60, unless=lambda: consumer.deliveries)


class _ResendingPublisher:
    """Publishes messages with fixed ids, and resends each until it is confirmed.

    It also resends some confirmed messages, as a client does whose confirm was lost.
    """

    def __init__(self, workload: QueueFeatureTraffic, context: WorkloadContext) -> None:
        self._workload, self._context = workload, context
        self._numbers = count(1)
        self._owed: dict[int, int] = {}  # The delay of each unconfirmed message, by its number.

    async def send(self, client: Client) -> None:
        context, publisher, tags = self._context, await Publisher.on(client), count(1)
        while True:
            is_last = context.faults_ended.is_set()
            burst = context.random.randint(1, 10) if len(self._owed) < 100 else 0
            for _ in range(burst):
                self._add()
            while True:
                sent = {next(tags): number for number in self._owed}
                await self._send_once(publisher, sent)
                await client.pause(max(1, burst) / context.target.messages_per_s)
                if not (is_last and self._owed):
                    break
            if is_last and burst:
                return

    def _digest(self, number: int) -> str:
        return f"{self._workload.name}-{number}"

    def _add(self) -> None:
        workload, number = self._workload, next(self._numbers)
        delay_ms = self._context.random.randint(1, 3000) if workload.is_delayed else 0
        self._owed[number] = delay_ms
        self._context.record(Published(self._digest(number), workload.name, "publisher", number))
        self._context.record(
            NotDueBefore(self._digest(number), (delay_ms + workload.wait_ms) / 1000)
        )

    async def _send_once(self, publisher: Publisher, sent: dict[int, int]) -> None:
        workload, random = self._workload, self._context.random
        key = workload.name if workload.source_arguments is None else workload.source
        for number in sent.values():
            digest = self._digest(number)
            properties: dict[str, Any] = {"message_id": digest}
            if workload.is_delayed:
                properties |= {
                    "exchange": workload.name,
                    "headers": {"x-delay": self._owed[number]},
                }
            publisher.send(key, digest.encode(), **properties)
        await publisher.answered()
        for tag, number in sent.items():
            is_confirmed = tag not in publisher.nacked
            self._context.record((Confirmed if is_confirmed else Nacked)(self._digest(number)))
            if is_confirmed and random.random() < 0.9:  # Or it acts as if the confirm were lost.
                del self._owed[number]


def feature_workloads(clocks_are_right: bool) -> list[QueueFeatureTraffic]:
    timed = (*AT_LEAST_ONCE, nothing_comes_early) if clocks_are_right else AT_LEAST_ONCE
    once = checkers.duplicates_are_flagged
    deduplicated = {"x-message-deduplication": True}
    retried = {"x-delayed-retry-type": "all", "x-delayed-retry-min": 200}
    expiring = {"x-message-ttl": _LONGEST_TTL_MS}
    return [
        QueueFeatureTraffic("expired", timed, source_arguments=expiring, wait_ms=SHORTEST_TTL_MS),
        QueueFeatureTraffic(
            "rejected", AT_LEAST_ONCE, source_arguments=retried, rejects_at_source=True
        ),
        QueueFeatureTraffic("delayed", timed, is_delayed=True),
        QueueFeatureTraffic("deduplicated", (*AT_LEAST_ONCE, once), deduplicated),
        QueueFeatureTraffic("delayed-once", (*timed, once), deduplicated, is_delayed=True),
    ]
