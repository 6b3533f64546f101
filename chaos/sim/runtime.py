"""Trio made repeatable: a virtual clock, a seeded scheduler, and tasks that can be frozen.

This is the only module that relies on Trio's internals.
"""

import gc
import math
from collections.abc import Awaitable, Callable
from functools import partial
from heapq import heappop, heappush
from itertools import count
from typing import TypeVar

import trio
from trio._core import _run as internals
from trio.lowlevel import Task

T = TypeVar("T")

_MOST_READINGS_AT_ONE_INSTANT = 5_000_000
_GC_THRESHOLD = 50_000


class VirtualClock(trio.abc.Clock):
    """A Trio clock that stands still while any task can run, then jumps to the next deadline.

    It also has alarms (`call_later`). Most events are packets and syncs, and an alarm costs far
    less than a Trio deadline.
    """

    def __init__(self) -> None:
        self._now_s = 0.0
        self._readings = 0
        self._alarms: list[tuple[float, int, Callable[[], None]]] = []
        self._tie_breakers = count()

    def start_clock(self) -> None:
        """It starts at zero."""

    def current_time(self) -> float:
        self._readings += 1
        if self._readings == _MOST_READINGS_AT_ONE_INSTANT:
            raise RuntimeError(f"tasks keep each other busy for ever at {self._now_s:.4f} s")
        return self._now_s

    def deadline_to_sleep_time(self, deadline: float) -> float:
        if self._alarms and self._alarms[0][0] <= deadline:
            self._now_s, _, callback = heappop(self._alarms)
            callback()
        elif deadline == math.inf:
            return math.inf
        elif deadline > self._now_s:
            self._now_s = deadline
        else:
            return 0
        self._readings = 0
        return 0

    def call_later(self, delay_s: float, callback: Callable[[], None]) -> None:
        heappush(self._alarms, (self._now_s + delay_s, next(self._tie_breakers), callback))


async def sleep_shielded(seconds: float) -> None:
    """Sleep without being cancelled, on a virtual clock or on any other."""
    if isinstance(clock := trio.lowlevel.current_clock(), VirtualClock):
        clock.call_later(seconds, partial(trio.lowlevel.reschedule, trio.lowlevel.current_task()))
        await trio.lowlevel.wait_task_rescheduled(lambda _: trio.lowlevel.Abort.FAILED)
    else:
        with trio.CancelScope(shield=True):
            await trio.sleep(seconds)


def run_virtually(main: Callable[[], Awaitable[T]], seed: int) -> T:
    """Like `trio.run`, but the order of tasks follows from `seed` and no real time is spent."""
    switches = vars(internals)
    was_allowed = switches["_ALLOW_DETERMINISTIC_SCHEDULING"]
    switches["_ALLOW_DETERMINISTIC_SCHEDULING"] = True
    internals._r.seed(seed)
    thresholds = gc.get_threshold()
    gc.set_threshold(_GC_THRESHOLD)
    try:
        return trio.run(main, clock=VirtualClock())
    finally:
        gc.set_threshold(*thresholds)
        switches["_ALLOW_DETERMINISTIC_SCHEDULING"] = was_allowed


class TaskFreezer(trio.abc.Instrument):
    """Suspends a task and its descendants, like SIGSTOP. Their timers expire, but none runs."""

    def __init__(self, root: Task) -> None:
        self._root = root
        self._held: list[Task] = []
        self._runnable = internals.GLOBAL_RUN_CONTEXT.runner.runq
        for task in list(self._runnable):
            self.task_scheduled(task)
        trio.lowlevel.add_instrument(self)

    def task_scheduled(self, task: Task) -> None:
        ancestor = task
        while ancestor is not self._root:
            if ancestor.parent_nursery is None:
                return
            ancestor = ancestor.parent_nursery.parent_task
        self._runnable.remove(task)
        self._held.append(task)

    def thaw(self) -> None:
        trio.lowlevel.remove_instrument(self)
        self._runnable.extend(self._held)
