"""Reads and edits a message's properties, leaving what is not edited byte for byte as it was."""

import struct
from collections.abc import Collection
from typing import Final

from msgspec import Struct
from msgspec.structs import asdict

from broker.formats.field_codecs import LONG_LONG, OCTET, SHORT_TEXT, TABLE
from broker.formats.primitives import long_string, read_exactly, read_sized, short_string
from broker.formats.tables import Table, decode_table, encode_table, table_entries
from broker.model.errors import BrokerError, InvalidRequestError, MalformedDataError
from broker.model.message import MessageMetadata

DIRECT_REPLY_TO: Final = "amq.rabbitmq.reply-to"
NO_PROPERTIES = b"\0\0"


class Properties(Struct):
    """A message's AMQP 0-9-1 properties, in wire order. An absent property is None."""

    content_type: str | None = None
    content_encoding: str | None = None
    headers: Table | None = None
    delivery_mode: int | None = None
    priority: int | None = None
    correlation_id: str | None = None
    reply_to: str | None = None
    expiration: str | None = None
    message_id: str | None = None
    timestamp: int | None = None
    type: str | None = None
    user_id: str | None = None
    app_id: str | None = None
    cluster_id: str | None = None


_FLAGS: Final = {name: 0x8000 >> i for i, name in enumerate(Properties.__struct_fields__)}
_CODECS: Final = dict.fromkeys(_FLAGS, SHORT_TEXT) | {
    "headers": TABLE,
    "delivery_mode": OCTET,
    "priority": OCTET,
    "timestamp": LONG_LONG,
}


def decode_properties(properties: bytes) -> Properties:
    parts = _split(properties)
    return Properties(**{name: _CODECS[name].read(raw, 0)[0] for name, raw in parts.items()})


def encode_properties(properties: Properties) -> bytes:
    return replace_properties(NO_PROPERTIES, **asdict(properties))


def read_property(properties: bytes, name: str) -> object:
    """Read one property, or None, without decoding the headers, which may be large or malformed."""
    raw = _split(properties).get(name)
    return None if raw is None else _CODECS[name].read(raw, 0)[0]


def replace_properties(properties: bytes, **changes: object) -> bytes:
    """Set the named properties; None removes one."""
    parts = _split(properties)
    for name, value in changes.items():
        codec = _CODECS[name]
        if value is None:
            parts.pop(name, None)
            continue
        try:
            parts[name] = codec.write(value)
        except OverflowError:
            raise InvalidRequestError(f"{name} {value} is out of range") from None
    return _join(parts)


def read_headers(properties: bytes) -> Table:
    return decode_table(encoded_headers(properties))


def encoded_headers(properties: bytes) -> bytes:
    return _split(properties).get("headers", b"")[4:]


def edit_headers(
    properties: bytes, set: Table | None = None, remove: Collection[str] = ()
) -> bytes:
    """Drop the headers named in `remove` or `set`, then append those in `set`."""
    parts, added = _split(properties), set or {}
    if "headers" not in parts and not added:
        return properties
    entries = table_entries(parts.get("headers", b"")[4:])
    kept = [raw for key, _, raw in entries if key not in added and key not in remove]
    parts["headers"] = long_string(b"".join(kept) + encode_table(added))
    return _join(parts)


def _split(properties: bytes) -> dict[str, bytes]:
    """The wire bytes of each property that is present."""
    flags_word, offset = read_exactly(properties, 0, 2)
    flags = int.from_bytes(flags_word)
    parts = {}
    for name, flag in _FLAGS.items():
        if flags & flag:
            codec = _CODECS[name]
            _, end = (
                read_sized(properties, offset, 4)
                if codec is TABLE
                else codec.read(properties, offset)
            )
            parts[name], offset = properties[offset:end], end
    if offset != len(properties):
        raise _malformed()
    return parts


def _join(parts: dict[str, bytes]) -> bytes:
    flags = sum(_FLAGS[name] for name in parts)
    return flags.to_bytes(2) + b"".join([parts[name] for name in _FLAGS if name in parts])


def _malformed() -> BrokerError:
    return MalformedDataError("the message's properties do not match their flags")


TRANSIENT: Final = MessageMetadata(persistent=False)
PERSISTENT: Final = MessageMetadata(persistent=True)
_BY_PRIORITY: Final = [
    [MessageMetadata(kept, priority) for priority in range(256)] for kept in (False, True)
]
_DIRECT_REPLY_TO: Final = short_string(DIRECT_REPLY_TO)
_table_size: Final = struct.Struct(">I").unpack_from


def inspect_properties(properties: bytes) -> MessageMetadata:
    """Validate the properties, except for the headers' content, and extract the metadata.

    Messages that set only persistence and priority get shared objects, such as PERSISTENT. This
    runs for every publish, so it is one unrolled pass with literal flags and no helpers.
    """
    persistent = direct_reply = may_have_cc = False
    priority = expiration = user_id = None
    try:
        high, low, at = properties[0], properties[1], 2
        if high & 0x80:  # content_type
            at += 1 + properties[at]
        if high & 0x40:  # content_encoding
            at += 1 + properties[at]
        if high & 0x20:  # headers
            at += 4 + _table_size(properties, at)[0]
            if 0x43 in properties:  # Looking for one "C" is far cheaper than for a string.
                may_have_cc = (
                    properties.find(b"\x02CC", 0, at) >= 0
                    or properties.find(b"\x03BCC", 0, at) >= 0
                )
        if high & 0x10:
            persistent = properties[at] == 2
            at += 1
        if high & 0x0F:
            if high & 0x08:
                priority = properties[at]
                at += 1
            if high & 0x04:  # correlation_id
                at += 1 + properties[at]
            if high & 0x02:
                direct_reply = properties.startswith(_DIRECT_REPLY_TO, at)
                at += 1 + properties[at]
            if high & 0x01:
                start, at = at + 1, at + 1 + properties[at]
                expiration = properties[start:at]
        if low:
            if low & 0x80:  # message_id
                at += 1 + properties[at]
            if low & 0x40:  # timestamp
                at += 8
            if low & 0x20:  # type
                at += 1 + properties[at]
            if low & 0x10:
                start, at = at + 1, at + 1 + properties[at]
                user_id = properties[start:at]
            if low & 0x08:  # app_id
                at += 1 + properties[at]
            if low & 0x04:  # cluster_id
                at += 1 + properties[at]
    except (IndexError, struct.error):
        raise _malformed() from None
    if at != len(properties):
        raise _malformed()
    if direct_reply or may_have_cc or expiration is not None or user_id is not None:
        return MessageMetadata(persistent, priority, expiration, user_id, direct_reply, may_have_cc)
    if priority is None:
        return PERSISTENT if persistent else TRANSIENT
    return _BY_PRIORITY[persistent][priority]
