"""Stores a consumer's position in the stream as it settles messages."""

from itertools import count
from typing import Any

from broker.queues.base import QueueHandle
from broker.queues.stream.operations import StorePosition
from broker.timers import Timers

STORE_DELAY_S = 0.1  # Acknowledgements within this time share a log entry.


class OffsetTracker:
    """Stores one consumer's position, which never passes an unacknowledged or requeued message."""

    def __init__(self, stream: QueueHandle, timers: Timers, name: str, offset: int) -> None:
        self._stream, self._timers, self._name = stream, timers, name
        self._stored_offset = self._next_offset = offset
        self._unsettled: dict[int, int] = {}  # Offsets by message id, both rising.
        self._lowest_requeued: int | None = None
        self._is_storing = False

    def hold(self, first_id: int, offsets: list[int]) -> None:
        self._unsettled.update(zip(count(first_id), offsets))

    def advance(self, next_offset: int) -> None:
        if next_offset != self._next_offset:
            self._next_offset = next_offset
            self._store_soon()

    def settle(self, ranges: list[tuple[int, int]], is_done: bool) -> None:
        pop = self._unsettled.pop
        lowest = min([pop(at) for first, size in ranges for at in range(first, first + size)])
        if not is_done and (self._lowest_requeued is None or lowest < self._lowest_requeued):
            self._lowest_requeued = lowest
        self._store_soon()

    def flush(self) -> None:
        offset = next(iter(self._unsettled.values()), self._next_offset)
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
