"""Messages into batches, and out of them as AMQP 0-9-1 has them, with their offsets."""

import struct
import zlib
from collections.abc import Sequence
from contextlib import suppress
from hashlib import blake2b
from typing import TypeVar

from msgspec import msgpack

from broker.amqp.errors import AmqpError
from broker.amqp.fields import Table, canonical
from broker.amqp.message import Message
from broker.amqp.primitives import short_string
from broker.amqp.properties import edit_headers, read_headers
from broker.queues.operations import AMQP_0_9_1
from broker.streams import entries
from broker.streams.crossing import FromAmqp10
from broker.streams.operations import STREAM_ENTRIES, Batch, pack_sizes
from broker.streams.scan import Chunk

OFFSET_HEADER = "x-stream-offset"
MESSAGE_OVERHEAD_BYTES = 12  # The framing of its three parts, and its size.
CROSSING_MESSAGES = 1024  # So many are converted to the other protocol in one turn.
KEY_BYTES = 16
KEY_OVERHEAD_BYTES = KEY_BYTES + 2

T = TypeVar("T")

_OFFSET_NAME = short_string(OFFSET_HEADER)
_OFFSET_FIELD = _OFFSET_NAME + b"l"
_pack_offset = struct.Struct(">q").pack
_decode = msgpack.Decoder(list[Message]).decode


def batch_of(messages: list[Message], key_header: str | None) -> Batch:
    keys = [] if key_header is None else [key_of(each[1], key_header) for each in messages]
    overhead_bytes = MESSAGE_OVERHEAD_BYTES + (KEY_OVERHEAD_BYTES if keys else 0)
    sizes = [len(a) + len(p) + len(b) + overhead_bytes for a, p, b in messages]
    return Batch(AMQP_0_9_1, memoryview(msgpack.encode(messages)), pack_sizes(sizes), keys)


def entry_batch(
    parts: Sequence[bytes | memoryview],
    sizes: Sequence[int],
    keys: list[bytes],
    filter_values: list[bytes],
) -> Batch:
    """Of the stream protocol's entries. The other arguments have an item for each message."""
    payload = memoryview(b"".join(parts))
    extras = len(parts), zlib.crc32(payload), filter_values
    return Batch(STREAM_ENTRIES, payload, pack_sizes(sizes), keys, *extras)


def key_of(properties: bytes, header: str) -> bytes:
    value = headers_of(properties).get(header)
    if value is None:
        return b""
    return blake2b(canonical({"": value}), digest_size=KEY_BYTES).digest()


def headers_of(properties: bytes) -> Table:
    """Headers that cannot be read count as none."""
    try:
        return read_headers(properties)
    except AmqpError:
        return {}


def messages_of(chunk: Chunk, stream: str = "") -> list[Message]:
    """A message from the stream protocol has the stream's name for its routing key."""
    batch, start, stop = chunk.batch, chunk.start, chunk.stop
    if batch.wire_format == AMQP_0_9_1:
        return _decode(batch.payload)[start:stop]
    encoded = [
        message
        for position, _, entry in entries.walk(batch.payload, start, stop)
        for message in entries.unpack(entry)[max(0, start - position) : stop - position]
    ]
    filter_values = batch.filter_values[start:stop] or [b""] * len(encoded)
    return list(map(FromAmqp10(stream), encoded, filter_values))


def in_pieces(chunks: list[Chunk], wire_format: int) -> list[Chunk]:
    """Cuts those in another format, so that converting one does not hold the node up."""
    return [
        piece
        for chunk in chunks
        for piece in (
            [chunk] if chunk.batch.wire_format == wire_format else chunk.pieces(CROSSING_MESSAGES)
        )
    ]


def thin(batch: Batch, kept: Sequence[int]) -> Batch:
    """A batch of only the messages at those positions. A compacted stream has no sub-batches."""

    def pick(items: Sequence[T]) -> list[T]:
        return [items[at] for at in kept] if items else []

    sizes, keys = pick(batch.unpack_sizes()), pick(batch.keys)
    if batch.wire_format == STREAM_ENTRIES:
        parts = [entry for _, _, entry in entries.walk(batch.payload, 0, batch.count)]
        return entry_batch(pick(parts), sizes, keys, pick(batch.filter_values))
    payload = memoryview(msgpack.encode(pick(_decode(batch.payload))))
    return Batch(AMQP_0_9_1, payload, pack_sizes(sizes), keys)


def with_offsets(messages: list[Message], offsets: list[int], base: int) -> list[Message]:
    """Add the offset as the first header, with no decoding.

    Messages have few distinct beginnings up to the size of their headers, and none is a prefix
    of another, so each is rebuilt once.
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
    """A message from another stream brings its offset there."""
    if _OFFSET_NAME in properties:
        with suppress(AmqpError):  # Headers that cannot be read go out as they came in.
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
