"""Reads a stream for a client that takes whole chunks, as far as its credit goes."""

from collections import deque
from typing import Any, Generic, Protocol, TypeVar

import trio

from broker.core.counters import DeliveryCounts
from broker.core.guard import Guard
from broker.model.errors import AccessRefusedError, BrokerError, QueueUnavailableError
from broker.model.message import MessageFormat
from broker.queues.stream import operations as op
from broker.queues.stream.handle import StreamHandle
from broker.queues.stream.reader import StreamReader
from broker.queues.stream.scan import Chunk, buffer_bytes
from broker.queues.stream.subscriber import ConsumerProgress
from raft.scheduler import Job

SENT_PER_TURN_BYTES = 1 << 20  # About the largest entry, so that one turn sends what it has read.


class EncodedChunk(Protocol):
    """Consecutive messages in the client's encoding. Each chunk costs one credit."""

    @property
    def first_offset(self) -> int: ...
    @property
    def messages(self) -> int: ...
    @property
    def data(self) -> bytes | memoryview: ...


Encoded = TypeVar("Encoded", bound=EncodedChunk)


class ChunkSink(Protocol[Encoded]):
    """The front end's half of a stream consumer: it encodes chunks and sends them."""

    @property
    def tag(self) -> str: ...

    def describe(self) -> dict[str, Any]:
        """What the management API shows of the consumer, besides its progress."""

    @property
    def room_bytes(self) -> int:
        """How much may be sent now, without asking `has_room_for`."""

    def has_room_for(self, size_bytes: int, on_room: Job) -> bool:
        """Whether that much may be read and sent now.

        If not, `on_room` is called later, and must then ask again.
        """

    def encode(self, chunk: Chunk) -> list[Encoded]: ...
    def send(self, chunk: Encoded, last_batch_offset: int) -> None: ...

    def on_ended(self) -> None:
        """The consumer cannot go on, and must be cancelled."""

    async def announce(self, is_active: bool) -> op.StartPoint | None:
        """Tell a member of a group whether it is the active one. It may answer where to start."""


class StreamConsumer(Generic[Encoded]):
    """Follows one stream for a client. In a group, it reads only while it is the active member."""

    def __init__(
        self,
        stream: StreamHandle,
        start: op.StartPoint,
        membership: op.GroupMembership | None,
        sink: ChunkSink[Encoded],
        guard: Guard,
        counts: DeliveryCounts,
    ) -> None:
        self.stream, self.membership = stream, membership
        self.credit = 0
        self._start, self._sink, self._subscribers = start, sink, stream.subscribers
        self._deliver_job, self._on_ended = guard(self._deliver), guard(sink.on_ended)
        self._reader: StreamReader | None = None
        self._encoded: deque[Encoded] = deque()  # Encoded, and not yet sent.
        self._needed_bytes = 0  # The next chunk's size, if the client had no room for it.
        self._delivered, self._counts = 0, counts
        self._activations: deque[bool] = deque()  # At most two: to start, and then to stop.
        self._activation_came = trio.lowlevel.ParkingLot()
        self._lifetime = trio.CancelScope()
        self._number = self._subscribers.add(self)
        self._subscribers.on_activation[self._number] = self._on_activation

    @property
    def tag(self) -> str:
        return self._sink.tag

    @property
    def is_active(self) -> bool:
        return self._reader is not None

    def progress(self) -> ConsumerProgress:
        next_offset = self._reader.next_offset if self._reader else None
        if self._encoded:
            next_offset = self._encoded[0].first_offset
        group, node, sink = self.stream.record.group, self._subscribers.node, self._sink
        return ConsumerProgress(
            group, sink.tag, node, next_offset, False, self._delivered, details=sink.describe()
        )

    # Starting and stopping

    async def start(self) -> None:
        """Nothing is sent before the caller's next wait."""
        subscribe = op.Subscribe(self._number, self._start, membership=self.membership)
        result = await self._subscribers.start_without_leader(subscribe, self._on_counted)
        result = result or await self.stream.call(subscribe)
        if not isinstance(result, op.Position):
            raise AccessRefusedError(f"{self.stream.record} is in exclusive use")
        if self._lifetime.cancel_called:
            raise QueueUnavailableError(f"{self.stream.record} went away during the subscription")
        if self.membership is None:
            self._read_from(result)

    def _read_from(self, position: op.Position) -> None:
        self._reader = self._subscribers.chunk_reader(
            position, self._deliver_job, self._drop_encoded
        )
        self._wake()

    def _stop_reading(self) -> None:
        if self._reader:
            self._reader.close()
        self._reader, self._needed_bytes = None, 0
        self._encoded.clear()

    def renew(self) -> None:
        if self.membership:  # Another member may be the active one by now.
            self.end()
        else:
            self.stream.submit(op.Unsubscribe(self._number))
            self.stream.submit(op.Subscribe(self._number, self._start), self._on_counted)

    def _on_counted(self, result: object) -> None:
        if not isinstance(result, op.Position):
            self.end()

    def end(self) -> None:
        if not self._lifetime.cancel_called:
            self._on_ended()

    def release(self) -> None:
        self._stop_reading()
        self._activations.clear()
        self._lifetime.cancel()
        self._subscribers.remove(self._number)
        group = self.membership.group if self.membership else None
        self.stream.submit(op.Unsubscribe(self._number, group))

    # As a member of a group

    def _on_activation(self, is_active: bool) -> None:
        self._activations.append(is_active)
        self._activation_came.unpark()

    async def follow_group(self, group: str) -> None:
        """Start and stop reading as the stream says. Returns once the consumer is released.

        A client stores its offset before it answers, so the next member starts after that offset.
        """
        with self._lifetime:
            while True:
                while not self._activations:
                    await self._activation_came.park()
                is_active = self._activations.popleft()
                self._stop_reading()
                start = await self._sink.announce(is_active)
                if is_active:
                    await self._activate(start or self._start)
                else:
                    self.stream.submit(op.ConsumerStopped(self._number, group))

    async def _activate(self, start: op.StartPoint) -> None:
        try:
            position = await self.stream.call(op.ResolveOffset(start))
        except BrokerError:
            self.end()
        else:
            if not self._lifetime.cancel_called:
                self._read_from(position)

    # Delivering

    def grant(self, credit: int) -> None:
        self.credit += credit
        self._wake()

    def _wake(self) -> None:
        self._subscribers.scheduler.soon(self._deliver_job)

    def _deliver(self) -> None:
        """Read at most one page, and send a bounded amount."""
        reader, encoded = self._reader, self._encoded
        if reader is None or not self.credit:
            return
        if not self._sink.has_room_for(self._needed_bytes, self._deliver_job):
            return
        if (encoded or reader.fill()) and self._send_some(reader) and self.credit:
            self._subscribers.scheduler.next(self._deliver_job)
        reader.keep(sum([buffer_bytes(each.data) for each in encoded]) if encoded else 0)

    def _send_some(self, reader: StreamReader) -> bool:
        """Return whether the client has room for more."""
        sink, encoded, is_over = self._sink, self._encoded, self._subscribers.scheduler.turn.is_over
        last_batch_offset, budget_bytes = self.stream.last_batch_offset(), SENT_PER_TURN_BYTES
        room_bytes, self._needed_bytes = max(self._needed_bytes, sink.room_bytes), 0
        while self.credit and budget_bytes > 0:
            if encoded:
                size_bytes = len(encoded[0].data)
                room_bytes -= size_bytes
                if room_bytes < 0 and not sink.has_room_for(size_bytes, self._deliver_job):
                    self._needed_bytes = size_bytes
                    return False
                sink.send(ready := encoded.popleft(), last_batch_offset)
                self.credit -= 1
                self._delivered += ready.messages
                self._counts.consume_auto_ack += ready.messages
                budget_bytes -= size_bytes
            elif chunk := reader.head:
                encoded += sink.encode(chunk)
                reader.advance()
                if chunk.batch.wire_format != MessageFormat.STREAM_ENTRIES and is_over():
                    budget_bytes = 1 if encoded else 0  # Send one, and convert no more.
            else:
                break
        return True

    def _drop_encoded(self, _max_bytes: int) -> int:
        if self._encoded and self._reader:
            self._reader.move_to(self._encoded[0].first_offset)
            self._encoded.clear()
        return 0
