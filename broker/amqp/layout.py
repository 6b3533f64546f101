"""Derives each method's wire layout from the annotations of its fields."""

import re
from collections.abc import Callable, Sequence
from typing import Annotated, Any, ClassVar, Final, NamedTuple, TypeVar, get_type_hints

from msgspec import Struct
from msgspec.structs import astuple

from broker.amqp.errors import AmqpError, Reply
from broker.amqp.fields import Table, decode_table, encode_table
from broker.amqp.primitives import (
    long_string,
    read_exactly,
    read_sized,
    short_string,
    to_bytes,
    to_text,
)


class Codec(NamedTuple):
    """How one type of field is read and written."""

    read: Callable[[bytes, int], tuple[Any, int]]
    write: Callable[[Any], bytes]
    blank: object


def _unsigned(size_bytes: int) -> Codec:
    def read(data: bytes, offset: int) -> tuple[int, int]:
        raw, end = read_exactly(data, offset, size_bytes)
        return int.from_bytes(raw), end

    return Codec(read, lambda value: value.to_bytes(size_bytes), 0)


def _sized(
    prefix_bytes: int, decode: Callable[[bytes], Any], write: Callable[[Any], bytes]
) -> Codec:
    def read(data: bytes, offset: int) -> tuple[Any, int]:
        raw, end = read_sized(data, offset, prefix_bytes)
        return decode(raw), end

    return Codec(read, write, decode(b""))


def _decode_name(raw: bytes) -> str:
    try:
        return raw.decode()
    except UnicodeDecodeError:
        raise AmqpError(Reply.FRAME_ERROR, f"malformed UTF-8 in the name {raw!r}") from None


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

Octet = Annotated[int, OCTET]
Short = Annotated[int, SHORT]
Long = Annotated[int, LONG]
LongLong = Annotated[int, LONG_LONG]
ShortText = Annotated[str, SHORT_TEXT]  # Unlike a plain `str`, it need not be UTF-8.
LongText = Annotated[str, LONG_TEXT]

_PLAIN_TYPES: Final[dict[object, Codec]] = {bool: BIT, str: NAME, bytes: BINARY, Table: TABLE}


class Layout:
    """The fields of one method, between the reserved ones that callers never see."""

    def __init__(self, cls: type[Struct], before: Sequence[Codec], after: Sequence[Codec]) -> None:
        hints = get_type_hints(cls, include_extras=True)
        types = [hints[name] for name in cls.__struct_fields__]
        self._codecs = [_PLAIN_TYPES.get(type_) or type_.__metadata__[0] for type_ in types]
        self._before, self._after = before, after
        self._blank_before = b"".join(codec.write(codec.blank) for codec in before)
        self._blank_after = b"".join(codec.write(codec.blank) for codec in after)

    def decode(self, data: bytes, offset: int) -> list[Any]:
        for codec in self._before:
            _, offset = codec.read(data, offset)
        values: list[Any] = []
        bits = mask = 0
        for codec in self._codecs:
            if codec is BIT:
                if not mask:
                    bits, offset = codec.read(data, offset)
                mask = mask << 1 or 1
                values.append(bool(bits & mask))
            else:
                mask = 0
                value, offset = codec.read(data, offset)
                values.append(value)
        for codec in self._after:
            _, offset = codec.read(data, offset)
        if offset != len(data):
            raise AmqpError(Reply.FRAME_ERROR, f"{len(data) - offset} bytes follow the last field")
        return values

    def encode(self, method: Struct) -> bytes:
        data = bytearray(self._blank_before)
        mask = 0
        for codec, value in zip(self._codecs, astuple(method), strict=True):
            if codec is BIT:
                if not mask:
                    data.append(0)
                mask = mask << 1 or 1
                data[-1] |= mask if value else 0
            else:
                mask = 0
                data += codec.write(value)
        return bytes(data) + self._blank_after


class Method(Struct):
    CLASS_ID: ClassVar[int]
    METHOD_ID: ClassVar[int]
    NAME: ClassVar[str]  # As the specification spells it: "queue.declare-ok".
    LAYOUT: ClassVar[Layout]


M = TypeVar("M", bound=Method)


def method(
    class_id: int, method_id: int, before: Sequence[Codec] = (), after: Sequence[Codec] = ()
) -> Callable[[type[M]], type[M]]:
    """Declare a method's ids, and the reserved fields `before` and `after` its own."""

    def declare(cls: type[M]) -> type[M]:
        class_name, *words = re.findall("[A-Z][a-z]*", cls.__name__)
        cls.CLASS_ID, cls.METHOD_ID = class_id, method_id
        cls.NAME = f"{class_name}.{'-'.join(words)}".lower()
        cls.LAYOUT = Layout(cls, before, after)
        return cls

    return declare
