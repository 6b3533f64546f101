"""Field tables whose values keep their wire type, which client libraries choose by themselves."""

import struct
from collections.abc import Iterator, Mapping
from typing import Any, NamedTuple

import pika.data

_LAYOUTS = dict(zip("tbBsuIilfdT", "?bBhHiIqfdQ", strict=True))


class Typed(NamedTuple):
    """A value, and the letter of its wire type."""

    letter: str
    value: Any

    def __repr__(self) -> str:
        return f"{self.letter}:{self.value!r:.60}"


Table = Mapping[str, Any]  # A plain value gets the type that most libraries give it.

INTEGERS = [
    *(Typed(letter, 100) for letter in "bBsuIil"),
    *(Typed("l", value) for value in (-(2**63), -1, 0, 1, 2**31, 315_360_000_001, 2**63 - 1)),
]
OTHER_VALUES = [
    *(Typed(letter, 100) for letter in "fdT"),
    Typed("D", (2, 150)),
    Typed("t", True),
    Typed("S", "100"),
    Typed("S", ""),
    Typed("x", b"100"),
    Typed("V", None),
    Typed("A", [1, "two"]),
    Typed("F", {"inner": 1}),
]


def sized(data: bytes) -> bytes:
    return len(data).to_bytes(4) + data


def encode_table(table: Table) -> bytes:
    keys = (key.encode() for key in table)
    pairs = zip(keys, table.values(), strict=True)
    return sized(b"".join(bytes([len(key)]) + key + _encode(value) for key, value in pairs))


def _encode(given: Any) -> bytes:
    letters = {bool: "t", int: "l", str: "S", list: "A", dict: "F"}
    letter, value = given if isinstance(given, Typed) else (letters[type(given)], given)
    match letter:
        case "S" | "x":
            data = sized(value.encode() if isinstance(value, str) else value)
        case "A":
            data = sized(b"".join(map(_encode, value)))
        case "F":
            data = encode_table(value)
        case "D":
            data = struct.pack(">BI", *value)
        case "V":
            data = b""
        case _:
            data = struct.pack(f">{_LAYOUTS[letter]}", value)
    return letter.encode() + data


def flatten_table(data: bytes, path: str = "") -> Iterator[tuple[str, Typed]]:
    """Each value in a table that lacks its length, under a path such as `x-death.0.count`."""
    offset = 0
    while offset < len(data):
        start = offset + 1 + data[offset]
        key = data[offset + 1 : start].decode()
        _, offset = pika.data.decode_value(data, start)
        yield from _flatten(data[start:offset], path + key)


def _flatten(data: bytes, path: str) -> Iterator[tuple[str, Typed]]:
    letter, offset, count = chr(data[0]), 5, 0
    if letter == "F":
        yield path, Typed(letter, None)
        yield from flatten_table(data[offset:], f"{path}.")
    elif letter == "A":
        while offset < len(data):
            start, (_, offset) = offset, pika.data.decode_value(data, offset)
            yield from _flatten(data[start:offset], f"{path}.{count}")
            count += 1
        yield path, Typed(letter, count)
    else:
        yield path, Typed(letter, pika.data.decode_value(data, 0)[0])
