"""Turns a peer's bytes into frames, and joins consecutive transfers and acceptances into batches.

A peer encodes its transfers alike, apart from their ids and tags. So one is decoded in full, and
the following ones are only compared with its layout.
"""

import re
import struct
from collections import deque
from typing import NamedTuple

from broker.formats.amqp10 import Decoder
from broker.protocols.amqp10 import performatives as p
from broker.protocols.amqp10.composite import Composite
from broker.protocols.amqp10.errors import Condition, ConditionError
from broker.protocols.amqp10.frames import (
    AMQP_FRAME,
    AMQP_HEADER,
    FRAME_HEADER,
    SASL_FRAME,
    SASL_HEADER,
)

MOST_PER_BATCH = 1024
KNOWN_LAYOUTS = 8

_UINT = rb"(\x43|\x52.|\x70.{4})"
# From the data offset on: a receiver settles a range as accepted.
_ACCEPTANCE = re.compile(
    rb"\x02\x00(..)\x00\x53\x15(?:\xc0.[\x05\x06]|\xd0.{4}\x00{3}[\x05\x06])\x41"
    + _UINT
    + rb"(?:\x40|"
    + _UINT
    + rb")\x41\x00\x53\x24(?:\x45|\xc0\x01\x00|\xd0\x00{3}\x04\x00{4})[\x40-\x42]?",
    re.DOTALL,
)
_ID_FORMATS = {0x52: "B", 0x70: "I"}  # By an id's constructor.


class Frame(NamedTuple):
    """Any frame that is part of no batch. An empty frame has no body."""

    channel: int
    body: Composite | None
    payload: bytes = b""


class Transfers(NamedTuple):
    """Whole messages on one link, with consecutive delivery ids."""

    channel: int
    handle: int
    first_id: int
    is_settled: bool
    data: bytes
    spans: list[tuple[int, int]]  # Where each message starts and ends in `data`.


class Acceptances(NamedTuple):
    """A receiver has settled this range of deliveries as accepted."""

    channel: int
    first: int
    last: int


Event = Frame | Transfers | Acceptances


class _Layout(NamedTuple):
    """What is the same in the transfers of one link's whole messages."""

    shape: struct.Struct  # The frame's size, `before_id`, the id, `before_tag` and `after_tag`.
    before_id: bytes
    before_tag: bytes
    after_tag: bytes
    channel: int
    handle: int
    is_settled: bool


class FrameScanner:
    """Holds a connection's unread bytes, and decodes them one event at a time."""

    def __init__(self, frame_max: int) -> None:
        self.frame_max, self.frame_type = frame_max, SASL_FRAME
        self._data, self._at = b"", 0
        self._layouts: deque[_Layout] = deque(maxlen=KNOWN_LAYOUTS)

    def feed(self, data: bytes) -> None:
        self._data, self._at = self._data[self._at :] + data, 0

    @property
    def held_bytes(self) -> int:
        return len(self._data)

    @property
    def needed_bytes(self) -> int:
        """What it will hold once the frame that is arriving is complete."""
        announced_bytes = int.from_bytes(self._data[self._at : self._at + 4].ljust(4, b"\0"))
        return max(len(self._data), min(announced_bytes, self.frame_max))

    def take_header(self) -> bytes | None:
        """Take a protocol header, once it has arrived. It says which type of frames follow."""
        end = self._at + len(AMQP_HEADER)
        if end > len(self._data):
            return None
        header, self._at = self._data[self._at : end], end
        self.frame_type = SASL_FRAME if header == SASL_HEADER else AMQP_FRAME
        return header

    def next_event(self) -> Event | None:
        """Returns None once it needs more bytes. Raises ConditionError."""
        data, at = self._data, self._at
        if at + FRAME_HEADER.size <= len(data):
            size_bytes, offset, kind, channel = FRAME_HEADER.unpack_from(data, at)
            if size_bytes > self.frame_max:
                detail = f"a frame has {size_bytes} bytes, and the limit is {self.frame_max}"
                raise ConditionError(Condition.FRAMING_ERROR, detail)
            if kind != self.frame_type or not FRAME_HEADER.size <= 4 * offset <= size_bytes:
                raise ConditionError(Condition.FRAMING_ERROR, "a frame's header is malformed")
            if (end := at + size_bytes) <= len(data):
                batch = None if kind == SASL_FRAME else self._transfers() or self._acceptances()
                return batch or self._decode(channel, at + 4 * offset, end)
        self._data, self._at = data[at:], 0  # An idle connection must not keep its last read.
        return None

    def _transfers(self) -> Transfers | None:
        for layout in self._layouts:
            is_alike = self._data.startswith(layout.before_id, self._at + 4)
            if is_alike and (batch := self._transfers_like(layout)):
                return batch
        return None

    def _transfers_like(self, layout: _Layout) -> Transfers | None:
        data, at, spans = self._data, self._at, []
        shape, before_id, before_tag, after_tag, channel, handle, is_settled = layout
        unpack, opening_bytes, frame_max = shape.unpack_from, shape.size, self.frame_max
        last_start, data_bytes = len(data) - opening_bytes, len(data)
        first_id = unpack(data, at)[2] if at <= last_start else 0
        for expected_id in range(first_id, first_id + MOST_PER_BATCH):
            if at > last_start:
                break
            size_bytes, start, delivery_id, middle, rest = unpack(data, at)
            if start != before_id or middle != before_tag or rest != after_tag:
                break
            if delivery_id != expected_id or not opening_bytes <= size_bytes <= frame_max:
                break
            if (end := at + size_bytes) > data_bytes:
                break
            spans.append((at + opening_bytes, end))
            at = end
        self._at = at
        return Transfers(channel, handle, first_id, is_settled, data, spans) if spans else None

    def _acceptances(self) -> Acceptances | None:
        data, found = self._data, None
        for _ in range(MOST_PER_BATCH):
            end = self._at + int.from_bytes(data[self._at : self._at + 4])
            if end > len(data) or not (match := _ACCEPTANCE.fullmatch(data, self._at + 4, end)):
                break
            channel, first = int.from_bytes(match[1]), int.from_bytes(match[2][1:])
            last = int.from_bytes(match[3][1:]) if match[3] else first
            if last < first or (found and (channel, first) != (found[0], found[2] + 1)):
                break
            found, self._at = (channel, found[1] if found else first, last), end
        return Acceptances(*found) if found else None

    def _decode(self, channel: int, body_at: int, end: int) -> Event:
        data, start, self._at = self._data, self._at, end
        if body_at == end:
            return Frame(channel, None)
        reader = p.SASL_READER if self.frame_type == SASL_FRAME else p.AMQP_READER
        try:
            body, payload_at = reader.read(Decoder(), memoryview(data)[:end], body_at)
        except ValueError as error:
            detail = f"a frame cannot be decoded: {error}"
            raise ConditionError(Condition.DECODE_ERROR, detail) from None
        if not (isinstance(body, p.Transfer) and is_whole(body)):
            return Frame(channel, body, data[payload_at:end])
        assert body.delivery_id is not None
        if layout := _layout_of(data[start:payload_at], body_at - start, channel, body):
            self._layouts.appendleft(layout)
        spans = [(payload_at, end)]
        return Transfers(channel, body.handle, body.delivery_id, bool(body.settled), data, spans)


def is_whole(transfer: p.Transfer) -> bool:
    """Whether it could be an ordinary message in one frame. It could also end a longer one."""
    is_unusual = transfer.more or transfer.aborted or transfer.resume or transfer.message_format
    return transfer.delivery_id is not None and not is_unusual


def _layout_of(opening: bytes, body_at: int, channel: int, transfer: p.Transfer) -> _Layout | None:
    """`opening` is a frame up to its payload."""
    decoder = Decoder()
    list_at = decoder.read_descriptor(opening, body_at)[1]
    id_at = decoder.skip(opening, list_at + (3 if opening[list_at] == 0xC0 else 9))
    tag_at = decoder.skip(opening, id_at)
    id_format = _ID_FORMATS.get(opening[id_at])
    if id_format is None or transfer.delivery_tag is None or opening[tag_at] != 0xA0:
        return None
    before_id, before_tag = opening[4 : id_at + 1], opening[tag_at : tag_at + 2]
    after_tag = opening[tag_at + 2 + before_tag[1] :]
    shape = struct.Struct(f">I{len(before_id)}s{id_format}2s{before_tag[1]}x{len(after_tag)}s")
    is_settled = bool(transfer.settled)
    return _Layout(shape, before_id, before_tag, after_tag, channel, transfer.handle, is_settled)
