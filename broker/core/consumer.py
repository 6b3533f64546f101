"""A consumer, which passes one queue's deliveries on to a client."""

from collections.abc import Callable, Hashable, Mapping
from contextlib import suppress
from operator import call
from typing import Protocol

import trio

from broker.core.client_reporter import ClientReporter
from broker.core.counters import DeliveryCounts
from broker.core.guard import Guard
from broker.core.memory import consumer_cost_bytes
from broker.core.shared_prefetch import SharedPrefetch
from broker.core.unacked import DeliveryRange
from broker.formats.convert import CONVERTED_BYTES
from broker.model.errors import BrokerError
from broker.model.message import Message, MessageFormat
from broker.queues.base import (
    ConsumerOptions,
    DeliveryHolder,
    OutputRoom,
    QueueHandle,
    Subscription,
)
from broker.queues.fifo.handle import FifoQueueHandle
from broker.queues.fifo.subscription import FifoSubscription
from raft.scheduler import Job
from raft.turns import current_turn


class ClientOutput(OutputRoom, Protocol):
    """The socket that all of a client's channels share."""

    def is_congested(self, on_drained: Job) -> bool:
        """Whether the client should get no more for now. If so, `on_drained` is called later."""

    def may_buffer(self, size_bytes: int) -> bool:
        """Whether to accept messages that are already in memory and would otherwise be dropped."""


class DeliverySink(Protocol):
    """The front end's half of consuming: it encodes deliveries and sends them to the client."""

    @property
    def output(self) -> ClientOutput: ...

    def deliver(
        self, tag: str, first_number: int, redelivered: bool, messages: list[Message]
    ) -> None:
        """Send messages to the consumer `tag`. Their delivery numbers are consecutive."""

    def on_cancelled(self, tag: str) -> None:
        """The broker has ended this consumer."""

    def on_timed_out(self, timeout_s: float) -> None:
        """The consumer that was just cancelled had kept a delivery unsettled for too long."""


class ConsumerTracker(Hashable, Protocol):
    """What a consumer shares with the other consumers of its channel."""

    sink: DeliverySink
    guard: Guard
    reporter: ClientReporter
    counts: Mapping[str, DeliveryCounts]
    consumers: dict[str, "Consumer"]
    shared_prefetch: SharedPrefetch
    message_format: MessageFormat | None

    def convert(self, messages: list[Message]) -> list[Message]: ...

    def issue_numbers(self, count: int) -> int: ...

    def add_unacked(self, deliveries: DeliveryRange) -> None: ...

    def has_too_many_unacked(self, on_settled: Job) -> bool: ...

    def forget(self, tag: str) -> None: ...


class Consumer:
    """Takes one queue's deliveries for a client, as far as its prefetch and its socket allow."""

    subscription: Subscription | None = None
    credit = 0  # If its options use credit, how many more messages the client will take.
    _is_converting = False  # Whether its last messages came in another protocol's format.

    def __init__(
        self,
        tracker: ConsumerTracker,
        queue: QueueHandle,
        options: ConsumerOptions,
        on_subscribed: Job,
    ) -> None:
        self.queue, self.options, self._tracker = queue, options, tracker
        self._output, self._prefetch = tracker.sink.output, tracker.shared_prefetch
        self._on_subscribed = tracker.guard(on_subscribed)
        # `_call(f, *arguments)` calls `f` under the guard.
        self._call: Callable[..., None] = tracker.guard(call)
        self._traced_vhosts = tracker.reporter.tracer.vhosts
        self.cost_bytes = consumer_cost_bytes(options.arguments)
        self.counts = tracker.counts[queue.record.type]
        self.last_delivery_s = trio.current_time()  # Kept only if it acknowledges.

    def drop_arguments(self) -> None:
        """Free the arguments of a consumer that has ended, except its timeout.

        Unsettled deliveries keep the consumer in memory, and need only that argument.
        """
        arguments = self.options.arguments
        timeout_ms = arguments.get("x-consumer-timeout")
        arguments.clear()
        if timeout_ms is not None:
            arguments["x-consumer-timeout"] = timeout_ms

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

    def replenish(self) -> None:
        if self.subscription:
            self.subscription.replenish()

    async def drain(self) -> None:
        """Deliver what there is now, as far as the credit goes, and then leave no credit."""
        if self.subscription:
            with suppress(BrokerError):  # A queue that is down or gone has nothing to deliver.
                await self.subscription.drain()
        self.credit = 0
        self.replenish()

    # As the output of its subscription

    @property
    def is_congested(self) -> bool:
        tracker, replenish = self._tracker, self.replenish
        return self._output.is_congested(replenish) or tracker.has_too_many_unacked(replenish)

    @property
    def room_bytes(self) -> int:
        if not self._is_converting:
            return self._output.room_bytes
        # Converting takes time, so deliveries are cut into pieces and spread over turns.
        return 0 if current_turn().is_over() else min(self._output.room_bytes, CONVERTED_BYTES)

    @property
    def message_format(self) -> MessageFormat | None:
        return self._tracker.message_format

    def has_room_for(self, size_bytes: int, on_room: Job) -> bool:
        return self._output.has_room_for(size_bytes, on_room)

    def stop_waiting(self, on_room: Job) -> None:
        self._output.stop_waiting(on_room)

    def set_aside(self, size_bytes: int) -> None:
        self._output.set_aside(size_bytes)

    def give_back(self, size_bytes: int) -> None:
        self._output.give_back(size_bytes)

    @property
    def shares_prefetch(self) -> bool:
        return self._prefetch.limit > 0

    @property
    def channel(self) -> ConsumerTracker:
        return self._tracker

    def guarded(self, job: Job) -> Job:
        return self._tracker.guard(job)

    def reserve(self, count: int) -> int:
        return self._prefetch.reserve(count, self.replenish)

    def reserve_anyway(self, count: int) -> None:
        self._prefetch.used += count

    def unreserve(self, count: int) -> None:
        self._prefetch.free(count)

    def on_subscribed(self) -> None:
        self._on_subscribed()

    def on_queue_gone(self) -> None:
        tracker, tag = self._tracker, self.options.tag
        if tracker.consumers.get(tag) is self:
            tracker.forget(tag)
            tracker.guard(tracker.sink.on_cancelled)(tag)

    def deliver(
        self, holder: DeliveryHolder, first_id: int, redelivered: bool, messages: list[Message]
    ) -> None:
        tracker, count = self._tracker, len(messages)
        first = tracker.issue_numbers(count)
        self.credit -= count
        if redelivered:
            self.counts.redelivered += count
        if self.options.no_ack:
            self.counts.consume_auto_ack += count
        else:
            self.counts.consume_manual_ack += count
            now = self.last_delivery_s = trio.current_time()
            tracker.add_unacked(DeliveryRange(first, count, first_id, holder, True, self, now))
            self._prefetch.used += count
        if self._traced_vhosts:
            tracker.reporter.trace_deliveries(self.queue.record.name, redelivered, messages)
        self._call(self._convert_and_send, first, redelivered, messages)

    def _convert_and_send(self, first: int, redelivered: bool, messages: list[Message]) -> None:
        converted = self._tracker.convert(messages)
        self._is_converting = converted is not messages
        self._tracker.sink.deliver(self.options.tag, first, redelivered, converted)
