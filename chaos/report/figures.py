"""Statistics that the report computes from a history."""

import itertools
from collections import Counter

from chaos import history as events
from chaos.history import Confirmed, Delivered, History, Published, select

Points = list[tuple[float, float]]


def totals(history: History) -> dict[str, int]:
    kinds = Counter(type(event) for event in history)
    return {
        "published": kinds[Published],
        "confirmed": kinds[Confirmed],
        "nacked": kinds[events.Nacked],
        "delivered": kinds[Delivered],
        "redelivered": sum(event.redelivered for event in select(history, Delivered)),
        "disconnected": kinds[events.Disconnected],
    }


def latencies_ms(history: History, start_s: float, step_s: float, steps: int) -> list[list[float]]:
    """For each step of time, how long its confirms took, shortest first."""
    sent_at_s = {event.digest: event.at_s for event in select(history, Published)}
    buckets: list[list[float]] = [[] for _ in range(steps)]
    for confirm in select(history, Confirmed):
        step = min(int((confirm.at_s - start_s) / step_s), steps - 1)
        buckets[step].append((confirm.at_s - sent_at_s[confirm.digest]) * 1000)
    return [sorted(bucket) for bucket in buckets]


def longest_pause_s(history: History, from_s: float, until_s: float) -> float:
    """The longest gap between confirms that overlaps the interval.

    The start and the end of the history also bound a gap.
    """
    times = [history[0].at_s, *(each.at_s for each in select(history, Confirmed)), history[-1].at_s]
    pauses = itertools.pairwise(times)
    return max(
        (end - start for start, end in pauses if end > from_s and start < until_s), default=0
    )
