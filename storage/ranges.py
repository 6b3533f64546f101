"""A set of log indexes, stored as ranges so that a million consecutive ones take 16 bytes."""

import sys
from array import array
from bisect import bisect_right
from collections.abc import Iterable, Iterator, Sequence
from functools import reduce
from itertools import chain
from typing import Self

from msgspec import Struct


class IndexRanges(Struct, array_like=True, frozen=True, gc=False):
    """An immutable set of log indexes, kept as sorted ranges that neither touch nor overlap."""

    packed: bytes = b""  # Little-endian u64 pairs: the first index, and the one after the last.

    def __post_init__(self) -> None:
        if len(self.packed) % 16:
            raise ValueError("index ranges must be pairs of 64-bit integers")

    @classmethod
    def from_sorted(cls, indexes: Iterable[int]) -> Self:
        """Collect indexes that never decrease. Repeats are fine."""
        bounds = array("Q")
        stop = -1
        for index in indexes:
            if index > stop:
                if bounds:
                    bounds.append(stop)
                bounds.append(index)
            elif index < stop - 1:
                raise ValueError(f"index {index} comes after {stop - 1}")
            stop = index + 1
        if bounds:
            bounds.append(stop)
        return cls._from_bounds(bounds)

    @classmethod
    def span(cls, first: int, last: int) -> Self:
        """Every index from `first` to `last` inclusive; empty if `last` is lower."""
        return cls._from_bounds(array("Q", (first, last + 1) if first <= last else ()))

    def __contains__(self, index: int) -> bool:
        return bisect_right(self._bounds(), index) % 2 == 1

    def __bool__(self) -> bool:
        return bool(self.packed)

    def __len__(self) -> int:
        bounds = self._bounds()
        return sum(bounds[1::2]) - sum(bounds[::2])

    def __iter__(self) -> Iterator[int]:
        return chain.from_iterable(self.runs())

    def __repr__(self) -> str:
        return f"IndexRanges({', '.join(f'{run[0]}-{run[-1]}' for run in self.runs())})"

    def runs(self) -> Iterator[range]:
        bounds = self._bounds()
        return map(range, bounds[::2], bounds[1::2])

    def above(self, index: int) -> Self:
        """The indexes greater than `index`."""
        bounds = self._bounds()
        return self.between(index + 1, bounds[-1] - 1) if bounds else self

    def between(self, first: int, last: int) -> Self:
        """The indexes from `first` to `last` inclusive."""
        if first > last:
            return type(self)()
        bounds = self._bounds()
        low, high = bisect_right(bounds, first), bisect_right(bounds, last)
        opening = first.to_bytes(8, "little") if low % 2 else b""
        closing = (last + 1).to_bytes(8, "little") if high % 2 else b""
        return type(self)(opening + self.packed[8 * low : 8 * high] + closing)

    def count_between(self, first: int, last: int) -> int:
        """How many indexes lie from `first` to `last` inclusive."""
        return len(self.between(first, last))

    def overlaps(self, first: int, last: int) -> bool:
        """Whether any index lies from `first` to `last` inclusive."""
        bounds = self._bounds()
        low = bisect_right(bounds, first)
        return first <= last and (low % 2 == 1 or bisect_right(bounds, last) > low)

    def union(self, other: Self) -> Self:
        if not self or not other or self == other:
            return self or other
        mine, theirs = self._bounds(), other._bounds()
        if mine[-1] < theirs[0]:
            return type(self)(self.packed + other.packed)
        if mine[-1] == theirs[0]:
            return type(self)(self.packed[:-8] + other.packed[8:])
        pairs = chain(
            zip(mine[::2], mine[1::2], strict=True), zip(theirs[::2], theirs[1::2], strict=True)
        )
        bounds = array("Q")
        for start, stop in sorted(pairs):
            if not bounds or start > bounds[-1]:
                bounds.extend((start, stop))
            elif stop > bounds[-1]:
                bounds[-1] = stop
        return self._from_bounds(bounds)

    def _bounds(self) -> Sequence[int]:
        if sys.byteorder == "little":
            return memoryview(self.packed).cast("Q")
        bounds = array("Q", self.packed)
        bounds.byteswap()
        return bounds

    @classmethod
    def _from_bounds(cls, bounds: "array[int]") -> Self:
        if sys.byteorder != "little":
            bounds.byteswap()
        return cls(bounds.tobytes())


class NeededIndexes:
    """The indexes that a log must keep: all above its base, and those at or below it in `kept`.

    It is asked about one stretch at a time, since the whole may be a million ranges.
    """

    def __init__(self, base_index: int, last_index: int, kept: list[IndexRanges]) -> None:
        self._base_index, self._last_index, self._kept = base_index, last_index, kept

    def __contains__(self, index: int) -> bool:
        return self.overlaps(index, index)

    def overlaps(self, first: int, last: int) -> bool:
        if last > self._base_index:
            if first <= self._last_index > self._base_index:
                return True
            last = self._base_index
        return any(each.overlaps(first, last) for each in self._kept)

    def between(self, first: int, last: int) -> IndexRanges:
        parts = [each.between(first, min(last, self._base_index)) for each in self._kept]
        above_base = IndexRanges.span(max(first, self._base_index + 1), min(last, self._last_index))
        return reduce(IndexRanges.union, [*parts, above_base])

    def count_between(self, first: int, last: int) -> int:
        return len(self.between(first, last))
