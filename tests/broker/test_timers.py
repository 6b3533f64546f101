"""Timers that fall due together share the event loop with other work."""

import trio

from broker.timers import Timers
from tests.work import LINES_PER_SLICE, measuring_turns


async def test_many_timers_fire_in_order_over_several_turns(nursery, autojump_clock):
    timers, fired = Timers(), []

    def fire(number):
        fired.append(number)
        timers.cancel(number + 5001)
        for _ in range(50):
            pass

    for number in range(5010):
        timers.call_within(number, 1, lambda number=number: fire(number))
    nursery.start_soon(timers.run)
    with measuring_turns() as work:
        await trio.sleep(2)
    assert fired == [*range(5001)]
    assert work.longest_turn < 1.5 * LINES_PER_SLICE
