"""A channel's deliveries: their numbers, their consumers, and how they are settled."""

from collections.abc import Callable, Mapping, Sequence
from functools import partial
from typing import NamedTuple

import trio
from structlog.typing import FilteringBoundLogger

from broker.core.client_reporter import ClientReporter
from broker.core.consumer import Consumer, DeliverySink
from broker.core.consumer_timeouts import ConsumerTimeouts
from broker.core.counters import DeliveryCounts
from broker.core.guard import Guard
from broker.core.memory import CHANNEL_COST_BYTES, MemoryBudget, Reservation
from broker.core.settlements import PendingSettlements, require_held, wait_committed
from broker.core.shared_prefetch import SharedPrefetch
from broker.core.sliced_work import SLICE_ITEMS, SlicedWork
from broker.core.unacked import DeliveryRange, Recipient, UnackedDeliveries
from broker.core.weak import weakly
from broker.formats.convert import to_format
from broker.model.errors import InvalidRequestError, NotAllowedError
from broker.model.message import Message, MessageFormat, Outcome
from broker.queues.arguments import drop_ignored_consumer_arguments
from broker.queues.base import (
    ConsumerOptions,
    DeliveryHolder,
    FetchedMessage,
    QueueHandle,
    Subscription,
)
from broker.queues.direct_reply_to import DirectReplyTo
from broker.queues.fifo.annotations import Annotations, require_allowed
from broker.timers import Timers
from raft.scheduler import BatchScheduler, Job

FEW_UNACKED_RANGES = 2000  # A channel may have this many even while memory is low.


class _Get:
    """Stands in for a consumer as the recipient of one fetched message."""

    def __init__(self, queue: QueueHandle, counts: DeliveryCounts) -> None:
        self._queue, self.counts = queue, counts

    @property
    def timeout_s(self) -> float:
        return self._queue.consumer_timeout_s({})


class _ReplyConsumer(NamedTuple):
    """A consumer of direct replies, and the name to which responders publish."""

    tag: str
    reply_name: str


class DeliveryTracker:
    """Numbers the deliveries to a channel's consumers, and settles them with the queues."""

    def __init__(
        self,
        reporter: ClientReporter,
        sink: DeliverySink,
        guard: Guard,
        replies: DirectReplyTo,
        scheduler: BatchScheduler,
        timers: Timers,
        memory: MemoryBudget,
        log: FilteringBoundLogger,
        counts: Mapping[str, DeliveryCounts],
        most_consumers: int | None = None,
        message_format: MessageFormat | None = MessageFormat.AMQP_0_9_1,
    ) -> None:
        """The owner must call `release_memory` when the channel closes.

        Deliveries are converted to `message_format`, unless that is None.
        """
        self.message_format = message_format
        self._most_consumers = most_consumers
        self._memory, self._reserved = memory, Reservation(memory.channels)
        self._reserved.force(CHANNEL_COST_BYTES)
        self.sink, self.guard, self.counts = sink, guard, counts
        self.consumers: dict[str, Consumer] = {}
        self.unacked = UnackedDeliveries()
        self.shared_prefetch = SharedPrefetch(scheduler)
        self.reporter, self._vhost = reporter, reporter.vhost
        self._replies, self._scheduler, self._log = replies, scheduler, log
        self._transaction: PendingSettlements | None = None
        self._work = SlicedWork(scheduler)
        self._waiting_for_acks: dict[Job, None] = {}
        self._next_number = 1
        self._reply_consumer: _ReplyConsumer | None = None
        self._reply_names: dict[str, None] = {}
        self._timeouts = ConsumerTimeouts(
            self.unacked, self.shared_prefetch, timers, scheduler, weakly(self._on_overdue)
        )

    def add_unacked(self, deliveries: DeliveryRange) -> None:
        self.unacked.add(deliveries)
        if not self._timeouts.is_watching:
            self._timeouts.watch()

    def has_too_many_unacked(self, on_settled: Job) -> bool:
        """Whether deliveries must pause because the channel has too many unacknowledged.

        Without a prefetch count nothing else limits them. If this returns True, the next settlement
        calls `on_settled`.
        """
        memory = self._memory
        most_ranges = FEW_UNACKED_RANGES if memory.is_low else memory.most_unacked_ranges
        if not self.unacked.has_more_ranges_than(most_ranges):
            return False
        self._waiting_for_acks[on_settled] = None
        return True

    def issue_numbers(self, count: int) -> int:
        first, self._next_number = self._next_number, self._next_number + count
        return first

    def convert(self, messages: list[Message]) -> list[Message]:
        return to_format(messages, self.message_format) if self.message_format else messages

    # Credit

    def share_prefetch(self, count: int) -> None:
        """Limit the unsettled deliveries of all its consumers together. 0 lifts the limit."""
        was_shared = self.shared_prefetch.limit > 0
        self.shared_prefetch.set_limit(count)
        if was_shared != (count > 0):
            for consumer in list(self.consumers.values()):
                consumer.replenish()

    # Taking messages

    def _require_unused(self, tag: str) -> None:
        if tag in self.consumers or (self._reply_consumer and tag == self._reply_consumer.tag):
            raise NotAllowedError(f"attempt to reuse consumer tag '{tag}'")

    async def consume(
        self, queue: QueueHandle, options: ConsumerOptions, on_subscribed: Job
    ) -> None:
        """`on_subscribed` is called before the first delivery."""
        self._require_unused(options.tag)
        if len(self.consumers) == (most := self._most_consumers):
            raise NotAllowedError(f"reached maximum ({most}) of consumers per channel")
        for cause in drop_ignored_consumer_arguments(options.arguments):
            self._log.warning("input ignored", subject=f"consumer '{options.tag}'", cause=cause)
        consumer = Consumer(self, queue, options, on_subscribed)
        is_free = not self.consumers and consumer.cost_bytes <= CHANNEL_COST_BYTES
        self._memory.require_room("consumers", 0 if is_free else consumer.cost_bytes)
        self.consumers[options.tag] = consumer
        consumer.counts.consumers += 1
        self._charge(consumer.cost_bytes)
        consumer.subscription = await queue.subscribe(options, consumer)
        if self.consumers.get(options.tag) is consumer:  # Its queue may have gone meanwhile.
            self.reporter.consumer_started(queue.record, options)
        consumer.subscription.replenish()

    async def cancel(self, tag: str) -> None:
        if self._reply_consumer and tag == self._reply_consumer.tag:
            self._stop_replies()
        consumer = self.consumers.get(tag)
        if consumer and consumer.subscription:
            await consumer.subscription.cancel()
            self.forget(tag)

    def withdraw(self, tag: str) -> trio.Event:
        """End a consumer and requeue its deliveries, which do not count as failed.

        The event is set once its queue has them back.
        """

        def is_its_own(deliveries: DeliveryRange) -> bool:
            recipient = deliveries.recipient  # None if it was requeued after a timeout.
            return not recipient or (
                isinstance(recipient, Consumer) and recipient.options.tag == tag
            )

        self._work.finish_now()  # Acknowledgements must come before the release of their holder.
        consumer, is_done = self.consumers.get(tag), trio.Event()
        self.forget(tag)
        if consumer and consumer.subscription:
            consumer.subscription.withdraw(lambda _: is_done.set())
        else:
            is_done.set()
        self._tell_queues(Outcome.RETURN, self.unacked.take_if(is_its_own))
        return is_done

    def forget(self, tag: str) -> None:
        if consumer := self.consumers.pop(tag, None):
            consumer.counts.consumers -= 1
            if consumer.subscription:
                self.reporter.consumer_ended(consumer.queue.record, tag)
            self.sink.output.stop_waiting(consumer.replenish)
            self.shared_prefetch.stop_waiting(consumer.replenish)
            self._waiting_for_acks.pop(consumer.replenish, None)
            self._charge(-consumer.cost_bytes)
            consumer.drop_arguments()

    def _charge(self, growth_bytes: int) -> None:
        if self._reserved.size_bytes:
            self._reserved.force(self._reserved.size_bytes + growth_bytes)

    async def get(self, queue: QueueHandle, no_ack: bool) -> tuple[int, FetchedMessage] | None:
        """One message with its delivery number, unless the queue is empty."""
        if self._memory.is_nearly_full and not no_ack and any(self.unacked):
            self._memory.require_room("gets from a channel with unacknowledged messages")
        fetched, counts = await queue.get(self.sink.output), self.counts[queue.record.type]
        if fetched is None:
            counts.get_empty += 1
            return None
        counts.redelivered += fetched.redelivered
        self.reporter.trace_deliveries(queue.record.name, fetched.redelivered, [fetched.message])
        fetched = fetched._replace(message=self.convert([fetched.message])[0])
        number, holder, message_id = self.issue_numbers(1), fetched.holder, fetched.message_id
        if no_ack:
            counts.get_auto_ack += 1
            holder.settle(Outcome.DONE, [(message_id, 1)])
        else:
            counts.get_manual_ack += 1
            get, now = _Get(queue, counts), trio.current_time()
            self.add_unacked(DeliveryRange(number, 1, message_id, holder, False, get, now))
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
            self.sink.deliver(tag, self.issue_numbers(len(messages)), False, messages)

        self._reply_consumer = _ReplyConsumer(tag, self.open_reply_name(deliver))

    def open_reply_name(self, deliver: Callable[[list[Message]], None]) -> str:
        """Return a new name to which responders can publish, until it or the channel is closed."""

        def deliver_if_room(messages: list[Message]) -> None:
            size_bytes = sum([len(properties) + len(body) for _, properties, body in messages])
            if self.sink.output.may_buffer(size_bytes):
                deliver(self.convert(messages))

        self._reply_names[name := self._replies.open(self._vhost, self.guard(deliver_if_room))] = (
            None
        )
        return name

    def close_reply_name(self, name: str) -> None:
        if name in self._reply_names:
            del self._reply_names[name]
            self._replies.close(self._vhost, name)

    def _stop_replies(self) -> None:
        if self._reply_consumer:
            self.close_reply_name(self._reply_consumer.reply_name)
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

    def settle_for_consumer(self, outcome: Outcome, number: int) -> None:
        """Settle this delivery, and the earlier ones that went to the same consumer."""
        self._settle(outcome, self.unacked.take_recipients_through(number))

    def settle_between(
        self, outcome: Outcome, first: int, last: int, annotations: Annotations | None = None
    ) -> None:
        """Settle those of these deliveries that are unsettled, and add annotations to them."""
        if annotations:
            require_allowed(annotations)
            self._memory.require_room("annotations")
        taken = self.unacked.take_between(first, last)
        if annotations:
            for each in taken:
                each.holder.annotate(each.first_id, each.count, annotations)
        self._settle(outcome, taken)

    def requeue_all(self) -> None:
        self._settle_now(Outcome.RETURN, self.unacked.take_all())

    def _settle(self, outcome: Outcome, ranges: list[DeliveryRange]) -> None:
        if self._transaction is None:
            self._settle_now(outcome, ranges)
        elif ranges:
            self._transaction.add(outcome, ranges)

    def _settle_now(self, outcome: Outcome, ranges: list[DeliveryRange]) -> None:
        if len(ranges) <= SLICE_ITEMS and self._work.is_idle:
            self._tell_queues(outcome, ranges)
        else:
            self._work.for_slices(partial(self._tell_queues, outcome), ranges)

    async def wait_submitted(self) -> None:
        """Wait until all settlements so far are on their way, so that no request overtakes them."""
        if not self._work.is_idle:
            self._work.then((submitted := trio.Event()).set)
            await submitted.wait()

    def _tell_queues(self, outcome: Outcome, ranges: Sequence[DeliveryRange]) -> None:
        by_holder: dict[DeliveryHolder, list[tuple[int, int]]] = {}
        consumed, is_ack = 0, outcome is Outcome.DONE
        for each in ranges:
            by_holder.setdefault(each.holder, []).append((each.first_id, each.count))
            consumed += each.count if each.is_consumed else 0
            if is_ack and each.recipient:
                each.recipient.counts.acknowledged += each.count
        self.shared_prefetch.free(consumed)
        for holder, ids in by_holder.items():
            holder.settle(outcome, ids)
        while self._waiting_for_acks:
            self._scheduler.soon(self._waiting_for_acks.popitem()[0])

    # Transactions

    @property
    def uncommitted(self) -> int:
        return self._transaction.count if self._transaction else 0

    def begin_transactions(self) -> None:
        self._transaction = self._transaction or PendingSettlements(self._memory.transactions)

    def end_transactions(self) -> None:
        self.rollback()
        self._transaction = None

    def require_committable(self) -> None:
        """Fail a transaction that is known to be in vain, before any of it takes effect."""
        if self._transaction:
            require_held(self._transaction.settlements)

    async def commit(self) -> None:
        """Return once the queues have committed the transaction's settlements."""
        if self._transaction and (settlements := self._transaction.take()):
            for outcome, ranges in settlements:
                self._settle_now(outcome, ranges)
            await self.wait_submitted()
            await wait_committed(settlements)

    def rollback(self) -> None:
        if self._transaction:
            for _, ranges in self._transaction.take():
                for deliveries in ranges:
                    self.add_unacked(deliveries)

    # Ending

    def _on_overdue(self, recipient: Recipient) -> None:
        self._log.warning("consumer timed out", after_s=recipient.timeout_s)
        if (
            isinstance(recipient, Consumer)
            and self.consumers.get(recipient.options.tag) is recipient
        ):
            if recipient.subscription:
                recipient.subscription.release()
            recipient.on_queue_gone()
            self.guard(self.sink.on_timed_out)(recipient.timeout_s)

    def release_memory(self) -> None:
        """Return the memory of a closed channel and its consumers to the budget."""
        self._reserved.release()

    def release_all(self) -> list[trio.Event]:
        """Requeue all deliveries. The returned events are set once the queues have them back."""
        self._work.finish_now()  # Acknowledgements must come before the release of their holder.
        self.rollback()
        self._stop_replies()
        for name in list(self._reply_names):
            self.close_reply_name(name)
        subscriptions: dict[DeliveryHolder | Subscription, None] = {
            each.subscription: None for each in self.consumers.values() if each.subscription
        }
        for tag in list(self.consumers):
            self.forget(tag)
        releases = _Releases()
        releases.release(list(subscriptions))
        holders = dict.fromkeys([each.holder for each in self.unacked.take_all()])
        releasing = SlicedWork(self._scheduler)  # Each basic.get has a holder of its own.
        releasing.for_slices(
            releases.release, [each for each in holders if each not in subscriptions]
        )
        releasing.then(releases.on_released)
        return [releases.are_done]


class _Releases:
    """Releases holders, and tells when their queues have taken all their messages back."""

    def __init__(self) -> None:
        self.are_done = trio.Event()
        # The extra one keeps `are_done` unset until the caller has released its last holder.
        self._open = 1

    def release(self, holders: Sequence[DeliveryHolder | Subscription]) -> None:
        self._open += len(holders)
        for holder in holders:
            holder.release(self.on_released)

    def on_released(self, _: object = None) -> None:
        self._open -= 1
        if not self._open:
            self.are_done.set()
