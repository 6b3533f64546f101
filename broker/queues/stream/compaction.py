"""Key compaction, which a stream's leader works out and every replica applies.

A pass notes the newest offset of each key in the closed segments that are new since the last one.
It then goes through all blocks up to there, and appends the survivors of each block that has lost
any as a new entry. The entries that held the block are then dead, and storage reclaims them.

A batch that arrives just as the compaction key is removed may have no keys. Its block stays.
"""

from collections.abc import Iterator
from contextlib import suppress

import trio

from broker.queues.stream import operations as op
from broker.queues.stream.batches import keep_only
from broker.queues.stream.index import Block
from broker.queues.stream.replicas import LocalStream, StreamReplicas
from broker.queues.stream.scan import Chunk, chunks_of
from cluster.interface import RaftGroups
from storage.errors import ShortageError, StorageError

MAX_KEYS = 100_000  # A pass stops taking in blocks once it holds so many, about 13 MB.
SCAN_BYTES_PER_S = 128 << 20
PACE_BYTES_PER_S = 4 << 20  # Limits how fast old data is scanned again when few writes arrive.
PACE_CHECK_S = 1.0


class _LeadershipLostError(Exception):
    """Ends a compaction pass when this node stops leading. The next leader starts it again."""


class KeyCompaction:
    """Removes a stream's superseded messages by proposing rewrites, for one term of leadership."""

    def __init__(
        self, groups: RaftGroups, replicas: StreamReplicas, stream: LocalStream, lock: trio.Lock
    ) -> None:
        self.is_running = False
        self._groups, self._replicas, self._stream, self._lock = groups, replicas, stream, lock
        self._leadership = stream.replica.leadership

    async def run(self) -> None:
        try:
            while self._stream.machine.needs_compaction:
                has_more = False
                async with self._lock:  # One table of keys per node.
                    with suppress(ShortageError):  # The next pass starts over.
                        has_more = await self._make_pass()
                if not has_more:
                    await self._pause_between_passes()
        except _LeadershipLostError:
            pass
        except StorageError as error:
            self._groups.fail(self._stream.replica, error)
        finally:
            self.is_running = False

    async def _make_pass(self) -> bool:
        """Compact once, and return whether the key limit left closed segments for the next pass."""
        state = self._stream.machine.state
        newest: dict[bytes, int] = {}
        end_offset = closed_offset = state.index.active_offset
        for block, chunks in self._blocks(state.compacted_offset, closed_offset):
            for chunk in chunks:
                if keys := chunk.batch.keys[chunk.start : chunk.stop]:
                    newest.update(zip(keys, chunk.offsets, strict=True))
            if len(newest) >= MAX_KEYS:
                end_offset = block.end_offset
                break
            await trio.sleep(block.size_bytes / SCAN_BYTES_PER_S)
        newest.pop(b"", None)
        if newest:
            for block, chunks in self._blocks(0, end_offset):
                if rewrite := rewrite_of(block, chunks, newest):
                    await self._commit(rewrite)
                await trio.sleep(block.size_bytes / SCAN_BYTES_PER_S)
        await self._commit(op.Compacted(end_offset))
        return end_offset < closed_offset

    async def _pause_between_passes(self) -> None:
        """Wait until the pace allows another pass, or the stream has doubled in size."""
        index = self._stream.machine.state.index
        size_bytes = index.size_bytes
        until = trio.current_time() + size_bytes / PACE_BYTES_PER_S
        while trio.current_time() < until and index.size_bytes < 2 * size_bytes:
            await trio.sleep_until(min(until, trio.current_time() + PACE_CHECK_S))
            self._require_leadership()

    def _blocks(self, offset: int, end_offset: int) -> Iterator[tuple[Block, list[Chunk]]]:
        """Yield the blocks in a range. Each is looked up afresh, since retention runs meanwhile."""
        while True:
            self._require_leadership()
            state = self._stream.machine.state
            block = state.index.block_from(offset)
            if block is None or block.first_offset >= end_offset or not state.rules.is_compacted:
                return
            yield block, chunks_of(state, block, self._stream.entry)
            offset = block.end_offset

    async def _commit(self, operation: op.Rewrite | op.Compacted) -> None:
        """Propose an operation and wait for it, so that a pass does not crowd out publishers."""
        self._require_leadership()
        replica = self._stream.replica
        replica.propose_as_leader([operation])
        self._groups.wake(replica)
        while self._is_pending(operation):
            await self._replicas.changed(replica.id)
            self._require_leadership()

    def _is_pending(self, operation: op.Rewrite | op.Compacted) -> bool:
        state = self._stream.machine.state
        if state.is_closed:
            raise _LeadershipLostError
        if isinstance(operation, op.Compacted):
            return state.compacted_offset < operation.end_offset
        block = state.index.block_from(operation.first_offset)
        named = operation.first_offset, operation.first_entry
        return block is not None and (block.first_offset, block.first_entry) == named

    def _require_leadership(self) -> None:
        if self._stream.replica.leadership is not self._leadership:
            raise _LeadershipLostError


def rewrite_of(block: Block, chunks: list[Chunk], newest: dict[bytes, int]) -> op.Rewrite | None:
    """None if no message of the block has been superseded, or if some have no keys."""
    if not all(chunk.batch.keys for chunk in chunks):
        return None
    if all(newest.keys().isdisjoint(chunk.batch.keys) for chunk in chunks):
        return None
    kept = [
        [
            (at, offset)
            for at, offset in enumerate(chunk.offsets, chunk.start)
            if newest.get(chunk.batch.keys[at], offset) <= offset
        ]
        for chunk in chunks
    ]
    if sum(map(len, kept)) == block.count:
        return None
    survivors = [
        op.CompactedBatch(
            keep_only(chunk.batch, [at for at, _ in own]), chunk.time_ms, [o for _, o in own]
        )
        for chunk, own in zip(chunks, kept, strict=True)
        if own
    ]
    return op.Rewrite(block.first_offset, block.first_entry, survivors)
