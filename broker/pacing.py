"""Lets other tasks run during a long loop, so that message traffic is not delayed."""

from collections.abc import Iterable
from typing import Generic, Self, TypeVar

from raft.turns import current_turn

T = TypeVar("T")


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
