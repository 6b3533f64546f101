"""Sets the properties and annotations that a shovel's definition gives for its AMQP 1.0 end."""

from collections.abc import Callable
from typing import Any

from broker.formats import amqp10
from broker.formats.amqp10 import Decoder, Encoded, Symbol, TimestampMs, described
from broker.formats.amqp10_message import (
    ANNOTATIONS,
    APPLICATION,
    PROPERTIES,
    PROPERTY_NAMES,
    fields_of,
    head_sections,
)
from broker.formats.primitives import SHORT_STRING_MAX_BYTES
from broker.model.errors import InvalidRequestError, MalformedDataError

_NAMES = [name.replace("-", "_") for name in PROPERTY_NAMES]
_TEXTS: dict[str, Callable[[str], object]] = {
    "user_id": str.encode,
    "content_type": Symbol,
    "content_encoding": Symbol,
}
# Each with its type, and how many bits it has.
_NUMBERS: dict[str, tuple[Callable[[int], object], int]] = {
    "absolute_expiry_time": (TimestampMs, 63),
    "creation_time": (TimestampMs, 63),
    "group_sequence": (amqp10.uint, 32),
}


class SectionOverrides:
    """Replaces some fields of encoded messages, and leaves the others as they are encoded."""

    def __init__(
        self, properties: dict[str, Any], application: dict[str, Any], annotations: dict[str, Any]
    ) -> None:
        """Raises InvalidRequestError."""
        self._properties = dict(_property(name, value) for name, value in properties.items())
        _require_simple("dest-application-properties", application)
        _require_simple("dest-message-annotations", annotations)
        if not all(name.startswith("x-") and name.isascii() for name in annotations):
            detail = "a name in 'dest-message-annotations' must be ASCII, and begin with 'x-'"
            raise InvalidRequestError(detail)
        symbols: dict[Any, Any] = {Symbol(name): value for name, value in annotations.items()}
        maps = {ANNOTATIONS: symbols, APPLICATION: application}
        self._maps = {code: entries for code, entries in maps.items() if entries}

    def apply(self, message: bytes) -> bytes:
        if not (self._properties or self._maps):
            return message
        try:
            return self._edited(message)
        except ValueError as error:
            raise MalformedDataError(f"a message's sections cannot be edited: {error}") from None

    def _edited(self, message: bytes) -> bytes:
        sections, values, start = {}, {}, 0
        for code, at, end in head_sections(Decoder(), message):
            sections[code], values[code], start = message[start:end], message[at:end], end
        for code, added in self._maps.items():
            items = _items_of(values.get(code))
            pairs = zip(items[::2], items[1::2], strict=True)
            kept = {key: value for key, value in pairs if amqp10.decode(key) not in added}
            sections[code] = described(code, kept | added)
        if self._properties:
            fields = fields_of(_items_of(values.get(PROPERTIES)), len(_NAMES))
            fields = [self._properties.get(at, field) for at, field in enumerate(fields)]
            sections[PROPERTIES] = described(PROPERTIES, amqp10.without_last_nulls(fields))
        return b"".join([*(sections[code] for code in sorted(sections)), message[start:]])


def _items_of(section: bytes | None) -> list[Encoded]:
    return [] if section is None or section == b"\x40" else Decoder().split(section)


def _property(name: str, value: object) -> tuple[int, object]:
    """Return its position in the section, and its value with the specification's type."""
    where = f"{name!r:.80} in 'dest-properties'"
    if name not in _NAMES:
        raise InvalidRequestError(f"{where} is none of {', '.join(_NAMES)}")
    if name in _NUMBERS:
        typed, bits = _NUMBERS[name]
        if type(value) is not int or not 0 <= value < 2**bits:
            raise InvalidRequestError(f"{where} must be an integer from 0 to {2**bits - 1}")
        return _NAMES.index(name), typed(value)
    if not isinstance(value, str) or len(value.encode()) > SHORT_STRING_MAX_BYTES:
        raise InvalidRequestError(f"{where} must be text of up to {SHORT_STRING_MAX_BYTES} bytes")
    return _NAMES.index(name), _TEXTS.get(name, str)(value)


def _require_simple(key: str, entries: dict[str, Any]) -> None:
    for name, value in entries.items():
        is_too_large = isinstance(value, int) and not -(2**63) <= value < 2**64
        if is_too_large or isinstance(value, list | dict):
            detail = f"{name!r:.80} in '{key}' must be text, a boolean or a number of 64 bits"
            raise InvalidRequestError(detail)
