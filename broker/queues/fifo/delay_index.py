"""The messages that wait in a delayed exchange, by the time at which each is due."""

import struct
from bisect import bisect_right
from collections.abc import Iterable, Iterator

from msgspec import Struct

from broker.queues.fifo.operations import DeadLetterReason
from broker.queues.fifo.runs import POSITION_BITS, MessageRun, entry_of, pack_sizes, position_of

# Due time, log entry, position in the entry, and size. Big-endian, so that the bytes sort.
_RECORD = struct.Struct(">QQII")
_WIDTH = _RECORD.size
_BLOCK_BYTES = 1024 * _WIDTH


class DelayIndex(Struct, array_like=True):
    """Keeps delayed messages sorted by due time.

    Its 24-byte records are split into blocks, so that an insertion moves few of them.
    """

    blocks: list[bytearray] = []  # No block is empty.
    count: int = 0

    @property
    def next_due_ms(self) -> int | None:
        return int.from_bytes(self.blocks[0][:8]) if self.blocks else None

    def add(self, run: MessageRun, delays_ms: Iterable[int]) -> None:
        entry, position = entry_of(run.first), position_of(run.first)
        for offset, (size, delay_ms) in enumerate(zip(run.each_size(), delays_ms, strict=True)):
            due_ms, size_bytes = run.enqueued_ms + delay_ms, size + run.overhead_bytes
            self._insert(bytearray(_RECORD.pack(due_ms, entry, position + offset, size_bytes)))
        self.count += run.count

    def _insert(self, record: bytearray) -> None:
        blocks = self.blocks
        if not blocks or record > blocks[-1][-_WIDTH:]:
            if not blocks or len(blocks[-1]) >= _BLOCK_BYTES:
                blocks.append(bytearray())
            blocks[-1] += record
            return
        number = bisect_right(blocks, record, key=lambda block: block[-_WIDTH:])
        block = blocks[number]
        starts = range(0, len(block), _WIDTH)
        at = _WIDTH * bisect_right(starts, record, key=lambda at: block[at : at + _WIDTH])
        block[at:at] = record
        if len(block) > _BLOCK_BYTES:
            blocks[number : number + 1] = block[: _BLOCK_BYTES // 2], block[_BLOCK_BYTES // 2 :]

    def take_due(self, now_ms: int) -> list[MessageRun]:
        """Remove and return the earliest messages that are due, from at most one block."""
        block, taken = self.blocks[0], 0
        stretches: list[tuple[int, list[int]]] = []
        for due_ms, entry, position, size_bytes in _RECORD.iter_unpack(bytes(block)):
            if due_ms > now_ms:
                break
            message_id, taken = entry << POSITION_BITS | position, taken + 1
            if not stretches or stretches[-1][0] + len(stretches[-1][1]) != message_id:
                stretches.append((message_id, []))
            stretches[-1][1].append(size_bytes)
        self.count -= taken
        del block[: taken * _WIDTH]
        if not block:
            del self.blocks[0]
        return [
            MessageRun(first, pack_sizes(sizes), 0, now_ms, None, True, 0, DeadLetterReason.DUE)
            for first, sizes in stretches
        ]

    def messages(self) -> Iterator[tuple[int, int]]:
        """Yield each message's id and size."""
        for block in self.blocks:
            for _, entry, position, size_bytes in _RECORD.iter_unpack(block):
                yield entry << POSITION_BITS | position, size_bytes

    def schedule(self) -> Iterator[tuple[int, int]]:
        """Yield each message's due time and id, the earliest first."""
        for block in self.blocks:
            for due_ms, entry, position, _ in _RECORD.iter_unpack(block):
                yield due_ms, entry << POSITION_BITS | position

    def entries(self) -> set[int]:
        entries: set[int] = set()
        for block in self.blocks:
            entries.update(struct.unpack(">" + "8xQ8x" * (len(block) // _WIDTH), block))
        return entries
