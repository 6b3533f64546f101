"""Converts between AMQP 0-9-1 messages and AMQP 1.0 messages, which stream clients use too.

The mapping is RabbitMQ's. Neither direction raises: what has no counterpart is left out.
"""

from collections.abc import Callable
from contextlib import suppress
from typing import Any
from urllib.parse import quote, unquote
from uuid import UUID

from msgspec.structs import replace

from broker.formats.address import address, split_address
from broker.formats.amqp10 import (
    Decoder,
    Described,
    Encoded,
    Symbol,
    TimestampMs,
    decode,
    described,
    without_last_nulls,
)
from broker.formats.amqp10_message import (
    ANNOTATIONS,
    APPLICATION,
    COPY_KEYS,
    DATA,
    DEATHS,
    DEATHS_HEADER,
    DELIVERY_COUNT_HEADER,
    EXCHANGE,
    HEADER,
    PROPERTIES,
    ROUTING_KEY,
    VALUE,
    MessageEncoder,
    MessageParser,
    data_prefix,
    fields_of,
    head_sections,
    header_fields,
    read_sections,
    section_code,
    split_annotations,
)
from broker.formats.primitives import SHORT_STRING_MAX_BYTES, to_bytes, to_text
from broker.formats.properties import (
    Properties,
    decode_properties,
    edit_headers,
    encode_properties,
    encoded_headers,
    format_of,
    overlay,
    replace_properties,
    split_native,
    with_native,
)
from broker.formats.tables import Table, Timestamp, table_entries
from broker.model.errors import BrokerError
from broker.model.message import Message, MessageFormat

FILTER_HEADER = "x-stream-filter-value"
ENCODED_BODY = "amqp-1.0"  # The `type` of a message whose body is AMQP 1.0 sections.
QUEUE_PREFIX = "/queues/"

# Maps the type codes of field tables to the AMQP 1.0 types that have the same bytes.
_NUMBER_CODES = {
    letter.encode(): code.to_bytes()
    for letter, code in zip("bBsuIif", (0x51, 0x50, 0x61, 0x60, 0x71, 0x70, 0x72), strict=True)
}
_UUID_PREFIX, _TYPE, _OFFSET = "urn:uuid:", "x-basic-type", "x-stream-offset"


def queue_address(name: str) -> str:
    return QUEUE_PREFIX + quote(to_bytes(name), safe="")


class ToAmqp10:
    """Encodes AMQP 0-9-1 messages and stored AMQP 1.0 messages for a stream client.

    Use one instance per batch: it caches converted properties, which a batch mostly shares.
    """

    def __init__(self) -> None:
        self._heads: dict[tuple[bytes, bytes], tuple[bytes, bool]] = {}
        self._encoder = MessageEncoder()

    def __call__(self, message: Message) -> bytes:
        where, properties, body = message
        if (known := self._heads.get((where, properties))) is None:
            if format_of(properties) is MessageFormat.AMQP_1_0:
                return self._encoder.head(where, properties, False) + body
            given = _decode_keeping_widths(properties)
            annotations = _annotations_of(given)
            annotations.pop(_OFFSET, None)  # That offset belongs to another stream.
            annotations |= zip((EXCHANGE, ROUTING_KEY), split_address(where), strict=True)
            header = described(HEADER, without_last_nulls(header_fields(given)))
            head = header + _sections_of(given, annotations, queue_address)
            known = self._heads[where, properties] = head, given.type == ENCODED_BODY
        head, is_encoded = known
        return head + _body_prefix(body, is_encoded) + body


class PlainToNative:
    """Converts AMQP 0-9-1 messages to stored AMQP 1.0 messages. Use one instance per batch."""

    def __init__(self, address_of: Callable[[str], str] = queue_address) -> None:
        """`address_of` turns a reply-to into an AMQP 1.0 address."""
        self._address_of = address_of
        self._heads: dict[bytes, tuple[bytes, bool]] = {}

    def __call__(self, message: Message) -> Message:
        where, properties, body = message
        if (known := self._heads.get(properties)) is None:
            given = _decode_keeping_widths(properties)
            annotations = _annotations_of(given)
            # The encoder of deliveries reads these two.
            names = [name for name in (DEATHS_HEADER, DELIVERY_COUNT_HEADER) if name in annotations]
            kept = {name: _plain_value(annotations.pop(name)) for name in names}
            plain = Properties(None, None, kept or None, given.delivery_mode, given.priority)
            plain.expiration = given.expiration
            native = _sections_of(given, annotations, self._address_of)
            head = with_native(encode_properties(plain), MessageFormat.AMQP_1_0, native)
            known = self._heads[properties] = head, given.type == ENCODED_BODY
        head, is_encoded = known
        return where, head + _body_prefix(body, is_encoded), body


def _plain_value(value: object) -> object:
    return decode(value) if isinstance(value, Encoded) else value


def _body_prefix(body: bytes, is_encoded: bool) -> bytes:
    return b"" if is_encoded and _is_body(body) else data_prefix(len(body))


def _decode_keeping_widths(properties: bytes) -> Properties:
    """Decode properties, but keep the width of numbers in headers.

    Statically typed clients depend on the width, and some support only a few number types.
    """
    headers: Table = {}
    with suppress(BrokerError):  # The headers' content was not validated at publish.
        for name, value, raw in table_entries(encoded_headers(properties)):
            field = raw[1 + raw[0] :]
            code = _NUMBER_CODES.get(field[:1])
            headers.setdefault(name, Encoded(code + field[1:]) if code else value)
    return replace(decode_properties(replace_properties(properties, headers=None)), headers=headers)


def _is_body(data: bytes) -> bool:
    try:
        return bool(data) and not _split(data)[0]
    except ValueError:
        return False


def _annotations_of(given: Properties) -> Table:
    headers = given.headers or {}
    annotations = {name: value for name, value in headers.items() if name.startswith("x-")}
    annotations |= {COPY_KEYS: headers["CC"]} if "CC" in headers else {}
    return annotations


def _sections_of(given: Properties, annotations: Table, address_of: Callable[[str], str]) -> bytes:
    """The sections between the header and the body."""
    annotations |= {} if given.type is None else {_TYPE: given.type}
    simple = {
        name: value
        for name, value in (given.headers or {}).items()
        if not name.startswith("x-") and not isinstance(value, list | dict)
    }
    fields = _property_fields(given, address_of)
    return b"".join(
        [
            described(ANNOTATIONS, {Symbol(name): value for name, value in annotations.items()}),
            described(PROPERTIES, fields) if fields else b"",
            described(APPLICATION, simple) if simple else b"",
        ]
    )


def _property_fields(given: Properties, address_of: Callable[[str], str]) -> list[Any]:
    reply_to = given.reply_to and address_of(given.reply_to)
    return without_last_nulls(
        [
            _as_id(given.message_id),
            None if given.user_id is None else to_bytes(given.user_id),
            None,  # to
            None,  # subject
            reply_to,
            _as_id(given.correlation_id),
            (given.content_type and Symbol(given.content_type)) or None,
            (given.content_encoding and Symbol(given.content_encoding)) or None,
            None,  # absolute-expiry-time
            None if given.timestamp is None else Timestamp(given.timestamp),
            given.app_id,  # group-id
        ]
    )


def _as_id(text: str | None) -> str | UUID | None:
    if text and text.startswith(_UUID_PREFIX):
        with suppress(ValueError):
            return UUID(text)
    return text


class FromAmqp10:
    """Converts AMQP 1.0 messages to AMQP 0-9-1.

    Use one instance per batch, since it caches converted properties. Bytes that are not an AMQP 1.0
    message become the body, unchanged.
    """

    def __init__(self, stream: str) -> None:
        self._stream = stream
        self._heads: dict[tuple[bytes, bool, bytes], tuple[bytes, bytes]] = {}

    def __call__(self, data: bytes | memoryview, filter_value: bytes) -> Message:
        try:
            head, body, is_encoded = _split(data)
            return *self._convert(head, is_encoded, filter_value), body
        except ValueError:
            return *self._convert(b"", False, filter_value), bytes(data)

    def _convert(self, head: bytes, is_encoded: bool, filter_value: bytes) -> tuple[bytes, bytes]:
        key = head, is_encoded, filter_value
        if (known := self._heads.get(key)) is None:
            sections = read_sections(head)
            annotations = table_of(sections.get(ANNOTATIONS))
            exchange, routing_key = (
                _short(annotations.pop(n, None)) for n in (EXCHANGE, ROUTING_KEY)
            )
            properties = _properties_of(sections, annotations)
            if is_encoded:
                properties.type = ENCODED_BODY
            if filter_value:
                properties.headers = {
                    **(properties.headers or {}),
                    FILTER_HEADER: to_text(filter_value),
                }
            where = address(exchange or "", self._stream if routing_key is None else routing_key)
            known = self._heads[key] = where, encode_properties(properties)
        return known


class NativeToPlain:
    """Converts stored AMQP 1.0 messages to AMQP 0-9-1. Use one instance per batch."""

    def __init__(self) -> None:
        self._heads: dict[bytes, tuple[bytes, bool]] = {}

    def __call__(self, message: Message) -> Message:
        where, properties, body = message
        if (known := self._heads.get(properties)) is None:
            known = self._heads[properties] = _plain_properties(properties)
        converted, is_payload_raw = known
        if not is_payload_raw:
            with suppress(ValueError):
                _, body, is_encoded = _split(body)
                if is_encoded:
                    converted = replace_properties(converted, type=ENCODED_BODY)
        return where, converted, body


def _plain_properties(properties: bytes) -> tuple[bytes, bool]:
    """Also returns whether the stored body is the content of a data section."""
    plain, _, native = split_native(properties)
    try:
        sections = read_sections(native)
        annotations = table_of(sections.get(ANNOTATIONS))
        for name in (EXCHANGE, ROUTING_KEY):  # They are those of an earlier publish.
            annotations.pop(name, None)
        converted = overlay(encode_properties(_properties_of(sections, annotations)), plain)
        head_bytes = max([end for _, _, end in head_sections(Decoder(), native)], default=0)
    except (ValueError, BrokerError):
        return plain, True
    return converted, head_bytes < len(native)


class EntryToNative:
    """Converts a stream client's messages to stored AMQP 1.0 messages, byte for byte.

    Bytes that are not an AMQP 1.0 message become the body of an AMQP 0-9-1 message.
    """

    def __init__(self, stream: str) -> None:
        self._address, self._otherwise = address("", stream), FromAmqp10(stream)
        self._parser = MessageParser(is_durable_by_default=True)

    def __call__(self, data: bytes | memoryview, filter_value: bytes) -> Message:
        try:
            properties, body = self._parser.parse(bytes(data), 0, len(data))
        except ValueError:
            return self._otherwise(data, filter_value)
        if filter_value:
            properties = edit_headers(properties, {FILTER_HEADER: to_text(filter_value)})
        return self._address, properties, body


def annotate(properties: bytes, annotations: dict[str, bytes]) -> bytes:
    """Add encoded AMQP 1.0 annotations to a stored message of any format."""
    plain, stored_as, native = split_native(properties)
    try:
        if stored_as is not MessageFormat.AMQP_1_0:
            values = {name: decode(value) for name, value in annotations.items()}
            return edit_headers(properties, table_of(values))
        merged, bare = split_annotations(native)
        merged |= {Symbol(name): Encoded(value) for name, value in annotations.items()}
        plain = edit_headers(plain, remove=annotations)
        return with_native(plain, stored_as, described(ANNOTATIONS, merged) + bare)
    except (ValueError, BrokerError):  # Headers that cannot be read go out as they came in.
        return properties


def _split(data: bytes | memoryview) -> tuple[bytes, bytes, bool]:
    """The sections before the body, the body, and whether that is still encoded."""
    parts, body_start, is_encoded = [], len(data), False
    for descriptor, start, at, end in Decoder().described_values(data):
        code = section_code(descriptor)
        if code >= DATA:
            body_start = min(body_start, start)
        if code == DATA and data[at] in (0xA0, 0xB0):
            parts.append(data[at + (2 if data[at] == 0xA0 else 5) : end])
        elif DATA <= code <= VALUE:
            is_encoded = True
    body = bytes(data[body_start:]) if is_encoded else b"".join(parts)
    return bytes(data[:body_start]), body, is_encoded


def _properties_of(sections: dict[int, Any], annotations: Table) -> Properties:
    durable, priority, ttl = fields_of(sections.get(HEADER), 3)
    fields = fields_of(sections.get(PROPERTIES), 11)
    message_id, user_id, _, _, reply_to, correlation_id, kind, encoding, _, created, group = fields
    type_name = _short(annotations.pop(_TYPE, None))
    headers = {
        "CC" if n == COPY_KEYS else n: v for n, v in annotations.items() if n.startswith("x-")
    }
    if deaths := headers.pop(DEATHS, None):
        headers[DEATHS_HEADER] = _death_tables(deaths)
    headers |= table_of(sections.get(APPLICATION))
    if isinstance(reply_to, str) and reply_to.startswith(QUEUE_PREFIX):
        reply_to = unquote(reply_to.removeprefix(QUEUE_PREFIX), errors="surrogateescape")
    return Properties(
        content_type=_short(kind),
        content_encoding=_short(encoding),
        delivery_mode=1 if durable is False else 2,
        priority=priority if type(priority) is int and 0 <= priority < 256 else None,
        expiration=str(ttl) if type(ttl) is int and ttl >= 0 else None,
        message_id=_id_text(message_id, "x-message-id", headers),
        correlation_id=_id_text(correlation_id, "x-correlation-id", headers),
        headers=headers or None,
        reply_to=_short(reply_to),
        timestamp=_seconds(created) if isinstance(created, TimestampMs) else None,
        type=type_name,
        user_id=_short(to_text(user_id) if isinstance(user_id, bytes) else user_id),
        app_id=_short(group),
    )


def _death_tables(deaths: object) -> list[Table]:
    """Convert the x-opt-deaths of a message that a client has published again."""
    tables = [each for each in deaths if isinstance(each, dict)] if isinstance(deaths, list) else []
    for table in tables:
        table.pop("last-time", None)
        table["time"] = table.pop("first-time", None)
        if "ttl" in table:
            table["original-expiration"] = str(table.pop("ttl"))
    return tables


def _seconds(time: TimestampMs) -> Timestamp:
    return Timestamp(max(0, time // 1000))


def _short(value: object) -> str | None:
    fits = isinstance(value, str) and len(to_bytes(value)) <= SHORT_STRING_MAX_BYTES
    return str(value) if fits else None


def _id_text(value: object, header: str, headers: Table) -> str | None:
    """Return an id as a short string. An id that does not fit goes into `header` instead."""
    text = _short(str(value) if isinstance(value, int) else _field_value(value))
    if text is None and value is not None:
        headers[header] = _field_value(value)
    return text


def table_of(section: object) -> Table:
    """Convert a decoded map to a field table."""
    entries = section.items() if isinstance(section, dict) else ()
    return {name: _field_value(value) for name, value in entries if _short(name) is not None}


def _field_value(value: object) -> object:
    match value:
        case UUID():
            return value.urn
        case Described():
            return _field_value(value.value)
        case TimestampMs():
            return _seconds(value)
        case int() if value >= 2**63:
            return str(value)
        case dict():
            return table_of(value)
        case list():
            return [_field_value(item) for item in value]
    return value
