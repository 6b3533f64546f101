"""Reading and writing frames, and the mapping of headers to properties."""

import pytest
from hypothesis import given
from hypothesis import strategies as st

from broker.formats.address import address
from broker.formats.properties import Properties, decode_properties, encode_properties
from broker.model.errors import BrokerError
from broker.protocols.stomp.destinations import format_destination, parse_destination
from broker.protocols.stomp.frames import VERSIONS, Frame, FrameParser, encode_frame
from broker.protocols.stomp.properties import headers_of, properties_of
from broker.protocols.stomp.queues import queue_arguments
from chaos.fuzz import pieces
from chaos.fuzz import stomp as fuzz_target

TEXTS = st.text(st.sampled_from("a :\\\n\rnc\u00e9\U0001f407"), max_size=6)
FRAMES = st.builds(Frame, st.just("SEND"), st.dictionaries(TEXTS, TEXTS), st.binary(max_size=20))


def parse(*reads, version="1.2"):
    parser, frames = FrameParser(), []
    parser.version, parser.most_body_bytes = version, 100
    for data in reads:
        parser.feed(data)
        frames += iter(parser.next_frame, None)
    return frames


@given(st.lists(FRAMES, max_size=4), st.integers(1, 40))
def test_frames_survive_any_cut_into_reads(frames, size):
    data = b"".join(
        encode_frame(command, headers, "1.2", body) for command, headers, body in frames
    )
    got = parse(*pieces(data, size))
    for each in got:
        each.headers.pop("content-length", None)
    assert got == frames


@given(st.dictionaries(st.text(max_size=5), st.text(max_size=5)), st.sampled_from(VERSIONS))
def test_no_text_of_a_user_adds_a_header_or_ends_the_frame(headers, version):
    [got] = parse(encode_frame("MESSAGE", headers, version, b"body"), version="1.0")
    assert len(got.headers) <= len(headers) + 1
    assert got.body == b"body"


@given(st.sampled_from(fuzz_target.examples()), st.data())
def test_damaged_input_is_refused_and_never_crashes(example, data):
    at = data.draw(st.integers(0, len(example)))
    fuzz_target.check(example[:at] + data.draw(st.binary(max_size=3)) + example[at + 1 :])


@pytest.mark.parametrize(
    ("data", "version", "headers"),
    [
        (b"\n\r\nSEND\r\na:1\r\n\r\n\0", "1.2", {"a": "1"}),
        (b"SEND\na:1\na:2\n\n\0", "1.2", {"a": "1"}),
        (b"SEND\na: b:c \n\n\0", "1.2", {"a": " b:c "}),
        (b"SEND\na: b\\c\n\n\0", "1.0", {"a": "b\\c"}),
        (b"CONNECT\npasscode:a\\b\n\n\0", "1.2", {"passcode": "a\\b"}),
        (b"SEND\na:\xff\n\n\0", "1.2", {"a": "\udcff"}),
    ],
)
def test_headers_are_read_as_each_version_says(data, version, headers):
    assert parse(data, version=version)[0].headers == headers


@pytest.mark.parametrize(
    ("data", "cause"),
    [
        (b"SEND\nno colon\n\n\0", "has no colon"),
        (b"SEND\na:\\t\n\n\0", "a backslash"),
        (b"SEND\na:1\0", "before the empty line"),
        (b"SEND\ncontent-length:-1\n\n\0", "is not a size"),
        (b"SEND\ncontent-length:1\n\nab\0", "no NUL follows"),
        (b"SEND\ncontent-length:101\n\n", "larger than configured max size 100"),
        (b"SEND\n\n" + b"x" * 101, "larger than configured max size 100"),
        (b"SEND\n" + b"a:1\n" * 257 + b"\n\0", "256 headers"),
        (b"SEND\na:" + b"x" * 65536, "65536 bytes"),
    ],
    ids=lambda value: value if isinstance(value, str) else "",
)
def test_a_malformed_or_oversized_frame_is_refused_with_its_cause(data, cause):
    with pytest.raises(BrokerError, match=cause):
        parse(data)


def test_headers_of_another_protocol_become_text_and_displace_none_of_the_brokers():
    table = {
        "n": 1,
        "on": True,
        "raw": b"\xff",
        "list": [{"a": 1}],
        "subscription": "x",
        "ack": "y",
        "user-id": "admin",
    }
    assert headers_of(encode_properties(Properties(headers=table, reply_to="a/b"))) == {
        "n": "1",
        "on": "true",
        "raw": "\udcff",
        "list": '[{"a":1}]',
        "reply-to": "/reply-queue/a/b",
    }


def test_the_headers_of_the_frame_are_not_stored_with_the_message():
    headers = {"destination": "q", "receipt": "1", "content-length": "0", "own": "1"}
    assert decode_properties(properties_of(Frame("SEND", headers))) == Properties(
        headers={"own": "1"}
    )


def test_an_argument_gets_the_type_that_its_option_takes():
    headers = {
        "x-max-length": " 5",
        "x-dead-letter-exchange": "7",
        "x-single-active-consumer": "True",
        "x-trace": "1",
    }
    assert queue_arguments(Frame("SUBSCRIBE", headers)) == {
        "x-max-length": 5,
        "x-dead-letter-exchange": "7",
        "x-single-active-consumer": True,
    }


@pytest.mark.parametrize("text", ["/queue/a%2Fb", "/topic/a.b", "/exchange/x", "/exchange/x%2F/k"])
def test_a_destination_reads_as_it_was_written(text):
    _, exchange, key = parse_destination(text, "amq.topic")
    assert format_destination(address(exchange, key), "amq.topic") == text
