"""Latency histograms for metrics."""

from bisect import bisect_left

BOUNDS_S = (0.0001, 0.00025, 0.0005, 0.001, 0.0025, 0.005, 0.01, 0.025, 0.05, 0.1, 0.25, 1.0, 5.0)


class LatencyHistogram:
    """Counts durations in fixed buckets, and keeps their sum."""

    def __init__(self) -> None:
        self.counts = [0] * (len(BOUNDS_S) + 1)  # The last is for all beyond the bounds.
        self.total_s = 0.0

    def observe(self, elapsed_s: float, count: int = 1) -> None:
        self.counts[bisect_left(BOUNDS_S, elapsed_s)] += count
        self.total_s += elapsed_s * count
