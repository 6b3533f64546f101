"""Converts between AMQP 0-9-1 messages and the AMQP 1.0 encoding that stream clients use.

The mapping is RabbitMQ's. Neither direction raises: what has no counterpart is left out.
"""

from contextlib import suppress
from typing import Any
from urllib.parse import quote, unquote
from uuid import UUID

from msgspec.structs import replace

from broker.formats.address import address, split_address
from broker.formats.amqp10 import Decoder, Encoded, Symbol, described
from broker.formats.primitives import SHORT_STRING_MAX_BYTES, to_bytes, to_text
from broker.formats.properties import (
    Properties,
    decode_properties,
    encode_properties,
    encoded_headers,
    replace_properties,
)
from broker.formats.tables import Table, Timestamp, table_entries
from broker.model.errors import BrokerError
from broker.model.message import Message

FILTER_HEADER = "x-stream-filter-value"
ENCODED_BODY = "amqp-1.0"  # The `type` of a message whose body is AMQP 1.0 sections.

HEADER, ANNOTATIONS, PROPERTIES, APPLICATION = 0x70, 0x72, 0x73, 0x74
DATA, SEQUENCE, VALUE, FOOTER = 0x75, 0x76, 0x77, 0x78
_SECTION_NAMES = {
    "amqp:header:list": HEADER,
    "amqp:delivery-annotations:map": 0x71,
    "amqp:message-annotations:map": ANNOTATIONS,
    "amqp:properties:list": PROPERTIES,
    "amqp:application-properties:map": APPLICATION,
    "amqp:data:binary": DATA,
    "amqp:amqp-sequence:list": SEQUENCE,
    "amqp:amqp-value:*": VALUE,
    "amqp:footer:map": FOOTER,
}
# Maps the type codes of field tables to the AMQP 1.0 types that have the same bytes.
_NUMBER_CODES = {
    letter.encode(): code.to_bytes()
    for letter, code in zip("bBsuIif", (0x51, 0x50, 0x61, 0x60, 0x71, 0x70, 0x72), strict=True)
}
_QUEUE_PREFIX, _UUID_PREFIX = "/queues/", "urn:uuid:"
_EXCHANGE, _KEY, _TYPE = "x-exchange", "x-routing-key", "x-basic-type"


class ToAmqp10:
    """Converts AMQP 0-9-1 messages to AMQP 1.0.

    Use one instance per batch: it caches converted properties, which a batch mostly shares.
    """

    def __init__(self) -> None:
        self._heads: dict[tuple[bytes, bytes], tuple[bytes, bool]] = {}

    def __call__(self, message: Message) -> bytes:
        if (known := self._heads.get(message[:2])) is None:
            properties = _decode_keeping_widths(message[1])
            head = _sections_of(*split_address(message[0]), properties)
            known = self._heads[message[:2]] = head, properties.type == ENCODED_BODY
        head, is_encoded = known
        body = message[2]
        return head + (body if is_encoded and _is_body(body) else described(DATA, body))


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


def _sections_of(exchange: str, key: str, given: Properties) -> bytes:
    headers = given.headers or {}
    annotations = {name: value for name, value in headers.items() if name.startswith("x-")}
    annotations.pop("x-stream-offset", None)  # That offset belongs to another stream.
    annotations |= {_EXCHANGE: exchange, _KEY: key}
    annotations |= {} if given.type is None else {_TYPE: given.type}
    annotations |= {"x-cc": headers["CC"]} if "CC" in headers else {}
    simple = {
        name: value
        for name, value in headers.items()
        if not name.startswith("x-") and not isinstance(value, list | dict)
    }
    priority = None if given.priority is None else Encoded((0x50, given.priority))
    ttl = None
    if given.expiration and given.expiration.isdecimal():
        ttl = Encoded(b"\x70" + min(int(given.expiration), 2**32 - 1).to_bytes(4))
    fields = _property_fields(given)
    return b"".join(
        [
            described(HEADER, _trimmed([given.delivery_mode == 2, priority, ttl])),
            described(ANNOTATIONS, {Symbol(name): value for name, value in annotations.items()}),
            described(PROPERTIES, fields) if fields else b"",
            described(APPLICATION, simple) if simple else b"",
        ]
    )


def _property_fields(given: Properties) -> list[Any]:
    reply_to = given.reply_to and _QUEUE_PREFIX + quote(to_bytes(given.reply_to), safe="")
    return _trimmed(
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


def _trimmed(fields: list[Any]) -> list[Any]:
    while fields and fields[-1] is None:
        fields.pop()
    return fields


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
            decoder = Decoder()
            starts = [(_code(name), at) for name, _, at, _ in decoder.described_values(head)]
            sections = {code: decoder.read(head, at)[0] for code, at in starts}
            annotations = _table(sections.get(ANNOTATIONS))
            exchange, routing_key = (_short(annotations.pop(n, None)) for n in (_EXCHANGE, _KEY))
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


def _code(descriptor: object) -> int:
    code = _SECTION_NAMES.get(descriptor) if isinstance(descriptor, str) else descriptor
    if not isinstance(code, int) or not HEADER <= code <= FOOTER:
        raise ValueError("no section has this descriptor")
    return code


def _split(data: bytes | memoryview) -> tuple[bytes, bytes, bool]:
    """The sections before the body, the body, and whether that is still encoded."""
    parts, body_start, is_encoded = [], len(data), False
    for descriptor, start, at, end in Decoder().described_values(data):
        code = _code(descriptor)
        if code >= DATA:
            body_start = min(body_start, start)
        if code == DATA and data[at] in (0xA0, 0xB0):
            parts.append(data[at + (2 if data[at] == 0xA0 else 5) : end])
        elif DATA <= code <= VALUE:
            is_encoded = True
    body = bytes(data[body_start:]) if is_encoded else b"".join(parts)
    return bytes(data[:body_start]), body, is_encoded


def _properties_of(sections: dict[int, Any], annotations: Table) -> Properties:
    durable, priority, ttl = _fields(sections.get(HEADER), 3)
    fields = _fields(sections.get(PROPERTIES), 11)
    message_id, user_id, _, _, reply_to, correlation_id, kind, encoding, _, created, group = fields
    type_name = _short(annotations.pop(_TYPE, None))
    headers = {"CC" if n == "x-cc" else n: v for n, v in annotations.items() if n.startswith("x-")}
    headers |= _table(sections.get(APPLICATION))
    if isinstance(reply_to, str) and reply_to.startswith(_QUEUE_PREFIX):
        reply_to = unquote(reply_to.removeprefix(_QUEUE_PREFIX), errors="surrogateescape")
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
        timestamp=created if isinstance(created, Timestamp) else None,
        type=type_name,
        user_id=_short(to_text(user_id) if isinstance(user_id, bytes) else user_id),
        app_id=_short(group),
    )


def _fields(section: object, count: int) -> list[Any]:
    return [*(section if isinstance(section, list) else []), *[None] * count][:count]


def _short(value: object) -> str | None:
    fits = isinstance(value, str) and len(to_bytes(value)) <= SHORT_STRING_MAX_BYTES
    return str(value) if fits else None


def _id_text(value: object, header: str, headers: Table) -> str | None:
    """Return an id as a short string. An id that does not fit goes into `header` instead."""
    text = _short(str(value) if isinstance(value, int) else _field_value(value))
    if text is None and value is not None:
        headers[header] = _field_value(value)
    return text


def _table(section: object) -> Table:
    entries = section.items() if isinstance(section, dict) else ()
    return {name: _field_value(value) for name, value in entries if _short(name) is not None}


def _field_value(value: object) -> object:
    match value:
        case UUID():
            return value.urn
        case int() if value >= 2**63:
            return str(value)
        case dict():
            return _table(value)
        case list() | tuple():
            return [_field_value(item) for item in value]
    return value
