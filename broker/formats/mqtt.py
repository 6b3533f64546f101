"""MQTT's messages, and the integers, strings and properties from which its packets are built."""

from collections.abc import Callable, Container
from enum import IntEnum
from typing import Any, Final, NamedTuple

from msgspec import Struct

from broker.formats.primitives import read_exactly, read_sized
from broker.model.errors import MalformedDataError

MAX_STRING_BYTES: Final = 0xFFFF
MAX_VARINT: Final = (1 << 28) - 1
MESSAGE_OVERHEAD_BYTES: Final = 64


class Publication(Struct, array_like=True, gc=False):
    """Consecutive MQTT messages that differ only in their payloads. This is their stored form."""

    topic: str
    qos: int
    retain: bool
    properties: bytes  # The MQTT 5 properties that subscribers get unchanged, without a length.
    expiry_ms: int | None
    payloads: list[bytes]

    def with_payloads(self, payloads: list[bytes]) -> "Publication":
        return Publication(
            self.topic, self.qos, self.retain, self.properties, self.expiry_ms, payloads
        )

    @property
    def overhead_bytes(self) -> int:
        """What each message is taken to need besides its payload."""
        return len(self.topic) + len(self.properties) + MESSAGE_OVERHEAD_BYTES

    @property
    def size_bytes(self) -> int:
        return sum(map(len, self.payloads)) + len(self.payloads) * self.overhead_bytes


# Integers and strings. Each reader returns its value and the offset after it.


def varint(value: int) -> bytes:
    if value < 0x80:
        return value.to_bytes()
    return (value & 0x7F | 0x80).to_bytes() + varint(value >> 7)


def read_varint(data: bytes, offset: int) -> tuple[int, int]:
    value = 0
    for shift in (0, 7, 14, 21):
        (byte,), offset = read_exactly(data, offset, 1)
        value |= (byte & 0x7F) << shift
        if byte < 0x80:
            return value, offset
    raise MalformedDataError("a variable byte integer is longer than four bytes")


def read_integer(data: bytes, offset: int, size_bytes: int) -> tuple[int, int]:
    raw, offset = read_exactly(data, offset, size_bytes)
    return int.from_bytes(raw), offset


def binary(data: bytes) -> bytes:
    return len(data).to_bytes(2) + data


def read_binary(data: bytes, offset: int) -> tuple[bytes, int]:
    return read_sized(data, offset, 2)


def string(text: str) -> bytes:
    return binary(text.encode())


def read_string(data: bytes, offset: int) -> tuple[str, int]:
    raw, offset = read_binary(data, offset)
    if (text := as_string(raw)) is None:
        raise MalformedDataError("a string is not valid UTF-8, or contains U+0000")
    return text, offset


def as_string(data: bytes) -> str | None:
    """The text of these bytes, unless MQTT forbids them as a string."""
    try:
        return None if 0 in data or len(data) > MAX_STRING_BYTES else data.decode()
    except UnicodeDecodeError:
        return None


def _read_pair(data: bytes, offset: int) -> tuple[tuple[str, str], int]:
    name, offset = read_string(data, offset)
    value, offset = read_string(data, offset)
    return (name, value), offset


# Properties


class Property(IntEnum):
    """The identifiers of MQTT 5's properties that Leveret reads or writes."""

    PAYLOAD_FORMAT = 0x01
    MESSAGE_EXPIRY = 0x02
    CONTENT_TYPE = 0x03
    RESPONSE_TOPIC = 0x08
    CORRELATION_DATA = 0x09
    SUBSCRIPTION_IDENTIFIER = 0x0B
    SESSION_EXPIRY = 0x11
    ASSIGNED_CLIENT_ID = 0x12
    SERVER_KEEP_ALIVE = 0x13
    AUTHENTICATION_METHOD = 0x15
    AUTHENTICATION_DATA = 0x16
    REQUEST_PROBLEM_INFORMATION = 0x17
    WILL_DELAY = 0x18
    REQUEST_RESPONSE_INFORMATION = 0x19
    SERVER_REFERENCE = 0x1C
    REASON_STRING = 0x1F
    RECEIVE_MAXIMUM = 0x21
    TOPIC_ALIAS_MAXIMUM = 0x22
    TOPIC_ALIAS = 0x23
    USER_PROPERTY = 0x26
    MAXIMUM_PACKET_SIZE = 0x27


# The value of a property that may be repeated is a list.
Properties = dict[Property, Any]
_REPEATABLE: Final = (Property.USER_PROPERTY, Property.SUBSCRIPTION_IDENTIFIER)


class _Codec(NamedTuple):
    """Reads and writes one type of property value."""

    read: Callable[[bytes, int], tuple[Any, int]]
    write: Callable[[Any], bytes]


def _integer(size_bytes: int) -> _Codec:
    return _Codec(
        lambda data, offset: read_integer(data, offset, size_bytes),
        lambda value: int.to_bytes(value, size_bytes),
    )


_STRING, _BINARY = _Codec(read_string, string), _Codec(read_binary, binary)
_CODECS: Final = {
    Property.PAYLOAD_FORMAT: _integer(1),
    Property.MESSAGE_EXPIRY: _integer(4),
    Property.CONTENT_TYPE: _STRING,
    Property.RESPONSE_TOPIC: _STRING,
    Property.CORRELATION_DATA: _BINARY,
    Property.SUBSCRIPTION_IDENTIFIER: _Codec(read_varint, varint),
    Property.SESSION_EXPIRY: _integer(4),
    Property.ASSIGNED_CLIENT_ID: _STRING,
    Property.SERVER_KEEP_ALIVE: _integer(2),
    Property.AUTHENTICATION_METHOD: _STRING,
    Property.AUTHENTICATION_DATA: _BINARY,
    Property.REQUEST_PROBLEM_INFORMATION: _integer(1),
    Property.WILL_DELAY: _integer(4),
    Property.REQUEST_RESPONSE_INFORMATION: _integer(1),
    Property.SERVER_REFERENCE: _STRING,
    Property.REASON_STRING: _STRING,
    Property.RECEIVE_MAXIMUM: _integer(2),
    Property.TOPIC_ALIAS_MAXIMUM: _integer(2),
    Property.TOPIC_ALIAS: _integer(2),
    Property.USER_PROPERTY: _Codec(_read_pair, lambda pair: string(pair[0]) + string(pair[1])),
    Property.MAXIMUM_PACKET_SIZE: _integer(4),
}


def decode_properties(data: bytes, allowed: Container[int] = _CODECS) -> Properties:
    """Decode properties without their length prefix."""
    properties: Properties = {}
    offset = 0
    while offset < len(data):
        if data[offset] not in allowed:
            raise MalformedDataError(f"property 0x{data[offset]:02X} is not allowed in this packet")
        name = Property(data[offset])
        value, offset = _CODECS[name].read(data, offset + 1)
        if name in _REPEATABLE:
            properties.setdefault(name, []).append(value)
        elif name in properties:
            raise MalformedDataError(f"property 0x{name:02X} is given twice")
        else:
            properties[name] = value
    return properties


def encode_properties(properties: Properties) -> bytes:
    """Encode properties without their length prefix. Those that are None are left out."""
    return b"".join(
        name.to_bytes() + _CODECS[name].write(each)
        for name, value in properties.items()
        if value is not None
        for each in (value if name in _REPEATABLE else (value,))
    )
