"""A client's bytes, through the frame scanner and everything that reads inside a message."""

from contextlib import suppress
from decimal import Decimal

from broker.amqp import fields, frames, methods, properties
from broker.amqp.errors import AmqpError
from broker.amqp.events import Command, Publishes
from broker.amqp.message import Message, split_address
from broker.amqp.scanner import Scanner
from broker.queues.deaths import dead_letter
from broker.queues.operations import Death
from chaos.fuzz import pieces

FRAME_MAX = 1024
MESSAGE_MAX_BYTES = 2048

_TABLE = {
    "CC": ["copy"],
    "x-death": [{"count": 1, "queue": "q", "reason": "expired"}],
    "mixed": [1.5, True, None, b"\xff", Decimal("2.5"), fields.Timestamp(1), {"deep": [-1]}],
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
    scanner = Scanner(FRAME_MAX, MESSAGE_MAX_BYTES)
    for piece in pieces(data[1:], 1 + sum(data[:1]) ** 2):
        for event in scanner.feed(piece):
            if isinstance(event, Publishes):
                for message in event.messages:
                    with suppress(AmqpError):
                        _read(message)
            elif isinstance(event, Command):
                with suppress(AmqpError):
                    stored = fields.canonical(getattr(event.method, "arguments", {}))
                    fields.to_json(fields.decode_table(stored))
        assert scanner.buffered_bytes <= 2 * MESSAGE_MAX_BYTES + FRAME_MAX


def _read(message: Message) -> None:
    split_address(message[0])
    properties.inspect_properties(message[1])
    frames.deliver_frames(1, "tag", 1, False, [message], FRAME_MAX)
    dead_letter(message, "q", Death.EXPIRED, "dead", None, 0)
    properties.edit_headers(message[1], {"x-delivery-count": 1}, remove=["BCC"])
    properties.decode_properties(message[1])
