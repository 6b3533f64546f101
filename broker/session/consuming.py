"""The consuming half of a channel: consumers, gets, prefetch and acknowledgements."""

from collections.abc import Callable
from typing import NamedTuple

import trio

from broker.amqp import methods as m
from broker.amqp.errors import AmqpError, Reply
from broker.amqp.frames import deliver_frames, get_ok_frames
from broker.amqp.message import Message
from broker.queues.base import GENERATED_TAG_PREFIX, ConsumerOptions, Holding, Queue, Subscription
from broker.queues.operations import Outcome
from broker.session.link import ClientLink
from broker.session.parcels import Sorter
from broker.session.timeouts import Watchdog
from broker.session.transactions import Settlement, require_held, wait_committed
from broker.session.unacked import Span, Taker, Unacked

MAX_UNSENT_REPLY_BYTES = 16 << 20  # Direct replies to a client this far behind are dropped.


class _Get:
    def __init__(self, queue: Queue) -> None:
        self._queue = queue

    @property
    def timeout_s(self) -> float:
        return self._queue.consumer_timeout_s({})


class _Caller(NamedTuple):
    tag: str
    reply_name: str


class Consumer:
    """A queue's outlet on this channel."""

    subscription: Subscription | None = None

    def __init__(
        self, side: "Consuming", queue: Queue, options: ConsumerOptions, no_wait: bool
    ) -> None:
        self.queue, self.options = queue, options
        self._side, self._no_wait = side, no_wait

    @property
    def timeout_s(self) -> float:
        return self.queue.consumer_timeout_s(self.options.arguments)

    @property
    def is_congested(self) -> bool:
        link = self._side.link
        if link.is_congested:
            link.on_decongested[self._side.replenish] = None
        return link.is_congested

    @property
    def shares_prefetch(self) -> bool:
        return self._side.shared_prefetch > 0

    def reserve(self, count: int) -> int:
        side = self._side
        count = max(0, min(count, side.shared_prefetch - side.prefetched))
        side.prefetched += count
        if count and (own := side.consumers.pop(self.options.tag, None)):
            side.consumers[self.options.tag] = own  # The others go first next time.
        return count

    def unreserve(self, count: int) -> None:
        self._side.prefetched -= count
        self._side.link.turn.soon(self._side.replenish)

    def on_subscribed(self) -> None:
        if not self._no_wait:
            self._side.link.send(self._side.channel, m.BasicConsumeOk(self.options.tag))

    def on_queue_gone(self) -> None:
        side, tag = self._side, self.options.tag
        if side.consumers.get(tag) is self:
            del side.consumers[tag]
            if side.link.supports("consumer_cancel_notify"):
                side.link.send(side.channel, m.BasicCancel(tag, no_wait=True))

    def deliver(
        self, holding: Holding, first_id: int, redelivered: bool, messages: list[Message]
    ) -> None:
        side, link, count = self._side, self._side.link, len(messages)
        first_tag = side.issue_tags(count)
        if not self.options.no_ack:
            side.add_unacked(
                Span(first_tag, count, first_id, holding, True, self, trio.current_time())
            )
            side.prefetched += count
        tag, channel = self.options.tag, side.channel
        link.write(deliver_frames(channel, tag, first_tag, redelivered, messages, link.frame_max))


class Consuming:
    """Keeps a channel's consumers and unsettled deliveries, and settles them with the queues."""

    def __init__(
        self,
        link: ClientLink,
        channel: int,
        sorter: Sorter,
        close_channel: Callable[[AmqpError], None],
    ) -> None:
        self.link, self.channel = link, channel
        self.consumers: dict[str, Consumer] = {}
        self.unacked = Unacked()
        self.prefetch = 0  # For each consumer that starts from now on.
        self.shared_prefetch = 0
        self.prefetched = 0  # Delivered to consumers and not settled, or reserved for that.
        self.transaction: list[Settlement] | None = None
        self._next_tag = 1
        self._sorter, self._close_channel = sorter, close_channel
        self._caller: _Caller | None = None
        self._watchdog = Watchdog(self.unacked, link.broker.services.timers, self._on_overdue)

    def add_unacked(self, span: Span) -> None:
        self.unacked.add(span)
        if not self._watchdog.is_watching:
            self._watchdog.watch()

    def issue_tags(self, count: int) -> int:
        first, self._next_tag = self._next_tag, self._next_tag + count
        return first

    def set_prefetch(self, qos: m.BasicQos) -> None:
        if qos.prefetch_size:
            raise AmqpError(Reply.NOT_IMPLEMENTED, f"prefetch_size!=0 ({qos.prefetch_size})")
        if qos.global_:
            self.shared_prefetch = qos.prefetch_count
            self.replenish()
        else:
            self.prefetch = qos.prefetch_count

    def replenish(self) -> None:
        for consumer in list(self.consumers.values()):
            if consumer.subscription:
                consumer.subscription.replenish()

    # Taking messages

    def _new_tag(self, request: m.BasicConsume) -> str:
        tag = request.consumer_tag or self.link.generate_name(GENERATED_TAG_PREFIX)
        if tag in self.consumers or (self._caller and tag == self._caller.tag):
            raise AmqpError(Reply.NOT_ALLOWED, f"attempt to reuse consumer tag '{tag}'")
        return tag

    async def consume(self, queue: Queue, request: m.BasicConsume) -> None:
        tag = self._new_tag(request)
        options = ConsumerOptions(
            tag, request.no_ack, request.exclusive, self.prefetch, request.arguments
        )
        consumer = self.consumers[tag] = Consumer(self, queue, options, request.no_wait)
        consumer.subscription = await queue.subscribe(options, consumer)
        consumer.subscription.replenish()

    async def cancel(self, tag: str) -> None:
        if self._caller and tag == self._caller.tag:
            self._stop_replies()
        consumer = self.consumers.get(tag)
        if consumer and consumer.subscription:
            await consumer.subscription.cancel()
            self.consumers.pop(tag, None)

    async def get(self, queue: Queue, no_ack: bool) -> None:
        fetched = await queue.get()
        if fetched is None:
            self.link.send(self.channel, m.BasicGetEmpty())
            return
        holding, message_id, redelivered, message, remaining = fetched
        tag, frame_max = self.issue_tags(1), self.link.frame_max
        self.link.write(
            get_ok_frames(self.channel, tag, redelivered, message, remaining, frame_max)
        )
        if no_ack:
            holding.settle(Outcome.DONE, [(message_id, 1)])
        else:
            self.add_unacked(
                Span(tag, 1, message_id, holding, False, _Get(queue), trio.current_time())
            )

    # Direct reply-to

    def consume_replies(self, request: m.BasicConsume) -> str:
        """Returns the consumer's tag."""
        tag, link = self._new_tag(request), self.link
        if self._caller:
            raise AmqpError(Reply.PRECONDITION_FAILED, "reply consumer already set")
        if not request.no_ack:
            raise AmqpError(Reply.PRECONDITION_FAILED, "reply consumer cannot acknowledge")

        def deliver(messages: list[Message]) -> None:
            if link.writer.backlog_bytes < MAX_UNSENT_REPLY_BYTES:
                first = self.issue_tags(len(messages))
                link.write(
                    deliver_frames(self.channel, tag, first, False, messages, link.frame_max)
                )

        self._caller = _Caller(tag, link.broker.router.replies.open(link.vhost, deliver))
        self._sorter.reply_name = self._caller.reply_name
        return tag

    def _stop_replies(self) -> None:
        if self._caller:
            self.link.broker.router.replies.close(self.link.vhost, self._caller.reply_name)
            self._caller = self._sorter.reply_name = None

    # Settling

    def acknowledge_each(self, tags: list[int]) -> None:
        taken: list[Span] = []
        first, count = tags[0], len(tags)
        try:
            if count == 1 or tags == list(range(first, first + count)):
                self.unacked.take_range(first, count, taken)
            else:
                for tag in tags:
                    self.unacked.take_range(tag, 1, taken)
        finally:
            self._settle(Outcome.DONE, taken)

    def settle(self, outcome: Outcome, tag: int, multiple: bool) -> None:
        taken: list[Span] = []
        if not multiple:
            self.unacked.take_range(tag, 1, taken)
        else:
            taken = self.unacked.take_through(tag) if tag else self.unacked.take_all()
        self._settle(outcome, taken)

    def recover(self, requeue: bool) -> None:
        if not requeue:
            raise AmqpError(Reply.NOT_IMPLEMENTED, "requeue=false")
        self._settle_now(Outcome.RETURN, self.unacked.take_all())

    def _settle(self, outcome: Outcome, spans: list[Span]) -> None:
        if self.transaction is None:
            self._settle_now(outcome, spans)
        elif spans:
            self.transaction.append((outcome, spans))

    def _settle_now(self, outcome: Outcome, spans: list[Span]) -> None:
        by_holding: dict[Holding, list[tuple[int, int]]] = {}
        for span in spans:
            by_holding.setdefault(span.holding, []).append((span.first_id, span.count))
            self.prefetched -= span.count if span.is_consumed else 0
        if self.shared_prefetch:
            self.link.turn.soon(self.replenish)
        for holding, ranges in by_holding.items():
            holding.settle(outcome, ranges)

    def require_committable(self) -> None:
        """Fail a transaction that is known to be in vain, before any of it takes effect."""
        require_held(self.transaction or [])

    async def commit(self) -> None:
        """Return once the queues have committed the transaction's settlements."""
        if self.transaction:
            settlements, self.transaction = self.transaction, []
            for outcome, spans in settlements:
                self._settle_now(outcome, spans)
            await wait_committed(settlements)

    def rollback(self) -> None:
        if self.transaction:
            for span in (span for _, spans in self.transaction for span in spans):
                self.add_unacked(span)
            self.transaction.clear()

    def _on_overdue(self, taker: Taker) -> None:
        link = self.link
        link.broker.services.log.warning(
            "consumer timed out",
            connection=link.name,
            channel=self.channel,
            after_s=taker.timeout_s,
        )
        self.prefetched -= self._watchdog.take_back(taker)
        link.turn.soon(self.replenish)
        if not isinstance(taker, Consumer) or self.consumers.get(taker.options.tag) is not taker:
            return
        if taker.subscription:
            taker.subscription.release()
        taker.on_queue_gone()
        if not link.supports("consumer_cancel_notify"):  # It would wait for ever, unaware.
            detail = (
                f"delivery acknowledgement on channel {self.channel} timed out. "
                f"Timeout value used: {round(taker.timeout_s * 1000)} ms"
            )
            self._close_channel(AmqpError(Reply.PRECONDITION_FAILED, detail))

    def release_all(self) -> list[trio.Event]:
        """Give everything back to its queue. The events say when each has taken it."""
        self.rollback()
        self._stop_replies()
        holders: dict[Holding | Subscription, None] = {
            consumer.subscription: None
            for consumer in self.consumers.values()
            if consumer.subscription
        }
        holders.update({span.holding: None for span in self.unacked.take_all()})
        self.consumers.clear()
        return [_release(holder) for holder in holders]


def _release(holder: Holding | Subscription) -> trio.Event:
    released = trio.Event()
    holder.release(lambda _: released.set())
    return released
