"""Encodes frames. Transfers and dispositions are frequent, so they are packed directly."""

import struct
from collections.abc import Sequence

from broker.protocols.amqp10.composite import Composite
from broker.protocols.amqp10.performatives import MAX_UINT, SASL_BODIES

AMQP_HEADER, SASL_HEADER = b"AMQP\x00\x01\x00\x00", b"AMQP\x03\x01\x00\x00"
AMQP_FRAME, SASL_FRAME = 0, 1
FRAME_HEADER = struct.Struct(">IBBH")  # Size, data offset in words, type, channel.
EMPTY_FRAME = FRAME_HEADER.pack(FRAME_HEADER.size, 2, AMQP_FRAME, 0)
SMALLEST_FRAME_MAX = 512

Parts = list[bytes | memoryview]
Payload = tuple[bytes, bytes]  # An encoded message, in two parts.

# A frame's size, the bytes up to the delivery id, the id, and its tag, which repeats the id.
_TRANSFER = struct.Struct(">I16sI2sI3s")
_TAG_PREFIX = b"\xa0\x04"


def frame(channel: int, body: Composite, payload: bytes = b"") -> bytes:
    encoded = body.encode() + payload
    kind = SASL_FRAME if isinstance(body, SASL_BODIES) else AMQP_FRAME
    return FRAME_HEADER.pack(FRAME_HEADER.size + len(encoded), 2, kind, channel) + encoded


def settlement_frame(channel: int, first: int, last: int, outcome: bytes) -> bytes:
    """A receiver's disposition that settles a range of deliveries with an encoded outcome."""
    if len(outcome) > 200:
        sizes = b"\xd0" + (len(outcome) + 16).to_bytes(4) + b"\0\0\0\5"
    else:
        sizes = bytes((0xC0, len(outcome) + 13, 5))
    body = struct.pack(">BBIBIB", 0x41, 0x70, first & MAX_UINT, 0x70, last & MAX_UINT, 0x41)
    body = b"\x00\x53\x15" + sizes + body + outcome
    return FRAME_HEADER.pack(FRAME_HEADER.size + len(body), 2, AMQP_FRAME, channel) + body


class TransferEncoder:
    """Cuts one link's messages into transfer frames."""

    def __init__(self, channel: int, handle: int, is_settled: bool, frame_max: int) -> None:
        start = bytes((2, AMQP_FRAME)) + channel.to_bytes(2) + b"\x00\x53\x14\xc0\x14\x06"
        self._start = start + b"\x70" + handle.to_bytes(4) + b"\x70"
        flags = b"\x43\x41" if is_settled else b"\x43\x42"  # The message format, and `settled`.
        self._last, self._more = flags + b"\x42", flags + b"\x41"
        self._payload_max = frame_max - _TRANSFER.size

    def whole(self, first_id: int, messages: Sequence[Payload]) -> Parts | None:
        """Encode each message as one frame. Returns None if one of them does not fit."""
        parts: Parts = []
        start, last, pack, payload_max = self._start, self._last, _TRANSFER.pack, self._payload_max
        if first_id + len(messages) > MAX_UINT:
            return None
        opening_bytes = _TRANSFER.size
        for number, (head, body) in enumerate(messages, first_id):
            if (size_bytes := len(head) + len(body)) > payload_max:
                return None
            opening = pack(opening_bytes + size_bytes, start, number, _TAG_PREFIX, number, last)
            parts += opening, head, body
        return parts

    def split(self, delivery_id: int, message: Payload) -> list[Parts]:
        """Return the parts of each of a message's frames, without copying its body."""
        head, body = memoryview(message[0]), memoryview(message[1])
        frames: list[Parts] = []
        while head or body or not frames:
            first, head = head[: self._payload_max], head[self._payload_max :]
            room_bytes = self._payload_max - len(first)
            second, body = body[:room_bytes], body[room_bytes:]
            size_bytes = _TRANSFER.size + len(first) + len(second)
            flags = self._more if head or body else self._last
            opening = size_bytes, self._start, delivery_id, _TAG_PREFIX, delivery_id, flags
            frames.append([_TRANSFER.pack(*opening), first, second])
        return frames
