"""Finds messages in a replica's log entries, by the machine's index."""

from bisect import bisect_left
from collections.abc import Callable, Iterator, Sequence

from msgspec import Struct

from broker.queues.stream import operations as op
from broker.queues.stream.index import NO_EFFECT, Block
from broker.queues.stream.machine import StreamState
from broker.queues.stream.rules import offset_base
from storage.entry import Entry

PAGE_BYTES = 256 << 10  # A page ends with the entry that reaches this.
ENTRY_COST_BYTES = 1000  # Small entries cost time too.
_CHUNK_BYTES, _ITEM_BYTES = 500, 50  # The objects of a chunk, and of an item in one of its lists.

EntrySource = Callable[[int], Entry]


class Cursor(Struct, array_like=True, frozen=True, gc=False):
    """Marks a reader's position in a stream. It is valid on every replica."""

    offset: int
    not_before_ms: int = 0
    entry: int = 0  # Where the scan may resume, and the offset of the first message from there.
    entry_offset: int = 0


class Chunk(Struct, array_like=True, gc=False):
    """The messages of a batch from `start` to before `stop`."""

    batch: op.Batch
    time_ms: int
    start: int
    stop: int
    first_offset: int  # Of the whole batch, as if any repeats at its start had been stored.
    sparse_offsets: list[int] | None = None  # Of the whole batch, if compaction has thinned it.

    @property
    def offsets(self) -> Sequence[int]:
        if self.sparse_offsets is None:
            return range(self.first_offset + self.start, self.first_offset + self.stop)
        return self.sparse_offsets[self.start : self.stop]


class Page(Struct, array_like=True, gc=False):
    """The chunks that one read returned, and the cursor from which to continue."""

    chunks: list[Chunk]
    cursor: Cursor  # For the next page.

    def memory_bytes(self) -> int:
        buffers, size_bytes = {}, 0
        for chunk in self.chunks:
            batch = chunk.batch
            buffers[id(batch.payload.obj)] = buffer_bytes(batch.payload)
            items = len(batch.keys) + len(batch.filter_values) + len(chunk.sparse_offsets or ())
            size_bytes += _CHUNK_BYTES + _ITEM_BYTES * items
            size_bytes += len(batch.sizes) + sum(map(len, batch.filter_values))
        return size_bytes + sum(buffers.values())


def buffer_bytes(data: bytes | memoryview) -> int:
    """The size of the whole buffer that `data` keeps alive."""
    return len(data) if isinstance(data, bytes) else memoryview(data.obj).nbytes


def read_page(
    state: StreamState, read: EntrySource, cursor: Cursor, budget_bytes: int = PAGE_BYTES
) -> Page:
    """Read the next applied messages, skipping deleted ones.

    The cursor may advance even if the page has no chunks.
    """
    index, chunks = state.index, []
    while budget_bytes > 0 and (block := index.block_from(cursor.offset)):
        # Without compaction nothing is missing after a block, so its last entry is taken whole.
        end_offset = block.end_offset if state.rules.is_compacted else index.next_offset
        for found, after, size_bytes in _scan(state, block, read, cursor, end_offset):
            chunks += [chunk for chunk in found if chunk.time_ms >= cursor.not_before_ms]
            cursor = after
            budget_bytes -= size_bytes + ENTRY_COST_BYTES
            if budget_bytes <= 0:
                break
    if budget_bytes > 0 and cursor.offset < index.next_offset:  # The stream ends with a gap.
        cursor = Cursor(index.next_offset, cursor.not_before_ms)
    return Page(chunks, cursor)


def chunks_of(state: StreamState, block: Block, read: EntrySource) -> list[Chunk]:
    scan = _scan(state, block, read, Cursor(0), block.end_offset)
    return [chunk for chunks, _, _ in scan for chunk in chunks]


def _scan(
    state: StreamState, block: Block, read: EntrySource, cursor: Cursor, end_offset: int
) -> Iterator[tuple[list[Chunk], Cursor, int]]:
    """For each entry: its chunks from the cursor to `end_offset`, the cursor after, its size."""
    wanted, not_before_ms = max(cursor.offset, block.first_offset), cursor.not_before_ms
    if block.entry_offset is None:
        entry = read(block.first_entry)
        yield _survivors(entry, wanted), Cursor(block.end_offset, not_before_ms), len(entry.data)
        return
    first_entry, offset = block.first_entry, block.entry_offset
    if first_entry < cursor.entry <= block.last_entry and cursor.entry_offset <= wanted:
        first_entry, offset = cursor.entry, cursor.entry_offset
    for number in range(first_entry, block.last_entry + 1):
        entry, chunks, repeats = read(number), [], iter(state.index.repeats.get(number, ()))
        for operation in op.CODEC.request(entry.data).operations:
            if isinstance(operation, op.Append | op.AppendDeduplicated):
                first = next(repeats, 0) if isinstance(operation, op.AppendDeduplicated) else 0
                offset, time_ms = offset - first, entry.time_ms
            elif isinstance(operation, op.AppendAt) and next(repeats, 0) != NO_EFFECT:
                given = operation.offset - offset_base(state.rules.dialect)
                first = max(operation.skip, offset - given)
                offset, time_ms = given, operation.stored_ms(entry.time_ms)
            else:
                continue
            batch = operation.batch
            start, stop = max(first, wanted - offset), min(batch.count, end_offset - offset)
            if start < stop:
                chunks.append(Chunk(batch, time_ms, start, stop, offset))
            offset += batch.count
        wanted = max(wanted, min(offset, end_offset))
        yield chunks, Cursor(wanted, not_before_ms, number + 1, offset), len(entry.data)


def _survivors(entry: Entry, wanted: int) -> list[Chunk]:
    [rewrite] = op.CODEC.request(entry.data).operations
    return [
        Chunk(batch, time_ms, bisect_left(offsets, wanted), len(offsets), offsets[0], offsets)
        for batch, time_ms, offsets in ((s.batch, s.time_ms, s.offsets) for s in rewrite.survivors)
        if offsets[-1] >= wanted
    ]
