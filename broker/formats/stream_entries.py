"""Reads the stream protocol's entries, which are stored in their wire format.

An entry is a size-prefixed message, or a sub-batch of them, which may be compressed.
"""

import mmap
import struct
from array import array
from bisect import bisect_right
from collections.abc import Iterator
from itertools import pairwise
from typing import Any

import cramjam

SUB_BATCH = struct.Struct(">BHII")  # Flags, messages, bytes unpacked, bytes that follow.
SUB_BATCH_FLAG = 0x80
SIZE_BYTES = 4
MAX_UNPACKED_BYTES = 64 << 20  # Of the sub-batches of one frame together.
CODECS: dict[int, Any] = {
    0: None,
    1: cramjam.gzip,
    2: cramjam.snappy,
    3: cramjam.lz4,
    4: cramjam.zstd,
}

# Larger buffers use mmap, whose pages need no zeroing beforehand and return to the system as soon
# as they are freed.
_MAPPED_BYTES = 1 << 20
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


def require_well_formed(entry: memoryview) -> None:
    """Raises ValueError for an entry that is cut short, or that a publish could not have had."""
    if entry[0] < SUB_BATCH_FLAG:
        is_whole = len(entry) == SIZE_BYTES + _read_size(entry)[0]
    else:
        flags, count, declared_bytes, packed_bytes = SUB_BATCH.unpack_from(entry)
        is_possible = codec_of(flags) in CODECS and count and declared_bytes <= MAX_UNPACKED_BYTES
        is_whole = is_possible and len(entry) == SUB_BATCH.size + packed_bytes
    if not is_whole:
        raise ValueError("a stream entry is malformed")


def unpack(entry: bytes | memoryview) -> list[bytes]:
    """Return an entry's messages."""
    if entry[0] < SUB_BATCH_FLAG:
        return [bytes(entry[SIZE_BYTES:])]
    unpacked = Unpacked(entry)
    return [each[SIZE_BYTES:] for each in unpacked.each_entry(0, unpacked.count)]


def unpacked_bytes(sub_batch: bytes | memoryview) -> int:
    """The most memory that this sub-batch takes once it is unpacked."""
    flags, count, declared_bytes, packed_bytes = SUB_BATCH.unpack_from(sub_batch)
    size_bytes: int = max(packed_bytes, declared_bytes if codec_of(flags) else 0)
    return size_bytes + 2 * SIZE_BYTES * int(count)


class Unpacked:
    """Holds a sub-batch's messages as plain entries, in one buffer.

    A corrupt sub-batch gives its raw bytes, padded with empty messages to preserve offsets.
    """

    def __init__(self, sub_batch: bytes | memoryview) -> None:
        flags, count, declared_bytes, _ = SUB_BATCH.unpack_from(sub_batch)
        self.count: int = count
        packed = bytes(sub_batch[SUB_BATCH.size :])
        try:
            self._data = _decompress(codec_of(flags), packed, declared_bytes)
            self._starts = _starts_of(self._data, count)
        except (ValueError, struct.error, cramjam.DecompressionError):
            self._data = memoryview(entry_of(packed) + entry_of(b"") * (count - 1))
            self._starts = _starts_of(self._data, count)

    def stop_within(self, start: int, count: int, max_bytes: int) -> int:
        """The position after the messages that are within both limits, but after at least one."""
        fitting = bisect_right(self._starts, self._starts[start] + max_bytes) - 1
        return max(start + 1, min(start + count, fitting))

    def entries(self, start: int, stop: int) -> memoryview:
        """The result keeps the whole buffer alive."""
        return self._data[self._starts[start] : self._starts[stop]]

    def each_entry(self, start: int, stop: int) -> list[bytes]:
        return [bytes(self._data[at:end]) for at, end in pairwise(self._starts[start : stop + 1])]


def _decompress(codec: int, packed: bytes, size_bytes: int) -> memoryview:
    """It fails if the data is larger than declared."""
    if not codec:
        return memoryview(packed)
    is_large = size_bytes > _MAPPED_BYTES
    room = mmap.mmap(-1, size_bytes, mmap.MAP_PRIVATE) if is_large else bytearray(size_bytes)
    filled_bytes: int = CODECS[codec].decompress_into(packed, room)
    return memoryview(room)[:filled_bytes]


def _starts_of(data: memoryview, count: int) -> "array[int]":
    """Where each entry starts, and where the last one ends."""
    starts, at = array("I"), 0
    for _ in range(count):
        size_bytes = _read_size(data, at)[0]
        starts.append(at)
        at += SIZE_BYTES + size_bytes
    if at != len(data):
        raise ValueError("the sizes do not add up")
    starts.append(at)
    return starts
