"""Measures work in lines of Python that run, which does not depend on the machine's speed."""

import sys
from contextlib import contextmanager
from types import SimpleNamespace

import trio

from raft.turns import SLICE_S, current_turn

LINES_PER_SLICE = 100_000  # About what runs in that time.


@contextmanager
def counting_lines():
    work, previous = SimpleNamespace(lines=0), sys.gettrace()

    def trace(_frame, event, _argument):
        work.lines += event == "line"
        return trace

    sys.settrace(trace)
    try:
        yield work
    finally:
        sys.settrace(previous)


@contextmanager
def measuring_turns():
    """Inside a Trio run, lines stand in for time. `longest_turn` is the most lines in one turn."""
    timer = current_turn()
    clock, start_s = timer.clock, timer.clock()

    class Meter(trio.abc.Instrument):
        started_at = 0

        def before_io_wait(self, timeout):
            work.longest_turn = max(work.longest_turn, work.lines - self.started_at)
            self.started_at = work.lines

    with counting_lines() as work:
        work.longest_turn = 0
        timer.clock = lambda: start_s + work.lines * SLICE_S / LINES_PER_SLICE
        trio.lowlevel.add_instrument(meter := Meter())
        try:
            yield work
        finally:
            meter.before_io_wait(0)
            trio.lowlevel.remove_instrument(meter)
            timer.clock = clock
            timer.begin_slice()
