"""Builds the frames that carry messages and confirms, straight from stored wire bytes.

`frame_max` is the negotiated size of a whole frame. Bodies are cut to fit it; a content header
cannot be cut, so it goes out whole, as it does from RabbitMQ.
"""

from collections.abc import Sequence
from struct import Struct
from typing import Final

from broker.amqp.errors import Reply
from broker.amqp.message import Message
from broker.amqp.methods import BasicAck, BasicDeliver, BasicGetOk, BasicNack, BasicReturn
from broker.amqp.primitives import (
    BASIC_CLASS,
    BODY_FRAME,
    CONTENT_HEADER,
    FRAME_END,
    FRAME_OVERHEAD_BYTES,
    FRAME_START,
    HEADER_FRAME,
    HEARTBEAT,
    METHOD_FRAME,
    frame,
    short_string,
)

PROTOCOL_HEADER: Final = b"AMQP\x00\x00\x09\x01"
HEARTBEAT_FRAME: Final = frame(HEARTBEAT, 0, b"")

_pack_confirm: Final = Struct(">BHIHHQ?B").pack
_pack_get_ok: Final = Struct(">HHQ?").pack
_pack_return: Final = Struct(">HHH").pack
_pack_method_start: Final = Struct(">BHIHH").pack
_pack_tag: Final = Struct(">Q").pack
# Each of these two begins with the end of the frame before it.
_pack_header_start: Final = Struct(">BBHIHxxQ").pack
_pack_body_start: Final = Struct(">BBHI").pack


def content_frames(channel: int, properties: bytes, body: bytes, frame_max: int) -> bytes:
    """The header frame and body frames that follow a method with content."""
    return b"".join(_content_parts(channel, properties, body, frame_max))


def confirm_frame(channel: int, tag: int, multiple: bool, ack: bool) -> bytes:
    method_id = BasicAck.METHOD_ID if ack else BasicNack.METHOD_ID
    return _pack_confirm(
        METHOD_FRAME, channel, 13, BASIC_CLASS, method_id, tag, multiple, FRAME_END
    )


def deliver_frames(
    channel: int,
    consumer_tag: str,
    first_delivery_tag: int,
    redelivered: bool,
    messages: Sequence[Message],
    frame_max: int,
) -> bytes:
    """Deliver `messages` under consecutive tags.

    Neighbours tend to differ only in tag and body, so what surrounds those is built again only
    when it changes.
    """
    consumer = short_string(consumer_tag)
    fixed_bytes = 4 + len(consumer) + 8 + 1  # Ids, consumer tag, delivery tag, redelivered.
    flag = b"\x01" if redelivered else b"\x00"
    chunk_bytes = frame_max - FRAME_OVERHEAD_BYTES
    parts: list[bytes | memoryview] = []
    last_address = before_tag = after_tag = header_start = body_start = b""
    last_properties_bytes = last_body_bytes = -1
    for tag, (address, properties, body) in enumerate(messages, first_delivery_tag):
        if address != last_address:
            if len(address) != len(last_address):
                size = fixed_bytes + len(address)
                start = _pack_method_start(
                    METHOD_FRAME, channel, size, BASIC_CLASS, BasicDeliver.METHOD_ID
                )
                before_tag = start + consumer
            last_address, after_tag = address, flag + address
        body_bytes = len(body)
        if body_bytes != last_body_bytes or len(properties) != last_properties_bytes:
            if not 0 < body_bytes <= chunk_bytes:
                parts += (before_tag, _pack_tag(tag), after_tag, b"\xce")
                parts += _content_parts(channel, properties, body, frame_max)
                continue
            last_body_bytes, last_properties_bytes = body_bytes, len(properties)
            size = CONTENT_HEADER.size + last_properties_bytes
            header_start = _pack_header_start(
                FRAME_END, HEADER_FRAME, channel, size, BASIC_CLASS, body_bytes
            )
            body_start = _pack_body_start(FRAME_END, BODY_FRAME, channel, body_bytes)
        parts += (
            before_tag,
            _pack_tag(tag),
            after_tag,
            header_start,
            properties,
            body_start,
            body,
            b"\xce",
        )
    return b"".join(parts)


def get_ok_frames(
    channel: int,
    delivery_tag: int,
    redelivered: bool,
    message: Message,
    message_count: int,
    frame_max: int,
) -> bytes:
    start = _pack_get_ok(BASIC_CLASS, BasicGetOk.METHOD_ID, delivery_tag, redelivered)
    return _with_content(
        channel, start + message[0] + message_count.to_bytes(4), message, frame_max
    )


def return_frames(channel: int, reply: Reply, message: Message, frame_max: int) -> bytes:
    start = _pack_return(BASIC_CLASS, BasicReturn.METHOD_ID, reply) + short_string(reply.name)
    return _with_content(channel, start + message[0], message, frame_max)


def _with_content(channel: int, method: bytes, message: Message, frame_max: int) -> bytes:
    _, properties, body = message
    content = _content_parts(channel, properties, body, frame_max)
    return b"".join([frame(METHOD_FRAME, channel, method), *content])


def _content_parts(
    channel: int, properties: bytes, body: bytes, frame_max: int
) -> list[bytes | memoryview]:
    """Pieces for one join, so that a large body is copied once."""
    header = CONTENT_HEADER.pack(BASIC_CLASS, 0, len(body)) + properties
    parts: list[bytes | memoryview] = [frame(HEADER_FRAME, channel, header)]
    chunk_bytes = frame_max - FRAME_OVERHEAD_BYTES
    view = memoryview(body)
    for start in range(0, len(body), chunk_bytes):
        chunk = view[start : start + chunk_bytes]
        parts += (FRAME_START.pack(BODY_FRAME, channel, len(chunk)), chunk, b"\xce")
    return parts
