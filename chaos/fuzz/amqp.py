"""A client's bytes, through the frame scanner and everything that reads inside a message."""

from contextlib import suppress
from decimal import Decimal

from broker.formats import properties, tables
from broker.formats.address import split_address
from broker.model.errors import (
    BrokerError,
)
from broker.model.message import Message
from broker.protocols.amqp091 import frames, methods
from broker.protocols.amqp091.events import MethodFrame, PublishFrames
from broker.protocols.amqp091.scanner import FrameScanner
from broker.queues.fifo.operations import DeadLetterReason
from broker.queues.fifo.x_death import dead_letter
from chaos.fuzz import pieces

FRAME_MAX = 1024
MESSAGE_MAX_BYTES = 2048

_TABLE = {
    "CC": ["copy"],
    "x-death": [{"count": 1, "queue": "q", "reason": "expired"}],
    "mixed": [1.5, True, None, b"\xff", Decimal("2.5"), tables.Timestamp(1), {"deep": [-1]}],
}


def examples() -> list[bytes]:
    full = properties.Properties("text/plain", None, _TABLE, 2, 4, "c", "r", "60", "m", 1, "t")
    publish = methods.method_frame(1, methods.BasicPublish("exchange", "key"))
    publish += frames.content_frames(1, properties.encode_properties(full), b"x" * 30, 28)
    declare = methods.method_frame(1, methods.QueueDeclare("q", arguments=_TABLE))
    others = [methods.method_frame(2, method()) for method in methods.METHODS.values()]
    return [b"\xff" + data for data in (publish * 2, declare, frames.HEARTBEAT_FRAME, *others)]


def check(data: bytes) -> None:
    """The first byte says how the rest is cut into reads."""
    scanner = FrameScanner(FRAME_MAX, MESSAGE_MAX_BYTES)
    for piece in pieces(data[1:], 1 + sum(data[:1]) ** 2):
        for event in scanner.feed(piece):
            if isinstance(event, PublishFrames):
                for message in event.messages:
                    with suppress(BrokerError):
                        _read(message)
            elif isinstance(event, MethodFrame):
                with suppress(BrokerError):
                    stored = tables.canonical(getattr(event.method, "arguments", {}))
                    tables.to_json(tables.decode_table(stored))
        assert scanner.buffered_bytes <= 2 * MESSAGE_MAX_BYTES + FRAME_MAX


def _read(message: Message) -> None:
    split_address(message[0])
    properties.inspect_properties(message[1])
    frames.deliver_parts(1, "tag", 1, False, [message], FRAME_MAX)
    dead_letter(message, "q", DeadLetterReason.EXPIRED, "dead", None, 0)
    properties.edit_headers(message[1], {"x-delivery-count": 1}, remove=["BCC"])
    properties.decode_properties(message[1])
