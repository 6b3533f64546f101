"""Runs many timers on one task."""

from collections.abc import Callable, Hashable
from heapq import heapify, heappop, heappush
from itertools import count
from math import inf

import trio

from raft.turns import current_turn


class Timers:
    """Calls each callback at its deadline, from one task.

    A timer may fire early, so its callback must check what is due and set the timer again.
    """

    def __init__(self) -> None:
        self._set: dict[Hashable, tuple[float, int, Callable[[], None]]] = {}
        self._heap: list[tuple[float, int, Hashable]] = []
        self._numbers = count()
        self._sleep = trio.CancelScope()

    def call_within(self, key: Hashable, delay_s: float, callback: Callable[[], None]) -> None:
        """A key has one timer, and keeps the earlier of two deadlines."""
        deadline = trio.current_time() + delay_s
        if key in self._set and self._set[key][0] <= deadline + 0.001:
            return
        number = next(self._numbers)
        self._set[key] = deadline, number, callback
        heappush(self._heap, (deadline, number, key))
        self._sleep.deadline = min(self._sleep.deadline, deadline)
        if len(self._heap) > 2 * len(self._set) + 64:
            self._heap = [(at, number, key) for key, (at, number, _) in self._set.items()]
            heapify(self._heap)

    def cancel(self, key: Hashable) -> None:
        self._set.pop(key, None)

    async def run(self) -> None:
        turn = current_turn()
        while True:
            with trio.CancelScope(deadline=self._heap[0][0] if self._heap else inf) as self._sleep:
                await trio.sleep_forever()
            # A timer that a callback sets must wait for the next round, even if it is due now.
            end = trio.current_time(), next(self._numbers)
            while self._heap and self._heap[0][:2] < end:
                _, number, key = heappop(self._heap)
                if key in self._set and self._set[key][1] == number:
                    self._set.pop(key)[2]()
                if turn.is_over():
                    await turn.wait()
