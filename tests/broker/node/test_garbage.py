"""Garbage is collected without visiting all long-lived objects each time."""

import gc
import weakref
from contextlib import asynccontextmanager
from itertools import count
from types import SimpleNamespace

import pytest
import trio
from trio.testing import MockClock

from broker.node import garbage
from raft.turns import SLICE_S

LIMIT_BYTES = 1000


class Cycle:
    def __init__(self):
        self.itself = self


@asynccontextmanager
async def collecting(load=1.0):
    """Yields a process in which each collection takes `collection_s`."""
    process = SimpleNamespace(used_bytes=100, collection_s=0.0, watched=lambda: None)
    readings = count()
    collector = garbage.GarbageCollector(
        lambda: process.used_bytes,
        LIMIT_BYTES,
        lambda: next(readings) % 2 * process.collection_s,
        lambda: load * trio.current_time(),
    )
    process.collector, process.announced = collector, []

    @asynccontextmanager
    async def announce_stall():
        process.announced.append(process.watched())
        yield
        process.announced.append(process.watched())

    try:
        with collector.installed():
            async with trio.open_nursery() as nursery:
                nursery.start_soon(collector.run, announce_stall)
                yield process
                nursery.cancel_scope.cancel()
    finally:
        gc.unfreeze()


def test_a_dead_cycle_is_freed_though_nothing_else_is_allocated():
    async def main():
        async with collecting():
            cycle = Cycle()
            await trio.sleep(3 * garbage.COLLECT_EVERY_S)
            reference, cycle = weakref.ref(cycle), None
            await trio.sleep(2 * garbage.COLLECT_EVERY_S)
            assert reference() is None

    trio.run(main, clock=MockClock(autojump_threshold=0))


@pytest.mark.parametrize(("used_bytes", "is_soon"), [(100, False), (950, True)])
def test_an_idle_process_collects_rarely_unless_memory_is_short(used_bytes, is_soon):
    async def main():
        async with collecting(load=0.005) as process:
            process.used_bytes, reference = used_bytes, weakref.ref(Cycle())
            await trio.sleep(2 * garbage.COLLECT_EVERY_S)
            assert (reference() is None) == is_soon
            await trio.sleep(garbage.IDLE_COLLECT_EVERY_S)
            assert reference() is None

    trio.run(main, clock=MockClock(autojump_threshold=0))


@pytest.mark.parametrize(
    ("used_bytes", "within_s"),
    [(950, 2 * garbage.COLLECT_EVERY_S), (250, garbage.FULL_AFTER_DOUBLING_EVERY_S)],
    ids=["shortage", "doubling"],
)
def test_what_makes_collections_slow_is_left_out_until_memory_calls_for_it(used_bytes, within_s):
    async def main():
        async with collecting() as process:
            cycle, process.collection_s = Cycle(), 2 * SLICE_S
            await trio.sleep(2 * garbage.COLLECT_EVERY_S)
            reference, cycle = weakref.ref(cycle), None
            await trio.sleep(2 * garbage.FULL_IN_SHORTAGE_EVERY_S)
            assert reference() is not None
            assert not process.announced
            process.used_bytes, process.watched = used_bytes, lambda: reference() is None
            await trio.sleep(within_s)
            assert process.announced == [False, True], "it is freed within one announced stall"

    trio.run(main, clock=MockClock(autojump_threshold=0))


def test_the_survivors_of_several_quick_collections_are_frozen_before_they_add_up():
    async def main():
        async with collecting() as process:
            cycle, process.collection_s = Cycle(), 0.4 * SLICE_S
            for _ in range(3):
                gc.collect(1)
            return any(each is cycle for each in gc.get_objects())

    assert not trio.run(main)


def test_what_the_start_has_built_is_left_out_and_what_it_has_dropped_is_freed():
    async def main():
        async with collecting() as process:
            built, dropped = Cycle(), weakref.ref(Cycle())
            process.collector.freeze_start_up()
            assert dropped() is None
            assert not any(each is built for each in gc.get_objects())

    trio.run(main)
