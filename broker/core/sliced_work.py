"""Synchronous work that is usually done at once, but that may be too long for one turn."""

from collections import deque
from collections.abc import Callable, Sequence
from functools import partial
from typing import TypeVar

from raft.scheduler import BatchScheduler, Job

SLICE_ITEMS = 2000

T = TypeVar("T")


class SlicedWork:
    """Runs steps in order, and spreads them over several turns if they take too long."""

    def __init__(self, scheduler: BatchScheduler) -> None:
        self._scheduler = scheduler
        self._steps: deque[Job] = deque()

    @property
    def is_idle(self) -> bool:
        return not self._steps

    def for_slices(self, function: Callable[[Sequence[T]], None], items: Sequence[T]) -> None:
        self.then(partial(function, items[:SLICE_ITEMS]))
        for start in range(SLICE_ITEMS, len(items), SLICE_ITEMS):
            self._steps.append(partial(function, items[start : start + SLICE_ITEMS]))
            self._scheduler.next(self._continue)

    def then(self, step: Job) -> None:
        if self._steps:
            self._steps.append(step)
        else:
            step()

    def finish_now(self) -> None:
        while self._steps:
            self._steps.popleft()()

    def _continue(self) -> None:
        while self._steps:
            self._steps.popleft()()
            if self._scheduler.turn.is_over():
                self._scheduler.next(self._continue)
                return
