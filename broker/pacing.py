"""Lets other tasks run during a long loop, so that message traffic is not delayed."""

import heapq
from collections.abc import Callable, Iterable
from typing import Any, Generic, Self, TypeVar

from raft.turns import current_turn

SORTED_AT_ONCE = 4000

T = TypeVar("T")


async def pace() -> None:
    """Wait for a later turn if this one is over."""
    if (turn := current_turn()).is_over():
        await turn.wait()


class paced(Generic[T]):
    """Iterates over items with `async for`, and waits for a later turn when this one is over.

    Give it a copy of anything that other tasks may change.
    """

    def __init__(self, items: Iterable[T]) -> None:
        self._items, self._turn = iter(items), current_turn()

    def __aiter__(self) -> Self:
        return self

    async def __anext__(self) -> T:
        if self._turn.is_over():
            await self._turn.wait()
        for item in self._items:
            return item
        raise StopAsyncIteration


async def paced_sort(items: list[T], key: Callable[[T], Any], reverse: bool = False) -> list[T]:
    """As `sorted`, over several turns if the list is long."""
    runs = [
        sorted(items[start : start + SORTED_AT_ONCE], key=key, reverse=reverse)
        async for start in paced(range(0, len(items), SORTED_AT_ONCE))
    ]
    return [item async for item in paced(heapq.merge(*runs, key=key, reverse=reverse))]
