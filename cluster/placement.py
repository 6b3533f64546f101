"""Which nodes get a new group's replicas."""

from collections import Counter
from collections.abc import Sequence
from typing import NamedTuple


class Candidate(NamedTuple):
    name: str
    zone: str
    is_reachable: bool = True
    replicas: int = 0
    leaders: int = 0


def place(candidates: Sequence[Candidate], count: int, first: str | None = None) -> list[str]:
    """The leader, then the others: running nodes before all, then unused zones, then light load."""
    left = list(candidates)
    zones: Counter[str] = Counter()
    chosen: list[str] = []
    while len(chosen) < count:
        if chosen:
            best = min(left, key=lambda c: (not c.is_reachable, zones[c.zone], c.replicas))
        else:
            best = min(left, key=lambda c: (c.name != first, not c.is_reachable, c.leaders))
        left.remove(best)
        zones[best.zone] += 1
        chosen.append(best.name)
    return chosen
