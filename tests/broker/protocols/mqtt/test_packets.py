"""Reading and writing packets, and matching topics with filters."""

import re

import pytest
from hypothesis import given
from hypothesis import strategies as st

from broker.formats import mqtt
from broker.formats.mqtt import Property, Publication
from broker.model.errors import BrokerError
from broker.protocols.mqtt import packets
from broker.protocols.mqtt.codes import V3_1, V3_1_1, V5, Reason, reason_for
from broker.protocols.mqtt.encoder import PacketEncoder, packet
from broker.protocols.mqtt.parser import PacketParser
from broker.queues.mqtt.copies import FLAG_BITS
from broker.queues.mqtt.messages import StoredMessages
from broker.queues.mqtt.retained import RetainedMessages
from broker.queues.mqtt.state import StoreState
from broker.routing.mqtt_filters import FilterTable, filter_fault, matches
from chaos import mqtt_packets as client
from chaos.fuzz import mqtt as fuzz_target
from chaos.fuzz import pieces

VERSIONS = st.sampled_from([V3_1, V3_1_1, V5])
TEXTS = st.text(st.sampled_from("a /.*$\ufeff\u00e9\U0001f407"), max_size=5)
LEVELS = st.sampled_from(["a", "b", "", "$a", "a.b", "*"])
TOPICS = st.lists(LEVELS, min_size=1, max_size=3).map("/".join).filter(bool)
FILTERS = (
    st.tuples(st.lists(LEVELS | st.just("+"), max_size=3), st.sampled_from([[], ["#"]]))
    .map(lambda parts: "/".join(parts[0] + parts[1]))
    .filter(bool)
)
PROPERTIES = st.fixed_dictionaries(
    {},
    optional={
        Property.CONTENT_TYPE: TEXTS,
        Property.CORRELATION_DATA: st.binary(max_size=4),
        Property.USER_PROPERTY: st.lists(st.tuples(TEXTS, TEXTS), min_size=1, max_size=2),
    },
)
# Packets that are alike come in runs, since the parser joins those.
PAYLOADS = st.lists(st.binary(max_size=3) | st.just(bytes(200)), min_size=1, max_size=3)
RUNS = st.lists(
    st.tuples(TOPICS, st.integers(0, 2), st.booleans(), PROPERTIES, PAYLOADS), max_size=4
)


@given(VERSIONS, RUNS, st.integers(1, 700))
def test_publishes_survive_any_cut_into_reads(version, runs, size):
    data, expected = client.connect(version, "id", None), []
    for topic, qos, retain, properties, payloads in runs:
        encoded = mqtt.encode_properties(properties) if version == V5 else b""
        for number, payload in enumerate(payloads, 255):
            data += client.publish(version, topic, payload, qos, number, retain, False, properties)
            publication = Publication(topic, qos, retain, encoded, None, [payload])
            expected.append(packets.Publishes(publication, [number] if qos else []))
    assert fuzz_target.parse(pieces(data, size))[1:] == expected


@given(st.lists(st.tuples(TOPICS, st.binary(max_size=40))), st.integers(0, 2), st.integers(15, 60))
def test_deliveries_keep_their_topics_within_the_clients_limits(messages, aliases, most_bytes):
    encoder = PacketEncoder(V5, {Property.MAXIMUM_PACKET_SIZE: most_bytes})
    encoder.use_aliases(aliases)
    reader = PacketParser(most_bytes, aliases)
    reader.version = V5
    for topic, payload in messages:
        if head := encoder.publish(0, topic, 0, b"", len(payload)):
            reader.feed(head + payload)
            assert reader.next_packet().publication == Publication(
                topic, 0, False, b"", None, [payload]
            )
        else:
            assert len(client.publish(V5, topic, payload)) > most_bytes - 3  # An alias takes 3.


@given(st.integers(0, mqtt.MAX_VARINT))
def test_a_variable_byte_integer_reads_back(value):
    assert mqtt.read_varint(encoded := mqtt.varint(value), 0) == (value, len(encoded))


@given(st.sampled_from(fuzz_target.examples()), st.data())
def test_damaged_input_is_refused_and_never_crashes(example, data):
    at = data.draw(st.integers(0, len(example)))
    rest = example[at + data.draw(st.integers(0, 3)) :]
    fuzz_target.check(example[:at] + data.draw(st.binary(max_size=3)) + rest)


def matches_by_the_specification(topic_filter, topic):
    pattern = re.escape(topic_filter).replace(r"\+", "[^/]*").replace(r"/\#", "(/.*)?")
    is_hidden = topic.startswith("$") and topic_filter[0] in "+#"
    return not is_hidden and re.fullmatch(pattern.replace(r"\#", ".*"), topic) is not None


@given(st.sets(FILTERS), st.lists(FILTERS), TOPICS)
def test_a_table_finds_the_filters_that_match(filters, removed, topic):
    table = FilterTable()
    for each in [*sorted(filters), *removed]:
        assert filter_fault(each) is None
        assert matches(each, topic) == matches_by_the_specification(each, topic)
        table.put(each, each)
    for each in removed:
        table.discard(each)
    expected = [each for each in filters - set(removed) if matches(each, topic)]
    assert sorted(table.match(topic)) == sorted(expected)


@given(st.sets(TOPICS, min_size=5), st.lists(FILTERS, min_size=5))
def test_a_filter_finds_the_retained_topics_that_match(topics, filters):
    copies = {topic: number << FLAG_BITS for number, topic in enumerate(sorted(topics), 1)}
    state = StoreState(retained=copies, messages=dict.fromkeys(range(len(topics) + 1), 1))
    retained = RetainedMessages(state, StoredMessages(state))
    for each in filters:
        expected = [copies[topic] for topic in copies if matches_by_the_specification(each, topic)]
        assert retained.matching(each) == expected


@pytest.mark.parametrize(
    "text", ["", "a/#/b", "a#", "a/+b", "$share/g", "$share//a", "$share/+/a", "a" * 1025]
)
def test_an_invalid_filter_has_a_cause(text):
    assert filter_fault(text)


def publish(topic="a", qos=0, packet_id=0, **properties):
    named = {Property[name]: value for name, value in properties.items()}
    return client.publish(V5, topic, b"", qos, packet_id, properties=named)


REFUSED = {
    "a second CONNECT": (client.connect(V5, "id", None), Reason.PROTOCOL_ERROR),
    "a packet that only brokers send": (packet(0x90, b"\0\1\0\0"), Reason.PROTOCOL_ERROR),
    "a length of five bytes": (b"\x30\xff\xff\xff\xff\x01", Reason.MALFORMED_PACKET),
    "a length over the limit": (b"\x30\xff\xff\x03", Reason.PACKET_TOO_LARGE),
    "QoS 3": (packet(0x36, b"\0\1a\0\1\0"), Reason.MALFORMED_PACKET),
    "packet id 0": (publish(qos=1), Reason.PROTOCOL_ERROR),
    "a wildcard in a topic": (publish("a/+"), Reason.TOPIC_NAME_INVALID),
    "NUL in a topic": (publish("a\0"), Reason.MALFORMED_PACKET),
    "a topic that is not UTF-8": (packet(0x30, b"\0\1\xe9\0"), Reason.MALFORMED_PACKET),
    "a topic beyond its packet": (packet(0x30, b"\0\3a") + publish(), Reason.MALFORMED_PACKET),
    "an alias without a topic": (publish("", TOPIC_ALIAS=1), Reason.PROTOCOL_ERROR),
    "alias 0": (publish(TOPIC_ALIAS=0), Reason.TOPIC_ALIAS_INVALID),
    "a property of another packet": (publish(WILL_DELAY=1), Reason.MALFORMED_PACKET),
    "a SUBSCRIBE without filters": (client.subscribe(V5, 1, []), Reason.PROTOCOL_ERROR),
    "reserved options": (client.subscribe(V5, 1, [("a", 0x40)]), Reason.MALFORMED_PACKET),
    "bytes after a PINGREQ": (packet(0xC0, b"x"), Reason.MALFORMED_PACKET),
}


@pytest.mark.parametrize(("data", "reason"), REFUSED.values(), ids=REFUSED)
def test_a_bad_packet_has_its_reason_code(data, reason):
    parser = PacketParser(1000, 2)
    parser.feed(client.connect(V5, "id", None) + data)
    parser.next_packet()
    with pytest.raises(BrokerError) as refusal:
        parser.next_packet()
    assert reason_for(refusal.value) == reason
