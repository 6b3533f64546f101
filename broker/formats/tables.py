"""Field tables. The type letters are RabbitMQ's, which differ from the specification's."""

import base64
import math
import struct
from collections.abc import Iterator
from decimal import Decimal
from typing import Any, Final

from broker.formats.primitives import (
    long_string,
    read_exactly,
    read_sized,
    short_string,
    to_bytes,
    to_text,
)
from broker.model.errors import BrokerError, InvalidRequestError, MalformedDataError

Table = dict[str, Any]

NESTING_MAX: Final = 64  # Tables and arrays, the outermost table included.

_SCALARS: Final = {
    b"t": struct.Struct(">?"),
    b"b": struct.Struct(">b"),
    b"B": struct.Struct(">B"),
    b"s": struct.Struct(">h"),
    b"u": struct.Struct(">H"),
    b"I": struct.Struct(">i"),
    b"i": struct.Struct(">I"),
    b"l": struct.Struct(">q"),
    b"L": struct.Struct(">q"),
    b"f": struct.Struct(">f"),
    b"d": struct.Struct(">d"),
}


class Timestamp(int):
    """Seconds since the epoch, in a field of the timestamp type."""

    __slots__ = ()


def decode_table(data: bytes) -> Table:
    """Decode a table without its length prefix. Of two equal keys the first counts."""
    return _decode_table(data, depth=1)


def encode_table(table: Table) -> bytes:
    """Encode a table without its length prefix. Integers get 64 bits, as RabbitMQ's own do."""
    return _encode_table(table, depth=1, sort=False)


def canonical(table: Table) -> bytes:
    """An encoding that is the same whatever the order of keys and the width of integers."""
    return _encode_table(table, depth=1, sort=True)


def table_entries(data: bytes, depth: int = 1) -> Iterator[tuple[str, Any, bytes]]:
    """Each entry's key, its value, and the wire bytes of both."""
    offset = 0
    while offset < len(data):
        key, value_offset = read_sized(data, offset, 1)
        value, end = _read_value(data, value_offset, depth)
        yield to_text(key), value, data[offset:end]
        offset = end


def _decode_table(data: bytes, depth: int) -> Table:
    table: Table = {}
    for key, value, _ in table_entries(data, depth):
        table.setdefault(key, value)
    return table


def _decode_array(data: bytes, depth: int) -> list[Any]:
    items, offset = [], 0
    while offset < len(data):
        item, offset = _read_value(data, offset, depth)
        items.append(item)
    return items


def _read_value(data: bytes, offset: int, depth: int) -> tuple[Any, int]:
    letter, offset = read_exactly(data, offset, 1)
    if scalar := _SCALARS.get(letter):
        raw, offset = read_exactly(data, offset, scalar.size)
        return scalar.unpack(raw)[0], offset
    match letter:
        case b"S":
            raw, offset = read_sized(data, offset, 4)
            return to_text(raw), offset
        case b"F" | b"A":
            raw, offset = read_sized(data, offset, 4)
            decode = _decode_table if letter == b"F" else _decode_array
            return decode(raw, _deeper(depth, MalformedDataError)), offset
        case b"V":
            return None, offset
        case b"T":
            raw, offset = read_exactly(data, offset, 8)
            return Timestamp.from_bytes(raw), offset
        case b"x":
            return read_sized(data, offset, 4)
        case b"D":
            raw, offset = read_exactly(data, offset, 5)
            return Decimal(f"{int.from_bytes(raw[1:])}E-{raw[0]}"), offset
    raise MalformedDataError(f"unknown field type {chr(letter[0])!r} in a table")


def _deeper(depth: int, error: type[BrokerError]) -> int:
    if depth >= NESTING_MAX:
        raise error(f"tables and arrays are nested more than {NESTING_MAX} deep")
    return depth + 1


def _encode_table(table: Table, depth: int, sort: bool) -> bytes:
    keys = sorted(table) if sort else table
    return b"".join([short_string(key) + _encode_value(table[key], depth, sort) for key in keys])


def _encode_value(value: object, depth: int, sort: bool) -> bytes:
    match value:
        case str():
            return b"S" + long_string(to_bytes(value))
        case bool():
            return b"t\x01" if value else b"t\x00"
        case Timestamp() if 0 <= value < 2**64:
            return b"T" + value.to_bytes(8)
        case int() if -(2**63) <= value < 2**63:
            return b"l" + value.to_bytes(8, signed=True)
        case None:
            return b"V"
        case float():
            return b"d" + struct.pack(">d", value)
        case bytes():
            return b"x" + long_string(value)
        case Decimal() if value.is_finite():
            return b"D" + _encode_decimal(value)
        case dict():
            depth = _deeper(depth, InvalidRequestError)
            return b"F" + long_string(_encode_table(value, depth, sort))
        case list() | tuple():
            depth = _deeper(depth, InvalidRequestError)
            return b"A" + long_string(b"".join([_encode_value(v, depth, sort) for v in value]))
    raise _unencodable(value)


def _encode_decimal(value: Decimal) -> bytes:
    scale = max(0, -int(value.as_tuple().exponent))
    try:
        return struct.pack(">BI", scale, int(value.scaleb(scale)))
    except struct.error:
        raise _unencodable(value) from None


def _unencodable(value: object) -> BrokerError:
    return InvalidRequestError(f"no AMQP field type can hold {value!r}")


def to_json(table: Table) -> dict[str, Any]:
    """The table as values that any JSON encoder takes."""
    return {_json_text(to_bytes(key)): _json_value(value) for key, value in table.items()}


def from_json(obj: object) -> Table:
    """Check that a decoded JSON object can be a table, and return it as one."""
    if obj is None or obj == []:  # Erlang tools write an empty table as [].
        return {}
    if not isinstance(obj, dict):
        raise InvalidRequestError(f"expected a JSON object, got {obj!r:.60}")
    return decode_table(encode_table(obj))


def _json_value(value: object) -> object:
    match value:
        case str():
            return _json_text(to_bytes(value))
        case bytes():
            return _json_text(value)
        case Timestamp():
            return int(value)
        case Decimal():
            return float(value)
        case float() if not math.isfinite(value):
            return str(value)
        case dict():
            return to_json(value)
        case list() | tuple():
            return [_json_value(item) for item in value]
    return value


def _json_text(data: bytes) -> str:
    try:
        return data.decode()
    except UnicodeDecodeError:
        return f"Not UTF-8, base64 is: {base64.b64encode(data).decode()}"
