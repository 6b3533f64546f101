"""The scanner's fast paths, which parse a run of ordinary publishes or acks in one loop.

They never report an error. They stop before anything incomplete, unusual or wrong, and leave it to
the frame-by-frame path, which accepts everything that they accept.
"""

import struct
from typing import Final

from broker.model.message import Message
from broker.protocols.amqp091.envelope import (
    BODY_BOUNDARY,
    CLASS_AND_WEIGHT,
    FRAME_END,
    HEADER_BOUNDARY,
)
from broker.protocols.amqp091.events import AckFrames, PublishFrames

PUBLISH_IDS: Final = b"\x00\x3c\x00\x28"
ACK_IDS: Final = b"\x00\x3c\x00\x50"

_ACK_FRAME_BYTES: Final = 21
_unpack_ack: Final = struct.Struct(">11sQH").unpack_from  # Frame start and ids, tag, bits and end.
# Frame boundary, frame size, class and weight, body size.
_unpack_header_start: Final = struct.Struct(">IIIQ").unpack_from
_unpack_body_start: Final = struct.Struct(">II").unpack_from  # Frame boundary, frame size.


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

    Each has its header and at most one body frame right behind it.
    """
    method = data[at:method_end]
    address = method[13:-1]  # After the frame start, the ids and the ticket; before the bits.
    if not _is_plain_address(address):
        return None
    method_bytes = method_end - at
    header_boundary, body_boundary = HEADER_BOUNDARY | channel, BODY_BOUNDARY | channel
    body_max_bytes = frame_max if frame_max < message_max_bytes else message_max_bytes
    messages: list[Message] = []
    size_bytes = 0
    try:
        while True:
            header_at = at + method_bytes
            boundary, header_bytes, class_and_weight, body_bytes = _unpack_header_start(
                data, header_at
            )
            if (
                boundary != header_boundary
                or class_and_weight != CLASS_AND_WEIGHT
                or not 12 <= header_bytes <= frame_max
                or body_bytes > body_max_bytes
            ):
                break
            body_at = end = header_end = header_at + 8 + header_bytes
            if body_bytes:
                if _unpack_body_start(data, header_end) != (body_boundary, body_bytes):
                    break
                body_at += 8
                end = body_at + body_bytes
            if data[end] != FRAME_END:
                break
            properties = data[header_at + 20 : header_end]
            messages.append((address, properties, data[body_at:end]))
            size_bytes += header_bytes - 12 + body_bytes
            at = end + 1
            if data[at : at + method_bytes] != method:
                break
            if len(messages) == 1:
                preamble = data[header_at - method_bytes : body_at]
                at = _scan_same_shape(data, at, preamble, messages)
                size_bytes *= len(messages)
                if data[at : at + method_bytes] != method:
                    break
    except (IndexError, struct.error):
        pass  # The rest of this message has not arrived.
    if not messages:
        return None
    bits = method[-1]
    return PublishFrames(bits & 1 != 0, address, messages, size_bytes, channel, bits & 2 != 0), at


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


def _is_plain_address(address: bytes) -> bool:
    """Whether these are exactly two short strings, and the exchange needs no check for UTF-8."""
    try:
        exchange_end = 1 + address[0]
        whole = exchange_end + 1 + address[exchange_end] == len(address)
    except IndexError:
        return False
    return whole and (address.isascii() or address[1:exchange_end].isascii())
