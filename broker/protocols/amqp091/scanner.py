"""Turns the bytes that a client sends after the protocol header into events."""

import sys
from io import BytesIO

from msgspec import Struct
from msgspec.structs import astuple

from broker.formats.address import address
from broker.formats.footprints import footprint_bytes
from broker.model.errors import BrokerError, MemoryLimitError, MessageTooLargeError
from broker.model.message import Message
from broker.protocols.amqp091.envelope import (
    BASIC_CLASS,
    BODY_FRAME,
    CONTENT_HEADER,
    FRAME_END,
    FRAME_START,
    HEADER_FRAME,
    HEARTBEAT,
    METHOD_FRAME,
)
from broker.protocols.amqp091.errors import AmqpError, ReplyCode
from broker.protocols.amqp091.events import AckFrames, BadInput, Event, MethodFrame, PublishFrames
from broker.protocols.amqp091.methods import (
    BasicAck,
    BasicDeliver,
    BasicGetOk,
    BasicPublish,
    BasicReturn,
    Method,
    decode_method,
    method_ids,
)
from broker.protocols.amqp091.runs import ACK_IDS, PUBLISH_IDS, scan_acks, scan_publishes

_PUBLISH = (BasicPublish.CLASS_ID, BasicPublish.METHOD_ID)
_PARTIAL_COST_BYTES = 600  # The objects of a half-read message.
_MAX_PARTIALS = 2047  # One on each channel.
# Outside runs, frames are slow to parse and grow when decoded, so one feed takes only this much.
_STEP_BYTES = 32 << 10
_FRAME_COST_BYTES = 24
_SMALL_METHOD_BYTES = 4 << 10

ContentMethod = BasicPublish | BasicDeliver | BasicGetOk | BasicReturn


class _PartialPublish(Struct):
    """A publish whose frames are still arriving."""

    publish: ContentMethod
    body: BytesIO  # One growing buffer: many tiny frames cost no more than a few large ones.
    properties: bytes | None = None  # None until the header frame.
    missing_bytes: int = 0
    refused: bool = False  # Too large, so its body frames are counted and dropped.

    @property
    def held_bytes(self) -> int:
        return len(self.properties or b"") + self.body.tell()


class FrameScanner:
    """Parses one connection's bytes into methods, and runs of publishes and acks.

    It holds one half-read frame or the rest of one feed, plus `buffered_bytes`. Like RabbitMQ it
    lets a payload be as large as `frame_max`, since some clients forget to count the eight bytes
    around it. Both limits are positive, and may change between feeds.
    """

    content_methods: tuple[type[ContentMethod], ...] = (BasicPublish,)  # A message follows these.

    def __init__(self, frame_max: int, message_max_bytes: int) -> None:
        self.frame_max = frame_max
        self.message_max_bytes = message_max_bytes
        self.size_limit_origin = ""
        self.method_max_bytes = sys.maxsize  # Once decoded.
        self.buffered_bytes = 0  # The properties and bodies of half-read messages.
        self.has_unscanned = False  # If set, `feed(b"")` returns further events.
        self._announced_bytes = 0  # What those messages will take once they are whole.
        self._contents: dict[int, _PartialPublish] = {}
        self._half_frame = bytearray()
        self._wanted_bytes = 0  # The half-read frame is parsed again once it has this length.
        self._failed = False

    @property
    def held_bytes(self) -> int:
        return self.buffered_bytes + len(self._half_frame)

    @property
    def needed_bytes(self) -> int:
        """What the half-read frame and messages will take before they become events."""
        if not self._contents:
            return self._wanted_bytes
        announced_bytes = min(self._announced_bytes, 2 * self.message_max_bytes + self.frame_max)
        return max(self._wanted_bytes, announced_bytes + _PARTIAL_COST_BYTES * len(self._contents))

    def feed(self, data: bytes) -> list[Event]:
        """The events that `data` completes, in wire order. An error is an event, never raised."""
        events: list[Event] = []
        if self._failed:
            return events
        if self._half_frame:
            if len(self._half_frame) + len(data) < self._wanted_bytes:
                self._half_frame += data
                return events
            data = b"".join((self._half_frame, data))
            self._half_frame.clear()
        scanned_bytes = self._scan(data, events)
        if scanned_bytes < len(data) and not self._failed:
            self._half_frame += memoryview(data)[scanned_bytes:]
        return events

    def _scan(self, data: bytes, events: list[Event]) -> int:
        at, available, left_bytes = 0, len(data), _STEP_BYTES
        self.has_unscanned = False
        while available - at >= 7 and not self._failed:
            if left_bytes < 0:
                self.has_unscanned, self._wanted_bytes = True, available - at
                return at
            kind, channel, size = FRAME_START.unpack_from(data, at)
            end = at + 7 + size
            if size > self.frame_max:
                detail = f"a frame of {size} bytes is larger than frame_max {self.frame_max}"
                self._report(BadInput(channel, AmqpError(ReplyCode.FRAME_ERROR, detail)), events)
                break
            if end >= available:
                self._wanted_bytes = end + 1 - at
                return at
            run: tuple[Event, int] | None = None
            if kind == METHOD_FRAME and channel and channel not in self._contents:
                ids = data[at + 7 : at + 11]
                if ids == PUBLISH_IDS:
                    run = scan_publishes(
                        data, at, end, channel, self.frame_max, self.message_max_bytes
                    )
                elif ids == ACK_IDS and size == 13:
                    run = scan_acks(data, at, channel)
                else:
                    run = self._scan_other_run(data, at, channel)
            if run:
                event, at = run
                _add(event, events)
            else:
                self._on_frame(kind, channel, data[at + 7 : end], data[end], events)
                at = end + 1
                left_bytes -= _FRAME_COST_BYTES + (size if kind == METHOD_FRAME else 0)
        self._wanted_bytes = 7
        return at

    def _scan_other_run(self, data: bytes, at: int, channel: int) -> tuple[Event, int] | None:
        """A subclass may parse further methods in runs."""
        return None

    def _on_frame(
        self, kind: int, channel: int, payload: bytes, end: int, events: list[Event]
    ) -> None:
        content = self._contents.get(channel)
        try:
            _check_envelope(kind, channel, payload, end)
            if kind == METHOD_FRAME:
                event = self._on_method(channel, content, payload)
            elif kind == HEARTBEAT:
                event = None
            elif content is None:
                raise _unexpected("expected method frame, got non method frame instead")
            elif kind == HEADER_FRAME:
                event = self._on_header(channel, content, payload)
            else:
                event = self._on_body(channel, content, payload)
        except BrokerError as error:
            ids = method_ids(payload) if kind == METHOD_FRAME else (0, 0)
            self._report(
                BadInput(channel, AmqpError.of(error), *(_PUBLISH if content else ids)), events
            )
        else:
            if event:
                _add(event, events)

    def _on_method(
        self, channel: int, content: _PartialPublish | None, payload: bytes
    ) -> Event | None:
        if content:
            if not content.refused:
                raise _unexpected_content_frame(content)
            del self._contents[channel]  # The client heard the refusal and gave up on the body.
        method = decode_method(payload)
        if len(payload) > _SMALL_METHOD_BYTES:
            self._require_small_when_decoded(method)
        if isinstance(method, self.content_methods):
            if not channel:
                raise AmqpError(
                    ReplyCode.CHANNEL_ERROR, f"{method.NAME} needs a channel other than 0"
                )
            if len(self._contents) >= _MAX_PARTIALS:
                detail = f"over {_MAX_PARTIALS} messages on this connection are half-sent"
                raise AmqpError(ReplyCode.RESOURCE_ERROR, detail)
            self._contents[channel] = _PartialPublish(method, BytesIO())
            return None
        if isinstance(method, BasicAck) and channel and method.delivery_tag and not method.multiple:
            return AckFrames(channel, [method.delivery_tag])
        return MethodFrame(channel, method)

    def _require_small_when_decoded(self, method: Method) -> None:
        """Input is admitted by its size on the wire, and a table can take thirty times that."""
        if (size_bytes := footprint_bytes(*astuple(method))) > self.method_max_bytes:
            raise MemoryLimitError(
                f"a method's table has too many values: they take {size_bytes} bytes of memory, "
                f"and --memory-limit-bytes allows {self.method_max_bytes}"
            )

    def _on_header(self, channel: int, content: _PartialPublish, payload: bytes) -> Event | None:
        if content.properties is not None:
            raise _unexpected_content_frame(content)
        class_id, weight, body_bytes = CONTENT_HEADER.unpack_from(payload)
        if class_id != BASIC_CLASS or weight:
            raise _unexpected(
                f"expected content header for class {BASIC_CLASS}, "
                f"got one for class {class_id} with weight {weight} instead"
            )
        content.missing_bytes = body_bytes
        if body_bytes > self.message_max_bytes:
            content.properties, content.refused = b"", True
            raise MessageTooLargeError(body_bytes, self.message_max_bytes, self.size_limit_origin)
        self._reserve(len(payload) - CONTENT_HEADER.size)
        content.properties = payload[CONTENT_HEADER.size :]
        self._announced_bytes += len(content.properties) + body_bytes
        return None if body_bytes else self._finish(channel)

    def _on_body(self, channel: int, content: _PartialPublish, payload: bytes) -> Event | None:
        if content.properties is None:
            raise _unexpected_content_frame(content)
        if len(payload) > content.missing_bytes:
            raise AmqpError(
                ReplyCode.FRAME_ERROR, "content body frame exceeds remaining content size"
            )
        content.missing_bytes -= len(payload)
        if not content.refused:
            self._reserve(len(payload))
            content.body.write(payload)
        return None if content.missing_bytes else self._finish(channel)

    def _reserve(self, size_bytes: int) -> None:
        limit_bytes = 2 * self.message_max_bytes
        # A single message is bounded by the size limit, which does not count its properties.
        if self.buffered_bytes + size_bytes > limit_bytes and len(self._contents) > 1:
            raise AmqpError(
                ReplyCode.RESOURCE_ERROR,
                f"half-sent messages on this connection's channels exceed {limit_bytes} bytes",
            )
        self.buffered_bytes += size_bytes

    def _finish(self, channel: int) -> Event | None:
        content = self._contents.pop(channel)
        if content.refused:
            return None
        publish, size_bytes = content.publish, content.held_bytes
        self.buffered_bytes -= size_bytes
        self._announced_bytes -= size_bytes
        to = address(publish.exchange, publish.routing_key)
        message = (to, content.properties or b"", content.body.getvalue())
        return self._content_event(channel, publish, message)

    def _content_event(self, channel: int, method: ContentMethod, message: Message) -> Event:
        assert isinstance(method, BasicPublish)
        to, size_bytes = message[0], len(message[1]) + len(message[2])
        return PublishFrames(method.mandatory, to, [message], size_bytes, channel, method.immediate)

    def _report(self, fault: BadInput, events: list[Event]) -> None:
        fault.error.__traceback__ = None  # It would keep the whole read alive, in a cycle.
        events.append(fault)
        if fault.error.closes_connection:
            self.close()

    def close(self) -> None:
        """Free what is half read, and ignore further input."""
        self._failed, self.has_unscanned = True, False
        self._contents.clear()
        self._half_frame.clear()
        self.buffered_bytes = self._announced_bytes = 0


def _add(event: Event, events: list[Event]) -> None:
    """Append the event, or merge it into the preceding run."""
    last = events[-1] if events else None
    if type(event) is PublishFrames:
        if (
            type(last) is PublishFrames
            and last.address == event.address
            and last.channel == event.channel
            and last.mandatory == event.mandatory
            and last.immediate == event.immediate
        ):
            last.messages += event.messages
            last.size_bytes += event.size_bytes
            return
    elif type(event) is AckFrames and type(last) is AckFrames and last.channel == event.channel:
        last.tags += event.tags
        return
    events.append(event)


def _check_envelope(kind: int, channel: int, payload: bytes, end: int) -> None:
    if end != FRAME_END:
        raise AmqpError(ReplyCode.FRAME_ERROR, f"a frame ends with {end:#04x} instead of 0xce")
    if kind == HEARTBEAT:
        if payload:
            raise AmqpError(ReplyCode.FRAME_ERROR, "a heartbeat frame has a payload")
        if channel:
            raise _unexpected(f"a heartbeat frame on channel {channel} instead of 0")
    elif kind == HEADER_FRAME:
        if len(payload) < CONTENT_HEADER.size:
            raise AmqpError(ReplyCode.FRAME_ERROR, "a content header frame is cut short")
    elif kind not in (METHOD_FRAME, BODY_FRAME):
        raise AmqpError(ReplyCode.FRAME_ERROR, f"unknown frame type {kind}")


def _unexpected_content_frame(content: _PartialPublish) -> AmqpError:
    if content.properties is None:
        return _unexpected(
            f"expected content header for class {BASIC_CLASS}, got non content header frame instead"
        )
    return _unexpected("expected content body, got non content body frame instead")


def _unexpected(detail: str) -> AmqpError:
    return AmqpError(ReplyCode.UNEXPECTED_FRAME, detail)
