"""An MQTT client's bytes, through the parser, the filters and the conversions of each message."""

from broker.formats.address import address
from broker.formats.convert import to_format
from broker.formats.mqtt import Properties, Property, Publication
from broker.formats.mqtt_mapping import publication_of, stored_properties
from broker.model.errors import BrokerError
from broker.model.message import MessageFormat
from broker.protocols.mqtt import encoder, packets
from broker.protocols.mqtt.codes import V3_1, V3_1_1, V5, PacketType
from broker.protocols.mqtt.parser import PacketParser
from broker.routing.mqtt_filters import FilterTable, filter_fault, matches, split_shared
from chaos import mqtt_packets as client
from chaos.fuzz import pieces

MAX_PACKET_BYTES = 1024

_PROPERTIES: Properties = {
    Property.PAYLOAD_FORMAT: 1,
    Property.MESSAGE_EXPIRY: 60,
    Property.CONTENT_TYPE: "text/plain",
    Property.RESPONSE_TOPIC: "a/reply",
    Property.CORRELATION_DATA: b"\x00\xff",
    Property.USER_PROPERTY: [("CC", "1"), ("x-b", "é")],
}


def examples() -> list[bytes]:
    return [
        bytes([cut]) + _conversation(version) for version in (V3_1, V3_1_1, V5) for cut in (3, 255)
    ]


def _conversation(version: int) -> bytes:
    will = "a/will", b"gone", 1, True, {Property.WILL_DELAY: 5, **_PROPERTIES}
    aliased = {Property.TOPIC_ALIAS: 1, **_PROPERTIES}
    parts = [
        client.connect(version, "id", ("u", "p"), False, 60, will, {Property.RECEIVE_MAXIMUM: 2}),
        client.subscribe(version, 1, [("a/+", 1), ("$share/g/#", 2), ("a/b/#", 0)]),
        *(client.publish(version, "a/b", b"x" * n, 1, n) for n in (1, 2, 130)),
        client.publish(version, "a/b", b"y", 2, 4, retain=True, properties=aliased),
        client.publish(version, "$SYS/c", b"") * 2,
        *(encoder.answers(kind, [1, 2]) for kind in range(PacketType.PUBACK, PacketType.SUBSCRIBE)),
        client.unsubscribe(version, 5, ["a/+"]),
        client.PINGREQ,
        client.disconnect(version, 4, {Property.SESSION_EXPIRY: 1}),
    ]
    return b"".join(parts)


def check(data: bytes) -> None:
    """The first byte says how the rest is cut into reads, which must make no difference."""
    whole = parse([data[1:]])
    assert parse(pieces(data[1:], 1 + sum(data[:1]) ** 2)) == whole
    table: FilterTable[str] = FilterTable()
    for packet in whole:
        if isinstance(packet, packets.Subscribe):
            for name in (each.filter for each in packet.requests if not filter_fault(each.filter)):
                table.put(topic_filter := split_shared(name)[1], topic_filter)
        elif isinstance(packet, packets.Publishes):
            topic = packet.publication.topic
            assert sorted(table.match(topic)) == sorted(f for f in table if matches(f, topic))
            _convert(packet.publication)
        elif isinstance(packet, packets.Connect) and packet.will:
            _convert(packet.will)


def parse(reads: list[bytes]) -> list[packets.Packet | None]:
    """The packets, with those that were joined taken apart. None stands for a refusal."""
    parser, found = PacketParser(MAX_PACKET_BYTES, 2), list[packets.Packet | None]()
    try:
        for read in reads:
            parser.feed(read)
            while packet := parser.next_packet():
                found += _taken_apart(packet)
            assert parser.held_bytes <= MAX_PACKET_BYTES
    except BrokerError:
        found.append(None)
    return found


def _taken_apart(packet: packets.Packet) -> list[packets.Packet]:
    if isinstance(packet, packets.Answers):
        return [packets.Answers(packet.type, [n], packet.is_refusal) for n in packet.packet_ids]
    if not isinstance(packet, packets.Publishes):
        return [packet]
    return [
        packets.Publishes(packet.publication.with_payloads([payload]), packet.packet_ids[n : n + 1])
        for n, payload in enumerate(packet.publication.payloads)
    ]


def _convert(publication: Publication) -> None:
    topic, payload = publication.topic, publication.payloads[0]
    message = address("amq.topic", "key"), stored_properties(publication), payload
    assert publication_of(topic, message[1], [payload]).properties == publication.properties
    for wanted in (MessageFormat.AMQP_0_9_1, MessageFormat.AMQP_1_0):
        [plain] = to_format(to_format([message], wanted), MessageFormat.AMQP_0_9_1)
        assert plain[2] == payload
        publication_of(topic, plain[1], [payload])
