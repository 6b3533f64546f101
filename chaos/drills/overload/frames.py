"""AMQP 0-9-1 frames as bytes, which a load builds once and then sends many times."""

import struct
from collections.abc import Mapping

FRAME_MAX = 131_072
METHOD, HEADER, BODY = 1, 2, 3
FRAME_START = struct.Struct(">BHI")

MethodId = tuple[int, int]
START, START_OK, TUNE, TUNE_OK, OPEN = (10, 10), (10, 11), (10, 30), (10, 31), (10, 40)
CONNECTION_CLOSE, CHANNEL_CLOSE = (10, 50), (20, 40)
CHANNEL_OPEN, CHANNEL_OPEN_OK = (20, 10), (20, 11)
QOS, CONSUME, CONSUME_OK, PUBLISH, DELIVER = (60, 10), (60, 20), (60, 21), (60, 40), (60, 60)
ACK, NACK = (60, 80), (60, 120)
CONFIRM_SELECT = (85, 10)
TX_SELECT, TX_COMMIT, TX_COMMIT_OK = (90, 10), (90, 20), (90, 21)

Table = Mapping[str, int | str]


def short(text: str) -> bytes:
    return bytes([len(data := text.encode())]) + data


def long(data: bytes) -> bytes:
    return len(data).to_bytes(4) + data


def table(fields: Table) -> bytes:
    def field(value: int | str) -> bytes:
        return b"l" + value.to_bytes(8) if isinstance(value, int) else b"S" + long(value.encode())

    return long(b"".join(short(name) + field(value) for name, value in fields.items()))


def frame(kind: int, channel: int, payload: bytes) -> bytes:
    return FRAME_START.pack(kind, channel, len(payload)) + payload + b"\xce"


def method(name: MethodId, arguments: bytes = b"", channel: int = 1) -> bytes:
    return frame(METHOD, channel, struct.pack(">HH", *name) + arguments)


def open_channel(channel: int) -> bytes:
    return method(CHANNEL_OPEN, b"\0", channel)


def publish(
    size_bytes: int,
    queue: str = "",
    exchange: str = "",
    headers: Table | None = None,
    priority: int | None = None,
    expiration_ms: int | None = None,
) -> bytes:
    """A persistent message of zeros, on channel 1."""
    properties = {
        0x2000: table(headers) if headers else b"",
        0x1000: b"\2",
        0x0800: b"" if priority is None else bytes([priority]),
        0x0100: b"" if expiration_ms is None else short(str(expiration_ms)),
    }
    flags = sum(flag for flag, value in properties.items() if value)
    header = struct.pack(">HHQH", 60, 0, size_bytes, flags) + b"".join(properties.values())
    full_frames, rest = divmod(size_bytes, FRAME_MAX - 8)
    parts = [method(PUBLISH, b"\0\0" + short(exchange) + short(queue) + b"\0")]
    parts.append(frame(HEADER, 1, header))
    if full_frames:
        parts += [frame(BODY, 1, bytes(FRAME_MAX - 8))] * full_frames
    if rest:
        parts.append(frame(BODY, 1, bytes(rest)))
    return b"".join(parts)


def qos(prefetch: int, is_shared: bool = False, channel: int = 1) -> bytes:
    return method(QOS, struct.pack(">IH?", 0, prefetch, is_shared), channel)


def consume(queue: str, is_stream: bool = False, channel: int = 1) -> bytes:
    """With acknowledgements. A stream is read from its start."""
    arguments = table({"x-stream-offset": "first"} if is_stream else {})
    return method(CONSUME, b"\0\0" + short(queue) + b"\0\0" + arguments, channel)


def ack_up_to(tag: int) -> bytes:
    return method(ACK, tag.to_bytes(8) + b"\1")


def requeue_up_to(tag: int) -> bytes:
    return method(NACK, tag.to_bytes(8) + b"\3")
