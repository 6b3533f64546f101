"""AMQP 1.0's type system, for messages and for the protocol's frames. Bad input raises ValueError.

Decoding does not keep the width of a number. Whatever must go out as it came in stays `Encoded`.
"""

import struct
from collections.abc import Callable, Iterator, Sequence
from decimal import Decimal
from functools import partial
from typing import Any, NamedTuple
from uuid import UUID

from broker.formats.primitives import to_bytes, to_text
from broker.formats.tables import Timestamp

NESTING_MAX = 32
# The most values that one decoder reads. A few bytes can encode a very large array.
VALUES_MAX = 16_384

DESCRIBED = 0x00
LISTS, MAPS = (0x45, 0xC0, 0xD0), (0xC1, 0xD1)
_WIDTHS = {0x4: 0, 0x5: 1, 0x6: 2, 0x7: 4, 0x8: 8, 0x9: 16}  # By a constructor's first digit.
_PREFIXES = {0xA: 1, 0xB: 4, 0xC: 1, 0xD: 4, 0xE: 1, 0xF: 4}
_COMPOUNDS = (0xC0, 0xC1, 0xD0, 0xD1, 0xE0, 0xF0)

Data = bytes | memoryview


class Symbol(str):
    """A string of the symbol type."""

    __slots__ = ()


class TimestampMs(int):
    """Milliseconds since the epoch, of the timestamp type."""

    __slots__ = ()


class Encoded(bytes):
    """A value that is in its wire form already."""

    __slots__ = ()


class Described(NamedTuple):
    """A value with the number or symbol that says what it means."""

    descriptor: Any
    value: Any


_signed = partial(int.from_bytes, signed=True)
_SIMPLE: dict[int, Callable[[bytes], Any]] = {
    0x40: lambda _: None,
    0x41: lambda _: True,
    0x42: lambda _: False,
    0x45: lambda _: [],
    0x56: any,
    0x72: lambda raw: struct.unpack(">f", raw)[0],
    0x82: lambda raw: struct.unpack(">d", raw)[0],
    0x73: lambda raw: raw.decode("utf-32-be"),
    0x83: lambda raw: TimestampMs(_signed(raw)),
    0x98: lambda raw: UUID(bytes=raw),
    **dict.fromkeys((0x43, 0x44, 0x50, 0x52, 0x53, 0x60, 0x70, 0x80), int.from_bytes),
    **dict.fromkeys((0x51, 0x54, 0x55, 0x61, 0x71, 0x81), _signed),
    **dict.fromkeys((0xA0, 0xB0, 0x74, 0x84, 0x94), bytes),  # Binary, and the decimals.
    **dict.fromkeys((0xA1, 0xB1), to_text),
    **dict.fromkeys((0xA3, 0xB3), lambda raw: Symbol(to_text(raw))),
}

# By constructor: the size of a value whose content is valid whatever it is. It is 0 if one byte
# after the constructor gives the content's size. Any other value is too large for `skip_flat`.
_MOST_FLAT_BYTES = 16 << 10
FLAT_SIZES = [_MOST_FLAT_BYTES + 1] * 256
for _code in _SIMPLE.keys() - {0x45, 0x73, 0xB0, 0xB1, 0xB3}:
    FLAT_SIZES[_code] = 1 + _WIDTHS[_code >> 4] if _code < 0xA0 else 0


class Decoder:
    """Decodes at most VALUES_MAX values in all. Use a new decoder for each message or frame."""

    def __init__(self) -> None:
        self._values_left = VALUES_MAX

    def described_values(self, data: Data) -> Iterator[tuple[Any, int, int, int]]:
        """Yield the descriptor, start, value's start and end of each described value in `data`."""
        start = 0
        while start < len(data):
            descriptor, at = self.read_descriptor(data, start)
            end = self.skip(data, at)
            yield descriptor, start, at, end
            start = end

    def read_descriptor(self, data: Data, at: int) -> tuple[Any, int]:
        """Return the descriptor of a described value, and where the value itself starts."""
        if _constructor(data, at) != DESCRIBED:
            raise ValueError("expected a described value")
        return self.read(data, at + 1, 1)

    def read(self, data: Data, at: int, depth: int = 0) -> tuple[Any, int]:
        """Return a value and its end offset."""
        if (code := _constructor(data, at)) != DESCRIBED:
            return self._read_as(code, data, at + 1, depth)
        descriptor, at = self.read(data, at + 1, depth := _deeper(depth))
        value, end = self.read(data, at, depth)
        return Described(descriptor, value), end

    def skip(self, data: Data, at: int) -> int:
        """Return a value's end offset, without looking inside the value."""
        code, at = self._read_constructor(data, at, 0)
        return _extent(code, data, at)[1]

    def split(self, data: Data, at: int = 0) -> list[Encoded]:
        """Return the items of a list, or the keys and values of a map, still encoded."""
        if (code := _constructor(data, at)) not in LISTS + MAPS:
            raise ValueError("expected a list or a map")
        start, end = _extent(code, data, at + 1)
        raw, items = data[start:end], []
        count, at = self._count(code, raw) if code >= 0xC0 else (0, 0)
        self._values_left -= count
        for _ in range(count):
            items.append(Encoded(raw[at : (at := self.skip(raw, at))]))
        return items

    def split_map(self, data: Data, at: int = 0) -> list[tuple[Any, Encoded]]:
        """Return a map's decoded keys with their encoded values. A null is an empty map."""
        if (code := _constructor(data, at)) == 0x40:
            return []
        if code not in MAPS:
            raise ValueError("expected a map")
        return [(self.read(key, 0)[0], value) for key, value in _pairs(self.split(data, at))]

    def count_value(self) -> None:
        """Count a value towards the limit. `skip` does not."""
        self._values_left -= 1
        if self._values_left < 0:
            raise _too_many_values()

    def _read_constructor(self, data: Data, at: int, depth: int) -> tuple[int, int]:
        while (code := _constructor(data, at)) == DESCRIBED:
            _, at = self.read(data, at + 1, _deeper(depth))
        return code, at + 1

    def _read_as(self, code: int, data: Data, at: int, depth: int) -> tuple[Any, int]:
        self.count_value()
        start, end = _extent(code, data, at)
        if simple := _SIMPLE.get(code):
            return simple(bytes(data[start:end])), end
        if code not in _COMPOUNDS:
            raise ValueError(f"{code:#x} is no type")
        return self._compound(code, memoryview(data)[start:end], _deeper(depth)), end

    def _count(self, code: int, raw: Data) -> tuple[int, int]:
        at = _PREFIXES[code >> 4]
        if (count := int.from_bytes(raw[:at])) > self._values_left:
            raise _too_many_values()
        return count, at

    def _compound(self, code: int, raw: memoryview, depth: int) -> Any:
        (count, at), items = self._count(code, raw), []
        is_array = code >= 0xE0 and count
        shared, at = self._read_constructor(raw, at, depth) if is_array else (None, at)
        for _ in range(count):
            if shared is None:
                item, at = self.read(raw, at, depth)
            else:
                item, at = self._read_as(shared, raw, at, depth)
            items.append(item)
        if code not in MAPS:
            return items
        try:
            return dict(_pairs(items))
        except TypeError:
            raise ValueError("a map's key is a list or a map") from None


def decode(data: Data) -> Any:
    """Return the first value in `data`."""
    return Decoder().read(data, 0)[0]


def skip_flat(data: bytes, at: int, kinds: tuple[int, ...]) -> int:
    """Check a list or a map of small, simple values, much faster than a decoder could.

    Returns its end offset, or 0 if only a decoder can tell. Raises IndexError if it is cut short.
    """
    if (code := data[at]) not in kinds or code < 0xC0:
        return 0
    if code < 0xD0:
        end, count, at = at + 2 + data[at + 1], data[at + 2], at + 3
    else:
        size_bytes, count = (int.from_bytes(data[at + n : at + n + 4]) for n in (1, 5))
        if size_bytes > _MOST_FLAT_BYTES or count > 255:
            return 0
        end, at = at + 5 + size_bytes, at + 9
    if code & count & 1:  # A map's last key has no value.
        return 0
    for _ in range(count):
        at += FLAT_SIZES[data[at]] or 2 + data[at + 1]
    return end if at == end else 0


def _pairs(items: list[Any]) -> Iterator[tuple[Any, Any]]:
    if len(items) % 2:
        raise ValueError("a map's last key has no value")
    return zip(items[::2], items[1::2], strict=True)


def _too_many_values() -> ValueError:
    return ValueError(f"there are more than {VALUES_MAX} values")


def _deeper(depth: int) -> int:
    if depth >= NESTING_MAX:
        raise ValueError(f"values are nested more than {NESTING_MAX} deep")
    return depth + 1


def _constructor(data: Data, at: int) -> int:
    if at >= len(data):
        raise ValueError("a value is missing")
    return data[at]


def _extent(code: int, data: Data, at: int) -> tuple[int, int]:
    if (width := _WIDTHS.get(code >> 4)) is None:
        if (prefix := _PREFIXES.get(code >> 4)) is None:
            raise ValueError(f"{code:#x} is no type")
        width, at = int.from_bytes(data[at : at + prefix]), at + prefix
    if at + width > len(data):
        raise ValueError("a value is cut short")
    return at, at + width


def described(code: int, value: object) -> Encoded:
    return Encoded(bytes((DESCRIBED, 0x53, code)) + write(value))


def ubyte(number: int) -> Encoded:
    return Encoded((0x50, number))


def ushort(number: int) -> Encoded:
    return Encoded(b"\x60" + number.to_bytes(2))


def uint(number: int) -> Encoded:
    return Encoded((0x52, number) if number < 256 else b"\x70" + number.to_bytes(4))


def ulong(number: int) -> Encoded:
    return Encoded((0x53, number) if number < 256 else b"\x80" + number.to_bytes(8))


def array(kind: type[str] | type[dict[Any, Any]], items: Sequence[Any]) -> Encoded:
    """Encode an array of strings, of symbols or of maps."""
    if kind is dict:
        code, parts = 0xD1, [(2 * len(each)).to_bytes(4) + _entries(each) for each in items]
    else:
        code, parts = 0xB3 if kind is Symbol else 0xB1, [_valid_utf8(each) for each in items]
    raw = b"".join([len(part).to_bytes(4) + part for part in parts])
    return Encoded(_counted(0xE0, len(items), code.to_bytes() + raw))


def text(value: str) -> Encoded:
    """Encode a string that must stay a string, even if it is not UTF-8."""
    return Encoded(_sized(0xA1, _valid_utf8(value)))


def without_last_nulls(fields: list[Any]) -> list[Any]:
    """A composite's last fields may be left out if they are null."""
    while fields and fields[-1] is None:
        fields.pop()
    return fields


def write(value: object) -> bytes:
    """Takes whatever a decoder or a field table gives. Text that is not UTF-8 becomes binary."""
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
            return write(TimestampMs(min(value * 1000, 2**63 - 1)))
        case TimestampMs():
            return b"\x83" + value.to_bytes(8, signed=True)
        case int() if -128 <= value < 128:
            return b"\x55" + value.to_bytes(signed=True)
        case int():
            return ulong(value) if value >= 2**63 else b"\x81" + value.to_bytes(8, signed=True)
        case float() | Decimal():
            return b"\x82" + struct.pack(">d", value)
        case UUID():
            return b"\x98" + value.bytes
        case Described():
            return b"\x00" + write(value.descriptor) + write(value.value)
        case list():
            return _counted(0xC0, len(value), b"".join(map(write, value))) if value else b"\x45"
        case dict():
            return _counted(0xC1, 2 * len(value), _entries(value))
    return b"\x40"


def _valid_utf8(value: str) -> bytes:
    return value.encode(errors="replace")


def _entries(table: dict[Any, Any]) -> bytes:
    return b"".join([write(key) + write(value) for key, value in table.items()])


def size_prefix(code: int, size_bytes: int) -> bytes:
    """The bytes before a value of variable width. `code` is that of the type's short form."""
    if size_bytes < 256:
        return bytes((code, size_bytes))
    return bytes((code + 0x10,)) + size_bytes.to_bytes(4)


def _sized(code: int, raw: bytes) -> bytes:
    return size_prefix(code, len(raw)) + raw


def _counted(code: int, count: int, raw: bytes) -> bytes:
    return _sized(code, count.to_bytes(1 if len(raw) < 255 else 4) + raw)
