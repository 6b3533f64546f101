"""What the scanner finds in a client's bytes."""

from msgspec import Struct

from broker.amqp.errors import AmqpError
from broker.amqp.message import Message
from broker.amqp.methods import Method


class Publishes(Struct):
    """A run of consecutive, complete publishes to one address. Their properties are unchecked."""

    channel: int
    mandatory: bool
    immediate: bool
    address: bytes
    messages: list[Message]
    size_bytes: int  # Of the bodies and the properties.


class Acks(Struct):
    """A run of consecutive acks, each of a single delivery."""

    channel: int
    tags: list[int]


class Command(Struct):
    """Any other method."""

    channel: int
    method: Method


class Fault(Struct):
    """Bad input. Nothing follows one whose error closes the connection."""

    channel: int
    error: AmqpError
    class_id: int = 0
    method_id: int = 0


Event = Publishes | Acks | Command | Fault
