"""An AMQP consumer of a stream, on the node that its channel is on."""

from collections import deque
from collections.abc import Callable
from itertools import compress
from typing import TYPE_CHECKING, Any

from broker.amqp.errors import AmqpError, Reply
from broker.amqp.message import Message
from broker.amqp.primitives import to_bytes
from broker.queues.base import ConsumerOptions, Outlet, Transactional
from broker.queues.operations import AMQP_0_9_1, Outcome
from broker.streams import operations as op
from broker.streams.batches import in_pieces, messages_of, with_offsets
from broker.streams.reader import Reader
from broker.streams.scan import PAGE_BYTES, Chunk
from broker.streams.subscriber import Reading
from broker.streams.tracking import Tracker
from broker.streams.wishes import Wishes
from raft.client import OnResult

if TYPE_CHECKING:
    from broker.streams.handle import Stream

MAX_UNSETTLED = 65_535  # The largest prefetch, for a consumer whose only limit was lifted.
MESSAGES_PER_TURN = 2048


class StreamSubscription(Transactional):
    """It is its own `Holding`, whose message ids count its deliveries."""

    is_taken_back = False  # A stream requeues nothing.

    def __init__(
        self, stream: "Stream", options: ConsumerOptions, wishes: Wishes, outlet: Outlet
    ) -> None:
        self.options, self.wishes = options, wishes
        self.delivered = 0
        self.unsettled = 0
        self._stream, self._outlet = stream, outlet
        self._turn = stream.services.cluster.host.turn
        self._number = next(stream.consumer_numbers)
        self._reader: Reader | None = None
        self._tracker: Tracker | None = None
        self._is_open = True
        self._chunks: deque[Chunk] = deque()  # The page in hand, but for these messages from it,
        self._messages: list[Message] = []  # of which `_taken` are dealt with.
        self._offsets: list[int] = []
        self._taken = 0
        stream.subscriptions[self._number] = self

    @property
    def next_offset(self) -> int | None:
        """The first that it has neither delivered nor passed over; None until it has begun."""
        if self._taken < len(self._offsets):
            return self._offsets[self._taken]
        if self._chunks:
            return self._chunks[0].offsets[0]
        return self._reader.cursor.offset if self._reader else None

    def reading(self) -> Reading:
        stream, is_tracked = self._stream, self.wishes.tracked_as is not None
        tag = to_bytes(self.options.tag).decode(errors="replace")
        counts = self.delivered, self.unsettled, self.options.prefetch
        node = stream.services.cluster.name
        return Reading(stream.record.group, tag, node, self.next_offset, is_tracked, *counts)

    # Starting and stopping

    async def start(self) -> None:
        stream, wishes, exclusive = self._stream, self.wishes, self.options.exclusive
        subscribe = op.Subscribe(self._number, wishes.start, exclusive, wishes.tracked_as)
        if position := stream.position_without_leader(subscribe):
            stream.submit(subscribe, self._on_counted)
            self._begin(position)
            return
        try:
            result = await stream.call(subscribe)
            if isinstance(result, op.Denied):
                raise AmqpError(Reply.ACCESS_REFUSED, f"{stream.record} {result.reason}")
            if not self._is_open:
                raise stream.closed_error()
        except BaseException:
            self.release()
            raise
        self._begin(result)

    def _begin(self, position: op.Position) -> None:
        stream = self._stream
        self._reader = Reader(stream.replicas, stream.record.group, position, self.replenish)
        if self.wishes.tracked_as is not None:
            self._tracker = Tracker(stream, self.wishes.tracked_as, position.offset)
        self._outlet.on_subscribed()
        self.replenish()

    def renew(self) -> None:
        """The stream gave up on this node. Reading went on regardless, so be counted again."""
        self._stream.submit(op.Unsubscribe(self._number))
        subscribe = op.Subscribe(self._number, op.Start(op.Origin.NEXT), self.options.exclusive)
        self._stream.submit(subscribe, self._on_counted)

    def _on_counted(self, result: Any) -> None:
        if not isinstance(result, op.Position):
            self.end()

    def end(self) -> None:
        was_reading = self._is_open and self._reader is not None
        self.release()
        if was_reading:
            self._outlet.on_queue_gone()

    async def cancel(self) -> None:
        await self._stream.wait_for(self.release)

    def release(self, on_done: OnResult | None = None) -> None:
        self._is_open = False
        self._messages, self._offsets = [], []
        self._chunks.clear()
        self._stream.subscriptions.pop(self._number, None)
        if self._tracker:
            self._tracker.flush()
        self._stream.submit(op.Unsubscribe(self._number), on_done)

    # Delivering

    def settle(self, outcome: Outcome, ranges: list[tuple[int, int]]) -> None:
        self.unsettled -= sum([count for _, count in ranges])
        if self._tracker and not self.wishes.tracks_deliveries:
            self._tracker.settle(ranges, is_done=outcome in (Outcome.DONE, Outcome.REJECT))
            if not self._is_open:  # Nothing says when its channel closes.
                self._tracker.flush()
        self.replenish()

    def commit(self, on_done: Callable[[bool], None]) -> None:
        if self._tracker is None or self.wishes.tracks_deliveries:
            on_done(True)  # Its acknowledgements only pace the reader.
        elif self._stream.outage():
            on_done(False)
        else:
            self._tracker.flush()
            self._stream.submit(op.Describe(), lambda got: on_done(isinstance(got, op.Description)))

    def replenish(self) -> None:
        self._turn.soon(self._pump)

    def _pump(self) -> None:
        """Read at most one page, and look at a bounded number of messages."""
        if not self._is_open or self._reader is None or self._outlet.is_congested:
            return
        room = (self.options.prefetch or MAX_UNSETTLED) - self.unsettled
        if room <= 0:
            return
        has_page = self._taken < len(self._offsets) or self._turn_page(self._reader)
        if has_page and self._outlet.shares_prefetch:
            room = self._outlet.reserve(room)
            self._deliver(room)
            if room:
                self._outlet.unreserve(room)  # What was delivered now counts by itself.
        elif has_page:
            self._deliver(room)
        if self._tracker and (next_offset := self.next_offset) is not None:
            self._tracker.advance(next_offset)
        if has_page and room:
            self._turn.next(self._pump)

    def _turn_page(self, reader: Reader) -> bool:
        self._messages, self._offsets, self._taken = [], [], 0
        if not self._chunks:
            self._chunks += in_pieces(reader.read(), AMQP_0_9_1)
        size_bytes = 0  # Compressed messages may grow a lot.
        while self._chunks and len(self._offsets) < MESSAGES_PER_TURN and size_bytes < PAGE_BYTES:
            chunk = self._chunks.popleft()
            self._messages += (messages := messages_of(chunk, self._stream.record.name))
            if chunk.batch.wire_format != AMQP_0_9_1:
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
        if self._tracker and not self.wishes.tracks_deliveries:
            self._tracker.hold(first_id, offsets)
        messages = with_offsets(messages, offsets, self.wishes.offset_base)
        self._outlet.deliver(self, first_id, False, messages)

    def _take(self, room: int) -> tuple[list[Message], list[int]]:
        start, wanted = self._taken, self.wishes.filter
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
