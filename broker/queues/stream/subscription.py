"""An AMQP consumer of a stream, on the node that its channel is on."""

from collections.abc import Callable
from itertools import compress
from typing import Any

import trio

from broker.formats.primitives import to_bytes
from broker.model.errors import AccessRefusedError
from broker.model.message import Message, MessageFormat, Outcome
from broker.queues.base import (
    ConsumerOptions,
    ConsumerOutput,
    QueueClosedError,
    TransactionalHolder,
)
from broker.queues.stream import operations as op
from broker.queues.stream.batches import with_offsets, with_times
from broker.queues.stream.consumer_arguments import ConsumerArguments
from broker.queues.stream.message_reader import MESSAGES_PER_TURN, StreamMessageReader, cost_of
from broker.queues.stream.offset_tracking import OffsetTracker
from broker.queues.stream.reader import Waker
from broker.queues.stream.subscriber import ConsumerProgress, LocalSubscribers
from broker.timers import Timers
from raft.client import OnResult

CANCEL_TIMEOUT_S = 2
MAX_UNSETTLED = 65_535  # The largest prefetch, for a consumer whose only limit was lifted.
FILTERED_PER_STEP = 16  # A filter may have many criteria.


class StreamSubscription(TransactionalHolder):
    """Reads a stream for one AMQP consumer, and delivers within its prefetch.

    It is its own `DeliveryHolder`, and its message ids count its deliveries.
    """

    is_taken_back = False  # A stream requeues nothing.

    def __init__(
        self,
        subscribers: LocalSubscribers,
        timers: Timers,
        options: ConsumerOptions,
        arguments: ConsumerArguments,
        output: ConsumerOutput,
    ) -> None:
        self.options, self.arguments = options, arguments
        self.delivered = 0
        self.unsettled = 0
        self._subscribers, self._stream = subscribers, subscribers.stream
        self._scheduler, self._timers, self._output = subscribers.scheduler, timers, output
        self._deliver_job = output.guarded(
            self._deliver_some
        )  # It decodes and converts clients' bytes.
        self._reader: StreamMessageReader | None = None
        self._tracker: OffsetTracker | None = None
        self._is_open = True
        self._needed_bytes = 0  # The next message's size, if the client had no room for it.
        self._progress = Waker()  # `drain` waits on this.
        self._number = subscribers.add(self)

    @property
    def next_offset(self) -> int | None:
        """The first offset that is neither delivered nor skipped, or None before reading starts."""
        return self._reader.next_offset if self._reader else None

    def progress(self) -> ConsumerProgress:
        stream, is_tracked = self._stream, self.arguments.tracked_as is not None
        tag = to_bytes(self.options.tag).decode(errors="replace")
        counts = self.delivered, self.unsettled, self.options.prefetch
        node = self._subscribers.node
        return ConsumerProgress(
            stream.record.group, tag, node, self.next_offset, is_tracked, *counts
        )

    # Starting and stopping

    async def start(self) -> None:
        stream, arguments, exclusive = self._stream, self.arguments, self.options.exclusive
        subscribe = op.Subscribe(self._number, arguments.start, exclusive, arguments.tracked_as)
        try:
            result = await self._subscribers.start_without_leader(subscribe, self._on_registered)
            result = result or await stream.call(subscribe)
            if isinstance(result, op.Denied):
                raise AccessRefusedError(f"{stream.record} {result.reason}")
            if not self._is_open:
                raise QueueClosedError(stream.record)
        except BaseException:
            self.release()
            raise
        self._begin(result)

    def _begin(self, position: op.Position) -> None:
        stream = self._stream
        self._reader = self._subscribers.message_reader(position, self._deliver_job)
        self._reader.keeps_amqp10 = self._output.message_format is MessageFormat.AMQP_1_0
        if self.arguments.tracked_as is not None:
            self._tracker = OffsetTracker(
                stream, self._timers, self.arguments.tracked_as, position.offset
            )
        self._output.on_subscribed()
        self.replenish()

    def renew(self) -> None:
        """Register again after the stream has dropped this node's consumers.

        Reading never stopped.
        """
        self._stream.submit(op.Unsubscribe(self._number))
        subscribe = op.Subscribe(
            self._number, op.StartPoint(op.StartKind.NEXT), self.options.exclusive
        )
        self._stream.submit(subscribe, self._on_registered)

    def _on_registered(self, result: Any) -> None:
        if not isinstance(result, op.Position):
            self.end()

    def end(self) -> None:
        was_reading = self._is_open and self._reader is not None
        self.release()
        if was_reading:
            self._output.on_queue_gone()

    async def cancel(self) -> None:
        """Stop, and wait only briefly for the stream, so that cancelling works without a leader."""
        applied = trio.Event()
        self.release(lambda _: applied.set())
        with trio.move_on_after(CANCEL_TIMEOUT_S):
            await applied.wait()

    def release(self, on_done: OnResult | None = None) -> None:
        self._is_open = False
        self._progress.wake()
        if self._reader:
            self._reader.close()
        self._output.stop_waiting(self._deliver_job)
        self._subscribers.remove(self._number)
        if self._tracker:
            self._tracker.flush()
        self._stream.submit(op.Unsubscribe(self._number), on_done)

    def withdraw(self, on_done: OnResult | None = None) -> None:
        self.release(on_done)

    # Delivering

    async def drain(self) -> None:
        end: int = (await self._stream.call(op.Describe())).next_offset
        self.replenish()
        while self._is_open and self._room() > 0 and (self.next_offset or 0) < end:
            await self._progress.wait()

    def annotate(self, first: int, count: int, annotations: dict[str, bytes]) -> None:
        """Do nothing, since a stream's messages never change and are not delivered again."""

    def settle(self, outcome: Outcome, ranges: list[tuple[int, int]]) -> None:
        self.unsettled -= sum([count for _, count in ranges])
        if self._tracker and not self.arguments.tracks_deliveries:
            self._tracker.settle(ranges, is_done=outcome in (Outcome.DONE, Outcome.REJECT))
            if not self._is_open:  # No call follows when the channel closes, so store it now.
                self._tracker.flush()
        self.replenish()

    def commit(self, on_done: Callable[[bool], None]) -> None:
        if self._tracker is None or self.arguments.tracks_deliveries:
            on_done(True)  # Its acknowledgements only pace the reader.
        elif self._stream.outage():
            on_done(False)
        else:
            self._tracker.flush()
            self._stream.submit(op.Describe(), lambda got: on_done(isinstance(got, op.Description)))

    def replenish(self) -> None:
        self._scheduler.soon(self._deliver_job)

    def _room(self) -> int:
        room = (self.options.prefetch or MAX_UNSETTLED) - self.unsettled
        return min(room, self._output.credit) if self.options.uses_credit else room

    def _deliver_some(self) -> None:
        """Read at most one page, and look at a bounded number of messages."""
        reader, output, room = self._reader, self._output, self._room()
        if not self._is_open or reader is None or room <= 0:
            return
        if not output.has_room_for(self._needed_bytes, self._deliver_job):
            return
        has_message = self._prepare_next(reader)
        if has_message and output.shares_prefetch:
            if room := output.reserve(room):
                self._deliver(reader, room)
                output.unreserve(room)  # The deliveries now count against the prefetch themselves.
        elif has_message:
            self._deliver(reader, room)
        reader.keep()
        if self.options.uses_credit:
            self._progress.wake()
        if self._tracker:
            self._tracker.advance(reader.next_offset)
        if has_message and room:
            self._scheduler.next(self._deliver_job)

    def _prepare_next(self, reader: StreamMessageReader) -> bool:
        """Return whether there is a next message, and the client has room for it."""
        if (message := reader.fill()) is None:
            return False
        size_bytes, granted_bytes = cost_of(message), self._needed_bytes
        fits = size_bytes <= granted_bytes or self._output.has_room_for(
            size_bytes, self._deliver_job
        )
        self._needed_bytes = 0 if fits else size_bytes
        return fits

    def _deliver(self, reader: StreamMessageReader, room: int) -> None:
        messages, offsets = self._take(reader, room)
        if not messages:
            return
        first_id = self.delivered
        self.delivered += len(messages)
        self.unsettled += len(messages)
        if self._tracker and not self.arguments.tracks_deliveries:
            self._tracker.hold(first_id, offsets)
        if self.arguments.shows_times:
            messages = with_times(messages, reader.times_of(offsets))
        messages = with_offsets(messages, offsets, self.arguments.offset_base)
        self._output.deliver(self, first_id, False, messages)
        if self.options.no_ack:
            self.settle(Outcome.DONE, [(first_id, len(messages))])

    def _take(self, reader: StreamMessageReader, room: int) -> tuple[list[Message], list[int]]:
        wanted, room_bytes = self.arguments.filter, self._output.room_bytes
        if (selector := self.options.selector) is None and wanted is None:
            messages, offsets = reader.peek(min(room, MESSAGES_PER_TURN), room_bytes)
            reader.skip(len(messages))
            return messages, offsets
        messages, offsets = reader.peek(MESSAGES_PER_TURN, room_bytes)
        verdicts, is_over = [], self._scheduler.turn.is_over
        step = 1 if selector else FILTERED_PER_STEP
        for message in messages:
            is_wanted = wanted is None or wanted.accepts(message[1])
            verdicts.append(is_wanted and (selector is None or selector(message)))
            room -= verdicts[-1]
            if not room or (len(verdicts) % step == 0 and is_over()):
                break
        reader.skip(len(verdicts))
        return list(compress(messages, verdicts)), list(compress(offsets, verdicts))
