"""Stores AMQP 1.0 messages without changing their bare message, and encodes them for delivery.

A stored message's plain properties hold its header. Its native part holds the message annotations
and then the bare message up to the payload, which is the stored body. The payload is the content of
the only data section, or else all body sections and the footer, still encoded.
"""

from collections.abc import Iterator
from contextlib import suppress
from typing import Any, NamedTuple

from broker.formats.address import split_address
from broker.formats.amqp10 import (
    FLAT_SIZES,
    LISTS,
    MAPS,
    Data,
    Decoder,
    Encoded,
    Symbol,
    array,
    decode,
    described,
    size_prefix,
    skip_flat,
    text,
    ubyte,
    uint,
    ulong,
    without_last_nulls,
)
from broker.formats.amqp10_layouts import KnownLayouts
from broker.formats.primitives import SHORT_STRING_MAX_BYTES, to_text
from broker.formats.properties import (
    Properties,
    decode_properties,
    encode_properties,
    split_native,
    with_native,
)
from broker.formats.tables import Table, Timestamp
from broker.model.message import Message, MessageFormat

HEADER, DELIVERY_ANNOTATIONS, ANNOTATIONS, PROPERTIES, APPLICATION = range(0x70, 0x75)
DATA, SEQUENCE, VALUE, FOOTER = range(0x75, 0x79)
_SECTION_NAMES = {
    "amqp:header:list": HEADER,
    "amqp:delivery-annotations:map": DELIVERY_ANNOTATIONS,
    "amqp:message-annotations:map": ANNOTATIONS,
    "amqp:properties:list": PROPERTIES,
    "amqp:application-properties:map": APPLICATION,
    "amqp:data:binary": DATA,
    "amqp:amqp-sequence:list": SEQUENCE,
    "amqp:amqp-value:*": VALUE,
    "amqp:footer:map": FOOTER,
}
PROPERTY_NAMES = (
    "message-id",
    "user-id",
    "to",
    "subject",
    "reply-to",
    "correlation-id",
    "content-type",
    "content-encoding",
    "absolute-expiry-time",
    "creation-time",
    "group-id",
    "group-sequence",
    "reply-to-group-id",
)
EXCHANGE, ROUTING_KEY, COPY_KEYS = "x-exchange", "x-routing-key", "x-cc"
DEATHS, DEATHS_HEADER, DELIVERY_COUNT_HEADER = "x-opt-deaths", "x-death", "x-delivery-count"
MAX_HEAD_BYTES = 128 << 10  # The sections before the body. This is also AMQP 0-9-1's limit.
MAX_TTL_MS = 2**32 - 1

_SHORT_DESCRIPTOR = b"\x00\x53"
_BARE_STARTS = tuple(_SHORT_DESCRIPTOR + code.to_bytes() for code in range(PROPERTIES, FOOTER))
_PROPERTIES_START, _APPLICATION_START, _DATA_START = _BARE_STARTS[:3]
_SHORT_DATA_START, _LONG_DATA_START = _DATA_START + b"\xa0", _DATA_START + b"\xb0"


def section_code(descriptor: object) -> int:
    code = _SECTION_NAMES.get(descriptor) if isinstance(descriptor, str) else descriptor
    if not isinstance(code, int) or not HEADER <= code <= FOOTER:
        raise ValueError("no section has this descriptor")
    return code


def _section_at(decoder: Decoder, data: Data, start: int) -> tuple[int, int]:
    """Return a section's code, and where its value starts."""
    if data[start : start + 2] == _SHORT_DESCRIPTOR and start + 3 < len(data):
        return section_code(data[start + 2]), start + 3
    descriptor, at = decoder.read_descriptor(data, start)
    return section_code(descriptor), at


def data_prefix(size_bytes: int) -> bytes:
    """The bytes before the content of a data section."""
    return _SHORT_DESCRIPTOR + DATA.to_bytes() + size_prefix(0xA0, size_bytes)


def head_sections(decoder: Decoder, head: Data) -> Iterator[tuple[int, int, int]]:
    """Yield the code, the value's start and the end of each section before the body."""
    start = 0
    while start < len(head):
        code, at = _section_at(decoder, head, start)
        if code >= DATA:
            return
        yield code, at, (start := decoder.skip(head, at))


def read_sections(head: Data) -> dict[int, Any]:
    """Decode the sections before the body, by their codes."""
    decoder = Decoder()
    return {code: decoder.read(head, at)[0] for code, at, _ in head_sections(decoder, head)}


def fields_of(section: object, count: int) -> list[Any]:
    """The first fields of a header or of properties, with None for those that are absent."""
    return [*(section if isinstance(section, list) else []), *[None] * count][:count]


class _Front(NamedTuple):
    """The sections before a bare message, and what is stored of them."""

    encoded: bytes
    plain: Properties
    annotations: bytes


class MessageParser:
    """Checks one publisher's AMQP 1.0 messages, and splits each into properties and a body.

    Consecutive messages often differ only in their payload, or only in their bare message. What is
    the same as in the previous message is not decoded again.
    """

    def __init__(self, is_durable_by_default: bool = False) -> None:
        self._fields = b""  # The last message's properties section, without its descriptor.
        self._default_header = [is_durable_by_default]
        self._front = self._read_front(b"", {})
        self._user_id: bytes | None = None
        self._opening = self._open_properties()
        self._application, self._layouts = b"", KnownLayouts()
        self._addressing: tuple[bytes, tuple[object, object]] = b"", (None, None)
        # The previous message up to its payload, its whole size, and its stored properties.
        self._head, self._size_bytes, self._properties = b"", -1, b""

    def addressing(self) -> tuple[object, object]:
        """The last message's `to` and `subject`."""
        if self._fields != self._addressing[0]:
            _, _, to, subject = fields_of(decode(self._fields) if self._fields else None, 4)
            self._addressing = self._fields, (to, subject)
        return self._addressing[1]

    def parse(self, data: bytes, start: int, end: int) -> tuple[bytes, bytes]:
        """Parse the message in `data[start:end]`. Raises ValueError."""
        if end - start == self._size_bytes and data.startswith(self._head, start):
            return self._properties, data[start + len(self._head) : end]
        self._size_bytes, bare_at = -1, len(self._front.encoded)
        is_known = data.startswith(self._front.encoded, start, end)
        if is_known and (payload_at := self._skim(data, start + bare_at, end)):
            self._properties = self._opening + data[start + bare_at : payload_at]
            self._head, self._size_bytes = data[start:payload_at], end - start
            return self._properties, data[payload_at:end]
        decoder, message = Decoder(), memoryview(data)[start:end]
        if not (is_known and data.startswith(_BARE_STARTS, start + bare_at, end)):
            bare_at = self._parse_front(decoder, message)
        body_at = self._parse_bare_head(decoder, message, bare_at)
        payload_at = _payload_start(decoder, message, body_at)
        self._properties = self._opening + data[start + bare_at : start + payload_at]
        if payload_at > body_at:
            self._head, self._size_bytes = data[start : start + payload_at], end - start
        return self._properties, data[start + payload_at : end]

    def parse_alike(
        self, address: bytes, data: bytes, spans: list[tuple[int, int]]
    ) -> list[Message]:
        """Quickly parse the first of these messages, as far as their layouts are known.

        The caller must `parse` the others. The layout of the first of those is learned.
        """
        front, opening, match = self._front.encoded, self._opening, self._layouts.match
        front_bytes, size_in = len(front), int.from_bytes
        messages: list[Message] = []
        for start, end in () if self._user_id else spans:
            if data[start : (bare_at := start + front_bytes)] != front:
                break
            if not (found := match(data, bare_at, end)):
                self._learn(data, bare_at, end)
                break
            if (payload_at := found.end()) + size_in(found[1] or found[2]) != end:
                break
            messages.append((address, opening + data[bare_at:payload_at], data[payload_at:end]))
        return messages

    def _learn(self, data: bytes, at: int, end: int) -> None:
        if self._skim(data, at, end):
            self._size_bytes = -1  # `_fields` is no longer that of `_head`.
            middle = at + (3 + len(self._fields) if self._fields else 0)
            has_more = data.startswith(_APPLICATION_START, middle)
            stop = skip_flat(data, middle + 3, MAPS) if has_more else middle
            self._layouts.learn(data[at:middle], data[middle:stop])

    def _skim(self, data: bytes, at: int, end: int) -> int:
        """Return where the payload of a usual bare message starts, or 0 for any other.

        It has no user id, no value that holds others, and one data section. Nothing is decoded.
        """
        fields = b""
        try:
            if data[at : at + 3] == _PROPERTIES_START:
                fields = data[at + 3 : (at := skip_flat(data, at + 3, LISTS))]
                if not at or _has_user_id(fields):
                    return 0
            if data[at : at + 3] == _APPLICATION_START and not (
                at := skip_flat(data, at + 3, MAPS)
            ):
                return 0
        except IndexError:
            return 0
        if data[at : at + 4] == _LONG_DATA_START:
            payload_at = at + 8
        elif data[at : at + 4] == _SHORT_DATA_START:
            payload_at = at + 5
        else:
            return 0
        if self._user_id or payload_at + int.from_bytes(data[at + 4 : payload_at]) != end:
            return 0
        self._fields = fields
        return payload_at

    def _parse_front(self, decoder: Decoder, message: memoryview) -> int:
        """Return where the bare message starts."""
        sections: dict[int, memoryview] = {}
        start = 0
        for code, at, end in head_sections(decoder, message):
            if code >= PROPERTIES:
                break
            _require_order(code, max(sections, default=0), end)
            sections[code], start = message[at:end], end
        self._front = self._read_front(bytes(message[:start]), sections)
        self._opening = self._open_properties()
        return start

    def _read_front(self, encoded: bytes, sections: dict[int, memoryview]) -> _Front:
        decoder = Decoder()
        values = {code: _read_section(decoder, code, raw, 0) for code, raw in sections.items()}
        durable, priority, ttl_ms = fields_of(values.get(HEADER, self._default_header), 3)
        if not (durable is None or isinstance(durable, bool)):
            raise ValueError("the header's durable field is not a boolean")
        plain = Properties(
            delivery_mode=2 if durable else 1,
            priority=_header_number("priority", priority, 255),
            expiration=None if _header_number("ttl", ttl_ms, MAX_TTL_MS) is None else str(ttl_ms),
        )
        if not (annotations := values.get(ANNOTATIONS)):
            return _Front(encoded, plain, b"")
        if (keys := annotations.get(COPY_KEYS)) is not None:
            if not (isinstance(keys, list) and all(isinstance(key, str) for key in keys)):
                raise ValueError(f"the annotation {COPY_KEYS} is not a list of strings")
            plain.headers = {"CC": keys}  # The core routes by this header.
        return _Front(encoded, plain, described(ANNOTATIONS, Encoded(sections[ANNOTATIONS])))

    def _open_properties(self) -> bytes:
        """The stored properties up to the bare message."""
        plain = self._front.plain
        plain.user_id = None if self._user_id is None else to_text(self._user_id)
        return with_native(
            encode_properties(plain), MessageFormat.AMQP_1_0, self._front.annotations
        )

    def _parse_bare_head(self, decoder: Decoder, message: memoryview, start: int) -> int:
        """Check the properties and the application properties, and return where the body starts."""
        last, user_id, self._fields = ANNOTATIONS, None, b""
        while start < len(message):
            code, at = _section_at(decoder, message, start)
            if code >= DATA:
                break
            _require_order(code, last, start := decoder.skip(message, at))
            if (last := code) == PROPERTIES:
                _, user_id = fields_of(_read_section(decoder, code, message, at), 2)
                self._fields = bytes(message[at:start])
            elif (application := bytes(message[at:start])) != self._application:
                _read_section(decoder, code, message, at)
                self._application = application
        if (user_id := user_id or None) != self._user_id:
            if user_id and (
                not isinstance(user_id, bytes) or len(user_id) > SHORT_STRING_MAX_BYTES
            ):
                raise ValueError(f"user-id is not binary of at most {SHORT_STRING_MAX_BYTES} bytes")
            self._user_id = user_id
            self._opening = self._open_properties()
        return start


def _has_user_id(fields: bytes) -> bool:
    """Whether the second item of a list that `skip_flat` has accepted is there and not null."""
    at = 3 if fields[0] == 0xC0 else 9
    if at < len(fields):
        at += FLAT_SIZES[fields[at]] or 2 + fields[at + 1]
    return at < len(fields) and fields[at] != 0x40


def _require_order(code: int, previous: int, end: int) -> None:
    if code <= previous:
        raise ValueError("its sections are repeated or out of order")
    if end > MAX_HEAD_BYTES:
        raise ValueError(f"the sections before its body take more than {MAX_HEAD_BYTES} bytes")


def _read_section(decoder: Decoder, code: int, data: Data, at: int) -> Any:
    value, kind = decoder.read(data, at)[0], list if code in (HEADER, PROPERTIES) else dict
    if not (value is None or isinstance(value, kind)):
        raise ValueError(f"section {code:#x} is not a {'list' if kind is list else 'map'}")
    return value


def _header_number(name: str, value: object, largest: int) -> int | None:
    if value is None or (type(value) is int and 0 <= value <= largest):
        return value
    raise ValueError(f"the header's {name} field is not a number from 0 to {largest}")


def _payload_start(decoder: Decoder, message: memoryview, body_at: int) -> int:
    """Check the body's sections, without looking inside them."""
    start, last = body_at, 0
    while start < len(message):
        code, at = _section_at(decoder, message, start)
        decoder.count_value()
        may_follow = code == FOOTER != last or code == last in (DATA, SEQUENCE)
        if not (may_follow if last else DATA <= code <= VALUE):
            raise ValueError("its body's sections are missing, mixed or out of order")
        end = decoder.skip(message, at)
        if code == DATA and message[at] not in (0xA0, 0xB0):
            raise ValueError("a data section is not binary")
        if code == DATA and not last and end == len(message):
            return at + (2 if message[at] == 0xA0 else 5)
        start, last = end, code
    if not last:
        raise ValueError("it has no body")
    return body_at


def split_annotations(native: bytes) -> tuple[dict[Any, object], bytes]:
    """Split a native part into its annotations, whose values stay encoded, and the rest."""
    decoder = Decoder()
    for code, at, end in head_sections(decoder, native):
        if code == ANNOTATIONS:
            entries = decoder.split_map(native, at)
            return {_annotation_key(key): value for key, value in entries}, native[end:]
        break
    return {}, native


def _annotation_key(key: object) -> object:
    return ulong(key) if type(key) is int and key >= 0 else key


class MessageEncoder:
    """Encodes stored AMQP 1.0 messages for one consumer, with the broker's header and annotations.

    Consecutive messages mostly share those two sections, which are then encoded only once.
    """

    def __init__(self) -> None:
        self._address, self._is_redelivered = b"", False
        self._opening = b""  # The last properties, up to the bare message.
        self._front = b""

    def head(self, address: bytes, properties: bytes, is_redelivered: bool) -> bytes:
        """Return all that goes before the stored body."""
        opening = self._opening
        if address == self._address and is_redelivered == self._is_redelivered:
            is_bare_next = properties.startswith(_BARE_STARTS, len(opening))
            if properties.startswith(opening) and (is_bare_next or properties == opening):
                return self._front + properties[len(opening) :]
        plain, _, native = split_native(properties)
        annotations, bare = split_annotations(native)
        self._address, self._is_redelivered = address, is_redelivered
        self._opening = properties[: len(properties) - len(bare)]
        self._front = _front_of(address, decode_properties(plain), annotations, is_redelivered)
        return self._front + bare


def _front_of(
    address: bytes, plain: Properties, annotations: dict[Any, object], is_redelivered: bool
) -> bytes:
    headers = plain.headers or {}
    exchange, key = split_address(address)
    added = {name: value for name, value in headers.items() if name.startswith("x-")}
    added |= {EXCHANGE: exchange, ROUTING_KEY: key}
    if deaths := _deaths(headers.get(DEATHS_HEADER)):
        del added[DEATHS_HEADER]
        added[DEATHS] = array(dict, deaths)
    failures = headers.get(DELIVERY_COUNT_HEADER) if is_redelivered else None
    is_first = not (is_redelivered or deaths)
    header = [*header_fields(plain), is_first, _as_uint(failures)]
    annotations |= {Symbol(name): value for name, value in added.items()}
    return described(HEADER, without_last_nulls(header)) + described(ANNOTATIONS, annotations)


def header_fields(plain: Properties) -> list[Any]:
    """The header's first three fields: durable, priority and ttl."""
    priority = None if plain.priority is None else ubyte(plain.priority)
    ttl_ms = (plain.expiration or "").removeprefix("+")
    ttl = uint(min(int(ttl_ms), MAX_TTL_MS)) if ttl_ms.isdecimal() else None
    return [plain.delivery_mode == 2, priority, ttl]


def _as_uint(value: object) -> Encoded | None:
    return uint(value) if type(value) is int and 0 <= value < 2**32 else None


def _deaths(history: object) -> list[dict[Symbol, object]]:
    """Convert the x-death header. A client may have put anything there."""
    deaths = []
    for entry in history if isinstance(history, list) else ():
        with suppress(KeyError, TypeError, ValueError, AttributeError, OverflowError):
            deaths.append({Symbol(name): value for name, value in _death(entry).items()})
    return deaths


def _death(entry: Table) -> dict[str, object]:
    ttl_ms = entry.get("original-expiration")
    return {
        **({} if ttl_ms is None else {"ttl": uint(min(int(ttl_ms), MAX_TTL_MS))}),
        "queue": text(entry["queue"]),
        "reason": Symbol(entry["reason"]),
        "count": ulong(entry["count"]),
        "first-time": (time := Timestamp(max(0, entry["time"]))),
        "last-time": time,  # x-death keeps only the first time.
        "exchange": text(entry["exchange"]),
        "routing-keys": array(str, entry["routing-keys"]),
    }
