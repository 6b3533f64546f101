"""What the scanner finds in a client's bytes."""

from msgspec import Struct

from broker.core.run_splitter import PublishBatch
from broker.protocols.amqp091.errors import AmqpError
from broker.protocols.amqp091.methods import Method


class PublishFrames(PublishBatch):
    """A run of consecutive, complete publishes on one channel."""

    channel: int
    immediate: bool


class AckFrames(Struct):
    """A run of consecutive acks, each of a single delivery."""

    channel: int
    tags: list[int]


class MethodFrame(Struct):
    """A decoded method that is neither a publish nor a single ack."""

    channel: int
    method: Method


class BadInput(Struct):
    """A frame that breaks the protocol. No event follows if its error closes the connection."""

    channel: int
    error: AmqpError
    class_id: int = 0
    method_id: int = 0


Event = PublishFrames | AckFrames | MethodFrame | BadInput
