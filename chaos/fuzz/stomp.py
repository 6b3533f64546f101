"""A STOMP client's bytes, through the parser, into a message, and out again as a frame."""

from contextlib import suppress

from broker.formats.address import address
from broker.formats.properties import inspect_properties
from broker.model.errors import BrokerError
from broker.protocols.stomp import login
from broker.protocols.stomp.destinations import format_destination, parse_destination
from broker.protocols.stomp.frames import (
    MOST_HEAD_BYTES,
    VERSIONS,
    Frame,
    FrameParser,
    encode_frame,
)
from broker.protocols.stomp.properties import headers_of, properties_of
from broker.protocols.stomp.queues import queue_arguments
from broker.protocols.stomp.subscriptions import consumer_arguments
from chaos.fuzz import pieces

MOST_BODY_BYTES = 1024


def examples() -> list[bytes]:
    send = {"destination": "/exchange/a%2Fb/c", "priority": "3", "persistent": "true", "a:b": "\n"}
    subscribe = {"id": "1", "x-stream-offset": "offset=1", "x-max-length": "5", "x-priority": "1"}
    frames = [
        b"CONNECT\r\naccept-version:1.0,1.2\r\nheart-beat:10,0\r\npasscode:a\\b\r\n\r\n\0\n",
        encode_frame("SEND", send | {"reply-to": "r", "timestamp": "1"}, "1.2", b"\0body"),
        encode_frame("SUBSCRIBE", subscribe | {"destination": "/topic/a.#"}, "1.2"),
        b"\nSEND\ndestination:q\n\ntext\0",
    ]
    return [b"\xfe" + data for data in (*frames, b"".join(frames), b"\x20\0\0\0\0\4\1at\1")]


def check(data: bytes) -> None:
    """The first byte chooses the version, and how the rest is cut into reads.

    The rest is also tried as the properties of a message from another protocol.
    """
    choice, rest = sum(data[:1]), data[1:]
    version = VERSIONS[choice % len(VERSIONS)]
    frames = _parse(pieces(rest, 1 + choice), version)
    assert frames == _parse([rest], version)
    for frame in frames:
        _check_frame(frame, version)
    try:
        inspect_properties(rest)  # No other properties are ever stored.
    except BrokerError:
        return
    _check_delivery(rest, version)


def _parse(reads: list[bytes], version: str) -> list[Frame]:
    parser, frames = FrameParser(), []
    parser.version, parser.most_body_bytes = version, MOST_BODY_BYTES
    with suppress(BrokerError):
        for data in reads:
            parser.feed(data)
            while frame := parser.next_frame():
                frames.append(frame)
            assert parser.needed_bytes <= MOST_HEAD_BYTES + MOST_BODY_BYTES
    return frames


def _check_frame(frame: Frame, version: str) -> None:
    for read in (
        login.choose_version,
        login.choose_heartbeats,
        queue_arguments,
        consumer_arguments,
    ):
        with suppress(BrokerError):
            read(frame)
    with suppress(BrokerError):
        _, exchange, key = parse_destination(frame.required("destination"), "amq.topic")
        format_destination(address(exchange, key), "amq.topic")
    try:
        properties = properties_of(frame)
    except BrokerError:
        return
    _check_delivery(properties, version)


def _check_delivery(properties: bytes, version: str) -> None:
    """No header may end the frame, or add another header."""
    headers = headers_of(properties)
    head, _, body = encode_frame("MESSAGE", headers, version).partition(b"\n\n")
    assert (head.count(b"\n"), b"\0" in head, body) == (len(headers), False, b"\0\n")
