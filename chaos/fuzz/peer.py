"""What an authenticated peer sends: HTTP/2, the framing inside it, and the packets inside that."""

from collections import deque
from contextlib import suppress

from msgspec import msgpack

from chaos.fuzz import pieces
from cluster.links import MalformedMessage, Payload
from cluster.links.errors import PeerError
from cluster.links.framing import Reassembler, SendBuffer
from cluster.links.http2 import Http2Stream
from cluster.messenger import RaftBatch, decode_packet
from raft import messages
from storage.entry import Entry

_BARE_PACKET, _AS_DIALLER = 0x80, 0x40


def examples() -> list[bytes]:
    said: list[messages.Message] = [
        messages.AppendEntries(2, 1, 3, 7, 3, [Entry(8, 3, 1000, b"data")], 7, 0, True),
        messages.RequestVote(2, 1, 4, 8, 3, pre=True, is_transfer=False),
        messages.ForwardedRequest(2, 3, b"request"),
        messages.PushedNotice(2, 5, 1, b"notice"),
    ]
    packet = msgpack.encode(RaftBatch(said))
    outbox = SendBuffer()
    outbox.add_heartbeat()
    outbox.add(packet)
    framed = outbox.take(outbox.size_bytes)
    dialler, acceptor = Http2Stream(is_dialler=True), Http2Stream(is_dialler=False)
    request = dialler.wrap(framed)
    acceptor.unwrap(request)
    response = acceptor.wrap(framed, is_last=True)
    return [b"\x3f" + request, bytes([_AS_DIALLER | 3]) + response, bytes([_BARE_PACKET]) + packet]


def check(data: bytes) -> None:
    """The first byte picks the layer, the side and the size of the reads."""
    mode, data = sum(data[:1]), data[1:]
    payloads: deque[Payload] = deque([data] if mode & _BARE_PACKET else [])
    if not payloads:
        stream, reassembler = Http2Stream(is_dialler=bool(mode & _AS_DIALLER)), Reassembler()
        with suppress(PeerError):
            for piece in pieces(data, 1 + (mode & 0x3F) ** 2):
                for chunk in stream.unwrap(piece):
                    reassembler.feed(chunk, payloads)
    for payload in payloads:
        with suppress(MalformedMessage):
            decode_packet(payload)
