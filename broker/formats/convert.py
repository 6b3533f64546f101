"""Gives a consumer stored messages in its own format. No other module converts between formats.

A batch is stored as it arrived, with a `MessageFormat`. So is the native part of a message that
came by AMQP 1.0 or MQTT. Reading a message in its own format converts nothing.
"""

import sys
from collections.abc import Callable, Iterator, Sequence

from msgspec import msgpack

from broker.formats import mqtt_mapping, stream_entries
from broker.formats.amqp10_mapping import (
    EntryToNative,
    FromAmqp10,
    NativeToPlain,
    PlainToNative,
    ToAmqp10,
)
from broker.formats.properties import NATIVE_FLAG, split_native
from broker.model.message import Message, MessageFormat

Conversion = Callable[[Message], Message]

# Callers convert at most so much, or one larger message, before they let other work run.
CONVERTED_MESSAGES = 256
CONVERTED_BYTES = 64 << 10

_decode_amqp091 = msgpack.Decoder(list[Message]).decode
_PLAIN = MessageFormat.AMQP_0_9_1
# Each value makes the conversion for one batch. Other pairs of formats go through AMQP 0-9-1.
_CONVERSIONS: dict[tuple[MessageFormat, MessageFormat], Callable[[], Conversion]] = {
    (MessageFormat.AMQP_1_0, _PLAIN): NativeToPlain,
    (_PLAIN, MessageFormat.AMQP_1_0): PlainToNative,
    (MessageFormat.MQTT, _PLAIN): lambda: mqtt_mapping.to_amqp091,
    (MessageFormat.MQTT, MessageFormat.AMQP_1_0): mqtt_mapping.ToAmqp10,
}


def to_format(messages: list[Message], wanted: MessageFormat) -> list[Message]:
    """Convert stored messages. If all are in that format already, the same list is returned."""
    if wanted is _PLAIN:
        for _, properties, _ in messages:
            if properties[1] & NATIVE_FLAG:
                break
        else:
            return messages
    conversions: dict[MessageFormat, Conversion] = {}
    converted, opening, stored_as = [], None, _PLAIN
    for message in messages:
        # Properties that begin alike, up to the byte that names their format, have that format.
        if opening is None or not message[1].startswith(opening):
            plain, stored_as, _ = split_native(message[1])
            opening = None if stored_as is _PLAIN else message[1][: len(plain) + 1]
        if stored_as is not wanted:
            if stored_as not in conversions:
                conversions[stored_as] = _conversion(stored_as, wanted)
            message = conversions[stored_as](message)
        converted.append(message)
    return converted if conversions else messages


def _conversion(stored_as: MessageFormat, wanted: MessageFormat) -> Conversion:
    if direct := _CONVERSIONS.get((stored_as, wanted)):
        return direct()
    first, second = (
        _CONVERSIONS.get(pair, lambda: _unchanged)()
        for pair in ((stored_as, _PLAIN), (_PLAIN, wanted))
    )
    return lambda message: second(first(message))


def _unchanged(message: Message) -> Message:
    return message


def as_plain(properties: bytes) -> bytes:
    """The properties that an AMQP 0-9-1 consumer would get, from which to read any header."""
    if properties[1] & NATIVE_FLAG:
        return to_format([(b"\0\0", properties, b"")], _PLAIN)[0][1]
    return properties


def pack_amqp091(messages: list[Message]) -> memoryview:
    """The stored form of a batch of AMQP 0-9-1 messages."""
    return memoryview(msgpack.encode(messages))


def as_amqp091(
    stored_as: int,
    payload: memoryview,
    part: slice = slice(None),
    filter_values: Sequence[bytes] = (),
    routing_key: str = "",
    keeps_amqp10: bool = False,
) -> list[Message]:
    """Decode a batch. Messages from the stream protocol get `routing_key` as their default.

    Those are converted to AMQP 0-9-1, unless `keeps_amqp10` asks for them with a native part.
    """
    if stored_as == MessageFormat.AMQP_0_9_1:
        return _decode_amqp091(payload)[part]
    start, stop, _ = part.indices(sys.maxsize)
    encoded: list[bytes | memoryview] = []
    for position, _, entry in stream_entries.walk(payload, start, stop):
        if entry[0] < stream_entries.SUB_BATCH_FLAG:
            encoded.append(entry[stream_entries.SIZE_BYTES :])
        else:
            encoded += stream_entries.unpack(entry)[max(0, start - position) : stop - position]
    convert = EntryToNative(routing_key) if keeps_amqp10 else FromAmqp10(routing_key)
    return list(map(convert, encoded, filter_values[part] or [b""] * len(encoded)))


def as_stream_entries(
    stored_as: int, payload: memoryview, start: int, stop: int
) -> Iterator[tuple[int, int, bytes | memoryview]]:
    """Yield the first position, message count and bytes of each entry in that range."""
    if stored_as == MessageFormat.STREAM_ENTRIES:
        return stream_entries.walk(payload, start, stop)
    messages = as_amqp091(stored_as, payload, slice(start, stop))
    if any(properties[1] & NATIVE_FLAG for _, properties, _ in messages):
        messages = to_format(messages, MessageFormat.AMQP_1_0)
    encoded = map(ToAmqp10(), messages)
    return ((at, 1, stream_entries.entry_of(each)) for at, each in enumerate(encoded, start))
