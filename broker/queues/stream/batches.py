"""Packs messages into a stream's batches, and unpacks them as AMQP 0-9-1 messages with offsets."""

import struct
import zlib
from collections.abc import Sequence
from contextlib import suppress
from hashlib import blake2b
from typing import TypeVar

from broker.formats import stream_entries
from broker.formats.convert import CONVERTED_PER_TURN, as_amqp091, pack_amqp091
from broker.formats.primitives import short_string
from broker.formats.properties import edit_headers, read_headers
from broker.formats.tables import Table, canonical
from broker.model.errors import BrokerError
from broker.model.message import Message, MessageFormat
from broker.queues.shared_messages import payload_of
from broker.queues.stream.operations import Batch, pack_sizes
from broker.queues.stream.scan import Chunk

OFFSET_HEADER = "x-stream-offset"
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
        return read_headers(properties)
    except BrokerError:
        return {}


def messages_of(chunk: Chunk, stream: str = "") -> list[Message]:
    """A message from the stream protocol has the stream's name for its routing key."""
    batch, part = chunk.batch, slice(chunk.start, chunk.stop)
    return as_amqp091(batch.wire_format, batch.payload, part, batch.filter_values, stream)


def split_for_conversion(chunks: list[Chunk], wire_format: int) -> list[Chunk]:
    """Split chunks that need converting to `wire_format`, so that none stalls the node."""
    return [
        piece
        for chunk in chunks
        for piece in (
            [chunk] if chunk.batch.wire_format == wire_format else chunk.pieces(CONVERTED_PER_TURN)
        )
    ]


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


def _without_offset(properties: bytes) -> bytes:
    """Remove the offset header that a message from another stream still has."""
    if _OFFSET_NAME in properties:
        with suppress(BrokerError):  # Headers that cannot be read go out as they came in.
            return edit_headers(properties, remove=[OFFSET_HEADER])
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
