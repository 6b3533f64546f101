"""Turns a SEND's headers into a message's properties, and those into a MESSAGE's headers."""

from msgspec import json

from broker.formats.primitives import to_text
from broker.formats.properties import (
    Properties,
    decode_properties,
    encode_properties,
    replace_properties,
)
from broker.formats.tables import to_json
from broker.model.errors import MalformedDataError
from broker.protocols.stomp.destinations import PREFIXES, Kind
from broker.protocols.stomp.errors import IgnoredFrameError
from broker.protocols.stomp.frames import Frame, Headers

PERSISTENT_MODE = 2
# Each header that is a property of its own, with that property's name.
_TEXTS = {
    "content-type": "content_type",
    "content-encoding": "content_encoding",
    "correlation-id": "correlation_id",
    "reply-to": "reply_to",
    "expiration": "expiration",
    "amqp-message-id": "message_id",
    "type": "type",
    "user-id": "user_id",
    "app-id": "app_id",
}
_PROPERTIES = _TEXTS | {"priority": "priority", "timestamp": "timestamp"}
# These describe a frame and not its message.
OF_SEND = ("destination", "content-length", "receipt", "transaction")
_OF_MESSAGE = ("destination", "content-length", "subscription", "message-id", "ack", "redelivered")
_RESERVED = (*_OF_MESSAGE, "user-id")  # The broker has checked that property, but not a header.


def properties_of(frame: Frame) -> bytes:
    headers = frame.headers
    if "message-id" in headers:
        detail = "'message-id' is not allowed on SEND; use 'amqp-message-id'"
        raise IgnoredFrameError("Invalid header", detail)
    known = (*_PROPERTIES, *OF_SEND, "persistent")
    properties = Properties(
        headers={name: value for name, value in headers.items() if name not in known} or None,
        delivery_mode=PERSISTENT_MODE if frame.switch("persistent", False) else None,
        priority=frame.number("priority", 255),
        timestamp=frame.number("timestamp", (1 << 64) - 1),
    )
    for header, name in _TEXTS.items():
        setattr(properties, name, headers.get(header))
    return encode_properties(properties)


def headers_of(encoded: bytes) -> Headers:
    """A message's own header never takes the place of one that the broker sets."""
    try:
        properties = decode_properties(encoded)
    except MalformedDataError:  # Nothing checks a header table before it is read.
        properties = decode_properties(replace_properties(encoded, headers=None))
        properties.headers = {"x-unreadable-headers": True}
    table = properties.headers or {}
    headers = {name: _text_of(value) for name, value in table.items() if name not in _RESERVED}
    for header, name in _PROPERTIES.items():
        if (value := getattr(properties, name)) is not None:
            headers[header] = str(value)
    if properties.delivery_mode == PERSISTENT_MODE:
        headers["persistent"] = "true"
    if (reply_to := properties.reply_to) and not reply_to.startswith(PREFIXES):
        headers["reply-to"] = Kind.REPLY_QUEUE.value + reply_to
    return headers


def _text_of(value: object) -> str:
    if isinstance(value, str):
        return value
    if isinstance(value, bytes):
        return to_text(value)
    return json.encode(to_json({"": value})[""]).decode()
