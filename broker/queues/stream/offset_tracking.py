"""Stores a consumer's position in the stream as it settles messages."""

from array import array
from bisect import bisect_right
from typing import Any

from broker.queues.base import QueueHandle
from broker.queues.stream.operations import StorePosition
from broker.timers import Timers

STORE_DELAY_S = 0.1  # Acknowledgements within this time share a log entry.


class UnsettledOffsets:
    """Maps the ids of unsettled messages to their offsets, in runs where both are consecutive."""

    def __init__(self) -> None:
        # For each run: its first id, the id after its last, and what to add to an id.
        self._firsts, self._stops, self._shifts = array("q"), array("q"), array("q")

    @property
    def lowest(self) -> int | None:
        return self._firsts[0] + self._shifts[0] if self._firsts else None

    def add(self, first_id: int, offsets: list[int]) -> None:
        """Both ids and offsets only rise."""
        if offsets[-1] - offsets[0] == len(offsets) - 1:
            self._add_run(first_id, len(offsets), offsets[0])
        else:
            for message_id, offset in enumerate(offsets, first_id):
                self._add_run(message_id, 1, offset)

    def _add_run(self, first_id: int, count: int, offset: int) -> None:
        if self._stops and (self._stops[-1], self._shifts[-1]) == (first_id, offset - first_id):
            self._stops[-1] += count
        else:
            self._insert(len(self._firsts), first_id, first_id + count, offset - first_id)

    def _insert(self, at: int, first_id: int, stop_id: int, shift: int) -> None:
        self._firsts.insert(at, first_id)
        self._stops.insert(at, stop_id)
        self._shifts.insert(at, shift)

    def remove(self, first_id: int, count: int) -> int:
        """Remove those ids, which must all be there, and return the offset of the first."""
        stop_id = first_id + count
        low, high = (
            bisect_right(self._firsts, first_id) - 1,
            bisect_right(self._firsts, stop_id - 1),
        )
        before = self._firsts[low], first_id, self._shifts[low]
        after = stop_id, self._stops[high - 1], self._shifts[high - 1]
        del self._firsts[low:high], self._stops[low:high], self._shifts[low:high]
        for left in after, before:
            if left[0] < left[1]:
                self._insert(low, *left)
        return first_id + before[2]


class OffsetTracker:
    """Stores one consumer's position, which never passes an unacknowledged or requeued message."""

    def __init__(self, stream: QueueHandle, timers: Timers, name: str, offset: int) -> None:
        self._stream, self._timers, self._name = stream, timers, name
        self._stored_offset = self._next_offset = offset
        self._unsettled = UnsettledOffsets()
        self._lowest_requeued: int | None = None
        self._is_storing = False

    def hold(self, first_id: int, offsets: list[int]) -> None:
        self._unsettled.add(first_id, offsets)

    def advance(self, next_offset: int) -> None:
        if next_offset != self._next_offset:
            self._next_offset = next_offset
            self._store_soon()

    def settle(self, ranges: list[tuple[int, int]], is_done: bool) -> None:
        lowest = min([self._unsettled.remove(*each) for each in ranges])
        if not is_done and (self._lowest_requeued is None or lowest < self._lowest_requeued):
            self._lowest_requeued = lowest
        self._store_soon()

    def flush(self) -> None:
        if (offset := self._unsettled.lowest) is None:
            offset = self._next_offset
        if self._lowest_requeued is not None:
            offset = min(offset, self._lowest_requeued)
        if offset != self._stored_offset:
            self._stored_offset, self._is_storing = offset, True
            self._stream.submit(StorePosition(self._name, offset), self._on_stored)

    def _store_soon(self) -> None:
        if not self._is_storing:  # One store at a time, or they would pile up without a leader.
            self._timers.call_within(self, STORE_DELAY_S, self.flush)

    def _on_stored(self, _: Any) -> None:
        self._is_storing = False
        self._store_soon()
