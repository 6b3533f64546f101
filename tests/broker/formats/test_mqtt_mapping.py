"""MQTT's properties in the other protocols' formats, and back."""

import pytest

from broker.formats import mqtt
from broker.formats.address import address
from broker.formats.convert import to_format
from broker.formats.mqtt import Property, Publication
from broker.formats.mqtt_mapping import TopicMapping, publication_of, stored_properties
from broker.model.message import MessageFormat


def stored(properties):
    publication = Publication("a/b", 1, False, mqtt.encode_properties(properties), 5000, [b"x"])
    return address("amq.topic", "a.b"), stored_properties(publication), b"x"


@pytest.mark.parametrize("other", [MessageFormat.AMQP_0_9_1, MessageFormat.AMQP_1_0])
@pytest.mark.parametrize("correlation", [b"text", b"\xff\0", b"x" * 256])
def test_properties_survive_a_trip_through_another_format(other, correlation):
    properties = {
        Property.CONTENT_TYPE: "text/plain",
        Property.RESPONSE_TOPIC: "answers/é",
        Property.CORRELATION_DATA: correlation,
        Property.USER_PROPERTY: [("x-a", "1"), ("b", "")],
    }
    [plain] = to_format(to_format([stored(properties)], other), MessageFormat.AMQP_0_9_1)
    back = publication_of("a/b", plain[1], [plain[2]])
    assert (back.qos, back.expiry_ms, mqtt.decode_properties(back.properties)) == (
        1,
        5000,
        properties,
    )


def test_a_response_topic_is_the_address_of_an_exchange_in_amqp_1_0():
    [native] = to_format([stored({Property.RESPONSE_TOPIC: "a/b c"})], MessageFormat.AMQP_1_0)
    assert b"/exchanges/amq.topic/a.b%20c" in native[1]


def test_a_sparkplug_namespace_keeps_its_dot():
    topics = TopicMapping(has_sparkplug=True)
    assert topics.key_of("spBv1.0/farm/+") == "spBv1___0.farm.*"
    assert topics.topic_of("spBv1___0.farm.DDATA") == "spBv1.0/farm/DDATA"
