"""A stream's messages and names as they were at one index of its log, for a backup."""

from bisect import bisect_left
from collections.abc import Iterator
from itertools import chain, groupby, islice
from typing import Any

from msgspec import msgpack
from msgspec.structs import replace

from broker.formats import stream_entries
from broker.formats.backups import STREAM_NAMES, Item, Run, State, StreamBatch, StreamNames
from broker.model.message import MessageFormat
from broker.model.queue_options import OPTIONS
from broker.queues.stream.machine import StreamState
from broker.queues.stream.rules import offset_base
from broker.queues.stream.scan import Chunk, chunks_of
from storage.log import ReplicaLog

NAMES_PER_ITEM = 500


class StreamCapture:
    """Copies a stream's index, and later reads its messages, whatever retention has done since.

    Each block of the index is one run. Its first entry is the stamp, since compaction changes it.
    """

    def __init__(self, state: StreamState, log: ReplicaLog) -> None:
        index, self._log = state.index, log
        active = [replace(block) for block in index.active]
        index = replace(index, closed=index.closed[:], active=active, repeats=dict(index.repeats))
        self._state, self._base = (
            StreamState(state.rules, index=index),
            offset_base(state.rules.dialect),
        )
        self.messages = index.count
        self.arguments: dict[str, str] = {
            OPTIONS["stream-dialect"].argument_name: state.rules.dialect
        }
        self.items: Iterator[Item] = chain(self._runs(), [*self._names(state)])

    def _runs(self) -> Iterator[Run]:
        index = self._state.index
        for block in chain(chain.from_iterable(each.blocks for each in index.closed), index.active):
            span = block.end_offset - block.first_offset
            yield Run(self._base + block.first_offset, span, block.first_entry)
        yield Run(self._base + index.next_offset, 0, 0)  # The stream may end with a gap.

    def _names(self, state: StreamState) -> Iterator[State]:
        producers = state.producers.items()
        by_field = {
            "positions": {name: self._base + at for name, at in state.positions.items()},
            "offsets": state.offsets,
            "sequences": {
                name: each.sequence for name, each in producers if each.sequence is not None
            },
        }
        for field, names in by_field.items():
            rest = iter(names.items())
            while part := dict(islice(rest, NAMES_PER_ITEM)):
                yield State(STREAM_NAMES, msgpack.encode(StreamNames(**{field: part})))

    def read(self, first: int, count: int) -> bytes:
        first -= self._base
        block = self._state.index.block_from(first)
        if block is None or first < block.first_offset or first + count != block.end_offset:
            raise LookupError("these offsets are not the end of a run")
        batches: list[StreamBatch] = []
        for chunk in chunks_of(self._state, block, lambda at: self._log.entries(at, 0)[0]):
            chunk.start += bisect_left(chunk.offsets, first)
            if chunk.start < chunk.stop:
                batches += _saved_batches(chunk, self._base)
        return msgpack.encode(batches)


def _saved_batches(chunk: Chunk, base: int) -> Iterator[StreamBatch]:
    """Cut a chunk at its gaps, without converting a message or unpacking a sub-batch."""
    batch, sparse = chunk.batch, chunk.sparse_offsets
    is_entries = batch.wire_format == MessageFormat.STREAM_ENTRIES

    def offset_at(position: int) -> int:
        return base + (sparse[position] if sparse else chunk.first_offset + position)

    def saved(start: int, stop: int, payload: bytes) -> StreamBatch:
        found = StreamBatch(offset_at(start), chunk.time_ms, batch.wire_format, payload)
        if is_entries:
            found.skip, found.sizes = max(0, chunk.start - start), batch.sizes[4 * start : 4 * stop]
            found.keys, found.filter_values = (
                batch.keys[start:stop],
                batch.filter_values[start:stop],
            )
        return found

    if not sparse and chunk.stop - chunk.start == batch.count:
        yield saved(0, batch.count, bytes(batch.payload))
        return
    units: list[tuple[int, int, Any]]  # For each entry or message: position, count and content.
    if is_entries:
        units = [*stream_entries.walk(batch.payload, chunk.start, chunk.stop)]
    else:
        messages = msgpack.decode(batch.payload)[chunk.start : chunk.stop]
        units = [(at, 1, message) for at, message in enumerate(messages, chunk.start)]
    for _, alike in groupby(units, key=lambda unit: offset_at(unit[0]) - unit[0]):
        positions, counts, contents = zip(*alike, strict=True)
        payload = b"".join(contents) if is_entries else msgpack.encode(contents)
        yield saved(positions[0], positions[-1] + counts[-1], payload)
