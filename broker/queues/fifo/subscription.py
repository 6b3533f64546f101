"""A consumer of a classic or quorum queue, on the node that its channel is on.

The machine spends only credit that is granted here. That one mechanism bounds prefetch, shared
prefetch, and consumers that do not acknowledge. What a slow socket cannot take yet waits without
its bodies, in `waiting_deliveries.py`.
"""

from collections.abc import Callable, Hashable
from contextlib import suppress
from functools import partial
from itertools import count
from typing import Any

import trio

from broker.catalog.records import QueueRecord
from broker.formats.properties import edit_headers
from broker.model.errors import AccessRefusedError, BrokerError
from broker.model.message import Message, Outcome
from broker.queues.arguments import CONSUMER_CHECKS, check_arguments
from broker.queues.base import ConsumerOptions, ConsumerOutput, QueueHandle, TransactionalHolder
from broker.queues.fifo import operations as op
from broker.queues.fifo.annotations import annotations_bytes
from broker.queues.fifo.delivery_bodies import DeliveryBodies
from broker.queues.fifo.idle_consumers import IdleConsumers
from broker.queues.fifo.waiting_deliveries import WaitingDeliveries
from raft.client import GONE, GroupClient, OnResult

WINDOW_MESSAGES = 4000
WINDOW_BYTES = 4 << 20
# With only a few messages to a window, a consumer would fall behind its publishers.
LARGE_WINDOW_MESSAGES = 16
LARGE_WINDOW_BYTES = 16 << 20
# Settling a range counts as this much of a request, so that no entry takes long to apply.
RANGE_COST_BYTES = 512
SETTLE_RANGES = 1000
CANCEL_WAIT_S = 5  # What a cancelled consumer's socket has not taken by then is returned.


def with_delivery_count(
    queue: QueueRecord, delivery: op.Delivery, messages: list[Message]
) -> list[Message]:
    if not delivery.returns or queue.type == "classic":
        return messages
    counts = {"x-acquired-count": delivery.returns}
    if delivery.failures:
        counts["x-delivery-count"] = delivery.failures
    edited = {properties: properties for _, properties, _ in messages}  # Many are alike.
    for properties in edited:
        with suppress(BrokerError):  # Headers that cannot be read go out as they came in.
            edited[properties] = edit_headers(properties, counts)
    return [(address, edited[properties], body) for address, properties, body in messages]


class LocalHolders:
    """Numbers the holders that this node has in one queue, and passes them the queue's notices."""

    def __init__(self, queue: QueueHandle, client: GroupClient, bodies: DeliveryBodies) -> None:
        self.queue = queue
        self.waiting_deliveries = partial(WaitingDeliveries, bodies, client)
        self.subscriptions: dict[int, FifoSubscription] = {}  # By holder.
        self.idle = IdleConsumers()
        self.numbers = count(1)
        self.revocations = 0  # How often the queue has requeued everything that this node held.

    def on_notice(self, notice: Any) -> None:
        if isinstance(notice, op.Delivery):
            if subscription := self.subscriptions.get(notice.holder):
                subscription.on_delivery(notice)
        elif isinstance(notice, op.Available):
            if subscription := self.subscriptions.get(notice.holder):
                self.idle.offer(subscription)
        else:
            self.revocations += isinstance(notice, op.HoldersDropped)
            for subscription in list(self.subscriptions.values()):
                if notice is GONE:
                    subscription.end()
                else:
                    subscription.renew()


class HolderHandle(TransactionalHolder):
    """Settles and releases the messages of one holder in the queue machine.

    Once the holder is revoked, the machine ignores these operations.
    """

    counts_failures = True

    def __init__(self, holders: LocalHolders) -> None:
        self.queue, self.number, self._holders = holders.queue, next(holders.numbers), holders
        self._revocations = holders.revocations
        self._is_released = False

    def on_granted(self, _: object = None) -> None:
        """The machine has just created the holder, so earlier revocations do not concern it."""
        self._revocations = self._holders.revocations

    @property
    def _is_revoked(self) -> bool:
        return self._revocations != self._holders.revocations

    @property
    def is_taken_back(self) -> bool:
        return self._is_released or self._is_revoked

    def settle(self, outcome: Outcome, ranges: list[tuple[int, int]]) -> None:
        for start in range(0, len(ranges), SETTLE_RANGES):
            part = ranges[start : start + SETTLE_RANGES]
            operation = op.Settle(self.number, outcome, part)
            self.queue.submit(operation, size_bytes=RANGE_COST_BYTES * len(part))

    def annotate(self, first: int, count: int, annotations: dict[str, bytes]) -> None:
        operation = op.Annotate(self.number, first, count, annotations)
        self.queue.submit(operation, size_bytes=count * annotations_bytes(annotations))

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
        self._holders.subscriptions.pop(self.number, None)
        self.queue.submit(op.Release(self.number, self.counts_failures), on_done)

    def withdraw(self, on_done: OnResult | None = None) -> None:
        """Release it without counting its deliveries as failed."""
        self._is_released = True
        self._holders.subscriptions.pop(self.number, None)
        self.queue.submit(op.Release(self.number, has_failed=False), on_done)


class _ConsumerHolder(HolderHandle):
    """Tracks a consumer's credit and unsettled count, until it is cancelled or revoked."""

    def __init__(self, holders: LocalHolders, subscription: "FifoSubscription") -> None:
        super().__init__(holders)
        self.unsettled = 0
        self.received = 0
        self.credit = 0
        self.window_bytes = self.spent_bytes = WINDOW_BYTES
        self.has_brief_credit = False  # Whether credit for one log entry only is on its way.
        self.may_have_messages = True
        self.counts_failures = subscription.counts_failures
        self._subscription = holders.subscriptions[self.number] = subscription

    def fit_window(self, message_bytes: int) -> None:
        """Size the byte window for messages of this size.

        It widens with the next credit, and narrows as credit is spent and not renewed.
        """
        wanted_bytes = LARGE_WINDOW_MESSAGES * message_bytes
        wanted_bytes = min(max(WINDOW_BYTES, wanted_bytes), LARGE_WINDOW_BYTES)
        self.spent_bytes += wanted_bytes - self.window_bytes
        self.window_bytes = wanted_bytes

    def renew_bytes(self) -> int:
        renewed_bytes = max(0, self.spent_bytes)
        self.spent_bytes -= renewed_bytes
        return renewed_bytes

    def settle(self, outcome: Outcome, ranges: list[tuple[int, int]]) -> None:
        super().settle(outcome, ranges)
        self.unsettled -= sum([size for _, size in ranges])
        self._subscription.replenish()


class FifoSubscription:
    """Grants one consumer's credit, and passes its deliveries to its channel."""

    def __init__(
        self, holders: LocalHolders, options: ConsumerOptions, output: ConsumerOutput
    ) -> None:
        check_arguments(options.arguments, CONSUMER_CHECKS, holders.queue.record)
        self._holders, self._queue = holders, holders.queue
        self._options, self._output = options, output
        self._priority: int = options.arguments.get("x-priority", 0)
        self.counts_failures = options.counts_failures
        self._holder = _ConsumerHolder(holders, self)
        self._is_open = True
        self._is_announced = False
        self._waiting = holders.waiting_deliveries(output, self)
        self._emptied: trio.Event | None = None  # Set once no delivery waits.
        self._is_draining = False

    @property
    def holder_number(self) -> int:
        return self._holder.number

    @property
    def unsettled(self) -> int:
        return self._holder.unsettled

    def _subscribe_operation(self) -> op.Subscribe:
        return op.Subscribe(self._holder.number, self._priority, self._options.exclusive)

    async def start(self) -> None:
        try:
            result = await self._queue.call(self._subscribe_operation(), self._on_subscribed)
            if isinstance(result, op.Denied):
                raise AccessRefusedError(f"{self._queue.record} {result.reason}")
        except BaseException:
            self.release()
            raise

    def _on_subscribed(self, result: Any) -> None:
        self._holder.on_granted()
        if result is not None:
            self.end()
        elif self._is_open:
            if not self._is_announced:
                self._is_announced = True
                self._output.on_subscribed()
            self.replenish()

    def renew(self) -> None:
        """Subscribe again as a new holder, after the queue has revoked this node's holders."""
        self._drop_waiting()
        if self._is_open and self._is_announced:
            self._holder.withdraw()
            self._holder = _ConsumerHolder(self._holders, self)
            self._queue.submit(self._subscribe_operation(), self._on_subscribed)

    def end(self) -> None:
        self._holders.subscriptions.pop(self._holder.number, None)
        self._holders.idle.remove(self)
        self._drop_waiting()
        was_open, self._is_open = self._is_open, False
        if was_open and self._is_announced:
            self._output.on_queue_gone()

    async def cancel(self) -> None:
        self._is_open = False
        self._holders.idle.remove(self)
        holder = self._holder
        try:
            await self._queue.call(op.Cancel(holder.number))
        except BrokerError:  # Later deliveries would have no consumer, so release the holder.
            holder.withdraw()
            self._drop_waiting()
        if self._waiting.count:
            with trio.move_on_after(CANCEL_WAIT_S):
                await self._wait_until_sent()
            self._waiting.give_up()
        self._holders.subscriptions.pop(holder.number, None)

    async def _wait_until_sent(self) -> None:
        if self._waiting.count:
            self._emptied = trio.Event()
            await self._emptied.wait()

    def release(self, on_done: OnResult | None = None) -> None:
        self._stop()
        self._holder.release(on_done)

    def withdraw(self, on_done: OnResult | None = None) -> None:
        self._stop()
        self._holder.withdraw(on_done)

    def _stop(self) -> None:
        self._is_open = False
        self._holders.idle.remove(self)
        self._drop_waiting()

    # Deliveries

    def on_delivery(self, delivery: op.Delivery) -> None:
        self._holder.credit -= delivery.count
        self._holder.unsettled += delivery.count
        self._holder.received += delivery.count
        if messages := self._waiting.read_at_once(delivery):
            self._deliver(delivery, messages)
            return
        if not self._options.no_ack:
            self._output.reserve_anyway(delivery.count)
        self._waiting.add(delivery)

    def _deliver(self, delivery: op.Delivery, messages: list[Message]) -> None:
        holder = self._holder
        holder.spent_bytes += delivery.size_bytes
        holder.fit_window(delivery.size_bytes // delivery.count)
        messages = with_delivery_count(self._queue.record, delivery, messages)
        if self._options.uses_credit:  # It may have been lowered since the checkout.
            messages = messages[: self._output.credit]
        if count := len(messages):
            self._output.deliver(holder, delivery.first, delivery.returns > 0, messages)
        if count < delivery.count:
            holder.settle(Outcome.RETURN, [(delivery.first + count, delivery.count - count)])
        if self._options.no_ack and count:
            holder.settle(Outcome.DONE, [(delivery.first, count)])
        else:
            self.replenish()

    @property
    def timeout_s(self) -> float:
        return self._queue.consumer_timeout_s(self._options.arguments)

    def on_ready(self, piece: op.Delivery, messages: list[Message]) -> None:
        self._deliver(piece, messages)
        self._on_wait_ended([piece])

    def on_given_up(self, deliveries: list[op.Delivery]) -> None:
        self._holder.spent_bytes += sum(each.size_bytes for each in deliveries)
        self._on_wait_ended(deliveries)
        self._holder.settle(Outcome.RETURN, [(each.first, each.count) for each in deliveries])

    def _drop_waiting(self) -> None:
        """Forget the waiting deliveries. Their holder has ended, so the queue requeues them."""
        self._on_wait_ended(self._waiting.take_all())

    def _on_wait_ended(self, deliveries: list[op.Delivery]) -> None:
        if not self._options.no_ack:
            self._output.unreserve(sum(each.count for each in deliveries))
        if self._emptied is not None and not self._waiting.count:
            self._emptied.set()

    # Credit

    def on_available(self) -> bool:
        holder = self._holder
        was_pending, holder.may_have_messages = holder.has_brief_credit, True
        self.replenish()
        return holder.has_brief_credit and not was_pending

    @property
    def channel(self) -> Hashable:
        return self._output.channel

    @property
    def waits_for_channel(self) -> bool:
        holder, prefetch = self._holder, self._options.prefetch
        if not self._is_open or holder.has_brief_credit or self._waiting.count:
            return False
        return self._output.shares_prefetch and (not prefetch or holder.unsettled < prefetch)

    def replenish(self) -> None:
        holder, options = self._holder, self._options
        if not (self._is_open and self._is_announced) or holder.has_brief_credit:
            return
        if self._is_draining or self._output.is_congested:
            return
        room, has_too_much = WINDOW_MESSAGES - self._waiting.count, False
        if options.uses_credit:
            wanted = max(0, self._output.credit - self._waiting.count)
            room, has_too_much = min(room, wanted), holder.credit > wanted
        elif options.prefetch and not options.no_ack:
            room = min(room, options.prefetch - holder.unsettled)
        if self._output.shares_prefetch and not options.no_ack:
            self._grant_shared_prefetch(holder, room)
        elif (
            holder.credit < min(room, WINDOW_MESSAGES // 2)
            or holder.spent_bytes >= WINDOW_BYTES // 2
            or has_too_much
        ):
            self._queue.submit(op.Credit(holder.number, room - holder.credit, holder.renew_bytes()))
            holder.credit, holder.may_have_messages = room, True

    async def drain(self) -> None:
        """Grant credit for one log entry at a time, until an entry brings no messages."""
        self._is_draining = True
        try:
            if self._holder.credit:  # Take that back first, to learn what it has brought.
                await self._grant_for_one_entry(0)
            await self._wait_until_sent()
            while self._is_open and (credit := min(self._output.credit, WINDOW_MESSAGES)):
                if not await self._grant_for_one_entry(credit):
                    return
                await self._wait_until_sent()
        finally:
            self._is_draining = False

    async def _grant_for_one_entry(self, credit: int) -> bool:
        """Returns whether any messages came."""
        holder, received = self._holder, self._holder.received
        if self._queue.outage() or holder.has_brief_credit:
            return False

        def on_applied(_: Any) -> None:
            holder.has_brief_credit, holder.credit = False, 0
            self.replenish()

        holder.has_brief_credit = True
        operation = op.Credit(holder.number, credit, holder.renew_bytes(), at_once=True)
        await self._queue.call(operation, on_applied)
        return holder.received > received

    def _grant_shared_prefetch(self, holder: _ConsumerHolder, room: int) -> None:
        """Grant shared prefetch for one log entry only, so that an empty queue never holds it."""
        # Waiting deliveries may have used up the byte credit. The queue would then answer a request
        # with `Available` and no messages.
        if not holder.may_have_messages or (self._waiting.count and not holder.credit):
            return
        reserved = 0 if holder.credit else self._output.reserve(room)
        if not reserved and not holder.credit:
            return

        def give_back(_: Any) -> None:
            holder.has_brief_credit, holder.credit = False, 0
            self._output.unreserve(reserved)
            self.replenish()

        credit = op.Credit(holder.number, reserved, holder.renew_bytes(), at_once=True)
        holder.has_brief_credit, holder.may_have_messages = True, False
        self._holders.idle.add(self)
        self._queue.submit(credit, give_back)
