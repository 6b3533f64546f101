"""The monitor reports a long turn, and names its cause."""

import gc
import time
from types import SimpleNamespace

import pytest
import trio

from broker.node.loop_monitor import LONG_TURN_S, NOT_RUNNING, SAMPLE_S, LoopMonitor
from raft.turns import TurnStatistics


def monitored(*causes):
    """Run each function in a turn of its own. Returns the statistics, and what was logged."""
    statistics, logged = TurnStatistics(), []
    log = SimpleNamespace(warning=lambda event, **fields: logged.append(fields))

    async def main():
        monitor = LoopMonitor(statistics, log)
        monitor.install()
        with monitor.finding_causes():
            for cause in causes:
                await trio.lowlevel.checkpoint()
                cause()
            await trio.lowlevel.checkpoint()

    trio.run(main)
    return statistics, logged


def compute_for(cpu_s):
    until_s = time.thread_time() + cpu_s
    while time.thread_time() < until_s:
        pass


def test_a_long_computation_is_logged_with_its_function():
    statistics, (report,) = monitored(lambda: compute_for(6 * SAMPLE_S))
    assert report["cause"].startswith("compute_for (tests/broker/node/test_loop_monitor.py:")
    assert report["for_ms"] >= report["cpu_ms"] >= 5000 * SAMPLE_S
    assert statistics.longest_s >= statistics.longest_cpu_s >= 5 * SAMPLE_S


def test_a_turn_is_not_given_more_processor_time_than_it_lasted():
    # The processor's clock is not read again for the second turn, so it includes the first.
    statistics, _ = monitored(lambda: compute_for(0.005), lambda: compute_for(SAMPLE_S))
    assert statistics.longest_s >= statistics.longest_cpu_s > 0


def test_a_wait_is_not_blamed_on_a_function():
    statistics, (report,) = monitored(lambda: time.sleep(LONG_TURN_S))
    assert report["cause"] == NOT_RUNNING
    assert statistics.longest_s >= LONG_TURN_S > statistics.longest_cpu_s


@pytest.mark.parametrize(("other_s", "cause"), [(0, "garbage collection"), (0.2, "compute_for")])
def test_garbage_collection_is_named_if_it_takes_most_of_a_turn(other_s, cause):
    class SlowToFree:
        def __init__(self):
            self.cycle = self

        def __del__(self):
            compute_for(1.2 * LONG_TURN_S)

    _, (report,) = monitored(lambda: (compute_for(other_s), bool(SlowToFree()), gc.collect(0)))
    assert report["cause"].startswith(cause)


def test_long_turns_in_a_row_are_logged_once_unless_one_is_much_longer():
    statistics, logged = TurnStatistics(), []
    log = SimpleNamespace(warning=lambda event, **fields: logged.append(fields["for_ms"]))
    monitor = LoopMonitor(statistics, log)
    for turn_s in (0.05, 0.2, 0.2, 0.3, 0.5):
        monitor._note_slow_turn(turn_s, 0)
    assert logged == [200, 500]
