"""Consumers, and the deliveries that a client has yet to settle."""

from typing import NamedTuple, Protocol

import trio
from structlog.typing import FilteringBoundLogger

from broker.core.consumer_timeouts import ConsumerTimeouts
from broker.core.guard import Guard
from broker.core.settlements import Settlement, require_held, wait_committed
from broker.core.unacked import DeliveryRange, Recipient, UnackedDeliveries
from broker.model.errors import InvalidRequestError, NotAllowedError
from broker.model.message import Message, Outcome
from broker.queues.base import (
    ConsumerOptions,
    DeliveryHolder,
    FetchedMessage,
    QueueHandle,
    Subscription,
)
from broker.queues.direct_reply_to import DirectReplyTo
from broker.queues.fifo.handle import FifoQueueHandle
from broker.queues.fifo.subscription import FifoSubscription
from broker.timers import Timers
from raft.scheduler import BatchScheduler, Job

MAX_UNSENT_REPLY_BYTES = 16 << 20  # Direct replies to a client this far behind are dropped.


class DeliverySink(Protocol):
    """The front end's half of consuming: it encodes deliveries and sends them to the client."""

    @property
    def unsent_bytes(self) -> int: ...

    @property
    def room_bytes(self) -> int:
        """How much `has_room_for` would allow now."""

    def has_room_for(self, size_bytes: int, on_room: Job) -> bool:
        """Whether that much may be read and sent now. If not, `on_room` must ask again."""

    def is_congested(self, on_drained: Job) -> bool:
        """Whether the client should get no more for now. If so, `on_drained` is called later."""

    def deliver(
        self, tag: str, first_number: int, redelivered: bool, messages: list[Message]
    ) -> None:
        """Send messages to the consumer `tag`. Their delivery numbers are consecutive."""

    def on_cancelled(self, tag: str) -> None:
        """The broker has ended this consumer."""

    def on_timed_out(self, timeout_s: float) -> None:
        """The consumer that was just cancelled had kept a delivery unsettled for too long."""


class _Get:
    """Stands in for a consumer as the recipient of one fetched message."""

    def __init__(self, queue: QueueHandle) -> None:
        self._queue = queue

    @property
    def timeout_s(self) -> float:
        return self._queue.consumer_timeout_s({})


class _ReplyConsumer(NamedTuple):
    """A consumer of direct replies, and the name to which responders publish."""

    tag: str
    reply_name: str


class Consumer:
    """Takes one queue's deliveries for a client, as far as its prefetch and its socket allow."""

    subscription: Subscription | None = None

    def __init__(
        self,
        tracker: "DeliveryTracker",
        queue: QueueHandle,
        options: ConsumerOptions,
        on_subscribed: Job,
    ) -> None:
        self.queue, self.options, self._tracker = queue, options, tracker
        self._on_subscribed = tracker.guard(on_subscribed)
        self._send = tracker.guard(tracker.sink.deliver)

    @property
    def timeout_s(self) -> float:
        return self.queue.consumer_timeout_s(self.options.arguments)

    @property
    def single_active_holder(self) -> int | None:
        """The number by which its queue knows it, if that queue has a single active consumer."""
        if not (
            isinstance(self.queue, FifoQueueHandle) and self.queue.rules.single_active_consumer
        ):
            return None
        subscription = self.subscription
        return subscription.holder_number if isinstance(subscription, FifoSubscription) else 0

    # As the output of its subscription

    @property
    def is_congested(self) -> bool:
        return self._tracker.sink.is_congested(self._tracker.replenish)

    @property
    def room_bytes(self) -> int:
        return self._tracker.sink.room_bytes

    def has_room_for(self, size_bytes: int, on_room: Job) -> bool:
        return self._tracker.sink.has_room_for(size_bytes, on_room)

    @property
    def shares_prefetch(self) -> bool:
        return self._tracker.shared_prefetch > 0

    @property
    def channel(self) -> "DeliveryTracker":
        return self._tracker

    def guarded(self, job: Job) -> Job:
        return self._tracker.guard(job)

    def reserve(self, count: int) -> int:
        tracker = self._tracker
        count = max(0, min(count, tracker.shared_prefetch - tracker.prefetched))
        tracker.prefetched += count
        if count and (own := tracker.consumers.pop(self.options.tag, None)):
            tracker.consumers[self.options.tag] = own  # The others go first next time.
        return count

    def unreserve(self, count: int) -> None:
        self._tracker.prefetched -= count
        self._tracker.replenish_soon()

    def on_subscribed(self) -> None:
        self._on_subscribed()

    def on_queue_gone(self) -> None:
        tracker, tag = self._tracker, self.options.tag
        if tracker.consumers.get(tag) is self:
            del tracker.consumers[tag]
            tracker.guard(tracker.sink.on_cancelled)(tag)

    def deliver(
        self, holder: DeliveryHolder, first_id: int, redelivered: bool, messages: list[Message]
    ) -> None:
        tracker, count = self._tracker, len(messages)
        first = tracker.issue_numbers(count)
        if not self.options.no_ack:
            now = trio.current_time()
            tracker.add_unacked(DeliveryRange(first, count, first_id, holder, True, self, now))
            tracker.prefetched += count
        self._send(self.options.tag, first, redelivered, messages)


class DeliveryTracker:
    """Numbers the deliveries to a channel's consumers, and settles them with the queues."""

    def __init__(
        self,
        vhost: str,
        sink: DeliverySink,
        guard: Guard,
        replies: DirectReplyTo,
        scheduler: BatchScheduler,
        timers: Timers,
        log: FilteringBoundLogger,
    ) -> None:
        self.sink, self.guard = sink, guard
        self.consumers: dict[str, Consumer] = {}
        self.unacked = UnackedDeliveries()
        self.shared_prefetch = 0
        self.prefetched = 0  # Delivered to consumers and not settled, or reserved for that.
        self._vhost, self._replies, self._scheduler, self._log = vhost, replies, scheduler, log
        self._transaction: list[Settlement] | None = None
        self._next_number = 1
        self._reply_consumer: _ReplyConsumer | None = None
        self._timeouts = ConsumerTimeouts(self.unacked, timers, self._on_overdue)

    def add_unacked(self, deliveries: DeliveryRange) -> None:
        self.unacked.add(deliveries)
        if not self._timeouts.is_watching:
            self._timeouts.watch()

    def issue_numbers(self, count: int) -> int:
        first, self._next_number = self._next_number, self._next_number + count
        return first

    # Credit

    def share_prefetch(self, count: int) -> None:
        """Limit the unsettled deliveries of all its consumers together. 0 lifts the limit."""
        self.shared_prefetch = count
        self.replenish()

    def replenish(self) -> None:
        for consumer in list(self.consumers.values()):
            if consumer.subscription:
                consumer.subscription.replenish()

    def replenish_soon(self) -> None:
        self._scheduler.soon(self.replenish)

    # Taking messages

    def _require_unused(self, tag: str) -> None:
        if tag in self.consumers or (self._reply_consumer and tag == self._reply_consumer.tag):
            raise NotAllowedError(f"attempt to reuse consumer tag '{tag}'")

    async def consume(
        self, queue: QueueHandle, options: ConsumerOptions, on_subscribed: Job
    ) -> None:
        """`on_subscribed` is called before the first delivery."""
        self._require_unused(options.tag)
        consumer = self.consumers[options.tag] = Consumer(self, queue, options, on_subscribed)
        consumer.subscription = await queue.subscribe(options, consumer)
        consumer.subscription.replenish()

    async def cancel(self, tag: str) -> None:
        if self._reply_consumer and tag == self._reply_consumer.tag:
            self._stop_replies()
        consumer = self.consumers.get(tag)
        if consumer and consumer.subscription:
            await consumer.subscription.cancel()
            self.consumers.pop(tag, None)

    async def get(self, queue: QueueHandle, no_ack: bool) -> tuple[int, FetchedMessage] | None:
        """One message with its delivery number, unless the queue is empty."""
        fetched = await queue.get()
        if fetched is None:
            return None
        number, holder, message_id = self.issue_numbers(1), fetched.holder, fetched.message_id
        if no_ack:
            holder.settle(Outcome.DONE, [(message_id, 1)])
        else:
            now = trio.current_time()
            self.add_unacked(DeliveryRange(number, 1, message_id, holder, False, _Get(queue), now))
        return number, fetched

    # Direct reply-to

    def reply_name(self) -> str | None:
        """Where replies to this channel go, while it consumes them."""
        return self._reply_consumer.reply_name if self._reply_consumer else None

    def consume_replies(self, tag: str, no_ack: bool) -> None:
        self._require_unused(tag)
        if self._reply_consumer:
            raise InvalidRequestError("reply consumer already set")
        if not no_ack:
            raise InvalidRequestError("reply consumer cannot acknowledge")

        def deliver(messages: list[Message]) -> None:
            if self.sink.unsent_bytes < MAX_UNSENT_REPLY_BYTES:
                self.sink.deliver(tag, self.issue_numbers(len(messages)), False, messages)

        name = self._replies.open(self._vhost, self.guard(deliver))
        self._reply_consumer = _ReplyConsumer(tag, name)

    def _stop_replies(self) -> None:
        if self._reply_consumer:
            self._replies.close(self._vhost, self._reply_consumer.reply_name)
            self._reply_consumer = None

    # Settling

    def acknowledge_each(self, numbers: list[int]) -> None:
        taken: list[DeliveryRange] = []
        first, count = numbers[0], len(numbers)
        try:
            if count == 1 or numbers == list(range(first, first + count)):
                self.unacked.take_range(first, count, taken)
            else:
                for number in numbers:
                    self.unacked.take_range(number, 1, taken)
        finally:
            self._settle(Outcome.DONE, taken)

    def settle(self, outcome: Outcome, number: int, multiple: bool) -> None:
        """With `multiple`, also all earlier deliveries, or every one if `number` is 0."""
        taken: list[DeliveryRange] = []
        if not multiple:
            self.unacked.take_range(number, 1, taken)
        else:
            taken = self.unacked.take_through(number) if number else self.unacked.take_all()
        self._settle(outcome, taken)

    def requeue_all(self) -> None:
        self._settle_now(Outcome.RETURN, self.unacked.take_all())

    def _settle(self, outcome: Outcome, ranges: list[DeliveryRange]) -> None:
        if self._transaction is None:
            self._settle_now(outcome, ranges)
        elif ranges:
            self._transaction.append((outcome, ranges))

    def _settle_now(self, outcome: Outcome, ranges: list[DeliveryRange]) -> None:
        by_holder: dict[DeliveryHolder, list[tuple[int, int]]] = {}
        for each in ranges:
            by_holder.setdefault(each.holder, []).append((each.first_id, each.count))
            self.prefetched -= each.count if each.is_consumed else 0
        if self.shared_prefetch:
            self.replenish_soon()
        for holder, ids in by_holder.items():
            holder.settle(outcome, ids)

    # Transactions

    def begin_transactions(self) -> None:
        self._transaction = self._transaction or []

    def require_committable(self) -> None:
        """Fail a transaction that is known to be in vain, before any of it takes effect."""
        require_held(self._transaction or [])

    async def commit(self) -> None:
        """Return once the queues have committed the transaction's settlements."""
        if self._transaction:
            settlements, self._transaction = self._transaction, []
            for outcome, ranges in settlements:
                self._settle_now(outcome, ranges)
            await wait_committed(settlements)

    def rollback(self) -> None:
        if self._transaction:
            for deliveries in (each for _, ranges in self._transaction for each in ranges):
                self.add_unacked(deliveries)
            self._transaction.clear()

    # Ending

    def _on_overdue(self, recipient: Recipient) -> None:
        self._log.warning("consumer timed out", after_s=recipient.timeout_s)
        self.prefetched -= self._timeouts.take_back(recipient)
        self.replenish_soon()
        if (
            isinstance(recipient, Consumer)
            and self.consumers.get(recipient.options.tag) is recipient
        ):
            if recipient.subscription:
                recipient.subscription.release()
            recipient.on_queue_gone()
            self.guard(self.sink.on_timed_out)(recipient.timeout_s)

    def release_all(self) -> list[trio.Event]:
        """Give everything back to its queue. The events say when each has taken it."""
        self.rollback()
        self._stop_replies()
        holders: dict[DeliveryHolder | Subscription, None] = {
            each.subscription: None for each in self.consumers.values() if each.subscription
        }
        holders.update({each.holder: None for each in self.unacked.take_all()})
        self.consumers.clear()
        return [_release(holder) for holder in holders]


def _release(holder: DeliveryHolder | Subscription) -> trio.Event:
    released = trio.Event()
    holder.release(lambda _: released.set())
    return released
