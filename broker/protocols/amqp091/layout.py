"""Derives each method's wire layout from the annotations of its fields."""

import re
from collections.abc import Callable, Sequence
from typing import Annotated, Any, ClassVar, Final, TypeVar, get_type_hints

from msgspec import Struct
from msgspec.structs import astuple

from broker.formats.field_codecs import (
    BINARY,
    BIT,
    LONG,
    LONG_LONG,
    LONG_TEXT,
    NAME,
    OCTET,
    SHORT,
    SHORT_TEXT,
    TABLE,
    FieldCodec,
)
from broker.formats.tables import Table
from broker.protocols.amqp091.errors import AmqpError, ReplyCode

Octet = Annotated[int, OCTET]
Short = Annotated[int, SHORT]
Long = Annotated[int, LONG]
LongLong = Annotated[int, LONG_LONG]
ShortText = Annotated[str, SHORT_TEXT]  # Unlike a plain `str`, it need not be UTF-8.
LongText = Annotated[str, LONG_TEXT]

TICKET: Final = [SHORT]  # A reserved field, left over from the access class of AMQP 0-8.

_PLAIN_TYPES: Final[dict[object, FieldCodec]] = {bool: BIT, str: NAME, bytes: BINARY, Table: TABLE}


class MethodLayout:
    """Encodes and decodes one method's fields, and hides its reserved fields from callers."""

    def __init__(
        self, cls: type[Struct], before: Sequence[FieldCodec], after: Sequence[FieldCodec]
    ) -> None:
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
            raise AmqpError(
                ReplyCode.FRAME_ERROR, f"{len(data) - offset} bytes follow the last field"
            )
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
    """The base of all AMQP methods. A subclass lists its fields in wire order."""

    CLASS_ID: ClassVar[int]
    METHOD_ID: ClassVar[int]
    NAME: ClassVar[str]  # As the specification spells it: "queue.declare-ok".
    LAYOUT: ClassVar[MethodLayout]


M = TypeVar("M", bound=Method)


def method(
    class_id: int,
    method_id: int,
    before: Sequence[FieldCodec] = (),
    after: Sequence[FieldCodec] = (),
) -> Callable[[type[M]], type[M]]:
    """Declare a method's ids, and the reserved fields `before` and `after` its own."""

    def declare(cls: type[M]) -> type[M]:
        class_name, *words = re.findall("[A-Z][a-z]*", cls.__name__)
        cls.CLASS_ID, cls.METHOD_ID = class_id, method_id
        cls.NAME = f"{class_name}.{'-'.join(words)}".lower()
        cls.LAYOUT = MethodLayout(cls, before, after)
        return cls

    return declare
