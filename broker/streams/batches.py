"""AMQP 0-9-1 messages into batches, and out of them with their offsets."""

import struct
from collections.abc import Sequence
from contextlib import suppress
from hashlib import blake2b

from msgspec import msgpack

from broker.amqp.errors import AmqpError
from broker.amqp.fields import Table, canonical
from broker.amqp.message import Message
from broker.amqp.primitives import short_string
from broker.amqp.properties import edit_headers, read_headers
from broker.queues.operations import AMQP_0_9_1
from broker.streams.operations import Batch, pack_sizes
from broker.streams.scan import Chunk

OFFSET_HEADER = "x-stream-offset"
MESSAGE_OVERHEAD_BYTES = 12  # The framing of its three parts, and its size.
KEY_BYTES = 16
KEY_OVERHEAD_BYTES = KEY_BYTES + 2

_OFFSET_NAME = short_string(OFFSET_HEADER)
_OFFSET_FIELD = _OFFSET_NAME + b"l"
_pack_offset = struct.Struct(">q").pack
_decode = msgpack.Decoder(list[Message]).decode


def batch_of(messages: list[Message], key_header: str | None) -> Batch:
    keys = [] if key_header is None else [_key(each[1], key_header) for each in messages]
    overhead_bytes = MESSAGE_OVERHEAD_BYTES + (KEY_OVERHEAD_BYTES if keys else 0)
    sizes = [len(a) + len(p) + len(b) + overhead_bytes for a, p, b in messages]
    return Batch(AMQP_0_9_1, memoryview(msgpack.encode(messages)), pack_sizes(sizes), keys)


def _key(properties: bytes, header: str) -> bytes:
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


def messages_of(chunk: Chunk) -> list[Message]:
    return _decode(chunk.batch.payload)[chunk.start : chunk.stop]


def thin(batch: Batch, kept: Sequence[int]) -> Batch:
    """A batch of only the messages at those positions."""
    messages, sizes = _decode(batch.payload), batch.unpack_sizes()
    return Batch(
        batch.wire_format,
        memoryview(msgpack.encode([messages[at] for at in kept])),
        pack_sizes([sizes[at] for at in kept]),
        [batch.keys[at] for at in kept],
    )


def with_offsets(messages: list[Message], offsets: list[int], base: int) -> list[Message]:
    """Add the offset as the first header, with no decoding.

    Messages have few distinct beginnings up to the size of their headers, and none is a prefix
    of another, so each is rebuilt once.
    """
    stamped = []
    heads: dict[bytes, bytes] = {}
    at = 0
    for (address, properties, body), offset in zip(messages, offsets, strict=True):
        if 0x0F in properties and _OFFSET_NAME in properties:  # The first test is far cheaper.
            properties = _without_offset(properties)
        head = heads.get(properties[:at])
        if head is None:
            start, head = _open_headers(properties)
            heads[start], at = head, len(start)
        stamped.append((address, head + _pack_offset(base + offset) + properties[at:], body))
    return stamped


def _without_offset(properties: bytes) -> bytes:
    """A message from another stream brings its offset there."""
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
