"""The fields of a message that filter expressions can test."""

from typing import Any, NamedTuple
from uuid import UUID

from broker.formats.amqp10_message import (
    APPLICATION,
    PROPERTIES,
    PROPERTY_NAMES,
    fields_of,
    read_sections,
)
from broker.formats.primitives import to_text
from broker.formats.properties import inspect_properties, split_native

DEFAULT_PRIORITY = 4


class MessageFields(NamedTuple):
    """A stored AMQP 1.0 message's priority, properties and application properties."""

    priority: int
    properties: dict[str, Any]  # By their names in the specification, without those that are null.
    application: dict[Any, Any]
    decoded: dict[bytes, object]  # The binary values that an expression has used so far.

    @staticmethod
    def of(stored: bytes) -> "MessageFields":
        """Raises ValueError."""
        sections = read_sections(split_native(stored)[2])
        values = fields_of(sections.get(PROPERTIES), len(PROPERTY_NAMES))
        pairs = zip(PROPERTY_NAMES, values, strict=True)
        priority = inspect_properties(stored).priority
        return MessageFields(
            DEFAULT_PRIORITY if priority is None else priority,
            {name: value for name, value in pairs if value is not None},
            sections.get(APPLICATION) or {},
            {},
        )

    def comparable(self, value: object) -> object:
        """Decode a binary value only once, since that takes over 1 ms for the longest."""
        if not isinstance(value, bytes):
            return comparable(value)
        if value not in self.decoded:
            self.decoded[value] = comparable(value)
        return self.decoded[value]


def comparable(value: object) -> object:
    """As in RabbitMQ, strings, symbols, binaries and UUIDs compare by their bytes."""
    if isinstance(value, UUID):
        return to_text(value.bytes)
    return to_text(value) if isinstance(value, bytes) else value


def is_equal(left: object, right: object) -> bool:
    """Numbers compare whatever their types, but a boolean is no number."""
    is_alike = isinstance(left, bool) == isinstance(right, bool)
    return is_alike and comparable(left) == comparable(right)
