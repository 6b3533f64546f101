"""Lets other tasks run during a long loop, so that message traffic is not delayed."""

import heapq
from collections.abc import Callable
from typing import Any, TypeVar

from raft.turns import current_turn, paced

__all__ = ["pace", "paced", "paced_sort"]

SORTED_AT_ONCE = 4000

T = TypeVar("T")


async def pace() -> None:
    """Wait for a later turn if this one is over."""
    if (turn := current_turn()).is_over():
        await turn.wait()


async def paced_sort(items: list[T], key: Callable[[T], Any], reverse: bool = False) -> list[T]:
    """As `sorted`, over several turns if the list is long."""
    runs = [
        sorted(items[start : start + SORTED_AT_ONCE], key=key, reverse=reverse)
        async for start in paced(range(0, len(items), SORTED_AT_ONCE))
    ]
    return [item async for item in paced(heapq.merge(*runs, key=key, reverse=reverse))]
