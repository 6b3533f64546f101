"""Packs messages into a stream's batches, and unpacks them as AMQP 0-9-1 messages with offsets."""

import struct
import zlib
from collections.abc import Iterable, Iterator, Sequence
from contextlib import suppress
from hashlib import blake2b
from typing import TypeVar

from broker.formats import stream_entries
from broker.formats.convert import (
    CONVERTED_BYTES,
    CONVERTED_MESSAGES,
    as_amqp091,
    as_plain,
    pack_amqp091,
)
from broker.formats.primitives import short_string
from broker.formats.properties import edit_headers, read_headers
from broker.formats.stream_entries import SUB_BATCH_FLAG
from broker.formats.tables import Table, canonical
from broker.model.errors import BrokerError
from broker.model.message import Message, MessageFormat
from broker.queues.shared_messages import payload_of
from broker.queues.stream.operations import Batch, pack_sizes
from broker.queues.stream.scan import Chunk

OFFSET_HEADER, TIME_HEADER = "x-stream-offset", "x-stream-time-ms"
MESSAGE_OVERHEAD_BYTES = 12  # The framing of its three parts, and its size.
KEY_BYTES = 16
KEY_OVERHEAD_BYTES = KEY_BYTES + 2

T = TypeVar("T")

_OFFSET_NAME = short_string(OFFSET_HEADER)
_OFFSET_FIELD = _OFFSET_NAME + b"l"
_pack_offset = struct.Struct(">q").pack


def batch_of(messages: list[Message], key_header: str | None) -> Batch:
    keys = [] if key_header is None else [key_of(each[1], key_header) for each in messages]
    overhead_bytes = MESSAGE_OVERHEAD_BYTES + (KEY_OVERHEAD_BYTES if keys else 0)
    sizes = [len(a) + len(p) + len(b) + overhead_bytes for a, p, b in messages]
    return Batch(MessageFormat.AMQP_0_9_1, payload_of(messages), pack_sizes(sizes), keys)


def entry_batch(
    parts: Sequence[bytes | memoryview],
    sizes: Sequence[int],
    keys: list[bytes],
    filter_values: list[bytes],
) -> Batch:
    """Build a batch of stream protocol entries. The other lists have an item for each message."""
    payload = memoryview(b"".join(parts))
    extras = len(parts), zlib.crc32(payload), filter_values
    return Batch(MessageFormat.STREAM_ENTRIES, payload, pack_sizes(sizes), keys, *extras)


def key_of(properties: bytes, header: str) -> bytes:
    value = headers_of(properties).get(header)
    if value is None:
        return b""
    return blake2b(canonical({"": value}), digest_size=KEY_BYTES).digest()


def headers_of(properties: bytes) -> Table:
    """Headers that cannot be read count as none."""
    try:
        return read_headers(as_plain(properties))
    except BrokerError:
        return {}


def messages_of(chunk: Chunk, stream: str = "", keeps_amqp10: bool = False) -> list[Message]:
    """A message from the stream protocol has the stream's name for its routing key."""
    batch, part = chunk.batch, slice(chunk.start, chunk.stop)
    return as_amqp091(
        batch.wire_format, batch.payload, part, batch.filter_values, stream, keeps_amqp10
    )


def split_for_conversion(chunks: Iterable[Chunk], wire_format: int) -> Iterator[Chunk]:
    """Cut chunks that need converting to `wire_format` into pieces that each convert quickly.

    A piece has a batch of its own, so converting it looks at no other messages.
    """
    for chunk in chunks:
        if chunk.batch.wire_format == wire_format:
            yield chunk
        elif chunk.batch.wire_format == MessageFormat.STREAM_ENTRIES:
            yield from _split_entries(chunk)
        elif chunk.batch.count <= CONVERTED_MESSAGES:
            yield chunk
        else:
            yield from _split_messages(chunk)


def message_lists(chunks: Iterable[Chunk], stream: str) -> Iterator[list[Message]]:
    """Decode a few messages at a time, unpacking sub-batches outside the memory budget."""
    for piece in split_for_conversion(chunks, MessageFormat.AMQP_0_9_1):
        if not is_sub_batch(piece):
            yield messages_of(piece, stream)
            continue
        unpacked, start = stream_entries.Unpacked(piece.batch.payload), piece.start
        while start < piece.stop:
            count = min(CONVERTED_MESSAGES, piece.stop - start)
            stop = unpacked.stop_within(start, count, CONVERTED_BYTES)
            yield messages_of(_piece(piece, start, stop, unpacked.entries(start, stop)), stream)
            start = stop


def is_sub_batch(piece: Chunk) -> bool:
    batch = piece.batch
    return batch.wire_format == MessageFormat.STREAM_ENTRIES and batch.payload[0] >= SUB_BATCH_FLAG


def _split_entries(chunk: Chunk) -> Iterator[Chunk]:
    """Each sub-batch is a piece by itself."""
    run: list[memoryview] = []
    first = run_bytes = 0
    for position, count, entry in stream_entries.walk(chunk.batch.payload, chunk.start, chunk.stop):
        is_plain = entry[0] < SUB_BATCH_FLAG
        run_bytes += len(entry)
        if run and (not is_plain or len(run) == CONVERTED_MESSAGES or run_bytes > CONVERTED_BYTES):
            yield _piece(chunk, first, position, _joined(run))
            run = []
        if not is_plain:
            yield _piece(chunk, position, position + count, entry)
            continue
        if not run:
            first, run_bytes = position, len(entry)
        run.append(entry)
    if run:
        yield _piece(chunk, first, first + len(run), _joined(run))


def _joined(entries: list[memoryview]) -> memoryview:
    return entries[0] if len(entries) == 1 else memoryview(b"".join(entries))


def _split_messages(chunk: Chunk) -> list[Chunk]:
    messages, pieces = as_amqp091(chunk.batch.wire_format, chunk.batch.payload), []
    for first in range(chunk.start, chunk.stop, CONVERTED_MESSAGES):
        stop = min(first + CONVERTED_MESSAGES, chunk.stop)
        pieces.append(_piece(chunk, first, stop, pack_amqp091(messages[first:stop])))
    return pieces


def _piece(chunk: Chunk, first: int, stop: int, payload: memoryview) -> Chunk:
    """`payload` holds the messages at those positions."""
    whole, sparse = chunk.batch, chunk.sparse_offsets
    sizes, values = whole.sizes[4 * first : 4 * stop], whole.filter_values[first:stop]
    return Chunk(
        Batch(whole.wire_format, payload, sizes, filter_values=values),
        chunk.time_ms,
        max(chunk.start, first) - first,
        min(chunk.stop, stop) - first,
        chunk.first_offset + first,
        sparse and sparse[first:stop],
    )


def keep_only(batch: Batch, kept: Sequence[int]) -> Batch:
    """A batch of only the messages at those positions. A compacted stream has no sub-batches."""

    def pick(items: Sequence[T]) -> list[T]:
        return [items[at] for at in kept] if items else []

    sizes, keys = pick(batch.unpack_sizes()), pick(batch.keys)
    if batch.wire_format == MessageFormat.STREAM_ENTRIES:
        parts = [entry for _, _, entry in stream_entries.walk(batch.payload, 0, batch.count)]
        return entry_batch(pick(parts), sizes, keys, pick(batch.filter_values))
    payload = pack_amqp091(pick(as_amqp091(batch.wire_format, batch.payload)))
    return Batch(MessageFormat.AMQP_0_9_1, payload, pack_sizes(sizes), keys)


def with_offsets(messages: list[Message], offsets: list[int], base: int) -> list[Message]:
    """Add the offset as the first header, with no decoding.

    The bytes before the first header take few distinct values in a batch, and none is a prefix of
    another, so each distinct value is rebuilt only once.
    """
    if _OFFSET_NAME in b"".join([properties for _, properties, _ in messages]):
        messages = [(to, _without_offset(properties), body) for to, properties, body in messages]
    stamped = []
    heads: dict[bytes, bytes] = {}
    at = 0
    for (address, properties, body), offset in zip(messages, offsets, strict=True):
        head = heads.get(properties[:at])
        if head is None:
            start, head = _open_headers(properties)
            heads[start], at = head, len(start)
        stamped.append((address, head + _pack_offset(base + offset) + properties[at:], body))
    return stamped


def with_times(messages: list[Message], times_ms: list[int]) -> list[Message]:
    return [
        (address, _edited(properties, {TIME_HEADER: time_ms}), body)
        for (address, properties, body), time_ms in zip(messages, times_ms, strict=True)
    ]


def without_position(properties: bytes) -> bytes:
    """Remove the headers that a message got when it was delivered from a stream."""
    return _edited(properties, {}, OFFSET_HEADER, TIME_HEADER)


def _without_offset(properties: bytes) -> bytes:
    """Remove the offset header that a message from another stream still has."""
    return _edited(properties, {}, OFFSET_HEADER) if _OFFSET_NAME in properties else properties


def _edited(properties: bytes, added: Table, *removed: str) -> bytes:
    with suppress(BrokerError):  # Headers that cannot be read go out as they came in.
        return edit_headers(properties, added, removed)
    return properties


def _open_headers(properties: bytes) -> tuple[bytes, bytes]:
    """The bytes before the first header, and what replaces them up to the offset's value."""
    flags, at = properties[0], 2
    if flags & 0x80:  # content_type
        at += 1 + properties[at]
    if flags & 0x40:  # content_encoding
        at += 1 + properties[at]
    end = at + 4 if flags & 0x20 else at
    table_bytes = int.from_bytes(properties[at:end]) + len(_OFFSET_FIELD) + 8
    head = (flags | 0x20).to_bytes() + properties[1:at] + table_bytes.to_bytes(4) + _OFFSET_FIELD
    return properties[:end], head
