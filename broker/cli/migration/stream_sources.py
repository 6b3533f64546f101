"""The two ways to read a stream of the old cluster: by the stream protocol, and over AMQP 0-9-1."""

from collections.abc import AsyncIterator, Awaitable, Callable, Iterator
from contextlib import AsyncExitStack, asynccontextmanager
from typing import NamedTuple, Protocol

import trio
from msgspec import msgpack

from broker.bridges.errors import RemoteError
from broker.bridges.stream_positions import positions_of
from broker.cli.migration.mover import PREFETCH, MoverContext
from broker.cli.migration.old_cluster import OldQueue
from broker.cli.migration.reader import QueueReader, Received, open_reader
from broker.cli.migration.stream_connection import StreamConnection
from broker.formats import stream_entries
from broker.formats.backups import MAX_ITEMS, TRANSFER_BYTES, StreamBatch
from broker.formats.convert import as_amqp091
from broker.formats.primitives import to_bytes
from broker.formats.tables import Table
from broker.model.message import MessageFormat
from broker.protocols.stream.chunks import WireChunk
from broker.protocols.stream.publish_frames import Publish, batch_of
from broker.protocols.stream.wire import ResponseCode
from broker.queues.stream.consumer_arguments import OFFSET, TIMES
from broker.queues.stream.copies import CopiedRun, runs_of
from broker.queues.stream.filters import filter_values

CREDIT_CHUNKS = 1000
SAMPLED_MESSAGES = 20
POLL_S = 0.05
_FILTER_ANNOTATION = b"x-stream-filter-value"


class StreamEnd(NamedTuple):
    """Says how far a stream reaches at least, and how large its last messages are."""

    offset: int  # The one after its last known message.
    message_bytes: int


class Copied(NamedTuple):
    """Holds messages with consecutive offsets, and their number."""

    batch: StreamBatch
    messages: int

    @property
    def end(self) -> int:
        return self.batch.offset + self.messages


Store = Callable[[list[Copied]], Awaitable[None]]


class StreamSource(Protocol):
    """Reads one stream. Its methods raise RemoteError."""

    async def find_end(self) -> StreamEnd | None:
        """None if it is empty."""

    async def read(self, start: int, end: int, store: Store) -> None:
        """Store all from `start` to at least `end`, unless the run is stopping."""


class ChunkSource:
    """Reads a stream's entries byte for byte, with the times at which they were stored."""

    def __init__(self, stream: OldQueue, context: MoverContext) -> None:
        self._stream, self._context = stream, context

    async def find_end(self) -> StreamEnd | None:
        async with self._context.connections.for_streams(self._stream.vhost) as connection:
            if await connection.is_empty(self._stream.name):
                return None
        async with self._subscription(None, 1) as connection:
            chunk = await connection.next_chunk()
        return StreamEnd(chunk.first_offset + chunk.messages, len(chunk.data) // chunk.messages)

    async def read(self, start: int, end: int, store: Store) -> None:
        if end < start:
            raise RemoteError(f"it ends at offset {end}, before its copy; was it declared anew?")
        if end == start:
            return
        async with self._subscription(start, CREDIT_CHUNKS) as connection:
            pending, size_bytes, at = list[Copied](), 0, start
            while at < end and not self._context.stopping.is_set():
                for part in _parts_of(await connection.next_chunk(), at):
                    pending.append(part)
                    size_bytes += len(part.batch.payload) + len(part.batch.sizes)
                    if (at := part.end) >= end or _is_full(len(pending), size_bytes):
                        await store(pending)
                        pending, size_bytes = [], 0

    @asynccontextmanager
    async def _subscription(
        self, offset: int | None, credit: int
    ) -> AsyncIterator[StreamConnection]:
        """RabbitMQ serves a stream only from the nodes that have a replica."""
        connections, (vhost, name) = self._context.connections, self._stream.key
        async with AsyncExitStack() as stack:
            connection = await stack.enter_async_context(connections.for_streams(vhost))
            try:
                await connection.subscribe(name, offset, credit)
            except RemoteError as error:
                if error.code != ResponseCode.STREAM_NOT_AVAILABLE:
                    raise
                if not (nodes := await connection.nodes_of(name)):
                    raise
                connection = await stack.enter_async_context(connections.for_streams(vhost, nodes))
                await connection.subscribe(name, offset, credit)
            yield connection
            await connection.unsubscribe()


def _is_full(items: int, size_bytes: int) -> bool:
    return items >= MAX_ITEMS or size_bytes >= TRANSFER_BYTES


def _parts_of(chunk: WireChunk, start: int) -> Iterator[Copied]:
    """Cut a chunk's entries from offset `start` on into batches that a node takes quickly."""
    publish, first = Publish(0, [], [], [], [], 0), chunk.first_offset
    messages = size_bytes = 0
    entries = stream_entries.walk(memoryview(chunk.data), start - first, chunk.messages)
    for position, count, entry in entries:
        publish.entries.append(entry_bytes := bytes(entry))
        publish.counts.append(count)
        publish.filter_values.append(_filter_value_of(entry_bytes))
        messages, size_bytes = messages + count, size_bytes + len(entry)
        if position + count == chunk.messages or _is_full(messages, size_bytes):
            batch = batch_of(publish, is_named=False, keys=[])
            offset = first + position + count - batch.count
            saved = StreamBatch(offset, chunk.time_ms, batch.wire_format, bytes(batch.payload))
            saved.sizes, saved.filter_values = batch.sizes, batch.filter_values
            yield Copied(saved, batch.count)
            publish, messages, size_bytes = Publish(0, [], [], [], [], 0), 0, 0


def _filter_value_of(entry: bytes) -> bytes:
    """Only an AMQP client's value is in its message. RabbitMQ keeps just a hash of the others."""
    if _FILTER_ANNOTATION not in entry or entry[0] >= stream_entries.SUB_BATCH_FLAG:
        return b""
    [(_, properties, _)] = as_amqp091(MessageFormat.STREAM_ENTRIES, memoryview(entry))
    return to_bytes(next(iter(filter_values(properties)), ""))


class AmqpSource:
    """Reads a stream as an AMQP 0-9-1 consumer, from a broker without the stream protocol.

    AMQP does not tell where a stream ends, but only where its last chunk begins. So it reads to
    that offset, and on until the stream is quiet or has a newer chunk.
    """

    def __init__(self, stream: OldQueue, context: MoverContext) -> None:
        self._stream, self._context = stream, context
        self._read = 0  # The offset after the last delivery.

    async def find_end(self) -> StreamEnd | None:
        sample: list[Received] = []

        async def keep(batch: list[Received]) -> None:
            sample.extend(batch)
            reader.finish()

        context = self._context
        connection = await context.connections.to(self._stream)
        async with open_reader(connection, self._stream.name, keep) as reader:
            tag = context.old.client_name
            await reader.consume(tag, SAMPLED_MESSAGES, {OFFSET: "last"}, reader.until_empty)
        if not sample:
            return None
        messages = [message for message, _ in sample]
        size_bytes = sum(sum(map(len, each)) for each in messages)
        return StreamEnd(positions_of(messages[:1])[0][0] + 1, size_bytes // len(messages))

    async def read(self, start: int, end: int, store: Store) -> None:
        async def convert(batch: list[Received]) -> None:
            messages = [message for message, _ in batch]
            offsets, times_ms = positions_of(messages)
            self._read = offsets[-1] + 1
            new = slice(sum(offset < start for offset in offsets), None)
            if runs := runs_of(offsets[new], times_ms[new], messages[new], start):
                await store([*map(_copied, runs)])

        context, self._read = self._context, 0
        # Reading the copy's last message again shows that the stream is at least as long.
        arguments: Table = {OFFSET: start - 1 if start else "first"}
        if context.old.is_leveret:
            arguments[TIMES] = True
        connection = await context.connections.to(self._stream)
        async with open_reader(connection, self._stream.name, convert) as reader:
            watchers = context.stopping.wait, lambda: self._until_the_end(reader, start, end)
            await reader.consume(context.old.client_name, PREFETCH, arguments, *watchers)

    async def _until_the_end(self, reader: QueueReader, start: int, end: int) -> None:
        await self._until_read(reader, max(start, end))
        while not await reader.is_quiet():
            if (newer := await self.find_end()) and newer.offset > end:
                await self._until_read(reader, newer.offset)
                return

    async def _until_read(self, reader: QueueReader, end: int) -> None:
        while self._read < end:
            await trio.sleep(POLL_S)
            reader.require_progress(f"it does not deliver offset {end - 1}; was it declared anew?")


def _copied(run: CopiedRun) -> Copied:
    payload = msgpack.encode(run.messages)
    batch = StreamBatch(run.offset, run.time_ms, MessageFormat.AMQP_0_9_1, payload)
    return Copied(batch, len(run.messages))
