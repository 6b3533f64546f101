"""The packets that a client sends, and how each is decoded. PUBLISH is in `parser.py`."""

from typing import Final

from msgspec import Struct

from broker.core.mqtt_session import SubscribeRequest
from broker.formats import mqtt
from broker.formats.mqtt import Properties, Property, Publication
from broker.formats.primitives import read_exactly
from broker.model.errors import MalformedDataError
from broker.protocols.mqtt.codes import V3_1, V3_1_1, V5, MqttError, PacketType, Reason
from broker.queues.mqtt.operations import Subscription
from broker.routing.mqtt_filters import has_wildcards, split_shared, topic_fault

PROTOCOL_NAMES: Final = {V3_1: "MQIsdp", V3_1_1: "MQTT", V5: "MQTT"}
BRIDGE_FLAG: Final = 0x80  # Mosquitto's bridges add it to the protocol level.

_USER: Final = Property.USER_PROPERTY
MESSAGE_PROPERTIES: Final = frozenset(
    {
        Property.PAYLOAD_FORMAT,
        Property.MESSAGE_EXPIRY,
        Property.CONTENT_TYPE,
        Property.RESPONSE_TOPIC,
        Property.CORRELATION_DATA,
        _USER,
    }
)
_CONNECT_PROPERTIES: Final = frozenset(
    {
        Property.SESSION_EXPIRY,
        Property.RECEIVE_MAXIMUM,
        Property.MAXIMUM_PACKET_SIZE,
        Property.TOPIC_ALIAS_MAXIMUM,
        Property.REQUEST_RESPONSE_INFORMATION,
        Property.REQUEST_PROBLEM_INFORMATION,
        Property.AUTHENTICATION_METHOD,
        Property.AUTHENTICATION_DATA,
        _USER,
    }
)
_ANSWER_PROPERTIES: Final = frozenset({Property.REASON_STRING, _USER})
# Decoded, properties take many times their size. Those of one packet are decoded in one turn.
MAX_PROPERTIES_BYTES: Final = 128 << 10
MAX_FILTERS: Final = 1000  # In one packet.


class Connect(Struct):
    """A CONNECT packet."""

    version: int
    client_id: str
    clean_start: bool
    keep_alive_s: int
    properties: Properties
    will: Publication | None
    will_delay_s: int
    user: str | None
    password: bytes | None
    is_bridge: bool


class Publishes(Struct):
    """Consecutive PUBLISH packets that differ only in their packet ids and payloads."""

    publication: Publication
    packet_ids: list[int]  # Empty at QoS 0.


class Answers(Struct):
    """Consecutive PUBACK, PUBREC, PUBREL or PUBCOMP packets of one type."""

    type: int
    packet_ids: list[int]
    is_refusal: bool = False


class Subscribe(Struct):
    """A SUBSCRIBE packet. Its filters are still unchecked."""

    packet_id: int
    requests: list[SubscribeRequest]


class Unsubscribe(Struct):
    """An UNSUBSCRIBE packet."""

    packet_id: int
    filters: list[str]


class PingRequest(Struct):
    """A PINGREQ packet."""


class Disconnect(Struct):
    """A DISCONNECT packet."""

    reason: int
    session_expiry_s: int | None


Packet = Connect | Publishes | Answers | Subscribe | Unsubscribe | PingRequest | Disconnect


def protocol_error(detail: str) -> MqttError:
    return MqttError(Reason.PROTOCOL_ERROR, detail)


class Fields:
    """Reads the fields of one packet, from the first to the last."""

    def __init__(self, data: bytes, version: int) -> None:
        self.version, self._data, self._offset = version, data, 0

    @property
    def has_more(self) -> bool:
        return self._offset < len(self._data)

    def integer(self, size_bytes: int) -> int:
        value, self._offset = mqtt.read_integer(self._data, self._offset, size_bytes)
        return value

    def packet_id(self) -> int:
        if not (packet_id := self.integer(2)):
            raise protocol_error("a packet identifier must not be 0")
        return packet_id

    def string(self) -> str:
        text, self._offset = mqtt.read_string(self._data, self._offset)
        return text

    def binary(self) -> bytes:
        data, self._offset = mqtt.read_binary(self._data, self._offset)
        return data

    def properties(self, allowed: frozenset[Property]) -> Properties:
        if self.version < V5:
            return {}
        size_bytes, offset = mqtt.read_varint(self._data, self._offset)
        data, self._offset = read_exactly(self._data, offset, size_bytes)
        return decode_properties(data, allowed)

    def rest(self) -> bytes:
        rest, self._offset = self._data[self._offset :], len(self._data)
        return rest

    def require_end(self) -> None:
        if self.has_more:
            raise MalformedDataError("a packet has bytes after its last field")


def decode_properties(data: bytes, allowed: frozenset[Property]) -> Properties:
    if len(data) > MAX_PROPERTIES_BYTES:
        detail = f"a packet's properties may take at most {MAX_PROPERTIES_BYTES} bytes"
        raise MqttError(Reason.PACKET_TOO_LARGE, detail)
    return mqtt.decode_properties(data, allowed)


def publication_of(topic: str, qos: int, retain: bool, properties: Properties) -> Publication:
    """Check a PUBLISH or a will. The result has no payloads yet."""
    if fault := topic_fault(topic):
        raise MqttError(Reason.TOPIC_NAME_INVALID, fault)
    if not properties:
        return Publication(topic, qos, retain, b"", None, [])
    if properties.get(Property.PAYLOAD_FORMAT, 0) > 1:
        raise protocol_error("the payload format indicator must be 0 or 1")
    if has_wildcards(properties.get(Property.RESPONSE_TOPIC, "")):
        raise protocol_error("a response topic must not contain '+' or '#'")
    expiry_s = properties.pop(Property.MESSAGE_EXPIRY, None)
    expiry_ms = None if expiry_s is None else expiry_s * 1000
    return Publication(topic, qos, retain, mqtt.encode_properties(properties), expiry_ms, [])


def read_protocol(fields: Fields) -> bool:
    """Read the start of a CONNECT into `fields.version`. Returns whether the client is a bridge."""
    name, level = fields.string(), fields.integer(1)
    if name not in PROTOCOL_NAMES.values():
        raise MalformedDataError(f"the protocol name {name[:20]!r} is not MQTT's")
    if PROTOCOL_NAMES.get(version := level & ~BRIDGE_FLAG) != name:
        detail = f"protocol level {version} of {name} is not supported"
        raise MqttError(Reason.UNSUPPORTED_PROTOCOL_VERSION, detail)
    fields.version = version
    return level >= BRIDGE_FLAG


def read_connect(fields: Fields, is_bridge: bool) -> Connect:
    flags, keep_alive_s = fields.integer(1), fields.integer(2)
    has_will, will_qos, will_retain = bool(flags & 0x04), flags >> 3 & 3, bool(flags & 0x20)
    if flags & 1 or will_qos == 3 or (not has_will and (will_qos or will_retain)):
        raise MalformedDataError(f"the connect flags 0x{flags:02X} are not valid")
    properties = fields.properties(_CONNECT_PROPERTIES)
    if 0 in (
        properties.get(Property.RECEIVE_MAXIMUM),
        properties.get(Property.MAXIMUM_PACKET_SIZE),
    ):
        raise protocol_error("neither the receive maximum nor the maximum packet size may be 0")
    client_id, will, delay_s = fields.string(), None, 0
    if has_will:
        of_will = fields.properties(MESSAGE_PROPERTIES | {Property.WILL_DELAY})
        delay_s = of_will.pop(Property.WILL_DELAY, 0)
        will = publication_of(fields.string(), will_qos, will_retain, of_will)
        will.payloads.append(fields.binary())
    user = fields.string() if flags & 0x80 else None
    password = fields.binary() if flags & 0x40 else None
    first = fields.version, client_id, bool(flags & 0x02), keep_alive_s, properties
    return Connect(*first, will, delay_s, user, password, is_bridge)


def read_answer(kind: int, fields: Fields) -> Answers:
    packet_id, reason = fields.packet_id(), 0
    if fields.version == V5 and fields.has_more:
        reason = fields.integer(1)
    if fields.has_more:
        fields.properties(_ANSWER_PROPERTIES)
    return Answers(kind, [packet_id], reason >= Reason.UNSPECIFIED_ERROR)


def read_subscribe(fields: Fields) -> Subscribe:
    packet_id = fields.packet_id()
    properties = fields.properties(frozenset({Property.SUBSCRIPTION_IDENTIFIER, _USER}))
    identifiers = tuple(properties.get(Property.SUBSCRIPTION_IDENTIFIER, ()))
    if len(identifiers) > 1 or 0 in identifiers:
        raise protocol_error("a SUBSCRIBE may have one subscription identifier, which is not 0")
    requests: list[SubscribeRequest] = []
    while _has_more_filters(fields, PacketType.SUBSCRIBE, len(requests)):
        name, options = fields.string(), fields.integer(1)
        qos, no_local, retain_handling = options & 3, bool(options & 0x04), options >> 4 & 3
        if options >> (6 if fields.version == V5 else 2) or 3 in (qos, retain_handling):
            raise MalformedDataError(f"the subscription options 0x{options:02X} are not valid")
        if no_local and split_shared(name)[0] is not None:
            raise protocol_error("a shared subscription cannot have the option No Local")
        subscription = Subscription(qos, no_local, bool(options & 0x08), identifiers)
        requests.append(SubscribeRequest(name, subscription, retain_handling))
    return Subscribe(packet_id, requests)


def read_unsubscribe(fields: Fields) -> Unsubscribe:
    packet = Unsubscribe(fields.packet_id(), [])
    fields.properties(frozenset({_USER}))
    while _has_more_filters(fields, PacketType.UNSUBSCRIBE, len(packet.filters)):
        packet.filters.append(fields.string())
    return packet


def _has_more_filters(fields: Fields, kind: PacketType, count: int) -> bool:
    if count == (MAX_FILTERS if fields.has_more else 0):
        raise protocol_error(f"{kind.name} must have 1 to {MAX_FILTERS} topic filters")
    return fields.has_more


def read_disconnect(fields: Fields) -> Disconnect:
    reason = fields.integer(1) if fields.version == V5 and fields.has_more else 0
    allowed = _ANSWER_PROPERTIES | {Property.SESSION_EXPIRY, Property.SERVER_REFERENCE}
    properties = fields.properties(allowed) if fields.has_more else {}
    return Disconnect(reason, properties.get(Property.SESSION_EXPIRY))
