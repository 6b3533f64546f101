"""A small MQTT client on the network seam, for real and simulated clusters."""

from collections.abc import Sequence
from itertools import count
from typing import NamedTuple

import trio

from broker.formats import mqtt
from broker.formats.mqtt import Properties, Property
from broker.protocols.mqtt import encoder
from broker.protocols.mqtt.codes import V5, PacketType, Reason
from broker.protocols.mqtt.packets import Fields
from chaos import mqtt_packets as packets
from chaos.client import BaseClient, ConnectionLost, Login
from cluster.network import MAX_RECEIVE_BYTES, Socket, SocketWriter

_ANY_PROPERTY = frozenset(Property)


class ReceivedMessage(NamedTuple):
    """A PUBLISH from the broker."""

    topic: str
    payload: bytes
    qos: int
    retain: bool
    dup: bool
    packet_id: int
    properties: Properties


class Answer(NamedTuple):
    """Any other packet from the broker."""

    type: int
    packet_id: int  # For a CONNACK, its flags.
    codes: list[int]
    properties: Properties


class MqttClient(BaseClient):
    """Collects what the broker sends in `messages` and `answers`. It sends nothing unasked.

    A DISCONNECT, or a CONNACK that refuses, raises ConnectionLost with its code.
    """

    def __init__(self, socket: Socket, login: Login, stall_s: float, nursery: trio.Nursery) -> None:
        super().__init__(socket, login, stall_s, nursery)
        self.version, self.login = V5, login
        self.is_reading = True
        self.messages: list[ReceivedMessage] = []
        self.answers: list[Answer] = []
        self._writer, self._output = SocketWriter(socket), list[bytes]()
        self._packet_ids = count(30_000)
        nursery.start_soon(self._writer.run)

    async def _open(self) -> None:
        """The caller chooses its CONNECT."""

    def send(self, data: bytes) -> None:
        self._output.append(data)

    def _flush(self) -> None:
        self._writer.send(b"".join(self._output))
        self._output.clear()

    async def answer(self, kind: PacketType, packet_id: int | None = None) -> Answer:
        """Wait for an answer of that type, and remove it."""

        def find() -> Answer | None:
            wanted = (
                a for a in self.answers if a.type == kind and packet_id in (None, a.packet_id)
            )
            return next(wanted, None)

        try:
            await self.until(find, kind.name)
        except ConnectionLost:
            if not find():
                raise
        found = find()
        assert found is not None
        self.answers.remove(found)
        return found

    async def connect(
        self,
        client_id: str,
        version: int = V5,
        is_lasting: bool = False,
        keep_alive_s: int = 0,
        will: packets.Will | None = None,
        properties: Properties | None = None,
    ) -> Answer:
        """With `is_lasting` it resumes a session, which it asks the broker to keep for ever."""
        self.version = version
        asked: Properties = {Property.SESSION_EXPIRY: 0xFFFF_FFFF if is_lasting else None}
        options = not is_lasting, keep_alive_s, will, asked | (properties or {})
        self.send(packets.connect(version, client_id, self.login, *options))
        return await self.answer(PacketType.CONNACK)

    async def subscribe(
        self, *filters: tuple[str, int], properties: Properties | None = None
    ) -> list[int]:
        packet_id = next(self._packet_ids)
        self.send(packets.subscribe(self.version, packet_id, filters, properties))
        return (await self.answer(PacketType.SUBACK, packet_id)).codes

    async def publish(
        self,
        topic: str,
        payload: bytes,
        qos: int = 1,
        retain: bool = False,
        properties: Properties | None = None,
    ) -> Answer | None:
        """Take one message through all of its steps. Returns its PUBACK or PUBREC."""
        number = next(self._packet_ids)
        self.send(
            packets.publish(self.version, topic, payload, qos, number, retain, False, properties)
        )
        if not qos:
            self._flush()
            return None
        answer = await self.answer(PacketType.PUBREC if qos == 2 else PacketType.PUBACK, number)
        if qos == 2 and answer.codes[0] < Reason.UNSPECIFIED_ERROR:
            self.reply(PacketType.PUBREL, [number])
            await self.answer(PacketType.PUBCOMP, number)
        return answer

    def reply(self, kind: PacketType, packet_ids: Sequence[int]) -> None:
        self.send(encoder.answers(kind, packet_ids))

    async def take(self, number: int = 1, acknowledges: bool = True) -> list[ReceivedMessage]:
        """Wait for that many messages, remove them, and acknowledge those at QoS 1."""
        taken: list[ReceivedMessage] = []
        while len(taken) < number:
            await self.until(lambda: self.messages, f"message {len(taken) + 1} of {number}")
            more = self.messages[: number - len(taken)]
            del self.messages[: len(more)]
            if acknowledges:
                self.reply(PacketType.PUBACK, [each.packet_id for each in more if each.qos == 1])
            taken += more
        self._flush()
        return taken

    def disconnect(self, reason: int = 0, properties: Properties | None = None) -> None:
        self.send(packets.disconnect(self.version, reason, properties))
        self._flush()

    async def _read(self, socket: Socket) -> None:
        data = bytearray()
        while more := await socket.receive(MAX_RECEIVE_BYTES):
            data += more
            while bounds := _packet_bounds(data):
                self._take(data[0], Fields(bytes(data[slice(*bounds)]), self.version))
                del data[: bounds[1]]
            self._waiters.unpark_all()
            while not self.is_reading:
                await trio.sleep(0.1)
        self._loss = self._loss or ConnectionLost("the broker hung up")
        self._waiters.unpark_all()

    def _take(self, header: int, fields: Fields) -> None:
        kind = header >> 4
        if kind == PacketType.PUBLISH:
            topic, qos = fields.string(), header >> 1 & 3
            packet_id, properties = (
                fields.packet_id() if qos else 0,
                fields.properties(_ANY_PROPERTY),
            )
            flags = bool(header & encoder.RETAIN), bool(header & encoder.DUP)
            self.messages.append(
                ReceivedMessage(topic, fields.rest(), qos, *flags, packet_id, properties)
            )
            return
        id_bytes = {PacketType.CONNACK: 1, PacketType.DISCONNECT: 0, PacketType.PINGRESP: 0}
        packet_id = fields.integer(id_bytes.get(PacketType(kind), 2))
        if kind in (PacketType.SUBACK, PacketType.UNSUBACK):
            properties, codes = fields.properties(_ANY_PROPERTY), list(fields.rest())
        else:
            codes = [fields.integer(1) if fields.has_more else 0]
            properties = fields.properties(_ANY_PROPERTY) if fields.has_more else {}
        fields.require_end()
        if kind == PacketType.DISCONNECT or (kind == PacketType.CONNACK and codes[0]):
            self._loss = ConnectionLost(properties.get(Property.REASON_STRING, ""), codes[0])
        else:
            self.answers.append(Answer(kind, packet_id, codes, properties))


def _packet_bounds(data: bytearray) -> tuple[int, int] | None:
    """Where the body of the first packet starts and ends, if all of it is there."""
    if not any(byte < 0x80 for byte in data[1:5]):
        return None
    length, start = mqtt.read_varint(bytes(data[:5]), 1)
    return (start, start + length) if start + length <= len(data) else None
