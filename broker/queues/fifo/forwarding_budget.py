"""Bounds the memory that one node's forwarders hold, for all of its queues together."""

from collections import Counter
from collections.abc import AsyncIterator
from contextlib import asynccontextmanager

import trio

READ_BYTES = 8 << 20  # Read from the log, and being routed.
ROUND_COST_BYTES = 32 << 10  # Also limits how many forwarders work at once.
LETTER_COST_BYTES = 1 << 10  # A dead letter's objects and its x-death header.
# A round that takes this long waits for a majority or the metadata. It must not hold up the others.
STALLED_ROUND_S = 5
UNANSWERED_BYTES = 16 << 20
UNANSWERED_BYTES_PER_TARGET = 4 << 20


class ForwardingBudget:
    """Admits forwarders to read dead letters, and counts what their targets have yet to answer.

    One request may exceed a limit, so that a message of any size can be forwarded.
    """

    def __init__(self) -> None:
        self.unanswered_bytes = 0
        self.next_answer = trio.Event()
        self._by_target: Counter[int] = Counter()
        self._line = trio.StrictFIFOLock()
        self._rounds: dict[object, tuple[float, int]] = {}  # When each began, and its bytes.
        self._read_bytes = 0
        self._round_ended = trio.lowlevel.ParkingLot()

    @asynccontextmanager
    async def round(self, size_bytes: int) -> AsyncIterator[None]:
        """Wait, behind earlier callers, until that much may be read."""
        key, size_bytes = object(), size_bytes + ROUND_COST_BYTES
        async with self._line:
            while self._rounds and self._read_bytes + size_bytes > READ_BYTES:
                oldest, (began_s, _) = next(iter(self._rounds.items()))
                with trio.move_on_at(began_s + STALLED_ROUND_S) as waiting:
                    await self._round_ended.park()
                if waiting.cancelled_caught:
                    self._end_round(oldest)
            self._rounds[key] = trio.current_time(), size_bytes
            self._read_bytes += size_bytes
        try:
            yield
        finally:
            self._end_round(key)

    def _end_round(self, key: object) -> None:
        self._read_bytes -= self._rounds.pop(key, (0, 0))[1]
        self._round_ended.unpark()

    @property
    def is_full(self) -> bool:
        return self.unanswered_bytes >= UNANSWERED_BYTES

    def is_full_for(self, target: int) -> bool:
        return self._by_target[target] >= UNANSWERED_BYTES_PER_TARGET

    def charge(self, target: int, size_bytes: int, memory_bytes: int) -> None:
        """`memory_bytes` is less than the size if another target has the same copy."""
        self._by_target[target] += size_bytes
        self.unanswered_bytes += memory_bytes

    def release(self, target: int, size_bytes: int, memory_bytes: int) -> None:
        self.charge(target, -size_bytes, -memory_bytes)
        if not self._by_target[target]:
            del self._by_target[target]
        self.next_answer.set()
        self.next_answer = trio.Event()
