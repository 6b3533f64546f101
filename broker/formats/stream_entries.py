"""Reads the stream protocol's entries, which are stored in their wire format.

An entry is a size-prefixed message, or a sub-batch of them, which may be compressed.
"""

import struct
from collections.abc import Iterator
from typing import Any

import cramjam

SUB_BATCH = struct.Struct(">BHII")  # Flags, messages, bytes unpacked, bytes that follow.
SUB_BATCH_FLAG = 0x80
SIZE_BYTES = 4
CODECS: dict[int, Any] = {
    0: None,
    1: cramjam.gzip,
    2: cramjam.snappy,
    3: cramjam.lz4,
    4: cramjam.zstd,
}

_read_size = struct.Struct(">I").unpack_from


def codec_of(flags: int) -> int:
    return flags >> 4 & 7


def entry_of(message: bytes) -> bytes:
    return len(message).to_bytes(SIZE_BYTES) + message


def walk(payload: memoryview, start: int, stop: int) -> Iterator[tuple[int, int, memoryview]]:
    """The entries that hold the messages at those positions: first position, count and bytes."""
    at = position = 0
    while position < stop and at < len(payload):
        if payload[at] < SUB_BATCH_FLAG:
            count, end = 1, at + SIZE_BYTES + _read_size(payload, at)[0]
        else:
            _, count, _, size_bytes = SUB_BATCH.unpack_from(payload, at)
            end = at + SUB_BATCH.size + size_bytes
        if position + count > start:
            yield position, count, payload[at:end]
        at, position = end, position + count


def unpack(entry: bytes | memoryview) -> list[bytes]:
    """Return an entry's messages.

    A corrupt sub-batch gives its raw bytes, padded with empty messages to preserve offsets.
    """
    if entry[0] < SUB_BATCH_FLAG:
        return [bytes(entry[SIZE_BYTES:])]
    flags, count, unpacked_bytes, _ = SUB_BATCH.unpack_from(entry)
    packed = bytes(entry[SUB_BATCH.size :])
    try:
        return _split(_decompress(codec_of(flags), packed, unpacked_bytes), count)
    except (ValueError, struct.error, cramjam.DecompressionError):
        return [packed, *[b""] * (count - 1)]


def _decompress(codec: int, packed: bytes, unpacked_bytes: int) -> bytes:
    if not codec:
        return packed
    room = bytearray(unpacked_bytes)  # Decompression fails if the data is larger than declared.
    return bytes(room[: CODECS[codec].decompress_into(packed, room)])


def _split(data: bytes, count: int) -> list[bytes]:
    messages, end = [], 0
    for _ in range(count):
        start, end = end + SIZE_BYTES, end + SIZE_BYTES + _read_size(data, end)[0]
        messages.append(data[start:end])
    if end != len(data):
        raise ValueError("the sizes do not add up")
    return messages
