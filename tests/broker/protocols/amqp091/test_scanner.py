import random
import struct
import tracemalloc
from itertools import pairwise

import pytest
from pika.spec import Basic, Channel, Queue

from broker.formats.address import address
from broker.protocols.amqp091.events import AckFrames, BadInput, MethodFrame, PublishFrames
from broker.protocols.amqp091.frames import HEARTBEAT_FRAME
from broker.protocols.amqp091.methods import BasicAck, BasicQos, ChannelCloseOk
from broker.protocols.amqp091.scanner import FrameScanner
from tests.broker.protocols.amqp091.support import damaged, frame, header, method, publish

QOS = method(1, Basic.Qos())
PUBLISH = method(1, Basic.Publish(routing_key="k"))


def scan(*frames, message_max_bytes=10_000):
    return FrameScanner(4096, message_max_bytes).feed(b"".join(frames))


def one_by_one(events):
    """Events with their runs undone, since those depend on how the bytes arrived."""
    for event in events:
        match event:
            case PublishFrames(mandatory, to, messages, size_bytes, channel, immediate):
                assert size_bytes == sum(len(m[1]) + len(m[2]) for m in messages)
                assert {m[0] for m in messages} == {to}
                yield from ((channel, mandatory, immediate, message) for message in messages)
            case AckFrames(channel, tags):
                yield from ((channel, tag) for tag in tags)
            case BadInput(channel, error, class_id, method_id):
                yield (channel, error.text, class_id, method_id)
            case MethodFrame():
                yield event


def scan_in_pieces(data, cuts):
    scanner, edges = FrameScanner(4096, 10_000), [0, *cuts, len(data)]
    pieces = [data[start:end] for start, end in pairwise(edges)]
    return list(one_by_one(event for piece in pieces for event in scanner.feed(piece)))


def random_request(rng, channel):
    """The frames of one request, and what it should be scanned as."""
    roll = rng.random()
    if roll < 0.25:
        tag, multiple = rng.randrange(4), rng.random() < 0.2
        seen = (
            MethodFrame(channel, BasicAck(tag, multiple)) if multiple or not tag else (channel, tag)
        )
        return [method(channel, Basic.Ack(tag, multiple))], seen
    exchange, key = rng.choice([("", "k"), ("", "k"), ("", "j"), ("é", "k"), ("x", "\udcff")])
    flags = {"mandatory": roll > 0.9, "immediate": roll < 0.3}
    properties = rng.choice([b"\0\0", b"\x80\0\x01" + rng.randbytes(1)])
    body = bytes(rng.choices(b"\xce\x01\x00", k=rng.choice([0, 3, 3, 9])))
    raw_key = key.encode(errors="surrogateescape")
    frames = publish(channel, raw_key, body, properties, 4, exchange=exchange, **flags)
    return frames, (channel, *flags.values(), (address(exchange, key), properties, body))


def random_traffic(rng, requests):
    """Requests on two channels, sometimes interleaved, in the order in which they complete."""
    wire, expected, unfinished, channel = [], [], {}, 1
    while len(expected) < requests:
        if rng.random() < 0.15:
            channel = rng.choice([1, 258])
            wire.append(rng.choice([b"", HEARTBEAT_FRAME]))
        if channel not in unfinished:
            unfinished[channel] = random_request(rng, channel)
        wire.append(unfinished[channel][0].pop(0))
        if not unfinished[channel][0]:
            expected.append(unfinished.pop(channel)[1])
    return b"".join(wire), expected


def test_alike_publishes_and_acks_come_as_runs_in_wire_order():
    bodies = [b"one", b"", bytes(9000), b"four"]
    events = scan(
        *(b"".join(publish(1, "k", body)) + HEARTBEAT_FRAME for body in bodies),
        *publish(1, "k", b"x", mandatory=True),
        *(method(1, Basic.Ack(tag)) for tag in (2, 1)),
        method(2, Basic.Ack(3)),
        QOS,
    )
    to = address("", "k")
    assert events == [
        PublishFrames(False, to, [(to, b"\0\0", body) for body in bodies], 9015, 1, False),
        PublishFrames(True, to, [(to, b"\0\0", b"x")], 3, 1, False),
        AckFrames(1, [2, 1]),
        AckFrames(2, [3]),
        MethodFrame(1, BasicQos()),
    ]


@pytest.mark.parametrize("seed", range(8))
def test_traffic_may_be_split_at_any_byte(seed):
    data, expected = random_traffic(random.Random(seed), 10)
    assert scan_in_pieces(data, range(len(data))) == expected
    for cut in range(len(data)):
        assert scan_in_pieces(data, [cut]) == expected


def test_damage_is_judged_alike_by_the_fast_and_the_careful_path():
    rng, faults = random.Random(1), 0
    for _ in range(2500):
        data = damaged(rng, random_traffic(rng, 4)[0])
        events = scan(data)
        assert list(one_by_one(events)) == scan_in_pieces(data, range(len(data)))
        faults += any(isinstance(event, BadInput) for event in events)
    assert faults > 1000


@pytest.mark.parametrize("body", [b"", b"\xce\x01"])
def test_any_wrong_byte_among_identical_publishes_is_noticed(body):
    data = b"".join(publish(1, "k", body)) * 4
    assert len(scan(data)[0].messages) == 4
    for at in range(len(data)):
        wrong = data[:at] + bytes([data[at] ^ 1]) + data[at + 1 :]
        assert list(one_by_one(scan(wrong))) == scan_in_pieces(wrong, range(len(wrong)))


def test_any_wrong_byte_among_publishes_of_different_sizes_is_noticed():
    sizes = [(2, 3), (9, 0), (2, 1), (243, 2), (244, 2), (245, 0), (2, 2)]  # A header of 256 bytes.
    sent = [(address("", "k"), bytes(properties), b"\xce" * body) for properties, body in sizes]
    data = b"".join(b"".join(publish(1, "k", body, properties)) for _, properties, body in sent)
    assert scan(data)[0].messages == sent
    for at in [at for at in range(len(data)) if any(data[max(0, at - 16) : at + 1])]:
        wrong = data[:at] + bytes([data[at] ^ 1]) + data[at + 1 :]
        assert list(one_by_one(scan(wrong))) == scan_in_pieces(wrong, range(len(wrong)))


HARD_ERRORS = {
    "bad frame end": (501, QOS[:-1] + b"\0"),
    "bad end of an ack": (501, method(1, Basic.Ack(1))[:-1] + b"\0"),
    "bad end of a body": (501, PUBLISH + header(1, 1) + frame(3, 1, b"x", end=b"\0")),
    "only the start of a huge frame": (501, struct.pack(">BHI", 3, 1, 2**32 - 1)),
    "body above frame_max": (501, PUBLISH + header(1, 4097) + frame(3, 1, bytes(4097))),
    "header above frame_max": (501, PUBLISH + header(1, 0, bytes(4085))),
    "unknown frame type": (501, frame(4, 1, b"")),
    "heartbeat with a payload": (501, frame(8, 0, b"x")),
    "short header": (501, PUBLISH + frame(2, 1, b"\0\x3c")),
    "more body than announced": (501, PUBLISH + header(1, 1) + frame(3, 1, b"xx")),
    "exchange that is not UTF-8": (501, b"".join(publish(1, "k", b"x", exchange=b"\xff"))),
    "publish on channel 0": (504, b"".join(publish(0, "k", b"x"))),
    "heartbeat on a channel": (505, frame(8, 1, b"")),
    "body without a publish": (505, frame(3, 1, b"x")),
    "header without a publish": (505, header(1, 0)),
    "method instead of a header": (505, PUBLISH + QOS),
    "body instead of a header": (505, PUBLISH + frame(3, 1, b"x")),
    "publish instead of a body": (505, PUBLISH + header(1, 1) + PUBLISH + header(1, 0)),
    "second header": (505, PUBLISH + header(1, 1) + header(1, 1)),
    "header of another class": (505, PUBLISH + frame(2, 1, b"\0\x32" + bytes(12))),
    "unknown method": (540, frame(1, 1, b"\0\x3c\0\x63")),
}


@pytest.mark.parametrize("mistake", HARD_ERRORS)
def test_a_hard_error_keeps_what_came_before_and_ends_the_scan(mistake):
    code, data = HARD_ERRORS[mistake]
    scanner = FrameScanner(4096, 10_000)
    good, fault = scanner.feed(b"".join(publish(1, "k", b"good")) + data + QOS)
    assert [body for _, _, body in good.messages] == [b"good"]
    assert fault.error.reply == code
    assert (scanner.feed(QOS), scanner.buffered_bytes) == ([], 0)


def test_a_fault_names_the_method_that_could_not_be_decoded():
    [fault] = scan(method(5, Queue.Declare(queue=b"\xff")))
    assert (fault.channel, fault.class_id, fault.method_id) == (5, 50, 10)


def test_frame_max_may_be_raised_and_forgives_the_envelope():
    scanner = FrameScanner(4096, 10_000)
    scanner.frame_max = 8192
    [event] = scanner.feed(b"".join(publish(1, "k", bytes(8192), chunk=8192)))
    assert event.messages[0][2] == bytes(8192)


def test_a_large_message_is_refused_from_its_header_and_its_body_is_skipped():
    scanner = FrameScanner(4096, 100)
    start, head, *body = publish(1, "k", bytes(101), chunk=60)
    [fault] = scanner.feed(start + head)
    assert (fault.channel, fault.class_id, fault.method_id) == (1, 60, 40)
    assert fault.error.text == (
        "PRECONDITION_FAILED - message size 101 is larger than configured max size 100"
    )
    assert (scanner.feed(body[0]), scanner.buffered_bytes) == ([], 0)
    [event] = scanner.feed(body[1] + b"".join(publish(1, "k", bytes(100))))
    assert event.messages[0][2] == bytes(100)


def test_a_large_message_is_refused_even_when_it_arrives_whole():
    fault, command = scan(*publish(1, "k", bytes(101)), QOS, message_max_bytes=100)
    assert (fault.error.reply, command) == (406, MethodFrame(1, BasicQos()))


def test_a_client_may_abandon_a_refused_message():
    fault, command = scan(PUBLISH, header(1, 2**63), method(1, Channel.CloseOk()))
    assert (fault.error.reply, command) == (406, MethodFrame(1, ChannelCloseOk()))


def test_half_sent_messages_are_counted_and_bounded_over_all_channels():
    scanner = FrameScanner(4096, 100)
    halves = {channel: publish(channel, "k", bytes(100), chunk=90) for channel in range(1, 5)}
    assert scanner.feed(b"".join(halves[1][:-1] + halves[2][:-1])) == []
    assert scanner.buffered_bytes == 2 * 92
    assert len(scanner.feed(halves[1][-1])) == 1
    assert scanner.buffered_bytes == 92
    [fault] = scanner.feed(b"".join(halves[3][:-1] + halves[4][:-1]))
    assert (fault.channel, fault.error.reply) == (4, 506)


def test_a_large_body_is_held_in_memory_about_once():
    body = random.Random(1).randbytes(4 << 20)
    data, scanner = b"".join(publish(1, "k", body)), FrameScanner(4096, len(body))
    tracemalloc.start()
    try:
        [event] = [e for i in range(0, len(data), 65536) for e in scanner.feed(data[i : i + 65536])]
        _, peak_bytes = tracemalloc.get_traced_memory()
    finally:
        tracemalloc.stop()
    assert event.messages[0][2] == body
    assert peak_bytes < 1.5 * len(body)
