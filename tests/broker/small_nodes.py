"""Simulated nodes with a memory budget so small that a test can fill it quickly."""

from contextlib import contextmanager

import trio

from storage.limits import MIB

BUDGET_BYTES = 32 * MIB  # The largest message is then 4 MiB.


async def start_small(cluster, monkeypatch, count=1, **settings):
    monkeypatch.setattr("broker.core.memory.SMALLEST_BUDGET_BYTES", BUDGET_BYTES)
    nodes = cluster.plan(count, **settings)
    for node in nodes:
        node.memory_limit_bytes = BUDGET_BYTES
        node.start()
    await cluster.ready()
    return nodes


@contextmanager
def peak_of(measure):
    """Yields a list whose one item is the highest `measure` after any task's step."""
    peak = [0]

    class Sampler(trio.abc.Instrument):
        def after_task_step(self, task):
            peak[0] = max(peak[0], measure())

    trio.lowlevel.add_instrument(sampler := Sampler())
    try:
        yield peak
    finally:
        trio.lowlevel.remove_instrument(sampler)
