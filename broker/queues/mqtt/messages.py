"""Counts the copies of each stored message, and reads messages back from the log."""

from collections.abc import Iterable, Iterator
from itertools import groupby

from broker.formats.mqtt import Publication
from broker.queues.mqtt import operations as op
from broker.queues.mqtt.copies import FLAG_BITS, POSITION_BITS
from broker.queues.mqtt.state import Block, StoreState
from raft.machine import ApplyContext, EntryReader
from storage.ranges import IndexRanges

_SIZE_BITS = 32
_ONE_COPY = 1 << _SIZE_BITS
_SIZE_MASK = _ONE_COPY - 1
# A block is worth relocating if at most this part of it is live, and it wastes this many bytes.
SPARSE_RATIO = 4
LEAST_WASTED_BYTES = 8 << 10


def _is_sparse(block: Block) -> bool:
    return SPARSE_RATIO * block.live_bytes + LEAST_WASTED_BYTES <= block.size_bytes


class StoredMessages:
    """Keeps each message's log entry alive for as long as there is a copy of the message."""

    def __init__(self, state: StoreState) -> None:
        self._state = state
        self.sparse = {index: None for index, block in state.blocks.items() if _is_sparse(block)}
        self._position = 0  # Of the next message in the entry being applied.
        self._arrived_bytes = 0

    def number(self, context: ApplyContext, publication: Publication) -> int:
        """Give ids to messages that have just arrived, stored or not. Returns the first."""
        first_id = context.index << POSITION_BITS | self._position
        self._position += len(publication.payloads)
        self._arrived_bytes += publication.size_bytes
        return first_id

    def store(self, context: ApplyContext, first_id: int, publication: Publication) -> None:
        """Store messages with one copy each, which the caller must release or keep."""
        state, overhead_bytes = self._state, publication.overhead_bytes
        if (block := state.blocks.get(context.index)) is None:
            block = state.blocks[context.index] = Block(context.index, context.time_ms)
        for message_id, payload in enumerate(publication.payloads, first_id):
            state.messages[message_id] = _ONE_COPY + overhead_bytes + len(payload)
        block.live_bytes += publication.size_bytes
        state.copy_count += len(publication.payloads)

    def finish_entry(self, context: ApplyContext) -> None:
        if block := self._state.blocks.get(context.index):
            block.size_bytes = self._arrived_bytes
            if _is_sparse(block):
                self.sparse[context.index] = None
        self._position = self._arrived_bytes = 0

    def add_copies(self, message_ids: range, count: int) -> None:
        messages, step = self._state.messages, count * _ONE_COPY
        for message_id in message_ids:
            messages[message_id] += step
        self._state.copy_count += count * len(message_ids)

    def duplicate(self, copies: list[int]) -> None:
        """Count one more copy of the message of each."""
        for copy in copies:
            self._state.messages[copy >> FLAG_BITS] += _ONE_COPY
        self._state.copy_count += len(copies)

    def release(self, copies: Iterable[int]) -> None:
        state = self._state
        messages, blocks = state.messages, state.blocks
        for copy in copies:
            state.copy_count -= 1
            message_id = copy >> FLAG_BITS
            if (left := messages.pop(message_id) - _ONE_COPY) >= _ONE_COPY:
                messages[message_id] = left
                continue
            if state.expires_ms:
                state.expires_ms.pop(message_id, None)
            block = blocks[index := message_id >> POSITION_BITS]
            block.live_bytes -= left
            if not block.live_bytes:
                del blocks[index]
                self.sparse.pop(index, None)
            elif _is_sparse(block):
                self.sparse[index] = None

    def size_of(self, copy: int) -> int:
        return self._state.messages[copy >> FLAG_BITS] & _SIZE_MASK

    def has_expired(self, copy: int, now_ms: int) -> bool:
        return self._state.expires_ms.get(copy >> FLAG_BITS, now_ms + 1) <= now_ms

    def relocate(self, context: ApplyContext, relocate: op.Relocate) -> None:
        """A message never gains its first copy later, so the operation has all that remain."""
        if block := self._state.blocks.get(relocate.block):
            block.location, block.stored_ms = context.index, context.time_ms
            block.size_bytes = sum([run.publication.size_bytes for run in relocate.runs])
            if not _is_sparse(block):
                self.sparse.pop(relocate.block, None)

    def live_entries(self) -> IndexRanges:
        locations = [block.location for block in self._state.blocks.values()]
        return IndexRanges.from_sorted(sorted(locations))

    def read(self, index: int, read: EntryReader) -> list[op.StoredRun]:
        """The remaining messages of the block that arrived at that index."""
        if (block := self._state.blocks.get(index)) is None:
            return []
        runs = _runs_in(index, read(block.location))
        return [part for run in runs for part in self._live_parts(run)]

    def _live_parts(self, run: op.StoredRun) -> Iterator[op.StoredRun]:
        first_id, payloads = run.first_id, run.publication.payloads
        ids = range(first_id, first_id + len(payloads))
        for is_live, group in groupby(ids, self._state.messages.__contains__):
            if is_live:
                part = list(group)
                kept = payloads[part[0] - first_id : part[-1] - first_id + 1]
                yield op.StoredRun(part[0], run.publication.with_payloads(kept))


def _runs_in(index: int, operations: list[op.Operation]) -> Iterator[op.StoredRun]:
    next_id = index << POSITION_BITS
    for operation in operations:
        if isinstance(operation, op.Relocate):  # It has its entry to itself.
            yield from operation.runs
        elif publication := op.publication_in(operation):
            yield op.StoredRun(next_id, publication)
            next_id += len(publication.payloads)
