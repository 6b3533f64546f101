"""The layers without I/O: framing, and HTTP/2 checked against an unaided h2."""

from collections import deque
from contextlib import suppress
from random import Random

import pytest
from h2 import events
from h2.config import H2Configuration
from h2.connection import H2Connection
from hyperframe import frame

from cluster.links import MAX_PAYLOAD_BYTES, http2
from cluster.links.errors import PeerError
from cluster.links.framing import Reassembler, SendBuffer
from cluster.links.http2 import Http2Stream


def cut_up(data, random, max_bytes):
    while data:
        size = random.randint(1, max_bytes)
        yield data[:size]
        data = data[size:]


@pytest.mark.parametrize("max_bytes", [1, 3, 7, 500])
def test_messages_survive_being_cut_anywhere(max_bytes):
    random, outbox, reassembler, messages = Random(max_bytes), SendBuffer(), Reassembler(), deque()
    payloads = [random.randbytes(random.randrange(12)) for _ in range(300)]
    for payload in payloads:
        outbox.add(payload)
        if random.random() < 0.3:
            outbox.add_heartbeat()
    while outbox.size_bytes:
        reassembler.feed(outbox.take(random.randint(0, max_bytes)), messages)
    assert list(messages) == payloads


def test_an_oversized_message_is_refused_by_its_length_alone():
    Reassembler().feed(MAX_PAYLOAD_BYTES.to_bytes(4), deque())
    with pytest.raises(PeerError, match=str(MAX_PAYLOAD_BYTES)):
        Reassembler().feed((MAX_PAYLOAD_BYTES + 1).to_bytes(4), deque())


@pytest.mark.parametrize("is_dialler", [True, False])
def test_h2_accepts_our_frames_and_agrees_on_flow_control(is_dialler, monkeypatch):
    monkeypatch.setattr(http2, "WINDOW_BYTES", 70_000)
    random, ours = Random(4), Http2Stream(is_dialler=is_dialler)
    theirs = H2Connection(H2Configuration(client_side=not is_dialler))
    theirs.initiate_connection()
    if is_dialler:
        theirs.receive_data(ours.wrap(b""))
    theirs.send_headers(1, [(":status", "200")] if is_dialler else http2._REQUEST)
    for byte in cut_up(theirs.data_to_send(), random, 1):
        assert ours.unwrap(byte) == []

    for round_number in range(40):
        data = random.randbytes(ours.room_bytes)
        received = theirs.receive_data(ours.wrap(data))
        assert b"".join(e.data for e in received if isinstance(e, events.DataReceived)) == data
        if round_number % 8 == 7:  # By now our window is empty.
            assert data == b""
            theirs.increment_flow_control_window(65_535)
            theirs.increment_flow_control_window(65_535, 1)
        data = random.randbytes(10_000)
        theirs.send_data(1, data, end_stream=round_number == 39)
        pieces = cut_up(theirs.data_to_send(), random, random.choice([12, 5000]))
        assert b"".join(chunk for piece in pieces for chunk in ours.unwrap(piece)) == data
        assert ours.is_ended_by_peer == (round_number == 39)
    assert isinstance(theirs.receive_data(ours.wrap(b"", is_last=True))[-1], events.StreamEnded)


@pytest.mark.parametrize("max_bytes", [1, 500])
def test_an_acceptor_that_sends_whenever_it_has_room_never_precedes_its_headers(max_bytes):
    """Workers of one node have no handshake, so either may be the first with something to say."""
    dialler, acceptor = Http2Stream(is_dialler=True), Http2Stream(is_dialler=False)
    unsent, received = b"first", []
    for piece in [b"", *cut_up(dialler.wrap(b""), Random(1), max_bytes)]:
        acceptor.unwrap(piece)
        data, unsent = unsent[: acceptor.room_bytes], unsent[acceptor.room_bytes :]
        received += dialler.unwrap(acceptor.wrap(data))
    assert received == [b"first"]


@pytest.mark.parametrize(
    "data",
    [
        frame.PingFrame(0).serialize(),
        frame.SettingsFrame(0).serialize(),
        frame.GoAwayFrame(0).serialize(),
        frame.RstStreamFrame(1).serialize(),
        frame.DataFrame(3, b"other stream").serialize(),
        frame.DataFrame(1, b"padded", flags=["PADDED"]).serialize(),
        frame.DataFrame(1, flags=["END_STREAM"]).serialize() * 2,
        frame.WindowUpdateFrame(3, 1).serialize(),
        frame.WindowUpdateFrame(1, 1).serialize(),
        b"\xff\xff\xff\x01\0\0\0\0\1",
    ],
)
def test_frames_that_no_node_sends_are_refused(data):
    acceptor = Http2Stream(is_dialler=False)
    assert acceptor.unwrap(Http2Stream(is_dialler=True).wrap(b"fine")) == [b"fine"]
    with pytest.raises(PeerError, match="HTTP/2"):
        acceptor.unwrap(data)


@pytest.mark.parametrize("is_dialler", [True, False])
def test_damaged_input_raises_nothing_but_peer_errors(is_dialler):
    dialler, acceptor = Http2Stream(is_dialler=True), Http2Stream(is_dialler=False)
    request = dialler.wrap(b"\0\0\0\2hi")
    acceptor.unwrap(request)
    valid = acceptor.wrap(b"\0\0\0\2ho") if is_dialler else request
    random, survivors = Random(5), 0
    for _ in range(1000):
        damaged = bytearray(valid)
        for _ in range(random.randint(1, 3)):
            damaged[random.randrange(len(damaged))] = random.choice([0, 1, random.randrange(256)])
        stream, reassembler = Http2Stream(is_dialler=is_dialler), Reassembler()
        with suppress(PeerError):
            for piece in cut_up(bytes(damaged), random, 60):
                for chunk in stream.unwrap(piece):
                    reassembler.feed(chunk, deque())
            survivors += 1
    assert 0 < survivors < 1000


@pytest.mark.parametrize("kind", range(10, 16))
def test_an_extension_frame_that_h2_may_not_handle_is_refused(kind):
    with pytest.raises(PeerError, match=f"extension frame of type {kind}"):
        Http2Stream(is_dialler=True).unwrap(bytes([0, 0, 0, kind, 0, 0, 0, 0, 0]))
