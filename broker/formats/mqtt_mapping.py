"""Maps MQTT's topics and properties to those of AMQP 0-9-1 and back, as RabbitMQ does."""

import re
from contextlib import suppress
from decimal import Decimal
from urllib.parse import quote, unquote

from broker.formats import mqtt
from broker.formats.address import split_address
from broker.formats.amqp10_mapping import PlainToNative
from broker.formats.mqtt import Property, Publication
from broker.formats.primitives import SHORT_STRING_MAX_BYTES, to_bytes, to_text
from broker.formats.properties import (
    Properties,
    decode_properties,
    edit_headers,
    encode_properties,
    overlay,
    read_headers,
    read_property,
    replace_properties,
    split_native,
    with_native,
)
from broker.formats.tables import Table
from broker.model.errors import BrokerError
from broker.model.message import Message, MessageFormat

REPLY_TOPIC_HEADER, CORRELATION_HEADER = "x-reply-to-topic", "x-correlation-id"
MAX_EXPIRY_MS = 0xFFFF_FFFF * 1000

_SPARKPLUG_TOPIC = re.compile(r"^(sp[AB]v\d+)\.(\d+/)")
_SPARKPLUG_KEY = re.compile(r"^(sp[AB]v\d+)___(\d+/)")
_EXCHANGE_ADDRESS = re.compile(r"/exchanges/[^/]+/(.+)")  # In AMQP 1.0.
_TRANSIENT, _PERSISTENT = (encode_properties(Properties(delivery_mode=mode)) for mode in (1, 2))


class TopicMapping:
    """Turns topics and filters into routing keys, and routing keys into topics."""

    def __init__(self, has_sparkplug: bool = False) -> None:
        """With `has_sparkplug`, the dot in a namespace such as spBv1.0 becomes `___` in a key."""
        self._has_sparkplug = has_sparkplug

    def key_of(self, topic: str) -> str:
        if self._has_sparkplug:
            topic = _SPARKPLUG_TOPIC.sub(r"\1___\2", topic)
        return topic.replace("/", ".").replace("+", "*")

    def topic_of(self, key: str) -> str | None:
        """None if the key is no valid MQTT string."""
        topic = _as_string(key.replace(".", "/"))
        return _SPARKPLUG_KEY.sub(r"\1.\2", topic) if topic and self._has_sparkplug else topic


_TOPICS = TopicMapping()


# From MQTT


def stored_properties(publication: Publication) -> bytes:
    """The properties with which a queue or a stream stores these messages."""
    plain = _PERSISTENT if publication.qos else _TRANSIENT
    if publication.expiry_ms is not None:
        mode, expiration = 2 if publication.qos else 1, str(publication.expiry_ms)
        plain = encode_properties(Properties(delivery_mode=mode, expiration=expiration))
    if publication.properties:
        return with_native(plain, MessageFormat.MQTT, publication.properties)
    return plain


def to_amqp091(message: Message) -> Message:
    """Convert a message whose native part holds MQTT 5 properties."""
    address, properties, body = message
    plain, _, native = split_native(properties)
    converted = Properties()
    with suppress(BrokerError):  # Only a forged native part is malformed.
        converted = _amqp091_properties(mqtt.decode_properties(native))
    return address, overlay(encode_properties(converted), plain), body


class ToAmqp10:
    """Converts such a message to AMQP 1.0, where its response topic becomes its reply-to."""

    def __init__(self) -> None:
        self._from_plain = PlainToNative(address_of=str)  # Its reply-to is an address already.

    def __call__(self, message: Message) -> Message:
        address, plain, body = to_amqp091(message)
        if isinstance(key := read_headers(plain).get(REPLY_TOPIC_HEADER), str):
            names = (quote(to_bytes(name), safe="") for name in (split_address(address)[0], key))
            if _is_short((reply_to := "/exchanges/{}/{}".format(*names)).encode()):
                plain = edit_headers(plain, remove=[REPLY_TOPIC_HEADER])
                plain = replace_properties(plain, reply_to=reply_to)
        return self._from_plain((address, plain, body))


def _amqp091_properties(properties: mqtt.Properties) -> Properties:
    converted, headers = Properties(), Table()
    if (topic := properties.get(Property.RESPONSE_TOPIC)) is not None:
        headers[REPLY_TOPIC_HEADER] = _TOPICS.key_of(topic)
    if (correlation := properties.get(Property.CORRELATION_DATA)) is not None:
        if _is_short(correlation) and mqtt.as_string(correlation) is not None:
            converted.correlation_id = correlation.decode()
        else:
            headers[CORRELATION_HEADER] = to_text(correlation)
    if (content_type := properties.get(Property.CONTENT_TYPE)) is not None:
        if _is_short(content_type.encode()):
            converted.content_type = content_type
        else:
            headers["x-content-type"] = content_type
    for name, value in properties.get(Property.USER_PROPERTY, ()):
        if _is_short(name.encode()):
            headers.setdefault(name, value)
    converted.headers = headers or None
    return converted


def _is_short(data: bytes) -> bool:
    return len(data) <= SHORT_STRING_MAX_BYTES


# To MQTT


def publication_of(topic: str, properties: bytes, payloads: list[bytes]) -> Publication:
    """Convert messages whose properties are plain AMQP 0-9-1, or came from MQTT."""
    plain, format_of_native, native = split_native(properties)
    if format_of_native is not MessageFormat.MQTT:
        native = mqtt.encode_properties(_mqtt_properties(plain))
    qos, expiry_ms = int(read_property(plain, "delivery_mode") == 2), None
    with suppress(ValueError):
        expiry_ms = min(max(0, int(str(read_property(plain, "expiration")))), MAX_EXPIRY_MS)
    return Publication(topic, qos, False, native, expiry_ms, payloads)


def _mqtt_properties(plain: bytes) -> mqtt.Properties:
    try:
        properties = decode_properties(plain)
    except BrokerError:  # Nothing has checked the headers of a message before now.
        return {}
    headers = properties.headers or {}
    reply_key = headers.pop(REPLY_TOPIC_HEADER, None)
    if address := _EXCHANGE_ADDRESS.fullmatch(properties.reply_to or ""):
        reply_key = unquote(address[1])
    correlation = properties.correlation_id or headers.pop(CORRELATION_HEADER, None)
    correlation = to_bytes(correlation) if isinstance(correlation, str) else correlation
    is_binary = isinstance(correlation, bytes) and len(correlation) <= mqtt.MAX_STRING_BYTES
    pairs = ((_as_string(name), _as_string(value)) for name, value in headers.items())
    reply_topic = _TOPICS.topic_of(reply_key) if isinstance(reply_key, str) else None
    is_topic = reply_topic and "+" not in reply_topic and "#" not in reply_topic
    return {
        Property.CONTENT_TYPE: _as_string(properties.content_type),
        Property.RESPONSE_TOPIC: reply_topic if is_topic else None,
        Property.CORRELATION_DATA: correlation if is_binary else None,
        Property.USER_PROPERTY: [pair for pair in pairs if None not in pair],
    }


def _as_string(value: object) -> str | None:
    """A value as an MQTT string. Tables, arrays and binary data have none."""
    if isinstance(value, bool):
        return str(value).lower()
    if isinstance(value, int | float | Decimal):
        return format(value)
    data = to_bytes(value) if isinstance(value, str) else value
    return mqtt.as_string(data) if isinstance(data, bytes) else None
