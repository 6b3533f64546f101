"""Gives a consumer stored messages in its own format. No other module converts between formats.

A batch is stored as it arrived, with a `MessageFormat`. Reading it in that format converts nothing.
"""

import sys
from collections.abc import Iterator, Sequence

from msgspec import msgpack

from broker.formats import stream_entries
from broker.formats.amqp10_mapping import FromAmqp10, ToAmqp10
from broker.model.message import Message, MessageFormat

# Callers convert at most so much, or one larger message, before they let other work run.
CONVERTED_MESSAGES = 256
CONVERTED_BYTES = 64 << 10

_decode_amqp091 = msgpack.Decoder(list[Message]).decode


def pack_amqp091(messages: list[Message]) -> memoryview:
    """The stored form of a batch of AMQP 0-9-1 messages."""
    return memoryview(msgpack.encode(messages))


def as_amqp091(
    stored_as: int,
    payload: memoryview,
    part: slice = slice(None),
    filter_values: Sequence[bytes] = (),
    routing_key: str = "",
) -> list[Message]:
    """Decode a batch. Messages from the stream protocol get `routing_key` as their default."""
    if stored_as == MessageFormat.AMQP_0_9_1:
        return _decode_amqp091(payload)[part]
    start, stop, _ = part.indices(sys.maxsize)
    encoded: list[bytes | memoryview] = []
    for position, _, entry in stream_entries.walk(payload, start, stop):
        if entry[0] < stream_entries.SUB_BATCH_FLAG:
            encoded.append(entry[stream_entries.SIZE_BYTES :])
        else:
            encoded += stream_entries.unpack(entry)[max(0, start - position) : stop - position]
    return list(map(FromAmqp10(routing_key), encoded, filter_values[part] or [b""] * len(encoded)))


def as_stream_entries(
    stored_as: int, payload: memoryview, start: int, stop: int
) -> Iterator[tuple[int, int, bytes | memoryview]]:
    """Yield the first position, message count and bytes of each entry in that range."""
    if stored_as == MessageFormat.STREAM_ENTRIES:
        return stream_entries.walk(payload, start, stop)
    encoded = map(ToAmqp10(), as_amqp091(stored_as, payload, slice(start, stop)))
    return ((at, 1, stream_entries.entry_of(each)) for at, each in enumerate(encoded, start))
