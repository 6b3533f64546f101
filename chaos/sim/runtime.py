"""Trio made repeatable: a virtual clock, a seeded scheduler, and tasks that can be frozen.

This is the only module that relies on Trio's internals.
"""

import math
from collections.abc import Awaitable, Callable
from typing import TypeVar

import trio
from trio._core import _run as internals
from trio.lowlevel import Task

T = TypeVar("T")


class _VirtualClock(trio.abc.Clock):
    """Stands still while any task can run, and then jumps to the next deadline."""

    def __init__(self) -> None:
        self._now_s = 0.0

    def start_clock(self) -> None:
        """It starts at zero."""

    def current_time(self) -> float:
        return self._now_s

    def deadline_to_sleep_time(self, deadline: float) -> float:
        if self._now_s < deadline < math.inf:
            self._now_s = deadline
        return 0 if deadline < math.inf else math.inf


def run_virtually(main: Callable[[], Awaitable[T]], seed: int) -> T:
    """Like `trio.run`, but the order of tasks follows from `seed` and no real time is spent."""
    switches = vars(internals)
    was_allowed = switches["_ALLOW_DETERMINISTIC_SCHEDULING"]
    switches["_ALLOW_DETERMINISTIC_SCHEDULING"] = True
    internals._r.seed(seed)
    try:
        return trio.run(main, clock=_VirtualClock())
    finally:
        switches["_ALLOW_DETERMINISTIC_SCHEDULING"] = was_allowed


class Freezer(trio.abc.Instrument):
    """SIGSTOP for a task and all below it: their timers expire, but none of them runs."""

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
