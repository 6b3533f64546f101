"""An AMQP consumer of a stream, on the node that its channel is on."""

from collections import deque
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
from broker.queues.stream.batches import messages_of, split_for_conversion, with_offsets
from broker.queues.stream.consumer_arguments import ConsumerArguments
from broker.queues.stream.offset_tracking import OffsetTracker
from broker.queues.stream.reader import StreamReader
from broker.queues.stream.scan import PAGE_BYTES, Chunk
from broker.queues.stream.subscriber import ConsumerProgress, LocalSubscribers
from broker.timers import Timers
from raft.client import OnResult

CANCEL_TIMEOUT_S = 2
MAX_UNSETTLED = 65_535  # The largest prefetch, for a consumer whose only limit was lifted.
MESSAGES_PER_TURN = 2048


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
        self._reader: StreamReader | None = None
        self._tracker: OffsetTracker | None = None
        self._is_open = True
        # The chunks of the current page that are not decoded yet.
        self._chunks: deque[Chunk] = deque()
        # Decoded messages. The first `_taken` were delivered or skipped.
        self._messages: list[Message] = []
        self._offsets: list[int] = []
        self._taken = 0
        self._number = subscribers.add(self)

    @property
    def next_offset(self) -> int | None:
        """The first offset that is neither delivered nor skipped, or None before reading starts."""
        if self._taken < len(self._offsets):
            return self._offsets[self._taken]
        if self._chunks:
            return self._chunks[0].offsets[0]
        return self._reader.cursor.offset if self._reader else None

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
        if position := self._subscribers.position_without_leader(subscribe):
            stream.submit(subscribe, self._on_registered)
            self._begin(position)
            return
        try:
            result = await stream.call(subscribe)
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
        self._reader = self._subscribers.reader_from(position, self.replenish)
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
        self._messages, self._offsets = [], []
        self._chunks.clear()
        self._subscribers.remove(self._number)
        if self._tracker:
            self._tracker.flush()
        self._stream.submit(op.Unsubscribe(self._number), on_done)

    # Delivering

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

    def _deliver_some(self) -> None:
        """Read at most one page, and look at a bounded number of messages."""
        if not self._is_open or self._reader is None or self._output.is_congested:
            return
        room = (self.options.prefetch or MAX_UNSETTLED) - self.unsettled
        if room <= 0:
            return
        has_page = self._taken < len(self._offsets) or self._read_next_page(self._reader)
        if has_page and self._output.shares_prefetch:
            room = self._output.reserve(room)
            self._deliver(room)
            if room:
                # The deliveries now count against the prefetch themselves.
                self._output.unreserve(room)
        elif has_page:
            self._deliver(room)
        if self._tracker and (next_offset := self.next_offset) is not None:
            self._tracker.advance(next_offset)
        if has_page and room:
            self._scheduler.next(self._deliver_job)

    def _read_next_page(self, reader: StreamReader) -> bool:
        self._messages, self._offsets, self._taken = [], [], 0
        if not self._chunks:
            self._chunks += split_for_conversion(reader.read(), MessageFormat.AMQP_0_9_1)
        size_bytes = 0  # Compressed messages may grow a lot.
        while self._chunks and len(self._offsets) < MESSAGES_PER_TURN and size_bytes < PAGE_BYTES:
            chunk = self._chunks.popleft()
            self._messages += (messages := messages_of(chunk, self._stream.record.name))
            if chunk.batch.wire_format != MessageFormat.AMQP_0_9_1:
                size_bytes += sum([len(body) for _, _, body in messages])
            self._offsets += chunk.offsets
        return bool(self._offsets)

    def _deliver(self, room: int) -> None:
        messages, offsets = self._take(room)
        if not messages:
            return
        first_id = self.delivered
        self.delivered += len(messages)
        self.unsettled += len(messages)
        if self._tracker and not self.arguments.tracks_deliveries:
            self._tracker.hold(first_id, offsets)
        messages = with_offsets(messages, offsets, self.arguments.offset_base)
        self._output.deliver(self, first_id, False, messages)

    def _take(self, room: int) -> tuple[list[Message], list[int]]:
        start, wanted = self._taken, self.arguments.filter
        stop = min(start + MESSAGES_PER_TURN, len(self._offsets))
        if wanted is None:
            stop = self._taken = min(stop, start + room)
            return self._messages[start:stop], self._offsets[start:stop]
        verdicts = []
        for _, properties, _ in self._messages[start:stop]:
            if not room:
                break
            verdicts.append(wanted.accepts(properties))
            room -= verdicts[-1]
        stop = self._taken = start + len(verdicts)
        messages, offsets = self._messages[start:stop], self._offsets[start:stop]
        return list(compress(messages, verdicts)), list(compress(offsets, verdicts))
