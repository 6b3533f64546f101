"""Reads a stream as AMQP 0-9-1 messages, whichever protocol they were published in."""

from bisect import bisect_right
from collections.abc import Sequence
from functools import partial
from itertools import accumulate
from typing import NamedTuple

import trio

from broker.catalog.records import QueueRecord
from broker.formats.convert import CONVERTED_BYTES, CONVERTED_MESSAGES, as_amqp091
from broker.formats.stream_entries import Unpacked, unpacked_bytes
from broker.model.errors import MemoryLimitError
from broker.model.message import LARGEST_MESSAGE_RULE, Message, MessageFormat
from broker.queues.stream.batches import is_sub_batch, messages_of
from broker.queues.stream.operations import Position
from broker.queues.stream.reader import FIRST_PAGE_BYTES, StreamReader, first_chunk
from broker.queues.stream.replicas import StreamReplicas
from broker.queues.stream.scan import PAGE_BYTES, Chunk
from broker.queues.stream.sub_batches import LARGE_BYTES, LargeSubBatch, SubBatchCache
from raft.scheduler import Job

MESSAGES_PER_TURN = 2048
MESSAGE_COST_BYTES = 200  # Its objects while it waits, and its frames when it is sent.
READ_TIMEOUT_S = 5


class _OpenSubBatch(NamedTuple):
    """The large sub-batch that a reader is in, which it can go on reading without a page."""

    shared: LargeSubBatch
    offsets: range
    filter_value: bytes


def cost_of(message: Message) -> int:
    return len(message[0]) + len(message[1]) + len(message[2]) + MESSAGE_COST_BYTES


class StreamMessageReader:
    """Decodes a stream's next messages for one reader, and gives them up when memory is short."""

    def __init__(
        self,
        replicas: StreamReplicas,
        sub_batches: SubBatchCache,
        stream: QueueRecord,
        position: Position,
        on_ready: Job,
    ) -> None:
        self._replicas, self._sub_batches, self._stream = replicas, sub_batches, stream
        self._on_ready, self._index = on_ready, position.index
        self._chunks = StreamReader(
            replicas, stream.group, position, MessageFormat.AMQP_0_9_1, on_ready, self._trim
        )
        self.keeps_amqp10 = False  # Whether stream clients' messages are read without conversion.
        self._sub_batch: _OpenSubBatch | None = None
        self._messages: list[Message] = []
        self._offsets: list[int] = []
        self._taken = 0  # So many of them were delivered or skipped.
        self._size_bytes = 0  # Of them all.
        self._times_ms: dict[int, int] = {}  # Of their chunks, by first offset.
        # This doubles with each fill, and is reset when the pool trims this reader.
        self._wanted_bytes = FIRST_PAGE_BYTES

    @property
    def next_offset(self) -> int:
        return self._offsets[self._taken] if self._offsets else self._chunks.next_offset

    def fill(self) -> Message | None:
        """Return the next message. If there is none, `on_ready` is called when to ask again.

        Raises MemoryLimitError at a message that is too large for this node.
        """
        if not self._offsets:
            is_over = self._replicas.scheduler.turn.is_over
            while self._decode_more() and not is_over():
                has_enough = self._size_bytes >= self._wanted_bytes
                if has_enough or len(self._offsets) >= MESSAGES_PER_TURN:
                    break
            self._wanted_bytes = min(PAGE_BYTES, 2 * self._wanted_bytes)
        return self._messages[self._taken] if self._offsets else None

    def peek(self, count: int, max_bytes: int) -> tuple[list[Message], list[int]]:
        """The next decoded messages within both limits, but at least one, and their offsets."""
        start = self._taken
        messages = self._messages[start : start + count]
        if self._size_bytes > max_bytes:
            del messages[max(1, _count_within(messages, max_bytes)) :]
        return messages, self._offsets[start : start + len(messages)]

    def times_of(self, offsets: list[int]) -> list[int]:
        """When messages that were decoded since the last `fill` were stored."""
        starts = sorted(self._times_ms)
        return [self._times_ms[starts[bisect_right(starts, offset) - 1]] for offset in offsets]

    def skip(self, count: int) -> None:
        self._taken += count
        if self._taken == len(self._offsets):
            self._messages, self._offsets, self._taken, self._size_bytes = [], [], 0, 0

    def keep(self) -> None:
        """Charge the decoded messages to the read-ahead pool. Call this before other jobs run."""
        self._chunks.keep(self._size_bytes)

    def close(self) -> None:
        self._trim(0)
        self._chunks.close()
        if self._sub_batch:
            self._sub_batch.shared.waiting.pop(self._on_ready, None)

    def _trim(self, max_bytes: int) -> int:
        start, self._wanted_bytes = self._taken, FIRST_PAGE_BYTES
        candidates = self._messages[start : start + max_bytes // MESSAGE_COST_BYTES]
        stop = start + _count_within(candidates, max_bytes)
        if stop < len(self._offsets):
            self._chunks.move_to(self._offsets[stop])
        self._messages, self._offsets = self._messages[start:stop], self._offsets[start:stop]
        self._taken, self._size_bytes = 0, sum(map(cost_of, self._messages))
        return self._size_bytes

    # Decoding

    def _decode_more(self) -> bool:
        """Decode more messages, and return whether there were any.

        A reader reads a new page, or waits for one, only when it has no decoded messages left.
        """
        chunks, large = self._chunks, self._sub_batch
        if large and chunks.next_offset in large.offsets and not large.shared.has_ended:
            return self._decode_large(large)
        self._sub_batch = None
        if not self._offsets:
            chunks.fill()
        if (chunk := chunks.head) is None:
            return False
        if not self._offsets:
            self._times_ms.clear()
        self._times_ms[chunk.offsets[0]] = chunk.time_ms
        if is_sub_batch(chunk):
            return self._decode_sub_batch(chunk)
        messages = messages_of(chunk, self._stream.name, self.keeps_amqp10)
        if chunk.batch.wire_format == MessageFormat.AMQP_0_9_1:
            size_bytes = len(chunk.batch.payload) + MESSAGE_COST_BYTES * len(messages)
        else:
            size_bytes = sum(map(cost_of, messages))
        self._add(messages, chunk.offsets, size_bytes)
        chunks.advance()
        return True

    def _add(self, messages: list[Message], offsets: Sequence[int], size_bytes: int) -> None:
        self._messages += messages
        self._offsets += offsets
        self._size_bytes += size_bytes

    def _decode_sub_batch(self, chunk: Chunk) -> bool:
        entry, group = chunk.batch.payload, self._stream.group
        offsets = range(chunk.first_offset, chunk.first_offset + chunk.stop)
        key, filter_value = (group, offsets.start), b"".join(chunk.batch.filter_values[:1])
        if (size_bytes := unpacked_bytes(entry)) <= LARGE_BYTES:
            unpacked = self._sub_batches.small(key, entry)
            chunk.start += self._convert(unpacked, offsets, filter_value)
            if chunk.start == chunk.stop:
                self._chunks.advance()
            return True
        if self._offsets:
            return False
        read = partial(_read_sub_batch, self._replicas, group, offsets, self._index)
        shared = self._sub_batches.large(key, size_bytes, read)
        self._sub_batch = _OpenSubBatch(shared, offsets, filter_value)
        self._chunks.move_to(chunk.offsets[0])
        return self._decode_large(self._sub_batch)

    def _decode_large(self, large: _OpenSubBatch) -> bool:
        if (unpacked := large.shared.use(self._on_ready)) is None:
            return False
        offset = self._chunks.next_offset
        count = self._convert(unpacked, large.offsets, large.filter_value)
        self._chunks.move_to(offset + count)
        return count > 0

    def _convert(self, unpacked: Unpacked, offsets: range, filter_value: bytes) -> int:
        """Decode the next few messages of a sub-batch, and return how many."""
        start = self._chunks.next_offset - offsets.start
        stop = unpacked.stop_within(start, CONVERTED_MESSAGES, CONVERTED_BYTES)
        entries, limit_bytes = (
            unpacked.entries(start, stop),
            self._sub_batches.largest_message_bytes,
        )
        if len(entries) > limit_bytes:
            if self._offsets:
                return 0
            raise MemoryLimitError(
                f"a compressed message in {self._stream} unpacks to {len(entries)} bytes, and the "
                f"limit is {limit_bytes}, {LARGEST_MESSAGE_RULE}"
            )
        values, name = [filter_value] * (stop - start), self._stream.name
        messages = as_amqp091(
            MessageFormat.STREAM_ENTRIES, entries, slice(None), values, name, self.keeps_amqp10
        )
        self._add(messages, offsets[start:stop], sum(map(cost_of, messages)))
        return stop - start


def _count_within(messages: list[Message], max_bytes: int) -> int:
    return bisect_right(list(accumulate(map(cost_of, messages))), max_bytes)


async def _read_sub_batch(
    replicas: StreamReplicas, group: int, offsets: range, index: int
) -> memoryview | None:
    """None if retention has removed it, or no replica answers in time."""
    with trio.move_on_after(READ_TIMEOUT_S):
        last = Position(offsets[-1], 0, index)
        chunk = await first_chunk(replicas, group, last, offsets.stop, MessageFormat.AMQP_0_9_1)
        if chunk and chunk.first_offset == offsets.start:
            return chunk.batch.payload
    return None
