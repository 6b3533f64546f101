"""Makes the chunks that are delivered out of the batches that are stored."""

import struct
import zlib
from collections.abc import Collection, Iterable, Iterator, Mapping
from typing import NamedTuple

from msgspec.structs import replace

from broker.formats.convert import as_stream_entries
from broker.formats.primitives import to_bytes
from broker.formats.stream_entries import walk
from broker.model.message import MessageFormat
from broker.protocols.stream.wire import CommandKey
from broker.queues.stream.batches import messages_of
from broker.queues.stream.filters import filter_values
from broker.queues.stream.scan import Chunk

MAX_ENTRIES = 0xFFFF

_MAGIC, _EPOCH = 0x50, 1
_HEADER = struct.Struct(">BxHIqQQII8x")
_START = {1: struct.Struct(">IHHB"), 2: struct.Struct(">IHHBQ")}  # Of a frame, by its version.
_OVERHEAD_BYTES = _START[2].size + _HEADER.size

_Entry = tuple[int, int, bytes | memoryview]  # An entry's first offset, message count and bytes.


class WireChunk(NamedTuple):
    """One chunk on the wire. Its offsets have no gaps."""

    first_offset: int
    entries: int
    messages: int
    time_ms: int
    checksum: int
    data: bytes | memoryview

    def header(self, version: int, subscription: int, base: int, last_batch_offset: int) -> bytes:
        """Encode the part of the Deliver frame that comes before `data`."""
        first_offset, entries, messages, time_ms, checksum, data = self
        start = _START[version]
        size = start.size - 4 + _HEADER.size + len(data)
        committed = (base + max(last_batch_offset, first_offset),) if version == 2 else ()
        return start.pack(
            size, CommandKey.DELIVER, version, subscription, *committed
        ) + _HEADER.pack(
            _MAGIC, entries, messages, time_ms, _EPOCH, base + first_offset, checksum, len(data)
        )


def read_chunk(data: bytes) -> WireChunk:
    """Parse another broker's chunk, from its header on. Raises ValueError or struct.error."""
    _, entries, messages, time_ms, _, first, checksum, size_bytes = _HEADER.unpack_from(data)
    content = data[_HEADER.size : _HEADER.size + size_bytes]
    if zlib.crc32(content) != checksum:
        raise ValueError(f"the chunk at offset {first} fails its checksum")
    counts = [count for _, count, _ in walk(memoryview(content), 0, messages)]
    if not (messages and all(counts) and sum(counts) == messages and len(counts) == entries):
        raise ValueError(f"the chunk at offset {first} does not hold what its header says")
    return WireChunk(first, entries, messages, time_ms, checksum, content)


def wanted_values(properties: Mapping[str, str]) -> frozenset[bytes] | None:
    """A subscription's filter, if any. The empty value stands for messages that have none."""
    values = [value for key, value in properties.items() if key.startswith("filter.")]
    if not values:
        return None
    unfiltered = [b""] if properties.get("match-unfiltered") == "true" else []
    return frozenset([value.encode() for value in values if value] + unfiltered)


def trim_to_filter(chunk: Chunk, wanted: frozenset[bytes]) -> Chunk | None:
    """Trim a chunk to the range from its first match to its last, or return None.

    It is not split, because clients filter again and each chunk costs a credit.
    """
    if chunk.batch.wire_format != MessageFormat.STREAM_ENTRIES:
        verdicts = [_is_wanted(filter_values(each[1]), wanted) for each in messages_of(chunk)]
    elif values := chunk.batch.filter_values:
        verdicts = list(map(wanted.__contains__, values[chunk.start : chunk.stop]))
    else:
        return chunk if b"" in wanted else None
    if True not in verdicts:
        return None
    start, stop = chunk.start + verdicts.index(True), chunk.stop - verdicts[::-1].index(True)
    return replace(chunk, start=start, stop=stop)


def _is_wanted(values: Collection[str], wanted: frozenset[bytes]) -> bool:
    return not wanted.isdisjoint(map(to_bytes, values or [""]))


def wire_chunks_of(chunk: Chunk, frame_max: int) -> list[WireChunk]:
    """Split a chunk to fit `frame_max`. Only a single oversized entry makes a larger frame."""
    batch, room_bytes = chunk.batch, frame_max - _OVERHEAD_BYTES
    is_native = batch.wire_format == MessageFormat.STREAM_ENTRIES
    is_whole = chunk.stop - chunk.start == batch.count and chunk.sparse_offsets is None
    if is_native and is_whole and batch.entries <= MAX_ENTRIES and len(batch.payload) <= room_bytes:
        counts = batch.entries, batch.count
        return [
            WireChunk(chunk.first_offset, *counts, chunk.time_ms, batch.checksum, batch.payload)
        ]
    return list(_pack(_entries(chunk), chunk.time_ms, room_bytes))


def _entries(chunk: Chunk) -> Iterator[_Entry]:
    """Yield the chunk's entries.

    A sub-batch goes out whole, since clients skip messages before the offset that they asked for.
    """
    batch, sparse = chunk.batch, chunk.sparse_offsets
    for position, count, entry in as_stream_entries(
        batch.wire_format, batch.payload, chunk.start, chunk.stop
    ):
        yield sparse[position] if sparse else chunk.first_offset + position, count, entry


def _pack(entries: Iterable[_Entry], time_ms: int, room_bytes: int) -> Iterator[WireChunk]:
    parts: list[bytes | memoryview] = []
    first_offset = next_offset = size_bytes = 0

    def finish() -> WireChunk:
        data, messages = b"".join(parts), next_offset - first_offset
        return WireChunk(first_offset, len(parts), messages, time_ms, zlib.crc32(data), data)

    for offset, count, entry in entries:
        size_bytes += len(entry)
        if parts and (
            offset != next_offset or size_bytes > room_bytes or len(parts) == MAX_ENTRIES
        ):
            yield finish()
            parts = []
        if not parts:
            first_offset, size_bytes = offset, len(entry)
        parts.append(entry)
        next_offset = offset + count
    if parts:
        yield finish()
