"""AMQP 1.0 messages as they are stored, with a native part after their plain properties."""

import pytest

from broker.formats.address import address
from broker.formats.amqp10 import Symbol, described, ubyte, uint, write
from broker.formats.amqp10_mapping import annotate
from broker.formats.amqp10_message import (
    ANNOTATIONS,
    APPLICATION,
    DATA,
    DELIVERY_ANNOTATIONS,
    FOOTER,
    HEADER,
    PROPERTIES,
    SEQUENCE,
    VALUE,
    MessageEncoder,
    MessageParser,
    read_sections,
)
from broker.formats.convert import as_plain, to_format
from broker.formats.properties import (
    NO_PROPERTIES,
    Properties,
    decode_properties,
    encode_properties,
    inspect_properties,
    read_headers,
)
from broker.model.message import MessageFormat
from broker.queues.fifo.operations import DeadLetterReason
from broker.queues.fifo.x_death import dead_letter

WHERE = address("shop", "orders")
FRONT = described(HEADER, [True, ubyte(3), uint(60)]) + described(ANNOTATIONS, {Symbol("x-a"): 1})
BARE = described(PROPERTIES, ["m1", b"ann"]) + described(APPLICATION, {"colour": "red"})
BODY = described(DATA, b"body")


def stored(data, parser=None):
    return WHERE, *(parser or MessageParser()).parse(b"--" + data + b"--", 2, 2 + len(data))


def delivered(message, encoder=None):
    return (encoder or MessageEncoder()).head(*message[:2], False) + message[2]


def plain(message):
    [(_, properties, body)] = to_format([message], MessageFormat.AMQP_0_9_1)
    return decode_properties(properties), body


def test_the_core_finds_what_it_acts_on_in_the_plain_properties():
    _, properties, body = stored(FRONT + BARE + BODY)
    assert inspect_properties(properties)[:4] == (True, 3, b"60", b"ann")
    assert (body, read_headers(as_plain(properties))) == (b"body", {"x-a": 1, "colour": "red"})


@pytest.mark.parametrize(
    ("body", "payload", "kind"),
    [
        (BODY, b"body", None),
        (BODY + BODY + described(FOOTER, {}), b"bodybody", None),
        (b"\x00" + write(Symbol("amqp:data:binary")) + b"\xb0\0\0\0\1x", b"x", None),
        (described(VALUE, "hi"), described(VALUE, "hi"), "amqp-1.0"),
        (described(SEQUENCE, [1]) * 2, described(SEQUENCE, [1]) * 2, "amqp-1.0"),
    ],
)
def test_any_body_is_delivered_as_it_came_and_converts(body, payload, kind):
    message = stored(described(DELIVERY_ANNOTATIONS, {Symbol("x-hop"): 1}) + BARE + body)
    assert delivered(message).endswith(BARE + body) and b"x-hop" not in delivered(message)
    properties, converted = plain(message)
    assert (properties.message_id, properties.type, converted) == ("m1", kind, payload)


def test_a_parser_and_an_encoder_carry_nothing_over_to_the_next_message():
    fronts = b"", FRONT, described(HEADER, [True, ubyte(3), uint(60)])
    bares = b"", BARE, described(PROPERTIES, ["m2"])
    bodies = BODY, described(DATA, b"next"), described(VALUE, b"body")
    sent = [front + bare + body for front in fronts for bare in bares for body in bodies]
    parser, encoder = MessageParser(), MessageEncoder()
    for data in (each for first in sent for second in sent for each in (first, second)):
        assert (message := stored(data, parser)) == stored(data)
        assert delivered(message, encoder) == delivered(message)


@pytest.mark.parametrize(
    ("data", "cause"),
    [
        (FRONT + BARE, "no body"),
        (BARE + FRONT + BODY, "out of order"),
        (BODY + BARE, "out of order"),
        (BODY + described(VALUE, 1), "mixed"),
        (described(DATA, "text"), "not binary"),
        (described(HEADER, [True, "high"]) + BODY, "priority"),
        (described(APPLICATION, [1]) + BODY, "not a map"),
        (described(ANNOTATIONS, {Symbol("x-cc"): "key"}) + BODY, "x-cc"),
        (described(APPLICATION, {"k": bytes(1 << 17)}) + BODY, "131072 bytes"),
        (described(DATA, b"") * 20_000, "16384 values"),
        (BODY[:-1], "cut short"),
    ],
    ids=lambda each: each if isinstance(each, str) else "",
)
def test_a_malformed_message_is_refused_with_its_cause(data, cause):
    with pytest.raises(ValueError, match=cause):
        stored(data)


def test_a_dead_letter_keeps_its_bare_message_and_loses_its_ttl():
    message = stored(FRONT + BARE + BODY)
    letter = dead_letter(message, "q", DeadLetterReason.EXPIRED, "dlx", None, 5000).message
    sections = read_sections(data := delivered(letter))
    [death] = sections[ANNOTATIONS]["x-opt-deaths"]
    assert (death["queue"], death["ttl"], death["first-time"]) == ("q", 60, 5000)
    assert data.endswith(BARE + BODY) and sections[HEADER] == [True, 3, None, False]
    properties, _ = plain(letter)
    assert (properties.expiration, properties.headers["x-death"][0]["reason"]) == (None, "expired")


@pytest.mark.parametrize("message", [stored(FRONT + BODY), (WHERE, NO_PROPERTIES, b"body")])
def test_annotations_reach_consumers_of_both_protocols(message):
    annotated = WHERE, annotate(message[1], {"x-a": write("new")}), message[2]
    [native] = to_format([annotated], MessageFormat.AMQP_1_0)
    assert read_sections(delivered(native))[ANNOTATIONS]["x-a"] == "new"
    assert plain(annotated)[0].headers == {"x-a": "new"}


def test_the_flag_alone_makes_no_native_part():
    properties = encode_properties(Properties(message_id="m"))
    flagged = bytes((properties[0], properties[1] | 2)) + properties[2:]
    messages = [(WHERE, flagged, b"")]
    assert not inspect_properties(flagged).is_native
    assert to_format(messages, MessageFormat.AMQP_0_9_1) is messages
