"""Lets other tasks run during a long loop, so that message traffic is not delayed."""

from collections.abc import Iterable
from typing import Generic, Self, TypeVar

import trio

ITEMS_PER_TURN = 200

T = TypeVar("T")


class paced(Generic[T]):
    """Iterates over items with `async for`, and lets other tasks run now and then.

    Give it a copy of anything that those tasks may change.
    """

    def __init__(self, items: Iterable[T], per_turn: int = ITEMS_PER_TURN) -> None:
        self._items, self._per_turn, self._count = iter(items), per_turn, 0

    def __aiter__(self) -> Self:
        return self

    async def __anext__(self) -> T:
        self._count += 1
        if self._count % self._per_turn == 0:
            await trio.lowlevel.checkpoint()
        for item in self._items:
            return item
        raise StopAsyncIteration
