"""A client's half of the codec: it scans deliveries and encodes publishes, both in runs."""

import struct
from collections.abc import Sequence
from typing import Final

from broker.model.message import Message
from broker.protocols.amqp091 import methods as m
from broker.protocols.amqp091.envelope import (
    BODY_BOUNDARY,
    CLASS_AND_WEIGHT,
    CONTENT_HEADER,
    FRAME_END,
    FRAME_OVERHEAD_BYTES,
    HEADER_BOUNDARY,
    METHOD_FRAME,
    frame,
)
from broker.protocols.amqp091.events import Event, MethodFrame
from broker.protocols.amqp091.frames import content_frames
from broker.protocols.amqp091.runs import PUBLISH_IDS, is_plain_address
from broker.protocols.amqp091.scanner import ContentMethod, FrameScanner

_DELIVER_IDS: Final = b"\x00\x3c\x00\x3c"
_TICKET: Final = b"\0\0"
_HEADER: Final = struct.Struct(">IIIQ")  # A boundary, the frame's size, its class, the body's size.
_BODY: Final = struct.Struct(">II")  # A boundary, and the frame's size.


class ContentFrames(MethodFrame):
    """A method with its message, or the first of several deliveries with consecutive tags."""

    messages: list[Message]
    size_bytes: int


class ServerFrameScanner(FrameScanner):
    """Parses what a broker sends to a client, within the limits that a client's frames have."""

    content_methods = m.BasicDeliver, m.BasicGetOk, m.BasicReturn

    def _content_event(self, channel: int, method: ContentMethod, message: Message) -> Event:
        return ContentFrames(channel, method, [message], len(message[1]) + len(message[2]))

    def _scan_other_run(self, data: bytes, at: int, channel: int) -> tuple[Event, int] | None:
        if data[at + 7 : at + 11] != _DELIVER_IDS:
            return None
        body_max_bytes = min(self.frame_max, self.message_max_bytes)
        return _scan_deliveries(data, at, channel, self.frame_max, body_max_bytes)


def _scan_deliveries(
    data: bytes, at: int, channel: int, frame_max: int, body_max_bytes: int
) -> tuple[ContentFrames, int] | None:
    """The deliveries from `at` on that have one consumer, consecutive tags and one body frame.

    It stops before anything else, and leaves that to the frame-by-frame path.
    """
    header_boundary, body_boundary = HEADER_BOUNDARY | channel, BODY_BOUNDARY | channel
    messages: list[Message] = []
    size_bytes, known_address = 0, None
    try:
        # The frame's type and channel, its size, the method and the consumer, the tag and the flag.
        layout = struct.Struct(f">3sI{5 + data[at + 11]}sQ?")
        start, _, consumer, first_tag, redelivered = layout.unpack_from(data, at)
        if not consumer[5:].isascii():  # The tag needs a check for UTF-8.
            return None
        while True:
            found_start, size, found_consumer, tag, flag = layout.unpack_from(data, at)
            if found_start != start or found_consumer != consumer or flag != redelivered:
                break
            method_end = at + 7 + size
            if (to := data[at + layout.size : method_end]) != known_address:
                if not is_plain_address(to):
                    break
                known_address = to
            boundary, size, class_and_weight, body_bytes = _HEADER.unpack_from(data, method_end)
            if boundary != header_boundary or class_and_weight != CLASS_AND_WEIGHT:
                break
            if tag != first_tag + len(messages) or not CONTENT_HEADER.size <= size <= frame_max:
                break
            header_end = method_end + _BODY.size + size
            boundary, size = _BODY.unpack_from(data, header_end)
            if boundary != body_boundary or not 0 < size == body_bytes <= body_max_bytes:
                break
            end = header_end + _BODY.size + size
            if data[end] != FRAME_END:
                break
            properties = data[method_end + _HEADER.size : header_end]
            messages.append((known_address, properties, data[end - size : end]))
            size_bytes += len(properties) + size
            at = end + 1
    except (IndexError, struct.error):
        pass  # The rest of this message has not arrived.
    if not messages:
        return None
    first = m.BasicDeliver(delivery_tag=first_tag, redelivered=redelivered)
    return ContentFrames(channel, first, messages, size_bytes), at


def publish_frames(
    channel: int, messages: Sequence[Message], mandatory: bool, frame_max: int
) -> bytes:
    """Encode each message as a publish to its own address."""
    header_boundary, body_boundary = HEADER_BOUNDARY | channel, BODY_BOUNDARY | channel
    chunk_bytes, bits = frame_max - FRAME_OVERHEAD_BYTES, bytes([mandatory])
    pack_header, pack_body = _HEADER.pack, _BODY.pack
    parts: list[bytes] = []
    last_address, method = None, b""
    for to, properties, body in messages:
        if to != last_address:
            last_address = to
            # Its end marker is a part of the boundary that follows.
            method = frame(METHOD_FRAME, channel, PUBLISH_IDS + _TICKET + to + bits)[:-1]
        if 0 < (body_bytes := len(body)) <= chunk_bytes:
            size = CONTENT_HEADER.size + len(properties)
            header = pack_header(header_boundary, size, CLASS_AND_WEIGHT, body_bytes)
            parts += (
                method,
                header,
                properties,
                pack_body(body_boundary, body_bytes),
                body,
                b"\xce",
            )
        else:
            parts += (method, b"\xce", content_frames(channel, properties, body, frame_max))
    return b"".join(parts)
