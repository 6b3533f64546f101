"""The field types of AMQP 0-9-1, which its methods and its message properties share."""

from collections.abc import Callable
from typing import Any, Final, NamedTuple

from broker.formats.primitives import (
    long_string,
    read_exactly,
    read_sized,
    short_string,
    to_bytes,
    to_text,
)
from broker.formats.tables import decode_table, encode_table
from broker.model.errors import MalformedDataError


class FieldCodec(NamedTuple):
    """How one type of field is read and written."""

    read: Callable[[bytes, int], tuple[Any, int]]
    write: Callable[[Any], bytes]
    blank: object


def _unsigned(size_bytes: int) -> FieldCodec:
    def read(data: bytes, offset: int) -> tuple[int, int]:
        raw, end = read_exactly(data, offset, size_bytes)
        return int.from_bytes(raw), end

    return FieldCodec(read, lambda value: value.to_bytes(size_bytes), 0)


def _sized(
    prefix_bytes: int, decode: Callable[[bytes], Any], write: Callable[[Any], bytes]
) -> FieldCodec:
    def read(data: bytes, offset: int) -> tuple[Any, int]:
        raw, end = read_sized(data, offset, prefix_bytes)
        return decode(raw), end

    return FieldCodec(read, write, decode(b""))


def _decode_name(raw: bytes) -> str:
    try:
        return raw.decode()
    except UnicodeDecodeError:
        raise MalformedDataError(f"malformed UTF-8 in the name {raw!r}") from None


OCTET: Final = _unsigned(1)
SHORT: Final = _unsigned(2)
LONG: Final = _unsigned(4)
LONG_LONG: Final = _unsigned(8)
BIT: Final = _unsigned(1)  # Neighbouring bits share one octet.
NAME: Final = _sized(1, _decode_name, short_string)
SHORT_TEXT: Final = _sized(1, to_text, short_string)
LONG_TEXT: Final = _sized(4, to_text, lambda text: long_string(to_bytes(text)))
BINARY: Final = _sized(4, bytes, long_string)
TABLE: Final = _sized(4, decode_table, lambda table: long_string(encode_table(table)))
