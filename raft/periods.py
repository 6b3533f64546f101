"""Lets periodic work share wake-ups, since waking costs an idle node more than the work does.

Periods end at their multiples on the wall clock, so those of 1/3, 1 and 2 s end together. Where
the nodes' clocks agree, a peer's periodic messages also arrive while this node is awake anyway.
Only the cost depends on that.
"""

from contextvars import ContextVar

import trio

SHORTEST_PERIOD_S = 1 / 3  # That of the links' heartbeats. Others should be multiples of it.
_ROUNDING_S = 1e-6

_wall_offset_s = ContextVar("wall_offset_s", default=0.0)


def align_periods(wall_ms: int) -> None:
    """Give the wall clock's time, for this task and all that it starts."""
    _wall_offset_s.set(wall_ms / 1000 - trio.current_time())


def period_end(period_s: float) -> float:
    """The time on Trio's clock at which the current period ends, at most `period_s` from now."""
    now = trio.current_time()
    return now + period_s - (now + _wall_offset_s.get() + _ROUNDING_S) % period_s + _ROUNDING_S


async def next_period(period_s: float) -> None:
    """Sleep until the current period ends."""
    await trio.sleep_until(period_end(period_s))
