"""Bounds what all of a node's stream readers keep between their deliveries."""

from collections import OrderedDict
from collections.abc import Callable
from typing import Protocol

from broker.timers import Timers

SMALL_BYTES = 32 << 10
IDLE_S = 5  # What is unused for one or two such periods is dropped.

# Drops what its owner keeps beyond that many bytes, and returns how many are left.
Trim = Callable[[int], int]


class Charge(Protocol):
    """Some bytes of the node's memory budget."""

    def force(self, size_bytes: int) -> None: ...
    async def resize(self, size_bytes: int) -> None: ...
    def release(self) -> None: ...


class ReadAheadPool:
    """Limits the memory of data that can be read again, by evicting the least recently used.

    Large holders are first trimmed to an equal, small size, and only then does any holder lose
    everything. So even very many slow readers need not read again for every message.
    """

    def __init__(self, limit_bytes: int, charge: Charge, timers: Timers) -> None:
        self.limit_bytes, self.used_bytes = limit_bytes, 0
        self._charge, self._timers = charge, timers
        # Each holder's bytes, and the period in which it last used them.
        self._large: OrderedDict[Trim, tuple[int, int]] = OrderedDict()
        self._small: OrderedDict[Trim, tuple[int, int]] = OrderedDict()
        self._period = 0
        self._is_watching = False

    def keep(self, holder: Trim, size_bytes: int) -> None:
        """Note what a holder has now. This always succeeds, but may trim any other holder."""
        self._remove(holder)
        if size_bytes:
            self._make_room(min(size_bytes, self.limit_bytes // 2))
            self._add(holder, size_bytes)
            self._watch()
        self._charge.force(self.used_bytes)

    def _make_room(self, size_bytes: int) -> None:
        while self.used_bytes + size_bytes > self.limit_bytes:
            if self._large:
                part_bytes = self.limit_bytes * 3 // 4 // (len(self._large) + len(self._small))
                self._trim(next(iter(self._large)), min(SMALL_BYTES, part_bytes))
            else:
                self._trim(next(iter(self._small)), 0)

    def _trim(self, holder: Trim, max_bytes: int) -> None:
        self._remove(holder)
        if left_bytes := holder(max_bytes):
            self._add(holder, left_bytes)

    def _add(self, holder: Trim, size_bytes: int) -> None:
        holders = self._large if size_bytes > SMALL_BYTES else self._small
        holders[holder] = size_bytes, self._period
        self.used_bytes += size_bytes

    def _remove(self, holder: Trim) -> None:
        if held := self._large.pop(holder, None) or self._small.pop(holder, None):
            self.used_bytes -= held[0]

    def _watch(self) -> None:
        if not self._is_watching:
            self._is_watching = True
            self._timers.call_within(self, IDLE_S, self._drop_unused)

    def _drop_unused(self) -> None:
        for holder, (_, period) in [*self._large.items(), *self._small.items()]:
            if period < self._period:
                self._trim(holder, 0)
        self._charge.force(self.used_bytes)
        self._period += 1
        self._is_watching = False
        if self.used_bytes:
            self._watch()
