"""One node's use of a classic or quorum queue."""

from itertools import count
from typing import Any

from msgspec import msgpack
from msgspec.structs import astuple

from broker.amqp.errors import AmqpError, Reply
from broker.amqp.fields import Table
from broker.amqp.message import Message
from broker.amqp.properties import Traits
from broker.catalog.records import QueueRecord
from broker.queues import operations as op
from broker.queues.arguments import MAX_MILLISECONDS
from broker.queues.base import ConsumerOptions, Depth, Fetched, Outlet, Queue, Services
from broker.queues.duplicates import key_of
from broker.queues.precedence import rules_now
from broker.queues.rules import Rules
from broker.queues.runs import pack_sizes
from broker.queues.subscription import FifoSubscription, Hold, with_delivery_count
from raft.client import GONE


class FifoQueue(Queue):
    """Sends this node's operations to a queue machine, and passes its news to consumers."""

    codec = op.CODEC
    closed_result = op.Closed

    def __init__(self, record: QueueRecord, services: Services) -> None:
        super().__init__(record, services)
        self.subscriptions: dict[int, FifoSubscription] = {}  # By holder.
        self.holder_numbers = count(1)
        self.revocations = 0  # How often the queue has taken back all that this node held.
        self._known_rules: tuple[int, Rules] | None = None  # With the version of the policies.

    @property
    def rules(self) -> Rules:
        """As this node knows them. The machine may be a moment ahead or behind."""
        catalog = self.services.catalog
        if self._known_rules is None or self._known_rules[0] != catalog.now.policy_version:
            self._known_rules = catalog.now.policy_version, rules_now(catalog, self.record)
        return self._known_rules[1]

    @property
    def cluster_version(self) -> int:
        """The machine version that every node can apply."""
        return self._host.switchboard.version

    def consumer_timeout_s(self, arguments: Table) -> float:
        timeout_ms = arguments.get("x-consumer-timeout", self.rules.consumer_timeout_ms)
        return timeout_ms / 1000 if timeout_ms else self.services.settings.consumer_timeout_s

    def on_news(self, news: Any) -> None:
        if isinstance(news, op.Delivery):
            if news.messages and (subscription := self.subscriptions.get(news.holder)):
                subscription.on_delivery(news)
        elif isinstance(news, op.Available):
            if subscription := self.subscriptions.get(news.holder):
                subscription.on_available()
        else:
            self.revocations += isinstance(news, op.Revoked)
            for subscription in list(self.subscriptions.values()):
                if news is GONE:
                    subscription.end()
                else:
                    subscription.renew()

    def enqueue_operation(self, messages: list[Message], traits: Traits) -> tuple[Any, int]:
        encoded = msgpack.encode(messages)
        sizes = [len(body) for _, _, body in messages]
        enqueue = op.Enqueue(
            op.AMQP_0_9_1,
            memoryview(encoded),
            pack_sizes(sizes),
            (len(encoded) - sum(sizes)) // len(sizes),
            traits.persistent,
            traits.priority,
            min(int(traits.expiration), MAX_MILLISECONDS) if traits.expiration else None,
        )
        if rule := self.rules.deduplication:
            enqueue.keys = b"".join([key_of(message[1], rule.header) for message in messages])
        if traits.bcc and self.cluster_version >= op.BCC_VERSION:
            with_bcc = op.EnqueueWithBcc(*astuple(enqueue))
            with_bcc.bcc = traits.bcc
            return with_bcc, len(encoded) + len(traits.bcc)
        return enqueue, len(encoded)

    def accepted_count(self, result: Any, count: int) -> int:
        return result.accepted if isinstance(result, op.Overflowed) else count

    async def depth(self) -> Depth:
        counts: op.Counts = await self.call(op.Count())
        return Depth(counts.messages, counts.consumers)

    async def purge(self) -> int:
        counts: op.Counts = await self.call(op.Purge())
        return counts.messages

    async def close(self, if_unused: bool, if_empty: bool) -> int:
        result: op.Counts | op.Denied = await self.call(op.Close(if_unused, if_empty))
        if isinstance(result, op.Denied):
            raise AmqpError(Reply.PRECONDITION_FAILED, f"{self.record} {result.reason}")
        return result.messages

    async def get(self) -> Fetched | None:
        return await self._fetch(op.Get)

    async def get_to_move(self) -> Fetched | None:
        return await self._fetch(
            op.GetWithBcc if self.cluster_version >= op.BCC_VERSION else op.Get
        )

    async def _fetch(self, get: type[op.Get]) -> Fetched | None:
        while True:
            hold = Hold(self, next(self.holder_numbers))
            try:
                result = await self.call(get(hold.number), hold.on_granted)
            except BaseException:
                hold.withdraw()
                raise
            delivery = result.delivery if isinstance(result, op.DeliveryWithBcc) else result
            if delivery is None:
                return None
            if delivery.messages:  # Or else it was taken back while this node was cut off.
                [message] = with_delivery_count(self.record, delivery)
                redelivered = delivery.returns > 0
                return Fetched(hold, delivery.first, redelivered, message, delivery.remaining)

    async def subscribe(self, options: ConsumerOptions, outlet: Outlet) -> FifoSubscription:
        subscription = FifoSubscription(self, options, outlet)
        await subscription.start()
        return subscription
