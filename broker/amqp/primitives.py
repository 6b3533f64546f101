"""The strings and frame envelope that the rest of the codec is built from."""

from struct import Struct
from typing import Final

from broker.amqp.errors import SHORT_STRING_MAX_BYTES, AmqpError, Reply

METHOD_FRAME: Final = 1
HEADER_FRAME: Final = 2
BODY_FRAME: Final = 3
HEARTBEAT: Final = 8
FRAME_END: Final = 0xCE
FRAME_START: Final = Struct(">BHI")  # Type, channel, payload size.
FRAME_OVERHEAD_BYTES: Final = FRAME_START.size + 1
CONTENT_HEADER: Final = Struct(">HHQ")  # Class, weight, body size. The properties follow.
BASIC_CLASS: Final = 60

# A seam is the end of one frame and the type of the next, as one number with room for the channel.
HEADER_SEAM: Final = FRAME_END << 24 | HEADER_FRAME << 16
BODY_SEAM: Final = FRAME_END << 24 | BODY_FRAME << 16
CLASS_AND_WEIGHT: Final = BASIC_CLASS << 16  # How every content header begins.


def frame(kind: int, channel: int, payload: bytes) -> bytes:
    return b"".join((FRAME_START.pack(kind, channel, len(payload)), payload, b"\xce"))


def to_text(data: bytes) -> str:
    """Decode without loss: `to_bytes` restores bytes that are not UTF-8."""
    return data.decode("utf-8", "surrogateescape")


def to_bytes(text: str) -> bytes:
    try:
        return text.encode("utf-8", "surrogateescape")
    except UnicodeEncodeError:
        raise AmqpError(Reply.PRECONDITION_FAILED, f"{text[:40]!r} is not valid Unicode") from None


def short_string(text: str) -> bytes:
    data = to_bytes(text)
    if len(data) > SHORT_STRING_MAX_BYTES:
        raise AmqpError(
            Reply.PRECONDITION_FAILED,
            f"{text[:40]!r}... is {len(data)} bytes long; the limit is {SHORT_STRING_MAX_BYTES}",
        )
    return len(data).to_bytes() + data


def long_string(data: bytes) -> bytes:
    return len(data).to_bytes(4) + data


def read_exactly(data: bytes, offset: int, size_bytes: int) -> tuple[bytes, int]:
    """Like every reader, return the value and the offset after it."""
    end = offset + size_bytes
    if end > len(data):
        raise AmqpError(
            Reply.FRAME_ERROR,
            f"a field of {size_bytes} bytes is cut short after {len(data) - offset}",
        )
    return data[offset:end], end


def read_sized(data: bytes, offset: int, prefix_bytes: int) -> tuple[bytes, int]:
    """Read bytes behind their length: 1 byte of it for a short string, 4 for a long one."""
    prefix, offset = read_exactly(data, offset, prefix_bytes)
    return read_exactly(data, offset, int.from_bytes(prefix))
