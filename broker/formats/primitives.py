"""The strings of AMQP 0-9-1, from which its tables and properties are built."""

from typing import Final

from broker.model.errors import InvalidRequestError, MalformedDataError

SHORT_STRING_MAX_BYTES: Final = 255


def to_text(data: bytes) -> str:
    """Decode without loss: `to_bytes` restores bytes that are not UTF-8."""
    return data.decode("utf-8", "surrogateescape")


def to_bytes(text: str) -> bytes:
    try:
        return text.encode("utf-8", "surrogateescape")
    except UnicodeEncodeError:
        raise InvalidRequestError(f"{text[:40]!r} is not valid Unicode") from None


def short_string(text: str) -> bytes:
    data = to_bytes(text)
    if len(data) > SHORT_STRING_MAX_BYTES:
        raise InvalidRequestError(
            f"{text[:40]!r}... is {len(data)} bytes long; the limit is {SHORT_STRING_MAX_BYTES}",
        )
    return len(data).to_bytes() + data


def long_string(data: bytes) -> bytes:
    return len(data).to_bytes(4) + data


def read_exactly(data: bytes, offset: int, size_bytes: int) -> tuple[bytes, int]:
    """Like every reader, return the value and the offset after it."""
    end = offset + size_bytes
    if end > len(data):
        raise MalformedDataError(
            f"a field of {size_bytes} bytes is cut short after {len(data) - offset}",
        )
    return data[offset:end], end


def read_sized(data: bytes, offset: int, prefix_bytes: int) -> tuple[bytes, int]:
    """Read length-prefixed bytes. The prefix is 1 byte for a short string, and 4 for a long one."""
    prefix, offset = read_exactly(data, offset, prefix_bytes)
    return read_exactly(data, offset, int.from_bytes(prefix))
