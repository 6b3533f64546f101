"""The scanner's fast paths, which parse a run of ordinary publishes or acks in one loop.

They never report an error. They stop before anything incomplete, unusual or wrong, and leave it to
the frame-by-frame path, which accepts everything that they accept.
"""

import struct
from functools import lru_cache
from typing import Final

from broker.model.message import Message
from broker.protocols.amqp091.envelope import (
    BODY_BOUNDARY,
    CLASS_AND_WEIGHT,
    CONTENT_HEADER,
    FRAME_END,
    HEADER_BOUNDARY,
)
from broker.protocols.amqp091.events import AckFrames, PublishFrames

PUBLISH_IDS: Final = b"\x00\x3c\x00\x28"
ACK_IDS: Final = b"\x00\x3c\x00\x50"

_ACK_FRAME_BYTES: Final = 21
_unpack_ack: Final = struct.Struct(">11sQH").unpack_from  # Frame start and ids, tag, bits and end.
_BOUNDARY_BYTES: Final = 8  # One frame's end, and the type, channel and size of the next.


def scan_acks(data: bytes, at: int, channel: int) -> tuple[AckFrames, int] | None:
    """The single acks that start at `at`, where a 13-byte basic.ack begins, and their end."""
    start = data[at : at + 11]
    tags = []
    for offset in range(at, len(data) - _ACK_FRAME_BYTES + 1, _ACK_FRAME_BYTES):
        found, tag, bits_and_end = _unpack_ack(data, offset)
        if found != start or bits_and_end != FRAME_END or not tag:
            break
        tags.append(tag)
    return (AckFrames(channel, tags), at + len(tags) * _ACK_FRAME_BYTES) if tags else None


def scan_publishes(
    data: bytes, at: int, method_end: int, channel: int, frame_max: int, message_max_bytes: int
) -> tuple[PublishFrames, int] | None:
    """The publishes that repeat the method frame `data[at:method_end]`, and their end.

    Each has its header and at most one body frame right behind it. The sizes of their headers
    differ only in the lowest byte, which thus selects a layout that reads a publish in one call.
    """
    method = data[at:method_end]
    address = method[13:-1]  # After the frame start, the ids and the ticket; before the bits.
    low_byte_at = len(method) + _BOUNDARY_BYTES - 1
    opening = data[at : at + low_byte_at]
    boundary, high_bytes = divmod(int.from_bytes(opening[len(method) :]) << 8, 1 << 32)
    if boundary != HEADER_BOUNDARY | channel or not is_plain_address(address):
        return None
    body_boundary = BODY_BOUNDARY | channel
    body_max_bytes = frame_max if frame_max < message_max_bytes else message_max_bytes
    layouts: dict[int, struct.Struct] = {}
    messages: list[Message] = []
    size_bytes = 0
    try:
        while True:
            low_byte = data[at + low_byte_at]
            if (layout := layouts.get(low_byte)) is None:
                if not CONTENT_HEADER.size <= high_bytes + low_byte <= frame_max:
                    break
                layout = layouts[low_byte] = _publish_layout(low_byte_at, high_bytes + low_byte)
            found, class_and_weight, body_bytes, properties, boundary, frame_bytes = (
                layout.unpack_from(data, at)
            )
            if found != opening or class_and_weight != CLASS_AND_WEIGHT:
                break
            body_at = at + layout.size
            if not body_bytes:
                body_at -= _BOUNDARY_BYTES  # It has no body frame.
            elif boundary != body_boundary or not frame_bytes == body_bytes <= body_max_bytes:
                break
            end = body_at + body_bytes
            if data[end] != FRAME_END:
                break
            messages.append((address, properties, data[body_at:end]))
            if len(messages) > 1:
                size_bytes += len(properties) + body_bytes
                at = end + 1
            else:
                at = _scan_same_shape(data, end + 1, data[at:body_at], messages)
                size_bytes = (len(properties) + body_bytes) * len(messages)
                if not data.startswith(opening, at):
                    break
    except (IndexError, struct.error):
        pass  # The rest of this message has not arrived.
    if not messages:
        return None
    bits = method[-1]
    return PublishFrames(bits & 1 != 0, address, messages, size_bytes, channel, bits & 2 != 0), at


@lru_cache(maxsize=1024)
def _publish_layout(opening_bytes: int, header_bytes: int) -> struct.Struct:
    """The layout of a publish up to its body, without the lowest byte of its header's size."""
    return struct.Struct(f">{opening_bytes}sxIQ{header_bytes - CONTENT_HEADER.size}sII")


def _scan_same_shape(data: bytes, at: int, preamble: bytes, messages: list[Message]) -> int:
    """Add the messages that differ from the first only in their body's bytes; return their end.

    `preamble` is all that came before that body. One comparison with it replaces all parsing.
    """
    address, properties, body = messages[0]
    preamble_bytes, body_bytes, available = len(preamble), len(body), len(data)
    while True:
        body_at = at + preamble_bytes
        end = body_at + body_bytes
        if end >= available or data[at:body_at] != preamble or data[end] != FRAME_END:
            return at
        messages.append((address, properties, data[body_at:end]))
        at = end + 1


def is_plain_address(address: bytes) -> bool:
    """Whether these are exactly two short strings, and the exchange needs no check for UTF-8."""
    try:
        exchange_end = 1 + address[0]
        whole = exchange_end + 1 + address[exchange_end] == len(address)
    except IndexError:
        return False
    return whole and (address.isascii() or address[1:exchange_end].isascii())
