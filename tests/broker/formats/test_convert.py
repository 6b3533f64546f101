"""Conversions, against another implementation of AMQP 1.0's encoding."""

from uuid import UUID

import pytest
import rstream
from rstream._pyamqp.message import Header

from broker.formats.address import address
from broker.formats.amqp10_mapping import FromAmqp10, ToAmqp10
from broker.formats.properties import Properties, decode_properties, encode_properties
from broker.formats.tables import Timestamp

HEADERS = {"text": "é" * 200, "n": -70_000, "half": 0.5, "yes": True, "raw": b"\xff", "no": None}
ID = UUID(int=7)


def to_amqp_10(properties, body=b"body"):
    return ToAmqp10()((address("shop", "orders"), encode_properties(properties), body))


def from_amqp_10(data):
    where, properties, body = FromAmqp10("log")(data, b"")
    return where, decode_properties(properties), body


def test_every_property_but_the_cluster_id_makes_the_round_trip():
    headers = {**HEADERS, "at": Timestamp(5), "x-deep": {"list": [1, "two"] * 100}, "CC": ["copy"]}
    sent = Properties("a/b", "gzip", headers, 1, 9, "c", "re ply", "60", ID.urn, 7, "t", "u", "app")
    assert from_amqp_10(to_amqp_10(sent, bytes(300))) == (
        address("shop", "orders"),
        sent,
        bytes(300),
    )


def test_a_stream_client_reads_what_amqp_published():
    headers = {**HEADERS, "x-trace": "t", "nested": {"a": 1}}
    sent = Properties("a/b", headers=headers, correlation_id="c", message_id=ID.urn, timestamp=7)
    got = rstream.amqp_decoder(to_amqp_10(sent))
    fields = got.properties
    assert (fields.message_id, fields.correlation_id, fields.creation_time) == (ID, b"c", 7000)
    assert got.message_annotations == {
        b"x-trace": b"t",
        b"x-exchange": b"shop",
        b"x-routing-key": b"orders",
    }
    assert got.application_properties == {
        name.encode(): value.encode() if isinstance(value, str) else value
        for name, value in HEADERS.items()
    }


def test_a_number_keeps_its_width():
    properties = b"\x20\x00" + b"\0\0\0\7" + b"\1nI\0\0\0\5"
    assert b"\xa1\1n\x71\0\0\0\5" in ToAmqp10()((b"\0\0", properties, b""))


def test_amqp_reads_what_a_stream_client_published():
    sent = rstream.AMQPMessage(
        body=b"body",
        header=Header(durable=True, priority=3, ttl=60),
        properties=rstream.Properties(message_id=ID, correlation_id="c" * 256, creation_time=7000),
        application_properties={**HEADERS, "id": ID, "k" * 256: 1},
    )
    headers = {**HEADERS, "id": ID.urn, "x-correlation-id": "c" * 256}
    wanted = Properties(None, None, headers, 2, 3, expiration="60", message_id=ID.urn, timestamp=7)
    assert from_amqp_10(bytes(sent)) == (address("", "log"), wanted, b"body")


def test_a_body_that_is_no_data_stays_encoded_both_ways():
    value = b"\x00\x53\x77\xa1\x02hi"
    _, properties, body = from_amqp_10(value)
    assert (properties.type, body) == ("amqp-1.0", value)
    assert to_amqp_10(properties, body).endswith(b"amqp-1.0" + value)


@pytest.mark.parametrize(
    "data",
    [
        b"plain",
        b"\x00\x53\x75\xa0\x09short",
        b"\x00\x53\x74\xf0\x00\x00\x00\x05\xff\xff\xff\xff\x40",  # Four billion nulls.
        b"\x00" * 5000,
    ],
)
def test_what_is_no_message_becomes_a_body(data):
    assert from_amqp_10(data)[2] == data
