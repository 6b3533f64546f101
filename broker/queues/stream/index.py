"""Maps a stream's offsets to log entries, through segments that are lists of blocks.

Messages stay in the entries that appended them. A segment is a range of offsets and the unit of
retention. A block is the unit of seeking and of compaction. Its messages are found by scanning its
entries, in which every append took effect except for the duplicates that are noted here.
"""

import struct
from bisect import bisect_left, bisect_right
from collections.abc import Iterable, Sequence
from functools import lru_cache
from itertools import accumulate, chain, takewhile
from operator import attrgetter

from msgspec import Struct, field, msgpack

from broker.queues.stream.operations import BATCH_OVERHEAD_BYTES, Rewrite
from storage.ranges import IndexRanges

BLOCK_BYTES = 1 << 20  # These two bound the scan of a seek.
BLOCK_ENTRIES = 512
NO_EFFECT = -1  # In `OffsetIndex.repeats`, for an `AppendAt` that was refused or held nothing new.

_SPAN = struct.Struct("<QQ")  # An entry's index, and the one after the last, as in IndexRanges.
_end_offset = attrgetter("end_offset")
_newest_ms = attrgetter("newest_ms")


class Block(Struct, array_like=True, gc=False):
    """Maps a range of offsets to the consecutive log entries that hold those messages."""

    first_offset: int
    end_offset: int
    first_entry: int
    last_entry: int
    # The offset of the first entry's first message, which may lie in an earlier segment.
    # None if the block is a single entry that compaction wrote.
    entry_offset: int | None
    newest_ms: int = 0
    count: int = 0
    size_bytes: int = 0


_decode_blocks = msgpack.Decoder(list[Block]).decode


@lru_cache(maxsize=4)
def _blocks_to_search(packed_blocks: bytes) -> Sequence[Block]:
    """A reader looks into the same segment for each page. Nothing may change the result."""
    return _decode_blocks(packed_blocks)


class Segment(Struct, array_like=True, gc=False):
    """Summarises a closed segment, and keeps its blocks in packed form."""

    first_offset: int
    end_offset: int
    newest_ms: int
    count: int
    size_bytes: int
    packed_blocks: bytes
    packed_spans: bytes

    @classmethod
    def of(cls, blocks: list[Block]) -> "Segment":
        return cls(
            blocks[0].first_offset,
            blocks[-1].end_offset,
            blocks[-1].newest_ms,
            sum(block.count for block in blocks),
            sum(block.size_bytes for block in blocks),
            msgpack.encode(blocks),
            _merge(_spans(blocks)),
        )

    @property
    def blocks(self) -> list[Block]:
        return _decode_blocks(self.packed_blocks)


class OffsetIndex(Struct):
    """Assigns offsets, groups them into blocks and segments, and finds their log entries."""

    closed: list[Segment] = field(default_factory=list)
    active: list[Block] = field(default_factory=list)
    active_bytes: int = 0
    count: int = 0
    size_bytes: int = 0
    next_offset: int = 0
    last_batch_offset: int = 0
    entry: int = 0  # The entry being applied, or else the last that was.
    entry_offset: int = 0  # What `next_offset` was before it.
    is_block_open: bool = False  # Whether the last block may take in more entries.
    # By entry, for each `AppendDeduplicated` in it: how many of its first messages were not stored.
    # An `AppendAt` has 0 or NO_EFFECT here.
    repeats: dict[int, list[int]] = {}

    @property
    def first_offset(self) -> int:
        return self.closed[0].first_offset if self.closed else self.active_offset

    @property
    def active_offset(self) -> int:
        return self.active[0].first_offset if self.active else self.next_offset

    @property
    def newest_ms(self) -> int:
        newest: Sequence[Block | Segment] = self.active or self.closed
        return newest[-1].newest_ms if newest else 0

    def block_from(self, offset: int) -> Block | None:
        """The block that covers `offset`, or else the next one."""
        at = bisect_right(self.closed, offset, key=_end_offset)
        blocks = self._blocks_of(at)
        at = bisect_right(blocks, offset, key=_end_offset)
        return blocks[at] if at < len(blocks) else None

    def block_since(self, time_ms: int) -> Block | None:
        """The first block with anything that was stored at or after that time."""
        at = bisect_left(self.closed, time_ms, key=_newest_ms)
        blocks = self._blocks_of(at)
        at = bisect_left(blocks, time_ms, key=_newest_ms)
        return blocks[at] if at < len(blocks) else None

    def _blocks_of(self, at: int) -> Sequence[Block]:
        is_closed = at < len(self.closed)
        return _blocks_to_search(self.closed[at].packed_blocks) if is_closed else self.active

    def live_entries(self) -> IndexRanges:
        spans = _spans(self.active)
        # The next append would extend the block over the entries since its last one.
        if self.is_block_open:
            spans.append((self.active[-1].first_entry, self.entry + 1))
        closed = _SPAN.iter_unpack(b"".join([segment.packed_spans for segment in self.closed]))
        return IndexRanges(_merge(chain(closed, spans)))

    # Changes

    def enter(self, entry: int) -> None:
        """Begin an entry that takes effect. No block may span one that did not."""
        if entry == self.entry:
            return
        if self.is_block_open:
            block = self.active[-1]
            self.is_block_open = (
                entry == self.entry + 1
                and entry - block.first_entry < BLOCK_ENTRIES
                and block.size_bytes < BLOCK_BYTES
            )
        self.entry, self.entry_offset = entry, self.next_offset

    def note_repeats(self, count: int) -> None:
        self.repeats.setdefault(self.entry, []).append(count)

    def leave(self) -> None:
        """End an entry. Its duplicate counts are kept only if a scan will read the entry."""
        counts = self.repeats.get(self.entry)
        if counts and not any(counts):
            del self.repeats[self.entry]
        elif counts and self.next_offset == self.entry_offset:
            del self.repeats[self.entry]
            self.is_block_open = False

    def append(self, sizes: Sequence[int], time_ms: int, segment_bytes: int) -> None:
        """A message that does not fit the active segment opens the next."""
        self.last_batch_offset = self.next_offset
        size_bytes = BATCH_OVERHEAD_BYTES + sum(sizes)
        if self.active_bytes + size_bytes <= segment_bytes:
            self._extend(len(sizes), size_bytes, time_ms)
            return
        ends = list(accumulate(sizes, initial=BATCH_OVERHEAD_BYTES))
        ends[0] = taken = 0
        while taken < len(sizes):
            fitting = bisect_right(ends, ends[taken] + segment_bytes - self.active_bytes) - 1
            if fitting <= taken and self.active:
                self._close_segment()
                continue
            fitting = max(fitting, taken + 1)
            self._extend(fitting - taken, ends[fitting] - ends[taken], time_ms)
            taken = fitting

    def _extend(self, count: int, size_bytes: int, time_ms: int) -> None:
        if not self.is_block_open:
            offset, entry = self.next_offset, self.entry
            self.active.append(Block(offset, offset, entry, entry, self.entry_offset))
            self.is_block_open = True
        block = self.active[-1]
        block.end_offset = self.next_offset = self.next_offset + count
        block.last_entry, block.newest_ms = self.entry, time_ms
        block.count += count
        block.size_bytes += size_bytes
        self.count += count
        self.size_bytes += size_bytes
        self.active_bytes += size_bytes

    def _close_segment(self) -> None:
        self.closed.append(Segment.of(self.active))
        self.active, self.active_bytes, self.is_block_open = [], 0, False

    def drop_oldest(self, count: int) -> None:
        dropped = self.closed[:count]
        del self.closed[:count]
        self.count -= sum([segment.count for segment in dropped])
        self.size_bytes -= sum([segment.size_bytes for segment in dropped])
        if self.repeats:
            blocks = chain.from_iterable(reversed(each.blocks) for each in reversed(dropped))
            last_scanned = next((b.last_entry for b in blocks if b.entry_offset is not None), 0)
            for entry in list(takewhile(last_scanned.__gt__, self.repeats)):
                del self.repeats[entry]

    def rewrite(self, rewrite: Rewrite) -> None:
        """Point a block at the present entry, unless it has gone or changed meanwhile."""
        # Otherwise the open block would keep this entry alive after a later rewrite.
        self.is_block_open = False
        at = bisect_right(self.closed, rewrite.first_offset, key=_end_offset)
        blocks = self.closed[at].blocks if at < len(self.closed) else []
        wanted = rewrite.first_offset, rewrite.first_entry
        block = next((b for b in blocks if (b.first_offset, b.first_entry) == wanted), None)
        if block is None:
            return
        batches = [kept.batch for kept in rewrite.survivors]
        count = sum(batch.count for batch in batches)
        size_bytes = sum(sum(batch.unpack_sizes()) for batch in batches)
        self.count += count - block.count
        self.size_bytes += size_bytes - block.size_bytes
        block.count, block.size_bytes = count, size_bytes
        block.first_entry, block.last_entry, block.entry_offset = self.entry, self.entry, None
        blocks = [block for block in blocks if block.count]
        self.closed[at : at + 1] = [Segment.of(blocks)] if blocks else []


def _spans(blocks: list[Block]) -> list[tuple[int, int]]:
    return [(block.first_entry, block.last_entry + 1) for block in blocks]


def _merge(spans: Iterable[tuple[int, int]]) -> bytes:
    merged: list[list[int]] = []
    for start, stop in sorted(spans):
        if not merged or start > merged[-1][1]:
            merged.append([start, stop])
        elif stop > merged[-1][1]:
            merged[-1][1] = stop
    return b"".join([_SPAN.pack(*span) for span in merged])
