"""Gives a move one way to store numbered messages in a queue or in a stream."""

from typing import Any, Protocol

from broker.model.message import Message, MessageMetadata
from broker.queues.base import PublishReceipt, QueueHandle, RouteTarget
from broker.queues.fifo import operations as queue_operations
from broker.queues.fifo.handle import FifoQueueHandle
from broker.queues.fifo.transfer_writer import TransferWriter
from broker.queues.stream import operations as stream_operations
from broker.queues.stream.batches import batch_of
from broker.queues.stream.handle import StreamHandle
from broker.queues.stream.machine import ID_BYTES

# A move's name as a sender begins with one of these. No stream client may take such a name.
SENDER_PREFIXES = MOVE_PREFIX, REPLAY_PREFIX = "leveret-move/", "leveret-replay/"


class MoveDestination(Protocol):
    """Stores one sender's messages. It refuses what is sent under an earlier claim."""

    is_fenced: bool  # Whether a later claim is known to have replaced this one.

    def target_for(self, first_number: int, count: int) -> RouteTarget:
        """Where to publish the messages with these numbers."""

    async def count_stored(self, first_number: int, count: int) -> int:
        """How many of the first of these it has. Whatever was published before counts."""

    def forget_below(self, number: int) -> None:
        """The source has committed the end of these messages."""


async def claim(queue: QueueHandle, sender: str) -> MoveDestination:
    if isinstance(queue, StreamHandle):
        claimed = await queue.call(stream_operations.ClaimProducerName(sender))
        return _StreamDestination(queue, sender, claimed.value)
    assert isinstance(queue, FifoQueueHandle)
    destination = _QueueDestination(queue, sender)
    destination.writer = await TransferWriter.claim(queue, sender, destination.on_ended)
    return destination


class _QueueDestination:
    """Stores the messages in a classic or quorum queue, as a shovel does."""

    writer: TransferWriter

    def __init__(self, queue: FifoQueueHandle, sender: str) -> None:
        self._queue, self._sender, self.is_fenced = queue, sender, False

    def on_ended(self, _: object) -> None:
        self.is_fenced = True

    def target_for(self, first_number: int, count: int) -> RouteTarget:
        self.writer.expect([(first_number, count, True)])
        return self.writer

    async def count_stored(self, first_number: int, count: int) -> int:
        question = queue_operations.CountTransferred(self._sender, first_number, count)
        answer: queue_operations.NumberResult = await self._queue.call(question)
        return answer.value

    def forget_below(self, number: int) -> None:
        self.writer.forget([(0, number)])


class _StreamDestination:
    """Appends the messages to a stream as a named producer, whose ids are their numbers."""

    def __init__(self, stream: StreamHandle, sender: str, claim: int) -> None:
        self.record, self.is_fenced = stream.record, False
        self._stream, self._sender, self._claim = stream, sender, claim
        self._numbers = range(0)

    def target_for(self, first_number: int, count: int) -> RouteTarget:
        self._numbers = range(first_number, first_number + count)
        return self

    def publish(
        self,
        messages: list[Message],
        size_bytes: int,
        metadata: MessageMetadata,
        receipt: PublishReceipt,
    ) -> None:
        def on_result(result: Any) -> None:
            self.is_fenced |= result is not None
            receipt.resolve(receipt.count if result is None else 0)

        ids = b"".join([number.to_bytes(ID_BYTES) for number in self._numbers])
        batch = batch_of(messages, self._stream.key_header)
        append = stream_operations.AppendDeduplicated(batch, self._sender, self._claim, ids)
        self._stream.append(append, on_result, size_bytes)

    async def count_stored(self, first_number: int, count: int) -> int:
        question = stream_operations.QuerySequence(self._sender)
        answer: stream_operations.NumberResult = await self._stream.call(question)
        return max(0, min(count, (answer.value or 0) + 1 - first_number))

    def forget_below(self, number: int) -> None:
        """Do nothing, since a stream keeps only the highest number."""
