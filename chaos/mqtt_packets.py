"""The packets that an MQTT client sends, for the simulator, the fuzzer and the benchmark."""

from collections.abc import Sequence

from broker.formats.mqtt import Properties, binary, encode_properties, string, varint
from broker.protocols.mqtt.codes import V5
from broker.protocols.mqtt.encoder import packet
from broker.protocols.mqtt.packets import PROTOCOL_NAMES

PINGREQ = b"\xc0\x00"

Will = tuple[str, bytes, int, bool, Properties]  # Topic, payload, QoS, RETAIN and properties.


def _properties(version: int, properties: Properties | None) -> bytes:
    encoded = encode_properties(properties or {})
    return varint(len(encoded)) + encoded if version == V5 else b""


def connect(
    version: int,
    client_id: str,
    login: tuple[str, str] | None,
    clean_start: bool = True,
    keep_alive_s: int = 0,
    will: Will | None = None,
    properties: Properties | None = None,
) -> bytes:
    flags, payload = clean_start << 1, string(client_id)
    if will:
        topic, body, qos, retain, of_will = will
        flags |= 0x04 | qos << 3 | retain << 5
        payload += _properties(version, of_will) + string(topic) + binary(body)
    if login:
        flags |= 0xC0
        payload += string(login[0]) + string(login[1])
    head = string(PROTOCOL_NAMES[version]) + bytes((version, flags)) + keep_alive_s.to_bytes(2)
    return packet(0x10, head + _properties(version, properties) + payload)


def publish(
    version: int,
    topic: str,
    payload: bytes,
    qos: int = 0,
    packet_id: int = 0,
    retain: bool = False,
    dup: bool = False,
    properties: Properties | None = None,
) -> bytes:
    head = string(topic) + (packet_id.to_bytes(2) if qos else b"")
    header = 0x30 | dup << 3 | qos << 1 | retain
    return packet(header, head + _properties(version, properties) + payload)


def subscribe(
    version: int,
    packet_id: int,
    filters: Sequence[tuple[str, int]],
    properties: Properties | None = None,
) -> bytes:
    """Each filter comes with its byte of options, whose low bits are the QoS."""
    payload = b"".join(string(name) + options.to_bytes() for name, options in filters)
    return packet(0x82, packet_id.to_bytes(2) + _properties(version, properties) + payload)


def unsubscribe(version: int, packet_id: int, filters: Sequence[str]) -> bytes:
    payload = b"".join(map(string, filters))
    return packet(0xA2, packet_id.to_bytes(2) + _properties(version, None) + payload)


def disconnect(version: int, reason: int = 0, properties: Properties | None = None) -> bytes:
    body = reason.to_bytes() + _properties(version, properties) if version == V5 else b""
    return packet(0xE0, body)
