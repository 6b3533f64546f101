"""The two ways to read a stream of the old cluster: by the stream protocol, and over AMQP 0-9-1."""

from collections.abc import AsyncIterator, Awaitable, Callable, Iterator
from contextlib import AsyncExitStack, asynccontextmanager
from functools import partial
from typing import NamedTuple, Protocol

import trio
from msgspec import msgpack
from xxhash import xxh3_128_digest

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
from broker.model.message import Message, MessageFormat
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


class Fingerprint(NamedTuple):
    """Tells one message from that which another stream of the same name has at its offset."""

    offset: int
    is_from_chunk: bool  # The two protocols give a message in different encodings.
    digest: bytes


class Copied(NamedTuple):
    """Holds messages with consecutive offsets, their number, and the fingerprint of the last."""

    batch: StreamBatch
    messages: int
    last: Fingerprint

    @property
    def end(self) -> int:
        return self.batch.offset + self.messages


Store = Callable[[list[Copied]], Awaitable[None]]


class StreamSource(Protocol):
    """Reads one stream. Its methods raise RemoteError."""

    async def find_end(self) -> StreamEnd | None:
        """None if it is empty."""

    async def first_from(self, offset: int) -> Fingerprint:
        """Of the first message at or after that offset. Raises if there is none."""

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

    async def first_from(self, offset: int) -> Fingerprint:
        if (end := await self.find_end()) is None or end.offset <= offset:
            raise declared_anew(f"it ends before offset {offset}")
        async with self._subscription(offset, 1) as connection:
            while True:
                chunk = await connection.next_chunk()
                for position, _, entry in _entries_from(chunk, offset):
                    return _entry_fingerprint(chunk, position, entry)

    async def read(self, start: int, end: int, store: Store) -> None:
        if end <= start:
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


def declared_anew(sign: str) -> RemoteError:
    return RemoteError(
        f"{sign}, so it seems to have been deleted and declared anew since it was copied; "
        "to copy the new stream, delete the one in Leveret and run this again"
    )


def _entries_from(chunk: WireChunk, offset: int) -> Iterator[tuple[int, int, memoryview]]:
    return stream_entries.walk(memoryview(chunk.data), offset - chunk.first_offset, chunk.messages)


def _entry_fingerprint(chunk: WireChunk, position: int, entry: memoryview) -> Fingerprint:
    digest = xxh3_128_digest(msgpack.encode((chunk.time_ms, entry)))
    return Fingerprint(chunk.first_offset + position, True, digest)


def _is_full(items: int, size_bytes: int) -> bool:
    return items >= MAX_ITEMS or size_bytes >= TRANSFER_BYTES


def _parts_of(chunk: WireChunk, start: int) -> Iterator[Copied]:
    """Cut a chunk's entries from offset `start` on into batches that a node takes quickly."""
    publish, first = Publish(0, [], [], [], [], 0), chunk.first_offset
    messages = size_bytes = 0
    for position, count, entry in _entries_from(chunk, start):
        publish.entries.append(entry_bytes := bytes(entry))
        publish.counts.append(count)
        publish.filter_values.append(_filter_value_of(entry_bytes))
        messages, size_bytes = messages + count, size_bytes + len(entry)
        if position + count == chunk.messages or _is_full(messages, size_bytes):
            batch = batch_of(publish, is_named=False, keys=[])
            offset = first + position + count - batch.count
            saved = StreamBatch(offset, chunk.time_ms, batch.wire_format, bytes(batch.payload))
            saved.sizes, saved.filter_values = batch.sizes, batch.filter_values
            yield Copied(saved, batch.count, _entry_fingerprint(chunk, position, entry))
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
        if not (messages := await self._sample("last", SAMPLED_MESSAGES, QueueReader.until_empty)):
            return None
        size_bytes = sum(sum(map(len, each)) for each in messages)
        return StreamEnd(positions_of(messages[:1])[0][0] + 1, size_bytes // len(messages))

    async def first_from(self, offset: int) -> Fingerprint:
        async def until_stalled(reader: QueueReader) -> None:
            while True:
                await trio.sleep(POLL_S)
                reader.require_progress(
                    declared_anew(f"it does not deliver offset {offset}").detail
                )

        messages = (await self._sample(offset, 1, until_stalled))[:1]
        [run] = runs_of(*positions_of(messages), messages, offset)
        return _copied(run).last

    async def _sample(
        self, start: str | int, count: int, watcher: Callable[[QueueReader], Awaitable[None]]
    ) -> list[Message]:
        """The first few deliveries, or none if the watcher returns before they come."""
        sample: list[Message] = []

        async def keep(batch: list[Received]) -> None:
            sample.extend(message for message, _ in batch)
            reader.finish()

        context = self._context
        connection = await context.connections.to(self._stream)
        async with open_reader(connection, self._stream.name, keep) as reader:
            tag = context.old.client_name
            await reader.consume(tag, count, self._arguments(start), partial(watcher, reader))
        return sample

    def _arguments(self, start: str | int) -> Table:
        return {OFFSET: start, TIMES: True} if self._context.old.is_leveret else {OFFSET: start}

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
        arguments = self._arguments(start - 1 if start else "first")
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
    digest = xxh3_128_digest(msgpack.encode((run.time_ms, run.messages[-1])))
    count = len(run.messages)
    return Copied(batch, count, Fingerprint(run.offset + count - 1, False, digest))
