"""Reads a stream for a client that takes whole chunks, as far as its credit goes."""

from collections import deque
from typing import Any, Generic, Protocol, TypeVar

import trio

from broker.core.guard import Guard
from broker.formats.convert import CONVERTED_PER_TURN
from broker.model.errors import AccessRefusedError, BrokerError, QueueUnavailableError
from broker.model.message import MessageFormat
from broker.queues.stream import operations as op
from broker.queues.stream.batches import split_for_conversion
from broker.queues.stream.handle import StreamHandle
from broker.queues.stream.reader import StreamReader
from broker.queues.stream.scan import PAGE_BYTES, Chunk
from broker.queues.stream.subscriber import ConsumerProgress
from raft.scheduler import Job

# Converting a message takes about as long as sending this many bytes.
_CONVERSION_COST_BYTES = PAGE_BYTES // CONVERTED_PER_TURN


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

    def is_congested(self, on_drained: Job) -> bool:
        """Whether the client should get no more for now. If so, `on_drained` is called later."""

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
    ) -> None:
        self.stream, self.membership = stream, membership
        self.credit = 0
        self._start, self._sink, self._subscribers = start, sink, stream.subscribers
        self._deliver_job, self._on_ended = guard(self._deliver), guard(sink.on_ended)
        self._reader: StreamReader | None = None
        self._chunks: deque[Chunk] = deque()  # Read, and not yet encoded.
        self._encoded: deque[Encoded] = deque()  # Encoded, and not yet sent.
        self._delivered = 0
        self._activations: deque[bool] = deque()  # At most two: to start, and then to stop.
        self._activation_came = trio.lowlevel.ParkingLot()
        self._lifetime = trio.CancelScope()
        self._number = self._subscribers.add(self)
        self._subscribers.on_activation[self._number] = self._on_activation

    @property
    def is_active(self) -> bool:
        return self._reader is not None

    def progress(self) -> ConsumerProgress:
        next_offset = self._reader.cursor.offset if self._reader else None
        if self._encoded:
            next_offset = self._encoded[0].first_offset
        elif self._chunks:
            next_offset = self._chunks[0].offsets[0]
        group, node, sink = self.stream.record.group, self._subscribers.node, self._sink
        return ConsumerProgress(
            group, sink.tag, node, next_offset, False, self._delivered, details=sink.describe()
        )

    # Starting and stopping

    async def start(self) -> None:
        """Nothing is sent before the caller's next wait."""
        subscribe = op.Subscribe(self._number, self._start, membership=self.membership)
        if result := self._subscribers.position_without_leader(subscribe):
            self.stream.submit(subscribe, self._on_counted)
        else:
            result = await self.stream.call(subscribe)
        if not isinstance(result, op.Position):
            raise AccessRefusedError(f"{self.stream.record} is in exclusive use")
        if self._lifetime.cancel_called:
            raise QueueUnavailableError(f"{self.stream.record} went away during the subscription")
        if self.membership is None:
            self._read_from(result)

    def _read_from(self, position: op.Position) -> None:
        self._reader = self._subscribers.reader_from(position, self._wake)
        self._wake()

    def _stop_reading(self) -> None:
        self._reader = None
        self._chunks.clear()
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
        """Read at most one page, and send about as much."""
        sink, chunks, encoded = self._sink, self._chunks, self._encoded
        if self._reader is None or not self.credit or sink.is_congested(self._wake):
            return
        if not (encoded or chunks):
            chunks += split_for_conversion(self._reader.read(), MessageFormat.STREAM_ENTRIES)
            if not chunks:
                return
        last_batch_offset, budget_bytes = self.stream.last_batch_offset(), 2 * PAGE_BYTES
        while self.credit and budget_bytes > 0 and (encoded or chunks):
            if encoded:
                sink.send(ready := encoded.popleft(), last_batch_offset)
                self.credit -= 1
                self._delivered += ready.messages
                budget_bytes -= len(ready.data)
            else:
                encoded += sink.encode(chunk := chunks.popleft())
                if chunk.batch.wire_format != MessageFormat.STREAM_ENTRIES:
                    budget_bytes -= _CONVERSION_COST_BYTES * (chunk.stop - chunk.start)
        if self.credit:
            self._subscribers.scheduler.next(self._deliver_job)
