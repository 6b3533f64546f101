"""AMQP 1.0's type system, as far as messages need it. Bad input raises ValueError."""

import struct
from collections.abc import Iterator
from decimal import Decimal
from typing import Any
from uuid import UUID

from broker.formats.primitives import to_bytes, to_text
from broker.formats.tables import Timestamp

NESTING_MAX = 32
# The most values that one decoder reads. A few bytes can encode a very large array.
VALUES_MAX = 16_384

_DESCRIBED = 0x00
_WIDTHS = {0x4: 0, 0x5: 1, 0x6: 2, 0x7: 4, 0x8: 8, 0x9: 16}  # By a constructor's first digit.
_PREFIXES = {0xA: 1, 0xB: 4, 0xC: 1, 0xD: 4, 0xE: 1, 0xF: 4}
_CONSTANTS = {0x40: None, 0x41: True, 0x42: False, 0x43: 0, 0x44: 0, 0x45: ()}
_UNSIGNED = (0x50, 0x52, 0x53, 0x60, 0x70, 0x80)
_SIGNED = (0x51, 0x54, 0x55, 0x61, 0x71, 0x81)

_Data = bytes | memoryview


class Symbol(str):
    """A string that is written as an AMQP 1.0 symbol."""

    __slots__ = ()


class Encoded(bytes):
    """A value that is in its wire form already."""

    __slots__ = ()


class Decoder:
    """Decodes AMQP 1.0 values, at most VALUES_MAX in all. Use a new decoder for each message."""

    def __init__(self) -> None:
        self._values_left = VALUES_MAX

    def described_values(self, data: _Data) -> Iterator[tuple[Any, int, int, int]]:
        """Yield the descriptor, start, value's start and end of each described value in `data`."""
        start = 0
        while start < len(data):
            if data[start] != _DESCRIBED:
                raise ValueError("expected a described value")
            descriptor, at = self.read(data, start + 1)
            _, end = _extent(_constructor(data, at), data, at + 1)
            yield descriptor, start, at, end
            start = end

    def read(self, data: _Data, at: int, depth: int = 0) -> tuple[Any, int]:
        """Return a field-table value or a UUID, and its end offset. Descriptors are skipped."""
        code, at = self._read_constructor(data, at, depth)
        return self._read_as(code, data, at, depth)

    def _read_constructor(self, data: _Data, at: int, depth: int) -> tuple[int, int]:
        if depth > NESTING_MAX:
            raise ValueError("values are nested too deep")
        while (code := _constructor(data, at)) == _DESCRIBED:
            _, at = self.read(data, at + 1, depth + 1)
        return code, at + 1

    def _read_as(self, code: int, data: _Data, at: int, depth: int) -> tuple[Any, int]:
        if not self._values_left:
            raise ValueError("too many values")
        self._values_left -= 1
        start, end = _extent(code, data, at)
        if code >= 0xC0:
            return self._compound(code, memoryview(data)[start:end], depth + 1), end
        return _simple(code, bytes(data[start:end])), end

    def _compound(self, code: int, raw: memoryview, depth: int) -> Any:
        at = _PREFIXES[code >> 4]
        count, items = int.from_bytes(raw[:at]), []
        if count > len(raw):  # An array of nulls could otherwise be of any length.
            raise ValueError("more items than bytes")
        shared, at = self._read_constructor(raw, at, depth) if code >= 0xE0 else (None, at)
        for _ in range(count):
            if shared is None:
                item, at = self.read(raw, at, depth)
            else:
                item, at = self._read_as(shared, raw, at, depth)
            items.append(item)
        if code in (0xC1, 0xD1):
            pairs = zip(items[::2], items[1::2], strict=True)
            return {key: value for key, value in pairs if isinstance(key, str)}
        return items


def _constructor(data: _Data, at: int) -> int:
    if at >= len(data):
        raise ValueError("a value is missing")
    return data[at]


def _extent(code: int, data: _Data, at: int) -> tuple[int, int]:
    if (width := _WIDTHS.get(code >> 4)) is None:
        if (prefix := _PREFIXES.get(code >> 4)) is None:
            raise ValueError(f"{code:#x} is no type")
        width, at = int.from_bytes(data[at : at + prefix]), at + prefix
    if at + width > len(data):
        raise ValueError("a value is cut short")
    return at, at + width


def _simple(code: int, raw: bytes) -> Any:
    if code in (0xA1, 0xB1, 0xA3, 0xB3):
        return to_text(raw)
    if code in _CONSTANTS:
        return _CONSTANTS[code]
    if code in _UNSIGNED or code in _SIGNED:
        return int.from_bytes(raw, signed=code in _SIGNED)
    match code:
        case 0x56:
            return raw != b"\0"
        case 0x72 | 0x82:
            return struct.unpack(">f" if code == 0x72 else ">d", raw)[0]
        case 0x73:
            return raw.decode("utf-32-be")
        case 0x83:
            return Timestamp(max(0, int.from_bytes(raw, signed=True) // 1000))
        case 0x98:
            return UUID(bytes=raw)
    return raw  # Binary, or a decimal.


def described(code: int, value: object) -> bytes:
    return bytes((_DESCRIBED, 0x53, code)) + write(value)


def write(value: object) -> bytes:
    """Takes whatever a field table can hold. Text that is not UTF-8 becomes binary."""
    match value:
        case Encoded():
            return value
        case bytes():
            return _sized(0xA0, value)
        case Symbol():
            return _sized(0xA3, to_bytes(value))
        case str():
            try:
                return _sized(0xA1, value.encode())
            except UnicodeError:
                return _sized(0xA0, to_bytes(value))
        case bool():
            return b"\x41" if value else b"\x42"
        case Timestamp():
            return b"\x83" + min(value * 1000, 2**63 - 1).to_bytes(8)
        case int() if -128 <= value < 128:
            return b"\x55" + value.to_bytes(signed=True)
        case int():
            return b"\x81" + value.to_bytes(8, signed=True)
        case float() | Decimal():
            return b"\x82" + struct.pack(">d", value)
        case UUID():
            return b"\x98" + value.bytes
        case list():
            return _counted(0xC0, value)
        case dict():
            return _counted(0xC1, [part for pair in value.items() for part in pair])
    return b"\x40"


def _sized(code: int, raw: bytes) -> bytes:
    if len(raw) < 256:
        return bytes((code, len(raw))) + raw
    return bytes((code + 0x10,)) + len(raw).to_bytes(4) + raw


def _counted(code: int, items: list[Any]) -> bytes:
    raw = b"".join(map(write, items))
    return _sized(code, len(items).to_bytes(1 if len(raw) < 255 else 4) + raw)
