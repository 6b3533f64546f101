"""Builds the frames that carry messages and confirms, straight from stored wire bytes.

`frame_max` is the negotiated size of a whole frame. Bodies are cut to fit it; a content header
cannot be cut, so it goes out whole, as it does from RabbitMQ.
"""

from collections.abc import Callable, Sequence
from functools import lru_cache
from struct import Struct
from typing import Final

from broker.formats.primitives import short_string
from broker.model.message import Message
from broker.protocols.amqp091.envelope import (
    BASIC_CLASS,
    BODY_BOUNDARY,
    BODY_FRAME,
    CLASS_AND_WEIGHT,
    CONTENT_HEADER,
    FRAME_END,
    FRAME_OVERHEAD_BYTES,
    FRAME_START,
    HEADER_BOUNDARY,
    HEADER_FRAME,
    HEARTBEAT,
    METHOD_FRAME,
    frame,
)
from broker.protocols.amqp091.errors import ReplyCode
from broker.protocols.amqp091.methods import (
    BasicAck,
    BasicDeliver,
    BasicGetOk,
    BasicNack,
    BasicReturn,
)

Parts = list[bytes | memoryview]  # Frames in pieces, so that a body need not be copied.

PROTOCOL_HEADER: Final = b"AMQP\x00\x00\x09\x01"
HEARTBEAT_FRAME: Final = frame(HEARTBEAT, 0, b"")

_pack_confirm: Final = Struct(">BHIHHQ?B").pack
_pack_get_ok: Final = Struct(">HHQ?").pack
_pack_return: Final = Struct(">HHH").pack
_pack_method_start: Final = Struct(">BHIHH").pack
_pack_boundary: Final = Struct(">II").pack  # A frame boundary, and the size of the next frame.
_HEADER_BYTES: Final = CONTENT_HEADER.size


def content_frames(channel: int, properties: bytes, body: bytes, frame_max: int) -> bytes:
    """The header frame and body frames that follow a method with content."""
    return b"".join(_content_parts(channel, properties, body, frame_max))


def confirm_frame(channel: int, tag: int, multiple: bool, ack: bool) -> bytes:
    method_id = BasicAck.METHOD_ID if ack else BasicNack.METHOD_ID
    return _pack_confirm(
        METHOD_FRAME, channel, 13, BASIC_CLASS, method_id, tag, multiple, FRAME_END
    )


def deliver_parts(
    channel: int,
    consumer_tag: str,
    first_delivery_tag: int,
    redelivered: bool,
    messages: Sequence[Message],
    frame_max: int,
) -> Parts:
    """Encode `messages` as deliveries with consecutive tags. This is the hot path."""
    consumer = short_string(consumer_tag)
    flag = b"\x01" if redelivered else b"\x00"
    header_boundary, body_boundary = HEADER_BOUNDARY | channel, BODY_BOUNDARY | channel
    chunk_bytes = frame_max - FRAME_OVERHEAD_BYTES
    parts: Parts = []
    last_address = None
    for tag, (address, properties, body) in enumerate(messages, first_delivery_tag):
        if address != last_address:
            last_address, after_tag = address, flag + address
            before_tag, pack_opening = _deliver_opening(channel, consumer, len(address))
        size, body_bytes = len(properties) + _HEADER_BYTES, len(body)
        opening = pack_opening(
            before_tag, tag, after_tag, header_boundary, size, CLASS_AND_WEIGHT, body_bytes
        )
        if 0 < body_bytes <= chunk_bytes:
            parts += (opening, properties, _pack_boundary(body_boundary, body_bytes), body, b"\xce")
        else:
            parts += (opening, properties, b"\xce", *_body_parts(channel, body, frame_max))
    return parts


@lru_cache(maxsize=1024)
def _deliver_opening(
    channel: int, consumer: bytes, address_bytes: int
) -> tuple[bytes, Callable[..., bytes]]:
    """Return the bytes before a delivery's tag, and a packer for all before its properties."""
    size = 4 + len(consumer) + 8 + 1 + address_bytes  # With ids, delivery tag and redelivered.
    start = _pack_method_start(METHOD_FRAME, channel, size, BASIC_CLASS, BasicDeliver.METHOD_ID)
    return start + consumer, Struct(f">{len(start + consumer)}sQ{1 + address_bytes}sIIIQ").pack


def get_ok_parts(
    channel: int,
    delivery_tag: int,
    redelivered: bool,
    message: Message,
    message_count: int,
    frame_max: int,
) -> Parts:
    start = _pack_get_ok(BASIC_CLASS, BasicGetOk.METHOD_ID, delivery_tag, redelivered)
    return _with_content(
        channel, start + message[0] + message_count.to_bytes(4), message, frame_max
    )


def return_parts(channel: int, reply: ReplyCode, message: Message, frame_max: int) -> Parts:
    start = _pack_return(BASIC_CLASS, BasicReturn.METHOD_ID, reply) + short_string(reply.name)
    return _with_content(channel, start + message[0], message, frame_max)


def _with_content(channel: int, method: bytes, message: Message, frame_max: int) -> Parts:
    _, properties, body = message
    content = _content_parts(channel, properties, body, frame_max)
    return [frame(METHOD_FRAME, channel, method), *content]


def _content_parts(channel: int, properties: bytes, body: bytes, frame_max: int) -> Parts:
    header = CONTENT_HEADER.pack(BASIC_CLASS, 0, len(body)) + properties
    return [frame(HEADER_FRAME, channel, header), *_body_parts(channel, body, frame_max)]


def _body_parts(channel: int, body: bytes, frame_max: int) -> Parts:
    parts: Parts = []
    chunk_bytes = frame_max - FRAME_OVERHEAD_BYTES
    view = memoryview(body)
    for start in range(0, len(body), chunk_bytes):
        chunk = view[start : start + chunk_bytes]
        parts += (FRAME_START.pack(BODY_FRAME, channel, len(chunk)), chunk, b"\xce")
    return parts
