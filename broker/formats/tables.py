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
)
from broker.model.errors import BrokerError, InvalidRequestError, MalformedDataError

Table = dict[str, Any]

NESTING_MAX: Final = 64  # Tables and arrays, the outermost table included.

_SCALARS: Final = {
    ord(letter): struct.Struct(f">{code}")
    for letter, code in zip("tbBsuIilLfd", "?bBhHiIqqfd", strict=True)
}
_STRING, _BYTES, _TABLE, _VOID, _TIMESTAMP, _DECIMAL = b"SxFVTD"
_read_size: Final = struct.Struct(">I").unpack_from


class Timestamp(int):
    """Seconds since the epoch, in a field of the timestamp type."""

    __slots__ = ()


class Int32(int):
    """An integer that is encoded in 32 bits if it fits, for a client that expects that type."""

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
        key, value, end = _read_entry(data, offset, depth)
        yield key, value, data[offset:end]
        offset = end


def _decode_table(data: bytes, depth: int) -> Table:
    table: Table = {}
    offset, size = 0, len(data)
    while offset < size:
        key, value, offset = _read_entry(data, offset, depth)
        table.setdefault(key, value)
    return table


def _decode_array(data: bytes, depth: int) -> list[Any]:
    items: list[Any] = []
    offset, size = 0, len(data)
    while offset < size:
        item, offset = _read_value(data, offset, depth)
        items.append(item)
    return items


def _read_entry(data: bytes, offset: int, depth: int) -> tuple[str, Any, int]:
    key_end = offset + 1 + data[offset]
    if key_end >= len(data):
        read_exactly(data, read_sized(data, offset, 1)[1], 1)  # It raises, and says what is cut.
    value, end = _read_value(data, key_end, depth)
    return data[offset + 1 : key_end].decode("utf-8", "surrogateescape"), value, end


def _read_value(data: bytes, offset: int, depth: int) -> tuple[Any, int]:
    """A table may hold 100,000 values, so the common types are read without helpers."""
    letter, start = data[offset], offset + 1
    if letter == _VOID:
        return None, start
    if scalar := _SCALARS.get(letter):
        if (end := start + scalar.size) > len(data):
            read_exactly(data, start, scalar.size)  # It raises.
        return scalar.unpack_from(data, start)[0], end
    if letter in b"SxFA":
        if start + 4 > len(data) or (end := start + 4 + _read_size(data, start)[0]) > len(data):
            read_sized(data, start, 4)  # It raises.
        raw = data[start + 4 : end]
        if letter == _STRING:
            return raw.decode("utf-8", "surrogateescape"), end
        if letter == _BYTES:
            return raw, end
        decode = _decode_table if letter == _TABLE else _decode_array
        return decode(raw, _deeper(depth, MalformedDataError)), end
    if letter == _TIMESTAMP:
        raw, end = read_exactly(data, start, 8)
        return Timestamp.from_bytes(raw), end
    if letter == _DECIMAL:
        raw, end = read_exactly(data, start, 5)
        return Decimal(f"{int.from_bytes(raw[1:])}E-{raw[0]}"), end
    raise MalformedDataError(f"unknown field type {chr(letter)!r} in a table")


def _deeper(depth: int, error: type[BrokerError]) -> int:
    if depth >= NESTING_MAX:
        raise error(f"tables and arrays are nested more than {NESTING_MAX} deep")
    return depth + 1


def _encode_table(table: Table, depth: int, sort: bool) -> bytes:
    keys = sorted(table) if sort else table
    return b"".join([short_string(key) + _encode_value(table[key], depth, sort) for key in keys])


def _encode_value(value: object, depth: int, sort: bool) -> bytes:
    match value:
        case None:
            return b"V"
        case str():
            return b"S" + long_string(to_bytes(value))
        case bool():
            return b"t\x01" if value else b"t\x00"
        case Timestamp() if 0 <= value < 2**64:
            return b"T" + value.to_bytes(8)
        case Int32() if -(2**31) <= value < 2**31:
            return b"I" + value.to_bytes(4, signed=True)
        case int() if -(2**63) <= value < 2**63:
            return b"l" + value.to_bytes(8, signed=True)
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
