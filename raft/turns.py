"""Keeps each turn of the event loop short, so that peers and clients are answered in time.

A turn is one pass over all tasks that can run. Long work asks `current_turn().is_over()` between
its steps, and leaves the rest for a later turn.
"""

from collections.abc import Callable, Iterable
from itertools import count
from typing import Generic, Self, TypeVar

import trio

from storage.latency import LatencyHistogram

SLICE_S = 0.015
LONG_OVER_S = 0.02
STEPS_PER_SLICE = 200  # Where there is no real clock.

T = TypeVar("T")


def step_clock(steps_per_slice: int = STEPS_PER_SLICE) -> Callable[[], float]:
    """A clock that advances each time it is read, so that a simulation is repeatable."""
    return count(0.0, SLICE_S / steps_per_slice).__next__


class TurnStatistics:
    """Records how long the turns have taken since the node started."""

    def __init__(self) -> None:
        self.durations = LatencyHistogram()
        self.longest_s = 0.0
        self.longest_cpu_s = 0.0  # Without the time in which the process was not running.


class TurnTimer(trio.abc.Instrument):
    """Tells long work when this turn's time is used up, and lets it continue in order later.

    The tasks of one turn share one slice of time. A task that has waited gets a slice of its own.
    """

    def __init__(self, clock: Callable[[], float]) -> None:
        self.clock = clock
        self._slice_ends_s = clock() + SLICE_S
        self._waiting = trio.lowlevel.ParkingLot()
        self._is_waking = False

    def install(self) -> None:
        """Make it the timer of this Trio run, before anything has asked for one."""
        _timer.set(self)
        trio.lowlevel.add_instrument(self)

    def after_io_wait(self, timeout: float) -> None:
        self._slice_ends_s = self.clock() + SLICE_S

    def begin_slice(self) -> None:
        """Start a new slice, for work that must advance in every turn however busy it is."""
        self._slice_ends_s = self.clock() + SLICE_S

    def is_over(self) -> bool:
        return self.clock() > self._slice_ends_s

    def is_long_over(self) -> bool:
        """Whether even brief work should wait, because so much of it has come together."""
        return self.clock() > self._slice_ends_s + LONG_OVER_S

    async def wait(self) -> None:
        """Wait for a new slice. One waiting task gets one in each turn, the oldest first."""
        if not self._is_waking:
            self._is_waking = True
            trio.lowlevel.spawn_system_task(self._wake_one_each_turn)
        await self._waiting.park()
        self.begin_slice()

    async def _wake_one_each_turn(self) -> None:
        while self._waiting:
            self._waiting.unpark()
            await trio.lowlevel.checkpoint()
        self._is_waking = False


_timer: trio.lowlevel.RunVar[TurnTimer | None] = trio.lowlevel.RunVar("turn timer", None)


def current_turn() -> TurnTimer:
    """The timer of this Trio run. Unless one was installed, it counts steps and not time."""
    if (timer := _timer.get()) is None:
        (timer := TurnTimer(step_clock())).install()
    return timer


class paced(Generic[T]):
    """Iterates over items with `async for`, and waits for a later turn when this one is over.

    Give it a copy of anything that other tasks may change.
    """

    def __init__(self, items: Iterable[T]) -> None:
        self._items, self._turn = iter(items), current_turn()

    def __aiter__(self) -> Self:
        return self

    async def __anext__(self) -> T:
        if self._turn.is_over():
            await self._turn.wait()
        for item in self._items:
            return item
        raise StopAsyncIteration
