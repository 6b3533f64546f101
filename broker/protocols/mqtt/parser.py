"""Turns the bytes from an MQTT client into packets, and joins those that can be handled as one."""

from broker.formats import mqtt
from broker.formats.mqtt import Property
from broker.model.errors import MalformedDataError
from broker.protocols.mqtt import packets
from broker.protocols.mqtt.codes import V3_1, V5, MqttError, PacketType, Reason
from broker.protocols.mqtt.packets import Answers, Fields, Packet, Publishes, protocol_error

MAX_JOINED = 1000

_PUBLISH_PROPERTIES = packets.MESSAGE_PROPERTIES | {Property.TOPIC_ALIAS}
_ANSWERS = (PacketType.PUBACK, PacketType.PUBREC, PacketType.PUBREL, PacketType.PUBCOMP)
_WITH_FLAG = (PacketType.PUBREL, PacketType.SUBSCRIBE, PacketType.UNSUBSCRIBE)
_DUP = 0x08


class PacketParser:
    """Buffers one connection's input, and yields its packets one at a time.

    It keeps what decoding depends on: the protocol version and the client's topic aliases.
    """

    def __init__(self, max_packet_bytes: int, topic_alias_maximum: int) -> None:
        self.max_packet_bytes = max_packet_bytes  # It is raised after the login.
        self.max_payload_bytes = max_packet_bytes  # A larger message is refused by itself.
        self.version = 0  # Until a CONNECT has named one.
        self.needed_bytes = 0  # The size of a packet that has begun to arrive.
        self._topic_alias_maximum = topic_alias_maximum
        self._aliases: dict[int, str] = {}
        self._data, self._offset = b"", 0
        self._partial: bytearray | None = None  # Takes the place of `_data` for such a packet.

    @property
    def held_bytes(self) -> int:
        return len(self._data if self._partial is None else self._partial)

    def feed(self, data: bytes) -> None:
        if self._partial is None:
            self._data, self._offset = self._data[self._offset :] + data, 0
            return
        self._partial += data
        if len(self._partial) >= self.needed_bytes:
            self._data, self._partial, self.needed_bytes = bytes(self._partial), None, 0

    def next_packet(self) -> Packet | None:
        """None if more input is needed. Raises BrokerError, after which it must not be used."""
        data, first = self._data, self._offset
        start, end = self._bounds(first)
        if end > len(data):
            self._data, self._offset = data[first:], 0
            if start:
                self._partial, self._data = bytearray(self._data), b""
                self.needed_bytes = end - first
            return None
        self._offset, header = end, data[first]
        if header >> 4 == PacketType.PUBLISH and self.version:
            return self._read_publishes(header, start, end)
        packet = self._read(header, Fields(data[start:end], self.version))
        if isinstance(packet, Answers) and not packet.is_refusal:
            self._join_answers(packet, header)
        return packet

    def _bounds(self, first: int) -> tuple[int, int]:
        """Where the body of the packet at `first` starts and ends.

        If even its length is incomplete, the start is 0 and the end is beyond the input.
        """
        data, start, length, shift = self._data, first + 1, 0, 0
        while start < len(data):
            byte, start = data[start], start + 1
            length |= (byte & 0x7F) << shift
            if byte < 0x80:
                if (size_bytes := start + length - first) > self.max_packet_bytes:
                    limit = f"the limit is {self.max_packet_bytes}"
                    detail = f"a packet of {size_bytes} bytes is too large: {limit}"
                    raise MqttError(Reason.PACKET_TOO_LARGE, detail)
                return start, start + length
            if (shift := shift + 7) > 21:
                raise MalformedDataError("a packet's length takes more than four bytes")
        return 0, len(data) + 1

    def _read(self, header: int, fields: Fields) -> Packet:
        kind, flags = header >> 4, header & 0x0F
        if bool(self.version) == (kind == PacketType.CONNECT):
            raise protocol_error("CONNECT must be the first packet, and be sent only once")
        if self.version == V3_1 and kind in _WITH_FLAG:
            flags &= ~_DUP
        if flags != (2 if kind in _WITH_FLAG else 0):
            raise MalformedDataError(f"the fixed header 0x{header:02X} is not valid")
        packet: Packet
        if kind in _ANSWERS:
            packet = packets.read_answer(kind, fields)
        elif kind == PacketType.PINGREQ:
            packet = packets.PingRequest()
        elif kind == PacketType.CONNECT:
            is_bridge = packets.read_protocol(fields)
            self.version = fields.version
            packet = packets.read_connect(fields, is_bridge)
        elif kind == PacketType.SUBSCRIBE:
            packet = packets.read_subscribe(fields)
        elif kind == PacketType.UNSUBSCRIBE:
            packet = packets.read_unsubscribe(fields)
        elif kind == PacketType.DISCONNECT:
            packet = packets.read_disconnect(fields)
        else:
            raise protocol_error(f"a packet of type {kind} is not expected from this client")
        fields.require_end()
        return packet

    def _join_answers(self, answers: Answers, header: int) -> None:
        data, at, packet_ids = self._data, self._offset, answers.packet_ids
        short, last = bytes((header, 2)), min(len(data) - 4, at + 4 * MAX_JOINED)
        while at <= last and data.startswith(short, at):
            if not (packet_id := data[at + 2] << 8 | data[at + 3]):
                break
            packet_ids.append(packet_id)
            at += 4
        self._offset = at

    def _read_publishes(self, header: int, start: int, end: int) -> Publishes:
        data, qos = self._data, header >> 1 & 3
        if qos == 3 or (header & _DUP and not qos):
            raise MalformedDataError(f"the fixed header 0x{header:02X} is not valid")
        topic, id_at = mqtt.read_string(data, start)
        properties_at = payload_at = id_at + (2 if qos else 0)
        properties_bytes = 0
        if self.version == V5:
            properties_bytes, payload_at = mqtt.read_varint(data, properties_at)
            payload_at += properties_bytes
        if payload_at > end:
            raise MalformedDataError("a PUBLISH ends before its payload begins")
        properties = {}
        if properties_bytes:
            encoded = data[payload_at - properties_bytes : payload_at]
            properties = packets.decode_properties(encoded, _PUBLISH_PROPERTIES)
            topic = self._resolve(topic, properties.pop(Property.TOPIC_ALIAS, None))
        run = Publishes(packets.publication_of(topic, qos, bool(header & 1), properties), [])
        run.publication.payloads.append(data[payload_at:end])
        if qos:
            run.packet_ids.append(Fields(data[id_at:properties_at], self.version).packet_id())
        if end < len(data):
            self._join_publishes(run, header, data[start:id_at], data[properties_at:payload_at])
        return run

    def _join_publishes(self, run: Publishes, header: int, topic: bytes, properties: bytes) -> None:
        """Add the following packets whose header, topic and properties are the same bytes."""
        data, at, size = self._data, self._offset, len(self._data)
        payloads, packet_ids = run.publication.payloads, run.packet_ids
        properties_after = len(topic) + (2 if packet_ids else 0)
        payload_after = properties_after + len(properties)
        while at + 2 < size and data[at] == header and len(payloads) < MAX_JOINED:
            if (length := data[at + 1]) < 0x80:
                start = at + 2
            elif data[at + 2] < 0x80:
                start, length = at + 3, length & 0x7F | data[at + 2] << 7
            else:
                break  # A large message gains nothing from joining.
            end = start + length
            if (
                end > size
                or not 0 <= length - payload_after <= self.max_payload_bytes
                or end - at > self.max_packet_bytes
                or not data.startswith(topic, start)
                or (properties and not data.startswith(properties, start + properties_after))
            ):
                break
            if packet_ids:
                id_end = start + properties_after
                if not (packet_id := data[id_end - 2] << 8 | data[id_end - 1]):
                    break
                packet_ids.append(packet_id)
            payloads.append(data[start + payload_after : end])
            at = end
        self._offset = at

    def _resolve(self, topic: str, alias: int | None) -> str:
        if alias is None:
            return topic
        if not 0 < alias <= self._topic_alias_maximum:
            detail = f"topic alias {alias} is not between 1 and {self._topic_alias_maximum}"
            raise MqttError(Reason.TOPIC_ALIAS_INVALID, detail)
        if topic:
            self._aliases[alias] = topic
        elif alias not in self._aliases:
            raise protocol_error(f"topic alias {alias} has not been given a topic")
        return self._aliases[alias]
