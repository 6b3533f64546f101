"""A consumer of a classic or quorum queue, on the node that its channel is on.

The machine spends only credit that is granted here. That one mechanism bounds prefetch, shared
prefetch, consumers that do not acknowledge, and sockets that are slow.
"""

from collections.abc import Callable
from contextlib import suppress
from typing import TYPE_CHECKING, Any

from broker.amqp.errors import AmqpError, Reply
from broker.amqp.message import Message
from broker.amqp.properties import edit_headers
from broker.catalog.records import QueueRecord
from broker.queues import operations as op
from broker.queues.arguments import CONSUMER_CHECKS, check_arguments
from broker.queues.base import ConsumerOptions, Outlet, Transactional
from raft.client import OnResult

if TYPE_CHECKING:
    from broker.queues.handle import FifoQueue

WINDOW_MESSAGES = 4000
WINDOW_BYTES = 4 << 20
# With only a few messages to a window, a consumer would fall behind its publishers.
LARGE_WINDOW_MESSAGES = 16
LARGE_WINDOW_BYTES = 16 << 20


def with_delivery_count(queue: QueueRecord, delivery: op.Delivery) -> list[Message]:
    if not delivery.returns or queue.type == "classic":
        return delivery.messages
    counts = {"x-acquired-count": delivery.returns}
    if delivery.failures:
        counts["x-delivery-count"] = delivery.failures
    counted = []
    for address, properties, body in delivery.messages:
        with suppress(AmqpError):  # Headers that cannot be read go out as they came in.
            properties = edit_headers(properties, counts)
        counted.append((address, properties, body))
    return counted


class Hold(Transactional):
    """The messages that one of the machine's holders has. Once revoked, it is ignored there."""

    def __init__(self, queue: "FifoQueue", number: int) -> None:
        self.queue, self.number = queue, number
        self._revocations = queue.revocations
        self._is_released = False

    def on_granted(self, _: object = None) -> None:
        """The machine has just created the holder, so earlier revocations do not concern it."""
        self._revocations = self.queue.revocations

    @property
    def _is_revoked(self) -> bool:
        return self._revocations != self.queue.revocations

    @property
    def is_taken_back(self) -> bool:
        return self._is_released or self._is_revoked

    def settle(self, outcome: op.Outcome, ranges: list[tuple[int, int]]) -> None:
        self.queue.submit(op.Settle(self.number, outcome, ranges))

    def commit(self, on_done: Callable[[bool], None]) -> None:
        """`Settle` has no result, so a `Count` follows it.

        Results and news arrive in the order of the log. If no revocation comes before the counts,
        the holder still existed when its messages were settled.
        """
        if self.is_taken_back or self.queue.outage():
            on_done(False)
            return

        def on_result(result: object) -> None:
            on_done(isinstance(result, op.Counts) and not self._is_revoked)

        self.queue.submit(op.Count(), on_result)

    def release(self, on_done: OnResult | None = None) -> None:
        self._is_released = True
        self.queue.subscriptions.pop(self.number, None)
        self.queue.submit(op.Release(self.number), on_done)

    def withdraw(self) -> None:
        """Release it without counting its deliveries as failed."""
        self._is_released = True
        self.queue.subscriptions.pop(self.number, None)
        self.queue.submit(op.Release(self.number, has_failed=False))


class _Tenure(Hold):
    """A subscription's hold, from subscribing until it is cancelled or revoked."""

    def __init__(self, queue: "FifoQueue", subscription: "FifoSubscription") -> None:
        super().__init__(queue, next(queue.holder_numbers))
        self.unsettled = 0
        self.credit = 0
        self.window_bytes = self.spent_bytes = WINDOW_BYTES
        self.is_borrowing = False
        self.may_have_messages = True
        self._subscription = queue.subscriptions[self.number] = subscription

    def fit_window(self, message_bytes: int) -> None:
        """It widens with the next credit, and narrows as credit is spent and not renewed."""
        wanted_bytes = LARGE_WINDOW_MESSAGES * message_bytes
        wanted_bytes = min(max(WINDOW_BYTES, wanted_bytes), LARGE_WINDOW_BYTES)
        self.spent_bytes += wanted_bytes - self.window_bytes
        self.window_bytes = wanted_bytes

    def renew_bytes(self) -> int:
        renewed_bytes = max(0, self.spent_bytes)
        self.spent_bytes -= renewed_bytes
        return renewed_bytes

    def settle(self, outcome: op.Outcome, ranges: list[tuple[int, int]]) -> None:
        super().settle(outcome, ranges)
        self.unsettled -= sum([count for _, count in ranges])
        self._subscription.replenish()


class FifoSubscription:
    """Grants one consumer's credit, and passes its deliveries to its channel."""

    def __init__(self, queue: "FifoQueue", options: ConsumerOptions, outlet: Outlet) -> None:
        check_arguments(options.arguments, CONSUMER_CHECKS, "a consumer")
        self._queue, self._options, self._outlet = queue, options, outlet
        self._priority: int = options.arguments.get("x-priority", 0)
        self._tenure = _Tenure(queue, self)
        self._is_open = True
        self._is_announced = False

    def _subscribe_operation(self) -> op.Subscribe:
        return op.Subscribe(self._tenure.number, self._priority, self._options.exclusive)

    async def start(self) -> None:
        try:
            result = await self._queue.call(self._subscribe_operation(), self._on_subscribed)
            if isinstance(result, op.Denied):
                raise AmqpError(Reply.ACCESS_REFUSED, f"{self._queue.record} {result.reason}")
        except BaseException:
            self.release()
            raise

    def _on_subscribed(self, result: Any) -> None:
        self._tenure.on_granted()
        if result is not None:
            self.end()
        elif self._is_open:
            if not self._is_announced:
                self._is_announced = True
                self._outlet.on_subscribed()
            self.replenish()

    def renew(self) -> None:
        """The queue gave up on this node and took its messages back. Carry on as a new holder."""
        if self._is_open and self._is_announced:
            self._tenure.withdraw()
            self._tenure = _Tenure(self._queue, self)
            self._queue.submit(self._subscribe_operation(), self._on_subscribed)

    def end(self) -> None:
        self._queue.subscriptions.pop(self._tenure.number, None)
        was_open, self._is_open = self._is_open, False
        if was_open and self._is_announced:
            self._outlet.on_queue_gone()

    async def cancel(self) -> None:
        self._is_open = False
        tenure = self._tenure
        try:
            await self._queue.call(op.Cancel(tenure.number))
        except AmqpError:  # What it still sends would have nobody to go to.
            tenure.withdraw()
        self._queue.subscriptions.pop(tenure.number, None)

    def release(self, on_done: OnResult | None = None) -> None:
        self._is_open = False
        self._tenure.release(on_done)

    def on_delivery(self, delivery: op.Delivery) -> None:
        tenure = self._tenure
        tenure.credit -= delivery.count
        tenure.spent_bytes += delivery.size_bytes
        tenure.unsettled += delivery.count
        tenure.fit_window(delivery.size_bytes // delivery.count)
        messages = with_delivery_count(self._queue.record, delivery)
        self._outlet.deliver(tenure, delivery.first, delivery.returns > 0, messages)
        if self._options.no_ack:
            tenure.settle(op.Outcome.DONE, [(delivery.first, delivery.count)])
        else:
            self.replenish()

    def on_available(self) -> None:
        self._tenure.may_have_messages = True
        self.replenish()

    def replenish(self) -> None:
        tenure, options = self._tenure, self._options
        if not (self._is_open and self._is_announced) or tenure.is_borrowing:
            return
        if self._outlet.is_congested:
            return
        room = WINDOW_MESSAGES
        if options.prefetch and not options.no_ack:
            room = min(room, options.prefetch - tenure.unsettled)
        if self._outlet.shares_prefetch and not options.no_ack:
            self._borrow(tenure, room)
        elif (
            tenure.credit < min(room, WINDOW_MESSAGES // 2)
            or tenure.spent_bytes >= WINDOW_BYTES // 2
        ):
            self._queue.submit(op.Credit(tenure.number, room - tenure.credit, tenure.renew_bytes()))
            tenure.credit, tenure.may_have_messages = room, True

    def _borrow(self, tenure: _Tenure, room: int) -> None:
        """Shared prefetch is lent for one entry at a time, so an empty queue never sits on it."""
        if not tenure.may_have_messages:
            return
        borrowed = 0 if tenure.credit else self._outlet.reserve(room)
        if not borrowed and not tenure.credit:
            return

        def give_back(_: Any) -> None:
            tenure.is_borrowing, tenure.credit = False, 0
            self._outlet.unreserve(borrowed)

        credit = op.Credit(tenure.number, borrowed, tenure.renew_bytes(), at_once=True)
        tenure.is_borrowing, tenure.may_have_messages = True, False
        self._queue.submit(credit, give_back)
