"""Time series that keep less detail of older times, within a fixed amount of memory."""

from array import array
from bisect import bisect_right
from collections.abc import Hashable, Iterator, Sequence
from typing import Generic, TypeVar

from broker.pacing import paced

STEP_S = 5
DAY_S = 86_400
# Up to each age, a value is kept for every multiple of that step. Each step divides the next.
STEPS_BY_AGE_S = {600: STEP_S, 3600: 60, 28_800: 600, DAY_S: 1800}
AGE_ALLOWANCE = 1.1  # A range ends at a multiple of its step, so it begins earlier than its age.
MOST_ROWS = 360  # Those steps need up to 270.
FEWEST_ROWS = 4
_VALUE_BYTES = 8

K = TypeVar("K", bound=Hashable)


class SeriesTable(Generic[K]):
    """Keeps one series of the same figures for each key, such as a queue.

    A series is a flat array of rows, each a time in seconds and then the figures. A row holds until
    the next, so a series that does not change does not grow. When all series together exceed the
    budget, the longest lose detail, and still cover the whole day.
    """

    def __init__(self, figures: Sequence[str], budget_bytes: int) -> None:
        self.figures, self._width = figures, 1 + len(figures)
        self.size_bytes, self._budget_bytes = 0, budget_bytes
        self._series: dict[K, array[int]] = {}
        self._most_rows = MOST_ROWS

    def __iter__(self) -> Iterator[K]:
        return iter(self._series)

    # Writing

    def record(self, key: K, time_s: int, values: Sequence[int]) -> None:
        rows, width = self._series.setdefault(key, array("q")), self._width
        values_before = len(rows)
        while rows and rows[-width] >= time_s:  # A second report, or the clock was set back.
            del rows[-width:]
        row = array("q", (time_s, *values))
        if rows[1 - width :] != row[1:]:
            rows.extend(row)
        self.size_bytes += (len(rows) - values_before) * _VALUE_BYTES
        self._shorten(key, time_s)

    def replace(self, key: K, rows: Sequence[int]) -> None:
        self.remove(key)
        self._series[key] = array("q", rows)
        self.size_bytes += len(rows) * _VALUE_BYTES

    def remove(self, key: K) -> None:
        self.size_bytes -= len(self._series.pop(key, ())) * _VALUE_BYTES

    async def keep_within_budget(self, now_s: int) -> None:
        """Call this after each round of records. It adapts the length that a series may have."""
        if self.size_bytes < self._budget_bytes // 2:
            self._most_rows = min(MOST_ROWS, self._most_rows + 1)
        while self.size_bytes > self._budget_bytes and self._most_rows > FEWEST_ROWS:
            self._most_rows = max(FEWEST_ROWS, self._most_rows * 3 // 4)
            async for key in paced(list(self._series)):
                self._shorten(key, now_s)

    def _shorten(self, key: K, now_s: int) -> None:
        """Thin out a series that is too long, far enough that it can grow for a while."""
        rows, width = self._series.get(key), self._width
        if rows is None or len(rows) <= self._most_rows * width:
            return
        coarseness, times = 1, rows[::width]
        while len(kept := _needed_rows(times, now_s, coarseness)) > self._most_rows * 4 // 5:
            coarseness *= 2
        self.replace(key, [value for n in kept for value in rows[n * width : (n + 1) * width]])

    # Reading

    def rows(self, key: K) -> list[int]:
        return list(self._series.get(key, ()))

    def latest(self, key: K) -> list[int] | None:
        rows = self._series.get(key)
        return rows[1 - self._width :].tolist() if rows else None

    def read(self, key: K, figure: str, times_s: Sequence[int]) -> dict[int, int]:
        """A figure's value by time, without the times before its series began."""
        if (rows := self._series.get(key)) is None:
            return {}
        starts, values = rows[:: self._width], rows[1 + self.figures.index(figure) :: self._width]
        return {at: values[bisect_right(starts, at) - 1] for at in times_s if at >= starts[0]}


def _needed_rows(times_s: Sequence[int], now_s: int, coarseness: int) -> list[int]:
    """The positions of the last row, and of those that hold at a multiple of their age's step."""
    needed = []
    for position in range(len(times_s) - 1):
        start_s, end_s = times_s[position], times_s[position + 1]
        for age_s, step_s in STEPS_BY_AGE_S.items():
            if now_s - end_s < age_s * AGE_ALLOWANCE:
                if start_s + -start_s % (step_s * coarseness) < end_s:
                    needed.append(position)
                break
    return [*needed, len(times_s) - 1]
