"""Collects Python's cyclic garbage in short pauses, however many queues and bindings exist.

A collection visits every object that `gc.freeze` has not frozen. Once visiting the survivors takes
longer than one slice of a turn, they are frozen. Frozen objects are still freed when their last
reference goes. Only a cycle among them needs a full collection, which is slow, and so runs only
when memory is short or has doubled. The node's peers are told of it first.
"""

import gc
import time
from collections.abc import Callable, Iterator
from contextlib import AbstractAsyncContextManager, contextmanager

import trio

from raft.periods import next_period
from raft.turns import SLICE_S

# The first threshold is high because the hot path makes no cycles, so frequent collections would
# find nothing. The other two are low, so that the older generations are collected, and timed,
# before they grow large.
THRESHOLDS = 30_000, 1, 1
COLLECT_EVERY_S = 2.0  # A few dead objects may hold large buffers, and never reach a threshold.
IDLE_COLLECT_EVERY_S = 20.0
IDLE_BELOW = 0.01  # Of one core.
MEASURED_WITHIN_S = 1.0  # The node measures its memory only now and then.
SHORTAGE_ABOVE = 0.9  # Of the memory limit.
FULL_IN_SHORTAGE_EVERY_S = 10.0  # This doubles for as long as full collections find little.
WORTHWHILE_OBJECTS = 20_000
FULL_AFTER_DOUBLING_EVERY_S = 600.0


class GarbageCollector:
    """Decides when to collect garbage, and which objects to leave out."""

    def __init__(
        self,
        used_bytes: Callable[[], int],
        limit_bytes: int,
        cpu_clock: Callable[[], float] = time.thread_time,
        work_clock: Callable[[], float] = time.process_time,
    ) -> None:
        self._used_bytes, self._limit_bytes, self._cpu_clock = used_bytes, limit_bytes, cpu_clock
        self._work_clock = work_clock
        self._started_cpu_s = 0.0
        self._full_gap_s = FULL_IN_SHORTAGE_EVERY_S
        self._oldest_s = 0.0  # About how long the oldest generation takes to visit.
        self._has_frozen = False  # Whether anything has been frozen since start-up.

    @contextmanager
    def installed(self) -> Iterator[None]:
        """Freeze what exists now, and from then on the survivors of each slow collection."""
        thresholds = gc.get_threshold()
        gc.freeze()
        gc.set_threshold(*THRESHOLDS)
        gc.callbacks.append(self._on_collection)
        gc.enable()
        try:
            yield
        finally:
            gc.callbacks.remove(self._on_collection)
            gc.set_threshold(*thresholds)

    def freeze_start_up(self) -> None:
        """Leave out what the node has built at its start, before any client has been served.

        Visiting just its HTTP routes would pause every collection for some milliseconds.
        """
        gc.collect()
        gc.freeze()

    def _on_collection(self, phase: str, details: dict[str, int]) -> None:
        if phase == "start":
            self._started_cpu_s = self._cpu_clock()
            return
        elapsed_s = self._cpu_clock() - self._started_cpu_s
        if details["generation"] == 1:  # Its survivors join the oldest generation.
            self._oldest_s += elapsed_s
        elif details["generation"] == 2:
            self._oldest_s = elapsed_s
        if max(elapsed_s, self._oldest_s) > SLICE_S:
            gc.freeze()
            self._has_frozen, self._oldest_s = True, 0.0

    async def run(self, announce_stall: Callable[[], AbstractAsyncContextManager[None]]) -> None:
        await trio.sleep(MEASURED_WITHIN_S)
        full_at_s, after_full_bytes = trio.current_time(), self._used_bytes()
        while True:
            await self._wait_for_garbage()
            if self._is_full_due(trio.current_time() - full_at_s, after_full_bytes):
                async with announce_stall():
                    gc.unfreeze()
                    was_in_vain = gc.collect() < WORTHWHILE_OBJECTS
                longer_s = min(2 * self._full_gap_s, FULL_AFTER_DOUBLING_EVERY_S)
                self._full_gap_s = longer_s if was_in_vain else FULL_IN_SHORTAGE_EVERY_S
                await trio.sleep(MEASURED_WITHIN_S)
                full_at_s, after_full_bytes = trio.current_time(), self._used_bytes()
            else:
                gc.collect()

    async def _wait_for_garbage(self) -> None:
        """Wait for one period, or for longer while the process is idle and has memory to spare."""
        for _ in range(round(IDLE_COLLECT_EVERY_S / COLLECT_EVERY_S)):
            before_s = self._work_clock()
            await next_period(COLLECT_EVERY_S)
            has_worked = self._work_clock() - before_s > IDLE_BELOW * COLLECT_EVERY_S
            if has_worked or self._used_bytes() > SHORTAGE_ABOVE * self._limit_bytes:
                return

    def _is_full_due(self, elapsed_s: float, after_last_bytes: int) -> bool:
        if not self._has_frozen or elapsed_s < self._full_gap_s:
            return False
        used_bytes = self._used_bytes()
        has_doubled = elapsed_s >= FULL_AFTER_DOUBLING_EVERY_S and used_bytes > 2 * after_last_bytes
        return has_doubled or used_bytes > SHORTAGE_ABOVE * self._limit_bytes
