"""Spreads work on many logs over several turns of the event loop."""

from collections.abc import Callable, Iterable

import trio

from storage.log import ReplicaLog

# Costs are in microseconds, roughly.
_SLICE_COST = 10_000
_LOG_COST = 100
_SEGMENT_COST = 2
_SNAPSHOT_BYTES_PER_COST = 32


async def for_each(logs: Iterable[ReplicaLog], work: Callable[[ReplicaLog], None]) -> None:
    """Do the work for every log, even if cancelled. Other tasks run after each slice of it."""
    cost = 0
    for log in logs:
        if cost >= _SLICE_COST:
            cost = 0
            await trio.lowlevel.cancel_shielded_checkpoint()
        cost += _LOG_COST + len(log.state.positions) + _SEGMENT_COST * len(log.state.segments)
        cost += log.snapshot_bytes // _SNAPSHOT_BYTES_PER_COST
        work(log)
