"""Encodes and decodes the specification's composite types, from the annotations of their fields."""

from collections.abc import Callable
from functools import cache
from typing import Annotated, Any, ClassVar, NamedTuple, get_type_hints

from msgspec import Struct
from msgspec.structs import astuple, fields

from broker.formats import amqp10
from broker.formats.amqp10 import Data, Decoder, Encoded, Symbol

_NULL = b"\x40"


class Composite(Struct):
    """A described list whose items are the subclass's fields, in order. A null is the default."""

    CODE: ClassVar[int]
    NAME: ClassVar[str]

    def encode(self) -> Encoded:
        pairs = zip(_fields_of(type(self)), astuple(self), strict=True)
        items = [None if value is None else field.kind.write(value) for field, value in pairs]
        return amqp10.described(self.CODE, amqp10.without_last_nulls(items))


class Kind(NamedTuple):
    """How to read and write one type of field. `read` raises ValueError for any other type."""

    read: Callable[[Decoder, Encoded], Any]
    write: Callable[[Any], object] = lambda value: value


class _Field(NamedTuple):
    """One field of a composite."""

    name: str
    kind: Kind
    is_required: bool


@cache
def _fields_of(composite: type[Composite]) -> list[_Field]:
    hints = get_type_hints(composite, include_extras=True)
    return [_Field(f.name, _kind_in(hints[f.name]), f.required) for f in fields(composite)]


def _kind_in(hint: Any) -> Kind:
    annotated = hint if hasattr(hint, "__metadata__") else hint.__args__[0]  # It may be optional.
    kind: Kind = annotated.__metadata__[0]
    return kind


class CompositeReader:
    """Decodes any one of several composites, which their descriptors tell apart."""

    def __init__(self, *composites: type[Composite]) -> None:
        self._by_descriptor: dict[object, type[Composite]] = {
            descriptor: each
            for each in composites
            for descriptor in (each.CODE, f"amqp:{each.NAME}:list")
        }

    def read(self, decoder: Decoder, data: Data, at: int) -> tuple[Any, int]:
        """Return the composite and its end offset. Raises ValueError."""
        descriptor, at = decoder.read_descriptor(data, at)
        is_name = isinstance(descriptor, int | str)
        if (composite := self._by_descriptor.get(descriptor) if is_name else None) is None:
            raise ValueError(f"the descriptor {descriptor!r:.60} is not expected here")
        end = decoder.skip(data, at)
        if data[at] not in amqp10.LISTS:
            raise ValueError(f"{composite.NAME} is not a list")
        values, items = {}, iter(decoder.split(data, at))
        for name, kind, is_required in _fields_of(composite):
            try:
                if (item := next(items, _NULL)) != _NULL:
                    values[name] = kind.read(decoder, Encoded(item))
                elif is_required:
                    raise ValueError("it is mandatory")
            except ValueError as error:
                field = name.rstrip("_").replace("_", "-")
                raise ValueError(f"the field {field} of {composite.NAME}: {error}") from None
        return composite(**values), end


def one_of(*composites: type[Composite]) -> Kind:
    reader = CompositeReader(*composites)
    return Kind(lambda decoder, raw: reader.read(decoder, raw, 0)[0], Composite.encode)


def _checked(name: str, is_valid: Callable[[Any], bool]) -> Callable[[Decoder, Encoded], Any]:
    def read(decoder: Decoder, raw: Encoded) -> Any:
        if not is_valid(value := decoder.read(raw, 0)[0]):
            raise ValueError(f"expected {name}")
        return value

    return read


def _unsigned(bits: int, write: Callable[[int], Encoded]) -> Kind:
    name = f"an unsigned number of {bits} bits"
    return Kind(_checked(name, lambda n: type(n) is int and 0 <= n < 1 << bits), write)


def _of_type(name: str, kind: type) -> Callable[[Decoder, Encoded], Any]:
    return _checked(name, lambda value: isinstance(value, kind))


def _read_symbols(decoder: Decoder, raw: Encoded) -> tuple[str, ...]:
    """A field that may hold several values may also hold just one."""
    value = decoder.read(raw, 0)[0]
    symbols = tuple(value) if isinstance(value, list) else (value,)
    if not all(isinstance(each, str) for each in symbols):
        raise ValueError("expected symbols")
    return symbols


def _write_symbols(symbols: tuple[str, ...]) -> Encoded | None:
    return amqp10.array(Symbol, symbols) if symbols else None


def _read_map(decoder: Decoder, raw: Encoded) -> dict[str, Encoded]:
    decoder.read(raw, 0)  # It checks the values, which may be sent back.
    entries = decoder.split_map(raw)
    if not all(isinstance(key, str) for key, _ in entries):
        raise ValueError("expected symbols as keys")
    return dict(entries)


def _write_map(entries: dict[str, object]) -> dict[Symbol, object] | None:
    return {Symbol(key): value for key, value in entries.items()} or None


def _read_encoded(decoder: Decoder, raw: Encoded) -> Encoded:
    decoder.read(raw, 0)
    return raw


Flag = Annotated[bool, Kind(_of_type("a boolean", bool))]
UByte = Annotated[int, _unsigned(8, amqp10.ubyte)]
UShort = Annotated[int, _unsigned(16, amqp10.ushort)]
UInt = Annotated[int, _unsigned(32, amqp10.uint)]
ULong = Annotated[int, _unsigned(64, amqp10.ulong)]
Binary = Annotated[bytes, Kind(_of_type("binary", bytes))]
Text = Annotated[str, Kind(_of_type("a string", str), amqp10.text)]
Name = Annotated[str, Kind(_of_type("a symbol", str), Symbol)]
Names = Annotated[tuple[str, ...], Kind(_read_symbols, _write_symbols)]
# A map with symbols for keys. Its values are read as `Encoded`, and may be written as anything.
Fields = Annotated[dict[str, Any], Kind(_read_map, _write_map)]
Opaque = Annotated[Encoded, Kind(_read_encoded)]
