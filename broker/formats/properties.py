"""Reads and edits a message's properties, leaving what is not edited byte for byte as it was.

A message of another protocol keeps its own metadata in a *native part* after the last property: one
byte for its `MessageFormat`, and then that format's bytes. A flag that AMQP 0-9-1 leaves unused
marks it. The *plain* properties before it hold only what the broker acts on or has added.
"""

import struct
from collections.abc import Collection
from functools import lru_cache, partial
from typing import Final

from msgspec import Struct
from msgspec.structs import asdict

from broker.formats.field_codecs import LONG_LONG, OCTET, SHORT_TEXT, TABLE
from broker.formats.primitives import long_string, read_exactly, read_sized, short_string
from broker.formats.tables import Table, decode_table, encode_table, table_entries
from broker.model.errors import BrokerError, InvalidRequestError, MalformedDataError
from broker.model.message import MessageFormat, MessageMetadata

DIRECT_REPLY_TO: Final = "amq.rabbitmq.reply-to"
NO_PROPERTIES = b"\0\0"
NATIVE_FLAG: Final = 0x02  # In the second byte of the flags.
_NATIVE: Final = "native"
_NATIVE_FORMATS: Final = {int(f): f for f in MessageFormat if f > MessageFormat.STREAM_ENTRIES}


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
_FLAGS_AND_NATIVE: Final = _FLAGS | {_NATIVE: NATIVE_FLAG}
_CODECS: Final = dict.fromkeys(_FLAGS, SHORT_TEXT) | {
    "headers": TABLE,
    "delivery_mode": OCTET,
    "priority": OCTET,
    "timestamp": LONG_LONG,
}


def decode_properties(properties: bytes) -> Properties:
    """Decode the plain properties."""
    parts = _split(properties)
    parts.pop(_NATIVE, None)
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


def with_native(plain: bytes, stored_as: MessageFormat, native: bytes) -> bytes:
    flags = bytes((plain[0], plain[1] | NATIVE_FLAG))
    return flags + plain[2:] + stored_as.to_bytes() + native


def split_native(properties: bytes) -> tuple[bytes, MessageFormat, bytes]:
    """Undo `with_native`. An AMQP 0-9-1 message has an empty native part."""
    if properties[1] & NATIVE_FLAG and (native := _split(properties).get(_NATIVE)):
        plain = bytes((properties[0], properties[1] ^ NATIVE_FLAG)) + properties[2 : -len(native)]
        return plain, _NATIVE_FORMATS[native[0]], native[1:]
    return properties, MessageFormat.AMQP_0_9_1, b""


def format_of(properties: bytes) -> MessageFormat:
    return split_native(properties)[1]


def overlay(converted: bytes, plain: bytes) -> bytes:
    """Complete the properties that a native part converts to with those that stand beside it."""
    parts, added = _split(converted), _split(plain)
    parts.pop("expiration", None)  # Dead-lettering removes it from the plain properties only.
    added.pop("headers", None)
    return edit_headers(_join(parts | added), read_headers(plain))


def _is_native_part(properties: bytes, at: int) -> bool:
    is_flagged = properties[1] & NATIVE_FLAG > 0
    return is_flagged and at < len(properties) and properties[at] in _NATIVE_FORMATS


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
        if not _is_native_part(properties, offset):
            raise malformed_properties()
        parts[_NATIVE] = properties[offset:]
    return parts


def _join(parts: dict[str, bytes]) -> bytes:
    flags = sum(_FLAGS_AND_NATIVE[name] for name in parts)
    return flags.to_bytes(2) + b"".join([parts[n] for n in _FLAGS_AND_NATIVE if n in parts])


def malformed_properties() -> BrokerError:
    return MalformedDataError("the message's properties do not match their flags")


TRANSIENT: Final = MessageMetadata(persistent=False)
PERSISTENT: Final = MessageMetadata(persistent=True)
_BY_PRIORITY: Final = [
    [MessageMetadata(kept, priority) for priority in range(256)] for kept in (False, True)
]
_native_metadata: Final = lru_cache(64)(partial(MessageMetadata, is_native=True))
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
        raise malformed_properties() from None
    if at != len(properties):
        if not _is_native_part(properties, at):
            raise malformed_properties()
        return _native_metadata(
            persistent, priority, expiration, user_id, direct_reply, may_have_cc
        )
    if direct_reply or may_have_cc or expiration is not None or user_id is not None:
        return MessageMetadata(persistent, priority, expiration, user_id, direct_reply, may_have_cc)
    if priority is None:
        return PERSISTENT if persistent else TRANSIENT
    return _BY_PRIORITY[persistent][priority]
