"""Encodes the packets that the broker sends to an MQTT client."""

from collections.abc import Iterable
from struct import Struct

from broker.formats import mqtt
from broker.formats.mqtt import Properties, Property, Publication, varint
from broker.protocols.mqtt.codes import V5, PacketType, Reason, connack_code

PINGRESP = bytes((PacketType.PINGRESP << 4, 0))
LARGEST_PACKET_BYTES = mqtt.MAX_VARINT + 5
MAX_REASON_CHARACTERS = 400
DUP, RETAIN = 0x08, 0x01
ALIAS_BYTES = 4  # The most that a topic alias adds to a packet.

_answer = Struct(">BBH").pack


def packet(header: int, body: bytes) -> bytes:
    return header.to_bytes() + varint(len(body)) + body


def _header(kind: int) -> int:
    return kind << 4 | (2 if kind == PacketType.PUBREL else 0)


def answers(kind: int, packet_ids: Iterable[int]) -> bytes:
    """Successful PUBACK, PUBREC, PUBREL or PUBCOMP packets."""
    header = _header(kind)
    return b"".join([_answer(header, 2, packet_id) for packet_id in packet_ids])


class PacketEncoder:
    """Encodes packets for one client, within what its CONNECT allows."""

    def __init__(self, version: int, connect: Properties) -> None:
        self.version = version
        self.max_packet_bytes: int = connect.get(Property.MAXIMUM_PACKET_SIZE, LARGEST_PACKET_BYTES)
        self._wants_reasons = bool(connect.get(Property.REQUEST_PROBLEM_INFORMATION, 1))
        self._most_aliases = 0
        self._aliases: dict[str, int] = {}

    def use_aliases(self, count: int) -> None:
        self._most_aliases = count

    def _with_reason(self, kind: int, head: bytes, detail: str, tail: bytes = b"") -> bytes:
        """An MQTT 5 packet whose only property is a reason string, if there is room for that."""
        text = detail[:MAX_REASON_CHARACTERS].replace("\0", "").encode(errors="replace").decode()
        properties = mqtt.encode_properties({Property.REASON_STRING: text or None})
        encoded = packet(_header(kind), head + varint(len(properties)) + properties + tail)
        if len(encoded) <= self.max_packet_bytes:
            return encoded
        return packet(_header(kind), head + b"\0" + tail)

    def connack(self, is_resumed: bool, properties: Properties) -> bytes:
        body = bytes((is_resumed, Reason.SUCCESS))
        if self.version == V5:
            encoded = mqtt.encode_properties(properties)
            body += varint(len(encoded)) + encoded
        return packet(_header(PacketType.CONNACK), body)

    def refusal(self, reason: Reason, detail: str) -> bytes:
        """The CONNACK for a connection that is not accepted."""
        head = bytes((0, connack_code(reason, self.version)))
        if self.version < V5:
            return packet(_header(PacketType.CONNACK), head)
        return self._with_reason(PacketType.CONNACK, head, detail)

    def disconnect(self, reason: Reason, detail: str) -> bytes:
        """Before MQTT 5 the broker can only close the socket."""
        if self.version < V5:
            return b""
        return self._with_reason(PacketType.DISCONNECT, reason.to_bytes(), detail)

    def answers(self, kind: int, packet_ids: list[int], reason: Reason, detail: str = "") -> bytes:
        if self.version < V5 or not reason:
            return answers(kind, packet_ids)
        heads = [packet_id.to_bytes(2) + reason.to_bytes() for packet_id in packet_ids]
        if detail and self._wants_reasons:
            return b"".join([self._with_reason(kind, head, detail) for head in heads])
        start = bytes((_header(kind), 3))
        return b"".join([start + head for head in heads])

    def suback(self, kind: int, packet_id: int, codes: list[int], detail: str = "") -> bytes:
        """A SUBACK or an UNSUBACK."""
        head = packet_id.to_bytes(2)
        if self.version == V5:
            return self._with_reason(
                kind, head, detail if self._wants_reasons else "", bytes(codes)
            )
        old_codes = bytes(min(code, Reason.UNSPECIFIED_ERROR) for code in codes)
        return packet(_header(kind), head + (old_codes if kind == PacketType.SUBACK else b""))

    # PUBLISH

    def properties_for(
        self, publication: Publication, identifiers: tuple[int, ...], expiry_ms: int | None
    ) -> bytes:
        """A delivery's properties, apart from its topic alias."""
        if self.version < V5:
            return b""
        if expiry_ms is None and not identifiers:
            return publication.properties
        expiry_s = None if expiry_ms is None else -(-expiry_ms // 1000)
        added = {Property.MESSAGE_EXPIRY: expiry_s, Property.SUBSCRIPTION_IDENTIFIER: identifiers}
        return publication.properties + mqtt.encode_properties(added)

    def variant_for(self, topic: str) -> tuple[int, int, int] | None:
        """A key that is equal for all clients which get the same packets for this topic now."""
        alias = self._aliases.get(topic, 0)
        if not alias and len(self._aliases) < self._most_aliases:
            return None
        return self.version, self.max_packet_bytes, alias

    def publish(
        self, flags: int, topic: str, packet_id: int, properties: bytes, payload_bytes: int
    ) -> bytes:
        """All of a PUBLISH before its payload. No bytes if it is too large for the client.

        The first topics get an alias each, so the packets must be sent in the order of the calls.
        """
        name, id_field = mqtt.string(topic), packet_id.to_bytes(2) if flags & 0x06 else b""
        if self.version == V5:
            if self._most_aliases:
                size_bytes = 5 + len(name) + len(id_field) + 3 + len(properties) + payload_bytes
                name, properties = self._with_alias(topic, name, properties, size_bytes)
            properties = varint(len(properties)) + properties
        body = name + id_field + properties
        head = (0x30 | flags).to_bytes() + varint(len(body) + payload_bytes) + body
        return head if len(head) + payload_bytes <= self.max_packet_bytes else b""

    def _with_alias(
        self, topic: str, name: bytes, properties: bytes, size_bytes: int
    ) -> tuple[bytes, bytes]:
        if alias := self._aliases.get(topic, 0):
            name = b"\0\0"
        elif len(self._aliases) < self._most_aliases:
            if size_bytes + ALIAS_BYTES > self.max_packet_bytes:
                return name, properties
            alias = self._aliases[topic] = len(self._aliases) + 1
        else:
            return name, properties
        return name, properties + Property.TOPIC_ALIAS.to_bytes() + alias.to_bytes(2)
