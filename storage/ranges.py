"""A set of log indexes, stored as ranges so that a million consecutive ones take 16 bytes."""

import sys
from array import array
from bisect import bisect_right
from collections.abc import Iterable, Iterator, Sequence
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
        return _count(self._bounds())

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
        return self._from_bounds(self._clip(first, last))

    def count_between(self, first: int, last: int) -> int:
        """How many indexes lie from `first` to `last` inclusive."""
        return _count(self._clip(first, last))

    def overlaps(self, first: int, last: int) -> bool:
        """Whether any index lies from `first` to `last` inclusive."""
        bounds = self._bounds()
        low = bisect_right(bounds, first)
        return first <= last and (low % 2 == 1 or bisect_right(bounds, last) > low)

    def union(self, other: Self) -> Self:
        if not self or not other:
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

    def _clip(self, first: int, last: int) -> "array[int]":
        clipped = array("Q")
        if first > last:
            return clipped
        bounds = self._bounds()
        low, high = bisect_right(bounds, first), bisect_right(bounds, last)
        if low % 2:
            clipped.append(first)
        clipped.extend(bounds[low:high])
        if high % 2:
            clipped.append(last + 1)
        return clipped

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


def _count(bounds: Sequence[int]) -> int:
    return sum(bounds[1::2]) - sum(bounds[::2])
